//! Receives an upload into a nameless file, taking each file's SHA-256 while the next bytes arrive.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use bytes::Bytes;
use futures_util::{Stream, TryStreamExt};
use sha2::{Digest as _, Sha256};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, watch};
use tokio::task::{JoinHandle, spawn_blocking};

use crate::error::{Error, Result};
use crate::formats::limits::FILES as MAX_FILES;
use crate::formats::{Region, Upload, UploadedFile};
use crate::store::ensure_room;
use crate::tensor::Digest;

const STRIDE: usize = 2 << 20;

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
    file: Arc<File>,
    len: u64,
    reserved: u64,
    files: Vec<UploadedFile>,
    arrived: watch::Sender<Vec<(String, Region)>>,
}

/// The name of each file that has begun to arrive, and as much of it as is in the spool.
pub struct Arrivals(watch::Receiver<Vec<(String, Region)>>);

impl Arrivals {
    /// Waits until a file has more than `len` bytes. Nothing if the next one begins first.
    pub async fn beyond(&mut self, file: usize, len: u64) -> Option<(String, Region)> {
        let is_longer = |(_, region): &(String, Region)| region.len() > len;
        match self.0.wait_for(|files| files.len() > file + 1 || files.get(file).is_some_and(is_longer)).await {
            Ok(files) => return Some(files[file].clone()).filter(is_longer),
            Err(_ended) => {}
        }
        std::future::pending().await
    }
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
        let file = Arc::new(tempfile::tempfile_in(&self.folder)?);
        let mut spooling = Spooling {
            spool: self.clone(),
            _slot: self.slot()?,
            file,
            len: 0,
            reserved: 0,
            files: Vec::new(),
            arrived: watch::Sender::default(),
        };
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

async fn finished<T>(task: JoinHandle<T>) -> io::Result<T> {
    task.await.map_err(io::Error::other)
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

    pub async fn add(&mut self, name: &str, body: impl Stream<Item = Result<Bytes>>) -> Result<()> {
        let name = name.strip_prefix("./").unwrap_or(name);
        check_file_name(name)?;
        if self.files.iter().any(|file| file.name == name) {
            return Err(Error::Invalid(format!(
                "the file name `{name}` is given twice; set others with `-F 'file=@PATH;filename=NAME'`"
            )));
        } else if self.files.len() == MAX_FILES {
            return Err(Error::Invalid(format!("the upload is over the limit of {MAX_FILES} files")));
        }
        let mut body = std::pin::pin!(body);
        let start = self.len;
        self.arrived.send_modify(|files| files.push((name.into(), self.region_from(start))));
        let (mut hashing, mut writing) = (tokio::spawn(async { Sha256::new() }), tokio::spawn(async { Ok(()) }));
        let mut ended = false;
        while !ended {
            let (mut frames, mut len) = (Vec::new(), 0);
            while len < STRIDE && !ended {
                match body.try_next().await? {
                    Some(frame) => (len += frame.len(), frames.push(frame)).0,
                    None => ended = true,
                }
            }
            self.reserve(self.len + len as u64)?;
            ensure_room(&self.spool.folder, len as u64)?;
            let (mut hasher, shared) = (finished(hashing).await?, frames.clone());
            hashing = spawn_blocking(move || {
                shared.iter().for_each(|frame| hasher.update(frame));
                hasher
            });
            finished(writing).await??;
            self.announce(start);
            let (file, position) = (self.file.clone(), self.len);
            writing = spawn_blocking(move || {
                frames
                    .iter()
                    .try_fold(position, |at, frame| file.write_all_at(frame, at).map(|()| at + frame.len() as u64))
                    .map(drop)
            });
            self.len += len as u64;
        }
        finished(writing).await??;
        self.announce(start);
        let sha256 = Digest(finished(hashing).await?.finalize().into());
        self.files.push(UploadedFile { name: name.into(), region: self.region_from(start), sha256 });
        Ok(())
    }

    fn region_from(&self, start: u64) -> Region {
        Region::new(self.file.clone(), start, self.len - start)
    }

    fn announce(&self, start: u64) {
        self.arrived.send_modify(|files| files[self.files.len()].1 = self.region_from(start));
    }

    pub fn arrivals(&self) -> Arrivals {
        Arrivals(self.arrived.subscribe())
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
