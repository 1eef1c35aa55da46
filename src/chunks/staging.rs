//! Holds the bytes of files that wait to be published, where every replica can reach them.
//!
//! Each staged chunk starts with its holder's id, which is random. So no version can come to share one, and a file's
//! packs can be deleted as soon as it is published or dropped, with no grace period.

use bytes::Bytes;
use futures_util::stream::{self, BoxStream, StreamExt};

use super::lease::retry;
use super::pack::NewChunk;
use super::{ChunkStore, Lease, Result, Writer};
use crate::catalog::PackKind;
use crate::cpu;
use crate::records::{Digest, HolderId};
use crate::tensor::BLOCK;

const SALT: usize = size_of::<i64>();

/// Writes a file, or a stretch of one, to a holder.
pub struct Stager {
    holder: HolderId,
    writer: Writer,
}

/// A part of a staged file.
pub struct StagedChunk {
    pub hash: Digest,
    pub len: u64,
}

impl Stager {
    pub fn new(store: &ChunkStore, holder: HolderId) -> Self {
        Self { holder, writer: Writer::of_kind(store, holder, PackKind::Staged) }
    }

    pub async fn add(&mut self, bytes: Bytes) -> Result<Vec<StagedChunk>> {
        self.add_parts(bytes.chunks(BLOCK as usize).map(|part| bytes.slice_ref(part)).collect()).await
    }

    /// Each becomes one chunk.
    pub async fn add_parts(&mut self, parts: Vec<Bytes>) -> Result<Vec<StagedChunk>> {
        let salt = self.holder.0.to_le_bytes();
        let salted = move |part: Bytes| {
            let bytes = [&salt, &*part].concat();
            NewChunk::plain(Digest::of(&bytes), bytes.into())
        };
        let chunks: Vec<NewChunk> = cpu::run(move || parts.into_iter().map(salted).collect()).await;
        let staged =
            chunks.iter().map(|chunk| StagedChunk { hash: chunk.hash, len: chunk.data.len() - SALT as u64 }).collect();
        for chunk in chunks {
            self.writer.add(chunk).await?;
        }
        Ok(staged)
    }

    /// Makes all that has been added durable.
    pub async fn seal(&mut self) -> Result<()> {
        self.writer.seal().await
    }

    pub async fn discard(self) {
        self.writer.discard().await;
    }
}

/// A staged file that stays until this is given to [`ChunkStore::unpin`], whatever becomes of its own holder.
pub struct Pinned {
    lease: Lease,
    hashes: Vec<Digest>,
}

impl ChunkStore {
    /// Nothing, if the file has been discarded.
    pub async fn pin(&self, hashes: Vec<Digest>) -> Result<Option<Pinned>> {
        let pinned = Pinned { lease: self.lease().await?, hashes };
        let claimed = self.claim(pinned.lease.holder, pinned.hashes.iter().copied().collect(), true).await?;
        if pinned.hashes.iter().all(|hash| claimed.contains(hash)) {
            return Ok(Some(pinned));
        }
        self.unpin(pinned).await;
        Ok(None)
    }

    pub async fn read_pinned(&self, pinned: &Pinned) -> Result<BoxStream<'static, Result<Bytes>>> {
        self.read_staged(pinned.hashes.clone()).await
    }

    /// What was added to give each of these chunks.
    pub async fn read_staged(&self, hashes: Vec<Digest>) -> Result<BoxStream<'static, Result<Bytes>>> {
        let locations = self.locate(hashes.clone()).await?;
        // An upload that began in format 1 has chunks in data packs, which have no salt.
        let salt = |hash| if locations.get(hash).is_some_and(|chunk| chunk.pack.is_staged()) { SALT } else { 0 };
        let salts = stream::iter(Vec::from_iter(hashes.iter().map(salt)));
        let chunks = self.read_chunks(hashes).await?;
        Ok(chunks.zip(salts).map(|(bytes, salt)| Ok(bytes?.slice(salt..))).boxed())
    }

    pub async fn unpin(&self, pinned: Pinned) {
        self.discard([pinned.lease.holder]).await;
        pinned.lease.release().await;
    }

    /// Empties holders of staged files, and deletes the packs that this frees. What fails is left to the collector.
    pub async fn discard(&self, holders: impl IntoIterator<Item = HolderId>) {
        let empty = |holder| async move {
            let mut tx = self.catalog.begin().await?;
            let hashes = tx.chunks_of(holder).await?;
            tx.release_chunks(holder, hashes.iter().copied().collect()).await?;
            let mut chunks = tx.locate(hashes.into_iter().collect()).await?;
            chunks.retain(|_, chunk| chunk.pack.is_staged());
            tx.delete_unreferenced(&Vec::from_iter(chunks.into_keys())).await?;
            Ok(tx.commit().await?)
        };
        let holders = Vec::from_iter(holders);
        let discard = async {
            for holder in holders {
                retry(|| empty(holder)).await?;
            }
            while let packs @ [_, ..] = &self.trash_empty_packs(true).await?[..] {
                self.delete_trashed(packs).await?;
            }
            Result::<()>::Ok(())
        };
        if let Err(error) = discard.await {
            tracing::warn!(%error, "staged files were left to the collector");
        }
    }
}
