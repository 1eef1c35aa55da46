//! Writes a holder's chunks: in packs as they come, and into the catalog once they are all durable.
//!
//! Until that last step no other writer can see them, so a writer that gives up can delete its packs at once.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::sync::Arc;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use futures_util::stream::{FuturesUnordered, StreamExt};

use super::lease::retry;
use super::pack::{Data, NewChunk, Pack, Written};
use super::{ChunkError, ChunkStore, Result};
use crate::catalog::{ObjectKey, PackKind};
use crate::cpu;
use crate::manifest::{Manifest, Pages};
use crate::memory::{Share, Use};
use crate::records::{Digest, HolderId};
use crate::tensor::BLOCK;

/// The plain bytes that go into one pack. It is built in memory and written in one request, so its size
/// bounds the memory of a publish.
const PACK_BYTES: u64 = 16 * BLOCK;
/// The same when no memory is spare.
const LEAST_PACK_BYTES: u64 = 4 * BLOCK;
const PACK_CHUNKS: usize = 8192;
/// About how many chunks one transaction records. Hashes fall all over an index, so each one rewrites much of it.
const SEAL_CHUNKS: u64 = 1 << 16;

pub struct Writer {
    store: ChunkStore,
    holder: HolderId,
    /// Of the pack that the waiting chunks are for.
    kind: PackKind,
    given: HashSet<Digest>,
    waiting: Vec<NewChunk>,
    waiting_bytes: u64,
    /// For those that wait in memory, which a slow client may leave there for long.
    waiting_shares: Vec<Share>,
    running: FuturesUnordered<BoxFuture<'static, Result<Written>>>,
    unsealed: Vec<Pack>,
    /// The chunks that it has made the holder reference, each with the bytes that it added to the store.
    held: HashMap<Digest, u64>,
}

impl Writer {
    pub fn new(store: &ChunkStore, holder: HolderId) -> Self {
        Self::of_kind(store, holder, PackKind::Data)
    }

    pub(super) fn of_kind(store: &ChunkStore, holder: HolderId, kind: PackKind) -> Self {
        Self {
            store: store.clone(),
            holder,
            kind,
            given: HashSet::new(),
            waiting: Vec::new(),
            waiting_bytes: 0,
            waiting_shares: Vec::new(),
            running: FuturesUnordered::new(),
            unsealed: Vec::new(),
            held: HashMap::new(),
        }
    }

    /// Takes a chunk. One that it has been given before is not read.
    pub async fn add(&mut self, chunk: NewChunk) -> Result<()> {
        let mut lacks_memory = false;
        if self.given.insert(chunk.hash) {
            // Plain bytes that wait in memory take as much room again as their pack.
            self.waiting_bytes += chunk.data.len() * if matches!(chunk.data, Data::Memory(_)) { 2 } else { 1 };
            if matches!(chunk.data, Data::Memory(_)) {
                let share = self.store.memory.spare(Use::Upload, chunk.data.len());
                lacks_memory = share.is_none() && self.waiting_bytes >= LEAST_PACK_BYTES;
                self.waiting_shares.extend(share);
            }
            self.waiting.push(chunk);
        }
        if lacks_memory || self.waiting_bytes >= PACK_BYTES || self.waiting.len() >= PACK_CHUNKS {
            self.start_pack().await?;
            while let Some(Some(written)) = self.running.next().now_or_never() {
                self.note(written?);
            }
        }
        Ok(())
    }

    /// Takes those of a manifest's chunks that it has not been given. They must be stored, and not known to be damaged.
    pub async fn share(&mut self, manifest: &Manifest) -> Result<()> {
        let hashes = BTreeSet::from_iter(manifest.chunks().filter(|hash| !self.given.contains(hash)));
        let claimed = self.store.claim(self.holder, hashes.clone(), false).await?;
        if let Some(&missing) = hashes.iter().find(|hash| !claimed.contains(hash)) {
            return Err(ChunkError::Damaged(missing));
        }
        self.note(Written { claimed, pack: None });
        Ok(())
    }

    async fn start_pack(&mut self) -> Result<()> {
        if self.waiting.is_empty() {
            return Ok(());
        }
        let share = self.room_for_pack().await?;
        let store = self.store.clone();
        let holder = self.holder;
        let kind = self.kind;
        let chunks = std::mem::take(&mut self.waiting);
        self.waiting_bytes = 0;
        self.waiting_shares.clear();
        self.running.push(Box::pin(cpu::spawn(async move {
            let _share = share;
            store.write_pack(holder, kind, chunks).await
        })));
        Ok(())
    }

