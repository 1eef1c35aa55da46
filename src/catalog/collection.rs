//! The steps of a collection. Each is bounded, and safe beside any other transaction: it locks what it aims at, looks
//! again, and a foreign key would still refuse to delete what is in use.
//!
//! Whatever can make garbage leaves a note in the same transaction: `examined = 0` on a holder or a pack, or a row in
//! `released_chunks` or `dead_bases`. A collection reads only those notes. A lost note costs space until a full scan.

use std::collections::HashSet;

use sqlx::FromRow;

use super::columns::json;
use super::sql::{BATCH, Sql, sql};
use super::{Conn, Location, ObjectKey, Result};
use crate::records::{Digest, HolderId, Time, VersionId};

/// How much of a pack is in use.
#[derive(FromRow)]
pub struct PackUse {
    pub key: ObjectKey,
    #[sqlx(try_from = "i64")]
    pub size: u64,
    /// Those that stay, how many of them are deltas, and their stored size.
    #[sqlx(try_from = "i64")]
    pub chunks: u64,
    #[sqlx(try_from = "i64")]
    pub deltas: u64,
    #[sqlx(try_from = "i64")]
    pub bytes: u64,
    pub damaged: bool,
}

/// The chunks of one pack that a collection would delete.
#[derive(FromRow)]
pub struct Garbage {
    #[sqlx(try_from = "i64")]
    pub chunks: u64,
    #[sqlx(try_from = "i64")]
    pub bytes: u64,
    /// The pack's size, if nothing else is in it.
    pub emptied: Option<i64>,
}

/// Every change to these pointers marks the holder as unexamined.
const IN_A_VERSION: &str = "(EXISTS (SELECT 1 FROM versions WHERE source_id = holders.id)
    OR EXISTS (SELECT 1 FROM versions WHERE weights_id = holders.id)
    OR EXISTS (SELECT 1 FROM casts WHERE holder_id = holders.id))";
/// These pointers are few and short-lived, so their holders are looked at every time.
const IN_PASSING_USE: &str = "(EXISTS (SELECT 1 FROM cast_jobs WHERE source_id = holders.id)
    OR EXISTS (SELECT 1 FROM tasks WHERE holder_id = holders.id)
    OR EXISTS (SELECT 1 FROM draft_files WHERE holder_id = holders.id)
    OR EXISTS (SELECT 1 FROM uploads WHERE source_id = holders.id))";
const UNREFERENCED: &str = "AND NOT EXISTS (SELECT 1 FROM refs WHERE chunk = chunks.hash)";

impl Conn {
    /// Makes a leased holder the one collector, unless another still is.
    pub async fn become_collector(&mut self, holder: HolderId) -> Result<bool> {
        let current: Option<HolderId> = {
            let select = sql!("SELECT collector_id FROM instance").then(self.locking("FOR UPDATE"));
            self.value(select).await?
        };
        let is_taken =
            sql!("SELECT EXISTS (SELECT 1 FROM holders WHERE id = ? AND lease_until > ?)", current, Time::now());
        Ok(!self.value::<bool>(is_taken).await?
            && self.run(sql!("UPDATE instance SET collector_id = ?", holder)).await? == 1)
    }

    /// Notes the holders of the versions that meet a condition, before those versions let go of any.
    pub(super) async fn unexamine_holders(&mut self, versions: Sql) -> Result<()> {
        let update = sql!("UPDATE holders SET examined = 0 WHERE id IN (SELECT source_id FROM versions WHERE")
            .then(versions.clone())
            .then(sql!("UNION SELECT weights_id FROM versions WHERE"))
            .then(versions.clone())
            .then(sql!("UNION SELECT holder_id FROM casts JOIN versions ON id = version_id WHERE"))
            .then(versions)
            .then(sql!(")"));
        self.run(update).await.map(drop)
    }

    /// Deletes the dead among the next few unexamined holders whose leases have ended, and returns the last of those.
    pub async fn examine_holders(&mut self, after: HolderId) -> Result<Option<HolderId>> {
        let select = "SELECT id FROM holders WHERE examined = 0 AND id > ? AND lease_until < ? ORDER BY id LIMIT 16";
        let select = sql!(select, after, Time::now()).then(self.locking("FOR UPDATE SKIP LOCKED"));
        let lapsed: Vec<HolderId> = self.column(select).await?;
        if lapsed.is_empty() {
            return Ok(None);
        }
        let among = |statement| sql!(statement).list(lapsed.iter().copied());
        self.run(among("UPDATE holders SET examined = 1 WHERE id IN").then(sql!("AND")).then(sql!(IN_A_VERSION)))
            .await?;
        let unused = among("SELECT id FROM holders WHERE examined = 0 AND id IN").then(sql!("AND NOT"));
        for holder in self.column::<HolderId>(unused.then(sql!(IN_PASSING_USE))).await? {
            self.run(sql!("INSERT INTO released_chunks (hash) SELECT chunk FROM refs WHERE holder_id = ?", holder))
                .await?;
            self.run(sql!("DELETE FROM holders WHERE id = ?", holder)).await?;
        }
        Ok(lapsed.last().copied())
    }

