//! The sparse delta codec: only the elements that differ from the base, as after a small update in 16 bits.
//!
//! A change is its gap from the last one, and its difference in the ordered integers of the [delta codec](super::delta).
//! The bit lengths of both are entropy-coded. Applying it touches no other element, so a long chain is cheap to read.
//! That is why the base's exponents are left out of it, although they would save a third.
//! It also lets deltas be combined without their base.
//!
//! Layout: the first three bytes of a [`Mapping`], a `u32` count, a section of the gaps' lengths, a section of the
//! differences' lengths, then bits from the least significant up, followed by eight bytes of padding. Each change has
//! the bits below its gap's leading one, those below its difference's, and a one if that is negative.

use std::io;

use super::delta::{Mapping, PADDING, top};
use super::invalid;
use super::planes::{read_section, sample, write_section};
use crate::tensor::Dtype;

/// With more than one element in this many changed, the delta codec is as small and as quick.
const ONE_IN: usize = 6;
/// Elements are compared one by one only within a stretch of this many bytes that differs.
const STRETCH: usize = 32;
/// With a difference of 32 bits, a change then fits in one read of a word at any bit.
const LONGEST_GAP: u8 = 24;

/// Whether a sample finds few enough changes.
pub fn suits(plain: &[u8], base: &[u8], element: Dtype) -> bool {
    let width = usize::from(Mapping::of(element).width);
    let plain = sample(plain, width);
    let base = sample(base, width);
    let changed = plain.chunks(width).zip(base.chunks(width)).filter(|(new, old)| new != old).count();
    changed * ONE_IN <= plain.len() / width
}

/// An element's index, and its difference from the base, which is not zero.
type Change = (u32, i32);

/// `plain` and `base` must be equally long, in whole elements, and no longer than a chunk.
pub fn encode(plain: &[u8], base: &[u8], element: Dtype, out: &mut Vec<u8>) -> io::Result<()> {
    let mapping = Mapping::of(element);
    let changes = match mapping.width {
        1 => changes_between::<1>(mapping, plain, base),
        2 => changes_between::<2>(mapping, plain, base),
        _ => changes_between::<4>(mapping, plain, base),
    };
    write(mapping, &changes, out)
}

/// Turns the base into the chunk. As with any delta, the wrong base just gives wrong bytes.
pub fn apply(encoded: &[u8], bytes: &mut [u8]) -> io::Result<()> {
    let (mapping, changes) = read(encoded, bytes.len())?;
    match mapping.width {
        1 => apply_as::<1>(mapping, &changes, bytes),
        2 => apply_as::<2>(mapping, &changes, bytes),
        _ => apply_as::<4>(mapping, &changes, bytes),
    }
    Ok(())
}

/// One delta that does what some do one after another, to a chunk of `len` bytes. Their differences just add up.
pub fn combine(deltas: &[&[u8]], len: usize, out: &mut Vec<u8>) -> io::Result<()> {
    let lists = deltas.iter().map(|delta| read(delta, len)).collect::<io::Result<Vec<_>>>()?;
    let mapping = lists.first().ok_or_else(invalid)?.0;
    if lists.iter().any(|(other, _)| *other != mapping) {
        return Err(invalid());
    }
    let mut changes = Vec::from_iter(lists.into_iter().flat_map(|(_, changes)| changes));
    changes.sort_by_key(|(index, _)| *index);
    let unused_bits = 32 - 8 * u32::from(mapping.width);
    let total = |same: &[Change]| {
        let sum = same.iter().fold(0_i32, |sum, (_, difference)| sum.wrapping_add(*difference));
        Some((same[0].0, sum << unused_bits >> unused_bits)).filter(|(_, difference)| *difference != 0)
    };
    write(mapping, &Vec::from_iter(changes.chunk_by(|a, b| a.0 == b.0).filter_map(total)), out)
}

fn changes_between<const WIDTH: usize>(mapping: Mapping, plain: &[u8], base: &[u8]) -> Vec<Change> {
    let mut changes = Vec::new();
    let mut compare = |start: usize, plain: &[u8], base: &[u8]| {
        let pairs = plain.as_chunks::<WIDTH>().0.iter().zip(base.as_chunks::<WIDTH>().0);
        for (index, (new, old)) in (start / WIDTH..).zip(pairs).filter(|(_, (new, old))| new != old) {
            changes.push((index as u32, mapping.difference::<WIDTH>(top(*new), top(*old))));
        }
    };
    let (stretches, rest) = plain.as_chunks::<STRETCH>();
    let (base_stretches, base_rest) = base.as_chunks::<STRETCH>();
    for (index, (new, old)) in stretches.iter().zip(base_stretches).enumerate() {
        if new != old {
            compare(index * STRETCH, new, old);
        }
    }
    compare(stretches.len() * STRETCH, rest, base_rest);
    changes
}

