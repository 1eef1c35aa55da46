//! Repairs versions from a publish of the same files.
//!
//! Damaged chunks need nothing here: storing the upload replaces them for every version that shares them. A damaged
//! manifest is replaced by the upload's own, and a damaged cast is made again.

use crate::records::{Digest, HolderId, Job, ModelId, Purpose, Status, Version};
use crate::registry::{Ingest, Result};

impl Ingest {
    async fn damaged_holders(&self, version: &Version) -> Result<Vec<HolderId>> {
        let casts = self.catalog.read().await?.cast_holders(version.ids.version).await?;
        let mut damaged = Vec::new();
        for holder in casts.into_iter().chain([version.ids.source]) {
            if !self.chunks.is_whole(holder).await? {
                damaged.push(holder);
            }
        }
        Ok(damaged)
    }

    /// The damaged versions that a publish with this fingerprint can repair.
    pub async fn repairable(&self, model: Option<ModelId>, fingerprint: Digest) -> Result<Vec<Version>> {
        let ids = self.catalog.read().await?.versions_to_examine(model, fingerprint).await?;
        let mut damaged = Vec::new();
        for id in ids {
            let version = self.catalog.read().await?.version_if_present(id).await?;
            if let Some(version) = version
                && !self.damaged_holders(&version).await?.is_empty()
            {
                damaged.push(version);
            }
        }
        Ok(damaged)
    }

    /// Repairs a version from a stored upload of its files. Returns the job that makes its cast again, if it needs one.
    pub async fn repair(&self, version: &Version, upload: HolderId, purpose: Purpose) -> Result<Option<Job>> {
        let damaged = self.damaged_holders(version).await?;
        let mut tx = self.catalog.begin().await?;
        tx.lock_model(&version.model).await?;
        let current = tx.version_if_present(version.ids.version).await?;
        let Some(mut version) = current.filter(|current| current.created_at == version.created_at) else {
            return Ok(None);
        };
        let ids = version.ids;
        for &holder in damaged.iter().filter(|&&holder| holder != ids.weights) {
            tx.drop_cast(ids.version, holder).await?;
        }
        if version.summary.original_kept && damaged.contains(&ids.source) {
            version.ids.source = upload;
            if ids.weights == ids.source {
                version.ids.weights = upload;
            }
            tx.update_version(&version).await?;
        }
        let mut job = None;
        if let Some(cast) = &version.summary.normalization.cast
            && version.status == Status::Ready
            && damaged.contains(&ids.weights)
        {
            job = Some(tx.create_job(ids.version, upload, &[], purpose, &cast.recipe()).await?);
        }
        tx.commit().await?;
        self.derive.changed.send_replace(());
        Ok(job)
    }
}
