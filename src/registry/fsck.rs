//! Verifies every stored chunk and manifest, and names the versions that damage touches.

use std::collections::HashSet;
use std::sync::Arc;

use futures_util::stream::{self, StreamExt, TryStreamExt};
use indexmap::IndexSet;
use serde::Serialize;

use super::Registry;
use super::fetch::Fetched;
use crate::catalog::Location;
use crate::cpu;
use crate::error::Result;
use crate::records::Digest;

#[derive(Debug, Default, Serialize, utoipa::ToSchema)]
pub struct Checked {
    pub ok: bool,
    /// The chunks that were read, and their stored size.
    pub chunks: u64,
    pub bytes: u64,
    pub damaged_chunks: u64,
    /// Publishing the same file again repairs each.
    pub damaged_versions: Vec<String>,
}

impl Registry {
    /// Decodes chunks, brings their damage marks up to date, and returns the damaged ones.
    pub(super) async fn check(&self, chunks: &[Location]) -> Result<(Arc<Fetched>, HashSet<Digest>)> {
        let hashes: Vec<Digest> = chunks.iter().map(|chunk| chunk.hash).collect();
        let fetched = Arc::new(self.fetch(&hashes, &self.locate(hashes.clone()).await?).await?);
        let shared = fetched.clone();
        // One that has no row any more was collected meanwhile.
        let find = move || {
            hashes.into_iter().filter(|hash| shared.0.contains_key(hash) && shared.decode(*hash).is_err()).collect()
        };
        let damaged: HashSet<Digest> = cpu::run(find).await;
        for (location, _) in chunks.iter().filter_map(|chunk| fetched.0.get(&chunk.hash)) {
            match (damaged.contains(&location.hash), location.damaged) {
                (true, false) => self.catalog.write().await?.mark_damaged(location).await?,
                (false, true) => self.catalog.write().await?.mark_sound(location).await?,
                _ => {}
            }
        }
        Ok((fetched, damaged))
    }

    pub async fn fsck(&self) -> Result<Checked> {
        let (mut checked, mut after) = (Checked::default(), String::new());
        loop {
            let packs = self.catalog.read().await?.pack_keys(&after).await?;
            let Some(last) = packs.last() else { break };
            after = last.clone();
            let check = |pack: String| async move {
                let chunks = self.catalog.read().await?.chunks_in(&pack).await?;
                self.check(&chunks).await.map(|(_, damaged)| (chunks, damaged.len()))
            };
            let mut results = stream::iter(packs).map(check).buffer_unordered(cpu::threads().min(8));
            while let Some((chunks, damaged)) = results.try_next().await? {
                checked.chunks += chunks.len() as u64;
                checked.bytes += chunks.iter().map(|chunk| chunk.stored_size).sum::<u64>();
                checked.damaged_chunks += damaged as u64;
            }
        }
        let (holders, mut damaged) = (self.catalog.read().await?.version_holders().await?, IndexSet::new());
        for (model, number, holder) in holders {
            if !self.is_whole(holder).await? {
                damaged.insert((model, number, holder));
            }
        }
        if !damaged.is_empty() {
            // A version that was deleted meanwhile has lost its chunks rightly.
            let current: HashSet<_> = self.catalog.read().await?.version_holders().await?.into_iter().collect();
            damaged.retain(|entry| current.contains(entry));
        }
        checked.damaged_versions = damaged.iter().map(|(model, number, _)| format!("{model}@{number}")).collect();
        checked.damaged_versions.dedup();
        Ok(Checked { ok: checked.damaged_chunks == 0 && damaged.is_empty(), ..checked })
    }
}
