//! The object store.

mod bucket;

pub use bucket::{Store, ensure_room};
