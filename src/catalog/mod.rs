//! All SQL, for Postgres and for the embedded SQLite. A commit that returns is durable.
//!
//! Changes to a model's versions, aliases and jobs first lock the model's row, which orders them.

mod access;
mod aliases;
mod chunks;
mod collection;
mod jobs;
mod manifests;
mod memos;
mod metrics;
mod models;
mod queue;
mod sql;
mod uploads;
mod versions;

use std::path::Path;
use std::time::Duration;

pub use chunks::Location;
use futures_util::future::BoxFuture;
pub use jobs::Claim;
pub use manifests::StoredManifest;
pub use sql::Conn;
use sql::sql;
use sqlx::pool::PoolConnectionMetadata;
use sqlx::postgres::PgPoolOptions;
use sqlx::sqlite::{SqliteConnectOptions, SqliteJournalMode, SqlitePoolOptions, SqliteSynchronous};
use sqlx::{PgConnection, PgPool, Result, SqlitePool};

use crate::records::random_id;
pub use uploads::Resumable;
pub use versions::NewVersion;

#[derive(Clone)]
pub enum Catalog {
    Postgres(PgPool),
    /// Writers queue for the one connection, instead of polling SQLite's lock.
    Sqlite {
        readers: SqlitePool,
        writer: SqlitePool,
    },
}

/// A process that vanishes inside a transaction would otherwise hold its model's lock until TCP gives up.
fn limit_idling(conn: &mut PgConnection, _: PoolConnectionMetadata) -> BoxFuture<'_, Result<()>> {
    Box::pin(
        async move { sqlx::query("SET idle_in_transaction_session_timeout = '20s'").execute(conn).await.map(drop) },
    )
}

pub struct Instance {
    pub id: String,
    /// Whether an object store has been given the id.
    pub paired: bool,
    pub link_secret: String,
}

impl Catalog {
    pub async fn postgres(url: &str) -> Result<Self> {
        let pool = PgPoolOptions::new()
            .max_connections(16)
            .acquire_timeout(Duration::from_secs(10))
            .after_connect(limit_idling)
            .connect(url)
            .await?;
        sqlx::migrate!("migrations/postgres").run(&pool).await?;
        let mut queue = apalis_postgres::PostgresStorage::migrations();
        queue.create_schema("apalis");
        queue.dangerous_set_table_name("apalis._sqlx_migrations");
        queue.run(&pool).await?;
        Ok(Self::Postgres(pool))
    }

    pub async fn sqlite(file: &Path) -> Result<Self> {
        let options = SqliteConnectOptions::new()
            .filename(file)
            .create_if_missing(true)
            .journal_mode(SqliteJournalMode::Wal)
            .synchronous(SqliteSynchronous::Full)
            .foreign_keys(true)
            .busy_timeout(Duration::from_secs(60))
            .pragma("journal_size_limit", "1048576")
            .pragma("wal_autocheckpoint", "256");
        let pool = |size| {
            SqlitePoolOptions::new()
                .max_connections(size)
                .test_before_acquire(false)
                .acquire_timeout(Duration::from_secs(120))
        };
        // SQLite's migrator takes no lock, and a server and a worker may start together.
        let lock = std::fs::File::create(file.with_extension("lock"))?;
        let _lock =
            tokio::task::spawn_blocking(move || lock.lock().map(|()| lock)).await.map_err(std::io::Error::other)??;
        let writer = pool(1).connect_with(options.clone()).await?;
        sqlx::migrate!("migrations/sqlite").run(&writer).await?;
        // Not the queue's own set-up, which would turn syncing off.
        let mut queue = apalis_sqlite::SqliteStorage::migrations();
        queue.dangerous_set_table_name("_apalis_migrations");
        queue.run(&writer).await?;
        Ok(Self::Sqlite { readers: pool(8).connect_with(options.pragma("query_only", "on")).await?, writer })
    }

    pub async fn read(&self) -> Result<Conn> {
        Ok(match self {
            Self::Postgres(pool) => Conn::Postgres(pool.acquire().await?),
            Self::Sqlite { readers, .. } => Conn::Sqlite(readers.acquire().await?),
        })
    }

    /// A connection on which each statement commits by itself.
    pub async fn write(&self) -> Result<Conn> {
        Ok(match self {
            Self::Postgres(pool) => Conn::Postgres(pool.acquire().await?),
            Self::Sqlite { writer, .. } => Conn::Sqlite(writer.acquire().await?),
        })
    }

    pub async fn begin(&self) -> Result<Conn> {
        // In a task of its own: a caller cancelled just after BEGIN would return an open transaction to the pool.
        let catalog = self.clone();
        let begun = tokio::spawn(async move {
            Ok(match catalog {
                Self::Postgres(pool) => Conn::PostgresTx(pool.begin().await?),
                Self::Sqlite { writer, .. } => Conn::SqliteTx(writer.begin_with("BEGIN IMMEDIATE").await?),
            })
        });
        begun.await.map_err(std::io::Error::other)?
    }

    pub async fn close(&self) {
        match self {
            Self::Postgres(pool) => pool.close().await,
            Self::Sqlite { readers, writer } => {
                readers.close().await;
                writer.close().await;
            }
        }
    }

    pub fn kind(&self) -> &'static str {
        if matches!(self, Self::Postgres(_)) { "postgres" } else { "sqlite" }
    }
}

/// Whether a transaction lost a race with another, so that running it again may succeed.
pub fn lost_race(error: &sqlx::Error) -> bool {
    error
        .as_database_error()
        .is_some_and(|error| error.is_foreign_key_violation() || error.code().is_some_and(|code| code == "40P01"))
}

impl Conn {
    pub async fn instance(&mut self) -> Result<Instance> {
        let (id, secret) = (random_id(), random_id() + &random_id());
        self.run(sql!(
            "INSERT INTO instance (singleton, id, link_secret) VALUES (1, ?, ?) ON CONFLICT DO NOTHING",
            id,
            secret
        ))
        .await?;
        let (id, paired, link_secret): (_, i64, _) =
            self.one(sql!("SELECT id, paired, link_secret FROM instance")).await?;
        Ok(Instance { id, paired: paired == 1, link_secret })
    }

    pub async fn mark_paired(&mut self) -> Result<()> {
        self.run(sql!("UPDATE instance SET paired = 1")).await.map(drop)
    }

    pub async fn ping(&mut self) -> Result<()> {
        self.number(sql!("SELECT paired FROM instance")).await.map(drop)
    }
}
