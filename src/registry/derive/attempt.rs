//! One attempt at a task. Every report on it is conditional on the claim, so of several workers that run the same task,
//! only the newest can end it.

use std::sync::Arc;
use std::time::Duration;

use serde_json::json;

use super::task::{Converted, Progress, Task};
use super::{Derive, fail_version};
use crate::catalog::{CatalogError, Claim, Conn};
use crate::chunks::{ChunkError, Lease};
use crate::convert::{Backend, ConvertError};
use crate::cpu;
use crate::manifest::ManifestError;
use crate::records::{Cause, DeferredMove, Digest, EventType, Job, Purpose, Status, TaskId, Time, Version, Warning};
use crate::registry::{Error, Result, find_version, lock};

/// What a worker runs tasks with.
pub struct Runner {
    pub backend: Arc<Backend>,
    /// About how many bytes of its sources each task reads, in the jobs that this worker splits.
    pub task_size: u64,
}

const MAX_ATTEMPTS: i64 = 4;

/// Whether another attempt would fail in the same way.
fn is_final(error: &Error) -> bool {
    match error {
        Error::Chunks(ChunkError::Damaged(_) | ChunkError::DamagedManifest) => true,
        Error::Manifest(ManifestError::Convert(error)) => !matches!(error, ConvertError::Device(_)),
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
    /// Makes one attempt at a task, if it is waiting for one. An error means that its state could not be recorded.
    pub async fn run_task(&self, task: TaskId, worker: &str, runner: &Runner) -> Result<()> {
        let mut tx = self.catalog.begin().await?;
        let Some(claim) = &tx.claim_task(task, worker, Time::now() + self.lease).await? else { return Ok(()) };
        tx.commit().await?;
        let job = &self.job(task.job).await?;
        let lease = self.chunks.lease().await?;
        let progress = &Progress::default();
        let task = Task { derive: self, runner, claim, job, lease: &lease, progress };
        let converted = tokio::select! {
            converted = task.run() => converted,
            () = self.keep_claim(claim, progress) => Ok(None),
        };
        let outcome = match converted {
            Ok(Some(converted)) => self.complete(claim, job, &lease, converted).await,
            unfinished => unfinished.map(drop),
        };
        lease.release().await;
        if let Err(error) = outcome {
            tracing::warn!(job = %job.id, task = claim.task.number, attempt = claim.attempts, %error, "a task failed");
            self.fail_attempt(claim, job, &stated_cause(&error), is_final(&error)).await?;
        }
        self.changed.send_replace(());
        Ok(())
    }

    /// Renews a claim until it is found lost.
    async fn keep_claim(&self, claim: &Claim, progress: &Progress) {
        loop {
            tokio::time::sleep((self.lease / 5).min(Duration::from_millis(500))).await;
            let renew = async {
                let mut tx = self.catalog.begin().await?;
                let is_held = tx.renew_claim(claim, progress.fraction(), Time::now() + self.lease).await?;
                tx.commit().await.map(|()| is_held)
            };
            if matches!(renew.await, Ok(false)) {
                return;
            }
        }
    }

    /// Gives the tasks of workers that have gone silent to the next one. Attempts are counted when they start,
    /// so a task that kills its workers fails its job too.
    pub async fn recover_tasks(&self) -> Result<()> {
        let lapsed = self.catalog.read().await?.lapsed_claims().await?;
        for claim in lapsed {
            let error = format!("worker {} stopped during attempt {}", claim.worker, claim.attempts);
            self.fail_attempt(&claim, &self.job(claim.task.job).await?, &error, false).await?;
        }
        Ok(())
    }

    async fn fail_attempt(&self, claim: &Claim, job: &Job, error: &str, is_final: bool) -> Result<()> {
        let (mut tx, _) = lock(&self.catalog, &job.model).await?;
        let error = &error.replace('\0', "");
        if !is_final && claim.attempts < MAX_ATTEMPTS {
            let backoff = self.lease / 30 * 3u32.pow(claim.attempts as u32 - 1);
            tx.retry_task(claim, error, Time::now() + backoff).await?;
        } else if tx.finish_job(claim, Err(error)).await? {
            fail_version(&mut tx, job, error).await?;
            let data = json!({"version": job.version, "job": job.id, "error": error});
            tx.add_event(EventType::JobFailed, &job.model, None, &data).await?;
        }
        Ok(tx.commit().await?)
    }

    async fn complete(&self, claim: &Claim, job: &Job, lease: &Lease, converted: Converted) -> Result<()> {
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
        if job.purpose == Purpose::Derivation {
            version.ids.source = holder;
        }
        if job.purpose != Purpose::Conversion {
            // A job that repairs a cast finds its version ready.
            if version.status != Status::Ready {
                tx.add_event(EventType::VersionReady, &job.model, None, &json!({"version": job.version})).await?;
            }
            version.status = Status::Ready;
            version.ids.weights = holder;
            version.summary.weights = weights;
            version.summary.normalization.cast.iter_mut().for_each(|cast| cast.device = Some(report.device.clone()));
            self.move_deferred_aliases(&mut tx, &mut version).await?;
        }
        tx.update_version(&version).await?;
        if job.purpose != Purpose::Derivation {
            tx.store_cast(version.ids.version, Digest::of_json(&job.cast), holder).await?;
        }
        Ok(tx.commit().await?)
    }

    /// Each alias moves only if no later request has moved it, and if its gate still lets it.
    async fn move_deferred_aliases(&self, tx: &mut Conn, version: &mut Version) -> Result<()> {
        for DeferredMove { alias, mover } in tx.take_deferred_aliases(version.ids.version).await? {
            let reason = if tx.alias_ticket(version.ids.model, &alias).await? > mover.ticket {
                "a newer request has moved it".into()
            } else {
                match self.promote.promote(tx, &alias, version, Cause::Publish, &mover).await {
                    Ok(_) => continue,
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
