//! Tensors as descriptions: dtypes, strided views, pieces, statistics, and the value tree that every reader returns.
//! Nothing here imports the rest of the crate.

mod dtype;
mod gather;
pub mod halves;
mod layout;
mod pieces;
mod real;
mod stats;
mod tree;
mod view;
mod widen;

pub use dtype::Dtype;
pub use gather::ReadAt;
pub use layout::{Layout, Run};
pub use pieces::{Piece, PieceError, Pieces, Shard};
pub use real::Real;
pub use stats::Stats;
pub use tree::{Group, Kind, Mark, Marks, Opaque, Value};
pub use view::View;
pub use widen::{RUN, narrow, widen, widened};

/// The unit in which tensors are hashed, stored and streamed. Part of the digest algorithm, so it never changes.
pub const BLOCK: u64 = 1 << 20;

/// Cuts `0..len` into consecutive ranges of `step`.
pub fn steps(len: u64, step: u64) -> impl Iterator<Item = std::ops::Range<u64>> + Clone + Send {
    (0..len.div_ceil(step)).map(move |i| i * step..len.min((i + 1) * step))
}
