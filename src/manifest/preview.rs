//! The chunks that a file will probably be cut into, listed as its bytes arrive.

use std::path::Path;
use std::sync::Arc;

use super::inspect::{Outline, outline};
use super::{Manifest, Reading, Scanned, Spooled};
use crate::formats::{Forecast, Region, Scratch, limits};
use crate::tensor::{BLOCK, Dtype};

pub struct Preview {
    /// Names and views, without hashes: enough to find bases in a parent.
    pub manifest: Arc<Manifest>,
    forecast: Forecast,
    dtypes: Vec<Option<Dtype>>,
    /// The storage that is arriving, its place, and how many of its chunks have been listed.
    current: Option<(u32, Region, usize)>,
}

impl Preview {
    /// Nothing for a format that cannot be foreseen, or a file that will be refused.
    pub fn of(arrived: &Region, reading: Reading, spool: &Path) -> Option<Self> {
        let (mut checkpoint, forecast) = Forecast::of(arrived, &Scratch::new(spool, limits::EXPANSION_FLOOR).ok()?)?;
        let Outline { mut manifest, views, .. } = outline(&mut checkpoint, reading, u64::MAX).ok()?;
        manifest.tensors = views.into_iter().map(|view| Scanned::default().tensor(view)).collect();
        let dtypes = checkpoint.storages.iter().map(|storage| storage.dtype).collect();
        Some(Self { manifest: Arc::new(manifest), forecast, dtypes, current: None })
    }

    /// The chunks that have become whole since the last call, each with its index in its storage.
    pub fn advance(&mut self, arrived: &Region) -> Vec<(Spooled, usize)> {
        let mut chunks = Vec::new();
        while let Some((storage, region, index)) =
            self.current.take().or_else(|| self.forecast.next_storage(arrived).map(|(id, region)| (id, region, 0)))
        {
            let (piece, dtype) = (region.after(index as u64 * BLOCK).first(BLOCK), self.dtypes[storage as usize]);
            if piece.len() == 0 || dtype.is_none() {
                continue;
            } else if piece.offset_in(arrived).is_none() {
                self.current = Some((storage, region, index));
                break;
            }
            chunks.push((Spooled { storage, dtype, pieces: vec![piece], crc32: 0 }, index));
            self.current = Some((storage, region, index + 1));
        }
        chunks
    }
}
