//! Reads a set of shards as one checkpoint: through their JSON index, or else by the numbers in their names.
//! A set is read whole or refused.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::sync::Arc;

use indexmap::IndexMap;
use serde::Deserialize;

use super::detect::Container;
use super::error::{ReadError, Result, corrupt, within};
use super::reading::{Reading, sibling};
use super::{Region, hdf5, limits};
use crate::records::{quoted, split_path};
use crate::tensor::{Group, Kind, Value};

/// A name such as `model-00002-of-00005.safetensors`.
#[derive(Debug, PartialEq)]
pub(super) struct Numbered<'a> {
    before: &'a str,
    digits: &'a str,
    after: &'a str,
    pub count: u64,
}

impl<'a> Numbered<'a> {
    pub fn of(path: &'a str) -> Option<Self> {
        let (start, rest) = path.split_at(path.rfind("-of-").max(path.rfind("_of_"))?);
        let before = start.trim_end_matches(|c: char| c.is_ascii_digit());
        let digits = &start[before.len()..];
        let count = rest["-of-".len()..].split(|c: char| !c.is_ascii_digit()).next()?.parse().ok()?;
        // `fold-1-of-5.pt` is a whole model. Shards have padded numbers, or the usual name of a model.
        let is_usual = matches!(split_path(before).1, "model-" | "pytorch_model-");
        let counted = before.trim_end_matches(['-', '_', '=']);
        let is_progress = ["epoch", "step", "iter"].iter().any(|word| counted.ends_with(word));
        let is_padded = digits.len() >= 5 && !is_progress;
        let is_shard = (is_padded || is_usual) && digits.parse::<u64>().ok()? <= count && !rest.contains('/');
        is_shard.then_some(Self { before, digits, after: rest, count })
    }

    /// What all the names of its set have in common.
    pub fn set(&self) -> (&'a str, &'a str) {
        (self.before, self.after)
    }

    pub fn number(&self) -> Option<u64> {
        self.digits.parse().ok()
    }

    pub fn is_one_of_several(&self) -> bool {
        self.count > 1 || self.number() == Some(0)
    }

    fn nth(&self, number: u64) -> String {
        format!("{}{number:0width$}{}", self.before, self.after, width = self.digits.len())
    }
}

#[derive(Deserialize)]
struct Index {
    weight_map: serde_json::Map<String, serde_json::Value>,
}

impl Index {
    fn parse(file: &Region) -> Result<Option<Self>> {
        let bytes = file.structure()?;
        Ok(serde_json::from_slice(bytes.strip_prefix(b"\xef\xbb\xbf").unwrap_or(&bytes)).ok())
    }

    /// The keys that each shard holds. Keras gives a list of shards for each layer.
    fn shards(&self) -> Result<BTreeMap<String, Vec<&str>>> {
        let mut shards = BTreeMap::<String, Vec<&str>>::new();
        for (key, listed) in &self.weight_map {
            for shard in listed.as_array().map_or(std::slice::from_ref(listed), Vec::as_slice) {
                let shard = shard.as_str().ok_or_else(|| corrupt(format!("the index names no shard for `{key}`")))?;
                shards.entry(shard.into()).or_default().push(key);
            }
        }
        Ok(shards)
    }
}

pub(super) fn is_index(file: &Region, head: &[u8]) -> Result<bool> {
    let mentioned = head.windows(12).any(|word| word == b"\"weight_map\"");
    Ok(mentioned && file.len() <= limits::STRUCTURE_BYTES && Index::parse(file)?.is_some())
}

/// The paths of the shards that an index lists.
pub(super) fn listed(name: &str, file: &Region) -> Result<Vec<String>> {
    let Some(index) = Index::parse(file)? else { return Ok(Vec::new()) };
    Ok(index.shards().unwrap_or_default().keys().map(|shard| sibling(name, shard)).collect())
}

pub(super) fn read_index(file: &Region, reading: &mut Reading) -> Result<Value> {
    let index = Index::parse(file)?.ok_or_else(|| corrupt("the shard index is not valid JSON"))?;
    let shards = index.shards()?;
    let root = join(&shards, reading)?;
    check_numbers(reading)?;
    Ok(root)
}

/// Reads the whole set that a shard belongs to.
pub(super) fn read_numbered(shard: &Numbered, reading: &mut Reading) -> Result<Value> {
    within(shard.count, limits::FILES as u64, "the number of shards")?;
    let present: HashSet<&str> = reading.files.iter().map(|file| file.name.as_str()).collect();
    // Those that count from 0 may or may not reach the count, so only their index can tell that none is missing.
    let has_zeroth = present.contains(shard.nth(0).as_str());
    let names: Vec<String> = (u64::from(!has_zeroth)..=shard.count).map(|number| shard.nth(number)).collect();
    let missing = quoted(names.iter().filter(|name| !present.contains(name.as_str())));
    if !missing.is_empty() {
        return Err(ReadError::Part {
            what: format!("one shard of {}, without {missing}", shard.count),
            remedy: "send all the shards and their index together, with `statehouse push FOLDER` or `curl -F file=@A -F file=@B`, or to one draft",
        });
    }
    let root = join(&names.iter().map(|name| (split_path(name).1.into(), Vec::new())).collect(), reading)?;
    // GGUF never has one.
    if !reading.found.format.starts_with("gguf") {
        let message = format!("no index came with the shards {}; they were joined by their numbers", quoted(&names));
        reading.warn("no_shard_index", message);
    }
    Ok(root)
}

