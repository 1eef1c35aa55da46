//! A tensor in pieces that are each a box of the whole.
//!
//! Pieces tile their tensor exactly, or they cannot be made. Row-major order in the whole is row-major order in each
//! piece too, so any run of the whole's elements takes one run of each piece's.

use std::collections::HashSet;
use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::{BLOCK, Dtype, Run, View};

#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(try_from = "Unchecked")]
pub struct Pieces {
    dtype: Dtype,
    /// The shape that the pieces tile.
    shape: Vec<u64>,
    /// The tensor's own shape, if it was flattened before it was cut.
    #[serde(skip_serializing_if = "Option::is_none")]
    reshaped: Option<Vec<u64>>,
    /// In the order of their origins.
    pieces: Vec<Piece>,
    /// For each piece, the last position in the whole that it or an earlier one holds.
    #[serde(skip)]
    reach: Vec<u64>,
}

#[derive(Deserialize)]
struct Unchecked {
    dtype: Dtype,
    shape: Vec<u64>,
    reshaped: Option<Vec<u64>>,
    pieces: Vec<Piece>,
}

#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Piece {
    /// The index, in the whole, of its first element.
    pub origin: Vec<u64>,
    pub view: View,
}

/// What one rank holds of a tensor.
#[derive(Debug)]
pub struct Shard {
    /// Of the whole.
    pub dtype: Dtype,
    pub shape: Vec<u64>,
    pub pieces: Vec<Piece>,
}

/// Why some pieces are not one tensor.
#[derive(Debug, PartialEq, thiserror::Error)]
pub enum PieceError {
    #[error("the piece at {0:?} has another dtype or number of dimensions than the whole")]
    Foreign(Vec<u64>),
    #[error("the piece at {0:?} reaches outside the whole")]
    Outside(Vec<u64>),
    #[error("the pieces at {0:?} and {1:?} overlap")]
    Overlap(Vec<u64>, Vec<u64>),
    #[error("the pieces leave a gap")]
    Gap,
}

fn volume(shape: &[u64]) -> Option<u64> {
    shape.iter().try_fold(1u64, |product, &size| product.checked_mul(size))
}

impl Piece {
    fn along(&self, axis: usize) -> Range<u64> {
        self.origin[axis]..self.origin[axis].saturating_add(self.view.shape[axis])
    }

    fn overlaps(&self, other: &Self) -> bool {
        let meet = |a: Range<u64>, b: Range<u64>| a.start < b.end && b.start < a.end;
        (0..self.origin.len()).all(|axis| meet(self.along(axis), other.along(axis)))
    }

    /// How many of its elements come before a position in the whole, which has these strides.
    fn count_before(&self, mut position: u64, strides: &[u64]) -> u64 {
        let mut count = 0;
        let mut slice = self.view.numel();
        for (axis, stride) in strides.iter().enumerate() {
            let index = position / stride;
            let along = self.along(axis);
            position %= stride;
            slice /= self.view.shape[axis];
            count += (index.clamp(along.start, along.end) - along.start) * slice;
            if !along.contains(&index) {
                return count;
            }
        }
        // Something remains only past the end of a scalar.
        count + position
    }

    /// The position in the whole of one of its elements.
    fn position(&self, mut element: u64, strides: &[u64]) -> u64 {
        let mut position = 0;
        for (axis, stride) in strides.iter().enumerate().rev() {
            position += (self.origin[axis] + element % self.view.shape[axis]) * stride;
            element /= self.view.shape[axis];
        }
        position
    }

    /// How many of its elements at a time are neighbours in a whole of this shape.
    fn stretch(&self, whole: &[u64]) -> u64 {
        let last_cut = self.view.shape.iter().zip(whole).rposition(|(size, whole)| size < whole);
        self.view.shape[last_cut.unwrap_or(0)..].iter().product()
    }
}

/// Sorted along the axis that is cut finest, a piece can meet only the few that follow it.
fn check_overlaps(pieces: &mut [Piece], rank: usize) -> Result<(), PieceError> {
    let cuts = |axis: &usize| HashSet::<u64>::from_iter(pieces.iter().map(|piece| piece.origin[*axis])).len();
    let finest = (0..rank).max_by_key(cuts);
    let along = |piece: &Piece| finest.map_or(0..1, |axis| piece.along(axis));
    pieces.sort_by_key(|piece| along(piece).start);
    for (index, piece) in pieces.iter().enumerate() {
        let mut near = pieces[index + 1..].iter().take_while(|other| along(other).start < along(piece).end);
        if let Some(other) = near.find(|other| piece.overlaps(other)) {
            return Err(PieceError::Overlap(piece.origin.clone(), other.origin.clone()));
        }
    }
    Ok(())
}

