//! Takes every hash and statistic of an upload in one parallel pass.

use std::collections::HashMap;
use std::io;
use std::ops::Range;
use std::sync::Arc;

use futures_util::TryStreamExt;
use indexmap::IndexMap;

use super::{Item, Manifest, Spooled, Tensor};
use crate::cpu;
use crate::formats::{self, ReadError, Region, read_values};
use crate::records::Digest;
use crate::tensor::{BLOCK, Dtype, Layout, Stats, steps};

/// The hashes and statistics of consecutive blocks.
#[derive(Default, Clone)]
pub struct Scanned {
    pub blocks: Vec<Digest>,
    pub crc: crc32fast::Hasher,
    pub stats: Stats,
}

impl Scanned {
    pub fn of(bytes: &[u8], dtype: Option<Dtype>) -> Self {
        Self::with(bytes, dtype, true)
    }

    fn with(bytes: &[u8], dtype: Option<Dtype>, hashes: bool) -> Self {
        let mut scanned = Self::default();
        for block in bytes.chunks(BLOCK as usize) {
            scanned.blocks.extend(hashes.then(|| Digest::of(block)));
            scanned.crc.update(block);
            scanned.stats = scanned.stats.merge(dtype.map(|dtype| Stats::of(dtype, block)).unwrap_or_default());
        }
        scanned
    }

    pub fn append(&mut self, next: &Self) {
        self.blocks.extend(&next.blocks);
        self.crc.combine(&next.crc);
        self.stats = self.stats.merge(next.stats);
    }

    pub fn tensor(&self, layout: impl Into<Layout>) -> Tensor {
        Tensor {
            layout: layout.into(),
            digest: Digest::of_digests(&self.blocks),
            crc32: self.crc.clone().finalize(),
            stats: self.stats,
            origin: None,
        }
    }
}

/// Chunks that were scanned ahead of time, by their place in the spool, each with the type of its statistics.
#[derive(Default)]
pub struct Scans(IndexMap<Region, (Dtype, Scanned)>);

impl Scans {
    pub fn remember(&mut self, place: Region, dtype: Dtype, scanned: Scanned) {
        self.0.insert(place, (dtype, scanned));
    }

    pub fn chunks(&self) -> impl Iterator<Item = (Region, Digest)> {
        self.0.iter().map(|(place, (_, scanned))| (place.clone(), scanned.blocks[0]))
    }

    fn recall(&self, chunk: &Spooled, statistics: Option<Dtype>) -> Option<Scanned> {
        let [region] = &chunk.pieces[..] else { return None };
        let (dtype, scanned) = self.0.get(region)?;
        statistics.is_none_or(|wanted| wanted == *dtype).then(|| scanned.clone())
    }
}

/// What an upload is read for.
#[derive(Clone)]
pub enum Scope {
    /// A version: every byte is hashed, except in the chunks that were scanned ahead of time.
    Everything(Arc<Scans>),
    /// A converted file: only the weights are read, and no digest is taken.
    Weights,
}

impl Scope {
    fn scan(&self, bytes: &[u8], dtype: Option<Dtype>) -> Scanned {
        Scanned::with(bytes, dtype, matches!(self, Self::Everything(_)))
    }

    /// Whether to read each tensor, and each storage.
    fn covers(&self, storages: &[formats::Storage], manifest: &Manifest) -> (Vec<bool>, Vec<bool>) {
        let is_everything = matches!(self, Self::Everything(_));
        let mut of_tensor = vec![is_everything; manifest.tensors.len()];
        let mut of_storage = vec![is_everything; manifest.storages.len()];
        for weight in &manifest.weights.entries {
            let Item::Tensor(id) = weight.item else { continue };
            of_tensor[id as usize] = true;
            manifest.tensors[id as usize].layout.views().for_each(|view| of_storage[view.storage as usize] = true);
        }
        // One checksum covers them all.
        for (id, storage) in storages.iter().enumerate() {
            of_storage[id] |= of_storage[storage.continued_by.clone()].contains(&true);
            let is_covered = of_storage[id];
            of_storage[storage.continued_by.clone()].fill(is_covered);
        }
        (of_tensor, of_storage)
    }
}

