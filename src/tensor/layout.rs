//! Where a tensor's values lie: in one view, or in pieces.

use std::ops::Range;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{BLOCK, Dtype, Piece, Pieces, View};

/// Two names are tied exactly when their layouts are equal.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Layout {
    #[serde(rename = "view")]
    Whole(View),
    #[serde(rename = "tiled")]
    Pieces(Arc<Pieces>),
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
            Self::Pieces(tiled) => tiled.dtype(),
        }
    }

    pub fn shape(&self) -> &[u64] {
        match self {
            Self::Whole(view) => &view.shape,
            Self::Pieces(tiled) => tiled.shape(),
        }
    }

    pub fn numel(&self) -> u64 {
        self.shape().iter().fold(1, |product, &size| product.saturating_mul(size))
    }

    /// The size of the values, in bytes.
    pub fn len(&self) -> u64 {
        self.numel().saturating_mul(self.dtype().size())
    }

    /// How many elements to read at a time: a whole number of blocks.
    pub fn step(&self) -> u64 {
        self.views().map(View::step).max().unwrap_or(BLOCK)
    }

    /// Cuts some elements into steps that each take as few of the storages' blocks as they can.
    pub fn cut(self: Arc<Self>, mut elements: Range<u64>) -> impl Iterator<Item = Range<u64>> + Send + Sync {
        let step = self.step();
        std::iter::from_fn(move || {
            let start = Some(elements.start).filter(|_| !elements.is_empty())?;
            let along_piece = if let Self::Pieces(tiled) = &*self { tiled.block_end(start) } else { None };
            elements.start = along_piece.unwrap_or((start / step + 1) * step).min(elements.end);
            Some(start..elements.start)
        })
    }

    pub fn whole(&self) -> Option<&View> {
        if let Self::Whole(view) = self { Some(view) } else { None }
    }

    /// A whole view has none.
    pub fn pieces(&self) -> &[Piece] {
        if let Self::Pieces(tiled) = self { tiled.pieces() } else { &[] }
    }

    pub fn view(&self, index: usize) -> &View {
        self.whole().unwrap_or_else(|| &self.pieces()[index].view)
    }

    pub fn views(&self) -> impl Iterator<Item = &View> {
        self.whole().into_iter().chain(self.pieces().iter().map(|piece| &piece.view))
    }

    /// Gives each view the storage and the offset that a function finds for it.
    pub fn relocate(&mut self, place: impl Fn(&View) -> (u32, u64)) {
        let relocate = |view: &mut View| (view.storage, view.offset) = place(view);
        match self {
            Self::Whole(view) => relocate(view),
            Self::Pieces(tiled) => Arc::make_mut(tiled).views_mut().for_each(relocate),
        }
    }

    /// What to read of each view, for some elements of the whole.
    pub fn runs(&self, elements: Range<u64>) -> Vec<Run> {
        match self {
            Self::Whole(_) => vec![Run { view: 0, elements }],
            Self::Pieces(tiled) => tiled.runs(elements),
        }
    }

    /// Some elements of the whole, from a function that gives the values of each of their [`runs`](Self::runs).
    pub fn read<B, E>(&self, elements: Range<u64>, mut read: impl FnMut(&Run) -> Result<B, E>) -> Result<B, E>
    where
        B: AsRef<[u8]> + From<Vec<u8>>,
    {
        let runs = self.runs(elements.clone());
        match self {
            Self::Pieces(tiled) if runs.len() != 1 => {
                let mut joined = vec![0; ((elements.end - elements.start) * self.dtype().size()) as usize];
                for run in &runs {
                    tiled.place(run, read(run)?.as_ref(), elements.start, &mut joined);
                }
                Ok(joined.into())
            }
            _ => read(&runs[0]),
        }
    }
}

impl From<View> for Layout {
    fn from(view: View) -> Self {
        Self::Whole(view)
    }
}

impl From<Pieces> for Layout {
    /// A lone piece is a whole view, unless it has strides that a new shape would lose.
    fn from(tiled: Pieces) -> Self {
        match tiled.pieces() {
            [Piece { view, .. }] if view.shape == tiled.shape() || view.strides.is_none() => {
                Self::Whole(View { shape: tiled.shape().into(), ..view.clone() })
            }
            _ => Self::Pieces(Arc::new(tiled)),
        }
    }
}
