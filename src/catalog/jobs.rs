//! Jobs and the workers that take them. `tasks` has the queue.

use super::columns::{from_row, json};
use super::sql::{Sql, sql};
use super::{Claim, Conn, Result};
use crate::records::{
    HolderId, Job, JobId, JobStatus, ModelId, ModelName, Purpose, Recipe, Reference, Report, Time, VersionId,
    VersionRef, Worker,
};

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
    /// Queues a job, in the caller's transaction. `others` are the versions that it reads beside `source`, by number.
    pub async fn create_job(
        &mut self,
        version: VersionId,
        source: HolderId,
        others: &[VersionRef],
        purpose: Purpose,
        recipe: &Recipe,
    ) -> Result<Job> {
        let insert = sql!(
            "INSERT INTO cast_jobs (version_id, source_id, purpose, recipe, status, created_at)
             VALUES (?, ?, ?, ?, 'queued', ?) RETURNING id",
            version,
            source,
            json(&purpose),
            json(recipe),
            Time::now(),
        );
        let job: JobId = self.value(insert).await?;
        self.run(sql!("INSERT INTO tasks (job_id, number) VALUES (?, 0)", job)).await?;
        for VersionRef { model, reference } in others {
            let Reference::Number(number) = *reference else { continue };
            let insert = "INSERT INTO job_sources (job_id, model, number) VALUES (?, ?, ?) ON CONFLICT DO NOTHING";
            self.run(sql!(insert, job, model, number)).await?;
        }
        Ok(self.job(job).await?.ok_or(sqlx::Error::RowNotFound)?)
    }

    async fn jobs_where(&mut self, with_report: bool, condition: Sql) -> Result<Vec<Job>> {
        let select = sql!(
            r#"SELECT j.id, m.name AS model, v.number AS version, j.status, j.purpose, j.recipe AS "cast", j.progress,
                   j.attempts, j.worker, j.error, CASE WHEN ? = 1 THEN j.report END AS report, j.created_at,
                   j.finished_at, j.source_id AS source
               FROM cast_jobs j JOIN live_versions v ON v.id = j.version_id JOIN models m ON m.id = v.model_id WHERE"#,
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

    /// A job that has not ended, and that makes or reads this version of a model, or else any of them.
    pub async fn job_needing(&mut self, model: &ModelName, number: Option<i64>) -> Result<Option<JobId>> {
        let select = "SELECT job_id FROM (
                SELECT job_id, model, number FROM job_sources
                UNION ALL SELECT j.id, m.name, v.number
                    FROM cast_jobs j JOIN versions v ON v.id = j.version_id JOIN models m ON m.id = v.model_id
                    WHERE j.source_id IS NOT NULL) needed
            WHERE model = ? AND number = COALESCE(?, number) LIMIT 1";
        self.optional_value(sql!(select, model, number)).await
    }

    /// Lets go of its sources and of what its tasks have made. False if it had ended already.
    async fn end_job(&mut self, job: JobId, outcome: Sql) -> Result<bool> {
        let rest = sql!(", source_id = NULL, finished_at = ? WHERE id = ? AND source_id IS NOT NULL", Time::now(), job);
        let was_active = self.run(sql!("UPDATE cast_jobs SET").then(outcome).then(rest)).await? == 1;
        self.run(sql!("DELETE FROM tasks WHERE job_id = ?", job)).await?;
        self.run(sql!("DELETE FROM job_sources WHERE job_id = ?", job)).await?;
        Ok(was_active)
    }

    /// Ends a job, unless the claim on its task has been lost.
    pub async fn finish_job(&mut self, claim: &Claim, outcome: Result<&Report, &str>) -> Result<bool> {
        let outcome = match outcome {
            Ok(report) => sql!("status = 'succeeded', progress = 1, error = NULL, report = ?", json(report)),
            Err(error) => sql!("status = 'failed', error = ?", error),
        };
        Ok(self.confirm_claim(claim).await? && self.end_job(claim.task.job, outcome).await?)
    }

    pub async fn cancel_job(&mut self, job: JobId) -> Result<bool> {
        self.end_job(job, sql!("status = 'cancelled'")).await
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
