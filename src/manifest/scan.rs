//! Cuts an upload into chunks along its tensors, and takes every hash and statistic in one parallel pass.

use std::collections::HashMap;
use std::io;
use std::ops::Range;
use std::sync::Arc;

use futures_util::TryStreamExt;
use indexmap::IndexMap;

use super::{File, Manifest, Storage, Tensor};
use crate::cpu::{self, Buffer};
use crate::formats::{self, ReadError, Region, Upload};
use crate::normalize::Opened;
use crate::records::Digest;
use crate::tensor::{BLOCK, Dtype, Layout, ReadAt, Stats, View, steps};

/// A chunk that is still in the spool.
#[derive(Debug, Clone)]
pub struct Spooled {
    pub storage: u32,
    pub dtype: Option<Dtype>,
    /// One region, unless the chunk gathers the bytes between tensors.
    pub pieces: Vec<Region>,
    /// Checked when the bytes are read again to be stored.
    pub crc32: u32,
}

impl Spooled {
    pub fn len(&self) -> u64 {
        self.pieces.iter().map(Region::len).sum()
    }

    pub fn read(&self) -> io::Result<Buffer> {
        let mut bytes = Buffer::dirty(self.len() as usize);
        let mut position = 0;
        for piece in &self.pieces {
            piece.read_at(0, &mut bytes[position..][..piece.len() as usize])?;
            position += piece.len() as usize;
        }
        Ok(bytes)
    }
}

/// The hashes and statistics of consecutive blocks.
#[derive(Default, Clone)]
pub struct Scanned {
    pub blocks: Vec<Digest>,
    pub crc: crc32fast::Hasher,
    pub stats: Stats,
}

