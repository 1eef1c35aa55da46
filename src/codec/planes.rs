//! The byte-plane codec. Floats are rotated left by one bit, so that the exponent fills the top byte; then the same
//! byte of every element forms a plane, and only the planes that gain are entropy-coded.
//!
//! Layout: element width, rotation, then for each plane from the lowest a *section*: a `u32` length and that many
//! bytes. A section as long as its contents is raw, and a shorter one is a zstd frame or a code tree.
//!
//! Length is all that marks a raw section, so a coded one must be strictly shorter than its contents. How a section is
//! coded depends on a sample and on the processor: equal chunks need not give equal encodings.

use std::cell::RefCell;
use std::io::{self, Cursor};
use std::sync::LazyLock;

use multiversion::multiversion;
use zstd::bulk::{Compressor, Decompressor};
use zstd::zstd_safe::{CParameter, ParamSwitch};

use super::partition::{self, Form};
use super::{code_tree, invalid};
use crate::tensor::Dtype;

/// Bytes with this many bits of entropy are not worth coding: it would save about 3% of them, and slow every read. An
/// average's mantissas have a little more, since its ties round to even.
const RAW_FROM: f64 = 7.65;
/// Below this many bytes, a code tree gains nothing in speed and its description costs more than zstd's.
const TREE_FROM: usize = 16 << 10;
const TILE: usize = 8 << 10;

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
fn entropy(counts: &[u32]) -> f64 {
    // Most counts are small, and logarithms would be most of the work on a small chunk.
    static SMALL: LazyLock<[f64; 64]> = LazyLock::new(|| std::array::from_fn(|count| weighted(count as u32)));
    fn weighted(count: u32) -> f64 {
        f64::from(count) * f64::from(count.max(1)).log2()
    }
    let total = counts.iter().sum::<u32>().max(1);
    let small = &*SMALL;
    let each = counts.iter().map(|&count| small.get(count as usize).copied().unwrap_or_else(|| weighted(count)));
    (weighted(total) - each.sum::<f64>()) / f64::from(total)
}

/// An odd step that takes a few thousand samples, and so does not fall into step with a tensor's rows.
fn sample_step(count: usize) -> usize {
    (count / 4096) | 1
}

/// The elements at every such step.
pub fn sample(plain: &[u8], width: usize) -> Vec<u8> {
    fn every<const WIDTH: usize>(plain: &[u8]) -> Vec<u8> {
        let elements = plain.as_chunks::<WIDTH>().0;
        elements.iter().step_by(sample_step(elements.len())).copied().collect::<Vec<_>>().into_flattened()
    }
    match width {
        2 => every::<2>(plain),
        4 => every::<4>(plain),
        8 => every::<8>(plain),
        _ => every::<1>(plain),
    }
}

fn sampled_counts(bytes: &[u8]) -> [u32; 256] {
    let mut counts = [0; 256];
    bytes.iter().step_by(sample_step(bytes.len())).for_each(|&byte| counts[usize::from(byte)] += 1);
    counts
}

pub fn sampled_entropy(bytes: &[u8]) -> f64 {
    entropy(&sampled_counts(bytes))
}

/// Whether a sample finds one byte many times in a row, as in an optimizer's rows for unused tokens. zstd codes those
/// in less than a bit each.
fn has_runs(bytes: &[u8]) -> bool {
    let windows = bytes.as_chunks::<64>().0;
    windows.iter().step_by((windows.len() / 256) | 1).any(|window| *window == [window[0]; 64])
}

/// A code tree takes a pass for each bit. Below this many bits of entropy, this processor makes one faster than zstd's
/// frame, and reads it faster.
fn tree_below() -> f64 {
    match partition::form() {
        Form::Avx512 => 6.5,
        Form::Avx2 => 4.5,
        Form::Portable => 0.0,
    }
}

/// A frame that is shorter than the bytes, if a sample of them promises one.
fn try_compress(bytes: &[u8]) -> io::Result<Option<Vec<u8>>> {
    let counts = sampled_counts(bytes);
    let mut frame = Vec::new();
    match entropy(&counts) {
        _ if bytes.len() < 32 => return Ok(None),
        ..1.5 => compress(bytes, Effort::Matching, &mut frame)?,
        bits if bits < tree_below() && bytes.len() >= TREE_FROM && !has_runs(bytes) => {
            code_tree::encode(bytes, &counts, &mut frame)
        }
        ..RAW_FROM => compress(bytes, Effort::Huffman, &mut frame)?,
        _ => return Ok(None),
    }
    Ok(Some(frame).filter(|frame| frame.len() < bytes.len()))
}

pub fn write_section(bytes: &[u8], out: &mut Vec<u8>) -> io::Result<()> {
    let frame = try_compress(bytes)?;
    let section = frame.as_deref().unwrap_or(bytes);
    out.extend((section.len() as u32).to_le_bytes());
    out.extend_from_slice(section);
    Ok(())
}

fn take_section<'a>(input: &mut &'a [u8]) -> Option<&'a [u8]> {
    let (len, rest) = input.split_first_chunk()?;
    *input = rest;
    input.split_off(..u32::from_le_bytes(*len) as usize)
}

/// Whether any plane of a chunk of `len` bytes is coded as a code tree.
pub fn has_code_tree(encoded: &[u8], len: usize) -> bool {
    let &[width @ 1..=8, _, ref rest @ ..] = encoded else { return false };
    let mut rest = rest;
    let sections = std::iter::from_fn(|| take_section(&mut rest)).take(width.into());
    sections.filter(|section| section.len() != len / usize::from(width)).any(code_tree::detect)
}

