//! Holders, packs and chunks. Foreign keys decide what is alive; no counter or clock can free data in use.

use std::collections::{BTreeSet, HashMap, HashSet};

use sqlx::Result;

use super::sql::{BATCH, Conn, Sql, digest, sql};
use crate::records::{Digest, HolderId, Time, random_id};

/// Where a chunk is stored.
#[derive(Debug, Clone, PartialEq)]
pub struct Location {
    pub hash: Digest,
    /// Of the plain bytes.
    pub size: u64,
    pub pack: String,
    pub start: u64,
    pub stored_size: u64,
    /// The chunk that this one is a delta against, and how many such links lead on from it.
    pub base: Option<Digest>,
    pub depth: i64,
    pub damaged: bool,
}

type LocationRow = (Vec<u8>, i64, String, i64, i64, Option<Vec<u8>>, i64, i64);

impl Conn {
    /// Its id is random. A database that is put back to an earlier state would give out a row number again, and a
    /// writer that still had it would then commit another's content.
    pub async fn new_holder(&mut self, lease_until: Time) -> Result<HolderId> {
        let id = rand::random_range(1..HolderId::MAX);
        self.run(sql!("INSERT INTO holders (id, lease_until) VALUES (?, ?)", id, lease_until)).await.map(|_| id)
    }

    /// Moves the end of a lease, and locks the holder. False if it has been collected.
    pub async fn set_lease(&mut self, holder: HolderId, until: Time) -> Result<bool> {
        Ok(self.run(sql!("UPDATE holders SET lease_until = ? WHERE id = ?", until, holder)).await? == 1)
    }

    /// Extends a lease, unless it has been ended.
    pub async fn renew_lease(&mut self, holder: HolderId, until: Time) -> Result<()> {
        self.run(sql!("UPDATE holders SET lease_until = ? WHERE id = ? AND lease_until > 0", until, holder))
            .await
            .map(drop)
    }

    /// References those of the chunks that are stored, and returns them. Damaged ones count only if `any` is set.
    pub async fn claim_chunks(&mut self, holder: HolderId, hashes: &[Digest], any: bool) -> Result<HashSet<Digest>> {
        let mut claimed = HashSet::new();
        for batch in hashes.chunks(BATCH) {
            let select =
                sql!("SELECT hash FROM chunks WHERE damaged <= ? AND hash IN", any).list(batch.iter().copied());
            let select = select.then(self.locking("ORDER BY hash FOR KEY SHARE"));
            let found = self
                .all::<(Vec<u8>,)>(select)
                .await?
                .into_iter()
                .map(|(hash,)| digest(hash))
                .collect::<Result<Vec<_>>>()?;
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
            self.run(sql!("DELETE FROM refs WHERE holder_id = ? AND chunk IN", holder).list(batch.iter().copied()))
                .await?;
        }
        Ok(())
    }

    /// Records a pack that is about to be written, under a key that has never been used.
    pub async fn new_pack(&mut self, writer: HolderId, size: u64) -> Result<String> {
        let key = random_id();
        self.run(sql!("INSERT INTO packs (key, writer_id, size) VALUES (?, ?, ?)", key.as_str(), writer, size)).await?;
        Ok(key)
    }

    /// Marks packs as written. False if their writer has been collected, and so they may be.
    pub async fn seal_packs(&mut self, writer: HolderId, keys: &[&str]) -> Result<bool> {
        let update = sql!("UPDATE packs SET writer_id = NULL WHERE writer_id = ? AND key IN", writer);
        Ok(self.run(update.list(keys.iter().copied())).await? == keys.len() as u64)
    }

    /// Records and references the chunks of sealed packs. A chunk that another writer stored first stays where it is,
    /// unless it is damaged. A repair is never a delta, so links to bases cannot form a cycle.
    pub async fn add_chunks(&mut self, holder: HolderId, mut chunks: Vec<&Location>) -> Result<()> {
        // One order for all writers, so that they cannot deadlock.
        chunks.sort_by_key(|chunk| chunk.hash);
        for batch in chunks.chunks(BATCH) {
            let rows = batch.iter().map(|c| {
                [
                    c.hash.into(),
                    c.size.into(),
                    c.pack.as_str().into(),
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
            self.run(
                sql!("INSERT INTO chunks (hash, size, pack, start, stored_size, base, depth) VALUES")
                    .rows(rows)
                    .then(repair),
            )
            .await?;
            self.reference(holder, &batch.iter().map(|chunk| chunk.hash).collect::<Vec<_>>()).await?;
        }
        Ok(())
    }

    pub(super) async fn locations(&mut self, condition: Sql) -> Result<Vec<Location>> {
        let select =
            sql!("SELECT hash, size, pack, start, stored_size, base, depth, damaged FROM chunks WHERE").then(condition);
        let location = |(hash, size, pack, start, stored_size, base, depth, damaged): LocationRow| {
            let (size, start, stored_size) = (size as u64, start as u64, stored_size as u64);
            Ok(Location {
                hash: digest(hash)?,
                size,
                pack,
                start,
                stored_size,
                base: base.map(digest).transpose()?,
                depth,
                damaged: damaged == 1,
            })
        };
        self.all(select).await?.into_iter().map(location).collect()
    }

    /// Where those of the chunks that are stored lie, and all their bases.
    pub async fn locate(&mut self, mut hashes: Vec<Digest>) -> Result<HashMap<Digest, Location>> {
        let mut found = HashMap::new();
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

    /// Marks a chunk, unless it has moved since it was read, and every delta that depends on it.
    pub async fn mark_damaged(&mut self, chunk: &Location) -> Result<()> {
        let update = sql!(
            "WITH RECURSIVE broken (hash) AS (
                 SELECT hash FROM chunks WHERE hash = ? AND pack = ?
                 UNION SELECT c.hash FROM chunks c JOIN broken b ON c.base = b.hash)
             UPDATE chunks SET damaged = 1 WHERE hash IN (SELECT hash FROM broken)",
            chunk.hash,
            chunk.pack.as_str(),
        );
        self.run(update).await.map(drop)
    }

    pub async fn mark_sound(&mut self, chunk: &Location) -> Result<()> {
        self.run(sql!("UPDATE chunks SET damaged = 0 WHERE hash = ? AND pack = ?", chunk.hash, chunk.pack.as_str()))
            .await
            .map(drop)
    }

    pub async fn is_damaged(&mut self, holder: HolderId) -> Result<bool> {
        let count = sql!(
            "SELECT COUNT(*) FROM chunks c WHERE c.damaged = 1 AND EXISTS (SELECT 1 FROM refs r WHERE r.holder_id = ? AND r.chunk = c.hash)",
            holder
        );
        Ok(self.number(count).await? > 0)
    }
}
