//! Finds the tensors of normalization layers, which `mixed16` leaves as they are.

use std::collections::{HashMap, HashSet};

/// Running statistics in PyTorch, TensorFlow, Chainer and Paddle. Their siblings are the same layer's.
const STATISTICS: [&str; 8] =
    ["running_mean", "running_var", "moving_mean", "moving_variance", "avg_mean", "avg_var", "_mean", "_variance"];

/// For each tensor, given by name and shape, whether it belongs to a normalization layer.
pub fn norm_layers(tensors: &[(&str, &[u64])]) -> Vec<bool> {
    let parts: Vec<(&str, &str)> = tensors.iter().map(|(name, _)| layer_and_leaf(name)).collect();
    let leaves: HashSet<(&str, &str)> = parts.iter().copied().collect();
    let mut by_structure: HashSet<&str> = (parts.iter())
        .filter(|&&(layer, leaf)| STATISTICS.contains(&leaf) || (leaf == "gamma" && leaves.contains(&(layer, "beta"))))
        .map(|&(layer, _)| layer)
        .collect();
    // Whatever it is called, a layer with a vector for its weight, and a bias of that shape, scales and shifts.
    let shapes: HashMap<(&str, &str), &[u64]> =
        parts.iter().copied().zip(tensors.iter().map(|(_, shape)| *shape)).collect();
    by_structure.extend(shapes.iter().filter_map(|(&(layer, leaf), shape)| {
        (leaf == "weight" && shape.len() == 1 && shapes.get(&(layer, "bias")) == Some(shape)).then_some(layer)
    }));
    let belongs = |(&(layer, leaf), (_, shape)): (&(&str, &str), &(&str, &[u64]))| {
        let is_vector = shape.iter().filter(|&&size| size > 1).count() <= 1;
        let own_name = layer
            .rsplit(['.', '/'])
            .find(|segment| segment.parse::<u32>().is_err() && *segment != "vars")
            .unwrap_or(leaf);
        // A layer norm over several axes has weights of that shape; a projection inside an adaptive norm does not count.
        let is_affine = is_vector || layer.ends_with(own_name) && !own_name.to_lowercase().contains("linear");
        (by_structure.contains(layer) && (is_vector || matches!(leaf, "gamma" | "beta")))
            || (is_affine && is_norm_name(own_name))
    };
    parts.iter().zip(tensors).map(belongs).collect()
}

fn layer_and_leaf(name: &str) -> (&str, &str) {
    // Tensorpack keeps its statistics one level down.
    let name = name
        .strip_suffix("/mean/EMA")
        .or(name.strip_suffix("/variance/EMA"))
        .map_or(name, |layer| &name[..layer.len() + 1]);
    match name.rsplit_once(['.', '/']).unwrap_or(("", name)) {
        (layer, "") => (layer, "moving_mean"),
        split => split,
    }
}

fn is_norm_name(segment: &str) -> bool {
    let segment = segment.to_lowercase();
    let words: Vec<&str> = segment.split(|c: char| !c.is_ascii_alphabetic()).filter(|word| !word.is_empty()).collect();
    let is_norm = |word: &&str| {
        matches!(*word, "bn" | "ln" | "gn" | "bns" | "lns" | "norms")
            || word.ends_with("norm")
            || word.ends_with("normalization")
    };
    words.iter().any(is_norm) && !words.iter().any(|word| matches!(*word, "proj" | "conv" | "fc" | "dense"))
}

#[cfg(test)]
mod tests {
    use super::norm_layers;

    #[test]
    fn layers_are_found_by_structure_and_by_name() {
        let vector: &[u64] = &[8];
        let cases = [
            ("downsample.1.weight", vector, true),
            ("downsample.1.running_var", vector, true),
            ("downsample.0.bias", vector, false),
            ("h.0.ln_1.weight", vector, true),
            ("layers.0.input_layernorm.weight", vector, true),
            ("embeddings.LayerNorm.bias", vector, true),
            ("norms.3.weight", vector, true),
            ("norm1.linear.weight", &[8, 8], false),
            ("normal_head.weight", &[8, 8], false),
            ("conv0/x/mean/EMA", vector, true),
            ("conv0/x/gamma", vector, true),
            ("conv0/W", &[3, 3, 8, 8], false),
            ("layer_with_weights-1/gamma", vector, true),
            ("layer_with_weights-1/beta", vector, true),
            ("block.gamma", vector, false),
            ("head.1.weight", vector, true),
            ("head.1.bias", vector, true),
            ("layers/batch_normalization_1/vars/0", vector, true),
        ];
        let tensors: Vec<_> = cases.iter().map(|&(name, shape, _)| (name, shape)).collect();
        for ((name, _, expected), found) in cases.iter().zip(norm_layers(&tensors)) {
            assert_eq!(found, *expected, "{name}");
        }
    }
}
