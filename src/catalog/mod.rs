//! All SQL, for Postgres and for the embedded SQLite. A commit that returns is durable.
//!
//! Changes to a model's versions, aliases and jobs first lock the model's row, which orders them.

mod access;
mod aliases;
mod cache;
mod chunks;
mod collection;
mod columns;
mod deletion;
mod drafts;
mod error;
mod events;
mod holders;
mod instance;
mod jobs;
mod listing;
mod metrics;
mod models;
mod packs;
mod postgres;
mod records;
mod restore;
mod session;
mod sizes;
mod sql;
mod sqlite;
mod tasks;
mod tls;
mod transfers;
mod uploads;
mod versions;
mod webhooks;

use std::path::Path;
use std::time::SystemTime;

pub use chunks::Location;
pub use collection::PackUse;
pub use deletion::RetentionCandidate;
pub use drafts::{DraftFile, DraftRow};
pub use error::CatalogError;
use error::Result;
pub use metrics::{LoggedRecord, NamedPoint};
pub use models::Locked;
pub use packs::{ObjectKey, PackKind, StoredObject};
use postgres::Postgres;
pub use sql::Conn;
use sqlite::Sqlite;
pub use tasks::Claim;
pub use transfers::{KeptChunk, Reach};
pub use uploads::Resumable;
use url::Url;
pub use versions::NewVersion;
pub use webhooks::ClaimedWebhook;

use crate::records::Time;

#[derive(Clone)]
pub enum Catalog {
    Postgres(Postgres),
    Sqlite(Sqlite),
}

impl Catalog {
    pub async fn postgres(url: &Url) -> anyhow::Result<Self> {
        Postgres::open(url).await.map(Self::Postgres)
    }

    pub async fn sqlite(file: &Path) -> anyhow::Result<Self> {
        Sqlite::open(file).await.map(Self::Sqlite)
    }

    /// Whoever has this connection must not wait for another.
    pub async fn read(&self) -> Result<Conn> {
        Ok(match self {
            Self::Postgres(database) => Conn::Postgres(database.reader().await?),
            Self::Sqlite(database) => Conn::Sqlite(database.readers.acquire().await?),
        })
    }

    /// A connection on which each statement commits by itself.
    pub async fn write(&self) -> Result<Conn> {
        Ok(match self {
            Self::Postgres(database) => Conn::Postgres(database.writer().await?),
            Self::Sqlite(database) => Conn::Sqlite(database.writer.acquire().await?),
        })
    }

    pub async fn begin(&self) -> Result<Conn> {
        match self {
            Self::Postgres(database) => {
                let mut session = database.writer().await?;
                session.begin().await?;
                Ok(Conn::Postgres(session))
            }
            Self::Sqlite(database) => {
                // In a task of its own: a caller cancelled just after BEGIN would return an open transaction to the pool.
                let writer = database.writer.clone();
                let begun = tokio::spawn(async move { writer.begin_with("BEGIN IMMEDIATE").await });
                Ok(Conn::SqliteTx(begun.await.map_err(CatalogError::other)??))
            }
        }
    }

    pub async fn close(&self) {
        match self {
            Self::Postgres(database) => database.close().await,
            Self::Sqlite(database) => database.close().await,
        }
    }

    pub fn kind(&self) -> &'static str {
        if matches!(self, Self::Postgres(_)) { "postgres" } else { "sqlite" }
    }
}

/// The clock is read here and below, so that the layers above stay pure.
impl Time {
    pub fn now() -> Self {
        SystemTime::now().into()
    }
}
