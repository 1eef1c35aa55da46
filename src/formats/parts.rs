//! Knows the files that hold only a part of a model, by the names that their frameworks give them and by what they
//! record of their run, and that are in no set that `distributed` joins. Such a file reads like any other, so nothing
//! else would refuse it.

use std::collections::HashSet;

use super::error::{ReadError, Result};
use super::reading::Checkpoint;
use super::{UploadedFile, shards};
use crate::records::{Warning, split_path};
use crate::tensor::Value;

pub(super) const SEND_DCP: &str =
    "send all the files of its folder together, under their own names, with `statehouse push FOLDER` or to one draft";
pub(super) const JOIN_RANKS: &str =
    "merge the ranks with the converter of the framework that saved them, and publish the result";
/// The key in a safetensors file's metadata under which DCP says where each piece starts.
pub(super) const SHARDING_INFO: &str = "DCP_SHARDING_INFO";

/// The settings by which Megatron and DeepSpeed record that each rank holds a part.
const PARALLEL_SIZES: [&str; 5] = [
    "tensor_model_parallel_size",
    "pipeline_model_parallel_size",
    "expert_model_parallel_size",
    "model_parallel_size",
    "mp_world_size",
];

fn part(what: impl Into<String>, remedy: &'static str) -> Result<()> {
    Err(ReadError::Part { what: what.into(), remedy })
}

const DEEPSPEED_END: &str = "_states.pt";
const NARROW: &str = "its attention is narrower than its layers";
const DCP_SHARD: &str = "a shard of a `torch.distributed.checkpoint` folder";

/// The number that follows `marker` in a path.
pub(super) fn number_after(path: &str, marker: &str) -> Option<u64> {
    let (_, rest) = path.rsplit_once(marker)?;
    rest.split(|c: char| !c.is_ascii_digit()).next()?.parse().ok()
}

/// A number in a file's name that counts the pieces of a save, as in `model-rank-0-part-1`.
#[derive(PartialEq)]
struct Piece {
    word: String,
    number: u64,
    /// Whether the word says that the model is divided. Ranks alone may hold copies.
    is_divided: bool,
}

fn pieces(path: &str) -> Vec<Piece> {
    let name = split_path(path).1.to_ascii_lowercase();
    // DeepSpeed's names have their own rules: its `zero_pp_rank` divides the optimizer, and not always the model.
    if name.ends_with(DEEPSPEED_END) {
        return Vec::new();
    }
    let is_same_kind = |a: &u8, b: &u8| {
        (a.is_ascii_digit() && b.is_ascii_digit()) || (a.is_ascii_alphabetic() && b.is_ascii_alphabetic())
    };
    let runs = name.as_bytes().chunk_by(is_same_kind).filter(|run| run[0].is_ascii_alphanumeric());
    let words: Vec<&str> = [""].into_iter().chain(runs.filter_map(|run| str::from_utf8(run).ok())).collect();
    let has = |wanted: &[&str]| words.iter().any(|word| wanted.contains(word));
    let piece = |window: &[&str]| {
        let is_divided = match window[..2] {
            ["tp" | "pp" | "mp" | "ep", "rank"] | [_, "shard"] => true,
            [_, "part"] if has(&["model", "rank"]) => true,
            ["", "rank"] => has(&["part", "shard"]),
            // A matrix has a rank too.
            [_, "rank"] if !has(&["lora", "dora", "adapter", "low", "svd"]) => has(&["part", "shard"]),
            _ => return None,
        };
        Some(Piece { word: window[1].into(), number: window[2].parse().ok()?, is_divided })
    };
    words.windows(3).filter_map(piece).collect()
}

/// Whether a file is named as a piece of a divided model, and is a later rank or lies beside another piece.
fn is_one_of_several_pieces(path: &str, files: &[UploadedFile]) -> bool {
    let own = pieces(path);
    let is_text = |c: &char| !c.is_ascii_digit();
    let is_other_piece =
        |other: &str| other.chars().filter(is_text).eq(path.chars().filter(is_text)) && pieces(other) != own;
    let is_later_rank = own.iter().any(|piece| piece.is_divided && piece.word == "rank" && piece.number > 0);
    is_later_rank || (own.iter().any(|piece| piece.is_divided) && files.iter().any(|file| is_other_piece(&file.name)))
}

