//! Weighted averages of models that have the same tensors. Values are summed in f64, in the order of the sources, and
//! rounded at the end.

#[cfg(feature = "torch")]
mod torch;

use std::collections::BTreeSet;

use multiversion::multiversion;

use super::{ConvertError, Kernel, Kind, Method, Model, Named, Plan, refuse_any};
use crate::records::quoted;
use crate::tensor::halves::{from_bf16, from_f16};
use crate::tensor::{Dtype, RUN, narrow};

/// Settings that differ between saves of one model. peft lists its modules in any order.
const INCIDENTAL: [&str; 8] = [
    "_name_or_path",
    "dtype",
    "modules_to_save",
    "peft_version",
    "target_modules",
    "torch_dtype",
    "transformers_version",
    "use_cache",
];

#[derive(Debug, Clone, serde::Serialize)]
pub struct Averager {
    /// Each input's type and weight.
    pub terms: Vec<(Dtype, f64)>,
    pub to: Dtype,
}

impl Averager {
    pub(super) fn native(&self, inputs: &[&[u8]]) -> Vec<u8> {
        average(self, inputs)
    }
}

#[multiversion(targets("x86_64+avx512f+avx512bw+avx512dq+avx512vl", "x86_64+avx2"))]
fn average(averager: &Averager, inputs: &[&[u8]]) -> Vec<u8> {
    let count = inputs[0].len() / averager.terms[0].0.size() as usize;
    let mut out = vec![0; count * averager.to.size() as usize];
    for (index, run) in out.chunks_mut(averager.to.run_bytes()).enumerate() {
        // Adding to a negative zero changes nothing, not even the sign of a zero.
        let mut sums = [-0.0; RUN];
        for (&(dtype, weight), input) in averager.terms.iter().zip(inputs) {
            let bytes = input.chunks(dtype.run_bytes()).nth(index).unwrap_or_default();
            match dtype {
                Dtype::F16 => add(&mut sums, bytes, |value| f64::from(from_f16(value)) * weight),
                Dtype::BF16 => add(&mut sums, bytes, |value| f64::from(from_bf16(value)) * weight),
                Dtype::F32 => add(&mut sums, bytes, |value| f64::from(f32::from_le_bytes(value)) * weight),
                _ => add(&mut sums, bytes, |value| f64::from_le_bytes(value) * weight),
            }
        }
        narrow(averager.to, &sums, run);
    }
    out
}

#[inline(always)]
fn add<const WIDTH: usize>(sums: &mut [f64], bytes: &[u8], term: impl Fn([u8; WIDTH]) -> f64) {
    for (sum, value) in sums.iter_mut().zip(bytes.as_chunks().0) {
        *sum += term(*value);
    }
}

pub(super) fn plan(weights: &[f64], models: &[Model]) -> Result<Plan, ConvertError> {
    for (number, model) in (2..).zip(&models[1..]) {
        check_match(&models[0], model, number)?;
    }
    let total: f64 = weights.iter().sum();
    let mut plan = Plan::new(Kind::Average);
    for (name, first) in &models[0].tensors {
        if !first.input.dtype.is_float() {
            plan.carry(name, &models[models.len() - 1].tensors[name]);
            continue;
        }
        // A source without weight adds nothing, not even its NaNs.
        let counted = || models.iter().zip(weights).filter(|(_, weight)| **weight != 0.0);
        let inputs = counted().map(|(model, _)| model.tensors[name].input).collect();
        let terms = counted().map(|(model, weight)| (model.tensors[name].input.dtype, weight / total)).collect();
        let method = Method::Run(Kernel::Average(Averager { terms, to: first.target() }));
        let work = plan.add_once(method, inputs, (name, first.target(), first.shape));
        plan.converted.push((name.to_string(), work));
    }
    if plan.converted.is_empty() {
        return Err(ConvertError::refused("nothing_to_convert", "the sources have no float tensor to average"));
    }
    if models[0].tensors.keys().any(|name| name.contains("lora_A")) {
        let message = "each of LoRA's two factors is averaged by itself, which is not the average of the updates that they make; for that, merge each adapter first";
        plan.warn("averaged_adapters", message);
    }
    let differing = differing_settings(models);
    if !differing.is_empty() {
        let message =
            format!("the sources' configurations differ in {}; the result has the first one's", quoted(differing));
        plan.warn("configs_differ", message);
    }
    Ok(plan)
}

