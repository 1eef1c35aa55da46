//! Checks a device against the native kernels: on the hard cases when it is opened, and on a sample of all that it
//! makes. It also times both.

use std::time::Instant;

use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};
use rayon::prelude::*;

use super::average::Averager;
use super::cast::Caster;
use super::merge::{Factors, Merger};
use super::quantize::{Codes, Quantizer};
use super::{Backend, Conversion, ConvertError, Kernel, Kind, Rows};
use crate::records::Scheme;
use crate::tensor::{Dtype, narrow};

const NARROW_FLOATS: [Dtype; 3] = [Dtype::F16, Dtype::BF16, Dtype::F32];
/// The matrices that are timed have this many columns, and their adapters this rank.
const USUAL_COLUMNS: usize = 4096;
const USUAL_RANK: usize = 16;

/// A kernel, with something to run it on.
pub struct Example {
    pub kernel: Kernel,
    inputs: Vec<Vec<u8>>,
    /// Of each input.
    values: usize,
}

/// Weights of both signs, from a seed.
fn random(seed: u64, count: usize) -> Vec<f64> {
    let mut generator = SmallRng::seed_from_u64(seed);
    (0..count).map(|_| generator.random_range(-0.3..0.3) * generator.random_range(0.0..0.3)).collect()
}

fn stored(dtype: Dtype, values: &[f64]) -> Vec<u8> {
    let mut bytes = vec![0; values.len() * dtype.size() as usize];
    narrow(dtype, values, &mut bytes);
    bytes
}

/// Values on and beside the rounding edges of every target. Every `stride`th exponent and leading fraction is taken.
fn rounding_edges(stride: usize) -> [(Dtype, Vec<u8>); 4] {
    let halves: Vec<u8> = (0..=u16::MAX).flat_map(u16::to_le_bytes).collect();
    let lower = [0, 1, 0xfff, 0x1000, 0x1001, 0x3000, 0x7fff, 0x8000, 0x8001, 0xefff, 0xf000, 0xffff];
    let edges: Vec<u32> =
        (0..=0xffff).step_by(stride).flat_map(|upper| lower.map(|lower| upper << 16 | lower)).collect();
    let singles = edges.iter().flat_map(|bits| bits.to_le_bytes()).collect();
    let nudged = |(index, bits): (usize, &u32)| {
        f64::from(f32::from_bits(*bits)) * [1.0, 1.0 + 1e-9, 1.0 - 1e-9, 1e30, 1e-30][index % 5]
    };
    let doubles = edges.iter().enumerate().map(nudged).flat_map(f64::to_le_bytes).collect();
    [(Dtype::F16, halves.clone()), (Dtype::BF16, halves), (Dtype::F32, singles), (Dtype::F64, doubles)]
}

/// Rows of every magnitude down to zero, and rows whose codes fall exactly between two.
fn hard_rows(rows: usize, columns: usize) -> Vec<f64> {
    let mut values = random(1, rows * columns);
    for (index, row) in values.chunks_mut(columns).enumerate() {
        let magnitude = [1.0, 1e4, 1e-3, 1e-6, 1e-20, 1e-38, 0.0, -0.0][index % 8];
        row.iter_mut().for_each(|value| *value *= magnitude);
        if index % 11 == 10 {
            row.iter_mut().zip(0..).for_each(|(value, place)| *value = f64::from(place % 29 - 14) / 2.0);
            row[0] = [448.0, 127.0, 7.0][index % 3];
        }
    }
    values
}

impl Example {
    pub fn cast(from: Dtype, to: Dtype, clamp: bool, bytes: Vec<u8>) -> Self {
        let values = bytes.len() / from.size() as usize;
        Self {
            kernel: Kernel::Cast(Caster { from, conversion: Conversion { to, clamp } }),
            inputs: vec![bytes],
            values,
        }
    }

    fn quantize(scheme: Scheme, dtype: Dtype, group: usize, values: &[f64]) -> Self {
        let quantizer = Quantizer { from: dtype, codes: Codes { scheme, group, scale: dtype } };
        Self { kernel: Kernel::Quantize(quantizer), inputs: vec![stored(dtype, values)], values: values.len() }
    }

