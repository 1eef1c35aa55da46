//! The life of a cast job: queued, claimed, retried, and ended by the one worker that still holds it.

use std::sync::Arc;
use std::time::{Duration, Instant};

use serde_json::json;

use super::convert::{Converted, Progress};
use super::draft::Draft;
use super::{Registry, find_version};
use crate::catalog::{Claim, Conn};
use crate::convert::Backend;
use crate::error::{Error, Result};
use crate::records::{Digest, Recipe, Warning, *};

const MAX_ATTEMPTS: i64 = 4;
/// How long a publish waits behind other jobs while workers are live.
const BUSY_WAIT: Duration = Duration::from_secs(600);

impl Registry {
    pub async fn job(&self, id: i64) -> Result<Job> {
        self.catalog.read().await?.job(id).await?.ok_or_else(|| Error::NotFound { what: "job", name: id.to_string() })
    }

    /// Queues a stored cast, unless the same one is already under way.
    pub async fn request_conversion(&self, at: &VersionRef, recipe: Recipe, actor: &str) -> Result<Job> {
        let recipe = Recipe::new(recipe.dtype, recipe.keep, recipe.overflow);
        if recipe.dtype.dtype().is_none() {
            return Err(Error::Invalid("a conversion needs a dtype to cast to: fp16, bf16, fp32 or mixed16".into()));
        }
        let version = self.version(at).await?;
        let source = self.source(&version).await?;
        source.plan_cast(&source.weights, &recipe, &[], false)?;
        let (mut tx, model, _) = self.lock(&at.model).await?;
        let version = find_version(&mut tx, &version.at()).await?;
        if !version.summary.original_kept {
            return Err(Error::OriginalReleased(version.at()));
        } else if let Some(job) =
            tx.active_jobs(model).await?.into_iter().find(|job| job.version == version.version && job.cast == recipe)
        {
            return Ok(job);
        }
        let id = tx.create_job(version.keys.id, version.keys.source, Purpose::Conversion, &recipe).await?;
        tx.audit(actor, "job.create", Some(&at.model), json!({"version": version.version, "job": id, "cast": recipe}))
            .await?;
        let job = tx.job(id).await?.ok_or(sqlx::Error::RowNotFound)?;
        tx.commit().await?;
        self.jobs_changed.send_replace(());
        Ok(job)
    }

    pub async fn cancel_job(&self, job: &Job, actor: &str) -> Result<Job> {
        let (mut tx, ..) = self.lock(&job.model).await?;
        if !tx.cancel_job(job.id).await? {
            return Err(Error::JobEnded(job.id));
        }
        fail_version(&mut tx, job, "it was cancelled").await?;
        tx.audit(actor, "job.cancel", Some(&job.model), json!({"version": job.version, "job": job.id})).await?;
        tx.commit().await?;
        self.jobs_changed.send_replace(());
        self.job(job.id).await
    }

    /// The version, once its job has succeeded.
    pub(super) async fn await_job(&self, id: i64, published: &Version) -> Result<Version> {
        let at = &published.at();
        let (mut changes, started) = (self.jobs_changed.subscribe(), Instant::now());
        loop {
            // A restored database gives the job's id and the version's number to the next publish.
            let job = Some(self.job(id).await?).filter(|job| job.at() == *at).ok_or(Error::Restored(at.clone()))?;
            match job.status {
                JobStatus::Succeeded => {
                    let version =
                        Some(self.version(at).await?).filter(|found| found.created_at == published.created_at);
                    return version.ok_or(Error::Restored(at.clone()));
                }
                JobStatus::Failed | JobStatus::Cancelled => {
                    let reason =
                        job.error.filter(|_| job.status == JobStatus::Failed).unwrap_or("it was cancelled".into());
                    return Err(Error::CastFailed { at: at.clone(), job: id, reason });
                }
                _ if started.elapsed() < self.settings.job_wait => {}
                status => {
                    let stuck = status == JobStatus::Queued && started.elapsed() > BUSY_WAIT;
                    if stuck || self.catalog.read().await?.workers().await?.is_empty() {
                        return Err(Error::NoWorker { at: at.clone(), job: id });
                    }
                }
            }
            let pause = (started.elapsed() / 10).clamp(Duration::from_millis(20), Duration::from_millis(500));
            tokio::time::timeout(pause, changes.changed()).await.ok();
        }
    }

