//! Collection, safe beside publishes, jobs, downloads and other collectors.
//!
//! Rows go first, and foreign keys stop any that has gained a reference. Objects go later, from the trash. A pack's
//! key is never used again, so a late delete cannot hit new data.

use std::time::Duration;

use futures_util::TryStreamExt;
use futures_util::stream::{self, StreamExt};
use serde::Serialize;

use super::{ChunkError, ChunkStore, Result};
use crate::catalog::{CatalogError, PackKey, StoredObject};
use crate::records::{Time, VersionId};

pub struct Collection {
    /// How long packs stay in the trash.
    pub grace: Duration,
    pub dry_run: bool,
    /// Whether to list the store, for objects that were written after their row was collected.
    pub sweep: bool,
}

#[derive(Debug, Default, Serialize, utoipa::ToSchema)]
pub struct Collected {
    pub dry_run: bool,
    /// The versions that retention deleted.
    pub versions: Vec<String>,
    /// Chunks that nothing needed any more, and their stored size.
    pub chunks: u64,
    pub chunk_bytes: u64,
    /// Mostly dead packs whose live chunks were copied out.
    pub rewritten_packs: u64,
    /// Objects that a sweep found without a row.
    pub orphans: u64,
    /// Objects deleted from the store, and their size.
    pub objects: u64,
    pub freed_bytes: u64,
    /// What still waits out its grace period.
    pub trash_bytes: u64,
}

/// A step that lost a race did nothing, and what it aimed at is in use or left for the next collection.
fn unless_raced<T: Default>(outcome: Result<T, CatalogError>) -> Result<T> {
    match outcome {
        Err(CatalogError::Raced(_)) => Ok(T::default()),
        outcome => Ok(outcome?),
    }
}

impl ChunkStore {
    /// A dry run counts the versions in `doomed` as deleted.
    pub async fn collect(&self, collection: &Collection, doomed: &[VersionId]) -> Result<Collected> {
        let mut done = Collected { dry_run: collection.dry_run, ..Collected::default() };
        if collection.dry_run {
            let mut conn = self.catalog.read().await?;
            let garbage = conn.garbage(doomed).await?;
            let expired = conn.expired_trash(Time::now() - collection.grace, i64::MAX).await?;
            done.chunks = garbage.chunks;
            done.chunk_bytes = garbage.bytes;
            done.objects = expired.len() as u64;
            let at_once = if collection.grace.is_zero() { garbage.bytes } else { 0 };
            done.freed_bytes = expired.iter().map(|object| object.size).sum::<u64>() + at_once;
        } else {
            self.delete_rows(&mut done).await?;
            let sparse = self.catalog.read().await?.sparse_packs().await?;
            for pack in sparse {
                done.rewritten_packs += u64::from(self.rewrite(&pack).await?);
            }
            self.delete_rows(&mut done).await?;
        }
        if collection.sweep {
            self.sweep(&mut done).await?;
        }
        if !collection.dry_run {
            self.empty_trash(Time::now() - collection.grace, &mut done).await?;
            let mut conn = self.catalog.write().await?;
            conn.prune_caches().await?;
            unless_raced(conn.prune_queue(Time::now() - Duration::from_secs(3600)).await)?;
        }
        done.trash_bytes = self.catalog.read().await?.totals().await?.trash_bytes as u64;
        Ok(done)
    }

    async fn delete_rows(&self, done: &mut Collected) -> Result<()> {
        while unless_raced(self.catalog.write().await?.delete_dead_holders().await)? > 0 {}
        // Deleting a delta can free its base, so passes repeat until one finds nothing.
        let mut after = Vec::new();
        loop {
            let deleted = unless_raced(self.catalog.write().await?.delete_dead_chunks(after.clone()).await)?;
            if deleted.is_empty() && after.is_empty() {
                break;
            }
            done.chunks += deleted.len() as u64;
            done.chunk_bytes += deleted.iter().map(|chunk| chunk.stored_size).sum::<u64>();
            after = deleted.into_iter().map(|chunk| chunk.hash.0.to_vec()).max().unwrap_or_default();
        }
        loop {
            let mut tx = self.catalog.begin().await?;
            if unless_raced(tx.trash_empty_packs().await)?.is_empty() {
                return Ok(());
            }
            tx.commit().await?;
        }
    }

    /// Copies a pack's live chunks to a new one, after verifying them. The old one is then empty.
    async fn rewrite(&self, pack: &PackKey) -> Result<bool> {
        let chunks = self.catalog.read().await?.chunks_in(pack).await?;
        let (fetched, damaged) = self.check(&chunks).await?;
        let bytes: Option<Vec<_>> = chunks
            .iter()
            .map(|chunk| fetched.0.get(&chunk.hash).filter(|(found, _)| found == chunk).map(|(_, bytes)| bytes.clone()))
            .collect();
        let Some(bytes) = bytes.filter(|bytes| damaged.is_empty() && !bytes.is_empty()) else { return Ok(false) };
        let lease = self.lease().await?;
        let copy = async {
            let key = self.put_pack(lease.holder, bytes).await?;
            let mut tx = self.catalog.begin().await?;
            let mut start = 0;
            if !tx.seal_packs(lease.holder, &[&key]).await? {
                return Err(ChunkError::LeaseLost);
            }
            for chunk in &chunks {
                tx.relocate(chunk, &key, start).await?;
                start += chunk.stored_size;
            }
            Ok(tx.commit().await?)
        };
        let outcome = copy.await;
        lease.release().await;
        match outcome {
            Err(ChunkError::Catalog(error)) => unless_raced(Err(error)),
            // Freeing the rest matters more on a full disk.
            Err(ChunkError::Full) => Ok(false),
            outcome => outcome.map(|()| true),
        }
    }

    /// A pack has its row before it is written, so an object that is listed and then has none will never have one.
    async fn sweep(&self, done: &mut Collected) -> Result<()> {
        let mut listing = self.bucket.list().try_chunks(256).map_err(|error| error.1);
        while let Some(objects) = listing.try_next().await? {
            let mut conn = self.catalog.write().await?;
            let known = conn.known_keys(&objects.iter().map(|object| &object.key).collect::<Vec<_>>()).await?;
            let orphans: Vec<StoredObject> =
                objects.into_iter().filter(|object| !known.contains(&object.key)).collect();
            done.orphans += orphans.len() as u64;
            if !done.dry_run {
                conn.trash(&orphans).await?;
            }
        }
        Ok(())
    }

    async fn empty_trash(&self, before: Time, done: &mut Collected) -> Result<()> {
        loop {
            let expired = self.catalog.read().await?.expired_trash(before, 256).await?;
            if expired.is_empty() {
                return Ok(());
            }
            self.delete_trashed(&expired).await?;
            done.objects += expired.len() as u64;
            done.freed_bytes += expired.iter().map(|object| object.size).sum::<u64>();
        }
    }

    /// Deletes the objects of packs that are in the trash, and then their rows.
    pub(super) async fn delete_trashed(&self, packs: &[StoredObject]) -> Result<()> {
        if packs.is_empty() {
            return Ok(());
        }
        let keys: Vec<PackKey> = packs.iter().map(|pack| pack.key.clone()).collect();
        let delete = |key: PackKey| async move { self.bucket.delete(&key).await };
        stream::iter(keys).map(delete).buffer_unordered(8).try_collect::<()>().await?;
        Ok(self.catalog.write().await?.forget_trash(packs).await?)
    }
}