fn apply_as<const WIDTH: usize>(mapping: Mapping, changes: &[Change], bytes: &mut [u8]) {
    let elements = bytes.as_chunks_mut::<WIDTH>().0;
    for &(index, difference) in changes {
        elements[index as usize] = mapping.moved(elements[index as usize], difference);
    }
}

fn below(word: u64, length: u32) -> u64 {
    word & ((1 << length) - 1)
}

fn write(mapping: Mapping, changes: &[Change], out: &mut Vec<u8>) -> io::Result<()> {
    let mut gap_lengths = Vec::with_capacity(changes.len());
    let mut difference_lengths = Vec::with_capacity(changes.len());
    let mut bits = Vec::new();
    let mut pending = 0_u128;
    let mut filled = 0;
    let mut next = 0;
    for &(index, difference) in changes {
        let gap = index + 1 - next;
        next = index + 1;
        let gap_length = gap.ilog2();
        let difference_length = difference.unsigned_abs().ilog2();
        gap_lengths.push(gap_length as u8);
        difference_lengths.push(difference_length as u8);
        let low = below(difference.unsigned_abs().into(), difference_length);
        let signed = low | u64::from(difference < 0) << difference_length;
        pending |= u128::from(below(gap.into(), gap_length) | signed << gap_length) << filled;
        filled += gap_length + difference_length + 1;
        if filled >= 64 {
            bits.extend((pending as u64).to_le_bytes());
            pending >>= 64;
            filled -= 64;
        }
    }
    bits.extend(&pending.to_le_bytes()[..filled.div_ceil(8) as usize + PADDING]);

    out.extend([mapping.width, mapping.signed, mapping.shift]);
    out.extend((changes.len() as u32).to_le_bytes());
    write_section(&gap_lengths, out)?;
    write_section(&difference_lengths, out)?;
    out.extend_from_slice(&bits);
    Ok(())
}

/// The changes are in order, and lie within a chunk of `len` bytes.
fn read(encoded: &[u8], len: usize) -> io::Result<(Mapping, Vec<Change>)> {
    let &[width @ (1 | 2 | 4), signed @ (0 | 1), shift, ref rest @ ..] = encoded else { return Err(invalid()) };
    let elements = len / usize::from(width);
    let (count, mut bits) = rest.split_first_chunk().ok_or_else(invalid)?;
    let count = Some(u32::from_le_bytes(*count) as usize).filter(|count| *count <= elements).ok_or_else(invalid)?;
    let mut scratch = vec![0; 2 * count];
    let (for_gaps, for_differences) = scratch.split_at_mut(count);
    let gap_lengths = read_section(&mut bits, for_gaps)?;
    let difference_lengths = read_section(&mut bits, for_differences)?;

    let mut changes = Vec::with_capacity(count);
    let mut position = 0;
    let mut next = 0;
    for (&gap_length, &difference_length) in gap_lengths.iter().zip(difference_lengths) {
        let word = bits.get(position / 8..).and_then(<[u8]>::first_chunk);
        let Some(word) = word.filter(|_| gap_length <= LONGEST_GAP && difference_length < 32) else {
            return Err(invalid());
        };
        let word = u64::from_le_bytes(*word) >> (position % 8);
        position += usize::from(gap_length + difference_length + 1);
        next += (1 << gap_length | below(word, gap_length.into())) as usize;
        let signed = word >> gap_length;
        let magnitude = (1 << difference_length | below(signed, difference_length.into())) as i32;
        let sign = -((signed >> difference_length & 1) as i32);
        changes.push(((next - 1) as u32, (magnitude ^ sign).wrapping_sub(sign)));
    }
    if next <= elements { Ok((Mapping { width, signed, shift, mask: 0 }, changes)) } else { Err(invalid()) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_layout_is_as_documented() {
        let base = [0x3f80_u16, 0, 0, 0, 0, 0xbf80].map(u16::to_le_bytes).concat();
        let plain = [0x3f81_u16, 0, 0, 0, 0, 0xbf86].map(u16::to_le_bytes).concat();
        // Gaps of 1 and 5, with differences of 1 and -6.
        let sections = [2, 0, 0, 0, 0, 2, 2, 0, 0, 0, 0, 2];
        let expected = [&[2, 1, 7, 2, 0, 0, 0][..], &sections, &[0b11_0010], &[0; PADDING]].concat();
        let mut encoded = Vec::new();
        encode(&plain, &base, Dtype::BF16, &mut encoded).unwrap();
        assert_eq!(encoded, expected);
        let mut bytes = base;
        apply(&expected, &mut bytes).unwrap();
        assert_eq!(bytes, plain);
    }
}
