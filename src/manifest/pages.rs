//! A manifest as it is stored: a root, and for a large one the pages that the root names. Each is zstd-compressed JSON,
//! named by its digest, so the root's digest vouches for all of it.
//!
//! Weights are sorted by name, and other rows are found by their number. Reading a few tensors therefore takes a few
//! pages, however many the manifest has.

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet};
use std::io;

use bytes::Bytes;
use futures_util::future::BoxFuture;
use futures_util::stream::{self, StreamExt, TryStreamExt};
use rayon::prelude::*;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::{File, Item, Manifest, Storage, Tensor, Weight, Weights, weight_of};
use crate::codec::{compress_json, decompress_json};
use crate::cpu;
use crate::normalize::{Naming, Path};
use crate::records::Digest;

const FORMAT: u32 = 2;
const ROWS: usize = 1024;
/// A selection that spans more pages of names is better served by the whole manifest, which is cached.
const FEW_PAGES: usize = 4;

pub enum Root {
    Whole(Manifest),
    Paged(Index),
}

#[derive(Serialize, Deserialize)]
struct StoredRoot<'a> {
    /// Absent in format 1, whose root is the manifest itself.
    format: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    whole: Option<Cow<'a, Manifest>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    paged: Option<Index>,
}

/// The pages of each of a manifest's lists, with [`ROWS`] rows in all but the last.
#[derive(Serialize, Deserialize)]
pub struct Index {
    key: Option<String>,
    naming: Naming,
    metadata: BTreeMap<String, String>,
    opaque: Option<Digest>,
    /// How many the tensors have in all.
    #[serde(default)]
    pieces: usize,
    /// The first name on each page of `weights`.
    first_names: Vec<String>,
    /// Each with its place in the state dict.
    weights: Vec<Digest>,
    weight_modules: Vec<Digest>,
    tensors: Vec<Digest>,
    storages: Vec<Digest>,
    chunks: Vec<Digest>,
    files: Vec<Digest>,
    entries: Vec<Digest>,
    modules: Vec<Digest>,
}

/// A storage, with its run of rows in `chunks`.
#[derive(Serialize, Deserialize)]
struct StorageRow {
    len: u64,
    first: usize,
    end: usize,
}

/// Some weights, by how their names start.
pub struct Subset {
    pub prefixes: Vec<String>,
    /// Whether the state dict's `_metadata` is wanted too.
    pub modules: bool,
}

pub struct Pages {
    pub root: (Digest, Bytes),
    pub others: Vec<(Digest, Bytes)>,
}

#[derive(Debug, thiserror::Error)]
pub enum PageError {
    #[error("a newer release wrote this version, in manifest format {0}")]
    Newer(u32),
    #[error("a page of the manifest does not decode")]
    Invalid,
}