/// An index must account for all the shards that their names count.
fn check_numbers(reading: &mut Reading) -> Result<()> {
    let files = reading.files;
    let read: Vec<Numbered> =
        reading.found.files.iter().filter_map(|&index| Numbered::of(&files[index].name)).collect();
    let sets: BTreeSet<_> = read.iter().map(Numbered::set).collect();
    let unread = files.iter().enumerate().filter(|(index, _)| !reading.found.files.contains(index));
    let unlisted = quoted(
        unread.map(|(_, file)| &file.name).filter(|name| Numbered::of(name).is_some_and(|it| sets.contains(&it.set()))),
    );
    if !unlisted.is_empty() {
        return Err(ReadError::Part {
            what: format!("an index that leaves out the shards {unlisted}"),
            remedy: "send the index that was saved with them, or none",
        });
    }
    if let Some(count) = read.iter().map(|shard| shard.count).max().filter(|&count| count > read.len() as u64) {
        let message = format!("the shards' names count {count}, but the index lists only {}", read.len());
        reading.warn("possible_shard", message);
    }
    Ok(())
}

/// Reads the shards, each with the keys that it must hold, into one mapping.
fn join(shards: &BTreeMap<String, Vec<&str>>, reading: &mut Reading) -> Result<Value> {
    let files = reading.siblings(&Vec::from_iter(shards.keys().cloned()))?;
    let mut merged = IndexMap::<Arc<str>, Value>::new();
    let mut modules = None;
    let mut is_hdf5 = false;
    for ((name, promised), file) in shards.iter().zip(files) {
        let root = Container::detect(&file.region).and_then(|container| match container {
            Container::Zip | Container::TorchLegacy | Container::Safetensors | Container::Gguf => {
                container.read(&file.region, reading)
            }
            Container::Hdf5 => {
                is_hdf5 = true;
                hdf5::datasets(&file.region, reading).map(Value::mapping)
            }
            _ => Err(corrupt("a shard must be a PyTorch, safetensors, GGUF or HDF5 file")),
        });
        let root = root.map_err(|error| error.in_file(&file.name))?;
        if root.group().is_none() {
            return Err(corrupt(format!("the shard `{name}` is not a mapping of tensors")));
        }
        // Keras lists each layer's group, from the root.
        let keys = root.entries().iter().map(|(key, _)| &**key);
        let present: HashSet<&str> = keys.map(|key| if is_hdf5 { split_path(key).0 } else { key }).collect();
        let holds = |key: &str| match is_hdf5 {
            true => present.contains(format!("{}/", key.trim_matches('/')).as_str()),
            false => present.contains(key),
        };
        if let Some(key) = promised.iter().find(|key| !holds(key)) {
            return Err(corrupt(format!("the index puts `{key}` in `{name}`, which does not hold it")));
        }
        for (key, value) in root.entries() {
            if merged.insert(key.clone(), value.clone()).is_some_and(|earlier| earlier.tensors() + value.tensors() > 0)
            {
                return Err(corrupt(format!("`{key}` is in `{name}` and in another shard too")));
            }
        }
        modules = modules.or(root.group().and_then(|group| group.modules.clone()));
    }
    let root = match is_hdf5 {
        true => hdf5::arrange(merged.into_iter().map(|(key, value)| (key.to_string(), value)).collect(), reading)?,
        false => Group { modules, ..Group::new(Kind::Mapping, merged.into_iter().collect()) }.into(),
    };
    let format = format!("{}-sharded", reading.found.format);
    reading.finish(&format, root)
}

#[cfg(test)]
mod tests {
    use super::Numbered;

    #[test]
    fn a_shard_is_told_from_a_numbered_model() {
        let second = |path| Numbered::of(path).map(|shard| (shard.nth(2), shard.count));
        assert_eq!(second("a/unet-00001-of-00003.fp16.bin"), Some(("a/unet-00002-of-00003.fp16.bin".into(), 3)));
        assert_eq!(second("model-00001-of-000163.safetensors").unwrap().1, 163);
        assert_eq!(second("model_00001_of_00003.pt"), Some(("model_00002_of_00003.pt".into(), 3)));
        assert_eq!(second("pytorch_model-1-of-2.bin"), Some(("pytorch_model-2-of-2.bin".into(), 2)));
        for whole in [
            "fold-1-of-5.pt",
            "mixture-of-8.pt",
            "run-00001-of-00002/model.pt",
            "model--of-2.pt",
            "epoch-00003-of-00010.pt",
        ] {
            assert_eq!(second(whole), None, "{whole}");
        }
    }
}
