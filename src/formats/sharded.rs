//! Reads a set of `.bin` or `.safetensors` shards through their JSON index.

use std::collections::HashSet;
use std::sync::Arc;

use indexmap::{IndexMap, IndexSet};
use serde::Deserialize;

use super::detect::Container;
use super::error::{Result, corrupt};
use super::reading::Reading;
use super::{Region, limits};
use crate::tensor::{Group, Kind, Value};

#[derive(Deserialize)]
struct Index {
    weight_map: serde_json::Map<String, serde_json::Value>,
}

fn parse(file: &Region) -> Result<Option<Index>> {
    let bytes = file.structure()?;
    Ok(serde_json::from_slice(bytes.strip_prefix(b"\xef\xbb\xbf").unwrap_or(&bytes)).ok())
}

pub(super) fn detect(file: &Region, head: &[u8]) -> Result<bool> {
    let mentioned = head.windows(12).any(|word| word == b"\"weight_map\"");
    Ok(mentioned && file.len() <= limits::STRUCTURE_BYTES && parse(file)?.is_some())
}

pub(super) fn read(file: &Region, reading: &mut Reading) -> Result<Value> {
    let index = parse(file)?.ok_or_else(|| corrupt("the shard index is not valid JSON"))?;
    let shard_of = |(name, shard): (&String, &serde_json::Value)| {
        shard.as_str().map(String::from).ok_or_else(|| corrupt(format!("the index names no shard for `{name}`")))
    };
    let mut names: Vec<String> =
        index.weight_map.iter().map(shard_of).collect::<Result<IndexSet<_>>>()?.into_iter().collect();
    names.sort();
    let (mut merged, mut modules) = (IndexMap::<Arc<str>, Value>::new(), None);
    for (name, shard) in names.iter().zip(reading.siblings(&names)?) {
        let root = Container::detect(&shard.region).and_then(|container| match container {
            Container::Zip | Container::TorchLegacy | Container::Safetensors => container.read(&shard.region, reading),
            _ => Err(corrupt("a shard must be a PyTorch or safetensors file")),
        });
        let root = root.map_err(|error| error.in_file(&shard.name))?;
        let present: HashSet<&str> = root.entries().iter().map(|(key, _)| &**key).collect();
        if let Some((key, _)) =
            index.weight_map.iter().find(|(key, shard)| *shard == name && !present.contains(key.as_str()))
        {
            return Err(corrupt(format!("the index puts `{key}` in `{name}`, which does not hold it")));
        }
        for (key, value) in root.entries() {
            if merged.insert(key.clone(), value.clone()).is_some() && value.tensors() > 0 {
                return Err(corrupt(format!("`{key}` is in `{name}` and in another shard too")));
            }
        }
        modules = modules.or(root.group().and_then(|group| group.modules.clone()));
    }
    let format = format!("{}-sharded", reading.found.format);
    reading.finish(&format, Group { modules, ..Group::new(Kind::Mapping, merged.into_iter().collect()) }.into())
}
