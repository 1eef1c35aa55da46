//! The work of a task: stream its part of a conversion from the store into a holder. The task that ends last then
//! gathers the others' chunks, and writes the manifest of the whole.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt};
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::Runner;
use crate::catalog::Claim;
use crate::chunks::{ChunkStore, Data, Decoded, Lease, NewChunk, Source, Writer};
use crate::convert::Input;
use crate::cpu;
use crate::manifest::{Batches, Converter, Manifest, NewBlock, Part, ReadValues, Span};
use crate::memory::Use;
use crate::records::{HolderId, Job, Purpose, Report, TaskInfo};
use crate::registry::{Derive, DeriveError, Error, Result, Stopwatch, find_version};
use crate::tensor::{BLOCK, Layout, View, steps};

/// A finished conversion, not yet committed.
pub struct Converted {
    pub manifest: Arc<Manifest>,
    pub report: Report,
    pub stored_bytes: u64,
}

/// In bytes of the sources.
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

/// What a task leaves for the last one.
#[derive(Serialize, Deserialize)]
struct Finished {
    part: Part,
    info: TaskInfo,
    stage_ms: Vec<(String, f64)>,
    stored_bytes: u64,
}

/// One attempt at a task.
pub struct Task<'a> {
    pub derive: &'a Derive,
    pub runner: &'a Runner,
    pub claim: &'a Claim,
    pub job: &'a Job,
    pub lease: &'a Lease,
    pub progress: &'a Progress,
}

impl Task<'_> {
    /// Gives the whole result if this was the job's last task. Gives nothing otherwise, or if its claim was lost.
    pub async fn run(&self) -> Result<Option<Converted>> {
        let Self { derive, job, .. } = *self;
        let mut stopwatch = Stopwatch::default();
        let version = find_version(&mut derive.catalog.read().await?, &job.at()).await?;
        let own = derive.chunks.manifest(job.source.ok_or(DeriveError::Ended(job.id))?).await?;
        let converter = Arc::new(derive.converter(job, &version, &own).await?);
        let Some(works) = self.works(&converter).await? else { return Ok(None) };
        let bytes = 2 * derive.chunks.read_ahead_bytes() + converter.weight(works.clone());
        let _share = derive.chunks.memory.charge(Use::Plan, bytes);
        let parent = derive.parent_weights(&version).await?;
        stopwatch.lap("plan");

        let mut writer = Writer::new(&derive.chunks, self.lease.holder);
        let is_split = works.len() < converter.plan.works.len();
        let (part, info) = self.convert(&converter, works, parent, &mut writer).await?;
        if is_split {
            writer.seal().await?;
        }
        stopwatch.lap("transfer");
        let stage_ms = stopwatch.laps.drain(..).map(|(stage, ms)| (stage.into(), ms)).collect();
        let finished = Finished { part, info, stage_ms, stored_bytes: writer.added() };
        let all = if is_split { self.hand_in(finished).await? } else { Some((vec![finished], 0)) };
        match all {
            Some((all, by_others)) => self.assemble(&converter, &own, all, by_others, writer).await.map(Some),
            None => Ok(None),
        }
    }

    /// Its run of works. A job's first task is split now, so that other workers can start on the rest.
    async fn works(&self, converter: &Converter) -> Result<Option<Range<usize>>> {
        if let Some(works) = self.claim.works() {
            let fits = works.end <= converter.plan.works.len();
            return if fits { Ok(Some(works)) } else { Err(Converter::plan_changed().into()) };
        }
        let runs = converter.split(self.runner.task_size);
        if runs.len() > 1 {
            let mut tx = self.derive.catalog.begin().await?;
            if !tx.split_task(self.claim, &runs).await? {
                return Ok(None);
            }
            tx.commit().await?;
            self.derive.changed.send_replace(());
        }
        Ok(Some(runs[0].clone()))
    }

    async fn convert(
        &self,
        converter: &Arc<Converter>,
        works: Range<usize>,
        parent: Option<HolderId>,
        writer: &mut Writer,
    ) -> Result<(Part, TaskInfo)> {
        let chunks = &self.derive.chunks;
        let backend = self.runner.backend.for_kind(converter.plan.kind);
        let bases = chunks.bases(&converter.outline, parent).await;
        self.progress.total.store(converter.size_of(works.clone()), Relaxed);
        let mut run = converter.run(works, &Stored { chunks, converter }, &backend).await?;
        while let Some(blocks) = run.next().await? {
            self.progress.read.store(run.bytes_read(), Relaxed);
            for NewBlock { tensor, index, dtype, hash, bytes } in blocks {
                let base = bases.as_ref().and_then(|bases| bases.chunk(tensor as u32, index, bytes.len() as u64));
                writer.add(NewChunk { hash, dtype: Some(dtype), base, data: Data::Memory(bytes) }).await?;
            }
        }
        let info = TaskInfo {
            worker: self.claim.worker.clone(),
            device: backend.device(),
            backend: backend.name().into(),
            attempts: self.claim.attempts,
        };
        Ok((run.finish(), info))
    }

    /// Leaves a result for the last task. If this is that one, it keeps its claim, and gets all results in order, with
    /// the bytes that the others stored.
    async fn hand_in(&self, finished: Finished) -> Result<Option<(Vec<Finished>, u64)>> {
        let task = self.claim.task;
        let mut tx = self.derive.catalog.begin().await?;
        if !tx.confirm_claim(self.claim).await? {
            return Ok(None);
        } else if !tx.is_last_task(task).await? {
            let holder = self.lease.settle(&mut tx).await?;
            tx.finish_task(self.claim, holder, json!(finished).to_string()).await?;
            tx.commit().await?;
            return Ok(None);
        }
        let mut all: Vec<Finished> = tx.task_results(task.job).await?;
        let by_others = all.iter().map(|other| other.stored_bytes).sum();
        all.insert(task.number as usize, finished);
        Ok(Some((all, by_others)))
    }

    /// `own` is the manifest of the version's source, which has its side files.
    async fn assemble(
        &self,
        converter: &Arc<Converter>,
        own: &Manifest,
        all: Vec<Finished>,
        by_others: u64,
        mut writer: Writer,
    ) -> Result<Converted> {
        let mut stopwatch = Stopwatch::default();
        let mut parts = Vec::new();
        let mut tasks = Vec::new();
        let mut stage_ms = Vec::new();
        for finished in all {
            parts.push(finished.part);
            tasks.push(finished.info);
            stage_ms.extend(finished.stage_ms);
        }
        let shared = converter.clone();
        let assemble = move || shared.assemble(&parts).map(|manifest| (manifest, shared.report(&parts, tasks)));
        let (mut manifest, mut report) = cpu::run_sized(converter.outline.weight(), assemble).await?;
        if matches!(self.job.purpose, Purpose::Replace | Purpose::Derivation) {
            manifest.adopt_files(own, own.files.iter().filter(|file| file.side).cloned());
        }
        let manifest = Arc::new(manifest);
        writer.share(&manifest).await?;
        let stored_bytes = by_others + writer.finish(&manifest).await?;
        stopwatch.lap("transfer");
        if self.job.purpose == Purpose::Replace {
            verify(&self.derive.chunks, &manifest).await?;
            stopwatch.lap("verify");
        }
        for (stage, ms) in stage_ms.into_iter().chain(stopwatch.laps.into_iter().map(|(stage, ms)| (stage.into(), ms)))
        {
            *report.stage_ms.entry(stage).or_default() += ms;
        }
        Ok(Converted { manifest, report, stored_bytes })
    }
}

