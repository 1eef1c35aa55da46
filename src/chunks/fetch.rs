//! Verified reads of chunks. Bytes leave here only if they match their hash.

use std::collections::HashMap;
use std::sync::Arc;

use bytes::Bytes;
use futures_util::stream::{self, BoxStream, StreamExt, TryStreamExt};
use indexmap::IndexMap;

use super::{ChunkError, ChunkStore, Result};
use crate::catalog::Location;
use crate::codec;
use crate::cpu::{self, Buffer};
use crate::memory::Use;
use crate::records::Digest;

/// Chunks this close in a pack are fetched in one request.
const GAP: u64 = 16 << 10;

pub(super) type Locations = Arc<IndexMap<Digest, Location>>;

/// Encoded chunks with their bases. Those that the store has lost are absent or short.
#[derive(Default)]
pub(super) struct Fetched(pub HashMap<Digest, (Location, Bytes)>);

impl Fetched {
    pub fn decode(&self, hash: Digest) -> Result<Bytes> {
        self.decode_beside(hash, None)
    }

    /// The same, given a chunk that has been decoded already. If that is one of its bases, the chain starts there.
    pub fn decode_beside(&self, hash: Digest, known: Option<&(Digest, Bytes)>) -> Result<Bytes> {
        // A right result proves its bases too, so they are hashed only to find out which link is at fault.
        self.decode_checking(hash, known, false).or_else(|_| self.decode_checking(hash, None, true)).map(Bytes::from)
    }

    fn decode_checking(&self, hash: Digest, known: Option<&(Digest, Bytes)>, every_link: bool) -> Result<Buffer> {
        let mut chain = Vec::new();
        let mut plain = None;
        let mut next = Some(hash);
        while let Some(link) = next {
            if let Some((_, bytes)) = known.filter(|(known, _)| *known == link) {
                plain = Some(Buffer::joined(&[bytes]));
                break;
            }
            let entry = self.0.get(&link).filter(|_| chain.len() <= self.0.len()).ok_or(ChunkError::Damaged(link))?;
            next = entry.0.base;
            chain.push(entry);
        }
        for (location, encoded) in chain.into_iter().rev() {
            let decoded = codec::decode_link(encoded, location.size as usize, plain).ok();
            let is_right =
                |bytes: &Buffer| !(every_link || location.hash == hash) || Digest::of(bytes) == location.hash;
            plain = Some(decoded.filter(is_right).ok_or(ChunkError::Damaged(location.hash))?);
        }
        plain.ok_or(ChunkError::Damaged(hash))
    }

    fn is_whole(&self) -> bool {
        let has_base = |location: &Location| location.base.is_none_or(|base| self.0.contains_key(&base));
        self.0.values().all(|(location, bytes)| bytes.len() as u64 == location.stored_size && has_base(location))
    }
}

impl ChunkStore {
    pub(super) async fn locate(&self, hashes: Vec<Digest>) -> Result<Locations> {
        Ok(Arc::new(self.catalog.read().await?.locate(hashes).await?))
    }

    /// Fetches chunks and their bases. A collection may have moved what is missing, so it is looked up again, until
    /// that changes nothing.
    pub(super) async fn fetch(&self, hashes: &[Digest], locations: &Locations) -> Result<Fetched> {
        let mut locations = locations.clone();
        loop {
            let fetched = self.fetch_from(hashes, &locations).await?;
            if fetched.is_whole() {
                return Ok(fetched);
            }
            let current = self.locate(hashes.to_vec()).await?;
            if current == locations {
                return Ok(fetched);
            }
            locations = current;
        }
    }

    /// The plain bytes of a few chunks, in order.
    pub(super) async fn get(&self, hashes: Vec<Digest>, locations: &Locations) -> Result<Vec<Bytes>> {
        let fetched = Arc::new(self.fetch(&hashes, locations).await?);
        let shared = fetched.clone();
        let size: u64 = fetched.0.values().map(|(chunk, _)| chunk.size).sum();
        let decode = move || hashes.into_iter().map(|hash| shared.decode(hash)).collect();
        let decoded: Result<_> = cpu::run_batch(size, decode).await;
        if let Err(error) = &decoded {
            self.mark_damaged(error, &fetched).await;
        }
        decoded
    }

    /// The plain bytes of whole chunks, in order.
    pub async fn read_chunks(&self, hashes: Vec<Digest>) -> Result<BoxStream<'static, Result<Bytes>>> {
        let store = self.clone();
        let locations = self.locate(hashes.clone()).await?;
        let read = move |batch: Vec<Digest>| {
            let store = store.clone();
            let locations = locations.clone();
            cpu::spawn(async move {
                let chunks = batch.iter().filter_map(|hash| locations.get(hash));
                let _share =
                    store.memory.take(Use::Batch, chunks.map(|chunk| chunk.size + chunk.stored_size).sum()).await;
                store.get(batch, &locations).await
            })
        };
        let batches = stream::iter(hashes.chunks(4).map(<[_]>::to_vec).collect::<Vec<_>>())
            .map(read)
            .buffered(self.batches_at_once());
        Ok(batches.map_ok(|blocks| stream::iter(blocks).map(Ok)).try_flatten().boxed())
    }

    async fn fetch_from(&self, hashes: &[Digest], locations: &Locations) -> Result<Fetched> {
        let mut needed = HashMap::new();
        for &hash in hashes {
            let mut next = locations.get(&hash);
            while let Some(location) =
                next.filter(|location| needed.insert(location.hash, (*location).clone()).is_none())
            {
                next = location.base.and_then(|base| locations.get(&base));
            }
        }
        self.fetch_at(needed.into_values().collect()).await
    }

    /// Encoded chunks without their bases, and not verified.
    pub(super) async fn fetch_at(&self, mut needed: Vec<Location>) -> Result<Fetched> {
        needed.sort_unstable_by(|a, b| (&a.pack, a.start).cmp(&(&b.pack, b.start)));
        let runs: Vec<Vec<Location>> = needed
            .chunk_by(|a, b| a.pack == b.pack && b.start <= a.start + a.stored_size + GAP)
            .map(<[_]>::to_vec)
            .collect();
        let read = |run: Vec<Location>| async move {
            let ranges = run.iter().map(|chunk| chunk.start..chunk.start + chunk.stored_size).collect();
            let parts = self.bucket.get(&run[0].pack, ranges).await?;
            Ok::<_, ChunkError>(run.into_iter().zip(parts).map(|(chunk, bytes)| (chunk.hash, (chunk, bytes))))
        };
        let runs: Vec<_> = stream::iter(runs).map(read).buffer_unordered(8).try_collect().await?;
        Ok(Fetched(runs.into_iter().flatten().collect()))
    }

    /// Records the damage that a failed read found, so that the next publish of those bytes repairs it. The chunk is
    /// read again first, because the fault may have been the network's.
    pub(super) async fn mark_damaged(&self, error: &ChunkError, fetched: &Fetched) {
        let ChunkError::Damaged(hash) = error else { return };
        tracing::error!(chunk = %hash, "a stored chunk was damaged or missing when it was read");
        if let Some(location) = fetched.0.get(hash).map(|(location, _)| location.clone()) {
            let store = self.clone();
            super::note_damage(async move { store.check(&[location]).await.map(drop) }).await;
        }
    }
}
