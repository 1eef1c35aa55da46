//! The steps of a collection. Each is bounded, and safe beside any other transaction: if one races with a new
//! reference, a foreign key fails it and nothing is deleted.

use sqlx::FromRow;

use super::columns::json;
use super::sql::{BATCH, Raw, Sql, sql};
use super::{Conn, Result};
use super::{Location, PackKey};
use crate::records::{Digest, HolderId, Time, VersionId};

#[derive(FromRow)]
pub struct StoredObject {
    pub key: PackKey,
    #[sqlx(try_from = "i64")]
    pub size: u64,
}

#[derive(FromRow)]
pub struct DeletedChunk {
    pub hash: Digest,
    #[sqlx(try_from = "i64")]
    pub stored_size: u64,
}

/// A number of chunks, and their stored size.
#[derive(FromRow)]
pub struct Garbage {
    #[sqlx(try_from = "i64")]
    pub chunks: u64,
    #[sqlx(try_from = "i64")]
    pub bytes: u64,
}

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

    /// Deletes some chunks after `after` that nothing references.
    pub async fn delete_dead_chunks(&mut self, after: Vec<u8>) -> Result<Vec<DeletedChunk>> {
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

    /// Moves some empty packs to the trash.
    pub async fn trash_empty_packs(&mut self) -> Result<Vec<StoredObject>> {
        let delete = sql!(
            "DELETE FROM packs WHERE key IN (
                 SELECT p.key FROM packs p WHERE p.writer_id IS NULL AND NOT EXISTS (SELECT 1 FROM chunks WHERE pack = p.key) LIMIT ?",
            BATCH as i64
        );
        let delete = delete.then(self.locking("FOR UPDATE SKIP LOCKED")).then(sql!(") RETURNING key, size"));
        let packs: Vec<StoredObject> = self.all(delete).await?;
        self.trash(&packs).await?;
        Ok(packs)
    }

    /// Moves those of a writer's packs that are not sealed to the trash, and returns them.
    pub async fn trash_unsealed_packs(&mut self, writer: HolderId, keys: &[&PackKey]) -> Result<Vec<StoredObject>> {
        let delete = sql!("DELETE FROM packs WHERE writer_id = ? AND key IN", writer).list(keys.iter().copied());
        let packs = self.all(delete.then(sql!("RETURNING key, size"))).await?;
        self.trash(&packs).await?;
        Ok(packs)
    }

    pub async fn trash(&mut self, packs: &[StoredObject]) -> Result<()> {
        for batch in packs.chunks(BATCH) {
            let rows = batch.iter().map(|pack| [(&pack.key).into(), pack.size.into(), Time::now().into()]);
            self.run(
                sql!("INSERT INTO trash (key, size, trashed_at) VALUES")
                    .rows(rows)
                    .then(sql!("ON CONFLICT DO NOTHING")),
            )
            .await?;
        }
        Ok(())
    }

    pub async fn expired_trash(&mut self, before: Time, limit: i64) -> Result<Vec<StoredObject>> {
        self.all(sql!("SELECT key, size FROM trash WHERE trashed_at <= ? LIMIT ?", before, limit)).await
    }

    pub async fn forget_trash(&mut self, objects: &[StoredObject]) -> Result<()> {
        self.run(sql!("DELETE FROM trash WHERE key IN").list(objects.iter().map(|object| &object.key))).await.map(drop)
    }

    /// Those of some keys that a pack or the trash has.
    pub async fn known_keys(&mut self, keys: &[&PackKey]) -> Result<Vec<PackKey>> {
        let among = |select| sql!(select).list(keys.iter().copied());
        let select =
            among("SELECT key FROM packs WHERE key IN").then(among("UNION ALL SELECT key FROM trash WHERE key IN"));
        self.column(select).await
    }

    /// Sound packs of which less than half is still in use.
    pub async fn sparse_packs(&mut self) -> Result<Vec<PackKey>> {
        let select = sql!(
            "SELECT p.key FROM packs p JOIN chunks c ON c.pack = p.key
             GROUP BY p.key, p.size HAVING SUM(c.stored_size) * 2 < p.size AND MAX(c.damaged) = 0"
        );
        self.column(select).await
    }

    /// Points a chunk at its copy, unless it has moved since it was read.
    pub async fn relocate(&mut self, chunk: &Location, pack: &PackKey, start: u64) -> Result<()> {
        let update = sql!(
            "UPDATE chunks SET pack = ?, start = ? WHERE hash = ? AND pack = ?",
            pack,
            start,
            chunk.hash,
            &chunk.pack
        );
        self.run(update).await.map(drop)
    }

    /// The chunks that a collection would delete, were these versions deleted first.
    pub async fn garbage(&mut self, versions: &[VersionId]) -> Result<Garbage> {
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
             SELECT COUNT(*) AS chunks, CAST(COALESCE(SUM(stored_size), 0) AS BIGINT) AS bytes FROM chunks c
             LEFT JOIN live l ON l.hash = c.hash WHERE l.hash IS NULL",
            Time::now(),
        );
        self.one(sql!(ids, json(&versions)).then(select)).await
    }
}
