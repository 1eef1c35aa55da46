//! Versions and their tags.

use std::collections::{BTreeMap, HashMap};

use sqlx::FromRow;

use super::columns::json;
use super::sql::{Sql, sql};
use super::{Conn, Result};
use crate::records::{
    Digest, HolderId, Label, ModelId, ModelName, Reference, Status, Summary, Time, Version, VersionId, VersionIds,
    VersionRef,
};
use crate::tensor::Real;

pub struct NewVersion<'a> {
    pub model: ModelId,
    pub status: Status,
    pub fingerprint: Digest,
    pub source: HolderId,
    pub summary: &'a Summary,
    pub parent: Option<String>,
    pub stored_bytes: u64,
}

#[derive(FromRow)]
struct VersionRow {
    id: VersionId,
    model_id: ModelId,
    model: ModelName,
    number: i64,
    status: Status,
    created_at: Time,
    source_id: HolderId,
    weights_id: HolderId,
    summary: Summary,
    step: Option<i64>,
    description: Option<String>,
    parent: Option<String>,
    stored_bytes: i64,
    locked: bool,
    deleted_at: Option<Time>,
}

impl From<VersionRow> for Version {
    fn from(row: VersionRow) -> Self {
        Self {
            model: row.model,
            version: row.number,
            status: row.status,
            created_at: row.created_at,
            summary: row.summary,
            step: row.step,
            description: row.description,
            metrics: BTreeMap::new(),
            tags: BTreeMap::new(),
            aliases: Vec::new(),
            parent: row.parent,
            stored_bytes: row.stored_bytes as u64,
            locked: row.locked,
            deleted_at: row.deleted_at,
            job: None,
            ids: VersionIds { version: row.id, model: row.model_id, source: row.source_id, weights: row.weights_id },
        }
    }
}

/// A metric with its number, a tag with its text, or an alias.
#[derive(FromRow)]
struct LabelRow {
    version_id: VersionId,
    kind: String,
    name: String,
    text: Option<String>,
    number: Real,
}

impl Conn {
    pub async fn version(&mut self, at: &VersionRef) -> Result<Option<Version>> {
        let condition = sql!("m.name = ? AND v.deleted_at IS NULL AND", &at.model).then(match &at.reference {
            Reference::Number(number) => sql!("v.number = ?", *number),
            Reference::Alias(alias) => sql!("v.id = (SELECT version_id FROM aliases WHERE model_id = m.id AND name = ?)", alias),
            Reference::Latest => sql!(
                "v.id = (SELECT id FROM live_versions WHERE model_id = m.id AND status = 'ready' ORDER BY number DESC LIMIT 1)"
            ),
        });
        Ok(self.versions_where(condition).await?.pop())
    }

    /// Even a deleted one.
    pub async fn version_by_id(&mut self, id: VersionId) -> Result<Version> {
        Ok(self.versions_where(sql!("v.id = ?", id)).await?.pop().ok_or(sqlx::Error::RowNotFound)?)
    }

    pub async fn version_if_present(&mut self, id: VersionId) -> Result<Option<Version>> {
        Ok(self.versions_where(sql!("v.id = ? AND v.deleted_at IS NULL", id)).await?.pop())
    }

    /// Of any version that has not been purged.
    pub async fn version_id(&mut self, model: ModelId, number: i64) -> Result<Option<VersionId>> {
        self.optional_value(sql!("SELECT id FROM versions WHERE model_id = ? AND number = ?", model, number)).await
    }

    /// A model's newest version, if it has not failed and has this fingerprint. A database that is behind cannot tell.
    pub async fn retried_version(&mut self, model: ModelId, fingerprint: Digest) -> Result<Option<Version>> {
        let condition = sql!(
            "v.id = (SELECT id FROM live_versions WHERE model_id = ? ORDER BY number DESC LIMIT 1)
                 AND v.fingerprint = ? AND v.status <> 'failed' AND (SELECT behind FROM instance) = 0",
            model,
            fingerprint,
        );
        Ok(self.versions_where(condition).await?.pop())
    }

    /// The versions that a publish with this fingerprint should examine: the model's newest such one, and any that is
    /// marked damaged.
    pub async fn versions_to_examine(&mut self, model: Option<ModelId>, fingerprint: Digest) -> Result<Vec<VersionId>> {
        let select = sql!(
            "SELECT id FROM versions WHERE model_id = ?
                 AND number = (SELECT MAX(number) FROM live_versions WHERE model_id = ? AND fingerprint = ?)
             UNION SELECT id FROM versions WHERE fingerprint = ? AND source_id IN (
                 SELECT id FROM holders WHERE damaged = 1)
             UNION SELECT id FROM versions WHERE fingerprint = ? AND id IN (
                 SELECT version_id FROM casts WHERE holder_id IN (SELECT id FROM holders WHERE damaged = 1))",
            model,
            model,
            fingerprint,
            fingerprint,
            fingerprint,
        );
        self.column(select).await
    }

