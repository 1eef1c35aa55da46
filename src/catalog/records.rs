//! The records that the bucket should have. A statement that changes a topic marks it as unrecorded in the same
//! transaction, and the mark goes only once a record of that state, or a later one, is durable.

use sqlx::FromRow;

use super::columns::from_row;
use super::sql::{Sql, sql};
use super::{Conn, Locked, ObjectKey, Result, StoredObject};
use crate::records::*;

/// The revision in the row that a purged version keeps, so that no record of it is ever taken for news.
const PURGED: i64 = i64::MAX;
/// How many of an alias's moves its record has.
const MOVES: i64 = 100;

from_row!(ModelRecord { created_at, deleted, last_version, settings });
from_row!(CastRecord { recipe, manifest });
from_row!(MetricRecord { name, value, was_set });
from_row!(MoveRecord { from_version, to_version, cause, moved_at; mover });

#[derive(FromRow)]
struct VersionExtras {
    fingerprint: Digest,
    source: Option<Digest>,
    weights: Option<Digest>,
    purpose: Option<Purpose>,
}

#[derive(FromRow)]
struct CurrentRecord {
    id: ModelId,
    name: ModelName,
    topic: Topic,
    revision: i64,
}

#[derive(FromRow)]
struct Superseded {
    topic: Topic,
    revision: i64,
}

impl Conn {
    /// Marks what `select` gives: a model's id, a topic and the model's ticket.
    pub(super) async fn mark_unrecorded(&mut self, select: Sql) -> Result<()> {
        let upsert = sql!("ON CONFLICT (model_id, topic) DO UPDATE SET ticket = excluded.ticket");
        self.run(sql!("INSERT INTO unrecorded (model_id, topic, ticket)").then(select).then(upsert)).await.map(drop)
    }

    pub async fn mark_topic(&mut self, model: ModelId, topic: &Topic) -> Result<()> {
        self.mark_unrecorded(sql!("SELECT id, ?, ticket FROM models WHERE id = ?", topic, model)).await
    }

    pub(super) async fn mark_version(&mut self, version: VersionId) -> Result<()> {
        self.mark_versions(sql!("id = ?", version)).await
    }

    pub(super) async fn mark_versions(&mut self, versions: Sql) -> Result<()> {
        let select = "SELECT model_id, 'version-' || number, (SELECT ticket FROM models WHERE id = model_id) FROM versions WHERE";
        self.mark_unrecorded(sql!(select).then(versions)).await
    }

    pub(super) async fn mark_log_page(&mut self, version: VersionId, page: i64) -> Result<()> {
        let select = "SELECT m.id, 'log-' || v.number || '-' || ?, m.ticket
            FROM versions v JOIN models m ON m.id = v.model_id WHERE v.id = ?";
        self.mark_unrecorded(sql!(select, page.to_string(), version)).await
    }

    /// Marks the versions that meet a condition, just before they are purged.
    pub(super) async fn mark_purged(&mut self, versions: Sql) -> Result<()> {
        self.mark_versions(versions.clone()).await?;
        let insert = "INSERT INTO records (model_id, topic, revision) SELECT model_id, 'version-' || number, ? FROM versions WHERE";
        self.run(sql!(insert, PURGED).then(versions.clone()).then(sql!("ON CONFLICT DO NOTHING"))).await?;
        self.unexamine_holders(versions).await
    }

    /// The record that counts on each topic whose state is recorded.
    pub async fn current_records(&mut self) -> Result<Vec<(ModelId, RecordKey)>> {
        let select = "SELECT m.id, m.name, r.topic, MAX(r.revision) AS revision FROM records r JOIN models m ON m.id = r.model_id
            WHERE NOT EXISTS (SELECT 1 FROM unrecorded u WHERE u.model_id = m.id AND u.topic = r.topic)
            GROUP BY m.id, m.name, r.topic HAVING MAX(r.revision) < ?";
        let key = |CurrentRecord { id, name, topic, revision }| {
            (id, RecordKey { model: name, topic, is_tombstone: false, revision })
        };
        Ok(self.all(sql!(select, PURGED)).await?.into_iter().map(key).collect())
    }

    pub async fn unrecorded_models(&mut self) -> Result<Vec<ModelId>> {
        self.column(sql!("SELECT DISTINCT model_id FROM unrecorded")).await
    }

    /// A model's topics that have changed under this ticket or a later one.
    pub async fn unrecorded(&mut self, model: ModelId, since: i64) -> Result<Vec<Topic>> {
        self.column(sql!("SELECT topic FROM unrecorded WHERE model_id = ? AND ticket >= ?", model, since)).await
    }

    /// The ticket of a topic's newest change, unless that is recorded.
    pub async fn unrecorded_ticket(&mut self, model: ModelId, topic: &Topic) -> Result<Option<i64>> {
        self.optional_value(sql!("SELECT ticket FROM unrecorded WHERE model_id = ? AND topic = ?", model, topic)).await
    }

