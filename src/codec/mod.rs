//! Encodes and decodes one chunk. The first byte of an encoded chunk names its codec, and a codec never changes.

mod code_tree;
mod delta;
mod json;
pub mod packet;
mod partition;
mod planes;
mod sparse;

use std::io;

use bytes::Bytes;
pub use json::{compress_json, decompress_json};

use self::partition::Form;
use self::planes::Effort;
use crate::cpu::Buffer;
use crate::tensor::Dtype;

const RAW: u8 = 0;
const ZSTD: u8 = 1;
const PLANES: u8 = 2;
const DELTA: u8 = 3;
const SPARSE: u8 = 4;

/// A delta must be at most this share of the chunk's size without one.
const DELTA_WORTH: f64 = 0.95;
/// A sparse delta is small if its chunk is this many times its size, and is then worth it without an estimate.
const SMALL_SPARSE: usize = 16;

fn invalid() -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, "the chunk does not decode")
}

pub struct Encoded {
    pub bytes: Bytes,
    /// Whether it needs the base to decode.
    pub is_delta: bool,
}

/// The smallest encoding that is quick to find. It is decoded and compared before it is returned.
pub fn encode(plain: &[u8], dtype: Option<Dtype>, base: Option<&[u8]>) -> io::Result<Encoded> {
    let encoded = encode_unproven(plain, dtype, base)?;
    let comes_back = match &encoded.bytes[..] {
        [PLANES, rest @ ..] => planes::decodes_to(rest, plain)?,
        bytes => *decode(bytes, plain.len(), base)? == *plain,
    };
    if comes_back { Ok(encoded) } else { Err(invalid()) }
}