    pub(super) async fn note_released(&mut self, hashes: &[Digest]) -> Result<()> {
        for batch in hashes.chunks(BATCH) {
            let rows = batch.iter().map(|&hash| [hash.into()]);
            self.run(sql!("INSERT INTO released_chunks (hash) VALUES").rows(rows)).await?;
        }
        Ok(())
    }

    /// Takes some of the notes on released chunks.
    pub async fn take_released(&mut self) -> Result<Vec<Digest>> {
        let delete = "DELETE FROM released_chunks
            WHERE id IN (SELECT id FROM released_chunks ORDER BY id LIMIT 2048) RETURNING hash";
        self.column(sql!(delete)).await
    }

    /// Deletes those of the chunks that nothing needs, and returns them. Those that only deltas need become dead bases.
    pub async fn delete_unreferenced(&mut self, hashes: &[Digest]) -> Result<Vec<Location>> {
        let mut deleted = Vec::new();
        for batch in hashes.chunks(BATCH) {
            let unreferenced = || sql!("hash IN").list(batch.iter().copied()).then(sql!(UNREFERENCED));
            let lock = self.locking("ORDER BY hash FOR UPDATE");
            let locked = self.locations(unreferenced().then(lock)).await?;
            if locked.is_empty() {
                continue;
            }
            let delete = sql!("DELETE FROM chunks WHERE hash IN").list(locked.iter().map(|chunk| chunk.hash));
            let unneeded = sql!("AND NOT EXISTS (SELECT 1 FROM chunks d WHERE d.base = chunks.hash) RETURNING hash");
            let gone: HashSet<Digest> =
                HashSet::from_iter(self.column(delete.then(sql!(UNREFERENCED)).then(unneeded)).await?);
            let (gone, bases): (Vec<_>, Vec<_>) = locked.into_iter().partition(|chunk| gone.contains(&chunk.hash));
            if !bases.is_empty() {
                let rows = bases.iter().map(|base| [(&base.pack).into(), base.start.into(), base.hash.into()]);
                let insert = sql!("INSERT INTO dead_bases (pack, start, hash) VALUES").rows(rows);
                self.run(insert.then(sql!("ON CONFLICT DO NOTHING"))).await?;
            }
            deleted.extend(gone);
        }
        self.note_vacated(&deleted).await?;
        Ok(deleted)
    }

    /// Notes what chunks leave behind, when they are deleted or moved: room in their packs, and their bases.
    pub async fn note_vacated(&mut self, chunks: &[Location]) -> Result<()> {
        self.note_released(&Vec::from_iter(chunks.iter().filter_map(|chunk| chunk.base))).await?;
        self.mark_packs_examined(&Vec::from_iter(chunks.iter().map(|chunk| &chunk.pack)), false).await
    }

    pub async fn dead_bases(&mut self) -> Result<Vec<Digest>> {
        self.column(sql!("SELECT hash FROM dead_bases ORDER BY pack, start LIMIT ?", BATCH as i64)).await
    }

    /// Forgets as many as [`dead_bases`](Self::dead_bases) gave.
    pub async fn forget_dead_bases(&mut self, count: usize) -> Result<()> {
        let delete = "DELETE FROM dead_bases
            WHERE (pack, start) IN (SELECT pack, start FROM dead_bases ORDER BY pack, start LIMIT ?)";
        self.run(sql!(delete, count as i64)).await.map(drop)
    }

    /// The chunks that are coded against any of these.
    pub async fn deltas_on(&mut self, bases: &[Digest]) -> Result<Vec<Location>> {
        let mut deltas = Vec::new();
        for batch in bases.chunks(BATCH) {
            deltas.extend(self.locations(sql!("base IN").list(batch.iter().copied())).await?);
        }
        Ok(deltas)
    }

    pub async fn unreferenced(&mut self, hashes: &[Digest]) -> Result<HashSet<Digest>> {
        let mut found = HashSet::new();
        for batch in hashes.chunks(BATCH) {
            let select = sql!("SELECT hash FROM chunks WHERE hash IN").list(batch.iter().copied());
            found.extend(self.column::<Digest>(select.then(sql!(UNREFERENCED))).await?);
        }
        Ok(found)
    }

