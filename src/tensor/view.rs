//! A tensor as a view on a storage.

use std::ops::{Not, Range};

use serde::{Deserialize, Serialize};

use super::{BLOCK, Dtype};

/// Where a tensor's elements lie, and what they need to become row-major little-endian values.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct View {
    pub storage: u32,
    /// In bytes.
    pub offset: u64,
    pub dtype: Dtype,
    pub shape: Vec<u64>,
    /// In elements; absent when row-major.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub strides: Option<Vec<u64>>,
    /// The stored elements are big-endian.
    #[serde(default, skip_serializing_if = "Not::not")]
    pub swap: bool,
    #[serde(default, skip_serializing_if = "Not::not")]
    pub conj: bool,
    #[serde(default, skip_serializing_if = "Not::not")]
    pub neg: bool,
}

impl View {
    /// A row-major tensor at the start of a storage.
    pub fn new(storage: u32, dtype: Dtype, shape: Vec<u64>) -> Self {
        Self { storage, offset: 0, dtype, shape, strides: None, swap: false, conj: false, neg: false }
    }

    /// Some bytes of a storage.
    pub fn bytes(storage: u32, offset: u64, len: u64) -> Self {
        Self { offset, ..Self::new(storage, Dtype::U8, vec![len]) }
    }

    /// Sets the strides, unless they make no difference.
    pub fn strided(mut self, strides: Vec<u64>) -> Self {
        let row_major = Self::row_major(&self.shape);
        let differs = (self.shape.iter().zip(&strides).zip(&row_major)).any(|((&size, a), b)| size > 1 && a != b);
        self.strides = (differs && self.numel() > 0).then_some(strides);
        self
    }

    pub fn column_major(self) -> Self {
        let reversed: Vec<u64> = self.shape.iter().rev().copied().collect();
        let strides = Self::row_major(&reversed).into_iter().rev().collect();
        self.strided(strides)
    }

    pub fn row_major(shape: &[u64]) -> Vec<u64> {
        let mut strides = vec![1u64; shape.len()];
        for axis in (1..shape.len()).rev() {
            strides[axis - 1] = strides[axis].saturating_mul(shape[axis].max(1));
        }
        strides
    }

    // Sizes saturate, so an absurd declaration fails the bounds check instead of wrapping past it.

    pub fn numel(&self) -> u64 {
        self.shape.iter().fold(1, |product, &size| product.saturating_mul(size))
    }

    /// The size of the values, in bytes.
    pub fn len(&self) -> u64 {
        self.numel().saturating_mul(self.dtype.size())
    }

    /// The bytes of the storage from the first element to the last.
    pub fn extent(&self) -> Range<u64> {
        let elements = match &self.strides {
            None => self.numel(),
            Some(strides) => (self.shape.iter().zip(strides))
                .fold(1u64, |sum, (size, &stride)| sum.saturating_add((size - 1).saturating_mul(stride))),
        };
        self.offset..self.offset.saturating_add(elements.saturating_mul(self.dtype.size()))
    }

    /// Whether the stored bytes are the values as they stand.
    pub fn is_plain(&self) -> bool {
        self.strides.is_none() && !self.needs_fixing()
    }

    pub fn needs_fixing(&self) -> bool {
        self.swap || self.conj || self.neg
    }

    /// How many elements to read at a time: a whole number of blocks. Gathering pays per pass, so it takes more.
    pub fn step(&self) -> u64 {
        (if self.strides.is_some() { 8 * BLOCK } else { BLOCK }) / self.dtype.size()
    }

    /// Applies the byte swap, conjugation and negation to whole stored elements.
    pub fn fix(&self, bytes: &mut [u8]) {
        if !self.needs_fixing() {
            return;
        }
        let component = self.dtype.component();
        let complex = component != self.dtype;
        for (index, part) in bytes.chunks_exact_mut(component.size() as usize).enumerate() {
            if self.swap {
                part.reverse();
            }
            if self.neg == (self.conj && complex && index % 2 == 1) {
                continue;
            }
            if component.is_float() {
                part[part.len() - 1] ^= 0x80;
            } else {
                let mut carry = true;
                for byte in part {
                    (*byte, carry) = (!*byte).overflowing_add(carry.into());
                }
            }
        }
    }
}
