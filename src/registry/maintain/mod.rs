//! What an operator runs: retention and collection, checks, recovery, and totals.

mod retention;
mod sizes;

use std::collections::BTreeSet;

pub(super) use retention::expired_versions;
use retention::rollback_targets_of;
use serde_json::json;
pub(super) use sizes::{deletion_of, freed_by, measure, measure_heirs};

use crate::catalog::{Catalog, RetentionCandidate};
use crate::chunks::{Checked, ChunkStore, Collected, Collection, Recovered};
use crate::records::{Deletion, ModelId, ModelName, ModelSettings, Retention, Time, Totals, Warning};
use crate::registry::{Error, LookupError, Result, find_model, lock};

/// Keeps the store whole, and no larger than it need be.
#[derive(Clone)]
pub struct Maintain {
    pub(super) catalog: Catalog,
    pub(super) chunks: ChunkStore,
}

impl Maintain {
    pub async fn ready(&self) -> Result<()> {
        Ok(self.chunks.ready().await?)
    }

    pub async fn totals(&self) -> Result<Totals> {
        Ok(self.catalog.read().await?.totals().await?)
    }

    pub fn database_kind(&self) -> &'static str {
        self.catalog.kind()
    }

    pub async fn close(&self) {
        self.catalog.close().await;
    }

    pub async fn fsck(&self) -> Result<Checked> {
        Ok(self.chunks.fsck().await?)
    }

    pub async fn recover(&self) -> Result<Recovered> {
        Ok(self.chunks.recover().await?)
    }

    /// Writes whatever the bucket lacks for a recovery.
    pub async fn catch_up(&self) -> Result<()> {
        Ok(self.chunks.catch_up().await?)
    }

    /// Applies retention, purges the versions whose grace period is over, and frees what nothing needs.
    pub async fn collect(&self, collection: &Collection, actor: &str) -> Result<Collected> {
        self.chunks.current_head().await?;
        let mut versions = Vec::new();
        let mut deleted = Vec::new();
        let models = self.catalog.read().await?.models_with_retention().await?;
        for name in models {
            let expired = match self.apply_retention(&name, collection.dry_run, actor).await {
                Err(Error::Lookup(LookupError::NoModel(_))) => continue,
                expired => expired?,
            };
            versions.extend(expired.iter().map(|version| format!("{name}@{}", version.number)));
            deleted.extend(expired.iter().map(|version| version.id));
        }
        let needs_scan = collection.sweep || self.catalog.read().await?.instance().await?.scan_due;
        // Without a grace period the clock has no say, since another replica's may be ahead.
        let until = if collection.grace.is_zero() { Time(i64::MAX) } else { Time::now() - collection.grace };
        let overdue = self.catalog.read().await?.deleted_versions(until).await?;
        let mut purged = Vec::from_iter(overdue.iter().map(|version| version.id));
        if collection.dry_run {
            purged.extend(deleted.into_iter().filter(|_| collection.grace.is_zero()));
            return Ok(Collected {
                versions,
                purged: purged.len() as u64,
                ..self.chunks.collect(collection, &purged).await?
            });
        }
        let heirs = self.catalog.read().await?.heirs(&[&deleted[..], &purged].concat()).await?;
        for model in BTreeSet::from_iter(overdue.iter().map(|version| version.model)) {
            self.purge(model, until).await?;
        }
        let collected = self.chunks.collect(collection, &[]).await?;
        // Only now, since their deltas may have been encoded again.
        measure(&self.catalog, (!needs_scan).then_some(&heirs)).await?;
        self.chunks.record_all().await?;
        Ok(Collected { versions, purged: purged.len() as u64, ..collected })
    }

    async fn apply_retention(&self, name: &ModelName, dry_run: bool, actor: &str) -> Result<Vec<RetentionCandidate>> {
        let (mut tx, model) = lock(&self.catalog, name).await?;
        let settings = tx.settings(model.id).await?;
        let expired = expired_versions(&mut tx, model.id, &settings).await?;
        if !dry_run && !expired.is_empty() {
            tx.delete_versions(&Vec::from_iter(expired.iter().map(|version| version.id))).await?;
            for version in &expired {
                let detail = json!({"version": version.number, "cause": "retention"});
                tx.audit(actor, "version.delete", Some(name), detail).await?;
            }
            self.chunks.commit_durably(tx, model).await?;
        }
        Ok(expired)
    }

    async fn purge(&self, model: ModelId, deleted_until: Time) -> Result<()> {
        let mut tx = self.catalog.begin().await?;
        let (locked, _) = tx.lock_model_by_id(model).await?;
        tx.purge_deleted(model, deleted_until).await?;
        Ok(self.chunks.commit_durably(tx, locked).await?)
    }

    /// What the next collection would delete, if a model had this retention.
    pub async fn preview_retention(&self, name: &ModelName, retention: Retention) -> Result<Deletion> {
        retention.check().map_err(Error::Invalid)?;
        let mut conn = self.catalog.read().await?;
        let model = find_model(&mut conn, name).await?;
        let mut warnings = Vec::new();
        if let Some(metric) = &retention.metric {
            let known = conn.metric_names(model).await?;
            warnings.extend(Warning::unknown_metric(name, metric, &known));
        }
        let settings = ModelSettings { retention: Some(retention), ..conn.settings(model).await? };
        let expired = expired_versions(&mut conn, model, &settings).await?;
        for (alias, earlier) in rollback_targets_of(&mut conn, model).await? {
            if let Some(number) =
                earlier.first().filter(|&&number| expired.iter().any(|version| version.number == number))
            {
                let message = format!("a rollback of `{alias}` needs `{name}@{number}`; `keep_previous` would keep it");
                warnings.push(Warning::new("rollback_lost", message));
            }
        }
        drop(conn);
        Ok(Deletion { warnings, ..deletion_of(&self.catalog, name, &expired).await? })
    }
}
