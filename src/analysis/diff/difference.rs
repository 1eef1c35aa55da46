//! How two tensors of one shape differ, accumulated in f64. Places where either value is NaN or infinite are
//! counted, and left out of every sum.

use multiversion::multiversion;
use serde::{Deserialize, Serialize};

use crate::tensor::{Dtype, RUN, Real, widen};

const LANES: usize = 16;

#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
pub struct Difference {
    pub values: u64,
    pub changed: u64,
    /// Changed places in which a value is not finite.
    pub non_finite: u64,
    pub max_abs: Real,
    /// Sums of (to − from)², from², to², and from·to.
    sums: [Real; 4],
    /// The squares of finite `from` values whose partner is not finite.
    unpaired: Real,
}

impl Difference {
    /// Both sides must hold the same number of elements, with the same count of numbers in each.
    pub fn between(from: Dtype, before: &[u8], to: Dtype, after: &[u8]) -> Self {
        let mut a = [0.0; RUN];
        let mut b = [0.0; RUN];
        let mut total = Self::default();
        for (before, after) in before.chunks(from.run_bytes()).zip(after.chunks(to.run_bytes())) {
            let count = widen(from, before, &mut a).len();
            widen(to, after, &mut b);
            // The kernel takes whole runs, and a pair of zeros adds nothing.
            a[count..].fill(0.0);
            b[count..].fill(0.0);
            let mut run = assuming_finite(&a, &b);
            if !run.sums.iter().all(|sum| sum.0.is_finite()) {
                run = with_non_finite(&mut a, &mut b);
            }
            if from == to && matches!(from, Dtype::I64 | Dtype::U64) {
                run.redo_exactly(from, before, after);
            }
            total = total.merge(Self { values: count as u64, ..run });
        }
        total
    }

    /// Large integers that differ can be one f64.
    fn redo_exactly(&mut self, dtype: Dtype, before: &[u8], after: &[u8]) {
        let integer = |bytes: &[u8; 8]| {
            if dtype == Dtype::I64 { i128::from(i64::from_le_bytes(*bytes)) } else { u64::from_le_bytes(*bytes).into() }
        };
        self.changed = 0;
        self.max_abs.0 = 0.0;
        self.sums[0].0 = 0.0;
        for (a, b) in before.as_chunks().0.iter().zip(after.as_chunks().0) {
            let gap = (integer(b) - integer(a)).abs() as f64;
            self.changed += u64::from(gap > 0.0);
            self.max_abs.0 = self.max_abs.0.max(gap);
            self.sums[0].0 += gap * gap;
        }
    }

    /// Accounts for the equal parts that were not read, given the size and L2 norm of the whole first tensor.
    pub fn completed(self, values: u64, l2: f64) -> Self {
        let rest = Real(if values > self.values { (l2 * l2 - self.sums[1].0 - self.unpaired.0).max(0.0) } else { 0.0 });
        self.merge(Self { values: values - self.values, sums: [Real(0.0), rest, rest, rest], ..Self::default() })
    }

    pub fn merge(self, other: Self) -> Self {
        Self {
            values: self.values + other.values,
            changed: self.changed + other.changed,
            non_finite: self.non_finite + other.non_finite,
            max_abs: Real(self.max_abs.0.max(other.max_abs.0)),
            sums: std::array::from_fn(|index| Real(self.sums[index].0 + other.sums[index].0)),
            unpaired: Real(self.unpaired.0 + other.unpaired.0),
        }
    }

    pub fn l2(&self) -> f64 {
        self.sums[0].0.sqrt()
    }

    /// Infinite for a change from all zeros.
    pub fn relative_l2(&self) -> f64 {
        if self.sums[0].0 == 0.0 { 0.0 } else { self.l2() / self.sums[1].0.sqrt() }
    }

    /// Undefined when either side is all zeros.
    pub fn cosine(&self) -> Option<f64> {
        Some(self.sums[3].0 / (self.sums[1].0.sqrt() * self.sums[2].0.sqrt()))
            .filter(|cosine| cosine.is_finite())
            .map(|cosine| cosine.clamp(-1.0, 1.0))
    }
}

/// Counts the places in which a value is not finite, and zeroes both sides there to take them out of the sums.
fn with_non_finite(before: &mut [f64; RUN], after: &mut [f64; RUN]) -> Difference {
    let mut changed = 0;
    let mut unpaired = 0.0;
    for (a, b) in before.iter_mut().zip(after.iter_mut()).filter(|(a, b)| !(a.is_finite() && b.is_finite())) {
        changed += u64::from(a != b && !(a.is_nan() && b.is_nan()));
        unpaired += if a.is_finite() { *a * *a } else { 0.0 };
        *a = 0.0;
        *b = 0.0;
    }
    assuming_finite(before, after).merge(Difference {
        changed,
        non_finite: changed,
        unpaired: Real(unpaired),
        ..Difference::default()
    })
}

