//! The sorted table, in LevelDB's layout, that a TensorFlow index is.

use std::collections::BTreeMap;

use crate::formats::error::{ReadError, Result, corrupt, within};
use crate::formats::{Region, limits};

pub const TABLE_MAGIC: [u8; 8] = 0xdb47_7524_8b80_fb57_u64.to_le_bytes();

/// A CRC-32C as tables and bundles store it.
pub fn masked(crc: u32) -> u32 {
    crc.rotate_right(15).wrapping_add(0xa282_ead8)
}

fn invalid() -> ReadError {
    corrupt("the TensorFlow index has an invalid block")
}

fn varint(input: &mut &[u8]) -> Result<u64> {
    prost::encoding::decode_varint(input).map_err(|_| invalid())
}

pub struct Table<'a> {
    file: &'a Region,
    /// Bytes read and keys rebuilt so far. Shared prefixes and repeated handles could otherwise multiply both.
    spent: u64,
}

type Entries = Vec<(Vec<u8>, Vec<u8>)>;

impl<'a> Table<'a> {
    pub fn new(file: &'a Region) -> Self {
        Self { file, spent: 0 }
    }

    pub fn first(&mut self) -> Result<Option<(Vec<u8>, Vec<u8>)>> {
        let Some((_, handle)) = self.index()?.into_iter().next() else { return Ok(None) };
        Ok(self.block(&handle)?.into_iter().next())
    }

    pub fn all(&mut self) -> Result<BTreeMap<Vec<u8>, Vec<u8>>> {
        let mut all = BTreeMap::new();
        for (_, handle) in self.index()? {
            for (key, value) in self.block(&handle)? {
                if all.insert(key, value).is_some() {
                    return Err(corrupt("the TensorFlow index has a key twice"));
                }
            }
        }
        Ok(all)
    }

    fn index(&mut self) -> Result<Entries> {
        let footer = self.file.after(self.file.len().checked_sub(48).ok_or_else(invalid)?).head(48)?;
        let mut footer = footer.as_slice();
        let _metaindex = (varint(&mut footer)?, varint(&mut footer)?);
        self.block(footer)
    }

    fn spend(&mut self, bytes: u64) -> Result<()> {
        self.spent = self.spent.saturating_add(bytes);
        within(self.spent, 2 * limits::STRUCTURE_BYTES, "the size in bytes of the TensorFlow index")
    }

    fn block(&mut self, mut handle: &[u8]) -> Result<Entries> {
        let offset = varint(&mut handle)?;
        let size = varint(&mut handle)?;
        let bytes = self.file.slice(offset, size.saturating_add(5), "a block of the TensorFlow index")?.structure()?;
        self.spend(size)?;
        let (checked, stated) = bytes.split_last_chunk().ok_or_else(invalid)?;
        if masked(crc32c::crc32c(checked)) != u32::from_le_bytes(*stated) {
            return Err(ReadError::Checksum("a block of the index".into()));
        }
        let [block @ .., 0] = checked else {
            return Err(ReadError::Unsupported(
                "this TensorFlow table is compressed, which no checkpoint writer does".into(),
            ));
        };
        let (body, restarts) = block.split_last_chunk().ok_or_else(invalid)?;
        let end = body.len().checked_sub(u32::from_le_bytes(*restarts) as usize * 4).ok_or_else(invalid)?;
        let mut rest = &body[..end];
        let mut key = Vec::new();
        let mut entries = Entries::new();
        while !rest.is_empty() {
            let shared = varint(&mut rest)?;
            let suffix = varint(&mut rest)?;
            let value = varint(&mut rest)?;
            let mut take = |len: u64| rest.split_off(..len as usize).ok_or_else(invalid);
            key = [key.get(..shared as usize).ok_or_else(invalid)?, take(suffix)?].concat();
            entries.push((key.clone(), take(value)?.to_vec()));
            self.spend(64 + key.len() as u64)?;
        }
        Ok(entries)
    }
}