    /// Deleted ones too, unless the condition leaves them out.
    pub(super) async fn versions_where(&mut self, condition: Sql) -> Result<Vec<Version>> {
        let select = sql!(
            "SELECT v.id, v.model_id, m.name AS model, v.number, v.status, v.created_at, v.source_id, v.weights_id,
                 v.summary, v.step, v.description, v.parent, v.stored_bytes, v.locked = 1 AS locked, v.deleted_at
             FROM versions v JOIN models m ON m.id = v.model_id WHERE"
        );
        let rows: Vec<VersionRow> = self.all(select.then(condition)).await?;
        let mut versions: HashMap<VersionId, Version> = rows.into_iter().map(|row| (row.id, row.into())).collect();
        if versions.is_empty() {
            return Ok(Vec::new());
        }
        let of_these = |select| sql!(select).then(sql!("WHERE version_id IN")).list(versions.keys().copied());
        let metrics =
            "SELECT version_id, 'metric' AS kind, name, CAST(NULL AS TEXT) AS text, value AS number FROM metrics";
        let labels = of_these(metrics)
            .then(of_these("UNION ALL SELECT version_id, 'tag', name, value, NULL FROM tags"))
            .then(of_these("UNION ALL SELECT version_id, 'alias', name, NULL, NULL FROM aliases"));
        for label in self.all::<LabelRow>(labels).await? {
            versions.entry(label.version_id).and_modify(|version| match label.kind.as_str() {
                "metric" => version.metrics.extend([(label.name, label.number)]),
                "tag" => version.tags.extend([(label.name, label.text.unwrap_or_default())]),
                _ => version.aliases.push(label.name),
            });
        }
        versions.values_mut().for_each(|version| version.aliases.sort());
        Ok(versions.into_values().collect())
    }

    pub async fn insert_version(&mut self, new: NewVersion<'_>) -> Result<VersionId> {
        let number: i64 = self
            .value(sql!(
                "UPDATE models SET last_version = last_version + 1 WHERE id = ? RETURNING last_version",
                new.model
            ))
            .await?;
        let insert = sql!(
            "INSERT INTO versions (model_id, number, status, created_at, fingerprint, source_id, weights_id, summary, parent,
                 logical_bytes, stored_bytes)
             VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?) RETURNING id",
            new.model,
            number,
            new.status.name(),
            Time::now(),
            new.fingerprint,
            new.source,
            new.source,
            json(new.summary),
            new.parent,
            new.summary.files.iter().map(|file| file.size).sum::<u64>(),
            new.stored_bytes,
        );
        let id = self.value(insert).await?;
        self.run(sql!("UPDATE holders SET examined = 1 WHERE id = ?", new.source)).await?;
        self.add_sources(id, new.summary).await?;
        self.mark_version(id).await?;
        Ok(id)
    }

    /// Writes back everything but the tags, metrics and aliases.
    pub async fn update_version(&mut self, version: &Version) -> Result<()> {
        let VersionIds { version: id, source, weights, .. } = version.ids;
        self.unexamine_holders(sql!("id = ? AND (source_id <> ? OR weights_id <> ?)", id, source, weights)).await?;
        let update = sql!(
            "UPDATE versions SET status = ?, source_id = ?, weights_id = ?, summary = ?, step = ?, description = ?,
                 stored_bytes = ?, locked = ?
             WHERE id = ?",
            version.status.name(),
            source,
            weights,
            json(&version.summary),
            version.step,
            version.description.as_deref(),
            version.stored_bytes,
            version.locked,
            id,
        );
        self.run(update).await?;
        self.mark_version(id).await
    }

    pub async fn set_tag(&mut self, version: VersionId, name: &Label, value: Option<&str>) -> Result<()> {
        let statement = match value {
            None => sql!("DELETE FROM tags WHERE version_id = ? AND name = ?", version, name),
            Some(value) => sql!(
                "INSERT INTO tags (version_id, name, value) VALUES (?, ?, ?) ON CONFLICT (version_id, name) DO UPDATE SET value = excluded.value",
                version,
                name,
                value,
            ),
        };
        self.run(statement).await?;
        self.mark_version(version).await
    }

    pub(super) async fn add_sources(&mut self, version: VersionId, summary: &Summary) -> Result<()> {
        for source in summary.sources() {
            let insert = "INSERT INTO sources (version_id, source) VALUES (?, ?) ON CONFLICT DO NOTHING";
            self.run(sql!(insert, version, source.to_string())).await?;
        }
        Ok(())
    }

    pub async fn stored_cast(&mut self, version: VersionId, recipe: Digest) -> Result<Option<HolderId>> {
        self.optional_value(sql!("SELECT holder_id FROM casts WHERE version_id = ? AND recipe = ?", version, recipe))
            .await
    }

    /// Replaces an earlier cast with this recipe, unless that one is the version's weights.
    pub async fn store_cast(&mut self, version: VersionId, recipe: Digest, holder: HolderId) -> Result<()> {
        self.mark_version(version).await?;
        self.unexamine_holders(sql!("id = ?", version)).await?;
        let upsert = sql!(
            "INSERT INTO casts (version_id, recipe, holder_id) VALUES (?, ?, ?)
             ON CONFLICT (version_id, recipe) DO UPDATE SET holder_id = excluded.holder_id
             WHERE casts.holder_id <> (SELECT weights_id FROM versions WHERE id = casts.version_id)",
            version,
            recipe,
            holder
        );
        self.run(upsert).await.map(drop)
    }

    pub async fn cast_holders(&mut self, version: VersionId) -> Result<Vec<HolderId>> {
        self.column(sql!("SELECT holder_id FROM casts WHERE version_id = ?", version)).await
    }

    pub async fn drop_cast(&mut self, version: VersionId, holder: HolderId) -> Result<()> {
        self.mark_version(version).await?;
        self.unexamine_holders(sql!("id = ?", version)).await?;
        self.run(sql!("DELETE FROM casts WHERE version_id = ? AND holder_id = ?", version, holder)).await.map(drop)
    }
}
