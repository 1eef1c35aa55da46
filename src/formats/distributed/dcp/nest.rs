//! Puts the flat entries of `torch.distributed.checkpoint` back into a tree.

use std::sync::Arc;

use indexmap::IndexMap;

use super::metadata::Key;
use crate::formats::error::{Result, corrupt};
use crate::tensor::{Group, Kind, Opaque, Value};

/// Holds what Megatron pickles beside its tensors: extra state, generators and the like.
pub(super) const OBJECTS: &str = "objects";

#[derive(Default)]
pub(super) struct Nest {
    value: Option<Value>,
    children: IndexMap<Key, Nest>,
}

impl Nest {
    pub fn insert(&mut self, path: Vec<Key>, value: Value) {
        let place = path.into_iter().fold(self, |nest, key| nest.children.entry(key).or_default());
        place.value = Some(value);
    }

    /// Where no path was recorded, names are Megatron's: those of the model stay whole, and the rest are set apart.
    pub fn insert_named(&mut self, name: &str, value: Value) {
        let path = |keys: &[&str]| Vec::from_iter(keys.iter().map(|&key| Key::Name(key.into())));
        let keys = match Vec::from_iter(name.splitn(4, '.'))[..] {
            _ if name.contains("/shard_") => return self.insert(path(&[OBJECTS, name]), value),
            ["optimizer", "state", slot, parameter] => vec!["optimizer", "state", slot, parameter],
            ["optimizer", _, ..] | [_, "optimizer", _, ..] => vec!["optimizer", "state", name],
            _ => return self.insert(path(&[name]), value),
        };
        self.insert(path(&keys), value);
        // It is what makes a group an optimizer's.
        self.insert(path(&["optimizer", "param_groups"]), Value::Null);
    }

    pub fn has(&self, name: &str) -> bool {
        self.children.contains_key(&Key::Name(name.into()))
    }

    /// `objects` is the key of a group that holds no weights.
    pub fn finish(self, objects: Option<&str>) -> Result<Value> {
        self.into_value(Kind::Mapping, objects)
    }

    fn into_value(self, kind: Kind, objects: Option<&str>) -> Result<Value> {
        if let Some(value) = self.value {
            return if self.children.is_empty() { Ok(value) } else { Err(corrupt("one entry lies inside another")) };
        }
        let is_list = matches!(self.children.first(), Some((Key::Index(_), _)));
        let entry = |(key, child): (Key, Self)| {
            let key: Arc<str> = match key {
                Key::Name(name) => name.into(),
                Key::Index(index) => index.to_string().into(),
            };
            let kind = if objects == Some(&key) { Kind::Object("ShardedObject".into()) } else { Kind::Mapping };
            let value = child.into_value(kind, None)?;
            let is_extra_state = key.rsplit('.').next() == Some("_extra_state") && !value.is_leaf();
            Ok((key, if is_extra_state { Value::Opaque(Opaque::ExtraState) } else { value }))
        };
        let entries = self.children.into_iter().map(entry).collect::<Result<_>>()?;
        Ok(Group::new(if is_list { Kind::List } else { kind }, entries).into())
    }
}
