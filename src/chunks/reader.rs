//! Streams parts of stored tensors through a function, in order. Fetching, decoding and that function overlap, and
//! each batch takes its share of memory before it starts.

use std::collections::{HashMap, HashSet};
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use futures_util::stream::{self, BoxStream, StreamExt, TryStreamExt};
use indexmap::{IndexMap, IndexSet};
use parking_lot::Mutex;

use super::fetch::{Fetched, Locations};
use super::source::{ChunkRanges, Part, Slice};
use super::{ChunkStore, Result};
use crate::catalog::Location;
use crate::cpu::{self, contiguous};
use crate::formats::{Region, Scratch};
use crate::manifest::Plan;
use crate::memory::{Held, Share, Use};
use crate::records::Digest;
use crate::tensor::{BLOCK, steps};

pub(super) const BATCH_BYTES: u64 = 4 * BLOCK;
/// The memory that one chunk's location takes.
const LOCATION_BYTES: u64 = 256;
/// A chunk of which a batch leaves this much is decoded apart, for the batches that want the rest.
const WORTH_SHARING: u64 = BLOCK / 4;
/// How many of those are held, beyond twice as many as the last batch took.
const RECENT_CHUNKS: usize = 4;

/// Some parts, and what the function needs to know about them.
pub type Task<T> = (Vec<Part>, T);
/// A batch's tasks, each decoded only when it is taken, so that its values are still in cache.
pub type Decoded<'a, T> = &'a mut dyn Iterator<Item = Result<(T, Vec<Bytes>)>>;

/// Decodes a batch's chunks as they are needed.
pub(super) struct Decoder {
    fetched: Arc<Fetched>,
    /// Those that were only partly used, which later parts are likely to want too.
    kept: HashMap<Digest, Bytes>,
    /// A task that reads several versions of a tensor mostly wants a delta just after its base.
    last: Option<(Digest, Bytes)>,
}

impl Decoder {
    pub fn get_all(&mut self, chunks: ChunkRanges) -> Result<Vec<Bytes>> {
        chunks.into_iter().map(|(hash, range)| self.get(hash, range)).collect()
    }

    fn get(&mut self, hash: Digest, range: Range<usize>) -> Result<Bytes> {
        if let Some(plain) = self.kept.get(&hash) {
            return Ok(plain.slice(range));
        }
        let plain = self.fetched.decode_beside(hash, self.last.as_ref())?;
        self.last = Some((hash, plain.clone()));
        if range.len() < plain.len() {
            self.kept.insert(hash, plain.clone());
        }
        Ok(plain.slice(range))
    }
}

pub(super) struct Reader {
    pub store: ChunkStore,
    /// Looked up once, so that a download outlives the deletion of its version for as long as the trash keeps its packs.
    locations: Locations,
    _share: Share,
    _plan: Option<Arc<Plan>>,
    /// The shared chunks that were last used, oldest first.
    recent: Mutex<IndexMap<Digest, Held>>,
}

/// A chunk that several batches each take a part of.
struct SharedChunk {
    plain: Bytes,
    _share: Share,
}

/// The chunks that some tasks read.
fn hashes_of<T>(tasks: impl Iterator<Item = impl std::borrow::Borrow<Task<T>>>) -> Vec<Digest> {
    let mut hashes = Vec::new();
    // Every slice that is gathered from a view has the same chunks.
    let mut gathered = HashSet::new();
    for task in tasks {
        for slice in task.borrow().0.iter().flat_map(Part::slices) {
            let chunks = slice.hashes();
            if !slice.is_gathered() || gathered.insert((chunks.as_ptr().addr(), chunks.len())) {
                hashes.extend(chunks);
            }
        }
    }
    hashes
}

impl Reader {
    async fn new(store: &ChunkStore, hashes: Vec<Digest>) -> Result<Self> {
        let share = store.memory.take(Use::Locations, hashes.len() as u64 * LOCATION_BYTES).await;
        let locations = store.locate(hashes).await?;
        Ok(Self { store: store.clone(), locations, _share: share, _plan: None, recent: Mutex::default() })
    }

    pub async fn of_plan<T>(
        store: &ChunkStore,
        plan: Arc<Plan>,
        tasks: impl Iterator<Item = Task<T>> + Send + 'static,
    ) -> Result<Self> {
        let hashes = cpu::run_sized(plan.weight(), || hashes_of(tasks)).await;
        Ok(Self { _plan: Some(plan), ..Self::new(store, hashes).await? })
    }

    pub fn location(&self, hash: Digest) -> Option<Location> {
        self.locations.get(&hash).cloned()
    }

    /// The memory that reading some parts takes, beyond that of the chunks in `counted`, to which theirs are added.
    pub fn cost(&self, parts: &[Part], counted: &mut HashSet<Digest>) -> u64 {
        let mut cost = 0;
        for slice in parts.iter().flat_map(Part::slices) {
            if slice.is_gathered() {
                cost += slice.weight();
            }
            for hash in if slice.needs_spool() { &[] } else { slice.hashes() } {
                let mut next = self.locations.get(hash);
                cost += next.filter(|chunk| !counted.contains(&chunk.hash)).map_or(0, |chunk| chunk.size);
                while let Some(link) = next.filter(|link| counted.insert(link.hash)) {
                    cost += link.stored_size;
                    next = link.base.and_then(|base| self.locations.get(&base));
                }
            }
        }
        cost
    }

