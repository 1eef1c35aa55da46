//! Resumable uploads. Their bytes are chunks in the store, so any replica can continue one, even after a restart.

use std::time::Duration;

use bytes::{Bytes, BytesMut};
use futures_util::{Stream, TryStreamExt};

use crate::catalog::Resumable;
use crate::chunks::{Data, NewChunk, Writer};
use crate::cpu;
use crate::records::{Digest, Time, random_id};
use crate::registry::{Caller, Draft, Error, Ingest, IngestError, Result};
use crate::tensor::BLOCK;

/// The most that a crash makes a client send again.
const SAVE_EVERY: u64 = 8 * BLOCK;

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
        let expires_at = Time::now() + expiry;
        let holder = tx.new_holder(expires_at).await?;
        let upload = Resumable {
            id: random_id(),
            holder,
            owner: caller.id.to_string(),
            name,
            metadata,
            size,
            received: 0,
            expires_at,
        };
        tx.insert_upload(&upload).await?;
        tx.commit().await?;
        Ok(upload)
    }

    /// An upload, to the token that began it.
    pub async fn upload(&self, id: &str, caller: &Caller) -> Result<Resumable> {
        let found = self.catalog.read().await?.upload(id).await?.filter(|upload| upload.owner == caller.id.to_string());
        found.ok_or_else(|| Error::not_found("upload", id))
    }

    pub async fn delete_upload(&self, upload: &Resumable) -> Result<()> {
        Ok(self.catalog.write().await?.set_lease(upload.holder, Time(0)).await.map(drop)?)
    }

    /// Appends a body. What arrived before it broke off is kept.
    pub async fn append_upload(
        &self,
        mut upload: Resumable,
        mut body: impl Stream<Item = Result<Bytes>> + Unpin,
        expiry: Duration,
    ) -> Result<Resumable> {
        let mut pending = BytesMut::new();
        loop {
            let frame = body.try_next().await;
            if let Ok(Some(frame)) = &frame {
                pending.extend_from_slice(frame);
                if upload.received + pending.len() as u64 > upload.size {
                    return Err(Error::Invalid(format!(
                        "the body runs past the upload's length of {} bytes",
                        upload.size
                    )));
                } else if (pending.len() as u64) < SAVE_EVERY {
                    continue;
                }
            }
            if !pending.is_empty() {
                self.save(&mut upload, pending.split().freeze(), expiry).await?;
            }
            if frame?.is_none() {
                return Ok(upload);
            }
        }
    }

    async fn save(&self, upload: &mut Resumable, bytes: Bytes, expiry: Duration) -> Result<()> {
        let from = upload.received;
        let to = from + bytes.len() as u64;
        let cut = move || {
            bytes
                .chunks(BLOCK as usize)
                .map(|block| NewChunk {
                    hash: Digest::of(block),
                    dtype: None,
                    base: None,
                    data: Data::Memory(bytes.slice_ref(block)),
                })
                .collect()
        };
        let chunks: Vec<NewChunk> = cpu::run(cut).await;
        let parts: Vec<(u64, Digest)> =
            (from..).step_by(BLOCK as usize).zip(chunks.iter().map(|chunk| chunk.hash)).collect();
        let mut writer = Writer::new(&self.chunks, upload.holder);
        for chunk in chunks {
            writer.add(chunk).await?;
        }
        writer.seal().await?;
        let mut tx = self.catalog.begin().await?;
        upload.expires_at = Time::now() + expiry;
        tx.renew_lease(upload.holder, upload.expires_at).await?;
        if !tx.append_to_upload(&upload.id, from, to, &parts).await? {
            let current = tx.upload(&upload.id).await?.ok_or_else(|| Error::not_found("upload", &upload.id))?;
            return Err(IngestError::UploadOffset { received: current.received, size: current.size }.into());
        }
        upload.received = to;
        Ok(tx.commit().await?)
    }

    /// Adds a finished upload to a draft. It stays until it expires or is deleted, so the publish can be retried.
    pub async fn add_upload(&self, id: &str, caller: &Caller, draft: &mut Draft<'_>) -> Result<()> {
        let upload = self.upload(id, caller).await?;
        if upload.received < upload.size {
            return Err(IngestError::UploadOffset { received: upload.received, size: upload.size }.into());
        }
        let hashes = self.catalog.read().await?.upload_chunks(id).await?;
        draft.add(&upload.name, self.chunks.read_chunks(hashes).await?.err_into()).await?;
        match draft.upload().files.last().is_some_and(|file| file.region.len() == upload.size) {
            true => Ok(()),
            false => Err(Error::not_found("upload", id)),
        }
    }
}
