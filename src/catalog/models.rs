//! Models and their settings.

use std::collections::BTreeMap;

use sqlx::FromRow;

use super::columns::{from_row, json};
use super::sql::{BATCH, sql};
use super::{Conn, Result};
use crate::records::{
    DraftKey, Filter, Model, ModelId, ModelName, ModelSettings, Sort, Time, Topic, Totals, VersionId,
};

/// A model whose lock a transaction has, with that transaction's place in the model's order of requests.
#[derive(Clone, Copy, FromRow)]
pub struct Locked {
    pub id: ModelId,
    pub ticket: i64,
}

/// Enough of a model to sort it by.
#[derive(FromRow)]
pub struct ModelEntry {
    pub id: ModelId,
    pub name: ModelName,
    pub updated_at: Time,
    /// The size, or its latest version's value of the metric, that it is sorted by.
    pub value: Option<f64>,
}

#[derive(FromRow)]
struct ModelRow {
    id: ModelId,
    name: ModelName,
    created_at: Time,
    settings: ModelSettings,
    updated_at: Option<Time>,
    versions: i64,
    latest: Option<i64>,
    logical_bytes: i64,
    stored_bytes: i64,
}

#[derive(FromRow)]
struct AliasRow {
    model_id: ModelId,
    name: String,
    number: i64,
}

const BACKLOG: &str = "(SELECT COUNT(*) FROM unrecorded)
    + (SELECT COUNT(*) FROM packs WHERE indexed = 'missing' AND writer_id IS NULL)
    + (SELECT COUNT(*) FROM manifests WHERE holder_id NOT IN (SELECT id FROM holders WHERE damaged = 1))";

from_row!(Totals {
    models,
    versions,
    logical_bytes,
    stored_bytes,
    trash_bytes,
    packs,
    chunks,
    damaged_chunks,
    active_jobs,
    unrecorded,
    database_behind
});

impl Conn {
    pub async fn model_id(&mut self, name: &ModelName) -> Result<Option<ModelId>> {
        self.optional_value(sql!("SELECT id FROM models WHERE name = ? AND deleted = 0", name)).await
    }

    pub async fn model_names(&mut self) -> Result<Vec<ModelName>> {
        self.column(sql!("SELECT name FROM models WHERE deleted = 0 ORDER BY name")).await
    }