fn encode_unproven(plain: &[u8], dtype: Option<Dtype>, base: Option<&[u8]>) -> io::Result<Encoded> {
    let element = dtype.map(Dtype::component).filter(|dtype| plain.len().is_multiple_of(dtype.size() as usize));
    // With room for what zstd asks to have free, so that the buffer never grows.
    let mut out = Vec::with_capacity(plain.len() + plain.len() / 64 + 1024);
    if let Some((element, base)) = element.zip(base).filter(|(_, base)| base.len() == plain.len()) {
        let budget = || (DELTA_WORTH * planes::estimate(plain, element)) as usize;
        let is_worth_it = if sparse::suits(plain, base, element) {
            out.push(SPARSE);
            sparse::encode(plain, base, element, &mut out)?;
            out.len() <= plain.len() / SMALL_SPARSE || out.len() <= budget()
        } else {
            out.push(DELTA);
            delta::encode(plain, base, element, budget(), &mut out)?
        };
        if !is_worth_it {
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
    // A sparse delta would otherwise hold the room of a whole chunk.
    if out.len() < out.capacity() / 4 {
        out = out.to_vec();
    }
    Ok(Encoded { is_delta: matches!(out[0], DELTA | SPARSE), bytes: out.into() })
}

/// Encodes a chunk anew, against another base or none. Its element type is not stored, so each that could have given
/// its present delta is tried.
pub fn recode(delta: &[u8], plain: &[u8], base: Option<&[u8]>) -> io::Result<Encoded> {
    let [DELTA | SPARSE, delta @ ..] = delta else { return Err(invalid()) };
    let attempts = delta::elements(delta).map(|element| encode(plain, Some(element), base));
    attempts.collect::<io::Result<Vec<_>>>()?.into_iter().min_by_key(|encoded| encoded.bytes.len()).ok_or_else(invalid)
}

/// One sparse delta in place of a chain of them, on a chunk of `len` bytes, in any order. It is written anew even from
/// one link. Nothing if a link is of another kind, or if the result is not small.
pub fn combine(links: &[&[u8]], len: usize) -> Option<Bytes> {
    let deltas: Option<Vec<&[u8]>> = links.iter().map(|link| link.strip_prefix(&[SPARSE])).collect();
    let mut out = vec![SPARSE];
    sparse::combine(&deltas?, len, &mut out).ok()?;
    (out.len() <= len / SMALL_SPARSE).then(|| out.into())
}

/// Whether a tensor's chunk of `len` bytes stands alone, and is coded in a way that this processor would write too.
pub fn is_as_written_here(encoded: &[u8], len: usize) -> bool {
    let [PLANES, rest @ ..] = encoded else { return false };
    match partition::form() {
        Form::Avx512 => planes::has_code_tree(rest, len),
        Form::Avx2 => true,
        Form::Portable => !planes::has_code_tree(rest, len),
    }
}

/// The `len` plain bytes of a chunk. Damage gives an error or wrong bytes, never a panic: callers check the hash.
pub fn decode(encoded: &[u8], len: usize, base: Option<&[u8]>) -> io::Result<Buffer> {
    let mut plain = Buffer::dirty(len);
    match (encoded, base) {
        ([RAW, bytes @ ..], _) if bytes.len() == len => plain.copy_from_slice(bytes),
        ([ZSTD, frame @ ..], _) => planes::decompress(frame, &mut plain)?,
        ([PLANES, rest @ ..], _) => planes::decode(rest, &mut plain)?,
        ([DELTA, rest @ ..], Some(base)) if base.len() == len => delta::decode(rest, base, &mut plain)?,
        ([SPARSE, rest @ ..], Some(base)) if base.len() == len => {
            plain.copy_from_slice(base);
            sparse::apply(rest, &mut plain)?;
        }
        _ => return Err(invalid()),
    }
    Ok(plain)
}

/// The same for a link of a chain, whose base is not needed afterwards. A sparse delta changes that in place.
pub fn decode_link(encoded: &[u8], len: usize, base: Option<Buffer>) -> io::Result<Buffer> {
    match (encoded, base) {
        ([SPARSE, rest @ ..], Some(mut bytes)) if bytes.len() == len => sparse::apply(rest, &mut bytes).map(|()| bytes),
        (_, base) => decode(encoded, len, base.as_deref()),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::records::Digest;
    use crate::testing::{seeded, weights};

    proptest! {
        #![proptest_config(seeded(300))]

        #[test]
        fn any_chunk_comes_back_and_damage_never_panics(
            dtype in prop::sample::select(Dtype::ALL),
            noise in prop::collection::vec(any::<[u8; 2]>(), 0..6000),
            edits in prop::collection::vec(any::<(prop::sample::Index, u8)>(), 0..300),
            (damage, flip) in (any::<prop::sample::Index>(), 1..=255u8),
        ) {
            let base: Vec<u8> = noise.iter().map(|&[pick, byte]| [0, 0xff, 0x80, byte][usize::from(pick % 4)]).collect();
            let base = &base[..base.len() / 16 * 16];
            let mut plain = base.to_vec();
            edits.iter().filter(|_| !base.is_empty()).for_each(|(at, byte)| plain[at.index(base.len())] = *byte);
            for (dtype, base) in [(None, None), (Some(dtype), None), (Some(dtype), Some(base))] {
                let mut encoded = encode(&plain, dtype, base).unwrap().bytes.to_vec();
                prop_assert!(*decode(&encoded, plain.len(), base).unwrap() == *plain);
                let at = damage.index(encoded.len());
                encoded[at] ^= flip;
                for broken in [&encoded[..], &encoded[..at]] {
                    prop_assert!(decode(broken, plain.len(), base).map_or(true, |bytes| bytes.len() == plain.len()));
                }
            }
        }
    }

    proptest! {
        #![proptest_config(seeded(100))]

        #[test]
        fn a_chain_combines_to_the_delta_between_its_ends(
            dtype in prop::sample::select(Dtype::ALL),
            steps in prop::collection::vec(prop::collection::vec((0..24_usize, any::<u8>()), 0..20), 1..5),
        ) {
            let delta = |new: &[u8], old: &[u8]| encode(new, Some(dtype), Some(old)).unwrap().bytes;
            let first = weights(1, 1024, 0.0);
            let mut last = first.clone();
            let mut links = Vec::new();
            for edits in steps {
                let before = last.clone();
                edits.into_iter().for_each(|(at, byte)| last[at] = byte);
                links.push(delta(&last, &before));
            }
            let links = Vec::from_iter(links.iter().map(|link| &**link));
            prop_assert_eq!(combine(&links, first.len()), Some(delta(&last, &first)));
        }

        #[test]
        fn any_changes_come_back_and_any_sparse_delta_is_safe(input in prop::collection::vec(any::<u8>(), 0..400)) {
            crate::fuzz::changed(&input);
            let section = [&[16, 0, 0, 0][..], &input.iter().map(|byte| byte % 9).take(16).collect::<Vec<_>>()].concat();
            let encoded = Some([&[SPARSE, 2, 1, 7, 16, 0, 0, 0][..], &section, &section, &input].concat().into());
            let chunk = packet::Chunk { encoded, ..packet::Chunk::known(Digest::of(&input), 2048) };
            crate::fuzz::packets(&chunk.parts().concat());
        }
    }

    #[test]
    fn the_proof_of_an_encoding_notices_any_tile_that_differs() {
        let plain = weights(1, 5000, 0.0);
        let encoded = encode(&plain, Some(Dtype::F32), None).unwrap().bytes;
        assert_eq!(encoded[0], PLANES);
        for at in [0, 8191, 8192, plain.len() - 1] {
            let mut other = plain.clone();
            other[at] ^= 1;
            assert!(!planes::decodes_to(&encoded[1..], &other).unwrap());
        }
    }

    #[test]
    fn few_changes_take_few_bytes_in_any_type() {
        let base = weights(1, 50_000, 0.0);
        let mut plain = base.clone();
        // The first and the last byte, and the largest difference that there is.
        for (at, flip) in [(0, 1), (77_779, 0x80), (77_780, 0xff), (base.len() - 1, 0x80)] {
            plain[at] ^= flip;
        }
        for &dtype in Dtype::ALL {
            let encoded = encode(&plain, Some(dtype), Some(&base)).unwrap().bytes;
            assert!(encoded[0] == SPARSE && encoded.len() < 64, "{dtype:?}");
            assert_eq!(*decode_link(&encoded, base.len(), Some(Buffer::joined(&[&base]))).unwrap(), plain);
            assert!(!recode(&encoded, &plain, None).unwrap().is_delta);
        }
    }

    #[test]
    fn an_encoding_from_the_other_kind_of_processor_is_told_apart() {
        let exponents = Vec::from_iter(weights(1, 40_000, 0.0).into_iter().skip(3).step_by(4));
        let counts = std::array::from_fn(|byte| exponents.iter().filter(|it| usize::from(**it) == byte).count() as u32);
        let mut tree = Vec::new();
        let mut frame = Vec::new();
        code_tree::encode(&exponents, &counts, &mut tree);
        planes::compress(&exponents, Effort::Huffman, &mut frame).unwrap();
        for (section, foreign_to) in [(tree, Form::Portable), (frame, Form::Avx512)] {
            let encoded = [&[PLANES, 1, 0][..], &(section.len() as u32).to_le_bytes(), &section].concat();
            assert_eq!(*decode(&encoded, exponents.len(), None).unwrap(), exponents);
            assert_eq!(is_as_written_here(&encoded, exponents.len()), partition::form() != foreign_to);
        }
    }

    #[test]
    fn a_delta_is_kept_only_where_it_saves() {
        let base = weights(1, 20_000, 0.0);
        let alone = encode(&base, Some(Dtype::F32), None).unwrap().bytes.len();
        assert!(alone < base.len() * 87 / 100, "{alone}");
        let tuned = encode(&weights(1, 20_000, 1e-5), Some(Dtype::F32), Some(&base)).unwrap();
        assert!(tuned.is_delta && tuned.bytes.len() < base.len() / 2, "{}", tuned.bytes.len());
        assert!(!encode(&weights(2, 20_000, 0.0), Some(Dtype::F32), Some(&base)).unwrap().is_delta);
    }
}
