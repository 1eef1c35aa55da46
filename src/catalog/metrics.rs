//! Metrics: each version's value, and the records of its logs.

use std::collections::BTreeSet;

use sqlx::FromRow;

use super::columns::from_row;
use super::sql::{BATCH, sql};
use super::{Conn, Result};
use crate::records::{Label, ModelId, Point, Record, VersionId};
use crate::tensor::Real;

/// About how many of a log's records the bucket keeps in one object.
const PAGE_RECORDS: i64 = 4096;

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
        self.run(upsert).await?;
        self.mark_version(version).await
    }

    pub async fn unset_metric(&mut self, version: VersionId, name: &Label) -> Result<()> {
        self.run(sql!("DELETE FROM metrics WHERE version_id = ? AND name = ?", version, name)).await?;
        self.mark_version(version).await
    }

    /// Gives a new version another's tags, metrics and log.
    pub async fn copy_labels(&mut self, from: VersionId, to: VersionId) -> Result<()> {
        for copy in [
            "INSERT INTO tags (version_id, name, value) SELECT ?, name, value FROM tags WHERE version_id = ?",
            "INSERT INTO metrics (version_id, name, value, was_set)
                SELECT ?, name, value, was_set FROM metrics WHERE version_id = ?",
            "INSERT INTO metric_records (version_id, page, name, step, rank, value, count)
                SELECT ?, page, name, step, rank, value, count FROM metric_records WHERE version_id = ? ORDER BY id",
        ] {
            self.run(sql!(copy, to, from)).await?;
        }
        for page in self.column(sql!("SELECT DISTINCT page FROM metric_records WHERE version_id = ?", to)).await? {
            self.mark_log_page(to, page).await?;
        }
        Ok(())
    }

    /// No two of the records may have the same name, step and rank. One that replaces another stays on that one's page.
    pub async fn add_records(&mut self, version: VersionId, records: &[Record]) -> Result<()> {
        let last = "SELECT COALESCE(MAX(page), 0) FROM metric_records WHERE version_id = ?";
        let mut page: i64 = self.value(sql!(last, version)).await?;
        let mut changed = BTreeSet::new();
        for batch in records.chunks(BATCH) {
            let is_full =
                "SELECT EXISTS (SELECT 1 FROM metric_records WHERE version_id = ? AND page = ? LIMIT 1 OFFSET ?)";
            page += i64::from(self.value::<bool>(sql!(is_full, version, page, PAGE_RECORDS)).await?);
            changed.extend(self.upsert_records(version, page, batch).await?);
        }
        for page in changed {
            self.mark_log_page(version, page).await?;
        }
        Ok(())
    }

    /// Returns the page of each.
    pub(super) async fn upsert_records(
        &mut self,
        version: VersionId,
        page: i64,
        records: &[Record],
    ) -> Result<Vec<i64>> {
        let row = |Record { name, step, rank, value, count }: Record| {
            [version.into(), page.into(), (&*name).into(), step.into(), rank.into(), value.into(), Real(count).into()]
        };
        let insert = sql!("INSERT INTO metric_records (version_id, page, name, step, rank, value, count) VALUES");
        let replace =
            "ON CONFLICT (version_id, name, step, rank) DO UPDATE SET value = excluded.value, count = excluded.count
            RETURNING page";
        self.column(insert.rows(records.iter().cloned().map(row)).then(sql!(replace))).await
    }

    pub(super) async fn log_page(&mut self, version: VersionId, page: i64) -> Result<Vec<Record>> {
        let select = "SELECT id, name, step, rank, value, count FROM metric_records WHERE version_id = ? AND page = ?";
        let mut rows: Vec<RecordRow> = self.all(sql!(select, version, page)).await?;
        rows.sort_by_key(|row| row.id);
        Ok(rows.into_iter().map(|row| LoggedRecord::from(row).record).collect())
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

    pub async fn metric_names(&mut self, model: ModelId) -> Result<Vec<String>> {
        let select = "SELECT DISTINCT x.name FROM live_versions v JOIN metrics x ON x.version_id = v.id
            WHERE v.model_id = ? ORDER BY x.name";
        self.column(sql!(select, model)).await
    }

    /// Every metric of a model's ready versions, in version order.
    pub async fn model_metrics(&mut self, model: ModelId, name: Option<&Label>) -> Result<Vec<NamedPoint>> {
        let select = sql!(
            "SELECT x.name, v.number AS version, v.step, x.value FROM live_versions v JOIN metrics x ON x.version_id = v.id
             WHERE v.model_id = ? AND v.status = 'ready'",
            model
        );
        let select = select.then(name.map_or(sql!(""), |name| sql!("AND x.name = ?", name)));
        self.all(select.then(sql!("ORDER BY v.number"))).await
    }
}
