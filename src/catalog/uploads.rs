//! Resumable uploads.

use sqlx::FromRow;

use super::sql::{BATCH, sql};
use super::{Conn, Result};
use crate::records::{Digest, HolderId, Time};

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
}

impl Conn {
    pub async fn insert_upload(&mut self, upload: &Resumable) -> Result<()> {
        let Resumable { id, holder, owner, name, metadata, size, .. } = upload.clone();
        self.run(sql!(
            "INSERT INTO uploads (id, holder_id, owner, name, metadata, size) VALUES (?, ?, ?, ?, ?, ?)",
            id,
            holder,
            owner,
            name,
            metadata,
            size
        ))
        .await
        .map(drop)
    }

    /// An upload that has not expired.
    pub async fn upload(&mut self, id: &str) -> Result<Option<Resumable>> {
        let select = sql!(
            "SELECT u.id, u.holder_id AS holder, u.owner, u.name, u.metadata, u.size, u.received,
                 h.lease_until AS expires_at
             FROM uploads u JOIN holders h ON h.id = u.holder_id WHERE u.id = ? AND h.lease_until > ?",
            id,
            Time::now(),
        );
        self.optional(select).await
    }

    /// Appends chunks, each given with its start. False if another request has appended since `from`.
    pub async fn append_to_upload(&mut self, id: &str, from: u64, to: u64, parts: &[(u64, Digest)]) -> Result<bool> {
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
}
