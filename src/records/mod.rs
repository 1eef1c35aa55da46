//! Ids, names, and the plain records that the layers pass to each other, store and show.

mod access;
mod alias;
mod bucket;
mod cast;
mod derived;
mod digest;
mod draft;
mod ids;
mod job;
mod metric;
mod model;
mod names;
mod patch;
mod report;
mod summary;
mod time;
mod version;
mod warning;

pub use access::*;
pub use alias::*;
pub use bucket::*;
pub use cast::*;
pub use derived::*;
pub use digest::*;
pub use draft::*;
pub use ids::*;
pub use job::*;
pub use metric::*;
pub use model::*;
pub use names::*;
pub use patch::*;
pub use report::*;
pub use summary::*;
pub use time::*;
pub use version::*;
pub use warning::*;
