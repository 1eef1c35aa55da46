//! Builds and writes one pack. It is recorded before it is written, so whatever a failure leaves is known to the
//! collector.

use std::collections::{BTreeSet, HashSet};
use std::io;

use bytes::Bytes;
use futures_util::stream::{self, StreamExt, TryStreamExt};

use super::fetch::{Fetched, Locations};
use super::lease::retry;
use super::{ChunkStore, Result, chain, index};
use crate::catalog::{Location, ObjectKey, PackKind};
use crate::codec::{self, Encoded};
use crate::cpu;
use crate::manifest::Spooled;
use crate::records::{Digest, HolderId, Time};
use crate::tensor::{BLOCK, Dtype};

pub struct NewChunk {
    pub hash: Digest,
    pub dtype: Option<Dtype>,
    /// The chunk in the same place in the parent.
    pub base: Option<Digest>,
    pub data: Data,
}

impl NewChunk {
    /// Bytes that are not a tensor's.
    pub fn plain(hash: Digest, bytes: Bytes) -> Self {
        Self { hash, dtype: None, base: None, data: Data::Memory(bytes) }
    }
}

pub enum Data {
    Spooled(Spooled),
    Memory(Bytes),
}

impl Data {
    pub fn len(&self) -> u64 {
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

/// A durable object whose chunks have no rows yet, so that nothing else can depend on it.
pub(super) struct Pack {
    pub key: ObjectKey,
    pub chunks: Vec<Location>,
    /// The damaged chunks that it replaces.
    pub repairs: Vec<Location>,
}

pub(super) struct Written {
    /// Chunks and bases that were stored already. The writer references them now, so that no collection takes them.
    pub claimed: HashSet<Digest>,
    pub pack: Option<Pack>,
}

impl ChunkStore {
    /// Writes those of the chunks that are not stored already, if there are any.
    pub(super) async fn write_pack(
        &self,
        writer: HolderId,
        kind: PackKind,
        mut chunks: Vec<NewChunk>,
    ) -> Result<Written> {
        let locations =
            self.locate(chunks.iter().flat_map(|chunk| chunk.base.into_iter().chain([chunk.hash])).collect()).await?;
        for chunk in &mut chunks {
            // A chunk that has a row needs no base, or is being repaired and must then stand alone.
            let wanted = chunk.base.filter(|_| !locations.contains_key(&chunk.hash));
            chunk.base = wanted.and_then(|base| chain::affordable_base(base, &locations));
        }
        let stored = chunks.iter().map(|chunk| chunk.base.unwrap_or(chunk.hash));
        let claimed = self.claim(writer, stored.filter(|hash| locations.contains_key(hash)).collect(), false).await?;
        chunks.retain(|chunk| !claimed.contains(&chunk.hash));
        chunks.iter_mut().for_each(|chunk| chunk.base = chunk.base.filter(|base| claimed.contains(base)));
        if chunks.is_empty() {
            return Ok(Written { claimed, pack: None });
        }
        let encode = |group: Vec<NewChunk>| cpu::spawn(self.clone().encode_group(group, locations.clone()));
        let groups = cpu::batches(chunks, 2 * BLOCK, |chunk| chunk.data.len());
        let encoded: Vec<Vec<_>> =
            stream::iter(groups).map(encode).buffered(self.groups_at_once()).try_collect().await?;
        let pack = self.put_pack(writer, kind, encoded.into_iter().flatten().collect()).await?;
        let repairs = pack.chunks.iter().filter_map(|chunk| locations.get(&chunk.hash).cloned()).collect();
        Ok(Written { claimed, pack: Some(Pack { repairs, ..pack }) })
    }

    async fn encode_group(self, group: Vec<NewChunk>, locations: Locations) -> Result<Vec<(Location, Bytes)>> {
        let received = |chunk: &NewChunk| {
            let base = chunk.base.map(|hash| &locations[&hash]);
            Some(placed(chunk.hash, chunk.data.len(), base, self.take_received(chunk.hash, chunk.base)?))
        };
        let group = Vec::from_iter(group.into_iter().map(|chunk| (received(&chunk), chunk)));
        let bases = group.iter().filter(|(ready, _)| ready.is_none()).filter_map(|(_, chunk)| chunk.base);
        let bases = self.fetch(&Vec::from_iter(bases), &locations).await?;
        let encode = move |(ready, chunk): (Option<_>, NewChunk)| ready.map_or_else(|| encode(&chunk, &bases), Ok);
        cpu::run(move || group.into_iter().map(encode).collect()).await
    }

    /// Each waits for its bases before it is encoded.
    fn groups_at_once(&self) -> usize {
        if self.bucket.is_remote() { cpu::threads().max(4) } else { cpu::threads() }
    }

    /// References those of the chunks that are stored, and returns them. Damaged ones count only if `any` is set.
    pub(super) async fn claim(&self, holder: HolderId, hashes: BTreeSet<Digest>, any: bool) -> Result<HashSet<Digest>> {
        if hashes.is_empty() {
            return Ok(HashSet::new());
        }
        let hashes = Vec::from_iter(hashes);
        retry(|| async {
            let mut tx = self.catalog.begin().await?;
            let claimed = tx.claim_chunks(holder, &hashes, any).await?;
            tx.commit().await?;
            Ok(claimed)
        })
        .await
    }

    /// Records and writes an object of encoded chunks, and says where each of them now lies.
    pub(super) async fn put_pack(
        &self,
        writer: HolderId,
        kind: PackKind,
        encoded: Vec<(Location, Bytes)>,
    ) -> Result<Pack> {
        let key = ObjectKey::new_pack(kind);
        let (mut chunks, mut payload): (Vec<Location>, Vec<Bytes>) = encoded.into_iter().unzip();
        let mut start = 0;
        for chunk in &mut chunks {
            chunk.pack = key.clone();
            chunk.start = start;
            start += chunk.stored_size;
        }
        payload.push(index::encode(&key, &chunks, Time::now()));
        let size = payload.iter().map(|bytes| bytes.len() as u64).sum();
        self.bucket.ensure_room(size)?;
        retry(|| async { Ok(self.catalog.write().await?.new_pack(writer, &key, size).await?) }).await?;
        self.bucket.put(&key, cpu::coalesced(payload)).await?;
        Ok(Pack { key, chunks, repairs: Vec::new() })
    }
}

fn encode(chunk: &NewChunk, bases: &Fetched) -> Result<(Location, Bytes)> {
    let plain = chunk.data.read()?;
    // A base that cannot be read is no reason to fail.
    let base = chunk.base.and_then(|hash| Some((&bases.0.get(&hash)?.0, bases.decode(hash).ok()?)));
    let encoded = codec::encode(&plain, chunk.dtype, base.as_ref().map(|(_, bytes)| &**bytes))?;
    Ok(placed(chunk.hash, plain.len() as u64, base.map(|(location, _)| location), encoded))
}

/// An encoded chunk that is ready for a pack.
pub(super) fn placed(hash: Digest, size: u64, base: Option<&Location>, encoded: Encoded) -> (Location, Bytes) {
    let base = base.filter(|_| encoded.is_delta);
    let location = Location {
        hash,
        size,
        pack: ObjectKey::default(),
        start: 0,
        stored_size: encoded.bytes.len() as u64,
        base: base.map(|base| base.hash),
        depth: base.map_or(0, |base| base.depth + 1),
        damaged: false,
    };
    (location, encoded.bytes)
}
