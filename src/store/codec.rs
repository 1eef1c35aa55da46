//! Encodes and decodes one chunk. The first byte of an encoded chunk names its codec, and a codec never changes.

use std::io;

use bytes::Bytes;

use super::delta;
use super::planes::{self, Effort};
use crate::tensor::Dtype;

const RAW: u8 = 0;
const ZSTD: u8 = 1;
const PLANES: u8 = 2;
const DELTA: u8 = 3;

/// A delta must be at most this share of the chunk's size without one.
const DELTA_WORTH: f64 = 0.95;

pub(super) fn invalid() -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, "the chunk does not decode")
}

pub struct Encoded {
    pub bytes: Bytes,
    /// Whether it needs the base to decode.
    pub is_delta: bool,
}

/// The smallest encoding that is quick to find. It is decoded and compared before it is returned.
pub fn encode(plain: &[u8], dtype: Option<Dtype>, base: Option<&[u8]>) -> io::Result<Encoded> {
    let element = dtype.map(Dtype::component).filter(|dtype| plain.len().is_multiple_of(dtype.size() as usize));
    let mut out = Vec::with_capacity(plain.len() + 64);
    if let Some((element, base)) = element.zip(base).filter(|(_, base)| base.len() == plain.len()) {
        out.push(DELTA);
        let budget = DELTA_WORTH * planes::estimate(plain, element);
        if !delta::encode(plain, base, element, budget as usize, &mut out)? {
            out.clear();
        }
    }
    if out.is_empty() {
        match element {
            _ if plain.len() < 64 => {}
            Some(element) => {
                out.push(PLANES);
                planes::encode(plain, element, &mut out)?;
            }
            None => {
                out.push(ZSTD);
                planes::compress(plain, Effort::General, &mut out)?;
            }
        }
    }
    if out.is_empty() || out.len() > plain.len() {
        out = [&[RAW], plain].concat();
    }
    if decode(&out, plain.len(), base)? != plain {
        return Err(invalid());
    }
    Ok(Encoded { is_delta: out[0] == DELTA, bytes: out.into() })
}

/// The `len` plain bytes of a chunk. Damage gives an error or wrong bytes, never a panic: callers check the hash.
pub fn decode(encoded: &[u8], len: usize, base: Option<&[u8]>) -> io::Result<Vec<u8>> {
    let mut plain = vec![0; len];
    match (encoded, base) {
        ([RAW, bytes @ ..], _) if bytes.len() == len => plain.copy_from_slice(bytes),
        ([ZSTD, frame @ ..], _) => planes::decompress(frame, &mut plain)?,
        ([PLANES, rest @ ..], _) => planes::decode(rest, &mut plain)?,
        ([DELTA, rest @ ..], Some(base)) if base.len() == len => delta::decode(rest, base, &mut plain)?,
        _ => return Err(invalid()),
    }
    Ok(plain)
}
