//! The delta codec: a chunk as its difference from the same chunk of the parent.
//!
//! Both are mapped to integers that keep the order of the values, subtracted, and zigzagged. The bit length of each
//! result is entropy-coded, and the bits below its leading one are stored as they are. A training step moves weights
//! by amounts that hardly depend on their size, so that length falls by one for each step up in the base's exponent;
//! adding the exponent to it takes that out, and gains most of what a context model would at the speed of Huffman.
//!
//! Layout: the four bytes of a [`Mapping`], a section of symbols, then the low bits from the least significant up,
//! followed by eight bytes of padding.
//!
//! Only wrapping integer arithmetic is used, so every bit pattern comes back, NaNs included. A mapping that suits the
//! data badly costs space and nothing else.

use std::cell::RefCell;
use std::io;

use multiversion::multiversion;

use super::invalid;
use super::planes::{read_section, sample, sampled_entropy, write_section};
use crate::tensor::Dtype;

const RUN: usize = 2048;
/// Bits are read and written eight bytes at a time, so that many must follow the position of the last.
pub const PADDING: usize = 8;

thread_local! {
    static SYMBOLS: RefCell<Vec<u8>> = const { RefCell::new(Vec::new()) };
    static BITS: RefCell<Vec<u8>> = const { RefCell::new(Vec::new()) };
}

#[derive(Clone, Copy, PartialEq)]
pub struct Mapping {
    /// Bytes per element: 1, 2 or 4.
    pub width: u8,
    /// 1 if the top bit is a sign beside a magnitude, as in floats.
    pub signed: u8,
    /// Where the base's exponent is. A mask of zero leaves it out of the symbol.
    pub shift: u8,
    pub mask: u8,
}

impl Mapping {
    pub fn of(element: Dtype) -> Self {
        let (signed, shift, mask) = match element {
            Dtype::F32 => (1, 23, 0xff),
            Dtype::BF16 => (1, 7, 0xff),
            Dtype::F16 => (1, 10, 0x1f),
            Dtype::F8E4M3 | Dtype::F8E4M3Fnuz => (1, 3, 0x0f),
            Dtype::F8E5M2 | Dtype::F8E5M2Fnuz => (1, 2, 0x1f),
            // Eight-byte elements count as pairs of integers.
            _ => (0, 0, 0),
        };
        Self { width: element.size().min(4) as u8, signed, shift, mask }
    }

    /// Its own inverse. The value is in the top bits of the word, and only those are changed.
    #[inline(always)]
    fn ordered<const WIDTH: usize>(self, top: u32) -> u32 {
        let magnitude = (u32::MAX >> 1) & (u32::MAX << (32 - 8 * WIDTH)) & u32::from(self.signed).wrapping_neg();
        top ^ (magnitude & (top as i32 >> 31) as u32)
    }

    /// How many values lie between two elements, which are in the top bits of their words.
    #[inline(always)]
    pub fn difference<const WIDTH: usize>(self, new: u32, old: u32) -> i32 {
        self.ordered::<WIDTH>(new).wrapping_sub(self.ordered::<WIDTH>(old)) as i32 >> (32 - 8 * WIDTH)
    }

    /// Undoes [`difference`](Self::difference).
    #[inline(always)]
    pub fn moved<const WIDTH: usize>(self, old: [u8; WIDTH], difference: i32) -> [u8; WIDTH] {
        let ordered = self.ordered::<WIDTH>(top(old)).wrapping_add((difference as u32) << (32 - 8 * WIDTH));
        let bytes = (self.ordered::<WIDTH>(ordered) >> (32 - 8 * WIDTH)).to_le_bytes();
        *bytes.first_chunk().expect("an element has at most four bytes")
    }

    #[inline(always)]
    fn exponent<const WIDTH: usize>(self, top: u32) -> u8 {
        (top >> (32 - 8 * WIDTH) >> (self.shift & 31)) as u8 & self.mask
    }
}

/// An element in the top bits of a word, where its sign is the word's and its arithmetic wraps at any width.
#[inline(always)]
pub fn top<const WIDTH: usize>(bytes: [u8; WIDTH]) -> u32 {
    let word = match WIDTH {
        1 => bytes[0].into(),
        2 => u16::from_le_bytes([bytes[0], bytes[1]]).into(),
        _ => u32::from_le_bytes([bytes[0], bytes[1], bytes[2], bytes[3]]),
    };
    word << (32 - 8 * WIDTH)
}

