//! Decides which matrices are quantized, and writes the configuration that tells a loader so.
//!
//! A loader expects codes in exactly the `Linear` layers that the configuration does not ignore, but a checkpoint does
//! not say which matrices belong to such layers. So only architectures in which that is known are taken on their own.

use std::collections::HashMap;

use serde_json::{Value, json};

use super::{Codes, Quantizer};
use crate::convert::{ConvertError, Globs, Kernel, Kind, Method, Model, Named, Plan, overflows, refuse_any};
use crate::records::{Kept, KeptTensor, Quantization, Scheme};
use crate::tensor::Dtype;

/// The `model_type`s in which every matrix of a numbered layer is a `Linear`'s weight.
pub const ARCHITECTURES: [&str; 20] = [
    "bert",
    "cohere",
    "distilbert",
    "gemma",
    "gemma2",
    "gemma3_text",
    "gpt_neox",
    "granite",
    "llama",
    "mistral",
    "olmo",
    "olmo2",
    "opt",
    "phi",
    "phi3",
    "qwen2",
    "qwen3",
    "roberta",
    "smollm3",
    "starcoder2",
];
/// Those whose layers are `Conv1D`s, which hold their matrices transposed.
pub const TRANSPOSED: [&str; 4] = ["gpt2", "openai-gpt", "imagegpt", "decision_transformer"];
/// Modules that are no `Linear`, or that a loader fuses with others. So is any with `embed` in its name.
const NOT_LINEAR: [&str; 8] = ["wte", "wpe", "shared", "relative_attention_bias", "gate", "router", "experts", "emb"];
/// Matches every module outside the numbered layers, such as a head that only the loader's class has.
const OUTSIDE_LAYERS: &str = r"re:(?!.*\.\d+\.)";

pub(in crate::convert) fn plan(quantization: &Quantization, model: &Model) -> Result<Plan, ConvertError> {
    let warning = check_architecture(quantization, model)?;
    let reasons = reasons_to_keep(quantization, model)?;
    if warning.is_some() {
        check_whole_layers(model, &reasons)?;
    }
    let is_chosen = |tensor: &&Named| reasons.get(tensor.name) == Some(&None);
    let chosen: Vec<&Named> = model.tensors.values().filter(is_chosen).collect();
    check_chosen(quantization, model, &chosen)?;

    let mut plan = Plan::new(Kind::Quantize(quantization.scheme));
    for tensor in model.tensors.values() {
        if is_chosen(&tensor) {
            add_layer(&mut plan, quantization, tensor);
            continue;
        }
        plan.carry(tensor.name, tensor);
        let reason = reasons.get(tensor.name).copied().flatten();
        plan.kept.extend(reason.map(|reason| KeptTensor { name: tensor.name.into(), reason }));
    }
    if let Some(message) = warning {
        plan.warn("unchecked_architecture", message);
    }
    let configuration = configuration(quantization, &chosen, &plan.kept);
    plan.config.insert("quantization_config".into(), configuration);
    Ok(plan)
}

/// Gives a warning if the architecture is not known, but `include` names its layers.
fn check_architecture(quantization: &Quantization, model: &Model) -> Result<Option<String>, ConvertError> {
    let refuse = |detail: String| Err(ConvertError::refused("unknown_architecture", detail));
    if model.tensors.keys().any(|name| name.contains(".lora_")) {
        return refuse("this is an adapter; merge it into its base, and quantize the result".into());
    }
    let unknown = match model.setting("model_type").as_str() {
        Some(name) if ARCHITECTURES.contains(&name) => return Ok(None),
        Some(name) if TRANSPOSED.contains(&name) => {
            return refuse(format!(
                "the architecture `{name}` has `Conv1D` layers and no `Linear` ones, so compressed-tensors cannot load it quantized"
            ));
        }
        Some(name) => format!("the architecture `{name}` is not known here"),
        None => "no `config.json` gives the architecture's `model_type`".into(),
    };
    if quantization.include.is_empty() {
        return refuse(format!(
            "{unknown}, and a checkpoint does not say which of its matrices belong to `Linear` layers; name those with `include`. The known architectures are {}",
            ARCHITECTURES.join(", ")
        ));
    }
    Ok(Some(format!(
        "{unknown}, so check that the result loads and runs: each matrix that `include` names must be a `Linear`'s"
    )))
}

