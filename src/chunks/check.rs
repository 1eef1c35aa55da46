//! Verifies every stored chunk, manifest and record, and names the versions that damage touches.

use std::collections::{BTreeSet, HashSet};
use std::sync::Arc;

use futures_util::stream::{self, StreamExt, TryStreamExt};
use serde::Serialize;

use super::fetch::Fetched;
use super::manifests::Stored;
use super::{ChunkError, ChunkStore, Result};
use crate::catalog::{Location, ObjectKey};
use crate::cpu;
use crate::memory::Use;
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
    /// Records that were damaged or gone, and have been written again.
    pub rewritten_records: u64,
}

#[derive(PartialEq)]
enum Health {
    Whole,
    DamagedChunks,
    /// Its manifest cannot be read, or names chunks that it does not reference.
    LacksReferences,
}

pub(super) struct Damage {
    pub versions: Vec<String>,
    pub lacks_references: bool,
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
        Ok(self.check_holder(holder, false).await? == Health::Whole)
    }

    /// With `claim`, the holder first takes the references that it lacks, as far as their chunks exist.
    async fn check_holder(&self, holder: HolderId, claim: bool) -> Result<Health> {
        match async { self.read_manifest(holder, self.manifest_digest(holder).await?).await }.await {
            Ok(Stored { manifest, pages }) => {
                let referenced = self.catalog.read().await?.chunks_of(holder).await?;
                let lacking: BTreeSet<Digest> =
                    manifest.chunks().chain(pages).filter(|hash| !referenced.contains(hash)).collect();
                let count = lacking.len();
                if count == 0 || (claim && self.claim(holder, lacking, true).await?.len() == count) {
                    let is_damaged = self.catalog.read().await?.has_damaged_chunks(holder).await?;
                    return Ok(if is_damaged { Health::DamagedChunks } else { Health::Whole });
                }
            }
            Err(ChunkError::DamagedManifest | ChunkError::Collected(_)) => {}
            Err(error) => return Err(error),
        }
        self.catalog.write().await?.mark_manifest_damaged(holder).await?;
        Ok(Health::LacksReferences)
    }

    pub async fn fsck(&self) -> Result<Checked> {
        let mut checked = Checked::default();
        let mut after = ObjectKey::default();
        loop {
            let packs = self.catalog.read().await?.pack_keys(&after).await?;
            let Some(last) = packs.last() else { break };
            after = last.clone();
            let check = |pack: ObjectKey| async move {
                let chunks = self.catalog.read().await?.chunks_in(&pack).await?;
                let _share = self.memory.take(Use::Batch, chunks.iter().map(|chunk| chunk.size).sum()).await;
                self.check(&chunks).await.map(|(_, damaged)| (chunks, damaged.len()))
            };
            let mut results = stream::iter(packs).map(check).buffer_unordered(cpu::threads().min(8));
            while let Some((chunks, damaged)) = results.try_next().await? {
                checked.chunks += chunks.len() as u64;
                checked.bytes += chunks.iter().map(|chunk| chunk.stored_size).sum::<u64>();
                checked.damaged_chunks += damaged as u64;
            }
        }
        checked.damaged_versions = self.damaged_versions(false).await?.versions;
        checked.rewritten_records = self.check_records().await?;
        Ok(Checked { ok: checked.damaged_chunks == 0 && checked.damaged_versions.is_empty(), ..checked })
    }

    /// Those with a damaged manifest, or a chunk that is missing or known to be damaged.
    pub(super) async fn damaged_versions(&self, claim: bool) -> Result<Damage> {
        let holders = self.catalog.read().await?.version_holders().await?;
        let mut damaged = Vec::new();
        for entry in holders {
            match self.check_holder(entry.holder, claim).await? {
                Health::Whole => {}
                // Deleting a damaged version is a remedy, though it keeps what references it can.
                _ if entry.is_deleted => {}
                health => damaged.push((entry, health)),
            }
        }
        if !damaged.is_empty() {
            // A version that was deleted meanwhile has lost its chunks rightly.
            let current: HashSet<_> = self.catalog.read().await?.version_holders().await?.into_iter().collect();
            damaged.retain(|(entry, _)| current.contains(entry));
        }
        let mut versions = Vec::from_iter(damaged.iter().map(|(entry, _)| format!("{}@{}", entry.model, entry.number)));
        versions.dedup();
        Ok(Damage { versions, lacks_references: damaged.iter().any(|(_, health)| *health == Health::LacksReferences) })
    }
}
