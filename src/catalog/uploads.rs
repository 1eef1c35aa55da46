//! Resumable uploads.

use sqlx::Result;

use super::sql::{BATCH, Conn, digest, sql};
use crate::records::{Digest, HolderId, Time};

#[derive(Debug, Clone)]
pub struct Resumable {
    pub id: String,
    pub holder: HolderId,
    pub owner: String,
    pub name: String,
    /// The `Upload-Metadata` header, as it came.
    pub metadata: String,
    pub size: u64,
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
            "SELECT u.holder_id, u.owner, u.name, u.metadata, u.size, u.received, h.lease_until
             FROM uploads u JOIN holders h ON h.id = u.holder_id WHERE u.id = ? AND h.lease_until > ?",
            id,
            Time::now(),
        );
        let upload = |(holder, owner, name, metadata, size, received, until): (_, _, _, _, i64, i64, _)| Resumable {
            id: id.into(),
            holder,
            owner,
            name,
            metadata,
            size: size as u64,
            received: received as u64,
            expires_at: Time(until),
        };
        Ok(self.optional(select).await?.map(upload))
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
        let rows = self.all(sql!("SELECT chunk FROM upload_parts WHERE upload_id = ? ORDER BY start", id)).await?;
        rows.into_iter().map(|(chunk,)| digest(chunk)).collect()
    }
}
