//! Float casts: the policy that plans them, and the kernels that carry them out.
//!
//! A value's cast depends on that value alone, and is the same on every back end. So a tensor may be cut into blocks at
//! any element, and a cast that one device stored can be made again by another.

mod native;
mod policy;
#[cfg(feature = "torch")]
mod torch;

pub use native::convert;
pub use policy::{CastPlan, Subject, overflows};

use crate::tensor::Dtype;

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

/// `from` must be one of the four float types, and the target F16, BF16 or F32. The kernels take any other for F32.
#[derive(Debug, Clone, serde::Serialize)]
pub struct Caster {
    pub from: Dtype,
    pub conversion: Conversion,
}
