//! DeepSpeed ZeRO: each rank's partition of the master weights and of the optimizer's state, and the model's files,
//! which name the parameters.

use std::collections::HashMap;
use std::sync::Arc;

use indexmap::IndexMap;

use super::join::{Held, Joining};
use super::names::{self, ZERO_MODEL, ZERO_RANK};
use super::zero_flat::{Parameter, Partitioning, check_against_module};
use super::{incomplete, mismatched};
use crate::formats::error::{ReadError, Result, corrupt};
use crate::formats::parts::JOIN_RANKS;
use crate::formats::{UploadedFile, limits, sibling};
use crate::records::{quoted, split_path};
use crate::tensor::{Group, Kind, Layout, Mark, Value, View};

/// The key that the joined weights get.
const WEIGHTS: &str = "fp32_state_dict";
/// What the model's file says only about the partitions.
const BOOKKEEPING: [&str; 6] =
    ["param_shapes", "frozen_param_shapes", "frozen_param_fragments", "shared_params", "buffer_names", "optimizer"];

/// What each rank saved, in order.
struct Ranks<'r> {
    files: Vec<&'r str>,
    roots: Vec<Value>,
}

impl<'r> Ranks<'r> {
    fn read(files: &[&'r UploadedFile], joining: &mut Joining<'_, 'r>) -> Result<Self> {
        let roots = files.iter().map(|file| joining.read_file(file)).collect::<Result<_>>()?;
        Ok(Self { files: files.iter().map(|file| file.name.as_str()).collect(), roots })
    }

    /// What every rank has under some keys.
    fn all(&self, keys: &[&str]) -> Option<Vec<Held<'_>>> {
        let held = self.files.iter().zip(&self.roots);
        held.map(|(&file, root)| Some((file, keys.iter().try_fold(root, |value, key| value.get(key))?))).collect()
    }

    fn views(&self, keys: &[&str]) -> Option<Vec<&View>> {
        self.all(keys)?.into_iter().map(|(_, value)| value.view()).collect()
    }

    fn partitions(&self, keys: &[&str]) -> Result<Vec<&View>> {
        self.views(keys).ok_or_else(|| mismatched(format!("not every rank has `{}`", keys.join("."))))
    }
}

pub(super) fn read<'r>(files: &[&'r UploadedFile], joining: &mut Joining<'_, 'r>) -> Result<Value> {
    let (optimizers, partitioning) = read_optimizers(files, joining)?;
    let models = read_models(files, partitioning, optimizers.roots.len() as u64, joining)?;
    let model = &models.roots[0];
    let (masters_key, state_key) = match partitioning {
        Partitioning::OfGroups => ("single_partition_of_fp32_groups", "base_optimizer_state"),
        Partitioning::OfParameters => ("fp32_flat_groups", "optimizer_state_dict"),
    };
    let groups = groups(model, &optimizers.roots[0])
        .ok_or_else(|| corrupt("it has no valid `param_shapes`").in_file(models.files[0]))?;
    if optimizers.roots.iter().any(|root| root.get(masters_key).map(|list| list.entries().len()) != Some(groups.len()))
    {
        return Err(mismatched(format!(
            "the optimizer's files do not have the {} groups of `{}`",
            groups.len(),
            models.files[0]
        )));
    }
    let mut masters = Vec::new();
    let mut state = Vec::new();
    for (index, parameters) in groups.iter().enumerate() {
        let index = index.to_string();
        let names = parameters.iter().map(|parameter| parameter.name);
        masters.extend(names.clone().zip(partitioning.cut(
            parameters,
            &optimizers.partitions(&[masters_key, &index])?,
            joining,
        )?));
        state.extend(names.zip(slots(&optimizers, &[state_key, "state", &index], parameters, partitioning, joining)?));
    }
    let param_groups = optimizers.roots[0].get(state_key).and_then(|state| state.get("param_groups"));
    let optimizer =
        Value::mapping([("state", Value::mapping(state)), ("param_groups", param_groups.cloned().unwrap_or_default())]);

    let mut root: IndexMap<&str, Value> = model.entries().iter().map(|(key, value)| (&**key, value.clone())).collect();
    root.retain(|key, _| !BOOKKEEPING.contains(key));
    let module = models.all(&["module"]).ok_or_else(|| corrupt("it has no `module`").in_file(models.files[0]))?;
    let module = joining.merge(WEIGHTS, &module)?;
    if partitioning == Partitioning::OfGroups {
        check_against_module(&masters, &module, joining)?;
        module.entries().iter().for_each(|(_, value)| joining.reading.mark(value, Mark::TrainingState));
    } else {
        root.shift_remove("module");
        masters.extend(frozen(&models, joining)?);
    }
    root.insert(WEIGHTS, weights(&module, masters, model, partitioning, joining)?);
    root.insert("optimizer", optimizer);
    if let Some(step) = model.get("global_steps") {
        root.entry("global_step").or_insert(step.clone());
    }
    joining.reading.found.weights_key = Some(WEIGHTS.into());
    joining.merge("", &[(models.files[0], &Value::mapping(root))])
}

