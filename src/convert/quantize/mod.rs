//! Quantization without calibration data, to the `compressed-tensors` format. Only weights are quantized.
//!
//! A group of values shares one positive scale, and has no zero point. A value is its code times that scale, rounded to
//! the scale's type. Integer codes are stored with half their range added, packed into little-endian words from the
//! lowest bit up, which is the same as a stream of bytes with the low nibble first.
//!
//! The kernels use only operations that IEEE 754 defines to the bit, in f32, and sums of whole numbers that are exact
//! in any order. So every device finds the same scales.

mod native;
mod policy;
#[cfg(feature = "torch")]
mod torch;

pub(super) use policy::{ARCHITECTURES, TRANSPOSED, plan};
use serde::Serialize;

use crate::records::Scheme;
use crate::tensor::Dtype;

/// The scales that int4 tries, as parts of the smallest that would clip nothing. The first with the least error wins.
const CANDIDATES: [f32; 4] = [1.0, 0.96, 0.92, 0.88];
/// A value's squared error counts for this much, plus its magnitude in codes. With equal weights the search clips large
/// values, which lowers the error but makes the model's outputs worse than with no search.
const LEAST_IMPORTANCE: f32 = 2.0;
/// Those errors are counted in whole multiples of one over this, and a group's sum stays below 2²⁴.
const ERROR_UNITS: f32 = 64.0;

/// How a matrix is coded.
#[derive(Debug, Clone, Copy, Serialize)]
pub struct Codes {
    pub scheme: Scheme,
    /// How many consecutive values share a scale.
    pub group: usize,
    /// F16, BF16 or F32.
    pub scale: Dtype,
}

#[derive(Debug, Clone, Serialize)]
pub struct Quantizer {
    /// F16, BF16 or F32. Every value must be finite.
    pub from: Dtype,
    pub codes: Codes,
}

impl Codes {
    /// The lowest code and the highest.
    fn range(self) -> (f32, f32) {
        match self.scheme {
            Scheme::Fp8 => (-448.0, 448.0),
            Scheme::Int8 => (-128.0, 127.0),
            Scheme::Int4 => (-8.0, 7.0),
        }
    }

    /// No scale is smaller, so that even a group of zeros has one that can be inverted.
    fn least_scale(self) -> f32 {
        if self.scale == Dtype::F16 { 2f32.powi(-24) } else { 2f32.powi(-120) }
    }

    /// The type in which codes are stored.
    pub fn dtype(self) -> Dtype {
        if self.scheme == Scheme::Fp8 { Dtype::F8E4M3 } else { Dtype::I32 }
    }

    /// How many codes an element of that type holds.
    pub fn per_element(self) -> u64 {
        match self.scheme {
            Scheme::Fp8 => 1,
            Scheme::Int8 => 4,
            Scheme::Int4 => 8,
        }
    }

    fn group_bytes(self) -> usize {
        if self.scheme == Scheme::Int4 { self.group / 2 } else { self.group }
    }
}
