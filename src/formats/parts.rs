//! Knows the files that hold only a part of a model, by the names that their frameworks give them and by what they
//! record of their run. Such a file reads like any other, so nothing else would refuse it.

use super::detect::Container;
use super::error::{ReadError, Result};
use super::reading::{Checkpoint, sibling};
use super::{UploadedFile, shards};
use crate::tensor::{Value, Warning, split_path};

pub(super) const JOIN_DCP: &str = "if its folder has a file `.metadata`, join it with `python -m torch.distributed.checkpoint.format_utils dcp_to_torch FOLDER model.pt`, and publish that. If each rank wrote its own `__N.metadata` instead, that command gives wrong values: load the folder on the ranks that saved it, and save the full state dict";
const LOAD_DCP: &str = "load its folder into the model's state dict with `torch.distributed.checkpoint.load` and a `HuggingFaceStorageReader`, and publish what `torch.save` writes of that";
const RENAME_DCP: &str = "PyTorch cannot join shards in this form. If one process saved everything in this one file, rename it `model.safetensors`; otherwise save the model again with the default `serialization_format`";
const JOIN_ZERO: &str = "run the `zero_to_fp32.py` that DeepSpeed saved with it, and publish the result";
const JOIN_RANKS: &str = "merge the ranks with the converter of the framework that saved them, and publish the result";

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

const DCP_SHARD: &str = "a shard of a `torch.distributed.checkpoint` folder";

/// The number that follows `marker` in a path.
fn number_after(path: &str, marker: &str) -> Option<u64> {
    let (_, rest) = path.rsplit_once(marker)?;
    rest.split(|c: char| !c.is_ascii_digit()).next()?.parse().ok()
}

pub(super) fn check_name(path: &str, container: Option<Container>, files: &[UploadedFile]) -> Result<()> {
    let (_, name) = split_path(path);
    // Rank 0 has the same name in a run that was not split, so it is a part only beside another rank.
    let is_one_of_several = |marker: &str| {
        let rank = |path: &str| number_after(path, marker);
        let run = |path: &'_ str| path.rsplit_once(marker).map(|(run, _)| run.to_owned());
        rank(path).is_some() && files.iter().any(|file| rank(&file.name) > Some(0) && run(&file.name) == run(path))
    };
    let is_deepspeed = name.ends_with("_states.pt");
    if name.ends_with(".distcp") {
        part(DCP_SHARD, if container == Some(Container::Safetensors) { RENAME_DCP } else { JOIN_DCP })
    } else if is_deepspeed && name.contains("zero_pp_rank_") && name.ends_with("model_states.pt") {
        part("one rank's shard of a DeepSpeed ZeRO checkpoint", JOIN_ZERO)
    } else if is_deepspeed && (name.starts_with("layer_") || name.starts_with("expert_")) {
        part("one layer's shard of a DeepSpeed checkpoint", JOIN_RANKS)
    } else if ["mp_rank_", "consolidated.", "model_part-"].into_iter().any(is_one_of_several)
        || (name.starts_with("model_") && name.contains("_rank_") && number_after(name, "_world_size_") > Some(1))
        || (name.starts_with("model") && number_after(name, "-mp") > Some(1))
    {
        part("one rank's shard of a model-parallel checkpoint", JOIN_RANKS)
    } else {
        Ok(())
    }
}

pub(super) fn check_contents(checkpoint: &mut Checkpoint, files: &[UploadedFile]) -> Result<()> {
    let root = &checkpoint.root;
    if checkpoint.globals.iter().any(|global| global.starts_with("torch.distributed.checkpoint.metadata.")) {
        return part(DCP_SHARD, JOIN_DCP);
    }
    for settings in [Some(root), root.get("args"), root.get("hyper_parameters")].into_iter().flatten() {
        for name in PARALLEL_SIZES {
            if let Some(size @ 2..) = settings.get(name).and_then(Value::int) {
                return part(format!("one rank's shard of a run whose `{name}` is {size}"), JOIN_RANKS);
            }
        }
    }
    // Llama's reference code says so only in the file beside the weights.
    let is_llama = split_path(&checkpoint.name).1.starts_with("consolidated.00.");
    if is_llama && let Some(width) = llama_width(&checkpoint.name, files)? {
        let shape = root.get("layers.0.attention.wo.weight").and_then(Value::view).map(|view| view.shape.as_slice());
        if matches!(shape, Some(&[_, columns]) if columns <= width / 2) {
            return part("one rank's shard: it is narrower than `params.json` says", JOIN_RANKS);
        }
    }
    // Under data parallelism alone, each rank's file is whole.
    let (_, name) = split_path(&checkpoint.name);
    let is_ranked = |marker: &str| name.starts_with(marker) && number_after(name, marker).is_some();
    if is_ranked("rank") || is_ranked("rank_") || ["tp_rank", "pp_rank"].iter().any(|it| checkpoint.name.contains(it)) {
        let message = format!("`{name}` is named for one rank. If the model was split among ranks, {JOIN_RANKS}");
        checkpoint.warnings.push(Warning::new("possible_shard", message));
    }
    check_sharding_info(checkpoint)
}

fn llama_width(name: &str, files: &[UploadedFile]) -> Result<Option<u64>> {
    let Some(params) = files.iter().find(|file| file.name == sibling(name, "params.json")) else { return Ok(None) };
    let params: serde_json::Value = serde_json::from_slice(&params.region.head(1 << 16)?).unwrap_or_default();
    Ok(params["dim"].as_u64())
}

/// DCP's safetensors state where each piece starts, but not how large the whole is. So the first rank's file differs
/// from a whole model only in its name.
fn check_sharding_info(checkpoint: &mut Checkpoint) -> Result<()> {
    let Some(info) = checkpoint.metadata.get("DCP_SHARDING_INFO") else { return Ok(()) };
    let info: serde_json::Map<_, _> = serde_json::from_str(info).unwrap_or_default();
    let mut offsets = info.values().filter_map(|piece| piece["saved_offsets"].as_array()).flatten();
    let (_, name) = split_path(&checkpoint.name);
    if name.starts_with("shard-") || offsets.any(|offset| offset != 0) {
        return part(DCP_SHARD, LOAD_DCP);
    }
    if shards::Numbered::of(name).is_none() && !name.ends_with(".json") {
        let message = format!(
            "`torch.distributed.checkpoint` wrote this file, and it may be only the first rank's shard. If so, {LOAD_DCP}"
        );
        checkpoint.warnings.push(Warning::new("possible_shard", message));
    }
    Ok(())
}
