//! Refuses weights whose tensors show that their values are elsewhere.

use super::{NormalizeError, Path};
use crate::formats::Checkpoint;
use crate::records::{Warning, quoted};
use crate::tensor::{Opaque, Value};

const FULL_STATE_DICT: &str = "save the full state dict, for example with `torch.distributed.checkpoint.state_dict.get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))` on a model that holds real weights";
const ALL_RANKS: &str = "send the files of all ranks together, each with its rank in its name, or save the full state dict with `get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))`";
const GATHER: &str = "publish the folder with all the ranks' files, or save the full state dict: under DeepSpeed ZeRO 3 with `stage3_gather_16bit_weights_on_model_save` or its `zero_to_fp32.py`, and under FSDP with `StateDictType.FULL_STATE_DICT`";

/// An empty tensor that may be meant so earns a warning instead.
pub(super) fn check(checkpoint: &Checkpoint, weights: &[&(Path, &Value)]) -> Result<Option<Warning>, NormalizeError> {
    let is_empty = |value: &Value| value.layout().is_some_and(|layout| layout.numel() == 0);
    let empty: Vec<String> = weights.iter().filter(|(_, it)| is_empty(it)).map(|(path, _)| path.join(".")).collect();
    let all_empty = empty.len() == weights.len();
    for (path, value) in weights {
        let last = path.last().and_then(|key| key.rsplit('.').next()).unwrap_or_default();
        let is_flat = last.trim_matches(|c: char| c.is_ascii_digit() || c == '_') == "flat_param";
        // A layer of no width keeps its other dimensions. A placeholder has only the one.
        let is_placeholder = value.layout().is_some_and(|layout| layout.shape() == [0]) && last.ends_with("weight");
        let (what, remedy) = match value {
            Value::Opaque(_) if let Some(cause) = checkpoint.disagreements.get(&path.join(".")) => {
                return Err(NormalizeError::Disagreement(cause.clone()));
            }
            Value::Opaque(Opaque::Shard) if checkpoint.files.len() == 1 => (Opaque::Shard.describe(), ALL_RANKS),
            Value::Opaque(kind @ (Opaque::Shard | Opaque::Meta)) => (kind.describe(), FULL_STATE_DICT),
            _ if is_flat || last.starts_with("_fsdp_shard") => {
                ("a flat FSDP parameter, one rank's shard", FULL_STATE_DICT)
            }
            _ if is_placeholder || (all_empty && weights.len() > 1) => {
                ("an empty placeholder for one rank's shard", GATHER)
            }
            _ => continue,
        };
        return Err(NormalizeError::Incomplete { name: path.join("."), what, remedy });
    }
    let message = || format!("these tensors are empty: {}. If they should have values, {GATHER}", quoted(&empty));
    Ok((!empty.is_empty()).then(|| Warning::new("empty_tensors", message())))
}