/// Reads everything back from the store, which checks every hash.
async fn verify(chunks: &ChunkStore, manifest: &Arc<Manifest>) -> Result<()> {
    let mut tasks = Vec::new();
    for (id, storage) in manifest.storages.iter().enumerate() {
        let source = Source::new(manifest, Layout::Whole(View::bytes(id as u32, 0, storage.len)));
        tasks.extend(steps(storage.len, BLOCK).map(|bytes| (vec![source.part(bytes)], ())));
    }
    let decode = |batch: Decoded<()>| batch.filter_map(Result::err).next().map_or(Ok(()), Err);
    Ok(chunks.read(tasks, decode).await?.try_collect().await?)
}

/// A conversion's sources, in the store.
struct Stored<'a> {
    chunks: &'a ChunkStore,
    converter: &'a Converter,
}

impl ReadValues for Stored<'_> {
    type Error = Error;

    async fn read<T: Send + Sync + 'static, R: Send + 'static>(
        &self,
        steps: Vec<(Vec<Span>, T)>,
        work: impl Fn(T, Vec<Bytes>) -> R + Clone + Send + Sync + 'static,
    ) -> Result<Batches<R, Error>> {
        let mut sources = HashMap::<Input, Arc<Source>>::new();
        let mut part_of = |Span { input, elements }| {
            let open =
                || Source::new(&self.converter.sources[input.source], self.converter.tensor(input).layout.clone());
            sources.entry(input).or_insert_with(open).part(elements)
        };
        let tasks =
            steps.into_iter().map(|(spans, step)| (spans.into_iter().map(&mut part_of).collect(), step)).collect();
        let work = move |batch: Decoded<T>| batch.map(|task| task.map(|(step, values)| work(step, values))).collect();
        Ok(self.chunks.read(tasks, work).await?.err_into().boxed())
    }
}
