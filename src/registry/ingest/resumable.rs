//! Resumable uploads. Their bytes are staged in the store, so any replica can continue one, even after a restart.
//! Once one is published it reads from its version instead, so it can be published again and is still stored once.

use std::time::Duration;

use bytes::{Bytes, BytesMut};
use futures_util::{Stream, TryStreamExt};

use super::opened::Opened;
use crate::catalog::Resumable;
use crate::chunks::{StagedChunk, Stager};
use crate::records::{Digest, HolderId, Time};
use crate::registry::{Caller, Draft, Error, Ingest, IngestError, Result};
use crate::tensor::BLOCK;

/// The most that a crash makes a client send again.
const SAVE_EVERY: u64 = 8 * BLOCK;

/// An upload that a draft has read.
pub(super) struct Added {
    upload: Resumable,
    sha256: Digest,
}

impl Ingest {
    pub async fn create_upload(
        &self,
        caller: &Caller,
        name: String,
        metadata: String,
        size: u64,
        expiry: Duration,
    ) -> Result<Resumable> {
        let mut tx = self.catalog.begin().await?;
        let upload = tx.insert_upload(&caller.id.to_string(), &name, &metadata, size, Time::now() + expiry).await?;
        tx.commit().await?;
        Ok(upload)
    }

    /// An upload, to the token that began it.
    pub async fn upload(&self, id: &str, caller: &Caller) -> Result<Resumable> {
        let found = self.catalog.read().await?.upload(id).await?.filter(|upload| upload.owner == caller.id.to_string());
        found.ok_or_else(|| Error::not_found("upload", id))
    }

    pub async fn delete_upload(&self, upload: &Resumable) -> Result<()> {
        self.catalog.write().await?.delete_upload(upload).await?;
        self.chunks.discard([upload.holder]).await;
        Ok(())
    }

    /// Appends a body. What arrived before it broke off is kept.
    pub async fn append_upload(
        &self,
        mut upload: Resumable,
        mut body: impl Stream<Item = Result<Bytes>> + Unpin,
        expiry: Duration,
    ) -> Result<Resumable> {
        let mut stager = Stager::new(&self.chunks, upload.holder);
        let mut pending = BytesMut::new();
        let mut unsaved = Vec::<StagedChunk>::new();
        loop {
            let frame = body.try_next().await;
            let is_last = !matches!(frame, Ok(Some(_)));
            if let Ok(Some(frame)) = &frame {
                pending.extend_from_slice(frame);
            }
            let arrived = unsaved.iter().map(|chunk| chunk.len).sum::<u64>() + pending.len() as u64;
            if upload.received + arrived > upload.size {
                stager.discard().await;
                return Err(Error::Invalid(format!("the body runs past the upload's length of {} bytes", upload.size)));
            }
            let is_due = is_last || arrived >= SAVE_EVERY;
            let ready = if is_due { pending.len() } else { pending.len() - pending.len() % BLOCK as usize };
            if ready > 0 {
                unsaved.extend(stager.add(pending.split_to(ready).freeze()).await?);
            }
            if is_due && arrived > 0 {
                let full = std::mem::replace(&mut stager, Stager::new(&self.chunks, upload.holder));
                self.save(&mut upload, full, std::mem::take(&mut unsaved), expiry).await?;
            }
            if frame?.is_none() {
                return Ok(upload);
            }
        }
    }

    async fn save(
        &self,
        upload: &mut Resumable,
        mut stager: Stager,
        chunks: Vec<StagedChunk>,
        expiry: Duration,
    ) -> Result<()> {
        let mut parts = Vec::new();
        let mut to = upload.received;
        for chunk in chunks {
            parts.push((to, chunk.hash));
            to += chunk.len;
        }
        stager.seal().await?;
        let mut tx = self.catalog.begin().await?;
        upload.expires_at = Time::now() + expiry;
        if !tx.append_to_upload(upload, to, &parts).await? {
            let current = tx.upload(&upload.id).await?.ok_or_else(|| Error::not_found("upload", &upload.id))?;
            return Err(IngestError::UploadOffset { received: current.received, size: current.size }.into());
        }
        upload.received = to;
        Ok(tx.commit().await?)
    }

    /// Opens a finished upload. It stays until it expires or is deleted, so a publish can be retried.
    pub(super) async fn open_upload(&self, id: &str, caller: &Caller) -> Result<(Resumable, Opened)> {
        // A second look finds it in its version, if it is published between the first and the pin.
        for _ in 0..2 {
            let hashes = self.catalog.read().await?.upload_chunks(id).await?;
            let upload = self.upload(id, caller).await?;
            if upload.received < upload.size {
                return Err(IngestError::UploadOffset { received: upload.received, size: upload.size }.into());
            }
            let opened = match upload.source.zip(upload.sha256) {
                Some((source, sha256)) => self.open_published(source, sha256).await?,
                None if hashes == self.catalog.read().await?.upload_chunks(id).await? => {
                    self.open_staged(hashes).await?
                }
                None => None,
            };
            if let Some(opened) = opened {
                return Ok((upload, opened));
            }
        }
        Err(Error::not_found("upload", id))
    }

    pub async fn add_upload(&self, id: &str, caller: &Caller, draft: &mut Draft<'_>) -> Result<()> {
        let (upload, opened) = self.open_upload(id, caller).await?;
        self.read_opened(opened, |body| draft.add(&upload.name, body)).await?;
        let sha256 = draft.last_digest().expect("a file was just added");
        draft.uploads.push(Added { upload, sha256 });
        Ok(())
    }

    /// Points uploads at the source that has their files, and frees their staged bytes. If that fails, they expire.
    pub(super) async fn release_uploads(&self, uploads: Vec<Added>, source: HolderId) {
        if uploads.is_empty() {
            return;
        }
        let release = async {
            let manifest = self.chunks.manifest(source).await?;
            let mut released = Vec::new();
            let mut tx = self.catalog.begin().await?;
            for Added { upload, sha256 } in uploads {
                let is_kept = manifest.files.iter().any(|file| file.sha256 == sha256);
                if is_kept && tx.mark_upload_published(&upload.id, source, sha256).await? {
                    released.push(upload.holder);
                }
            }
            tx.commit().await?;
            self.chunks.discard(released).await;
            Result::<()>::Ok(())
        };
        if let Err(error) = release.await {
            tracing::warn!(%error, "published uploads were left to expire");
        }
    }
}
