//! Reads part of a view in row-major order, holding no more than that part and one small window of the storage.
//!
//! A *box* is a run of indices on each axis. The wanted range is cut into boxes, and each box is halved until one read
//! covers it. The boxes tile the range, so each output element is written once, even where strides overlap or are zero.

use std::io;
use std::ops::Range;

use super::View;

/// Bytes that can be read at any position.
pub trait ReadAt {
    fn read_at(&self, offset: u64, into: &mut [u8]) -> io::Result<()>;
}

impl ReadAt for [u8] {
    fn read_at(&self, offset: u64, into: &mut [u8]) -> io::Result<()> {
        let bytes = self.get(offset as usize..).and_then(|rest| rest.get(..into.len()));
        into.copy_from_slice(bytes.ok_or(io::ErrorKind::UnexpectedEof)?);
        Ok(())
    }
}

/// The most that is read at once.
const WINDOW: u64 = 1 << 20;
/// A read this small costs no more than a smaller one.
const PAGE: u64 = 4096;

#[derive(Clone, Copy)]
struct Axis {
    size: u64,
    /// Strides in the storage and in the output, in bytes.
    from: u64,
    to: u64,
}

impl View {
    /// The little-endian values of some elements, counted in row-major order.
    ///
    /// `elements` must lie within the view, and the view's extent within the storage. Strides must have been set by
    /// [`View::strided`], which keeps them only if some axis is longer than one.
    pub fn read(&self, storage: &(impl ReadAt + ?Sized), elements: Range<u64>) -> io::Result<Vec<u8>> {
        let width = self.dtype.size();
        let mut out = vec![0; ((elements.end - elements.start) * width) as usize];
        match &self.strides {
            _ if out.is_empty() => {}
            None => storage.read_at(self.offset + elements.start * width, &mut out)?,
            Some(strides) => {
                let axes: Vec<Axis> = (self.shape.iter().zip(strides).zip(View::row_major(&self.shape)))
                    .filter(|((size, _), _)| **size > 1)
                    .map(|((&size, from), to)| Axis { size, from: from * width, to: to * width })
                    .collect();
                let wanted = elements.start * width..elements.end * width;
                Gather { storage, width, window: Vec::new() }.range(&axes, self.offset, wanted, &mut out)?;
            }
        }
        self.fix(&mut out);
        Ok(out)
    }
}

struct Gather<'a, S: ?Sized> {
    storage: &'a S,
    width: u64,
    window: Vec<u8>,
}

impl<S: ReadAt + ?Sized> Gather<'_, S> {
    /// Splits a range of the output into boxes: a part of a row, whole rows, and a part of a row.
    fn range(&mut self, axes: &[Axis], origin: u64, wanted: Range<u64>, out: &mut [u8]) -> io::Result<()> {
        let outer = axes[0];
        let mut at = wanted.start;
        while at < wanted.end {
            let row = at / outer.to;
            let within = at % outer.to;
            let rows = if within == 0 { (wanted.end - at) / outer.to } else { 0 };
            let origin = origin + row * outer.from;
            let out = &mut out[(at - wanted.start) as usize..];
            if rows > 0 {
                let mut whole = axes.to_vec();
                whole[0].size = rows;
                self.fill(&mut whole, origin, out)?;
                at += rows * outer.to;
            } else {
                let len = (outer.to - within).min(wanted.end - at);
                self.range(&axes[1..], origin, within..within + len, out)?;
                at += len;
            }
        }
        Ok(())
    }

    /// Halves a box along its widest stride until its stretch of the storage is small and mostly wanted.
    fn fill(&mut self, axes: &mut [Axis], origin: u64, out: &mut [u8]) -> io::Result<()> {
        let extent = self.width + axes.iter().map(|axis| (axis.size - 1) * axis.from).sum::<u64>();
        let wanted = self.width * axes.iter().filter(|axis| axis.from > 0).map(|axis| axis.size).product::<u64>();
        let widest = (0..axes.len()).filter(|&i| axes[i].size > 1).max_by_key(|&i| axes[i].from);
        if let Some(i) = widest.filter(|_| extent > PAGE && extent > WINDOW.min(wanted * 8)) {
            let axis = axes[i];
            let half = axis.size / 2;
            axes[i].size = half;
            self.fill(axes, origin, out)?;
            axes[i].size = axis.size - half;
            self.fill(axes, origin + half * axis.from, &mut out[(half * axis.to) as usize..])?;
            axes[i] = axis;
            return Ok(());
        }
        self.window.resize(extent as usize, 0);
        self.storage.read_at(origin, &mut self.window)?;
        let mut loops = axes.to_vec();
        // Each axis carries both its strides, so any order is right. The longest makes the best inner loop.
        loops.sort_by_key(|axis| axis.size);
        match self.width {
            1 => scatter::<1>(&loops, &self.window, out),
            2 => scatter::<2>(&loops, &self.window, out),
            4 => scatter::<4>(&loops, &self.window, out),
            8 => scatter::<8>(&loops, &self.window, out),
            _ => scatter::<16>(&loops, &self.window, out),
        }
        Ok(())
    }
}

/// Copies a box. `window` and `out` both start at its first element.
fn scatter<const WIDTH: usize>(axes: &[Axis], window: &[u8], out: &mut [u8]) {
    let Some((axis, inner)) = axes.split_first() else { return };
    for index in 0..axis.size {
        let window = &window[(index * axis.from) as usize..];
        let out = &mut out[(index * axis.to) as usize..];
        if inner.is_empty() {
            out[..WIDTH].copy_from_slice(&window[..WIDTH]);
        } else {
            scatter::<WIDTH>(inner, window, out);
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use crate::tensor::{Dtype, View};
    use crate::testing::seeded;

    proptest! {
        #![proptest_config(seeded(300))]

        #[test]
        fn any_range_of_any_view_equals_indexing_element_by_element(
            axes in prop::collection::vec((1..7u64, prop_oneof![0..9u64, 900..3000u64]), 0..5),
            offset in 0..5u64,
            cut in (0.0..=1.0f64, 0.0..=1.0f64),
        ) {
            let (shape, strides): (Vec<u64>, Vec<u64>) = axes.iter().copied().unzip();
            let view = View { offset: offset * 4, ..View::new(0, Dtype::U32, shape) }.strided(strides);
            let storage: Vec<u8> = (0..view.extent().end as u32 / 4).flat_map(u32::to_le_bytes).collect();
            let end = (view.numel() as f64 * cut.0).round() as u64;
            let start = (end as f64 * cut.1) as u64;
            let expected: Vec<u8> = (start..end)
                .map(|flat| axes.iter().rev().fold((flat, offset), |(rest, at), (size, stride)| {
                    (rest / size, at + rest % size * stride)
                }))
                .flat_map(|(_, at)| (at as u32).to_le_bytes())
                .collect();
            prop_assert_eq!(view.read(storage.as_slice(), start..end).unwrap(), expected);
        }
    }
}
