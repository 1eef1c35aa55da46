//! The step and the metrics that a checkpoint states.
//!
//! Gates judge a version by these, so a value counts only if it was measured on these very weights. One that a
//! framework carries along from an earlier step is left out, with a warning.

mod lightning;
mod trainer;

use std::collections::BTreeMap;

use super::provenance::Beside;
use crate::formats::{Checkpoint, ReadError, Upload};
use crate::normalize::{Opened, is_scalar};
use crate::records::{Goal, Label, Warning, goal_of, quoted};
use crate::tensor::{Kind, Real, Value};

const STEP_KEYS: [&str; 4] = ["global_step", "step", "iteration", "epoch"];
const MAX_METRICS: usize = 200;

#[derive(Default)]
pub struct Scores {
    pub step: Option<i64>,
    pub metrics: BTreeMap<Label, Real>,
    /// Which way the run meant each metric to go.
    pub goals: BTreeMap<Label, Goal>,
    /// The metrics that have a value only from another step.
    stale: Vec<String>,
    /// The file that earned `best_model_score`, if it is not known to be this one.
    best_elsewhere: Option<String>,
}

impl Scores {
    /// `key` is the one that holds the weights.
    pub(super) fn of(upload: &Upload, opened: &Opened, beside: &Beside, key: Option<&str>) -> Result<Self, ReadError> {
        let mut scores = Self::default();
        trainer::read(upload, opened, &mut scores)?;
        scores.read_values(&opened.checkpoint, beside, key);
        lightning::read(&opened.checkpoint, beside, &mut scores);
        Ok(scores)
    }

    pub(super) fn warnings(&self) -> impl Iterator<Item = Warning> {
        let has_value = |name: &str| self.metrics.keys().any(|known| known.as_str() == name);
        let names = quoted(self.stale.iter().filter(|name| !has_value(name)));
        let message = format!(
            "the checkpoint does not show that its values of {names} were measured on these weights and not at another step, so they are not among the version's metrics; set each with `metric.NAME=`"
        );
        let stale = (!names.is_empty()).then(|| Warning::new("stale_metrics", message));
        let best = self.best_elsewhere.as_ref().map(|file| {
            let message = format!(
                "`best_model_score` is the best of the run so far, which `{file:.200}` earned; gate on the monitored metric instead"
            );
            Warning::new("best_so_far", message)
        });
        stale.into_iter().chain(best)
    }

    fn set(&mut self, name: &str, value: Option<f64>) {
        if self.metrics.len() < MAX_METRICS {
            self.metrics.extend(name.parse().ok().zip(value.map(Real)));
        }
    }

    fn set_goal(&mut self, name: &str, goal: Option<Goal>) {
        if self.goals.len() < MAX_METRICS {
            self.goals.extend(name.parse().ok().zip(goal));
        }
    }

    /// The numbers that lie beside the weights, and those of a `metrics` mapping.
    fn read_values(&mut self, checkpoint: &Checkpoint, beside: &Beside, key: Option<&str>) {
        // A checkpoint may wrap its whole state once, or keep its counters in `meta` or `train_state`.
        let wrapper = key.and_then(|key| checkpoint.root.get(key.rsplit_once('.')?.0));
        let step = STEP_KEYS.iter().find_map(|&key| {
            let inner = || {
                [wrapper, beside.get("meta"), beside.get("train_state")]
                    .into_iter()
                    .flatten()
                    .find_map(|scope| scope.get(key))
            };
            let step = number(checkpoint, beside.get(key).or_else(inner)?)?;
            (step.fract() == 0.0 && step.abs() < 9e15).then_some((key, step as i64))
        });
        self.step = step.map(|(_, step)| step).or(self.step);
        let mut found: Vec<(String, &Value)> = Vec::new();
        if is_mapping(&checkpoint.root) {
            found.extend(beside.0.iter().map(|&(key, value)| (key.into(), value)));
        }
        found.extend(wrapper.iter().flat_map(|scope| scope.entries()).map(|(key, value)| (key.to_string(), value)));
        for (key, value) in beside.get("metrics").map(mapped).unwrap_or_default() {
            found.push((key.to_string(), value));
            found
                .extend(mapped(value).iter().take(MAX_METRICS).map(|(inner, value)| (format!("{key}.{inner}"), value)));
        }
        for (name, value) in found.iter().filter(|(name, _)| step.is_none_or(|(key, _)| key != name)) {
            self.set(name, number(checkpoint, value));
        }
        // timm calls its score `metric`, whichever it is.
        if let Some(name) = beside.get("args").and_then(|args| args.get("eval_metric")?.text())
            && beside.get("metric").is_some()
        {
            self.set_goal("metric", Some(goal_of(name)));
        }
    }
}

fn number(checkpoint: &Checkpoint, value: &Value) -> Option<f64> {
    match value {
        Value::Int(number) => Some(*number as f64),
        Value::Float(number) => Some(*number),
        Value::Tensor(layout) if is_scalar(value, &checkpoint.marks) => number(checkpoint, &checkpoint.scalar(layout)?),
        _ => None,
    }
}

fn is_mapping(value: &Value) -> bool {
    value.group().is_some_and(|group| group.kind == Kind::Mapping)
}

/// A mapping's entries. Anything else has none.
fn mapped(value: &Value) -> &[(std::sync::Arc<str>, Value)] {
    if is_mapping(value) { value.entries() } else { &[] }
}
