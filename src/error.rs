//! Why an operation on the registry did not happen. Each message names the cause and the remedy.

use std::io;

use crate::analysis::metrics::LogError;
use crate::convert::CastError;
use crate::formats::ReadError;
use crate::formats::write::WriteError;
use crate::normalize::NormalizeError;
use crate::records::{AliasName, Digest, FailedCheck, ModelName, VersionRef, quoted};

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Read(ReadError),
    #[error(transparent)]
    Normalize(#[from] NormalizeError),
    #[error(transparent)]
    Cast(#[from] CastError),
    #[error(transparent)]
    Write(#[from] WriteError),
    #[error(transparent)]
    Log(#[from] LogError),

    #[error("{0}")]
    Invalid(String),
    #[error("`include` and `exclude` together leave no tensor")]
    NothingSelected,
    #[error(
        "the upload's SHA-256 is {found}, not the stated {stated}; it was damaged on the way, or the digest is another file's"
    )]
    DigestMismatch { stated: Digest, found: Digest },
    #[error("this Idempotency-Key was already used with other bytes or parameters; use a new key")]
    KeyReused,
    #[error("this version has several files, so fetch each from `/files/NAME`: {}", quoted(.0))]
    SeveralFiles(Vec<String>),
    #[error("`keep_original=false` would lose {0}, which only the original can carry")]
    OriginalNeeded(String),
    #[error("the parent `{0}` does not exist")]
    UnknownParent(VersionRef),

    #[error("{0}")]
    Unauthenticated(&'static str),
    #[error("{0}")]
    Forbidden(String),

    #[error("there is no model `{0}`; names are case-sensitive, and the first publish creates one")]
    NoModel(ModelName),
    #[error("model `{}` has no version or alias `{}`", .0.model, .0.reference)]
    NoVersion(VersionRef),
    #[error("{what} `{name}` does not exist")]
    NotFound { what: &'static str, name: String },
    #[error("`{0}` was published with `keep_original=false`, so only its cast weights and side files remain")]
    OriginalReleased(VersionRef),

    #[error("`{at}` is {status}, not ready; its original is still there, with `format=original` or `dtype=source`")]
    NotReady { at: VersionRef, status: &'static str },
    #[error("an alias still points here: move or delete {} first", quoted(.0))]
    Aliased(Vec<String>),
    #[error("job {0} still needs this; wait for it, or cancel it with `DELETE /v1/jobs/{0}`")]
    Pinned(i64),
    #[error("alias `{alias}` is at {found}, not the expected {expected}")]
    AliasMoved { alias: AliasName, expected: String, found: String },
    #[error("alias `{0}` has no earlier holder that still exists")]
    NothingToRollBack(AliasName),
    #[error("the gate of `{alias}` refuses this version: {}. To move it anyway, give a reason in `override`", .checks.iter().map(|check| check.detail.as_str()).collect::<Vec<_>>().join("; "))]
    Gate { alias: AliasName, checks: Vec<FailedCheck> },
    #[error("job {0} has already ended")]
    JobEnded(i64),
    #[error("the cast of `{at}` did not succeed, and the version keeps its original (job {job}): {reason}")]
    CastFailed { at: VersionRef, job: i64, reason: String },
    #[error(
        "`{at}` is stored, but no worker has taken its cast; start one with `statehouse worker`, and follow it at /v1/jobs/{job}"
    )]
    NoWorker { at: VersionRef, job: i64 },
    #[error("the upload has {received} of its {size} bytes; continue from that offset")]
    UploadOffset { received: u64, size: u64 },

    #[error("the upload is over the limit of {0} bytes, which the server's --max-upload sets")]
    TooLarge(u64),
    #[error("the server is busy with other uploads; try again shortly")]
    Busy,
    #[error("the server has no room for this; nothing was lost or stored. Try again later, or free space ({0})")]
    Full(String),
    #[error("the request's body stopped arriving")]
    Stalled,
    #[error("the request's body could not be read: {0}")]
    Body(String),

    #[error(
        "stored chunk {0} is damaged or missing, so nothing wrong was served; run `statehouse fsck`, and publish the same file again to repair it"
    )]
    Damaged(Digest),
    #[error(
        "this version's manifest is damaged or missing, so nothing wrong was served; publish the same file again to repair it"
    )]
    DamagedManifest,
    #[error("the database went back to an earlier state while `{0}` was being cast, and has lost it; publish again")]
    Restored(VersionRef),
    #[error("the work took longer than its lease and was collected; nothing was stored, so try again")]
    LeaseLost,
    #[error("the database failed: {0}")]
    Database(sqlx::Error),
    #[error("the object store failed: {0}")]
    Store(object_store::Error),
    #[error("a local operation failed: {0}")]
    Io(io::Error),
}

/// Whether an error, or any of its causes, is a full disk.
fn is_full(error: &(dyn std::error::Error + 'static)) -> bool {
    let kind = error.downcast_ref::<io::Error>().map(io::Error::kind);
    matches!(kind, Some(io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded | io::ErrorKind::FileTooLarge))
        || error.source().is_some_and(is_full)
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        if is_full(&error) { Self::Full("the disk of the spool is full".into()) } else { Self::Io(error) }
    }
}

impl From<ReadError> for Error {
    fn from(error: ReadError) -> Self {
        if let ReadError::Spool(error) = error { error.into() } else { Self::Read(error) }
    }
}

impl From<object_store::Error> for Error {
    fn from(error: object_store::Error) -> Self {
        if is_full(&error) { Self::Full("the disk of the object store is full".into()) } else { Self::Store(error) }
    }
}

impl From<sqlx::Error> for Error {
    fn from(error: sqlx::Error) -> Self {
        // SQLITE_FULL, and Postgres's disk_full.
        match error.as_database_error().and_then(|error| error.code()).as_deref() {
            Some("13" | "53100") => Self::Full("the disk of the database is full".into()),
            _ => Self::Database(error),
        }
    }
}
