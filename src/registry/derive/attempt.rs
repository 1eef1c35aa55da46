//! One attempt at a job. Every report on it is conditional on the claim, so of several workers that run the same job,
//! only the newest can end it.

use std::sync::Arc;
use std::time::Duration;

use super::cast::{Converted, Progress};
use super::{Derive, fail_version};
use crate::catalog::{CatalogError, Claim, Conn};
use crate::chunks::{ChunkError, Lease};
use crate::convert::{Backend, CastError};
use crate::cpu;
use crate::manifest::ManifestError;
use crate::records::{Cause, DeferredMove, Digest, HolderId, Job, JobId, Purpose, Status, Time, Version, Warning};
use crate::registry::{Error, Result, find_version, lock};

const MAX_ATTEMPTS: i64 = 4;

/// Whether another attempt would fail in the same way.
fn is_final(error: &Error) -> bool {
    match error {
        Error::Chunks(ChunkError::Damaged(_) | ChunkError::DamagedManifest) => true,
        Error::Manifest(ManifestError::Cast(error)) => !matches!(error, CastError::Device(_)),
        _ => false,
    }
}

/// What a job says of its failure. The messages of the database, the bucket and the disk hold addresses and paths,
/// which are for the worker's log alone.
fn stated_cause(error: &Error) -> String {
    let cause = match error {
        Error::Chunks(error) if error.is_forbidden() => "the object store answered 403 Forbidden",
        Error::Chunks(ChunkError::Bucket(_)) => "the object store failed",
        Error::Catalog(CatalogError::Full) | Error::Chunks(ChunkError::Catalog(CatalogError::Full)) => {
            return error.to_string();
        }
        Error::Catalog(_) | Error::Chunks(ChunkError::Catalog(_)) => "the database failed",
        Error::Io(_) | Error::Chunks(ChunkError::Io(_)) => "a local operation failed",
        _ => return error.to_string(),
    };
    format!("{cause}; the worker's log has the details")
}

impl Derive {
    /// Makes one attempt at a job, if it is waiting for one. An error means that its state could not be recorded.
    pub async fn run_job(&self, id: JobId, worker: &str, backend: &Arc<Backend>) -> Result<()> {
        let Some(claim) = self.catalog.write().await?.claim_job(id, worker, Time::now() + self.lease).await? else {
            return Ok(());
        };
        let job = self.job(id).await?;
        let lease = self.chunks.lease().await?;
        let progress = Arc::new(Progress::default());
        let work = async {
            let parent = self.parent_weights(&job).await?;
            self.cast(&job, lease.holder, parent, backend, &progress).await
        };
        let keep_claim = async {
            loop {
                tokio::time::sleep((self.lease / 5).min(Duration::from_millis(500))).await;
                let renew = async {
                    self.catalog
                        .write()
                        .await?
                        .report_progress(claim, progress.fraction(), Time::now() + self.lease)
                        .await
                };
                if matches!(renew.await, Ok(false)) {
                    return;
                }
            }
        };
        let converted = tokio::select! {
            converted = work => Some(converted),
            () = keep_claim => None,
        };
        let outcome = match converted {
            Some(Ok(converted)) => self.complete(claim, &job, &lease, converted).await,
            Some(Err(error)) => Err(error),
            None => Ok(()),
        };
        lease.release().await;
        if let Err(error) = outcome {
            tracing::warn!(job = %id, attempt = claim.attempt, %error, "a cast failed");
            self.fail_attempt(claim, &job, &stated_cause(&error), is_final(&error)).await?;
        }
        self.changed.send_replace(());
        Ok(())
    }

    /// Gives the jobs of workers that have gone silent to the next one. Attempts are counted when they start,
    /// so a job that kills its workers fails too.
    pub async fn recover_jobs(&self) -> Result<()> {
        let abandoned = self.catalog.read().await?.abandoned_jobs().await?;
        for job in abandoned {
            let worker = job.worker.as_deref().unwrap_or_default();
            let error = format!("worker {worker} stopped during attempt {}", job.attempts);
            self.fail_attempt(Claim { job: job.id, attempt: job.attempts, worker }, &job, &error, false).await?;
        }
        Ok(())
    }

    async fn fail_attempt(&self, claim: Claim<'_>, job: &Job, error: &str, is_final: bool) -> Result<()> {
        let (mut tx, _) = lock(&self.catalog, &job.model).await?;
        let error = &error.replace('\0', "");
        if !is_final && claim.attempt < MAX_ATTEMPTS {
            let backoff = self.lease / 30 * 3u32.pow(claim.attempt as u32 - 1);
            tx.retry_job(claim, error, Time::now() + backoff).await?;
        } else if tx.finish_job(claim, Err(error)).await? {
            fail_version(&mut tx, job, error).await?;
        }
        Ok(tx.commit().await?)
    }

    /// The weights that a job's result is likely to be near.
    async fn parent_weights(&self, job: &Job) -> Result<Option<HolderId>> {
        let mut conn = self.catalog.read().await?;
        let parent = find_version(&mut conn, &job.at()).await?.parent;
        let Some(parent) = parent.and_then(|parent| parent.parse().ok()) else { return Ok(None) };
        Ok(conn.version(&parent).await?.map(|parent| parent.ids.weights))
    }

    async fn complete(&self, claim: Claim<'_>, job: &Job, lease: &Lease, converted: Converted) -> Result<()> {
        let Converted { manifest, report, stored_bytes } = converted;
        let weights = cpu::run_sized(manifest.weight(), move || manifest.weights_info()).await;
        let (mut tx, _) = lock(&self.catalog, &job.model).await?;
        if !tx.finish_job(claim, Ok(&report)).await? {
            tracing::info!(job = %job.id, "a result came after its job was lost, and was dropped");
            return Ok(());
        }
        let holder = lease.settle_content(&mut tx).await?;
        let mut version = find_version(&mut tx, &job.at()).await?;
        version.stored_bytes += stored_bytes;
        if job.purpose == Purpose::Replace {
            version.ids.source = holder;
            version.summary.original_kept = false;
            version.stored_bytes = stored_bytes;
        }
        if job.purpose != Purpose::Conversion {
            version.status = Status::Ready;
            version.ids.weights = holder;
            version.summary.weights = weights;
            version.summary.normalization.cast.iter_mut().for_each(|cast| cast.device = Some(report.device.clone()));
            self.move_deferred_aliases(&mut tx, &mut version).await?;
        }
        tx.update_version(&version).await?;
        tx.store_cast(version.ids.version, Digest::of_json(&job.cast), holder).await?;
        Ok(tx.commit().await?)
    }

    /// Each alias moves only if no later request has moved it, and if its gate still lets it.
    async fn move_deferred_aliases(&self, tx: &mut Conn, version: &mut Version) -> Result<()> {
        for DeferredMove { alias, mover } in tx.take_deferred_aliases(version.ids.version).await? {
            let reason = if tx.alias_ticket(version.ids.model, &alias).await? > mover.ticket {
                "a newer request has moved it".into()
            } else {
                match self.promote.promote(tx, &alias, version, Cause::Publish, &mover).await {
                    Ok(()) => continue,
                    Err(Error::Promote(refusal)) => refusal.to_string(),
                    Err(error) => return Err(error),
                }
            };
            let message = format!("alias `{alias}` was not moved here: {reason}");
            version.summary.warnings.push(Warning::new("alias_not_moved", message));
        }
        Ok(())
    }
}