    /// A writer waits its turn for one pack. It builds more at once only with memory that is spare.
    async fn room_for_pack(&mut self) -> Result<Share> {
        let has_bases = self.waiting.iter().any(|chunk| chunk.base.is_some());
        let cost = if has_bases { 2 * self.waiting_bytes } else { self.waiting_bytes };
        let at_once = (cpu::threads() + if self.store.bucket.is_remote() { 4 } else { 2 }).min(32);
        loop {
            if self.running.len() < at_once
                && let Some(share) = self.store.memory.spare(Use::Pack, cost)
            {
                return Ok(share);
            }
            match self.running.next().await {
                Some(written) => self.note(written?),
                None => return Ok(self.store.memory.take(Use::Pack, cost).await),
            }
        }
    }

    fn note(&mut self, Written { claimed, pack }: Written) {
        for hash in claimed {
            self.held.entry(hash).or_default();
        }
        self.unsealed.extend(pack);
    }

    /// Makes every chunk so far durable, recorded, and referenced by the holder.
    pub async fn seal(&mut self) -> Result<()> {
        self.start_pack().await?;
        while let Some(written) = self.running.next().await {
            self.note(written?);
        }
        let catalog = &self.store.catalog;
        let holder = self.holder;
        for packs in cpu::batches(&self.unsealed, SEAL_CHUNKS, |pack| pack.chunks.len() as u64) {
            let keys: Vec<&ObjectKey> = packs.iter().map(|pack| &pack.key).collect();
            let chunks: Vec<_> = packs.iter().flat_map(|pack| &pack.chunks).collect();
            let repairs: Vec<_> = packs.iter().flat_map(|pack| pack.repairs.clone()).collect();
            retry(|| async {
                let mut tx = catalog.begin().await?;
                if !tx.seal_packs(holder, &keys).await? {
                    return Err(ChunkError::LeaseLost);
                }
                let taken = tx.add_chunks(holder, chunks.clone()).await?;
                tx.mark_packs_examined(&keys, taken == chunks.len() as u64).await?;
                tx.note_vacated(&repairs).await?;
                Ok(tx.commit().await?)
            })
            .await?;
            self.held.extend(chunks.iter().map(|chunk| (chunk.hash, chunk.stored_size)));
        }
        self.unsealed.clear();
        Ok(())
    }

    /// How many bytes it has added to the store, as far as it has sealed.
    pub fn added(&self) -> u64 {
        self.held.values().sum()
    }

    /// Stores the manifest of what has been added, and seals. Lets go of all that the manifest does not name: the bases
    /// of deltas, which those now keep alive, and chunks of a wrong forecast.
    ///
    /// Returns how many bytes the manifest's chunks added to the store.
    pub async fn finish(&mut self, manifest: &Arc<Manifest>) -> Result<u64> {
        let shared = manifest.clone();
        let pages = cpu::spawn(cpu::run_sized(manifest.weight(), move || shared.pages()));
        self.start_pack().await?;
        let Pages { root: (root, root_page), others } = pages.await?;
        let mut needed: HashSet<Digest> = manifest.chunks().collect();
        self.kind = PackKind::Manifests;
        self.store.cache_written(root, root_page.clone()).await?;
        let all = [others, vec![(root, root_page)]].concat();
        for (hash, page) in &all {
            self.add(NewChunk::plain(*hash, page.clone())).await?;
        }
        self.seal().await?;
        let added = needed.iter().map(|hash| self.held.get(hash).expect("every chunk has been added")).sum();
        needed.extend(all.into_iter().map(|(hash, _)| hash));
        let unneeded = self.held.keys().copied().filter(|hash| !needed.contains(hash)).collect();
        let mut tx = self.store.catalog.begin().await?;
        tx.release_chunks(self.holder, unneeded).await?;
        // A failover may have lost some that were claimed earlier.
        if tx.count_references(self.holder).await? < needed.len() {
            return Err(ChunkError::LeaseLost);
        }
        tx.set_manifest_digest(self.holder, root).await?;
        tx.commit().await?;
        Ok(added)
    }

    /// Deletes the packs that have not been sealed. Any that this fails to delete are left to the collector.
    pub async fn discard(mut self) {
        while let Some(written) = self.running.next().await {
            self.unsealed.extend(written.ok().and_then(|written| written.pack));
        }
        for packs in self.unsealed.chunks(256) {
            // The catalog decides which are unsealed, because a commit that seemed to fail may have happened.
            let delete = async {
                let mut tx = self.store.catalog.begin().await?;
                let keys: Vec<&ObjectKey> = packs.iter().map(|pack| &pack.key).collect();
                let unsealed = tx.trash_unsealed_packs(self.holder, &keys).await?;
                // A recovery may be taking them back out of the trash.
                let may_delete = !tx.instance().await?.behind;
                tx.commit().await?;
                if may_delete { self.store.delete_trashed(&unsealed).await } else { Ok(()) }
            };
            if let Err(error) = delete.await {
                return tracing::warn!(%error, "unused packs were left to the collector");
            }
        }
    }
}
