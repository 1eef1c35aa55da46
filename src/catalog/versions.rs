//! Versions and their tags.

use std::collections::{BTreeMap, HashMap};

use sqlx::Result;

use super::sql::{BATCH, Conn, Sql, digest, json, parsed, real, sql};
use crate::records::{
    Digest, Filter, HolderId, Keys, Label, ModelId, ModelName, Reference, Sort, Status, Summary, Time, Version,
    VersionId, VersionRef,
};

pub struct NewVersion<'a> {
    pub model: ModelId,
    pub status: Status,
    pub fingerprint: Digest,
    pub source: HolderId,
    pub summary: &'a Summary,
    pub parent: Option<String>,
    pub stored_bytes: u64,
}

impl Filter {
    pub(super) fn is_empty(&self) -> bool {
        self.tags.is_empty() && self.at_least.is_empty() && self.at_most.is_empty() && self.status.is_none()
    }

    pub(super) fn sql(&self) -> Sql {
        let tags = self.tags.iter().map(|(name, value)| {
            sql!(
                "AND EXISTS (SELECT 1 FROM tags t WHERE t.version_id = v.id AND t.name = ? AND t.value = ?)",
                name.as_str(),
                value.as_str()
            )
        });
        let bounds =
            self.at_least.iter().map(|bound| (bound, ">= ?)")).chain(self.at_most.iter().map(|bound| (bound, "<= ?)")));
        let bounds = bounds.map(|((name, value), comparison)| {
            sql!(
                "AND EXISTS (SELECT 1 FROM metrics f WHERE f.version_id = v.id AND f.name = ? AND f.value",
                name.as_str()
            )
            .then(sql!(comparison, *value))
        });
        tags.chain(bounds)
            .chain(self.status.map(|status| sql!("AND v.status = ?", status.name())))
            .fold(sql!(""), Sql::then)
    }
}

type VersionRow =
    (i64, i64, String, i64, String, i64, i64, i64, String, Option<i64>, Option<String>, Option<String>, i64);

impl Conn {
    pub async fn version(&mut self, at: &VersionRef) -> Result<Option<Version>> {
        let condition = sql!("m.name = ? AND", at.model.as_str()).then(match &at.reference {
            Reference::Number(number) => sql!("v.number = ?", *number),
            Reference::Alias(alias) => sql!("v.id = (SELECT version_id FROM aliases WHERE model_id = m.id AND name = ?)", alias.as_str()),
            Reference::Latest => sql!(
                "v.id = (SELECT id FROM versions WHERE model_id = m.id AND status = 'ready' ORDER BY number DESC LIMIT 1)"
            ),
        });
        Ok(self.versions_where(condition).await?.pop())
    }

    pub async fn version_by_id(&mut self, id: VersionId) -> Result<Version> {
        self.version_if_present(id).await?.ok_or(sqlx::Error::RowNotFound)
    }

    pub async fn version_if_present(&mut self, id: VersionId) -> Result<Option<Version>> {
        Ok(self.versions_where(sql!("v.id = ?", id)).await?.pop())
    }

    /// A model's newest version, if it has not failed and has this fingerprint.
    pub async fn retried_version(&mut self, model: ModelId, fingerprint: Digest) -> Result<Option<Version>> {
        let newest =
            sql!("SELECT id, fingerprint FROM versions WHERE model_id = ? ORDER BY number DESC LIMIT 1", model);
        match self.optional::<(i64, Vec<u8>)>(newest).await? {
            Some((id, found)) if digest(found.clone())? == fingerprint => {
                Ok(self.versions_where(sql!("v.id = ? AND v.status <> 'failed'", id)).await?.pop())
            }
            _ => Ok(None),
        }
    }

    /// A page of a model's versions. Sorted by number, it starts after the version `cursor`; otherwise `cursor` is
    /// how many to skip. Versions without the value come last.
    pub async fn list_versions(
        &mut self,
        model: ModelId,
        filter: &Filter,
        sort: &Sort,
        cursor: Option<i64>,
        limit: u64,
    ) -> Result<Vec<Version>> {
        let direction = sql!(if sort.descending { "DESC" } else { "ASC" });
        let from = match sort.metric() {
            Some(name) => {
                sql!("SELECT v.id FROM versions v LEFT JOIN metrics x ON x.version_id = v.id AND x.name = ?", name)
            }
            None => sql!("SELECT v.id FROM versions v"),
        };
        let select = from.then(sql!("WHERE v.model_id = ?", model)).then(filter.sql());
        let select = match (sort.field.as_str(), cursor) {
            ("version", None) => select.then(sql!("ORDER BY v.number")).then(direction).then(sql!("LIMIT ?", limit)),
            ("version", Some(last)) => {
                let after = sql!(if sort.descending { "AND v.number < ?" } else { "AND v.number > ?" }, last);
                select.then(after).then(sql!("ORDER BY v.number")).then(direction).then(sql!("LIMIT ?", limit))
            }
            (field, _) => {
                let order = sql!(if field == "step" { "ORDER BY v.step" } else { "ORDER BY x.value" }).then(direction);
                select.then(order).then(sql!("NULLS LAST, v.number LIMIT ? OFFSET ?", limit, cursor.unwrap_or(0)))
            }
        };
        let ids: Vec<VersionId> = self.all::<(i64,)>(select).await?.into_iter().map(|(id,)| id).collect();
        let mut found = HashMap::new();
        for batch in ids.chunks(BATCH) {
            let versions = self.versions_where(sql!("v.id IN").list(batch.iter().copied())).await?;
            found.extend(versions.into_iter().map(|version| (version.keys.id, version)));
        }
        Ok(ids.iter().filter_map(|id| found.remove(id)).collect())
    }

