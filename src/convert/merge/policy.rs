//! Fits an adapter to its base, as peft does when it loads one and merges it.
//!
//! A parameter may have several names. A LoRA layer or a saved embedding changes it under all of them, while a module
//! of `modules_to_save` gets a parameter of its own.

use indexmap::IndexMap;
use serde_json::{Value, json};

use super::adapter::{Adapter, Layer};
use super::{Lora, Update};
use crate::convert::quantize::{ARCHITECTURES, TRANSPOSED};
use crate::convert::{Conversion, ConvertError, Kind, Method, Model, Named, Plan, refuse_any};
use crate::records::quoted;
use crate::tensor::Dtype;

const OUTPUT_HEAD: &str = "lm_head.weight";
const WORD_EMBEDDINGS: [&str; 4] = ["embed_tokens", "wte", "word_embeddings", "shared"];
/// Modules that a task's class adds to a base that has none.
const TASK_HEADS: [&str; 5] = ["classifier", "pre_classifier", "score", "qa_outputs", "pooler"];
/// How a name ends in the model, and how in older checkpoints.
const OLD_NAMES: [(&str, &str); 3] =
    [("LayerNorm.weight", "LayerNorm.gamma"), ("LayerNorm.bias", "LayerNorm.beta"), (OUTPUT_HEAD, "embed_out.weight")];
/// The `Conv1D` layers of the architectures that have them.
const CONV1D: [&str; 4] = ["c_attn", "q_attn", "c_proj", "c_fc"];

struct Parameter<'a> {
    /// What it holds before any update, with the cast to the type that it ends in.
    values: Named<'a>,
    layers: Vec<&'a Layer<'a>>,
    updates: Vec<Update>,
}

struct Merge<'a> {
    base: &'a Model<'a>,
    adapter: &'a Adapter<'a>,
    parameters: Vec<Parameter<'a>>,
    names: IndexMap<String, usize>,
    /// The word embedding, if the output head is tied to it. A checkpoint mostly leaves that head out.
    tied_embedding: Option<&'a str>,
    plan: Plan,
}

fn misfit(detail: impl std::fmt::Display) -> ConvertError {
    ConvertError::refused("base_does_not_fit", format!("the base does not fit the adapter: {detail}"))
}

fn module_is(name: &str, modules: &[&str]) -> bool {
    name.rsplit('.').nth(1).is_some_and(|module| modules.contains(&module))
}

fn is_vocabulary(name: &str) -> bool {
    module_is(name, &WORD_EMBEDDINGS) || module_is(name, &["lm_head", "embed_out"])
}

/// Whether it has a row for each label.
fn gives_labels(name: &str) -> bool {
    is_task_head(name) && module_is(name, &["classifier", "score", "out_proj"])
}

fn is_task_head(name: &str) -> bool {
    name.split('.').any(|segment| TASK_HEADS.contains(&segment))
}

fn lacking(names: String) -> ConvertError {
    misfit(format!(
        "it lacks {names}. A base leaves out what is tied to its embedding, and that is found only in a causal language model"
    ))
}

pub(in crate::convert) fn plan(base: &Model, adapter: &Model) -> Result<Plan, ConvertError> {
    let adapter = &Adapter::read(adapter)?;
    let mut merge = Merge::new(base, adapter);
    for (name, tensor) in &adapter.saved {
        merge.replace(name, tensor)?;
    }
    let weights = Vec::from_iter(adapter.layers.keys().map(|module| format!("{module}.weight")));
    let missing = quoted(weights.iter().filter(|name| merge.find(name).is_none()));
    if !missing.is_empty() {
        return Err(lacking(missing));
    }
    for (name, layer) in weights.iter().zip(adapter.layers.values()) {
        merge.update(name, layer)?;
    }
    merge.settle_tie()?;
    merge.warn_of_tie();
    merge.settle_vocabulary()?;
    merge.settle_task();
    Ok(merge.finish())
}

