//! Keeps each version's `stored_bytes` true when others go.
//!
//! A chunk counts for its owner: the oldest version that references it. A base that no version references counts for
//! the owners of its deltas. A publish knows its own figure, so only the heirs of deleted versions are measured, and the
//! cost of that follows what was deleted.

use sqlx::FromRow;

use super::sql::{Sql, sql};
use super::{Conn, Reach, Result};
use crate::records::{ModelId, VersionId};

/// The owner of each chunk in `touched`. With `CROSS JOIN`, SQLite keeps the order of the tables.
const OWNERS: &str = "users (hash, id, created_at) AS (
        SELECT t.hash, v.id, v.created_at FROM touched t CROSS JOIN refs r CROSS JOIN live_versions v
            WHERE r.chunk = t.hash AND v.source_id = r.holder_id
        UNION ALL SELECT t.hash, v.id, v.created_at
            FROM touched t CROSS JOIN refs r CROSS JOIN casts c CROSS JOIN live_versions v
            WHERE r.chunk = t.hash AND c.holder_id = r.holder_id AND v.id = c.version_id),
    owners (hash, id) AS (
        SELECT hash, id FROM (
            SELECT hash, id, ROW_NUMBER() OVER (PARTITION BY hash ORDER BY created_at, id) AS place FROM users) ranked
        WHERE place = 1)";

/// The chunks of the versions that meet a condition, as a subquery.
fn chunks_of(versions: Sql) -> Sql {
    sql!("(SELECT DISTINCT chunk FROM refs WHERE holder_id IN (SELECT source_id FROM versions WHERE")
        .then(versions.clone())
        .then(sql!("UNION SELECT holder_id FROM casts JOIN versions ON id = version_id WHERE"))
        .then(versions)
        .then(sql!("))"))
}

/// The newest note on a version. Its model is absent if it has been purged.
#[derive(FromRow)]
pub struct Unmeasured {
    note: i64,
    version: VersionId,
    pub model: Option<ModelId>,
}

impl Conn {
    /// Notes the owners of these versions' chunks, and of the deltas on them.
    pub(super) async fn note_heirs(&mut self, versions: Sql) -> Result<()> {
        let touched = ", touched (hash) AS (SELECT hash FROM released
            UNION SELECT d.hash FROM released CROSS JOIN chunks d WHERE d.base = released.hash),";
        let insert = sql!("WITH released (hash) AS").then(chunks_of(versions)).then(sql!(touched)).then(sql!(OWNERS));
        self.run(insert.then(sql!("INSERT INTO unmeasured (version_id) SELECT DISTINCT id FROM owners")))
            .await
            .map(drop)
    }

    pub(super) async fn note_unmeasured(&mut self, version: VersionId) -> Result<()> {
        self.run(sql!("INSERT INTO unmeasured (version_id) VALUES (?)", version)).await.map(drop)
    }

    pub async fn unmeasured(&mut self) -> Result<Vec<Unmeasured>> {
        let select = "SELECT MAX(u.id) AS note, u.version_id AS version, v.model_id AS model
            FROM unmeasured u LEFT JOIN versions v ON v.id = u.version_id GROUP BY u.version_id, v.model_id";
        self.all(sql!(select)).await
    }

    /// Brings a version's figure up to date, in a transaction that has its model's lock.
    pub async fn measure(&mut self, unmeasured: &Unmeasured) -> Result<()> {
        let Unmeasured { note, version, .. } = *unmeasured;
        let own = ", own (hash) AS (SELECT hash FROM owners WHERE id = ?
            UNION SELECT c.base FROM own CROSS JOIN chunks c WHERE c.hash = own.hash AND c.base IS NOT NULL
                AND NOT EXISTS (SELECT 1 FROM refs r WHERE r.chunk = c.base AND";
        let sum = ")) SELECT CAST(COALESCE(SUM(c.stored_size), 0) AS BIGINT) FROM own CROSS JOIN chunks c
            WHERE c.hash = own.hash AND c.pack NOT LIKE 'manifests/%'";
        let select = sql!("WITH RECURSIVE touched (hash) AS")
            .then(chunks_of(sql!("id = ?", version)))
            .then(sql!(","))
            .then(sql!(OWNERS))
            .then(sql!(own, version))
            .then(self.is_readable(&Reach::All))
            .then(sql!(sum));
        let bytes: i64 = self.value(select).await?;
        let update = "UPDATE versions SET stored_bytes = ? WHERE id = ? AND stored_bytes <> ? AND deleted_at IS NULL";
        if self.run(sql!(update, bytes, version, bytes)).await? > 0 {
            self.mark_version(version).await?;
        }
        self.run(sql!("DELETE FROM unmeasured WHERE version_id = ? AND id <= ?", version, note)).await.map(drop)
    }
}
