//! Turns a pickle's graph into the value tree. Each node is converted once, so sharing cannot multiply the work.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use super::graph::{Call, Data, Item, Node, Pickle};
use crate::formats::error::{Result, within};
use crate::formats::limits;
use crate::formats::reading::Reading;
use crate::formats::torch::TorchFile;
use crate::tensor::{Group, Kind, Opaque, Value};

/// Plain values are only ever shown, and in brief, so no more of a list's are kept.
const LIST_VALUES: usize = 1000;

pub struct Converter<'a, 'r> {
    pub pickle: &'a Pickle,
    pub reading: &'a mut Reading<'r>,
    pub torch: TorchFile<'a>,
    /// Paddle's conventions apply: uint16 is bfloat16, and a tensor may come with its name.
    pub paddle: bool,
    /// Whether any PyTorch tensor was found. Beside those, numpy arrays are not weights.
    has_torch: bool,
    pub(super) done: HashMap<u32, Value>,
    /// The nodes that a state dict lists as one opaque entry, whatever they hold.
    pub(super) opaque_nodes: HashSet<u32>,
    depth: u32,
    work: u64,
}

impl<'a, 'r> Converter<'a, 'r> {
    pub fn new(pickle: &'a Pickle, reading: &'a mut Reading<'r>, torch: TorchFile<'a>) -> Self {
        pickle.note_globals(&mut reading.found.globals);
        let has_torch = pickle.globals().any(|name| name.starts_with("torch._utils._rebuild_"));
        Self {
            pickle,
            reading,
            torch,
            paddle: false,
            has_torch,
            done: HashMap::new(),
            opaque_nodes: HashSet::new(),
            depth: 0,
            work: 0,
        }
    }

    pub fn root(mut self) -> Result<Value> {
        let root = self.value(self.pickle.root)?;
        let unlisted = self.unlisted(&root)?;
        self.reading.found.unlisted.extend(unlisted);
        Ok(root)
    }

    /// Counts work that shared nodes could otherwise repeat without bound.
    pub fn spend(&mut self, work: usize) -> Result<()> {
        self.work += work as u64;
        within(self.work, 2 * limits::PICKLE_OPCODES, "the size of the pickle, with shared parts written out,")
    }

    pub fn value(&mut self, item: Item) -> Result<Value> {
        let index = match item {
            Item::None => return Ok(Value::Null),
            Item::Bool(value) => return Ok(Value::Bool(value)),
            Item::Int(value) => return Ok(Value::Int(value)),
            Item::Float(value) => return Ok(Value::Float(value)),
            Item::Node(index) => index,
        };
        if let Some(value) = self.done.get(&index) {
            return Ok(value.clone());
        }
        // A reference back to a node that is still being converted finds this.
        self.done.insert(index, Value::Null);
        self.depth += 1;
        within(self.depth.into(), limits::DEPTH.into(), "the depth of the pickle's nesting")?;
        let value = self.node(item, &self.pickle.nodes[index as usize])?;
        within(
            value.group().map_or(0, |group| group.depth.into()),
            limits::DEPTH.into(),
            "the depth of the pickle's nesting",
        )?;
        self.depth -= 1;
        self.done.insert(index, value.clone());
        Ok(value)
    }

    fn node(&mut self, item: Item, node: &'a Node) -> Result<Value> {
        Ok(match node {
            Node::Text(Data::Inline(bytes)) | Node::OldString(Data::Inline(bytes)) => {
                text(&String::from_utf8_lossy(bytes))
            }
            Node::Text(Data::Spooled(region)) => text(&format!("{}…", String::from_utf8_lossy(&region.head(8192)?))),
            Node::Bytes(Data::Inline(bytes)) => text(&format!("<{} bytes>", bytes.len())),
            Node::Bytes(Data::Spooled(region)) | Node::OldString(Data::Spooled(region)) => {
                text(&format!("<{} bytes>", region.len()))
            }
            Node::List(items) => self.list(items)?.into(),
            Node::Dict(pairs) => self.mapping(Kind::Mapping, pairs)?.into(),
            Node::Global(name) => text(name),
            Node::Persistent(_) => self.pickle.global(item).map_or(Value::Opaque(Opaque::Custom), text),
            Node::Call(call) => self.call(item, call)?,
        })
    }

    fn list(&mut self, items: &[Item]) -> Result<Group> {
        self.spend(items.len())?;
        if let Some(pairs) = self.named_tensors(items)? {
            return self.mapping(Kind::Mapping, &pairs);
        }
        let mut entries = Vec::new();
        for (index, &item) in items.iter().enumerate() {
            let value = self.value(item)?;
            if index < LIST_VALUES || self.reading.is_rank || value.tensors() > 0 {
                entries.push((index.to_string().into(), value));
            }
        }
        Ok(Group::new(Kind::List, entries))
    }

    /// The pairs of a list such as `list(model.named_parameters())`, which is a mapping in all but its type.
    fn named_tensors(&mut self, items: &[Item]) -> Result<Option<Vec<(Item, Item)>>> {
        let pickle = self.pickle;
        let mut names = HashSet::new();
        let mut pairs = Vec::new();
        for &item in items {
            let Some(&[name, tensor]) = pickle.list(item) else { return Ok(None) };
            if !pickle.text(name).is_some_and(|name| names.insert(name)) || self.value(tensor)?.view().is_none() {
                return Ok(None);
            }
            pairs.push((name, tensor));
        }
        Ok(Some(pairs).filter(|pairs| !pairs.is_empty()))
    }

