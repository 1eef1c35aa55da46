//! The tasks of jobs. Their table is the queue, and every report on a task is conditional on the attempt, so a late
//! worker changes nothing.
//!
//! Each change here needs a transaction. It first locks the job's row, which also sums its tasks up.

use std::ops::Range;

use sqlx::FromRow;

use super::columns::from_row;
use super::sql::{Sql, sql};
use super::{Conn, Result};
use crate::records::{HolderId, JobId, TaskId, Time};
use crate::tensor::Real;

/// One worker's claim on a task. It names the worker, because a restored database gives out a job's id again.
#[derive(Debug, Clone, FromRow)]
pub struct Claim {
    #[sqlx(flatten)]
    pub task: TaskId,
    pub attempts: i64,
    pub worker: String,
    first_work: Option<i64>,
    end_work: Option<i64>,
}

from_row!(TaskId { job, number });

const CLAIM: &str = "job_id AS job, number, attempts, worker, first_work, end_work";

impl Claim {
    /// Nothing until the job has been split.
    pub fn works(&self) -> Option<Range<usize>> {
        Some(self.first_work? as usize..self.end_work? as usize)
    }
}

impl Conn {
    /// The first task, of the oldest job, that waits for an attempt.
    pub async fn due_task(&mut self) -> Result<Option<TaskId>> {
        let select = "SELECT job_id AS job, number FROM tasks WHERE status = 'queued' AND due_at <= ?
            ORDER BY job_id, number LIMIT 1";
        self.optional(sql!(select, Time::now())).await
    }

    /// The claims whose workers have stopped renewing them.
    pub async fn lapsed_claims(&mut self) -> Result<Vec<Claim>> {
        let condition = sql!("FROM tasks WHERE status = 'running' AND due_at < ?", Time::now());
        self.all(sql!("SELECT").then(sql!(CLAIM)).then(condition)).await
    }

    async fn lock_job(&mut self, job: JobId) -> Result<()> {
        self.run(sql!("UPDATE cast_jobs SET status = status WHERE id = ?", job)).await.map(drop)
    }

    async fn sum_up(&mut self, job: JobId) -> Result<()> {
        let update = "UPDATE cast_jobs SET (status, attempts, progress) = (
                SELECT CASE WHEN COUNT(*) FILTER (WHERE status <> 'queued') > 0 THEN 'running' ELSE 'queued' END,
                    MAX(attempts), AVG(progress)
                FROM tasks WHERE job_id = cast_jobs.id)
            WHERE id = ?";
        self.run(sql!(update, job)).await.map(drop)
    }

    /// Starts the next attempt of a task, if it is due.
    pub async fn claim_task(&mut self, task: TaskId, worker: &str, lease_until: Time) -> Result<Option<Claim>> {
        self.lock_job(task.job).await?;
        let update = sql!(
            "UPDATE tasks SET status = 'running', attempts = attempts + 1, worker = ?, due_at = ?, progress = 0
             WHERE job_id = ? AND number = ? AND status = 'queued' AND due_at <= ? RETURNING",
            worker,
            lease_until,
            task.job,
            task.number,
            Time::now(),
        );
        let claim = self.optional(update.then(sql!(CLAIM))).await?;
        if claim.is_some() {
            self.run(sql!("UPDATE cast_jobs SET worker = ? WHERE id = ?", worker, task.job)).await?;
            self.sum_up(task.job).await?;
        }
        Ok(claim)
    }

    /// Here and below, false means that the claim has been lost, and that nothing has changed.
    async fn update_claimed(&mut self, claim: &Claim, update: Sql) -> Result<bool> {
        let TaskId { job, number } = claim.task;
        let condition = sql!(
            "WHERE job_id = ? AND number = ? AND attempts = ? AND worker = ? AND status = 'running'",
            job,
            number,
            claim.attempts,
            claim.worker.as_str()
        );
        self.lock_job(job).await?;
        let is_held = self.run(sql!("UPDATE tasks SET").then(update).then(condition)).await? == 1;
        if is_held {
            self.sum_up(job).await?;
        }
        Ok(is_held)
    }

    /// Locks the job, if the claim still holds.
    pub async fn confirm_claim(&mut self, claim: &Claim) -> Result<bool> {
        self.update_claimed(claim, sql!("status = status")).await
    }

    pub async fn renew_claim(&mut self, claim: &Claim, progress: f64, lease_until: Time) -> Result<bool> {
        self.update_claimed(claim, sql!("progress = ?, due_at = ?", Real(progress), lease_until)).await
    }

    /// Gives a job's only task the first run of works, and queues a task for each other one.
    pub async fn split_task(&mut self, claim: &Claim, runs: &[Range<usize>]) -> Result<bool> {
        let is_held = self.update_claimed(claim, sql!("first_work = 0, end_work = ?", runs[0].end as u64)).await?;
        if is_held {
            let row = |(number, works): (i64, &Range<usize>)| {
                [claim.task.job.into(), number.into(), (works.start as u64).into(), (works.end as u64).into()]
            };
            let insert = sql!("INSERT INTO tasks (job_id, number, first_work, end_work) VALUES");
            self.run(insert.rows((1..).zip(&runs[1..]).map(row))).await?;
        }
        Ok(is_held)
    }

    pub async fn retry_task(&mut self, claim: &Claim, error: &str, at: Time) -> Result<bool> {
        let is_held = self.update_claimed(claim, sql!("status = 'queued', due_at = ?", at)).await?;
        if is_held {
            self.run(sql!("UPDATE cast_jobs SET error = ? WHERE id = ?", error, claim.task.job)).await?;
        }
        Ok(is_held)
    }

    pub async fn finish_task(&mut self, claim: &Claim, holder: HolderId, result: String) -> Result<bool> {
        self.update_claimed(claim, sql!("status = 'done', progress = 1, holder_id = ?, result = ?", holder, result))
            .await
    }

    /// Whether every other task of its job is done.
    pub async fn is_last_task(&mut self, task: TaskId) -> Result<bool> {
        let select = "SELECT NOT EXISTS (SELECT 1 FROM tasks WHERE job_id = ? AND number <> ? AND status <> 'done')";
        self.value(sql!(select, task.job, task.number)).await
    }

    /// Of the tasks that are done, in order.
    pub async fn task_results<T: serde::de::DeserializeOwned>(&mut self, job: JobId) -> Result<Vec<T>> {
        let select = sql!("SELECT result FROM tasks WHERE job_id = ? AND status = 'done' ORDER BY number", job);
        self.column::<String>(select).await?.iter().map(|text| super::columns::parsed(text)).collect()
    }
}