fn tied_embedding<'a>(base: &Model<'a>) -> Option<&'a str> {
    let embeddings = Vec::from_iter(base.tensors.values().filter(|tensor| module_is(tensor.name, &WORD_EMBEDDINGS)));
    let [embedding] = embeddings[..] else { return None };
    let class = base.setting("architectures")[0].as_str().unwrap_or_default();
    let is_tied = match base.tensors.get(OUTPUT_HEAD) {
        Some(head) if head.input == embedding.input => true,
        _ if base.config.is_none() || base.setting("tie_word_embeddings") == false => false,
        // A file that has no way to tie holds two copies.
        Some(head) => (head.shape, head.crc32) == (embedding.shape, embedding.crc32),
        None => class.ends_with("ForCausalLM") || class == "GPT2LMHeadModel",
    };
    (is_tied && base.setting("is_encoder_decoder") != true).then_some(embedding.name)
}

impl<'a> Merge<'a> {
    fn new(base: &'a Model<'a>, adapter: &'a Adapter<'a>) -> Self {
        let mut parameters = IndexMap::new();
        let mut names = IndexMap::new();
        for tensor in base.tensors.values() {
            let entry = parameters.entry(tensor.input);
            names.insert(tensor.name.to_owned(), entry.index());
            entry.or_insert(Parameter { values: *tensor, layers: Vec::new(), updates: Vec::new() });
        }
        let tied_embedding = tied_embedding(base);
        if let Some(embedding) = tied_embedding {
            names.insert(OUTPUT_HEAD.into(), names[embedding]);
        }
        let parameters = parameters.into_values().collect();
        Self { base, adapter, parameters, names, tied_embedding, plan: Plan::new(Kind::Merge) }
    }

    /// The base's name for one of the adapter's.
    fn find(&self, name: &str) -> Option<String> {
        let older = OLD_NAMES.iter().find_map(|(end, old)| Some(format!("{}{old}", name.strip_suffix(end)?)));
        self.find_as_named(name).or_else(|| self.find_as_named(&older?))
    }

    /// A task's class wraps the bare model in one more module, and either of the two may have been saved without it.
    fn find_as_named(&self, name: &str) -> Option<String> {
        let unwrapped = name.split_once('.').map(|(_, rest)| rest).filter(|rest| rest.contains('.'));
        if let Some(found) = [name].into_iter().chain(unwrapped).find(|name| self.names.contains_key(*name)) {
            return Some(found.into());
        }
        let mut wrapped = self.names.keys().filter(|known| known.split_once('.').is_some_and(|(_, rest)| rest == name));
        wrapped.next().filter(|_| wrapped.next().is_none()).cloned()
    }

    fn replace(&mut self, name: &str, saved: &Named<'a>) -> Result<(), ConvertError> {
        let with_type = |to: Dtype| {
            let is_cast = saved.input.dtype.is_float() && to.is_float() && to != Dtype::F64 && to != saved.input.dtype;
            let values = Named { cast: is_cast.then_some(Conversion { to, clamp: false }), ..*saved };
            Parameter { values, layers: Vec::new(), updates: Vec::new() }
        };
        // A head's own modules have common names, such as `dense`, which say nothing without their start.
        let found =
            if is_task_head(name) && !name.contains("pooler") { Some(name.to_owned()) } else { self.find(name) };
        let Some((found, index)) = found.and_then(|found| Some((found.clone(), *self.names.get(&found)?))) else {
            if !is_task_head(name) {
                return Err(lacking(quoted([name])));
            }
            let mut types = self.base.tensors.values().map(Named::target);
            self.parameters.push(with_type(types.find(|dtype| dtype.is_float()).unwrap_or(saved.input.dtype)));
            self.names.insert(name.into(), self.parameters.len() - 1);
            return Ok(());
        };
        let old = self.parameters[index].values;
        let may_be_resized = is_vocabulary(&found) || gives_labels(&found);
        if old.shape != saved.shape && !(may_be_resized && old.shape.get(1..) == saved.shape.get(1..)) {
            return Err(misfit(format!("its `{found}` is {:?}, and the adapter's {:?}", old.shape, saved.shape)));
        }
        if self.adapter.is_copy(name) {
            self.parameters.push(with_type(old.target()));
            self.names.insert(found, self.parameters.len() - 1);
        } else {
            self.parameters[index] = with_type(old.target());
        }
        Ok(())
    }

