//! Drafts and their files. Every change to a draft first locks its row.

use sqlx::FromRow;

use super::sql::{Sql, sql};
use super::{Conn, Result};
use crate::records::{Digest, DraftId, DraftKey, FileInfo, HolderId, ModelName, Time};

#[derive(FromRow)]
pub struct DraftRow {
    pub id: DraftId,
    pub key: DraftKey,
    pub created_at: Time,
    pub expires_at: Time,
    pub published: bool,
    /// Once it is published: the holder that has its files, until that is collected.
    pub source: Option<HolderId>,
}

#[derive(Clone, PartialEq, FromRow)]
pub struct DraftFile {
    pub name: String,
    #[sqlx(try_from = "i64")]
    pub size: u64,
    pub sha256: Digest,
    /// Until the draft is published.
    pub holder: Option<HolderId>,
}

impl From<DraftFile> for FileInfo {
    fn from(DraftFile { name, size, sha256, .. }: DraftFile) -> Self {
        Self { name, size, sha256 }
    }
}

impl Conn {
    async fn drafts_where(&mut self, model: &ModelName, condition: Sql) -> Result<Vec<DraftRow>> {
        let select = "SELECT id, key, created_at, expires_at, published = 1 AS published, source_id AS source
            FROM drafts WHERE model = ? AND expires_at > ?";
        self.all(sql!(select, model, Time::now()).then(condition)).await
    }

    pub async fn draft(&mut self, model: &ModelName, key: &DraftKey) -> Result<Option<DraftRow>> {
        Ok(self.drafts_where(model, sql!("AND key = ?", key)).await?.pop())
    }

    /// Some of those that are not published, by key.
    pub async fn open_drafts(&mut self, model: &ModelName, skip: usize, limit: u64) -> Result<Vec<DraftRow>> {
        self.drafts_where(model, sql!("AND published = 0 ORDER BY key LIMIT ? OFFSET ?", limit, skip as u64)).await
    }

    /// Locks a draft and puts off its expiry. One that is published or expired gives way to an empty one, so that files
    /// of two checkpoints never mix.
    pub async fn open_draft(&mut self, model: &ModelName, key: &DraftKey, expires_at: Time) -> Result<DraftId> {
        let now = Time::now();
        let lock = "INSERT INTO drafts (model, key, created_at, expires_at) VALUES (?, ?, ?, ?)
            ON CONFLICT (model, key) DO UPDATE SET published = drafts.published RETURNING id";
        let id: DraftId = self.value(sql!(lock, model, key, now, expires_at)).await?;
        let reset = "UPDATE drafts SET published = 0, source_id = NULL, created_at = ?
            WHERE id = ? AND (published = 1 OR expires_at <= ?)";
        if self.run(sql!(reset, now, id, now)).await? == 1 {
            self.run(sql!("DELETE FROM draft_files WHERE draft_id = ?", id)).await?;
        }
        self.set_draft_expiry(id, expires_at).await.map(|()| id)
    }

    pub async fn lock_draft(&mut self, draft: DraftId) -> Result<()> {
        self.run(sql!("UPDATE drafts SET published = published WHERE id = ?", draft)).await.map(drop)
    }

    pub async fn set_draft_expiry(&mut self, draft: DraftId, expires_at: Time) -> Result<()> {
        self.run(sql!("UPDATE drafts SET expires_at = ? WHERE id = ?", expires_at, draft)).await.map(drop)
    }

    /// By name.
    pub async fn draft_files(&mut self, draft: DraftId) -> Result<Vec<DraftFile>> {
        let select = "SELECT name, size, sha256, holder_id AS holder FROM draft_files WHERE draft_id = ? ORDER BY name";
        self.all(sql!(select, draft)).await
    }

    pub async fn count_draft_files(&mut self, draft: DraftId) -> Result<usize> {
        Ok(self.value::<i64>(sql!("SELECT COUNT(*) FROM draft_files WHERE draft_id = ?", draft)).await? as usize)
    }

    /// Nothing if the file has been replaced or published.
    pub async fn draft_file_chunks(&mut self, holder: HolderId) -> Result<Option<Vec<Digest>>> {
        let select = sql!("SELECT chunks FROM draft_files WHERE holder_id = ?", holder);
        let joined: Option<Vec<u8>> = self.optional_value(select).await?;
        Ok(joined.map(|bytes| bytes.as_chunks().0.iter().copied().map(Digest).collect()))
    }

    /// Returns the holder of the file that it replaces.
    pub async fn put_draft_file(
        &mut self,
        draft: DraftId,
        file: &DraftFile,
        chunks: &[Digest],
    ) -> Result<Option<HolderId>> {
        let replaced = self.delete_draft_file(draft, &file.name).await?;
        let insert =
            "INSERT INTO draft_files (draft_id, name, size, sha256, holder_id, chunks) VALUES (?, ?, ?, ?, ?, ?)";
        let joined = Vec::from_iter(chunks.iter().flat_map(|hash| hash.0));
        self.run(sql!(insert, draft, file.name.as_str(), file.size, file.sha256, file.holder, joined)).await?;
        Ok(replaced)
    }

    /// Returns its holder.
    pub async fn delete_draft_file(&mut self, draft: DraftId, name: &str) -> Result<Option<HolderId>> {
        let delete = "DELETE FROM draft_files WHERE draft_id = ? AND name = ? RETURNING holder_id";
        Ok(self.optional_value::<Option<HolderId>>(sql!(delete, draft, name)).await?.flatten())
    }

    pub async fn mark_draft_published(&mut self, draft: DraftId, source: HolderId) -> Result<()> {
        self.run(sql!("UPDATE drafts SET published = 1, source_id = ? WHERE id = ?", source, draft)).await?;
        let update = "UPDATE draft_files SET holder_id = NULL, chunks = ? WHERE draft_id = ?";
        self.run(sql!(update, Vec::new(), draft)).await.map(drop)
    }

    pub async fn delete_draft(&mut self, draft: DraftId) -> Result<()> {
        self.run(sql!("DELETE FROM drafts WHERE id = ?", draft)).await.map(drop)
    }

    pub async fn delete_expired_drafts(&mut self) -> Result<()> {
        self.run(sql!("DELETE FROM drafts WHERE expires_at <= ?", Time::now())).await.map(drop)
    }
}
