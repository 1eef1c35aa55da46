//! Statistics of a tensor's values, taken block by block in f64. NaN and infinity are counted apart.
//!
//! The same bytes give the same result on every processor. Merging rounds, so blocks must be cut and merged in a fixed
//! order for that to hold of a whole tensor.

use multiversion::multiversion;
use serde::{Deserialize, Serialize};

use super::{Dtype, RUN, Real, widen};

const LANES: usize = 16;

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
    /// `bytes` must be whole little-endian elements.
    pub fn of(dtype: Dtype, bytes: &[u8]) -> Self {
        let mut buffer = [0.0; RUN];
        bytes.chunks(dtype.run_bytes()).fold(Self::default(), |total, run| {
            let values = widen(dtype, run, &mut buffer);
            let quick = assuming_finite(values);
            total.merge(if quick.mean.0.is_finite() { quick } else { Self::with_non_finite(values) })
        })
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
