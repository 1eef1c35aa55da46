//! The rules that find the weights inside a training checkpoint.

use std::sync::Arc;

use super::left_out::left_out;
use super::state::{is_optimizer, is_scalar, is_set_aside};
use super::{Flattened, NormalizeError, Path, complete, members, top_keys};
use crate::formats::Checkpoint;
use crate::records::Warning;
use crate::tensor::{Group, Kind, Marks, Opaque, Value};

const WRAPPERS: [&str; 9] =
    ["state_dict", "model_state_dict", "model_state", "model", "module", "net", "network", "weights", "params"];

pub struct Selection {
    /// The dotted key that holds the weights, unless the root does.
    pub key: Option<String>,
    /// Indices into the flattened leaves, each with its keys below `key`.
    pub members: Vec<(usize, Path)>,
    pub warnings: Vec<Warning>,
}

/// Chooses the weights: those under `key` if it is given, else by the rules. Every other tensor is training state,
/// or is named in a warning.
pub fn select(checkpoint: &Checkpoint, flat: &Flattened, key: Option<&str>) -> Result<Selection, NormalizeError> {
    let paths = flat.leaves.iter().map(|(path, _)| path);
    let root = checkpoint.root.group().filter(|root| root.tensors > 0).ok_or(NormalizeError::NoTensors)?;
    let (key, members) = match key.or(checkpoint.weights_key.as_deref()) {
        Some(key) => (Some(key.to_owned()), members(paths.clone(), key)?),
        None if !checkpoint.components.is_empty() => (None, paths.clone().cloned().enumerate().collect()),
        None => by_rules(root, &checkpoint.marks),
    };
    let chosen: Vec<&(Path, &Value)> = members.iter().map(|(index, _)| &flat.leaves[*index]).collect();
    if chosen.iter().all(|(_, value)| matches!(value, Value::Opaque(Opaque::Uninitialized))) {
        return Err(NormalizeError::NoWeights(top_keys(paths)));
    }
    let mut warnings = Vec::from_iter(complete::check(checkpoint, &chosen)?);
    warnings.extend(left_out(checkpoint, flat, &members));
    Ok(Selection { key, members, warnings })
}

fn by_rules(root: &Group, marks: &Marks) -> (Option<String>, Vec<(usize, Path)>) {
    if is_optimizer(root) {
        return (None, Vec::new());
    }
    let mut children = candidates(root, 0);
    let mut path = Path::new();
    loop {
        let is_group = |child: &Child| child.value.group().is_some();
        if children.iter().any(is_group) && children.iter().all(|it| is_group(it) || is_scalar(it.value, marks)) {
            children.retain(is_group);
        }
        let wrapper = WRAPPERS.iter().find_map(|name| children.iter().find(|it| &**it.key == *name && is_group(it)));
        let inner = wrapper.or(children.first().filter(|_| children.len() == 1));
        let Some((child, group)) = inner.and_then(|child| Some((child, child.value.group()?))) else { break };
        path.push(child.key.clone());
        children = candidates(group, child.first);
    }
    let mut members = Vec::new();
    children.iter().for_each(|child| take(child, &mut Path::new(), &mut members));
    ((!path.is_empty()).then(|| path.join(".")), members)
}

struct Child<'a> {
    key: &'a Arc<str>,
    value: &'a Value,
    /// The index of its first leaf.
    first: usize,
}

/// A group's entries that hold tensors outside foreign objects and what is set aside.
fn candidates(group: &Group, mut first: usize) -> Vec<Child<'_>> {
    let mut children = Vec::new();
    for (key, value) in &group.entries {
        if holds_weights(key, value) {
            children.push(Child { key, value, first });
        }
        first += value.tensors() as usize;
    }
    children
}

fn holds_weights(key: &str, value: &Value) -> bool {
    match value.group() {
        Some(group) if group.tensors == 0 || matches!(group.kind, Kind::Object(_)) => false,
        Some(group) => !is_set_aside(key, group) && group.entries.iter().any(|(key, value)| holds_weights(key, value)),
        None => value.tensors() > 0,
    }
}

fn take(child: &Child, path: &mut Path, members: &mut Vec<(usize, Path)>) {
    path.push(child.key.clone());
    match child.value.group() {
        Some(group) => candidates(group, child.first).iter().for_each(|inner| take(inner, path, members)),
        None => members.push((child.first, path.clone())),
    }
    path.pop();
}