/// The next section's contents, which are as long as `scratch` and are put there only if they must be decompressed.
pub fn read_section<'a>(input: &mut &'a [u8], scratch: &'a mut [u8]) -> io::Result<&'a [u8]> {
    let section = take_section(input).ok_or_else(invalid)?;
    if section.len() == scratch.len() {
        return Ok(section);
    }
    if code_tree::detect(section) { code_tree::decode(section, scratch) } else { decompress(section, scratch) }?;
    Ok(scratch)
}

/// About how many bytes [`encode`] would give, from a sample.
pub fn estimate(plain: &[u8], element: Dtype) -> f64 {
    let width = element.size() as usize;
    let count = plain.len() / width;
    let sample = sample(plain, width);
    let sampled = (sample.len() / width).max(1);
    let mut planes = vec![0; sample.len()];
    split(&sample, element.is_float().into(), &mut planes.chunks_mut(sampled).collect::<Vec<_>>());
    let bits = planes.chunks(sampled).map(sampled_entropy).map(|bits| if bits < RAW_FROM { bits } else { 8.0 });
    bits.sum::<f64>() / 8.0 * count as f64
}

/// Each plane is split off where it would stand if all were raw. Usually only the last shrinks, and nothing moves.
///
/// No section grows, so writing one never reaches a plane that is still to be read. `plain` must be one or more whole
/// elements of at most eight bytes.
pub fn encode(plain: &[u8], element: Dtype, out: &mut Vec<u8>) -> io::Result<()> {
    let width = element.size() as usize;
    let rotation = u8::from(element.is_float());
    out.extend([width as u8, rotation]);
    let start = out.len();
    let count = plain.len() / width;
    out.resize(start + width * (4 + count), 0);
    let mut planes: Vec<&mut [u8]> = out[start..].chunks_mut(4 + count).map(|section| &mut section[4..]).collect();
    split(plain, rotation.into(), &mut planes);
    let mut end = start;
    for plane in (start + 4..).step_by(4 + count).take(width).map(|at| at..at + count) {
        let frame = try_compress(&out[plane.clone()])?;
        let len = frame.as_ref().map_or(count, Vec::len);
        match frame {
            Some(frame) => out[end + 4..][..len].copy_from_slice(&frame),
            None => out.copy_within(plane, end + 4),
        }
        out[end..][..4].copy_from_slice(&(len as u32).to_le_bytes());
        end += 4 + len;
    }
    out.truncate(end);
    Ok(())
}

pub fn decode(encoded: &[u8], plain: &mut [u8]) -> io::Result<()> {
    with_planes(encoded, plain.len(), |planes, rotation| merge(planes, rotation, plain))
}

/// Whether it decodes to these bytes. Each tile is compared while it is in the nearest cache, and none is kept.
pub fn decodes_to(encoded: &[u8], plain: &[u8]) -> io::Result<bool> {
    with_planes(encoded, plain.len(), |planes, rotation| {
        let mut decoded = [0; TILE];
        plain.chunks(TILE).enumerate().all(|(index, tile)| {
            let start = index * TILE / planes.len();
            let parts: Vec<&[u8]> = planes.iter().map(|plane| &plane[start..][..tile.len() / planes.len()]).collect();
            merge(&parts, rotation, &mut decoded[..tile.len()]);
            decoded[..tile.len()] == *tile
        })
    })
}

/// Gives `take` the planes of `len` plain bytes, and their rotation.
fn with_planes<T>(encoded: &[u8], len: usize, take: impl FnOnce(&[&[u8]], u32) -> T) -> io::Result<T> {
    let [width @ (1 | 2 | 4 | 8), rotation @ (0 | 1), rest @ ..] = encoded else { return Err(invalid()) };
    let width = usize::from(*width);
    if len == 0 || !len.is_multiple_of(width) {
        return Err(invalid());
    }
    PLANES.with_borrow_mut(|scratch| {
        scratch.resize(scratch.len().max(len), 0);
        let mut rest = rest;
        let planes = scratch.chunks_mut(len / width).take(width).map(|scratch| read_section(&mut rest, scratch));
        Ok(take(&planes.collect::<io::Result<Vec<_>>>()?, (*rotation).into()))
    })
}

/// There must be 1, 2, 4 or 8 planes, each with one byte for every element. One-byte elements are never rotated.
#[multiversion(targets("x86_64+avx512f+avx512bw+avx512dq+avx512vl", "x86_64+avx2"))]
fn split(plain: &[u8], rotation: u32, planes: &mut [&mut [u8]]) {
    match planes {
        [only] => only.copy_from_slice(plain),
        [a, b] => {
            for ((element, a), b) in plain.as_chunks().0.iter().zip(&mut **a).zip(&mut **b) {
                let element = u16::from_le_bytes(*element).rotate_left(rotation);
                *a = element as u8;
                *b = (element >> 8) as u8;
            }
        }
        [a, b, c, d] => {
            let slots = a.iter_mut().zip(&mut **b).zip(&mut **c).zip(&mut **d);
            for (element, (((a, b), c), d)) in plain.as_chunks().0.iter().zip(slots) {
                let element = u32::from_le_bytes(*element).rotate_left(rotation);
                *a = element as u8;
                *b = (element >> 8) as u8;
                *c = (element >> 16) as u8;
                *d = (element >> 24) as u8;
            }
        }
        _ => {
            for (index, plane) in planes.iter_mut().enumerate() {
                for (element, slot) in plain.as_chunks().0.iter().zip(&mut **plane) {
                    *slot = (u64::from_le_bytes(*element).rotate_left(rotation) >> (8 * index)) as u8;
                }
            }
        }
    }
}

/// Undoes [`split`], and writes every byte of `plain`, which may come from a dirty buffer.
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