    fn merger(dtype: Dtype, rows: usize, columns: usize, rank: usize) -> Merger {
        Merger::new(dtype, dtype, Factors::new(rank, &random(2, rows * rank), &random(3, rank * columns)))
    }

    fn merge(merger: Merger, values: &[f64]) -> Self {
        Self { inputs: vec![stored(merger.from, values)], kernel: Kernel::Merge(merger), values: values.len() }
    }

    fn average(to: Dtype, weights: &[f64], inputs: Vec<(Dtype, Vec<u8>)>) -> Self {
        let values = inputs[0].1.len() / inputs[0].0.size() as usize;
        let terms = inputs.iter().map(|(dtype, _)| *dtype).zip(weights.iter().copied()).collect();
        let inputs = inputs.into_iter().map(|(_, bytes)| bytes).collect();
        Self { kernel: Kernel::Average(Averager { terms, to }), inputs, values }
    }

    /// What a job mostly gives a kernel: f32 to cast to fp16, or else a bf16 matrix. Each input has `bytes`.
    pub fn usual(kind: Kind, bytes: usize) -> Self {
        let values = random(0, bytes / if kind == Kind::Cast { 4 } else { 2 });
        match kind {
            Kind::Cast => Self::cast(Dtype::F32, Dtype::F16, false, stored(Dtype::F32, &values)),
            Kind::Quantize(Scheme::Int4) => Self::quantize(Scheme::Int4, Dtype::BF16, 128, &values),
            Kind::Quantize(scheme) => Self::quantize(scheme, Dtype::BF16, USUAL_COLUMNS, &values),
            Kind::Merge => {
                Self::merge(Self::merger(Dtype::BF16, values.len() / USUAL_COLUMNS, USUAL_COLUMNS, USUAL_RANK), &values)
            }
            Kind::Average => {
                let other = random(1, values.len());
                let inputs = [values, other].map(|values| (Dtype::BF16, stored(Dtype::BF16, &values)));
                Self::average(Dtype::BF16, &[0.5, 0.5], inputs.into())
            }
        }
    }

    /// The cases in which devices are likeliest to differ, in every float type. A larger `stride` leaves more out.
    pub fn hard(kind: Kind, stride: usize) -> Vec<Self> {
        let rows = 4096 / stride;
        let mut examples = Vec::new();
        match kind {
            Kind::Cast => {
                for (from, bytes) in rounding_edges(stride) {
                    for to in NARROW_FLOATS.into_iter().filter(|to| *to != from) {
                        examples.extend([false, true].map(|clamp| Self::cast(from, to, clamp, bytes.clone())));
                    }
                }
            }
            Kind::Quantize(scheme) => {
                for group in if scheme == Scheme::Int4 { [16, 256] } else { [4, 100] } {
                    examples.extend(
                        NARROW_FLOATS.map(|dtype| Self::quantize(scheme, dtype, group, &hard_rows(rows, group))),
                    );
                }
            }
            Kind::Merge => {
                let columns = 37;
                let values = hard_rows(rows, columns);
                for (dtype, rank) in [(Dtype::F16, 1), (Dtype::BF16, 8), (Dtype::F32, 130), (Dtype::F64, 3)] {
                    let merger = Self::merger(dtype, rows, columns, rank);
                    examples.push(Self::merge(merger.with_gains(false, random(4, rows)), &values));
                    examples.push(Self::merge(merger.with_gains(true, random(5, columns)), &values));
                    examples.push(Self::merge(merger, &values));
                }
            }
            Kind::Average => {
                for (dtype, edges) in rounding_edges(stride.max(7)) {
                    let others = random(6, edges.len() / dtype.size() as usize);
                    let others = NARROW_FLOATS.map(|dtype| (dtype, stored(dtype, &others)));
                    let inputs = [(dtype, edges)].into_iter().chain(others).collect();
                    examples.push(Self::average(dtype, &[0.7, 0.1, 0.45, -0.25], inputs));
                }
            }
        }
        examples
    }

