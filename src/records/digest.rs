//! A 256-bit hash, written as hex.

use std::borrow::Borrow;
use std::fmt;
use std::io::{self, BufWriter, Write};
use std::str::FromStr;

use blake3::Hasher;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize, utoipa::ToSchema)]
#[schema(value_type = String)]
pub struct Digest(#[serde(with = "hex")] pub [u8; 32]);

impl Digest {
    /// The BLAKE3 of some bytes.
    pub fn of(bytes: &[u8]) -> Self {
        Self(blake3::hash(bytes).into())
    }

    /// The BLAKE3 of some digests, one after another.
    pub fn of_digests(parts: impl IntoIterator<Item = impl Borrow<Digest>>) -> Self {
        Self::of_written(|out| parts.into_iter().try_for_each(|part| out.write_all(&part.borrow().0)))
    }

    /// The BLAKE3 of a value's JSON.
    pub fn of_json(value: &impl Serialize) -> Self {
        Self::of_written(|out| Ok(serde_json::to_writer(out, value)?))
    }

    fn of_written(write: impl FnOnce(&mut BufWriter<&mut Hasher>) -> io::Result<()>) -> Self {
        let mut hasher = Hasher::new();
        let mut out = BufWriter::new(&mut hasher);
        write(&mut out).and_then(|()| out.flush()).expect("plain data serializes");
        drop(out);
        Self(hasher.finalize().into())
    }
}

/// SHA-256 from ring, whose assembly keeps it fast on processors that have no instructions for it.
#[derive(Clone)]
pub struct Sha256(ring::digest::Context);

impl Sha256 {
    pub fn new() -> Self {
        Self(ring::digest::Context::new(&ring::digest::SHA256))
    }

    pub fn update(&mut self, bytes: &[u8]) {
        self.0.update(bytes);
    }

    pub fn with(mut self, bytes: impl AsRef<[u8]>) -> Self {
        self.update(bytes.as_ref());
        self
    }

    pub fn finish(self) -> Digest {
        Digest(self.0.finish().as_ref().try_into().expect("it has 256 bits"))
    }
}

impl fmt::Display for Digest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&hex::encode(self.0))
    }
}

impl fmt::Debug for Digest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl FromStr for Digest {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        hex::FromHex::from_hex(text).map(Self).map_err(|_| "a digest is 64 hex digits")
    }
}

impl TryFrom<Vec<u8>> for Digest {
    type Error = std::array::TryFromSliceError;

    fn try_from(bytes: Vec<u8>) -> Result<Self, Self::Error> {
        bytes.as_slice().try_into().map(Self)
    }
}
