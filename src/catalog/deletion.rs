//! Deleting versions, in two steps. A deleted version is hidden from `live_versions`, but keeps its row and its
//! chunks, and can be restored. A purge takes the row, and leaves a tombstone.

use sqlx::FromRow;

use super::columns::json;
use super::sql::{Sql, sql};
use super::{Conn, Result};
use crate::records::{ModelId, ModelName, Time, VersionId};

#[derive(FromRow)]
pub struct RetentionCandidate {
    pub id: VersionId,
    pub number: i64,
    pub ready: bool,
    /// Whether it is locked, or an alias or a job needs it.
    pub pinned: bool,
}

#[derive(FromRow)]
pub struct DeletedVersion {
    pub id: VersionId,
    pub model: ModelId,
}

impl Conn {
    /// A model's versions, newest first.
    pub async fn retention_candidates(&mut self, model: ModelId) -> Result<Vec<RetentionCandidate>> {
        let select = sql!(
            "SELECT v.id, v.number, v.status = 'ready' AS ready,
                 v.locked = 1 OR EXISTS (SELECT 1 FROM aliases WHERE version_id = v.id)
                 OR EXISTS (SELECT 1 FROM cast_jobs WHERE version_id = v.id AND source_id IS NOT NULL)
                 OR EXISTS (SELECT 1 FROM job_sources s WHERE s.model = m.name AND s.number = v.number) AS pinned
             FROM live_versions v JOIN models m ON m.id = v.model_id WHERE v.model_id = ? ORDER BY v.number DESC",
            model
        );
        self.all(select).await
    }

    pub async fn locked_version(&mut self, model: ModelId) -> Result<Option<i64>> {
        self.optional_value(sql!("SELECT number FROM live_versions WHERE model_id = ? AND locked = 1", model)).await
    }

    pub async fn delete_versions(&mut self, versions: &[VersionId]) -> Result<()> {
        let among = self.integers(json(&versions));
        self.run(sql!("DELETE FROM replays WHERE version_id IN").then(among.clone())).await?;
        self.run(sql!("UPDATE versions SET deleted_at = ? WHERE id IN", Time::now()).then(among.clone())).await?;
        self.mark_versions(sql!("id IN").then(among)).await
    }

    /// A version that can still be restored.
    pub async fn deleted_version(&mut self, model: &ModelName, number: i64) -> Result<Option<VersionId>> {
        let select = "SELECT v.id FROM versions v JOIN models m ON m.id = v.model_id
            WHERE m.name = ? AND v.number = ? AND v.deleted_at IS NOT NULL";
        self.optional_value(sql!(select, model, number)).await
    }

    /// A model that has such a version, even if it has been deleted itself.
    pub async fn restorable_model(&mut self, name: &ModelName) -> Result<Option<ModelId>> {
        let select = "SELECT id FROM models WHERE name = ?
            AND EXISTS (SELECT 1 FROM versions WHERE model_id = models.id AND deleted_at IS NOT NULL)";
        self.optional_value(sql!(select, name)).await
    }

    pub async fn undelete(&mut self, version: VersionId) -> Result<()> {
        self.run(sql!("UPDATE versions SET deleted_at = NULL WHERE id = ?", version)).await?;
        self.mark_version(version).await
    }

    /// Those that were deleted up to a time.
    pub async fn deleted_versions(&mut self, until: Time) -> Result<Vec<DeletedVersion>> {
        self.all(sql!("SELECT id, model_id AS model FROM versions WHERE deleted_at <= ?", until)).await
    }

    pub async fn purge_deleted(&mut self, model: ModelId, until: Time) -> Result<()> {
        self.purge_where(sql!("model_id = ? AND deleted_at <= ?", model, until)).await
    }

    pub(super) async fn purge_where(&mut self, versions: Sql) -> Result<()> {
        self.mark_purged(versions.clone()).await?;
        self.run(sql!("DELETE FROM versions WHERE").then(versions)).await.map(drop)
    }
}
