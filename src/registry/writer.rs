//! Drafts: leased holders to which chunks are written before any version points to them.
//!
//! A chunk that is already stored is only referenced. The rest go into packs, each recorded before it is written,
//! and durable before its chunks have rows. Whatever a failure leaves is therefore known to the collector.

use std::collections::HashSet;
use std::io;
use std::sync::Arc;

use bytes::Bytes;
use futures_util::stream::{FuturesUnordered, Stream, StreamExt, TryStreamExt};
use tokio_util::task::AbortOnDropHandle;

use super::Registry;
use super::fetch::Fetched;
use crate::catalog::{Conn, HolderId, Location, Time, lost_race};
use crate::cpu;
use crate::error::{Error, Result};
use crate::manifest::{self, Manifest, Spooled};
use crate::store::codec;
use crate::tensor::{BLOCK, Digest, Dtype};

/// The plain bytes that go into one pack. It is built in memory and written in one request.
const PACK_BYTES: u64 = 16 * BLOCK;
const PACK_CHUNKS: usize = 8192;
/// The most deltas between a chunk and one that stands alone.
pub(super) const MAX_DEPTH: i64 = 4;

#[derive(Clone)]
pub(super) struct NewChunk {
    pub hash: Digest,
    pub dtype: Option<Dtype>,
    /// The chunk in the same place in the parent.
    pub base: Option<Digest>,
    pub data: Data,
}

#[derive(Clone)]
pub(super) enum Data {
    Spooled(Spooled),
    Memory(Bytes),
}

impl Data {
    fn len(&self) -> u64 {
        match self {
            Self::Spooled(chunk) => chunk.len(),
            Self::Memory(bytes) => bytes.len() as u64,
        }
    }

    fn read(&self) -> io::Result<Bytes> {
        match self {
            Self::Memory(bytes) => Ok(bytes.clone()),
            Self::Spooled(chunk) => {
                let bytes = Some(chunk.read()?).filter(|bytes| crc32fast::hash(bytes) == chunk.crc32);
                bytes.map(Bytes::from).ok_or_else(|| io::Error::other("the spool changed after it was hashed"))
            }
        }
    }
}

pub(super) struct Draft {
    pub id: HolderId,
    registry: Registry,
    _renewal: AbortOnDropHandle<()>,
}

impl Registry {
    pub(super) async fn draft(&self) -> Result<Draft> {
        let (registry, lease) = (self.clone(), self.settings.lease);
        let id = self.catalog.write().await?.new_holder(Time::now() + lease).await?;
        let renewal = tokio::spawn(async move {
            loop {
                tokio::time::sleep(lease / 5).await;
                if let Err(error) =
                    async { registry.catalog.write().await?.renew_lease(id, Time::now() + lease).await }.await
                {
                    tracing::warn!(%error, "a draft's lease could not be renewed");
                }
            }
        });
        Ok(Draft { id, registry: self.clone(), _renewal: AbortOnDropHandle::new(renewal) })
    }

    /// Makes a holder reference all the chunks, and returns how many bytes that added to the store.
    pub(super) async fn write_chunks(
        &self,
        holder: HolderId,
        chunks: impl Stream<Item = Result<NewChunk>> + Send,
    ) -> Result<u64> {
        let mut chunks = std::pin::pin!(chunks);
        let (mut seen, mut running, mut added) = (HashSet::new(), FuturesUnordered::new(), 0);
        loop {
            let (mut batch, mut bytes) = (Vec::new(), 0);
            while bytes < PACK_BYTES
                && batch.len() < PACK_CHUNKS
                && let Some(chunk) = chunks.try_next().await?
            {
                if seen.insert(chunk.hash) {
                    // Plain bytes that wait in memory take as much room again as their pack.
                    bytes += chunk.data.len() * if matches!(chunk.data, Data::Memory(_)) { 2 } else { 1 };
                    batch.push(chunk);
                }
            }
            let last = bytes < PACK_BYTES && batch.len() < PACK_CHUNKS;
            if !batch.is_empty() {
                let slot = self.pack_slots.clone().acquire_owned().await.expect("the semaphore is never closed");
                let registry = self.clone();
                running.push(cpu::spawn(async move {
                    let _slot = slot;
                    registry.write_batch(holder, batch).await
                }));
            }
            if last {
                return running.try_fold(added, |sum, size| std::future::ready(Ok(sum + size))).await;
            }
            while let Some(Some(size)) = futures_util::FutureExt::now_or_never(running.next()) {
                added += size?;
            }
        }
    }

    async fn write_batch(&self, holder: HolderId, mut chunks: Vec<NewChunk>) -> Result<u64> {
        let mut attempts = 0;
        loop {
            match self.try_write_batch(holder, &chunks).await {
                // A base was collected meanwhile, or two writers met.
                Err(Error::Database(error)) if lost_race(&error) && attempts < 3 => attempts += 1,
                Err(Error::Database(error)) if lost_race(&error) => return Err(Error::LeaseLost),
                outcome => return outcome,
            }
            chunks.iter_mut().for_each(|chunk| chunk.base = None);
        }
    }

