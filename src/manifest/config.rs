//! The configuration files beside the weights, from which a library builds the model.

use std::collections::HashMap;

use serde_json::Value;

use super::Weights;
use crate::convert::Config;
use crate::formats::{ReadError, Upload, python_json, sibling};
use crate::records::{VersionRef, Warning, split_path};
use crate::tensor::Dtype;

pub const CONFIG: &str = "config.json";
pub const ADAPTER_CONFIG: &str = "adapter_config.json";
pub const TRAINER_STATE: &str = "trainer_state.json";
pub const LARGEST_CONFIG: u64 = 16 << 20;

const LAYER_COUNTS: [&str; 4] = ["num_hidden_layers", "n_layer", "n_layers", "num_layers"];
const LAYER_LISTS: [&str; 5] = ["layers", "layer", "h", "blocks", "block"];
/// Models with these settings share their layers, or store more than they count.
const IRREGULAR: [&str; 2] = ["num_hidden_groups", "num_nextn_predict_layers"];

pub fn is_adapter_name(checkpoint: &str) -> bool {
    split_path(checkpoint).1.starts_with("adapter_")
}

/// What an adapter's configuration says of its base.
pub struct StatedBase {
    pub name: String,
    pub revision: Option<String>,
}

impl StatedBase {
    /// Nothing, unless the checkpoint is an adapter. A whole model may have one beside it.
    pub(super) fn of(upload: &Upload, checkpoint: &str) -> Result<Option<Self>, ReadError> {
        let beside = |name: &str| upload.file(&sibling(checkpoint, name)).or_else(|| upload.file(name));
        let is_adapter = is_adapter_name(checkpoint) || beside(CONFIG).is_none();
        let Some(file) = beside(ADAPTER_CONFIG).filter(|_| is_adapter) else { return Ok(None) };
        let config = python_json(&file.region.head(LARGEST_CONFIG)?).unwrap_or_default();
        let text = |key: &str| config.get(key).and_then(Value::as_str).map(String::from);
        Ok(Some(Self { name: text("base_model_name_or_path").unwrap_or_default(), revision: text("revision") }))
    }
}

/// Makes an adapter's configuration name one version of its base.
pub fn set_base(config: &mut Config, base: &VersionRef) {
    let stated = config.get("base_model_name_or_path").and_then(Value::as_str);
    if stated != Some(&base.model.repository()) {
        config.insert("base_model_name_or_path".into(), base.model.as_str().into());
    }
    config.insert("revision".into(), format!("v{}", base.reference).into());
}

/// Sets the fields from which a library takes the type to load in, where a configuration or one of its parts has them.
pub fn set_dtype(config: &mut Config, dtype: Dtype) {
    for (key, value) in config {
        match (key.as_str(), &mut *value) {
            ("dtype" | "torch_dtype", _) => *value = dtype.torch().into(),
            ("quantization_config", _) => {}
            (key, Value::Object(part)) if key.ends_with("_config") => set_dtype(part, dtype),
            _ => {}
        }
    }
}

/// A library drops the layers that its configuration has no place for, and fills in those that are missing at random.
pub(super) fn check_layers(upload: &Upload, checkpoint: &str, weights: &Weights) -> Result<Option<Warning>, ReadError> {
    // An adapter need not touch every layer of its base.
    let is_adapter = is_adapter_name(checkpoint);
    let Some(file) = upload.file(&sibling(checkpoint, CONFIG)).filter(|_| !is_adapter) else { return Ok(None) };
    let config = python_json(&file.region.head(1 << 20)?).unwrap_or_default();
    let stated = LAYER_COUNTS.iter().find_map(|key| Some((key, config[key].as_u64()?)));
    let Some((key, stated)) = stated.filter(|_| IRREGULAR.iter().all(|key| config[key].is_null())) else {
        return Ok(None);
    };
    let mut lists = HashMap::<Vec<&str>, Vec<u64>>::new();
    for weight in &weights.entries {
        let segments: Vec<&str> = weight.name.split('.').collect();
        let numbered = segments.iter().enumerate().find_map(|(at, segment)| Some((at, segment.parse().ok()?)));
        if let Some((at, layer)) = numbered.filter(|(at, _)| *at > 0 && LAYER_LISTS.contains(&segments[at - 1])) {
            lists.entry(segments[..at].into()).or_default().push(layer);
        }
    }
    let count = |mut layers: Vec<u64>| {
        layers.sort_unstable();
        layers.dedup();
        layers.len() as u64
    };
    let counts: Vec<u64> = lists.into_values().map(count).collect();
    Ok(counts.iter().max().filter(|_| !counts.contains(&stated)).map(|found| {
        let message = format!("`{}` has `{key}` {stated}, but the weights count {found}", file.name);
        Warning::new("config_mismatch", message)
    }))
}
