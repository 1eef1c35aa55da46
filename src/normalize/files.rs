//! Finds the checkpoint among the files of an upload. Any other file that may hold weights is named in a warning.

use std::collections::BTreeSet;

use super::components::{join, listed_folders};
use super::state::training_state;
use super::{Flattened, NormalizeError, as_group, select};
use crate::formats::{Checkpoint, ReadError, Save, Scratch, Upload};
use crate::records::{FileInfo, Warning, quoted, split_path};
use crate::tensor::{Group, Kind};

/// In the order in which transformers, diffusers and peft look for them.
const USUAL_NAMES: [&str; 10] = [
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
    "diffusion_pytorch_model.safetensors.index.json",
    "diffusion_pytorch_model.safetensors",
    "diffusion_pytorch_model.bin",
    "diffusion_pytorch_model.bin.index.json",
    "adapter_model.safetensors",
    "adapter_model.safetensors.index.json",
];

pub struct Opened {
    /// Its root is a group.
    pub checkpoint: Checkpoint,
    /// The other files that read as checkpoints, such as an optimizer's state.
    pub others: Vec<Checkpoint>,
    /// The side files that may hold weights, by index.
    pub other_weights: BTreeSet<usize>,
}

pub struct ModelSave {
    /// The first leads to the others.
    pub files: Vec<FileInfo>,
    /// Unless it cannot be read.
    pub format: Option<String>,
    pub is_export: bool,
}

impl ModelSave {
    pub fn name(&self) -> &str {
        &self.files[0].name
    }
}

struct Found<'a> {
    name: &'a str,
    save: &'a Save,
    outcome: Result<Checkpoint, ReadError>,
    holds_weights: bool,
}

/// What the publisher has said of the checkpoint.
#[derive(Clone, Copy)]
pub enum Wanted<'a> {
    /// The model, with all its components.
    Model,
    /// A key's part of one checkpoint.
    Part,
    File(&'a str),
}

pub fn open(upload: &Upload, wanted: Wanted, scratch: &Scratch) -> Result<Opened, ReadError> {
    let weights = if let Wanted::File(name) = wanted { Some(name) } else { None };
    // `push` tries out its options on an empty upload, which has none of the files that they name.
    if upload.files.len() == 1 && upload.size() == 0 {
        return Err(ReadError::Empty);
    }
    let mut saves = upload.saves(weights)?;
    let is_named = |save: &Save| {
        let mut names = save.files.iter().map(|&index| upload.files[index].name.as_str());
        let folder = split_path(upload.name(save)).0.strip_suffix('/').filter(|_| save.is_distributed());
        weights.is_some_and(|wanted| {
            folder == Some(wanted.trim_end_matches('/'))
                || names.any(|name| name == wanted || name.strip_suffix(".index") == Some(wanted))
        })
    };
    // The likeliest is read first, so that no side file uses up its room in the scratch file.
    saves.sort_by_key(|save| (Some(upload.name(save)) != weights, !is_named(save), usual_rank(upload.name(save))));
    if let Some(name) = weights.filter(|_| !saves.first().is_some_and(is_named)) {
        let files = upload.files.iter().map(|file| file.name.clone()).collect();
        return Err(ReadError::NoSuchFile { name: name.into(), files });
    }
    let mut found = Found::read_all(upload, &saves, saves.len() == 1, scratch)?;
    let components = if matches!(wanted, Wanted::Model) { choose_components(upload, &found)? } else { Vec::new() };
    if components.len() > 1 {
        let checkpoint = join(upload, &components, scratch)?;
        found.retain(|other| components.iter().all(|save| save.files != other.save.files));
        return Ok(with_others(upload, checkpoint, false, found));
    }
    let chosen = if weights.is_some() || found.len() == 1 { 0 } else { choose(&Vec::from_iter(&found))? };
    let Found { save, outcome, .. } = found.remove(chosen);
    let mut checkpoint = outcome?;
    if save.is_superseded && weights.is_none() {
        let folder = split_path(&checkpoint.name).0;
        let message = format!("the weights are those of `{folder}`, although `latest` names another folder");
        checkpoint.warnings.push(Warning::new("not_latest", message));
    }
    if let Some(shard) = weights.filter(|name| *name != checkpoint.name && checkpoint.name.ends_with(".json")) {
        let message = format!("`{shard}` is one shard, so all that `{}` lists are published", checkpoint.name);
        checkpoint.warnings.push(Warning::new("whole_set", message));
    }
    Ok(with_others(upload, checkpoint, save.is_distributed(), found))
}

