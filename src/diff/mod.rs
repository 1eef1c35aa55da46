//! Compares two versions: which tensors pair up, and the report once their differences are measured. Pure.

mod pairing;
mod report;

pub use pairing::{Pairing, Status};
pub use report::{Change, Diff, Order, Scope, Side, Size, TensorDiff};
