//! A manifest says how to rebuild each uploaded file, and each tensor as a view on a storage. It is immutable, and
//! freezes every choice made at publish, so better heuristics never change an old version.

mod bases;
mod choices;
mod config;
mod converter;
mod cut;
mod error;
mod export;
mod forecast;
mod inspect;
mod local;
mod options;
mod pages;
mod provenance;
mod scan;
mod scores;
mod weights;

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;

pub use bases::Bases;
pub use choices::Choices;
pub use config::{
    ADAPTER_CONFIG, CONFIG, LARGEST_CONFIG, StatedBase, TRAINER_STATE, is_adapter_name, set_base, set_dtype,
};
pub use converter::{Batches, Converter, NewBlock, Origin, Part, ReadValues, SideFiles, Span};
pub use cut::Spooled;
pub use error::ManifestError;
use error::Result;
pub use export::{Output, Plan, Selected};
pub use forecast::{ChunkForecast, ForecastChunk};
pub use inspect::{Inspection, Parsed, find_models};
pub use local::{LocalChunk, cut_local};
pub use options::{Casting, Download, NameFilter, Reading, Ties, flag};
pub use pages::{Index, PageError, Pages, Root, Subset};
pub use scan::{Scanned, Scans, Scope};
pub use scores::Scores;
use serde::{Deserialize, Serialize};
pub use weights::{Item, Weight, Weights};

use crate::convert::Conversion;
use crate::memory::Share;
use crate::normalize::{Naming, Path};
use crate::records::Digest;
use crate::tensor::{BLOCK, Layout, Stats, View};

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Manifest {
    pub storages: Vec<Storage>,
    pub files: Vec<File>,
    /// Each distinct one: tied names share theirs.
    pub tensors: Vec<Tensor>,
    /// What a download without `key` gives.
    pub weights: Weights,
    /// Everything in the checkpoint, for downloads with `key`; and the `_metadata` records of its state dicts.
    pub entries: Vec<(Path, Item)>,
    pub modules: Vec<(Path, serde_json::Value)>,
    pub naming: Naming,
    /// A safetensors file's `__metadata__`.
    pub metadata: BTreeMap<String, String>,
    /// The digest of the checkpoint's files. It stands for the values of entries that are not decoded.
    pub opaque: Option<Digest>,
    /// What a stored one takes of the budget while it is in memory.
    #[serde(skip)]
    pub share: Option<Arc<Share>>,
}

/// A run of bytes, cut into chunks of [`BLOCK`].
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Storage {
    pub len: u64,
    pub chunks: Vec<Digest>,
}

impl Storage {
    pub fn chunk_len(&self, index: usize) -> u64 {
        BLOCK.min(self.len - index as u64 * BLOCK)
    }
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct File {
    pub name: String,
    pub sha256: Digest,
    /// Whether it is kept beside the checkpoint, rather than part of it.
    pub side: bool,
    /// Whether it is a side file that holds weights of its own.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub other_weights: bool,
    /// Its bytes in order, as a storage, an offset and a length.
    pub extents: Vec<(u32, u64, u64)>,
}

impl File {
    pub fn size(&self) -> u64 {
        self.extents.iter().map(|(.., len)| len).sum()
    }
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Tensor {
    #[serde(flatten)]
    pub layout: Layout,
    /// The BLAKE3 of the BLAKE3s of each block of its row-major, little-endian values.
    pub digest: Digest,
    /// The CRC-32 of those values, for zip formats.
    pub crc32: u32,
    pub stats: Stats,
    /// For a stored cast: what identifies the same cast made on the fly, so that both have one ETag.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub origin: Option<Digest>,
}

impl Tensor {
    /// Identifies the bytes that this tensor gives after a conversion.
    pub fn identity(&self, conversion: Option<Conversion>) -> Digest {
        let own = self.origin.unwrap_or(self.digest);
        conversion.map_or(own, |conversion| Digest::of_json(&(own, self.layout.dtype(), conversion)))
    }
}

/// Roughly the memory of a manifest with so many rows. Names are those of weights and of entries.
fn weight_of(storages: usize, chunks: usize, tensors: usize, pieces: usize, names: usize) -> u64 {
    (1024 + 32 * (storages + chunks) + 232 * tensors + 192 * pieces + 80 * names) as u64
}

impl Manifest {
    pub fn chunks(&self) -> impl Iterator<Item = Digest> {
        self.storages.iter().flat_map(|storage| storage.chunks.iter().copied())
    }

    pub fn views(&self) -> impl Iterator<Item = &View> {
        self.tensors.iter().flat_map(|tensor| tensor.layout.views())
    }

    pub fn file_index(&self, sha256: Digest) -> Option<usize> {
        self.files.iter().position(|file| file.sha256 == sha256)
    }

    /// Takes over some of another manifest's files, with their storages.
    pub fn adopt_files(&mut self, source: &Self, files: impl IntoIterator<Item = File>) {
        let mut moved = HashMap::new();
        for mut file in files {
            for (storage, ..) in &mut file.extents {
                *storage = *moved.entry(*storage).or_insert_with(|| {
                    self.storages.push(source.storages[*storage as usize].clone());
                    self.storages.len() as u32 - 1
                });
            }
            self.files.push(file);
        }
    }

    /// Lets go of some files, and of the storages that only they needed.
    pub fn remove_files(&mut self, is_removed: impl Fn(&File) -> bool) {
        self.files.retain(|file| !is_removed(file));
        let of_files = self.files.iter().flat_map(|file| &file.extents).map(|(storage, ..)| *storage);
        let needed: HashSet<u32> = self.views().map(|view| view.storage).chain(of_files).collect();
        self.storages.truncate(needed.iter().max().map_or(0, |last| *last as usize + 1));
        for (_, storage) in (0..).zip(&mut self.storages).filter(|(id, _)| !needed.contains(id)) {
            *storage = Storage::default();
        }
    }

    /// Each of its spooled chunks, after its index in its storage and its hash.
    pub fn identify(&self, chunks: Vec<Spooled>) -> impl Iterator<Item = (usize, Digest, Spooled)> {
        let mut counts = vec![0; self.storages.len()];
        chunks.into_iter().map(move |chunk| {
            let storage = chunk.storage as usize;
            let index = counts[storage];
            counts[storage] += 1;
            (index, self.storages[storage].chunks[index], chunk)
        })
    }

    /// Roughly its size in memory.
    pub fn weight(&self) -> u64 {
        self.share.as_ref().map_or_else(|| self.measure(), |share| share.bytes())
    }

    fn measure(&self) -> u64 {
        let chunks = self.storages.iter().map(|storage| storage.chunks.len()).sum();
        let names = self.entries.len() + self.weights.entries.len();
        weight_of(self.storages.len(), chunks, self.tensors.len(), self.pieces(), names)
    }

    fn pieces(&self) -> usize {
        self.tensors.iter().map(|tensor| tensor.layout.pieces().len()).sum()
    }
}
