//! Merges a LoRA adapter into its base: W + s·B·A, and for DoRA that with each output's norm set to its magnitude.
//!
//! A matrix product's rounding depends on the order of its sums, which differs from device to device. So the factors
//! are first rounded to a grid on which every product and sum is exact in f64. That moves a value by about 2⁻²⁴ of
//! the largest beside it, as f32 arithmetic would, and then any order gives the same bytes.

mod adapter;
mod native;
mod policy;
#[cfg(feature = "torch")]
mod torch;

use std::fmt;
use std::sync::Arc;

use bytes::Bytes;
pub(super) use policy::plan;
use serde::Serialize;

use super::Input;
use crate::tensor::{Dtype, widened};

/// How many columns of the right factor lie together.
const TILE: usize = 8;

/// What an adapter does to one tensor, taken as a matrix.
#[derive(Debug, Clone, Serialize)]
pub struct Lora {
    from: Dtype,
    to: Dtype,
    rows: usize,
    columns: usize,
    /// Tied layers may each have one.
    updates: Vec<Update>,
    /// DoRA's, which then has one update.
    magnitude: Option<Input>,
}

#[derive(Debug, Clone, Serialize)]
struct Update {
    a: Input,
    b: Input,
    rank: usize,
    scale: f64,
    /// Whether the base has a row for each input, as an embedding and a `Conv1D` do.
    is_transposed: bool,
}

/// Two matrices whose product is exact.
pub(super) struct Factors {
    rank: usize,
    columns: usize,
    /// Row by row.
    left: Vec<f32>,
    /// For each tile of columns, its part of every row. The last is filled up with zeros.
    right: Vec<[f64; TILE]>,
}

#[derive(Clone)]
pub struct Merger {
    pub(super) from: Dtype,
    pub(super) to: Dtype,
    factors: Arc<Factors>,
    /// DoRA's, and what they come to multiply each row by, or each column.
    magnitudes: Arc<[f64]>,
    row_gains: Option<Arc<[f64]>>,
    column_gains: Option<Arc<[f64]>>,
}

impl Lora {
    /// The adapter's tensors that it needs whole.
    pub fn inputs(&self) -> impl Iterator<Item = Input> {
        self.updates.iter().flat_map(|update| [update.a, update.b]).chain(self.magnitude)
    }

    /// Roughly the memory of its kernel.
    pub fn weight(&self) -> u64 {
        (self.rank() * (4 * self.rows + 8 * self.columns)) as u64
    }

    fn rank(&self) -> usize {
        self.updates.iter().map(|update| update.rank).sum()
    }

    /// The kernel, given the values of the [`inputs`](Self::inputs). DoRA's is complete only after
    /// [`normalized`](Self::normalized).
    pub fn merger(&self, values: &[Bytes]) -> Merger {
        let rank = self.rank();
        let mut left = vec![0.0; self.rows * rank];
        let mut right = Vec::with_capacity(rank * self.columns);
        let mut first = 0;
        for (update, values) in self.updates.iter().zip(values.chunks(2)) {
            let a = widened(update.a.dtype, &values[0]);
            let b = widened(update.b.dtype, &values[1]);
            for k in 0..update.rank {
                let of_a = a.chunks(a.len() / update.rank).nth(k).unwrap_or_default().iter().copied();
                let of_b = b[k..].iter().step_by(update.rank).map(|value| value * update.scale);
                let column = left[first + k..].iter_mut().step_by(rank);
                if update.is_transposed {
                    column.zip(of_a).for_each(|(slot, value)| *slot = value);
                    right.extend(of_b);
                } else {
                    column.zip(of_b).for_each(|(slot, value)| *slot = value);
                    right.extend(of_a);
                }
            }
            first += update.rank;
        }
        let to = if self.is_dora() { Dtype::F32 } else { self.to };
        let magnitudes = self.magnitude.zip(values.last()).map(|(input, bytes)| widened(input.dtype, bytes));
        Merger {
            magnitudes: magnitudes.unwrap_or_default().into(),
            ..Merger::new(self.from, to, Factors::new(rank, &left, &right))
        }
    }

    pub fn is_dora(&self) -> bool {
        self.magnitude.is_some()
    }

