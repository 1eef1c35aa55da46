//! Repairs versions from a publish of the same files.
//!
//! Damaged chunks need nothing here: storing the upload replaces them for every version that shares them. A damaged
//! manifest is replaced by the upload's own, and a damaged cast is made again.

use super::draft::Draft;
use super::{Registry, manifests};
use crate::error::{Error, Result};
use crate::records::{Digest, HolderId, Job, ModelId, Purpose, Status, Version};

impl Registry {
    /// Whether a holder's manifest is sound, and it references every chunk named there, none of them damaged.
    pub(super) async fn is_whole(&self, holder: HolderId) -> Result<bool> {
        let mut conn = self.catalog.read().await?;
        match manifests::read(&mut conn, holder).await {
            Ok((_, manifest)) => {
                let referenced = conn.referenced(holder).await?;
                if manifest.chunks().all(|hash| referenced.contains(&hash)) {
                    return Ok(!conn.is_damaged(holder).await?);
                }
            }
            Err(Error::DamagedManifest | Error::NotFound { .. } | Error::Io(_)) => {}
            Err(error) => return Err(error),
        }
        drop(conn);
        self.catalog.write().await?.mark_manifest_damaged(holder).await?;
        Ok(false)
    }

    async fn damaged_holders(&self, version: &Version) -> Result<Vec<HolderId>> {
        let casts = self.catalog.read().await?.cast_holders(version.keys.id).await?;
        let mut damaged = Vec::new();
        for holder in casts.into_iter().chain([version.keys.source]) {
            if !self.is_whole(holder).await? {
                damaged.push(holder);
            }
        }
        Ok(damaged)
    }

    /// The damaged versions that a publish with this fingerprint can repair.
    pub(super) async fn repairable(&self, model: Option<ModelId>, fingerprint: Digest) -> Result<Vec<Version>> {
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
    pub(super) async fn repair(&self, version: &Version, upload: &Draft, purpose: Purpose) -> Result<Option<Job>> {
        let damaged = self.damaged_holders(version).await?;
        let mut tx = self.catalog.begin().await?;
        tx.lock_model(&version.model).await?;
        let current = tx.version_if_present(version.keys.id).await?;
        let Some(mut version) = current.filter(|current| current.created_at == version.created_at) else {
            return Ok(None);
        };
        let keys = version.keys;
        for &holder in damaged.iter().filter(|&&holder| holder != keys.weights) {
            tx.drop_cast(keys.id, holder).await?;
        }
        if version.summary.original_kept && damaged.contains(&keys.source) {
            version.keys.source = upload.id;
            if keys.weights == keys.source {
                version.keys.weights = upload.id;
            }
            tx.update_version(&version).await?;
        }
        let mut job = None;
        if let Some(cast) = &version.summary.normalization.cast
            && version.status == Status::Ready
            && damaged.contains(&keys.weights)
        {
            let id = tx.create_job(keys.id, upload.id, purpose, &cast.recipe()).await?;
            job = tx.job(id).await?;
        }
        tx.commit().await?;
        self.jobs_changed.send_replace(());
        Ok(job)
    }
}
