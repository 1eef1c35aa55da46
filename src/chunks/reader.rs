//! Streams parts of stored tensors through a function, in order. Fetching, decoding and that function overlap,
//! and memory is bounded by the batches in flight.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use futures_util::stream::{self, BoxStream, StreamExt};
use quick_cache::sync::Cache;
use tokio::sync::OnceCell;

use super::fetch::{Fetched, Locations};
use super::{ChunkStore, Result};
use crate::cpu::{self, contiguous};
use crate::formats::{Region, Scratch};
use crate::manifest::Manifest;
use crate::records::Digest;
use crate::tensor::{BLOCK, View};

const BATCH_BYTES: u64 = 4 * BLOCK;

/// A stored tensor, to take parts of.
pub struct Source {
    manifest: Arc<Manifest>,
    view: Arc<View>,
    /// A strided view's stretch of its storage, decoded once for all its parts.
    extent: OnceCell<Extent>,
}

enum Extent {
    Memory(Bytes),
    Spooled(Region),
}

pub struct Part {
    pub source: Arc<Source>,
    pub elements: Range<u64>,
}

/// Some parts, and what the function needs to know about them.
pub type Task<T> = (Vec<Part>, T);

impl Source {
    pub fn new(manifest: &Arc<Manifest>, view: impl Into<Arc<View>>) -> Arc<Self> {
        Arc::new(Self { manifest: manifest.clone(), view: view.into(), extent: OnceCell::new() })
    }

    pub fn is_of(&self, view: &Arc<View>) -> bool {
        Arc::ptr_eq(&self.view, view)
    }

    pub fn part(self: &Arc<Self>, elements: Range<u64>) -> Part {
        Part { source: self.clone(), elements }
    }

    /// The chunks under some bytes of the storage, each with the range wanted of it.
    fn chunks(&self, bytes: Range<u64>) -> impl Iterator<Item = (Digest, Range<usize>)> {
        let chunks = &self.manifest.storages[self.view.storage as usize].chunks;
        (bytes.start / BLOCK..bytes.end.div_ceil(BLOCK)).map(move |index| {
            let within = |offset: u64| offset.saturating_sub(index * BLOCK).min(BLOCK) as usize;
            (chunks[index as usize], within(bytes.start)..within(bytes.end))
        })
    }

    fn joined(&self, bytes: Range<u64>, chunks: &mut Decoder) -> Result<Bytes> {
        self.chunks(bytes).map(|(hash, range)| chunks.get(hash, range)).collect::<Result<_>>().map(contiguous)
    }
}

impl Part {
    fn len(&self) -> u64 {
        (self.elements.end - self.elements.start) * self.source.view.dtype.size()
    }

    fn is_strided(&self) -> bool {
        self.source.view.strides.is_some()
    }

    fn span(&self) -> Range<u64> {
        let view = &self.source.view;
        let start = view.offset + self.elements.start * view.dtype.size();
        if self.is_strided() { view.extent() } else { start..start + self.len() }
    }

    /// Whether its extent is too large to decode with the batch.
    fn is_spooled(&self) -> bool {
        self.is_strided() && self.span().end - self.span().start > 2 * BATCH_BYTES
    }

    /// The chunks that hold this part, unless it is strided. Equal lists mean equal stored bytes.
    pub fn chunks(&self) -> Option<Vec<(Digest, Range<usize>)>> {
        self.source.view.is_plain().then(|| self.source.chunks(self.span()).collect())
    }

    fn values(&self, chunks: &mut Decoder) -> Result<Bytes> {
        let Source { view, extent, .. } = &*self.source;
        if self.is_strided() {
            let small = if extent.initialized() {
                None
            } else {
                Some(Extent::Memory(self.source.joined(self.span(), chunks)?))
            };
            let view = View { offset: 0, ..View::clone(view) };
            return Ok(Bytes::from(match small.as_ref().or(extent.get()) {
                Some(Extent::Spooled(region)) => view.read(region, self.elements.clone())?,
                Some(Extent::Memory(bytes)) => view.read(&**bytes, self.elements.clone())?,
                None => unreachable!("the extent was just decoded"),
            }));
        }
        let stored = self.source.joined(self.span(), chunks)?;
        if !view.needs_fixing() {
            return Ok(stored);
        }
        let mut values = stored.to_vec();
        view.fix(&mut values);
        Ok(values.into())
    }
}

/// Decodes a batch's chunks as they are needed.
struct Decoder {
    fetched: Arc<Fetched>,
    /// Those that were only partly used, which later parts are likely to want too.
    kept: HashMap<Digest, Bytes>,
    reader: Arc<Reader>,
}

impl Decoder {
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

    async fn spool(self: &Arc<Self>, source: &Arc<Source>) -> Result<Extent> {
        let extent = source.view.extent();
        let region = Scratch::new(&self.store.spool, u64::MAX)?
            .reserve(extent.end - extent.start)
            .map_err(std::io::Error::other)?;
        for window in crate::tensor::steps(extent.end, BATCH_BYTES).filter(|window| window.end > extent.start) {
            let window = window.start.max(extent.start)..window.end;
            let hashes = source.chunks(window.clone()).map(|(hash, _)| hash).collect();
            let source = source.clone();
            let region = region.clone();
            let offset = window.start - extent.start;
            self.decoding(hashes, move |chunks| Ok(region.write_at(offset, &source.joined(window, chunks)?)?)).await?;
        }
        Ok(Extent::Spooled(region))
    }

    async fn batch<T: Send + 'static, R: Send + 'static>(
        self: Arc<Self>,
        tasks: Vec<Task<T>>,
        work: Work<T, R>,
    ) -> Result<R> {
        let mut hashes = Vec::new();
        for part in tasks.iter().flat_map(|(parts, _)| parts).collect::<Vec<_>>() {
            if part.is_spooled() {
                part.source.extent.get_or_try_init(|| self.spool(&part.source)).await?;
            } else {
                hashes.extend(part.source.chunks(part.span()).map(|(hash, _)| hash));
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
        let mut previous = None;
        for part in tasks.iter().flat_map(|(parts, _)| parts) {
            if !(part.is_strided()
                && previous.replace(Arc::as_ptr(&part.source) as usize) == Some(Arc::as_ptr(&part.source) as usize))
            {
                hashes.extend(part.source.chunks(part.span()).map(|(hash, _)| hash));
            }
        }
        let reader =
            Arc::new(Reader { store: self.clone(), locations: self.locate(hashes).await?, recent: Cache::new(4) });
        let work: Work<T, R> = Arc::new(work);
        let weight = |part: &Part| {
            if part.is_spooled() { part.len() } else { part.len().max(part.span().end - part.span().start) }
        };
        let batches = cpu::batches(tasks, BATCH_BYTES, |(parts, _)| parts.iter().map(weight).sum());
        let start = move |batch| cpu::spawn(reader.clone().batch(batch, work.clone()));
        Ok(stream::iter(batches).map(start).buffered((2 * cpu::threads()).clamp(4, 16)).boxed())
    }
}
