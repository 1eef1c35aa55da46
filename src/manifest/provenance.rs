//! What a checkpoint says about where it came from, as JSON of a bounded size.

use std::collections::HashSet;

use indexmap::IndexMap;
use serde_json::{Map, Value as Json, json};

use crate::formats::Checkpoint;
use crate::normalize::{Flattened, Selection, is_master_key};
use crate::records::{GroupInfo, Provenance};
use crate::tensor::{Kind, Real, Value};

const FRAMEWORKS: [(&str, &str); 4] = [
    ("pytorch-lightning_version", "lightning"),
    ("torch_version", "torch"),
    ("pytorch_version", "torch"),
    ("ds_version", "deepspeed"),
];
const MAX_GROUPS: usize = 100;
/// About the bytes of JSON kept of the top-level values, and of any one of them.
const VALUES_BUDGET: i64 = 32 << 10;
const VALUE_BUDGET: i64 = 12 << 10;

/// The top-level entries of a checkpoint that hold none of its weights.
pub(super) struct Beside<'a>(pub Vec<(&'a str, &'a Value)>);

impl<'a> Beside<'a> {
    pub fn of(checkpoint: &'a Checkpoint, flat: &Flattened, selection: &Selection) -> Self {
        let holds_weights = top_keys(flat, selection);
        let entries = checkpoint.root.entries().iter().map(|(key, value)| (&**key, value));
        Self(entries.filter(|(key, _)| !holds_weights.contains(key)).collect())
    }

    pub fn get(&self, name: &str) -> Option<&'a Value> {
        self.0.iter().find(|(key, _)| *key == name).map(|(_, value)| *value)
    }
}

fn top_keys<'a>(flat: &'a Flattened, selection: &Selection) -> HashSet<&'a str> {
    selection.members.iter().filter_map(|(index, _)| Some(&**flat.leaves[*index].0.first()?)).collect()
}

pub(super) fn provenance(
    checkpoint: &Checkpoint,
    beside: &Beside,
    flat: &Flattened,
    selection: &Selection,
) -> Provenance {
    Provenance {
        framework: FRAMEWORKS.iter().find_map(|(key, name)| Some(format!("{name} {:.64}", beside.get(key)?.text()?))),
        devices: checkpoint.devices.iter().cloned().collect(),
        values: values(checkpoint, &beside.0),
        groups: groups(flat, selection),
        globals: checkpoint.globals.iter().cloned().collect(),
        unsafe_to_load: !checkpoint.globals.is_empty(),
        loss_scalers: loss_scalers(checkpoint, &beside.0),
    }
}

fn values(checkpoint: &Checkpoint, beside: &[(&str, &Value)]) -> Map<String, Json> {
    let metadata =
        Value::mapping(checkpoint.metadata.iter().map(|(key, text)| (key.as_str(), Value::Text(text.as_str().into()))));
    let is_plain = |value: &Value| match value {
        Value::Tensor(layout) => layout.numel() == 1,
        Value::Group(group) if matches!(group.kind, Kind::Object(_)) => true,
        other => other.tensors() == 0,
    };
    let shown = beside
        .iter()
        .copied()
        .filter(|(key, value)| is_plain(value) || matches!(*key, "hyper_parameters" | "hparams" | "config" | "args"));
    let mut values = Map::new();
    let mut left = VALUES_BUDGET;
    for (key, value) in shown.chain((!checkpoint.metadata.is_empty()).then_some(("__metadata__", &metadata))) {
        let mut budget = left.min(VALUE_BUDGET);
        left -= budget + key.len() as i64;
        values.insert(format!("{key:.256}"), bounded_json(checkpoint, value, &mut budget));
        left += budget;
        if left <= 0 {
            values.insert("…".into(), "…".into());
            break;
        }
    }
    values
}

