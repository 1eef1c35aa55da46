//! The graph that a pickle describes. Nodes live in one arena, so sharing and cycles cost nothing.

use std::borrow::Cow;

use crate::formats::Region;
use crate::tensor::Dtype;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Item {
    None,
    Bool(bool),
    Int(i64),
    Float(f64),
    Node(u32),
}

/// The contents of a string. Long ones stay in the file, because they are usually array data.
#[derive(Debug)]
pub enum Data {
    Inline(Box<[u8]>),
    Spooled(Region),
}

#[derive(Debug)]
pub enum Node {
    /// UTF-8.
    Text(Data),
    Bytes(Data),
    /// Python 2's `str`: text or bytes, depending on its use.
    OldString(Data),
    /// A tuple, list or set.
    List(Vec<Item>),
    Dict(Vec<(Item, Item)>),
    /// `module.name`, in Python 3's spelling.
    Global(Box<str>),
    Persistent(Item),
    Call(Box<Call>),
}

/// A call that was not made, and whatever the pickle then did to its result.
#[derive(Debug)]
pub struct Call {
    pub callable: Item,
    pub arguments: Item,
    pub state: Item,
    pub items: Vec<Item>,
    pub entries: Vec<(Item, Item)>,
}

#[derive(Debug)]
pub struct Pickle {
    pub nodes: Vec<Node>,
    pub root: Item,
    /// The bytes that it took, up to and including STOP.
    pub len: u64,
}

impl Pickle {
    pub fn node(&self, item: Item) -> Option<&Node> {
        if let Item::Node(index) = item { self.nodes.get(index as usize) } else { None }
    }

    /// A short string.
    pub fn text(&self, item: Item) -> Option<Cow<'_, str>> {
        match self.node(item)? {
            Node::Text(Data::Inline(bytes)) | Node::OldString(Data::Inline(bytes)) => {
                Some(String::from_utf8_lossy(bytes))
            }
            _ => None,
        }
    }

    pub fn list(&self, item: Item) -> Option<&[Item]> {
        if let Node::List(items) = self.node(item)? { Some(items) } else { None }
    }

    pub fn call(&self, item: Item) -> Option<&Call> {
        if let Node::Call(call) = self.node(item)? { Some(call) } else { None }
    }

    /// The name of a class or function. Legacy PyTorch files give a module's class as a persistent id.
    pub fn global(&self, item: Item) -> Option<&str> {
        let node = match self.node(item)? {
            Node::Persistent(id) => self.node(*self.list(*id)?.get(1).filter(|_| self.is_tagged(*id, "module"))?)?,
            node => node,
        };
        if let Node::Global(name) = node { Some(name) } else { None }
    }

    /// Whether this is a tuple that starts with `tag`.
    pub fn is_tagged(&self, item: Item, tag: &str) -> bool {
        self.list(item).and_then(|items| self.text(*items.first()?)).is_some_and(|text| text == tag)
    }

    /// What a call would have made, and its arguments, seen through the helpers that only instantiate a class.
    pub fn callee(&self, call: &Call) -> (&str, &[Item]) {
        let arguments = self.list(call.arguments).unwrap_or_default();
        match (self.global(call.callable).unwrap_or("object"), arguments) {
            ("copyreg.__newobj__", [class, rest @ ..]) | ("copyreg._reconstructor", [class, _, rest @ ..]) => {
                (self.global(*class).unwrap_or("object"), rest)
            }
            direct => direct,
        }
    }

    /// The entries of a dict, or of any object that was filled like one.
    pub fn pairs(&self, item: Item) -> Vec<(Item, Item)> {
        let call = match self.node(item) {
            Some(Node::Dict(entries)) => return entries.clone(),
            Some(Node::Call(call)) => call,
            _ => return Vec::new(),
        };
        let (class, arguments) = self.callee(call);
        let is_dict = matches!(class, "collections.OrderedDict" | "collections.Counter" | "builtins.dict")
            || self.global(call.callable) == Some("copyreg._reconstructor");
        let pair = |item: &Item| self.list(*item).and_then(|pair| Some((*pair.first()?, *pair.get(1)?)));
        let mut pairs = match arguments.first().filter(|_| is_dict).and_then(|&first| self.node(first)) {
            Some(Node::Dict(entries)) => entries.clone(),
            Some(Node::List(items)) => items.iter().filter_map(pair).collect(),
            _ => Vec::new(),
        };
        pairs.extend(&call.entries);
        pairs
    }

    pub fn lookup(&self, pairs: &[(Item, Item)], key: &str) -> Option<Item> {
        pairs.iter().find(|(name, _)| self.text(*name).is_some_and(|name| name == key)).map(|&(_, value)| value)
    }

    /// An object's attributes: its state, or both halves of a `(dict, slots)` state.
    pub fn attributes(&self, call: &Call) -> Vec<(Item, Item)> {
        self.state_attributes(call.state)
    }

    pub fn state_attributes(&self, state: Item) -> Vec<(Item, Item)> {
        match self.list(state) {
            Some(&[dict, slots]) if matches!(self.node(slots), Some(Node::Dict(_))) => {
                [self.pairs(dict), self.pairs(slots)].concat()
            }
            _ => self.pairs(state),
        }
    }

    /// A global such as `torch.float32`.
    pub fn dtype(&self, item: Item) -> Option<Dtype> {
        let name = self.global(item)?.strip_prefix("torch.")?;
        Dtype::find(|dtype| dtype.torch() == name)
    }

    /// A tuple of sizes or strides, or a `torch.Size`.
    pub fn sizes(&self, item: Item) -> Option<Vec<u64>> {
        let items = match self.call(item).map(|call| self.callee(call)) {
            Some(("torch.Size", [sizes])) => self.list(*sizes)?,
            _ => self.list(item)?,
        };
        items.iter().take(crate::formats::limits::RANK + 1).map(|item| item.size()).collect()
    }
}

impl Item {
    pub fn size(self) -> Option<u64> {
        if let Self::Int(value) = self { value.try_into().ok() } else { None }
    }

    pub fn is_true(self) -> bool {
        matches!(self, Self::Bool(true) | Self::Int(1))
    }
}