/// Any NaN or infinity makes a sum non-finite, which is how the caller learns that the assumption was wrong.
#[multiversion(targets("x86_64+avx512f+avx512bw+avx512dq+avx512vl", "x86_64+avx2"))]
fn assuming_finite(before: &[f64; RUN], after: &[f64; RUN]) -> Difference {
    let mut largest = [0.0; LANES];
    let mut sums = [[0.0; LANES]; 4];
    for (a, b) in before.as_chunks::<LANES>().0.iter().zip(after.as_chunks::<LANES>().0) {
        for lane in 0..LANES {
            let gap = (b[lane] - a[lane]).abs();
            largest[lane] = if gap > largest[lane] { gap } else { largest[lane] };
            sums[0][lane] += gap * gap;
            sums[1][lane] += a[lane] * a[lane];
            sums[2][lane] += b[lane] * b[lane];
            sums[3][lane] += a[lane] * b[lane];
        }
    }
    Difference {
        changed: before.iter().zip(after).filter(|(a, b)| a != b).count() as u64,
        max_abs: Real(largest.into_iter().fold(0.0, f64::max)),
        sums: sums.map(|lanes| Real(lanes.iter().sum())),
        ..Difference::default()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn singles(values: &[f32]) -> Vec<u8> {
        values.iter().flat_map(|value| value.to_le_bytes()).collect()
    }

    fn between(before: &[f32], after: &[f32]) -> Difference {
        Difference::between(Dtype::F32, &singles(before), Dtype::F32, &singles(after))
    }

    #[test]
    fn a_change_is_measured_by_its_norms_and_its_angle() {
        let difference = between(&[3.0, 4.0, 0.0], &[0.0, 4.0, 3.0]);
        assert_eq!(difference.values, 3);
        assert_eq!(difference.changed, 2);
        assert_eq!(difference.max_abs, Real(3.0));
        assert_eq!(difference.l2(), 18f64.sqrt());
        assert_eq!(difference.relative_l2(), 18f64.sqrt() / 5.0);
        assert_eq!(difference.cosine(), Some(16.0 / 25.0));
    }

    #[test]
    fn equal_values_in_another_dtype_are_unchanged() {
        let one_and_minus_two = [0x00, 0x3c, 0x00, 0xc0];
        let difference = Difference::between(Dtype::F32, &singles(&[1.0, -2.0]), Dtype::F16, &one_and_minus_two);
        assert_eq!(difference.values, 2);
        assert_eq!(difference.changed, 0);
    }

    #[test]
    fn places_that_are_not_finite_are_counted_and_left_out_of_the_sums() {
        let difference = between(&[f32::NAN, f32::INFINITY, 7.0, 2.0], &[f32::NAN, f32::INFINITY, f32::NAN, 3.0]);
        assert_eq!(difference.changed, 2);
        assert_eq!(difference.non_finite, 1);
        assert_eq!(difference.max_abs, Real(1.0));
        assert_eq!(difference.relative_l2(), 0.5);
    }

    #[test]
    fn a_change_from_zeros_is_infinite_and_has_no_angle() {
        let difference = between(&[0.0], &[1.0]);
        assert_eq!(difference.relative_l2(), f64::INFINITY);
        assert_eq!(difference.cosine(), None);
        assert_eq!(between(&[0.0], &[0.0]).relative_l2(), 0.0);
    }

    #[test]
    fn integers_that_widen_to_one_double_still_differ() {
        let large = 1i64 << 60;
        let difference = Difference::between(Dtype::I64, &large.to_le_bytes(), Dtype::I64, &(large + 3).to_le_bytes());
        assert_eq!(difference.changed, 1);
        assert_eq!(difference.max_abs, Real(3.0));
        assert_eq!(difference.l2(), 3.0);
    }

    #[test]
    fn a_short_last_run_adds_only_its_own_values() {
        let difference = between(&[1.0; RUN + 1], &[3.0; RUN + 1]);
        assert_eq!(difference.changed, RUN as u64 + 1);
        assert_eq!(difference.l2(), (4.0 * (RUN + 1) as f64).sqrt());
    }

    #[test]
    fn equal_parts_that_were_not_read_count_towards_the_norms() {
        // The whole tensors are [3, 12, 4] and [-3, NaN, 4], and the first has the norm 13.
        let difference = between(&[3.0, 12.0], &[-3.0, f32::NAN]).completed(3, 13.0);
        assert_eq!(difference.values, 3);
        assert_eq!(difference.relative_l2(), 6.0 / 5.0);
        assert_eq!(difference.cosine(), Some(7.0 / 25.0));
    }
}
