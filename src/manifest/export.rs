//! A download is a plan: literal bytes and tensor ranges, with a length known in advance. Formats differ only in
//! the plan that they build, so streaming, ranges and casting are written once.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use indexmap::IndexMap;

use super::{Download, Item, Manifest, ManifestError, Result, Ties};
use crate::convert::{Conversion, convert};
use crate::formats::write::{self, Contents, Described, Format, Segment, WriteError};
use crate::records::{Digest, Recipe, Warning};
use crate::tensor::{BLOCK, Layout, Opaque, View};

/// The tensors of a download, before they are laid out.
#[derive(Clone)]
pub struct Selected {
    manifest: Arc<Manifest>,
    pub format: Format,
    pub contents: Contents,
    /// For each tensor of the contents, its index in the manifest and its conversion.
    pub sources: Vec<(u32, Option<Conversion>)>,
    pub warnings: Vec<Warning>,
}

/// Roughly the memory that selecting and planning take for each name.
const NAME_BYTES: u64 = 280;

impl Selected {
    /// Roughly the memory that selecting and planning a download will take.
    pub fn cost(manifest: &Manifest, download: &Download) -> u64 {
        let names = if download.key.is_some() { manifest.entries.len() } else { manifest.weights.entries.len() };
        NAME_BYTES * names as u64
    }

    pub fn weight(&self) -> u64 {
        NAME_BYTES * self.contents.names.len() as u64
    }

    pub fn new(manifest: Arc<Manifest>, download: &Download, recipe: Option<&Recipe>) -> Result<Self> {
        let group = download.key.as_ref().map(|key| manifest.group(key)).transpose()?;
        let weights = group.as_ref().unwrap_or(&manifest.weights);
        let format = download.format.unwrap_or_default();
        let wanted = download.names.wanted(weights.entries.iter().map(|weight| weight.name.as_str()))?;
        if !wanted.contains(&true) {
            return Err(ManifestError::NothingSelected);
        }
        let cast =
            recipe.map(|recipe| manifest.plan_cast(weights, recipe, &wanted, false)).transpose()?.unwrap_or_default();
        let modules = if download.needs_modules() { weights.modules.clone() } else { Default::default() };
        let mut contents = Contents { metadata: manifest.metadata.clone(), modules, ..Contents::default() };
        contents.metadata.entry("format".into()).or_insert("pt".into());
        let count = wanted.iter().filter(|wanted| **wanted).count();
        contents.names.reserve(count);
        let mut first_names = IndexMap::<u32, &str>::with_capacity(count);
        for (weight, _) in weights.entries.iter().zip(wanted).filter(|(_, wanted)| *wanted) {
            let name = weight.name.clone();
            match weight.item {
                Item::Opaque(Opaque::Uninitialized) => contents.uninitialized.push(name),
                Item::Opaque(kind) => {
                    return Err(WriteError { name, what: kind.describe().into(), format: format.extension() }.into());
                }
                Item::Tensor(id) => match first_names.get_full(&id) {
                    Some((_, _, first)) if download.ties == Some(Ties::Drop) => {
                        drop(contents.metadata.insert(name, first.to_string()))
                    }
                    Some((index, ..)) => contents.names.push((name, index)),
                    None => contents.names.push((name, first_names.insert_full(id, &weight.name).0)),
                },
            }
        }
        let sources: Vec<_> = first_names.keys().map(|id| (*id, cast.conversions.get(id).copied())).collect();
        contents.tensors.extend(sources.iter().map(|&(id, conversion)| {
            let tensor = &manifest.tensors[id as usize];
            let dtype = conversion.map_or(tensor.layout.dtype(), |conversion| conversion.to);
            Described {
                dtype,
                shape: tensor.layout.shape().to_vec(),
                len: tensor.layout.numel() * dtype.size(),
                crc32: tensor.crc32,
            }
        }));
        Ok(Self { manifest, format, contents, sources, warnings: cast.warnings })
    }

    /// Zip formats need each tensor's CRC first. The manifest has it unless the tensor is cast: those are listed
    /// here, each with its index in the contents and a plan of its values.
    pub fn lacking_crcs(&self) -> impl Iterator<Item = (usize, Arc<Plan>)> {
        let cast =
            self.sources.iter().enumerate().filter(|(_, (_, conversion))| self.format.is_zip() && conversion.is_some());
        cast.map(|(index, &(id, conversion))| {
            let identity = self.manifest.tensors[id as usize].identity(conversion);
            (index, Plan::new(self.manifest.clone(), vec![self.span(index)], identity))
        })
    }

