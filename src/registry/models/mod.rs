//! Finding and listing models and versions. `edit` changes them, and `delete` deletes and restores them.

mod delete;
mod edit;
mod metrics;

pub use edit::{EditError, ModelPatch, VersionPatch};
pub(super) use edit::{edit, replacing};
pub use metrics::Imported;
use serde_json::json;

use crate::catalog::Catalog;
use crate::chunks::ChunkStore;
use crate::records::{Filter, Model, ModelName, Sort, Version, VersionRef};
use crate::registry::{Caller, Error, LookupError, Result, find_model, find_revision, find_version};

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

    /// Of all models, in order.
    pub async fn names(&self) -> Result<Vec<ModelName>> {
        Ok(self.catalog.read().await?.model_names().await?)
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
        let mut found = conn.model_entries(filter, sort).await?;
        found.retain(|entry| visible(&entry.name));
        match sort.field.as_str() {
            "name" => {}
            "updated_at" => found.sort_by_key(|entry| entry.updated_at),
            field if sort.metric().is_some() || matches!(field, "stored_bytes" | "logical_bytes") => {
                found.sort_by(|a, b| a.value.unwrap_or_default().total_cmp(&b.value.unwrap_or_default()))
            }
            other => {
                return Err(Error::Invalid(format!(
                    "models cannot be sorted by `{other}`; use `name`, `updated_at`, `stored_bytes`, `logical_bytes` or `metric.NAME`"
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
        let restorable = if filter.deleted { conn.restorable_model(model).await? } else { None };
        let id = match restorable {
            Some(id) => id,
            None => find_model(&mut conn, model).await?,
        };
        Ok(conn.list_versions(id, filter, sort, cursor, limit).await?)
    }

    /// Of all the models that the caller reaches, from the one that was added last. It starts before a row's id.
    pub async fn find_versions(
        &self,
        caller: &Caller,
        filter: &Filter,
        before: i64,
        limit: u64,
    ) -> Result<Vec<Version>> {
        let mut conn = self.catalog.read().await?;
        let reach = caller.models(&mut conn).await?;
        Ok(conn.find_versions(&reach, filter, before, limit).await?)
    }
}
