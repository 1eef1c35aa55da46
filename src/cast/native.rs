//! The CPU cast kernels. Results equal PyTorch's bit for bit: everything passes through f32, rounds to nearest even,
//! and NaNs become the canonical quiet one.

use half::f16;
use half::slice::HalfFloatSliceExt;
use multiversion::multiversion;

use super::Conversion;
use crate::tensor::{Dtype, RUN};

/// Casts whole elements of one of the four float types.
#[multiversion(targets("x86_64+avx512f+avx512bw+avx512dq+avx512vl", "x86_64+avx2"))]
pub fn convert(from: Dtype, conversion: Conversion, bytes: &[u8]) -> Vec<u8> {
    let (width, to_width) = (from.size() as usize, conversion.to.size() as usize);
    let limit = conversion.clamp.then(|| conversion.largest());
    let mut out = vec![0; bytes.len() / width * to_width];
    let (mut singles, mut halves) = ([0f32; RUN], [f16::ZERO; RUN]);
    for (run, out) in bytes.chunks(RUN * width).zip(out.chunks_mut(RUN * to_width)) {
        let count = run.len() / width;
        let (singles, halves) = (&mut singles[..count], &mut halves[..count]);
        match from {
            Dtype::F64 => map(run.as_chunks().0, singles, |bytes| match (f64::from_le_bytes(bytes), limit) {
                (x, Some(limit)) if x.is_finite() => x.clamp(-f64::from(limit), limit.into()) as f32,
                (x, _) => x as f32,
            }),
            Dtype::F16 => {
                map(run.as_chunks().0, halves, f16::from_le_bytes);
                halves.convert_to_f32_slice(singles);
            }
            Dtype::BF16 => map(run.as_chunks().0, singles, |b| f32::from_bits(u32::from(u16::from_le_bytes(b)) << 16)),
            _ => map(run.as_chunks().0, singles, f32::from_le_bytes),
        }
        if let Some(limit) = limit {
            singles.iter_mut().for_each(|x| *x = if x.is_finite() { x.min(limit).max(-limit) } else { *x });
        }
        match conversion.to {
            Dtype::F16 => {
                halves.convert_from_f32_slice(singles);
                map(halves, out.as_chunks_mut().0, |x| if x.is_nan() { 0x7e00 } else { x.to_bits() }.to_le_bytes());
            }
            Dtype::BF16 => map(singles, out.as_chunks_mut().0, |x| {
                let rounded = x.to_bits().wrapping_add(0x7fff + (x.to_bits() >> 16 & 1)) >> 16;
                if x.is_nan() { 0x7fc0 } else { rounded as u16 }.to_le_bytes()
            }),
            _ => map(singles, out.as_chunks_mut().0, |x| {
                if x.is_nan() { 0x7fc0_0000 } else { x.to_bits() }.to_le_bytes()
            }),
        }
    }
    out
}

#[inline(always)]
fn map<A: Copy, B>(from: &[A], to: &mut [B], convert: impl Fn(A) -> B) {
    for (slot, &value) in to.iter_mut().zip(from) {
        *slot = convert(value);
    }
}
