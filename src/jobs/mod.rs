//! A worker. It needs only the database and the object store, so any number can run anywhere.
//!
//! Its apalis back end reads the registry's own table of tasks. So there is no message to lose, and no queue that
//! another registry could share.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use apalis::prelude::*;
use apalis_core::backend::custom::BackendBuilder;
use futures_util::future::{BoxFuture, FutureExt};
use futures_util::{StreamExt, sink, stream};
use tokio_util::sync::CancellationToken;

use crate::cpu;
use crate::records::{TaskId, Time, Worker, random_id};
use crate::registry::{Derive, Result, Runner};

/// How often the tasks are looked at, for those that other processes have queued.
const POLL: Duration = Duration::from_millis(200);
const AFTER_FAILURE: Duration = Duration::from_secs(1);

struct Consumer {
    derive: Derive,
    worker: Worker,
    runner: Runner,
    stop: CancellationToken,
}

/// Takes tasks until `stop`, finishing the one in hand, or until its device can no longer be trusted.
pub async fn work(derive: Derive, runner: Runner, in_process: bool, stop: CancellationToken) {
    let backend = &runner.backend;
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
        "taking jobs"
    );
    let consumer = Arc::new(Consumer { derive, worker, runner, stop: stop.child_token() });
    let presence = cpu::spawn(consumer.clone().stay_live());
    if let Err(error) = consumer.clone().consume().await {
        tracing::error!(%error, "the worker has stopped");
    }
    drop(presence);
    let leave = async { consumer.derive.catalog.write().await?.announce_worker(&consumer.worker, Time(0)).await };
    tokio::time::timeout(Duration::from_secs(2), leave).await.ok();
}

impl Consumer {
    fn consume(self: Arc<Self>) -> BoxFuture<'static, Result<(), WorkerError>> {
        let next = |consumer: Arc<Self>| async move {
            let task = TaskBuilder::new(consumer.next_task().await).build();
            Some((Ok::<_, Infallible>(Some(task)), consumer))
        };
        // Tasks are queued by the transactions that need them, so nothing comes through the sink.
        let tasks = BackendBuilder::new()
            .database(self.clone())
            .fetcher(move |consumer, _, _| stream::unfold(consumer.clone(), next).boxed())
            .sink(|_, _| sink::drain())
            .build()
            .expect("it has all its parts");
        let consumer = self.clone();
        // Spawned apart, so that a panic loses one attempt and not the worker.
        let attempt = move |task: TaskId| tokio::spawn(consumer.clone().attempt(task));
        let stop = self.stop.clone();
        let stopped = async move {
            stop.cancelled().await;
            Ok::<_, WorkerError>(())
        };
        WorkerBuilder::new(self.worker.id.as_str())
            .backend(tasks)
            .concurrency(1)
            .build(attempt)
            .run_until(stopped)
            .boxed()
    }

    /// Waits for a task that is due. Another worker may yet claim it first.
    async fn next_task(&self) -> TaskId {
        let mut changes = self.derive.changed.subscribe();
        loop {
            match self.due_task().await {
                Ok(Some(task)) => return task,
                Ok(None) => drop(tokio::time::timeout(POLL, changes.changed()).await),
                Err(error) => {
                    tracing::warn!(%error, "the queue is unreachable; trying again");
                    tokio::time::sleep(AFTER_FAILURE).await;
                }
            }
        }
    }

    async fn due_task(&self) -> Result<Option<TaskId>> {
        let task = self.derive.catalog.read().await?.due_task().await?;
        Ok(if task.is_none() || self.stop.is_cancelled() || self.gives_way().await? { None } else { task })
    }

    /// A server's own CPU worker leaves the tasks to a live GPU worker.
    async fn gives_way(&self) -> Result<bool> {
        let is_fallback = self.worker.in_process && self.worker.device == "cpu";
        Ok(is_fallback && self.derive.workers().await?.iter().any(|other| other.device != "cpu"))
    }

    async fn attempt(self: Arc<Self>, task: TaskId) {
        if self.runner.backend.health().is_ok()
            && let Err(error) = self.derive.run_task(task, &self.worker.id, &self.runner).await
        {
            tracing::warn!(job = %task.job, %error, "an attempt could not be recorded");
            tokio::time::sleep(AFTER_FAILURE).await;
        }
        if self.runner.backend.health().is_err() {
            self.stop.cancel();
        }
    }

    async fn stay_live(self: Arc<Self>) {
        let lease = self.derive.lease;
        loop {
            let beat = async {
                self.derive.catalog.write().await?.announce_worker(&self.worker, Time::now() + lease).await?;
                self.derive.recover_tasks().await
            };
            if let Err(error) = beat.await {
                tracing::warn!(%error, "the worker could not report");
            }
            tokio::time::sleep(lease / 6).await;
        }
    }
}