    async fn versions_where(&mut self, condition: Sql) -> Result<Vec<Version>> {
        let select = sql!(
            "SELECT v.id, v.model_id, m.name, v.number, v.status, v.created_at, v.source_id, v.weights_id, v.summary, v.step,
                 v.description, v.parent, v.stored_bytes
             FROM versions v JOIN models m ON m.id = v.model_id WHERE"
        );
        let mut versions = HashMap::new();
        for row in self.all::<VersionRow>(select.then(condition)).await? {
            let (
                id,
                model,
                name,
                version,
                status,
                created_at,
                source,
                weights,
                summary,
                step,
                description,
                parent,
                stored,
            ) = row;
            let version = Version {
                model: ModelName(name),
                version,
                status: parsed(&json(&status))?,
                created_at: Time(created_at),
                summary: parsed(&summary)?,
                step,
                description,
                metrics: BTreeMap::new(),
                tags: BTreeMap::new(),
                aliases: Vec::new(),
                parent,
                stored_bytes: stored as u64,
                job: None,
                keys: Keys { id, model, source, weights },
            };
            versions.insert(id, version);
        }
        if versions.is_empty() {
            return Ok(Vec::new());
        }
        let ids = || versions.keys().copied();
        let labels =
            (sql!("SELECT version_id, 'metric', name, CAST(NULL AS TEXT), value FROM metrics WHERE version_id IN")
                .list(ids()))
            .then(
                sql!("UNION ALL SELECT version_id, 'tag', name, value, NULL FROM tags WHERE version_id IN").list(ids()),
            )
            .then(
                sql!("UNION ALL SELECT version_id, 'alias', name, NULL, NULL FROM aliases WHERE version_id IN")
                    .list(ids()),
            );
        for (id, kind, name, text, number) in
            self.all::<(i64, String, String, Option<String>, Option<f64>)>(labels).await?
        {
            versions.entry(id).and_modify(|version| match kind.as_str() {
                "metric" => version.metrics.extend([(name, real(number))]),
                "tag" => drop(version.tags.insert(name, text.unwrap_or_default())),
                _ => version.aliases.push(name),
            });
        }
        versions.values_mut().for_each(|version| version.aliases.sort());
        Ok(versions.into_values().collect())
    }

    pub async fn insert_version(&mut self, new: NewVersion<'_>) -> Result<VersionId> {
        let number = self
            .number(sql!(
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
        self.number(insert).await
    }

    /// Writes back everything but the tags, metrics and aliases.
    pub async fn update_version(&mut self, version: &Version) -> Result<()> {
        let update = sql!(
            "UPDATE versions SET status = ?, source_id = ?, weights_id = ?, summary = ?, step = ?, description = ?, stored_bytes = ?
             WHERE id = ?",
            version.status.name(),
            version.keys.source,
            version.keys.weights,
            json(&version.summary),
            version.step,
            version.description.as_deref(),
            version.stored_bytes,
            version.keys.id,
        );
        self.run(update).await.map(drop)
    }

    pub async fn set_tag(&mut self, version: VersionId, name: &Label, value: Option<&str>) -> Result<()> {
        let statement = match value {
            None => sql!("DELETE FROM tags WHERE version_id = ? AND name = ?", version, name.as_str()),
            Some(value) => sql!(
                "INSERT INTO tags (version_id, name, value) VALUES (?, ?, ?) ON CONFLICT (version_id, name) DO UPDATE SET value = excluded.value",
                version,
                name.as_str(),
                value,
            ),
        };
        self.run(statement).await.map(drop)
    }

    pub async fn delete_version(&mut self, version: VersionId) -> Result<()> {
        self.run(sql!("DELETE FROM versions WHERE id = ?", version)).await.map(drop)
    }

    /// The holder of a version's stored cast.
    pub async fn stored_cast(&mut self, version: VersionId, recipe: Digest) -> Result<Option<HolderId>> {
        let found: Option<(i64,)> = self
            .optional(sql!("SELECT holder_id FROM casts WHERE version_id = ? AND recipe = ?", version, recipe))
            .await?;
        Ok(found.map(|(holder,)| holder))
    }

    /// Replaces an earlier cast with this recipe, unless that one is the version's weights.
    pub async fn store_cast(&mut self, version: VersionId, recipe: Digest, holder: HolderId) -> Result<()> {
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
        let rows = self.all(sql!("SELECT holder_id FROM casts WHERE version_id = ?", version)).await?;
        Ok(rows.into_iter().map(|(holder,)| holder).collect())
    }

    pub async fn drop_cast(&mut self, version: VersionId, holder: HolderId) -> Result<()> {
        self.run(sql!("DELETE FROM casts WHERE version_id = ? AND holder_id = ?", version, holder)).await.map(drop)
    }
}
