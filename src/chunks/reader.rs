//! Streams parts of stored tensors through a function, in order. Fetching, decoding and that function overlap,
//! and memory is bounded by the batches in flight.

use std::collections::{HashMap, HashSet};
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use futures_util::stream::{self, BoxStream, StreamExt};
use quick_cache::sync::Cache;

use super::fetch::{Fetched, Locations};
use super::source::{ChunkRanges, Part, Slice};
use super::{ChunkStore, Result};
use crate::cpu::{self, contiguous};
use crate::formats::{Region, Scratch};
use crate::records::Digest;
use crate::tensor::{BLOCK, steps};

pub(super) const BATCH_BYTES: u64 = 4 * BLOCK;

/// Some parts, and what the function needs to know about them.
pub type Task<T> = (Vec<Part>, T);

/// Decodes a batch's chunks as they are needed.
pub(super) struct Decoder {
    fetched: Arc<Fetched>,
    /// Those that were only partly used, which later parts are likely to want too.
    kept: HashMap<Digest, Bytes>,
    reader: Arc<Reader>,
}

impl Decoder {
    pub fn get_all(&mut self, chunks: ChunkRanges) -> Result<Vec<Bytes>> {
        chunks.into_iter().map(|(hash, range)| self.get(hash, range)).collect()
    }

    fn get(&mut self, hash: Digest, range: Range<usize>) -> Result<Bytes> {
        if let Some(plain) = self.kept.get(&hash) {
            return Ok(plain.slice(range));
        }
        let plain = self.fetched.decode(hash)?;
        if range.len() < plain.len() {
            self.reader.recent.insert(hash, plain.clone());
            self.kept.insert(hash, plain.clone());
        }
        Ok(plain.slice(range))
    }
}

struct Reader {
    store: ChunkStore,
    /// Looked up once, so that a download outlives the deletion of its version for as long as the trash keeps its packs.
    locations: Locations,
    recent: Cache<Digest, Bytes>,
}

impl Reader {
    async fn decoding<R: Send + 'static>(
        self: &Arc<Self>,
        hashes: Vec<Digest>,
        work: impl FnOnce(&mut Decoder) -> Result<R> + Send + 'static,
    ) -> Result<R> {
        let kept: HashMap<Digest, Bytes> =
            hashes.iter().filter_map(|hash| Some((*hash, self.recent.get(hash)?))).collect();
        let missing: Vec<Digest> = hashes.into_iter().filter(|hash| !kept.contains_key(hash)).collect();
        let fetched = Arc::new(self.store.fetch(&missing, &self.locations).await?);
        let mut decoder = Decoder { fetched: fetched.clone(), kept, reader: self.clone() };
        let outcome = cpu::run(move || work(&mut decoder)).await;
        if let Err(error) = &outcome {
            self.store.mark_damaged(error, &fetched).await;
        }
        outcome
    }

    async fn spool(self: &Arc<Self>, slice: &Slice<'_>) -> Result<Region> {
        let span = slice.span();
        let scratch = Scratch::new(&self.store.spool, u64::MAX)?;
        let region = scratch.reserve(span.end - span.start).map_err(std::io::Error::other)?;
        for window in steps(span.end, BATCH_BYTES).filter(|window| window.end > span.start) {
            let window = window.start.max(span.start)..window.end;
            let place = region.after(window.start - span.start);
            let chunks = slice.chunks(window);
            let hashes = chunks.iter().map(|(hash, _)| *hash).collect();
            self.decoding(hashes, move |decoder| Ok(place.write_at(0, &contiguous(decoder.get_all(chunks)?))?)).await?;
        }
        Ok(region)
    }

    async fn batch<T: Send + 'static, R: Send + 'static>(
        self: Arc<Self>,
        tasks: Vec<Task<T>>,
        work: Work<T, R>,
    ) -> Result<R> {
        let mut hashes = Vec::new();
        for slice in slices(&tasks).collect::<Vec<_>>() {
            if slice.needs_spool() {
                slice.spooled.get_or_try_init(|| self.spool(&slice)).await?;
            } else {
                hashes.extend(slice.hashes());
            }
        }
        self.decoding(hashes, move |chunks| {
            work(
                &mut tasks.into_iter().map(|(parts, tag)| {
                    Ok((tag, parts.iter().map(|part| part.values(chunks)).collect::<Result<_>>()?))
                }),
            )
        })
        .await
    }
}

fn slices<T>(tasks: &[Task<T>]) -> impl Iterator<Item = Slice<'_>> {
    tasks.iter().flat_map(|(parts, _)| parts).flat_map(Part::slices)
}

/// A batch's tasks, each decoded only when it is taken, so that its values are still in cache.
pub type Decoded<'a, T> = &'a mut dyn Iterator<Item = Result<(T, Vec<Bytes>)>>;
type Work<T, R> = Arc<dyn Fn(Decoded<T>) -> Result<R> + Send + Sync>;

impl ChunkStore {
    /// Gives `work` each batch of tasks with the values of their parts, on the CPU pool.
    pub async fn read<T: Send + Sync + 'static, R: Send + 'static>(
        &self,
        tasks: Vec<Task<T>>,
        work: impl Fn(Decoded<T>) -> Result<R> + Send + Sync + 'static,
    ) -> Result<BoxStream<'static, Result<R>>> {
        let mut hashes = Vec::new();
        let mut strided = HashSet::new();
        for slice in slices(&tasks) {
            // Every slice of a strided view has the same chunks.
            if slice.view.strides.is_none() || strided.insert(std::ptr::from_ref(slice.view).addr()) {
                hashes.extend(slice.hashes());
            }
        }
        let reader =
            Arc::new(Reader { store: self.clone(), locations: self.locate(hashes).await?, recent: Cache::new(4) });
        let work: Work<T, R> = Arc::new(work);
        let weight = |(parts, _): &Task<T>| parts.iter().flat_map(Part::slices).map(|slice| slice.weight()).sum();
        let batches = cpu::batches(tasks, BATCH_BYTES, weight);
        let start = move |batch| cpu::spawn(reader.clone().batch(batch, work.clone()));
        Ok(stream::iter(batches).map(start).buffered((2 * cpu::threads()).clamp(4, 16)).boxed())
    }
}
