//! Follows a PyTorch zip from its front, without the directory at its end.
//!
//! `torch.save` writes the pickle first, and no sizes in the entries' headers. The pickle gives those of the storages,
//! and every other record is so short that the next header is found by its signature.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::ops::Range;

use super::sharded::is_shard;
use super::tensors::StorageId;
use super::{TorchFile, legacy};
use crate::formats::pickle::{Converter, Pickle};
use crate::formats::reading::Reading;
use crate::formats::{Recent, Region, Storage};
use crate::tensor::Value;

const HEADER: &[u8] = b"PK\x03\x04";
/// Holds a short record, its descriptor, and the next header up to the end of its name.
const WINDOW: u64 = 512;
/// Holds what follows the storage of a save of one tensor, and the first header of the next save.
const TAIL: u64 = 4096;

pub(in crate::formats) struct ZipWalk {
    /// The next header is at this offset, or shortly after it.
    position: u64,
    /// The index and length of each storage still to come, by its entry's name.
    awaited: HashMap<String, (u32, u64)>,
}

impl ZipWalk {
    pub fn begin(start: &Region, reading: &mut Reading) -> Option<(Value, Self)> {
        let (folder, data) = first_pickle(start)?;
        let pickle = Pickle::parse(&start.after(data)).ok()?;
        let mut storages = HashMap::new();
        let mut awaited = HashMap::new();
        for id in StorageId::all(&pickle) {
            if let Entry::Vacant(new) = storages.entry(id.key) {
                let name = format!("{folder}data/{}", new.key());
                let len = id.count.saturating_mul(id.width);
                let index = reading.storage(&name, start.endless().slice(0, len, &name).ok()?).ok()?;
                awaited.insert(name, (*new.insert(index), len));
            }
        }
        let root = Converter::new(&pickle, reading, TorchFile { storages, ..TorchFile::default() }).root().ok()?;
        Some((root, Self { position: data + pickle.len, awaited }))
    }

    /// The storages of a save that is all there, and the rest of the file if another save follows.
    pub fn through(file: &Region, mut reading: Reading) -> Option<(Vec<Storage>, Option<Region>)> {
        let (_, mut walk) = Self::begin(file, &mut reading)?;
        let mut storages = reading.found.storages;
        while !walk.awaited.is_empty() {
            let (index, place) = walk.next_storage(file)?;
            let storage = &mut storages[index as usize];
            storage.region = file.slice(place.start, place.end - place.start, &storage.name).ok()?;
        }
        let tail = file.after(walk.position).head(TAIL).ok()?;
        let starts_save = |at: &usize| {
            tail[*at..].starts_with(HEADER)
                && first_entry(&tail[*at..]).is_some_and(|(name, _)| name.ends_with("data.pkl"))
        };
        Some((storages, (0..tail.len()).find(starts_save).map(|at| file.after(walk.position + at as u64))))
    }

    pub fn next_storage(&mut self, recent: &impl Recent) -> Option<(u32, Range<u64>)> {
        loop {
            let (name, data) = first_entry(&recent.pieces(self.position..self.position + WINDOW).concat())?;
            self.position += data;
            if let Some((index, len)) = self.awaited.remove(&name) {
                self.position += len;
                return Some((index, self.position - len..self.position));
            }
        }
    }
}

/// The folder of the archive, with its slash, and where its pickle starts.
fn first_pickle(file: &Region) -> Option<(String, u64)> {
    let (name, data) = first_entry(&file.head(WINDOW).ok()?)?;
    Some((name.strip_suffix("data.pkl")?.into(), data))
}

/// The name that `torch.save` was given for a file, without its extension.
pub(in crate::formats) fn saved_name(file: &Region) -> Option<String> {
    first_pickle(file).map(|(folder, _)| folder.trim_end_matches('/').into())
}

pub(in crate::formats) fn holds_shards(file: &Region) -> bool {
    let pickle = match first_pickle(file) {
        Some((_, data)) => Pickle::parse(&file.after(data)).ok(),
        None => legacy::object(file),
    };
    pickle.is_some_and(|pickle| pickle.globals().any(is_shard))
}

/// The name in the first header among some bytes, and where its data starts, unless that is compressed.
fn first_entry(window: &[u8]) -> Option<(String, u64)> {
    let at = window.windows(4).position(|bytes| bytes == HEADER)?;
    let field = |offset: usize| Some(usize::from(u16::from_le_bytes(*window.get(at + offset..)?.first_chunk()?)));
    let method = field(8)?;
    let name_len = field(26)?;
    let extra_len = field(28)?;
    let name = String::from_utf8_lossy(window.get(at + 30..at + 30 + name_len)?).into();
    (method == 0).then_some((name, (at + 30 + name_len + extra_len) as u64))
}
