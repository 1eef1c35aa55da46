//! Finds the codes and scales of quantized layers. Libraries store both as ordinary tensors, but neither holds values
//! that may be cast, and codes hold none that may be compared.

use std::collections::HashSet;

use super::state::has_word;
use crate::tensor::Dtype;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Quantized {
    Codes,
    /// Anything else that decoding needs, such as scales, zero points and code books.
    Scales,
}

/// Names that only codes have, even where they are packed in floats.
const PACKED: [&str; 3] = ["qweight", "weight_packed", "weight_integer"];
/// Names of codes that float weights have too.
const CODES: [&str; 4] = ["q_weight", "W_q", "codes", "B"];
const SCALE_WORDS: [&str; 10] =
    ["scale", "scales", "scaling", "absmax", "amax", "scb", "zero", "zeros", "biases", "codebooks"];
/// Integer matrices that are no codes.
const INDEX_WORDS: [&str; 7] = ["bias", "mask", "ids", "idx", "index", "indices", "perm"];
/// The scales of activations and of the key-value cache, which lie in layers without codes.
const ACTIVATION_SCALES: [&str; 10] = [
    "input_scale",
    "output_scale",
    "act_scale",
    "act_scaling_factor",
    "k_scale",
    "v_scale",
    "q_scale",
    "kv_scale",
    "prob_scale",
    "_amax",
];

struct Name<'a> {
    whole: &'a str,
    /// The layer that owns it. A quantized weight may have parts of its own, as in `fc.weight.absmax`.
    layer: &'a str,
    /// The rest.
    own: &'a str,
}

impl<'a> Name<'a> {
    fn of(whole: &'a str) -> Self {
        let cut = whole.rfind(".weight.").or(whole.rfind(['.', '/'])).filter(|_| !whole.starts_with("weight."));
        let (layer, own) = cut.map_or(("", whole), |cut| (&whole[..cut], &whole[cut + 1..]));
        Self { whole, layer, own }
    }

    fn is_scale(&self) -> bool {
        has_word(self.own, &SCALE_WORDS)
    }

    /// A model that only simulates quantization has no codes, and keeps its scales in modules of their own.
    fn is_quantizers_scale(&self) -> bool {
        self.layer.ends_with("_quantizer") && self.is_scale()
    }

    /// Whether it lies in a group of scales, beside a group of codes.
    fn is_among_scales(&self) -> bool {
        self.whole.split_once('.').is_some_and(|(group, _)| matches!(group, "scales" | "zero_points"))
    }

    /// Whether it stands where a layer's weight does. Keras numbers a layer's variables, from its kernel.
    fn is_weight(&self) -> bool {
        matches!(self.own, "weight" | "kernel")
            || PACKED.contains(&self.own)
            || CODES.contains(&self.own)
            || self.own.starts_with("weight._data")
            || self.whole.ends_with("/vars/0")
    }
}

/// Integers too narrow to be indices, and floats of 8 bits or fewer.
fn can_be_codes(dtype: Dtype) -> bool {
    !dtype.component().is_float() && dtype != Dtype::Bool && dtype.size() <= 4
}

/// For each tensor, given by name, dtype and rank, its part in a quantized layer.
pub fn quantized(tensors: &[(&str, Dtype, usize)]) -> Vec<Option<Quantized>> {
    let is_sign = |name: &str| {
        name.contains("_quantizer.") || PACKED.iter().chain(&["W_q", "zero_point"]).any(|end| name.ends_with(end))
    };
    if !tensors.iter().any(|(name, dtype, _)| can_be_codes(*dtype) || is_sign(name)) {
        return vec![None; tensors.len()];
    }
    let names: Vec<Name> = tensors.iter().map(|(name, ..)| Name::of(name)).collect();
    // bitsandbytes describes each packed tensor under that tensor's own name.
    let described =
        |name: &Name<'_>| name.whole.rfind(".quant_state.").or(name.whole.strip_suffix(".absmax").map(str::len));
    let packed: HashSet<&str> = names.iter().filter_map(|name| Some(&name.whole[..described(name)?])).collect();
    let scaled: HashSet<&str> = names.iter().filter(|name| name.is_scale()).map(|name| name.layer).collect();
    let with_zero: HashSet<&str> = names.iter().filter(|name| name.own == "zero").map(|name| name.layer).collect();
    let float_matrices =
        names.iter().zip(tensors).filter(|(_, (_, dtype, rank))| dtype.component().is_float() && *rank >= 2);
    let with_float_matrix: HashSet<&str> = float_matrices.map(|(name, _)| name.layer).collect();
    // Whatever it is called, an integer matrix is the weight of a layer that has no other.
    let is_only_matrix = |name: &Name| {
        !name.layer.is_empty() && !with_float_matrix.contains(name.layer) && !has_word(name.own, &INDEX_WORDS)
    };
    let is_codes = |(name, &(_, dtype, rank)): (&Name, &(&str, Dtype, usize))| match () {
        _ if packed.contains(name.whole) => true,
        _ if PACKED.contains(&name.own) && scaled.contains(name.layer) => true,
        // HQQ may keep its codes in floats, and always has a zero. Attention's `W_q` has none.
        _ if name.own == "W_q" && with_zero.contains(name.layer) => true,
        _ if !can_be_codes(dtype) || name.is_scale() => false,
        // A float8 weight without a scale holds its values.
        _ if name.is_weight() => scaled.contains(name.layer) || (rank >= 2 && !dtype.is_float8()),
        _ => rank >= 2 && (scaled.contains(name.layer) || (is_only_matrix(name) && !dtype.is_float8())),
    };
    let codes: Vec<bool> = names.iter().zip(tensors).map(is_codes).collect();
    let coded = || names.iter().zip(&codes).filter(|(_, is_codes)| **is_codes).map(|(name, _)| name);
    let with_zero_point = names.iter().filter(|name| name.own.ends_with("zero_point"));
    let with_codes: HashSet<&str> = coded().chain(with_zero_point).map(|name| name.layer).collect();
    // Where the codes are the layer's weight, all else but its bias serves them, whatever it is called.
    let replaced: HashSet<&str> =
        coded().filter(|name| name.is_weight() || is_only_matrix(name)).map(|name| name.layer).collect();
    let is_scales = |name: &Name| {
        name.whole.rsplit_once('.').is_some_and(|(owner, _)| packed.contains(owner))
            || (replaced.contains(name.layer) && name.own != "bias")
            || (with_codes.contains(name.layer) && name.is_scale())
            || (!with_codes.is_empty() && (ACTIVATION_SCALES.contains(&name.own) || name.is_among_scales()))
            || name.is_quantizers_scale()
    };
    let part = |(name, is_codes): (&Name, &bool)| match is_codes {
        true => Some(Quantized::Codes),
        false => is_scales(name).then_some(Quantized::Scales),
    };
    names.iter().zip(&codes).map(part).collect()
}

