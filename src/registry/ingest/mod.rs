//! The one way in: a [`Draft`] collects files, and is then published.

mod accept;
mod amend;
mod base;
mod branch;
mod derivation;
mod draft;
mod forecast;
mod goals;
mod keeper;
mod keyed;
mod opened;
mod options;
mod publish;
mod repair;
mod resumable;
mod spool;
mod spool_writer;
mod start;
mod unpack;

use std::path::Path;
use std::sync::Arc;

pub use amend::Amendment;
pub use branch::{Follows, Head};
pub use draft::Draft;
pub use keeper::Keeper;
pub use keyed::{DraftRef, NewFile};
pub use options::{Labels, Options, Publish};
pub use publish::Published;
pub use spool::Spool;

use crate::catalog::Catalog;
use crate::chunks::ChunkStore;
use crate::codec::packet::PacketError;
use crate::records::{Digest, VersionRef};
use crate::registry::{Derive, Export, Promote};

#[derive(Debug, thiserror::Error)]
pub enum IngestError {
    #[error(
        "the upload's SHA-256 is {found}, not the stated {stated}; it was damaged on the way, or the digest is another file's"
    )]
    DigestMismatch { stated: Digest, found: Digest },
    #[error("this Idempotency-Key was already used with other bytes or parameters; use a new key")]
    KeyReused,
    #[error("`keep_original=false` would lose {0}, which only the original can carry")]
    OriginalNeeded(String),
    #[error("the parent `{0}` does not exist")]
    UnknownParent(VersionRef),
    #[error(
        "the draft no longer has the file `{0}` that this publish began with; send it again if need be, and publish again"
    )]
    DraftFileGone(String),
    #[error(
        "a stored chunk that this upload shares has just been found missing, so no version was made; publish again"
    )]
    ChunkLost,
    #[error("`{0}` moved while this commit was made, so nothing has changed; commit again")]
    BranchMoved(VersionRef),
    #[error("the content of `{0}` has not been sent, or is no longer kept; upload it again")]
    ObjectMissing(String),
    #[error("the upload has {received} of its {size} bytes; continue from that offset")]
    UploadOffset { received: u64, size: u64 },
    #[error("the upload is over the limit of {0} bytes, which the server's --max-upload sets")]
    TooLarge(u64),
    #[error("the server is busy with other uploads; try again shortly")]
    Busy,
    #[error("uploads in progress may use {0} bytes of spool, which --max-spool sets")]
    SpoolLimit(u64),
    #[error("the request's body stopped arriving")]
    Stalled,
    #[error("the request's body could not be read: {0}")]
    Body(String),
    #[error("the request's body could not be read: {0}")]
    Packets(#[from] PacketError),
    #[error("the push names a chunk that the registry cannot supply; send the chunk itself")]
    UnknownChunk,
}

/// Takes files, and makes versions of them.
#[derive(Clone)]
pub struct Ingest {
    pub(super) catalog: Catalog,
    pub(super) chunks: ChunkStore,
    pub(super) export: Export,
    pub(super) promote: Promote,
    pub(super) derive: Derive,
    pub(super) spool: Arc<Path>,
}
