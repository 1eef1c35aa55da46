//! A zip archive as named regions. Stored entries stay where they are; deflated ones go to the scratch file.

use std::io::{BufReader, Read};

use indexmap::IndexMap;
use zip::read::{ArchiveOffset, Config};
use zip::result::ZipError;
use zip::{CompressionMethod, ZipArchive};

use super::error::{ReadError, Result, corrupt, within};
use super::{Region, Scratch, limits};

pub(super) struct Archive {
    entries: IndexMap<String, Entry>,
    /// Where it ends in its file.
    pub end: u64,
}

pub(super) struct Entry {
    pub name: String,
    stored: Region,
    size: u64,
    method: CompressionMethod,
    /// Absent when zero: PyTorch can be told not to compute it.
    pub crc32: Option<u32>,
}

impl Archive {
    pub fn open(file: &Region, scratch: &Scratch) -> Result<Self> {
        let tail = file.after(file.len().saturating_sub(66_000)).head(66_000)?;
        if !tail.windows(22).any(|record| record.starts_with(b"PK\x05\x06")) {
            return Err(ReadError::Truncated("the zip archive, before its directory".into()));
        }
        let broken =
            |error: ZipError| corrupt(format!("its zip directory cannot be read, so it may be truncated ({error})"));
        let open_at = |archive_offset| {
            ZipArchive::with_config(Config { archive_offset }, BufReader::with_capacity(512, file.reader()))
        };
        // The library's guess at the offset overlooks PyTorch's zip64 records, and fails for a first name of 30 bytes.
        let mut archive = match open_at(ArchiveOffset::Known(0)) {
            Ok(archive) => archive,
            Err(_) if open_at(ArchiveOffset::Detect).is_ok_and(|later| later.offset() > 0) => {
                return Err(ReadError::SeveralSaves);
            }
            Err(error) => return Err(broken(error)),
        };
        within(archive.len() as u64, 2 * limits::TENSORS, "the number of zip entries")?;
        let mut entries = IndexMap::new();
        let mut inflated = 0u64;
        let directory = archive.central_directory_start();
        for index in 0..archive.len() {
            let entry = archive.by_index_raw(index).map_err(broken)?;
            let name = String::from_utf8_lossy(entry.name_raw()).replace('\\', "/");
            if entry.is_dir() || name.starts_with("__MACOSX/") {
                continue;
            }
            if entry.encrypted() {
                return Err(ReadError::Unsupported(format!(
                    "zip entry `{name}` is encrypted; upload it without a password"
                )));
            }
            let start = entry.data_start().ok_or_else(|| corrupt(format!("zip entry `{name}` has no data")))?;
            let stored = file.slice(start, entry.compressed_size(), format_args!("zip entry `{name}`"))?;
            let size = entry.size();
            let method = entry.compression();
            inflated = inflated.saturating_add(if method == CompressionMethod::STORE { 0 } else { size });
            let entry =
                Entry { name: name.clone(), stored, size, method, crc32: Some(entry.crc32()).filter(|&crc| crc != 0) };
            if let Some(twin) = entries.insert(name, entry) {
                return Err(corrupt(format!("zip entry `{}` occurs twice", twin.name)));
            }
        }
        if archive.has_duplicate_names() {
            return Err(corrupt("two zip entries have one name"));
        }
        if entries.values().map(|entry| entry.stored.len()).sum::<u64>() > file.len() {
            return Err(corrupt("zip entries overlap"));
        }
        scratch.expect(inflated)?;
        Ok(Self { entries, end: end(file, directory)? })
    }

    pub fn entries(&self) -> impl Iterator<Item = &Entry> {
        self.entries.values()
    }

    pub fn get(&self, name: &str) -> Option<&Entry> {
        self.entries.get(name)
    }
}

/// Steps over the records from the start of the directory to the one that ends the archive.
fn end(file: &Region, directory: u64) -> Result<u64> {
    let mut records = BufReader::new(file.after(directory).reader());
    let mut position = directory;
    loop {
        let mut record = Vec::new();
        records.by_ref().take(46).read_to_end(&mut record)?;
        let length = |at: usize| record.get(at..at + 2).map_or(0, |le| u64::from(le[0]) | u64::from(le[1]) << 8);
        let len = match record.get(..4) {
            Some(b"PK\x01\x02") => 46 + length(28) + length(30) + length(32),
            Some(b"PK\x05\x05") => 6 + length(4),
            Some(b"PK\x06\x06") => 12 + length(4),
            Some(b"PK\x06\x07") => 20,
            Some(b"PK\x05\x06") => return Ok(position + 22 + length(20)),
            _ => return Err(corrupt("its zip directory has no end")),
        };
        position += len;
        records.seek_relative(len as i64 - record.len() as i64)?;
    }
}

impl Entry {
    /// The contents, with the CRC left for the caller to check.
    pub fn unchecked(&self, scratch: &Scratch) -> Result<Region> {
        let what = format!("zip entry `{}`", self.name);
        let contents = match self.method {
            CompressionMethod::STORE => self.stored.clone(),
            CompressionMethod::DEFLATE => {
                let decoder = flate2::read::DeflateDecoder::new(self.stored.reader());
                scratch.keep(decoder.take(self.size.saturating_add(1)), &what)?
            }
            other => {
                return Err(ReadError::Unsupported(format!("{what} is compressed with {other}; only deflate is read")));
            }
        };
        if contents.len() == self.size {
            Ok(contents)
        } else {
            Err(corrupt(format!("{what} is not of its stated size")))
        }
    }

    pub fn contents(&self, scratch: &Scratch) -> Result<Region> {
        let contents = self.unchecked(scratch)?;
        if let Some(stated) = self.crc32 {
            let mut crc = crc32fast::Hasher::new();
            contents.for_each_block(|block| crc.update(block))?;
            if crc.finalize() != stated {
                return Err(ReadError::Checksum(self.name.clone()));
            }
        }
        Ok(contents)
    }
}
