//! The apalis queue, which delivers the ids of jobs to workers.

use std::future::Future;
use std::time::Duration;

use apalis::prelude::*;
use futures_util::future::{BoxFuture, FutureExt};
use futures_util::stream::BoxStream;

use super::Catalog;
use super::sql::{Raw, sql};
use super::{CatalogError, Conn, Result};
use crate::records::{JobId, Time};

const QUEUE: &str = "casts";

impl Conn {
    pub async fn enqueue(&mut self, job: JobId, not_before: Time) -> Result<()> {
        let task = TaskBuilder::new(job.to_string().into_bytes())
            .run_at_timestamp((not_before.0 as u64).div_ceil(1000))
            .build();
        match self.raw() {
            Raw::Postgres(conn) => {
                apalis_postgres::queries::push_tasks(conn, QUEUE, vec![task]).await.map_err(CatalogError::other)?
            }
            Raw::Sqlite(conn) => {
                apalis_sqlite::queries::push_tasks(conn, QUEUE, &[task]).await.map_err(CatalogError::other)?
            }
        }
        Ok(())
    }

    /// Forgets delivered messages, and workers that stopped before `before`.
    pub async fn prune_queue(&mut self, before: Time) -> Result<()> {
        let statements = match self.raw() {
            Raw::Postgres(_) => [
                sql!("DELETE FROM apalis.jobs WHERE status = 'Done'"),
                sql!(
                    "DELETE FROM apalis.workers w WHERE last_seen < to_timestamp(? / 1000)
                     AND NOT EXISTS (SELECT 1 FROM apalis.jobs WHERE lock_by = w.id)",
                    before
                ),
            ],
            Raw::Sqlite(_) => [
                sql!("DELETE FROM Jobs WHERE status = 'Done'"),
                sql!(
                    "DELETE FROM Workers WHERE last_seen < ? / 1000 AND NOT EXISTS (SELECT 1 FROM Jobs WHERE lock_by = Workers.id)",
                    before
                ),
            ],
        };
        for statement in statements.into_iter().chain([sql!("DELETE FROM cast_workers WHERE live_until < ?", before)]) {
            self.run(statement).await?;
        }
        Ok(())
    }
}

impl Catalog {
    /// Hands job ids to `handle`, one at a time, until `stop`. It looks for one whenever `wake` wakes its task.
    /// An id whose handler fails, or whose worker is silent for `lease`, is delivered again.
    pub fn consume(
        &self,
        name: &str,
        lease: Duration,
        wake: BoxStream<'static, ()>,
        stop: impl Future<Output = ()> + Send + 'static,
        handle: impl Fn(JobId) -> BoxFuture<'static, Result<(), BoxDynError>> + Clone + Send + Sync + 'static,
    ) -> BoxFuture<'static, Result<(), WorkerError>> {
        let stop = async move {
            stop.await;
            Ok::<_, WorkerError>(())
        };
        macro_rules! run {
            ($backend:ident, $storage:ident, $pool:expr) => {{
                let config = $backend::Config::default()
                    .queue(QUEUE)
                    .batch_size(1)
                    .heartbeat_interval(lease / 4)
                    .missed_heartbeats(4);
                let storage = $backend::$storage::<i64>::new($pool).with_config(config).poll_with_stream(wake);
                WorkerBuilder::new(name)
                    .backend(storage)
                    .concurrency(1)
                    .build(move |job: i64| handle(JobId(job)))
                    .run_until(stop)
                    .boxed()
            }};
        }
        match self {
            Self::Postgres { writers, .. } => run!(apalis_postgres, PostgresStorage, writers),
            Self::Sqlite { writer, .. } => run!(apalis_sqlite, SqliteStorage, writer),
        }
    }
}
