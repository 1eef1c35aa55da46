//! The work of a cast job: stream a source's weights through a back end into a new holder, and report what was lost.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Instant;

use bytes::Bytes;
use futures_util::TryStreamExt;
use indexmap::IndexMap;

use crate::chunks::{Data, Decoded, NewChunk, Source, Writer};
use crate::convert::{Backend, Block, CastPlan, Conversion, Loss};
use crate::cpu::contiguous;
use crate::manifest::{Item, Manifest, Scanned, Storage, Tensor};
use crate::memory::Use;
use crate::records::{CastReport, Digest, HolderId, Job, KeptTensor, LossInfo, Purpose, TensorLoss};
use crate::registry::{Derive, DeriveError, Result, Stopwatch};
use crate::tensor::{BLOCK, Dtype, Layout, Real, View, steps};

/// A finished cast, not yet committed.
pub struct Converted {
    pub manifest: Arc<Manifest>,
    pub report: CastReport,
    pub stored_bytes: u64,
}

/// In bytes of the source.
#[derive(Default)]
pub struct Progress {
    read: AtomicU64,
    total: AtomicU64,
}

impl Progress {
    pub fn fraction(&self) -> f64 {
        self.read.load(Relaxed) as f64 / self.total.load(Relaxed).max(1) as f64
    }
}

/// Part of the new manifest's tensor at `index`.
#[derive(Clone, Copy)]
struct Step {
    index: usize,
    from: Dtype,
    conversion: Option<Conversion>,
}

impl Step {
    fn dtype(&self) -> Dtype {
        self.conversion.map_or(self.from, |conversion| conversion.to)
    }
}

impl Derive {
    pub(super) async fn cast(
        &self,
        job: &Job,
        holder: HolderId,
        parent: Option<HolderId>,
        backend: &Arc<Backend>,
        progress: &Arc<Progress>,
    ) -> Result<Converted> {
        let mut stopwatch = Stopwatch::default();
        let source = self.chunks.manifest(job.source.ok_or(DeriveError::Ended(job.id))?).await?;
        let plan = source.plan_cast(&source.weights, &job.cast, &[], job.purpose != Purpose::Conversion)?;
        let _share = self.chunks.memory.charge(Use::Plan, self.chunks.read_ahead_bytes() + 3 * source.weight());
        let (mut cast, ids) = outline(&source, &plan);
        let bases = self.chunks.bases(&Arc::new(cast.clone()), parent).await;
        let mut tasks = Vec::new();
        for (index, id) in ids.iter().enumerate() {
            let old = &source.tensors[*id as usize].layout;
            let new = &cast.tensors[index].layout;
            let stored = Source::new(&source, old.clone());
            let step = Step { index, from: old.dtype(), conversion: plan.conversions.get(id).copied() };
            // A task gives whole chunks. Its parts are the source's chunks, so that those need not be joined.
            for elements in steps(old.numel(), old.step().max(new.step())) {
                let parts = steps(elements.end - elements.start, old.step())
                    .map(|part| stored.part(elements.start + part.start..elements.start + part.end));
                tasks.push((parts.collect(), step));
            }
            progress.total.fetch_add(old.len(), Relaxed);
        }
        stopwatch.lap("plan");

        let micros = Arc::new(AtomicU64::new(0));
        let work = {
            let backend = backend.clone();
            let progress = progress.clone();
            let micros = micros.clone();
            move |batch: Decoded<Step>| Ok(cast_batch(batch.collect::<Result<_, _>>()?, &backend, &progress, &micros))
        };
        let mut batches = self.chunks.read(tasks, work).await?;
        let mut totals = vec![(Scanned::default(), Loss::default()); ids.len()];
        let mut writer = Writer::new(&self.chunks, holder);
        while let Some(batch) = batches.try_next().await? {
            for (step, values, scanned, loss) in batch? {
                let (total, lost) = &mut totals[step.index];
                for (offset, (block, &hash)) in values.chunks(BLOCK as usize).zip(&scanned.blocks).enumerate() {
                    let base = bases.as_ref().and_then(|bases| {
                        bases.chunk(step.index as u32, total.blocks.len() + offset, block.len() as u64)
                    });
                    let dtype = Some(step.dtype());
                    writer.add(NewChunk { hash, dtype, base, data: Data::Memory(values.slice_ref(block)) }).await?;
                }
                total.append(&scanned);
                *lost = lost.merge(loss);
            }
        }
        for ((tensor, storage), (scanned, _)) in cast.tensors.iter_mut().zip(&mut cast.storages).zip(&totals) {
            *tensor = Tensor { origin: tensor.origin, ..scanned.tensor(tensor.layout.clone()) };
            storage.chunks = scanned.blocks.clone();
        }
        if job.purpose == Purpose::Replace {
            writer.share(adopt_side_files(&source, &mut cast)).await?;
        }
        let manifest = Arc::new(cast);
        let stored_bytes = writer.finish(&manifest).await?;
        stopwatch.lap("transfer");
        if job.purpose == Purpose::Replace {
            self.verify(&manifest).await?;
            stopwatch.lap("verify");
        }
        stopwatch.laps.push(("cast", micros.load(Relaxed) as f64 / 1000.0));
        let losses = ids.iter().copied().zip(totals.into_iter().map(|(_, loss)| loss)).collect();
        Ok(Converted { manifest, report: report(&source, plan, &losses, backend, stopwatch), stored_bytes })
    }

