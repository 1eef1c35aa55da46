//! The merge on the CPU.

use multiversion::multiversion;

use super::{Factors, Merger, TILE};
use crate::convert::Rows;
use crate::tensor::{RUN, narrow, widen};

/// So many rows of a tile stay in registers.
const ROWS: usize = 4;

impl Merger {
    pub(in crate::convert) fn native(&self, rows: &Rows) -> Vec<u8> {
        merge(self, rows.range.start, rows.inputs[0])
    }
}

#[multiversion(targets("x86_64+avx512f+avx512bw+avx512dq+avx512vl", "x86_64+avx2"))]
fn merge(merger: &Merger, first_row: usize, bytes: &[u8]) -> Vec<u8> {
    let Merger { from, to, factors, row_gains, column_gains, .. } = merger;
    let base_rows = bytes.chunks_exact(factors.columns * from.size() as usize);
    let row_bytes = factors.columns * to.size() as usize;
    let mut out = vec![0; base_rows.len() * row_bytes];
    let mut updates = [(); ROWS].map(|()| vec![[0.0; TILE]; factors.columns.div_ceil(TILE)]);
    let mut buffer = [0.0; RUN];
    for (index, (base, out)) in base_rows.zip(out.chunks_exact_mut(row_bytes)).enumerate() {
        let row = first_row + index;
        if index % ROWS == 0 {
            multiply(factors, row, &mut updates);
        }
        let update = updates[index % ROWS].as_flattened();
        for (run, (base, out)) in base.chunks(from.run_bytes()).zip(out.chunks_mut(to.run_bytes())).enumerate() {
            let values = widen(*from, base, &mut buffer);
            values.iter_mut().zip(&update[run * RUN..]).for_each(|(value, update)| *value += update);
            if let Some(gains) = row_gains {
                let gain = gains[row];
                values.iter_mut().for_each(|value| *value *= gain);
            }
            if let Some(gains) = column_gains {
                values.iter_mut().zip(&gains[run * RUN..]).for_each(|(value, gain)| *value *= gain);
            }
            narrow(*to, values, out);
        }
    }
    out
}

/// The product's rows from `first_row` on. Any past its end are zeros.
#[inline(always)]
fn multiply(factors: &Factors, first_row: usize, product: &mut [Vec<[f64; TILE]>; ROWS]) {
    let of_left = |row: usize, k: usize| factors.left.get((first_row + row) * factors.rank + k).copied().unwrap_or(0.0);
    let left =
        Vec::from_iter((0..factors.rank).map(|k| std::array::from_fn::<f64, ROWS, _>(|row| of_left(row, k).into())));
    for (tile, right) in factors.right.chunks_exact(factors.rank).enumerate() {
        let mut sums = [[0.0; TILE]; ROWS];
        for (left, right) in left.iter().zip(right) {
            for row in 0..ROWS {
                for column in 0..TILE {
                    sums[row][column] += left[row] * right[column];
                }
            }
        }
        for row in 0..ROWS {
            product[row][tile] = sums[row];
        }
    }
}
