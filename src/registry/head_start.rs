//! Scans a file's chunks as they arrive, and sends them to the store instead of the spool.

use std::collections::VecDeque;
use std::sync::Arc;

use bytes::Bytes;
use futures_util::future::BoxFuture;

use super::bases::Bases;
use super::incoming::Incoming;
use super::pack::{Data, NewChunk};
use super::writer::Writer;
use super::{Publish, Registry};
use crate::cpu::{self, Buffer};
use crate::error::Result;
use crate::formats::Recent;
use crate::manifest::{Foreseen, Preview, Scanned, Scans};
use crate::tensor::BLOCK;

/// Enough to keep up with the SHA-256, which no number of cores makes faster.
const SCANS_AT_ONCE: usize = 3;

pub(super) struct HeadStart {
    preview: Preview,
    bases: Option<Arc<Bases>>,
    scanning: VecDeque<BoxFuture<'static, Vec<(Foreseen, Bytes, Scanned)>>>,
}

impl HeadStart {
    /// Nothing if the start of the file does not foretell its tensors.
    pub async fn foresee(
        registry: &Registry,
        publish: &Publish,
        name: &str,
        incoming: &mut Incoming,
    ) -> Result<Option<Self>> {
        let (start, reading) = (incoming.written().await?, publish.options.reading()?);
        let spool = registry.settings.spool.clone();
        let Some(preview) = cpu::run(move || Preview::of(&start, reading, &spool)).await else { return Ok(None) };
        let parent = registry.parent(publish).await?.map(|parent| parent.keys.source);
        let bases = registry.bases(&preview.manifest, parent).await;
        // A side file's bases go by its layout, which is known only when it is whole.
        let must_wait = bases.as_ref().is_some_and(|bases| bases.has_side_file(name));
        Ok((!must_wait).then(|| Self { preview, bases, scanning: VecDeque::new() }))
    }

    /// Takes the chunks that have become whole.
    pub async fn advance(&mut self, incoming: &Incoming, writer: &mut Writer, scans: &mut Scans) -> Result<()> {
        let take = |chunk: Foreseen| {
            incoming.place.make_hole(chunk.unread.clone());
            (incoming.pieces(chunk.range.clone()), chunk)
        };
        let chunks = self.preview.advance(incoming).into_iter().map(take).collect::<Vec<_>>();
        for batch in cpu::batches(chunks, 2 * BLOCK, |(_, chunk)| chunk.len()) {
            self.scanning.push_back(Box::pin(cpu::run(|| batch.into_iter().map(scan).collect())));
        }
        self.pass_on(SCANS_AT_ONCE - 1, incoming, writer, scans).await
    }

    pub async fn finish(mut self, incoming: &Incoming, writer: &mut Writer, scans: &mut Scans) -> Result<()> {
        self.pass_on(0, incoming, writer, scans).await
    }

    async fn pass_on(
        &mut self,
        leave: usize,
        incoming: &Incoming,
        writer: &mut Writer,
        scans: &mut Scans,
    ) -> Result<()> {
        while self.scanning.len() > leave
            && let Some(batch) = self.scanning.pop_front()
        {
            for (chunk, bytes, scanned) in batch.await {
                let base = self.bases.as_ref().and_then(|bases| bases.chunk(chunk.storage, chunk.index, chunk.len()));
                let (hash, dtype) = (scanned.blocks[0], chunk.dtype);
                scans.remember(incoming.place.after(chunk.range.start).first(chunk.len()), dtype, scanned);
                writer.add(NewChunk { hash, dtype: Some(dtype), base, data: Data::Memory(bytes) }).await?;
            }
        }
        Ok(())
    }
}

fn scan((pieces, chunk): (Vec<Bytes>, Foreseen)) -> (Foreseen, Bytes, Scanned) {
    let bytes = Buffer::joined(&pieces);
    assert_eq!(bytes.len() as u64, chunk.len(), "a preview lists only chunks that are held");
    let scanned = Scanned::of(&bytes, Some(chunk.dtype));
    (chunk, bytes.into(), scanned)
}