impl Pieces {
    /// Pieces that are inside the whole, do not overlap, and have as many elements as it has, cover it.
    pub fn new(dtype: Dtype, shape: Vec<u64>, mut pieces: Vec<Piece>) -> Result<Self, PieceError> {
        let rank = shape.len();
        pieces.retain(|piece| piece.view.numel() > 0);
        for piece in &pieces {
            if piece.view.dtype != dtype || piece.origin.len() != rank || piece.view.shape.len() != rank {
                return Err(PieceError::Foreign(piece.origin.clone()));
            } else if (0..rank).any(|axis| piece.along(axis).end > shape[axis]) {
                return Err(PieceError::Outside(piece.origin.clone()));
            }
        }
        check_overlaps(&mut pieces, rank)?;
        let covered = pieces.iter().try_fold(0u64, |sum, piece| sum.checked_add(piece.view.numel()));
        if covered.is_none() || covered != volume(&shape) {
            return Err(PieceError::Gap);
        }
        pieces.sort_by(|a, b| a.origin.cmp(&b.origin));
        let strides = View::row_major(&shape);
        let mut furthest = 0;
        let reach = pieces.iter().map(|piece| {
            furthest = piece.position(piece.view.numel() - 1, &strides).max(furthest);
            furthest
        });
        Ok(Self { dtype, shape, reshaped: None, reach: reach.collect(), pieces })
    }

    /// The same elements, in the same order, under another shape.
    pub fn reshape(self, shape: Vec<u64>) -> Result<Self, PieceError> {
        if volume(&shape) != volume(&self.shape) {
            return Err(PieceError::Gap);
        }
        Ok(Self { reshaped: (shape != self.shape).then_some(shape), ..self })
    }

    pub fn dtype(&self) -> Dtype {
        self.dtype
    }

    pub fn shape(&self) -> &[u64] {
        self.reshaped.as_ref().unwrap_or(&self.shape)
    }

    pub fn pieces(&self) -> &[Piece] {
        &self.pieces
    }

    pub(super) fn views_mut(&mut self) -> impl Iterator<Item = &mut View> {
        self.pieces.iter_mut().map(|piece| &mut piece.view)
    }

    pub(super) fn runs(&self, elements: Range<u64>) -> Vec<Run> {
        let strides = View::row_major(&self.shape);
        let first = self.reach.partition_point(|&last| last < elements.start);
        let end = self.pieces.partition_point(|piece| piece.position(0, &strides) < elements.end);
        let run = |view: usize| {
            let before = |position| self.pieces[view].count_before(position, &strides);
            Run { view, elements: before(elements.start)..before(elements.end) }
        };
        (first..end).map(run).filter(|run| !run.elements.is_empty()).collect()
    }

    /// Where the block ends that holds a position, if its piece goes on unbroken for long enough to be read by itself.
    pub(super) fn block_end(&self, position: u64) -> Option<u64> {
        let run = self.runs(position..position + 1).pop()?;
        let piece = &self.pieces[run.view];
        let block = BLOCK / self.dtype.size();
        let stretch = piece.stretch(&self.shape);
        let left_of = |unit: u64| unit - run.elements.start % unit;
        let is_long = piece.view.strides.is_none() && stretch >= block / 2;
        is_long.then(|| position + left_of(block).min(left_of(stretch)))
    }

    /// Copies a run's values to their places among the whole's, of which `joined` holds those from `start` on.
    pub(super) fn place(&self, run: &Run, mut values: &[u8], start: u64, joined: &mut [u8]) {
        let piece = &self.pieces[run.view];
        let width = self.dtype.size();
        let strides = View::row_major(&self.shape);
        let stretch = piece.stretch(&self.shape);
        let mut next = run.elements.start;
        while next < run.elements.end {
            let count = (stretch - next % stretch).min(run.elements.end - next);
            let (taken, rest) = values.split_at((count * width) as usize);
            let to = (piece.position(next, &strides) - start) * width;
            joined[to as usize..][..taken.len()].copy_from_slice(taken);
            values = rest;
            next += count;
        }
    }
}

impl TryFrom<Unchecked> for Pieces {
    type Error = PieceError;

