//! A cast worker. It needs only the database and the object store, so any number can run anywhere.
//!
//! Its apalis back end reads the registry's own table of jobs. So there is no message to lose, and no queue that
//! another registry could share.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use apalis::prelude::*;
use apalis_core::backend::custom::BackendBuilder;
use futures_util::future::{BoxFuture, FutureExt};
use futures_util::{StreamExt, sink, stream};
use tokio_util::sync::CancellationToken;

use crate::convert::Backend;
use crate::cpu;
use crate::records::{JobId, Time, Worker, random_id};
use crate::registry::{Derive, Result};

/// How often the jobs are looked at, for those that other processes have queued.
const POLL: Duration = Duration::from_millis(200);
const AFTER_FAILURE: Duration = Duration::from_secs(1);

struct Runner {
    derive: Derive,
    worker: Worker,
    backend: Arc<Backend>,
    stop: CancellationToken,
}

/// Takes jobs until `stop`, finishing the one in hand, or until its device can no longer be trusted.
pub async fn work(derive: Derive, backend: Arc<Backend>, in_process: bool, stop: CancellationToken) {
    let worker = Worker {
        id: format!("worker-{}", &random_id()[..12]),
        device: backend.device(),
        backend: backend.name().into(),
        threads: cpu::threads(),
        in_process,
        versions: backend.versions(),
        started_at: Time::now(),
    };
    tracing::info!(
        worker = worker.id,
        device = worker.device,
        backend = worker.backend,
        threads = worker.threads,
        "taking cast jobs"
    );
    let runner = Arc::new(Runner { derive, worker, backend, stop: stop.child_token() });
    let presence = cpu::spawn(runner.clone().stay_live());
    if let Err(error) = runner.clone().consume().await {
        tracing::error!(%error, "the worker has stopped");
    }
    drop(presence);
    let leave = async { runner.derive.catalog.write().await?.announce_worker(&runner.worker, Time(0)).await };
    tokio::time::timeout(Duration::from_secs(2), leave).await.ok();
}

impl Runner {
    fn consume(self: Arc<Self>) -> BoxFuture<'static, Result<(), WorkerError>> {
        let next = |runner: Arc<Self>| async move {
            let task = TaskBuilder::new(runner.next_job().await).build();
            Some((Ok::<_, Infallible>(Some(task)), runner))
        };
        // Jobs are queued by the transactions that need them, so nothing comes through the sink.
        let jobs = BackendBuilder::new()
            .database(self.clone())
            .fetcher(move |runner, _, _| stream::unfold(runner.clone(), next).boxed())
            .sink(|_, _| sink::drain())
            .build()
            .expect("it has all its parts");
        let runner = self.clone();
        // In a task of its own, so that a panic loses one attempt and not the worker.
        let attempt = move |job: JobId| tokio::spawn(runner.clone().attempt(job));
        let stop = self.stop.clone();
        let stopped = async move {
            stop.cancelled().await;
            Ok::<_, WorkerError>(())
        };
        WorkerBuilder::new(self.worker.id.as_str())
            .backend(jobs)
            .concurrency(1)
            .build(attempt)
            .run_until(stopped)
            .boxed()
    }

    /// Waits for a job that is due. Another worker may yet claim it first.
    async fn next_job(&self) -> JobId {
        let mut changes = self.derive.changed.subscribe();
        loop {
            match self.due_job().await {
                Ok(Some(job)) => return job,
                Ok(None) => drop(tokio::time::timeout(POLL, changes.changed()).await),
                Err(error) => {
                    tracing::warn!(%error, "the queue is unreachable; trying again");
                    tokio::time::sleep(AFTER_FAILURE).await;
                }
            }
        }
    }

    async fn due_job(&self) -> Result<Option<JobId>> {
        let job = self.derive.catalog.read().await?.due_job().await?;
        Ok(if job.is_none() || self.stop.is_cancelled() || self.gives_way().await? { None } else { job })
    }

    /// A server's own CPU worker leaves the jobs to a live GPU worker.
    async fn gives_way(&self) -> Result<bool> {
        let is_fallback = self.worker.in_process && self.worker.device == "cpu";
        Ok(is_fallback && self.derive.workers().await?.iter().any(|other| other.device != "cpu"))
    }

    async fn attempt(self: Arc<Self>, job: JobId) {
        if self.backend.health().is_ok()
            && let Err(error) = self.derive.run_job(job, &self.worker.id, &self.backend).await
        {
            tracing::warn!(%job, %error, "an attempt could not be recorded");
            tokio::time::sleep(AFTER_FAILURE).await;
        }
        if self.backend.health().is_err() {
            self.stop.cancel();
        }
    }

    async fn stay_live(self: Arc<Self>) {
        let lease = self.derive.lease;
        loop {
            let beat = async {
                self.derive.catalog.write().await?.announce_worker(&self.worker, Time::now() + lease).await?;
                self.derive.recover_jobs().await
            };
            if let Err(error) = beat.await {
                tracing::warn!(%error, "the worker could not report");
            }
            tokio::time::sleep(lease / 6).await;
        }
    }
}
