//! Collection, safe beside publishes, jobs and downloads. Its cost follows what was released since it last ran.
//!
//! Rows go first, and foreign keys stop any that has gained a reference. Objects go later, from the trash. A pack's
//! key is never used again, so a late delete cannot hit new data. No pack is deleted while a record still needs it.

use std::time::Duration;

use futures_util::TryStreamExt;
use futures_util::stream::{self, StreamExt};
use serde::Serialize;

use super::lease::retry;
use super::{ChunkStore, Result};
use crate::catalog::{ObjectKey, PackKind, StoredObject};
use crate::records::{HolderId, Time, VersionId};

pub struct Collection {
    /// How long deleted versions can be restored, and how long packs then stay in the trash.
    pub grace: Duration,
    pub dry_run: bool,
    /// Whether to scan every row, and list the store for objects that were written after their row was collected.
    pub sweep: bool,
}

#[derive(Debug, Default, Serialize, utoipa::ToSchema)]
pub struct Collected {
    pub dry_run: bool,
    /// The versions that retention deleted.
    pub versions: Vec<String>,
    /// How many deleted versions were past their grace period, and can no longer be restored.
    pub purged: u64,
    /// Chunks that nothing needed any more, and their stored size.
    pub chunks: u64,
    pub chunk_bytes: u64,
    /// Partly dead packs whose live chunks were copied out.
    pub rewritten_packs: u64,
    /// Objects that a sweep found without a row.
    pub orphans: u64,
    /// Objects deleted from the store, and their size.
    pub objects: u64,
    pub freed_bytes: u64,
    /// What still waits out its grace period.
    pub trash_bytes: u64,
}

impl Collected {
    fn count_deleted(&mut self, objects: &[StoredObject]) {
        self.objects += objects.iter().filter(|object| object.size > 0).count() as u64;
        self.freed_bytes += objects.iter().map(|object| object.size).sum::<u64>();
    }
}

impl ChunkStore {
    /// A dry run counts the versions in `doomed` as purged.
    pub async fn collect(&self, collection: &Collection, doomed: &[VersionId]) -> Result<Collected> {
        let mut done = Collected { dry_run: collection.dry_run, ..Collected::default() };
        if collection.dry_run {
            self.estimate(collection, doomed, &mut done).await?;
        } else {
            let lease = self.become_collector().await?;
            let outcome = self.free(collection, lease.holder, &mut done).await;
            lease.release().await;
            outcome?;
        }
        done.trash_bytes = self.catalog.read().await?.trash_bytes().await?;
        Ok(done)
    }

    async fn estimate(&self, collection: &Collection, doomed: &[VersionId], done: &mut Collected) -> Result<()> {
        let mut conn = self.catalog.read().await?;
        done.count_deleted(&conn.expired_trash(Time::now() - collection.grace, i64::MAX).await?);
        for garbage in conn.garbage(doomed).await? {
            done.chunks += garbage.chunks;
            done.chunk_bytes += garbage.bytes;
            if collection.grace.is_zero() {
                done.freed_bytes += garbage.emptied.map_or(garbage.bytes, i64::cast_unsigned);
            }
        }
        drop(conn);
        if collection.sweep { self.sweep(done).await } else { Ok(()) }
    }

    async fn free(&self, collection: &Collection, collector: HolderId, done: &mut Collected) -> Result<()> {
        self.current_head().await?;
        let mut conn = self.catalog.write().await?;
        conn.delete_expired_drafts().await?;
        conn.delete_expired_uploads().await?;
        conn.prune_caches().await?;
        conn.prune_workers(Time::now() - Duration::from_secs(3600)).await?;
        let needs_scan = collection.sweep || conn.instance().await?.scan_due;
        drop(conn);
        if needs_scan {
            self.scan().await?;
        }
        self.delete_holders().await?;
        self.delete_chunks(done).await?;
        while self.rebase(collector).await? {
            self.delete_chunks(done).await?;
        }
        done.rewritten_packs = self.compact(collector).await?;
        while !retry(|| self.trash_empty_packs(false)).await?.is_empty() {}
        if collection.sweep {
            self.sweep(done).await?;
        }
        self.empty_trash(Time::now() - collection.grace, done).await
    }

