//! Reads a peft adapter: its options, and which of its tensors belong to which module.

use indexmap::IndexMap;
use regex_lite::Regex;
use serde_json::Value;

use crate::convert::{Config, ConvertError, Model, Named, refuse_any};

/// Options that are implemented, or that matter only in training. Any other must be unset.
const UNDERSTOOD: [&str; 29] = [
    "alpha_pattern",
    "auto_mapping",
    "base_model_name_or_path",
    "bias",
    "ensure_weight_tying",
    "eva_config",
    "exclude_modules",
    "fan_in_fan_out",
    "inference_mode",
    "init_lora_weights",
    "layers_pattern",
    "layers_to_transform",
    "lora_alpha",
    "lora_dropout",
    "megatron_core",
    "modules_to_save",
    "modules_to_tie",
    "peft_type",
    "peft_version",
    "qalora_group_size",
    "r",
    "rank_pattern",
    "revision",
    "runtime_config",
    "target_modules",
    "target_modules_to_tie",
    "task_type",
    "use_dora",
    "use_rslora",
];
/// The other ways to initialize also change the base, and an adapter saved as it was trained fits only that base.
const PLAIN_STARTS: [&str; 3] = ["gaussian", "eva", "orthogonal"];

pub struct Adapter<'a> {
    config: &'a Config,
    /// By the name of the module that each changes.
    pub layers: IndexMap<String, Layer<'a>>,
    /// Whole tensors that take the place of the base's, by their names there.
    pub saved: IndexMap<String, Named<'a>>,
}

pub struct Layer<'a> {
    pub a: Named<'a>,
    pub b: Named<'a>,
    pub magnitude: Option<Named<'a>>,
    pub is_embedding: bool,
    pub scale: f64,
}

#[derive(Default)]
struct Parts<'a> {
    a: Option<Named<'a>>,
    b: Option<Named<'a>>,
    magnitude: Option<Named<'a>>,
}

/// A number for each module: that of the first pattern which matches the end of its name, or else a default.
struct Patterned {
    default: f64,
    patterns: Vec<(Regex, f64)>,
}

fn invalid(detail: impl Into<String>) -> ConvertError {
    ConvertError::refused("invalid_adapter", detail)
}

fn is_set(value: &Value) -> bool {
    match value {
        Value::Null | Value::Bool(false) => false,
        Value::Array(items) => !items.is_empty(),
        Value::Object(fields) => !fields.is_empty(),
        _ => true,
    }
}

fn check_options(config: &Config) -> Result<(), ConvertError> {
    let unsupported = |key: &str, why: &str| {
        let value = config.get(key).unwrap_or(&Value::Null);
        Err(ConvertError::refused("unsupported_option", format!("the adapter's `{key}` is {value}, {why}")))
    };
    if config.get("peft_type").and_then(Value::as_str) != Some("LORA") {
        return unsupported("peft_type", "and only LORA is merged");
    }
    let start = config.get("init_lora_weights").and_then(Value::as_str);
    if start.is_some_and(|start| !PLAIN_STARTS.contains(&start.to_lowercase().as_str())) {
        return unsupported(
            "init_lora_weights",
            "which changes the base as well; save the adapter as a plain LoRA, with peft's `path_initial_model_for_weight_conversion`",
        );
    }
    let unknown = config.iter().filter(|(key, value)| is_set(value) && !UNDERSTOOD.contains(&key.as_str()));
    refuse_any(unknown.map(|(key, _)| key), "unsupported_option", |names| {
        format!("the adapter sets {names}, which a merge here does not implement")
    })
}

impl Patterned {
    fn new(config: &Config, key: &str, patterns_key: &str) -> Result<Self, ConvertError> {
        let number = |value: Option<&Value>| {
            value
                .and_then(Value::as_f64)
                .ok_or_else(|| invalid(format!("`adapter_config.json` lacks a number for `{key}`")))
        };
        let mut patterns = Vec::new();
        for (pattern, value) in config.get(patterns_key).and_then(Value::as_object).into_iter().flatten() {
            let unsupported = |error| {
                let detail = format!("`{pattern}` in the adapter's `{patterns_key}` is not understood here: {error}");
                ConvertError::refused("unsupported_option", detail)
            };
            patterns.push((Regex::new(&format!(r"^(.*\.)?({pattern})$")).map_err(unsupported)?, number(Some(value))?));
        }
        Ok(Self { default: number(config.get(key))?, patterns })
    }