    async fn try_write_batch(&self, holder: HolderId, chunks: &[NewChunk]) -> Result<u64> {
        let mut tx = self.catalog.begin().await?;
        let stored = tx.claim_chunks(holder, &chunks.iter().map(|chunk| chunk.hash).collect::<Vec<_>>(), false).await?;
        let mut chunks: Vec<NewChunk> = chunks.iter().filter(|chunk| !stored.contains(&chunk.hash)).cloned().collect();
        let pack = if chunks.is_empty() { None } else { Some(tx.new_pack(holder).await?) };
        tx.commit().await?;
        let Some(pack) = pack else { return Ok(0) };

        let candidates = chunks.iter().filter_map(|chunk| Some([chunk.hash, chunk.base?])).flatten().collect();
        let locations = self.locate(candidates).await?;
        for chunk in &mut chunks {
            // A chunk that has a row is being repaired, and must then stand alone.
            let usable =
                |base: &Digest| locations.get(base).is_some_and(|base| !base.damaged && base.depth < MAX_DEPTH);
            chunk.base = chunk.base.filter(|base| usable(base) && !locations.contains_key(&chunk.hash));
        }
        let encode = |group: Vec<NewChunk>| {
            let (registry, locations) = (self.clone(), locations.clone());
            cpu::spawn(async move {
                let bases = registry
                    .fetch(&group.iter().filter_map(|chunk| chunk.base).collect::<Vec<_>>(), &locations)
                    .await?;
                cpu::run(move || group.iter().map(|chunk| encode(chunk, &bases)).collect::<Result<Vec<_>>>()).await
            })
        };
        let groups = cpu::batches(chunks, 2 * BLOCK, |chunk| chunk.data.len());
        let encoded: Vec<Vec<_>> =
            futures_util::stream::iter(groups).map(encode).buffered(cpu::threads()).try_collect().await?;
        let (mut rows, mut size, mut payload) = (Vec::new(), 0, Vec::new());
        for (location, bytes) in encoded.into_iter().flatten() {
            rows.push(Location { pack: pack.clone(), start: size, ..location });
            size += bytes.len() as u64;
            payload.push(bytes);
        }
        self.store.put(&pack, coalesced(payload)).await?;

        let mut tx = self.catalog.begin().await?;
        if !tx.seal_pack(holder, &pack, size).await? {
            return Err(Error::LeaseLost);
        }
        tx.add_chunks(holder, &rows).await?;
        tx.commit().await?;
        Ok(size)
    }
}

fn encode(chunk: &NewChunk, bases: &Fetched) -> Result<(Location, Bytes)> {
    let plain = chunk.data.read()?;
    // A base that cannot be read is no reason to fail.
    let base = chunk.base.and_then(|hash| Some((&bases.0.get(&hash)?.0, bases.decode(hash).ok()?)));
    let encoded = codec::encode(&plain, chunk.dtype, base.as_ref().map(|(_, bytes)| &**bytes))?;
    let base = base.map(|(location, _)| location).filter(|_| encoded.is_delta);
    let location = Location {
        hash: chunk.hash,
        size: plain.len() as u64,
        pack: String::new(),
        start: 0,
        stored_size: encoded.bytes.len() as u64,
        base: base.map(|base| base.hash),
        depth: base.map_or(0, |base| base.depth + 1),
        damaged: false,
    };
    Ok((location, encoded.bytes))
}

/// Joins runs of small buffers, so that each is not a write of its own.
pub(super) fn coalesced(buffers: Vec<Bytes>) -> Vec<Bytes> {
    let runs = buffers.chunk_by(|a, b| a.len().max(b.len()) < 32 << 10);
    runs.map(|run| if let [only] = run { only.clone() } else { run.concat().into() }).collect()
}

impl Draft {
    pub async fn put_manifest(&self, manifest: &Arc<Manifest>) -> Result<()> {
        let shared = manifest.clone();
        let body = cpu::run(move || shared.encode()).await?;
        match self.registry.catalog.write().await?.put_manifest(self.id, manifest::FORMAT, body).await {
            Err(error) if lost_race(&error) => Err(Error::LeaseLost),
            outcome => Ok(outcome?),
        }
    }

    /// Ends the lease in the transaction that points to this holder, on condition that it has not been collected.
    pub async fn settle(&self, tx: &mut Conn) -> Result<HolderId> {
        if tx.set_lease(self.id, Time(0)).await? { Ok(self.id) } else { Err(Error::LeaseLost) }
    }

    /// Ends the lease, so that a collection need not wait for it. Harmless after a commit, even one of unknown outcome.
    pub async fn release(self) {
        if let Err(error) = async { self.registry.catalog.write().await?.set_lease(self.id, Time(0)).await }.await {
            tracing::warn!(%error, "a draft was left to expire");
        }
    }
}
