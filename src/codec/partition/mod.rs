//! The two steps of the code tree: partitioning bytes by a set, and merging the parts again.
//!
//! Each has a form for AVX-512, one for AVX2 and a portable one, which all give the same results.
//!
//! The partition is stable: each part keeps its bytes in order, so one bit a byte is enough to undo it. Whole steps are
//! read and written, so whatever lies beyond the end of a part or of the output is garbage.

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;

use multiversion::multiversion;
use multiversion::target::match_target;

/// Bytes are moved this many at a time, so every buffer that is written, or merged from, needs as many to spare.
pub const STEP: usize = 64;

/// Bit `byte % 8` of entry `byte / 8` says whether a byte is in the set.
pub type Set = [u8; 32];

#[derive(Clone, Copy, PartialEq)]
pub enum Form {
    Avx512,
    Avx2,
    Portable,
}

/// The one that this processor runs.
#[multiversion(targets("x86_64+avx512vbmi+avx512vbmi2+popcnt", "x86_64+avx2+popcnt"))]
pub fn form() -> Form {
    match_target! {
        "x86_64+avx512vbmi2" => Form::Avx512,
        "x86_64+avx2" => Form::Avx2,
        _ => Form::Portable,
    }
}

/// Appends one bit for each byte, set if it is in `set`, and copies it to `ones` or `zeros` accordingly. Returns how
/// many were set.
///
/// Either part may get every byte, so `zeros` and `ones` must each be a [`STEP`] longer than `bytes`.
#[multiversion(targets("x86_64+avx512vbmi+avx512vbmi2+popcnt"))]
pub fn partition(bytes: &[u8], set: &Set, bits: &mut Vec<u8>, zeros: &mut [u8], ones: &mut [u8]) -> usize {
    match_target! {
        "x86_64+avx512vbmi2" => avx512::partition(bytes, set, bits, zeros, ones),
        _ => partition_narrowly(bytes, set, bits, zeros, ones),
    }
}

/// Undoes [`partition`]. `zeros`, `ones` and `out` must each be a [`STEP`] longer than their contents.
#[multiversion(targets("x86_64+avx512vbmi+avx512vbmi2+popcnt"))]
pub fn merge(bits: &[u8], zeros: &[u8], ones: &[u8], out: &mut [u8]) {
    match_target! {
        "x86_64+avx512vbmi2" => avx512::merge(bits, zeros, ones, out),
        _ => merge_narrowly(bits, zeros, ones, out),
    }
}

#[multiversion(targets("x86_64+avx512vpopcntdq", "x86_64+popcnt"))]
pub fn count_ones(bits: &[u8]) -> usize {
    let (words, last) = padded(bits);
    let count = |word: &[u8; 8]| u64::from_le_bytes(*word).count_ones() as usize;
    words.iter().map(count).sum::<usize>() + last.as_ref().map_or(0, count)
}

/// Without AVX-512. This and the next are apart so that a processor which has it can test them.
#[multiversion(targets("x86_64+avx2+popcnt"))]
fn partition_narrowly(bytes: &[u8], set: &Set, bits: &mut Vec<u8>, zeros: &mut [u8], ones: &mut [u8]) -> usize {
    match_target! {
        "x86_64+avx2" => avx2::partition(bytes, set, bits, zeros, ones),
        _ => partition_portably(bytes, set, bits, zeros, ones),
    }
}

#[multiversion(targets("x86_64+avx2+popcnt"))]
fn merge_narrowly(bits: &[u8], zeros: &[u8], ones: &[u8], out: &mut [u8]) {
    match_target! {
        "x86_64+avx2" => avx2::merge(bits, zeros, ones, out),
        _ => merge_portably(bits, zeros, ones, out),
    }
}

fn partition_portably(bytes: &[u8], set: &Set, bits: &mut Vec<u8>, zeros: &mut [u8], ones: &mut [u8]) -> usize {
    partition_by(bytes, bits, zeros, ones, |block, zeros, ones| {
        let mut mask = 0;
        let mut count = 0;
        for (index, &byte) in block.iter().enumerate() {
            let bit = set[usize::from(byte / 8)] >> (byte % 8) & 1;
            // Writing to both parts avoids a branch. Only the right one advances, so the other is overwritten.
            zeros[(index - count) % STEP] = byte;
            ones[count % STEP] = byte;
            mask |= u64::from(bit) << index;
            count += usize::from(bit);
        }
        mask
    })
}

