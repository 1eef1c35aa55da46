//! What a cast lost, measured against its source in f64.

use multiversion::multiversion;

use crate::tensor::{Dtype, RUN, widen};

const LANES: usize = 16;

#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Loss {
    /// This and the sums cover the values that are finite after the cast.
    pub max_abs: f64,
    pub squared_error: f64,
    pub squared_source: f64,
    /// Finite values beyond the target's range, whether they were clamped or became infinite.
    pub overflowed: u64,
    /// Non-zero values that became zero.
    pub flushed: u64,
}

impl Loss {
    pub fn measure(from: Dtype, source: &[u8], to: Dtype, cast: &[u8]) -> Self {
        let (mut before, mut after) = ([0.0; RUN], [0.0; RUN]);
        (source.chunks(from.run_bytes()).zip(cast.chunks(to.run_bytes()))).fold(
            Self::default(),
            |total, (source, cast)| {
                let count = widen(from, source, &mut before).len();
                widen(to, cast, &mut after);
                before[count..].fill(0.0);
                after[count..].fill(0.0);
                total.merge(compare(&before, &after, overflow_edge(to)))
            },
        )
    }

    pub fn merge(self, other: Self) -> Self {
        Self {
            max_abs: self.max_abs.max(other.max_abs),
            squared_error: self.squared_error + other.squared_error,
            squared_source: self.squared_source + other.squared_source,
            overflowed: self.overflowed + other.overflowed,
            flushed: self.flushed + other.flushed,
        }
    }

    pub fn relative_l2(&self) -> f64 {
        if self.squared_error == 0.0 { 0.0 } else { (self.squared_error / self.squared_source).sqrt() }
    }
}

/// The smallest magnitude that rounds to infinity, allowing for the first rounding to f32.
pub fn overflow_edge(to: Dtype) -> f64 {
    match to {
        Dtype::F16 => 65520.0 - 2f64.powi(-9),
        Dtype::BF16 => f64::from(f32::from_bits(0x7f7f_8000)) - 2f64.powi(103),
        _ => f64::from(f32::MAX) + 2f64.powi(103),
    }
}

#[multiversion(targets("x86_64+avx512f+avx512bw+avx512dq+avx512vl", "x86_64+avx2"))]
fn compare(before: &[f64; RUN], after: &[f64; RUN], edge: f64) -> Loss {
    let (mut largest, mut errors, mut sources) = ([0.0; LANES], [0.0; LANES], [0.0; LANES]);
    for (before, after) in before.as_chunks::<LANES>().0.iter().zip(after.as_chunks::<LANES>().0) {
        for lane in 0..LANES {
            let finite = after[lane].abs() < f64::INFINITY;
            let source = if finite { before[lane] } else { 0.0 };
            let error = if finite { (after[lane] - before[lane]).abs() } else { 0.0 };
            largest[lane] = if error > largest[lane] { error } else { largest[lane] };
            errors[lane] += error * error;
            sources[lane] += source * source;
        }
    }
    Loss {
        max_abs: largest.into_iter().fold(0.0, f64::max),
        squared_error: errors.iter().sum(),
        squared_source: sources.iter().sum(),
        overflowed: before.iter().filter(|x| (x.abs() >= edge) & (x.abs() < f64::INFINITY)).count() as u64,
        flushed: before.iter().zip(after).filter(|(x, y)| (**x != 0.0) & (**y == 0.0)).count() as u64,
    }
}