    fn update(&mut self, name: &str, layer: &'a Layer<'a>) -> Result<(), ConvertError> {
        let found = self.find(name).expect("every layer's weight has been found");
        let is_transposed = layer.is_embedding || self.is_conv1d(name);
        let parameter = &mut self.parameters[self.names[&found]];
        let Named { shape, input, .. } = parameter.values;
        let outputs = layer.b.shape[0];
        let mut fitting = [&[outputs], &layer.a.shape[1..]].concat();
        if is_transposed {
            fitting.reverse();
        }
        let is_matrix_product =
            layer.b.shape[2..].iter().all(|size| *size == 1) && (!is_transposed || shape.len() == 2);
        let magnitudes = layer.magnitude.map_or(outputs, |magnitude| magnitude.shape.iter().product());
        if shape != fitting || !is_matrix_product || magnitudes != outputs || !input.dtype.is_float() {
            return Err(misfit(format!(
                "its `{found}` is {} {shape:?}, and the adapter's update {fitting:?}",
                input.dtype
            )));
        }
        let rank = layer.a.shape[0] as usize;
        parameter.layers.push(layer);
        parameter.updates.push(Update { a: layer.a.input, b: layer.b.input, rank, scale: layer.scale, is_transposed });
        // peft adds one shared update twice, and normalizes DoRA's in turn: neither is what was trained.
        let option = ["use_dora", "ensure_weight_tying"].into_iter().find(|option| self.adapter.is_set(option));
        match option.filter(|_| parameter.layers.len() > 1) {
            Some(option) => Err(ConvertError::refused(
                "unsupported_option",
                format!(
                    "`{option}` is not merged where two tied layers both have an update, as `{found}` and its twin do"
                ),
            )),
            None => Ok(()),
        }
    }

    /// peft goes by a layer's class, and only notes the last one in `fan_in_fan_out`.
    fn is_conv1d(&self, name: &str) -> bool {
        match self.base.setting("model_type").as_str() {
            Some(architecture) if TRANSPOSED.contains(&architecture) => module_is(name, &CONV1D),
            Some(architecture) if ARCHITECTURES.contains(&architecture) => false,
            _ => self.adapter.is_set("fan_in_fan_out"),
        }
    }

    /// Writes the output head out if it has parted from the embedding, and otherwise leaves it as the base does.
    fn settle_tie(&mut self) -> Result<(), ConvertError> {
        let Some(embedding) = self.tied_embedding else { return self.check_unknown_tie() };
        let [head, words] = [OUTPUT_HEAD, embedding].map(|name| self.names[name]);
        let content = |index: usize| (self.parameters[index].values.shape, self.parameters[index].values.crc32);
        let are_one_copy = self.adapter.is_set("ensure_weight_tying") && content(head) == content(words);
        if head != words && !are_one_copy {
            self.plan.config.insert("tie_word_embeddings".into(), false.into());
            return Ok(());
        }
        self.names[OUTPUT_HEAD] = words;
        if !self.base.tensors.contains_key(OUTPUT_HEAD) {
            self.names.shift_remove(OUTPUT_HEAD);
        }
        Ok(())
    }

    /// Whether the adapter was trained with the language model's head, and not with a task's own.
    fn uses_output_head(&self) -> bool {
        !self.adapter.saved.keys().any(|name| is_task_head(name))
    }

    /// Outside a causal language model: whether a loader may tie this tensor to one whose name is not known here.
    fn may_have_unknown_twin(&self, name: &str) -> bool {
        let is_shared = self.base.setting("is_encoder_decoder") == true;
        let may_be_tied = self.base.config.is_some() && self.base.setting("tie_word_embeddings") != false;
        let has_own_head = self.base.tensors.contains_key(OUTPUT_HEAD) && !is_shared;
        (is_shared && module_is(name, &WORD_EMBEDDINGS))
            || (is_vocabulary(name) && may_be_tied && !has_own_head && self.uses_output_head())
    }

    /// A copy would leave that other tensor behind.
    fn check_unknown_tie(&self) -> Result<(), ConvertError> {
        let copies =
            self.adapter.saved.keys().filter(|name| self.may_have_unknown_twin(name) && self.adapter.is_copy(name));
        refuse_any(copies, "unsupported_option", |names| {
            format!("`modules_to_save` unties {names}, which is merged only in a causal language model")
        })
    }

