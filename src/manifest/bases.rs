//! Finds, for each storage of a new version, the storage of its parent that it probably descends from.

use std::collections::HashMap;
use std::sync::Arc;

use super::Manifest;
use crate::records::Digest;
use crate::tensor::{Layout, View};

pub struct Bases {
    pub parent: Arc<Manifest>,
    /// The parent's storage for each of ours that has one.
    storages: HashMap<u32, u32>,
}

/// Every name by which a storage can be known, best first: its weight's name, its path in the checkpoint, its
/// weight's name without the first segment (a task model wraps its base), and its place in a side file.
fn names(manifest: &Manifest) -> Vec<(String, u32, Option<&View>)> {
    let weights = manifest.dense().map(|(name, _, tensor)| (format!("w:{name}"), tensor));
    let entries = manifest
        .entries
        .iter()
        .filter_map(|(path, item)| Some((format!("p:{}", path.join(".")), manifest.tensor(*item)?)));
    let inner =
        manifest.dense().filter_map(|(name, _, tensor)| Some((format!("w:{}", name.split_once('.')?.1), tensor)));
    let views = weights.chain(entries).chain(inner).flat_map(|(name, tensor)| views(name, &tensor.layout));
    let tensors = views.map(|(name, view)| (name, view.storage, Some(view)));
    let side = manifest.files.iter().filter(|file| file.side).flat_map(|file| {
        file.extents.iter().enumerate().map(move |(index, extent)| (format!("f:{index}:{}", file.name), extent.0, None))
    });
    tensors.chain(side).collect()
}

/// The best name of each storage that has one.
pub(super) fn storage_names(manifest: &Manifest) -> HashMap<u32, String> {
    names(manifest).into_iter().rev().map(|(name, id, _)| (id, name)).collect()
}

/// A piece is known by its tensor's name and its place there.
fn views(name: String, layout: &Layout) -> Vec<(String, &View)> {
    match layout.whole() {
        Some(view) => vec![(name, view)],
        None => layout.pieces().iter().map(|piece| (format!("{name}@{:?}", piece.origin), &piece.view)).collect(),
    }
}

impl Bases {
    pub fn new(child: &Manifest, parent: Arc<Manifest>) -> Self {
        let known: HashMap<String, (u32, Option<&View>)> =
            names(&parent).into_iter().rev().map(|(name, id, view)| (name, (id, view))).collect();
        let mut storages = HashMap::new();
        for (name, id, view) in names(child) {
            // Rows may be added, as to an embedding; otherwise the elements must lie in the same places.
            let layout = |view: &View| {
                (view.dtype, view.offset, view.strides.clone(), view.shape.get(1..).map(<[_]>::to_vec), view.swap)
            };
            if let Some((base, _)) = known.get(&name).filter(|(_, other)| view.map(layout) == other.map(layout)) {
                storages.entry(id).or_insert(*base);
            }
        }
        Self { storages, parent: parent.clone() }
    }

    pub fn has_side_file(&self, name: &str) -> bool {
        self.parent.files.iter().any(|file| file.side && file.name == name)
    }

    /// The same elements of the parent's storages, if it has them all.
    pub fn layout(&self, layout: &Layout) -> Option<Layout> {
        let fits = |view: &View| {
            let base = self.storages.get(&view.storage).map(|&base| &self.parent.storages[base as usize]);
            base.is_some_and(|base| view.extent().end <= base.len)
        };
        let mut layout = layout.views().all(fits).then(|| layout.clone())?;
        layout.relocate(|view| (self.storages[&view.storage], view.offset));
        Some(layout)
    }

    /// The parent's chunk in the same place, if it has the same length.
    pub fn chunk(&self, storage: u32, index: usize, len: u64) -> Option<Digest> {
        let base = &self.parent.storages[*self.storages.get(&storage)? as usize];
        base.chunks.get(index).copied().filter(|_| base.chunk_len(index) == len)
    }
}