fn has_end(file: &UploadedFile, end: &str) -> bool {
    split_path(&file.name).1.contains(ZERO_RANK) && file.name.ends_with(end)
}

fn unsupported(what: String) -> ReadError {
    ReadError::Part {
        what: format!("a shard of DeepSpeed's tensor, pipeline or expert parallelism, {what}"),
        remedy: JOIN_RANKS,
    }
}

/// Each rank's `optimizer_state_dict`.
fn read_optimizers<'r>(files: &[&'r UploadedFile], joining: &mut Joining<'_, 'r>) -> Result<(Ranks<'r>, Partitioning)> {
    const END: &str = "_mp_rank_00_optim_states.pt";
    let is_known =
        |file: &UploadedFile| has_end(file, END) || has_end(file, ZERO_MODEL) || split_path(&file.name).1 == ZERO_MODEL;
    if let Some(file) = files.iter().find(|file| !is_known(file)) {
        return Err(unsupported(format!("as `{}` shows", file.name)));
    }
    let files = Vec::from_iter(files.iter().copied().filter(|file| has_end(file, END)));
    if files.is_empty() {
        return Err(incomplete(format!(
            "the optimizer's files, which hold the weights, are missing, from rank 0's `*{ZERO_RANK}0{END}` on"
        )));
    }
    let mut ranks = Ranks::read(&names::by_rank(&files, None)?, joining)?;
    for (file, root) in ranks.files.iter().zip(&mut ranks.roots) {
        *root = root
            .get("optimizer_state_dict")
            .cloned()
            .ok_or_else(|| corrupt("it has no `optimizer_state_dict`").in_file(file))?;
    }
    for (file, root) in ranks.files.iter().zip(&ranks.roots) {
        // One count, or one for each group.
        let counts = root
            .get("partition_count")
            .into_iter()
            .flat_map(|count| std::iter::once(count).chain(count.entries().iter().map(|(_, it)| it)));
        let world =
            counts.filter_map(Value::int).max().ok_or_else(|| corrupt("it has no `partition_count`").in_file(file))?;
        if world != files.len() as i64 && std::ptr::eq(root, &ranks.roots[0]) {
            names::by_rank(&files, Some(world as u64))?;
        } else if world != files.len() as i64 {
            return Err(mismatched(format!("`{file}` is of a save by {world} ranks, not {}", files.len())));
        }
    }
    let is_stage_3 = ranks.roots[0].get("fp32_flat_groups").is_some();
    Ok((ranks, if is_stage_3 { Partitioning::OfParameters } else { Partitioning::OfGroups }))
}

