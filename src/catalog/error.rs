//! Why a statement did not take effect.

use sqlx::migrate::MigrateError;

pub type Result<T, E = CatalogError> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum CatalogError {
    #[error("the disk of the database is full")]
    Full,
    /// A foreign key or a deadlock ended the transaction, so running it again may succeed.
    #[error("the database failed: {0}")]
    Raced(sqlx::Error),
    #[error("the database failed: {0}")]
    Failed(sqlx::Error),
}

impl From<sqlx::Error> for CatalogError {
    fn from(error: sqlx::Error) -> Self {
        let Some(refusal) = error.as_database_error() else { return Self::Failed(error) };
        match refusal.code().as_deref() {
            // SQLITE_FULL, and Postgres's disk_full.
            Some("13" | "53100") => Self::Full,
            // Postgres's deadlock_detected.
            Some("40P01") => Self::Raced(error),
            _ if refusal.is_foreign_key_violation() => Self::Raced(error),
            _ => Self::Failed(error),
        }
    }
}

impl CatalogError {
    pub(super) fn other(error: impl Into<Box<dyn std::error::Error + Send + Sync>>) -> Self {
        Self::Failed(std::io::Error::other(error).into())
    }
}

pub(super) fn explain_migration(error: MigrateError) -> anyhow::Error {
    match error {
        MigrateError::VersionMissing(number) => {
            anyhow::anyhow!("a newer build has applied migration {number} to it; run that build, or restore a backup")
        }
        error => error.into(),
    }
}
