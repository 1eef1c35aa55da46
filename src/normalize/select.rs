//! The rules that find the weights inside a training checkpoint.

use std::collections::HashSet;
use std::sync::Arc;

use super::{Flattened, NormalizeError, Path, members, top_keys, under_key};
use crate::tensor::{Group, Kind, Opaque, Value, Warning, quoted};

const WRAPPERS: [&str; 9] =
    ["state_dict", "model_state_dict", "model_state", "model", "module", "net", "network", "weights", "params"];

pub struct Selection {
    /// The dotted key that holds the weights, unless the root does.
    pub key: Option<String>,
    /// Indices into the flattened leaves, each with its keys below `key`.
    pub members: Vec<(usize, Path)>,
    pub warnings: Vec<Warning>,
}

pub fn is_master_key(key: &str) -> bool {
    let key = key.to_lowercase().replace([' ', '-'], "_");
    key.split('.').any(|key| {
        ["master_param", "master_weight", "fp32_from_fp16", "fp32_groups"].iter().any(|word| key.contains(word))
            || matches!(key, "master" | "masters")
    })
}

fn is_training_key(key: &str) -> bool {
    let lower = key.to_lowercase();
    ["optim", "sched", "scaler", "rng"].iter().any(|word| lower.contains(word))
        || matches!(lower.as_str(), "opt" | "amp" | "loops" | "callbacks")
        || is_master_key(key)
}

fn is_training_state(key: &str, group: &Group) -> bool {
    is_training_key(key) || is_optimizer(group)
}

/// PyTorch's optimizers have `param_groups`. Paddle's hold accumulators named after their parameters.
fn is_optimizer(group: &Group) -> bool {
    let accumulators =
        ["_moment1_0", "_moment2_0", "_moment_0", "_velocity_0", "_pow_acc_0", "_mean_square_0", "_momentum_0"];
    let first = group.entries.iter().find(|(_, value)| matches!(value, Value::Tensor(_)));
    group.get("param_groups").is_some()
        || first.is_some_and(|(key, _)| key.contains('.') && accumulators.iter().any(|end| key.ends_with(end)))
}

/// Chooses the weights: those under `key` if it is given, else by the rules.
pub fn select(root: &Value, flat: &Flattened, key: Option<&str>) -> Result<Selection, NormalizeError> {
    let paths = flat.leaves.iter().map(|(path, _)| path);
    let root = root.group().filter(|root| root.tensors > 0).ok_or(NormalizeError::NoTensors)?;
    let (key, members) = match key {
        Some(key) => (Some(key.to_owned()), members(paths.clone(), key)?),
        None => by_rules(root),
    };
    let chosen = || members.iter().map(|(index, _)| &flat.leaves[*index]);
    if chosen().all(|(_, value)| matches!(value, Value::Opaque(Opaque::Uninitialized))) {
        return Err(NormalizeError::NoWeights(top_keys(paths)));
    }
    for (path, value) in chosen() {
        let last = path.last().and_then(|key| key.rsplit('.').next()).unwrap_or_default();
        let what = match value {
            Value::Opaque(kind @ (Opaque::Shard | Opaque::Meta)) => kind.describe(),
            _ if last == "_flat_param"
                || last.trim_end_matches(|c: char| c.is_ascii_digit() || c == '_') == "flat_param" =>
            {
                "a flat FSDP parameter, one rank's shard"
            }
            _ => continue,
        };
        return Err(NormalizeError::Incomplete { name: path.join("."), what });
    }
    let taken: HashSet<usize> = members.iter().map(|(index, _)| *index).collect();
    let mut omitted = Omitted { taken: &taken, key: key.as_deref(), next: 0, names: Vec::new() };
    omitted.visit(root, &mut Path::new());
    let warnings = omitted.names.chunks(20).take(50).map(|names| {
        let message = format!("not among the weights: {}; download each with `key`", quoted(names));
        Warning::new("left_out", message)
    });
    let warnings = warnings.collect();
    Ok(Selection { key, members, warnings })
}

fn by_rules(root: &Group) -> (Option<String>, Vec<(usize, Path)>) {
    if is_optimizer(root) {
        return (None, Vec::new());
    }
    let (mut group, mut first, mut path) = (root, 0, Path::new());
    loop {
        let children = candidates(group, first);
        let groups: Vec<&Child> = children.iter().filter(|child| child.value.group().is_some()).collect();
        let has_metrics =
            !groups.is_empty() && children.iter().all(|child| child.value.group().is_some() || is_single(child.value));
        let wrapper = WRAPPERS.iter().find_map(|name| groups.iter().find(|child| &**child.key == *name));
        let inner = wrapper.or(groups.first().filter(|_| has_metrics && groups.len() == 1));
        if let Some((child, inner)) = inner.and_then(|child| Some((child, child.value.group()?))) {
            path.push(child.key.clone());
            (group, first) = (inner, child.first);
            continue;
        }
        let mut members = Vec::new();
        for child in children.iter().filter(|child| !has_metrics || child.value.group().is_some()) {
            take(child, &mut Path::new(), &mut members);
        }
        return ((!path.is_empty()).then(|| path.join(".")), members);
    }
}

struct Child<'a> {
    key: &'a Arc<str>,
    value: &'a Value,
    /// The index of its first leaf.
    first: usize,
}

/// A group's entries that hold tensors outside training state and foreign objects.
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
        Some(group) => {
            !is_training_state(key, group) && group.entries.iter().any(|(key, value)| holds_weights(key, value))
        }
        None => value.tensors() > 0,
    }
}

fn is_single(value: &Value) -> bool {
    matches!(value, Value::Tensor(view) if view.numel() == 1)
}

fn take(child: &Child, path: &mut Path, members: &mut Vec<(usize, Path)>) {
    path.push(child.key.clone());
    match child.value.group() {
        Some(group) => candidates(group, child.first).iter().for_each(|inner| take(inner, path, members)),
        None => members.push((child.first, path.clone())),
    }
    path.pop();
}

/// Finds what was left out and is neither training state nor a metric.
struct Omitted<'a> {
    taken: &'a HashSet<usize>,
    key: Option<&'a str>,
    next: usize,
    names: Vec<String>,
}

impl Omitted<'_> {
    fn visit(&mut self, group: &Group, path: &mut Path) {
        for (key, value) in group.entries.iter().filter(|(_, value)| value.tensors() > 0) {
            let leaves = self.next..self.next + value.tensors() as usize;
            let count = leaves.clone().filter(|index| self.taken.contains(index)).count();
            path.push(key.clone());
            match value.group() {
                _ if count == leaves.len() => {}
                Some(inner) if count > 0 => self.visit(inner, path),
                _ if self.is_notable(key, value, path) => self.names.push(path.join(".")),
                _ => {}
            }
            path.pop();
            self.next = leaves.end;
        }
    }

    fn is_notable(&self, key: &str, value: &Value, path: &Path) -> bool {
        let beside_weights = self.key.is_some_and(|chosen| under_key(path, chosen).is_none());
        let is_metrics =
            key == "metrics" && beside_weights && value.entries().iter().all(|(_, v)| v.tensors() == 0 || is_single(v));
        !is_metrics && notable(key, value) && !(beside_weights && is_training_key(key))
    }
}

fn notable(key: &str, value: &Value) -> bool {
    match value.group() {
        Some(group) => {
            group.tensors > 0
                && !is_training_state(key, group)
                && group.entries.iter().any(|(key, value)| is_single(value) || notable(key, value))
        }
        None => value.tensors() > 0 && !is_single(value),
    }
}
