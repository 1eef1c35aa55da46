//! Scans a file's chunks as they arrive, and sends them to the store instead of the spool.

use std::collections::VecDeque;
use std::sync::Arc;

use bytes::Bytes;
use futures_util::future::BoxFuture;

use super::spool_writer::SpoolWriter;
use crate::chunks::{Data, NewChunk, Writer};
use crate::cpu::{self, Buffer};
use crate::formats::Recent;
use crate::manifest::{Bases, ChunkForecast, ForecastChunk, Scanned, Scans};
use crate::memory::{Share, Use};
use crate::registry::{Ingest, Publish, Result};
use crate::tensor::BLOCK;

/// Enough to keep up with the SHA-256, which no number of cores makes faster.
const SCANS_AT_ONCE: usize = 3;
/// The chunks that are held back and scanned.
const BUFFER_BYTES: u64 = 8 * BLOCK;

pub struct ForecastWriter {
    _share: Share,
    forecast: ChunkForecast,
    bases: Option<Arc<Bases>>,
    scanning: VecDeque<BoxFuture<'static, Vec<(ForecastChunk, Bytes, Scanned)>>>,
}

impl ForecastWriter {
    /// Nothing if the start of the file gives no forecast of its tensors, or if no memory is spare.
    pub async fn new(ingest: &Ingest, publish: &Publish, name: &str, file: &mut SpoolWriter) -> Result<Option<Self>> {
        let Some(share) = ingest.chunks.memory.spare(Use::Upload, BUFFER_BYTES) else { return Ok(None) };
        let start = file.written().await?;
        let reading = publish.options.reading.clone();
        let spool = ingest.spool.clone();
        let Some(forecast) = cpu::run_apart(move || ChunkForecast::of(&start, reading, &spool)).await else {
            return Ok(None);
        };
        let parent = ingest.parent(publish).await?.map(|parent| parent.ids.source);
        let bases = ingest.chunks.bases(&forecast.manifest, parent).await;
        // A side file's bases go by its layout, which is known only when it is whole.
        let must_wait = bases.as_ref().is_some_and(|bases| bases.has_side_file(name));
        Ok((!must_wait).then(|| Self { _share: share, forecast, bases, scanning: VecDeque::new() }))
    }

    /// Takes the chunks that have become whole.
    pub async fn advance(&mut self, file: &SpoolWriter, writer: &mut Writer, scans: &mut Scans) -> Result<()> {
        let take = |chunk: ForecastChunk| {
            file.place.make_hole(chunk.unread.clone());
            (file.pieces(chunk.range.clone()), chunk)
        };
        let chunks = self.forecast.advance(file).into_iter().map(take).collect::<Vec<_>>();
        for batch in cpu::batches(chunks, 2 * BLOCK, |(_, chunk)| chunk.len()) {
            self.scanning.push_back(Box::pin(cpu::run(|| batch.into_iter().map(scan).collect())));
        }
        self.pass_on(SCANS_AT_ONCE - 1, file, writer, scans).await
    }

    pub async fn finish(mut self, file: &SpoolWriter, writer: &mut Writer, scans: &mut Scans) -> Result<()> {
        self.pass_on(0, file, writer, scans).await
    }

    async fn pass_on(
        &mut self,
        leave: usize,
        file: &SpoolWriter,
        writer: &mut Writer,
        scans: &mut Scans,
    ) -> Result<()> {
        while self.scanning.len() > leave
            && let Some(batch) = self.scanning.pop_front()
        {
            for (chunk, bytes, scanned) in batch.await {
                let base = self.bases.as_ref().and_then(|bases| bases.chunk(chunk.storage, chunk.index, chunk.len()));
                let hash = scanned.blocks[0];
                let dtype = chunk.dtype;
                scans.remember(file.place.after(chunk.range.start).first(chunk.len()), dtype, scanned);
                writer.add(NewChunk { hash, dtype: Some(dtype), base, data: Data::Memory(bytes) }).await?;
            }
        }
        Ok(())
    }
}

fn scan((pieces, chunk): (Vec<Bytes>, ForecastChunk)) -> (ForecastChunk, Bytes, Scanned) {
    // A small chunk is copied, so that it does not keep a large frame alive.
    let bytes = if chunk.len() >= BLOCK / 2 { cpu::contiguous(pieces) } else { Buffer::joined(&pieces).into() };
    assert_eq!(bytes.len() as u64, chunk.len(), "a forecast lists only chunks that are held");
    let scanned = Scanned::of(&bytes, Some(chunk.dtype));
    (chunk, bytes, scanned)
}