impl Scanned {
    pub fn of(bytes: &[u8], dtype: Option<Dtype>) -> Self {
        let mut scanned = Self::default();
        for block in bytes.chunks(BLOCK as usize) {
            scanned.blocks.push(Digest::of(block));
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

/// Describes the files as extents of storages. What lies between a file's tensors becomes one more storage, so that
/// the headers of 50,000 tensors are a few chunks.
pub(super) fn cut(
    upload: &Upload,
    storages: &[formats::Storage],
    used: &[bool],
    manifest: &mut Manifest,
    opened: &Opened,
) -> Vec<Spooled> {
    let mut chunks = Vec::new();
    let mut needed = used.to_vec();
    manifest.storages.resize(storages.len(), Storage::default());
    for (index, file) in upload.files.iter().enumerate() {
        let inside = storages.iter().enumerate().filter(|(_, storage)| storage.region.len() > 0);
        let mut inside: Vec<(u64, usize)> =
            inside.filter_map(|(id, storage)| Some((storage.region.offset_in(&file.region)?, id))).collect();
        inside.sort_unstable();
        let gaps = manifest.storages.len() as u32;
        let mut extents = Vec::new();
        let mut position = 0;
        let mut gap_bytes = 0;
        for (offset, id) in inside.into_iter().map(|(offset, id)| (offset, Some(id))).chain([(file.region.len(), None)])
        {
            if offset < position {
                continue;
            }
            extents.extend((offset > position).then_some((gaps, gap_bytes, offset - position)));
            while position < offset {
                if gap_bytes % BLOCK == 0 {
                    chunks.push(Spooled { storage: gaps, dtype: None, pieces: Vec::new(), crc32: 0 });
                }
                let len = (offset - position).min(BLOCK - gap_bytes % BLOCK);
                chunks.last_mut().expect("one was just added").pieces.push(file.region.after(position).first(len));
                position += len;
                gap_bytes += len;
            }
            if let Some(id) = id {
                needed[id] = true;
                extents.push((id as u32, 0, storages[id].region.len()));
                position += storages[id].region.len();
            }
        }
        manifest.storages.push(Storage { len: gap_bytes, chunks: Vec::new() });
        manifest.files.push(File {
            name: file.name.clone(),
            sha256: file.sha256,
            side: !opened.checkpoint.files.contains(&index),
            other_weights: opened.other_weights.contains(&index),
            extents,
        });
    }
    for (id, storage) in storages.iter().enumerate().filter(|(id, _)| needed[*id]) {
        manifest.storages[id].len = storage.region.len();
        chunks.extend(steps(storage.region.len(), BLOCK).map(|block| Spooled {
            storage: id as u32,
            dtype: storage.dtype,
            pieces: vec![storage.region.after(block.start).first(BLOCK)],
            crc32: 0,
        }));
    }
    chunks
}

enum Work {
    /// With the type of the tensor that is its whole storage, if there is one.
    Chunk(Spooled, Option<Dtype>),
    /// Part of any other view.
    Values(usize, Arc<View>, Region, Range<u64>),
}

/// Fills in the manifest's chunk hashes and tensors, and checks the container's CRCs.
pub(super) async fn scan(
    storages: &[formats::Storage],
    views: Vec<View>,
    chunks: Vec<Spooled>,
    scans: Arc<Scans>,
    manifest: &mut Manifest,
) -> Result<Vec<Spooled>, ReadError> {
    let is_whole = |view: &View| storages[view.storage as usize].is_filled_by(view);
    let whole: HashMap<u32, Dtype> =
        views.iter().filter(|view| is_whole(view)).map(|view| (view.storage, view.dtype)).collect();
    let shares_pass = |view: &View| is_whole(view) && whole[&view.storage] == view.dtype;
    let mut work: Vec<Work> = chunks
        .into_iter()
        .map(|chunk| (whole.get(&chunk.storage).copied(), chunk))
        .map(|(dtype, chunk)| Work::Chunk(chunk, dtype))
        .collect();
    for (index, view) in views.iter().enumerate().filter(|(_, view)| !shares_pass(view)) {
        let shared = Arc::new(view.clone());
        let region = &storages[view.storage as usize].region;
        work.extend(
            steps(view.numel(), view.step())
                .map(|elements| Work::Values(index, shared.clone(), region.clone(), elements)),
        );
    }
    let batches = cpu::batches(work, 4 * BLOCK, |work| match work {
        Work::Chunk(chunk, _) => chunk.len(),
        Work::Values(_, view, _, elements) => (elements.end - elements.start) * view.dtype.size(),
    });
    let mut results = cpu::map(batches, move |work| {
        let scanned = match &work {
            Work::Chunk(chunk, dtype) => match scans.recall(chunk, *dtype) {
                Some(scanned) => scanned,
                None => Scanned::of(&chunk.read()?, *dtype),
            },
            Work::Values(_, view, region, elements) => {
                Scanned::of(&view.read(region, elements.clone())?, Some(view.dtype))
            }
        };
        Ok::<_, io::Error>((work, scanned))
    });
    let mut of_storage = vec![Scanned::default(); manifest.storages.len()];
    let mut of_view = HashMap::<usize, Scanned>::new();
    let mut chunks = Vec::new();
    while let Some(batch) = results.try_next().await? {
        for (work, scanned) in batch {
            match work {
                Work::Chunk(chunk, _) => {
                    of_storage[chunk.storage as usize].append(&scanned);
                    chunks.push(Spooled { crc32: scanned.crc.finalize(), ..chunk });
                }
                Work::Values(index, ..) => of_view.entry(index).or_default().append(&scanned),
            }
        }
    }
    for ((storage, scanned), stored) in storages.iter().zip(&of_storage).zip(&manifest.storages) {
        if stored.len > 0 && storage.crc32.is_some_and(|stated| stated != scanned.crc.clone().finalize()) {
            return Err(ReadError::Checksum(storage.name.clone()));
        }
    }
    let tensors = views.into_iter().enumerate().map(|(index, view)| match shares_pass(&view) {
        true => of_storage[view.storage as usize].tensor(view),
        false => of_view.remove(&index).unwrap_or_default().tensor(view),
    });
    manifest.tensors = tensors.collect();
    manifest.storages.iter_mut().zip(of_storage).for_each(|(storage, scanned)| storage.chunks = scanned.blocks);
    Ok(chunks)
}