fn differing_settings<'a>(models: &[Model<'a>]) -> BTreeSet<&'a String> {
    let first = &models[0];
    let pairs = models
        .iter()
        .flat_map(|other| [first.config.zip(other.config), first.adapter_config.zip(other.adapter_config)]);
    let differing =
        pairs.flatten().flat_map(|(a, b)| a.keys().chain(b.keys()).filter(|key| a.get(*key) != b.get(*key)));
    differing.filter(|key| !INCIDENTAL.contains(&key.as_str())).collect()
}

fn check_match(first: &Model, other: &Model, number: usize) -> Result<(), ConvertError> {
    let lacking = first.tensors.keys().filter(|name| !other.tensors.contains_key(*name));
    refuse_any(lacking, "mismatch", |names| format!("source {number} lacks {names}, which the first has"))?;
    let extra = other.tensors.keys().filter(|name| !first.tensors.contains_key(*name));
    refuse_any(extra, "mismatch", |names| format!("source {number} has {names}, which the first lacks"))?;
    for (name, ours) in &first.tensors {
        let theirs = &other.tensors[name];
        let describe = |tensor: &Named| format!("{} {:?}", tensor.input.dtype, tensor.shape);
        let dtypes = [ours.input.dtype, theirs.input.dtype];
        if let Some(dtype) = dtypes.into_iter().find(|dtype| !dtype.is_float() && !dtype.is_integer()) {
            return Err(ConvertError::refused(
                "unsupported_entry",
                format!("`{name}` is {dtype}, which is not averaged"),
            ));
        }
        if ours.shape != theirs.shape || dtypes[0].is_float() != dtypes[1].is_float() {
            let detail = format!(
                "`{name}` is {} in the first source, and {} in source {number}",
                describe(ours),
                describe(theirs)
            );
            return Err(ConvertError::refused("mismatch", detail));
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::tensor::widened;

    #[test]
    fn an_average_of_equal_values_is_those_values() {
        let values = [0.1f32, -0.0, 3.4e38, 1e-45, f32::NEG_INFINITY].map(f32::to_le_bytes).concat();
        let averager = Averager { terms: vec![(Dtype::F32, 1.0 / 3.0); 3], to: Dtype::F32 };
        assert_eq!(averager.native(&[&values, &values, &values]), values);
    }

    #[test]
    fn inputs_of_several_types_are_weighted_and_rounded_once() {
        let averager = Averager { terms: vec![(Dtype::BF16, 0.25), (Dtype::F32, 0.75)], to: Dtype::F32 };
        let made = averager.native(&[&[0x80, 0x3f], &1.001f32.to_le_bytes()]);
        assert_eq!(widened(Dtype::F32, &made), [f64::from((0.25 + 0.75 * f64::from(1.001f32)) as f32)]);
    }

    #[test]
    fn a_setting_that_changes_the_model_is_named_if_it_differs() {
        let configs = [("a", "4"), ("b", "5")]
            .map(|(label, version)| serde_json::json!({"id2label": [label], "transformers_version": version}));
        let models = [0, 1].map(|source| Model::of(source, &[("w", &[2])], configs[source].as_object()));
        let warnings = plan(&[1.0, 1.0], &models).unwrap().warnings;
        assert!(warnings[0].message.contains("differ in `id2label`;"), "{warnings:?}");
    }

    #[test]
    fn sources_that_differ_in_a_name_or_a_shape_are_refused() {
        let refusal = |tensors: &[(&str, &[u64])]| {
            let models = [Model::of(0, &[("a", &[2, 3])], None), Model::of(1, tensors, None)];
            plan(&[1.0, 1.0], &models).err().unwrap().to_string()
        };
        assert_eq!(refusal(&[("b", &[2, 3])]), "source 2 lacks `a`, which the first has");
        assert_eq!(refusal(&[("a", &[2, 3]), ("b", &[1])]), "source 2 has `b`, which the first lacks");
        assert_eq!(refusal(&[("a", &[3, 2])]), "`a` is F32 [2, 3] in the first source, and F32 [3, 2] in source 2");
    }
}
