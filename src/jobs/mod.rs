//! A cast worker. It needs only the database and the object store, so any number can run anywhere.

use std::sync::Arc;
use std::time::Duration;

use futures_util::{FutureExt, StreamExt, stream};
use tokio_util::sync::CancellationToken;

use crate::convert::Backend;
use crate::cpu;
use crate::records::{JobId, Time, Worker, random_id};
use crate::registry::{Derive, Result};

/// How often the queue is looked at, for jobs that other processes have queued.
const POLL: Duration = Duration::from_millis(200);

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
    let presence = cpu::spawn(stay_live(derive.clone(), worker.clone()));
    while !stop.is_cancelled() && backend.health().is_ok() {
        let outcome = match gives_way(&derive, &worker).await {
            Ok(false) => consume(&derive, &worker, &backend, &stop).await,
            Ok(true) => Ok(()),
            Err(error) => Err(error.to_string()),
        };
        if let Err(error) = outcome {
            tracing::warn!(%error, "the queue is unreachable; trying again");
        }
        stop.run_until_cancelled(tokio::time::sleep(Duration::from_secs(1))).await;
    }
    drop(presence);
    let leave = async { derive.catalog.write().await?.announce_worker(&worker, Time(0)).await };
    tokio::time::timeout(Duration::from_secs(2), leave).await.ok();
}

/// A server's own CPU worker leaves the jobs to a live GPU worker.
async fn gives_way(derive: &Derive, worker: &Worker) -> Result<bool> {
    let is_fallback = worker.in_process && worker.device == "cpu";
    Ok(is_fallback && derive.workers().await?.iter().any(|other| other.device != "cpu"))
}

async fn stay_live(derive: Derive, worker: Worker) {
    let lease = derive.lease;
    loop {
        let beat = async {
            derive.catalog.write().await?.announce_worker(&worker, Time::now() + lease).await?;
            derive.recover_jobs().await
        };
        if let Err(error) = beat.await {
            tracing::warn!(%error, "the worker could not report");
        }
        tokio::time::sleep(lease / 6).await;
    }
}

async fn consume(
    derive: &Derive,
    worker: &Worker,
    backend: &Arc<Backend>,
    stop: &CancellationToken,
) -> Result<(), String> {
    let wake = stream::unfold(derive.changed.subscribe(), |mut changes| async {
        tokio::time::timeout(POLL, changes.changed()).await.ok();
        Some(((), changes))
    });
    // The queue polls this once each time it is woken, so it must end pending, with its waker set.
    let wake = wake.filter(|()| std::future::ready(false));
    let pause = stop.child_token();
    let shared = (derive.clone(), worker.clone(), backend.clone(), pause.clone());
    let handle = move |job: JobId| {
        let (derive, worker, backend, pause) = shared.clone();
        let attempt = async move {
            if backend.health().is_err() || gives_way(&derive, &worker).await? {
                pause.cancel();
                return Ok(derive.catalog.write().await?.enqueue(job, Time(0)).await?);
            }
            let outcome = derive.run_job(job, &worker.id, &backend).await;
            if backend.health().is_err() {
                pause.cancel();
            }
            outcome
        };
        // In a task of its own, so that a panic loses one attempt and not the worker.
        async move { Ok(tokio::spawn(attempt).await??) }.boxed()
    };
    // Each connection to the queue has a name of its own, so that whatever an earlier one held is delivered again.
    let name = format!("{}-{}", worker.id, &random_id()[..8]);
    derive
        .catalog
        .consume(&name, derive.lease, wake.boxed(), pause.cancelled_owned(), handle)
        .await
        .map_err(|error| error.to_string())
}