/// Each outermost group that is not part of the weights, and any master parameters inside one.
fn groups(flat: &Flattened, selection: &Selection) -> Vec<GroupInfo> {
    let chosen: HashSet<usize> = selection.members.iter().map(|(index, _)| *index).collect();
    let holds_weights = top_keys(flat, selection);
    let mut groups = IndexMap::<String, (u64, u64)>::new();
    for (_, (path, value)) in flat.leaves.iter().enumerate().filter(|(index, _)| !chosen.contains(index)) {
        let numel = value.layout().map_or(0, |layout| layout.numel());
        let outer = if holds_weights.contains(&*path[0]) { 2.min(path.len()) } else { 1 };
        if outer == path.len() && numel == 1 {
            continue;
        }
        let master = path.iter().position(|key| is_master_key(key)).map(|index| index + 1).filter(|&end| end > outer);
        for key in [Some(outer), master].into_iter().flatten().map(|end| path[..end].join(".")) {
            if groups.len() < MAX_GROUPS || groups.contains_key(&key) {
                let (tensors, parameters) = groups.entry(key).or_default();
                *tensors += 1;
                *parameters = parameters.saturating_add(numel);
            }
        }
    }
    groups.into_iter().map(|(key, (tensors, parameters))| GroupInfo { key, tensors, parameters }).collect()
}

/// Scalers are known by their fields, since their keys are the user's choice: apex's, its FP16 optimizers', and PyTorch's.
fn loss_scalers(checkpoint: &Checkpoint, beside: &[(&str, &Value)]) -> Map<String, Json> {
    let is_scaler = |value: &Value| {
        let has = |key| value.get(key).is_some();
        (has("loss_scale") && has("unskipped")) || has("cur_scale") || (has("scale") && has("growth_factor"))
    };
    let mut found = Map::new();
    for (outer, value) in beside.iter().take(1000) {
        let inner = value.entries().iter().take(100).map(|(key, value)| {
            (
                if key.starts_with("loss_scaler") && value.get("unskipped").is_some() {
                    key.to_string()
                } else {
                    format!("{outer}.{key}")
                },
                value,
            )
        });
        for (key, scaler) in [(outer.to_string(), *value)]
            .into_iter()
            .chain(inner)
            .filter(|(_, value)| is_scaler(value))
            .take(16 - found.len())
        {
            let fields = scaler.entries().iter().filter(|(_, field)| field.group().is_none()).cloned();
            found.insert(format!("{key:.256}"), bounded_json(checkpoint, &Value::mapping(fields), &mut 1024));
        }
    }
    found
}

/// A value as JSON of about `budget` bytes at most.
pub(super) fn bounded_json(checkpoint: &Checkpoint, value: &Value, budget: &mut i64) -> Json {
    nested_json(checkpoint, value, budget, 12)
}

fn nested_json(checkpoint: &Checkpoint, value: &Value, budget: &mut i64, depth: u32) -> Json {
    *budget -= 8;
    let cut = |text: &str, budget: &mut i64| {
        let end = text.floor_char_boundary((*budget).clamp(64, 2048) as usize);
        *budget -= end as i64;
        if end < text.len() { format!("{}…", &text[..end]) } else { text.to_owned() }
    };
    match value {
        Value::Null => Json::Null,
        Value::Bool(value) => json!(value),
        Value::Int(value) => json!(value),
        Value::Float(value) => json!(Real(*value)),
        Value::Text(text) => json!(cut(text, budget)),
        Value::Opaque(kind) => json!(format!("<{}>", kind.describe())),
        Value::Shard(_) => json!("<shard>"),
        Value::Tensor(layout) => match checkpoint.scalar(layout) {
            Some(scalar) => nested_json(checkpoint, &scalar, budget, depth),
            None => json!(cut(&format!("<{} {:?}>", layout.dtype(), layout.shape()), budget)),
        },
        Value::Group(_) if depth == 0 => json!("…"),
        Value::Group(group) => {
            let mut fields = Map::new();
            if let Kind::Object(class) = &group.kind {
                fields.insert("__class__".into(), json!(cut(class, budget)));
            }
            for (key, value) in &group.entries {
                if *budget <= 0 || (group.kind == Kind::List && fields.len() == 999) {
                    fields.insert("…".into(), json!("…"));
                    break;
                }
                fields.insert(cut(key, budget), nested_json(checkpoint, value, budget, depth - 1));
            }
            if group.kind == Kind::List { fields.into_values().collect() } else { fields.into() }
        }
    }
}
