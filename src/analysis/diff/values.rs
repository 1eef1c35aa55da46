//! Compares plain values by dotted key.

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;
use serde_json::{Value, json};
use utoipa::ToSchema;

#[derive(Debug, Clone, Serialize, ToSchema)]
pub struct Change {
    #[schema(value_type = Value)]
    pub from: Value,
    #[schema(value_type = Value)]
    pub to: Value,
}

/// Every value below some keys that is no object. An empty key adds nothing to the names.
pub(super) fn flattened<'a>(values: impl IntoIterator<Item = (String, &'a Value)>) -> BTreeMap<String, Value> {
    let mut pending = Vec::from_iter(values);
    let mut flat = BTreeMap::new();
    while let Some((key, value)) = pending.pop() {
        let dot = if key.is_empty() { "" } else { "." };
        match value {
            Value::Object(fields) => {
                pending.extend(fields.iter().map(|(inner, value)| (format!("{key}{dot}{inner}"), value)))
            }
            other => flat.extend([(key, other.clone())]),
        }
    }
    flat
}

pub(super) fn changes([from, to]: [BTreeMap<String, Value>; 2]) -> BTreeMap<String, Change> {
    let keys: BTreeSet<&String> = from.keys().chain(to.keys()).filter(|key| from.get(*key) != to.get(*key)).collect();
    keys.into_iter().map(|key| (key.clone(), Change { from: json!(from.get(key)), to: json!(to.get(key)) })).collect()
}