    /// Decodes a chunk once, however many batches want it at a time.
    async fn shared(&self, hash: Digest, most_held: usize) -> Result<(Digest, Arc<SharedChunk>)> {
        let memory = &self.store.memory;
        let decode = async {
            let plain = self.store.get(vec![hash], &self.locations).await?.remove(0);
            Result::<_>::Ok(SharedChunk { _share: memory.charge(Use::Batch, plain.len() as u64), plain })
        };
        let chunk = memory.cache.once(hash, decode).await?;
        let mut recent = self.recent.lock();
        recent.shift_remove(&hash);
        recent.insert(hash, memory.cache.hold(chunk.clone()));
        let stale = recent.len().saturating_sub(most_held);
        recent.drain(..stale);
        Ok((hash, chunk))
    }

    async fn decoding<R: Send + 'static>(
        &self,
        wanted: ChunkRanges,
        cost: u64,
        work: impl FnOnce(&mut Decoder) -> Result<R> + Send + 'static,
    ) -> Result<R> {
        let mut used = IndexMap::<Digest, u64>::new();
        for (hash, range) in IndexSet::<_>::from_iter(&wanted) {
            *used.entry(*hash).or_default() += range.len() as u64;
        }
        used.retain(|hash, used| self.locations.get(hash).is_some_and(|chunk| chunk.size >= *used + WORTH_SHARING));
        let partial: IndexSet<Digest> = used.into_keys().collect();
        let hashes = Vec::from_iter(wanted.into_iter().map(|(hash, _)| hash).filter(|hash| !partial.contains(hash)));
        let most_held = RECENT_CHUNKS + 2 * partial.len();
        let sharing = stream::iter(partial).map(|hash| self.shared(hash, most_held)).buffer_unordered(8).try_collect();
        let (shared, fetched): (Vec<_>, _) = tokio::try_join!(sharing, self.store.fetch(&hashes, &self.locations))?;
        let fetched = Arc::new(fetched);
        let kept = shared.iter().map(|(hash, chunk)| (*hash, chunk.plain.clone())).collect();
        let mut decoder = Decoder { fetched: fetched.clone(), kept, last: None };
        let outcome = cpu::run_batch(cost, move || work(&mut decoder)).await;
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
            let wanted = chunks.clone();
            let write = move |decoder: &mut Decoder| Ok(place.write_at(0, &contiguous(decoder.get_all(chunks)?))?);
            self.decoding(wanted, BATCH_BYTES, write).await?;
        }
        Ok(region)
    }

    /// Gives `work` some tasks with the values of their parts. The caller has a share for their `cost`.
    pub async fn batch<T: Send + Sync + 'static, R: Send + 'static>(
        self: &Arc<Self>,
        tasks: Vec<Task<T>>,
        cost: u64,
        work: impl FnOnce(Decoded<T>) -> Result<R> + Send + 'static,
    ) -> Result<R> {
        let mut wanted = Vec::new();
        for slice in tasks.iter().flat_map(|(parts, _)| parts).flat_map(Part::slices).collect::<Vec<_>>() {
            if slice.needs_spool() {
                slice.spooled.get_or_try_init(|| self.spool(&slice)).await?;
            } else {
                wanted.extend(slice.chunks(slice.span()));
            }
        }
        let decode = move |decoder: &mut Decoder| {
            let with_values = |(parts, tag): Task<T>| {
                Ok((tag, parts.iter().map(|part| part.values(decoder)).collect::<Result<_>>()?))
            };
            work(&mut tasks.into_iter().map(with_values))
        };
        self.decoding(wanted, cost, decode).await
    }
}

impl ChunkStore {
    /// How many batches one piece of work reads at a time.
    pub(super) fn batches_at_once(&self) -> usize {
        (2 * cpu::threads()).clamp(4, 16)
    }

    /// What those batches hold while they wait to be taken.
    pub fn read_ahead_bytes(&self) -> u64 {
        self.batches_at_once() as u64 * BATCH_BYTES
    }

    /// Gives `work` each batch of tasks with the values of their parts, on the CPU pool. What it makes of them is the
    /// caller's to count.
    pub async fn read<T: Send + Sync + 'static, R: Send + 'static>(
        &self,
        tasks: Vec<Task<T>>,
        work: impl Fn(Decoded<T>) -> Result<R> + Send + Sync + 'static,
    ) -> Result<BoxStream<'static, Result<R>>> {
        let reader = Arc::new(Reader::new(self, hashes_of::<T>(tasks.iter())).await?);
        let work = Arc::new(work);
        let weight = |(parts, _): &Task<T>| parts.iter().flat_map(Part::slices).map(|slice| slice.weight()).sum();
        let batches = cpu::batches(tasks, BATCH_BYTES, weight);
        let start = move |batch: Vec<Task<T>>| {
            let reader = reader.clone();
            let work = work.clone();
            cpu::spawn(async move {
                let mut counted = HashSet::new();
                let cost = batch.iter().map(|(parts, _)| reader.cost(parts, &mut counted)).sum();
                let _share = reader.store.memory.take(Use::Batch, cost).await;
                // Never on this thread, however small: the function may wait for a device.
                reader.batch(batch, BATCH_BYTES, move |decoded| work(decoded)).await
            })
        };
        Ok(stream::iter(batches).map(start).buffered(self.batches_at_once()).boxed())
    }
}
