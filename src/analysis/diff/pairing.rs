//! Matches the entries of two sets of weights, by name and then by content.

use std::collections::{HashMap, HashSet, VecDeque};

use indexmap::IndexSet;
use serde::Serialize;

use super::Dequantized;
use crate::convert::{ConvertError, Globs};
use crate::manifest::{Item, Manifest, Weight};
use crate::normalize::Quantized;
use crate::records::Scheme;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, utoipa::ToSchema)]
#[serde(rename_all = "lowercase")]
#[schema(as = DiffStatus)]
pub enum Status {
    Reshaped,
    Removed,
    Added,
    /// The same content under another name.
    Renamed,
    /// In value or in dtype.
    Changed,
    Unchanged,
}

impl Status {
    pub fn name(self) -> String {
        format!("{self:?}").to_lowercase()
    }
}

pub struct Pair {
    /// `Changed` means only that the bytes differ; the values may yet be equal.
    pub status: Status,
    pub from: Option<Weight>,
    pub to: Option<Weight>,
    /// Whether each side holds the codes of a quantized layer.
    pub codes: [bool; 2],
    /// For each side that is dequantized: from what.
    pub schemes: [Option<Scheme>; 2],
}

pub struct Pairing {
    pub pairs: Vec<Pair>,
    /// The tensors whose values must be read, by their indices in each manifest. Tied ones are listed once.
    pub to_measure: IndexSet<(u32, u32)>,
}

impl Pair {
    pub fn name(&self) -> &str {
        self.to.as_ref().or(self.from.as_ref()).map_or("", |weight| &weight.name)
    }

    /// Equal tensors count by their statistics, which dequantized ones lack.
    pub fn must_be_read(&self) -> bool {
        self.status == Status::Changed || (self.status != Status::Reshaped && self.schemes[0].is_some())
    }

    /// The two tensors, if both hold values. Codes mean nothing without their scales, even beside other codes.
    pub fn values(&self) -> Option<(u32, u32)> {
        match (self.from.as_ref()?.item, self.to.as_ref()?.item, self.codes) {
            (Item::Tensor(from), Item::Tensor(to), [false, false]) => Some((from, to)),
            _ => None,
        }
    }
}

impl Pairing {
    pub fn new(sides: &[Dequantized; 2], include: &[String], exclude: &[String]) -> Result<Self, ConvertError> {
        let [from, to] = sides.each_ref().map(|side| &*side.manifest);
        let old: HashMap<&str, &Weight> =
            from.weights.entries.iter().map(|weight| (weight.name.as_str(), weight)).collect();
        let new: HashSet<&str> = to.weights.entries.iter().map(|weight| weight.name.as_str()).collect();
        let content = |manifest: &Manifest, weight: &Weight| {
            manifest
                .tensor(weight.item)
                .map(|tensor| (tensor.digest, tensor.layout.dtype(), tensor.layout.shape().to_vec()))
        };
        let gone = || from.weights.entries.iter().filter(|weight| !new.contains(weight.name.as_str()));
        let mut by_content = HashMap::<_, VecDeque<&Weight>>::new();
        gone()
            .filter_map(|weight| Some((content(from, weight)?, weight)))
            .for_each(|(key, weight)| by_content.entry(key).or_default().push_back(weight));

        let quantized = [from, to].map(|manifest| manifest.quantized(&manifest.weights));
        let pair = |status, weights: [Option<&Weight>; 2]| {
            let id = |side: usize| if let Item::Tensor(id) = weights[side]?.item { Some(id) } else { None };
            let codes =
                [0, 1].map(|side| id(side).is_some_and(|id| quantized[side].get(&id) == Some(&Quantized::Codes)));
            let schemes = [0, 1].map(|side| Some(sides[side].layers.get(&id(side)?)?.codes.scheme));
            Pair { status, from: weights[0].cloned(), to: weights[1].cloned(), codes, schemes }
        };
        let mut pairs = Vec::new();
        let mut renamed = HashSet::new();
        for weight in &to.weights.entries {
            let (status, before) = match old.get(weight.name.as_str()) {
                Some(&before) => (compare(from, before.item, to, weight.item), Some(before)),
                None => match content(to, weight).and_then(|key| by_content.get_mut(&key)?.pop_front()) {
                    Some(before) => (Status::Renamed, Some(before)),
                    None => (Status::Added, None),
                },
            };
            renamed.extend(before.filter(|_| status == Status::Renamed).map(|before| &before.name));
            pairs.push(pair(status, [before, Some(weight)]));
        }
        let removed = gone().filter(|weight| !renamed.contains(&weight.name));
        pairs.extend(removed.map(|weight| pair(Status::Removed, [Some(weight), None])));

        // A renamed tensor is matched under either name.
        let names =
            pairs.iter().flat_map(|pair| [pair.name(), pair.from.as_ref().map_or(pair.name(), |weight| &weight.name)]);
        let wanted = Globs::filter(include, exclude, names)?;
        let pairs: Vec<Pair> = pairs
            .into_iter()
            .zip(wanted.chunks(2))
            .filter(|(_, wanted)| wanted.contains(&true))
            .map(|(pair, _)| pair)
            .collect();
        let comparable = |&(a, b): &(u32, u32)| {
            from.tensors[a as usize].layout.dtype().numbers() == to.tensors[b as usize].layout.dtype().numbers()
        };
        let to_measure =
            pairs.iter().filter(|pair| pair.must_be_read()).filter_map(Pair::values).filter(comparable).collect();
        Ok(Self { pairs, to_measure })
    }
}

fn compare(from: &Manifest, before: Item, to: &Manifest, after: Item) -> Status {
    match (from.tensor(before).zip(to.tensor(after)), before) {
        (Some((a, b)), _) if a.layout.shape() != b.layout.shape() => Status::Reshaped,
        (Some((a, b)), _) if (a.digest, a.layout.dtype()) == (b.digest, b.layout.dtype()) => Status::Unchanged,
        (None, Item::Opaque(kind)) if before == after && from.opaque_digest(kind) == to.opaque_digest(kind) => {
            Status::Unchanged
        }
        _ => Status::Changed,
    }
}
