//! Finds a file's storages without its companions, as one rank's file or one shard. Like a forecast, it is only a guess.

use super::detect::Container;
use super::reading::Reading;
use super::torch::ZipWalk;
use super::{Region, Scratch, Storage};

/// Whatever was found before anything went wrong. Not all of them need lie in the file itself.
pub fn storages_alone(file: &Region, scratch: &Scratch) -> Vec<Storage> {
    let reading = || Reading { is_rank: true, ..Reading::new("", &[], scratch) };
    let mut storages = Vec::new();
    let mut rest = Some(file.clone());
    // A `.distcp` file is many saves, one after another.
    while let Some(save) = rest {
        let (found, after) = ZipWalk::through(&save, reading()).unwrap_or_default();
        storages.extend(found);
        rest = after;
    }
    if !storages.is_empty() {
        return storages;
    }
    let mut reading = reading();
    Container::detect(file).and_then(|container| container.read(file, &mut reading)).ok();
    reading.found.storages
}
