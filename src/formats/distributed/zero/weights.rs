//! The model's state dict, with the parameters that were joined in the places of those in its `module`.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use indexmap::IndexMap;

use super::flat::Partitioning;
use super::{Joined, listed};
use crate::formats::distributed::join::Joining;
use crate::formats::distributed::{incomplete, mismatched};
use crate::formats::error::Result;
use crate::formats::reading::Reading;
use crate::records::quoted;
use crate::tensor::{Group, Kind, Value, View, widened};

/// How many elements of each piece are compared.
const SAMPLE: u64 = 64;

fn views(module: &Value) -> HashMap<&str, &View> {
    module.entries().iter().filter_map(|(name, value)| Some((&**name, value.view()?))).collect()
}

/// Stages 1 and 2 also save the model in its training precision. Masters that do not round to it are another run's.
pub(super) fn check_against_module(masters: &Joined, module: &Value, joining: &Joining) -> Result<()> {
    let found = &joining.reading.found;
    let rounded = views(module);
    let is_wide_float = |view: &View| view.dtype.is_float() && view.dtype.size() > 1;
    // For each file, whether each of its samples is further off than bfloat16 could be.
    let mut samples = IndexMap::<&str, Vec<bool>>::new();
    for (name, master) in masters {
        let Some(whole) = rounded.get(name).filter(|view| view.shape == master.shape() && is_wide_float(view)) else {
            continue;
        };
        let mut start = 0;
        for piece in master.views() {
            let len = piece.numel().min(SAMPLE);
            let exact = widened(piece.dtype, &found.values(piece, 0..len)?);
            let near = widened(whole.dtype, &found.values(whole, start..start + len)?);
            let are_far = exact.iter().zip(near).map(|(exact, near)| (exact - near).abs() > exact.abs() / 128.0 + 1e-7);
            samples.entry(joining.holder(piece)).or_default().extend(are_far);
            start += piece.numel();
        }
    }
    match samples.iter().find(|(_, are_far)| 8 * are_far.iter().filter(|is_far| **is_far).count() > are_far.len()) {
        Some((file, _)) => Err(mismatched(format!("the master weights in `{file}` disagree with the model's file"))),
        None => Ok(()),
    }
}

pub(super) fn state_dict(
    module: &Value,
    joined: Joined,
    model: &Value,
    partitioning: Partitioning,
    reading: &mut Reading,
) -> Result<Value> {
    let mut parameters: IndexMap<&str, Value> =
        joined.into_iter().map(|(name, layout)| (name, layout.into())).collect();
    let names: HashSet<&str> = module.entries().iter().map(|(name, _)| &**name).collect();
    let unmatched = quoted(parameters.keys().filter(|name| !names.contains(*name)));
    add_shared(&mut parameters, module, model);
    let buffers: HashSet<&str> = listed(model, "buffer_names").iter().filter_map(|(_, name)| name.text()).collect();
    let mut entries = IndexMap::<Arc<str>, Value>::new();
    for (name, value) in module.entries() {
        let is_empty = value.view().is_some_and(|view| view.numel() == 0);
        let value = match parameters.get(&**name) {
            Some(parameter) => parameter,
            None if buffers.contains(&**name) => value,
            // It may be a parameter under another name.
            None if !unmatched.is_empty() => continue,
            None if is_empty && partitioning == Partitioning::OfParameters => {
                let reason = "Before 0.9.2, DeepSpeed saved neither frozen nor shared parameters";
                return Err(incomplete(format!("no rank has values for `{name}`. {reason}")));
            }
            None => value,
        };
        entries.insert(name.clone(), value.clone());
    }
    if !unmatched.is_empty() {
        let frozen = listed(model, "frozen_param_fragments").iter().map(|(name, value)| (&**name, value.clone()));
        for (name, value) in parameters.into_iter().chain(frozen) {
            entries.entry(name.into()).or_insert(value);
        }
        let message = format!(
            "the model's state dict has no {unmatched}, so the weights are only the parameters and buffers that DeepSpeed lists, under its names. At stage 1 it lists no frozen ones"
        );
        reading.warn("unmatched_parameters", message);
    }
    let modules = module.group().and_then(|group| group.modules.clone());
    Ok(Group { modules, ..Group::new(Kind::Mapping, entries.into_iter().collect()) }.into())
}

/// Gives each parameter its other names. Old versions list none, but a module that has its values shows them.
fn add_shared<'a>(parameters: &mut IndexMap<&'a str, Value>, module: &'a Value, model: &'a Value) {
    let mut views = views(module);
    views.retain(|_, view| view.numel() > 0);
    let owners: HashMap<&View, &str> = parameters.keys().filter_map(|name| Some((*views.get(name)?, *name))).collect();
    let shown = views.iter().filter_map(|(alias, view)| Some((*alias, *owners.get(view)?)));
    let stated = listed(model, "shared_params").iter().filter_map(|(alias, name)| Some((&**alias, name.text()?)));
    let mut aliases = Vec::from_iter(stated.chain(shown));
    aliases.sort_unstable();
    for (alias, name) in aliases {
        if let Some(value) = parameters.get(name).cloned() {
            parameters.entry(alias).or_insert(value);
        }
    }
}
