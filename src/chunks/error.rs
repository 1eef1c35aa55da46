//! Why stored bytes could not be read or written.

use std::error::Error;
use std::io;

use crate::catalog::CatalogError;
use crate::manifest::PageError;
use crate::memory::Busy;
use crate::records::{Digest, HolderId};

pub type Result<T, E = ChunkError> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum ChunkError {
    #[error(
        "stored chunk {0} is damaged or missing, so nothing wrong was served; run `statehouse fsck`, and publish the same file again to repair it"
    )]
    Damaged(Digest),
    #[error(
        "this version's manifest is damaged or missing, so nothing wrong was served; publish the same file again to repair it"
    )]
    DamagedManifest,
    #[error("the content of deleted version `{0}` does not exist")]
    Collected(HolderId),
    #[error("the work took longer than its lease and was collected; nothing was stored, so try again")]
    LeaseLost,
    #[error("a newer release wrote this, in format {0}")]
    Newer(u32),
    #[error("the database is older than the object store, so nothing is collected; run `statehouse recover`")]
    Behind,
    #[error("the disk of the object store is full")]
    Full,
    #[error("the object store failed: {0}")]
    Bucket(object_store::Error),
    #[error(transparent)]
    Busy(#[from] Busy),
    #[error(transparent)]
    Catalog(#[from] CatalogError),
    #[error("a local operation failed: {0}")]
    Io(#[from] io::Error),
}

impl ChunkError {
    /// Whether the bucket refused the credentials.
    pub fn is_forbidden(&self) -> bool {
        matches!(self, Self::Bucket(object_store::Error::PermissionDenied { .. }))
    }
}

/// Whether an error, or any of its causes, is a full disk.
pub fn is_full(error: &(dyn Error + 'static)) -> bool {
    let kind = error.downcast_ref::<io::Error>().map(io::Error::kind);
    matches!(kind, Some(io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded | io::ErrorKind::FileTooLarge))
        || error.source().is_some_and(is_full)
}

impl From<object_store::Error> for ChunkError {
    fn from(error: object_store::Error) -> Self {
        if is_full(&error) { Self::Full } else { Self::Bucket(error) }
    }
}

impl From<PageError> for ChunkError {
    fn from(error: PageError) -> Self {
        match error {
            PageError::Newer(format) => Self::Newer(format),
            PageError::Invalid => Self::DamagedManifest,
        }
    }
}
