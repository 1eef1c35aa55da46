//! Listing, editing and deleting models and versions.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::json;
use utoipa::ToSchema;

use super::aliases::present;
use super::{Registry, find_version};
use crate::error::{Error, Result};
use crate::records::{Filter, Goal, Label, Model, ModelName, Retention, Sort, Version, VersionRef};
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

impl Registry {
    pub async fn model(&self, name: &ModelName) -> Result<Model> {
        let id = self.model_id(name).await?;
        self.catalog.read().await?.models(&[id]).await?.pop().ok_or_else(|| Error::NoModel(name.clone()))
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
        let mut found = conn.model_names(filter, sort.metric()).await?;
        found.retain(|(_, name, ..)| visible(name));
        match sort.field.as_str() {
            "name" => {}
            "updated_at" => found.sort_by_key(|(_, _, updated, _)| *updated),
            _ if sort.metric().is_some() => {
                found.sort_by(|a, b| a.3.unwrap_or_default().0.total_cmp(&b.3.unwrap_or_default().0))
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
        found.sort_by_key(|(.., value)| value.is_none());
        let is_ranked = sort.metric().is_none() || found.iter().any(|(.., value)| value.is_some());
        let ids: Vec<_> = found.into_iter().skip(skip).take(limit).map(|(id, ..)| id).collect();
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
        let id = self.model_id(model).await?;
        Ok(self.catalog.read().await?.list_versions(id, filter, sort, cursor, limit).await?)
    }

    pub async fn patch_model(&self, name: &ModelName, patch: ModelPatch, actor: &str) -> Result<Model> {
        if let Some(Some(retention)) = &patch.retention
            && ((retention.keep_last == 0 && retention.keep_best == 0)
                || (retention.keep_best > 0) != retention.metric.is_some())
        {
            return Err(Error::Invalid(
                "`retention` needs `keep_last`, or `keep_best` with its `metric`, or both".into(),
            ));
        }
        let (mut tx, id, _) = self.lock(name).await?;
        let mut settings = tx.settings(id).await?;
        settings.description = patch.description.unwrap_or(settings.description);
        settings.retention = patch.retention.unwrap_or(settings.retention);
        for (metric, goal) in patch.goals {
            settings.goals.remove(&metric);
            settings.goals.extend(goal.map(|goal| (metric, goal)));
        }
        tx.set_settings(id, &settings).await?;
        tx.audit(actor, "model.update", Some(name), json!(settings)).await?;
        tx.commit().await?;
        self.model(name).await
    }

    pub async fn patch_version(&self, at: &VersionRef, patch: VersionPatch, actor: &str) -> Result<Version> {
        let (mut tx, ..) = self.lock(&at.model).await?;
        let mut version = find_version(&mut tx, at).await?;
        let id = version.keys.id;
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
                    super::metrics::refresh_last(&mut tx, id, name.as_str()).await?;
                }
            }
        }
        let detail = json!({"version": version.version, "tags": patch.tags, "metrics": patch.metrics});
        tx.audit(actor, "version.update", Some(&at.model), detail).await?;
        let version = tx.version_by_id(id).await?;
        tx.commit().await?;
        Ok(version)
    }

    pub async fn delete_version(&self, at: &VersionRef, actor: &str) -> Result<()> {
        let (mut tx, model, _) = self.lock(&at.model).await?;
        let version = find_version(&mut tx, at).await?;
        if !version.aliases.is_empty() {
            return Err(Error::Aliased(version.aliases));
        } else if let Some(job) = tx.active_jobs(model).await?.iter().find(|job| job.version == version.version) {
            return Err(Error::Pinned(job.id));
        }
        tx.delete_version(version.keys.id).await?;
        tx.audit(actor, "version.delete", Some(&at.model), json!({"version": version.version})).await?;
        Ok(tx.commit().await?)
    }

    pub async fn delete_model(&self, name: &ModelName, actor: &str) -> Result<()> {
        let (mut tx, id, _) = self.lock(name).await?;
        let model = tx.models(&[id]).await?.pop().ok_or_else(|| Error::NoModel(name.clone()))?;
        if !model.aliases.is_empty() {
            return Err(Error::Aliased(model.aliases.into_keys().collect()));
        } else if let Some(job) = tx.active_jobs(id).await?.first() {
            return Err(Error::Pinned(job.id));
        }
        tx.delete_model(id).await?;
        tx.audit(actor, "model.delete", Some(name), json!({"versions": model.versions})).await?;
        Ok(tx.commit().await?)
    }
}