/// The element types whose deltas, sparse or not, start as this one does.
pub fn elements(delta: &[u8]) -> impl Iterator<Item = Dtype> {
    Dtype::ALL.iter().copied().filter(|&dtype| {
        let Mapping { width, signed, shift, .. } = Mapping::of(dtype);
        dtype == dtype.component() && delta.starts_with(&[width, signed, shift])
    })
}

/// Appends the delta and returns true, unless it would be over `budget` bytes.
///
/// `plain` and `base` must be equally long, in whole elements. After `false`, the caller must discard the output.
pub fn encode(plain: &[u8], base: &[u8], element: Dtype, budget: usize, out: &mut Vec<u8>) -> io::Result<bool> {
    let with_exponent = Mapping::of(element);
    let width = usize::from(with_exponent.width);
    let count = plain.len() / width;
    let plain_sample = sample(plain, width);
    let base_sample = sample(base, width);
    SYMBOLS.with_borrow_mut(|symbols| {
        BITS.with_borrow_mut(|bits| {
            // Weight decay alone moves a weight in proportion to its size, and then the exponent only adds noise.
            let costs = [with_exponent, Mapping { mask: 0, ..with_exponent }].map(|mapping| {
                let low_bytes = separate(mapping, &plain_sample, &base_sample, symbols, bits);
                let bytes_per_element = sampled_entropy(symbols) / 8.0 + low_bytes as f64 / symbols.len().max(1) as f64;
                (mapping, bytes_per_element * count as f64)
            });
            let (mapping, cost) = costs[usize::from(costs[1].1 < costs[0].1)];
            if cost > budget as f64 {
                return Ok(false);
            }
            let start = out.len();
            let low_bytes = separate(mapping, plain, base, symbols, bits);
            out.extend([mapping.width, mapping.signed, mapping.shift, mapping.mask]);
            write_section(symbols, out)?;
            out.extend_from_slice(&bits[..low_bytes]);
            out.extend([0; PADDING]);
            Ok(out.len() - start <= budget)
        })
    })
}

/// `base` must be as long as `plain`. Nothing here can tell that it is the wrong base: the result is just wrong bytes.
pub fn decode(encoded: &[u8], base: &[u8], plain: &mut [u8]) -> io::Result<()> {
    let &[width @ (1 | 2 | 4), signed @ (0 | 1), shift, mask, ref rest @ ..] = encoded else { return Err(invalid()) };
    if !plain.len().is_multiple_of(width.into()) {
        return Err(invalid());
    }
    SYMBOLS.with_borrow_mut(|scratch| {
        scratch.resize(plain.len() / usize::from(width), 0);
        let mut bits = rest;
        let symbols = read_section(&mut bits, scratch)?;
        combine(Mapping { width, signed, shift, mask }, symbols, bits, base, plain).ok_or_else(invalid)
    })
}

/// Fills `symbols` and `bits`, and returns how many bytes of `bits` are used.
#[multiversion(targets(
    "x86_64+avx512f+avx512bw+avx512dq+avx512vl+avx512cd+bmi1+bmi2+lzcnt",
    "x86_64+avx2+bmi1+bmi2+lzcnt"
))]
fn separate(mapping: Mapping, plain: &[u8], base: &[u8], symbols: &mut Vec<u8>, bits: &mut Vec<u8>) -> usize {
    symbols.resize(plain.len() / usize::from(mapping.width), 0);
    bits.resize(bits.len().max(plain.len() + 2 * PADDING), 0);
    match mapping.width {
        1 => separate_as::<1>(mapping, plain, base, symbols, bits),
        2 => separate_as::<2>(mapping, plain, base, symbols, bits),
        _ => separate_as::<4>(mapping, plain, base, symbols, bits),
    }
}

