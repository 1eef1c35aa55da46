//! The room in which uploads wait: one nameless file for each, within limits that they share.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::chunks::ensure_room;
use crate::error::{Error, Result};
use crate::formats::limits::FILES as MAX_FILES;
use crate::formats::{Region, Upload, UploadedFile};
use crate::records::Digest;

/// The room that all uploads share.
pub struct Spool {
    folder: std::path::PathBuf,
    pub max_upload: u64,
    max_bytes: u64,
    used: AtomicU64,
    slots: Arc<Semaphore>,
    max_uploads: usize,
}

/// One upload's share, given back when it is dropped.
pub struct Spooling {
    spool: Arc<Spool>,
    _slot: OwnedSemaphorePermit,
    pub(super) file: Region,
    len: u64,
    reserved: u64,
    files: Vec<UploadedFile>,
}

impl Spool {
    pub fn new(folder: std::path::PathBuf, max_upload: u64, max_bytes: Option<u64>, max_uploads: usize) -> Arc<Self> {
        let (max_bytes, slots) = (max_bytes.unwrap_or(u64::MAX), Arc::new(Semaphore::new(max_uploads)));
        Arc::new(Self { folder, max_upload, max_bytes, used: AtomicU64::new(0), slots, max_uploads })
    }

    /// The number of uploads in progress, and the bytes that they have reserved.
    pub fn load(&self) -> (usize, u64) {
        (self.max_uploads - self.slots.available_permits(), self.used.load(Relaxed))
    }

    pub fn slot(&self) -> Result<OwnedSemaphorePermit> {
        self.slots.clone().try_acquire_owned().map_err(|_| Error::Busy)
    }

    /// Admits an upload, refusing at once one whose stated size cannot fit.
    pub fn admit(self: &Arc<Self>, size: Option<u64>) -> Result<Spooling> {
        let file = Region::whole(tempfile::tempfile_in(&self.folder)?)?.endless();
        let mut spooling =
            Spooling { spool: self.clone(), _slot: self.slot()?, file, len: 0, reserved: 0, files: Vec::new() };
        spooling.reserve(size.unwrap_or(0))?;
        ensure_room(&self.folder, size.unwrap_or(0))?;
        Ok(spooling)
    }
}

/// A relative path that is safe to write on any client.
pub fn check_file_name(name: &str) -> Result<()> {
    let is_plain =
        |segment: &str| !matches!(segment, "" | "." | "..") && !segment.contains(|c: char| c.is_control() || c == '\\');
    match name.len() <= 1024 && name.split('/').all(is_plain) {
        true => Ok(()),
        false => Err(Error::Invalid(format!(
            "{name:?} is not a file name: use a relative path of up to 1024 bytes, without `..`, `\\` or control characters"
        ))),
    }
}

impl Spooling {
    fn reserve(&mut self, total: u64) -> Result<()> {
        let Spool { max_upload, max_bytes, used, .. } = &*self.spool;
        if total > *max_upload {
            return Err(Error::TooLarge(*max_upload));
        }
        let more = total.saturating_sub(self.reserved);
        let fits = used.fetch_update(Relaxed, Relaxed, |used| used.checked_add(more).filter(|sum| sum <= max_bytes));
        fits.map_err(|_| {
            Error::Full(format!("uploads in progress may use {max_bytes} bytes of spool, which --max-spool sets"))
        })?;
        self.reserved += more;
        Ok(())
    }

    /// Where a file that is about to arrive goes.
    pub(super) fn next_file(&self, name: &str) -> Result<Region> {
        check_file_name(name)?;
        if self.files.iter().any(|file| file.name == name) {
            return Err(Error::Invalid(format!(
                "the file name `{name}` is given twice; set others with `-F 'file=@PATH;filename=NAME'`"
            )));
        } else if self.files.len() == MAX_FILES {
            return Err(Error::Invalid(format!("the upload is over the limit of {MAX_FILES} files")));
        }
        Ok(self.file.after(self.len))
    }

    /// Makes room for more bytes of the current file.
    pub(super) fn grow(&mut self, more: u64) -> Result<()> {
        self.len += more;
        self.reserve(self.len)?;
        Ok(ensure_room(&self.spool.folder, more)?)
    }

    pub(super) fn add_file(&mut self, name: &str, region: Region, sha256: Digest) {
        self.files.push(UploadedFile { name: name.into(), region, sha256 });
    }

    pub(super) fn upload(&self) -> Upload {
        Upload { files: self.files.clone() }
    }
}

impl Drop for Spooling {
    fn drop(&mut self) {
        self.spool.used.fetch_sub(self.reserved, Relaxed);
    }
}
