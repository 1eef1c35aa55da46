//! Conversions between f32 and the little-endian bytes of the narrow floats. They have no branches or calls, so a
//! loop over them is vectorized for whatever processor it is compiled for.

/// The difference between the exponent biases of f32 and f16, in an f32's exponent field.
const REBIAS: u32 = (127 - 15) << 23;

/// Exact, since every f16 is an f32.
#[inline(always)]
pub fn from_f16(bytes: [u8; 2]) -> f32 {
    let bits = u16::from_le_bytes(bytes);
    let magnitude = u32::from(bits & 0x7fff);
    let subnormal = (magnitude as i32 as f32 / (1 << 24) as f32).to_bits();
    // Rebiasing twice takes the exponent of infinity and NaN from 31 to 255.
    let normal = (magnitude << 13) + if magnitude < 0x7c00 { REBIAS } else { 2 * REBIAS };
    f32::from_bits(u32::from(bits & 0x8000) << 16 | if magnitude < 0x400 { subnormal } else { normal })
}

/// Rounds to nearest even. A NaN becomes the canonical quiet one.
#[inline(always)]
pub fn to_f16(x: f32) -> [u8; 2] {
    let magnitude = x.abs().to_bits();
    // The spacing of floats just above one half is that of f16's subnormals, so the addition does the rounding.
    let subnormal = (x.abs() + 0.5).to_bits().wrapping_sub(0.5f32.to_bits());
    // Just under half a unit, plus the lowest bit that stays, rounds ties to even. Too large a value ends at infinity.
    let normal = (magnitude.wrapping_sub(REBIAS).wrapping_add(0xfff + (magnitude >> 13 & 1)) >> 13).min(0x7c00);
    let signed = x.to_bits() >> 16 & 0x8000 | if magnitude < REBIAS + (1 << 23) { subnormal } else { normal };
    if x.is_nan() { 0x7e00 } else { signed as u16 }.to_le_bytes()
}

/// Exact, since a bf16 is the upper half of an f32.
#[inline(always)]
pub fn from_bf16(bytes: [u8; 2]) -> f32 {
    f32::from_bits(u32::from(u16::from_le_bytes(bytes)) << 16)
}

/// Rounds to nearest even. A NaN becomes the canonical quiet one.
#[inline(always)]
pub fn to_bf16(x: f32) -> [u8; 2] {
    // A carry out of the fraction raises the exponent, up to infinity. It could do that to a NaN too, hence the test.
    let rounded = x.to_bits().wrapping_add(0x7fff + (x.to_bits() >> 16 & 1)) >> 16;
    if x.is_nan() { 0x7fc0 } else { rounded as u16 }.to_le_bytes()
}

/// The same difference for float8_e4m3fn.
const FP8_REBIAS: u32 = (127 - 7) << 23;

/// Exact, from a float8_e4m3fn.
#[inline(always)]
pub fn from_fp8(bits: u8) -> f32 {
    let magnitude = u32::from(bits & 0x7f);
    let subnormal = (magnitude as i32 as f32 / 512.0).to_bits();
    let normal = if magnitude < 0x7f { (magnitude << 20) + FP8_REBIAS } else { f32::NAN.to_bits() };
    f32::from_bits(u32::from(bits & 0x80) << 24 | if magnitude < 8 { subnormal } else { normal })
}

/// Rounds to the nearest even float8_e4m3fn, in the way of [`to_f16`]. The magnitude must be at most 448.
#[inline(always)]
pub fn to_fp8(x: f32) -> u8 {
    let magnitude = x.abs().to_bits();
    let subnormal = (x.abs() + 16384.0).to_bits().wrapping_sub(16384f32.to_bits());
    let normal = magnitude.wrapping_sub(FP8_REBIAS).wrapping_add(0x7ffff + (magnitude >> 20 & 1)) >> 20;
    (x.to_bits() >> 24 & 0x80 | if magnitude < FP8_REBIAS + (1 << 23) { subnormal } else { normal }) as u8
}

/// Such a loop, as far as the shorter slice goes.
#[inline(always)]
pub fn map<A: Copy, B>(from: &[A], to: &mut [B], convert: impl Fn(A) -> B) {
    for (slot, &value) in to.iter_mut().zip(from) {
        *slot = convert(value);
    }
}
