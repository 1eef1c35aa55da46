//! Metrics: each version's value, and the records of its logs.

use sqlx::Result;

use super::sql::{BATCH, Conn, real, sql};
use crate::records::{Label, ModelId, Record, VersionId};
use crate::tensor::Real;

type RecordRow = (i64, String, Option<i64>, i64, Option<f64>, f64);

fn record((id, name, step, rank, value, count): RecordRow) -> (i64, Record) {
    (id, Record { name: name.into(), step, rank, value: real(value), count })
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
        self.run(sql!("DELETE FROM metrics WHERE version_id = ? AND name = ?", version, name.as_str())).await.map(drop)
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

    /// A page of a version's records with their ids, in the order in which they first came.
    pub async fn records(
        &mut self,
        version: VersionId,
        name: Option<&Label>,
        after: i64,
        limit: u64,
    ) -> Result<Vec<(i64, Record)>> {
        let select = sql!(
            "SELECT id, name, step, rank, value, count FROM metric_records WHERE version_id = ? AND id > ?",
            version,
            after
        );
        let select = select.then(name.map_or(sql!(""), |name| sql!("AND name = ?", name.as_str())));
        Ok(self.all(select.then(sql!("ORDER BY id LIMIT ?", limit))).await?.into_iter().map(record).collect())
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
        let mut rows = self.all(select().then(highest)).await?;
        if rows.is_empty() {
            rows = self.all(select().then(sql!("ORDER BY id DESC LIMIT 1"))).await?;
        }
        Ok(rows.into_iter().map(|row| record(row).1).collect())
    }

    /// The name, version, step and value of every metric of a model's ready versions, in version order.
    pub async fn model_metrics(
        &mut self,
        model: ModelId,
        name: Option<&Label>,
    ) -> Result<Vec<(String, i64, Option<i64>, Real)>> {
        let select = sql!(
            "SELECT x.name, v.number, v.step, x.value FROM versions v JOIN metrics x ON x.version_id = v.id
             WHERE v.model_id = ? AND v.status = 'ready'",
            model
        );
        let select = select.then(name.map_or(sql!(""), |name| sql!("AND x.name = ?", name.as_str())));
        let rows = self.all(select.then(sql!("ORDER BY v.number"))).await?;
        Ok(rows.into_iter().map(|(name, version, step, value)| (name, version, step, real(value))).collect())
    }
}
