//! Shows a diff the values of `compressed-tensors` layers, in place of their codes and scales.

use std::collections::{HashMap, HashSet};
use std::ops::Range;
use std::sync::Arc;

use crate::convert::Codes;
use crate::manifest::{Item, Manifest, Tensor};
use crate::records::{Digest, Scheme};
use crate::tensor::{Dtype, Stats, View};

/// Weights in which each such layer is one tensor, under the name that it had before it was quantized.
pub struct Dequantized {
    /// The added tensors have no storage, and no statistics but their size.
    pub manifest: Arc<Manifest>,
    /// By the index of the tensor that each stands for.
    pub layers: HashMap<u32, Layer>,
}

#[derive(Clone, Copy)]
pub struct Layer {
    pub codes: Codes,
    /// The indices of its codes and of its scales.
    pub tensors: [u32; 2],
}

impl Layer {
    /// The elements of the codes and of the scales that hold some values, which must be whole groups.
    pub fn elements(&self, values: &Range<u64>) -> [Range<u64>; 2] {
        [self.codes.per_element(), self.codes.group as u64].map(|count| values.start / count..values.end / count)
    }
}

type Tensors<'a> = HashMap<&'a str, (u32, &'a Tensor)>;

/// The layer whose weight had this name, with that weight's shape. Only symmetric ones are known, with a scale for each
/// row or for each group in a row.
fn layer(weight: &str, tensors: &Tensors) -> Option<(Layer, Vec<u64>)> {
    let part = |suffix: &str| tensors.get(format!("{weight}{suffix}").as_str()).copied();
    let (scales_id, scales) = part("_scale")?;
    let (codes_id, coded) = part("_packed").or(part(""))?;
    let (&[rows, stored], &[scaled_rows, groups]) = (coded.layout.shape(), scales.layout.shape()) else { return None };
    let (scheme, columns) = match (coded.layout.dtype(), part("_shape")) {
        (Dtype::F8E4M3, None) => (Scheme::Fp8, stored),
        (Dtype::I32, Some((_, shape))) if shape.layout.numel() == 2 && part("").is_none() => {
            // It holds two numbers, and one is known.
            let columns = (shape.stats.min.0 + shape.stats.max.0 - rows as f64) as u64;
            (
                [(4, Scheme::Int8), (8, Scheme::Int4)].into_iter().find(|(count, _)| count * stored == columns)?.1,
                columns,
            )
        }
        _ => return None,
    };
    let codes = Codes { scheme, group: columns.checked_div(groups)? as usize, scale: scales.layout.dtype() };
    let is_plain = ["_zero_point", "_g_idx", "_global_scale"].into_iter().all(|suffix| part(suffix).is_none());
    let fits = rows == scaled_rows && columns > 0 && columns % (groups * codes.per_element()) == 0;
    let has_float_scales = matches!(codes.scale, Dtype::F16 | Dtype::BF16 | Dtype::F32);
    (is_plain && fits && has_float_scales)
        .then(|| (Layer { codes, tensors: [codes_id, scales_id] }, vec![rows, columns]))
}

impl Dequantized {
    pub fn of(manifest: Arc<Manifest>) -> Self {
        let weights = manifest.dense().filter_map(|(name, ..)| name.strip_suffix("_scale"));
        let weights = Vec::from_iter(weights.filter(|name| name.ends_with("weight")));
        if weights.is_empty() {
            return Self { manifest, layers: HashMap::new() };
        }
        let tensors: Tensors = manifest.dense().map(|(name, id, tensor)| (name, (id, tensor))).collect();
        let mut shown = Manifest::clone(&manifest);
        let mut layers = HashMap::new();
        let mut added = HashMap::new();
        let mut replaced = HashSet::new();
        for weight in weights {
            let Some((layer, shape)) = layer(weight, &tensors) else { continue };
            let view = View::new(0, layer.codes.scale, shape);
            let digest = Digest::of_json(&(layer.codes, layer.tensors.map(|id| manifest.tensors[id as usize].digest)));
            let stats = Stats { finite: view.numel(), ..Stats::default() };
            let id = shown.tensors.len() as u32;
            shown.tensors.push(Tensor { layout: view.into(), digest, crc32: 0, stats, origin: None });
            layers.insert(id, layer);
            added.insert(format!("{weight}_scale"), (weight, id));
            replaced.extend(["", "_packed", "_shape"].map(|suffix| format!("{weight}{suffix}")));
        }
        shown.weights.entries.retain(|entry| !replaced.contains(&entry.name));
        for entry in &mut shown.weights.entries {
            if let Some(&(weight, id)) = added.get(&entry.name) {
                entry.name = weight.into();
                entry.item = Item::Tensor(id);
            }
        }
        Self { manifest: Arc::new(shown), layers }
    }
}
