//! Verifies every stored chunk and manifest, and names the versions that damage touches.

use std::collections::HashSet;
use std::sync::Arc;

use futures_util::stream::{self, StreamExt, TryStreamExt};
use serde::Serialize;

use super::fetch::Fetched;
use super::{ChunkError, ChunkStore, Result};
use crate::catalog::{Location, PackKey};
use crate::cpu;
use crate::records::{Digest, HolderId};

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

impl ChunkStore {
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

    /// Whether a holder's manifest is sound, and it references every chunk named there, none of them damaged.
    pub async fn is_whole(&self, holder: HolderId) -> Result<bool> {
        let mut conn = self.catalog.read().await?;
        match super::manifests::read(&mut conn, holder).await {
            Ok((_, manifest)) => {
                let referenced = conn.chunks_of(holder).await?;
                if manifest.chunks().all(|hash| referenced.contains(&hash)) {
                    return Ok(!conn.has_damaged_chunks(holder).await?);
                }
            }
            Err(ChunkError::DamagedManifest | ChunkError::Collected(_) | ChunkError::Io(_)) => {}
            Err(error) => return Err(error),
        }
        drop(conn);
        self.catalog.write().await?.mark_manifest_damaged(holder).await?;
        Ok(false)
    }

    pub async fn fsck(&self) -> Result<Checked> {
        let mut checked = Checked::default();
        let mut after = PackKey::default();
        loop {
            let packs = self.catalog.read().await?.pack_keys(&after).await?;
            let Some(last) = packs.last() else { break };
            after = last.clone();
            let check = |pack: PackKey| async move {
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
        let holders = self.catalog.read().await?.version_holders().await?;
        let mut damaged = Vec::new();
        for entry in holders {
            if !self.is_whole(entry.holder).await? {
                damaged.push(entry);
            }
        }
        if !damaged.is_empty() {
            // A version that was deleted meanwhile has lost its chunks rightly.
            let current: HashSet<_> = self.catalog.read().await?.version_holders().await?.into_iter().collect();
            damaged.retain(|entry| current.contains(entry));
        }
        checked.damaged_versions = damaged.iter().map(|entry| format!("{}@{}", entry.model, entry.number)).collect();
        checked.damaged_versions.dedup();
        Ok(Checked { ok: checked.damaged_chunks == 0 && damaged.is_empty(), ..checked })
    }
}
