//! Work in the background, on apalis: conversions, and the delivery of webhooks.
//!
//! Each back end reads one of the registry's own tables. So there is no message to lose, and no queue that another
//! registry could share.

mod conversions;
mod webhooks;

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use apalis::prelude::*;
use apalis_core::backend::custom::BackendBuilder;
pub use conversions::work;
use futures_util::future::{BoxFuture, FutureExt};
use futures_util::{StreamExt, sink, stream};
use tokio_util::sync::CancellationToken;
pub use webhooks::deliver;

use crate::registry::Result;

const AFTER_FAILURE: Duration = Duration::from_secs(1);

trait Queue: Send + Sync + 'static {
    type Task: Clone + Send + Sync + Unpin + 'static;

    /// Waits for a task that is due.
    fn next(&self) -> impl Future<Output = Result<Self::Task>> + Send;

    fn attempt(self: Arc<Self>, task: Self::Task) -> impl Future<Output = ()> + Send + 'static;
}

async fn next_task<Q: Queue>(queue: &Q) -> Q::Task {
    loop {
        match queue.next().await {
            Ok(task) => return task,
            Err(error) => tracing::warn!(%error, "the queue is unreachable; trying again"),
        }
        tokio::time::sleep(AFTER_FAILURE).await;
    }
}

/// Takes tasks until `stop`, and finishes those in hand.
fn consume<Q: Queue>(name: &str, queue: Arc<Q>, at_once: usize, stop: CancellationToken) -> BoxFuture<'static, ()> {
    let next = |queue: Arc<Q>| async move {
        let task = TaskBuilder::new(next_task(&*queue).await).build();
        Some((Ok::<_, Infallible>(Some(task)), queue))
    };
    // Tasks are queued by the transactions that need them, so nothing comes through the sink.
    let tasks = BackendBuilder::new()
        .database(queue.clone())
        .fetcher(move |queue, _, _| stream::unfold(queue.clone(), next).boxed())
        .sink(|_, _| sink::drain())
        .build()
        .expect("it has all its parts");
    // Spawned apart, so that a panic loses one attempt and not the worker.
    let attempt = move |task: Q::Task| tokio::spawn(queue.clone().attempt(task));
    let stopped = async move {
        stop.cancelled().await;
        Ok::<_, WorkerError>(())
    };
    let worker = WorkerBuilder::new(name).backend(tasks).concurrency(at_once).build(attempt);
    let report = |error: WorkerError| tracing::error!(%error, "the worker has stopped");
    worker.run_until(stopped).map(move |outcome| outcome.unwrap_or_else(report)).boxed()
}
