//! What an operator runs: retention and collection, checks, recovery, and totals.

mod retention;

use serde_json::json;

use crate::catalog::{Catalog, RetentionCandidate};
use crate::chunks::{Checked, ChunkStore, Collected, Collection, Recovered};
use crate::records::{ModelName, Totals};
use crate::registry::{Error, LookupError, Result, lock};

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

    /// Applies retention, and frees what nothing needs.
    pub async fn collect(&self, collection: &Collection, actor: &str) -> Result<Collected> {
        self.chunks.current_head().await?;
        let mut versions = Vec::new();
        let mut doomed = Vec::new();
        let models = self.catalog.read().await?.models_with_retention().await?;
        for name in models {
            let expired = match self.apply_retention(&name, collection.dry_run, actor).await {
                Err(Error::Lookup(LookupError::NoModel(_))) => continue,
                expired => expired?,
            };
            versions.extend(expired.iter().map(|version| format!("{name}@{}", version.number)));
            doomed.extend(expired.iter().map(|version| version.id));
        }
        Ok(Collected { versions, ..self.chunks.collect(collection, &doomed).await? })
    }

    async fn apply_retention(&self, name: &ModelName, dry_run: bool, actor: &str) -> Result<Vec<RetentionCandidate>> {
        let (mut tx, model) = lock(&self.catalog, name).await?;
        let settings = tx.settings(model.id).await?;
        let mut points = Vec::new();
        if let Some(metric) = settings.retention.as_ref().and_then(|retention| retention.metric.as_ref()) {
            points.extend(tx.model_metrics(model.id, Some(metric)).await?.into_iter().map(|named| named.point));
        }
        let expired = retention::expired(&settings, tx.retention_candidates(model.id).await?, points);
        if !dry_run && !expired.is_empty() {
            for version in &expired {
                tx.delete_version(version.id).await?;
                let detail = json!({"version": version.number, "cause": "retention"});
                tx.audit(actor, "version.delete", Some(name), detail).await?;
            }
            self.chunks.commit_durably(tx, model).await?;
        }
        Ok(expired)
    }
}