    /// Reads everything back from the store, which checks every hash.
    async fn verify(&self, manifest: &Arc<Manifest>) -> Result<()> {
        let mut tasks = Vec::new();
        for (id, storage) in manifest.storages.iter().enumerate() {
            let source = Source::new(manifest, Layout::Whole(View::bytes(id as u32, 0, storage.len)));
            tasks.extend(steps(storage.len, BLOCK).map(|bytes| (vec![source.part(bytes)], ())));
        }
        let decode = |batch: Decoded<()>| batch.filter_map(Result::err).next().map_or(Ok(()), Err);
        Ok(self.chunks.read(tasks, decode).await?.try_collect().await?)
    }
}

/// The cast's manifest without its hashes, and the source's index for each of its tensors. Each is its own storage.
fn outline(source: &Manifest, plan: &CastPlan) -> (Manifest, Vec<u32>) {
    let mut cast = Manifest {
        weights: source.weights.clone(),
        naming: source.naming.clone(),
        metadata: source.metadata.clone(),
        ..Manifest::default()
    };
    let mut indices = IndexMap::new();
    for weight in &mut cast.weights.entries {
        let Item::Tensor(id) = &mut weight.item else { continue };
        *id = *indices.entry(*id).or_insert_with(|| {
            let tensor = &source.tensors[*id as usize];
            let conversion = plan.conversions.get(id).copied();
            let index = cast.tensors.len() as u32;
            let view = View::new(
                index,
                conversion.map_or(tensor.layout.dtype(), |conversion| conversion.to),
                tensor.layout.shape().to_vec(),
            );
            cast.storages.push(Storage { len: view.len(), chunks: Vec::new() });
            cast.tensors.push(Tensor {
                layout: view.into(),
                origin: Some(tensor.identity(conversion)),
                ..tensor.clone()
            });
            index
        });
    }
    cast.opaque = source.opaque;
    (cast, indices.into_keys().collect())
}

/// Gives a cast its source's side files, and returns their chunks.
fn adopt_side_files(source: &Manifest, cast: &mut Manifest) -> BTreeSet<Digest> {
    let first = cast.storages.len();
    let mut moved = HashMap::new();
    for mut file in source.files.iter().filter(|file| file.side).cloned() {
        for (storage, ..) in &mut file.extents {
            *storage = *moved.entry(*storage).or_insert_with(|| {
                cast.storages.push(source.storages[*storage as usize].clone());
                cast.storages.len() as u32 - 1
            });
        }
        cast.files.push(file);
    }
    cast.storages[first..].iter().flat_map(|storage| storage.chunks.iter().copied()).collect()
}

fn cast_batch(
    tasks: Vec<(Step, Vec<Bytes>)>,
    backend: &Backend,
    progress: &Progress,
    micros: &AtomicU64,
) -> Result<Vec<(Step, Bytes, Scanned, Loss)>> {
    let parts = tasks.iter().flat_map(|(step, parts)| parts.iter().map(move |bytes| (step, bytes)));
    let blocks: Vec<Block> = parts
        .filter_map(|(step, bytes)| Some(Block { from: step.from, conversion: step.conversion?, bytes }))
        .collect();
    let started = Instant::now();
    let mut results = backend.cast(&blocks)?.into_iter();
    micros.fetch_add(started.elapsed().as_micros() as u64, Relaxed);
    let finish = |(step, mut parts): (Step, Vec<Bytes>)| {
        progress.read.fetch_add(parts.iter().map(|part| part.len() as u64).sum(), Relaxed);
        let mut loss = Loss::default();
        for part in parts.iter_mut().filter(|_| step.conversion.is_some()) {
            let (cast, lost) = results.next().expect("one result for each block");
            *part = cast.into();
            loss = loss.merge(lost);
        }
        let values = contiguous(parts);
        let scanned = Scanned::of(&values, Some(step.dtype()));
        (step, values, scanned, loss)
    };
    Ok(tasks.into_iter().map(finish).collect())
}

fn report(
    source: &Manifest,
    plan: CastPlan,
    losses: &HashMap<u32, Loss>,
    backend: &Backend,
    stopwatch: Stopwatch,
) -> CastReport {
    let info = |loss: Loss| LossInfo {
        max_abs_error: Real(loss.max_abs),
        relative_l2: Real(loss.relative_l2()),
        overflowed: loss.overflowed,
        flushed_to_zero: loss.flushed,
    };
    let tensors = source.dense().filter_map(|(name, id, tensor)| {
        Some(TensorLoss {
            name: name.into(),
            from: tensor.layout.dtype(),
            to: plan.conversions.get(&id)?.to,
            loss: info(losses[&id]),
        })
    });
    CastReport {
        device: backend.device(),
        backend: backend.name().into(),
        total: info(losses.values().fold(Loss::default(), |total, loss| total.merge(*loss))),
        tensors: tensors.collect(),
        kept: source
            .dense()
            .filter_map(|(name, id, _)| Some(KeptTensor { name: name.into(), reason: *plan.kept.get(&id)? }))
            .collect(),
        stage_ms: stopwatch.laps.into_iter().map(|(stage, ms)| (stage.into(), ms)).collect(),
        warnings: plan.warnings,
    }
}
