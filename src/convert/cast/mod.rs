//! Float casts: the policy that plans them, and the kernels that carry them out.
//!
//! A value's cast depends on that value alone, and is the same on every back end. So a tensor may be cut into blocks at
//! any element, and a cast that one device stored can be made again by another.

mod loss;
mod native;
mod policy;
#[cfg(feature = "torch")]
mod torch;
pub mod verify;

pub use loss::Loss;
pub use native::convert;
pub use policy::{CastPlan, Subject, overflows};

use super::{Backend, CastError};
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

/// Whole elements of one tensor, and what to make of them.
///
/// `from` must be one of the four float types, and the target F16, BF16 or F32. The kernels take any other for F32.
#[derive(Clone, Copy)]
pub struct Block<'a> {
    pub from: Dtype,
    pub conversion: Conversion,
    pub bytes: &'a [u8],
}

impl Backend {
    /// Each block's new bytes, and what it lost.
    pub fn cast(&self, blocks: &[Block]) -> Result<Vec<(Vec<u8>, Loss)>, CastError> {
        match self {
            Self::Native => Ok(blocks
                .iter()
                .map(|&Block { from, conversion, bytes }| {
                    let cast = convert(from, conversion, bytes);
                    let loss = Loss::measure(from, bytes, conversion.to, &cast);
                    (cast, loss)
                })
                .collect()),
            #[cfg(feature = "torch")]
            Self::Torch(torch) => torch.cast(blocks),
        }
    }
}