    fn of(&self, module: &str) -> f64 {
        self.patterns.iter().find(|(pattern, _)| pattern.is_match(module)).map_or(self.default, |(_, value)| *value)
    }
}

impl<'a> Adapter<'a> {
    pub fn read(model: &Model<'a>) -> Result<Self, ConvertError> {
        let config = model
            .adapter_config
            .ok_or_else(|| invalid("this is no peft adapter: there is no `adapter_config.json` beside its weights"))?;
        check_options(config)?;
        let mut adapter = Self { config, layers: IndexMap::new(), saved: IndexMap::new() };
        let mut modules = IndexMap::<String, Parts>::new();
        for tensor in model.tensors.values() {
            let name =
                tensor.name.strip_prefix("base_model.model.").unwrap_or(tensor.name).replace(".base_layer.", ".");
            // With `bias`, peft also saves a copied module's bias under two inner names, and loads neither.
            if name.contains(".modules_to_save.") || name.contains(".original_module.") {
                continue;
            }
            let Some((module, part)) = name.split_once(".lora_") else {
                adapter.saved.insert(name, *tensor);
                continue;
            };
            let parts = modules.entry(module.into()).or_default();
            let slot = match part {
                "A.weight" | "embedding_A" => &mut parts.a,
                "B.weight" | "embedding_B" => &mut parts.b,
                "magnitude_vector" | "magnitude_vector.weight" => &mut parts.magnitude,
                _ => return Err(invalid(format!("`{}` is no part of a LoRA layer as peft saves it", tensor.name))),
            };
            if !tensor.input.dtype.is_float() || !tensor.is_finite {
                return Err(ConvertError::refused(
                    "non_finite",
                    format!("`{}` does not hold finite floats", tensor.name),
                ));
            }
            *slot = Some(*tensor);
        }
        let ranks = Patterned::new(config, "r", "rank_pattern")?;
        let alphas = Patterned::new(config, "lora_alpha", "alpha_pattern")?;
        for (module, parts) in modules {
            let layer = adapter.layer(&module, parts, ranks.of(&module), alphas.of(&module))?;
            adapter.layers.insert(module, layer);
        }
        if adapter.layers.is_empty() {
            return Err(invalid("the adapter has no `lora_A` and `lora_B` tensors"));
        }
        Ok(adapter)
    }

    fn layer(&self, module: &str, parts: Parts<'a>, rank: f64, alpha: f64) -> Result<Layer<'a>, ConvertError> {
        let Parts { a: Some(a), b: Some(b), magnitude } = parts else {
            return Err(invalid(format!("the adapter lacks one of the two factors of `{module}`")));
        };
        if magnitude.is_some() != self.is_set("use_dora") {
            let has = if magnitude.is_some() { "has a" } else { "has no" };
            return Err(invalid(format!("`{module}` {has} magnitude vector, against the adapter's `use_dora`")));
        }
        let has_rank = |tensor: &Named, axis: usize| {
            tensor.shape.len() >= 2 && !tensor.shape.contains(&0) && tensor.shape[axis] as f64 == rank
        };
        if !has_rank(&a, 0) || !has_rank(&b, 1) {
            return Err(invalid(format!(
                "the adapter's `r` and `rank_pattern` give `{module}` the rank {rank}, but its factors are {:?} and {:?}",
                a.shape, b.shape
            )));
        }
        let scale = alpha / if self.is_set("use_rslora") { rank.sqrt() } else { rank };
        Ok(Layer { a, b, magnitude, is_embedding: a.name.ends_with("embedding_A"), scale })
    }

    pub fn is_set(&self, option: &str) -> bool {
        self.config.get(option).is_some_and(is_set)
    }

    /// How the names of the classes for its task end, if that task has a head of its own.
    pub fn task_class(&self) -> Option<&'static str> {
        match self.config.get("task_type")?.as_str()? {
            "SEQ_CLS" => Some("ForSequenceClassification"),
            "TOKEN_CLS" => Some("ForTokenClassification"),
            "QUESTION_ANS" => Some("ForQuestionAnswering"),
            _ => None,
        }
    }

    /// Whether a saved tensor belongs to a module that was trained as a copy, and so is no longer tied to any other.
    pub fn is_copy(&self, name: &str) -> bool {
        let modules = self.config.get("modules_to_save").and_then(Value::as_array).into_iter().flatten();
        modules.filter_map(Value::as_str).any(|module| name.contains(&format!("{module}.")))
    }
}