    /// Points each chunk at its copy, unless it has moved or been found damaged since it was read.
    pub async fn relocate(&mut self, chunks: &[Location], copies: &[Location]) -> Result<()> {
        let mut moves: Vec<_> = chunks.iter().zip(copies).collect();
        moves.sort_by_key(|(chunk, _)| chunk.hash);
        for (chunk, copy) in moves {
            let update = sql!(
                "UPDATE chunks SET pack = ?, start = ?, stored_size = ?, base = ?, depth = ?
                 WHERE hash = ? AND pack = ? AND damaged = 0",
                &copy.pack,
                copy.start,
                copy.stored_size,
                copy.base,
                copy.depth,
                chunk.hash,
                &chunk.pack
            );
            self.run(update).await?;
        }
        self.note_vacated(chunks).await
    }

    /// A page of the sealed packs that may have lost chunks, without the empty ones.
    pub async fn unexamined_packs(&mut self, after: &ObjectKey) -> Result<Vec<PackUse>> {
        let select = sql!(
            "SELECT p.key, p.size, COUNT(*) AS chunks, COUNT(c.base) AS deltas,
                 CAST(SUM(c.stored_size) AS BIGINT) AS bytes, MAX(c.damaged) = 1 AS damaged
             FROM (SELECT key, size FROM packs WHERE examined = 0 AND key > ? AND writer_id IS NULL
                     AND EXISTS (SELECT 1 FROM chunks WHERE pack = packs.key) ORDER BY key LIMIT 256) p
                 JOIN chunks c ON c.pack = p.key
             GROUP BY p.key, p.size ORDER BY p.key",
            after
        );
        self.all(select).await
    }

    /// The first step of a full scan: notes every holder and pack.
    pub async fn unexamine_all(&mut self) -> Result<()> {
        self.run(sql!("UPDATE holders SET examined = 0 WHERE examined = 1")).await?;
        self.run(sql!("UPDATE packs SET examined = 0 WHERE examined = 1")).await.map(drop)
    }

    /// The next step: notes the unreferenced among the chunks that follow a hash, and returns the last of those chunks.
    pub async fn scan_chunks(&mut self, after: Option<Digest>) -> Result<Option<Digest>> {
        let after = || after.map_or(Vec::new(), |hash| hash.0.to_vec());
        let page = "SELECT hash FROM (SELECT hash FROM chunks WHERE hash > ? ORDER BY hash LIMIT 20000) page
            ORDER BY hash DESC LIMIT 1";
        let last = self.optional_value(sql!(page, after())).await?;
        let insert = "INSERT INTO released_chunks (hash) SELECT hash FROM chunks WHERE hash > ? AND hash <= ?";
        self.run(sql!(insert, after(), last).then(sql!(UNREFERENCED))).await?;
        Ok(last)
    }

    pub async fn set_scan_due(&mut self, is_due: bool) -> Result<()> {
        self.run(sql!("UPDATE instance SET scan_due = ?", is_due)).await.map(drop)
    }

    /// The chunks that a collection would delete, were these versions purged first. It reads every row.
    pub async fn garbage(&mut self, versions: &[VersionId]) -> Result<Vec<Garbage>> {
        let doomed = sql!("WITH RECURSIVE doomed (id) AS").then(self.integers(json(&versions)));
        let select = sql!(
            ", kept (id) AS (
                 SELECT id FROM holders WHERE lease_until >= ?
                 UNION SELECT source_id FROM versions WHERE id NOT IN (SELECT id FROM doomed)
                 UNION SELECT holder_id FROM casts WHERE version_id NOT IN (SELECT id FROM doomed)
                 UNION SELECT source_id FROM cast_jobs WHERE source_id IS NOT NULL
                 UNION SELECT holder_id FROM tasks WHERE holder_id IS NOT NULL
                 UNION SELECT holder_id FROM draft_files JOIN drafts ON id = draft_id WHERE expires_at > ?
                 UNION SELECT source_id FROM uploads JOIN holders ON holders.id = holder_id WHERE lease_until >= ?),
             live (hash) AS (
                 SELECT r.chunk FROM refs r JOIN kept k ON k.id = r.holder_id
                 UNION SELECT c.base FROM chunks c JOIN live l ON l.hash = c.hash WHERE c.base IS NOT NULL)
             SELECT COUNT(*) - COUNT(l.hash) AS chunks,
                 CAST(SUM(CASE WHEN l.hash IS NULL THEN c.stored_size ELSE 0 END) AS BIGINT) AS bytes,
                 CASE WHEN COUNT(l.hash) = 0 THEN p.size END AS emptied
             FROM packs p JOIN chunks c ON c.pack = p.key LEFT JOIN live l ON l.hash = c.hash
             GROUP BY p.key, p.size HAVING COUNT(l.hash) < COUNT(*)",
            Time::now(),
            Time::now(),
            Time::now(),
        );
        self.all(doomed.then(select)).await
    }
}
