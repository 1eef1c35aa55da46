//! All SQL, for Postgres and for the embedded SQLite. A commit that returns is durable.
//!
//! Changes to a model's versions, aliases and jobs first lock the model's row, which orders them.

mod access;
mod aliases;
mod cache;
mod chunks;
mod collection;
mod columns;
mod drafts;
mod error;
mod holders;
mod instance;
mod jobs;
mod metrics;
mod models;
mod packs;
mod queue;
mod records;
mod restore;
mod sql;
mod uploads;
mod versions;

use std::path::Path;
use std::time::{Duration, SystemTime};

pub use chunks::Location;
pub use collection::PackUse;
pub use drafts::{DraftFile, DraftRow};
pub use error::CatalogError;
use error::Result;
use futures_util::future::BoxFuture;
pub use jobs::Claim;
pub use metrics::{LoggedRecord, NamedPoint};
pub use models::Locked;
pub use packs::{ObjectKey, PackKind, StoredObject};
pub use sql::Conn;
use sqlx::pool::PoolConnectionMetadata;
use sqlx::postgres::PgPoolOptions;
use sqlx::sqlite::{SqliteConnectOptions, SqliteJournalMode, SqlitePoolOptions, SqliteSynchronous};
use sqlx::{PgConnection, PgPool, SqlitePool};
pub use uploads::Resumable;
pub use versions::{NewVersion, RetentionCandidate};

use crate::records::Time;

/// Readers and writers have separate pools, so a transaction can always wait for a read.
#[derive(Clone)]
pub enum Catalog {
    Postgres {
        readers: PgPool,
        writers: PgPool,
    },
    /// Writers queue for the one connection, instead of polling SQLite's lock.
    Sqlite {
        readers: SqlitePool,
        writer: SqlitePool,
    },
}

/// A process that vanishes inside a transaction would otherwise hold its model's lock until TCP gives up.
fn limit_idling(conn: &mut PgConnection, _: PoolConnectionMetadata) -> BoxFuture<'_, sqlx::Result<()>> {
    Box::pin(
        async move { sqlx::query("SET idle_in_transaction_session_timeout = '20s'").execute(conn).await.map(drop) },
    )
}

impl Catalog {
    pub async fn postgres(url: &str) -> sqlx::Result<Self> {
        let pool = PgPoolOptions::new().max_connections(8).acquire_timeout(Duration::from_secs(10));
        let readers = pool.clone().connect_lazy(url)?;
        let writers = pool.after_connect(limit_idling).connect(url).await?;
        sqlx::migrate!("migrations/postgres").run(&writers).await?;
        let mut queue = apalis_postgres::PostgresStorage::migrations();
        queue.create_schema("apalis");
        queue.dangerous_set_table_name("apalis._sqlx_migrations");
        queue.run(&writers).await?;
        Ok(Self::Postgres { readers, writers })
    }

    pub async fn sqlite(file: &Path) -> sqlx::Result<Self> {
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

    /// Whoever has this connection must not wait for another.
    pub async fn read(&self) -> Result<Conn> {
        Ok(match self {
            Self::Postgres { readers, .. } => Conn::Postgres(readers.acquire().await?),
            Self::Sqlite { readers, .. } => Conn::Sqlite(readers.acquire().await?),
        })
    }

    /// A connection on which each statement commits by itself.
    pub async fn write(&self) -> Result<Conn> {
        Ok(match self {
            Self::Postgres { writers, .. } => Conn::Postgres(writers.acquire().await?),
            Self::Sqlite { writer, .. } => Conn::Sqlite(writer.acquire().await?),
        })
    }

    pub async fn begin(&self) -> Result<Conn> {
        // In a task of its own: a caller cancelled just after BEGIN would return an open transaction to the pool.
        let catalog = self.clone();
        let begun = tokio::spawn(async move {
            Ok(match catalog {
                Self::Postgres { writers, .. } => Conn::PostgresTx(writers.begin().await?),
                Self::Sqlite { writer, .. } => Conn::SqliteTx(writer.begin_with("BEGIN IMMEDIATE").await?),
            })
        });
        begun.await.map_err(CatalogError::other)?
    }

    pub async fn close(&self) {
        match self {
            Self::Postgres { readers, writers } => {
                readers.close().await;
                writers.close().await;
            }
            Self::Sqlite { readers, writer } => {
                readers.close().await;
                writer.close().await;
            }
        }
    }

    pub fn kind(&self) -> &'static str {
        if matches!(self, Self::Postgres { .. }) { "postgres" } else { "sqlite" }
    }
}

/// The clock is read here and below, so that the layers above stay pure.
impl Time {
    pub fn now() -> Self {
        SystemTime::now().into()
    }
}
