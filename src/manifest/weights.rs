//! A named set of a manifest's tensors: the version's weights, or another group of its checkpoint.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::ops::Not;

use indexmap::IndexMap;
use serde::{Deserialize, Serialize};

use super::{Manifest, Tensor};
use crate::convert::{CastPlan, ConvertError, Subject};
use crate::normalize::{self, NormalizeError, Path, Quantized, Renamed, is_master_key, norm_layers};
use crate::records::{Digest, Recipe, WeightsInfo};
use crate::tensor::Opaque;

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(untagged)]
pub enum Item {
    /// An index into the manifest's tensors. Tied names have the same.
    Tensor(u32),
    Opaque(Opaque),
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Weights {
    pub key: Option<String>,
    pub entries: Vec<Weight>,
    /// The state dict's `_metadata`, renamed with the tensors.
    pub modules: serde_json::Map<String, serde_json::Value>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Weight {
    pub name: String,
    pub item: Item,
    /// Whether it belongs to a normalization layer.
    #[serde(default, skip_serializing_if = "Not::not")]
    pub norm: bool,
}

impl Manifest {
    /// Names some of the entries, given the shape of each tensor. The second result reports on the renaming.
    pub(super) fn name<'a>(
        &self,
        key: Option<String>,
        members: Vec<(usize, Path)>,
        shape: impl Fn(usize) -> &'a [u64],
    ) -> Result<(Weights, Renamed<Item>), NormalizeError> {
        let mut renamed =
            self.naming.apply(members.into_iter().map(|(index, path)| (path, self.entries[index].1)).collect())?;
        let shape = |item: &Item| if let Item::Tensor(index) = item { shape(*index as usize) } else { &[] };
        let norms =
            norm_layers(&renamed.named.iter().map(|(name, item)| (name.as_str(), shape(item))).collect::<Vec<_>>());
        let entries =
            renamed.named.drain(..).zip(norms).map(|((name, item), norm)| Weight { name, item, norm }).collect();
        // A wrapper's record comes before that of the module inside it, which takes its place.
        let modules = self.modules.iter().filter_map(|(path, record)| {
            let start = key.as_ref().map_or(Some(0), |key| normalize::under_key(&path[..path.len() - 1], key))?;
            Some((self.naming.module_prefix(&path[start..], &renamed), record.clone()))
        });
        let modules = modules.collect();
        Ok((Weights { key, entries, modules }, renamed))
    }

    /// Everything under a dotted key.
    pub fn group(&self, key: &str) -> Result<Weights, NormalizeError> {
        let members = normalize::members(self.entries.iter().map(|(path, _)| path), key)?;
        Ok(self.name(Some(key.into()), members, |index| self.tensors[index].layout.shape())?.0)
    }

    /// A weight whose name lost this segment: what the checkpoint calls it, and its name now.
    pub fn renamed_by(&self, segment: &str) -> Option<(String, &str)> {
        let own_name = |path: &Path| {
            let start = self.weights.key.as_ref().map_or(Some(0), |key| normalize::under_key(path, key))?;
            Some(path[start..].join(".")).filter(|name| name.split('.').any(|part| part == segment))
        };
        let has = |name: &str| name.split('.').filter(|part| *part == segment).count();
        let mut candidates = self.entries.iter().filter_map(|(path, item)| Some((own_name(path)?, item))).take(64);
        candidates.find_map(|(old, item)| {
            // Tied weights have one item, so the old name must also hold the new one's segments.
            let is_left_of_old = |name: &str| {
                let mut parts = old.split('.');
                has(name) < has(&old) && name.split('.').all(|part| parts.any(|other| other == part))
            };
            let weight =
                self.weights.entries.iter().find(|weight| weight.item == *item && is_left_of_old(&weight.name))?;
            Some((old, weight.name.as_str()))
        })
    }

    pub fn tensor(&self, item: Item) -> Option<&Tensor> {
        if let Item::Tensor(index) = item { self.tensors.get(index as usize) } else { None }
    }

    /// The version's weights that are dense tensors, each with its index.
    pub fn dense(&self) -> impl Iterator<Item = (&str, u32, &Tensor)> + Clone {
        self.weights.entries.iter().filter_map(|weight| match weight.item {
            Item::Tensor(index) => Some((weight.name.as_str(), index, &self.tensors[index as usize])),
            Item::Opaque(_) => None,
        })
    }

    /// The codes and scales among a set of weights, by their index among the tensors. This is no choice made at
    /// publish: it follows from names and dtypes, so it holds for every stored version.
    pub fn quantized(&self, weights: &Weights) -> HashMap<u32, Quantized> {
        let mut ids = Vec::new();
        let mut described = Vec::new();
        for weight in &weights.entries {
            if let Item::Tensor(id) = weight.item {
                let layout = &self.tensors[id as usize].layout;
                ids.push(id);
                described.push((weight.name.as_str(), layout.dtype(), layout.shape().len()));
            }
        }
        ids.into_iter().zip(normalize::quantized(&described)).filter_map(|(id, part)| Some((id, part?))).collect()
    }

    /// The version's dense weights, without codes that are packed in floats: their statistics mean nothing.
    pub fn numeric(&self) -> impl Iterator<Item = (&str, &Tensor)> {
        let quantized = self.quantized(&self.weights);
        let is_packed = move |id, tensor: &Tensor| {
            tensor.layout.dtype().is_float() && quantized.get(&id) == Some(&Quantized::Codes)
        };
        self.dense().filter(move |(_, id, tensor)| !is_packed(*id, tensor)).map(|(name, _, tensor)| (name, tensor))
    }

    /// The names of the version's weights that have a NaN or an infinity.
    pub fn non_finite(&self) -> impl Iterator<Item = &str> {
        self.numeric().filter(|(_, tensor)| !tensor.stats.is_finite()).map(|(name, _)| name)
    }

    /// The sets of names that are one tensor.
    pub fn ties(&self) -> Vec<Vec<String>> {
        let mut names = IndexMap::<u32, Vec<&str>>::new();
        self.dense().for_each(|(name, index, _)| names.entry(index).or_default().push(name));
        names
            .into_values()
            .filter(|names| names.len() > 1)
            .map(|names| names.into_iter().map(String::from).collect())
            .collect()
    }

    pub fn weights_info(&self) -> WeightsInfo {
        let mut dtypes = BTreeMap::new();
        let mut opaque = BTreeMap::new();
        let mut counted = HashSet::new();
        let mut parameters = 0;
        let mut entries: Vec<&Weight> = self.weights.entries.iter().collect();
        entries.sort_by_key(|weight| &weight.name);
        let mut hasher = blake3::Hasher::new();
        let mut field = |bytes: &[u8]| {
            hasher.update(&(bytes.len() as u64).to_le_bytes()).update(bytes);
        };
        for weight in entries {
            match weight.item {
                Item::Tensor(index) => {
                    let Tensor { layout, digest, .. } = &self.tensors[index as usize];
                    *dtypes.entry(layout.dtype()).or_default() += 1;
                    parameters += if counted.insert(index) { layout.numel() } else { 0 };
                    let shape: Vec<u8> = layout.shape().iter().flat_map(|size| size.to_le_bytes()).collect();
                    [weight.name.as_bytes(), layout.dtype().name().as_bytes(), &shape, &digest.0]
                        .into_iter()
                        .for_each(&mut field);
                }
                Item::Opaque(kind) => {
                    *opaque.entry(kind).or_default() += 1;
                    let contents = self.opaque_digest(kind);
                    [weight.name.as_bytes(), b"OPAQUE", &[], &contents.0].into_iter().for_each(&mut field);
                }
            }
        }
        let key = self.weights.key.clone();
        let tensors = dtypes.values().sum();
        WeightsInfo { key, tensors, parameters, dtypes, digest: Digest(hasher.finalize().into()), opaque }
    }

    /// Stands for the values of an entry that is not decoded: they are known to be equal only if the files are.
    pub fn opaque_digest(&self, kind: Opaque) -> Digest {
        self.opaque.filter(|_| kind != Opaque::Uninitialized).unwrap_or(Digest([0; 32]))
    }

    /// Whether `cast` holds exactly what this recipe makes of the version's weights.
    pub fn is_cast_by(&self, recipe: &Recipe, cast: &Self) -> bool {
        let Ok(plan) = self.plan_cast(&self.weights, recipe, &[], false) else { return false };
        let planned =
            self.dense().map(|(name, id, tensor)| (name, tensor.identity(plan.conversions.get(&id).copied())));
        planned.eq(cast.dense().map(|(name, _, tensor)| (name, tensor.identity(None))))
    }

    /// What a cast does to a set of weights. `wanted` says which of them matter; all do if it is empty.
    pub fn plan_cast(
        &self,
        weights: &Weights,
        recipe: &Recipe,
        wanted: &[bool],
        at_publish: bool,
    ) -> Result<CastPlan, ConvertError> {
        let master = at_publish && weights.key.as_deref().is_some_and(is_master_key);
        let quantized = self.quantized(weights);
        let subjects = weights.entries.iter().enumerate().filter_map(|(position, weight)| {
            let Item::Tensor(id) = weight.item else { return None };
            let Tensor { layout, stats, .. } = &self.tensors[id as usize];
            let wanted = wanted.get(position).copied().unwrap_or(true);
            Some(Subject {
                name: &weight.name,
                id,
                dtype: layout.dtype(),
                peak: stats.peak(),
                norm: weight.norm,
                quantized: quantized.contains_key(&id),
                master,
                wanted,
            })
        });
        recipe.plan(&subjects.collect::<Vec<_>>())
    }
}
