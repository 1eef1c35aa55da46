//! Listing, editing and deleting models and versions.

mod metrics;

use std::collections::BTreeMap;

pub use metrics::Imported;
use serde::Deserialize;
use serde_json::json;
use utoipa::ToSchema;

use crate::catalog::Catalog;
use crate::chunks::ChunkStore;
use crate::records::{Filter, Goal, Label, Model, ModelName, Retention, Sort, Version, VersionRef, present};
use crate::registry::{
    DeriveError, Error, LookupError, PromoteError, Result, find_model, find_revision, find_version, lock,
};
use crate::tensor::Real;

/// Changes to a version. A null removes a tag, a metric or the description; what is not named stays.
#[derive(Debug, Default, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
#[schema(example = json!({"tags": {"approved": "yes"}, "metrics": {"top1": 0.76}}))]
pub struct VersionPatch {
    #[schema(value_type = BTreeMap<String, Option<String>>)]
    tags: BTreeMap<Label, Option<String>>,
    #[schema(value_type = BTreeMap<String, Option<f64>>)]
    metrics: BTreeMap<Label, Option<Real>>,
    #[serde(deserialize_with = "present")]
    #[schema(value_type = Option<String>)]
    description: Option<Option<String>>,
}

/// Changes to a model. A null removes a goal, the retention or the description; what is not named stays.
#[derive(Debug, Default, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
#[schema(example = json!({"goals": {"reward": "max"}}))]
pub struct ModelPatch {
    #[serde(deserialize_with = "present")]
    #[schema(value_type = Option<String>)]
    description: Option<Option<String>>,
    #[schema(value_type = BTreeMap<String, Option<String>>)]
    goals: BTreeMap<Label, Option<Goal>>,
    #[serde(deserialize_with = "present")]
    #[schema(value_type = Option<Retention>)]
    pub retention: Option<Option<Retention>>,
}

/// The catalog of models and versions, with their tags and metrics.
#[derive(Clone)]
pub struct Models {
    pub(super) catalog: Catalog,
    pub(super) chunks: ChunkStore,
}

impl Models {
    pub async fn version(&self, at: &VersionRef) -> Result<Version> {
        find_version(&mut self.catalog.read().await?, at).await
    }

    pub async fn revision(&self, at: &VersionRef) -> Result<Version> {
        find_revision(&mut self.catalog.read().await?, at).await
    }

    pub async fn model(&self, name: &ModelName) -> Result<Model> {
        let mut conn = self.catalog.read().await?;
        let id = find_model(&mut conn, name).await?;
        Ok(conn.models(&[id]).await?.pop().ok_or_else(|| LookupError::NoModel(name.clone()))?)
    }

    /// Makes a model that has no version yet. False if it exists.
    pub async fn create(&self, name: &ModelName, actor: &str) -> Result<bool> {
        if self.catalog.read().await?.model_id(name).await?.is_some() {
            return Ok(false);
        }
        let mut tx = self.catalog.begin().await?;
        let model = tx.lock_or_create_model(name).await?;
        tx.audit(actor, "model.create", Some(name), json!({})).await?;
        self.chunks.commit(tx, model).await?;
        Ok(true)
    }

    /// Whether a name is this registry's to answer for, even if no model has it.
    pub async fn claims(&self, name: &ModelName) -> Result<bool> {
        Ok(self.catalog.read().await?.claims_name(name).await?)
    }

    /// Some of the models that pass the filter and `visible`. A metric sorts them by their latest version's value.
    /// The second result is false if none has that value.
    pub async fn models(
        &self,
        filter: &Filter,
        sort: &Sort,
        visible: impl Fn(&ModelName) -> bool,
        skip: usize,
        limit: usize,
    ) -> Result<(Vec<Model>, bool)> {
        let mut conn = self.catalog.read().await?;
        let mut found = conn.model_entries(filter, sort.metric()).await?;
        found.retain(|entry| visible(&entry.name));
        match sort.field.as_str() {
            "name" => {}
            "updated_at" => found.sort_by_key(|entry| entry.updated_at),
            _ if sort.metric().is_some() => {
                found.sort_by(|a, b| a.value.unwrap_or_default().total_cmp(&b.value.unwrap_or_default()))
            }
            other => {
                return Err(Error::Invalid(format!(
                    "models cannot be sorted by `{other}`; use `name`, `updated_at` or `metric.NAME`"
                )));
            }
        }
        if sort.descending {
            found.reverse();
        }
        found.sort_by_key(|entry| entry.value.is_none());
        let is_ranked = sort.metric().is_none() || found.iter().any(|entry| entry.value.is_some());
        let ids: Vec<_> = found.into_iter().skip(skip).take(limit).map(|entry| entry.id).collect();
        Ok((conn.models(&ids).await?, is_ranked))
    }

