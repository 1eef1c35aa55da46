//! Writes a holder's chunks: in packs as they come, and into the catalog once they are all durable.
//!
//! Until that last step no other writer can see them, so a writer that gives up can delete its packs at once.

use std::collections::{HashMap, HashSet};

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use futures_util::stream::{FuturesUnordered, StreamExt};

use super::lease::retry;
use super::pack::{Data, NewChunk, Pack, Written};
use super::{ChunkError, ChunkStore, Result};
use crate::catalog::PackKey;
use crate::cpu;
use crate::records::{Digest, HolderId};
use crate::tensor::BLOCK;

/// The plain bytes that go into one pack. It is built in memory and written in one request.
const PACK_BYTES: u64 = 16 * BLOCK;
const PACK_CHUNKS: usize = 8192;
/// About how many chunks one transaction records. Hashes fall all over an index, so each one rewrites much of it.
const SEAL_CHUNKS: u64 = 1 << 16;

pub struct Writer {
    store: ChunkStore,
    holder: HolderId,
    given: HashSet<Digest>,
    waiting: Vec<NewChunk>,
    waiting_bytes: u64,
    running: FuturesUnordered<BoxFuture<'static, Result<Written>>>,
    unsealed: Vec<Pack>,
    /// The chunks that it has made the holder reference, each with the bytes that it added to the store.
    held: HashMap<Digest, u64>,
}

impl Writer {
    pub fn new(store: &ChunkStore, holder: HolderId) -> Self {
        Self {
            store: store.clone(),
            holder,
            given: HashSet::new(),
            waiting: Vec::new(),
            waiting_bytes: 0,
            running: FuturesUnordered::new(),
            unsealed: Vec::new(),
            held: HashMap::new(),
        }
    }

    /// Takes a chunk. One that it has been given before is not read.
    pub async fn add(&mut self, chunk: NewChunk) -> Result<()> {
        if self.given.insert(chunk.hash) {
            // Plain bytes that wait in memory take as much room again as their pack.
            self.waiting_bytes += chunk.data.len() * if matches!(chunk.data, Data::Memory(_)) { 2 } else { 1 };
            self.waiting.push(chunk);
        }
        if self.waiting_bytes >= PACK_BYTES || self.waiting.len() >= PACK_CHUNKS {
            self.start_pack().await;
            while let Some(Some(written)) = self.running.next().now_or_never() {
                self.note(written?);
            }
        }
        Ok(())
    }

    async fn start_pack(&mut self) {
        let store = self.store.clone();
        let holder = self.holder;
        let slot = store.pack_slots.clone().acquire_owned().await.expect("the semaphore is never closed");
        let chunks = std::mem::take(&mut self.waiting);
        self.waiting_bytes = 0;
        self.running.push(Box::pin(cpu::spawn(async move {
            let _slot = slot;
            store.write_pack(holder, chunks).await
        })));
    }

    fn note(&mut self, Written { claimed, pack }: Written) {
        for hash in claimed {
            self.held.entry(hash).or_default();
        }
        self.unsealed.extend(pack);
    }

    /// Makes every chunk so far durable, recorded, and referenced by the holder.
    pub async fn seal(&mut self) -> Result<()> {
        if !self.waiting.is_empty() {
            self.start_pack().await;
        }
        while let Some(written) = self.running.next().await {
            self.note(written?);
        }
        let catalog = &self.store.catalog;
        let holder = self.holder;
        for packs in cpu::batches(&self.unsealed, SEAL_CHUNKS, |pack| pack.chunks.len() as u64) {
            let keys: Vec<&PackKey> = packs.iter().map(|pack| &pack.key).collect();
            let chunks: Vec<_> = packs.iter().flat_map(|pack| &pack.chunks).collect();
            retry(|| async {
                let mut tx = catalog.begin().await?;
                if !tx.seal_packs(holder, &keys).await? {
                    return Err(ChunkError::LeaseLost);
                }
                tx.add_chunks(holder, chunks.clone()).await?;
                Ok(tx.commit().await?)
            })
            .await?;
            self.held.extend(chunks.iter().map(|chunk| (chunk.hash, chunk.stored_size)));
        }
        self.unsealed.clear();
        Ok(())
    }

    /// Seals, and lets go of all that is not `needed`: the bases of deltas, which those now keep alive, and chunks of
    /// a wrong forecast. Returns how many bytes the needed chunks added to the store.
    pub async fn finish(&mut self, needed: impl Iterator<Item = Digest>) -> Result<u64> {
        self.seal().await?;
        let mut added = 0;
        for hash in needed.collect::<HashSet<_>>() {
            added += self.held.remove(&hash).expect("every chunk that is needed has been added");
        }
        if !self.held.is_empty() {
            let mut tx = self.store.catalog.begin().await?;
            tx.release_chunks(self.holder, self.held.drain().map(|(hash, _)| hash).collect()).await?;
            tx.commit().await?;
        }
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
                let keys: Vec<&PackKey> = packs.iter().map(|pack| &pack.key).collect();
                let unsealed = tx.trash_unsealed_packs(self.holder, &keys).await?;
                tx.commit().await?;
                self.store.delete_trashed(&unsealed).await
            };
            if let Err(error) = delete.await {
                return tracing::warn!(%error, "unused packs were left to the collector");
            }
        }
    }
}
