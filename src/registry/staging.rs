//! What a publish has stored before its version exists, starting while the upload still arrives.
//!
//! The head start works from a forecast, and is only a cache: the whole file is read afterwards as if there had been
//! none, and its chunks are found scanned and written. Those that the forecast missed are dealt with then.

use std::sync::Arc;

use futures_util::{FutureExt, TryStreamExt};
use tokio_util::sync::CancellationToken;

use super::bases::Bases;
use super::draft::Draft;
use super::pack::{Data, NewChunk};
use super::spool::Arrivals;
use super::writer::Writer;
use super::{Publish, Registry, Spooling};
use crate::catalog::HolderId;
use crate::cpu;
use crate::error::{Error, Result};
use crate::formats::FORECAST_BYTES;
use crate::manifest::{Manifest, Preview, Scanned, Scans, Spooled};
use crate::tensor::{BLOCK, Digest};

pub(super) struct Staging {
    registry: Registry,
    /// Made when there is first something to write.
    begun: Option<(Draft, Writer)>,
    pub scans: Scans,
}

impl Staging {
    pub fn new(registry: &Registry) -> Self {
        Self { registry: registry.clone(), begun: None, scans: Scans::default() }
    }

    async fn begin(&mut self) -> Result<(&Draft, &mut Writer, &mut Scans)> {
        let (draft, writer) = match &mut self.begun {
            Some(begun) => begun,
            empty => {
                let draft = self.registry.draft().await?;
                let writer = Writer::new(&self.registry, draft.id);
                empty.insert((draft, writer))
            }
        };
        Ok((draft, writer, &mut self.scans))
    }

    /// Waits for an upload, making a head start on it meanwhile. A failure of either ends both.
    pub async fn receive<E: From<Error>>(
        &mut self,
        publish: &Publish,
        arrivals: Arrivals,
        receiving: impl Future<Output = Result<Spooling, E>>,
    ) -> Result<Spooling, E> {
        if publish.options.dry_run {
            return receiving.await;
        }
        let stop = CancellationToken::new();
        let (received, started) = tokio::join!(
            stop.run_until_cancelled(receiving).inspect(|_| stop.cancel()),
            self.head_start(publish, arrivals, &stop).inspect(|_| stop.cancel()),
        );
        started?;
        received.expect("the head start ends first only if it fails")
    }

    /// Scans and writes each file's chunks as they arrive, until `stop`.
    async fn head_start(&mut self, publish: &Publish, mut arrivals: Arrivals, stop: &CancellationToken) -> Result<()> {
        for file in 0.. {
            let foreseen = self.registry.foresee(publish, &mut arrivals, file);
            let Some(foreseen) = stop.run_until_cancelled(foreseen).await else { break };
            if let Some((preview, bases)) = foreseen? {
                let (_, writer, scans) = self.begin().await?;
                let follow = follow(preview, bases, (&mut arrivals, file), writer, scans);
                stop.run_until_cancelled(follow).await.transpose()?;
            }
        }
        Ok(())
    }

    /// Stores the upload as it really is, and gives its draft with the number of bytes that it added to the store.
    pub async fn finish(
        &mut self,
        manifest: &Arc<Manifest>,
        chunks: &[Spooled],
        parent: Option<HolderId>,
    ) -> Result<(&Draft, u64)> {
        let bases = self.registry.bases(manifest, parent).await;
        let indexed = chunks.chunk_by(|a, b| a.storage == b.storage).flat_map(|storage| storage.iter().enumerate());
        let chunks: Vec<_> = indexed.collect();
        let (draft, writer, _) = self.begin().await?;
        let chunks = (0..chunks.len()).map(|position| {
            let (index, chunk) = chunks[position];
            new_chunk(chunk.clone(), index, manifest.storages[chunk.storage as usize].chunks[index], bases.as_deref())
        });
        tokio::try_join!(writer.write_all(chunks), draft.put_manifest(manifest))?;
        Ok((draft, writer.stored_bytes))
    }

    /// Gives up whatever was written, unless it became `source`, the content of a version.
    pub async fn end(self, source: Option<HolderId>) {
        if let Some((draft, mut writer)) = self.begun.filter(|(draft, _)| Some(draft.id) != source) {
            writer.discard().await;
            draft.release().await;
        }
    }
}

impl Registry {
    /// Waits for the start of a file, and says what it will hold and which bases it has.
    async fn foresee(
        &self,
        publish: &Publish,
        arrivals: &mut Arrivals,
        file: usize,
    ) -> Result<Option<(Preview, Option<Arc<Bases>>)>> {
        let Some((name, arrived)) = arrivals.beyond(file, FORECAST_BYTES).await else { return Ok(None) };
        let parent = self.parent(publish).await?.map(|parent| parent.keys.source);
        let (reading, spool) = (publish.options.reading()?, self.settings.spool.clone());
        let Some(preview) = cpu::run(move || Preview::of(&arrived, reading, &spool)).await else { return Ok(None) };
        let bases = self.bases(&preview.manifest, parent).await;
        // A side file's bases go by its layout, which is known only when it is whole.
        Ok((!bases.as_ref().is_some_and(|bases| bases.has_side_file(&name))).then_some((preview, bases)))
    }
}

async fn follow(
    mut preview: Preview,
    bases: Option<Arc<Bases>>,
    (arrivals, file): (&mut Arrivals, usize),
    writer: &mut Writer,
    scans: &mut Scans,
) -> Result<()> {
    let mut seen = 0;
    while let Some((_, arrived)) = arrivals.beyond(file, seen).await {
        seen = arrived.len();
        let chunks;
        (chunks, preview) = cpu::run(move || (preview.advance(&arrived), preview)).await;
        let batches = cpu::batches(chunks, 2 * BLOCK, |(chunk, _)| chunk.len());
        let mut batches = cpu::map(batches, |(chunk, index)| {
            chunk.read().map(|bytes| (Scanned::of(&bytes, chunk.dtype), chunk, index))
        });
        while let Some(batch) = batches.try_next().await? {
            for (scanned, chunk, index) in batch {
                let (hash, crc32) = (scanned.blocks[0], scanned.crc.clone().finalize());
                scans.remember(&chunk, scanned);
                writer.guess(new_chunk(Spooled { crc32, ..chunk }, index, hash, bases.as_deref())).await?;
            }
        }
    }
    Ok(())
}

fn new_chunk(chunk: Spooled, index: usize, hash: Digest, bases: Option<&Bases>) -> NewChunk {
    let base = bases.and_then(|bases| bases.chunk(chunk.storage, index, chunk.len()));
    NewChunk { hash, dtype: chunk.dtype, base, data: Data::Spooled(chunk) }
}