    pub async fn versions(
        &self,
        model: &ModelName,
        filter: &Filter,
        sort: &Sort,
        cursor: Option<i64>,
        limit: u64,
    ) -> Result<Vec<Version>> {
        if sort.metric().is_none() && !matches!(sort.field.as_str(), "version" | "step") {
            return Err(Error::Invalid(format!(
                "versions cannot be sorted by `{}`; use `version`, `step` or `metric.NAME`",
                sort.field
            )));
        }
        let mut conn = self.catalog.read().await?;
        let id = find_model(&mut conn, model).await?;
        Ok(conn.list_versions(id, filter, sort, cursor, limit).await?)
    }

    pub async fn patch_model(&self, name: &ModelName, patch: ModelPatch, actor: &str) -> Result<Model> {
        if let Some(Some(retention)) = &patch.retention
            && ((retention.keep_last == 0 && retention.keep_best == 0)
                || (retention.keep_best > 0) != retention.metric.is_some())
        {
            return Err(Error::Invalid(
                "`retention` needs `keep_last`, or `keep_best` with its `metric`, or both; each counts from 1".into(),
            ));
        }
        let (mut tx, model) = lock(&self.catalog, name).await?;
        let mut settings = tx.settings(model.id).await?;
        settings.description = patch.description.unwrap_or(settings.description);
        settings.retention = patch.retention.unwrap_or(settings.retention);
        for (metric, goal) in patch.goals {
            settings.goals.remove(&metric);
            settings.goals.extend(goal.map(|goal| (metric, goal)));
        }
        tx.set_settings(model.id, &settings).await?;
        tx.audit(actor, "model.update", Some(name), json!(settings)).await?;
        self.chunks.commit(tx, model).await?;
        self.model(name).await
    }

    pub async fn patch_version(&self, at: &VersionRef, patch: VersionPatch, actor: &str) -> Result<Version> {
        let (mut tx, model) = lock(&self.catalog, &at.model).await?;
        let mut version = find_version(&mut tx, at).await?;
        let id = version.ids.version;
        version.description = patch.description.unwrap_or(version.description);
        tx.update_version(&version).await?;
        for (name, value) in &patch.tags {
            tx.set_tag(id, name, value.as_deref()).await?;
        }
        for (name, value) in &patch.metrics {
            match value {
                Some(value) => tx.set_metric(id, name.as_str(), *value, true).await?,
                None => {
                    tx.unset_metric(id, name).await?;
                    metrics::refresh_last(&mut tx, id, name.as_str()).await?;
                }
            }
        }
        let detail = json!({"version": version.version, "tags": patch.tags, "metrics": patch.metrics});
        tx.audit(actor, "version.update", Some(&at.model), detail).await?;
        let version = tx.version_by_id(id).await?;
        self.chunks.commit(tx, model).await?;
        Ok(version)
    }

    pub async fn delete_version(&self, at: &VersionRef, actor: &str) -> Result<()> {
        // Refused whole while the bucket is away, because only a tombstone there makes it final.
        self.chunks.head().await?;
        let (mut tx, model) = lock(&self.catalog, &at.model).await?;
        let version = find_version(&mut tx, at).await?;
        if !version.aliases.is_empty() {
            return Err(PromoteError::Aliased(version.aliases).into());
        } else if let Some(job) = tx.job_needing(&at.model, Some(version.version)).await? {
            return Err(DeriveError::Pinned(job).into());
        }
        tx.delete_version(version.ids.version).await?;
        tx.audit(actor, "version.delete", Some(&at.model), json!({"version": version.version})).await?;
        Ok(self.chunks.commit_durably(tx, model).await?)
    }

    pub async fn delete_model(&self, name: &ModelName, actor: &str) -> Result<()> {
        self.chunks.head().await?;
        let (mut tx, model) = lock(&self.catalog, name).await?;
        let found = tx.models(&[model.id]).await?.pop().ok_or_else(|| LookupError::NoModel(name.clone()))?;
        if !found.aliases.is_empty() {
            return Err(PromoteError::Aliased(found.aliases.into_keys().collect()).into());
        } else if let Some(job) = tx.job_needing(name, None).await? {
            return Err(DeriveError::Pinned(job).into());
        }
        tx.delete_model(model.id).await?;
        tx.audit(actor, "model.delete", Some(name), json!({"versions": found.versions})).await?;
        Ok(self.chunks.commit_durably(tx, model).await?)
    }
}
