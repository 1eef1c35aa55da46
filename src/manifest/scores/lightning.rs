//! The scores in the state of Lightning's callbacks.
//!
//! `ModelCheckpoint` keeps the score of each file that it saved, and every later checkpoint of the run carries those
//! along. Only the files' names tell which is whose. And a file's own score is just the newest that had been logged,
//! so the loops' progress must show that the run validated at its step.

use super::{Scores, number};
use crate::formats::Checkpoint;
use crate::manifest::provenance::Beside;
use crate::records::Goal;
use crate::tensor::Value;

pub(super) fn read(checkpoint: &Checkpoint, beside: &Beside, scores: &mut Scores) {
    let has_trained_on = Progress::of(beside).is_some_and(Progress::trained_since_validation);
    // The first callback has the last word.
    for (key, callback) in beside.get("callbacks").map(Value::entries).unwrap_or_default().iter().rev() {
        let goal = match setting(key, "mode").or(callback.get("mode").and_then(Value::text)) {
            Some("min") => Some(Goal::Min),
            Some("max") => Some(Goal::Max),
            _ => None,
        };
        let score = |name: &str| number(checkpoint, callback.get(name)?);
        if let Some(best) = score("best_model_score") {
            scores.set("best_model_score", Some(best));
            scores.set_goal("best_model_score", goal);
            let path = callback.get("best_model_path").and_then(Value::text);
            let elsewhere = path.filter(|path| !is_this_save(path, checkpoint, beside));
            scores.best_elsewhere = elsewhere.map(|path| file_name(path).into());
        }
        // `EarlyStopping` names its metric only in its key, and keeps no score of this checkpoint.
        let monitor = callback.get("monitor").and_then(Value::text);
        if let Some(name) = monitor.or(setting(key, "monitor")) {
            scores.set_goal(name, goal);
        }
        let Some(monitor) = monitor else { continue };
        let kept = callback.get("best_k_models").map(Value::entries).unwrap_or_default();
        let best = callback.get("best_model_path").and_then(Value::text).zip(callback.get("best_model_score"));
        let saved: Vec<(&str, &Value)> = kept.iter().map(|(path, score)| (&**path, score)).chain(best).collect();
        let newest = score("current_score").or(score("best_model_score"));
        let own = match saved.iter().find(|(path, _)| is_this_save(path, checkpoint, beside)) {
            Some((_, score)) => number(checkpoint, score),
            // A state that lists no file has carried nothing along.
            None => score("current_score").filter(|_| saved.is_empty()),
        };
        let own = own.filter(|_| monitor.starts_with("train") || !has_trained_on);
        scores.set(monitor, own);
        scores.stale.extend((own.is_none() && newest.is_some()).then(|| monitor.into()));
    }
}

/// A text in a callback's key, such as `ModelCheckpoint{'monitor': 'val_loss', 'mode': 'min'}`.
fn setting<'a>(key: &'a str, name: &str) -> Option<&'a str> {
    key.split_once(&format!("'{name}': '"))?.1.split('\'').next()
}

fn file_name(path: &str) -> &str {
    path.rsplit(['/', '\\']).next().unwrap_or(path)
}

/// Whether the callback saved a file at the step of this checkpoint.
fn is_this_save(path: &str, checkpoint: &Checkpoint, beside: &Beside) -> bool {
    let stated = |name: &str| {
        let (_, rest) = file_name(path).split_once(&format!("{name}="))?;
        rest.split(|c: char| !c.is_ascii_digit()).next()?.parse::<i64>().ok()
    };
    let own = |name: &str| beside.get(name).and_then(Value::int);
    match (stated("step"), stated("epoch")) {
        _ if file_name(path) == file_name(&checkpoint.name) => true,
        (Some(step), _) => own("global_step") == Some(step),
        (None, Some(epoch)) => {
            own("epoch") == Some(epoch) && Progress::of(beside).is_none_or(Progress::ends_an_epoch_validated_once)
        }
        (None, None) => false,
    }
}

/// How far a run had come when it was saved.
struct Progress {
    is_last_batch: bool,
    /// A batch is completed only after its callbacks, and validation comes later still.
    is_within_batch: bool,
    /// The batches of all of this epoch's validations, and of the run's latest one.
    validated_in_epoch: i64,
    validated_last: i64,
}

impl Progress {
    fn of(beside: &Beside) -> Option<Self> {
        let fit = beside.get("loops")?.get("fit_loop")?;
        let training = fit.get("epoch_loop.batch_progress")?;
        let validation = fit.get("epoch_loop.val_loop.batch_progress")?;
        let count = |progress: &Value, scope: &str, stage: &str| progress.get(scope)?.get(stage)?.int();
        Some(Self {
            is_last_batch: matches!(training.get("is_last_batch")?, Value::Bool(true)),
            is_within_batch: count(training, "current", "completed")? < count(training, "current", "processed")?,
            validated_in_epoch: count(validation, "total", "ready")?,
            validated_last: count(validation, "current", "ready")?,
        })
    }

    fn ends_an_epoch_validated_once(self) -> bool {
        self.is_last_batch && self.validated_in_epoch == self.validated_last
    }

    fn trained_since_validation(self) -> bool {
        self.validated_last > 0 && (self.is_within_batch || self.validated_in_epoch == 0)
    }
}