    /// Makes one attempt at a job, if it is waiting for one. An error means that its state could not be recorded.
    pub async fn run_job(&self, id: i64, worker: &str, backend: &Arc<Backend>) -> Result<()> {
        let lease = self.settings.lease;
        let Some(claim) = self.catalog.write().await?.claim_job(id, worker, Time::now() + lease).await? else {
            return Ok(());
        };
        let (job, draft, progress) = (self.job(id).await?, self.draft().await?, Arc::new(Progress::default()));
        let work = async {
            let parent = self.version(&job.at()).await?.parent.and_then(|parent| parent.parse::<VersionRef>().ok());
            let parent =
                if let Some(parent) = parent { self.catalog.read().await?.version(&parent).await? } else { None };
            self.convert(&job, &draft, parent.map(|parent| parent.keys.weights), backend, &progress).await
        };
        let keep_claim = async {
            loop {
                tokio::time::sleep((lease / 5).min(Duration::from_millis(500))).await;
                let renew = async {
                    self.catalog.write().await?.report_progress(claim, progress.fraction(), Time::now() + lease).await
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
            Some(Ok(converted)) => self.complete(claim, &job, &draft, converted).await,
            Some(Err(error)) => Err(error),
            None => Ok(()),
        };
        draft.release().await;
        if let Err(error) = outcome {
            tracing::warn!(job = id, attempt = claim.attempt, %error, "a cast failed");
            let is_final = matches!(&error, Error::Damaged(_) | Error::DamagedManifest)
                || matches!(&error, Error::Cast(error) if error.code() != "device_failed");
            self.fail_attempt(claim, &job, &error.to_string(), is_final).await?;
        }
        self.jobs_changed.send_replace(());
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
        let (mut tx, ..) = self.lock(&job.model).await?;
        let error = &error.replace('\0', "");
        if !is_final && claim.attempt < MAX_ATTEMPTS {
            let backoff = self.settings.lease / 30 * 3u32.pow(claim.attempt as u32 - 1);
            tx.retry_job(claim, error, Time::now() + backoff).await?;
        } else if tx.finish_job(claim, Err(error)).await? {
            fail_version(&mut tx, job, error).await?;
        }
        Ok(tx.commit().await?)
    }

    async fn complete(&self, claim: Claim<'_>, job: &Job, draft: &Draft, converted: Converted) -> Result<()> {
        let Converted { manifest, report, stored_bytes } = converted;
        let weights = crate::cpu::run(move || manifest.weights_info()).await;
        let (mut tx, model, _) = self.lock(&job.model).await?;
        if !tx.finish_job(claim, Ok(&report)).await? {
            tracing::info!(job = job.id, "a result came after its job was lost, and was dropped");
            return Ok(());
        }
        let (holder, mut version) = (draft.settle(&mut tx).await?, find_version(&mut tx, &job.at()).await?);
        version.stored_bytes += stored_bytes;
        if job.purpose != Purpose::Conversion {
            (version.status, version.keys.weights, version.summary.weights) = (Status::Ready, holder, weights);
            version.summary.normalization.cast.iter_mut().for_each(|cast| cast.device = Some(report.device.clone()));
        }
        if job.purpose == Purpose::Replace {
            (version.keys.source, version.summary.original_kept, version.stored_bytes) = (holder, false, stored_bytes);
        }
        let deferred = if job.purpose == Purpose::Conversion {
            Vec::new()
        } else {
            tx.take_deferred_aliases(version.keys.id).await?
        };
        for (alias, mover) in deferred {
            let outcome = match tx.alias_ticket(model, &alias).await? > mover.ticket {
                true => Err("a newer request has moved it".into()),
                false => match self.promote(&mut tx, &alias, &version, Cause::Publish, &mover).await {
                    Err(refusal @ Error::Gate { .. }) => Err(refusal.to_string()),
                    outcome => Ok(outcome?),
                },
            };
            let warning = outcome.err().map(|reason: String| {
                Warning::new("alias_not_moved", format!("alias `{alias}` was not moved here: {reason}"))
            });
            version.summary.warnings.extend(warning);
        }
        tx.update_version(&version).await?;
        tx.store_cast(version.keys.id, Digest::of_json(&job.cast), holder).await?;
        Ok(tx.commit().await?)
    }
}

/// Fails the version that waits for this job. One that is ready stays so: the job was a conversion, or a repair.
async fn fail_version(tx: &mut Conn, job: &Job, reason: &str) -> Result<()> {
    let mut version = find_version(tx, &job.at()).await?;
    if job.purpose != Purpose::Conversion && version.status == Status::Converting {
        version.status = Status::Failed;
        version.summary.warnings.push(Warning::new("cast_failed", format!("the cast did not succeed: {reason}")));
        tx.take_deferred_aliases(version.keys.id).await?;
        tx.update_version(&version).await?;
    }
    Ok(())
}