/// For each float matrix, why it is not quantized, if it is not.
fn reasons_to_keep<'a>(
    quantization: &Quantization,
    model: &Model<'a>,
) -> Result<HashMap<&'a str, Option<Kept>>, ConvertError> {
    let names = || model.tensors.keys().copied();
    let included = Globs::new("include", &quantization.include)?.matches(names())?;
    let kept = Globs::new("keep", &quantization.keep)?.matches(names())?;
    let mut name_counts = HashMap::<u32, usize>::new();
    model.tensors.values().for_each(|tensor| *name_counts.entry(tensor.input.tensor).or_default() += 1);
    let has_architecture = model.setting("model_type").is_string();
    let mut reasons = HashMap::new();
    for (index, tensor) in model.tensors.values().enumerate() {
        if tensor.shape.len() < 2 || !tensor.input.dtype.is_float() {
            continue;
        }
        let reason = match () {
            _ if kept[index] => Some(Kept::Keep),
            _ if !may_be_linear(tensor) => Some(Kept::NotLinear),
            _ if name_counts[&tensor.input.tensor] > 1 => Some(Kept::Tied),
            _ if tensor.name.ends_with("lm_head.weight") || (has_architecture && from_layer(tensor.name).is_none()) => {
                Some(Kept::Head)
            }
            _ if !quantization.include.is_empty() && !included[index] => Some(Kept::NotIncluded),
            _ => None,
        };
        reasons.insert(tensor.name, reason);
    }
    Ok(reasons)
}

/// transformers renames some architectures' modules as it loads them, and would then expect codes in one that the
/// configuration ignores under its stored name.
fn check_whole_layers(model: &Model, reasons: &HashMap<&str, Option<Kept>>) -> Result<(), ConvertError> {
    let Some(architecture) = model.setting("model_type").as_str() else { return Ok(()) };
    let is_left_out = |tensor: &&Named| {
        matches!(reasons.get(tensor.name), Some(Some(Kept::Keep | Kept::NotIncluded)))
            && may_be_linear(tensor)
            && from_layer(tensor.name).is_some()
    };
    refuse_any(model.tensors.values().filter(is_left_out).map(|tensor| tensor.name), "unknown_architecture", |names| {
        format!(
            "the architecture `{architecture}` is not known here, and a loader may rename its modules, so its layers are quantized whole or not at all; `include` and `keep` leave out {names}"
        )
    })
}

fn may_be_linear(tensor: &Named) -> bool {
    let is_matrix = tensor.shape.len() == 2 && !tensor.shape.contains(&0);
    let is_other = |segment: &str| NOT_LINEAR.contains(&segment) || segment.contains("embed");
    is_matrix && tensor.name.ends_with(".weight") && !tensor.name.split('.').any(is_other)
}

/// A module's name from its list of layers on, as `layers.3.mlp.up_proj`. A loader's class may put another start
/// before that.
fn from_layer(name: &str) -> Option<String> {
    let segments: Vec<&str> = name.strip_suffix(".weight")?.split('.').collect();
    let number = segments.iter().position(|segment| segment.parse::<u64>().is_ok())?;
    (1..segments.len() - 1).contains(&number).then(|| segments[number - 1..].join("."))
}

