//! What `push` and `pull` send in place of a file: its chunks in order, each encoded or, if the receiver has it, named.
//!
//! A packet is a tag and its fields. Numbers are little-endian `u32`s, and hashes are BLAKE3.
//!
//! | Tag | Fields | Meaning |
//! |---|---|---|
//! | 0 | Hash, size | A chunk that the receiver has |
//! | 1 | Hash, size, length, that many bytes | An encoded chunk |
//! | 2 | Hash, size, the base's hash, length, that many bytes | A delta on a chunk that the receiver has |
//! | 3 | Length, that much UTF-8 | In a publish: the name of the file whose chunks follow |
//! | 4 | Hash | The end, with the [`Tally`] of all before it |

use std::io;

use bytes::{Buf, BufMut, Bytes, BytesMut};
use futures_util::stream::{self, Stream, TryStreamExt};

use super::{decode, encode_unproven};
use crate::records::Digest;
use crate::tensor::{BLOCK, Dtype};

/// The type of a body of packets. Another layout would be another type.
pub const PACKETS: &str = "application/vnd.statehouse.packets.v1";
/// The plain size of all that is pushed, or of the file that is pulled.
pub const SIZE_HEADER: &str = "statehouse-size";
/// In a pull: the offset in the file at which the packets start.
pub const START_HEADER: &str = "statehouse-start";
/// In a pull: the number of the version that the client believes it has.
pub const BASE_HEADER: &str = "statehouse-base";
/// The most hashes that one request may list.
pub const MOST_HASHES: usize = 1 << 19;
/// Fewer bytes are not worth naming, and travel with their neighbours.
pub const WORTH_NAMING: u64 = 256;

const KNOWN: u8 = 0;
const WHOLE: u8 = 1;
const DELTA: u8 = 2;
const FILE: u8 = 3;
const END: u8 = 4;

const LONGEST_NAME: usize = 4096;
/// A batch is full with this many plain bytes, or packets.
const BATCH_BYTES: u64 = 4 * BLOCK;
const BATCH_PACKETS: usize = 512;

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum PacketError {
    #[error("it is not a stream of packets")]
    Malformed,
    #[error("it ends too soon")]
    Truncated,
    #[error("chunk {0} does not have its hash, so it was damaged on the way")]
    Damaged(Digest),
    #[error("the names and chunks are not those that were sent, so they were damaged on the way")]
    WrongTally,
}

#[derive(Debug, Clone, PartialEq)]
pub enum Packet {
    Chunk(Chunk),
    File(String),
    End(Digest),
}

#[derive(Debug, Clone, PartialEq)]
pub struct Chunk {
    pub hash: Digest,
    /// Of the plain bytes.
    pub size: u64,
    pub base: Option<Digest>,
    /// Nothing, if the receiver has the chunk.
    pub encoded: Option<Bytes>,
}

impl Chunk {
    pub fn known(hash: Digest, size: u64) -> Self {
        Self { hash, size, base: None, encoded: None }
    }

    /// The encoding is not proven here, since the receiver checks it against the hash.
    pub fn encode(hash: Digest, plain: &[u8], dtype: Option<Dtype>, base: Option<(Digest, &[u8])>) -> io::Result<Self> {
        let encoded = encode_unproven(plain, dtype, base.map(|(_, bytes)| bytes))?;
        let base = base.filter(|_| encoded.is_delta).map(|(hash, _)| hash);
        Ok(Self { hash, size: plain.len() as u64, base, encoded: Some(encoded.bytes) })
    }

    /// The chunk that the receiver must have.
    pub fn needs(&self) -> Option<Digest> {
        if self.encoded.is_some() { self.base } else { Some(self.hash) }
    }

    /// Its plain bytes, given those that it [needs](Self::needs), which the caller has verified.
    pub fn decode(&self, needed: Option<&Bytes>) -> Result<Bytes, PacketError> {
        let plain = match &self.encoded {
            None => needed.filter(|bytes| bytes.len() as u64 == self.size).cloned(),
            Some(encoded) => {
                let decoded = decode(encoded, self.size as usize, needed.map(|bytes| &**bytes)).ok();
                decoded.filter(|plain| Digest::of(plain) == self.hash).map(Bytes::from)
            }
        };
        plain.ok_or(PacketError::Damaged(self.hash))
    }