    fn span(&self, index: usize) -> Span {
        let (id, conversion) = self.sources[index];
        Span::Tensor(id, conversion)
    }

    pub fn plan(&self) -> Result<Arc<Plan>> {
        let identities =
            self.sources.iter().map(|&(id, conversion)| self.manifest.tensors[id as usize].identity(conversion));
        let etag = Digest::of_json(&(write::VERSION, self.format, &self.contents, Digest::of_digests(identities)));
        let spans = self.format.lay_out(&self.contents)?.into_iter().map(|segment| match segment {
            Segment::Literal(bytes) => Span::Literal(bytes.into()),
            Segment::Tensor(index) => self.span(index),
        });
        Ok(Plan::new(self.manifest.clone(), spans.collect(), etag))
    }

    /// Splits the tensors, in order, into downloads of about `size` bytes at most.
    pub fn shards(&self, size: u64) -> Vec<Self> {
        let mut shards = Vec::<Vec<(&str, usize)>>::new();
        let mut filled = 0;
        for (name, index) in &self.contents.names {
            let len = self.contents.tensors[*index].len;
            if shards.is_empty() || filled + len > size {
                shards.push(Vec::new());
                filled = 0;
            }
            shards.last_mut().expect("one was just added").push((name, *index));
            filled += len;
        }
        shards.into_iter().map(|names| self.part(names)).collect()
    }

    /// The tensors to which `rename` gives a name.
    pub fn renamed(&self, rename: impl Fn(&str) -> Option<&str>) -> Self {
        self.part(self.contents.names.iter().filter_map(|(name, index)| Some((rename(name)?, *index))))
    }

    /// Some of the tensors, each as a name and an index in the contents.
    fn part<'a>(&self, names: impl IntoIterator<Item = (&'a str, usize)>) -> Self {
        let mut contents = Contents { metadata: self.contents.metadata.clone(), ..Contents::default() };
        let mut sources = Vec::new();
        let mut indices = HashMap::new();
        for (name, index) in names {
            let local = *indices.entry(index).or_insert_with(|| {
                contents.tensors.push(self.contents.tensors[index].clone());
                sources.push(self.sources[index]);
                sources.len() - 1
            });
            contents.names.push((name.into(), local));
        }
        Self { manifest: self.manifest.clone(), format: self.format, contents, sources, warnings: Vec::new() }
    }
}

enum Span {
    Literal(Bytes),
    Tensor(u32, Option<Conversion>),
    /// Of an uploaded file: a storage, an offset and a length.
    Extent(u32, u64, u64),
}

pub struct Plan {
    pub manifest: Arc<Manifest>,
    spans: Vec<Span>,
    pub len: u64,
    /// Equal only for equal bytes.
    pub etag: Digest,
}

/// A bounded stretch of a download.
#[derive(Clone)]
pub enum Output {
    Literal(Bytes),
    Values { layout: Arc<Layout>, elements: Range<u64>, conversion: Option<Conversion>, trim: Range<usize> },
}

impl Output {
    pub fn len(&self) -> u64 {
        match self {
            Self::Literal(bytes) => bytes.len() as u64,
            Self::Values { trim, .. } => trim.len() as u64,
        }
    }

    /// Whether it is all of its elements' values, unchanged.
    pub fn is_verbatim(&self) -> bool {
        let Self::Values { layout, elements, conversion: None, .. } = self else { return false };
        self.len() == (elements.end - elements.start) * layout.dtype().size()
    }

    /// The bytes to send, given the values of the elements.
    pub fn render(self, values: Bytes) -> Bytes {
        match self {
            Self::Literal(bytes) => bytes,
            Self::Values { conversion: None, trim, .. } => values.slice(trim),
            Self::Values { layout, conversion: Some(conversion), trim, .. } => {
                Bytes::from(convert(layout.dtype(), conversion, &values)).slice(trim)
            }
        }
    }
}

/// Where a tensor is cut into outputs.
#[derive(Clone, Copy)]
enum Cut {
    /// Where that reads the fewest chunks.
    AlongStorages,
    /// At whole blocks of its bytes in the download, as a client cuts the file.
    AlongBlocks,
}

type Ranges = Box<dyn Iterator<Item = Range<u64>> + Send + Sync>;

