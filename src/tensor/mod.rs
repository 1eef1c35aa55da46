//! Tensors as descriptions: dtypes, strided views, statistics, and the value tree that every reader returns.
//! Nothing here imports the rest of the crate.

mod digest;
mod dtype;
mod gather;
pub mod halves;
mod real;
mod stats;
mod tree;
mod view;
mod widen;

pub use digest::Digest;
pub use dtype::Dtype;
pub use gather::ReadAt;
pub use real::Real;
pub use stats::Stats;
pub use tree::{Group, Kind, Mark, Marks, Opaque, Value};
pub use view::View;
pub use widen::{RUN, widen, widened};

/// The unit in which tensors are hashed, stored and streamed. Part of the digest algorithm, so it never changes.
pub const BLOCK: u64 = 1 << 20;

/// Cuts `0..len` into consecutive ranges of `step`.
pub fn steps(len: u64, step: u64) -> impl Iterator<Item = std::ops::Range<u64>> + Clone + Send {
    (0..len.div_ceil(step)).map(move |i| i * step..len.min((i + 1) * step))
}

/// Something that a user should know about a result that is still correct.
#[derive(Debug, Clone, PartialEq, serde::Serialize, serde::Deserialize, utoipa::ToSchema)]
pub struct Warning {
    pub code: String,
    pub message: String,
}

impl Warning {
    pub fn new(code: &str, message: impl Into<String>) -> Self {
        Self { code: code.into(), message: message.into() }
    }
}

/// Names quoted for a message; a long list ends in a count.
pub fn quoted<S: AsRef<str>>(names: impl IntoIterator<Item = S>) -> String {
    let mut names = names.into_iter();
    let shown: Vec<String> = names.by_ref().take(20).map(|name| format!("`{}`", name.as_ref())).collect();
    match names.count() {
        0 => shown.join(", "),
        more => format!("{} and {more} more", shown.join(", ")),
    }
}

/// A file's path as its folder, with any slash, and its own name.
pub fn split_path(path: &str) -> (&str, &str) {
    path.split_at(path.rfind('/').map_or(0, |slash| slash + 1))
}
