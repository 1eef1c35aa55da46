//! A Postgres connection that is given up when it goes silent, as after a failover that moved an address.
//!
//! The driver waits for ever: in a statement, and in the test that it makes when a connection is given back. A fixed
//! deadline would end long statements too, so after a quiet while the server is asked whether it still runs this one.

use std::io;
use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use sqlx::pool::PoolConnection;
use sqlx::postgres::{PgConnectOptions, PgPoolOptions, PgRow};
use sqlx::{Connection, PgConnection, Postgres};
use tokio::time::timeout;

use super::sql::Sql;

/// A silent statement is given up after three of these at most: one of waiting, one of asking, and a last one.
const QUIET: Duration = Duration::from_secs(5);
const PING_TIMEOUT: Duration = Duration::from_secs(2);
/// How much of a statement's text it is known by.
const KNOWN_BY: usize = 100;

fn silent() -> sqlx::Error {
    io::Error::new(io::ErrorKind::TimedOut, "the connection went silent").into()
}

/// Tells silence from slowness, for all the connections to one database.
pub struct Watch {
    options: PgConnectOptions,
    /// Connections fall silent together, so those that were opened before this are not waited for one by one.
    last_silence: Mutex<Option<Instant>>,
}

impl Watch {
    pub fn new(options: PgConnectOptions) -> Self {
        Self { options, last_silence: Mutex::default() }
    }

    /// Makes a pool test each connection before it hands it out.
    pub fn testing(self: &Arc<Self>, pool: PgPoolOptions) -> PgPoolOptions {
        let watch = self.clone();
        pool.test_before_acquire(false).before_acquire(move |conn, metadata| {
            let watch = watch.clone();
            Box::pin(async move {
                if watch.last_silence.lock().is_some_and(|silence| silence.elapsed() < metadata.age) {
                    return Ok(false);
                }
                timeout(PING_TIMEOUT, conn.ping()).await.map_err(|_| watch.note_silence())?.map(|()| true)
            })
        })
    }

    fn note_silence(&self) -> sqlx::Error {
        *self.last_silence.lock() = Some(Instant::now());
        silent()
    }

    /// Waits for `work` for as long as the server runs a statement that starts with `text`.
    pub async fn during<T>(&self, text: &str, work: impl Future<Output = sqlx::Result<T>>) -> sqlx::Result<T> {
        let give_up = async {
            tokio::time::sleep(QUIET).await;
            while matches!(timeout(QUIET, Box::pin(self.is_running(text))).await, Ok(Ok(true))) {
                tokio::time::sleep(QUIET).await;
            }
            // It may have ended just now, with its answer on the way.
            tokio::time::sleep(QUIET).await;
        };
        tokio::select! {
            biased;
            outcome = pin!(work) => outcome,
            () = give_up => Err(self.note_silence()),
        }
    }

    async fn is_running(&self, text: &str) -> sqlx::Result<bool> {
        let select = "SELECT EXISTS (SELECT 1 FROM pg_stat_activity
            WHERE datname = current_database() AND usename = session_user AND state = 'active' AND starts_with(query, $1)
                AND query_start < now() - interval '1 second' AND wait_event_type IS DISTINCT FROM 'Client')";
        let mut conn = PgConnection::connect_with(&self.options).await?;
        let is_running = sqlx::query_scalar(select).bind(text).fetch_one(&mut conn).await?;
        conn.close().await.ok();
        Ok(is_running)
    }
}

/// A connection from a pool. A transaction on it rolls back unless it is committed.
pub struct Session {
    /// Absent only while it is dropped.
    conn: Option<PoolConnection<Postgres>>,
    watch: Arc<Watch>,
    in_transaction: bool,
}

impl Session {
    pub fn new(conn: PoolConnection<Postgres>, watch: Arc<Watch>) -> Self {
        Self { conn: Some(conn), watch, in_transaction: false }
    }

    pub async fn begin(&mut self) -> sqlx::Result<()> {
        // Set first, in case the caller goes while the answer is on its way.
        self.in_transaction = true;
        self.command("BEGIN").await
    }

    pub async fn commit(mut self) -> sqlx::Result<()> {
        if self.in_transaction {
            self.command("COMMIT").await?;
            self.in_transaction = false;
        }
        Ok(())
    }

    async fn command(&mut self, text: &'static str) -> sqlx::Result<()> {
        let conn = self.conn.as_deref_mut().ok_or_else(silent)?;
        self.watch.during(text, sqlx::raw_sql(text).execute(conn)).await.map(drop)
    }

    pub(super) async fn execute(&mut self, sql: Sql) -> sqlx::Result<u64> {
        let conn = self.conn.as_deref_mut().ok_or_else(silent)?;
        let sql = sql.numbered();
        Ok(self.watch.during(&sql.start(KNOWN_BY), sql.query().execute(conn)).await?.rows_affected())
    }

    pub(super) async fn fetch_all(&mut self, sql: Sql) -> sqlx::Result<Vec<PgRow>> {
        let conn = self.conn.as_deref_mut().ok_or_else(silent)?;
        let sql = sql.numbered();
        self.watch.during(&sql.start(KNOWN_BY), sql.query().fetch_all(conn)).await
    }
}

/// Gives the connection back, or closes it if that is not done promptly. Closing rolls back too.
impl Drop for Session {
    fn drop(&mut self) {
        let Some(mut conn) = self.conn.take() else { return };
        let in_transaction = self.in_transaction;
        tokio::spawn(async move {
            if in_transaction
                && !matches!(timeout(QUIET, sqlx::raw_sql("ROLLBACK").execute(&mut *conn)).await, Ok(Ok(_)))
            {
                return drop(conn.detach());
            }
            timeout(QUIET, conn.return_to_pool()).await.ok();
        });
    }
}
