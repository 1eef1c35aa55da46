//! The steps of a collection. Each is bounded, and safe beside any other transaction: if one races with a new
//! reference, a foreign key fails it and nothing is deleted.

use std::collections::HashSet;

use sqlx::Result;

use super::sql::{BATCH, Conn, Raw, Sql, digest, json, sql};
use crate::catalog::Location;
use crate::records::{Digest, HolderId, ModelId, ModelName, Time};

/// Holders whose lease has ended and that nothing points to.
fn dead_holders() -> Sql {
    sql!(
        "SELECT h.id FROM holders h WHERE h.lease_until < ?
             AND NOT EXISTS (SELECT 1 FROM versions WHERE source_id = h.id)
             AND NOT EXISTS (SELECT 1 FROM versions WHERE weights_id = h.id)
             AND NOT EXISTS (SELECT 1 FROM casts WHERE holder_id = h.id)
             AND NOT EXISTS (SELECT 1 FROM cast_jobs WHERE source_id = h.id)",
        Time::now()
    )
}

impl Conn {
    pub async fn delete_dead_holders(&mut self) -> Result<u64> {
        let select = dead_holders().then(sql!("LIMIT 8")).then(self.locking("FOR UPDATE SKIP LOCKED"));
        self.run(sql!("DELETE FROM holders WHERE id IN (").then(select).then(sql!(")"))).await
    }

    /// Deletes some chunks after `after` that nothing references, and returns their hashes and stored sizes.
    pub async fn delete_dead_chunks(&mut self, after: Vec<u8>) -> Result<Vec<(Vec<u8>, i64)>> {
        let delete = sql!(
            "DELETE FROM chunks WHERE hash IN (
                 SELECT c.hash FROM chunks c WHERE c.hash > ?
                     AND NOT EXISTS (SELECT 1 FROM refs WHERE chunk = c.hash)
                     AND NOT EXISTS (SELECT 1 FROM chunks d WHERE d.base = c.hash)
                 ORDER BY c.hash LIMIT 2000",
            after
        );
        let delete = delete.then(self.locking("FOR UPDATE SKIP LOCKED")).then(sql!(") RETURNING hash, stored_size"));
        self.all(delete).await
    }

    /// Moves some empty packs to the trash, and returns their sizes.
    pub async fn trash_empty_packs(&mut self) -> Result<Vec<i64>> {
        let delete = sql!(
            "DELETE FROM packs WHERE key IN (
                 SELECT p.key FROM packs p WHERE p.writer_id IS NULL AND NOT EXISTS (SELECT 1 FROM chunks WHERE pack = p.key) LIMIT ?",
            BATCH as i64
        );
        let delete = delete.then(self.locking("FOR UPDATE SKIP LOCKED")).then(sql!(") RETURNING key, size"));
        let packs: Vec<(String, i64)> = self.all(delete).await?;
        self.trash(&packs).await?;
        Ok(packs.into_iter().map(|(_, size)| size).collect())
    }

    /// Moves those of a writer's packs that are not sealed to the trash, and returns them.
    pub async fn trash_unsealed_packs(&mut self, writer: HolderId, keys: &[&str]) -> Result<Vec<(String, i64)>> {
        let delete = sql!("DELETE FROM packs WHERE writer_id = ? AND key IN", writer).list(keys.iter().copied());
        let packs = self.all(delete.then(sql!("RETURNING key, size"))).await?;
        self.trash(&packs).await?;
        Ok(packs)
    }

    pub async fn trash(&mut self, packs: &[(String, i64)]) -> Result<()> {
        for batch in packs.chunks(BATCH) {
            let rows = batch.iter().map(|(key, size)| [key.as_str().into(), (*size).into(), Time::now().into()]);
            self.run(
                sql!("INSERT INTO trash (key, size, trashed_at) VALUES")
                    .rows(rows)
                    .then(sql!("ON CONFLICT DO NOTHING")),
            )
            .await?;
        }
        Ok(())
    }

    pub async fn expired_trash(&mut self, before: Time, limit: i64) -> Result<Vec<(String, i64)>> {
        self.all(sql!("SELECT key, size FROM trash WHERE trashed_at <= ? LIMIT ?", before, limit)).await
    }

    pub async fn forget_trash(&mut self, keys: impl Iterator<Item = String>) -> Result<()> {
        self.run(sql!("DELETE FROM trash WHERE key IN").list(keys)).await.map(drop)
    }

    /// Those of some keys that a pack or the trash has.
    pub async fn known_keys(&mut self, keys: &[&str]) -> Result<Vec<String>> {
        let among = |select| sql!(select).list(keys.iter().copied());
        let select =
            among("SELECT key FROM packs WHERE key IN").then(among("UNION ALL SELECT key FROM trash WHERE key IN"));
        Ok(self.all(select).await?.into_iter().map(|(key,)| key).collect())
    }

