//! The room in which uploads wait: one nameless file for each, within limits that they share.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::chunks::ensure_room;
use crate::formats::limits::FILES as MAX_FILES;
use crate::formats::{Region, Upload, UploadedFile};
use crate::records::{Digest, check_file_name};
use crate::registry::{Error, IngestError, Result};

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
    pub file: Region,
    len: u64,
    reserved: u64,
    pub(super) files: Vec<UploadedFile>,
}

impl Spool {
    pub fn new(folder: std::path::PathBuf, max_upload: u64, max_bytes: Option<u64>, max_uploads: usize) -> Arc<Self> {
        let max_bytes = max_bytes.unwrap_or(u64::MAX);
        let slots = Arc::new(Semaphore::new(max_uploads));
        Arc::new(Self { folder, max_upload, max_bytes, used: AtomicU64::new(0), slots, max_uploads })
    }

    /// The number of uploads in progress, and the bytes that they have reserved.
    pub fn load(&self) -> (usize, u64) {
        (self.max_uploads - self.slots.available_permits(), self.used.load(Relaxed))
    }

    pub fn slot(&self) -> Result<OwnedSemaphorePermit> {
        self.slots.clone().try_acquire_owned().map_err(|_| IngestError::Busy.into())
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

impl Spooling {
    fn reserve(&mut self, total: u64) -> Result<()> {
        let Spool { max_upload, max_bytes, used, .. } = &*self.spool;
        if total > *max_upload {
            return Err(IngestError::TooLarge(*max_upload).into());
        }
        let more = total.saturating_sub(self.reserved);
        let fits = used.fetch_update(Relaxed, Relaxed, |used| used.checked_add(more).filter(|sum| sum <= max_bytes));
        fits.map_err(|_| IngestError::SpoolLimit(*max_bytes))?;
        self.reserved += more;
        Ok(())
    }

    /// Where a file that is about to arrive goes.
    pub fn next_file(&self, name: &str) -> Result<Region> {
        check_file_name(name).map_err(Error::Invalid)?;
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
    pub fn grow(&mut self, more: u64) -> Result<()> {
        self.len += more;
        self.reserve(self.len)?;
        Ok(ensure_room(&self.spool.folder, more)?)
    }

    pub fn add_file(&mut self, name: &str, region: Region, sha256: Digest) {
        self.files.push(UploadedFile { name: name.into(), region, sha256 });
    }

    pub fn upload(&self) -> Upload {
        Upload { files: self.files.clone() }
    }
}

impl Drop for Spooling {
    fn drop(&mut self) {
        self.spool.used.fetch_sub(self.reserved, Relaxed);
    }
}
