//! Cuts an upload into chunks along its tensors.

use std::collections::{BTreeMap, BTreeSet};
use std::io;

use indexmap::IndexSet;

use super::{File, Manifest, Storage, Tensor};
use crate::cpu::Buffer;
use crate::formats::{self, Region, Upload};
use crate::normalize::Opened;
use crate::tensor::{BLOCK, Dtype, Layout, ReadAt, View, steps};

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

/// Splits each storage that holds pieces where the views on it start, unless they overlap. A rank's flat buffer has a
/// piece of every tensor, and reading one tensor would otherwise take a whole chunk from every rank.
pub(super) fn split(storages: &mut Vec<formats::Storage>, tensors: &mut [Tensor]) {
    let layouts = || tensors.iter().map(|tensor| &tensor.layout);
    let mut extents: BTreeMap<u32, BTreeSet<(u64, u64)>> =
        layouts().flat_map(Layout::pieces).map(|piece| (piece.view.storage, BTreeSet::new())).collect();
    for view in layouts().flat_map(Layout::views).filter(|view| view.numel() > 0) {
        if let Some(own) = extents.get_mut(&view.storage) {
            own.insert((view.extent().start, view.extent().end));
        }
    }
    let mut moved = BTreeMap::new();
    for (id, extents) in extents {
        if extents.iter().zip(extents.iter().skip(1)).any(|((_, end), (start, _))| start < end) {
            continue;
        }
        let whole = storages[id as usize].clone();
        let starts = Vec::from_iter(extents.iter().map(|(start, _)| *start).filter(|start| *start > 0));
        let ends = starts.iter().copied().skip(1).chain([whole.region.len()]);
        let first_new = storages.len();
        for (&start, end) in starts.iter().zip(ends) {
            moved.insert((id, start), storages.len() as u32);
            let region = whole.region.after(start).first(end - start);
            storages.push(formats::Storage { region, crc32: None, ..whole.clone() });
        }
        let region = whole.region.clone().first(starts.first().copied().unwrap_or(u64::MAX));
        storages[id as usize] = formats::Storage { region, continued_by: first_new..storages.len(), ..whole };
    }
    if !moved.is_empty() {
        let place =
            |view: &View| moved.get(&(view.storage, view.offset)).map_or((view.storage, view.offset), |&id| (id, 0));
        tensors.iter_mut().for_each(|tensor| tensor.layout.relocate(place));
    }
}

/// Describes the files as extents of storages. What lies between a file's tensors becomes one more storage, so that
/// the headers of 50,000 tensors are a few chunks. The other chunks are in the order in which a download reads them.
pub(super) fn cut(
    upload: &Upload,
    storages: &[formats::Storage],
    manifest: &mut Manifest,
    opened: &Opened,
) -> Vec<Spooled> {
    let mut chunks = Vec::new();
    let mut needed: IndexSet<usize> = manifest.views().map(|view| view.storage as usize).collect();
    let place = |id: &usize| storages[*id].region.place();
    let mut by_place = Vec::from_iter((0..storages.len()).filter(|&id| storages[id].region.len() > 0));
    by_place.sort_by_key(place);
    manifest.storages.resize(storages.len(), Storage::default());
    for (index, file) in upload.files.iter().enumerate() {
        let first = by_place.partition_point(|id| place(id) < file.region.place());
        let end = by_place.partition_point(|id| place(id) < file.region.after(u64::MAX).place());
        let inside = by_place[first..end]
            .iter()
            .filter_map(|&id| Some((storages[id].region.offset_in(&file.region)?, Some(id))));
        let gaps = manifest.storages.len() as u32;
        let mut extents = Vec::new();
        let mut position = 0;
        let mut gap_bytes = 0;
        for (offset, id) in inside.chain([(file.region.len(), None)]) {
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
                needed.insert(id);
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
    for id in needed {
        let storage = &storages[id];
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