/// The model's one file, or at stage 3 each rank's.
fn read_models<'r>(
    files: &[&'r UploadedFile],
    partitioning: Partitioning,
    world: u64,
    joining: &mut Joining<'_, 'r>,
) -> Result<Ranks<'r>> {
    let name = match partitioning {
        Partitioning::OfGroups => sibling(&files[0].name, ZERO_MODEL),
        Partitioning::OfParameters => sibling(&files[0].name, &format!("{ZERO_RANK}0_{ZERO_MODEL}")),
    };
    let files = Vec::from_iter(files.iter().copied().filter(|file| file.name.ends_with(ZERO_MODEL)));
    let is_of_stage = |file: &&UploadedFile| has_end(file, ZERO_MODEL) == (partitioning == Partitioning::OfParameters);
    if let Some(file) = files.iter().find(|file| !is_of_stage(file)) {
        return Err(mismatched(format!("`{}` is of another ZeRO stage than the optimizer's files", file.name)));
    } else if files.is_empty() {
        names::check_missing(vec![name])?;
    }
    let files = if partitioning == Partitioning::OfGroups { files } else { names::by_rank(&files, Some(world))? };
    let models = Ranks::read(&files, joining)?;
    joining.merge("global_steps", &models.all(&["global_steps"]).unwrap_or(vec![("", &Value::Null)]))?;
    match models.roots[0].get("mp_world_size").and_then(Value::int) {
        Some(size @ 2..) => Err(unsupported(format!("with an `mp_world_size` of {size}"))),
        _ => Ok(models),
    }
}

fn parameter<'a>(name: &'a str, shape: &Value, padding: u64) -> Option<Parameter<'a>> {
    let sizes = shape.group().filter(|list| list.entries.len() <= limits::RANK)?.entries.iter();
    let shape: Vec<u64> = sizes.map(|(_, size)| size.int()?.try_into().ok()).collect::<Option<_>>()?;
    let numel = shape.iter().try_fold(1u64, |product, &size| product.checked_mul(size))?;
    Some(Parameter { name, shape, numel, padding })
}

/// The trained parameters of each flat group, in their order there.
fn groups<'a>(model: &'a Value, optimizer: &Value) -> Option<Vec<Vec<Parameter<'a>>>> {
    let listed = model.get("param_shapes")?.entries();
    let count: usize = listed.iter().map(|(_, shapes)| shapes.entries().len()).sum();
    let paddings = optimizer.get("param_alignment_paddings").map(Value::entries).unwrap_or_default();
    let group = |(index, (_, shapes)): (usize, &'a (Arc<str>, Value))| {
        let padding = |position: usize| match paddings.get(index) {
            Some((_, list)) => list.entries().get(position)?.1.int()?.try_into().ok(),
            None => Some(0),
        };
        shapes
            .entries()
            .iter()
            .enumerate()
            .map(|(position, (name, shape))| parameter(name, shape, padding(position)?))
            .collect()
    };
    (count as u64 <= limits::TENSORS).then(|| listed.iter().enumerate().map(group).collect()).flatten()
}

/// What the optimizer keeps for each parameter of a group. Slots that are not flat as the masters are, such as an
/// 8-bit optimizer's scales, are only in the original.
fn slots(
    optimizers: &Ranks,
    keys: &[&str],
    parameters: &[Parameter],
    partitioning: Partitioning,
    joining: &mut Joining,
) -> Result<Vec<Value>> {
    let mut slots = vec![Vec::new(); parameters.len()];
    let first = optimizers.all(keys).map(|held| held[0].1.entries()).unwrap_or_default();
    for (slot, _) in first.iter().take(16) {
        let keys = [keys, &[&**slot]].concat();
        let values = match (optimizers.all(&keys), optimizers.views(&keys)) {
            (Some(steps), _) if &**slot == "step" => vec![joining.merge("optimizer.step", &steps)?; parameters.len()],
            (_, Some(flat)) if partitioning.misfit(parameters, &flat).is_none() => {
                partitioning.cut(parameters, &flat, joining)?.into_iter().map(Value::from).collect()
            }
            _ => continue,
        };
        slots.iter_mut().zip(values).for_each(|(own, value)| own.push((slot.clone(), value)));
    }
    Ok(slots.into_iter().map(Value::mapping).collect())
}

