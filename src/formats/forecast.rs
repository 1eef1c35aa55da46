//! Foresees a file's tensors from its first bytes, while the rest is still arriving.
//!
//! Safetensors and PyTorch's zip both describe their tensors before they give the data. A forecast is only a guess at
//! what the reader will find in the whole file, and nothing that is served depends on it.

use super::reading::Reading;
use super::torch::ZipWalk;
use super::{Checkpoint, Region, Scratch, safetensors};

/// The description must lie in this many bytes. A longer one is not worth reading twice.
pub const FORECAST_BYTES: u64 = 4 << 20;

pub struct Forecast(Places);

enum Places {
    Listed(std::vec::IntoIter<(u32, Region)>),
    Walked(ZipWalk),
}

impl Forecast {
    /// The checkpoint that a file will probably hold. Its storages have their lengths, but not their places or bytes.
    pub fn of(arrived: &Region, scratch: &Scratch) -> Option<(Checkpoint, Self)> {
        let start = arrived.clone().first(FORECAST_BYTES);
        let mut reading = Reading { found: Checkpoint::default(), scratch, name: "", files: &[] };
        let (root, places) = if safetensors::detect(&start.head(4096).ok()?) {
            let root = safetensors::foresee(&start, &mut reading).ok()?;
            let regions = reading.found.storages.iter().map(|storage| storage.region.clone());
            (root, Places::Listed((0..).zip(regions).collect::<Vec<_>>().into_iter()))
        } else {
            ZipWalk::begin(&start, &mut reading).map(|(root, walk)| (root, Places::Walked(walk)))?
        };
        Some((Checkpoint { root, ..reading.found }, Self(places)))
    }

    /// The next storage's index and place, if the bytes so far show it. It may end beyond them.
    pub fn next_storage(&mut self, arrived: &Region) -> Option<(u32, Region)> {
        match &mut self.0 {
            Places::Listed(rest) => rest.next(),
            Places::Walked(walk) => walk.next_storage(arrived),
        }
    }
}
