//! Why an upload cannot be read, or a download planned.

use crate::convert::ConvertError;
use crate::formats::ReadError;
use crate::formats::write::WriteError;
use crate::normalize::NormalizeError;

pub type Result<T, E = ManifestError> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum ManifestError {
    #[error(transparent)]
    Read(#[from] ReadError),
    #[error(transparent)]
    Normalize(#[from] NormalizeError),
    #[error(transparent)]
    Convert(#[from] ConvertError),
    #[error(transparent)]
    Write(#[from] WriteError),
    /// Options that do not go together.
    #[error("{0}")]
    Conflict(&'static str),
    #[error("`include` and `exclude` together leave no tensor")]
    NothingSelected,
}
