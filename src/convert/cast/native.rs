//! The CPU cast kernels. Results equal PyTorch's bit for bit: everything passes through f32, rounds to nearest even,
//! and NaNs become the canonical quiet one.

use multiversion::multiversion;

use super::Conversion;
use crate::tensor::halves::{from_bf16, from_f16, map, to_bf16, to_f16};
use crate::tensor::{Dtype, RUN};

/// Casts whole elements of one of the four float types.
///
/// An f64 is rounded twice, as in PyTorch. Clamping touches only finite values: an infinity in the source stays one.
#[multiversion(targets("x86_64+avx512f+avx512bw+avx512dq+avx512vl", "x86_64+avx2"))]
pub fn convert(from: Dtype, conversion: Conversion, bytes: &[u8]) -> Vec<u8> {
    let width = from.size() as usize;
    let to_width = conversion.to.size() as usize;
    let limit = conversion.clamp.then(|| conversion.largest());
    let mut out = Vec::with_capacity(bytes.len() / width * to_width);
    let mut singles = [[0; 4]; RUN];
    let mut cast = [0; 4 * RUN];
    for run in bytes.chunks(RUN * width) {
        let count = run.len() / width;
        let singles = &mut singles[..count];
        let cast = &mut cast[..count * to_width];
        match from {
            Dtype::F64 => map(run.as_chunks().0, singles, |bytes| {
                let x = f64::from_le_bytes(bytes);
                // Clamped before it is narrowed, or a value beyond f32 would pass for an infinity of the source.
                let clamped = limit.filter(|_| x.is_finite()).map(|limit| x.clamp(-f64::from(limit), limit.into()));
                (clamped.unwrap_or(x) as f32).to_le_bytes()
            }),
            Dtype::F16 => map(run.as_chunks().0, singles, |bytes| from_f16(bytes).to_le_bytes()),
            Dtype::BF16 => map(run.as_chunks().0, singles, |bytes| from_bf16(bytes).to_le_bytes()),
            _ if limit.is_some() => singles.copy_from_slice(run.as_chunks().0),
            _ => {}
        }
        if let Some(limit) = limit {
            for slot in singles.iter_mut() {
                let x = f32::from_le_bytes(*slot);
                *slot = if x.is_finite() { x.min(limit).max(-limit) } else { x }.to_le_bytes();
            }
        }
        let singles = if from == Dtype::F32 && limit.is_none() { run.as_chunks().0 } else { &*singles };
        match conversion.to {
            Dtype::F16 => map(singles, cast.as_chunks_mut().0, |bytes| to_f16(f32::from_le_bytes(bytes))),
            Dtype::BF16 => map(singles, cast.as_chunks_mut().0, |bytes| to_bf16(f32::from_le_bytes(bytes))),
            _ => map(singles, cast.as_chunks_mut().0, |bytes| {
                if f32::from_le_bytes(bytes).is_nan() { 0x7fc0_0000u32.to_le_bytes() } else { bytes }
            }),
        }
        out.extend_from_slice(cast);
    }
    out
}
