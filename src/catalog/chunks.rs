//! Chunks, and the references to them. Foreign keys decide what is alive; no counter or clock can free data in use.

use std::collections::{BTreeSet, HashSet};

use indexmap::IndexMap;
use sqlx::FromRow;

use super::sql::{BATCH, Sql, sql};
use super::{Conn, ObjectKey, Result};
use crate::records::{Digest, HolderId};

/// Where a chunk is stored.
#[derive(Debug, Clone, PartialEq, FromRow)]
pub struct Location {
    pub hash: Digest,
    /// Of the plain bytes.
    #[sqlx(try_from = "i64")]
    pub size: u64,
    pub pack: ObjectKey,
    #[sqlx(try_from = "i64")]
    pub start: u64,
    #[sqlx(try_from = "i64")]
    pub stored_size: u64,
    /// The chunk that this one is a delta against, and how many such links lead on from it.
    pub base: Option<Digest>,
    pub depth: i64,
    pub damaged: bool,
}

impl Conn {
    /// References those of the chunks that are stored, and returns them. Damaged ones count only if `any` is set.
    pub async fn claim_chunks(&mut self, holder: HolderId, hashes: &[Digest], any: bool) -> Result<HashSet<Digest>> {
        let mut claimed = HashSet::new();
        for batch in hashes.chunks(BATCH) {
            let select =
                sql!("SELECT hash FROM chunks WHERE damaged <= ? AND hash IN", any).list(batch.iter().copied());
            let select = select.then(self.locking("ORDER BY hash FOR KEY SHARE"));
            let found: Vec<Digest> = self.column(select).await?;
            self.reference(holder, &found).await?;
            claimed.extend(found);
        }
        Ok(claimed)
    }

    async fn reference(&mut self, holder: HolderId, hashes: &[Digest]) -> Result<()> {
        if !hashes.is_empty() {
            let rows = hashes.iter().map(|&hash| [holder.into(), hash.into()]);
            self.run(
                sql!("INSERT INTO refs (holder_id, chunk) VALUES").rows(rows).then(sql!("ON CONFLICT DO NOTHING")),
            )
            .await?;
        }
        Ok(())
    }

    pub async fn release_chunks(&mut self, holder: HolderId, hashes: BTreeSet<Digest>) -> Result<()> {
        for batch in Vec::from_iter(hashes).chunks(BATCH) {
            let delete = sql!("DELETE FROM refs WHERE holder_id = ? AND chunk IN", holder).list(batch.iter().copied());
            self.run(delete).await?;
            self.note_released(batch).await?;
        }
        Ok(())
    }

    /// Records and references the chunks of sealed packs, and says how many it took.
    ///
    /// A chunk that another writer stored first stays where it is, unless it is damaged. A repair is never a delta, so
    /// links to bases cannot form a cycle.
    pub async fn add_chunks(&mut self, holder: HolderId, mut chunks: Vec<&Location>) -> Result<u64> {
        let mut taken = 0;
        // One order for all writers, so that they cannot deadlock.
        chunks.sort_by_key(|chunk| chunk.hash);
        for batch in chunks.chunks(BATCH) {
            let rows = batch.iter().map(|c| {
                [
                    c.hash.into(),
                    c.size.into(),
                    (&c.pack).into(),
                    c.start.into(),
                    c.stored_size.into(),
                    c.base.into(),
                    c.depth.into(),
                ]
            });
            let repair = sql!(
                "ON CONFLICT (hash) DO UPDATE SET pack = excluded.pack, start = excluded.start,
                     stored_size = excluded.stored_size, base = NULL, depth = 0, damaged = 0
                 WHERE chunks.damaged = 1 AND excluded.base IS NULL"
            );
            let insert =
                sql!("INSERT INTO chunks (hash, size, pack, start, stored_size, base, depth) VALUES").rows(rows);
            taken += self.run(insert.then(repair)).await?;
            self.reference(holder, &batch.iter().map(|chunk| chunk.hash).collect::<Vec<_>>()).await?;
        }
        Ok(taken)
    }

    pub(super) async fn locations(&mut self, condition: Sql) -> Result<Vec<Location>> {
        let select =
            "SELECT hash, size, pack, start, stored_size, base, depth, damaged = 1 AS damaged FROM chunks WHERE";
        self.all(sql!(select).then(condition)).await
    }

    pub async fn chunks_in(&mut self, pack: &ObjectKey) -> Result<Vec<Location>> {
        self.locations(sql!("pack = ? ORDER BY start", pack)).await
    }

    pub async fn chunks_of(&mut self, holder: HolderId) -> Result<HashSet<Digest>> {
        Ok(self.column(sql!("SELECT chunk FROM refs WHERE holder_id = ?", holder)).await?.into_iter().collect())
    }

    pub async fn count_references(&mut self, holder: HolderId) -> Result<usize> {
        Ok(self.value::<i64>(sql!("SELECT COUNT(*) FROM refs WHERE holder_id = ?", holder)).await? as usize)
    }

    /// Where those of the chunks that are stored lie, and all their bases.
    pub async fn locate(&mut self, mut hashes: Vec<Digest>) -> Result<IndexMap<Digest, Location>> {
        let mut found = IndexMap::with_capacity(hashes.len());
        while !hashes.is_empty() {
            hashes.sort_unstable();
            hashes.dedup();
            let mut bases = Vec::new();
            for batch in hashes.chunks(BATCH) {
                for location in self.locations(sql!("hash IN").list(batch.iter().copied())).await? {
                    bases.extend(location.base);
                    found.insert(location.hash, location);
                }
            }
            hashes = bases.into_iter().filter(|base| !found.contains_key(base)).collect();
        }
        Ok(found)
    }

    /// Marks a chunk, unless it has moved since it was read.
    pub async fn mark_damaged(&mut self, chunk: &Location) -> Result<()> {
        self.mark_damaged_where(sql!("hash = ? AND pack = ?", chunk.hash, &chunk.pack)).await
    }

    pub async fn mark_pack_damaged(&mut self, pack: &ObjectKey) -> Result<()> {
        self.mark_damaged_where(sql!("pack = ?", pack)).await
    }

    /// Marks some chunks, and every delta that depends on one.
    async fn mark_damaged_where(&mut self, condition: Sql) -> Result<()> {
        let first = sql!("WITH RECURSIVE broken (hash) AS (SELECT hash FROM chunks WHERE").then(condition);
        let update = sql!(
            "UNION SELECT c.hash FROM chunks c JOIN broken b ON c.base = b.hash)
             UPDATE chunks SET damaged = 1 WHERE hash IN (SELECT hash FROM broken)"
        );
        self.run(first.then(update)).await.map(drop)
    }

    pub async fn packs_with_damage(&mut self) -> Result<Vec<ObjectKey>> {
        self.column(sql!("SELECT DISTINCT pack FROM chunks WHERE damaged = 1")).await
    }

    pub async fn mark_sound(&mut self, chunk: &Location) -> Result<()> {
        self.run(sql!("UPDATE chunks SET damaged = 0 WHERE hash = ? AND pack = ?", chunk.hash, &chunk.pack))
            .await
            .map(drop)
    }

    pub async fn has_damaged_chunks(&mut self, holder: HolderId) -> Result<bool> {
        let count = sql!(
            "SELECT COUNT(*) FROM chunks c WHERE c.damaged = 1 AND EXISTS (SELECT 1 FROM refs r WHERE r.holder_id = ? AND r.chunk = c.hash)",
            holder
        );
        Ok(self.value::<i64>(count).await? > 0)
    }
}
