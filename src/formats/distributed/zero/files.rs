//! Reads a ZeRO folder's files, and checks that they are those of all the ranks of one save.

use super::flat::Partitioning;
use crate::formats::distributed::join::{Held, Joining};
use crate::formats::distributed::names::{self, ZERO_MODEL, ZERO_RANK};
use crate::formats::distributed::{incomplete, mismatched};
use crate::formats::error::{ReadError, Result, corrupt};
use crate::formats::parts::JOIN_RANKS;
use crate::formats::{UploadedFile, sibling};
use crate::records::split_path;
use crate::tensor::{Value, View};

const OPTIMIZER_END: &str = "_mp_rank_00_optim_states.pt";

/// What each rank saved, in order, with the name of its file. There is at least one.
pub(super) struct Ranks<'r>(Vec<(&'r str, Value)>);

impl<'r> Ranks<'r> {
    pub fn count(&self) -> u64 {
        self.0.len() as u64
    }

    pub fn first(&self) -> &Value {
        &self.0[0].1
    }

    pub fn first_file(&self) -> &'r str {
        self.0[0].0
    }

    /// What every rank has under some keys.
    pub fn required(&self, keys: &[&str]) -> Result<Vec<Held<'_>>> {
        let mut held = Vec::new();
        for (file, root) in &self.0 {
            let value = keys.iter().try_fold(root, |value, key| value.get(key));
            held.push((*file, value.ok_or_else(|| mismatched(format!("`{file}` has no `{}`", keys.join("."))))?));
        }
        Ok(held)
    }

    pub fn all(&self, keys: &[&str]) -> Option<Vec<Held<'_>>> {
        self.required(keys).ok()
    }

    pub fn views(&self, keys: &[&str]) -> Option<Vec<&View>> {
        self.all(keys)?.into_iter().map(|(_, value)| value.view()).collect()
    }
}

fn is_of_a_rank(file: &UploadedFile) -> bool {
    split_path(&file.name).1.contains(ZERO_RANK)
}

fn is_optimizer(file: &UploadedFile) -> bool {
    is_of_a_rank(file) && file.name.ends_with(OPTIMIZER_END)
}

fn is_model(file: &UploadedFile) -> bool {
    if is_of_a_rank(file) { file.name.ends_with(ZERO_MODEL) } else { split_path(&file.name).1 == ZERO_MODEL }
}

fn model_parallel(sign: String) -> ReadError {
    let what = format!("a shard of DeepSpeed's tensor, pipeline or expert parallelism, {sign}");
    ReadError::Part { what, remedy: JOIN_RANKS }
}

/// The number of ranks that an optimizer's state records: once, or for each group.
fn partition_count(state: &Value) -> Option<u64> {
    let count = state.get("partition_count")?;
    count.int().or_else(|| count.entries().iter().filter_map(|(_, count)| count.int()).max())?.try_into().ok()
}

/// Each rank's `optimizer_state_dict`.
pub(super) fn read_optimizers<'r>(files: &[&'r UploadedFile], joining: &mut Joining<'_, 'r>) -> Result<Ranks<'r>> {
    if let Some(file) = files.iter().find(|file| !is_optimizer(file) && !is_model(file)) {
        return Err(model_parallel(format!("as `{}` shows", file.name)));
    }
    let files = Vec::from_iter(files.iter().copied().filter(|file| is_optimizer(file)));
    if files.is_empty() {
        let first = format!("*{ZERO_RANK}0{OPTIMIZER_END}");
        return Err(incomplete(format!("the files that hold the weights are missing, from rank 0's `{first}` on")));
    }
    let mut ranks = Vec::new();
    for file in names::by_rank(&files, None)? {
        let name = file.name.as_str();
        let state = joining.read_file(file)?.get("optimizer_state_dict").cloned().unwrap_or_default();
        let world = partition_count(&state).ok_or_else(|| corrupt("it has no `partition_count`").in_file(name))?;
        if ranks.is_empty() {
            names::by_rank(&files, Some(world))?;
        } else if world != files.len() as u64 {
            return Err(mismatched(format!("`{name}` is of a save by {world} ranks, not {}", files.len())));
        }
        ranks.push((name, state));
    }
    Ok(Ranks(ranks))
}

/// The model's one file, or at stage 3 each rank's.
pub(super) fn read_models<'r>(
    files: &[&'r UploadedFile],
    partitioning: Partitioning,
    world: u64,
    joining: &mut Joining<'_, 'r>,
) -> Result<Ranks<'r>> {
    let is_stage_3 = partitioning == Partitioning::OfParameters;
    let mut models = Vec::from_iter(files.iter().copied().filter(|file| is_model(file)));
    if let Some(file) = models.iter().find(|file| is_of_a_rank(file) != is_stage_3) {
        return Err(mismatched(format!("`{}` is of another ZeRO stage than the optimizer's files", file.name)));
    } else if models.is_empty() {
        let name = if is_stage_3 { format!("{ZERO_RANK}0_{ZERO_MODEL}") } else { ZERO_MODEL.into() };
        names::check_missing(vec![sibling(&files[0].name, &name)])?;
    } else if is_stage_3 {
        models = names::by_rank(&models, Some(world))?;
    }
    let read = |file: &'r UploadedFile| Ok((file.name.as_str(), joining.read_file(file)?));
    let ranks = Ranks(models.into_iter().map(read).collect::<Result<_>>()?);
    if let Some(steps) = ranks.all(&["global_steps"]) {
        joining.merge("global_steps", &steps)?;
    }
    match ranks.first().get("mp_world_size").and_then(Value::int) {
        Some(size @ 2..) => Err(model_parallel(format!("with an `mp_world_size` of {size}"))),
        _ => Ok(ranks),
    }
}
