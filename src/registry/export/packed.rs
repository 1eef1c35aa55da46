//! Finds the version that a pull's local chunks are of, so that the rest can go as deltas on them.

use std::collections::HashSet;
use std::sync::Arc;

use crate::chunks::Receiver;
use crate::manifest::Download;
use crate::memory::Use;
use crate::records::{Digest, HolderId, Version};
use crate::registry::{Caller, Export, Prepared, Result};

/// What a client says that it has. Nothing here is believed: it only chooses among what the client may read.
pub struct Holding {
    pub chunks: Vec<Digest>,
    /// The number of the version that they are of, if it knows.
    pub version: Option<i64>,
}

impl Export {
    /// Makes a download one of packets. `download` is absent for an uploaded file.
    pub async fn pack(
        &self,
        prepared: Prepared,
        version: &Version,
        download: Option<&Download>,
        mut holding: Holding,
        caller: &Caller,
    ) -> Result<Prepared> {
        let share = self.chunks.memory.charge(Use::Plan, 3 * size_of_val(&holding.chunks[..]) as u64);
        // Clients list them in any order, and those that hold the same ones should share their frames.
        holding.chunks.sort_unstable();
        let manifest = &prepared.plan.manifest;
        let wanted: HashSet<Digest> = manifest.chunks().collect();
        let others = Vec::from_iter(holding.chunks.iter().copied().filter(|hash| !wanted.contains(hash)));
        let mut base = None;
        if !others.is_empty() {
            let mut conn = self.catalog.read().await?;
            let stated = holding.version.map(|number| version.model.at(number));
            if stated.is_none() {
                let reach = caller.models(&mut conn).await?;
                base = conn.closest_holder(&others, &reach).await?;
            }
            // Weights that were joined from pieces, or cast on the fly, have no stored chunk to be known by.
            let likely = stated.or_else(|| version.parent.as_ref()?.parse().ok());
            if let Some(at) = likely.filter(|at| base.is_none() && caller.reach(&at.model).is_ok()) {
                base = conn.version(&at).await?.map(|version| holder_for(&version, download));
            }
        }
        let receiver = Receiver {
            identity: Digest::of_json(&(Digest::of_digests(&holding.chunks), base)),
            held: holding.chunks.into_iter().collect(),
            bases: self.chunks.bases(manifest, base).await,
            _share: share,
        };
        Ok(Prepared { receiver: Some(Arc::new(receiver)), ..prepared })
    }
}

/// The content from which a version would most likely answer a download.
fn holder_for(version: &Version, download: Option<&Download>) -> HolderId {
    let is_default = |download: &Download| download.key.is_none() && download.casting.dtype.is_none();
    let is_original = |download: &Download| download.is_original().unwrap_or_default();
    match download {
        Some(download) if is_default(download) && !is_original(download) => version.ids.weights,
        _ => version.ids.source,
    }
}
