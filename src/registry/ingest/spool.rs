//! The room in which uploads wait: one nameless file for each, within limits that they share.
//!
//! A stated size is only checked against what is free. An upload earns its reservation by sending, so one that states
//! much and sends little keeps nobody out.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::chunks::ensure_room;
use crate::formats::limits::FILES as MAX_FILES;
use crate::formats::{Region, Upload, UploadedFile};
use crate::memory::{Memory, Share, Use};
use crate::records::{Digest, check_file_name};
use crate::registry::{Error, IngestError, Result};

/// An upload has reserved this many times what it has sent, up to its stated size.
const LEAD: u64 = 4;
/// The memory of an upload's bytes on their way in. It does not wait for this, since the slots are few.
const BUFFER_BYTES: u64 = 4 << 20;

/// The room that all uploads share.
pub struct Spool {
    folder: std::path::PathBuf,
    pub max_upload: u64,
    max_bytes: u64,
    used: AtomicU64,
    slots: Arc<Semaphore>,
    max_uploads: usize,
    memory: Memory,
}

/// Leave to upload, with the memory for it.
pub struct Slot {
    _permit: OwnedSemaphorePermit,
    _share: Share,
}

/// One upload's share, given back when it is dropped.
pub struct Spooling {
    spool: Arc<Spool>,
    _slot: Slot,
    stated: u64,
    pub file: Region,
    len: u64,
    reserved: u64,
    pub(super) files: Vec<UploadedFile>,
}

impl Spool {
    pub fn new(
        folder: std::path::PathBuf,
        max_upload: u64,
        max_bytes: Option<u64>,
        max_uploads: usize,
        memory: Memory,
    ) -> Arc<Self> {
        let max_bytes = max_bytes.unwrap_or(u64::MAX);
        let slots = Arc::new(Semaphore::new(max_uploads));
        Arc::new(Self { folder, max_upload, max_bytes, used: AtomicU64::new(0), slots, max_uploads, memory })
    }

    /// The number of uploads in progress, and the bytes that they have reserved.
    pub fn load(&self) -> (usize, u64) {
        (self.max_uploads - self.slots.available_permits(), self.used.load(Relaxed))
    }

    pub fn slot(&self) -> Result<Slot> {
        let permit = self.slots.clone().try_acquire_owned().map_err(|_| IngestError::Busy)?;
        Ok(Slot { _permit: permit, _share: self.memory.charge(Use::Upload, BUFFER_BYTES) })
    }

    /// Admits an upload, refusing at once one whose stated size cannot fit.
    pub fn admit(self: &Arc<Self>, size: Option<u64>) -> Result<Spooling> {
        let stated = size.unwrap_or(0);
        if stated > self.max_upload {
            return Err(IngestError::TooLarge(self.max_upload).into());
        } else if self.used.load(Relaxed).saturating_add(stated) > self.max_bytes {
            return Err(IngestError::SpoolLimit(self.max_bytes).into());
        }
        ensure_room(&self.folder, stated)?;
        let slot = self.slot()?;
        let file = Region::whole(tempfile::tempfile_in(&self.folder)?)?.endless();
        Ok(Spooling { spool: self.clone(), _slot: slot, stated, file, len: 0, reserved: 0, files: Vec::new() })
    }
}

impl Spooling {
    /// Whether there was room.
    fn reserve(&mut self, total: u64) -> bool {
        let Spool { max_bytes, used, .. } = &*self.spool;
        let more = total.saturating_sub(self.reserved);
        let fits = used.fetch_update(Relaxed, Relaxed, |used| used.checked_add(more).filter(|sum| sum <= max_bytes));
        self.reserved += fits.map_or(0, |_| more);
        fits.is_ok()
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
        if self.len > self.spool.max_upload {
            return Err(IngestError::TooLarge(self.spool.max_upload).into());
        }
        let earned = self.len.saturating_mul(LEAD).min(self.stated).max(self.len);
        if !self.reserve(earned) && !self.reserve(self.len) {
            return Err(IngestError::SpoolLimit(self.spool.max_bytes).into());
        }
        Ok(())
    }

    /// Refuses bytes that would fill the disk.
    pub fn ensure_room(&self, more: u64) -> Result<()> {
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
