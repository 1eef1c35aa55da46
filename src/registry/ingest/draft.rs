//! A draft on its way to being published: its files, from their first byte until they are in the store.
//!
//! Where a file's first bytes give a forecast of its tensors, those are stored as they arrive, and leave holes in the
//! spool. The file is still read whole afterwards, and only that reading counts. If it wants bytes from a hole, the
//! forecast was wrong: the holes are filled from the store, and the file is read again.

use std::sync::Arc;

use bytes::Bytes;
use futures_util::{Stream, TryStreamExt};

use super::forecast::ForecastWriter;
use super::publish::Stored;
use super::resumable::Added;
use super::spool::Spooling;
use super::spool_writer::SpoolWriter;
use super::{Ingest, Publish};
use crate::chunks::{Data, Lease, NewChunk, Writer};
use crate::cpu;
use crate::formats::{FORECAST_BYTES, Recent, Upload, is_rank_file};
use crate::manifest::{ChunkForecast, Inspection, Manifest, Parsed, Scans, Scope, Spooled};
use crate::memory::{Share, Use};
use crate::records::{Digest, HolderId};
use crate::registry::{Result, Stopwatch};

/// How much is taken from the body at a time.
const STRIDE: usize = 2 << 20;

pub struct Draft<'a> {
    ingest: &'a Ingest,
    pub publish: &'a Publish,
    spooling: Spooling,
    /// Whether tensors are stored as they arrive.
    forecasts: bool,
    /// Made when there is first something to write.
    output: Option<Output>,
    scans: Scans,
    /// For what has been read of the files.
    share: Option<Share>,
    /// The resumable uploads among its files.
    pub(super) uploads: Vec<Added>,
}

struct Output {
    lease: Lease,
    writer: Writer,
}

async fn begin<'a>(ingest: &Ingest, output: &'a mut Option<Output>) -> Result<&'a mut Output> {
    match output {
        Some(output) => Ok(output),
        None => {
            let lease = ingest.chunks.lease().await?;
            let writer = Writer::new(&ingest.chunks, lease.holder);
            Ok(output.insert(Output { lease, writer }))
        }
    }
}

/// The next frames of a body, which are shorter than `len` together only at its end.
pub(super) async fn take_frames(
    body: &mut (impl Stream<Item = Result<Bytes>> + Unpin),
    len: usize,
) -> Result<Vec<Bytes>> {
    let mut frames = Vec::new();
    let mut taken = 0;
    while taken < len
        && let Some(frame) = body.try_next().await?
    {
        taken += frame.len();
        frames.push(frame);
    }
    Ok(frames)
}

impl<'a> Draft<'a> {
    /// It must be given to [`Ingest::publish`] or be abandoned. One that is dropped leaves work for the collector.
    pub fn new(ingest: &'a Ingest, publish: &'a Publish, spooling: Spooling) -> Self {
        let forecasts = !publish.options.dry_run;
        let scans = Scans::default();
        Self { ingest, publish, spooling, forecasts, output: None, scans, share: None, uploads: Vec::new() }
    }

    /// One that only spools its files, so that they can be read before it is known what becomes of them.
    pub fn undecided(ingest: &'a Ingest, publish: &'a Publish, spooling: Spooling) -> Self {
        Self { forecasts: false, ..Self::new(ingest, publish, spooling) }
    }

    pub fn decide(self, publish: &'a Publish) -> Self {
        Self { publish, ..self }
    }

    pub fn upload(&self) -> Upload {
        self.spooling.upload()
    }

    /// The SHA-256 of the file that was added last.
    pub(super) fn last_digest(&self) -> Option<Digest> {
        self.spooling.files.last().map(|file| file.sha256)
    }

