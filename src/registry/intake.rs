//! A publish's upload, from its first byte until it is in the store.
//!
//! Where a file's first bytes foretell its tensors, those get a head start, and leave holes in the spool. The file is
//! still read whole afterwards, and only that reading counts. If it wants bytes from a hole, the forecast was wrong:
//! the holes are filled from the store, and the file is read again.

use std::sync::Arc;

use bytes::Bytes;
use futures_util::{Stream, TryStreamExt};

use super::draft::Draft;
use super::head_start::HeadStart;
use super::incoming::Incoming;
use super::pack::{Data, NewChunk};
use super::writer::Writer;
use super::{Publish, Registry, Spooling};
use crate::cpu;
use crate::error::Result;
use crate::formats::{FORECAST_BYTES, Recent, Upload};
use crate::manifest::{Inspection, Manifest, Preview, Scans, Spooled, inspect};
use crate::records::HolderId;
use crate::registry::Stopwatch;

/// How much is taken from the body at a time.
const STRIDE: usize = 2 << 20;

pub struct Intake<'a> {
    registry: &'a Registry,
    pub publish: &'a Publish,
    spooling: Spooling,
    /// Made when there is first something to write.
    begun: Option<(Draft, Writer)>,
    scans: Scans,
}

async fn begin<'a>(registry: &Registry, begun: &'a mut Option<(Draft, Writer)>) -> Result<&'a mut (Draft, Writer)> {
    match begun {
        Some(begun) => Ok(begun),
        None => {
            let draft = registry.draft().await?;
            let writer = Writer::new(registry, draft.id);
            Ok(begun.insert((draft, writer)))
        }
    }
}

impl<'a> Intake<'a> {
    /// It must be given to [`Registry::publish`] or be abandoned. One that is dropped leaves work for the collector.
    pub fn new(registry: &'a Registry, publish: &'a Publish, spooling: Spooling) -> Self {
        Self { registry, publish, spooling, begun: None, scans: Scans::default() }
    }

    pub fn upload(&self) -> Upload {
        self.spooling.upload()
    }

    pub async fn add(&mut self, name: &str, body: impl Stream<Item = Result<Bytes>>) -> Result<()> {
        let name = name.strip_prefix("./").unwrap_or(name);
        let (mut incoming, mut body) = (Incoming::new(self.spooling.next_file(name)?), std::pin::pin!(body));
        let (mut undecided, mut head_start, mut ended) = (!self.publish.options.dry_run, None, false);
        while !ended {
            let (mut frames, mut len) = (Vec::new(), 0);
            while len < STRIDE && !ended {
                match body.try_next().await? {
                    Some(frame) => (len += frame.len(), frames.push(frame)).0,
                    None => ended = true,
                }
            }
            self.spooling.grow(len as u64)?;
            incoming.push(frames).await?;
            if undecided {
                if incoming.held().end < FORECAST_BYTES {
                    continue;
                }
                (undecided, head_start) =
                    (false, HeadStart::foresee(self.registry, self.publish, name, &mut incoming).await?);
            }
            if let Some(head_start) = &mut head_start {
                let (_, writer) = begin(self.registry, &mut self.begun).await?;
                head_start.advance(&incoming, writer, &mut self.scans).await?;
            }
            incoming.write_behind(if head_start.is_some() { Preview::REACH } else { 0 }).await?;
        }
        if let Some((head_start, (_, writer))) = head_start.zip(self.begun.as_mut()) {
            head_start.finish(&incoming, writer, &mut self.scans).await?;
        }
        let (region, sha256) = incoming.finish().await?;
        self.spooling.add_file(name, region, sha256);
        Ok(())
    }

    /// Reads the whole upload.
    pub(super) async fn inspect(&mut self, stopwatch: &mut Stopwatch) -> Result<Inspection> {
        let (reading, spool) = (self.publish.options.reading()?, &self.registry.settings.spool);
        let scans = Arc::new(std::mem::take(&mut self.scans));
        let inspection = inspect(self.upload(), reading.clone(), spool.clone(), scans.clone(), stopwatch).await;
        // Asked whatever the outcome, because a reader may pass over a failure.
        let Some((_, writer)) = self.begun.as_mut().filter(|_| self.spooling.file.hole_was_read()) else {
            return inspection;
        };
        writer.seal().await?;
        let (places, hashes): (Vec<_>, Vec<_>) = scans.chunks().unzip();
        let mut chunks = self.registry.read_chunks(hashes).await?;
        for place in places {
            let bytes = chunks.try_next().await?.expect("there is one for each hash");
            cpu::run(move || place.write_at(0, &bytes)).await?;
        }
        self.spooling.file.forget_holes();
        stopwatch.lap("refill");
        inspect(self.upload(), reading, spool.clone(), scans, stopwatch).await
    }

    /// Stores the upload as it was read, and gives its draft with the number of bytes that it added to the store.
    pub(super) async fn store(
        &mut self,
        manifest: &Arc<Manifest>,
        chunks: Vec<Spooled>,
        parent: Option<HolderId>,
    ) -> Result<(&Draft, u64)> {
        let bases = self.registry.bases(manifest, parent).await;
        let (draft, writer) = begin(self.registry, &mut self.begun).await?;
        let write = async {
            let mut counts = vec![0; manifest.storages.len()];
            for chunk in chunks {
                let (storage, index) = (chunk.storage as usize, counts[chunk.storage as usize]);
                counts[storage] += 1;
                let base = bases.as_ref().and_then(|bases| bases.chunk(chunk.storage, index, chunk.len()));
                let hash = manifest.storages[storage].chunks[index];
                writer.add(NewChunk { hash, dtype: chunk.dtype, base, data: Data::Spooled(chunk) }).await?;
            }
            writer.finish(manifest.chunks()).await
        };
        let (stored_bytes, ()) = tokio::try_join!(write, draft.put_manifest(manifest))?;
        Ok((draft, stored_bytes))
    }

    /// Takes back whatever was written.
    pub async fn abandon(self) {
        self.end(None).await;
    }

    /// Abandons it, unless its draft became `source`, the content of a version.
    pub(super) async fn end(self, source: Option<HolderId>) {
        let (spooling, scans) = (self.spooling, self.scans);
        if let Some((draft, writer)) = self.begun.filter(|(draft, _)| Some(draft.id) != source) {
            writer.discard().await;
            draft.release().await;
        }
        // Freeing a large file takes a while, and the answer need not wait for it.
        tokio::task::spawn_blocking(move || drop((spooling, scans)));
    }
}
