//! Foresees a file's tensors from its first bytes, while the rest is still arriving.
//!
//! Safetensors and PyTorch's zip both describe their tensors before they give the data. A forecast is only a guess at
//! what the reader will find in the whole file, and decides nothing about what is published.

use std::ops::Range;

use bytes::Bytes;

use super::reading::Reading;
use super::torch::ZipWalk;
use super::{Checkpoint, Region, Scratch, Storage, safetensors};

/// The description must lie in this many bytes. A longer one is not worth reading twice.
pub const FORECAST_BYTES: u64 = 4 << 20;

/// The newest bytes of a file that is arriving.
pub trait Recent {
    fn held(&self) -> Range<u64>;

    /// As much of a range as has arrived. Nothing if its start is no longer held.
    fn pieces(&self, range: Range<u64>) -> Vec<Bytes>;
}

impl Recent for Region {
    fn held(&self) -> Range<u64> {
        0..self.len()
    }

    fn pieces(&self, range: Range<u64>) -> Vec<Bytes> {
        Vec::from_iter(self.after(range.start).head(range.end - range.start).map(Bytes::from))
    }
}

pub struct Forecast(Places);

enum Places {
    Listed(std::vec::IntoIter<(u32, Range<u64>)>),
    Walked(ZipWalk),
}

impl Forecast {
    /// The checkpoint that a file will probably hold. Its storages have their lengths, but not their places or bytes.
    pub fn of(arrived: &Region, scratch: &Scratch) -> Option<(Checkpoint, Self)> {
        let start = arrived.clone().first(FORECAST_BYTES);
        let mut reading = Reading::new("", &[], scratch);
        let (root, places) = if safetensors::detect(&start.head(4096).ok()?) {
            let root = safetensors::forecast(&start, &mut reading).ok()?;
            let place = |(index, Storage { region, .. }): (u32, &Storage)| {
                region.offset_in(&start.endless()).map(|offset| (index, offset..offset + region.len()))
            };
            let places: Option<Vec<_>> = (0..).zip(&reading.found.storages).map(place).collect();
            (root, Places::Listed(places?.into_iter()))
        } else {
            ZipWalk::begin(&start, &mut reading).map(|(root, walk)| (root, Places::Walked(walk)))?
        };
        Some((Checkpoint { root, ..reading.found }, Self(places)))
    }

    /// The next storage's index and place, if the bytes so far show it. It may end beyond them.
    pub fn next_storage(&mut self, recent: &impl Recent) -> Option<(u32, Range<u64>)> {
        match &mut self.0 {
            Places::Listed(rest) => rest.next(),
            Places::Walked(walk) => walk.next_storage(recent),
        }
    }
}