    pub(super) fn rows(&self) -> Rows<'_> {
        Rows { range: 0..self.values / self.kernel.row_len(), inputs: self.inputs.iter().map(Vec::as_slice).collect() }
    }

    /// Runs it on a back end and natively, and returns how many values agreed.
    pub fn compare(&self, backend: &Backend) -> Result<u64, ConvertError> {
        let rows = self.rows();
        let theirs = backend.run(&self.kernel, &rows)?;
        let theirs = Vec::from_iter(theirs.iter().map(Vec::as_slice));
        same_as_native(&self.kernel, &rows, &theirs).map_err(ConvertError::Device)?;
        Ok(self.values as u64)
    }
}

/// A kernel's rate in GB/s of all its inputs, from and to host memory, on every thread, with about `bytes` in all.
pub fn rate(backend: &Backend, kind: Kind, bytes: u64) -> Result<f64, ConvertError> {
    // Together they are larger than a processor's cache.
    let count = (64 << 20).min(bytes).div_ceil(backend.step_bytes());
    let example = Example::usual(kind, backend.step_bytes() as usize);
    let copies = vec![example.inputs.clone(); count as usize];
    let size: u64 = example.inputs.iter().map(|input| input.len() as u64).sum();
    let run = |call: u64| {
        let inputs = copies[call as usize % copies.len()].iter().map(Vec::as_slice).collect();
        backend.run(&example.kernel, &Rows { inputs, ..example.rows() }).map(drop)
    };
    (0..crate::cpu::threads() as u64).into_par_iter().try_for_each(run)?;
    let calls = bytes.div_ceil(size).max(1);
    let started = Instant::now();
    (0..calls).into_par_iter().try_for_each(run)?;
    Ok((calls * size) as f64 / 1e9 / started.elapsed().as_secs_f64())
}

/// Checks a stretch of a device's outputs, at a random place.
#[cfg(feature = "torch")]
pub(super) fn sample(kernel: &Kernel, rows: &Rows, outputs: &[Vec<u8>]) -> Result<(), String> {
    const VALUES: usize = 8192;
    if outputs.iter().any(|output| output.len() % rows.range.len() > 0) {
        return Err("the device gave a part of a row".into());
    }
    let count = VALUES.div_ceil(kernel.row_len()).min(rows.range.len());
    let start = rand::random_range(rows.range.start..=rows.range.end - count);
    let range = start..start + count;
    let theirs = Vec::from_iter(outputs.iter().map(|output| rows.slice(output, &range)));
    same_as_native(kernel, &rows.part(range), &theirs)
}

fn same_as_native(kernel: &Kernel, rows: &Rows, theirs: &[&[u8]]) -> Result<(), String> {
    let native = kernel.native(rows);
    if native == theirs {
        return Ok(());
    }
    let first_wrong = |(native, theirs): (&Vec<u8>, &&[u8])| {
        let byte = native.iter().zip(*theirs).position(|(a, b)| a != b)?;
        Some(rows.range.start + byte / (native.len() / rows.range.len()))
    };
    let row = native.iter().zip(theirs).find_map(first_wrong).unwrap_or(rows.range.start);
    let input = rows.slice(rows.inputs[0], &(row..row + 1));
    let start = &input[..input.len().min(16)];
    Err(format!("the device computes {kernel:?} wrongly, first for the row that starts with the bytes {start:02x?}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_kernels_output_depends_on_where_its_rows_are_cut() {
        for example in Kind::ALL.into_iter().flat_map(|kind| Example::hard(kind, 199)) {
            let rows = example.rows();
            let whole = example.kernel.native(&rows);
            for range in [0..1, 1..6, 6..rows.range.end] {
                let part = Vec::from_iter(whole.iter().map(|output| rows.slice(output, &range)));
                assert_eq!(same_as_native(&example.kernel, &rows.part(range), &part), Ok(()));
            }
        }
    }

    #[test]
    fn one_wrong_byte_is_found_and_its_row_named() {
        let example = Example::cast(Dtype::F32, Dtype::F16, false, stored(Dtype::F32, &[1.0, 2.0, 3.0]));
        let mut outputs = example.kernel.native(&example.rows());
        outputs[0][2] ^= 1;
        let fault = same_as_native(&example.kernel, &example.rows(), &[&outputs[0]]).unwrap_err();
        assert!(fault.ends_with("[00, 00, 00, 40]"), "{fault}");
    }
}