enum Work {
    /// With the type of the tensor that is its whole storage, if there is one.
    Chunk(Spooled, Option<Dtype>),
    /// Part of any other tensor.
    Values(usize, Arc<Layout>, Range<u64>),
}

/// Fills in the manifest's chunk hashes and tensors, and checks the container's CRCs.
pub(super) async fn scan(
    storages: &Arc<[formats::Storage]>,
    chunks: Vec<Spooled>,
    scope: Scope,
    manifest: &mut Manifest,
) -> Result<Vec<Spooled>, ReadError> {
    let filled = |layout: &Layout| {
        layout
            .whole()
            .filter(|view| storages[view.storage as usize].is_filled_by(view))
            .map(|view| (view.storage, view.dtype))
    };
    let layouts = || manifest.tensors.iter().map(|tensor| &tensor.layout);
    let whole: HashMap<u32, Dtype> = layouts().filter_map(filled).collect();
    // The storage whose chunks' scan is a tensor's too.
    let shared_pass =
        |layout: &Layout| filled(layout).filter(|(id, dtype)| whole[id] == *dtype).map(|(id, _)| id as usize);
    let (reads_tensor, reads_storage) = scope.covers(storages, manifest);
    let mut work: Vec<Work> = chunks
        .into_iter()
        .filter(|chunk| reads_storage[chunk.storage as usize])
        .map(|chunk| (whole.get(&chunk.storage).copied(), chunk))
        .map(|(dtype, chunk)| Work::Chunk(chunk, dtype))
        .collect();
    for (index, layout) in
        layouts().enumerate().filter(|(index, layout)| reads_tensor[*index] && shared_pass(layout).is_none())
    {
        let shared = Arc::new(layout.clone());
        work.extend(steps(layout.numel(), layout.step()).map(|elements| Work::Values(index, shared.clone(), elements)));
    }
    let batches = cpu::batches(work, 4 * BLOCK, |work| match work {
        Work::Chunk(chunk, _) => chunk.len(),
        Work::Values(_, layout, elements) => (elements.end - elements.start) * layout.dtype().size(),
    });
    let shared = storages.clone();
    let mut results = cpu::map(batches, move |work| {
        let scanned = match &work {
            Work::Chunk(chunk, dtype) => match &scope {
                Scope::Everything(scans) if let Some(scanned) = scans.recall(chunk, *dtype) => scanned,
                _ => scope.scan(&chunk.read()?, *dtype),
            },
            Work::Values(_, layout, elements) => {
                scope.scan(&read_values(&shared, layout, elements.clone())?, Some(layout.dtype()))
            }
        };
        Ok::<_, io::Error>((work, scanned))
    });
    let mut of_storage = vec![Scanned::default(); manifest.storages.len()];
    let mut of_tensor = HashMap::<usize, Scanned>::new();
    let mut chunks = Vec::new();
    while let Some(batch) = results.try_next().await? {
        for (work, scanned) in batch {
            match work {
                Work::Chunk(chunk, _) => {
                    of_storage[chunk.storage as usize].append(&scanned);
                    chunks.push(Spooled { crc32: scanned.crc.finalize(), ..chunk });
                }
                Work::Values(index, ..) => of_tensor.entry(index).or_default().append(&scanned),
            }
        }
    }
    for (id, storage) in storages.iter().enumerate().filter(|(id, _)| reads_storage[*id]) {
        let mut crc = of_storage[id].crc.clone();
        of_storage[storage.continued_by.clone()].iter().for_each(|rest| crc.combine(&rest.crc));
        if manifest.storages[id].len > 0 && storage.crc32.is_some_and(|stated| stated != crc.finalize()) {
            return Err(ReadError::Checksum(storage.name.clone()));
        }
    }
    for (index, tensor) in manifest.tensors.iter_mut().enumerate() {
        let own = of_tensor.remove(&index).unwrap_or_default();
        let scanned = shared_pass(&tensor.layout).map_or(&own, |storage| &of_storage[storage]);
        *tensor = scanned.tensor(tensor.layout.clone());
    }
    manifest.storages.iter_mut().zip(of_storage).for_each(|(storage, scanned)| storage.chunks = scanned.blocks);
    Ok(chunks)
}
