//! The start of a download, in `PATH.part`. A later pull continues it, and it takes the name `PATH` only when it is whole.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};

use crate::formats::Region;
use crate::records::{Digest, Sha256};

/// It is locked against other pulls.
pub struct Partial {
    file: File,
    path: PathBuf,
    destination: PathBuf,
    /// Holds the ETag of the download that these bytes begin.
    note: PathBuf,
    pub etag: String,
    pub len: u64,
    /// Of all its bytes, once that has been asked for.
    hasher: Option<Sha256>,
}

impl Partial {
    pub fn open(destination: PathBuf) -> Result<Self> {
        let path = destination.with_added_extension("part");
        let note = path.with_added_extension("etag");
        let file = File::options().read(true).append(true).create(true).open(&path);
        let file = file.with_context(|| format!("cannot write {}", path.display()))?;
        // Some network file systems have no locks, and a pull there goes ahead without.
        let is_taken = matches!(file.try_lock(), Err(fs::TryLockError::WouldBlock));
        ensure!(!is_taken, "another pull is writing {}", destination.display());
        let len = file.metadata()?.len();
        let etag = fs::read_to_string(&note).ok().filter(|etag| etag.bytes().all(|byte| byte.is_ascii_graphic()));
        Ok(Self { file, path, destination, note, etag: etag.unwrap_or_default(), len, hasher: None })
    }

    fn unwritable(&self) -> String {
        format!("cannot write {}", self.path.display())
    }

    pub fn can_continue(&self) -> bool {
        self.len > 0 && !self.etag.is_empty()
    }

    pub fn restart(&mut self, etag: &str) -> Result<()> {
        // Truncating a file makes ext4 write it out when it is closed.
        if self.len > 0 {
            self.file.set_len(0).with_context(|| self.unwritable())?;
        }
        self.etag = etag.into();
        self.len = 0;
        self.hasher = self.hasher.as_ref().map(|_| Sha256::new());
        fs::write(&self.note, etag).with_context(|| self.unwritable())
    }

    /// Takes the SHA-256 from now on, beginning with what is there.
    pub fn hash(&mut self) -> io::Result<()> {
        if self.hasher.is_none() {
            let mut hasher = Sha256::new();
            Region::whole(self.file.try_clone()?)?.for_each_block(|block| hasher.update(block))?;
            self.hasher = Some(hasher);
        }
        Ok(())
    }

    pub fn sha256(&self) -> Option<Digest> {
        self.hasher.clone().map(Sha256::finish)
    }

    pub fn write(&mut self, bytes: &[u8]) -> Result<()> {
        self.file.write_all(bytes).with_context(|| self.unwritable())?;
        self.hasher.iter_mut().for_each(|hasher| hasher.update(bytes));
        self.len += bytes.len() as u64;
        Ok(())
    }

    pub fn finish(&mut self) -> Result<()> {
        // A crash must not cost the file that is replaced. A new one can be pulled again.
        if self.destination.exists() {
            self.file.sync_all().with_context(|| self.unwritable())?;
        }
        fs::rename(&self.path, &self.destination).with_context(|| self.unwritable())?;
        fs::remove_file(&self.note).ok();
        Ok(())
    }
}

impl Drop for Partial {
    /// A pull that got nothing leaves nothing.
    fn drop(&mut self) {
        if self.len == 0 {
            fs::remove_file(&self.path).ok();
            fs::remove_file(&self.note).ok();
        }
    }
}
