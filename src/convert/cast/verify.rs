//! Checks a device against the native kernel: on the hard cases when it is opened, and on a sample of all that it casts.

use super::{Block, Conversion, Loss, convert};
use crate::convert::{Backend, CastError};
use crate::tensor::Dtype;

const TARGETS: [Dtype; 3] = [Dtype::F16, Dtype::BF16, Dtype::F32];
/// How many consecutive values of each block are cast a second time.
const SAMPLE: usize = 8192;

/// Values of each float type on and beside the rounding edges of every target. Every `stride`th exponent and leading
/// fraction is taken.
pub fn edge_values(stride: usize) -> [(Dtype, Vec<u8>); 4] {
    let halves: Vec<u8> = (0..=u16::MAX).flat_map(u16::to_le_bytes).collect();
    let lower = [0, 1, 0xfff, 0x1000, 0x1001, 0x3000, 0x7fff, 0x8000, 0x8001, 0xefff, 0xf000, 0xffff];
    let edges: Vec<u32> =
        (0..=0xffff).step_by(stride).flat_map(|upper| lower.map(|lower| upper << 16 | lower)).collect();
    let singles = edges.iter().flat_map(|bits| bits.to_le_bytes()).collect();
    let nudged = |(index, bits): (usize, &u32)| {
        f64::from(f32::from_bits(*bits)) * [1.0, 1.0 + 1e-9, 1.0 - 1e-9, 1e30, 1e-30][index % 5]
    };
    let doubles = edges.iter().enumerate().map(nudged).flat_map(f64::to_le_bytes).collect();
    [(Dtype::F16, halves.clone()), (Dtype::BF16, halves), (Dtype::F32, singles), (Dtype::F64, doubles)]
}

/// Casts to every other type on both back ends, and returns how many casts that was.
pub fn compare(backend: &Backend, from: Dtype, clamp: bool, bytes: &[u8]) -> Result<u64, CastError> {
    let targets = TARGETS.into_iter().filter(|&to| to != from);
    let blocks: Vec<Block> = targets.map(|to| Block { from, conversion: Conversion { to, clamp }, bytes }).collect();
    let results = backend.cast(&blocks)?.into_iter().zip(Backend::Native.cast(&blocks)?);
    for (block, ((theirs, their_loss), (native, native_loss))) in blocks.iter().zip(results) {
        same_bytes(block, &theirs, &native).map_err(CastError::Device)?;
        if !same_loss(their_loss, native_loss) {
            let to = block.conversion.to;
            let reason = format!("{from} to {to}: the device reports {their_loss:?}, and the CPU {native_loss:?}");
            return Err(CastError::Device(reason));
        }
    }
    Ok(blocks.len() as u64 * bytes.len() as u64 / from.size())
}

/// Compares a selection of the edge values, small enough to run whenever a device is opened.
#[cfg(feature = "torch")]
pub(in crate::convert) fn check_edges(backend: &Backend) -> Result<(), CastError> {
    for (from, bytes) in edge_values(61) {
        compare(backend, from, from == Dtype::F64, &bytes)?;
    }
    Ok(())
}

/// Checks the length of a block's cast, and a stretch of it at a random place.
#[cfg_attr(not(feature = "torch"), expect(dead_code))]
pub(super) fn check_sample(block: &Block, cast: &[u8]) -> Result<(), String> {
    let from_width = block.from.size() as usize;
    let to_width = block.conversion.to.size() as usize;
    let count = block.bytes.len() / from_width;
    if cast.len() != count * to_width {
        return Err(format!("the device gave {} bytes for {count} values of {}", cast.len(), block.conversion.to));
    }
    let start = rand::random_range(0..count.div_ceil(SAMPLE).max(1)) * SAMPLE;
    let end = count.min(start + SAMPLE);
    let sample = Block { bytes: &block.bytes[start * from_width..end * from_width], ..*block };
    let native = convert(sample.from, sample.conversion, sample.bytes);
    same_bytes(&sample, &cast[start * to_width..end * to_width], &native)
}

fn same_bytes(block: &Block, theirs: &[u8], native: &[u8]) -> Result<(), String> {
    if theirs == native {
        return Ok(());
    }
    let Block { from, conversion: Conversion { to, .. }, bytes } = *block;
    let wrong = theirs.iter().zip(native).position(|(a, b)| a != b).map(|byte| byte / to.size() as usize);
    let input = wrong.and_then(|index| bytes.chunks(from.size() as usize).nth(index)).unwrap_or_default();
    Err(format!("the device casts {from} to {to} wrongly, first for the bytes {input:02x?}"))
}

fn same_loss(a: Loss, b: Loss) -> bool {
    let close = |x: f64, y: f64| x == y || (x - y).abs() <= 1e-9 * y;
    (a.max_abs, a.overflowed, a.flushed) == (b.max_abs, b.overflowed, b.flushed)
        && close(a.squared_error, b.squared_error)
        && close(a.squared_source, b.squared_source)
}
