//! A source of a derivation, and the side files that the result takes from its first one.

use std::sync::Arc;

use serde_json::Value;

use crate::convert::{Config, ConvertError, refuse_any};
use crate::formats::{python_json, rewrite_python_json, sibling};
use crate::manifest::{ADAPTER_CONFIG, CONFIG, File, Item, LARGEST_CONFIG, Manifest, set_dtype};
use crate::normalize::is_training_file;
use crate::records::{Recipe, Warning, quoted};
use crate::tensor::{Dtype, Opaque};

pub struct Origin {
    /// What messages call it.
    pub name: String,
    pub weights: Arc<Manifest>,
    /// The name of its checkpoint file.
    pub checkpoint: String,
    /// The type that it was cast to, which its own configuration does not state.
    pub cast: Option<Dtype>,
    pub has_components: bool,
    side_files: Vec<File>,
    configs: Vec<ConfigFile>,
}

struct ConfigFile {
    name: String,
    text: Vec<u8>,
    fields: Config,
}

/// What goes beside a derivation's weights.
pub struct SideFiles {
    /// The first source's, as they are.
    pub carried: Vec<File>,
    /// The name and the bytes of `config.json`, if it has changed.
    pub config: Option<(String, Vec<u8>)>,
    pub warning: Option<Warning>,
}

impl Origin {
    /// It is complete once each of its [`config_files`](Self::config_files) has been added.
    pub fn new(name: String, weights: Arc<Manifest>, checkpoint: String, files: &[File]) -> Self {
        let side_files = files.iter().filter(|file| file.side).cloned().collect();
        Self { name, weights, checkpoint, cast: None, has_components: false, side_files, configs: Vec::new() }
    }

    /// The file of this name beside the checkpoint, or else at the top.
    fn find(&self, name: &str) -> Option<&File> {
        let named = |name: &str| self.side_files.iter().find(|file| file.name == name);
        named(&sibling(&self.checkpoint, name)).or_else(|| named(name))
    }

    pub fn config_files(&self) -> Result<Vec<File>, ConvertError> {
        let files = Vec::from_iter([CONFIG, ADAPTER_CONFIG].into_iter().filter_map(|name| self.find(name)).cloned());
        let large = files.iter().filter(|file| file.size() > LARGEST_CONFIG).map(|file| &file.name);
        refuse_any(large, "limit_exceeded", |names| format!("{names} of `{}` is over 16 MiB", self.name))?;
        Ok(files)
    }

    pub fn add_config(&mut self, name: String, text: Vec<u8>) -> Result<(), ConvertError> {
        let Some(Value::Object(fields)) = python_json(&text) else {
            return Err(ConvertError::refused(
                "invalid_config",
                format!("`{name}` of `{}` is no JSON object", self.name),
            ));
        };
        self.configs.push(ConfigFile { name, text, fields });
        Ok(())
    }

    fn config_file(&self, name: &str) -> Option<&ConfigFile> {
        let file = self.find(name)?;
        self.configs.iter().find(|config| config.name == file.name)
    }

    pub(super) fn config(&self) -> Option<&Config> {
        self.config_file(CONFIG).map(|config| &config.fields)
    }

    pub fn adapter_config(&self) -> Option<&Config> {
        self.config_file(ADAPTER_CONFIG).map(|config| &config.fields)
    }

    /// Refuses a source whose weights are not all plain values.
    pub(super) fn check(&self) -> Result<(), ConvertError> {
        let Self { name, weights, .. } = self;
        let advice = "start from the version that it was quantized from";
        if self.config().and_then(|config| config.get("quantization_config")).is_some_and(Value::is_object) {
            let detail =
                format!("`{name}` is quantized already, as `quantization_config` in its `{CONFIG}` says; {advice}");
            return Err(ConvertError::refused("already_quantized", detail));
        }
        let quantized = weights.quantized(&weights.weights);
        let is_quantized = |item: Item| match item {
            Item::Tensor(id) => quantized.contains_key(&id) || weights.tensors[id as usize].layout.dtype().is_float8(),
            Item::Opaque(kind) => kind == Opaque::Quantized,
        };
        let entries = || weights.weights.entries.iter();
        let coded = entries().filter(|weight| is_quantized(weight.item)).map(|weight| &weight.name);
        refuse_any(coded, "already_quantized", |names| format!("`{name}` is quantized already, in {names}; {advice}"))?;
        let opaque = entries().filter(|weight| matches!(weight.item, Item::Opaque(_))).map(|weight| &weight.name);
        refuse_any(opaque, "unsupported_entry", |names| format!("{names} of `{name}` are not dense tensors"))
    }

    /// The fields of its configuration from which a library takes the type to load in, as a cast changes them.
    pub(super) fn dtype_fields(&self, recipe: &Recipe) -> Config {
        let Some((dtype, config)) = recipe.loading_dtype().or(self.cast).zip(self.config()) else {
            return Config::new();
        };
        let mut changed = config.clone();
        set_dtype(&mut changed, dtype);
        changed.retain(|key, value| config.get(key) != Some(value));
        changed
    }

    /// `changes` are fields to set in `config.json`; a null removes one.
    pub fn side_files(&self, changes: &Config) -> SideFiles {
        let config = (!changes.is_empty()).then(|| self.changed_config(changes));
        let is_stale =
            |file: &&File| file.other_weights || (is_training_file(&file.name) && !file.name.ends_with(".json"));
        let (stale, mut carried): (Vec<&File>, Vec<&File>) = self.side_files.iter().partition(is_stale);
        carried.retain(|file| config.as_ref().is_none_or(|(name, _)| *name != file.name));
        let warning = (!stale.is_empty()).then(|| {
            let names = quoted(stale.iter().map(|file| &file.name));
            let message =
                format!("other weights and training state are not converted, so they are left behind: {names}");
            Warning::new("side_files_left", message)
        });
        SideFiles { carried: carried.into_iter().cloned().collect(), config, warning }
    }

    fn changed_config(&self, changes: &Config) -> (String, Vec<u8>) {
        let old = self.config_file(CONFIG);
        let mut fields = self.config().cloned().unwrap_or_default();
        fields.extend(changes.clone());
        fields.retain(|key, _| changes.get(key) != Some(&Value::Null));
        let text = rewrite_python_json(&fields.into(), old.map_or(&[], |old| &old.text));
        (old.map_or_else(|| sibling(&self.checkpoint, CONFIG), |old| old.name.clone()), text)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::records::Digest;

    #[test]
    fn a_changed_configuration_keeps_its_order_and_pythons_infinity() {
        let name = "a/config.json";
        let file =
            File { name: name.into(), sha256: Digest([0; 32]), side: true, other_weights: false, extents: vec![] };
        let mut origin = Origin::new("m@1".into(), Arc::default(), "a/model.safetensors".into(), &[file]);
        origin.add_config(name.into(), br#"{"z": Infinity, "gone": 1, "a": null, "b": 1}"#.into()).unwrap();
        let side_files = origin.side_files(json!({"b": 2, "gone": null}).as_object().unwrap());
        assert!(side_files.carried.is_empty());
        assert_eq!(
            side_files.config,
            Some((name.into(), b"{\n  \"z\": Infinity,\n  \"a\": null,\n  \"b\": 2\n}\n".into()))
        );
    }
}