/// Reads an upload as side files of a checkpoint that is elsewhere.
pub fn open_beside(upload: &Upload, checkpoint: String, scratch: &Scratch) -> Result<Opened, ReadError> {
    let saves = upload.saves(None)?;
    let found = Found::read_all(upload, &saves, false, scratch)?;
    Ok(with_others(upload, Checkpoint { name: checkpoint, ..Checkpoint::default() }, false, found))
}

/// The saves that could be published as a model, whole or not.
pub fn models(upload: &Upload, scratch: &Scratch) -> Result<Vec<ModelSave>, ReadError> {
    let saves = upload.saves(None)?;
    let found = Found::read_all(upload, &saves, false, scratch)?;
    let describe = |found: &Found| ModelSave {
        files: found.save.files.iter().map(|&index| upload.files[index].info()).collect(),
        is_export: found.is_export(),
        format: found.outcome.as_ref().ok().map(|checkpoint| checkpoint.format.clone()),
    };
    Ok(found.iter().filter(|found| found.is_checkpoint() && found.is_model()).map(describe).collect())
}

/// The save in each of the folders that the upload's index lists, where that has weights.
fn choose_components<'a>(upload: &Upload, found: &[Found<'a>]) -> Result<Vec<&'a Save>, ReadError> {
    let mut components = Vec::new();
    for folder in listed_folders(upload)? {
        let inside = Vec::from_iter(found.iter().filter(|file| split_path(file.name).0 == folder && file.is_model()));
        if inside.iter().any(|file| file.is_checkpoint()) {
            components.push(inside[choose(&inside)?].save);
        }
    }
    Ok(components)
}

/// Keeps what else was found beside a checkpoint, and warns of any weights in it.
fn with_others(upload: &Upload, mut checkpoint: Checkpoint, is_distributed: bool, found: Vec<Found>) -> Opened {
    let mut other_weights = BTreeSet::new();
    let mut truncated = BTreeSet::new();
    let mut others = Vec::new();
    for Found { name, save, outcome, holds_weights } in found {
        // An index whose shards are gone holds nothing.
        let files = &save.files[usize::from(save.is_shard_index())..];
        other_weights.extend(files.iter().filter(|index| holds_weights && !checkpoint.files.contains(index)));
        match outcome {
            Ok(other) if save.is_in_place() => others.push(other),
            Err(error) if matches!(error.cause(), ReadError::Truncated(_)) => {
                truncated.insert(save.files[0]);
                let message = format!("the side file `{name}` seems to be cut short; it is stored as it came");
                checkpoint.warnings.push(Warning::new("side_file_truncated", message));
            }
            _ => {}
        }
    }
    let names: Vec<&str> =
        other_weights.difference(&truncated).map(|&index| upload.files[index].name.as_str()).collect();
    let and_its_ranks = if is_distributed { " and its other ranks' files" } else { "" };
    let own =
        if checkpoint.components.is_empty() { quoted([&checkpoint.name]) } else { quoted(&checkpoint.components) };
    for names in names.chunks(20) {
        let message = format!(
            "the weights are those of {own}{and_its_ranks} alone. Any in {} are stored only as files, which are not cast or compared by tensor; if another is the model, or is newer, name it with `weights=FILE`",
            quoted(names)
        );
        checkpoint.warnings.push(Warning::new("other_weights", message));
    }
    Opened { checkpoint, others, other_weights }
}

impl<'a> Found<'a> {
    /// With `is_chosen`, there is no need to tell weights from training state.
    fn read_all(
        upload: &'a Upload,
        saves: &'a [Save],
        is_chosen: bool,
        scratch: &Scratch,
    ) -> Result<Vec<Self>, ReadError> {
        saves.iter().map(|save| Self::read(upload, save, is_chosen, scratch)).collect()
    }

    fn read(upload: &'a Upload, save: &'a Save, is_chosen: bool, scratch: &Scratch) -> Result<Self, ReadError> {
        let outcome = match upload.read(save, scratch) {
            Err(error @ ReadError::Spool(_)) => return Err(error),
            outcome => outcome.map(|checkpoint| Checkpoint { root: as_group(checkpoint.root), ..checkpoint }),
        };
        let holds_weights = match &outcome {
            Ok(checkpoint) => is_chosen || holds_weights(checkpoint),
            Err(error) => save.may_hold_weights(upload.name(save), error),
        };
        Ok(Self { name: upload.name(save), save, outcome, holds_weights })
    }

    /// A damaged checkpoint still counts as one, so that a healthy neighbour is never published in its place.
    fn is_checkpoint(&self) -> bool {
        match &self.outcome {
            _ if is_usual_name(self.name) => true,
            Ok(checkpoint) => checkpoint.root.tensors() > 0,
            Err(error) => self.save.is_broken_checkpoint(error),
        }
    }

