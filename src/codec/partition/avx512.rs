//! The steps with AVX-512 VBMI2, which packs and spreads 64 bytes by a mask in one instruction.

use std::arch::x86_64::*;

use bytemuck::cast;

use super::{Set, merge_by, partition_by};

#[target_feature(enable = "avx512vbmi,avx512vbmi2,popcnt")]
pub fn partition(bytes: &[u8], set: &Set, bits: &mut Vec<u8>, zeros: &mut [u8], ones: &mut [u8]) -> usize {
    let table = cast([*set; 2]);
    let powers = _mm512_set1_epi64(0x8040_2010_0804_0201_u64 as i64);
    partition_by(bytes, bits, zeros, ones, |block, zeros, ones| {
        let block = cast(*block);
        // Each lookup takes six bits of its index, and its table repeats so that the higher ones do not count.
        let entries = _mm512_permutexvar_epi8(_mm512_srli_epi16::<3>(block), table);
        let mask = _mm512_test_epi8_mask(entries, _mm512_permutexvar_epi8(block, powers));
        *zeros = cast(_mm512_maskz_compress_epi8(!mask, block));
        *ones = cast(_mm512_maskz_compress_epi8(mask, block));
        mask
    })
}

#[target_feature(enable = "avx512vbmi,avx512vbmi2,popcnt")]
pub fn merge(bits: &[u8], zeros: &[u8], ones: &[u8], out: &mut [u8]) {
    merge_by(bits, zeros, ones, out, |mask, zeros, ones| {
        let block = _mm512_maskz_expand_epi8(!mask, cast(*zeros));
        cast(_mm512_mask_expand_epi8(block, mask, cast(*ones)))
    })
}