    /// Looks at every row, for garbage that left no note.
    async fn scan(&self) -> Result<()> {
        retry(|| async { Ok(self.catalog.write().await?.unexamine_all().await?) }).await?;
        let mut after = None;
        while let Some(last) = self.catalog.write().await?.scan_chunks(after).await? {
            after = Some(last);
        }
        Ok(self.catalog.write().await?.set_scan_due(false).await?)
    }

    async fn delete_holders(&self) -> Result<()> {
        let step = |after| async move {
            let mut tx = self.catalog.begin().await?;
            let last = tx.examine_holders(after).await?;
            tx.commit().await?;
            Ok(last)
        };
        let mut after = HolderId(0);
        while let Some(last) = retry(|| step(after)).await? {
            after = last;
        }
        Ok(())
    }

    /// Deleting a delta releases its base, so this follows chains to their ends.
    async fn delete_chunks(&self, done: &mut Collected) -> Result<()> {
        let step = || async {
            let mut tx = self.catalog.begin().await?;
            let released = tx.take_released().await?;
            let deleted = tx.delete_unreferenced(&released).await?;
            tx.commit().await?;
            Ok((!released.is_empty()).then_some(deleted))
        };
        while let Some(deleted) = retry(step).await? {
            done.chunks += deleted.len() as u64;
            done.chunk_bytes += deleted.iter().map(|chunk| chunk.stored_size).sum::<u64>();
        }
        Ok(())
    }

    pub(super) async fn trash_empty_packs(&self, only_staged: bool) -> Result<Vec<StoredObject>> {
        let mut tx = self.catalog.begin().await?;
        let trashed = tx.trash_empty_packs(only_staged).await?;
        tx.commit().await?;
        Ok(trashed)
    }

    async fn sweep(&self, done: &mut Collected) -> Result<()> {
        for kind in PackKind::ALL {
            done.orphans += self.trash_orphans(kind, done.dry_run).await?;
        }
        Ok(())
    }

    /// A pack has its row before it is written, so an object that is listed and then has none will never have one.
    pub(super) async fn trash_orphans(&self, kind: PackKind, dry_run: bool) -> Result<u64> {
        let mut count = 0;
        let mut listing = self.bucket.list(kind.folder()).try_chunks(256).map_err(|error| error.1);
        while let Some(mut orphans) = listing.try_next().await? {
            let mut conn = self.catalog.write().await?;
            let known = conn.known_keys(&Vec::from_iter(orphans.iter().map(|object| &object.key))).await?;
            orphans.retain(|object| !known.contains(&object.key));
            count += orphans.len() as u64;
            if !dry_run {
                conn.trash(&orphans, Time::now()).await?;
            }
        }
        Ok(count)
    }

    /// Whatever let go of a pack did so before the pack was trashed. So the batch is chosen first, then every change is
    /// recorded, and then the head moves on, which tells any older database that it can no longer trust its rows.
    async fn empty_trash(&self, before: Time, done: &mut Collected) -> Result<()> {
        const BATCH: i64 = 512;
        loop {
            let expired = self.catalog.read().await?.expired_trash(before, BATCH).await?;
            self.record_all().await?;
            if expired.iter().any(|object| object.size > 0) {
                let head = self.current_head().await?;
                let revision = self.catalog.write().await?.next_revision().await?;
                self.advance(&head, revision, self.delete_trashed(&expired)).await?;
            } else {
                self.delete_trashed(&expired).await?;
            }
            done.count_deleted(&expired);
            if expired.len() < BATCH as usize {
                return Ok(());
            }
        }
    }

    /// Deletes objects that are in the trash, and then their rows.
    pub(super) async fn delete_trashed(&self, objects: &[StoredObject]) -> Result<()> {
        if objects.is_empty() {
            return Ok(());
        }
        let keys: Vec<ObjectKey> = objects.iter().map(|object| object.key.clone()).collect();
        let delete = |key: ObjectKey| async move { self.bucket.delete(&key).await };
        stream::iter(keys.clone()).map(delete).buffer_unordered(8).try_collect::<()>().await?;
        Ok(self.catalog.write().await?.forget_trash(&keys).await?)
    }
}
