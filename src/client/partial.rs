//! The start of a download, in `PATH.part`. A later pull continues it, and it takes the name `PATH` only when it is whole.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::thread::{self, JoinHandle};

use anyhow::{Context, Result, ensure};

use crate::formats::Region;
use crate::records::{Digest, Sha256};

/// A file that replaces another is synced as it grows, about this often, so that little is left to wait for at its end.
const SYNC_EVERY: u64 = 16 << 20;

#[derive(Debug, thiserror::Error)]
#[error("another pull is writing {}", .0.display())]
pub struct Taken(PathBuf);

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
    /// A crash must not cost the file that is replaced. A new one can be pulled again.
    must_sync: bool,
    syncing: Option<JoinHandle<io::Result<()>>>,
    /// The destination, if that was found to be the download already.
    same: Option<Region>,
}

impl Partial {
    pub fn open(destination: PathBuf) -> Result<Self> {
        let path = destination.with_added_extension("part");
        let note = path.with_added_extension("etag");
        let file = File::options().read(true).append(true).create(true).open(&path);
        let file = file.with_context(|| format!("cannot write {}", path.display()))?;
        // Some network file systems have no locks, and a pull there goes ahead without.
        let is_taken = matches!(file.try_lock(), Err(fs::TryLockError::WouldBlock));
        let opened = file.metadata()?;
        // The pull that had the lock may have given the file its final name since it was opened here.
        let is_in_place = fs::metadata(&path).is_ok_and(|named| named.ino() == opened.ino());
        ensure!(!is_taken && is_in_place, Taken(destination));
        let etag = fs::read_to_string(&note).ok().filter(|etag| etag.bytes().all(|byte| byte.is_ascii_graphic()));
        let must_sync = destination.exists();
        Ok(Self {
            file,
            path,
            destination,
            note,
            etag: etag.unwrap_or_default(),
            len: opened.len(),
            hasher: None,
            must_sync,
            syncing: None,
            same: None,
        })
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
            self.hasher = Some(hashed(&Region::whole(self.file.try_clone()?)?)?);
        }
        Ok(())
    }

    /// The file that it would replace.
    pub fn replaced(&self) -> Option<Region> {
        File::open(&self.destination).and_then(Region::whole).ok()
    }

    /// Leaves that file in place, in its stead.
    pub fn settle_for(&mut self, file: Region) -> Result<()> {
        self.hasher = self.hasher.as_ref().map(|_| hashed(&file)).transpose()?;
        self.same = Some(file);
        Ok(())
    }

    pub fn size(&self) -> u64 {
        self.same.as_ref().map_or(self.len, Region::len)
    }

    pub fn sha256(&self) -> Option<Digest> {
        self.hasher.clone().map(Sha256::finish)
    }

    pub fn write(&mut self, bytes: &[u8]) -> Result<()> {
        self.file.write_all(bytes).with_context(|| self.unwritable())?;
        self.hasher.iter_mut().for_each(|hasher| hasher.update(bytes));
        let before = self.len;
        self.len += bytes.len() as u64;
        let is_due = self.must_sync && before / SYNC_EVERY < self.len / SYNC_EVERY;
        if is_due && self.syncing.as_ref().is_none_or(JoinHandle::is_finished) {
            self.await_sync()?;
            let file = self.file.try_clone()?;
            self.syncing = Some(thread::spawn(move || file.sync_data()));
        }
        Ok(())
    }

    /// The system reports a failed write to one sync alone.
    fn await_sync(&mut self) -> Result<()> {
        let outcome = self.syncing.take().map(|thread| thread.join().expect("a sync does not panic"));
        outcome.unwrap_or(Ok(())).with_context(|| self.unwritable())
    }

    pub fn finish(&mut self) -> Result<()> {
        if self.same.is_some() {
            return Ok(());
        }
        if let Ok(replaced) = fs::metadata(&self.destination) {
            // Some file systems have no permissions.
            self.file.set_permissions(replaced.permissions()).ok();
        }
        if self.must_sync {
            self.file.sync_all().with_context(|| self.unwritable())?;
            self.await_sync()?;
        }
        fs::rename(&self.path, &self.destination).with_context(|| self.unwritable())?;
        fs::remove_file(&self.note).ok();
        Ok(())
    }
}

fn hashed(file: &Region) -> io::Result<Sha256> {
    let mut hasher = Sha256::new();
    file.for_each_block(|block| hasher.update(block)).map(|()| hasher)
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
