//! Saves encoding again a chunk that a client has sent. What is kept here has been decoded, and has given its hash.
//!
//! That proves it only to this build of zstd. A malformed frame that another build refuses would be a damaged chunk for
//! everyone who shares it. So a sparse delta is written anew from its changes, and any other encoding is kept only from
//! a client that could delete every version anyway.

use bytes::Bytes;

use super::ChunkStore;
use crate::catalog::Reach;
use crate::codec::packet::{Chunk, PacketError};
use crate::codec::{self, Encoded};
use crate::memory::{Share, Use};
use crate::records::Digest;

/// For how many seconds an encoding waits for its chunk to be stored, unless its room is needed.
const KEPT_FOR: u64 = 5;
/// A smaller one is quick to make, and would keep the large buffer alive that it arrived in.
const LEAST_WHOLE: usize = 64 << 10;

struct Proven {
    bytes: Bytes,
    base: Option<Digest>,
    _share: Share,
}

fn fit_to_store(chunk: &Chunk, reach: &Reach) -> Option<Bytes> {
    let encoded = chunk.encoded.as_ref()?;
    let size = chunk.size as usize;
    if chunk.base.is_some() {
        return codec::combine(&[encoded], size);
    }
    let is_trusted = matches!(reach, Reach::All);
    (is_trusted && encoded.len() >= LEAST_WHOLE && codec::is_as_written_here(encoded, size)).then(|| encoded.clone())
}

impl ChunkStore {
    /// The plain bytes of a chunk that a client has sent, given the stored ones that it needs.
    pub fn decode_received(&self, chunk: Chunk, needed: Option<&Bytes>, reach: &Reach) -> Result<Bytes, PacketError> {
        let Some(bytes) = fit_to_store(&chunk, reach) else { return chunk.decode(needed) };
        let plain = Chunk { encoded: Some(bytes.clone()), ..chunk }.decode(needed)?;
        if let Some(share) = self.memory.spare(Use::Upload, 256 + 2 * bytes.len() as u64) {
            let cache = &self.memory.cache;
            cache.keep(&cache.get_or(chunk.hash, Proven { bytes, base: chunk.base, _share: share }), KEPT_FOR);
        }
        Ok(plain)
    }

    /// A chunk's encoding, if it came against this very base or, like this, without one.
    pub(super) fn take_received(&self, hash: Digest, base: Option<Digest>) -> Option<Encoded> {
        let proven = self.memory.cache.take::<Proven>(hash).filter(|proven| proven.base == base)?;
        Some(Encoded { bytes: proven.bytes.clone(), is_delta: base.is_some() })
    }
}
