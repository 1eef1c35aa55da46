//! The byte-plane codec. Floats are rotated left by one bit, so that the exponent fills the top byte; then the same
//! byte of every element forms a plane, and only the planes that gain are entropy-coded.
//!
//! Layout: element width, rotation, then for each plane from the lowest a *section*: a `u32` length and that many
//! bytes. A section as long as its contents is raw, and a shorter one is a zstd frame.

use std::cell::RefCell;
use std::io::{self, Cursor};

use multiversion::multiversion;
use zstd::bulk::{Compressor, Decompressor};
use zstd::zstd_safe::{CParameter, ParamSwitch};

use super::codec::invalid;
use crate::tensor::Dtype;

#[derive(Clone, Copy)]
pub enum Effort {
    /// Huffman coding alone: for bytes that are skewed but do not repeat.
    Huffman,
    /// With matching: for runs and patterns, which Huffman cannot take below one bit a byte.
    Matching,
    General,
}

thread_local! {
    static COMPRESSORS: RefCell<[Option<Compressor<'static>>; 3]> = const { RefCell::new([None, None, None]) };
    static DECOMPRESSOR: RefCell<Decompressor<'static>> = RefCell::default();
    static PLANES: RefCell<Vec<u8>> = const { RefCell::new(Vec::new()) };
}

pub fn compress(bytes: &[u8], effort: Effort, out: &mut Vec<u8>) -> io::Result<()> {
    COMPRESSORS.with_borrow_mut(|compressors| {
        let compressor = match &mut compressors[effort as usize] {
            Some(compressor) => compressor,
            empty => {
                let mut compressor = Compressor::new([-1000, 1, 3][effort as usize])?;
                compressor.set_parameter(CParameter::LiteralCompressionMode(ParamSwitch::Enable))?;
                empty.insert(compressor)
            }
        };
        out.reserve(zstd::zstd_safe::compress_bound(bytes.len()));
        let end = out.len() as u64;
        let mut cursor = Cursor::new(out);
        cursor.set_position(end);
        compressor.compress_to_buffer(bytes, &mut cursor).map(drop)
    })
}

pub fn decompress(frame: &[u8], out: &mut [u8]) -> io::Result<()> {
    let len = DECOMPRESSOR.with_borrow_mut(|decompressor| decompressor.decompress_to_buffer(frame, out))?;
    if len == out.len() { Ok(()) } else { Err(invalid()) }
}

/// Bits per symbol in a histogram.
pub fn entropy(counts: &[u32]) -> f64 {
    let total = f64::from(counts.iter().sum::<u32>().max(1));
    counts.iter().filter(|&&count| count > 0).map(|&count| f64::from(count) / total).map(|p| -p * p.log2()).sum()
}

/// An odd step that takes a few thousand samples, and so does not fall into step with a tensor's rows.
pub fn sample_step(count: usize) -> usize {
    (count / 4096) | 1
}

/// Appends a section, coded as a sample of its bytes suggests.
pub fn write_section(bytes: &[u8], out: &mut Vec<u8>) -> io::Result<()> {
    let mut counts = [0; 256];
    bytes.iter().step_by(sample_step(bytes.len())).for_each(|&byte| counts[usize::from(byte)] += 1);
    let start = out.len() + 4;
    out.extend([0; 4]);
    match entropy(&counts) {
        _ if bytes.len() < 32 => {}
        ..1.5 => compress(bytes, Effort::Matching, out)?,
        ..7.75 => compress(bytes, Effort::Huffman, out)?,
        _ => {}
    }
    if out.len() == start || out.len() - start >= bytes.len() {
        out.truncate(start);
        out.extend_from_slice(bytes);
    }
    let len = (out.len() - start) as u32;
    out[start - 4..start].copy_from_slice(&len.to_le_bytes());
    Ok(())
}

/// The next section's contents, which are as long as `room` and are put there only if they must be decompressed.
pub fn read_section<'a>(input: &mut &'a [u8], room: &'a mut [u8]) -> io::Result<&'a [u8]> {
    let (len, rest) = input.split_first_chunk().ok_or_else(invalid)?;
    let (section, rest) = rest.split_at_checked(u32::from_le_bytes(*len) as usize).ok_or_else(invalid)?;
    *input = rest;
    if section.len() == room.len() {
        return Ok(section);
    }
    decompress(section, room)?;
    Ok(room)
}

/// About how many bytes [`encode`] would give, from a sample.
pub fn estimate(plain: &[u8], element: Dtype) -> f64 {
    let width = element.size() as usize;
    let count = plain.len() / width;
    let sample: Vec<u8> = plain.chunks_exact(width).step_by(sample_step(count)).flatten().copied().collect();
    let mut planes = vec![0; sample.len()];
    split(&sample, width, element.is_float().into(), &mut planes);
    let bits = planes.chunks((sample.len() / width).max(1)).map(|plane| {
        let mut counts = [0; 256];
        plane.iter().for_each(|&byte| counts[usize::from(byte)] += 1);
        Some(entropy(&counts)).filter(|&bits| bits < 7.75).unwrap_or(8.0)
    });
    bits.sum::<f64>() / 8.0 * count as f64
}

pub fn encode(plain: &[u8], element: Dtype, out: &mut Vec<u8>) -> io::Result<()> {
    let (width, rotation) = (element.size() as usize, u8::from(element.is_float()));
    out.extend([width as u8, rotation]);
    PLANES.with_borrow_mut(|planes| {
        planes.resize(plain.len(), 0);
        split(plain, width, rotation.into(), planes);
        planes.chunks(plain.len() / width).try_for_each(|plane| write_section(plane, out))
    })
}

pub fn decode(encoded: &[u8], plain: &mut [u8]) -> io::Result<()> {
    let [width @ (1 | 2 | 4 | 8), rotation @ (0 | 1), rest @ ..] = encoded else { return Err(invalid()) };
    let width = usize::from(*width);
    if plain.is_empty() || !plain.len().is_multiple_of(width) {
        return Err(invalid());
    }
    PLANES.with_borrow_mut(|room| {
        room.resize(plain.len(), 0);
        let mut rest = rest;
        let planes = room.chunks_mut(plain.len() / width).map(|room| read_section(&mut rest, room));
        merge(&planes.collect::<io::Result<Vec<_>>>()?, (*rotation).into(), plain);
        Ok(())
    })
}

#[multiversion(targets("x86_64+avx512f+avx512bw+avx512dq+avx512vl", "x86_64+avx2"))]
fn split(plain: &[u8], width: usize, rotation: u32, planes: &mut [u8]) {
    let count = plain.len() / width;
    for (index, plane) in planes.chunks_mut(count.max(1)).enumerate() {
        let shift = 8 * index as u32;
        match width {
            2 => pick(plain, plane, |bytes| (u16::from_le_bytes(bytes).rotate_left(rotation) >> shift) as u8),
            4 => pick(plain, plane, |bytes| (u32::from_le_bytes(bytes).rotate_left(rotation) >> shift) as u8),
            8 => pick(plain, plane, |bytes| (u64::from_le_bytes(bytes).rotate_left(rotation) >> shift) as u8),
            _ => plane.copy_from_slice(plain),
        }
    }
}

#[inline(always)]
fn pick<const WIDTH: usize>(plain: &[u8], plane: &mut [u8], byte: impl Fn([u8; WIDTH]) -> u8) {
    for (slot, element) in plane.iter_mut().zip(plain.as_chunks().0) {
        *slot = byte(*element);
    }
}

#[multiversion(targets("x86_64+avx512f+avx512bw+avx512dq+avx512vl", "x86_64+avx2"))]
fn merge(planes: &[&[u8]], rotation: u32, plain: &mut [u8]) {
    match *planes {
        [only] => plain.copy_from_slice(only),
        [a, b] => {
            for ((slot, &a), &b) in plain.as_chunks_mut().0.iter_mut().zip(a).zip(b) {
                *slot = (u16::from(a) | u16::from(b) << 8).rotate_right(rotation).to_le_bytes();
            }
        }
        [a, b, c, d] => {
            for ((((slot, &a), &b), &c), &d) in plain.as_chunks_mut().0.iter_mut().zip(a).zip(b).zip(c).zip(d) {
                let element = u32::from(a) | u32::from(b) << 8 | u32::from(c) << 16 | u32::from(d) << 24;
                *slot = element.rotate_right(rotation).to_le_bytes();
            }
        }
        _ => {
            for (index, slot) in plain.as_chunks_mut().0.iter_mut().enumerate() {
                let element = u64::from_le_bytes(std::array::from_fn(|plane| planes[plane][index]));
                *slot = element.rotate_right(rotation).to_le_bytes();
            }
        }
    }
}