    /// Sound packs of which less than half is still in use.
    pub async fn sparse_packs(&mut self) -> Result<Vec<String>> {
        let select = sql!(
            "SELECT p.key FROM packs p JOIN chunks c ON c.pack = p.key
             GROUP BY p.key, p.size HAVING SUM(c.stored_size) * 2 < p.size AND MAX(c.damaged) = 0"
        );
        Ok(self.all(select).await?.into_iter().map(|(key,)| key).collect())
    }

    pub async fn pack_keys(&mut self, after: &str) -> Result<Vec<String>> {
        let rows =
            self.all(sql!("SELECT key FROM packs WHERE key > ? ORDER BY key LIMIT ?", after, BATCH as i64)).await?;
        Ok(rows.into_iter().map(|(key,)| key).collect())
    }

    pub async fn chunks_in(&mut self, pack: &str) -> Result<Vec<Location>> {
        self.locations(sql!("pack = ? ORDER BY start", pack)).await
    }

    /// Points a chunk at its copy, unless it has moved since it was read.
    pub async fn relocate(&mut self, chunk: &Location, pack: &str, start: u64) -> Result<()> {
        let update = sql!(
            "UPDATE chunks SET pack = ?, start = ? WHERE hash = ? AND pack = ?",
            pack,
            start,
            chunk.hash,
            chunk.pack.as_str()
        );
        self.run(update).await.map(drop)
    }

    /// The number and stored size of the chunks that a collection would delete, were these versions deleted first.
    pub async fn garbage(&mut self, versions: &[i64]) -> Result<(i64, i64)> {
        let ids = match self.raw() {
            Raw::Postgres(_) => {
                "WITH RECURSIVE doomed (id) AS (SELECT CAST(value AS BIGINT) FROM json_array_elements_text(CAST(? AS JSON))),"
            }
            Raw::Sqlite(_) => "WITH RECURSIVE doomed (id) AS (SELECT value FROM json_each(?)),",
        };
        let select = sql!(
            "kept (id) AS (
                 SELECT id FROM holders WHERE lease_until >= ?
                 UNION SELECT source_id FROM versions WHERE id NOT IN (SELECT id FROM doomed)
                 UNION SELECT holder_id FROM casts WHERE version_id NOT IN (SELECT id FROM doomed)
                 UNION SELECT source_id FROM cast_jobs WHERE source_id IS NOT NULL),
             live (hash) AS (
                 SELECT r.chunk FROM refs r JOIN kept k ON k.id = r.holder_id
                 UNION SELECT c.base FROM chunks c JOIN live l ON l.hash = c.hash WHERE c.base IS NOT NULL)
             SELECT COUNT(*), CAST(COALESCE(SUM(stored_size), 0) AS BIGINT) FROM chunks c
             LEFT JOIN live l ON l.hash = c.hash WHERE l.hash IS NULL",
            Time::now(),
        );
        self.one(sql!(ids, json(&versions)).then(select)).await
    }

    pub async fn models_with_retention(&mut self) -> Result<Vec<ModelName>> {
        let rows =
            self.all(sql!("SELECT name FROM models WHERE deleted = 0 AND settings LIKE '%\"retention\":{%'")).await?;
        Ok(rows.into_iter().map(|(name,)| ModelName(name)).collect())
    }

    /// A model's versions, newest first: id, number, whether it is ready, and whether an alias or a job holds it.
    pub async fn retention_candidates(&mut self, model: ModelId) -> Result<Vec<(i64, i64, bool, bool)>> {
        let select = sql!(
            "SELECT v.id, v.number, v.status = 'ready',
                 EXISTS (SELECT 1 FROM aliases WHERE version_id = v.id)
                 OR EXISTS (SELECT 1 FROM cast_jobs WHERE version_id = v.id AND source_id IS NOT NULL)
             FROM versions v WHERE v.model_id = ? ORDER BY v.number DESC",
            model
        );
        self.all(select).await
    }

    /// Every version's name with each of its holders.
    pub async fn version_holders(&mut self) -> Result<Vec<(String, i64, i64)>> {
        let select = sql!(
            "SELECT m.name, v.number, v.source_id FROM versions v JOIN models m ON m.id = v.model_id
             UNION SELECT m.name, v.number, c.holder_id FROM casts c JOIN versions v ON v.id = c.version_id JOIN models m ON m.id = v.model_id
             ORDER BY 1, 2"
        );
        self.all(select).await
    }

    pub async fn referenced(&mut self, holder: i64) -> Result<HashSet<Digest>> {
        self.all(sql!("SELECT chunk FROM refs WHERE holder_id = ?", holder))
            .await?
            .into_iter()
            .map(|(hash,)| digest(hash))
            .collect()
    }
}
