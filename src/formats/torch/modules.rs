//! Gives a pickled or scripted module the entries that its `state_dict()` would have.

use std::collections::HashMap;
use std::sync::Arc;

use crate::formats::error::{Result, corrupt, within};
use crate::formats::pickle::{Converter, Item};
use crate::formats::zip::Archive;
use crate::formats::{Scratch, limits};
use crate::tensor::{Group, Kind, Opaque, Value};

type Entries = Vec<(Arc<str>, Value)>;

impl Converter<'_, '_> {
    /// The state dict of an object, if it is a module.
    pub fn torch_module(
        &mut self,
        class: &str,
        arguments: &[Item],
        attributes: &[(Item, Item)],
    ) -> Result<Option<Value>> {
        let pickle = self.pickle;
        if class.starts_with("__torch__.") {
            return self.script_module(class, attributes);
        }
        // A quantized layer packs its weights outside its parameters, so these would be incomplete.
        let is_packed = class.starts_with("torch.") && class.contains(".quantized.") && !class.contains(".reference.");
        if is_packed && !class.ends_with("DeQuantize") {
            return Ok(Some(Value::Opaque(Opaque::Quantized)));
        }
        // A traced graph module is rebuilt by a function that takes its attributes. StyleGAN's takes them as `state`.
        let argument = arguments.first().map(|&first| pickle.pairs(first)).unwrap_or_default();
        let state = pickle.lookup(&argument, "state").map(|state| pickle.pairs(state)).unwrap_or_default();
        self.spend(argument.len() + state.len())?;
        let is_module = |attributes: &&[(Item, Item)]| pickle.lookup(attributes, "_modules").is_some();
        let Some(attributes) = [attributes, &argument, &state].into_iter().find(is_module) else { return Ok(None) };
        let field = |name| pickle.lookup(attributes, name);
        let Some(parameters) = field("_parameters") else { return Ok(None) };
        let Some(children) = field("_modules") else { return Ok(None) };
        let transient =
            field("_non_persistent_buffers_set").map(|set| self.value(set)).transpose()?.unwrap_or_default();
        let own =
            [pickle.pairs(parameters), field("_buffers").map(|buffers| pickle.pairs(buffers)).unwrap_or_default()]
                .concat();
        let mut entries = Entries::new();
        for (name, value) in self.mapping(Kind::Mapping, &own)?.entries {
            match value {
                _ if transient.entries().iter().any(|(_, skipped)| skipped.text() == Some(&name)) => {}
                Value::Null => {}
                _ if value.is_leaf() => entries.push((name, value)),
                _ => entries.push((name, Value::Opaque(Opaque::Custom))),
            }
        }
        for (name, child) in self.mapping(Kind::Mapping, &pickle.pairs(children))?.entries {
            if !self.add_submodule(&name, &child, &mut entries)? && child.tensors() > 0 {
                entries.push((name, if let Value::Opaque(_) = child { child } else { Value::Opaque(Opaque::Custom) }));
            }
        }
        Ok(Some(Group::new(Kind::Module, entries).into()))
    }

    fn script_module(&mut self, class: &str, attributes: &[(Item, Item)]) -> Result<Option<Value>> {
        if class.starts_with("__torch__.torch.classes.quantized.") {
            return Ok(Some(Value::Opaque(Opaque::Quantized)));
        }
        let Some(state) = self.torch.script_state.get(class).cloned() else { return Ok(None) };
        self.spend(state.len() * (1 + attributes.len() / 64))?;
        // A module with its own `__getstate__` keeps its tensors in a form that only its code understands.
        if attributes.is_empty() {
            return Ok(Some(Value::Opaque(if class.contains(".quantized.") {
                Opaque::Quantized
            } else {
                Opaque::Custom
            })));
        }
        let mut entries = Entries::new();
        for (name, value) in self.mapping(Kind::Mapping, attributes)?.entries {
            let is_state = value.tensors() > 0 && state.iter().any(|known| **known == *name);
            if !self.add_submodule(&name, &value, &mut entries)? && (is_state || matches!(value, Value::Opaque(_))) {
                entries.push((name, value));
            }
        }
        Ok(Some(Group::new(Kind::Module, entries).into()))
    }

    /// Adds a submodule's entries under its name, if it is one.
    fn add_submodule(&mut self, name: &str, child: &Value, entries: &mut Entries) -> Result<bool> {
        let Some(child) = child.group().filter(|group| group.kind == Kind::Module) else { return Ok(false) };
        within((entries.len() + child.entries.len()) as u64, limits::TENSORS, "the number of tensors")?;
        self.spend(child.entries.iter().map(|(key, _)| 4 + (name.len() + key.len()) / 16).sum())?;
        entries.extend(child.entries.iter().map(|(key, value)| (format!("{name}.{key}").into(), value.clone())));
        Ok(true)
    }
}

/// Reads each module class's `__parameters__` and `__buffers__` from a TorchScript archive's source.
/// The pickle alone cannot tell these from plain tensor attributes, which a state dict leaves out.
pub(super) fn script_state(archive: &Archive, folder: &str, scratch: &Scratch) -> Result<HashMap<String, Vec<String>>> {
    let mut classes = HashMap::<String, Vec<String>>::new();
    for entry in archive.entries() {
        let path = entry.name.strip_prefix(folder).and_then(|path| path.strip_prefix("code/")?.strip_suffix(".py"));
        let Some(module) = path.map(|path| path.replace('/', ".")) else { continue };
        let source = entry.contents(scratch)?.structure()?;
        let mut class = None;
        for line in String::from_utf8_lossy(&source).lines() {
            if let Some(header) = line.strip_prefix("class ") {
                class = header.strip_suffix("(Module):").map(|name| format!("{module}.{name}"));
                classes.extend(class.clone().map(|class| (class, Vec::new())));
            } else if let Some(list) =
                line.strip_prefix("  __parameters__ = ").or(line.strip_prefix("  __buffers__ = "))
            {
                let names = class.as_ref().and_then(|class| classes.get_mut(class));
                let names =
                    names.ok_or_else(|| corrupt(format!("`{}` lists parameters outside a module", entry.name)))?;
                names.extend(list.split('"').skip(1).step_by(2).map(String::from));
            }
        }
    }
    Ok(classes)
}
