//! Measures a diff. Equal chunks are never read, the rest is streamed, and the measurements are remembered.

use std::io;
use std::sync::Arc;

use futures_util::TryStreamExt;

use super::{file_of, weights_of};
use crate::analysis::diff::{Diff, Difference, FileDiff, Pairing, Scope};
use crate::chunks::Source;
use crate::cpu;
use crate::manifest::{Manifest, Plan};
use crate::memory::Use;
use crate::records::{Digest, Version};
use crate::registry::{Error, Export, ExportError, Result};
use crate::tensor::steps;

/// Roughly the memory that comparing takes for each name.
const ROW_BYTES: u64 = 1024;
const MOST_CONFIGURATIONS: usize = 64;

impl Export {
    pub async fn diff(&self, from: &Version, to: &Version, scope: Scope) -> Result<Diff> {
        let old = self.weights(from).await?;
        let new = self.chunks.manifest(weights_of(to)?).await?;
        let bytes = ROW_BYTES * old.weights.entries.len().max(new.weights.entries.len()) as u64;
        let _share = self.chunks.memory.admit(Use::Plan, bytes).await?;
        let pair =
            move || Pairing::new(&old, &new, &scope.include, &scope.exclude).map(|pairing| (pairing, old, new, scope));
        let (pairing, old, new, scope) = cpu::run_sized(bytes, pair).await?;
        let mut measured = Vec::new();
        if !pairing.to_measure.is_empty() {
            let describe = |manifest: &Manifest, id: u32| {
                (manifest.tensors[id as usize].digest, manifest.tensors[id as usize].layout.dtype())
            };
            let key = Digest::of_json(&(
                "diff",
                pairing.to_measure.iter().map(|&(a, b)| (describe(&old, a), describe(&new, b))).collect::<Vec<_>>(),
            ));
            let compute =
                async { Ok(serde_json::to_vec(&self.measure(&old, &new, &pairing).await?).map_err(io::Error::other)?) };
            measured = serde_json::from_slice(&self.cached(key, compute).await?).map_err(io::Error::other)?;
        }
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

    async fn read_file(&self, version: &Version, source: &Arc<Manifest>, name: &str) -> Result<Vec<u8>> {
        let plan = Plan::of_file(source, file_of(version, source, name)?);
        self.stream_whole(plan).await?.map_ok(Vec::from).try_concat().await
    }

    async fn measure(&self, old: &Arc<Manifest>, new: &Arc<Manifest>, pairing: &Pairing) -> Result<Vec<Difference>> {
        let mut tasks = Vec::new();
        for (index, &(a, b)) in pairing.to_measure.iter().enumerate() {
            let a = &old.tensors[a as usize].layout;
            let b = &new.tensors[b as usize].layout;
            let sources = [Source::new(old, a.clone()), Source::new(new, b.clone())];
            for elements in steps(a.numel(), a.step().max(b.step())) {
                let parts: Vec<_> = sources.iter().map(|source| source.part(elements.clone())).collect();
                if a.dtype() != b.dtype() || parts[0].chunks().is_none_or(|chunks| Some(chunks) != parts[1].chunks()) {
                    tasks.push((parts, (index, a.dtype(), b.dtype())));
                }
            }
        }
        let mut batches = self
            .chunks
            .read(tasks, |batch| {
                batch
                    .map(|task| {
                        task.map(|((index, from, to), values)| {
                            (index, Difference::between(from, &values[0], to, &values[1]))
                        })
                    })
                    .collect::<Result<Vec<_>, _>>()
            })
            .await?;
        let mut measured = vec![Difference::default(); pairing.to_measure.len()];
        while let Some(batch) = batches.try_next().await? {
            batch.into_iter().for_each(|(index, difference)| measured[index] = measured[index].merge(difference));
        }
        Ok(measured)
    }
}
