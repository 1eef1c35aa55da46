//! What a version takes in the store.
//!
//! A chunk counts for its owner: the oldest version that uses it. A base that no version uses counts for the owners of
//! its deltas. Finding an owner reads all of a chunk's references, so these statements belong outside any transaction.

use sqlx::FromRow;

use super::columns::json;
use super::sql::{Sql, sql};
use super::{Conn, Result};
use crate::records::{ModelId, VersionId};

/// The versions that use the chunk `t.hash`, and meet a condition. With `CROSS JOIN`, SQLite keeps the tables' order.
fn users(condition: Sql) -> Sql {
    let as_source = "(SELECT v.id, v.created_at FROM refs r CROSS JOIN live_versions v
        WHERE r.chunk = t.hash AND v.source_id = r.holder_id";
    let as_cast = "UNION ALL SELECT v.id, v.created_at FROM refs r CROSS JOIN casts c CROSS JOIN live_versions v
        WHERE r.chunk = t.hash AND c.holder_id = r.holder_id AND v.id = c.version_id";
    sql!(as_source).then(condition.clone()).then(sql!(as_cast)).then(condition).then(sql!(")"))
}

/// The chunks of the versions in `chosen`, but for those that have a user which meets a condition.
fn chunks_without(user: Sql) -> Sql {
    let select = "SELECT t.hash FROM (SELECT DISTINCT chunk AS hash FROM refs WHERE holder_id IN (
            SELECT source_id FROM chosen UNION SELECT holder_id FROM casts WHERE version_id IN (SELECT id FROM chosen))) t
        WHERE NOT EXISTS";
    sql!(select).then(users(user))
}

/// The table `own`: those chunks, and then their bases but for those that have a user which meets another condition.
fn own_chunks(user: Sql, user_of_base: Sql) -> Sql {
    let bases = "UNION SELECT t.hash FROM own CROSS JOIN chunks d CROSS JOIN chunks t
        WHERE d.hash = own.hash AND t.hash = d.base AND NOT EXISTS";
    sql!("own (hash) AS (").then(chunks_without(user)).then(sql!(bases)).then(users(user_of_base)).then(sql!(")"))
}

/// A version with the `stored_bytes` that it has now.
#[derive(Clone, Copy, FromRow)]
pub struct StoredSize {
    pub version: VersionId,
    pub model: ModelId,
    pub bytes: i64,
}

impl Conn {
    fn choose(&self, versions: &[VersionId]) -> Sql {
        sql!("WITH RECURSIVE chosen AS (SELECT id, created_at, source_id FROM versions WHERE id IN")
            .then(self.integers(json(&versions)))
            .then(sql!("),"))
    }

    /// The versions that have taken over the chunks of some deleted ones, or that own deltas on those.
    pub async fn heirs(&mut self, deleted: &[VersionId]) -> Result<Vec<VersionId>> {
        let touched = "), touched (hash) AS (SELECT hash FROM released
                UNION SELECT d.hash FROM released CROSS JOIN chunks d WHERE d.base = released.hash)
            SELECT DISTINCT (SELECT id FROM";
        let select = self
            .choose(deleted)
            .then(sql!("released (hash) AS ("))
            .then(chunks_without(sql!("AND v.created_at < (SELECT MIN(created_at) FROM chosen)")))
            .then(sql!(touched))
            .then(users(sql!("")))
            .then(sql!("users ORDER BY created_at, id LIMIT 1) FROM touched t"));
        Ok(self.column::<Option<VersionId>>(select).await?.into_iter().flatten().collect())
    }

    /// Of some versions, or else of all.
    pub async fn stored_sizes(&mut self, versions: Option<&[VersionId]>) -> Result<Vec<StoredSize>> {
        let among = versions.map_or(sql!(""), |versions| sql!("WHERE id IN").then(self.integers(json(&versions))));
        let select = "SELECT id AS version, model_id AS model, stored_bytes AS bytes FROM live_versions";
        self.all(sql!(select).then(among)).await
    }

    pub async fn measure(&mut self, version: VersionId) -> Result<i64> {
        let is_older = sql!("AND (v.created_at, v.id) < (SELECT created_at, id FROM chosen)");
        let sum = "SELECT CAST(COALESCE(SUM(c.stored_size), 0) AS BIGINT) FROM own CROSS JOIN chunks c
            WHERE c.hash = own.hash AND c.pack NOT LIKE 'manifests/%'";
        self.value(self.choose(&[version]).then(own_chunks(is_older, sql!(""))).then(sql!(sum))).await
    }

    /// The stored size of the chunks that no other version needs, even as a base.
    pub async fn needed_only_by(&mut self, versions: &[VersionId]) -> Result<i64> {
        let is_another = sql!("AND v.id NOT IN (SELECT id FROM chosen)");
        let sum = ", outside (hash) AS (
                SELECT d.hash FROM own CROSS JOIN chunks d WHERE d.base = own.hash EXCEPT SELECT hash FROM own),
            held (hash) AS (SELECT hash FROM outside
                UNION SELECT c.base FROM held CROSS JOIN chunks c WHERE c.hash = held.hash AND c.base IS NOT NULL)
            SELECT CAST(COALESCE(SUM(c.stored_size), 0) AS BIGINT)
            FROM (SELECT hash FROM own EXCEPT SELECT hash FROM held) freed CROSS JOIN chunks c WHERE c.hash = freed.hash";
        self.value(self.choose(versions).then(own_chunks(is_another.clone(), is_another)).then(sql!(sum))).await
    }

    /// Unless a job has added to it since it was read.
    pub async fn set_stored_size(&mut self, old: StoredSize, bytes: i64) -> Result<()> {
        let update = "UPDATE versions SET stored_bytes = ? WHERE id = ? AND stored_bytes = ?";
        self.run(sql!(update, bytes, old.version, old.bytes)).await?;
        self.mark_version(old.version).await
    }
}
