//! Resumable uploads.

use sqlx::FromRow;

use super::sql::{BATCH, sql};
use super::{Conn, Result};
use crate::records::{Digest, HolderId, Time, random_id};

#[derive(Debug, Clone, FromRow)]
pub struct Resumable {
    pub id: String,
    pub holder: HolderId,
    pub owner: String,
    pub name: String,
    /// The `Upload-Metadata` header, as it came.
    pub metadata: String,
    #[sqlx(try_from = "i64")]
    pub size: u64,
    #[sqlx(try_from = "i64")]
    pub received: u64,
    pub expires_at: Time,
    /// Once it has been published: the holder that has it as a file, and that file's digest.
    pub source: Option<HolderId>,
    pub sha256: Option<Digest>,
}

impl Conn {
    /// Its holder has no process to renew it, and lasts until the upload expires.
    pub async fn insert_upload(
        &mut self,
        owner: &str,
        name: &str,
        metadata: &str,
        size: u64,
        expires_at: Time,
    ) -> Result<Resumable> {
        let id = random_id();
        let holder = self.new_holder(expires_at).await?;
        let insert = "INSERT INTO uploads (id, holder_id, owner, name, metadata, size) VALUES (?, ?, ?, ?, ?, ?)";
        self.run(sql!(insert, id.as_str(), holder, owner, name, metadata, size)).await?;
        let [owner, name, metadata] = [owner, name, metadata].map(String::from);
        Ok(Resumable { id, holder, owner, name, metadata, size, received: 0, expires_at, source: None, sha256: None })
    }

    /// An upload that has not expired.
    pub async fn upload(&mut self, id: &str) -> Result<Option<Resumable>> {
        let select = sql!(
            "SELECT u.id, u.holder_id AS holder, u.owner, u.name, u.metadata, u.size, u.received,
                 h.lease_until AS expires_at, u.source_id AS source, u.sha256
             FROM uploads u JOIN holders h ON h.id = u.holder_id WHERE u.id = ? AND h.lease_until > ?",
            id,
            Time::now(),
        );
        self.optional(select).await
    }

    /// Appends chunks, each given with its start, and takes the upload's new expiry. False if another request has
    /// appended since it was read.
    pub async fn append_to_upload(&mut self, upload: &Resumable, to: u64, parts: &[(u64, Digest)]) -> Result<bool> {
        let id = upload.id.as_str();
        let from = upload.received;
        self.renew_lease(upload.holder, upload.expires_at).await?;
        if self.run(sql!("UPDATE uploads SET received = ? WHERE id = ? AND received = ?", to, id, from)).await? == 0 {
            return Ok(false);
        }
        for batch in parts.chunks(BATCH) {
            let rows = batch.iter().map(|&(start, chunk)| [id.into(), start.into(), chunk.into()]);
            self.run(sql!("INSERT INTO upload_parts (upload_id, start, chunk) VALUES").rows(rows)).await?;
        }
        Ok(true)
    }

    pub async fn upload_chunks(&mut self, id: &str) -> Result<Vec<Digest>> {
        self.column(sql!("SELECT chunk FROM upload_parts WHERE upload_id = ? ORDER BY start", id)).await
    }

    /// Points an upload at the source of the version that it became. False if it has gone, or has one already.
    pub async fn mark_upload_published(&mut self, id: &str, source: HolderId, sha256: Digest) -> Result<bool> {
        let update = "UPDATE uploads SET source_id = ?, sha256 = ? WHERE id = ? AND source_id IS NULL";
        let is_marked = self.run(sql!(update, source, sha256, id)).await? == 1;
        self.run(sql!("DELETE FROM upload_parts WHERE upload_id = ?", id)).await?;
        Ok(is_marked)
    }

    pub async fn delete_upload(&mut self, upload: &Resumable) -> Result<()> {
        self.set_lease(upload.holder, Time(0)).await?;
        self.run(sql!("DELETE FROM uploads WHERE id = ?", upload.id.as_str())).await.map(drop)
    }

    pub async fn delete_expired_uploads(&mut self) -> Result<()> {
        let delete = "DELETE FROM uploads WHERE (SELECT lease_until FROM holders WHERE id = holder_id) < ?";
        self.run(sql!(delete, Time::now())).await.map(drop)
    }
}
