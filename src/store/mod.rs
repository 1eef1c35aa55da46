//! Chunks as bytes: how they are encoded, and the object store that holds their packs. No SQL.

mod code_tree;
pub mod codec;
mod delta;
mod objects;
mod planes;
mod sieve;

pub use objects::{Store, ensure_room};