    fn is_export(&self) -> bool {
        self.save.is_export(self.outcome.as_ref().ok())
    }

    fn is_model(&self) -> bool {
        is_usual_name(self.name) || (self.holds_weights && !is_training_file(self.name))
    }

    fn is_whole(&self) -> bool {
        self.outcome.as_ref().is_ok_and(|checkpoint| {
            let selection = Flattened::of(&checkpoint.root).and_then(|flat| select(checkpoint, &flat, None));
            !matches!(selection, Err(NormalizeError::Incomplete { .. } | NormalizeError::Disagreement(_)))
        })
    }
}

/// Whether a file has any tensor that is not training state. Its name counts as a key, as in `rng_state.pth`.
fn holds_weights(checkpoint: &Checkpoint) -> bool {
    let file = Group::new(Kind::Mapping, vec![(split_path(&checkpoint.name).1.into(), checkpoint.root.clone())]);
    !checkpoint.unlisted.is_empty() || training_state(&file, &checkpoint.marks).contains(&false)
}

/// Whether libraries look for a model's weights under this name.
pub fn is_usual_name(path: &str) -> bool {
    USUAL_NAMES.contains(&split_path(path).1)
}

fn usual_rank(path: &str) -> usize {
    USUAL_NAMES.iter().position(|name| *name == split_path(path).1).unwrap_or(USUAL_NAMES.len())
}

/// The names under which training loops save everything but the model.
pub fn is_training_file(path: &str) -> bool {
    let name = split_path(path).1.to_lowercase();
    let starts = ["optimizer", "scheduler", "scaler", "rng_state", "random_states", "training_args", "trainer_state"];
    (starts.iter().any(|start| name.starts_with(start)) && !name.contains("config")) || name.ends_with(".pdopt")
}

/// The position of the checkpoint among saves that are sorted by [`usual_rank`].
fn choose(found: &[&Found]) -> Result<usize, ReadError> {
    let mut candidates: Vec<usize> = (0..found.len()).filter(|&index| found[index].is_checkpoint()).collect();
    let is_model = |index: &usize| found[*index].is_model();
    let is_current = |index: &usize| !found[*index].save.is_superseded;
    let is_no_export = |index: &usize| !found[*index].is_export();
    for is_better in [&is_no_export as &dyn Fn(&usize) -> bool, &is_model, &is_current] {
        if candidates.iter().any(is_better) {
            candidates.retain(is_better);
        }
    }
    let names = |indices: &[usize]| indices.iter().map(|&index| found[index].name.to_owned()).collect::<Vec<_>>();
    if candidates.is_empty() {
        // A model in a format that is not read says best what to do.
        let unread = found.iter().position(|file| file.holds_weights);
        return unread.ok_or_else(|| ReadError::NoCheckpoint(names(&Vec::from_iter(0..found.len()))));
    }
    // A file in a subfolder never wins over one that lies elsewhere: it is a component, or another model.
    let is_above_all = |index: &&usize| {
        let (folder, _) = split_path(found[**index].name);
        candidates.iter().all(|&other| found[other].name.starts_with(folder))
    };
    let top: Vec<usize> = candidates.iter().filter(is_above_all).copied().collect();
    let is_set = |index: &usize| found[*index].save.is_shard_index() || found[*index].save.is_distributed();
    let sets: Vec<usize> = top.iter().copied().filter(is_set).collect();
    // A later save into the same folder leaves the index of the earlier one behind.
    let single_file_or = |index: usize| {
        let single = found[index].name.strip_suffix(".index.json");
        top.iter().copied().find(|&other| Some(found[other].name) == single).unwrap_or(index)
    };
    match (&candidates[..], &top[..], &sets[..]) {
        (&[only], ..) => Ok(only),
        (_, &[first, ..], _) if is_usual_name(found[first].name) => {
            let has_shards = found[first].save.files.len() > 1;
            Ok(if has_shards { first } else { single_file_or(first) })
        }
        (.., &[index]) => Ok(single_file_or(index)),
        _ => {
            let broken: Vec<usize> = candidates.iter().copied().filter(|&index| !found[index].is_whole()).collect();
            match broken.len() == candidates.len() {
                // Naming one would not help, and its own refusal says what would.
                true => Ok(broken[0]),
                false => Err(ReadError::Ambiguous {
                    files: names(&candidates),
                    broken: names(&broken),
                    first_fault: broken
                        .iter()
                        .find_map(|&index| Some(found[index].outcome.as_ref().err()?.to_string())),
                }),
            }
        }
    }
}
