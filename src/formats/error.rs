//! The ways in which a file can fail to be a checkpoint.

use super::Foreign;
use crate::records::quoted;

#[derive(Debug, thiserror::Error)]
pub enum ReadError {
    #[error("the upload is empty; send the file with `curl -T FILE` or `curl -F file=@FILE`")]
    Empty,
    #[error("this is a Git LFS pointer, not the checkpoint; run `git lfs pull` first")]
    LfsPointer,
    #[error("this is {0}, not a checkpoint; check the step that downloaded or wrote the file")]
    NotACheckpoint(&'static str),
    #[error(
        "this is not a checkpoint in any format that is read (PyTorch, safetensors, TensorFlow, npz, HDF5, Paddle)"
    )]
    Unrecognized,
    #[error("this is {}, which is not read; {}", .0.what, .0.remedy)]
    Foreign(&'static Foreign),
    #[error("{0}")]
    Unsupported(String),
    #[error("this {0} archive wraps other checkpoints; unpack it, and upload the files inside. It holds: {1}")]
    Wrapped(&'static str, String),
    #[error("this {0} archive is no checkpoint, and holds none. It holds: {1}")]
    NothingInside(&'static str, String),
    #[error("this is a compressed archive, not a checkpoint; unpack it first")]
    Compressed,
    #[error(
        "this file holds more than one save, one after another; write each to a file of its own. If it is a `.distcp` file, {}",
        super::parts::SEND_DCP
    )]
    SeveralSaves,
    #[error("this is {what}, not a whole model; {remedy}")]
    Part { what: String, remedy: &'static str },
    #[error(
        "the ranks' shards are incomplete: {0}. Send all that every rank saved, with `statehouse push FOLDER` or to one draft"
    )]
    IncompleteRanks(String),
    #[error("the ranks' shards do not belong together: {0}. Send the files of one save, each under its own name")]
    MismatchedRanks(String),
    #[error("the file is truncated: it ends inside {0}; upload the whole file")]
    Truncated(String),
    #[error("the file is corrupt: {0}")]
    Corrupt(String),
    #[error("the checksum of `{0}` does not match its contents: the file is corrupt")]
    Checksum(String),
    #[error(
        "a tensor needs {needed} bytes of storage `{storage}`, which has {available}; the file is truncated or corrupt"
    )]
    StorageTooShort { storage: String, needed: u64, available: u64 },
    #[error("{what} is over the limit of {limit}")]
    Limit { what: &'static str, limit: u64 },
    #[error("`{index}` needs {}, missing from the upload; send every file in one request with `curl -F file=@A -F file=@B`, or to one draft", quoted(.missing))]
    MissingFile { index: String, missing: Vec<String> },
    #[error("several files could be the checkpoint: {}; name a whole one with `weights=FILE`{}", quoted(.files), not_whole(.broken, .first_fault))]
    Ambiguous { files: Vec<String>, broken: Vec<String>, first_fault: Option<String> },
    #[error("none of the files is a checkpoint: {}", quoted(.0))]
    NoCheckpoint(Vec<String>),
    #[error("`weights={name}` is not one of the uploaded files: {}", quoted(.files))]
    NoSuchFile { name: String, files: Vec<String> },
    #[error("`{name}`: {source}")]
    InFile { name: String, source: Box<ReadError> },
    #[error("in `{key:.200}`: {source}")]
    InEntry { key: String, source: Box<ReadError> },
    /// The spool failed, which is no fault of the file.
    #[error("the spool failed: {0}")]
    Spool(#[from] std::io::Error),
}

fn not_whole(broken: &[String], first_fault: &Option<String>) -> String {
    let fault = first_fault.as_ref().map(|fault| format!("; {fault}")).unwrap_or_default();
    if broken.is_empty() { fault } else { format!(". Damaged, or only a part of a model: {}{fault}", quoted(broken)) }
}

impl ReadError {
    /// The fault itself, without the name of its file.
    pub fn cause(&self) -> &Self {
        if let Self::InFile { source, .. } = self { source } else { self }
    }

    pub fn code(&self) -> &'static str {
        match self {
            Self::Empty => "empty_upload",
            Self::LfsPointer => "lfs_pointer",
            Self::NotACheckpoint(_) | Self::Compressed | Self::Unrecognized | Self::NoCheckpoint(_) => {
                "not_a_checkpoint"
            }
            Self::Foreign(foreign) => foreign.code,
            Self::Unsupported(_) | Self::Wrapped(..) | Self::NothingInside(..) | Self::SeveralSaves => {
                "unsupported_format"
            }
            Self::Part { .. } | Self::IncompleteRanks(_) => "incomplete_weights",
            Self::MismatchedRanks(_) => "mismatched_ranks",
            Self::Truncated(_) => "truncated",
            Self::Corrupt(_) | Self::StorageTooShort { .. } => "corrupt",
            Self::Checksum(_) => "checksum_mismatch",
            Self::Limit { .. } => "limit_exceeded",
            Self::MissingFile { .. } => "missing_file",
            Self::Ambiguous { .. } => "ambiguous_checkpoint",
            Self::NoSuchFile { .. } => "unknown_file",
            Self::InFile { source, .. } | Self::InEntry { source, .. } => source.code(),
            Self::Spool(_) => "spool_failed",
        }
    }

    pub(super) fn in_file(self, name: &str) -> Self {
        match self {
            Self::Spool(_) | Self::InFile { .. } | Self::MissingFile { .. } => self,
            other => Self::InFile { name: name.into(), source: Box::new(other) },
        }
    }

    /// Names the innermost entry that a fault belongs to.
    pub(super) fn in_entry(self, key: &str) -> Self {
        match self {
            Self::Corrupt(_) | Self::StorageTooShort { .. } => {
                Self::InEntry { key: key.into(), source: Box::new(self) }
            }
            other => other,
        }
    }

    /// For an error of a decoder that was reading `what`.
    pub(super) fn decoding(what: &str, error: std::io::Error) -> Self {
        match error.kind() {
            std::io::ErrorKind::UnexpectedEof => Self::Truncated(what.into()),
            _ => Self::Corrupt(format!("{what}: {error}")),
        }
    }
}

pub(super) type Result<T, E = ReadError> = std::result::Result<T, E>;

pub(super) fn corrupt(reason: impl Into<String>) -> ReadError {
    ReadError::Corrupt(reason.into())
}

pub(super) fn within(amount: u64, limit: u64, what: &'static str) -> Result<()> {
    if amount > limit { Err(ReadError::Limit { what, limit }) } else { Ok(()) }
}
