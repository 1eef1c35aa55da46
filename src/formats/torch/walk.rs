//! Follows a PyTorch zip from its front, without the directory at its end.
//!
//! `torch.save` writes the pickle first, and no sizes in the entries' headers. The pickle gives those of the storages,
//! and every other record is so short that the next header is found by its signature.

use std::collections::HashMap;

use super::TorchFile;
use super::tensors::StorageId;
use crate::formats::Region;
use crate::formats::pickle::{Converter, Pickle};
use crate::formats::reading::Reading;
use crate::tensor::Value;

/// Holds a short record, its descriptor, and the next header up to the end of its name.
const WINDOW: u64 = 512;

pub(in crate::formats) struct ZipWalk {
    /// The next header is at this offset, or shortly after it.
    position: u64,
    /// The index and length of each storage still to come, by its entry's name.
    awaited: HashMap<String, (u32, u64)>,
}

impl ZipWalk {
    pub fn begin(start: &Region, reading: &mut Reading) -> Option<(Value, Self)> {
        let (name, data) = entry_near(start, 0)?;
        let (folder, pickle) = (name.strip_suffix("data.pkl")?, Pickle::parse(&start.after(data)).ok()?);
        let (mut storages, mut awaited) = (HashMap::new(), HashMap::new());
        for id in StorageId::all(&pickle) {
            if !storages.contains_key(&id.key) {
                let len = id.count.saturating_mul(id.width);
                let index = reading.storage(&id.key, start.endless().slice(0, len, &id.key).ok()?).ok()?;
                awaited.insert(format!("{folder}data/{}", id.key), (index, len));
                storages.insert(id.key, index);
            }
        }
        let root = Converter::new(&pickle, reading, TorchFile { storages, ..TorchFile::default() }).root().ok()?;
        Some((root, Self { position: data + pickle.len, awaited }))
    }

    pub fn next_storage(&mut self, arrived: &Region) -> Option<(u32, Region)> {
        // The few records before the first storage, and no more: a file of nothing else is not worth following.
        for _ in 0..16 {
            let (name, data) = entry_near(arrived, self.position)?;
            self.position = data;
            if let Some((index, len)) = self.awaited.remove(&name) {
                self.position += len;
                return Some((index, arrived.endless().slice(data, len, name).ok()?));
            }
        }
        None
    }
}

/// The name of the first uncompressed entry whose header is near `position`, and where its data starts.
fn entry_near(file: &Region, position: u64) -> Option<(String, u64)> {
    let window = file.after(position).head(WINDOW).ok()?;
    let at = window.windows(4).position(|bytes| bytes == b"PK\x03\x04")?;
    let field = |offset: usize| Some(usize::from(u16::from_le_bytes(*window.get(at + offset..)?.first_chunk()?)));
    let (method, name_len, extra_len) = (field(8)?, field(26)?, field(28)?);
    let name = String::from_utf8_lossy(window.get(at + 30..at + 30 + name_len)?).into();
    (method == 0).then_some((name, position + (at + 30 + name_len + extra_len) as u64))
}
