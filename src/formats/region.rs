//! Stretches of spooled files, and the scratch file that takes whatever a reader has to decode.

use std::fs::File;
use std::hash::{Hash, Hasher};
use std::io::{self, Read, Seek, SeekFrom};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::SystemTime;

use parking_lot::Mutex;

use super::error::{ReadError, Result, within};
use super::holes::Holes;
use super::limits;
use crate::tensor::{BLOCK, ReadAt, steps};

#[derive(Debug, Clone)]
pub struct Region {
    file: Arc<Backing>,
    start: u64,
    len: u64,
}

#[derive(Debug)]
struct Backing {
    file: File,
    holes: Mutex<Holes>,
}

impl Backing {
    fn new(file: File) -> Arc<Self> {
        Arc::new(Self { file, holes: Mutex::default() })
    }
}

impl Region {
    fn new(file: Arc<Backing>, start: u64, len: u64) -> Self {
        Self { file, start, len }
    }

    pub fn whole(file: File) -> io::Result<Self> {
        let len = file.metadata()?.len();
        Ok(Self::new(Backing::new(file), 0, len))
    }

    pub fn len(&self) -> u64 {
        self.len
    }

    /// When its file was last written.
    pub fn modified(&self) -> io::Result<SystemTime> {
        self.file.file.metadata()?.modified()
    }

    /// A part of this region, which holds `what`.
    pub fn slice(&self, offset: u64, len: u64, what: impl std::fmt::Display) -> Result<Self> {
        match offset.checked_add(len) {
            Some(end) if end <= self.len => Ok(Self::new(self.file.clone(), self.start + offset, len)),
            _ => Err(ReadError::Truncated(what.to_string())),
        }
    }

    /// Everything after `offset`.
    pub fn after(&self, offset: u64) -> Self {
        let offset = offset.min(self.len);
        Self::new(self.file.clone(), self.start + offset, self.len - offset)
    }

    /// The first `len` bytes, or all if there are fewer, as a region.
    pub fn first(mut self, len: u64) -> Self {
        self.len = self.len.min(len);
        self
    }

    /// This region and all that may yet be written after it.
    pub fn endless(&self) -> Self {
        Self::new(self.file.clone(), self.start, 1 << 60)
    }

    /// Orders regions by their open file, and then by where they start in it.
    pub fn place(&self) -> (usize, u64) {
        (Arc::as_ptr(&self.file).addr(), self.start)
    }

    /// Where this region starts in `outer`, if it lies there.
    pub fn offset_in(&self, outer: &Self) -> Option<u64> {
        let offset = self.start.checked_sub(outer.start).filter(|_| Arc::ptr_eq(&self.file, &outer.file))?;
        (offset + self.len <= outer.len).then_some(offset)
    }

    /// The first `len` bytes, or all if there are fewer.
    pub fn head(&self, len: u64) -> io::Result<Vec<u8>> {
        let mut bytes = vec![0; len.min(self.len) as usize];
        self.read_at(0, &mut bytes)?;
        Ok(bytes)
    }

    /// The bytes of a header, an index or the like.
    pub fn structure(&self) -> Result<Vec<u8>> {
        within(self.len, limits::STRUCTURE_BYTES, "the size in bytes of the file's header or index")?;
        Ok(self.head(self.len)?)
    }

    pub fn for_each_block(&self, mut visit: impl FnMut(&[u8])) -> io::Result<()> {
        for block in steps(self.len, BLOCK) {
            visit(&self.after(block.start).head(BLOCK)?);
        }
        Ok(())
    }

    pub fn write_at(&self, offset: u64, bytes: &[u8]) -> io::Result<()> {
        assert!(offset + bytes.len() as u64 <= self.len, "a write stays inside its region");
        self.file.file.write_all_at(bytes, self.start + offset)
    }

    /// Declares that a range will not be written. Reading from it is then an error.
    pub fn make_hole(&self, range: Range<u64>) {
        self.file.holes.lock().insert(self.start + range.start..self.start + range.end);
    }

    pub fn outside_holes(&self, range: Range<u64>) -> Vec<Range<u64>> {
        let parts = self.file.holes.lock().outside(self.start + range.start..self.start + range.end);
        parts.into_iter().map(|part| part.start - self.start..part.end - self.start).collect()
    }

    /// Whether anything has tried to read from a hole, anywhere in the file.
    pub fn hole_was_read(&self) -> bool {
        self.file.holes.lock().missed
    }

    /// Declares that every hole in the file has been written after all.
    pub fn forget_holes(&self) {
        *self.file.holes.lock() = Holes::default();
    }

    pub fn reader(&self) -> RegionReader {
        RegionReader { region: self.clone(), position: 0 }
    }
}

/// Regions are equal if they are the same stretch of the same open file.
impl PartialEq for Region {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.file, &other.file) && (self.start, self.len) == (other.start, other.len)
    }
}

impl Eq for Region {}

impl Hash for Region {
    fn hash<H: Hasher>(&self, state: &mut H) {
        (self.start, self.len).hash(state);
    }
}

impl ReadAt for Region {
    fn read_at(&self, offset: u64, into: &mut [u8]) -> io::Result<()> {
        if offset.saturating_add(into.len() as u64) > self.len {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        let start = self.start + offset;
        self.file.holes.lock().admit(start..start + into.len() as u64)?;
        self.file.file.read_exact_at(into, start)
    }
}

pub struct RegionReader {
    region: Region,
    position: u64,
}

impl Read for RegionReader {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        let rest = self.region.after(self.position);
        let count = rest.len.min(into.len() as u64) as usize;
        rest.read_at(0, &mut into[..count])?;
        self.position += count as u64;
        Ok(count)
    }
}

impl Seek for RegionReader {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        let position = match to {
            SeekFrom::Start(position) => Some(position),
            SeekFrom::End(delta) => self.region.len.checked_add_signed(delta),
            SeekFrom::Current(delta) => self.position.checked_add_signed(delta),
        };
        self.position = position.ok_or(io::ErrorKind::InvalidInput)?;
        Ok(self.position)
    }
}

/// A nameless temporary file, so that not even a crash leaves it behind. It enforces the expansion limit.
pub struct Scratch {
    file: Arc<Backing>,
    used: AtomicU64,
    limit: u64,
}

impl Scratch {
    pub fn new(folder: &Path, limit: u64) -> io::Result<Self> {
        Ok(Self { file: Backing::new(tempfile::tempfile_in(folder)?), used: AtomicU64::new(0), limit })
    }

    /// Refuses at once a file that declares more than the limit.
    pub fn expect(&self, len: u64) -> Result<()> {
        within(
            self.used.load(Relaxed).saturating_add(len),
            self.limit,
            "the expansion of the file, in decompressed bytes,",
        )
    }

    /// Room for the caller to fill.
    pub fn reserve(&self, len: u64) -> Result<Region> {
        self.expect(len)?;
        Ok(Region::new(self.file.clone(), self.used.fetch_add(len, Relaxed), len))
    }

    /// Keeps everything that a decoder of `what` gives.
    pub fn keep(&self, mut decoder: impl Read, what: &str) -> Result<Region> {
        let start = self.used.load(Relaxed);
        let mut buffer = Vec::new();
        loop {
            buffer.clear();
            decoder.by_ref().take(BLOCK).read_to_end(&mut buffer).map_err(|error| ReadError::decoding(what, error))?;
            if buffer.is_empty() {
                return Ok(Region::new(self.file.clone(), start, self.used.load(Relaxed) - start));
            }
            self.reserve(buffer.len() as u64)?.write_at(0, &buffer)?;
        }
    }
}
