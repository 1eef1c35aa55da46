//! Why an operation on the registry did not happen. Each service has its own refusals; each message names the cause
//! and the remedy.

use std::io;

use super::{AccessError, DeriveError, EditError, ExportError, IngestError, LookupError, PromoteError};
use crate::analysis::metrics::LogError;
use crate::catalog::CatalogError;
use crate::chunks::ChunkError;
use crate::codec::packet::PacketError;
use crate::convert::ConvertError;
use crate::manifest::ManifestError;
use crate::memory::Busy;

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// A parameter that is wrong whatever is stored.
    #[error("{0}")]
    Invalid(String),
    #[error(transparent)]
    Access(#[from] AccessError),
    #[error(transparent)]
    Lookup(#[from] LookupError),
    #[error(transparent)]
    Edit(#[from] EditError),
    #[error(transparent)]
    Ingest(#[from] IngestError),
    #[error(transparent)]
    Export(#[from] ExportError),
    #[error(transparent)]
    Promote(#[from] PromoteError),
    #[error(transparent)]
    Derive(#[from] DeriveError),
    #[error(transparent)]
    Log(#[from] LogError),
    #[error(transparent)]
    Manifest(#[from] ManifestError),
    #[error(transparent)]
    Chunks(#[from] ChunkError),
    #[error(transparent)]
    Catalog(#[from] CatalogError),
    #[error("a local operation failed: {0}")]
    Io(#[from] io::Error),
}

impl From<ConvertError> for Error {
    fn from(error: ConvertError) -> Self {
        Self::Manifest(error.into())
    }
}

impl From<PacketError> for Error {
    fn from(error: PacketError) -> Self {
        Self::Ingest(error.into())
    }
}

impl From<Busy> for Error {
    fn from(error: Busy) -> Self {
        Self::Chunks(error.into())
    }
}

impl Error {
    pub fn not_found(what: &'static str, name: impl ToString) -> Self {
        LookupError::NotFound { what, name: name.to_string() }.into()
    }
}
