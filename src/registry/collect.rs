//! Collection, safe beside publishes, jobs, downloads and other collectors.
//!
//! Rows go first, and foreign keys stop any that has gained a reference. Objects go later, from the trash. A pack's
//! key is never used again, so a late delete cannot hit new data.

use std::collections::HashSet;
use std::time::Duration;

use futures_util::TryStreamExt;
use futures_util::stream::{self, StreamExt};
use serde::Serialize;
use serde_json::json;

use super::Registry;
use crate::catalog::{Conn, lost_race};
use crate::error::{Error, Result};
use crate::records::{Goal, ModelId, ModelName, Time, VersionId, goal_of};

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
fn unless_raced<T: Default>(outcome: sqlx::Result<T>) -> Result<T> {
    match outcome {
        Err(error) if lost_race(&error) => Ok(T::default()),
        outcome => Ok(outcome?),
    }
}

impl Registry {
    pub async fn collect(&self, collection: &Collection, actor: &str) -> Result<Collected> {
        let mut done = Collected { dry_run: collection.dry_run, ..Collected::default() };
        let doomed = self.apply_retention(&mut done, actor).await?;
        if collection.dry_run {
            let mut conn = self.catalog.read().await?;
            let (chunks, bytes) = conn.garbage(&doomed).await?;
            let expired = conn.expired_trash(Time::now() - collection.grace, i64::MAX).await?;
            (done.chunks, done.chunk_bytes, done.objects) = (chunks as u64, bytes as u64, expired.len() as u64);
            let at_once = if collection.grace.is_zero() { bytes } else { 0 };
            done.freed_bytes = (expired.iter().map(|(_, size)| size).sum::<i64>() + at_once) as u64;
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
            conn.prune_memos().await?;
            unless_raced(conn.prune_queue(Time::now() - Duration::from_secs(3600)).await)?;
        }
        done.trash_bytes = self.catalog.read().await?.totals().await?.trash_bytes as u64;
        Ok(done)
    }

    async fn apply_retention(&self, done: &mut Collected, actor: &str) -> Result<Vec<VersionId>> {
        let (models, mut doomed) = (self.catalog.read().await?.models_with_retention().await?, Vec::new());
        for name in models {
            let (mut tx, model, _) = match self.lock(&name).await {
                Err(Error::NoModel(_)) => continue,
                locked => locked?,
            };
            for (id, number) in expired_versions(&mut tx, model).await? {
                done.versions.push(format!("{name}@{number}"));
                doomed.push(id);
                if !done.dry_run {
                    retire(&mut tx, &name, (id, number), actor).await?;
                }
            }
            tx.commit().await?;
        }
        Ok(doomed)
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
            done.chunk_bytes += deleted.iter().map(|(_, size)| *size as u64).sum::<u64>();
            after = deleted.into_iter().map(|(hash, _)| hash).max().unwrap_or_default();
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
    async fn rewrite(&self, pack: &str) -> Result<bool> {
        let chunks = self.catalog.read().await?.chunks_in(pack).await?;
        let (fetched, damaged) = self.check(&chunks).await?;
        let bytes: Option<Vec<_>> = chunks
            .iter()
            .map(|chunk| fetched.0.get(&chunk.hash).filter(|(found, _)| found == chunk).map(|(_, bytes)| bytes.clone()))
            .collect();
        let Some(bytes) = bytes.filter(|bytes| damaged.is_empty() && !bytes.is_empty()) else { return Ok(false) };
        let draft = self.draft().await?;
        let copy = async {
            let key = self.put_pack(draft.id, bytes).await?;
            let (mut tx, mut start) = (self.catalog.begin().await?, 0);
            if !tx.seal_packs(draft.id, &[&key]).await? {
                return Err(Error::LeaseLost);
            }
            for chunk in &chunks {
                tx.relocate(chunk, &key, start).await?;
                start += chunk.stored_size;
            }
            Ok(tx.commit().await?)
        };
        let outcome = copy.await;
        draft.release().await;
        match outcome {
            Err(Error::Database(error)) => unless_raced(Err(error)),
            // Freeing the rest matters more on a full disk.
            Err(Error::Full(_)) => Ok(false),
            outcome => outcome.map(|()| true),
        }
    }

    /// A pack has its row before it is written, so an object that is listed and then has none will never have one.
    async fn sweep(&self, done: &mut Collected) -> Result<()> {
        let mut listing = self.store.list().try_chunks(256).map_err(|error| error.1);
        while let Some(objects) = listing.try_next().await? {
            let mut conn = self.catalog.write().await?;
            let known = conn.known_keys(&objects.iter().map(|(key, _)| key.as_str()).collect::<Vec<_>>()).await?;
            let orphans: Vec<(String, i64)> = objects
                .into_iter()
                .filter(|(key, _)| !known.contains(key))
                .map(|(key, size)| (key, size as i64))
                .collect();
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
            done.freed_bytes += expired.iter().map(|(_, size)| *size as u64).sum::<u64>();
        }
    }

    /// Deletes the objects of packs that are in the trash, and then their rows.
    pub(super) async fn delete_trashed(&self, packs: &[(String, i64)]) -> Result<()> {
        if packs.is_empty() {
            return Ok(());
        }
        let keys: Vec<String> = packs.iter().map(|(key, _)| key.clone()).collect();
        let delete = |key: String| async move { self.store.delete(&key).await };
        stream::iter(keys.clone()).map(delete).buffer_unordered(8).try_collect::<()>().await?;
        Ok(self.catalog.write().await?.forget_trash(keys.into_iter()).await?)
    }
}

async fn retire(tx: &mut Conn, model: &ModelName, (id, number): (VersionId, i64), actor: &str) -> Result<()> {
    tx.delete_version(id).await?;
    Ok(tx.audit(actor, "version.delete", Some(model), json!({"version": number, "cause": "retention"})).await?)
}

/// The id and number of each version that a model's retention does not keep.
async fn expired_versions(tx: &mut Conn, model: ModelId) -> Result<Vec<(VersionId, i64)>> {
    let settings = tx.settings(model).await?;
    let Some(retention) = settings.retention else { return Ok(Vec::new()) };
    let versions = tx.retention_candidates(model).await?;
    // Only ready versions count towards the last N, so that failures cannot push out the good ones.
    let last = versions.iter().filter(|(_, _, ready, _)| *ready).take(retention.keep_last.max(1) as usize).last();
    let oldest_kept = last.map_or(0, |(_, number, ..)| *number);
    let mut best = HashSet::new();
    if let Some(metric) = &retention.metric {
        let mut values = tx.model_metrics(model, Some(metric)).await?;
        values.retain(|(.., value)| value.0.is_finite());
        if values.is_empty() {
            // No version has it, so its name is probably mistyped, and nothing should go by it.
            return Ok(Vec::new());
        }
        let sign = if settings.goals.get(metric).copied().unwrap_or_else(|| goal_of(metric.as_str())) == Goal::Min {
            1.0
        } else {
            -1.0
        };
        values.sort_by(|a, b| (sign * a.3.0).total_cmp(&(sign * b.3.0)));
        best.extend(values.iter().take(retention.keep_best as usize).map(|(_, number, ..)| *number));
    }
    Ok(versions
        .into_iter()
        .filter(|(_, number, _, held)| !held && *number < oldest_kept && !best.contains(number))
        .map(|(id, number, ..)| (id, number))
        .collect())
}
