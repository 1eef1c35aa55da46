//! DeepSpeed ZeRO: each rank's partition of the master weights and of the optimizer's state, and the model's files,
//! which name the parameters.

mod files;
mod flat;
mod weights;

use std::sync::Arc;

use files::Ranks;
use flat::{Parameter, Partitioning};
use indexmap::IndexMap;

use super::join::Joining;
use super::mismatched;
use crate::formats::error::{Result, corrupt, within};
use crate::formats::{UploadedFile, limits};
use crate::tensor::{Layout, Mark, Value};

/// The key that the joined weights get.
const WEIGHTS: &str = "fp32_state_dict";
/// What the model's file says only about the partitions.
const BOOKKEEPING: [&str; 5] =
    ["param_shapes", "frozen_param_shapes", "frozen_param_fragments", "shared_params", "buffer_names"];
const MOST_SLOTS: usize = 16;

/// Tensors by their parameters' names.
type Joined<'a> = Vec<(&'a str, Layout)>;

pub(super) fn read<'r>(files: &[&'r UploadedFile], joining: &mut Joining<'_, 'r>) -> Result<Value> {
    let optimizers = files::read_optimizers(files, joining)?;
    let partitioning = Partitioning::of(optimizers.first());
    let models = files::read_models(files, partitioning, optimizers.count(), joining)?;
    let model = models.first();
    let groups = groups(model, optimizers.first()).map_err(|error| error.in_file(models.first_file()))?;
    let mut parameters = masters(&optimizers, &groups, partitioning, joining)?;
    let optimizer = optimizer(&optimizers, &groups, partitioning, joining)?;
    let module = joining.merge(WEIGHTS, &models.required(&["module"])?)?;

    let mut root: IndexMap<&str, Value> = model.entries().iter().map(|(key, value)| (&**key, value.clone())).collect();
    root.retain(|key, _| !BOOKKEEPING.contains(key));
    match partitioning {
        Partitioning::OfGroups => {
            weights::check_against_module(&parameters, &module, joining)?;
            module.entries().iter().for_each(|(_, value)| joining.reading.mark(value, Mark::TrainingState));
        }
        Partitioning::OfParameters => {
            root.shift_remove("module");
            parameters.extend(frozen(&models, joining)?);
        }
    }
    root.insert(WEIGHTS, weights::state_dict(&module, parameters, model, partitioning, joining.reading)?);
    root.insert("optimizer", optimizer);
    if let Some(step) = model.get("global_steps") {
        root.entry("global_step").or_insert(step.clone());
    }
    joining.reading.found.weights_key = Some(WEIGHTS.into());
    // Whatever else the user saved here may be a shard too.
    joining.merge("", &[(models.first_file(), &Value::mapping(root))])
}

/// The entries of the group that a value has under a key.
fn listed<'a>(value: &'a Value, key: &str) -> &'a [(Arc<str>, Value)] {
    value.get(key).map(Value::entries).unwrap_or_default()
}

/// The trained parameters of each flat group, in their order there.
fn groups<'a>(model: &'a Value, optimizer: &Value) -> Result<Vec<Vec<Parameter<'a>>>> {
    let invalid = || corrupt("it has no valid `param_shapes`");
    let paddings = listed(optimizer, "param_alignment_paddings");
    let mut groups = Vec::new();
    let mut count = 0;
    for (index, (_, shapes)) in model.get("param_shapes").ok_or_else(invalid)?.entries().iter().enumerate() {
        count += 1 + shapes.entries().len() as u64;
        within(count, limits::TENSORS, "the number of tensors")?;
        let parameter = |(position, (name, shape)): (usize, &'a (Arc<str>, Value))| {
            let padding = match paddings.get(index) {
                Some((_, of_group)) => of_group.entries().get(position)?.1.int()?.try_into().ok()?,
                None => 0,
            };
            Parameter::new(name, shape, padding)
        };
        let parameters: Option<Vec<_>> = shapes.entries().iter().enumerate().map(parameter).collect();
        groups.push(parameters.ok_or_else(invalid)?);
    }
    Ok(groups)
}

fn masters<'a>(
    optimizers: &Ranks,
    groups: &[Vec<Parameter<'a>>],
    partitioning: Partitioning,
    joining: &mut Joining,
) -> Result<Joined<'a>> {
    let key = partitioning.masters_key();
    let mut flat_groups = optimizers.required(&[key])?.into_iter();
    if let Some((file, _)) = flat_groups.find(|(_, list)| list.entries().len() != groups.len()) {
        return Err(mismatched(format!("`{file}` does not have the model's {} groups of parameters", groups.len())));
    }
    let mut masters = Vec::new();
    for (index, parameters) in groups.iter().enumerate() {
        let partitions = optimizers.views(&[key, &index.to_string()]);
        let partitions = partitions.ok_or_else(|| mismatched(format!("not every rank has values in its `{key}`")))?;
        masters.extend(partitioning.cut(parameters, &partitions, joining)?);
    }
    Ok(masters)
}

/// The optimizer's state dict, with its slots by parameter. Those that are not flat as the masters are, such as an
/// 8-bit optimizer's scales, are only in the original.
fn optimizer(
    optimizers: &Ranks,
    groups: &[Vec<Parameter>],
    partitioning: Partitioning,
    joining: &mut Joining,
) -> Result<Value> {
    let key = partitioning.optimizer_key();
    let first = optimizers.first().get(key).cloned().unwrap_or_default();
    let mut state = IndexMap::<&str, Vec<(Arc<str>, Value)>>::new();
    for (index, parameters) in groups.iter().enumerate() {
        let index = index.to_string();
        let slots = first.get("state").map(|state| listed(state, &index)).unwrap_or_default();
        for (slot, _) in slots.iter().take(MOST_SLOTS) {
            let keys = [key, "state", &index, slot];
            let mut add = |name, value| state.entry(name).or_default().push((slot.clone(), value));
            if &**slot == "step" {
                let step = joining.merge("optimizer.step", &optimizers.required(&keys)?)?;
                parameters.iter().for_each(|parameter| add(parameter.name, step.clone()));
            } else if let Some(partitions) = optimizers.views(&keys)
                && partitioning.misfit(parameters, &partitions).is_none()
            {
                let joined = partitioning.cut(parameters, &partitions, joining)?;
                joined.into_iter().for_each(|(name, layout)| add(name, layout.into()));
            }
        }
    }
    let state = Value::mapping(state.into_iter().map(|(name, slots)| (name, Value::mapping(slots))));
    Ok(Value::mapping([("state", state), ("param_groups", first.get("param_groups").cloned().unwrap_or_default())]))
}

/// At stage 3 a frozen parameter is partitioned as the others are, but by itself and in the model's files.
fn frozen<'a>(models: &'a Ranks, joining: &mut Joining) -> Result<Joined<'a>> {
    let mut fragments = IndexMap::<&str, Vec<_>>::new();
    for (_, own) in models.all(&["frozen_param_fragments"]).unwrap_or_default() {
        own.entries().iter().for_each(|(name, value)| fragments.entry(name).or_default().extend(value.view()));
    }
    let mut frozen = Vec::new();
    for (name, shape) in listed(models.first(), "frozen_param_shapes") {
        let partitions = fragments.get(&**name).filter(|partitions| partitions.len() as u64 == models.count());
        let Some((parameter, partitions)) = Parameter::new(name, shape, 0).zip(partitions) else {
            return Err(mismatched(format!("not every rank has its part of the frozen `{name}`")));
        };
        frozen.extend(Partitioning::OfParameters.cut(&[parameter], partitions, joining)?);
    }
    Ok(frozen)
}
