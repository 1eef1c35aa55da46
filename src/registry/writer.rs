//! Writes a holder's chunks: in packs as they come, and into the catalog once they are all durable.
//!
//! Until that last step no other writer can see them, so a writer that gives up deletes its packs at once.

use std::collections::{BTreeSet, HashMap};

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use futures_util::stream::{FuturesUnordered, StreamExt};

use super::Registry;
use super::draft::lease_lost;
use super::pack::{Data, NewChunk, Pack};
use crate::catalog::{HolderId, Location};
use crate::cpu;
use crate::error::{Error, Result};
use crate::tensor::{BLOCK, Digest};

/// The plain bytes that go into one pack. It is built in memory and written in one request.
const PACK_BYTES: u64 = 16 * BLOCK;
const PACK_CHUNKS: usize = 8192;
/// About how many chunks one transaction records. Hashes fall all over an index, so each one rewrites much of it.
const SEAL_CHUNKS: u64 = 1 << 16;

pub(super) struct Writer {
    registry: Registry,
    holder: HolderId,
    /// Every chunk that has been given, and whether the holder needs it or it was only a guess.
    given: HashMap<Digest, bool>,
    waiting: Vec<NewChunk>,
    waiting_bytes: u64,
    running: FuturesUnordered<BoxFuture<'static, Result<Option<Pack>>>>,
    written: Vec<Pack>,
    /// The stored size of the chunks that it has added for the holder.
    pub stored_bytes: u64,
}

impl Writer {
    pub fn new(registry: &Registry, holder: HolderId) -> Self {
        Self {
            registry: registry.clone(),
            holder,
            given: HashMap::new(),
            waiting: Vec::new(),
            waiting_bytes: 0,
            running: FuturesUnordered::new(),
            written: Vec::new(),
            stored_bytes: 0,
        }
    }

    pub async fn add(&mut self, chunk: NewChunk) -> Result<()> {
        let hash = chunk.hash;
        self.guess(chunk).await?;
        self.given.insert(hash, true);
        Ok(())
    }

    /// Writes a chunk that will probably be added. If it never is, it gets no row. Safe to cancel.
    pub async fn guess(&mut self, chunk: NewChunk) -> Result<()> {
        if self.given.contains_key(&chunk.hash) {
            return Ok(());
        }
        self.given.insert(chunk.hash, false);
        // Plain bytes that wait in memory take as much room again as their pack.
        self.waiting_bytes += chunk.data.len() * if matches!(chunk.data, Data::Memory(_)) { 2 } else { 1 };
        self.waiting.push(chunk);
        if self.waiting_bytes >= PACK_BYTES || self.waiting.len() >= PACK_CHUNKS {
            self.start_pack().await;
            while let Some(Some(pack)) = self.running.next().now_or_never() {
                self.written.extend(pack?);
            }
        }
        Ok(())
    }

    async fn start_pack(&mut self) {
        let (registry, holder) = (self.registry.clone(), self.holder);
        let slot = registry.pack_slots.clone().acquire_owned().await.expect("the semaphore is never closed");
        let chunks = std::mem::take(&mut self.waiting);
        self.waiting_bytes = 0;
        self.running.push(Box::pin(cpu::spawn(async move {
            let _slot = slot;
            registry.write_pack(holder, chunks).await
        })));
    }

    /// Makes the holder reference every chunk that was added. `LeaseLost` means that something was collected
    /// meanwhile: the holder, a delta's base, or a chunk that had been found stored.
    pub async fn seal(&mut self) -> Result<()> {
        if !self.waiting.is_empty() {
            self.start_pack().await;
        }
        while let Some(pack) = self.running.next().await {
            self.written.extend(pack?);
        }
        let mut needed: BTreeSet<Digest> =
            self.given.drain().filter(|(_, needed)| *needed).map(|(hash, _)| hash).collect();
        for packs in cpu::batches(&self.written, SEAL_CHUNKS, |pack| pack.chunks.len() as u64) {
            let rows: Vec<&Location> =
                packs.iter().flat_map(|pack| &pack.chunks).filter(|chunk| needed.remove(&chunk.hash)).collect();
            let (mut tx, size) =
                (self.registry.catalog.begin().await?, rows.iter().map(|row| row.stored_size).sum::<u64>());
            if !tx.seal_packs(self.holder, &packs.iter().map(|pack| pack.key.as_str()).collect::<Vec<_>>()).await? {
                return Err(Error::LeaseLost);
            }
            tx.add_chunks(self.holder, rows).await.map_err(lease_lost)?;
            tx.commit().await?;
            self.stored_bytes += size;
        }
        self.written.clear();
        for found in Vec::from_iter(needed).chunks(SEAL_CHUNKS as usize) {
            let mut tx = self.registry.catalog.begin().await?;
            if tx.claim_chunks(self.holder, found, false).await.map_err(lease_lost)?.len() < found.len() {
                return Err(Error::LeaseLost);
            }
            tx.commit().await?;
        }
        Ok(())
    }

    /// Adds and seals chunks that can be given again, which they are, without bases, if a collection got in between.
    pub async fn write_all(&mut self, chunks: impl Iterator<Item = NewChunk> + Clone) -> Result<()> {
        let mut attempt = 1;
        loop {
            for chunk in chunks.clone() {
                self.add(NewChunk { base: chunk.base.filter(|_| attempt == 1), ..chunk }).await?;
            }
            match self.seal().await {
                Err(Error::LeaseLost) if attempt < 4 => self.discard().await,
                outcome => return outcome,
            }
            attempt += 1;
        }
    }

    /// Forgets what has not been sealed, and deletes its packs. Any that this fails to delete are left to the collector.
    pub async fn discard(&mut self) {
        while let Some(pack) = self.running.next().await {
            self.written.extend(pack.ok().flatten());
        }
        (self.given, self.waiting, self.waiting_bytes) = Default::default();
        for packs in std::mem::take(&mut self.written).chunks(256) {
            // The catalog decides which are unsealed, because a commit that seemed to fail may have happened.
            let delete = async {
                let mut tx = self.registry.catalog.begin().await?;
                let keys: Vec<&str> = packs.iter().map(|pack| pack.key.as_str()).collect();
                let unsealed = tx.trash_unsealed_packs(self.holder, &keys).await?;
                tx.commit().await?;
                self.registry.delete_trashed(&unsealed).await
            };
            if let Err(error) = delete.await {
                return tracing::warn!(%error, "unused packs were left to the collector");
            }
        }
    }
}
