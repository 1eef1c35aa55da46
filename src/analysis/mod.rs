//! What is said about stored weights and metrics: diffs and summaries, as data and as text.

pub mod diff;
pub mod metrics;
mod table;
mod tensors;

pub use table::{Cell, Style, Table, printable};
pub use tensors::{TensorInfo, WeightHealth};