pub(super) fn check_name(path: &str, files: &[UploadedFile]) -> Result<()> {
    let (_, name) = split_path(path);
    // Rank 0 has the same name in a run that was not split, so it is a part only beside another rank.
    let is_one_of_several = |marker: &str| {
        let rank = |path: &str| number_after(path, marker);
        let run = |path: &'_ str| path.rsplit_once(marker).map(|(run, _)| run.to_owned());
        rank(path).is_some() && files.iter().any(|file| rank(&file.name) > Some(0) && run(&file.name) == run(path))
    };
    let is_deepspeed = name.ends_with(DEEPSPEED_END);
    if is_deepspeed && (name.starts_with("layer_") || name.starts_with("expert_")) {
        part("one layer's shard of a DeepSpeed checkpoint", JOIN_RANKS)
    } else if ["mp_rank_", "consolidated.", "model_part-"].into_iter().any(is_one_of_several)
        || (shards::Numbered::of(name).is_none() && is_one_of_several_pieces(path, files))
        || (name.starts_with("model") && number_after(name, "-mp") > Some(1))
    {
        part("one rank's shard of a model-parallel checkpoint", JOIN_RANKS)
    } else {
        Ok(())
    }
}

pub(super) fn check_contents(checkpoint: &mut Checkpoint) -> Result<()> {
    let root = &checkpoint.root;
    if checkpoint.globals.iter().any(|global| global.starts_with("torch.distributed.checkpoint.metadata.")) {
        return part(DCP_SHARD, SEND_DCP);
    }
    for settings in [Some(root), root.get("args"), root.get("hyper_parameters")].into_iter().flatten() {
        if let Some((name, size)) = parallel_size(settings) {
            return part(format!("one rank's shard of a run whose `{name}` is {size}"), JOIN_RANKS);
        }
    }
    let (_, name) = split_path(&checkpoint.name);
    if name.starts_with("consolidated.") && is_narrow_llama(root) {
        return part(format!("one rank's shard: {NARROW}"), JOIN_RANKS);
    }
    if let Some(sign) = sign_of_a_part(checkpoint) {
        let message = format!("`{name}` may be a part: {sign}. If the model was split among ranks, {JOIN_RANKS}");
        checkpoint.warnings.push(Warning::new("possible_shard", message));
    }
    check_sharding_info(checkpoint)
}

/// None of these proves a part. Under data parallelism alone each rank's file is whole, and a run's settings may be
/// those of another model, or outlast a merge.
fn sign_of_a_part(checkpoint: &Checkpoint) -> Option<String> {
    if let Some((setting, size)) = nested_parallel_size(&checkpoint.root) {
        return Some(format!("its settings have a `{setting}` of {size}"));
    }
    if is_narrow_llama(&checkpoint.root) {
        return Some(NARROW.into());
    }
    // A set of shards that was read whole lacks no shard, but may still be one rank's.
    let is_doubtful = |piece: &Piece| piece.word == "rank" || checkpoint.files.len() == 1;
    if let Some(piece) = pieces(&checkpoint.name).into_iter().find(is_doubtful) {
        return Some(format!("it is named for {} {}", piece.word, piece.number));
    }
    let is_in_rank_folder = ["tp_rank", "pp_rank"].iter().any(|marker| checkpoint.name.contains(marker));
    is_in_rank_folder.then(|| "it is named for one rank".into())
}

fn parallel_size(settings: &Value) -> Option<(&'static str, i64)> {
    PARALLEL_SIZES.into_iter().find_map(|name| Some((name, settings.get(name)?.int().filter(|&size| size > 1)?)))
}

fn nested_parallel_size(root: &Value) -> Option<(&'static str, i64)> {
    let mut seen = HashSet::new();
    let mut pending = vec![root];
    while let Some(settings) = pending.pop() {
        if let Some(found) = parallel_size(settings) {
            return Some(found);
        }
        let is_new = |value: &&Value| value.group().is_some_and(|group| seen.insert(std::ptr::from_ref(group)));
        pending.extend(settings.entries().iter().map(|(_, value)| value).filter(is_new));
    }
    None
}

/// Llama's reference code splits the columns of each attention's output among the ranks.
fn is_narrow_llama(root: &Value) -> bool {
    let output = root.get("layers.0.attention.wo.weight").and_then(Value::view);
    matches!(output.map(|view| view.shape.as_slice()), Some(&[rows, columns]) if columns <= rows / 2)
}

/// DCP's safetensors state where each piece starts, but not how large the whole is. So the first rank's file differs
/// from a whole model only in its name.
fn check_sharding_info(checkpoint: &mut Checkpoint) -> Result<()> {
    let Some(info) = checkpoint.metadata.get(SHARDING_INFO) else { return Ok(()) };
    let info: serde_json::Map<_, _> = serde_json::from_str(info).unwrap_or_default();
    let mut offsets = info.values().filter_map(|piece| piece["saved_offsets"].as_array()).flatten();
    let (_, name) = split_path(&checkpoint.name);
    if name.starts_with("shard-") || offsets.any(|offset| offset != 0) {
        return part(DCP_SHARD, SEND_DCP);
    }
    if shards::Numbered::of(name).is_none() && !name.ends_with(".json") {
        let message = format!(
            "`torch.distributed.checkpoint` wrote this file, and it may be only the first rank's shard. If so, {SEND_DCP}"
        );
        checkpoint.warnings.push(Warning::new("possible_shard", message));
    }
    Ok(())
}
