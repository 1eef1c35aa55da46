//! The state dict in a `.pt2` archive of `torch.export.save`: raw storages, and JSON that gives each tensor's view.

use std::collections::HashMap;

use indexmap::IndexMap;
use serde::Deserialize;

use crate::formats::error::{Result, corrupt};
use crate::formats::reading::Reading;
use crate::formats::zip::{Archive, Entry};
use crate::tensor::{Dtype, Value, View};

pub const FORMAT: &str = "torch-export";
const STRIDED: u32 = 7;

#[derive(Deserialize)]
struct Payloads {
    config: IndexMap<String, Payload>,
}

#[derive(Deserialize)]
struct Payload {
    path_name: String,
    use_pickle: bool,
    tensor_meta: Option<Meta>,
}

#[derive(Deserialize)]
struct Meta {
    dtype: u32,
    layout: u32,
    sizes: Vec<Int>,
    strides: Vec<Int>,
    storage_offset: Int,
}

#[derive(Deserialize)]
struct Int {
    as_int: u64,
}

/// By its number in the export schema, which is not ATen's.
fn dtype_of(number: u32) -> Option<Dtype> {
    use Dtype::*;
    match number {
        1..=13 => Some([U8, I8, I16, I32, I64, F16, F32, F64, C32, C64, C128, Bool, BF16][number as usize - 1]),
        28..=32 => Some([U16, F8E4M3, F8E5M2, F8E4M3Fnuz, F8E5M2Fnuz][number as usize - 28]),
        _ => None,
    }
}

impl Payload {
    /// On storage 0. Nothing for a tensor subclass, which is pickled.
    fn view(&self) -> Option<View> {
        let meta = self.tensor_meta.as_ref().filter(|meta| !self.use_pickle && meta.layout == STRIDED)?;
        let dtype = dtype_of(meta.dtype).filter(|_| meta.sizes.len() == meta.strides.len())?;
        let numbers = |ints: &[Int]| ints.iter().map(|int| int.as_int).collect();
        let offset = meta.storage_offset.as_int.checked_mul(dtype.size())?;
        Some(View { offset, ..View::new(0, dtype, numbers(&meta.sizes)) }.strided(numbers(&meta.strides)))
    }
}

fn payloads(entry: &Entry, reading: &Reading) -> Result<Payloads> {
    serde_json::from_slice(&entry.contents(reading.scratch)?.structure()?)
        .map_err(|error| corrupt(format!("`{}` cannot be read ({error})", entry.name)))
}

/// Nothing, unless the archive is one program with plain tensors, as PyTorch writes it since 2.9.
pub fn read_export(archive: &Archive, reading: &mut Reading) -> Result<Option<Value>> {
    let configs = Vec::from_iter(archive.entries().filter(|entry| entry.name.ends_with("_weights_config.json")));
    let [config] = configs[..] else { return Ok(None) };
    let Some(folder) = config.name.strip_suffix("data/weights/model_weights_config.json") else { return Ok(None) };
    let Some(order) = archive.get(&format!("{folder}byteorder")) else { return Ok(None) };
    if order.contents(reading.scratch)?.head(16)? != b"little" {
        return Ok(None);
    }
    let mut storages = HashMap::new();
    let mut tensors = Vec::new();
    for (name, payload) in payloads(config, reading)?.config {
        let Some(view) = payload.view() else { return Ok(None) };
        let path = format!("{folder}data/weights/{}", payload.path_name);
        if !storages.contains_key(&path) {
            let entry = archive.get(&path).ok_or_else(|| corrupt(format!("the values of `{name}` are missing")))?;
            let index = reading.storage(&path, entry.unchecked(reading.scratch)?)?;
            reading.found.storages[index as usize].crc32 = entry.crc32;
            storages.insert(path.clone(), index);
        }
        tensors.push((name, reading.tensor(View { storage: storages[&path], ..view })?));
    }
    if let Some(constants) = archive.get(&format!("{folder}data/constants/model_constants_config.json")) {
        let names = payloads(constants, reading)?.config.into_keys();
        reading.found.unlisted.extend(names);
    }
    reading.finish(FORMAT, Value::mapping(tensors)).map(Some)
}
