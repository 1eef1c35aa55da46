//! Metrics: each version's value, and the records of its logs.

use sqlx::FromRow;

use super::columns::from_row;
use super::sql::{BATCH, sql};
use super::{Conn, Result};
use crate::records::{Label, ModelId, Point, Record, VersionId};
use crate::tensor::Real;

#[derive(FromRow)]
struct RecordRow {
    id: i64,
    name: String,
    step: Option<i64>,
    rank: i64,
    value: Real,
    count: f64,
}

/// A record with its place in the log.
pub struct LoggedRecord {
    pub id: i64,
    pub record: Record,
}

impl From<RecordRow> for LoggedRecord {
    fn from(RecordRow { id, name, step, rank, value, count }: RecordRow) -> Self {
        Self { id, record: Record { name: name.into(), step, rank, value, count } }
    }
}

from_row!(Point { version, step, value });

#[derive(FromRow)]
pub struct NamedPoint {
    pub name: String,
    #[sqlx(flatten)]
    pub point: Point,
}

impl Conn {
    /// Sets a version's value. One that comes from its log does not replace one that was set.
    pub async fn set_metric(&mut self, version: VersionId, name: &str, value: Real, was_set: bool) -> Result<()> {
        let upsert = sql!(
            "INSERT INTO metrics (version_id, name, value, was_set) VALUES (?, ?, ?, ?)
             ON CONFLICT (version_id, name) DO UPDATE SET value = excluded.value, was_set = excluded.was_set
             WHERE metrics.was_set <= excluded.was_set",
            version,
            name,
            value,
            was_set,
        );
        self.run(upsert).await.map(drop)
    }

    pub async fn unset_metric(&mut self, version: VersionId, name: &Label) -> Result<()> {
        self.run(sql!("DELETE FROM metrics WHERE version_id = ? AND name = ?", version, name)).await.map(drop)
    }

    /// No two of the records may have the same name, step and rank.
    pub async fn add_records(&mut self, version: VersionId, records: &[Record]) -> Result<()> {
        for batch in records.chunks(BATCH) {
            let rows = batch.iter().map(|r| {
                [version.into(), (&*r.name).into(), r.step.into(), r.rank.into(), r.value.into(), Real(r.count).into()]
            });
            let replace = sql!(
                "ON CONFLICT (version_id, name, step, rank) DO UPDATE SET value = excluded.value, count = excluded.count"
            );
            self.run(
                sql!("INSERT INTO metric_records (version_id, name, step, rank, value, count) VALUES")
                    .rows(rows)
                    .then(replace),
            )
            .await?;
        }
        Ok(())
    }

    /// A page of a version's records, in the order in which they first came.
    pub async fn records(
        &mut self,
        version: VersionId,
        name: Option<&Label>,
        after: i64,
        limit: u64,
    ) -> Result<Vec<LoggedRecord>> {
        let select = sql!(
            "SELECT id, name, step, rank, value, count FROM metric_records WHERE version_id = ? AND id > ?",
            version,
            after
        );
        let select = select.then(name.map_or(sql!(""), |name| sql!("AND name = ?", name)));
        let rows: Vec<RecordRow> = self.all(select.then(sql!("ORDER BY id LIMIT ?", limit))).await?;
        Ok(rows.into_iter().map(Into::into).collect())
    }

    /// The records that decide a metric's last value: those of the highest step, or else the newest.
    pub async fn last_records(&mut self, version: VersionId, name: &str) -> Result<Vec<Record>> {
        let select = || {
            sql!(
                "SELECT id, name, step, rank, value, count FROM metric_records WHERE version_id = ? AND name = ?",
                version,
                name
            )
        };
        let highest = sql!(
            "AND step = (SELECT MAX(step) FROM metric_records WHERE version_id = ? AND name = ?) ORDER BY id",
            version,
            name
        );
        let mut rows: Vec<RecordRow> = self.all(select().then(highest)).await?;
        if rows.is_empty() {
            rows = self.all(select().then(sql!("ORDER BY id DESC LIMIT 1"))).await?;
        }
        Ok(rows.into_iter().map(|row| LoggedRecord::from(row).record).collect())
    }

    /// Every metric of a model's ready versions, in version order.
    pub async fn model_metrics(&mut self, model: ModelId, name: Option<&Label>) -> Result<Vec<NamedPoint>> {
        let select = sql!(
            "SELECT x.name, v.number AS version, v.step, x.value FROM versions v JOIN metrics x ON x.version_id = v.id
             WHERE v.model_id = ? AND v.status = 'ready'",
            model
        );
        let select = select.then(name.map_or(sql!(""), |name| sql!("AND x.name = ?", name)));
        self.all(select.then(sql!("ORDER BY v.number"))).await
    }
}
