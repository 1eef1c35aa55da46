//! What a cast or a quantization lost, measured against its source in f64.

use multiversion::multiversion;
use serde::{Deserialize, Serialize};

use crate::records::LossInfo;
use crate::tensor::halves::{from_bf16, from_f16};
use crate::tensor::{Dtype, Real};

const LANES: usize = 16;

#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
pub struct Loss {
    /// This and the sums cover the values that are finite after the cast.
    max_abs: Real,
    squared_error: Real,
    squared_source: Real,
    /// Finite values beyond the target's range, whether they were clamped or became infinite.
    overflowed: u64,
    /// Non-zero values that became zero.
    flushed: u64,
}

impl Loss {
    /// Compares values of one of the four float types with their cast.
    /// `source` and `cast` must hold the same number of elements.
    pub fn measure(from: Dtype, source: &[u8], to: Dtype, cast: &[u8]) -> Self {
        compare(from, source, to, cast)
    }

    pub fn merge(self, other: Self) -> Self {
        Self {
            max_abs: Real(self.max_abs.0.max(other.max_abs.0)),
            squared_error: Real(self.squared_error.0 + other.squared_error.0),
            squared_source: Real(self.squared_source.0 + other.squared_source.0),
            overflowed: self.overflowed + other.overflowed,
            flushed: self.flushed + other.flushed,
        }
    }

    pub fn info(self) -> LossInfo {
        let Real(error) = self.squared_error;
        LossInfo {
            max_abs_error: self.max_abs,
            relative_l2: Real(if error == 0.0 { 0.0 } else { (error / self.squared_source.0).sqrt() }),
            overflowed: self.overflowed,
            flushed_to_zero: self.flushed,
        }
    }
}

/// The smallest magnitude that rounds to infinity, allowing for the first rounding to f32.
fn overflow_edge(to: Dtype) -> f64 {
    match to {
        Dtype::F16 => 65520.0 - 2f64.powi(-9),
        Dtype::BF16 => f64::from(f32::from_bits(0x7f7f_8000)) - 2f64.powi(103),
        _ => f64::from(f32::MAX) + 2f64.powi(103),
    }
}

#[multiversion(targets("x86_64+avx512f+avx512bw+avx512dq+avx512vl", "x86_64+avx2"))]
fn compare(from: Dtype, source: &[u8], to: Dtype, cast: &[u8]) -> Loss {
    match from {
        Dtype::F64 => compare_from(source, f64::from_le_bytes, to, cast),
        Dtype::F16 => compare_from(source, |bytes| from_f16(bytes).into(), to, cast),
        Dtype::BF16 => compare_from(source, |bytes| from_bf16(bytes).into(), to, cast),
        _ => compare_from(source, |bytes| f32::from_le_bytes(bytes).into(), to, cast),
    }
}

#[inline(always)]
fn compare_from<const FROM: usize>(
    source: &[u8],
    read: impl Fn([u8; FROM]) -> f64 + Copy,
    to: Dtype,
    cast: &[u8],
) -> Loss {
    let before = (source, read);
    let edge = overflow_edge(to);
    match to {
        Dtype::F16 => compare_values(before, (cast, |bytes| from_f16(bytes).into()), edge),
        Dtype::BF16 => compare_values(before, (cast, |bytes| from_bf16(bytes).into()), edge),
        _ => compare_values(before, (cast, |bytes| f32::from_le_bytes(bytes).into()), edge),
    }
}

/// Looking for values that overflow or are not finite is half of the work, so it is done only if the sums allow for any.
#[inline(always)]
fn compare_values<const FROM: usize, const TO: usize>(
    before: (&[u8], impl Fn([u8; FROM]) -> f64 + Copy),
    after: (&[u8], impl Fn([u8; TO]) -> f64 + Copy),
    edge: f64,
) -> Loss {
    let quick = in_lanes(before, after, None);
    let has_no_extremes = quick.squared_source.0 < edge * edge && quick.squared_error.0.is_finite();
    if has_no_extremes { quick } else { in_lanes(before, after, Some(edge)) }
}

