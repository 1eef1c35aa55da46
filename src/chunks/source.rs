//! A stored tensor, and which chunks hold any part of it.

use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use tokio::sync::OnceCell;

use super::Result;
use super::reader::{BATCH_BYTES, Decoder, Task};
use crate::cpu::contiguous;
use crate::formats::Region;
use crate::manifest::{Manifest, Output, Plan};
use crate::records::Digest;
use crate::tensor::{BLOCK, Layout, Run, View};

/// The most that the pieces side by side in one step may take of their chunks.
const WIDEST: u64 = 32 * BLOCK;

/// A stored tensor, to take parts of.
pub struct Source {
    manifest: Arc<Manifest>,
    layout: Arc<Layout>,
    /// Whether so many pieces lie side by side that a chunk of each would be too much to hold.
    is_wide: bool,
    /// For each view that needs it: its extent, decoded once for all parts.
    spooled: Box<[OnceCell<Region>]>,
}

/// A run of a tensor's elements.
#[derive(Clone)]
pub struct Part {
    source: Arc<Source>,
    elements: Range<u64>,
}

/// What a part takes of one view.
pub(super) struct Slice<'a> {
    pub view: &'a View,
    pub spooled: &'a OnceCell<Region>,
    /// Of the view's storage.
    chunks: &'a [Digest],
    is_wide: bool,
    elements: Range<u64>,
}

/// Chunks, each with the range that is wanted of it.
pub type ChunkRanges = Vec<(Digest, Range<usize>)>;

/// The outputs of a range of a plan, each with the part that it is made from.
pub fn tasks_of(plan: &Arc<Plan>, range: Range<u64>) -> impl Iterator<Item = Task<Output>> + Send + Sync + use<> {
    with_parts(plan, plan.outputs(range))
}

pub(super) fn with_parts<I>(plan: &Plan, outputs: I) -> impl Iterator<Item = Task<Output>> + Send + Sync + use<I>
where
    I: Iterator<Item = Output> + Send + Sync,
{
    let manifest = plan.manifest.clone();
    let mut current: Option<Arc<Source>> = None;
    outputs.map(move |output| {
        let Output::Values { layout, elements, .. } = &output else { return (Vec::new(), output) };
        current.take_if(|source| !Arc::ptr_eq(&source.layout, layout));
        let source = current.get_or_insert_with(|| Source::new(&manifest, layout.clone()));
        (vec![source.part(elements.clone())], output)
    })
}

impl Source {
    pub fn new(manifest: &Arc<Manifest>, layout: impl Into<Arc<Layout>>) -> Arc<Self> {
        let layout = layout.into();
        let spooled = layout.views().map(|_| OnceCell::new()).collect();
        let first_step = layout.runs(0..layout.numel().min(layout.step()));
        let width: u64 = first_step.iter().map(|run| layout.view(run.view).len().min(BLOCK)).sum();
        Arc::new(Self { manifest: manifest.clone(), layout, is_wide: width > WIDEST, spooled })
    }

    pub fn part(self: &Arc<Self>, elements: Range<u64>) -> Part {
        Part { source: self.clone(), elements }
    }

    fn slice(&self, run: &Run) -> Slice<'_> {
        let view = self.layout.view(run.view);
        let chunks = &self.manifest.storages[view.storage as usize].chunks;
        Slice { view, spooled: &self.spooled[run.view], chunks, is_wide: self.is_wide, elements: run.elements.clone() }
    }
}

impl Part {
    pub(super) fn slices(&self) -> impl Iterator<Item = Slice<'_>> + Send {
        self.source.layout.runs(self.elements.clone()).into_iter().map(|run| self.source.slice(&run))
    }

    /// The chunks that hold it, if their bytes are its values as they stand. Equal lists mean equal values.
    pub fn chunks(&self) -> Option<ChunkRanges> {
        let [run] = &self.source.layout.runs(self.elements.clone())[..] else { return None };
        let slice = self.source.slice(run);
        (slice.view.is_plain() && !slice.is_wide).then(|| slice.chunks(slice.span()))
    }

    /// The chunk whose bytes are exactly its values, if there is one.
    pub(super) fn whole_chunk(&self) -> Option<Digest> {
        let [(hash, range)] = &self.chunks()?[..] else { return None };
        let slice = self.slices().next()?;
        let storage = &self.source.manifest.storages[slice.view.storage as usize];
        (range.len() as u64 == storage.chunk_len((slice.span().start / BLOCK) as usize)).then_some(*hash)
    }

    pub(super) fn values(&self, decoder: &mut Decoder) -> Result<Bytes> {
        self.source.layout.read(self.elements.clone(), |run| self.source.slice(run).values(decoder))
    }
}

impl Slice<'_> {
    fn len(&self) -> u64 {
        (self.elements.end - self.elements.start) * self.view.dtype.size()
    }

    /// Whether it is picked out of its view's whole extent.
    pub fn is_gathered(&self) -> bool {
        self.view.strides.is_some() || self.is_wide
    }

    /// The bytes of the storage that it is read from.
    pub fn span(&self) -> Range<u64> {
        let start = self.view.offset + self.elements.start * self.view.dtype.size();
        if self.is_gathered() { self.view.extent() } else { start..start + self.len() }
    }

    /// Whether its span is too large to decode with a batch.
    pub fn needs_spool(&self) -> bool {
        self.is_wide || (self.is_gathered() && self.span().end - self.span().start > 2 * BATCH_BYTES)
    }

    /// The memory that reading it takes.
    pub fn weight(&self) -> u64 {
        if self.needs_spool() { self.len() } else { self.len().max(self.span().end - self.span().start) }
    }

    /// The chunks under some bytes of the storage.
    pub fn chunks(&self, bytes: Range<u64>) -> ChunkRanges {
        let chunk = |index: u64| {
            let within = |offset: u64| offset.saturating_sub(index * BLOCK).min(BLOCK) as usize;
            (self.chunks[index as usize], within(bytes.start)..within(bytes.end))
        };
        (bytes.start / BLOCK..bytes.end.div_ceil(BLOCK)).map(chunk).collect()
    }

    pub fn hashes(&self) -> &[Digest] {
        let span = self.span();
        &self.chunks[(span.start / BLOCK) as usize..span.end.div_ceil(BLOCK) as usize]
    }

    fn values(&self, decoder: &mut Decoder) -> Result<Bytes> {
        let in_span = || View { offset: 0, ..self.view.clone() };
        if let Some(region) = self.spooled.get() {
            return Ok(in_span().read(region, self.elements.clone())?.into());
        }
        let stored = contiguous(decoder.get_all(self.chunks(self.span()))?);
        if self.view.strides.is_some() {
            return Ok(in_span().read(&*stored, self.elements.clone())?.into());
        } else if !self.view.needs_fixing() {
            return Ok(stored);
        }
        let mut values = stored.to_vec();
        self.view.fix(&mut values);
        Ok(values.into())
    }
}