    /// For some rows that DoRA's unfinished kernel gave: the sums of squares of each row, or of each column.
    pub fn squares(&self, merged: &[u8]) -> Vec<f64> {
        let square = |value: &[u8; 4]| f64::from(f32::from_le_bytes(*value)) * f64::from(f32::from_le_bytes(*value));
        let rows = merged.as_chunks().0.chunks(self.columns);
        if !self.updates[0].is_transposed {
            return rows.map(|row| row.iter().map(square).sum()).collect();
        }
        let mut sums = vec![0.0; self.columns];
        rows.for_each(|row| sums.iter_mut().zip(row).for_each(|(sum, value)| *sum += square(value)));
        sums
    }

    /// Adds those sums to the ones of all earlier rows.
    pub fn add_squares(&self, total: &mut Vec<f64>, more: Vec<f64>) {
        if self.updates[0].is_transposed && !total.is_empty() {
            total.iter_mut().zip(more).for_each(|(sum, more)| *sum += more);
        } else {
            total.extend(more);
        }
    }

    /// DoRA's kernel, given its unfinished one and the sums over all rows.
    pub fn normalized(&self, merger: &Merger, squares: &[f64]) -> Merger {
        let gains =
            merger.magnitudes.iter().zip(squares).map(|(magnitude, square)| magnitude / square.sqrt()).collect();
        Merger { to: self.to, ..merger.with_gains(self.updates[0].is_transposed, gains) }
    }
}

impl Factors {
    /// From finite matrices in row-major order, of which the left has `rank` columns and the right as many rows.
    pub(super) fn new(rank: usize, left: &[f64], right: &[f64]) -> Self {
        // Two such numbers and a sum of `rank` of them fit in an f64's 53 bits, and one alone in an f32's 24.
        let bits = ((53 - rank.next_power_of_two().ilog2() as i32) / 2).min(24);
        let columns = right.len() / rank;
        let mut tiles = vec![[0.0; TILE]; columns.div_ceil(TILE) * rank];
        for column in 0..columns {
            for (k, value) in on_grid(right[column..].iter().step_by(columns), bits).enumerate() {
                tiles[column / TILE * rank + k][column % TILE] = value;
            }
        }
        let left = left.chunks(rank).flat_map(|row| on_grid(row.iter(), bits)).map(|value| value as f32).collect();
        Self { rank, columns, left, right: tiles }
    }
}

/// Rounds values to whole multiples of one power of two, of which the largest has at most 2^`bits`.
fn on_grid<'a>(values: impl Iterator<Item = &'a f64> + Clone, bits: i32) -> impl Iterator<Item = f64> {
    let peak = values.clone().fold(f64::from(f32::MIN_POSITIVE), |peak, value| peak.max(value.abs()));
    let exponent = (peak.to_bits() >> 52) as i32 - 1022;
    // Floats near this are one step of the grid apart, so adding it does the rounding.
    let rounder = 1.5 * f64::from_bits(((exponent - bits + 52 + 1023).min(2046) as u64) << 52);
    values.map(move |value| (value + rounder) - rounder)
}

impl Merger {
    pub(super) fn new(from: Dtype, to: Dtype, factors: Factors) -> Self {
        Self { from, to, factors: Arc::new(factors), magnitudes: Arc::default(), row_gains: None, column_gains: None }
    }

    pub(super) fn with_gains(&self, of_columns: bool, gains: Vec<f64>) -> Self {
        let gains = Some(gains.into());
        if of_columns {
            Self { column_gains: gains, ..self.clone() }
        } else {
            Self { row_gains: gains, ..self.clone() }
        }
    }

    pub(super) fn columns(&self) -> usize {
        self.factors.columns
    }
}

impl fmt::Debug for Merger {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} to {} at rank {}", self.from, self.to, self.factors.rank)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_factors_product_is_the_same_in_any_order_and_near_the_true_one() {
        for rank in [1, 32, 1000] {
            let left = Vec::from_iter((0..rank).map(|k| 0.999 + (k as f64).sin() * 1e-3));
            let right = Vec::from_iter((0..rank).map(|k| 3e-5 * (1.0 - (k as f64).cos().abs() / 9.0)));
            let factors = Factors::new(rank, &left, &right);
            let products = || factors.left.iter().zip(&factors.right).map(|(a, b)| f64::from(*a) * b[0]);
            let exact: f64 = left.iter().zip(&right).map(|(a, b)| a * b).sum();
            assert_eq!(products().sum::<f64>(), products().rev().sum::<f64>());
            assert!((products().sum::<f64>() / exact - 1.0).abs() < 2e-7);
        }
    }
}
