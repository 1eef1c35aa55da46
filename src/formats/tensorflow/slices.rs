//! Joins the pieces of a partitioned variable in the scratch file.

use std::ops::Range;

use prost::Message;

use super::{Bundle, Entry};
use crate::formats::error::{Result, corrupt, within};
use crate::formats::limits;
use crate::formats::reading::Reading;
use crate::tensor::{BLOCK, Value, View, steps};

#[derive(Message)]
pub struct Slice {
    #[prost(message, repeated, tag = 1)]
    extents: Vec<Extent>,
}

#[derive(Message)]
struct Extent {
    #[prost(int64, tag = 1)]
    start: i64,
    /// Absent for the whole dimension.
    #[prost(int64, optional, tag = 2)]
    length: Option<i64>,
}

pub(super) fn join(
    bundle: &mut Bundle,
    key: &[u8],
    entry: &Entry,
    whole: View,
    reading: &mut Reading,
) -> Result<Value> {
    let name = String::from_utf8_lossy(key);
    let invalid = || corrupt(format!("the pieces of the partitioned variable `{name}` do not tile it"));
    within(entry.slices.len() as u64, 4096, "the number of a variable's partitions")?;
    within(whole.shape.len() as u64, limits::RANK as u64, "a tensor's number of dimensions")?;
    let boxes: Vec<Vec<Range<u64>>> =
        entry.slices.iter().map(|slice| slice.bounds(&whole.shape)).collect::<Option<_>>().ok_or_else(invalid)?;
    let overlap =
        |a: &[Range<u64>], b: &[Range<u64>]| a.iter().zip(b).all(|(a, b)| a.start.max(b.start) < a.end.min(b.end));
    if boxes.iter().enumerate().any(|(index, a)| boxes[..index].iter().any(|b| overlap(a, b))) {
        return Err(invalid());
    }
    let joined = reading.scratch.reserve(whole.len())?;
    let strides = View::row_major(&whole.shape);
    let width = whole.dtype.size();
    let mut covered = 0;
    for (slice, bounds) in entry.slices.iter().zip(&boxes) {
        let piece = View::new(0, whole.dtype, bounds.iter().map(|range| range.end - range.start).collect());
        let stored = bundle.entry(&slice.key(key), &name)?;
        let data = bundle.data(&stored, &name)?;
        if data.len() != piece.len() || stored.dtype != entry.dtype {
            return Err(invalid());
        }
        covered += piece.len();
        if piece.len() == 0 {
            continue;
        }
        // From the last axis that the piece does not span, its elements are consecutive in the whole too.
        let split = (0..bounds.len()).rfind(|&axis| piece.shape[axis] != whole.shape[axis]).unwrap_or(0);
        let run: u64 = piece.shape[split..].iter().product();
        for first in (0..piece.numel()).step_by(run as usize) {
            let position = (0..bounds.len()).rev().fold((first, 0), |(rest, position), axis| {
                (rest / piece.shape[axis], position + (bounds[axis].start + rest % piece.shape[axis]) * strides[axis])
            });
            for part in steps(run, BLOCK) {
                joined.write_at(
                    (position.1 + part.start) * width,
                    &piece.read(&data, first + part.start..first + part.end)?,
                )?;
            }
        }
    }
    if covered == whole.len() { reading.array(&name, joined, whole) } else { Err(invalid()) }
}

impl Slice {
    fn bounds(&self, shape: &[u64]) -> Option<Vec<Range<u64>>> {
        let bound = |(extent, &size): (&Extent, &u64)| {
            let start = u64::try_from(extent.start).ok()?;
            let length = extent.length.filter(|&length| length != -1).map_or(Ok(size), u64::try_from).ok()?;
            Some(start..start.checked_add(length).filter(|&end| end <= size)?)
        };
        self.extents.iter().zip(shape).map(bound).collect::<Option<_>>().filter(|_| self.extents.len() == shape.len())
    }

    /// The piece's key in the index, in TensorFlow's order-preserving code: 0, the name, the rank, then each extent.
    fn key(&self, name: &[u8]) -> Vec<u8> {
        let mut key = vec![0];
        for &byte in name {
            key.push(byte);
            key.extend(matches!(byte, 0 | 0xff).then_some(!byte));
        }
        key.extend([0, 1]);
        key.extend(if self.extents.is_empty() { vec![0] } else { vec![1, self.extents.len() as u8] });
        for number in self.extents.iter().flat_map(|extent| [extent.start, extent.length.unwrap_or(-1)]) {
            // As many bytes as hold it in seven bits each, behind that many flipped leading bits.
            let len = (65 - (number ^ number >> 63).leading_zeros()).div_ceil(7);
            let marker = ((1i128 << len) - 1) << (7 * len);
            key.extend(&(i128::from(number) ^ marker).to_be_bytes()[16 - len as usize..]);
        }
        key
    }
}
