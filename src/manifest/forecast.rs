//! The chunks that a file will probably be cut into, listed as its bytes arrive.

use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use super::inspect::{Outline, outline};
use super::{Manifest, Reading};
use crate::formats::{Forecast, Recent, Region, Scratch, limits};
use crate::normalize::{Flattened, as_group, select};
use crate::tensor::{BLOCK, Dtype};

/// A reader searches this much of a file's end for a zip's directory, so chunks that near the end are not listed.
const FILE_TAIL: u64 = 128 << 10;
/// A reader's buffer takes in the start of a storage with the header before it.
const STORAGE_HEAD: u64 = 4096;

pub struct ChunkForecast {
    /// Names and views, without hashes: enough to find bases in a parent.
    pub manifest: Arc<Manifest>,
    forecast: Forecast,
    /// Each storage's type, and whether the scan of its chunks is that of all its tensors too.
    storages: Vec<(Option<Dtype>, bool)>,
    /// The storage that is arriving, what is left of it, and how many of its chunks have been listed.
    current: Option<(u32, Range<u64>, usize)>,
}

pub struct ForecastChunk {
    pub storage: u32,
    /// Its place among the storage's chunks, and in the file.
    pub index: usize,
    pub range: Range<u64>,
    pub dtype: Dtype,
    /// The part that nothing will read, once the chunk is scanned and stored.
    pub unread: Range<u64>,
}

impl ForecastChunk {
    pub fn len(&self) -> u64 {
        self.range.end - self.range.start
    }
}

impl ChunkForecast {
    /// How far back from the newest byte a chunk that is not yet listed can start.
    pub const REACH: u64 = BLOCK + FILE_TAIL;

    /// Nothing for a format that cannot be forecast, or a file that will be refused.
    pub fn of(start: &Region, reading: Reading, spool: &Path) -> Option<Self> {
        let (mut checkpoint, forecast) = Forecast::of(start, &Scratch::new(spool, limits::EXPANSION_FLOOR).ok()?)?;
        checkpoint.root = as_group(checkpoint.root);
        let flat = Flattened::of(&checkpoint.root).ok()?;
        let selection = select(&checkpoint, &flat, reading.key.as_deref()).ok()?;
        let Outline { manifest, .. } = outline(&checkpoint, &flat, selection, reading.naming().ok()?, u64::MAX).ok()?;
        let mut storages: Vec<_> = checkpoint.storages.iter().map(|storage| (storage.dtype, true)).collect();
        for view in manifest.views() {
            let storage = &checkpoint.storages[view.storage as usize];
            storages[view.storage as usize].1 &= storage.is_filled_by(view) && storage.dtype == Some(view.dtype);
        }
        Some(Self { manifest: Arc::new(manifest), forecast, storages, current: None })
    }

    /// The chunks that have become whole since the last call. All their bytes are among the recent ones.
    pub fn advance(&mut self, recent: &impl Recent) -> Vec<ForecastChunk> {
        let mut chunks = Vec::new();
        let held = recent.held();
        while let Some((storage, rest, index)) =
            self.current.take().or_else(|| self.forecast.next_storage(recent).map(|(id, range)| (id, range, 0)))
        {
            let range = rest.start..rest.end.min(rest.start + BLOCK);
            if range.end + FILE_TAIL > held.end {
                self.current = Some((storage, rest, index));
                break;
            }
            self.current = (range.end < rest.end).then_some((storage, range.end..rest.end, index + 1));
            if let (Some(dtype), scanned_once) = self.storages[storage as usize]
                && (held.start..range.end).contains(&range.start)
            {
                let kept = if scanned_once { STORAGE_HEAD * u64::from(index == 0) } else { BLOCK };
                chunks.push(ForecastChunk { storage, index, dtype, unread: range.start + kept..range.end, range });
            }
        }
        chunks
    }
}