    /// The packet, as its head and its encoded bytes.
    pub fn parts(&self) -> [Bytes; 2] {
        let mut head = vec![self.encoded.as_ref().map_or(KNOWN, |_| self.base.map_or(WHOLE, |_| DELTA))];
        head.put_slice(&self.hash.0);
        head.put_u32_le(self.size as u32);
        if let Some(encoded) = &self.encoded {
            head.extend(self.base.iter().flat_map(|base| base.0));
            head.put_u32_le(encoded.len() as u32);
        }
        [head.into(), self.encoded.clone().unwrap_or_default()]
    }
}

impl Packet {
    pub fn chunk(&self) -> Option<&Chunk> {
        if let Self::Chunk(chunk) = self { Some(chunk) } else { None }
    }

    pub fn parts(&self) -> [Bytes; 2] {
        let head = match self {
            Self::Chunk(chunk) => return chunk.parts(),
            Self::File(name) => [&[FILE][..], &(name.len() as u32).to_le_bytes(), name.as_bytes()].concat(),
            Self::End(tally) => [&[END][..], &tally.0].concat(),
        };
        [head.into(), Bytes::new()]
    }

    /// Takes a packet's head off some bytes, and says how many encoded bytes follow.
    fn take_head(input: &mut &[u8]) -> Result<(Self, usize), PacketError> {
        let tag = input.try_get_u8().map_err(|_| PacketError::Truncated)?;
        Ok(match tag {
            KNOWN | WHOLE | DELTA => {
                let hash = digest(input)?;
                let size = number(input, BLOCK as usize)?;
                let base = (tag == DELTA).then(|| digest(input)).transpose()?;
                // No encoding is longer than the plain bytes after their tag.
                let payload = if tag == KNOWN { 0 } else { number(input, size + 1)? };
                (Self::Chunk(Chunk { hash, size: size as u64, base, encoded: None }), payload)
            }
            FILE => {
                let len = number(input, LONGEST_NAME)?;
                let name = input.split_off(..len).ok_or(PacketError::Truncated)?;
                (Self::File(str::from_utf8(name).map_err(|_| PacketError::Malformed)?.into()), 0)
            }
            END => (Self::End(digest(input)?), 0),
            _ => return Err(PacketError::Malformed),
        })
    }

    /// Takes the first packet off some bytes. They are left as they are if it is [truncated](PacketError::Truncated).
    pub fn take(input: &mut BytesMut) -> Result<Self, PacketError> {
        let mut rest = &input[..];
        let (mut packet, payload) = Self::take_head(&mut rest)?;
        if let Some(lacking @ 1..) = payload.checked_sub(rest.len()) {
            input.reserve(lacking);
            return Err(PacketError::Truncated);
        }
        input.advance(input.len() - rest.len());
        if let Self::Chunk(chunk) = &mut packet {
            chunk.encoded = (payload > 0).then(|| input.split_to(payload).freeze());
        }
        Ok(packet)
    }
}

fn digest(input: &mut &[u8]) -> Result<Digest, PacketError> {
    let (bytes, rest) = input.split_first_chunk().ok_or(PacketError::Truncated)?;
    *input = rest;
    Ok(Digest(*bytes))
}

fn number(input: &mut &[u8], most: usize) -> Result<usize, PacketError> {
    let number = input.try_get_u32_le().map_err(|_| PacketError::Truncated)? as usize;
    if (1..=most).contains(&number) { Ok(number) } else { Err(PacketError::Malformed) }
}

/// The packets of a body before its end, in batches of what has arrived. It fails at last unless that end is theirs.
pub fn packets<E: From<PacketError>>(
    body: impl Stream<Item = Result<Bytes, E>> + Unpin,
) -> impl Stream<Item = Result<Vec<Packet>, E>> {
    stream::try_unfold((body, Arriving::default()), |(mut body, mut arriving)| async move {
        loop {
            let batch = arriving.take_batch()?;
            if !batch.is_empty() {
                return Ok(Some((batch, (body, arriving))));
            }
            match body.try_next().await? {
                Some(bytes) => arriving.input.extend_from_slice(&bytes),
                None if arriving.has_ended => return Ok(None),
                None => return Err(PacketError::Truncated.into()),
            }
        }
    })
}

#[derive(Default)]
struct Arriving {
    input: BytesMut,
    tally: Tally,
    has_ended: bool,
}

