//! Quantizing and dequantizing on the CPU.

use multiversion::multiversion;

use super::{CANDIDATES, Codes, ERROR_UNITS, LEAST_IMPORTANCE, Quantizer};
use crate::records::Scheme;
use crate::tensor::Dtype;
use crate::tensor::halves::{from_bf16, from_f16, from_fp8, map, to_bf16, to_f16, to_fp8};

const LANES: usize = 8;
/// Floats near this are whole numbers, so adding it rounds to nearest even, and leaves the integer in the lowest bits.
const ROUNDER: f32 = 12_582_912.0;

impl Quantizer {
    /// The codes and the scales of whole groups.
    pub(in crate::convert) fn native(&self, bytes: &[u8]) -> [Vec<u8>; 2] {
        quantize(self.from, self.codes, bytes)
    }
}

impl Codes {
    /// The values of whole groups, in the scales' type.
    pub fn dequantize(self, codes: &[u8], scales: &[u8]) -> Vec<u8> {
        dequantize(self, codes, scales)
    }
}

#[multiversion(targets("x86_64+avx512f+avx512bw+avx512dq+avx512vl", "x86_64+avx2"))]
fn quantize(from: Dtype, codes: Codes, bytes: &[u8]) -> [Vec<u8>; 2] {
    let groups = bytes.chunks_exact(codes.group * from.size() as usize);
    let mut coded = vec![0; groups.len() * codes.group_bytes()];
    let mut scales = Vec::with_capacity(groups.len());
    let mut values = vec![0.0; codes.group];
    let least = codes.least_scale();
    let (low, high) = codes.range();
    for (group, coded) in groups.zip(coded.chunks_exact_mut(codes.group_bytes())) {
        read(from, group, &mut values);
        let (smallest, largest) = bounds(&values);
        let unclipped = larger(largest * (1.0 / high), smallest * (1.0 / low));
        let scale_for = |part: f32| rounded_to(codes.scale, larger(unclipped * part, least));
        let scale =
            if codes.scheme == Scheme::Int4 { search(&values, CANDIDATES.map(scale_for)) } else { scale_for(1.0) };
        let inverse = 1.0 / scale;
        let code = |value: f32| clamped(value * inverse, low, high);
        let shifted = |value: f32| (code(value) + (ROUNDER - low)).to_bits() as u8;
        match codes.scheme {
            Scheme::Fp8 => map(&values, coded, |value| to_fp8(code(value))),
            Scheme::Int8 => map(&values, coded, shifted),
            Scheme::Int4 => map(values.as_chunks().0, coded, |[first, second]| shifted(first) | shifted(second) << 4),
        }
        scales.push(scale);
    }
    let mut stored_scales = vec![0; scales.len() * codes.scale.size() as usize];
    write(codes.scale, &scales, &mut stored_scales);
    [coded, stored_scales]
}

/// The int4 scale that loses least. The values are a whole number of lanes.
#[inline(always)]
fn search(values: &[f32], scales: [f32; CANDIDATES.len()]) -> f32 {
    let inverses = scales.map(f32::recip);
    let mut units = [[0u32; LANES]; CANDIDATES.len()];
    for row in values.as_chunks::<LANES>().0 {
        let importances = row.map(|value| ((value * inverses[0]).abs() + LEAST_IMPORTANCE) * ERROR_UNITS);
        for (units, inverse) in units.iter_mut().zip(inverses) {
            for lane in 0..LANES {
                let exact = row[lane] * inverse;
                let gap = exact - ((clamped(exact, -8.0, 7.0) + ROUNDER) - ROUNDER);
                let whole = (gap * gap * importances[lane] + ROUNDER).to_bits().wrapping_sub(ROUNDER.to_bits());
                units[lane] = units[lane].wrapping_add(whole);
            }
        }
    }
    let mut best = (f64::INFINITY, scales[0]);
    for (units, scale) in units.into_iter().zip(scales) {
        let error = f64::from(units.into_iter().fold(0, u32::wrapping_add)) * (f64::from(scale) * f64::from(scale));
        if error < best.0 {
            best = (error, scale);
        }
    }
    best.1
}

#[multiversion(targets("x86_64+avx512f+avx512bw+avx512dq+avx512vl", "x86_64+avx2"))]
fn dequantize(codes: Codes, coded: &[u8], stored_scales: &[u8]) -> Vec<u8> {
    let width = codes.scale.size() as usize;
    let mut scales = vec![0.0; stored_scales.len() / width];
    read(codes.scale, stored_scales, &mut scales);
    let mut out = vec![0; scales.len() * codes.group * width];
    let mut values = vec![0.0; codes.group];
    let groups = coded.chunks_exact(codes.group_bytes()).zip(scales);
    for ((coded, scale), out) in groups.zip(out.chunks_exact_mut(codes.group * width)) {
        let value = |code: u8, offset: f32| (f32::from(code) - offset) * scale;
        match codes.scheme {
            Scheme::Fp8 => map(coded, &mut values, |code| from_fp8(code) * scale),
            Scheme::Int8 => map(coded, &mut values, |code| value(code, 128.0)),
            Scheme::Int4 => map(coded, values.as_chunks_mut().0, |pair| [value(pair & 15, 8.0), value(pair >> 4, 8.0)]),
        }
        write(codes.scale, &values, out);
    }
    out
}

