//! What a file may ask of a reader. Each limit is well above what real checkpoints need.

pub const FILES: usize = 10_000;
pub const TENSORS: u64 = 500_000;
pub const RANK: usize = 64;
/// A pickle's own bytes, apart from the array data inside it; also a header's or an index's.
pub const STRUCTURE_BYTES: u64 = 128 << 20;
pub const PICKLE_OPCODES: u64 = 20_000_000;
pub const PICKLE_OBJECTS: usize = 6_000_000;
pub const DEPTH: u32 = 500;

/// Decompressed data, and the tensors' values, may each be this much plus [`EXPANSION_RATIO`] times the upload.
pub const EXPANSION_FLOOR: u64 = 1 << 30;
pub const EXPANSION_RATIO: u64 = 32;

pub fn expansion(upload: u64) -> u64 {
    upload.saturating_mul(EXPANSION_RATIO).saturating_add(EXPANSION_FLOOR)
}
