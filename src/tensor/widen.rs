//! Turns stored values of any dtype into f64, a cache-sized run at a time, and floats back.
//!
//! Every value is exact, except 64-bit integers beyond 2^53: two of those that differ may widen to one number.

use multiversion::multiversion;

use super::Dtype;
use super::halves::{from_bf16, from_f16, from_fp8, map, to_bf16, to_f16};

/// The most numbers that one call of [`widen`] gives.
pub const RUN: usize = 1024;

impl Dtype {
    /// Numbers per element: two for complex and packed pairs.
    pub const fn numbers(self) -> usize {
        if matches!(self, Self::C32 | Self::C64 | Self::C128 | Self::F4x2) { 2 } else { 1 }
    }

    /// The bytes that widen into a full run.
    pub const fn run_bytes(self) -> usize {
        RUN / self.numbers() * self.size() as usize
    }
}

/// Every number in some bytes.
pub fn widened(dtype: Dtype, bytes: &[u8]) -> Vec<f64> {
    bytes.chunks(dtype.run_bytes()).flat_map(|run| widen(dtype, run, &mut [0.0; RUN]).to_vec()).collect()
}

/// Widens at most [`Dtype::run_bytes`] bytes. Raw bit types count as unsigned integers.
///
/// `bytes` must be whole little-endian elements. Only the returned part of `out` is written.
#[multiversion(targets("x86_64+avx512f+avx512bw+avx512dq+avx512vl", "x86_64+avx2"))]
pub fn widen<'a>(dtype: Dtype, bytes: &[u8], out: &'a mut [f64; RUN]) -> &'a mut [f64] {
    let out = &mut out[..bytes.len() / dtype.size() as usize * dtype.numbers()];
    match dtype.component() {
        Dtype::F32 => each(bytes, out, |b| f32::from_le_bytes(b).into()),
        Dtype::F64 => each(bytes, out, f64::from_le_bytes),
        Dtype::BF16 => each(bytes, out, |b| from_bf16(b).into()),
        Dtype::F16 => each(bytes, out, |b| from_f16(b).into()),
        Dtype::I8 => each(bytes, out, |b| i8::from_le_bytes(b).into()),
        Dtype::I16 => each(bytes, out, |b| i16::from_le_bytes(b).into()),
        Dtype::I32 => each(bytes, out, |b| i32::from_le_bytes(b).into()),
        Dtype::I64 => each(bytes, out, |b| i64::from_le_bytes(b) as f64),
        Dtype::U16 | Dtype::Bits16 => each(bytes, out, |b| u16::from_le_bytes(b).into()),
        Dtype::U32 => each(bytes, out, |b| u32::from_le_bytes(b).into()),
        Dtype::U64 => each(bytes, out, |b| u64::from_le_bytes(b) as f64),
        Dtype::F8E5M2 => each(bytes, out, |[b]| from_f16([0, b]).into()),
        Dtype::F8E4M3 => each(bytes, out, |[b]| from_fp8(b).into()),
        Dtype::F8E4M3Fnuz => each(bytes, out, |[b]| if b == 0x80 { f64::NAN } else { minifloat(b, 3, 8) }),
        Dtype::F8E5M2Fnuz => each(bytes, out, |[b]| if b == 0x80 { f64::NAN } else { minifloat(b, 2, 16) }),
        Dtype::F8E8M0 => each(bytes, out, |[b]| if b == 0xff { f64::NAN } else { two_to(i32::from(b) - 127) }),
        Dtype::F4x2 => each(bytes, out.as_chunks_mut::<2>().0, |[b]| {
            [b & 15, b >> 4].map(|nibble| minifloat((nibble & 8) << 4 | nibble & 7, 1, 1))
        }),
        _ => each(bytes, out, |[b]| b.into()),
    }
    out
}

/// Fills `out` with values of one of the four float types, rounded as a cast rounds them.
#[multiversion(targets("x86_64+avx512f+avx512bw+avx512dq+avx512vl", "x86_64+avx2"))]
pub fn narrow(dtype: Dtype, values: &[f64], out: &mut [u8]) {
    match dtype {
        Dtype::F16 => map(values, out.as_chunks_mut().0, |x| to_f16(x as f32)),
        Dtype::BF16 => map(values, out.as_chunks_mut().0, |x| to_bf16(x as f32)),
        Dtype::F32 => {
            map(values, out.as_chunks_mut().0, |x| if x.is_nan() { f32::NAN } else { x as f32 }.to_le_bytes())
        }
        _ => map(values, out.as_chunks_mut().0, |x| if x.is_nan() { f64::NAN } else { x }.to_le_bytes()),
    }
}

#[inline(always)]
fn each<const N: usize, T>(bytes: &[u8], out: &mut [T], convert: impl Fn([u8; N]) -> T) {
    map(bytes.as_chunks().0, out, convert);
}

/// `power` must be the exponent of a normal f64.
#[inline(always)]
fn two_to(power: i32) -> f64 {
    f64::from_bits(((power + 1023) as u64) << 52)
}

/// A finite float with its sign in the top bit. Each format spells NaN its own way, so the caller must rule that out.
#[inline(always)]
fn minifloat(bits: u8, mantissa_bits: i32, bias: i32) -> f64 {
    let exponent = i32::from(bits & 0x7f) >> mantissa_bits;
    let mantissa = i32::from(bits) & ((1 << mantissa_bits) - 1) | i32::from(exponent > 0) << mantissa_bits;
    let magnitude = f64::from(mantissa) * two_to(exponent.max(1) - bias - mantissa_bits);
    if bits & 0x80 == 0 { magnitude } else { -magnitude }
}
