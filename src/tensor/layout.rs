//! Where a tensor's values lie: in one view, or in pieces that are each a box of the whole.
//!
//! Pieces tile their tensor exactly, or they cannot be made. Row-major order in the whole is row-major order in each
//! piece too, so any run of the whole's elements takes one run of each piece's.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::{BLOCK, Dtype, View};

#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum Layout {
    #[serde(rename = "view")]
    Whole(View),
    #[serde(rename = "tiled")]
    Pieces(Pieces),
}

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(try_from = "Unchecked")]
pub struct Pieces {
    dtype: Dtype,
    shape: Vec<u64>,
    pieces: Vec<Piece>,
}

#[derive(Deserialize)]
struct Unchecked {
    dtype: Dtype,
    shape: Vec<u64>,
    pieces: Vec<Piece>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Piece {
    /// The index, in the whole, of its first element.
    pub origin: Vec<u64>,
    pub view: View,
}

/// Why some pieces are not one tensor.
#[derive(Debug, PartialEq, thiserror::Error)]
pub enum PieceError {
    #[error("the piece at {0:?} has another dtype or rank than the whole")]
    Foreign(Vec<u64>),
    #[error("the piece at {0:?} reaches outside the whole")]
    Outside(Vec<u64>),
    #[error("the pieces at {0:?} and {1:?} overlap")]
    Overlap(Vec<u64>, Vec<u64>),
    #[error("the pieces leave a gap")]
    Gap,
}

/// A run of the elements of one of a layout's views.
pub struct Run {
    pub view: usize,
    pub elements: Range<u64>,
}

impl Layout {
    pub fn dtype(&self) -> Dtype {
        match self {
            Self::Whole(view) => view.dtype,
            Self::Pieces(pieces) => pieces.dtype,
        }
    }

    pub fn shape(&self) -> &[u64] {
        match self {
            Self::Whole(view) => &view.shape,
            Self::Pieces(pieces) => &pieces.shape,
        }
    }

    pub fn numel(&self) -> u64 {
        self.shape().iter().fold(1, |product, &size| product.saturating_mul(size))
    }

    /// The size of the values, in bytes.
    pub fn len(&self) -> u64 {
        self.numel().saturating_mul(self.dtype().size())
    }

    /// How many elements to read at a time.
    pub fn step(&self) -> u64 {
        self.views().map(View::step).max().unwrap_or(BLOCK)
    }

    pub fn whole(&self) -> Option<&View> {
        if let Self::Whole(view) = self { Some(view) } else { None }
    }

    pub fn view(&self, index: usize) -> &View {
        match self {
            Self::Whole(view) => view,
            Self::Pieces(tiled) => &tiled.pieces[index].view,
        }
    }

    pub fn views(&self) -> impl Iterator<Item = &View> {
        let pieces = if let Self::Pieces(tiled) = self { tiled.pieces.as_slice() } else { &[] };
        self.whole().into_iter().chain(pieces.iter().map(|piece| &piece.view))
    }

    pub fn renumber_storages(&mut self, number: impl Fn(u32) -> u32) {
        let renumber = |view: &mut View| view.storage = number(view.storage);
        match self {
            Self::Whole(view) => renumber(view),
            Self::Pieces(tiled) => tiled.pieces.iter_mut().map(|piece| &mut piece.view).for_each(renumber),
        }
    }

    /// What to read of each view, for some elements of the whole.
    pub fn runs(&self, elements: Range<u64>) -> Vec<Run> {
        let Self::Pieces(tiled) = self else { return vec![Run { view: 0, elements }] };
        let strides = View::row_major(&tiled.shape);
        let runs = tiled.pieces.iter().enumerate().map(|(view, piece)| Run {
            view,
            elements: piece.count_before(elements.start, &strides)..piece.count_before(elements.end, &strides),
        });
        runs.filter(|run| !run.elements.is_empty()).collect()
    }

    /// Some elements of the whole, from a function that gives the values of each of their [`runs`](Self::runs).
    pub fn read<B, E>(&self, elements: Range<u64>, mut read: impl FnMut(&Run) -> Result<B, E>) -> Result<B, E>
    where
        B: AsRef<[u8]> + From<Vec<u8>>,
    {
        let Self::Pieces(tiled) = self else { return read(&Run { view: 0, elements }) };
        let width = tiled.dtype.size() as usize;
        let strides = View::row_major(&tiled.shape);
        let mut joined = vec![0; (elements.end - elements.start) as usize * width];
        for run in self.runs(elements.clone()) {
            let piece = &tiled.pieces[run.view];
            let row = piece.view.shape.last().copied().unwrap_or(1);
            let values = read(&run)?;
            let mut next = run.elements.start;
            while next < run.elements.end {
                let count = (row - next % row).min(run.elements.end - next);
                let len = count as usize * width;
                let from = (next - run.elements.start) as usize * width;
                let to = (piece.position(next, &strides) - elements.start) as usize * width;
                joined[to..][..len].copy_from_slice(&values.as_ref()[from..][..len]);
                next += count;
            }
        }
        Ok(joined.into())
    }
}

impl From<View> for Layout {
    fn from(view: View) -> Self {
        Self::Whole(view)
    }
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
        // Sorted along the axis that is cut finest, a piece can meet only the few that follow it.
        let cuts = |axis: &usize| pieces.iter().filter(|piece| piece.origin[*axis] > 0).count();
        let finest = (0..rank).max_by_key(cuts);
        let along = |piece: &Piece| finest.map_or(0..1, |axis| piece.along(axis));
        pieces.sort_by_key(|piece| along(piece).start);
        for (index, piece) in pieces.iter().enumerate() {
            let mut near = pieces[index + 1..].iter().take_while(|other| along(other).start < along(piece).end);
            if let Some(other) = near.find(|other| piece.overlaps(other)) {
                return Err(PieceError::Overlap(piece.origin.clone(), other.origin.clone()));
            }
        }
        let volume = pieces.iter().try_fold(0u64, |sum, piece| sum.checked_add(piece.view.numel()));
        let expected = shape.iter().try_fold(1u64, |product, &size| product.checked_mul(size));
        if volume.is_some() && volume == expected { Ok(Self { dtype, shape, pieces }) } else { Err(PieceError::Gap) }
    }
}

impl TryFrom<Unchecked> for Pieces {
    type Error = PieceError;

    fn try_from(Unchecked { dtype, shape, pieces }: Unchecked) -> Result<Self, PieceError> {
        Self::new(dtype, shape, pieces)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::sample::Index;

    use super::*;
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
            let layout = Layout::Pieces(Pieces::new(Dtype::I32, shape, pieces).unwrap());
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
