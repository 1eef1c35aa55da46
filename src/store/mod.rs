//! Chunks as bytes: how they are encoded, and the object store that holds their packs. No SQL.

pub mod codec;
mod delta;
mod objects;
mod planes;

pub use objects::{Store, ensure_room};