/// At stage 3 a frozen parameter is partitioned as the others are, but by itself and in the model's files.
fn frozen<'a>(models: &'a Ranks, joining: &mut Joining) -> Result<Vec<(&'a str, Layout)>> {
    let fragments: Vec<HashMap<&str, &View>> = models
        .roots
        .iter()
        .map(|root| {
            let listed = root.get("frozen_param_fragments").map(Value::entries).unwrap_or_default();
            listed.iter().filter_map(|(name, value)| Some((&**name, value.view()?))).collect()
        })
        .collect();
    let mut frozen = Vec::new();
    for (name, shape) in models.roots[0].get("frozen_param_shapes").map(Value::entries).unwrap_or_default() {
        let partitions: Option<Vec<&View>> = fragments.iter().map(|own| own.get(&**name).copied()).collect();
        let (parameter, partitions) = parameter(name, shape, 0)
            .zip(partitions)
            .ok_or_else(|| mismatched(format!("not every rank has its part of the frozen `{name}`")))?;
        frozen.push((&**name, Partitioning::OfParameters.cut(&[parameter], &partitions, joining)?.remove(0)));
    }
    Ok(frozen)
}

/// The module's state dict, with the joined parameters in their places.
fn weights(
    module: &Value,
    joined: Vec<(&str, Layout)>,
    model: &Value,
    partitioning: Partitioning,
    joining: &mut Joining,
) -> Result<Value> {
    let joined: IndexMap<&str, Value> = joined.into_iter().map(|(name, layout)| (name, layout.into())).collect();
    let listed = |key: &str| model.get(key).map(Value::entries).unwrap_or_default();
    let shared: HashMap<&str, &str> =
        listed("shared_params").iter().filter_map(|(alias, name)| Some((&**alias, name.text()?))).collect();
    let buffers: std::collections::HashSet<&str> =
        listed("buffer_names").iter().filter_map(|(_, name)| name.text()).collect();
    // Old versions list no shared parameters, but a module that has its values shows them.
    let tied: HashMap<&View, &Value> = module
        .entries()
        .iter()
        .filter_map(|(name, value)| Some((value.view().filter(|view| view.numel() > 0)?, joined.get(&**name)?)))
        .collect();
    let mut entries = IndexMap::<Arc<str>, Value>::new();
    for (name, value) in module.entries() {
        let master = joined
            .get(&**name)
            .or_else(|| joined.get(shared.get(&**name)?))
            .or_else(|| tied.get(value.view()?).copied());
        let is_placeholder = partitioning == Partitioning::OfParameters
            && value.view().is_some_and(|view| view.numel() == 0)
            && !buffers.contains(&**name);
        if master.is_none() && is_placeholder {
            return Err(incomplete(format!(
                "no rank has values for `{name}`. Before 0.9.2, DeepSpeed saved neither frozen nor shared parameters"
            )));
        }
        entries.insert(name.clone(), master.unwrap_or(value).clone());
    }
    let unmatched = Vec::from_iter(joined.keys().copied().filter(|name| !entries.contains_key(*name)));
    if !unmatched.is_empty() {
        let message = format!(
            "the model's state dict has no {}, so these parameters follow its entries, and may repeat some under other names",
            quoted(&unmatched)
        );
        joining.reading.warn("unmatched_parameters", message);
        entries.extend(unmatched.into_iter().map(|name| (name.into(), joined[name].clone())));
    }
    let modules = module.group().and_then(|group| group.modules.clone());
    Ok(Group { modules, ..Group::new(Kind::Mapping, entries.into_iter().collect()) }.into())
}