impl Arriving {
    fn take_batch(&mut self) -> Result<Vec<Packet>, PacketError> {
        let mut batch = Vec::new();
        let mut size = 0;
        while !self.input.is_empty() && size < BATCH_BYTES && batch.len() < BATCH_PACKETS {
            match Packet::take(&mut self.input) {
                _ if self.has_ended => return Err(PacketError::Malformed),
                Err(PacketError::Truncated) => break,
                Err(error) => return Err(error),
                Ok(end @ Packet::End(_)) if end != self.tally.end() => return Err(PacketError::WrongTally),
                Ok(Packet::End(_)) => self.has_ended = true,
                Ok(packet) => {
                    self.tally.add(&packet);
                    size += packet.chunk().map_or(0, |chunk| chunk.size);
                    batch.push(packet);
                }
            }
        }
        Ok(batch)
    }
}

/// Frames that each hold whole packets, followed by their end.
pub fn ended<E>(frames: impl Stream<Item = Result<Bytes, E>> + Unpin) -> impl Stream<Item = Result<Bytes, E>> {
    stream::try_unfold((frames, Some(Tally::default())), |(mut frames, tally)| async move {
        let Some(mut tally) = tally else { return Ok(None) };
        let Some(frame) = frames.try_next().await? else {
            return Ok(Some((tally.end().parts().concat().into(), (frames, None))));
        };
        let mut rest = &frame[..];
        while let Ok((packet, payload)) = Packet::take_head(&mut rest) {
            tally.add(&packet);
            rest = &rest[payload..];
        }
        Ok(Some((frame, (frames, Some(tally)))))
    })
}

/// The BLAKE3 of each chunk's hash and each name's, in order. It is the same however the chunks travel.
#[derive(Default)]
pub struct Tally(blake3::Hasher);

impl Tally {
    pub fn add(&mut self, packet: &Packet) {
        let hash = match packet {
            Packet::Chunk(chunk) => chunk.hash,
            Packet::File(name) => Digest::of(name.as_bytes()),
            Packet::End(_) => return,
        };
        self.0.update(&hash.0);
    }

    pub fn end(&self) -> Packet {
        Packet::End(Digest(self.0.finalize().into()))
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;
    use crate::testing::weights;

    fn read(bytes: &[u8], at_a_time: usize) -> Result<Vec<Packet>, PacketError> {
        let body = stream::iter(bytes.chunks(at_a_time).map(|part| Ok(Bytes::copy_from_slice(part))));
        packets(body).try_concat().now_or_never().unwrap()
    }

    #[test]
    fn packets_come_back_however_they_are_cut_and_no_damage_gives_other_bytes() {
        let base = Bytes::from(weights(1, 200, 0.0));
        let mut plain = base.to_vec();
        plain[40] ^= 1;
        let hash = Digest::of(&plain);
        let encode = |base| Chunk::encode(hash, &plain, Some(Dtype::F32), base).unwrap();
        let delta = encode(Some((Digest::of(&base), &base)));
        assert_eq!((delta.needs(), encode(None).needs()), (Some(Digest::of(&base)), None));
        let chunks = [Chunk::known(hash, 800), encode(None), delta].map(Packet::Chunk);
        let sent = [&[Packet::File("ä/b".into())][..], &chunks].concat();
        let frame = Ok::<_, ()>(sent.iter().flat_map(Packet::parts).flatten().collect());
        let bytes = ended(stream::iter([frame])).try_collect::<Vec<_>>().now_or_never().unwrap().unwrap().concat();
        for at_a_time in [1, 7, bytes.len()] {
            assert_eq!(read(&bytes, at_a_time).unwrap(), sent);
        }
        assert_eq!(read(&bytes[..bytes.len() - 1], 64), Err(PacketError::Truncated));
        assert_eq!(read(&bytes[sent[0].parts()[0].len()..], 64), Err(PacketError::WrongTally));

        let mut refused = 0;
        for at in 0..bytes.len() {
            let mut damaged = bytes.clone();
            damaged[at] ^= 4;
            let received = read(&damaged, 64).unwrap_or_default();
            for chunk in received.iter().filter_map(Packet::chunk).filter(|chunk| chunk.encoded.is_some()) {
                match chunk.decode(Some(&base)) {
                    Ok(decoded) => assert_eq!(decoded, plain),
                    Err(_) => refused += 1,
                }
            }
        }
        assert!(refused > 600, "{refused}");
    }
}
