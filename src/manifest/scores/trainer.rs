//! The step and scores in the `trainer_state.json` that transformers' Trainer saves beside a checkpoint.

use super::Scores;
use crate::formats::{ReadError, Upload, limits, python_json, sibling};
use crate::manifest::TRAINER_STATE;
use crate::normalize::Opened;
use crate::records::Goal;
use crate::tensor::Value;

pub(super) fn read(upload: &Upload, opened: &Opened, scores: &mut Scores) -> Result<(), ReadError> {
    let beside = |name: &str| sibling(&opened.checkpoint.name, name);
    let Some(file) = upload.file(&beside(TRAINER_STATE)) else { return Ok(()) };
    let state = python_json(&file.region.head(limits::STRUCTURE_BYTES / 4)?).unwrap_or_default();
    let arguments = opened.others.iter().find(|other| other.name == beside("training_args.bin"));
    let argument = |name: &str| arguments?.root.get(name);
    let switch = |name: &str| if let Some(Value::Bool(on)) = argument(name) { Some(*on) } else { None };
    if let Some(name) = argument("metric_for_best_model").and_then(Value::text) {
        let goal = switch("greater_is_better").map(|greater| if greater { Goal::Max } else { Goal::Min });
        scores.set_goal(&format!("eval_{}", name.trim_start_matches("eval_")), goal);
    }

    let rows = state["log_history"].as_array().map(Vec::as_slice).unwrap_or_default();
    // When a run ends, the Trainer may load its best checkpoint, and what is saved then has those weights.
    let has_ended = rows.iter().rev().take_while(|row| row["step"] == state["global_step"]).any(is_summary);
    let best = state["best_model_checkpoint"].as_str().and_then(|path| path.rsplit('-').next()?.parse::<i64>().ok());
    let last = state["global_step"].as_i64();
    scores.step = match switch("load_best_model_at_end") {
        _ if !has_ended || best.is_none() || best == last => last,
        Some(true) => best,
        Some(false) => last,
        None => None,
    };
    for row in rows {
        let is_own = scores.step.is_some() && row["step"].as_i64() == scores.step;
        for (name, value) in row.as_object().into_iter().flatten().filter(|(name, _)| *name != "step") {
            match value.as_f64().or_else(|| value.as_str()?.parse().ok()) {
                Some(value) if is_own => scores.set(name, Some(value)),
                Some(_) if scores.stale.len() < 100 && !scores.stale.contains(name) => scores.stale.push(name.clone()),
                _ => {}
            }
        }
    }
    Ok(())
}

fn is_summary(row: &serde_json::Value) -> bool {
    row.get("train_runtime").is_some()
}
