//! Each holder's manifest, its digest, and the mark that it is damaged.

use sqlx::Result;

use super::sql::{Conn, digest, sql};
use crate::records::{Digest, HolderId, ModelId, VersionId};

pub struct StoredManifest {
    pub format: i64,
    pub body: Vec<u8>,
}

impl Conn {
    pub async fn put_manifest(&mut self, holder: HolderId, manifest: &StoredManifest, digest: Digest) -> Result<()> {
        let insert = "INSERT INTO manifests (holder_id, format, body) VALUES (?, ?, ?)";
        self.run(sql!(insert, holder, manifest.format, manifest.body.clone())).await?;
        self.set_manifest_digest(holder, digest).await
    }

    pub async fn set_manifest_digest(&mut self, holder: HolderId, digest: Digest) -> Result<()> {
        self.run(sql!("UPDATE holders SET manifest = ? WHERE id = ?", digest, holder)).await.map(drop)
    }

    pub async fn manifest(&mut self, holder: HolderId) -> Result<Option<StoredManifest>> {
        let row = self.optional(sql!("SELECT format, body FROM manifests WHERE holder_id = ?", holder)).await?;
        Ok(row.map(|(format, body)| StoredManifest { format, body }))
    }

    /// Nothing if the holder has been collected, or if no digest is recorded.
    pub async fn manifest_digest(&mut self, holder: HolderId) -> Result<Option<Digest>> {
        let select = sql!("SELECT manifest FROM holders WHERE id = ? AND manifest IS NOT NULL", holder);
        self.optional(select).await?.map(|(bytes,)| digest(bytes)).transpose()
    }

    /// The holders whose manifests were stored before digests were recorded.
    pub async fn manifests_without_digests(&mut self) -> Result<Vec<HolderId>> {
        let select = sql!("SELECT h.id FROM holders h JOIN manifests m ON m.holder_id = h.id WHERE h.manifest IS NULL");
        Ok(self.all(select).await?.into_iter().map(|(id,)| id).collect())
    }

    pub async fn has_holder(&mut self, holder: HolderId) -> Result<bool> {
        Ok(self.number(sql!("SELECT COUNT(*) FROM holders WHERE id = ?", holder)).await? > 0)
    }

    pub async fn mark_manifest_damaged(&mut self, holder: HolderId) -> Result<()> {
        self.run(sql!("UPDATE holders SET damaged = 1 WHERE id = ?", holder)).await.map(drop)
    }

    /// The versions that a publish with this fingerprint should examine: the model's newest such one, and any that is
    /// marked damaged.
    pub async fn versions_to_examine(&mut self, model: Option<ModelId>, fingerprint: Digest) -> Result<Vec<VersionId>> {
        let select = sql!(
            "SELECT id FROM versions WHERE model_id = ?
                 AND number = (SELECT MAX(number) FROM versions WHERE model_id = ? AND fingerprint = ?)
             UNION SELECT id FROM versions WHERE fingerprint = ? AND source_id IN (
                 SELECT id FROM holders WHERE damaged = 1)
             UNION SELECT id FROM versions WHERE fingerprint = ? AND id IN (
                 SELECT version_id FROM casts WHERE holder_id IN (SELECT id FROM holders WHERE damaged = 1))",
            model,
            model,
            fingerprint,
            fingerprint,
            fingerprint,
        );
        Ok(self.all(select).await?.into_iter().map(|(id,)| id).collect())
    }
}
