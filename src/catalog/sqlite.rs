//! Opens the embedded database.

use std::fs::File;
use std::path::Path;
use std::time::Duration;

use sqlx::SqlitePool;
use sqlx::sqlite::{SqliteConnectOptions, SqliteJournalMode, SqlitePoolOptions, SqliteSynchronous};

use super::error::explain_migration;

#[derive(Clone)]
pub struct Sqlite {
    pub readers: SqlitePool,
    /// Writers queue for the one connection, instead of polling SQLite's lock.
    pub writer: SqlitePool,
}

impl Sqlite {
    pub async fn open(file: &Path) -> anyhow::Result<Self> {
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
        let lock = File::create(file.with_extension("lock"))?;
        let _lock = tokio::task::spawn_blocking(move || lock.lock().map(|()| lock)).await??;
        let writer = pool(1).connect_with(options.clone()).await?;
        sqlx::migrate!("migrations/sqlite").run(&writer).await.map_err(explain_migration)?;
        let readers = pool(8).connect_with(options.pragma("query_only", "on")).await?;
        Ok(Self { readers, writer })
    }

    pub async fn close(&self) {
        self.readers.close().await;
        self.writer.close().await;
    }
}
