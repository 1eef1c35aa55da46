//! Cast jobs and the workers that take them. The table of jobs is the queue. Every report on a job is conditional on
//! the attempt, so a late worker changes nothing.

use super::columns::{from_row, json};
use super::sql::{Sql, sql};
use super::{Conn, Result};
use crate::records::{CastReport, HolderId, Job, JobId, JobStatus, ModelId, Purpose, Recipe, Time, VersionId, Worker};
use crate::tensor::Real;

/// One worker's claim on a job. It names the worker, because a restored database gives out a job's id again.
#[derive(Debug, Clone, Copy)]
pub struct Claim<'a> {
    pub job: JobId,
    pub attempt: i64,
    pub worker: &'a str,
}

from_row!(Job {
    id,
    model,
    version,
    status,
    purpose,
    cast,
    progress,
    attempts,
    worker,
    error,
    report,
    created_at,
    finished_at,
    source
});

impl Conn {
    /// Queues a job, in the caller's transaction.
    pub async fn create_job(
        &mut self,
        version: VersionId,
        source: HolderId,
        purpose: Purpose,
        recipe: &Recipe,
    ) -> Result<Job> {
        let job = self.insert_job(version, source, purpose, recipe).await?;
        Ok(self.job(job).await?.ok_or(sqlx::Error::RowNotFound)?)
    }

    pub(super) async fn insert_job(
        &mut self,
        version: VersionId,
        source: HolderId,
        purpose: Purpose,
        recipe: &Recipe,
    ) -> Result<JobId> {
        let insert = sql!(
            "INSERT INTO cast_jobs (version_id, source_id, purpose, recipe, status, due_at, created_at)
             VALUES (?, ?, ?, ?, 'queued', 0, ?) RETURNING id",
            version,
            source,
            json(&purpose),
            json(recipe),
            Time::now(),
        );
        self.value(insert).await
    }

    async fn jobs_where(&mut self, with_report: bool, condition: Sql) -> Result<Vec<Job>> {
        let select = sql!(
            r#"SELECT j.id, m.name AS model, v.number AS version, j.status, j.purpose, j.recipe AS "cast", j.progress,
                   j.attempts, j.worker, j.error, CASE WHEN ? = 1 THEN j.report END AS report, j.created_at,
                   j.finished_at, j.source_id AS source
               FROM cast_jobs j JOIN versions v ON v.id = j.version_id JOIN models m ON m.id = v.model_id WHERE"#,
            with_report,
        );
        self.all(select.then(condition)).await
    }

    pub async fn job(&mut self, id: JobId) -> Result<Option<Job>> {
        Ok(self.jobs_where(true, sql!("j.id = ?", id)).await?.pop())
    }

    /// Newest first.
    pub async fn jobs(
        &mut self,
        version: Option<VersionId>,
        status: Option<JobStatus>,
        before: i64,
        limit: u64,
    ) -> Result<Vec<Job>> {
        let conditions =
            [version.map(|id| sql!("AND v.id = ?", id)), status.map(|status| sql!("AND j.status = ?", status.name()))];
        let condition = conditions.into_iter().flatten().fold(sql!("j.id < ?", before), Sql::then);
        self.jobs_where(false, condition.then(sql!("ORDER BY j.id DESC LIMIT ?", limit))).await
    }

    pub async fn active_jobs(&mut self, model: ModelId) -> Result<Vec<Job>> {
        self.jobs_where(false, sql!("j.source_id IS NOT NULL AND m.id = ?", model)).await
    }

    /// Running jobs whose worker has stopped renewing its lease.
    pub async fn abandoned_jobs(&mut self) -> Result<Vec<Job>> {
        self.jobs_where(false, sql!("j.source_id IS NOT NULL AND j.status = 'running' AND j.due_at < ?", Time::now()))
            .await
    }

    /// The oldest job that waits for an attempt.
    pub async fn due_job(&mut self) -> Result<Option<JobId>> {
        // Ordered by an expression, so that the index of unfinished jobs is used, and not that of all ids.
        let select = "SELECT id FROM cast_jobs WHERE source_id IS NOT NULL AND status = 'queued' AND due_at <= ?
            ORDER BY id + 0 LIMIT 1";
        self.optional_value(sql!(select, Time::now())).await
    }

    /// Starts the next attempt of a queued job.
    pub async fn claim_job<'a>(&mut self, job: JobId, worker: &'a str, lease_until: Time) -> Result<Option<Claim<'a>>> {
        let update = sql!(
            "UPDATE cast_jobs SET status = 'running', attempts = attempts + 1, worker = ?, due_at = ?, progress = 0
             WHERE id = ? AND status = 'queued' RETURNING attempts",
            worker,
            lease_until,
            job,
        );
        Ok(self.optional_value(update).await?.map(|attempt| Claim { job, attempt, worker }))
    }

    async fn update_claimed(&mut self, claim: Claim<'_>, update: Sql) -> Result<bool> {
        let condition = sql!(
            "WHERE id = ? AND attempts = ? AND worker = ? AND status = 'running'",
            claim.job,
            claim.attempt,
            claim.worker
        );
        Ok(self.run(sql!("UPDATE cast_jobs SET").then(update).then(condition)).await? == 1)
    }

    /// Renews a claim. Here and below, false means that it has been lost.
    pub async fn report_progress(&mut self, claim: Claim<'_>, progress: f64, lease_until: Time) -> Result<bool> {
        self.update_claimed(claim, sql!("progress = ?, due_at = ?", Real(progress), lease_until)).await
    }

    pub async fn retry_job(&mut self, claim: Claim<'_>, error: &str, at: Time) -> Result<bool> {
        self.update_claimed(claim, sql!("status = 'queued', error = ?, due_at = ?", error, at)).await
    }

    pub async fn finish_job(&mut self, claim: Claim<'_>, outcome: Result<&CastReport, &str>) -> Result<bool> {
        let update = match outcome {
            Ok(report) => sql!("status = 'succeeded', progress = 1, error = NULL, report = ?", json(report)),
            Err(error) => sql!("status = 'failed', error = ?", error),
        };
        self.update_claimed(claim, update.then(sql!(", source_id = NULL, finished_at = ?", Time::now()))).await
    }

    pub async fn cancel_job(&mut self, job: JobId) -> Result<bool> {
        let update = sql!(
            "UPDATE cast_jobs SET status = 'cancelled', source_id = NULL, finished_at = ? WHERE id = ? AND source_id IS NOT NULL",
            Time::now(),
            job
        );
        Ok(self.run(update).await? == 1)
    }

    /// Says that a worker is live until the given time.
    pub async fn announce_worker(&mut self, worker: &Worker, until: Time) -> Result<()> {
        let upsert = sql!(
            "INSERT INTO cast_workers (id, description, live_until) VALUES (?, ?, ?)
             ON CONFLICT (id) DO UPDATE SET live_until = excluded.live_until",
            worker.id.as_str(),
            json(worker),
            until,
        );
        self.run(upsert).await.map(drop)
    }

    /// Forgets workers that stopped before a time.
    pub async fn prune_workers(&mut self, before: Time) -> Result<()> {
        self.run(sql!("DELETE FROM cast_workers WHERE live_until < ?", before)).await.map(drop)
    }

    pub async fn workers(&mut self) -> Result<Vec<Worker>> {
        self.column(sql!("SELECT description FROM cast_workers WHERE live_until > ? ORDER BY id", Time::now())).await
    }
}
