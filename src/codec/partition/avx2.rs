//! The steps with AVX2, which cannot pack or spread bytes by a mask. Each byte of the mask looks a shuffle up instead.

use std::arch::x86_64::*;
use std::array::from_fn;
use std::sync::LazyLock;

use bytemuck::cast;

use super::{Block, Set, merge_by, partition_by};

/// A shuffle for each byte of a mask.
type Shuffles = [__m128i; 256];

/// Takes those of eight bytes whose bit is zero to the lower half, and the others to the upper.
static PACK: LazyLock<Shuffles> = LazyLock::new(|| {
    from_fn(|mask| {
        let mut halves = [[0u8; 8]; 2];
        for index in 0..8 {
            halves[mask >> index & 1][rank(mask, index) as usize] = index;
        }
        cast(halves)
    })
});

/// The parts of a spread for the lower and the upper byte of a mask of sixteen bits, which add up to the whole.
///
/// Where the bit is one, a spread has the byte's rank among the ones. Elsewhere it has the complement of its rank among
/// the zeros, which is negative, and so makes a shuffle give zero. Each one in the lower byte raises both by one.
static SPREAD: LazyLock<[Shuffles; 2]> = LazyLock::new(|| {
    let spread = |mask: usize| -> [u8; 16] {
        from_fn(|index| if mask >> index & 1 == 1 { rank(mask, index as u8) } else { !rank(mask, index as u8) })
    };
    let lower = from_fn(|mask| cast(spread(mask)));
    let without_ones = spread(0);
    let upper = from_fn(|mask| {
        let whole = spread(mask << 8);
        cast::<[u8; 16], _>(from_fn(|index| whole[index].wrapping_sub(without_ones[index])))
    });
    [lower, upper]
});

/// How many of the bits below one equal it.
fn rank(mask: usize, index: u8) -> u8 {
    (0..index).filter(|below| mask >> below & 1 == mask >> index & 1).count() as u8
}

#[target_feature(enable = "avx2,popcnt")]
pub fn partition(bytes: &[u8], set: &Set, bits: &mut Vec<u8>, zeros: &mut [u8], ones: &mut [u8]) -> usize {
    let pack = &*PACK;
    let [low_set, high_set] = cast::<_, [__m128i; 2]>(*set).map(|half| _mm256_broadcastsi128_si256(half));
    let powers = _mm256_set1_epi64x(0x8040_2010_0804_0201_u64 as i64);
    let nibble = _mm256_set1_epi8(15);
    let members = |half: __m256i| {
        let entry = _mm256_and_si256(_mm256_srli_epi16::<3>(half), nibble);
        let entries =
            _mm256_blendv_epi8(_mm256_shuffle_epi8(low_set, entry), _mm256_shuffle_epi8(high_set, entry), half);
        let bit = _mm256_shuffle_epi8(powers, _mm256_and_si256(half, nibble));
        _mm256_movemask_epi8(_mm256_cmpeq_epi8(_mm256_and_si256(entries, bit), bit))
    };
    partition_by(bytes, bits, zeros, ones, |block: &Block, zeros, ones| {
        let [first, second] = cast(*block);
        let mask: u64 = cast([members(first), members(second)]);
        let mut count = 0;
        for (index, (eight, bits)) in block.as_chunks().0.iter().zip(mask.to_le_bytes()).enumerate() {
            let packed = _mm_shuffle_epi8(_mm_cvtsi64_si128(i64::from_le_bytes(*eight)), pack[usize::from(bits)]);
            let [lower, upper]: [[u8; 8]; 2] = cast(packed);
            zeros[8 * index - count..][..8].copy_from_slice(&lower);
            ones[count..][..8].copy_from_slice(&upper);
            count += bits.count_ones() as usize;
        }
        mask
    })
}

#[target_feature(enable = "avx2,popcnt")]
pub fn merge(bits: &[u8], zeros: &[u8], ones: &[u8], out: &mut [u8]) {
    let [lower, upper] = &*SPREAD;
    let sixteen = |bytes: &[u8]| bytemuck::pod_read_unaligned(&bytes[..16]);
    merge_by(bits, zeros, ones, out, |mask, zeros, ones| {
        let mut merged = [_mm_setzero_si128(); 4];
        let mut count = 0;
        for (index, slot) in merged.iter_mut().enumerate() {
            let bits = (mask >> (16 * index)) as u16;
            let spread = _mm_add_epi8(lower[usize::from(bits & 255)], upper[usize::from(bits >> 8)]);
            let complement = _mm_xor_si128(spread, _mm_set1_epi8(-1));
            let of_zeros = _mm_shuffle_epi8(sixteen(&zeros[16 * index - count..]), complement);
            let of_ones = _mm_shuffle_epi8(sixteen(&ones[count..]), spread);
            *slot = _mm_or_si128(of_zeros, of_ones);
            count += bits.count_ones() as usize;
        }
        cast(merged)
    })
}
