//! A TF2 checkpoint's object graph. Keys follow the shortest path to each variable, which under Keras 3 leads through
//! the optimizer that trains it; the graph gives back the path through the model.

use std::collections::{HashMap, VecDeque};

use prost::Message;

use super::Bundle;
use super::table::masked;
use crate::formats::error::{ReadError, Result, corrupt};

const KEY: &str = "_CHECKPOINTABLE_OBJECT_GRAPH";
const THROUGH_OPTIMIZER: &str = "/_trainable_variables/";

#[derive(Message)]
struct Graph {
    #[prost(message, repeated, tag = 1)]
    nodes: Vec<Node>,
}

#[derive(Message)]
struct Node {
    #[prost(message, repeated, tag = 1)]
    children: Vec<Child>,
    #[prost(message, repeated, tag = 2)]
    attributes: Vec<Attribute>,
}

#[derive(Message)]
struct Child {
    #[prost(uint32, tag = 1)]
    node: u32,
    #[prost(string, tag = 2)]
    name: String,
}

#[derive(Message)]
struct Attribute {
    #[prost(string, tag = 3)]
    key: String,
}

/// For each key that leads through an optimizer, the key that the variable would have without it.
pub(super) fn model_paths(bundle: &Bundle) -> Result<HashMap<String, String>> {
    let mut paths = HashMap::new();
    let affected = |key: &Vec<u8>| String::from_utf8_lossy(key).contains(THROUGH_OPTIMIZER);
    if !bundle.entries.contains_key(KEY.as_bytes()) || !bundle.entries.keys().any(affected) {
        return Ok(paths);
    }
    // A string tensor: its length, a checksum of that, and its bytes.
    let entry = bundle.entry(KEY.as_bytes(), KEY)?;
    let stored = bundle.locate(&entry, KEY)?.structure()?;
    let mut rest = stored.as_slice();
    let len = prost::encoding::decode_varint(&mut rest).unwrap_or_default() as u32;
    if masked(crc32c::crc32c_append(crc32c::crc32c(&len.to_le_bytes()), rest)) != entry.crc {
        return Err(ReadError::Checksum(KEY.into()));
    }
    let graph = Graph::decode(rest.get(4..).unwrap_or_default())
        .map_err(|error| corrupt(format!("its object graph is invalid: {error}")))?;
    let mut unvisited: Vec<Option<Node>> = graph.nodes.into_iter().map(Some).collect();
    let mut queue = VecDeque::from([(0, String::new())]);
    while let Some((index, path)) = queue.pop_front() {
        let Some(node) = unvisited.get_mut(index).and_then(Option::take) else { continue };
        if path.len() > 1024 || node.children.iter().any(|child| child.name == "_iterations") {
            continue;
        }
        let keys =
            node.attributes.into_iter().map(|attribute| attribute.key).filter(|key| key.contains(THROUGH_OPTIMIZER));
        paths.extend(keys.map(|key| (key, format!("{path}.ATTRIBUTES/VARIABLE_VALUE"))));
        queue.extend(node.children.iter().map(|child| (child.node as usize, format!("{path}{}/", child.name))));
    }
    Ok(paths)
}
