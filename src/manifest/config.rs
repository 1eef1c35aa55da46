//! Checks the weights against the `config.json` beside them. A library builds the model from that file, and then
//! drops the layers that it has no place for, or fills in those that are missing at random.

use std::collections::HashMap;

use super::Weights;
use crate::formats::{ReadError, Upload, python_json, sibling};
use crate::records::{Warning, split_path};

const LAYER_COUNTS: [&str; 4] = ["num_hidden_layers", "n_layer", "n_layers", "num_layers"];
const LAYER_LISTS: [&str; 5] = ["layers", "layer", "h", "blocks", "block"];
/// Models with these settings share their layers, or store more than they count.
const IRREGULAR: [&str; 2] = ["num_hidden_groups", "num_nextn_predict_layers"];

pub(super) fn check_layers(upload: &Upload, checkpoint: &str, weights: &Weights) -> Result<Option<Warning>, ReadError> {
    // An adapter need not touch every layer of its base.
    let is_adapter = split_path(checkpoint).1.starts_with("adapter_");
    let Some(file) = upload.file(&sibling(checkpoint, "config.json")).filter(|_| !is_adapter) else { return Ok(None) };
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
