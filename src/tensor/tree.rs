//! The value tree that every reader returns: plain values and tensor descriptions, never tensor data.

use std::collections::HashMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{Layout, Shard, View};

#[derive(Debug, Clone, Default)]
pub enum Value {
    #[default]
    Null,
    Bool(bool),
    Int(i64),
    Float(f64),
    Text(Arc<str>),
    Tensor(Arc<Layout>),
    /// Only in the tree of one rank's file, until that is joined with the others.
    Shard(Arc<Shard>),
    Opaque(Opaque),
    Group(Arc<Group>),
}

/// An entry that stands where a tensor would, but is not a dense array of values.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, utoipa::ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Opaque {
    Quantized,
    Sparse,
    Nested,
    ExtraState,
    /// A tensor subclass, or an array of a type that has no dtype here.
    Custom,
    /// A Chainer parameter that has no array yet.
    Uninitialized,
    /// One rank's part of a distributed tensor.
    Shard,
    /// A shape without values.
    Meta,
}

impl Opaque {
    pub fn describe(self) -> &'static str {
        match self {
            Self::Quantized => "quantized",
            Self::Sparse => "sparse",
            Self::Nested => "a nested tensor",
            Self::ExtraState => "extra state",
            Self::Custom => "of a custom type",
            Self::Uninitialized => "uninitialized",
            Self::Shard => "one rank's shard",
            Self::Meta => "a meta tensor",
        }
    }
}

/// What a format itself says about a tensor, where the tree cannot show it.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Mark {
    /// It is learned, although it has one element as a metric does.
    Parameter,
    TrainingState,
}

pub type Marks = HashMap<Arc<Layout>, Mark>;

#[derive(Debug, Clone, PartialEq)]
pub enum Kind {
    Mapping,
    List,
    /// What a pickled module's `state_dict()` would give.
    Module,
    /// The attributes of an object of some other class. Its tensors are weights only when asked for by key.
    Object(Arc<str>),
}

/// A container. Groups are shared, not copied, so each carries the totals that a walk would otherwise compute.
#[derive(Debug, Clone)]
pub struct Group {
    pub kind: Kind,
    pub entries: Vec<(Arc<str>, Value)>,
    /// A state dict's `_metadata`: each submodule's prefix and record.
    pub modules: Option<Arc<Group>>,
    /// Tensors and opaque entries at any depth.
    pub tensors: u64,
    pub depth: u32,
}

impl Group {
    pub fn new(kind: Kind, entries: Vec<(Arc<str>, Value)>) -> Self {
        let tensors = entries.iter().fold(0u64, |sum, (_, value)| sum.saturating_add(value.tensors()));
        let depth = entries.iter().filter_map(|(_, value)| value.group()).map(|group| group.depth).max();
        Self { kind, entries, modules: None, tensors, depth: depth.unwrap_or(0) + 1 }
    }

    pub fn get(&self, key: &str) -> Option<&Value> {
        self.entries.iter().find(|(name, _)| &**name == key).map(|(_, value)| value)
    }
}

impl Value {
    pub fn mapping<K: Into<Arc<str>>>(entries: impl IntoIterator<Item = (K, Value)>) -> Self {
        Group::new(Kind::Mapping, entries.into_iter().map(|(key, value)| (key.into(), value)).collect()).into()
    }

    pub fn tensors(&self) -> u64 {
        match self {
            Self::Tensor(_) | Self::Shard(_) | Self::Opaque(_) => 1,
            Self::Group(group) => group.tensors,
            _ => 0,
        }
    }

    pub fn group(&self) -> Option<&Group> {
        if let Self::Group(group) = self { Some(group) } else { None }
    }

    pub fn layout(&self) -> Option<&Arc<Layout>> {
        if let Self::Tensor(layout) = self { Some(layout) } else { None }
    }

    /// A tensor that is in one piece.
    pub fn view(&self) -> Option<&View> {
        self.layout()?.whole()
    }

    /// Whether it is a tensor, or stands where one would.
    pub fn is_leaf(&self) -> bool {
        self.group().is_none() && self.tensors() > 0
    }

    pub fn int(&self) -> Option<i64> {
        if let Self::Int(number) = self { Some(*number) } else { None }
    }

    pub fn text(&self) -> Option<&str> {
        if let Self::Text(text) = self { Some(text) } else { None }
    }

    pub fn get(&self, key: &str) -> Option<&Value> {
        self.group()?.get(key)
    }

    pub fn entries(&self) -> &[(Arc<str>, Value)] {
        self.group().map_or(&[], |group| &group.entries)
    }
}

impl From<Group> for Value {
    fn from(group: Group) -> Self {
        Self::Group(Arc::new(group))
    }
}

impl From<View> for Value {
    fn from(view: View) -> Self {
        Layout::Whole(view).into()
    }
}

impl From<Layout> for Value {
    fn from(layout: Layout) -> Self {
        Self::Tensor(Arc::new(layout))
    }
}