    pub fn key(&mut self, item: Item) -> Result<Arc<str>> {
        if let Some(Node::Bytes(Data::Inline(bytes))) = self.pickle.node(item) {
            return Ok(String::from_utf8_lossy(bytes).into());
        }
        Ok(match self.value(item)? {
            Value::Text(text) => text,
            other => spelled(&other, 2).into(),
        })
    }

    pub fn mapping(&mut self, kind: Kind, pairs: &[(Item, Item)]) -> Result<Group> {
        self.spend(pairs.len())?;
        let mut entries = Vec::with_capacity(pairs.len());
        for &(key, item) in pairs {
            let key = self.key(key)?;
            let value = self.value(item).map_err(|error| error.in_entry(&key))?;
            let is_object =
                value.tensors() > 0 && value.group().is_some_and(|group| matches!(group.kind, Kind::Object(_)));
            // Entries of a state dict that are not tensors, but that a strict load needs.
            let value = match key.rsplit('.').next() {
                Some("_extra_state") if !matches!(value, Value::Tensor(_)) => Value::Opaque(Opaque::ExtraState),
                Some("_packed_params") if value.group().is_some() => Value::Opaque(Opaque::Quantized),
                Some("weight" | "bias") if is_object => Value::Opaque(Opaque::Custom),
                _ => value,
            };
            if let Value::Opaque(_) = value
                && let Item::Node(index) = item
            {
                self.opaque_nodes.insert(index);
            }
            entries.push((key, value));
        }
        Ok(Group::new(kind, entries))
    }

    fn call(&mut self, item: Item, call: &'a Call) -> Result<Value> {
        let pickle = self.pickle;
        let (class, arguments) = pickle.callee(call);
        if let Some(tensor) = self.torch_tensor(class, arguments, call.state)? {
            return Ok(tensor);
        }
        if let Some(array) = self.numpy(class, arguments, call.state)? {
            if self.has_torch
                && let Value::Tensor(layout) = &array
                && layout.shape().is_empty()
            {
                return Ok(self.reading.found.scalar(layout).unwrap_or_default());
            }
            let is_foreign = self.has_torch && array.tensors() > 0;
            let wrap = |array| Group::new(Kind::Object("numpy.ndarray".into()), vec![("tensor".into(), array)]).into();
            return Ok(if is_foreign { wrap(array) } else { array });
        }
        match (class, arguments) {
            ("builtins.tuple", &[pair])
                if self.paddle
                    && let Some(&[_, array]) = pickle.list(pair) =>
            {
                return self.value(array);
            }
            ("builtins.eval", &[source, scope])
                if pickle.text(source).is_some_and(|source| source == "data")
                    && let Some(Node::Dict(scope)) = pickle.node(scope)
                    && scope.len() == 1
                    && let Some(array) = pickle.lookup(scope, "data") =>
            {
                return self.value(array);
            }
            (
                "builtins.set" | "builtins.frozenset" | "builtins.tuple" | "builtins.list" | "torch.Size"
                | "torch.device",
                &[inner],
            ) if call.items.is_empty() => {
                return self.value(inner);
            }
            ("torch.device", &[kind, Item::Int(index)]) => {
                return Ok(text(&format!("{}:{index}", pickle.text(kind).unwrap_or_default())));
            }
            ("_codecs.encode", _) => return Ok(text("<bytes>")),
            _ => {}
        }
        let pairs = pickle.pairs(item);
        let attributes = pickle.attributes(call);
        self.spend(pairs.len() + attributes.len())?;
        if let Some(module) = self.torch_module(class, arguments, &attributes)? {
            return Ok(module);
        }
        if !pairs.is_empty() || matches!(class, "collections.OrderedDict" | "collections.defaultdict" | "builtins.dict")
        {
            let modules = pickle.lookup(&attributes, "_metadata").map(|item| self.value(item)).transpose()?;
            let modules = modules.and_then(|value| if let Value::Group(group) = value { Some(group) } else { None });
            return Ok(Group { modules, ..self.mapping(Kind::Mapping, &pairs)? }.into());
        }
        if !call.items.is_empty() {
            return Ok(self.list(&call.items)?.into());
        }
        let mut entries = self.list(arguments)?.entries;
        entries.extend(self.mapping(Kind::Mapping, &attributes)?.entries);
        if attributes.is_empty() && call.state != Item::None {
            entries.push(("state".into(), self.value(call.state)?));
        }
        Ok(Group::new(Kind::Object(class.into()), entries).into())
    }
}

fn text(text: &str) -> Value {
    Value::Text(text.into())
}

/// A key that is not a string, roughly as Python prints it.
fn spelled(value: &Value, depth: u32) -> String {
    match value {
        Value::Null => "None".into(),
        Value::Bool(value) => if *value { "True" } else { "False" }.into(),
        Value::Int(value) => value.to_string(),
        Value::Float(value) => format!("{value:?}"),
        Value::Text(text) => text.chars().take(100).collect(),
        Value::Group(group) if depth > 0 => {
            let parts: Vec<String> = group.entries.iter().take(8).map(|(_, part)| spelled(part, depth - 1)).collect();
            format!("({})", parts.join(", "))
        }
        _ => "<object>".into(),
    }
}
