//! Reads a TensorBundle: an `.index` table that describes tensors in one or more `.data-*` files.

mod graph;
mod slices;
mod table;

use std::collections::BTreeMap;

use prost::Message;
pub(super) use table::TABLE_MAGIC;
use table::{Table, masked};

use super::error::{ReadError, Result, corrupt, within};
use super::reading::Reading;
use super::{Region, UploadedFile, arrays};
use crate::tensor::{Dtype, Opaque, Value, View};

#[derive(Message)]
struct Header {
    #[prost(uint32, tag = 1)]
    shards: u32,
    #[prost(bool, tag = 2)]
    big_endian: bool,
}

#[derive(Message)]
struct Entry {
    #[prost(uint32, tag = 1)]
    dtype: u32,
    #[prost(message, tag = 2)]
    shape: Option<Shape>,
    #[prost(uint32, tag = 3)]
    shard: u32,
    #[prost(uint64, tag = 4)]
    offset: u64,
    #[prost(uint64, tag = 5)]
    size: u64,
    #[prost(fixed32, tag = 6)]
    crc: u32,
    #[prost(message, repeated, tag = 7)]
    slices: Vec<slices::Slice>,
}

#[derive(Message)]
struct Shape {
    #[prost(message, repeated, tag = 2)]
    dimensions: Vec<Dimension>,
}

#[derive(Message)]
struct Dimension {
    #[prost(uint64, tag = 1)]
    size: u64,
}

const STRING: u32 = 7;
const VARIANT: u32 = 21;

fn dtype(code: u32) -> Option<Dtype> {
    use Dtype::*;
    let known = [
        (1, F32),
        (2, F64),
        (3, I32),
        (4, U8),
        (5, I16),
        (6, I8),
        (8, C64),
        (9, I64),
        (10, Bool),
        (14, BF16),
        (17, U16),
        (18, C128),
        (19, F16),
        (22, U32),
        (23, U64),
        (24, F8E5M2),
        (25, F8E4M3),
        (26, F8E4M3Fnuz),
        (28, F8E5M2Fnuz),
    ];
    known.into_iter().find(|&(known, _)| known == code).map(|(_, dtype)| dtype)
}

/// The index that a file of this name belongs to, if it is a data shard.
pub(super) fn index_of(name: &str) -> Option<String> {
    let (prefix, numbers) = name.rsplit_once(".data-")?;
    let (shard, count) = numbers.split_once("-of-")?;
    (shard.parse::<u32>().is_ok() && count.parse::<u32>().is_ok()).then(|| format!("{prefix}.index"))
}

/// An index starts with the entry of the empty key, whose first field is the shard count.
pub(super) fn starts_like_index(head: &[u8]) -> bool {
    matches!(head, [0, 0, 6..=9, 0x08, 1..=127, 0x1a | 0x10, ..])
}

struct Bundle<'a> {
    entries: BTreeMap<Vec<u8>, Vec<u8>>,
    shards: Vec<&'a UploadedFile>,
    big_endian: bool,
    unclaimed: u64,
}

pub(super) fn read(file: &Region, reading: &mut Reading) -> Result<Value> {
    let mut table = Table::new(file);
    let header = table.first()?.filter(|(key, _)| key.is_empty()).and_then(|(_, value)| Header::decode(&*value).ok());
    let header = header.filter(|header| header.shards > 0).ok_or_else(|| {
        ReadError::Unsupported(
            "this is a V1 TensorFlow checkpoint, from before `.index` files; restore it and save it again with `write_version=2`".into(),
        )
    })?;
    within(header.shards.into(), 10_000, "the number of data shards")?;
    let name = reading.name.rsplit('/').next().unwrap_or_default();
    let prefix = name.strip_suffix(".index").unwrap_or(name);
    let names: Vec<String> =
        (0..header.shards).map(|shard| format!("{prefix}.data-{shard:05}-of-{:05}", header.shards)).collect();
    let shards = reading.siblings(&names)?;
    let unclaimed = shards.iter().map(|shard| shard.region.len()).sum();
    let mut bundle = Bundle { entries: table.all()?, shards, big_endian: header.big_endian, unclaimed };
    // The pieces of partitioned variables lie under keys that start with NUL.
    let keys: Vec<Vec<u8>> =
        bundle.entries.keys().filter(|key| key.first().is_some_and(|&byte| byte != 0)).cloned().collect();
    let mut found = Vec::new();
    let mut paths = graph::model_paths(&bundle)?;
    for key in keys {
        let name = String::from_utf8_lossy(&key).into_owned();
        let entry = bundle.entry(&key, &name)?;
        let value = match bundle.view(&entry) {
            Some(view) if entry.slices.is_empty() => {
                let data = bundle.data(&entry, &name)?;
                reading.array(&name, data, view)?
            }
            Some(view) => slices::join(&mut bundle, &key, &entry, view, reading)?,
            None if matches!(entry.dtype, STRING | VARIANT) => {
                bundle.locate(&entry, &name)?;
                continue;
            }
            None => {
                Value::Opaque(if matches!(entry.dtype, 11..=13 | 15 | 16) { Opaque::Quantized } else { Opaque::Custom })
            }
        };
        // Beside variables, the object graph saves the contents of tables and iterators.
        if !name.contains("/.ATTRIBUTES/") || name.ends_with("/VARIABLE_VALUE") {
            found.push((paths.remove(&name).unwrap_or(name), value));
        } else {
            reading.found.unlisted.push(name);
        }
    }
    let root = arrays::tensorflow(found, reading);
    reading.finish("tf-bundle", root)
}

impl Bundle<'_> {
    fn entry(&self, key: &[u8], name: &str) -> Result<Entry> {
        let bytes =
            self.entries.get(key).ok_or_else(|| corrupt(format!("a piece of `{name}` is missing from the index")))?;
        Entry::decode(bytes.as_slice())
            .map_err(|error| corrupt(format!("the index entry of `{name}` is invalid: {error}")))
    }

    fn view(&self, entry: &Entry) -> Option<View> {
        let shape = entry.shape.iter().flat_map(|shape| &shape.dimensions).map(|dimension| dimension.size).collect();
        Some(View { swap: self.big_endian, ..View::new(0, dtype(entry.dtype)?, shape) })
    }

    fn locate(&self, entry: &Entry, name: &str) -> Result<Region> {
        let shard = self.shards.get(entry.shard as usize).ok_or_else(|| corrupt(format!("`{name}` is in no shard")))?;
        shard
            .region
            .slice(entry.offset, entry.size, format_args!("`{name}`"))
            .map_err(|error| error.in_file(&shard.name))
    }

    /// An entry's bytes, checked against its CRC.
    fn data(&mut self, entry: &Entry, name: &str) -> Result<Region> {
        let data = self.locate(entry, name)?;
        self.unclaimed = self.unclaimed.checked_sub(data.len()).ok_or_else(|| corrupt("its tensors overlap"))?;
        let mut crc = 0;
        data.for_each_block(|block| crc = crc32c::crc32c_append(crc, block))?;
        if masked(crc) == entry.crc { Ok(data) } else { Err(ReadError::Checksum(name.into())) }
    }
}
