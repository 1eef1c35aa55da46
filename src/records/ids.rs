//! The ids of rows.

pub type HolderId = i64;
pub type ModelId = i64;
pub type VersionId = i64;

/// 128 random bits, in hex.
pub fn random_id() -> String {
    hex::encode(rand::random::<[u8; 16]>())
}
