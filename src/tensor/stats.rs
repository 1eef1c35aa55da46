//! Statistics of a tensor's values, taken block by block in f64. NaN and infinity are counted apart.
//!
//! The same bytes give the same result on every processor. Merging rounds, so blocks must be cut and merged in a fixed
//! order for that to hold of a whole tensor.

use multiversion::multiversion;
use serde::{Deserialize, Serialize};

use super::{Dtype, RUN, Real, widen};

const LANES: usize = 16;
/// From this many one-byte elements on, it is quicker to count each value than to widen them all.
const COUNT_FROM: usize = 64 << 10;

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct Stats {
    /// How many values are finite. The next four fields describe those, and are zero when there are none.
    pub finite: u64,
    pub min: Real,
    pub max: Real,
    pub mean: Real,
    /// The sum of squared deviations from the mean.
    pub m2: Real,
    pub nan: u64,
    pub inf: u64,
    pub zeros: u64,
}

impl Stats {
    /// `bytes` must be whole little-endian elements, and no more than a block.
    pub fn of(dtype: Dtype, bytes: &[u8]) -> Self {
        let mut buffer = [0.0; RUN];
        let mut of_run = |run: &[u8]| Self::of_values(widen(dtype, run, &mut buffer));
        if dtype.size() == 1 && bytes.len() >= COUNT_FROM {
            let present = (0..=u8::MAX).zip(histogram(bytes)).filter(|(_, count)| *count > 0);
            return present.map(|(byte, count)| of_run(&[byte]).repeated(count)).fold(Self::default(), Self::merge);
        }
        bytes.chunks(dtype.run_bytes()).map(of_run).fold(Self::default(), Self::merge)
    }

    fn of_values(values: &[f64]) -> Self {
        let quick = assuming_finite(values);
        if quick.mean.0.is_finite() { quick } else { Self::with_non_finite(values) }
    }

    fn repeated(self, times: u64) -> Self {
        Self {
            finite: self.finite * times,
            m2: Real(self.m2.0 * times as f64),
            nan: self.nan * times,
            inf: self.inf * times,
            zeros: self.zeros * times,
            ..self
        }
    }

    fn with_non_finite(values: &[f64]) -> Self {
        let finite: Vec<f64> = values.iter().copied().filter(|x| x.is_finite()).collect();
        let nan = values.iter().filter(|x| x.is_nan()).count() as u64;
        Self { nan, inf: (values.len() - finite.len()) as u64 - nan, ..assuming_finite(&finite) }
    }

    /// The statistics of both sets of values, by Chan's update.
    pub fn merge(self, other: Self) -> Self {
        let mut merged = if self.finite == 0 { other } else { self };
        if self.finite > 0 && other.finite > 0 {
            let share = other.finite as f64 / (self.finite + other.finite) as f64;
            let gap = other.mean.0 - self.mean.0;
            merged.min.0 = self.min.0.min(other.min.0);
            merged.max.0 = self.max.0.max(other.max.0);
            merged.mean.0 += gap * share;
            merged.m2.0 += other.m2.0 + gap * gap * share * self.finite as f64;
        }
        Self {
            finite: self.finite + other.finite,
            nan: self.nan + other.nan,
            inf: self.inf + other.inf,
            zeros: self.zeros + other.zeros,
            ..merged
        }
    }

    pub fn is_finite(&self) -> bool {
        self.nan + self.inf == 0
    }

    /// The population standard deviation.
    pub fn std(&self) -> f64 {
        (self.m2.0 / self.finite.max(1) as f64).sqrt()
    }

    pub fn l2(&self) -> f64 {
        (self.m2.0 + self.finite as f64 * self.mean.0 * self.mean.0).sqrt()
    }

    /// The largest finite magnitude.
    pub fn peak(&self) -> f64 {
        self.min.0.abs().max(self.max.0.abs())
    }
}

/// Neighbours are counted apart, so that equal ones need not wait for each other.
fn histogram(bytes: &[u8]) -> [u64; 256] {
    let mut counts = [[0u32; 256]; 4];
    let (fours, rest) = bytes.as_chunks();
    for &[first, second, third, fourth] in fours {
        counts[0][usize::from(first)] += 1;
        counts[1][usize::from(second)] += 1;
        counts[2][usize::from(third)] += 1;
        counts[3][usize::from(fourth)] += 1;
    }
    for &byte in rest {
        counts[0][usize::from(byte)] += 1;
    }
    std::array::from_fn(|byte| counts.iter().map(|part| u64::from(part[byte])).sum())
}

/// Fixed lanes keep the order of additions, and so the result, the same on every processor.
///
/// Any NaN or infinity makes the mean non-finite, which is how the caller learns that the assumption was wrong.
#[multiversion(targets("x86_64+avx512f+avx512bw+avx512dq+avx512vl", "x86_64+avx2"))]
fn assuming_finite(values: &[f64]) -> Stats {
    let Some(&first) = values.first() else { return Stats::default() };
    let mut low = [first; LANES];
    let mut high = [first; LANES];
    let mut sum = [0.0; LANES];
    let mut squares = [0.0; LANES];
    // Sums are taken about the first value, which keeps a small spread exact beside a large mean.
    let (rows, rest) = values.as_chunks::<LANES>();
    // As padding, the first value adds zero to the sums and moves neither bound.
    let mut last = [first; LANES];
    last[..rest.len()].copy_from_slice(rest);
    for rows in [rows, &[last]] {
        for row in rows {
            for lane in 0..LANES {
                let x = row[lane];
                let shifted = row[lane] - first;
                low[lane] = if x < low[lane] { x } else { low[lane] };
                high[lane] = if x > high[lane] { x } else { high[lane] };
                sum[lane] += shifted;
                squares[lane] += shifted * shifted;
            }
        }
    }
    let count = values.len() as f64;
    let sum = sum.iter().sum::<f64>();
    Stats {
        finite: values.len() as u64,
        min: Real(low.into_iter().fold(first, f64::min)),
        max: Real(high.into_iter().fold(first, f64::max)),
        mean: Real(first + sum / count),
        // Squares of the very largest doubles overflow, and then the spread is unknown.
        m2: Real((squares.iter().sum::<f64>() - sum * (sum / count)).clamp(0.0, f64::INFINITY)),
        zeros: values.iter().filter(|&&x| x == 0.0).count() as u64,
        nan: 0,
        inf: 0,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::tensor::widened;
    use crate::testing::weights;

    #[test]
    fn counting_bytes_gives_the_statistics_of_their_values() {
        let bytes = &weights(1, COUNT_FROM, 0.0)[..COUNT_FROM + 3];
        for &dtype in Dtype::ALL.iter().filter(|dtype| dtype.size() == 1) {
            let counted = Stats::of(dtype, bytes);
            let expected = Stats::of_values(&widened(dtype, bytes));
            assert_eq!(Stats { mean: expected.mean, m2: expected.m2, ..counted }, expected, "{dtype}");
            assert!((counted.mean.0 - expected.mean.0).abs() < 1e-9 * expected.std(), "{dtype}");
            assert!((counted.std() - expected.std()).abs() < 1e-9 * expected.std(), "{dtype}");
        }
    }
}
