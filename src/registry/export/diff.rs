//! Measures a diff. Equal chunks are never read, the rest is streamed, and the measurements are remembered.

use std::io;
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use futures_util::TryStreamExt;

use super::weights_of;
use crate::analysis::diff::{Dequantized, Diff, Difference, FileDiff, Layer, Pairing, Scope};
use crate::chunks::{Part, Source};
use crate::cpu;
use crate::memory::Use;
use crate::records::{Digest, Version};
use crate::registry::{Error, Export, ExportError, Result};
use crate::tensor::{Dtype, Layout, steps};

/// Roughly the memory that comparing takes for each name.
const ROW_BYTES: u64 = 1024;
const MOST_CONFIGURATIONS: usize = 64;

/// One side of a pair of tensors.
struct Stored<'a> {
    layout: &'a Layout,
    coding: Coding,
    /// The tensor itself, or its codes and its scales.
    sources: Vec<Arc<Source>>,
}

#[derive(Clone, Copy)]
struct Coding {
    dtype: Dtype,
    layer: Option<Layer>,
}

impl<'a> Stored<'a> {
    fn new(side: &'a Dequantized, id: u32) -> Self {
        let layout_of = |id: u32| &side.manifest.tensors[id as usize].layout;
        let layer = side.layers.get(&id).copied();
        let ids = layer.map_or(vec![id], |layer| layer.tensors.into());
        let sources = ids.into_iter().map(|id| Source::new(&side.manifest, layout_of(id).clone())).collect();
        Self { layout: layout_of(id), coding: Coding { dtype: layout_of(id).dtype(), layer }, sources }
    }

    fn parts(&self, elements: &Range<u64>) -> Vec<Part> {
        let ranges = self.coding.layer.map_or(vec![elements.clone()], |layer| layer.elements(elements).into());
        self.sources.iter().zip(ranges).map(|(source, range)| source.part(range)).collect()
    }
}

impl Coding {
    /// Takes the bytes of its parts.
    fn values(self, parts: &mut impl Iterator<Item = Bytes>) -> Bytes {
        let mut next = || parts.next().expect("each part has been read");
        match self.layer {
            Some(layer) => layer.codes.dequantize(&next(), &next()).into(),
            None => next(),
        }
    }
}

impl Export {
    pub async fn diff(&self, from: &Version, to: &Version, scope: Scope) -> Result<Diff> {
        let old = self.weights(from).await?;
        let new = self.chunks.manifest(weights_of(to)?).await?;
        let bytes = ROW_BYTES * old.weights.entries.len().max(new.weights.entries.len()) as u64;
        let _share = self.chunks.memory.admit(Use::Plan, bytes).await?;
        let pair = move || {
            let sides = [old, new].map(Dequantized::of);
            Pairing::new(&sides, &scope.include, &scope.exclude).map(|pairing| (pairing, sides, scope))
        };
        let (pairing, sides, scope) = cpu::run_sized(bytes, pair).await?;
        let mut measured = Vec::new();
        if !pairing.to_measure.is_empty() {
            let describe = |side: usize, id: u32| {
                let tensor = &sides[side].manifest.tensors[id as usize];
                (tensor.digest, tensor.layout.dtype())
            };
            let pairs = Vec::from_iter(pairing.to_measure.iter().map(|&(a, b)| (describe(0, a), describe(1, b))));
            let key = Digest::of_json(&("diff", pairs));
            let compute =
                async { Ok(serde_json::to_vec(&self.measure(&sides, &pairing).await?).map_err(io::Error::other)?) };
            measured = serde_json::from_slice(&self.cached(key, compute).await?).map_err(io::Error::other)?;
        }
        let [old, new] = sides.map(|side| side.manifest);
        let files = self.diff_files(from, to).await?;
        let from = from.clone();
        let to = to.clone();
        Ok(cpu::run_sized(bytes, move || Diff::new([&from, &to], [&old, &new], &pairing, &measured, files, &scope))
            .await)
    }

    async fn diff_files(&self, from: &Version, to: &Version) -> Result<Vec<FileDiff>> {
        let (old, new) = tokio::try_join!(self.chunks.manifest(from.ids.source), self.chunks.manifest(to.ids.source))?;
        let mut files = FileDiff::between([from, to], [&old, &new]);
        let configurations: Vec<_> = files.iter_mut().filter(|file| file.is_changed_configuration()).collect();
        for file in configurations.into_iter().take(MOST_CONFIGURATIONS) {
            match tokio::try_join!(self.read_file(from, &old, &file.name), self.read_file(to, &new, &file.name)) {
                Ok((old, new)) => file.compare_fields(&old, &new),
                Err(Error::Export(ExportError::OriginalReleased(_))) => {}
                Err(error) => return Err(error),
            }
        }
        Ok(files)
    }

    async fn measure(&self, sides: &[Dequantized; 2], pairing: &Pairing) -> Result<Vec<Difference>> {
        let mut tasks = Vec::new();
        for (index, &(a, b)) in pairing.to_measure.iter().enumerate() {
            let old = Stored::new(&sides[0], a);
            let new = Stored::new(&sides[1], b);
            // Whole groups of both sides, which whole rows are.
            let is_plain = old.coding.layer.is_none() && new.coding.layer.is_none();
            let unit = if is_plain { 1 } else { old.layout.shape()[1] };
            let step = (old.layout.step().max(new.layout.step()) / unit).max(1) * unit;
            for elements in steps(old.layout.numel(), step) {
                let parts = [old.parts(&elements), new.parts(&elements)].concat();
                let is_comparable = is_plain && old.coding.dtype == new.coding.dtype;
                if !is_comparable || parts[0].chunks().is_none_or(|chunks| Some(chunks) != parts[1].chunks()) {
                    tasks.push((parts, (index, old.coding, new.coding)));
                }
            }
        }
        let compare = |((index, from, to), parts): ((usize, Coding, Coding), Vec<Bytes>)| {
            let mut parts = parts.into_iter();
            (index, Difference::between(from.dtype, &from.values(&mut parts), to.dtype, &to.values(&mut parts)))
        };
        let mut batches = self
            .chunks
            .read(tasks, move |batch| batch.map(|task| task.map(compare)).collect::<Result<Vec<_>, _>>())
            .await?;
        let mut measured = vec![Difference::default(); pairing.to_measure.len()];
        while let Some(batch) = batches.try_next().await? {
            batch.into_iter().for_each(|(index, difference)| measured[index] = measured[index].merge(difference));
        }
        Ok(measured)
    }
}