/// Gives the bytes of some pages, in order.
pub type ReadPages<'a, E> = &'a (dyn Fn(Vec<Digest>) -> BoxFuture<'a, Result<Vec<Bytes>, E>> + Sync);

fn page(value: &(impl Serialize + ?Sized)) -> io::Result<(Digest, Bytes)> {
    compress_json(value).map(|bytes| (Digest::of(&bytes), bytes.into()))
}

fn paged<T: Serialize + Sync>(rows: &[T], all: &mut Vec<(Digest, Bytes)>) -> io::Result<Vec<Digest>> {
    let mut pages = Vec::new();
    // A few at a time, so that other work gets its turn on the pool in between.
    for rows in rows.chunks(4 * cpu::threads() * ROWS) {
        pages.extend(rows.par_chunks(ROWS).map(page).collect::<io::Result<Vec<_>>>()?);
    }
    let digests = pages.iter().map(|(digest, _)| *digest).collect();
    all.extend(pages);
    Ok(digests)
}

impl Manifest {
    pub fn is_paged(&self) -> bool {
        self.weights.entries.len() > ROWS || self.pieces() > 4 * ROWS
    }

    pub fn pages(&self) -> io::Result<Pages> {
        let mut others = Vec::new();
        let root = page(&StoredRoot {
            format: Some(FORMAT),
            whole: (!self.is_paged()).then_some(Cow::Borrowed(self)),
            paged: self.is_paged().then(|| self.index(&mut others)).transpose()?,
        })?;
        Ok(Pages { root, others })
    }

    fn index(&self, all: &mut Vec<(Digest, Bytes)>) -> io::Result<Index> {
        let mut weights: Vec<(usize, &Weight)> = self.weights.entries.iter().enumerate().collect();
        weights.sort_unstable_by_key(|(_, weight)| &weight.name);
        let mut end = 0;
        let row = |storage: &Storage| {
            let first = end;
            end += storage.chunks.len();
            StorageRow { len: storage.len, first, end }
        };
        Ok(Index {
            key: self.weights.key.clone(),
            naming: self.naming.clone(),
            metadata: self.metadata.clone(),
            opaque: self.opaque,
            pieces: self.pieces(),
            first_names: weights.iter().step_by(ROWS).map(|(_, weight)| weight.name.clone()).collect(),
            weights: paged(&weights, all)?,
            weight_modules: paged(&Vec::from_iter(&self.weights.modules), all)?,
            tensors: paged(&self.tensors, all)?,
            storages: paged(&Vec::from_iter(self.storages.iter().map(row)), all)?,
            chunks: paged(&Vec::from_iter(self.chunks()), all)?,
            files: paged(&self.files, all)?,
            entries: paged(&self.entries, all)?,
            modules: paged(&self.modules, all)?,
        })
    }
}

impl Root {
    pub fn decode(bytes: &[u8]) -> Result<Self, PageError> {
        let root: StoredRoot = decompress_json(bytes).map_err(|_| PageError::Invalid)?;
        match (root.format, root.whole, root.paged) {
            (None, ..) => decompress_json(bytes).map(Self::Whole).map_err(|_| PageError::Invalid),
            (Some(FORMAT), Some(manifest), None) => Ok(Self::Whole(manifest.into_owned())),
            (Some(FORMAT), None, Some(index)) => Ok(Self::Paged(index)),
            (Some(FORMAT), ..) => Err(PageError::Invalid),
            (Some(format), ..) => Err(PageError::Newer(format)),
        }
    }

    /// The pages that it names.
    pub fn pages(&self) -> Vec<Digest> {
        let Self::Paged(index) = self else { return Vec::new() };
        let Index { weights, weight_modules, tensors, storages, chunks, files, entries, modules, .. } = index;
        [weights, weight_modules, tensors, storages, chunks, files, entries, modules].map(Vec::as_slice).concat()
    }
}

trait Row: DeserializeOwned + Send + 'static {
    /// Frees the room that parsing has left in its lists. Most have one item, and there may be a million of them.
    fn compact(self) -> Self {
        self
    }
}

impl Row for Tensor {
    fn compact(self) -> Self {
        Self { layout: self.layout.clone(), ..self }
    }
}

impl<T: DeserializeOwned + Send + 'static> Row for (Path, T) {
    fn compact(self) -> Self {
        (self.0.to_vec(), self.1)
    }
}

impl Row for (usize, Weight) {}
impl Row for (String, serde_json::Value) {}
impl Row for StorageRow {}
impl Row for Digest {}
impl Row for File {}