    fn try_from(Unchecked { dtype, shape, reshaped, pieces }: Unchecked) -> Result<Self, PieceError> {
        Self::new(dtype, shape.clone(), pieces)?.reshape(reshaped.unwrap_or(shape))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::sample::Index;

    use super::*;
    use crate::tensor::Layout;
    use crate::testing::seeded;

    /// A box of a row-major tensor of `u32`s, as a view on that tensor's own storage.
    fn piece(whole: &[u64], origin: &[u64], shape: &[u64]) -> Piece {
        let strides = View::row_major(whole);
        let offset = 4 * origin.iter().zip(&strides).map(|(index, stride)| index * stride).sum::<u64>();
        let view = View { offset, ..View::new(0, Dtype::I32, shape.into()) }.strided(strides);
        Piece { origin: origin.into(), view }
    }

    proptest! {
        #![proptest_config(seeded(500))]

        #[test]
        fn any_run_of_any_tiling_reads_as_the_whole_does(
            shape in prop::collection::vec(0..6u64, 0..4),
            cuts in prop::collection::vec(any::<[Index; 3]>(), 0..8),
            ends in any::<[Index; 2]>(),
        ) {
            let mut boxes = vec![(vec![0; shape.len()], shape.clone())];
            for [which, axis, at] in cuts.into_iter().filter(|_| !shape.is_empty()) {
                let axis = axis.index(shape.len());
                let first = which.get_mut(&mut boxes);
                let mut second = first.clone();
                first.1[axis] = at.index(first.1[axis] as usize + 1) as u64;
                second.0[axis] += first.1[axis];
                second.1[axis] -= first.1[axis];
                boxes.push(second);
            }
            let pieces = boxes.iter().map(|(origin, size)| piece(&shape, origin, size)).collect();
            let layout = Layout::from(Pieces::new(Dtype::I32, shape, pieces).unwrap());
            let layout: Layout = serde_json::from_str(&serde_json::to_string(&layout).unwrap()).unwrap();
            let storage: Vec<u8> = (0..layout.numel() as u32).flat_map(u32::to_le_bytes).collect();
            let mut ends = ends.map(|end| end.index(layout.numel() as usize + 1));
            ends.sort();
            let read = |run: &Run| {
                layout.view(run.view).read(&storage[..], run.elements.clone())
            };
            let values = layout.read(ends[0] as u64..ends[1] as u64, read).unwrap();
            prop_assert_eq!(values, &storage[4 * ends[0]..4 * ends[1]]);
        }
    }

    #[test]
    fn steps_follow_the_blocks_of_long_pieces() {
        const STEP: u64 = BLOCK / 4;
        let cuts = |shape: [u64; 2], boxes: [([u64; 2], [u64; 2]); 2]| {
            let own = |(origin, size): ([u64; 2], [u64; 2])| Piece {
                origin: origin.into(),
                view: View::new(0, Dtype::I32, size.into()),
            };
            let layout = Layout::from(Pieces::new(Dtype::I32, shape.into(), boxes.map(own).into()).unwrap());
            Vec::from_iter(std::sync::Arc::new(layout).cut(7..shape[0] * shape[1]).map(|step| step.end))
        };
        let by_rows = [([0, 0], [3, STEP / 2]), ([3, 0], [3, STEP / 2])];
        assert_eq!(cuts([6, STEP / 2], by_rows), [STEP, 3 * STEP / 2, 5 * STEP / 2, 3 * STEP]);
        let by_columns = [([0, 0], [STEP / 2, 1]), ([0, 1], [STEP / 2, 2])];
        assert_eq!(cuts([STEP / 2, 3], by_columns), [STEP, 3 * STEP / 2]);
    }

    #[test]
    fn pieces_that_do_not_tile_are_refused() {
        let refusal = |boxes: &[([u64; 2], [u64; 2])]| {
            let pieces = boxes.iter().map(|(origin, shape)| piece(&[4, 4], origin, shape)).collect();
            Pieces::new(Dtype::I32, vec![4, 4], pieces).unwrap_err()
        };
        assert_eq!(refusal(&[([0, 0], [4, 2]), ([0, 2], [4, 1])]), PieceError::Gap);
        assert_eq!(refusal(&[([0, 0], [4, 2]), ([0, 3], [4, 2])]), PieceError::Outside(vec![0, 3]));
        assert_eq!(refusal(&[([0, 0], [4, 2]), ([0, 1], [4, 2])]), PieceError::Overlap(vec![0, 0], vec![0, 1]));
        let whole = vec![piece(&[4], &[0], &[4])];
        assert_eq!(Pieces::new(Dtype::F32, vec![4], whole).unwrap_err(), PieceError::Foreign(vec![0]));
    }
}