    pub async fn add(&mut self, name: &str, body: impl Stream<Item = Result<Bytes>>) -> Result<()> {
        let name = name.strip_prefix("./").unwrap_or(name);
        let mut file = SpoolWriter::new(self.spooling.next_file(name)?);
        let mut body = std::pin::pin!(body);
        // What a rank's file holds is known only beside the others.
        let mut may_forecast = self.forecasts && !is_rank_file(name);
        let mut forecast = None;
        let mut ended = false;
        while !ended {
            let grow = |frame: Bytes| std::future::ready(self.spooling.grow(frame.len() as u64).map(|()| frame));
            let frames = take_frames(&mut body.as_mut().and_then(grow), STRIDE).await?;
            let len: usize = frames.iter().map(Bytes::len).sum();
            ended = len < STRIDE;
            self.spooling.ensure_room(len as u64)?;
            file.push(frames).await?;
            if may_forecast {
                if file.held().end < FORECAST_BYTES {
                    continue;
                }
                may_forecast = false;
                forecast = ForecastWriter::new(self.ingest, self.publish, name, &mut file).await?;
            }
            if let Some(forecast) = &mut forecast {
                let output = begin(self.ingest, &mut self.output).await?;
                forecast.advance(&file, &mut output.writer, &mut self.scans).await?;
            }
            file.write_behind(if forecast.is_some() { ChunkForecast::REACH } else { 0 }).await?;
        }
        if let Some((forecast, output)) = forecast.zip(self.output.as_mut()) {
            forecast.finish(&file, &mut output.writer, &mut self.scans).await?;
        }
        let (region, sha256) = file.finish().await?;
        self.spooling.add_file(name, region, sha256);
        Ok(())
    }

    /// Reads the whole upload.
    pub(super) async fn inspect(&mut self, stopwatch: &mut Stopwatch) -> Result<Inspection> {
        let scans = Arc::new(std::mem::take(&mut self.scans));
        let inspection = self.read(&scans, stopwatch).await;
        // Asked whatever the outcome, because a reader may pass over a failure.
        let Some(output) = self.output.as_mut().filter(|_| self.spooling.file.hole_was_read()) else {
            return inspection;
        };
        output.writer.seal().await?;
        let (places, hashes): (Vec<_>, Vec<_>) = scans.chunks().unzip();
        let mut chunks = self.ingest.chunks.read_chunks(hashes).await?;
        for place in places {
            let bytes = chunks.try_next().await?.expect("there is one for each hash");
            cpu::run(move || place.write_at(0, &bytes)).await?;
        }
        self.spooling.file.forget_holes();
        stopwatch.lap("refill");
        self.read(&scans, stopwatch).await
    }

    async fn read(&mut self, scans: &Arc<Scans>, stopwatch: &mut Stopwatch) -> Result<Inspection> {
        let reading = self.publish.options.reading.clone();
        let spool = self.ingest.spool.to_path_buf();
        let parsed = Parsed::of(self.upload(), reading, spool).await?;
        stopwatch.lap("parse");
        let inspection = parsed.scan(Scope::Everything(scans.clone())).await?;
        stopwatch.lap("scan");
        self.share = Some(self.ingest.chunks.memory.charge(Use::Upload, 3 * inspection.manifest.weight()));
        Ok(inspection)
    }

    /// Stores the upload as it was read.
    pub(super) async fn store(
        &mut self,
        manifest: &Arc<Manifest>,
        chunks: Vec<Spooled>,
        parent: Option<HolderId>,
    ) -> Result<Stored<'_>> {
        let bases = self.ingest.chunks.bases(manifest, parent).await;
        let Output { lease, writer } = begin(self.ingest, &mut self.output).await?;
        for (index, hash, chunk) in manifest.identify(chunks) {
            let base = bases.as_ref().and_then(|bases| bases.chunk(chunk.storage, index, chunk.len()));
            writer.add(NewChunk { hash, dtype: chunk.dtype, base, data: Data::Spooled(chunk) }).await?;
        }
        let bytes = writer.finish(manifest).await?;
        Ok(Stored { lease, bytes })
    }

    /// Takes back whatever was written.
    pub async fn abandon(self) {
        self.end(None).await;
    }

    /// Abandons it, unless its holder became `source`, the content of a version.
    pub(super) async fn end(self, source: Option<HolderId>) {
        let Self { spooling, scans, output, .. } = self;
        if let Some(output) = output.filter(|output| Some(output.lease.holder) != source) {
            output.writer.discard().await;
            output.lease.release().await;
        }
        // Freeing a large file takes a while, and the answer need not wait for it.
        tokio::task::spawn_blocking(move || drop((spooling, scans)));
    }
}
