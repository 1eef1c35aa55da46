//! Conversions of weights, and what they run on.
//!
//! Each conversion has a folder, with a policy that makes a [`Plan`], and a [`Kernel`] in a native and a libtorch
//! form. Both forms give identical bytes, however a tensor is cut into rows, so any worker can do any part of a job.
//! What they all need lies beside the folders.

mod average;
mod backend;
mod cast;
pub mod check;
mod globs;
mod kernel;
mod loss;
mod merge;
mod plan;
mod quantize;
#[cfg(feature = "torch")]
mod torch;

pub use backend::{Backend, BackendChoice, DeviceChoice};
pub use cast::{CastPlan, Conversion, Subject, convert, overflows};
pub use globs::{Globs, literal_start};
pub use kernel::{Kernel, Kind, Rows};
pub use loss::Loss;
pub use merge::{Lora, Merger};
pub use plan::{Config, Input, Method, Model, Named, Plan, Work};
pub use quantize::Codes;

use crate::records::quoted;
use crate::tensor::Dtype;

#[derive(Debug, thiserror::Error)]
pub enum ConvertError {
    #[error("finite values of {} would overflow {to} and become infinite; set `overflow` to `keep`, `clamp` or `inf`, exempt them with `keep`, or cast to another dtype such as bf16 or mixed16", quoted(.names))]
    Overflow { to: Dtype, names: Vec<String> },
    #[error("`{parameter}={glob}` matches no tensor; `/tensors` lists the names")]
    NoMatch { parameter: &'static str, glob: String },
    #[error("`{parameter}` is not a valid glob: {reason}")]
    InvalidGlob { parameter: &'static str, reason: String },
    /// The sources cannot give a right result.
    #[error("{detail}")]
    Refused { code: &'static str, detail: String },
    #[error("{0}")]
    Device(String),
}

impl ConvertError {
    pub fn refused(code: &'static str, detail: impl Into<String>) -> Self {
        Self::Refused { code, detail: detail.into() }
    }

    pub fn code(&self) -> &'static str {
        match self {
            Self::Overflow { .. } => "overflow",
            Self::NoMatch { .. } => "no_match",
            Self::InvalidGlob { .. } => "invalid_glob",
            Self::Refused { code, .. } => code,
            Self::Device(_) => "device_failed",
        }
    }
}

/// Refuses if there are any `names`, which `detail` gets as a quoted list.
pub fn refuse_any<S: AsRef<str>>(
    names: impl IntoIterator<Item = S>,
    code: &'static str,
    detail: impl FnOnce(String) -> String,
) -> Result<(), ConvertError> {
    let names = quoted(names);
    if names.is_empty() { Ok(()) } else { Err(ConvertError::refused(code, detail(names))) }
}