type Row<const WIDTH: usize> = [[u8; WIDTH]; LANES];

/// The elements in rows, and a last row filled up with zeros, which lose nothing.
#[inline(always)]
fn rows<const WIDTH: usize>(bytes: &[u8]) -> (&[Row<WIDTH>], [Row<WIDTH>; 1]) {
    let (rows, rest) = bytes.as_chunks().0.as_chunks();
    let mut last = [[0; WIDTH]; LANES];
    last[..rest.len()].copy_from_slice(rest);
    (rows, [last])
}

/// Fixed lanes keep the order of additions, and so the result, the same on every processor. Without an `edge`, all
/// values are taken to be finite and within it.
#[inline(always)]
fn in_lanes<const FROM: usize, const TO: usize>(
    (source, read_source): (&[u8], impl Fn([u8; FROM]) -> f64),
    (cast, read_cast): (&[u8], impl Fn([u8; TO]) -> f64),
    edge: Option<f64>,
) -> Loss {
    let mut largest = [0.0; LANES];
    let mut errors = [0.0; LANES];
    let mut sources = [0.0; LANES];
    let mut overflowed = [0; LANES];
    let mut flushed = [0; LANES];
    let (source_rows, source_last) = rows(source);
    let (cast_rows, cast_last) = rows(cast);
    for (source, cast) in [(source_rows, cast_rows), (&source_last, &cast_last)] {
        for (source, cast) in source.iter().zip(cast) {
            for lane in 0..LANES {
                let before = read_source(source[lane]);
                let after = read_cast(cast[lane]);
                let finite = edge.is_none() | (after.abs() < f64::INFINITY);
                let counted = if finite { before } else { 0.0 };
                let error = if finite { (after - before).abs() } else { 0.0 };
                largest[lane] = if error > largest[lane] { error } else { largest[lane] };
                errors[lane] += error * error;
                sources[lane] += counted * counted;
                let overflows = edge.is_some_and(|edge| (before.abs() >= edge) & (before.abs() < f64::INFINITY));
                overflowed[lane] += u64::from(overflows);
                flushed[lane] += u64::from((before != 0.0) & (after == 0.0));
            }
        }
    }
    Loss {
        max_abs: Real(largest.into_iter().fold(0.0, f64::max)),
        squared_error: Real(errors.iter().sum()),
        squared_source: Real(sources.iter().sum()),
        overflowed: overflowed.iter().sum(),
        flushed: flushed.iter().sum(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::tensor::halves::to_f16;

    fn loss_of(source: &[f32], cast: &[f32]) -> (f64, u64, u64) {
        let source = Vec::from_iter(source.iter().flat_map(|value| value.to_le_bytes()));
        let cast = Vec::from_iter(cast.iter().flat_map(|value| to_f16(*value)));
        let loss = Loss::measure(Dtype::F32, &source, Dtype::F16, &cast).info();
        (loss.max_abs_error.0, loss.overflowed, loss.flushed_to_zero)
    }

    #[test]
    fn one_extreme_value_is_counted_and_hides_no_other() {
        let beside = |source, cast| loss_of(&[2048.5, 1e-9, source], &[2048.0, 0.0, cast]);
        assert_eq!(beside(1.0, 1.0), (0.5, 0, 1));
        assert_eq!(beside(f32::NAN, f32::NAN), (0.5, 0, 1));
        assert_eq!(beside(f32::INFINITY, f32::INFINITY), (0.5, 0, 1));
        assert_eq!(beside(1e5, f32::INFINITY), (0.5, 1, 1));
        assert_eq!(beside(1.0, f32::INFINITY), (0.5, 0, 1));
        assert_eq!(loss_of(&[65520.0], &[65504.0]), (16.0, 1, 0));
    }
}