    /// peft changes a tied parameter for all its users, while the adapter changed it for one.
    fn warn_of_tie(&mut self) {
        let is_tied = |name: &str| match self.tied_embedding {
            Some(embedding) => {
                name == embedding && !self.plan.config.contains_key("tie_word_embeddings") && self.uses_output_head()
            }
            None => self.may_have_unknown_twin(name),
        };
        let updated = self.names.iter().filter(|(_, index)| !self.parameters[**index].layers.is_empty());
        let names = quoted(updated.map(|(name, _)| name).filter(|name| is_tied(name)));
        if !names.is_empty() {
            let message = format!(
                "the merge changes {names} and all that is tied to it, such as the output head, as peft's does; the adapter changed one layer alone, so the outputs differ"
            );
            self.plan.warn("tied_layer_merged", message);
        }
    }

    /// Follows an adapter that was trained with more tokens.
    fn settle_vocabulary(&mut self) -> Result<(), ConvertError> {
        let size_of = |name: &str| self.parameters[self.names[name]].values.shape.first().copied();
        let is_resized =
            |tensor: &&Named| is_vocabulary(tensor.name) && size_of(tensor.name) != tensor.shape.first().copied();
        let Some(resized) = self.base.tensors.values().find(is_resized) else { return Ok(()) };
        let size = size_of(resized.name);
        if let Some(name) = self.names.keys().find(|name| is_vocabulary(name) && size_of(name) != size) {
            return Err(misfit(format!("the adapter resizes `{}`, and does not hold `{name}`", resized.name)));
        }
        self.plan.config.insert("vocab_size".into(), json!(size));
        let message = "the adapter has another vocabulary size than its base, but the tokenizer's files here are the base's; load the adapter's tokenizer";
        self.plan.warn("vocabulary_resized", message);
        Ok(())
    }

    /// Follows a head that the base lacks, or that has another number of labels.
    fn settle_task(&mut self) {
        let old = |name: &str| self.base.tensors.get(name).map(|tensor| tensor.shape);
        let new = |name: &str| self.parameters[self.names[name]].values.shape;
        let relabelled = self.names.keys().find(|name| gives_labels(name) && old(name) != Some(new(name)));
        if let Some(labels) = relabelled.and_then(|name| new(name).first()) {
            let fields = [("num_labels", json!(labels)), ("id2label", Value::Null), ("label2id", Value::Null)];
            self.plan.config.extend(fields.map(|(key, value)| (key.into(), value)));
        }
        let added = quoted(self.names.keys().filter(|name| is_task_head(name) && old(name).is_none()));
        if added.is_empty() {
            return;
        }
        self.plan.warn(
            "task_head_added",
            format!("the base lacks {added}, so load the result with the class of the adapter's task"),
        );
        if let Some((class, task)) = self.base.setting("architectures")[0].as_str().zip(self.adapter.task_class()) {
            let end = class.rfind("For").or(class.rfind("LMHeadModel")).or(class.rfind("Model")).unwrap_or(class.len());
            self.plan.config.insert("architectures".into(), json!([format!("{}{task}", &class[..end])]));
        }
    }

    fn finish(mut self) -> Plan {
        let plan = &mut self.plan;
        for (name, &index) in &self.names {
            let Parameter { values, layers, updates } = &self.parameters[index];
            let work = match layers.first() {
                None => plan.carry(name, values),
                Some(layer) => {
                    let lora = Lora {
                        from: values.input.dtype,
                        to: values.target(),
                        rows: values.shape[0] as usize,
                        columns: values.shape[1..].iter().product::<u64>() as usize,
                        updates: updates.clone(),
                        magnitude: layer.magnitude.map(|magnitude| magnitude.input),
                    };
                    plan.add_once(Method::Merge(lora), vec![values.input], (name, values.target(), values.shape))
                }
            };
            let is_changed = !layers.is_empty() || values.input.source > 0;
            plan.converted.extend(is_changed.then(|| (name.clone(), work)));
        }
        self.plan
    }
}
