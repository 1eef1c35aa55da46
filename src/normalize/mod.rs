//! Decides which tensors of an upload are its weights, and what they are called. No tensor's data is read.
//!
//! Every tensor of an upload is served, or is training state by its structure, or is named in a warning.

mod complete;
mod components;
mod files;
mod layers;
mod left_out;
mod names;
mod quantized;
mod select;
mod state;
#[cfg(test)]
mod tests;
mod wrappers;

use std::sync::Arc;

pub use components::{MODULE_INDEX, PIPELINE_INDEX};
pub use files::{ModelSave, Opened, Wanted, is_training_file, is_usual_name, models, open, open_beside};
pub use layers::norm_layers;
pub use names::{Naming, Renamed};
pub use quantized::{Quantized, quantized};
pub use select::{Selection, select};
pub use state::{is_master_key, is_scalar};

use crate::records::quoted;
use crate::tensor::{Kind, Value};

/// The keys that lead from the root of a checkpoint to one of its values.
pub type Path = Vec<Arc<str>>;

#[derive(Debug, thiserror::Error)]
pub enum NormalizeError {
    #[error("the file holds no tensors; upload what `torch.save(model.state_dict(), path)` or its like wrote")]
    NoTensors,
    #[error("the file holds no model weights, only other state; to publish that, set `key` to one of {}", quoted(.0))]
    NoWeights(Vec<String>),
    #[error("no tensors are under key `{key}`; the keys that hold some are {}", quoted(.known))]
    UnknownKey { key: String, known: Vec<String> },
    #[error(
        "`{first}` and `{second}` are different tensors, and both would be named `{name}`; set `keep_names=true`, or choose one group with `key`"
    )]
    Collision { name: String, first: String, second: String },
    #[error("`{name}` is {what}, not the whole values; {remedy}")]
    Incomplete { name: String, what: &'static str, remedy: &'static str },
    #[error(
        "{0}, so the ranks hold no one model; if they are of one save, make them equal before saving, as `SyncBatchNorm` does"
    )]
    Disagreement(String),
    #[error(
        "the names of the component `{0}` cannot be told from the others'; publish it without `strip`, or name one component's file with `weights`"
    )]
    ComponentNames(String),
    #[error("the tensors' keys are over the limit of {MAX_NAME} bytes for one name, or of {} MiB for all", MAX_NAMES >> 20)]
    NamesTooLong,
}

impl NormalizeError {
    pub fn code(&self) -> &'static str {
        match self {
            Self::NoTensors => "no_tensors",
            Self::NoWeights(_) => "no_weights",
            Self::UnknownKey { .. } => "unknown_key",
            Self::Collision { .. } | Self::ComponentNames(_) => "name_collision",
            Self::Incomplete { .. } => "incomplete_weights",
            Self::Disagreement(_) => "mismatched_ranks",
            Self::NamesTooLong => "limit_exceeded",
        }
    }
}

pub const MAX_NAME: usize = 4096;
const MAX_NAMES: usize = 128 << 20;

/// Every tensor and opaque entry of a checkpoint in file order, and every `_metadata` record of its state dicts.
#[derive(Default)]
pub struct Flattened<'a> {
    pub leaves: Vec<(Path, &'a Value)>,
    pub modules: Vec<(Path, &'a Value)>,
    bytes: usize,
}

impl<'a> Flattened<'a> {
    pub fn of(root: &'a Value) -> Result<Self, NormalizeError> {
        let mut flattened = Self::default();
        if root.tensors() > 0 {
            flattened.visit(root, &mut Path::new())?;
        }
        Ok(flattened)
    }

    fn visit(&mut self, value: &'a Value, path: &mut Path) -> Result<(), NormalizeError> {
        let Some(group) = value.group() else {
            self.count(path)?;
            self.leaves.push((path.clone(), value));
            return Ok(());
        };
        for (prefix, record) in group.modules.iter().flat_map(|modules| &modules.entries) {
            let path = [path.as_slice(), std::slice::from_ref(prefix)].concat();
            self.count(&path)?;
            self.modules.push((path, record));
        }
        for (key, child) in group.entries.iter().filter(|(_, child)| child.tensors() > 0) {
            path.push(key.clone());
            self.visit(child, path)?;
            path.pop();
        }
        Ok(())
    }

    fn count(&mut self, path: &Path) -> Result<(), NormalizeError> {
        let len: usize = path.iter().map(|key| key.len()).sum();
        self.bytes += len + path.len() * size_of::<Arc<str>>();
        if len > MAX_NAME || self.bytes > MAX_NAMES { Err(NormalizeError::NamesTooLong) } else { Ok(()) }
    }
}

/// Puts a checkpoint's root in the form that the rules expect: a group.
pub fn as_group(root: Value) -> Value {
    match &root {
        _ if root.is_leaf() => Value::mapping([("tensor", root)]),
        Value::Group(group) if matches!(group.kind, Kind::Object(_)) => Value::mapping(group.entries.clone()),
        _ => root,
    }
}

/// How many leading keys of `path` spell the dotted `key`, if they do.
pub fn under_key(path: &[Arc<str>], key: &str) -> Option<usize> {
    let mut rest = key;
    for (index, part) in path.iter().enumerate() {
        rest = rest.strip_prefix(&**part)?;
        if rest.is_empty() {
            return Some(index + 1);
        }
        rest = rest.strip_prefix('.')?;
    }
    None
}

/// The indices of the paths under a dotted key, each with the keys that name it there.
/// A key that leads straight to a tensor names it `tensor`.
pub fn members<'a>(
    paths: impl Iterator<Item = &'a Path> + Clone,
    key: &str,
) -> Result<Vec<(usize, Path)>, NormalizeError> {
    let relative = |path: &Path| {
        let rest = &path[under_key(path, key)?..];
        Some(if rest.is_empty() { vec!["tensor".into()] } else { rest.to_vec() })
    };
    let found: Vec<_> = paths.clone().enumerate().filter_map(|(index, path)| Some((index, relative(path)?))).collect();
    if found.is_empty() {
        return Err(NormalizeError::UnknownKey { key: key.into(), known: top_keys(paths) });
    }
    Ok(found)
}

fn top_keys<'a>(paths: impl Iterator<Item = &'a Path>) -> Vec<String> {
    let keys: indexmap::IndexSet<&str> = paths.filter_map(|path| path.first()).map(|key| &**key).collect();
    keys.into_iter().map(String::from).collect()
}
