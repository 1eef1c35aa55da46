//! A draft that collects files from several requests.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{DraftKey, FileInfo, ModelName, Time};

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct DraftInfo {
    pub model: ModelName,
    pub key: DraftKey,
    pub created_at: Time,
    /// Each new file puts this off.
    pub expires_at: Time,
    /// The size of all its files.
    pub size: u64,
    /// By name.
    pub files: Vec<FileInfo>,
}