fn check_chosen(quantization: &Quantization, model: &Model, chosen: &[&Named]) -> Result<(), ConvertError> {
    if chosen.is_empty() {
        let detail = "no matrix is left to quantize: embeddings, heads, routers and tied weights never are, and `include` and `keep` rule out the rest";
        return Err(ConvertError::refused("nothing_to_convert", detail));
    }
    let those = |test: fn(&Named) -> bool| chosen.iter().filter(move |tensor| test(tensor)).map(|tensor| tensor.name);
    refuse_any(those(|tensor| !tensor.is_finite), "non_finite", |names| {
        format!("there are NaN or infinite values in {names}, which no scale can cover")
    })?;
    refuse_any(those(|tensor| tensor.input.dtype == Dtype::F64), "unsupported_entry", |names| {
        format!("{names} hold F64; publish the model with `dtype=fp32`, and quantize that")
    })?;
    // A scale may be rounded up, and the largest code times it must still be finite.
    refuse_any(those(|tensor| overflows(1.25 * tensor.peak, tensor.target())), "overflow", |names| {
        format!("the values of {names} are too near the end of their type's range; exempt them with `keep`")
    })?;
    let has_scale = |tensor: &&&Named| model.tensors.contains_key(format!("{}_scale", tensor.name).as_str());
    refuse_any(chosen.iter().filter(has_scale).map(|tensor| tensor.name), "already_quantized", |names| {
        format!("{names} have scales already")
    })?;

    let multiple = quantization.group_size.unwrap_or(if quantization.scheme == Scheme::Int8 { 4 } else { 1 });
    let misfits: Vec<&&Named> = chosen.iter().filter(|tensor| tensor.shape[1] % multiple > 0).collect();
    refuse_any(misfits.iter().map(|tensor| tensor.name), "shape_does_not_fit", |names| {
        let fits = |size: &u64| chosen.iter().all(|tensor| tensor.shape[1] % size == 0);
        let size = [128, 64, 32, 16].into_iter().find(fits).filter(|_| quantization.group_size.is_some());
        let other_size = size.map(|size| format!("set `group_size` to {size}, or ")).unwrap_or_default();
        let scheme = quantization.scheme.name();
        let width = misfits[0].shape[1];
        format!(
            "{scheme} needs rows that are a multiple of {multiple} wide, and the first of these is {width} wide; {other_size}exempt them with `keep`: {names}"
        )
    })
}

fn add_layer(plan: &mut Plan, quantization: &Quantization, tensor: &Named) {
    let Named { name, shape, input, .. } = *tensor;
    let rows = shape[0];
    let columns = shape[1];
    let group = quantization.group_size.unwrap_or(columns);
    let codes = Codes { scheme: quantization.scheme, group: group as usize, scale: tensor.target() };
    let is_packed = codes.per_element() > 1;
    let codes_name = if is_packed { format!("{name}_packed") } else { name.into() };
    let outputs: [(&str, Dtype, &[u64]); 2] = [
        (&codes_name, codes.dtype(), &[rows, columns / codes.per_element()]),
        (&format!("{name}_scale"), codes.scale, &[rows, columns / group]),
    ];
    let work = plan.add(Method::Run(Kernel::Quantize(Quantizer { from: input.dtype, codes })), vec![input], &outputs);
    plan.converted.push((name.into(), work));
    if is_packed {
        let bytes = [rows, columns].map(u64::to_le_bytes).concat();
        plan.add(Method::Constant(bytes), Vec::new(), &[(&format!("{name}_shape"), Dtype::I64, &[2])]);
    }
}

