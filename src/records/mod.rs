//! Ids, names, and the plain records that the layers pass to each other, store and show.

mod access;
mod alias;
mod cast;
mod digest;
mod ids;
mod job;
mod metric;
mod model;
mod names;
mod patch;
mod summary;
mod time;
mod version;
mod warning;

pub use access::*;
pub use alias::*;
pub use cast::*;
pub use digest::*;
pub use ids::*;
pub use job::*;
pub use metric::*;
pub use model::*;
pub use names::*;
pub use patch::*;
pub use summary::*;
pub use time::*;
pub use version::*;
pub use warning::*;
