//! Float casts: the policy that plans them, and the kernels that carry them out.

mod backend;
mod globs;
mod loss;
mod native;
mod policy;
#[cfg(feature = "torch")]
mod torch;
pub mod verify;

pub use backend::{Backend, BackendChoice, Block, DeviceChoice};
pub use globs::Globs;
pub use loss::Loss;
pub use native::convert;
pub use policy::{CastPlan, Subject, overflows};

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

/// What happens to one tensor.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, serde::Serialize)]
pub struct Conversion {
    pub to: Dtype,
    /// Finite values saturate instead of becoming infinite.
    pub clamp: bool,
}

impl Conversion {
    /// The largest finite value of the target.
    fn largest(self) -> f32 {
        match self.to {
            Dtype::F16 => 65504.0,
            Dtype::BF16 => f32::from_bits(0x7f7f_0000),
            _ => f32::MAX,
        }
    }
}
