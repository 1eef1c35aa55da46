//! Jobs that make new weights from stored ones: asking for them, waiting for them, and cancelling them.
//! On a worker, `attempt` claims one of a job's tasks and reports on it, and `task` does its work.

mod attempt;
mod sources;
mod task;

use std::time::{Duration, Instant};

pub use attempt::Runner;
use serde_json::json;
pub(super) use sources::Sources;
use tokio::sync::watch;

use crate::catalog::{Catalog, Conn};
use crate::chunks::ChunkStore;
use crate::records::{Recipe, Warning, *};
use crate::registry::export::original_of;
use crate::registry::{Error, Promote, Result, find_version, lock};

/// How long a publish waits behind other jobs while workers are live.
const BUSY_WAIT: Duration = Duration::from_secs(600);

#[derive(Debug, thiserror::Error)]
pub enum DeriveError {
    #[error("job {0} still needs this; wait for it, or cancel it with `DELETE /v1/jobs/{0}`")]
    Pinned(JobId),
    #[error("job {0} has already ended")]
    Ended(JobId),
    #[error("the cast of `{at}` did not succeed, and the version keeps its original (job {job}): {reason}")]
    Failed { at: VersionRef, job: JobId, reason: String },
    #[error("the derivation of `{at}` did not succeed, so that version has no weights (job {job}): {reason}")]
    NotDerived { at: VersionRef, job: JobId, reason: String },
    #[error(
        "`{at}` is stored, but no worker has taken its job; start one with `statehouse worker`, and follow it at /v1/jobs/{job}"
    )]
    NoWorker { at: VersionRef, job: JobId },
    #[error(
        "the database went back to an earlier state while `{0}` was being converted, and has lost it; publish again"
    )]
    Restored(VersionRef),
    #[error("`{0}` was deleted, or lost with a restored database, while this publish waited for its job")]
    Gone(VersionRef),
}

/// Queues conversions, and runs them for a worker.
#[derive(Clone)]
pub struct Derive {
    pub catalog: Catalog,
    pub(super) chunks: ChunkStore,
    pub(super) promote: Promote,
    /// How long a task outlives its worker.
    pub lease: Duration,
    /// How long a publish waits for a worker to appear.
    pub(super) job_wait: Duration,
    /// Signals that this process has queued a task or ended a job. Other processes find out by polling.
    pub changed: watch::Sender<()>,
}

impl Derive {
    /// Newest first, without their reports.
    pub async fn jobs(
        &self,
        version: Option<VersionId>,
        status: Option<JobStatus>,
        before: i64,
        limit: u64,
    ) -> Result<Vec<Job>> {
        Ok(self.catalog.read().await?.jobs(version, status, before, limit).await?)
    }

    pub async fn workers(&self) -> Result<Vec<Worker>> {
        Ok(self.catalog.read().await?.workers().await?)
    }

    pub async fn job(&self, id: JobId) -> Result<Job> {
        self.catalog.read().await?.job(id).await?.ok_or_else(|| Error::not_found("job", id))
    }

    /// Queues a stored cast, unless the same one is already under way.
    pub async fn request_conversion(&self, at: &VersionRef, recipe: Recipe, actor: &str) -> Result<Job> {
        let recipe = Recipe::new(recipe.dtype, recipe.keep, recipe.overflow);
        if recipe.dtype.dtype().is_none() {
            return Err(Error::Invalid("a conversion needs a dtype to cast to: fp16, bf16, fp32 or mixed16".into()));
        }
        let version = find_version(&mut self.catalog.read().await?, at).await?;
        let source = self.chunks.manifest(original_of(&version)?).await?;
        source.plan_cast(&source.weights, &recipe, &[], false)?;
        let (mut tx, model) = lock(&self.catalog, &at.model).await?;
        let version = find_version(&mut tx, &version.at()).await?;
        let source = original_of(&version)?;
        let active = tx.active_jobs(model.id).await?;
        if let Some(job) = active.into_iter().find(|job| job.version == version.version && job.cast == recipe) {
            return Ok(job);
        }
        let job = tx.create_job(version.ids.version, source, &[], Purpose::Conversion, &recipe).await?;
        tx.audit(
            actor,
            "job.create",
            Some(&at.model),
            json!({"version": version.version, "job": job.id, "cast": recipe}),
        )
        .await?;
        tx.commit().await?;
        self.changed.send_replace(());
        Ok(job)
    }

    pub async fn cancel_job(&self, job: &Job, actor: &str) -> Result<Job> {
        let (mut tx, model) = lock(&self.catalog, &job.model).await?;
        if !tx.cancel_job(job.id).await? {
            return Err(DeriveError::Ended(job.id).into());
        }
        fail_version(&mut tx, job, "it was cancelled").await?;
        tx.audit(actor, "job.cancel", Some(&job.model), json!({"version": job.version, "job": job.id})).await?;
        self.chunks.commit(tx, model).await?;
        self.changed.send_replace(());
        self.job(job.id).await
    }

    /// The version, once its job has succeeded.
    pub async fn await_job(&self, id: JobId, published: &Version) -> Result<Version> {
        let at = &published.at();
        let mut changes = self.changed.subscribe();
        let started = Instant::now();
        loop {
            let job = self.catalog.read().await?.job(id).await?.ok_or(DeriveError::Gone(at.clone()))?;
            // A restored database gives the job's id and the version's number to the next publish.
            if job.at() != *at {
                return Err(DeriveError::Restored(at.clone()).into());
            }
            match job.status {
                JobStatus::Succeeded => {
                    let version = self.catalog.read().await?.version(at).await?.ok_or(DeriveError::Gone(at.clone()))?;
                    let is_same = version.created_at == published.created_at;
                    return if is_same { Ok(version) } else { Err(DeriveError::Restored(at.clone()).into()) };
                }
                JobStatus::Failed | JobStatus::Cancelled => {
                    let reason =
                        job.error.filter(|_| job.status == JobStatus::Failed).unwrap_or("it was cancelled".into());
                    let at = at.clone();
                    return Err(match job.purpose {
                        Purpose::Derivation => DeriveError::NotDerived { at, job: id, reason }.into(),
                        _ => DeriveError::Failed { at, job: id, reason }.into(),
                    });
                }
                _ if started.elapsed() < self.job_wait => {}
                status => {
                    let stuck = status == JobStatus::Queued && started.elapsed() > BUSY_WAIT;
                    if stuck || self.workers().await?.is_empty() {
                        return Err(DeriveError::NoWorker { at: at.clone(), job: id }.into());
                    }
                }
            }
            let pause = (started.elapsed() / 10).clamp(Duration::from_millis(20), Duration::from_millis(500));
            tokio::time::timeout(pause, changes.changed()).await.ok();
        }
    }
}

/// Fails the version that waits for this job. One that is ready stays so: the job was a conversion, or a repair.
async fn fail_version(tx: &mut Conn, job: &Job, reason: &str) -> Result<()> {
    let mut version = find_version(tx, &job.at()).await?;
    if job.purpose != Purpose::Conversion && version.status == Status::Converting {
        version.status = Status::Failed;
        let what = if job.purpose == Purpose::Derivation { "derivation" } else { "cast" };
        version.summary.warnings.push(Warning::new("cast_failed", format!("the {what} did not succeed: {reason}")));
        tx.take_deferred_aliases(version.ids.version).await?;
        tx.update_version(&version).await?;
    }
    Ok(())
}