fn merge_portably(bits: &[u8], zeros: &[u8], ones: &[u8], out: &mut [u8]) {
    merge_by(bits, zeros, ones, out, |mask, zeros, ones| {
        let mut count = 0;
        std::array::from_fn(|index| {
            let bit = mask >> index & 1;
            let zero = zeros[(index - count) % STEP];
            let one = ones[count % STEP];
            count += bit as usize;
            std::hint::select_unpredictable(bit == 1, one, zero)
        })
    });
}

type Block = [u8; STEP];

/// Whole arrays, and what is left over filled up with zeros.
#[inline(always)]
fn padded<const N: usize>(bytes: &[u8]) -> (&[[u8; N]], Option<[u8; N]>) {
    let (whole, rest) = bytes.as_chunks();
    let mut last = [0; N];
    last[..rest.len()].copy_from_slice(rest);
    (whole, (!rest.is_empty()).then_some(last))
}

#[inline(always)]
fn partition_by(
    bytes: &[u8],
    bits: &mut Vec<u8>,
    zeros: &mut [u8],
    ones: &mut [u8],
    step: impl Fn(&Block, &mut Block, &mut Block) -> u64,
) -> usize {
    let start = bits.len();
    let (blocks, last) = padded(bytes);
    let mut count = 0;
    bits.resize(start + 8 * bytes.len().div_ceil(STEP), 0);
    for (index, word) in bits[start..].as_chunks_mut().0.iter_mut().enumerate() {
        let (block, valid) = match blocks.get(index) {
            Some(block) => (block, u64::MAX),
            None => (last.as_ref().expect("there is a word for each block"), !(u64::MAX << (bytes.len() % STEP))),
        };
        // Of the bytes before this block, `count` went to `ones` and all the others to `zeros`.
        let slots = zeros[index * STEP - count..].first_chunk_mut().zip(ones[count..].first_chunk_mut());
        let (zeros, ones) = slots.expect("there is a step to spare");
        // Padding may be in the set, and must not be counted.
        let mask = step(block, zeros, ones) & valid;
        *word = mask.to_le_bytes();
        count += mask.count_ones() as usize;
    }
    bits.truncate(start + bytes.len().div_ceil(8));
    count
}

#[inline(always)]
fn merge_by(bits: &[u8], zeros: &[u8], ones: &[u8], out: &mut [u8], step: impl Fn(u64, &Block, &Block) -> Block) {
    let (words, last) = padded(bits);
    let mut count = 0;
    for (index, block) in out.as_chunks_mut().0[..bits.len().div_ceil(8)].iter_mut().enumerate() {
        let mask = u64::from_le_bytes(*words.get(index).or(last.as_ref()).expect("there is a word for each block"));
        let parts = zeros[index * STEP - count..].first_chunk().zip(ones[count..].first_chunk());
        let (zeros, ones) = parts.expect("there is a step to spare");
        *block = step(mask, zeros, ones);
        count += mask.count_ones() as usize;
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::testing::seeded;

    proptest! {
        #![proptest_config(seeded(200))]

        #[test]
        fn every_form_partitions_and_merges_as_defined(
            bytes in prop::collection::vec(any::<u8>(), 0..300),
            set in any::<Set>(),
        ) {
            let is_one = |byte: &u8| set[usize::from(byte / 8)] >> (byte % 8) & 1 == 1;
            let (expected_ones, expected_zeros): (Vec<u8>, Vec<u8>) = bytes.iter().copied().partition(is_one);
            let pack = |eight: &[u8]| eight.iter().rev().fold(0, |bits, byte| bits << 1 | u8::from(is_one(byte)));
            for form in 0..3 {
                let mut bits = Vec::new();
                let mut zeros = [0; 300 + STEP];
                let mut ones = [0; 300 + STEP];
                let mut out = [0; 300 + STEP];
                let forward = [partition, partition_narrowly, partition_portably][form];
                let back = [merge, merge_narrowly, merge_portably][form];
                let count = forward(&bytes, &set, &mut bits, &mut zeros, &mut ones);
                prop_assert_eq!(&bits, &bytes.chunks(8).map(pack).collect::<Vec<u8>>());
                prop_assert_eq!((&zeros[..bytes.len() - count], &ones[..count]), (&expected_zeros[..], &expected_ones[..]));
                prop_assert_eq!(count_ones(&bits), count);
                back(&bits, &zeros, &ones, &mut out);
                prop_assert_eq!(&out[..bytes.len()], &bytes);
            }
        }
    }
}
