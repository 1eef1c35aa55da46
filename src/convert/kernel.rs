//! The arithmetic of a conversion. A kernel maps rows of its inputs to rows of its outputs, each row by itself.

use std::ops::Range;

use serde::Serialize;

use super::Loss;
use super::average::Averager;
use super::cast::{Caster, convert};
use super::merge::Merger;
use super::quantize::Quantizer;
use crate::records::Scheme;
#[cfg(feature = "torch")]
use crate::tensor::Dtype;

#[derive(Debug, Clone, Serialize)]
pub enum Kernel {
    Cast(Caster),
    Quantize(Quantizer),
    #[serde(skip)]
    Merge(Merger),
    Average(Averager),
}

/// Kernels of one kind run at about one speed.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Kind {
    Cast,
    Quantize(Scheme),
    Merge,
    Average,
}

impl Kind {
    pub const ALL: [Self; 6] = [
        Self::Cast,
        Self::Quantize(Scheme::Fp8),
        Self::Quantize(Scheme::Int8),
        Self::Quantize(Scheme::Int4),
        Self::Merge,
        Self::Average,
    ];

    /// Whether its outputs are meant to equal its inputs, so that a loss can be measured.
    pub fn is_lossy(self) -> bool {
        matches!(self, Self::Cast | Self::Quantize(_))
    }

    pub fn name(self) -> String {
        if let Self::Quantize(scheme) = self { scheme.name() } else { format!("{self:?}").to_lowercase() }
    }
}

/// The same rows of each of a kernel's inputs. There is at least one.
#[derive(Clone)]
pub struct Rows<'a> {
    /// Which rows of the tensors they are.
    pub range: Range<usize>,
    pub inputs: Vec<&'a [u8]>,
}

impl<'a> Rows<'a> {
    /// Some of these rows.
    #[cfg(any(test, feature = "torch"))]
    pub fn part(&self, range: Range<usize>) -> Self {
        Self { inputs: self.inputs.iter().map(|bytes| self.slice(bytes, &range)).collect(), range }
    }

    /// What some of these rows take of an input or an output.
    pub fn slice<'b>(&self, bytes: &'b [u8], range: &Range<usize>) -> &'b [u8] {
        let row_bytes = bytes.len() / self.range.len();
        &bytes[(range.start - self.range.start) * row_bytes..][..range.len() * row_bytes]
    }
}

impl Kernel {
    /// How many elements of an input make a row.
    pub fn row_len(&self) -> usize {
        match self {
            Self::Cast(_) | Self::Average(_) => 1,
            Self::Quantize(quantizer) => quantizer.codes.group,
            Self::Merge(merger) => merger.columns(),
        }
    }

    /// The type of its first output, if that holds values and not codes.
    #[cfg(feature = "torch")]
    pub fn target(&self) -> Option<Dtype> {
        match self {
            Self::Cast(caster) => Some(caster.conversion.to),
            Self::Quantize(_) => None,
            Self::Merge(merger) => Some(merger.to),
            Self::Average(averager) => Some(averager.to),
        }
    }

    /// The bytes of each output, from the CPU's own kernel.
    pub(super) fn native(&self, rows: &Rows) -> Vec<Vec<u8>> {
        match self {
            Self::Cast(caster) => vec![convert(caster.from, caster.conversion, rows.inputs[0])],
            Self::Quantize(quantizer) => quantizer.native(rows.inputs[0]).into(),
            Self::Merge(merger) => vec![merger.native(rows)],
            Self::Average(averager) => vec![averager.native(&rows.inputs)],
        }
    }

    /// What the outputs lose of the input, if they are meant to equal it. This is measured on the CPU, from the bytes
    /// that are stored, whichever device made them.
    pub fn loss(&self, rows: &Rows, outputs: &[Vec<u8>]) -> Option<Loss> {
        match self {
            Self::Cast(caster) => Some(Loss::measure(caster.from, rows.inputs[0], caster.conversion.to, &outputs[0])),
            Self::Quantize(Quantizer { from, codes }) => {
                Some(Loss::measure(*from, rows.inputs[0], codes.scale, &codes.dequantize(&outputs[0], &outputs[1])))
            }
            Self::Merge(_) | Self::Average(_) => None,
        }
    }
}
