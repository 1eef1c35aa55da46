//! Models and their settings.

use std::collections::BTreeMap;

use sqlx::Result;

use super::sql::{BATCH, Conn, json, parsed, real, sql};
use crate::records::{Filter, Model, ModelId, ModelName, ModelSettings, Time, Totals};
use crate::tensor::Real;

type ModelRow = (i64, String, i64, String, Option<i64>, i64, Option<i64>, i64, i64);

impl Conn {
    pub async fn model_id(&mut self, name: &ModelName) -> Result<Option<ModelId>> {
        let found: Option<(i64,)> =
            self.optional(sql!("SELECT id FROM models WHERE name = ? AND deleted = 0", name.as_str())).await?;
        Ok(found.map(|(id,)| id))
    }

    /// Locks a model until the transaction ends, and gives its id and the next ticket.
    pub async fn lock_model(&mut self, name: &ModelName) -> Result<Option<(ModelId, i64)>> {
        self.optional(sql!(
            "UPDATE models SET ticket = ticket + 1 WHERE name = ? AND deleted = 0 RETURNING id, ticket",
            name.as_str()
        ))
        .await
    }

    pub async fn lock_or_create_model(&mut self, name: &ModelName) -> Result<(ModelId, i64)> {
        let upsert = sql!(
            "INSERT INTO models (name, created_at) VALUES (?, ?)
             ON CONFLICT (name) DO UPDATE SET ticket = models.ticket + 1, deleted = 0,
                 created_at = CASE WHEN models.deleted = 1 THEN excluded.created_at ELSE models.created_at END
             RETURNING id, ticket",
            name.as_str(),
            Time::now(),
        );
        self.one(upsert).await
    }

    pub async fn delete_model(&mut self, model: ModelId) -> Result<()> {
        for statement in [
            "DELETE FROM versions WHERE model_id = ?",
            "DELETE FROM alias_moves WHERE model_id = ?",
            "DELETE FROM gates WHERE model_id = ?",
            "DELETE FROM replays WHERE model_id = ?",
            "UPDATE models SET deleted = 1, settings = '{}' WHERE id = ?",
        ] {
            self.run(sql!(statement, model)).await?;
        }
        Ok(())
    }

    pub async fn settings(&mut self, model: ModelId) -> Result<ModelSettings> {
        parsed(&self.one::<(String,)>(sql!("SELECT settings FROM models WHERE id = ?", model)).await?.0)
    }

    pub async fn set_settings(&mut self, model: ModelId, settings: &ModelSettings) -> Result<()> {
        self.run(sql!("UPDATE models SET settings = ? WHERE id = ?", json(settings), model)).await.map(drop)
    }

    /// In name order, the models that have a version which passes the filter. Each comes with when it was last
    /// published to, and its latest version's value of `metric`.
    pub async fn model_names(
        &mut self,
        filter: &Filter,
        metric: Option<&str>,
    ) -> Result<Vec<(ModelId, ModelName, Time, Option<Real>)>> {
        let mut select = sql!(
            "SELECT m.id, m.name,
                 COALESCE((SELECT v.created_at FROM versions v WHERE v.model_id = m.id ORDER BY v.number DESC LIMIT 1), m.created_at),
                 (SELECT x.value FROM metrics x WHERE x.name = ? AND x.version_id =
                     (SELECT v.id FROM versions v WHERE v.model_id = m.id AND v.status = 'ready' ORDER BY v.number DESC LIMIT 1))
             FROM models m WHERE m.deleted = 0",
            metric,
        );
        if !filter.is_empty() {
            select = select
                .then(sql!("AND EXISTS (SELECT 1 FROM versions v WHERE v.model_id = m.id"))
                .then(filter.sql())
                .then(sql!(")"));
        }
        let rows: Vec<(i64, String, i64, Option<f64>)> = self.all(select.then(sql!("ORDER BY m.name"))).await?;
        Ok(rows
            .into_iter()
            .map(|(id, name, at, value)| (id, ModelName(name), Time(at), value.map(|_| real(value))))
            .collect())
    }

    /// Models, in the order given.
    pub async fn models(&mut self, ids: &[ModelId]) -> Result<Vec<Model>> {
        let mut models = BTreeMap::new();
        for batch in ids.chunks(BATCH) {
            let select = sql!(
                "SELECT m.id, m.name, m.created_at, m.settings, MAX(v.created_at), COUNT(v.id),
                     MAX(CASE WHEN v.status = 'ready' THEN v.number END),
                     CAST(COALESCE(SUM(v.logical_bytes), 0) AS BIGINT), CAST(COALESCE(SUM(v.stored_bytes), 0) AS BIGINT)
                 FROM models m LEFT JOIN versions v ON v.model_id = m.id WHERE m.id IN"
            );
            for row in self.all::<ModelRow>(select.list(batch.iter().copied()).then(sql!("GROUP BY m.id"))).await? {
                let (id, name, created_at, settings, updated_at, versions, latest, logical, stored) = row;
                let model = Model {
                    name: ModelName(name),
                    created_at: Time(created_at),
                    updated_at: Time(updated_at.unwrap_or(created_at)),
                    versions: versions as u64,
                    latest,
                    aliases: BTreeMap::new(),
                    logical_bytes: logical as u64,
                    stored_bytes: stored as u64,
                    settings: parsed(&settings)?,
                };
                models.insert(id, model);
            }
            let aliases = sql!(
                "SELECT a.model_id, a.name, v.number FROM aliases a JOIN versions v ON v.id = a.version_id WHERE a.model_id IN"
            );
            for (id, alias, number) in self.all::<(i64, String, i64)>(aliases.list(batch.iter().copied())).await? {
                models.entry(id).and_modify(|model| model.aliases.extend([(alias, number)]));
            }
        }
        Ok(ids.iter().filter_map(|id| models.remove(id)).collect())
    }

    pub async fn totals(&mut self) -> Result<Totals> {
        let select = sql!(
            "SELECT (SELECT COUNT(*) FROM models WHERE deleted = 0), (SELECT COUNT(*) FROM versions),
                 (SELECT CAST(COALESCE(SUM(logical_bytes), 0) AS BIGINT) FROM versions),
                 (SELECT CAST(COALESCE(SUM(size), 0) AS BIGINT) FROM packs),
                 (SELECT CAST(COALESCE(SUM(size), 0) AS BIGINT) FROM trash),
                 (SELECT COUNT(*) FROM packs), (SELECT COUNT(*) FROM chunks), (SELECT COUNT(*) FROM chunks WHERE damaged = 1),
                 (SELECT COUNT(*) FROM cast_jobs WHERE source_id IS NOT NULL)"
        );
        let (models, versions, logical_bytes, stored_bytes, trash_bytes, packs, chunks, damaged_chunks, active_jobs) =
            self.one(select).await?;
        Ok(Totals {
            models,
            versions,
            logical_bytes,
            stored_bytes,
            trash_bytes,
            packs,
            chunks,
            damaged_chunks,
            active_jobs,
        })
    }
}