fn configuration(quantization: &Quantization, chosen: &[&Named], kept: &[KeptTensor]) -> Value {
    let mut ignore = vec!["lm_head".to_owned()];
    let are_in_layers = chosen.iter().all(|tensor| from_layer(tensor.name).is_some());
    ignore.extend(are_in_layers.then(|| OUTSIDE_LAYERS.into()));
    for KeptTensor { name, .. } in kept {
        let Some(module) = name.strip_suffix(".weight").filter(|module| *module != "lm_head") else { continue };
        // Whatever start a loader's class gives it, unless that would take in a layer of another list.
        let is_unique = |end: &String| chosen.iter().all(|tensor| from_layer(tensor.name).as_ref() != Some(end));
        let pattern = from_layer(name).filter(is_unique).map(|end| format!(r"re:(.*\.)?{}$", regex_lite::escape(&end)));
        ignore.push(pattern.unwrap_or(module.into()));
    }
    let (format, kind, bits) = match quantization.scheme {
        Scheme::Fp8 => ("float-quantized", "float", 8),
        Scheme::Int8 => ("pack-quantized", "int", 8),
        Scheme::Int4 => ("pack-quantized", "int", 4),
    };
    let weights = json!({
        "num_bits": bits,
        "type": kind,
        "symmetric": true,
        "dynamic": false,
        "strategy": if quantization.group_size.is_some() { "group" } else { "channel" },
        "group_size": quantization.group_size,
    });
    json!({
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": format,
        "config_groups": {
            "group_0": {"targets": ["Linear"], "format": format, "weights": weights, "input_activations": null},
        },
        "ignore": ignore,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    const TENSORS: [(&str, &[u64]); 6] = [
        ("model.embed_tokens.weight", &[50, 48]),
        ("model.layers.0.norm.weight", &[48]),
        ("model.layers.0.mlp.gate_proj.weight", &[96, 48]),
        ("model.layers.0.mlp.gate.weight", &[8, 48]),
        ("model.layers.0.mlp.down_proj.weight", &[48, 96]),
        ("score.weight", &[2, 48]),
    ];

    fn planned(architecture: impl serde::Serialize, request: Value) -> Result<Plan, ConvertError> {
        let mut complete = json!({"scheme": "int4", "group_size": 16, "include": [], "keep": []});
        complete.as_object_mut().unwrap().extend(request.as_object().unwrap().clone());
        let config = json!({"model_type": architecture});
        plan(&serde_json::from_value(complete).unwrap(), &Model::of(0, &TENSORS, config.as_object()))
    }

    fn converted(plan: &Plan) -> Vec<&str> {
        plan.converted.iter().map(|(name, _)| name.as_str()).collect()
    }

    #[test]
    fn only_the_linear_layers_inside_numbered_layers_are_taken() {
        let plan = planned("llama", json!({"keep": ["*down_proj*"]})).unwrap();
        assert_eq!(converted(&plan), ["model.layers.0.mlp.gate_proj.weight"]);
        let reasons = Vec::from_iter(plan.kept.iter().map(|kept| kept.reason));
        assert_eq!(reasons, [Kept::NotLinear, Kept::NotLinear, Kept::Keep, Kept::Head]);
        let ignored = plan.config["quantization_config"]["ignore"].as_array().unwrap();
        assert!(ignored.contains(&json!(r"re:(.*\.)?layers\.0\.mlp\.down_proj$")));
    }

    #[test]
    fn an_unknown_architecture_needs_include_and_then_warns() {
        assert_eq!(planned("novel", json!({})).err().unwrap().code(), "unknown_architecture");
        let plan = planned("novel", json!({"include": ["*"]})).unwrap();
        assert_eq!(converted(&plan), ["model.layers.0.mlp.gate_proj.weight", "model.layers.0.mlp.down_proj.weight"]);
        assert_eq!(plan.warnings[0].code, "unchecked_architecture");
        let refusal = planned("novel", json!({"include": ["*gate_proj*"]})).err().unwrap().to_string();
        assert!(refusal.ends_with("leave out `model.layers.0.mlp.down_proj.weight`"), "{refusal}");
    }

    #[test]
    fn without_an_architecture_any_matrix_can_be_named() {
        let plan = planned(None::<&str>, json!({"include": ["score.*", "*embed*"]})).unwrap();
        assert_eq!(converted(&plan), ["score.weight"]);
        assert!(!plan.config["quantization_config"]["ignore"].as_array().unwrap().contains(&json!(OUTSIDE_LAYERS)));
    }

    #[test]
    fn transposed_layers_are_refused_even_by_name() {
        assert!(planned("gpt2", json!({"include": ["*"]})).err().unwrap().to_string().contains("Conv1D"));
    }

    #[test]
    fn a_width_that_does_not_fit_names_a_group_size_that_does() {
        let refusal = planned("llama", json!({"group_size": 32})).err().unwrap().to_string();
        assert!(refusal.contains("48 wide; set `group_size` to 16") && !refusal.contains("down_proj"), "{refusal}");
    }
}