impl Span {
    fn len(&self, manifest: &Manifest) -> u64 {
        match self {
            Self::Literal(bytes) => bytes.len() as u64,
            Self::Tensor(id, conversion) => {
                let layout = &manifest.tensors[*id as usize].layout;
                layout.numel() * width(layout, *conversion)
            }
            Self::Extent(_, _, len) => *len,
        }
    }

    /// What makes up some of its bytes.
    fn outputs(
        &self,
        manifest: &Manifest,
        bytes: Range<u64>,
        how: Cut,
    ) -> Box<dyn Iterator<Item = Output> + Send + Sync> {
        let (layout, conversion) = match self {
            Self::Literal(literal) => {
                let literal = literal.clone();
                let output =
                    move |part: Range<u64>| Output::Literal(literal.slice(part.start as usize..part.end as usize));
                return Box::new(cut(bytes, BLOCK).map(output));
            }
            Self::Tensor(id, conversion) => (manifest.tensors[*id as usize].layout.clone(), *conversion),
            Self::Extent(storage, offset, len) => (View::bytes(*storage, *offset, *len).into(), None),
        };
        let layout = Arc::new(layout);
        let width = width(&layout, conversion);
        let elements = bytes.start / width..bytes.end.div_ceil(width);
        let steps: Ranges = match how {
            Cut::AlongStorages => Box::new(layout.clone().cut(elements)),
            Cut::AlongBlocks => Box::new(cut(elements, layout.step().max(BLOCK / width))),
        };
        Box::new(steps.map(move |elements| {
            let start = elements.start * width;
            let trim =
                bytes.start.saturating_sub(start) as usize..(bytes.end.min(elements.end * width) - start) as usize;
            Output::Values { layout: layout.clone(), elements, conversion, trim }
        }))
    }
}

/// The size of an element in the output.
fn width(layout: &Layout, conversion: Option<Conversion>) -> u64 {
    conversion.map_or(layout.dtype(), |conversion| conversion.to).size()
}

/// Cuts a range at the multiples of `step`.
fn cut(range: Range<u64>, step: u64) -> impl Iterator<Item = Range<u64>> {
    let indices = range.start / step..range.end.div_ceil(step);
    indices.map(move |index| range.start.max(index * step)..range.end.min((index + 1) * step))
}

impl Plan {
    fn new(manifest: Arc<Manifest>, spans: Vec<Span>, etag: Digest) -> Arc<Self> {
        Arc::new(Self { len: spans.iter().map(|span| span.len(&manifest)).sum(), manifest, spans, etag })
    }

    pub fn of_file(manifest: &Arc<Manifest>, index: usize) -> Arc<Self> {
        let file = &manifest.files[index];
        let spans = file.extents.iter().map(|&(storage, offset, len)| Span::Extent(storage, offset, len));
        Self::new(manifest.clone(), spans.collect(), file.sha256)
    }

    pub fn of_bytes(bytes: Vec<u8>) -> Arc<Self> {
        let etag = Digest::of(&bytes);
        Self::new(Arc::default(), vec![Span::Literal(bytes.into())], etag)
    }

    /// Roughly the size of all its outputs.
    pub fn weight(&self) -> u64 {
        128 * (self.spans.len() as u64 + self.len / BLOCK)
    }

    /// What makes up a range of the download. They are made as they are taken, so a reader holds only a few.
    pub fn outputs(self: &Arc<Self>, range: Range<u64>) -> impl Iterator<Item = Output> + Send + Sync + use<> {
        self.cut(range, Cut::AlongStorages)
    }

    /// The same, with each tensor cut at whole blocks of the download.
    pub fn blocks(self: &Arc<Self>, range: Range<u64>) -> impl Iterator<Item = Output> + Send + Sync + use<> {
        self.cut(range, Cut::AlongBlocks)
    }

    fn cut(self: &Arc<Self>, range: Range<u64>, how: Cut) -> impl Iterator<Item = Output> + Send + Sync + use<> {
        let plan = self.clone();
        let mut position = 0;
        let of_span = move |index: usize| {
            let span = &plan.spans[index];
            let start = position;
            position += span.len(&plan.manifest);
            let within = |at: u64| at.clamp(start, position) - start;
            let bytes = within(range.start)..within(range.end);
            (start < range.end).then(|| (!bytes.is_empty()).then(|| span.outputs(&plan.manifest, bytes, how)))
        };
        (0..self.spans.len()).map_while(of_span).flatten().flatten()
    }
}
