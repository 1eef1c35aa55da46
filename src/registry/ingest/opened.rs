//! Reads back a file that came in an earlier request: from where it is staged, or from the version that it became.

use bytes::Bytes;
use futures_util::stream::{BoxStream, StreamExt, TryStreamExt};

use crate::catalog::DraftFile;
use crate::chunks::{ChunkError, Pinned};
use crate::memory::Use;
use crate::records::{Digest, HolderId};
use crate::registry::{Error, Ingest, Result};

type Body = BoxStream<'static, Result<Bytes>>;

pub(super) enum Opened {
    Staged(Pinned),
    Published(Body),
}

impl Ingest {
    /// Nothing, here and below, if the file is no longer there.
    pub(super) async fn open_staged(&self, chunks: Vec<Digest>) -> Result<Option<Opened>> {
        Ok(self.chunks.pin(chunks).await?.map(Opened::Staged))
    }

    pub(super) async fn open_draft_file(&self, file: &DraftFile) -> Result<Option<Opened>> {
        let Some(holder) = file.holder else { return Ok(None) };
        let Some(chunks) = self.catalog.read().await?.draft_file_chunks(holder).await? else { return Ok(None) };
        self.open_staged(chunks).await
    }

    pub(super) async fn open_published(&self, source: HolderId, sha256: Digest) -> Result<Option<Opened>> {
        match self.export.stream_file(source, sha256).await {
            Err(Error::Chunks(ChunkError::Collected(_))) => Ok(None),
            body => Ok(body?.map(Opened::Published)),
        }
    }

    pub(super) async fn read_opened<T, F>(&self, opened: Opened, read: impl FnOnce(Body) -> F) -> Result<T>
    where
        F: Future<Output = Result<T>>,
    {
        match opened {
            Opened::Published(body) => read(body).await,
            Opened::Staged(pinned) => {
                let _share = self.chunks.memory.take(Use::ReadBack, self.chunks.read_ahead_bytes()).await;
                let outcome = match self.chunks.read_pinned(&pinned).await {
                    Ok(body) => read(body.err_into().boxed()).await,
                    Err(error) => Err(error.into()),
                };
                self.chunks.unpin(pinned).await;
                outcome
            }
        }
    }
}
