//! Makes what format 1 stored recoverable, in the background. Packs stay as they are and gain an index beside them,
//! and manifests move to the bucket byte for byte.

use futures_util::future::try_join_all;

use super::pack::NewChunk;
use super::{ChunkStore, Result, Writer, index};
use crate::catalog::{Catalog, ObjectKey, PackKind};
use crate::records::{Digest, HolderId, Time};

/// Gives a digest to each manifest that was stored without one.
pub(super) async fn record_digests(catalog: &Catalog) -> Result<()> {
    loop {
        let manifests = catalog.read().await?.manifests_without_digests().await?;
        if manifests.is_empty() {
            return Ok(());
        }
        let mut tx = catalog.begin().await?;
        for manifest in manifests {
            tx.set_manifest_digest(manifest.holder, Digest::of(&manifest.body)).await?;
        }
        tx.commit().await?;
    }
}

impl ChunkStore {
    /// Writes whatever the bucket lacks for a recovery, unless the database is behind.
    pub async fn catch_up(&self) -> Result<()> {
        let mut conn = self.catalog.read().await?;
        if conn.instance().await?.behind || conn.backlog().await? == 0 {
            return Ok(());
        }
        let has_format_1 = !conn.unindexed_packs().await?.is_empty() || !conn.format_1_manifests().await?.is_empty();
        drop(conn);
        self.record_all().await?;
        if !has_format_1 {
            return Ok(());
        }
        let lease = self.become_collector().await?;
        let outcome = self.upgrade(lease.holder).await;
        lease.release().await;
        outcome
    }

    pub(super) async fn upgrade(&self, collector: HolderId) -> Result<()> {
        record_digests(&self.catalog).await?;
        while self.move_manifests(collector).await? {}
        loop {
            let packs = self.catalog.read().await?.unindexed_packs().await?;
            if packs.is_empty() {
                return Ok(());
            }
            self.current_head().await?;
            try_join_all(packs.iter().map(|pack| self.write_index_beside(pack))).await?;
            self.catalog.write().await?.mark_indexed(&packs).await?;
        }
    }

    /// False when none is left.
    async fn move_manifests(&self, collector: HolderId) -> Result<bool> {
        let manifests = self.catalog.read().await?.format_1_manifests().await?;
        let found_any = !manifests.is_empty();
        let mut writer = Writer::of_kind(self, collector, PackKind::Manifests);
        let mut moved = Vec::new();
        for manifest in manifests {
            let digest = Digest::of(&manifest.body);
            if manifest.digest == Some(digest) {
                writer.add(NewChunk::plain(digest, manifest.body.into())).await?;
                moved.push((manifest.holder, digest));
            } else {
                self.catalog.write().await?.mark_manifest_damaged(manifest.holder).await?;
            }
        }
        writer.seal().await?;
        let mut tx = self.catalog.begin().await?;
        for (holder, digest) in moved {
            if !tx.claim_chunks(holder, &[digest], false).await?.is_empty() {
                tx.forget_format_1_manifest(holder).await?;
            }
        }
        tx.commit().await?;
        Ok(found_any)
    }

    async fn write_index_beside(&self, pack: &ObjectKey) -> Result<()> {
        let chunks = self.catalog.read().await?.chunks_in(pack).await?;
        // Older than any pack that has an index of its own.
        Ok(self.bucket.put(&pack.index_beside(), [index::encode(pack, &chunks, Time(0))]).await?)
    }
}
