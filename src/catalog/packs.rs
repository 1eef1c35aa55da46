//! Packs, and the trash in which objects wait to be deleted.
//!
//! A pack has its row before it is written, and belongs to its writer until it is sealed. Its key is never used again.

use sqlx::FromRow;

use super::sql::{BATCH, sql};
use super::{Conn, Result};
use crate::records::{HolderId, RecordKey, Time, random_id};

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum PackKind {
    /// Chunks of versions.
    Data,
    /// Pages of manifests.
    Manifests,
    /// Chunks of files that wait to be published. No version depends on one, so it needs no grace period.
    Staged,
}

impl PackKind {
    pub const ALL: [Self; 3] = [Self::Data, Self::Manifests, Self::Staged];

    pub fn folder(self) -> &'static str {
        match self {
            Self::Data => "packs",
            Self::Manifests => "manifests",
            Self::Staged => "staged",
        }
    }
}

/// An object's path in the bucket, except that a data pack goes by its name alone.
#[derive(Debug, Clone, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct ObjectKey(pub(super) String);

impl ObjectKey {
    pub const RECORDS: &str = "records";

    pub fn new(folder: &str, name: &str) -> Self {
        Self(if folder == PackKind::Data.folder() { name.into() } else { format!("{folder}/{name}") })
    }

    pub fn new_pack(kind: PackKind) -> Self {
        Self::new(kind.folder(), &random_id())
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    pub fn folder(&self) -> &str {
        self.0.split_once('/').map_or(PackKind::Data.folder(), |(folder, _)| folder)
    }

    pub fn name(&self) -> &str {
        self.0.split_once('/').map_or(&self.0, |(_, name)| name)
    }

    pub fn kind(&self) -> PackKind {
        PackKind::ALL.into_iter().find(|kind| kind.folder() == self.folder()).unwrap_or(PackKind::Data)
    }

    pub fn is_staged(&self) -> bool {
        self.kind() == PackKind::Staged
    }

    /// Where the index of a format 1 pack is kept.
    pub fn index_beside(&self) -> Self {
        Self::new("indexes", self.name())
    }
}

impl From<&RecordKey> for ObjectKey {
    fn from(key: &RecordKey) -> Self {
        Self::new(Self::RECORDS, &key.to_string())
    }
}

#[derive(Clone, FromRow)]
pub struct StoredObject {
    pub key: ObjectKey,
    #[sqlx(try_from = "i64")]
    pub size: u64,
}

#[derive(FromRow)]
struct DeletedPack {
    #[sqlx(flatten)]
    pack: StoredObject,
    is_format_1: bool,
}

impl Conn {
    /// Records a pack that is about to be written.
    pub async fn new_pack(&mut self, writer: HolderId, key: &ObjectKey, size: u64) -> Result<()> {
        let insert = "INSERT INTO packs (key, writer_id, size, indexed) VALUES (?, ?, ?, 'inside')";
        self.run(sql!(insert, key, writer, size)).await.map(drop)
    }

    /// Marks packs as written. False if their writer has been collected, and so they may be.
    pub async fn seal_packs(&mut self, writer: HolderId, keys: &[&ObjectKey]) -> Result<bool> {
        let update = sql!("UPDATE packs SET writer_id = NULL WHERE writer_id = ? AND key IN", writer);
        Ok(self.run(update.list(keys.iter().copied())).await? == keys.len() as u64)
    }

    /// A page of all sealed packs.
    pub async fn pack_keys(&mut self, after: &ObjectKey) -> Result<Vec<ObjectKey>> {
        let select = "SELECT key FROM packs WHERE key > ? AND writer_id IS NULL ORDER BY key LIMIT ?";
        self.column(sql!(select, after, BATCH as i64)).await
    }

    /// Some of the format 1 packs that have no index yet.
    pub async fn unindexed_packs(&mut self) -> Result<Vec<ObjectKey>> {
        self.column(sql!("SELECT key FROM packs WHERE indexed = 'missing' AND writer_id IS NULL LIMIT 64")).await
    }