#[cfg(test)]
mod tests {
    use super::Quantized::{Codes, Scales};
    use super::quantized;
    use crate::tensor::Dtype::*;

    #[test]
    fn each_librarys_codes_and_scales_are_found_and_nothing_else() {
        let cases = [
            ("bnb4.weight", BF16, 2, Some(Codes)),
            ("bnb4.weight.absmax", F32, 1, Some(Scales)),
            ("bnb4.weight.nested_quant_map", F32, 1, Some(Scales)),
            ("bnb4.weight.quant_state.bitsandbytes__nf4", U8, 1, Some(Scales)),
            ("bnb4.bias", F32, 1, None),
            ("bnb8.weight", I8, 2, Some(Codes)),
            ("bnb8.SCB", F32, 1, Some(Scales)),
            ("gptq.qweight", I32, 2, Some(Codes)),
            ("gptq.qzeros", I32, 2, Some(Codes)),
            ("gptq.scales", F16, 2, Some(Scales)),
            ("fp8.weight", F8E4M3, 2, Some(Codes)),
            ("fp8.weight_scale_inv", F32, 2, Some(Scales)),
            ("attn.k_scale", F32, 0, Some(Scales)),
            ("hqq.W_q", F16, 2, Some(Codes)),
            ("hqq.zero", F16, 2, Some(Scales)),
            ("quanto.weight._data._data", U8, 2, Some(Codes)),
            ("quanto.weight._shift", F32, 2, Some(Scales)),
            ("mlx.weight", U32, 2, Some(Codes)),
            ("mlx.biases", F16, 2, Some(Scales)),
            ("experts.up_proj", F8E4M3, 3, Some(Codes)),
            ("experts.up_proj_scale", F32, 3, Some(Scales)),
            ("experts.up_proj_bias", F32, 2, None),
            ("layers/dense/vars/0", I8, 2, Some(Codes)),
            ("layers/dense/vars/2", F32, 1, Some(Scales)),
            ("unscaled.weight", F8E4M3, 2, None),
            ("norm.scale", F32, 1, None),
            ("logit_scale", F32, 0, None),
            ("h.0.attn.bias", U8, 4, None),
            ("h.0.attn.masked_bias", F32, 0, None),
            ("vq.codes", F32, 2, None),
            ("mha.W_q", F32, 2, None),
            ("mha.scale", F32, 0, None),
            ("marlin.B", I32, 2, Some(Codes)),
            ("marlin.s", F16, 2, Some(Scales)),
            ("exl3.trellis", I16, 3, Some(Codes)),
            ("exl3.suh", F16, 1, Some(Scales)),
            ("exl3.bias", F16, 1, None),
            ("ibert.weight_integer", F32, 2, Some(Codes)),
            ("ibert.fc_scaling_factor", F32, 1, Some(Scales)),
            ("scales.fc.weight", F32, 1, Some(Scales)),
            ("embeddings.position_ids", I32, 2, None),
            ("embeddings.cls", F32, 1, None),
            ("counted.counts", I32, 2, None),
            ("counted.w", F32, 2, None),
        ];
        let found = quantized(&cases.map(|(name, dtype, rank, _)| (name, dtype, rank)));
        for ((name, .., expected), found) in cases.iter().zip(found) {
            assert_eq!(found, *expected, "{name}");
        }
        assert_eq!(quantized(&[("ao.scale", F32, 0), ("ao.zero_point", I64, 0)]), [Some(Scales); 2]);
        let simulated = [("fc.weight", F32, 2), ("fc.input_quantizer._amax", F32, 0), ("vq.quantizer.scale", F32, 0)];
        assert_eq!(quantized(&simulated), [None, Some(Scales), None]);
    }
}