    /// Whether a model here has, or once had, this name or its owner, in any case.
    pub async fn claims_name(&mut self, name: &ModelName) -> Result<bool> {
        let owner = format!("{}/", name.owner().unwrap_or_default().to_lowercase());
        let select = "SELECT EXISTS (SELECT 1 FROM models WHERE name = ?) OR EXISTS (
            SELECT 1 FROM models WHERE lower(name) = ? OR lower(substr(name, 1, CAST(? AS INTEGER))) = ?)";
        self.value(sql!(select, name, name.as_str().to_lowercase().as_str(), owner.len() as u64, owner.as_str())).await
    }

    /// Locks a model until the transaction ends.
    pub async fn lock_model(&mut self, name: &ModelName) -> Result<Option<Locked>> {
        self.optional(sql!(
            "UPDATE models SET ticket = ticket + 1 WHERE name = ? AND deleted = 0 RETURNING id, ticket",
            name
        ))
        .await
    }

    /// Locks a model, even a deleted one.
    pub async fn lock_model_by_id(&mut self, model: ModelId) -> Result<(Locked, ModelName)> {
        let locked =
            self.one(sql!("UPDATE models SET ticket = ticket + 1 WHERE id = ? RETURNING id, ticket", model)).await?;
        Ok((locked, self.value(sql!("SELECT name FROM models WHERE id = ?", model)).await?))
    }

    pub async fn lock_or_create_model(&mut self, name: &ModelName) -> Result<Locked> {
        if let Some(model) = self.lock_model(name).await? {
            return Ok(model);
        }
        let upsert = sql!(
            "INSERT INTO models (name, created_at) VALUES (?, ?)
             ON CONFLICT (name) DO UPDATE SET ticket = models.ticket + 1, deleted = 0,
                 created_at = CASE WHEN models.deleted = 1 THEN excluded.created_at ELSE models.created_at END
             RETURNING id, ticket",
            name,
            Time::now(),
        );
        let model: Locked = self.one(upsert).await?;
        // A model that is new only to a database that is behind must not replace the settings in the bucket.
        if !self.instance().await?.behind {
            self.mark_topic(model.id, &Topic::Model).await?;
        }
        Ok(model)
    }

    /// Returns its versions, which can be restored. Its settings, gates and history cannot.
    pub async fn delete_model(&mut self, model: ModelId, actor: &str) -> Result<Vec<VersionId>> {
        let topics = "SELECT m.id, t.topic, m.ticket FROM models m, (
                SELECT 'model' AS topic
                UNION SELECT 'gate-' || alias FROM gates WHERE model_id = ?
                UNION SELECT 'alias-' || name FROM alias_moves WHERE model_id = ?) t
            WHERE m.id = ?";
        self.mark_unrecorded(sql!(topics, model, model, model)).await?;
        self.add_deletion_events(model, actor).await?;
        let versions = self.column(sql!("SELECT id FROM live_versions WHERE model_id = ?", model)).await?;
        self.delete_versions(&versions).await?;
        let waiting = "DELETE FROM drafts WHERE key = ? AND model = (SELECT name FROM models WHERE id = ?)";
        self.run(sql!(waiting, &DraftKey::waiting(), model)).await?;
        for statement in [
            "DELETE FROM alias_moves WHERE model_id = ?",
            "DELETE FROM gates WHERE model_id = ?",
            "DELETE FROM replays WHERE model_id = ?",
            "UPDATE models SET deleted = 1, settings = '{}' WHERE id = ?",
        ] {
            self.run(sql!(statement, model)).await?;
        }
        Ok(versions)
    }

    pub async fn settings(&mut self, model: ModelId) -> Result<ModelSettings> {
        self.value(sql!("SELECT settings FROM models WHERE id = ?", model)).await
    }

    pub async fn set_settings(&mut self, model: ModelId, settings: &ModelSettings) -> Result<()> {
        self.run(sql!("UPDATE models SET settings = ? WHERE id = ?", json(settings), model)).await?;
        self.mark_topic(model, &Topic::Model).await
    }

    pub async fn models_with_retention(&mut self) -> Result<Vec<ModelName>> {
        self.column(sql!(r#"SELECT name FROM models WHERE deleted = 0 AND settings LIKE '%"retention":{%'"#)).await
    }

    /// In name order, the models that have a version which passes the filter.
    pub async fn model_entries(&mut self, filter: &Filter, sort: &Sort) -> Result<Vec<ModelEntry>> {
        let size = |column| {
            let rest = "), 0) AS DOUBLE PRECISION) FROM live_versions WHERE model_id = m.id";
            sql!("SELECT CAST(COALESCE(SUM(").then(sql!(column)).then(sql!(rest))
        };
        let value = match sort.field.as_str() {
            "stored_bytes" => size("stored_bytes"),
            "logical_bytes" => size("logical_bytes"),
            _ => sql!(
                "SELECT x.value FROM metrics x WHERE x.name = ? AND x.version_id =
                     (SELECT v.id FROM live_versions v WHERE v.model_id = m.id AND v.status = 'ready'
                      ORDER BY v.number DESC LIMIT 1)",
                sort.metric()
            ),
        };
        let columns = "SELECT m.id, m.name,
            COALESCE((SELECT v.created_at FROM live_versions v WHERE v.model_id = m.id ORDER BY v.number DESC LIMIT 1),
                m.created_at) AS updated_at, (";
        let mut select = sql!(columns).then(value).then(sql!(") AS value FROM models m WHERE m.deleted = 0"));
        if *filter != Filter::default() {
            select = select
                .then(sql!("AND EXISTS (SELECT 1 FROM versions v WHERE v.model_id = m.id"))
                .then(filter.sql())
                .then(sql!(")"));
        }
        self.all(select.then(sql!("ORDER BY m.name"))).await
    }

    /// Models, in the order given.
    pub async fn models(&mut self, ids: &[ModelId]) -> Result<Vec<Model>> {
        let mut models = BTreeMap::new();
        for batch in ids.chunks(BATCH) {
            let select = sql!(
                "SELECT m.id, m.name, m.created_at, m.settings, MAX(v.created_at) AS updated_at,
                     COUNT(v.id) AS versions, MAX(CASE WHEN v.status = 'ready' THEN v.number END) AS latest,
                     CAST(COALESCE(SUM(v.logical_bytes), 0) AS BIGINT) AS logical_bytes,
                     CAST(COALESCE(SUM(v.stored_bytes), 0) AS BIGINT) AS stored_bytes
                 FROM models m LEFT JOIN versions v ON v.model_id = m.id AND v.deleted_at IS NULL WHERE m.id IN"
            );
            for row in self.all::<ModelRow>(select.list(batch.iter().copied()).then(sql!("GROUP BY m.id"))).await? {
                let model = Model {
                    name: row.name,
                    created_at: row.created_at,
                    updated_at: row.updated_at.unwrap_or(row.created_at),
                    versions: row.versions as u64,
                    latest: row.latest,
                    aliases: BTreeMap::new(),
                    logical_bytes: row.logical_bytes as u64,
                    stored_bytes: row.stored_bytes as u64,
                    settings: row.settings,
                };
                models.insert(row.id, model);
            }
            let aliases = sql!(
                "SELECT a.model_id, a.name, v.number FROM aliases a JOIN versions v ON v.id = a.version_id
                 WHERE a.model_id IN"
            );
            for row in self.all::<AliasRow>(aliases.list(batch.iter().copied())).await? {
                models.entry(row.model_id).and_modify(|model| model.aliases.extend([(row.name, row.number)]));
            }
        }
        Ok(ids.iter().filter_map(|id| models.remove(id)).collect())
    }

    pub async fn totals(&mut self) -> Result<Totals> {
        let select = sql!(
            "SELECT (SELECT COUNT(*) FROM models WHERE deleted = 0) AS models,
                 (SELECT COUNT(*) FROM live_versions) AS versions,
                 (SELECT CAST(COALESCE(SUM(logical_bytes), 0) AS BIGINT) FROM live_versions) AS logical_bytes,
                 (SELECT CAST(COALESCE(SUM(size), 0) AS BIGINT) FROM packs) AS stored_bytes,
                 (SELECT CAST(COALESCE(SUM(size), 0) AS BIGINT) FROM trash) AS trash_bytes,
                 (SELECT COUNT(*) FROM packs) AS packs,
                 (SELECT COUNT(*) FROM chunks) AS chunks,
                 (SELECT COUNT(*) FROM chunks WHERE damaged = 1) AS damaged_chunks,
                 (SELECT COUNT(*) FROM cast_jobs WHERE source_id IS NOT NULL) AS active_jobs,
                 (SELECT behind = 1 FROM instance) AS database_behind,"
        );
        self.one(select.then(sql!(BACKLOG)).then(sql!("AS unrecorded"))).await
    }

    /// How many things the bucket lacks.
    pub async fn backlog(&mut self) -> Result<i64> {
        self.value(sql!("SELECT").then(sql!(BACKLOG))).await
    }
}
