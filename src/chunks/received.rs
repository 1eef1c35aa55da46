//! Saves working out again a sparse delta that a client has sent, which would take a second reading of its base.
//!
//! No client's encoding is stored: a frame that one build of zstd accepts and another refuses would be a damaged chunk
//! for everyone who shares it. So the delta is written anew from its changes, and it is that which is proven and kept.

use bytes::Bytes;

use super::ChunkStore;
use crate::codec::packet::{Chunk, PacketError};
use crate::codec::{self, Encoded};
use crate::memory::{Share, Use};
use crate::records::Digest;

/// For how many seconds a delta waits for its chunk to be stored, unless its room is needed.
const KEPT_FOR: u64 = 60;

struct Proven {
    delta: Bytes,
    _share: Share,
}

fn key(hash: Digest, base: Digest) -> Digest {
    Digest::of_digests([hash, base])
}

impl ChunkStore {
    /// The plain bytes of a chunk that a client has sent, given the stored ones that it needs.
    pub fn decode_received(&self, chunk: Chunk, needed: Option<&Bytes>) -> Result<Bytes, PacketError> {
        let rewritten = chunk.encoded.as_ref().and_then(|encoded| codec::combine(&[encoded], chunk.size as usize));
        let Some((delta, base)) = rewritten.zip(chunk.base) else { return chunk.decode(needed) };
        let plain = Chunk { encoded: Some(delta.clone()), ..chunk }.decode(needed)?;
        if let Some(share) = self.memory.spare(Use::Upload, 256 + 2 * delta.len() as u64) {
            let cache = &self.memory.cache;
            cache.keep(&cache.get_or(key(chunk.hash, base), Proven { delta, _share: share }), KEPT_FOR);
        }
        Ok(plain)
    }

    pub(super) fn received_delta(&self, hash: Digest, base: Digest) -> Option<Encoded> {
        let proven = self.memory.cache.get::<Proven>(key(hash, base))?;
        Some(Encoded { bytes: proven.delta.clone(), is_delta: true })
    }
}
