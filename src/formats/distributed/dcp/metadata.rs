//! The `.metadata` of `torch.distributed.checkpoint`: a pickle that says which bytes of which file hold each entry.

use std::collections::HashMap;

use indexmap::IndexMap;

use crate::formats::error::{Result, corrupt, within};
use crate::formats::limits;
use crate::formats::pickle::{Item, Node, Pickle};
use crate::tensor::Dtype;

/// An object of the metadata with more attributes than this is not one.
const MOST_FIELDS: usize = 32;

pub(super) struct Entry {
    pub name: String,
    /// The keys that lead to it in the state dict, if they were recorded.
    pub path: Option<Vec<Key>>,
    pub contents: Contents,
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) enum Key {
    Name(String),
    Index(u64),
}

pub(super) enum Contents {
    /// Any pickled value.
    Object(Stored),
    /// The dtype is absent if it is not known here.
    Tensor { dtype: Option<Dtype>, shape: Vec<u64>, chunks: Vec<Chunk> },
}

pub(super) struct Chunk {
    pub origin: Vec<u64>,
    pub shape: Vec<u64>,
    pub stored: Stored,
}

/// One `torch.save`, inside a data file.
pub(super) struct Stored {
    pub file: String,
    pub offset: u64,
    pub len: u64,
    /// What it was passed through on its way there, such as `stream.zstd/1`.
    pub transforms: Vec<String>,
}

pub(super) struct Metadata {
    pub entries: Vec<Entry>,
    /// Where the last save in each data file ends.
    pub file_lens: IndexMap<String, u64>,
}

struct Parser<'a> {
    pickle: &'a Pickle,
    /// By an entry's name and a chunk's origin. Each is taken once, so shared nodes cannot multiply the work.
    stored: HashMap<(String, Option<Vec<u64>>), Stored>,
}

impl Metadata {
    pub fn parse(pickle: &Pickle) -> Result<Self> {
        let invalid = || corrupt("it is not the metadata of `torch.distributed.checkpoint`");
        let mut parser = Parser { pickle, stored: HashMap::new() };
        let [described, places, paths] = ["state_dict_metadata", "storage_data", "planner_data"]
            .map(|name| parser.field(pickle.root, name).map(|table| pickle.pairs(table)));
        let (described, places) = described.zip(places).ok_or_else(invalid)?;
        within(described.len().max(places.len()) as u64, limits::TENSORS, "the number of pieces")?;
        let mut file_lens = IndexMap::<String, u64>::new();
        for (index, place) in places {
            let (index, stored) = parser.index(index).zip(parser.place(place)).ok_or_else(invalid)?;
            let len = file_lens.entry(stored.file.clone()).or_default();
            *len = stored.offset.saturating_add(stored.len).max(*len);
            parser.stored.insert(index, stored);
        }
        // The planner's order is that of the state dict.
        let mut described: IndexMap<String, Item> = described
            .into_iter()
            .map(|(name, item)| Some((parser.text(name)?, item)))
            .collect::<Option<_>>()
            .ok_or_else(invalid)?;
        let mut ordered = Vec::new();
        for (name, path) in paths.unwrap_or_default() {
            if let Some((name, item)) = parser.text(name).and_then(|name| described.swap_remove_entry(&name)) {
                ordered.push((name, Some(parser.path(path).ok_or_else(invalid)?), item));
            }
        }
        ordered.extend(described.into_iter().map(|(name, item)| (name, None, item)));
        let entry = |(name, path, item): (String, _, _)| {
            let contents = parser
                .contents(&name, item)
                .ok_or_else(|| corrupt(format!("it does not say where all of `{name}` is stored")))?;
            Ok(Entry { name, path, contents })
        };
        Ok(Self { entries: ordered.into_iter().map(entry).collect::<Result<_>>()?, file_lens })
    }
}

impl Parser<'_> {
    fn field(&self, object: Item, name: &str) -> Option<Item> {
        match self.pickle.node(self.pickle.call(object)?.state)? {
            Node::Dict(fields) if fields.len() <= MOST_FIELDS => self.pickle.lookup(fields, name),
            _ => None,
        }
    }

    fn text(&self, item: Item) -> Option<String> {
        self.pickle.text(item).filter(|text| text.len() <= 1024).map(Into::into)
    }

    fn sizes(&self, object: Item, name: &str) -> Option<Vec<u64>> {
        self.pickle.sizes(self.field(object, name)?)
    }

    fn index(&self, index: Item) -> Option<(String, Option<Vec<u64>>)> {
        Some((self.text(self.field(index, "fqn")?)?, self.sizes(index, "offset")))
    }

    fn place(&self, place: Item) -> Option<Stored> {
        let transforms = self.field(place, "transform_descriptors").and_then(|list| self.pickle.list(list));
        Some(Stored {
            file: self.text(self.field(place, "relative_path")?)?,
            offset: self.field(place, "offset")?.size()?,
            len: self.field(place, "length")?.size()?,
            transforms: transforms
                .unwrap_or_default()
                .iter()
                .take(2)
                .map(|&name| self.text(name))
                .collect::<Option<_>>()?,
        })
    }

    fn path(&self, path: Item) -> Option<Vec<Key>> {
        let keys = self.pickle.list(path).filter(|keys| (1..=limits::RANK).contains(&keys.len()))?;
        let mut len = 0;
        let key = |&item: &Item| {
            let name = self.text(item).inspect(|name| len += name.len()).filter(|_| len <= 1024);
            name.map(Key::Name).or(item.size().map(Key::Index))
        };
        keys.iter().map(key).collect()
    }

    fn contents(&mut self, name: &str, item: Item) -> Option<Contents> {
        let pickle = self.pickle;
        let Some(properties) = self.field(item, "properties") else {
            return self.stored.remove(&(name.into(), None)).map(Contents::Object);
        };
        let dtype = *pickle.list(pickle.call(properties)?.state)?.first()?;
        let mut chunks = Vec::new();
        for &chunk in pickle.list(self.field(item, "chunks")?)? {
            let (origin, shape) = self.sizes(chunk, "offsets").zip(self.sizes(chunk, "sizes"))?;
            // Empty chunks may share their origin, with each other or with one that has values.
            if !shape.contains(&0) {
                let stored = self.stored.remove(&(name.into(), Some(origin.clone())))?;
                chunks.push(Chunk { origin, shape, stored });
            }
        }
        Some(Contents::Tensor { dtype: pickle.dtype(dtype), shape: self.sizes(item, "size")?, chunks })
    }
}
