//! Publishes a manifest that was put together from others, and so has few chunks of its own.

use std::sync::Arc;

use super::accept::Accepted;
use super::publish::Stored;
use super::{Ingest, Publish, Published};
use crate::chunks::{ChunkError, NewChunk, Writer};
use crate::manifest::Manifest;
use crate::registry::{Result, Stopwatch};

/// A manifest, with those of its chunks that are new.
pub struct Start {
    pub manifest: Arc<Manifest>,
    pub chunks: Vec<NewChunk>,
}

impl Start {
    async fn store(self, writer: &mut Writer) -> Result<u64> {
        for chunk in self.chunks {
            writer.add(chunk).await?;
        }
        writer.share(&self.manifest).await?;
        Ok(writer.finish(&self.manifest).await?)
    }
}

impl Ingest {
    pub(super) async fn publish_start(
        &self,
        publish: &Publish,
        mut accepted: Accepted,
        start: Start,
        stopwatch: &mut Stopwatch,
    ) -> Result<Published> {
        let model = self.catalog.read().await?.model_id(&publish.model).await?;
        if let Some(model) = model
            && self.rehearse(publish, model, &mut accepted).await?
            && let Some(published) = self.commit(publish, &accepted, None).await?
        {
            stopwatch.lap("commit");
            return Ok(published);
        }
        let lease = self.chunks.lease().await?;
        let outcome = async {
            let bytes = start.store(&mut Writer::new(&self.chunks, lease.holder)).await?;
            stopwatch.lap("store");
            let published = self.commit(publish, &accepted, Some(Stored { lease: &lease, bytes })).await?;
            stopwatch.lap("commit");
            Ok(published.ok_or(ChunkError::LeaseLost)?)
        };
        let outcome = outcome.await;
        lease.release().await;
        outcome
    }
}
