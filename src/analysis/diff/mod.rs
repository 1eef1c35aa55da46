//! Compares two versions: which tensors pair up, and the report once their differences are measured.

mod dequantized;
mod difference;
mod files;
mod layers;
mod pairing;
mod report;
pub mod text;
mod values;

pub use dequantized::{Dequantized, Layer};
pub use difference::Difference;
pub use files::FileDiff;
pub use layers::{LayerDiff, Layered};
pub use pairing::{Pairing, Status};
pub use report::{Diff, Order, Scope, Side, Size, TensorDiff};
pub use values::Change;
