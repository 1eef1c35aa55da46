//! Holders: their leases, their manifests, and the mark that a manifest is damaged.

use sqlx::FromRow;

use super::sql::sql;
use super::{Conn, Result};
use crate::records::{Digest, HolderId, ModelName, Time};

/// A manifest that is still in the database.
#[derive(FromRow)]
pub struct Format1Manifest {
    pub holder: HolderId,
    pub digest: Option<Digest>,
    pub body: Vec<u8>,
}

const FORMAT_1: &str =
    "SELECT h.id AS holder, h.manifest AS digest, m.body FROM manifests m JOIN holders h ON h.id = m.holder_id";

#[derive(PartialEq, Eq, Hash, FromRow)]
pub struct VersionHolder {
    pub model: ModelName,
    pub number: i64,
    pub holder: HolderId,
    pub is_deleted: bool,
}

impl Conn {
    /// Its id is random. A database that is put back to an earlier state would give out a row number again, and a
    /// writer that still had it would then commit another's content.
    pub async fn new_holder(&mut self, lease_until: Time) -> Result<HolderId> {
        let id = HolderId(rand::random_range(1..i64::MAX));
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

    pub async fn set_manifest_digest(&mut self, holder: HolderId, digest: Digest) -> Result<()> {
        self.run(sql!("UPDATE holders SET manifest = ? WHERE id = ?", digest, holder)).await.map(drop)
    }

    pub async fn format_1_manifest(&mut self, holder: HolderId) -> Result<Option<Format1Manifest>> {
        self.optional(sql!(FORMAT_1).then(sql!("WHERE h.id = ?", holder))).await
    }

    pub async fn has_format_1_manifest(&mut self, holder: HolderId) -> Result<bool> {
        self.value(sql!("SELECT EXISTS (SELECT 1 FROM manifests WHERE holder_id = ?)", holder)).await
    }

    /// Some of those that can be moved to the bucket.
    pub async fn format_1_manifests(&mut self) -> Result<Vec<Format1Manifest>> {
        self.all(sql!(FORMAT_1).then(sql!("WHERE h.damaged = 0 LIMIT 16"))).await
    }

    pub async fn forget_format_1_manifest(&mut self, holder: HolderId) -> Result<()> {
        self.run(sql!("DELETE FROM manifests WHERE holder_id = ?", holder)).await.map(drop)
    }

    /// Nothing if the holder has been collected, or if no digest is recorded.
    pub async fn manifest_digest(&mut self, holder: HolderId) -> Result<Option<Digest>> {
        self.optional_value(sql!("SELECT manifest FROM holders WHERE id = ? AND manifest IS NOT NULL", holder)).await
    }

    /// Some of the manifests that were stored before digests were kept.
    pub async fn manifests_without_digests(&mut self) -> Result<Vec<Format1Manifest>> {
        self.all(sql!(FORMAT_1).then(sql!("WHERE h.manifest IS NULL LIMIT 64"))).await
    }

    pub async fn has_holder(&mut self, holder: HolderId) -> Result<bool> {
        self.value(sql!("SELECT EXISTS (SELECT 1 FROM holders WHERE id = ?)", holder)).await
    }

    pub async fn mark_manifest_damaged(&mut self, holder: HolderId) -> Result<()> {
        self.run(sql!("UPDATE holders SET damaged = 1 WHERE id = ?", holder)).await.map(drop)
    }

    /// Every version with each of its holders, in order.
    pub async fn version_holders(&mut self) -> Result<Vec<VersionHolder>> {
        let select = sql!(
            "SELECT m.name AS model, v.number, v.source_id AS holder, v.deleted_at IS NOT NULL AS is_deleted
                 FROM versions v JOIN models m ON m.id = v.model_id
             UNION SELECT m.name, v.number, c.holder_id, v.deleted_at IS NOT NULL
                 FROM casts c JOIN versions v ON v.id = c.version_id JOIN models m ON m.id = v.model_id
             ORDER BY 1, 2"
        );
        self.all(select).await
    }
}
