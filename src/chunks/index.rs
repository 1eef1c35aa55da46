//! The index at the end of a pack, from which its chunks' rows can be rebuilt. Numbers are little-endian.
//!
//! | Part | Bytes |
//! |---|---|
//! | Each chunk | Hash (32), size (4), start (4), stored size (4), 1 for a delta or else 0 (1), a delta's base (32) |
//! | Footer | When it was written, in milliseconds (8); the length of the entries (4); a CRC-32 (4); [`MAGIC`] (8) |
//!
//! The CRC covers the pack's name too, so a pack that is stored inside another cannot pass for that one.

use bytes::{Buf, BufMut, Bytes};

use super::{ChunkStore, Result};
use crate::catalog::{Location, ObjectKey, StoredObject};
use crate::records::{Digest, Time};

const MAGIC: &[u8; 8] = b"SHINDEX2";
const FOOTER: usize = 24;

pub(super) struct Index {
    pub written_at: Time,
    pub chunks: Vec<Location>,
}

/// The size of the index of some chunks.
pub(super) fn size(chunks: u64, deltas: u64) -> u64 {
    45 * chunks + 32 * deltas + FOOTER as u64
}

fn checksum(pack: &ObjectKey, bytes: &[u8]) -> u32 {
    let mut hasher = crc32fast::Hasher::new();
    hasher.update(pack.name().as_bytes());
    hasher.update(bytes);
    hasher.finalize()
}

pub(super) fn encode(pack: &ObjectKey, chunks: &[Location], written_at: Time) -> Bytes {
    let mut out = Vec::new();
    for chunk in chunks {
        out.put_slice(&chunk.hash.0);
        for number in [chunk.size, chunk.start, chunk.stored_size] {
            out.put_u32_le(number.try_into().expect("a pack is far smaller than 4 GiB"));
        }
        out.put_u8(chunk.base.is_some().into());
        out.extend(chunk.base.iter().flat_map(|base| base.0));
    }
    let entries = out.len() as u32;
    out.put_i64_le(written_at.0);
    out.put_u32_le(entries);
    out.put_u32_le(checksum(pack, &out));
    out.put_slice(MAGIC);
    out.into()
}

/// The size of the index that some bytes end with, as its footer states it.
fn stated_size(tail: &[u8]) -> Option<usize> {
    let footer = tail.last_chunk::<FOOTER>().filter(|footer| footer.ends_with(MAGIC))?;
    Some((&footer[8..]).get_u32_le() as usize + FOOTER)
}

/// Nothing, unless the bytes end with a sound index of this pack.
fn decode(pack: &ObjectKey, tail: &[u8]) -> Option<Index> {
    let index = &tail[tail.len().checked_sub(stated_size(tail)?)?..];
    let (mut entries, mut footer) = index.split_at(index.len() - FOOTER);
    let written_at = Time(footer.get_i64_le());
    if (&footer[4..]).get_u32_le() != checksum(pack, &index[..index.len() - 12]) {
        return None;
    }
    let digest = |bytes: &mut &[u8]| Some(Digest(bytes.split_off(..32)?.try_into().ok()?));
    let number = |bytes: &mut &[u8]| bytes.try_get_u32_le().ok().map(u64::from);
    let mut chunks = Vec::new();
    while !entries.is_empty() {
        chunks.push(Location {
            hash: digest(&mut entries)?,
            size: number(&mut entries)?,
            start: number(&mut entries)?,
            stored_size: number(&mut entries)?,
            base: if entries.try_get_u8().ok()? == 1 { Some(digest(&mut entries)?) } else { None },
            pack: pack.clone(),
            depth: 0,
            damaged: false,
        });
    }
    Some(Index { written_at, chunks })
}

impl ChunkStore {
    pub(super) async fn index_inside(&self, pack: &StoredObject) -> Result<Option<Index>> {
        let read = |len: usize| {
            let tail = pack.size.saturating_sub(len as u64)..pack.size;
            self.bucket.get(&pack.key, vec![tail])
        };
        let mut tail = read(16 << 10).await?.concat();
        if let Some(len) = stated_size(&tail).filter(|&len| len > tail.len()) {
            tail = read(len).await?.concat();
        }
        Ok(decode(&pack.key, &tail))
    }

    /// A format 1 pack has its index in an object of its own.
    pub(super) async fn index_beside(&self, pack: &ObjectKey) -> Result<Option<Index>> {
        Ok(self.bucket.get_whole(&pack.index_beside()).await?.and_then(|bytes| decode(pack, &bytes)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_index_is_read_only_if_it_is_sound_and_this_packs_own() {
        let pack = ObjectKey::new("packs", "a");
        let chunk = |start, base| Location {
            hash: Digest::of_json(&start),
            size: 1 << 20,
            pack: pack.clone(),
            start,
            stored_size: 900,
            base,
            depth: 0,
            damaged: false,
        };
        let chunks = [chunk(0, None), chunk(900, Some(Digest::of(b"base")))];
        let index = encode(&pack, &chunks, Time(7));
        assert_eq!(index.len() as u64, size(2, 1));
        let found = decode(&pack, &[b"chunks", &*index].concat()).unwrap();
        assert_eq!((found.written_at, &found.chunks[..]), (Time(7), &chunks[..]));

        assert!(decode(&ObjectKey::new("packs", "b"), &index).is_none());
        for position in 0..index.len() {
            let mut flipped = index.to_vec();
            flipped[position] ^= 1;
            assert!(decode(&pack, &flipped).is_none() && decode(&pack, &index[position + 1..]).is_none());
        }
    }
}
