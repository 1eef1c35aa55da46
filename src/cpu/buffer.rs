//! Chunk-sized buffers that are used again, because clearing a new one costs as much as filling it.

use std::ops::{Deref, DerefMut};

use bytes::Bytes;
use parking_lot::Mutex;

use crate::cpu;
use crate::tensor::BLOCK;

/// Room for a chunk that encoding has not made smaller.
const CAPACITY: usize = BLOCK as usize + 64;
const SPARES_PER_THREAD: usize = 12;

/// The last one in is the first out, as it is the likeliest to be in cache.
static SPARES: Mutex<Vec<Vec<u8>>> = Mutex::new(Vec::new());

pub struct Buffer {
    bytes: Vec<u8>,
    len: usize,
}

impl Buffer {
    /// It holds whatever it held before, so the caller must write every byte.
    pub fn dirty(len: usize) -> Self {
        if !(CAPACITY / 2..=CAPACITY).contains(&len) {
            return Self { bytes: vec![0; len], len };
        }
        let spare = SPARES.lock().pop();
        Self { bytes: spare.unwrap_or_else(|| vec![0; CAPACITY]), len }
    }

    pub fn joined(pieces: &[impl AsRef<[u8]>]) -> Self {
        let len = pieces.iter().map(|piece| piece.as_ref().len()).sum();
        let mut buffer = Self::dirty(len);
        let mut filled = 0;
        for piece in pieces.iter().map(AsRef::as_ref) {
            buffer[filled..][..piece.len()].copy_from_slice(piece);
            filled += piece.len();
        }
        buffer
    }
}

/// The pieces as one, copied only if there are several.
pub fn contiguous(mut pieces: Vec<Bytes>) -> Bytes {
    if pieces.len() == 1 { pieces.remove(0) } else { Buffer::joined(&pieces).into() }
}

/// Joins runs of small buffers, so that each is not a write of its own.
pub fn coalesced(buffers: Vec<Bytes>) -> Vec<Bytes> {
    let runs = buffers.chunk_by(|a, b| a.len().max(b.len()) < 32 << 10);
    runs.map(|run| if let [only] = run { only.clone() } else { run.concat().into() }).collect()
}

impl Drop for Buffer {
    fn drop(&mut self) {
        if self.bytes.len() == CAPACITY {
            let mut spares = SPARES.lock();
            if spares.len() < SPARES_PER_THREAD * cpu::threads() {
                spares.push(std::mem::take(&mut self.bytes));
            }
        }
    }
}

impl Deref for Buffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.bytes[..self.len]
    }
}

impl DerefMut for Buffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.bytes[..self.len]
    }
}

impl AsRef<[u8]> for Buffer {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl From<Buffer> for Bytes {
    fn from(buffer: Buffer) -> Self {
        Self::from_owner(buffer)
    }
}
