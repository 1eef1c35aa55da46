//! Names every tensor of a checkpoint that is neither among its weights nor training state.

use super::state::{is_set_aside, training_state};
use super::{Flattened, Path};
use crate::formats::Checkpoint;
use crate::records::{Warning, quoted};
use crate::tensor::{Group, Opaque, Value};

const NAMES_IN_A_WARNING: usize = 20;
const MOST_WARNINGS: usize = 50;

#[derive(Clone, Copy, PartialEq)]
enum Fate {
    Served,
    /// Training state, or an entry without values.
    Silent,
    LeftOut,
}

pub(super) fn left_out(checkpoint: &Checkpoint, flat: &Flattened, members: &[(usize, Path)]) -> Vec<Warning> {
    let mut names = Vec::new();
    let mut differing = Vec::new();
    if let Some(root) = checkpoint.root.group().filter(|_| members.len() < flat.leaves.len()) {
        let fate = |(is_state, (path, value)): (bool, &(Path, &Value))| match value {
            Value::Opaque(Opaque::Uninitialized) => Fate::Silent,
            _ if is_state => Fate::Silent,
            Value::Opaque(_) if checkpoint.disagreements.contains_key(&path.join(".")) => {
                differing.push(path.join("."));
                Fate::Silent
            }
            _ => Fate::LeftOut,
        };
        let mut fates: Vec<Fate> =
            training_state(root, &checkpoint.marks).into_iter().zip(&flat.leaves).map(fate).collect();
        members.iter().for_each(|(index, _)| fates[*index] = Fate::Served);
        collect_names(root, &fates, false, &mut Path::new(), &mut names);
    }
    // The last warning takes all that remain, and counts those that it does not show.
    let (first, rest) = names.split_at(names.len().min(NAMES_IN_A_WARNING * (MOST_WARNINGS - 1)));
    let lists = first.chunks(NAMES_IN_A_WARNING).chain([rest]).filter(|names| !names.is_empty());
    let mut warnings: Vec<Warning> = lists
        .map(|names| format!("not among the weights: {}; download each with `key`", quoted(names)))
        .map(|message| Warning::new("left_out", message))
        .collect();
    if !checkpoint.unlisted.is_empty() {
        let names = quoted(&checkpoint.unlisted);
        let message = format!("only the original holds these tensors, which are in no state dict: {names}");
        warnings.push(Warning::new("unlisted_tensors", message));
    }
    if !differing.is_empty() {
        let message = format!("only the original holds these tensors, which differ among ranks: {}", quoted(differing));
        warnings.push(Warning::new("unlisted_tensors", message));
    }
    warnings
}

/// Names the outermost groups that hold no weights. Inside one that is set aside, such a name would read as mere
/// training state, so it goes on to the group that holds the tensors themselves.
fn collect_names(group: &Group, mut fates: &[Fate], aside: bool, path: &mut Path, names: &mut Vec<String>) {
    for (key, value) in &group.entries {
        let (own, rest) = fates.split_at(value.tensors() as usize);
        fates = rest;
        if !own.contains(&Fate::LeftOut) {
            continue;
        }
        path.push(key.clone());
        let aside = aside || value.group().is_some_and(|inner| is_set_aside(key, inner));
        match value.group() {
            Some(inner) if own.contains(&Fate::Served) || (aside && !is_one_set(inner, own)) => {
                collect_names(inner, own, aside, path, names)
            }
            _ => names.push(path.join(".")),
        }
        path.pop();
    }
}

/// Whether a group holds tensors directly, with no training state among them but counters.
fn is_one_set(group: &Group, fates: &[Fate]) -> bool {
    let mut values = group.entries.iter().map(|(_, value)| value).filter(|value| value.tensors() > 0).zip(fates);
    values.all(|(value, fate)| value.layout().is_some_and(|layout| *fate == Fate::LeftOut || layout.numel() == 1))
}
