//! Finds the tensors that a pickle holds and its value tree lacks: a module's plain attributes, those of a tensor or
//! of a dict subclass, and whatever else conversion passes over. It walks the graph itself, so it needs to know none
//! of those ways.

use std::borrow::Cow;
use std::collections::{HashSet, VecDeque};
use std::sync::Arc;

use super::graph::Data;
use super::{Converter, Item, Node};
use crate::formats::error::Result;
use crate::tensor::{Group, Layout, Value};

/// Keys that only tell how Python keeps a module, and are no part of a name.
const UNNAMED: [&str; 3] = ["_modules", "_parameters", "_buffers"];
/// More than a warning shows.
const MOST_NAMED: usize = 20;

/// How the walk reached a node: from which one, and by the key in which other.
#[derive(Clone, Copy)]
struct Step {
    from: u32,
    key: u32,
}

/// The root comes from no node, and a list's item has no key.
const NO_NODE: u32 = u32::MAX;

impl Converter<'_, '_> {
    pub(super) fn unlisted(&mut self, root: &Value) -> Result<Vec<String>> {
        let pickle = self.pickle;
        let mut listed = HashSet::new();
        collect_layouts(root, &mut listed, &mut HashSet::new());
        let mut steps: Vec<Option<Step>> = vec![None; pickle.nodes.len()];
        let mut pending = VecDeque::from([(pickle.root, Step { from: NO_NODE, key: NO_NODE })]);
        let mut found = Vec::new();
        while let Some((item, step)) = pending.pop_front() {
            let Item::Node(index) = item else { continue };
            if steps[index as usize].is_some() || self.opaque_nodes.contains(&index) {
                continue;
            }
            steps[index as usize] = Some(step);
            let unkeyed = |inner: &Item| (*inner, Step { from: index, key: NO_NODE });
            let keyed = |&(key, inner): &(Item, Item)| {
                let key_node = if let Item::Node(key) = key { key } else { NO_NODE };
                [(inner, Step { from: index, key: key_node }), unkeyed(&key)]
            };
            match &pickle.nodes[index as usize] {
                Node::List(items) => pending.extend(items.iter().map(unkeyed)),
                Node::Dict(pairs) => pending.extend(pairs.iter().flat_map(keyed)),
                Node::Call(call) => {
                    let (function, arguments) = pickle.callee(call);
                    let Some(tensor) = self.as_tensor(item, function)? else {
                        pending.extend([&call.arguments, &call.state].into_iter().chain(&call.items).map(unkeyed));
                        pending.extend(call.entries.iter().flat_map(keyed));
                        continue;
                    };
                    let Some(layout) = tensor.layout() else { continue };
                    if layout.numel() > 0 && listed.insert(layout.clone()) {
                        found.push(index);
                    }
                    pending.extend(pickle.tensor_attributes(function, arguments).iter().map(unkeyed));
                }
                Node::Bytes(data) | Node::Text(data) if is_serialized_save(data)? => found.push(index),
                _ => {}
            }
        }
        let mut names: Vec<String> = found.iter().take(MOST_NAMED).map(|&node| self.name(node, &steps)).collect();
        names.resize(found.len(), String::new());
        Ok(names)
    }

    /// The tensor or opaque entry that a call builds, if it does.
    fn as_tensor(&mut self, item: Item, function: &str) -> Result<Option<Value>> {
        let is_converted = matches!(item, Item::Node(index) if self.done.contains_key(&index));
        if !is_converted && !function.contains("._rebuild_") && !function.starts_with("numpy.core.") {
            return Ok(None);
        }
        Ok(match self.value(item)? {
            // Beside PyTorch's tensors, an array is wrapped as a foreign object.
            array if function.starts_with("numpy.core.") && array.group().is_some() => array.get("tensor").cloned(),
            value => Some(value).filter(Value::is_leaf),
        })
    }

    /// The text keys on the way to a node.
    fn name(&self, mut node: u32, steps: &[Option<Step>]) -> String {
        let mut keys = VecDeque::new();
        while let Some(Some(step)) = steps.get(node as usize)
            && keys.len() < 32
        {
            if let Some(key) = self.pickle.text(Item::Node(step.key)).filter(|key| !UNNAMED.contains(&&**key)) {
                keys.push_front(format!("{key:.100}"));
            }
            node = step.from;
        }
        if keys.is_empty() { "tensor".into() } else { Vec::from(keys).join(".") }
    }
}

/// Whether a string holds what `torch.save`, `numpy.savez` or safetensors wrote. Protocol 2 keeps bytes as Latin-1
/// text, in which only their ASCII looks the same.
fn is_serialized_save(data: &Data) -> Result<bool> {
    const HEAD: usize = 512;
    let head = match data {
        Data::Inline(bytes) => Cow::from(&bytes[..bytes.len().min(HEAD)]),
        Data::Spooled(region) => Cow::from(region.head(HEAD as u64)?),
    };
    let has = |part: &[u8]| head.windows(part.len()).any(|window| window == part);
    Ok(has(b"\0\0") && (has(b"/data.pkl") || has(b"NUMPY") || has(b"\"data_offsets\"")))
}

fn collect_layouts(value: &Value, layouts: &mut HashSet<Arc<Layout>>, seen: &mut HashSet<*const Group>) {
    layouts.extend(value.layout().cloned());
    if let Some(group) = value.group().filter(|group| group.tensors > 0 && seen.insert(std::ptr::from_ref(*group))) {
        group.entries.iter().for_each(|(_, inner)| collect_layouts(inner, layouts, seen));
    }
}