    pub async fn mark_indexed(&mut self, packs: &[ObjectKey]) -> Result<()> {
        self.run(sql!("UPDATE packs SET indexed = 'beside' WHERE key IN").list(packs)).await.map(drop)
    }

    /// Says whether the next collection can pass over these packs. It always looks at staged ones.
    pub async fn mark_packs_examined(&mut self, packs: &[&ObjectKey], examined: bool) -> Result<()> {
        let mut packs: Vec<&ObjectKey> = packs.iter().copied().filter(|pack| !pack.is_staged()).collect();
        packs.sort();
        packs.dedup();
        for batch in packs.chunks(BATCH) {
            self.run(sql!("UPDATE packs SET examined = ? WHERE key IN", examined).list(batch.iter().copied())).await?;
        }
        Ok(())
    }

    /// Moves some packs that have lost their last chunk to the trash, and returns them.
    pub async fn trash_empty_packs(&mut self, only_staged: bool) -> Result<Vec<StoredObject>> {
        let delete = sql!(
            "DELETE FROM packs WHERE key IN (
                 SELECT p.key FROM packs p WHERE p.examined = 0 AND p.writer_id IS NULL AND p.key LIKE ?
                     AND NOT EXISTS (SELECT 1 FROM chunks WHERE pack = p.key) LIMIT ?",
            if only_staged { "staged/%" } else { "%" },
            BATCH as i64
        );
        let returning = sql!(") RETURNING key, size, indexed <> 'inside' AS is_format_1");
        let delete = delete.then(self.locking("FOR UPDATE SKIP LOCKED")).then(returning);
        let mut objects = Vec::new();
        for DeletedPack { pack, is_format_1 } in self.all(delete).await? {
            objects.extend(is_format_1.then(|| StoredObject { key: pack.key.index_beside(), size: 0 }));
            objects.push(pack);
        }
        self.trash(&objects, Time::now()).await?;
        Ok(objects)
    }

    /// Moves those of a writer's packs that are not sealed to the trash, and returns them.
    pub async fn trash_unsealed_packs(&mut self, writer: HolderId, keys: &[&ObjectKey]) -> Result<Vec<StoredObject>> {
        let delete = sql!("DELETE FROM packs WHERE writer_id = ? AND key IN", writer).list(keys.iter().copied());
        let packs = self.all(delete.then(sql!("RETURNING key, size"))).await?;
        self.trash(&packs, Time::now()).await?;
        Ok(packs)
    }

    /// Their grace period runs from `since`. Records and indexes count as having no size.
    pub async fn trash(&mut self, objects: &[StoredObject], since: Time) -> Result<()> {
        for batch in objects.chunks(BATCH) {
            let rows = batch.iter().map(|object| [(&object.key).into(), object.size.into(), since.into()]);
            let insert = sql!("INSERT INTO trash (key, size, trashed_at) VALUES").rows(rows);
            self.run(insert.then(sql!("ON CONFLICT DO NOTHING"))).await?;
        }
        Ok(())
    }

    pub async fn expired_trash(&mut self, before: Time, limit: i64) -> Result<Vec<StoredObject>> {
        self.all(sql!("SELECT key, size FROM trash WHERE trashed_at <= ? LIMIT ?", before, limit)).await
    }

    pub async fn trash_bytes(&mut self) -> Result<u64> {
        self.value(sql!("SELECT CAST(COALESCE(SUM(size), 0) AS BIGINT) FROM trash")).await.map(i64::cast_unsigned)
    }

    pub async fn forget_trash(&mut self, keys: &[ObjectKey]) -> Result<()> {
        self.run(sql!("DELETE FROM trash WHERE key IN").list(keys)).await.map(drop)
    }

    /// Those of some keys that a pack or the trash has.
    pub async fn known_keys(&mut self, keys: &[&ObjectKey]) -> Result<Vec<ObjectKey>> {
        let among = |select| sql!(select).list(keys.iter().copied());
        let select =
            among("SELECT key FROM packs WHERE key IN").then(among("UNION ALL SELECT key FROM trash WHERE key IN"));
        self.column(select).await
    }
}
