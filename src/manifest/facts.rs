//! What a checkpoint says besides its weights: its step, its metrics, and its provenance.

use std::collections::{BTreeMap, HashSet};

use indexmap::IndexMap;
use serde_json::{Map, Value as Json, json};

use crate::catalog::{GroupInfo, Label, Provenance};
use crate::formats::Checkpoint;
use crate::normalize::{Flattened, Selection, is_master_key};
use crate::tensor::{Kind, Real, Value};

const STEP_KEYS: [&str; 4] = ["global_step", "step", "iteration", "epoch"];
const FRAMEWORKS: [(&str, &str); 4] = [
    ("pytorch-lightning_version", "lightning"),
    ("torch_version", "torch"),
    ("pytorch_version", "torch"),
    ("ds_version", "deepspeed"),
];
const MAX_METRICS: usize = 200;
const MAX_GROUPS: usize = 100;
/// About the bytes of JSON kept of the top-level values, and of any one of them.
const VALUES_BUDGET: i64 = 32 << 10;
const VALUE_BUDGET: i64 = 12 << 10;

pub(super) struct Facts {
    pub step: Option<i64>,
    pub metrics: BTreeMap<Label, Real>,
    pub provenance: Provenance,
}

impl Facts {
    pub fn gather(checkpoint: &Checkpoint, root: &Value, flat: &Flattened, selection: &Selection) -> Self {
        let chosen: HashSet<usize> = selection.members.iter().map(|(index, _)| *index).collect();
        let holds_weights: HashSet<&str> =
            chosen.iter().filter_map(|&index| Some(&**flat.leaves[index].0.first()?)).collect();
        let beside: Vec<(&str, &Value)> = root
            .entries()
            .iter()
            .map(|(key, value)| (&**key, value))
            .filter(|(key, _)| !holds_weights.contains(key))
            .collect();
        let find = |name: &str| beside.iter().find(|(key, _)| *key == name).map(|(_, value)| *value);
        let number = |value: &Value| match if let Value::Tensor(view) = value {
            checkpoint.scalar(view)?
        } else {
            value.clone()
        } {
            Value::Int(number) => Some(number as f64),
            Value::Float(number) => Some(number),
            _ => None,
        };

        // A checkpoint may wrap its whole state once, or keep its counters in `meta`.
        let wrapper = selection.key.as_ref().and_then(|key| root.get(key.rsplit_once('.')?.0));
        let whole = |value: &Value| number(value).filter(|number| number.fract() == 0.0 && number.abs() < 9e15);
        let step = STEP_KEYS.iter().find_map(|&key| {
            let inner = || [wrapper, find("meta")].into_iter().flatten().find_map(|scope| scope.get(key));
            Some((key, whole(find(key).or_else(inner)?)? as i64))
        });
        let mut found: Vec<(String, &Value)> = Vec::new();
        if root.group().is_some_and(|group| group.kind == Kind::Mapping) {
            found.extend(beside.iter().map(|&(key, value)| (key.into(), value)));
        }
        found.extend(wrapper.iter().flat_map(|scope| scope.entries()).map(|(key, value)| (key.to_string(), value)));
        for (key, value) in
            find("metrics").filter(|metrics| is_mapping(metrics)).map(Value::entries).unwrap_or_default()
        {
            found.push((key.to_string(), value));
            found.extend(
                value
                    .entries()
                    .iter()
                    .filter(|_| is_mapping(value))
                    .take(MAX_METRICS)
                    .map(|(inner, value)| (format!("{key}.{inner}"), value)),
            );
        }
        // Lightning's ModelCheckpoint.
        for (_, callback) in find("callbacks").map(Value::entries).unwrap_or_default().iter().rev() {
            found.extend(callback.get("best_model_score").map(|score| ("best_model_score".into(), score)));
            let score = ["current_score", "best_model_score"]
                .into_iter()
                .filter_map(|key| callback.get(key))
                .find(|score| number(score).is_some());
            found.extend(
                callback.get("monitor").and_then(Value::text).zip(score).map(|(name, score)| (name.into(), score)),
            );
        }
        let metrics = found.into_iter().filter(|(name, _)| step.is_none_or(|(key, _)| key != name));
        let metrics = metrics
            .filter_map(|(name, value)| Some((name.parse().ok()?, Real(number(value)?))))
            .take(MAX_METRICS)
            .collect();

        let framework = FRAMEWORKS.iter().find_map(|(key, name)| Some(format!("{name} {:.64}", find(key)?.text()?)));
        let provenance = Provenance {
            framework,
            devices: checkpoint.devices.iter().cloned().collect(),
            values: values(checkpoint, &beside),
            groups: groups(flat, &chosen, &holds_weights),
            globals: checkpoint.globals.iter().cloned().collect(),
            unsafe_to_load: !checkpoint.globals.is_empty(),
            loss_scalers: loss_scalers(checkpoint, &beside),
        };
        Self { step: step.map(|(_, step)| step), metrics, provenance }
    }
}

fn is_mapping(value: &Value) -> bool {
    value.group().is_some_and(|group| group.kind == Kind::Mapping)
}

fn values(checkpoint: &Checkpoint, beside: &[(&str, &Value)]) -> Map<String, Json> {
    let metadata =
        Value::mapping(checkpoint.metadata.iter().map(|(key, text)| (key.as_str(), Value::Text(text.as_str().into()))));
    let is_plain = |value: &Value| match value {
        Value::Tensor(view) => view.numel() == 1,
        Value::Group(group) if matches!(group.kind, Kind::Object(_)) => true,
        other => other.tensors() == 0,
    };
    let shown = beside
        .iter()
        .copied()
        .filter(|(key, value)| is_plain(value) || matches!(*key, "hyper_parameters" | "hparams" | "config" | "args"));
    let (mut values, mut left) = (Map::new(), VALUES_BUDGET);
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
fn groups(flat: &Flattened, chosen: &HashSet<usize>, holds_weights: &HashSet<&str>) -> Vec<GroupInfo> {
    let mut groups = IndexMap::<String, (u64, u64)>::new();
    for (_, (path, value)) in flat.leaves.iter().enumerate().filter(|(index, _)| !chosen.contains(index)) {
        let numel = if let Value::Tensor(view) = value { view.numel() } else { 0 };
        let outer = if holds_weights.contains(&*path[0]) { 2.min(path.len()) } else { 1 };
        if outer == path.len() && numel == 1 {
            continue;
        }
        let master = path.iter().position(|key| is_master_key(key)).map(|index| index + 1).filter(|&end| end > outer);
        for key in [Some(outer), master].into_iter().flatten().map(|end| path[..end].join(".")) {
            if groups.len() < MAX_GROUPS || groups.contains_key(&key) {
                let (tensors, parameters) = groups.entry(key).or_default();
                (*tensors, *parameters) = (*tensors + 1, parameters.saturating_add(numel));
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
        Value::Tensor(view) => match checkpoint.scalar(view) {
            Some(scalar) => nested_json(checkpoint, &scalar, budget, depth),
            None => json!(cut(&format!("<{} {:?}>", view.dtype, view.shape), budget)),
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
