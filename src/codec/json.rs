//! Documents: JSON in a zstd frame that carries a checksum.

use std::io;

use serde::Serialize;
use serde::de::DeserializeOwned;

pub fn compress_json(value: &(impl Serialize + ?Sized)) -> io::Result<Vec<u8>> {
    let mut compressor = zstd::bulk::Compressor::new(3)?;
    compressor.include_checksum(true)?;
    let mut bytes = compressor.compress(&serde_json::to_vec(value)?)?;
    bytes.shrink_to_fit();
    Ok(bytes)
}

pub fn decompress_json<T: DeserializeOwned>(bytes: &[u8]) -> io::Result<T> {
    Ok(serde_json::from_slice(&zstd::decode_all(bytes)?)?)
}
