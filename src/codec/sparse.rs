//! The sparse delta codec: only the elements that differ from the base, as after a small update in 16 bits.
//!
//! A change is its gap from the last one, and its difference in the ordered integers of the [delta codec](super::delta).
//! The bit lengths of both are entropy-coded. Applying it touches no other element, so a long chain is cheap to read.
//! That is why the base's exponents are left out of it, although they would save a third.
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

/// `plain` and `base` must be equally long, in whole elements, and no longer than a chunk.
pub fn encode(plain: &[u8], base: &[u8], element: Dtype, out: &mut Vec<u8>) -> io::Result<()> {
    let mapping = Mapping::of(element);
    let changes = match mapping.width {
        1 => Changes::between::<1>(mapping, plain, base),
        2 => Changes::between::<2>(mapping, plain, base),
        _ => Changes::between::<4>(mapping, plain, base),
    };
    out.extend([mapping.width, mapping.signed, mapping.shift]);
    out.extend((changes.gap_lengths.len() as u32).to_le_bytes());
    write_section(&changes.gap_lengths, out)?;
    write_section(&changes.difference_lengths, out)?;
    out.extend_from_slice(&changes.bits);
    out.extend([0; PADDING]);
    Ok(())
}

/// Turns the base into the chunk. As with any delta, the wrong base just gives wrong bytes.
pub fn apply(encoded: &[u8], bytes: &mut [u8]) -> io::Result<()> {
    let &[width @ (1 | 2 | 4), signed @ (0 | 1), shift, ref rest @ ..] = encoded else { return Err(invalid()) };
    let (count, mut bits) = rest.split_first_chunk().ok_or_else(invalid)?;
    let count = u32::from_le_bytes(*count) as usize;
    if count > bytes.len() / usize::from(width) {
        return Err(invalid());
    }
    let mut scratch = vec![0; 2 * count];
    let (for_gaps, for_differences) = scratch.split_at_mut(count);
    let gap_lengths = read_section(&mut bits, for_gaps)?;
    let difference_lengths = read_section(&mut bits, for_differences)?;
    let lengths = gap_lengths.iter().copied().zip(difference_lengths.iter().copied());
    let mapping = Mapping { width, signed, shift, mask: 0 };
    let applied = match width {
        1 => apply_as::<1>(mapping, lengths, bits, bytes),
        2 => apply_as::<2>(mapping, lengths, bits, bytes),
        _ => apply_as::<4>(mapping, lengths, bits, bytes),
    };
    applied.ok_or_else(invalid)
}

#[derive(Default)]
struct Changes {
    gap_lengths: Vec<u8>,
    difference_lengths: Vec<u8>,
    bits: Vec<u8>,
    bit_count: usize,
}

impl Changes {
    fn between<const WIDTH: usize>(mapping: Mapping, plain: &[u8], base: &[u8]) -> Self {
        let mut changes = Self::default();
        let mut next = 0;
        let mut compare = |start: usize, plain: &[u8], base: &[u8]| {
            let pairs = plain.as_chunks::<WIDTH>().0.iter().zip(base.as_chunks::<WIDTH>().0);
            for (index, (new, old)) in (start / WIDTH..).zip(pairs).filter(|(_, (new, old))| new != old) {
                changes.push((index + 1 - next) as u32, mapping.difference::<WIDTH>(top(*new), top(*old)));
                next = index + 1;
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
        changes.bits.truncate(changes.bit_count.div_ceil(8));
        changes
    }

    /// Neither may be zero.
    fn push(&mut self, gap: u32, difference: i32) {
        let magnitude = difference.unsigned_abs();
        let gap_length = gap.ilog2();
        let difference_length = magnitude.ilog2();
        self.gap_lengths.push(gap_length as u8);
        self.difference_lengths.push(difference_length as u8);
        let signed = below(magnitude.into(), difference_length) | u64::from(difference < 0) << difference_length;
        let word = below(gap.into(), gap_length) | signed << gap_length;

        let start = self.bit_count / 8;
        let started = self.bits.get(start).copied().unwrap_or(0);
        self.bits.truncate(start);
        self.bits.extend((u64::from(started) | word << (self.bit_count % 8)).to_le_bytes());
        self.bit_count += (gap_length + difference_length + 1) as usize;
    }
}

fn below(word: u64, length: u32) -> u64 {
    word & ((1 << length) - 1)
}

fn apply_as<const WIDTH: usize>(
    mapping: Mapping,
    lengths: impl Iterator<Item = (u8, u8)>,
    bits: &[u8],
    bytes: &mut [u8],
) -> Option<()> {
    let elements = bytes.as_chunks_mut::<WIDTH>().0;
    let mut position = 0;
    let mut next = 0;
    for (gap_length, difference_length) in lengths {
        if gap_length > LONGEST_GAP || difference_length > 31 {
            return None;
        }
        let word = u64::from_le_bytes(*bits.get(position / 8..)?.first_chunk()?) >> (position % 8);
        position += usize::from(gap_length + difference_length + 1);
        next += (1 << gap_length | below(word, gap_length.into())) as usize;
        let signed = word >> gap_length;
        let magnitude = (1 << difference_length | below(signed, difference_length.into())) as i32;
        let sign = -((signed >> difference_length & 1) as i32);
        let element = elements.get_mut(next - 1)?;
        *element = mapping.moved(*element, (magnitude ^ sign).wrapping_sub(sign));
    }
    Some(())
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
