//! Reads safetensors: a length, a JSON header, and tensors that tile the rest of the file.

use std::collections::{BTreeMap, HashSet};
use std::fmt;

use serde::Deserialize;
use serde::de::{Error, MapAccess, Visitor};

use super::detect::check_end;
use super::error::{ReadError, Result, corrupt, within};
use super::reading::Reading;
use super::{Region, limits};
use crate::tensor::{Dtype, Opaque, Value, View};

#[derive(Deserialize)]
struct Described {
    dtype: String,
    shape: Vec<u64>,
    data_offsets: (u64, u64),
}

#[derive(Default)]
struct Header {
    metadata: BTreeMap<String, String>,
    tensors: Vec<(String, Described)>,
}

pub(super) fn detect(head: &[u8]) -> bool {
    let json = head.get(8..).unwrap_or_default().trim_ascii_start();
    head.get(5..8) == Some(&[0; 3])
        && json.starts_with(b"{")
        && matches!(json[1..].trim_ascii_start(), [b'"' | b'}', ..] | [])
}

pub(super) fn read(file: &Region, reading: &mut Reading) -> Result<Value> {
    let (header, len) = header(file)?;
    tensors(header, &file.after(len), reading)
}

/// What [`read`] will give if the file goes on as its header says.
pub(super) fn forecast(start: &Region, reading: &mut Reading) -> Result<Value> {
    let (header, len) = header(start)?;
    let end = header.tensors.last().map_or(0, |(_, described)| described.data_offsets.1);
    tensors(header, &start.endless().after(len).first(end), reading)
}

/// The header, with its tensors in the order of their data, and where that data starts.
fn header(file: &Region) -> Result<(Header, u64)> {
    let len =
        file.head(8)?.try_into().map(u64::from_le_bytes).map_err(|_| ReadError::Truncated("the header".into()))?;
    within(len, limits::STRUCTURE_BYTES, "the size in bytes of the safetensors header")?;
    let json = file.slice(8, len, "the safetensors header")?.structure()?;
    let mut header: Header = serde_json::from_slice(&json)
        .map_err(|error| corrupt(format!("the safetensors header is invalid: {error}")))?;
    header.tensors.sort_by_key(|(_, described)| described.data_offsets);
    Ok((header, 8 + len))
}

fn tensors(mut header: Header, data: &Region, reading: &mut Reading) -> Result<Value> {
    let mut position = 0;
    let mut entries = Vec::new();
    for (name, Described { dtype, mut shape, data_offsets: (start, end) }) in header.tensors {
        if start != position || end < start {
            return Err(corrupt(format!("tensor `{name}` overlaps another, or follows a gap")));
        }
        position = end;
        let region = data.slice(start, end - start, format_args!("tensor `{name}`"))?;
        let value = match (Dtype::find(|known| known.safetensors() == Some(&dtype)), shape.last_mut()) {
            (Some(Dtype::F4x2), Some(last)) if *last % 2 == 0 => {
                *last /= 2;
                reading.array(&name, region, View::new(0, Dtype::F4x2, shape))?
            }
            (Some(Dtype::F4x2), _) => Value::Opaque(Opaque::Custom),
            (Some(dtype), _) => reading.array(&name, region, View::new(0, dtype, shape))?,
            (None, _) if dtype.starts_with("F6_") => Value::Opaque(Opaque::Custom),
            (None, _) => {
                return Err(ReadError::Unsupported(format!("tensor `{name}` has the unknown dtype `{dtype}`")));
            }
        };
        entries.push((name, value));
    }
    if position != data.len() {
        check_end(&data.after(position), reading)?;
        return Err(corrupt(format!("{} bytes follow the last tensor", data.len() - position)));
    }
    reading.found.metadata.append(&mut header.metadata);
    reading.finish("safetensors", Value::mapping(entries))
}

/// By hand, because a map would silently keep one of two tensors with the same name.
impl<'de> Deserialize<'de> for Header {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Header::default())
    }
}

impl<'de> Visitor<'de> for Header {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a map of tensors")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Self, A::Error> {
        let mut seen = HashSet::new();
        while let Some(name) = map.next_key::<String>()? {
            if !seen.insert(name.clone()) {
                return Err(A::Error::custom(format!("`{name}` occurs twice")));
            } else if name == "__metadata__" {
                self.metadata = map.next_value::<Option<_>>()?.unwrap_or_default();
            } else {
                self.tensors.push((name, map.next_value()?));
            }
        }
        Ok(self)
    }
}
