//! Conversions of weights, and what they run on.
//!
//! Each conversion has a folder, as `cast` does, with its policy, a kernel for each back end, and the check that the
//! kernels agree. What any of them needs lies beside the folders: the choice of back end and device, libtorch's
//! device, and globs over tensor names.

mod backend;
mod cast;
mod globs;
#[cfg(feature = "torch")]
mod torch;

pub use backend::{Backend, BackendChoice, DeviceChoice};
pub use cast::{Block, CastPlan, Conversion, Loss, Subject, convert, overflows, verify};
pub use globs::{Globs, literal_start};

use crate::records::quoted;
use crate::tensor::Dtype;

#[derive(Debug, thiserror::Error)]
pub enum CastError {
    #[error("finite values of {} would overflow {to} and become infinite; set `overflow` to `keep`, `clamp` or `inf`, exempt them with `keep`, or cast to another dtype such as bf16 or mixed16", quoted(.names))]
    Overflow { to: Dtype, names: Vec<String> },
    #[error("`{parameter}={glob}` matches no tensor; `/tensors` lists the names")]
    NoMatch { parameter: &'static str, glob: String },
    #[error("`{parameter}` is not a valid glob: {reason}")]
    InvalidGlob { parameter: &'static str, reason: String },
    #[error("{0}")]
    Device(String),
}

impl CastError {
    pub fn code(&self) -> &'static str {
        match self {
            Self::Overflow { .. } => "overflow",
            Self::NoMatch { .. } => "no_match",
            Self::InvalidGlob { .. } => "invalid_glob",
            Self::Device(_) => "device_failed",
        }
    }
}
