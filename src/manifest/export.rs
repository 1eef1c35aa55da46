//! A download is a plan: literal bytes and tensor ranges, with a length known in advance. Formats differ only in
//! the plan that they build, so streaming, ranges and casting are written once.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use indexmap::IndexMap;

use super::{Download, ManifestError, Result, Ties};
use super::{File, Item, Manifest};
use crate::convert::{Conversion, convert};
use crate::formats::write::{self, Contents, Described, Format, Segment, WriteError};
use crate::records::{Digest, Recipe, Warning};
use crate::tensor::{Layout, Opaque, View};

/// The tensors of a download, before they are laid out.
pub struct Selected {
    manifest: Arc<Manifest>,
    pub format: Format,
    pub contents: Contents,
    /// For each tensor of the contents, its index in the manifest and its conversion.
    pub sources: Vec<(u32, Option<Conversion>)>,
    pub warnings: Vec<Warning>,
}

impl Selected {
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
        let mut first_names = IndexMap::<u32, &str>::new();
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
    pub fn lacking_crcs(&self) -> impl Iterator<Item = (usize, Plan)> {
        let cast =
            self.sources.iter().enumerate().filter(|(_, (_, conversion))| self.format.is_zip() && conversion.is_some());
        cast.map(|(index, &(id, conversion))| {
            let identity = self.manifest.tensors[id as usize].identity(conversion);
            (index, Plan::new(self.manifest.clone(), vec![self.span(index)], identity))
        })
    }

    fn span(&self, index: usize) -> Span {
        let (id, conversion) = self.sources[index];
        Span::Values(Arc::new(self.manifest.tensors[id as usize].layout.clone()), conversion)
    }

    pub fn plan(&self) -> Result<Plan> {
        let identities: Vec<Digest> = self
            .sources
            .iter()
            .map(|&(id, conversion)| self.manifest.tensors[id as usize].identity(conversion))
            .collect();
        let etag = Digest::of_json(&(write::VERSION, self.format, &self.contents, Digest::of_digests(&identities)));
        let spans = self.format.lay_out(&self.contents)?.into_iter().map(|segment| match segment {
            Segment::Literal(bytes) => Span::Literal(bytes.into()),
            Segment::Tensor(index) => self.span(index),
        });
        Ok(Plan::new(self.manifest.clone(), spans.collect(), etag))
    }

    /// Splits the tensors, in order, into downloads of about `size` bytes at most.
    pub fn shards(&self, size: u64) -> Vec<Self> {
        let mut shards = Vec::<Self>::new();
        let mut filled = 0;
        let mut indices = HashMap::new();
        for (name, index) in &self.contents.names {
            let tensor = &self.contents.tensors[*index];
            if shards.is_empty() || filled + tensor.len > size {
                let contents = Contents { metadata: self.contents.metadata.clone(), ..Contents::default() };
                shards.push(Self {
                    manifest: self.manifest.clone(),
                    format: self.format,
                    contents,
                    sources: Vec::new(),
                    warnings: Vec::new(),
                });
                filled = 0;
                indices.clear();
            }
            let shard = shards.last_mut().expect("one was just added");
            let local = *indices.entry(*index).or_insert_with(|| {
                shard.contents.tensors.push(tensor.clone());
                shard.sources.push(self.sources[*index]);
                shard.sources.len() - 1
            });
            shard.contents.names.push((name.clone(), local));
            filled += tensor.len;
        }
        shards
    }
}

enum Span {
    Literal(Bytes),
    Values(Arc<Layout>, Option<Conversion>),
}

impl Span {
    /// Its length in elements, and their size in the output.
    fn measure(&self) -> (u64, u64) {
        match self {
            Self::Literal(bytes) => (bytes.len() as u64, 1),
            Self::Values(layout, conversion) => {
                (layout.numel(), conversion.map_or(layout.dtype(), |conversion| conversion.to).size())
            }
        }
    }
}

pub struct Plan {
    pub manifest: Arc<Manifest>,
    spans: Vec<Span>,
    pub len: u64,
    /// Equal only for equal bytes.
    pub etag: Digest,
}

/// A bounded stretch of a download.
pub enum Output {
    Literal(Bytes),
    Values { layout: Arc<Layout>, elements: Range<u64>, conversion: Option<Conversion>, trim: Range<usize> },
}

impl Output {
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

impl Plan {
    fn new(manifest: Arc<Manifest>, spans: Vec<Span>, etag: Digest) -> Self {
        Self { manifest, len: spans.iter().map(Span::measure).map(|(count, width)| count * width).sum(), spans, etag }
    }

    pub fn of_file(manifest: &Arc<Manifest>, file: &File) -> Self {
        let spans = file
            .extents
            .iter()
            .map(|&(storage, offset, len)| Span::Values(Arc::new(View::bytes(storage, offset, len).into()), None));
        Self::new(manifest.clone(), spans.collect(), file.sha256)
    }

    pub fn of_bytes(bytes: Vec<u8>) -> Self {
        let etag = Digest::of(&bytes);
        Self::new(Arc::default(), vec![Span::Literal(bytes.into())], etag)
    }

    /// What makes up a range of the download.
    pub fn outputs(&self, range: Range<u64>) -> Vec<Output> {
        let mut outputs = Vec::new();
        let mut position = 0;
        for span in &self.spans {
            let (count, width) = span.measure();
            let within = |at: u64| at.saturating_sub(position).min(count * width);
            let mut start = within(range.start);
            let end = within(range.end);
            position += count * width;
            match span {
                _ if start == end => {}
                Span::Literal(bytes) => outputs.push(Output::Literal(bytes.slice(start as usize..end as usize))),
                Span::Values(layout, conversion) => {
                    while start < end {
                        let first = start / width;
                        let stop = end.min((first / layout.step() + 1) * layout.step() * width);
                        let trim = (start - first * width) as usize..(stop - first * width) as usize;
                        outputs.push(Output::Values {
                            layout: layout.clone(),
                            elements: first..stop.div_ceil(width),
                            conversion: *conversion,
                            trim,
                        });
                        start = stop;
                    }
                }
            }
        }
        outputs
    }
}