#[inline(always)]
fn separate_as<const WIDTH: usize>(
    mapping: Mapping,
    plain: &[u8],
    base: &[u8],
    symbols: &mut [u8],
    bits: &mut [u8],
) -> usize {
    let mut lows = [0u32; RUN];
    let mut lengths = [0u8; RUN];
    let mut pending = 0u64;
    let mut filled = 0u32;
    let mut position = 0;
    let runs = plain.as_chunks::<WIDTH>().0.chunks(RUN).zip(base.as_chunks::<WIDTH>().0.chunks(RUN));
    for ((plain, base), symbols) in runs.zip(symbols.chunks_mut(RUN)) {
        for ((((new, old), symbol), low), length) in
            plain.iter().zip(base).zip(symbols).zip(&mut lows).zip(&mut lengths)
        {
            let old = top(*old);
            let difference = mapping.difference::<WIDTH>(top(*new), old);
            let zigzag = (difference << 1 ^ difference >> 31) as u32;
            let size = 32 - zigzag.leading_zeros();
            let below = size.saturating_sub(1);
            *symbol = (size as u8).wrapping_add(mapping.exponent::<WIDTH>(old));
            *low = zigzag & !(1 << below);
            *length = below as u8;
        }
        // Fewer than 8 bits are pending between elements and each adds at most 31, so they always fit in the word.
        for (&low, &length) in lows.iter().zip(&lengths).take(plain.len()) {
            pending |= u64::from(low) << filled;
            filled += u32::from(length);
            *bits[position..].first_chunk_mut().expect("there is room for padding") = pending.to_le_bytes();
            position += filled as usize / 8;
            pending >>= filled & 56;
            filled &= 7;
        }
    }
    position + usize::from(filled > 0)
}

#[multiversion(targets(
    "x86_64+avx512f+avx512bw+avx512dq+avx512vl+avx512cd+bmi1+bmi2+lzcnt",
    "x86_64+avx2+bmi1+bmi2+lzcnt"
))]
fn combine(mapping: Mapping, symbols: &[u8], bits: &[u8], base: &[u8], plain: &mut [u8]) -> Option<()> {
    match mapping.width {
        1 => combine_as::<1>(mapping, symbols, bits, base, plain),
        2 => combine_as::<2>(mapping, symbols, bits, base, plain),
        _ => combine_as::<4>(mapping, symbols, bits, base, plain),
    }
}

/// Only the middle loop is serial, and it does no more than find each element's bits.
#[inline(always)]
fn combine_as<const WIDTH: usize>(
    mapping: Mapping,
    symbols: &[u8],
    bits: &[u8],
    base: &[u8],
    plain: &mut [u8],
) -> Option<()> {
    let mut words = [0u32; RUN];
    let mut sizes = [0u8; RUN];
    let mut lengths = [0u8; RUN];
    let mut position = 0;
    let last = bits.len().checked_sub(PADDING)?;
    let runs = plain.as_chunks_mut::<WIDTH>().0.chunks_mut(RUN).zip(base.as_chunks::<WIDTH>().0.chunks(RUN));
    for ((plain, base), symbols) in runs.zip(symbols.chunks(RUN)) {
        for (((old, symbol), size), length) in base.iter().zip(symbols).zip(&mut sizes).zip(&mut lengths) {
            *size = symbol.wrapping_sub(mapping.exponent::<WIDTH>(top(*old)));
            *length = size.saturating_sub(1) & (8 * WIDTH as u8 - 1);
        }
        // The elements of four bytes have fewer than 32 low bits, so one read gives them all.
        let groups = words.chunks_exact_mut(4 / WIDTH).zip(lengths.chunks_exact(4 / WIDTH));
        for (words, lengths) in groups.take(plain.len().div_ceil(4 / WIDTH)) {
            let start = position / 8;
            if start > last {
                return None;
            }
            let mut pending = u64::from_le_bytes(*bits[start..].first_chunk()?) >> (position % 8);
            for (word, &length) in words.iter_mut().zip(lengths) {
                *word = pending as u32;
                pending >>= length;
                position += usize::from(length);
            }
        }
        for ((((new, old), word), size), length) in plain.iter_mut().zip(base).zip(&words).zip(&sizes).zip(&lengths) {
            let lead = 1u32 << (length & 31);
            let zigzag = if *size == 0 { 0 } else { lead | word & (lead - 1) };
            *new = mapping.moved(*old, (zigzag >> 1 ^ (zigzag & 1).wrapping_neg()) as i32);
        }
    }
    Some(())
}
