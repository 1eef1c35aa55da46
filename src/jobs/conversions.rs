//! A worker that converts. It needs only the database and the object store, so any number can run anywhere.

use std::sync::Arc;
use std::time::Duration;

use tokio_util::sync::CancellationToken;

use super::{AFTER_FAILURE, Queue, consume};
use crate::cpu;
use crate::records::{TaskId, Time, Worker, random_id};
use crate::registry::{Derive, Result, Runner};

/// How often the tasks are looked at, for those that other processes have queued.
const POLL: Duration = Duration::from_millis(200);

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
    consume(&consumer.worker.id, consumer.clone(), 1, consumer.stop.clone()).await;
    drop(presence);
    let leave = async { consumer.derive.catalog.write().await?.announce_worker(&consumer.worker, Time(0)).await };
    tokio::time::timeout(Duration::from_secs(2), leave).await.ok();
}

impl Queue for Consumer {
    type Task = TaskId;

    /// Another worker may yet claim it first.
    async fn next(&self) -> Result<TaskId> {
        let mut changes = self.derive.changed.subscribe();
        loop {
            if let Some(task) = self.due_task().await? {
                return Ok(task);
            }
            tokio::time::timeout(POLL, changes.changed()).await.ok();
        }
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
}

impl Consumer {
    async fn due_task(&self) -> Result<Option<TaskId>> {
        let task = self.derive.catalog.read().await?.due_task().await?;
        Ok(if task.is_none() || self.stop.is_cancelled() || self.gives_way().await? { None } else { task })
    }

    /// A server's own CPU worker leaves the tasks to a live GPU worker.
    async fn gives_way(&self) -> Result<bool> {
        let is_fallback = self.worker.in_process && self.worker.device == "cpu";
        Ok(is_fallback && self.derive.workers().await?.iter().any(|other| other.device != "cpu"))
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
