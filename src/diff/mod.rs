//! Compares two versions: which tensors pair up, and the report once their differences are measured. Pure.

mod files;
mod pairing;
mod report;
mod values;

pub use files::FileDiff;
pub use pairing::{Pairing, Status};
pub use report::{Diff, Order, Scope, Side, Size, TensorDiff};
pub use values::Change;