/// The smallest value and the largest, with zero among them.
#[inline(always)]
fn bounds(values: &[f32]) -> (f32, f32) {
    // As integers, the magnitudes of floats of one sign keep their order, and a reduction over them is vectorized.
    let largest = values.iter().fold(0, |largest, value| largest.max(value.to_bits() as i32));
    let smallest = values.iter().fold(1 << 31, |smallest, value| value.to_bits().max(smallest));
    (f32::from_bits(smallest), f32::from_bits(largest as u32))
}

/// Unlike `f32::max`, it need not provide for NaN.
#[inline(always)]
fn larger(a: f32, b: f32) -> f32 {
    if a > b { a } else { b }
}

#[inline(always)]
fn clamped(value: f32, low: f32, high: f32) -> f32 {
    let raised = larger(value, low);
    if raised < high { raised } else { high }
}

#[inline(always)]
fn rounded_to(dtype: Dtype, value: f32) -> f32 {
    match dtype {
        Dtype::F16 => from_f16(to_f16(value)),
        Dtype::BF16 => from_bf16(to_bf16(value)),
        _ => value,
    }
}

#[inline(always)]
fn read(dtype: Dtype, bytes: &[u8], values: &mut [f32]) {
    match dtype {
        Dtype::F16 => map(bytes.as_chunks().0, values, from_f16),
        Dtype::BF16 => map(bytes.as_chunks().0, values, from_bf16),
        _ => map(bytes.as_chunks().0, values, f32::from_le_bytes),
    }
}

#[inline(always)]
fn write(dtype: Dtype, values: &[f32], bytes: &mut [u8]) {
    match dtype {
        Dtype::F16 => map(values, bytes.as_chunks_mut().0, to_f16),
        Dtype::BF16 => map(values, bytes.as_chunks_mut().0, to_bf16),
        _ => map(values, bytes.as_chunks_mut().0, f32::to_le_bytes),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::tensor::widened;

    /// The codes of one group, and the values that they give back.
    fn round_trip(scheme: Scheme, values: &[f32]) -> (Vec<u8>, Vec<f64>) {
        let codes = Codes { scheme, group: values.len(), scale: Dtype::F32 };
        let bytes: Vec<u8> = values.iter().flat_map(|value| value.to_le_bytes()).collect();
        let [coded, scales] = Quantizer { from: Dtype::F32, codes }.native(&bytes);
        let back = widened(Dtype::F32, &codes.dequantize(&coded, &scales));
        (coded, back)
    }

    #[test]
    fn int4_packs_its_first_code_into_the_low_nibble() {
        let values: Vec<f32> = (-8..8).map(|code| code as f32).collect();
        let (coded, back) = round_trip(Scheme::Int4, &values);
        assert_eq!(coded, [0x10, 0x32, 0x54, 0x76, 0x98, 0xba, 0xdc, 0xfe]);
        assert_eq!(back, Vec::from_iter((-8..8).map(f64::from)));
    }

    #[test]
    fn int4_clips_a_lone_large_value_when_that_serves_the_others() {
        let mut values = [3.0 * 0.88; 64];
        values[0] = 7.0;
        let (_, back) = round_trip(Scheme::Int4, &values);
        assert!((back[0] - 7.0 * 0.88).abs() < 1e-5 && (back[1] - 3.0 * 0.88).abs() < 1e-5, "{back:?}");
    }

    #[test]
    fn int8_rounds_ties_to_even() {
        assert_eq!(round_trip(Scheme::Int8, &[-128.0, 0.5, 1.5, -2.5]).0, [0, 128, 130, 126]);
    }

    #[test]
    fn a_group_of_zeros_stays_zero() {
        for scheme in [Scheme::Fp8, Scheme::Int8, Scheme::Int4] {
            assert_eq!(round_trip(scheme, &[0.0; 16]).1, [0.0; 16]);
        }
    }

    #[test]
    fn every_fp8_code_comes_back_from_its_own_value() {
        for code in (0..=255).filter(|code| code & 0x7f != 0x7f) {
            assert_eq!(to_fp8(from_fp8(code)), code);
        }
        assert_eq!([0x01, 0x38, 0xfe].map(from_fp8), [1.0 / 512.0, 1.0, -448.0]);
    }
}