/// All the rows of some pages.
async fn rows<T, E>(pages: &[Digest], read: ReadPages<'_, E>) -> Result<Vec<T>, E>
where
    T: Row,
    E: From<PageError>,
{
    let parse = |pages: Vec<Bytes>| {
        let parsed: io::Result<Vec<Vec<T>>> = pages.iter().map(|page| decompress_json(page)).collect();
        parsed.map(|pages| Vec::from_iter(pages.into_iter().flatten().map(T::compact))).map_err(|_| PageError::Invalid)
    };
    let load = |group: Vec<Digest>| async move {
        let pages = read(group).await?;
        Ok::<Vec<T>, E>(cpu::run(move || parse(pages)).await?)
    };
    let groups: Vec<Vec<Digest>> = pages.chunks(8).map(Vec::from).collect();
    // With its room from the start, because growing would hold a large list twice.
    let all = Vec::with_capacity(pages.len() * ROWS);
    let append = |mut all: Vec<T>, rows| {
        all.extend(rows);
        std::future::ready(Ok(all))
    };
    stream::iter(groups).map(load).buffered(2 * cpu::threads()).try_fold(all, append).await
}

/// The rows that have these numbers, in order.
async fn numbered<T, E>(pages: &[Digest], numbers: &BTreeSet<usize>, read: ReadPages<'_, E>) -> Result<Vec<T>, E>
where
    T: Row,
    E: From<PageError>,
{
    let needed: BTreeSet<usize> = numbers.iter().map(|number| number / ROWS).collect();
    let digests: Option<Vec<Digest>> = needed.iter().map(|&page| pages.get(page).copied()).collect();
    let all = rows(&digests.ok_or(PageError::Invalid)?, read).await?;
    let numbering = needed.iter().flat_map(|page| page * ROWS..(page + 1) * ROWS);
    let found: Vec<T> = numbering.zip(all).filter(|(number, _)| numbers.contains(number)).map(|(_, row)| row).collect();
    if found.len() == numbers.len() { Ok(found) } else { Err(PageError::Invalid.into()) }
}

/// Gives the place of each of some numbers among them.
fn places(numbers: &BTreeSet<usize>) -> impl Fn(u32) -> u32 + use<> {
    let sorted = Vec::from_iter(numbers.iter().copied());
    move |number| sorted.partition_point(|&other| other < number as usize) as u32
}

impl Index {
    /// The [`Manifest::weight`] of the whole, or a little more.
    pub fn weight(&self) -> u64 {
        let rows = |pages: &[Digest]| pages.len() * ROWS;
        weight_of(
            rows(&self.storages),
            rows(&self.chunks),
            rows(&self.tensors),
            self.pieces,
            rows(&self.entries) + rows(&self.weights),
        )
    }

    pub async fn whole<E: From<PageError>>(&self, read: ReadPages<'_, E>) -> Result<Manifest, E> {
        let weights = rows(&self.weights, read).await?;
        let storages = rows(&self.storages, read).await?;
        let chunks = rows(&self.chunks, read).await?;
        let mut manifest = self.assemble(weights, rows(&self.tensors, read).await?, storages, chunks);
        manifest.weights.modules.extend(rows(&self.weight_modules, read).await?);
        manifest.files = rows(&self.files, read).await?;
        manifest.entries = rows(&self.entries, read).await?;
        manifest.modules = rows(&self.modules, read).await?;
        Ok(manifest)
    }

    /// A manifest of these weights alone, with only their tensors and storages. Nothing, if they are many.
    pub async fn subset<E: From<PageError>>(
        &self,
        subset: &Subset,
        read: ReadPages<'_, E>,
    ) -> Result<Option<Manifest>, E> {
        let pages: BTreeSet<usize> = subset.prefixes.iter().flat_map(|prefix| self.pages_with(prefix)).collect();
        if pages.len() > FEW_PAGES * subset.prefixes.len() {
            return Ok(None);
        }
        let pages: Vec<Digest> = pages.into_iter().filter_map(|page| self.weights.get(page).copied()).collect();
        let mut weights: Vec<(usize, Weight)> = rows(&pages, read).await?;
        weights.retain(|(_, weight)| subset.prefixes.iter().any(|prefix| weight.name.starts_with(prefix)));

        let id = |item| if let Item::Tensor(id) = item { Some(id as usize) } else { None };
        let numbers = weights.iter().filter_map(|(_, weight)| id(weight.item)).collect();
        let mut tensors: Vec<Tensor> = numbered(&self.tensors, &numbers, read).await?;
        let place = places(&numbers);
        for (_, weight) in &mut weights {
            if let Item::Tensor(id) = &mut weight.item {
                *id = place(*id);
            }
        }

        let views = tensors.iter().flat_map(|tensor| tensor.layout.views());
        let numbers = views.map(|view| view.storage as usize).collect();
        let storages: Vec<StorageRow> = numbered(&self.storages, &numbers, read).await?;
        let place = places(&numbers);
        tensors.iter_mut().for_each(|tensor| tensor.layout.relocate(|view| (place(view.storage), view.offset)));

        let numbers = storages.iter().flat_map(|storage| storage.first..storage.end).collect();
        let mut manifest = self.assemble(weights, tensors, storages, numbered(&self.chunks, &numbers, read).await?);
        if subset.modules {
            manifest.weights.modules.extend(rows(&self.weight_modules, read).await?);
        }
        Ok(Some(manifest))
    }

    /// The pages of `weights` on which a name with this prefix could be.
    fn pages_with(&self, prefix: &str) -> std::ops::Range<usize> {
        let before = self.first_names.partition_point(|first| first.as_str() < prefix);
        let within = self.first_names[before..].partition_point(|first| first.starts_with(prefix));
        before.saturating_sub(1)..before + within
    }

    /// `chunks` are those of the storages, one after another.
    fn assemble(
        &self,
        mut weights: Vec<(usize, Weight)>,
        tensors: Vec<Tensor>,
        storages: Vec<StorageRow>,
        chunks: Vec<Digest>,
    ) -> Manifest {
        weights.sort_unstable_by_key(|(place, _)| *place);
        let entries = weights.into_iter().map(|(_, weight)| weight).collect();
        let mut rest = &chunks[..];
        let storage = |row: StorageRow| {
            let own = rest.split_off(..row.end - row.first).unwrap_or_default();
            Storage { len: row.len, chunks: own.to_vec() }
        };
        Manifest {
            storages: storages.into_iter().map(storage).collect(),
            tensors,
            weights: Weights { key: self.key.clone(), entries, ..Weights::default() },
            naming: self.naming.clone(),
            metadata: self.metadata.clone(),
            opaque: self.opaque,
            ..Manifest::default()
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;
    use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

    use futures_util::FutureExt;
    use serde_json::json;

    use super::*;
    use crate::manifest::Scanned;
    use crate::tensor::{Dtype, View};

    /// Its names are out of order, every tenth is tied to the first, and storages have from none to two chunks.
    fn large(count: u32) -> Manifest {
        let mut manifest = Manifest::default();
        for index in 0..count {
            let chunks = (0..index % 3).map(|chunk| Digest::of_json(&(index, chunk))).collect();
            let view = View::new(count - 1 - index, Dtype::U8, vec![index.into()]);
            let item = Item::Tensor(if index % 10 == 0 { 0 } else { index });
            manifest.storages.push(Storage { len: index.into(), chunks });
            manifest.tensors.push(Scanned::default().tensor(view));
            manifest.weights.entries.push(Weight { name: format!("layer.{}.w", index * 7 % count), item, norm: false });
            manifest.entries.push((vec![index.to_string().into()], item));
        }
        manifest.weights.modules.insert("layer".into(), json!({"version": 1}));
        manifest
    }

    /// The weights that have a prefix, each with its shape and its storage.
    fn resolved(manifest: &Manifest, prefix: &str) -> serde_json::Value {
        let named = manifest.dense().filter(|(name, ..)| name.starts_with(prefix));
        let storage = |tensor: &Tensor| &manifest.storages[tensor.layout.view(0).storage as usize];
        named.map(|(name, _, tensor)| json!([name, tensor.layout.shape(), storage(tensor)])).collect()
    }

    #[tokio::test]
    async fn a_large_manifest_comes_back_whole_or_a_few_pages_at_a_time() {
        let manifest = large(6 * ROWS as u32 + 1);
        let Pages { root, others } = manifest.pages().unwrap();
        let all: HashMap<Digest, Bytes> = others.into_iter().collect();
        let taken = AtomicUsize::new(0);
        let read = |pages: Vec<Digest>| {
            taken.fetch_add(pages.len(), Relaxed);
            std::future::ready(Ok::<_, PageError>(pages.iter().map(|page| all[page].clone()).collect())).boxed()
        };
        let root = Root::decode(&root.1).unwrap();
        assert_eq!(root.pages().len(), all.len());
        let Root::Paged(index) = root else { panic!("it is large") };
        assert_eq!(json!(index.whole(&read).await.unwrap()), json!(manifest));

        let subset = async |prefix: &str| {
            index.subset(&Subset { prefixes: vec![prefix.into()], modules: false }, &read).await.unwrap()
        };
        for prefix in index.first_names.iter().map(String::as_str).chain(["layer.19", "layer.7.", "a", "z"]) {
            let part = subset(prefix).await.unwrap();
            assert_eq!(resolved(&part, ""), resolved(&manifest, prefix), "{prefix}");
        }
        taken.store(0, Relaxed);
        assert_eq!(subset("layer.77.w").await.unwrap().tensors.len(), 1);
        assert!(taken.load(Relaxed) <= 4);
        assert!(subset("layer.").await.is_none());
    }

    #[test]
    fn a_root_says_which_format_it_is_in() {
        let decode = |value| Root::decode(&compress_json(&value).unwrap());
        assert!(matches!(decode(json!(large(3))), Ok(Root::Whole(manifest)) if manifest.tensors.len() == 3));
        assert!(matches!(decode(json!({"format": 3})), Err(PageError::Newer(3))));
        assert!(matches!(decode(json!({"format": 2})), Err(PageError::Invalid)));
    }
}