    /// A topic as it stands. Nothing, if its version has been purged.
    pub async fn record(&mut self, model: ModelId, topic: &Topic) -> Result<Option<BucketRecord>> {
        Ok(match topic {
            Topic::Model => {
                let select =
                    "SELECT created_at, deleted = 1 AS deleted, last_version, settings FROM models WHERE id = ?";
                Some(BucketRecord::Model(self.one(sql!(select, model)).await?))
            }
            Topic::Version(number) => match self.version_id(model, *number).await? {
                Some(id) => Some(BucketRecord::Version(Box::new(self.version_record(id).await?))),
                None => None,
            },
            Topic::Log { version, page } => match self.version_id(model, *version).await? {
                Some(id) => Some(BucketRecord::Log(self.log_page(id, *page).await?)),
                None => None,
            },
            Topic::Gate(alias) => Some(BucketRecord::Gate(self.gate(model, alias).await?)),
            Topic::Alias(alias) => {
                let select = "SELECT * FROM (SELECT * FROM alias_moves WHERE model_id = ? AND name = ?
                    ORDER BY id DESC LIMIT ?) newest ORDER BY id";
                Some(BucketRecord::Alias(self.all(sql!(select, model, alias, MOVES)).await?))
            }
        })
    }

    async fn version_record(&mut self, id: VersionId) -> Result<VersionRecord> {
        let version = self.version_by_id(id).await?;
        let extras = "SELECT v.fingerprint,
                (SELECT manifest FROM holders WHERE id = v.source_id) AS source,
                (SELECT manifest FROM holders WHERE id = v.weights_id) AS weights,
                (SELECT purpose FROM cast_jobs WHERE version_id = v.id AND v.status = 'converting'
                 ORDER BY id LIMIT 1) AS purpose
            FROM versions v WHERE v.id = ?";
        let VersionExtras { fingerprint, source, weights, purpose } = self.one(sql!(extras, id)).await?;
        let casts = "SELECT c.recipe, h.manifest FROM casts c JOIN holders h ON h.id = c.holder_id
            WHERE c.version_id = ? AND h.manifest IS NOT NULL";
        let metrics = "SELECT name, value, was_set = 1 AS was_set FROM metrics WHERE version_id = ?";
        let deferred = "SELECT name AS alias, ticket, actor, override_reason FROM pending_aliases WHERE version_id = ?";
        Ok(VersionRecord {
            status: version.status,
            created_at: version.created_at,
            fingerprint,
            source,
            weights,
            casts: self.all(sql!(casts, id)).await?,
            summary: version.summary,
            step: version.step,
            description: version.description,
            parent: version.parent,
            stored_bytes: version.stored_bytes,
            tags: version.tags,
            metrics: self.all(sql!(metrics, id)).await?,
            purpose,
            deferred: self.all(sql!(deferred, id)).await?,
            locked: version.locked,
            deleted_at: version.deleted_at,
        })
    }

    /// Notes a record that is about to be written, or that has been found.
    pub async fn add_record(&mut self, model: ModelId, key: &RecordKey) -> Result<()> {
        let insert = "INSERT INTO records (model_id, topic, revision) VALUES (?, ?, ?) ON CONFLICT DO NOTHING";
        self.run(sql!(insert, model, &key.topic, key.revision)).await.map(drop)
    }

    /// Clears the marks from before the records of these topics were taken, under `model`'s ticket.
    pub async fn mark_recorded(&mut self, model: Locked, topics: &[Topic]) -> Result<()> {
        let delete =
            sql!("DELETE FROM unrecorded WHERE model_id = ? AND ticket < ? AND topic IN", model.id, model.ticket);
        self.run(delete.list(topics)).await.map(drop)
    }

    /// Moves the records that a durable one replaces to the trash. A tombstone replaces its version's log too.
    pub async fn supersede(&mut self, model: ModelId, key: &RecordKey) -> Result<()> {
        let replaced = match key.topic {
            Topic::Version(number) if key.is_tombstone => {
                sql!(
                    "(topic = ? OR (topic > ? AND topic < ?))",
                    &key.topic,
                    format!("log-{number}-"),
                    format!("log-{number}.")
                )
            }
            _ => sql!("topic = ? AND revision < ?", &key.topic, key.revision),
        };
        let delete = sql!("DELETE FROM records WHERE model_id = ? AND revision < ? AND", model, PURGED).then(replaced);
        let rows: Vec<Superseded> = self.all(delete.then(sql!("RETURNING topic, revision"))).await?;
        let object = |Superseded { topic, revision }| {
            let key = RecordKey { model: key.model.clone(), topic, revision, is_tombstone: false };
            StoredObject { key: ObjectKey::from(&key), size: 0 }
        };
        // With no grace period: a restored database has their content.
        self.trash(&Vec::from_iter(rows.into_iter().map(object)), Time(0)).await
    }
}
