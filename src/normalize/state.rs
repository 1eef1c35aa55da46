//! Tells training state from weights.
//!
//! A key's name may keep a group out of the weights, but never out of the warnings: only a tensor that is training
//! state by its structure is passed over in silence.

use std::sync::Arc;

use crate::tensor::{Dtype, Group, Kind, Layout, Mark, Marks, Opaque, Value};

/// What layers call their parameters.
const PARAMETERS: [&str; 8] = ["weight", "bias", "kernel", "embedding", "W", "b", "gamma", "beta"];
/// What PyTorch's optimizers keep for each parameter.
const SLOTS: [&str; 6] = ["exp_avg", "exp_avg_sq", "max_exp_avg_sq", "momentum_buffer", "square_avg", "exp_inf"];
/// The ends of the names that Paddle gives to its optimizers' accumulators.
const PADDLE_SLOTS: [&str; 7] =
    ["_moment1_0", "_moment2_0", "_moment_0", "_velocity_0", "_pow_acc_0", "_mean_square_0", "_momentum_0"];
/// The length of `torch.get_rng_state()`.
const CPU_GENERATOR_BYTES: u64 = 5056;
/// The words that make up the names of scores and counters.
const SCORE_WORDS: &str = "accs accuracies history losses rewards scores \
    acc accuracy auc auroc ap avg batch best bleu cer count current dev dice epoch epochs err \
    error eval fid final global iou iter iteration iters last learning loss lowest lpips lr mae map max mean metric min \
    miou mse nll num perplexity ppl prec precision psnr rate recall result return reward rmse rouge running score ssim \
    start step steps test top total train training updates val valid validation wer";

/// A key's words in lower case: `netG_optim2` has `net`, `g` and `optim`.
fn words(key: &str) -> Vec<String> {
    let letters: Vec<char> = key.chars().collect();
    let runs =
        letters.chunk_by(|a, b| a.is_alphabetic() && b.is_alphabetic() && !(a.is_lowercase() && b.is_uppercase()));
    runs.filter(|run| run[0].is_alphabetic()).map(|run| String::from_iter(run).to_lowercase()).collect()
}

pub(super) fn has_word(key: &str, wanted: &[&str]) -> bool {
    words(key).iter().any(|word| wanted.contains(&word.as_str()))
}

fn last_segment(key: &str) -> &str {
    key.rsplit(['.', '/']).next().unwrap_or(key)
}

pub fn is_master_key(key: &str) -> bool {
    let key = key.to_lowercase().replace([' ', '-'], "_");
    let names = ["master_param", "master_weight", "fp32_from_fp16", "fp32_groups", "fp32_flat_groups"];
    key.split('.').any(|key| names.iter().any(|name| key.contains(name)) || matches!(key, "master" | "masters"))
}

fn is_training_key(key: &str) -> bool {
    let is_training_word = |word: &String| {
        matches!(word.as_str(), "optim" | "optims" | "scaler" | "scalers" | "rng" | "rngs")
            || ["optimiz", "optimis", "sched"].iter().any(|start| word.starts_with(start))
    };
    words(key).iter().any(is_training_word)
        || matches!(key.to_lowercase().as_str(), "opt" | "amp" | "loops" | "callbacks")
}

/// Whether a key names a score or a counter, such as `best_val_loss`, and nothing else, as `loss_weight` does.
fn is_score_key(key: &str) -> bool {
    let is_known = |word: &String| word.len() == 1 || SCORE_WORDS.split_whitespace().any(|known| known == word);
    let words = words(key);
    words.iter().all(is_known) && (words.iter().any(|word| word.len() > 1) || key.eq_ignore_ascii_case("f1"))
}

/// A module, or a state dict with a layer's parameters.
fn is_network(group: &Group) -> bool {
    let is_parameter =
        |(key, value): &(Arc<str>, Value)| value.layout().is_some() && PARAMETERS.contains(&last_segment(key));
    group.kind == Kind::Module || group.modules.is_some() || group.entries.iter().any(is_parameter)
}

fn is_paddle_optimizer(group: &Group) -> bool {
    let first = group.entries.iter().find(|(_, value)| value.layout().is_some());
    first.is_some_and(|(key, _)| key.contains('.') && PADDLE_SLOTS.iter().any(|end| key.ends_with(end)))
}

pub(super) fn is_optimizer(group: &Group) -> bool {
    group.get("param_groups").is_some() || is_paddle_optimizer(group)
}

/// Whether the rules look for no weights in a group. A network is one under any name, unless it is a master copy.
pub(super) fn is_set_aside(key: &str, group: &Group) -> bool {
    let is_scheduler = group.get("last_epoch").is_some() && group.get("_last_lr").is_some();
    let is_single = |(_, value): &(Arc<str>, Value)| {
        value.layout().is_none_or(|layout| layout.numel() == 1) && value.group().is_none()
    };
    let is_history = group.kind == Kind::List && is_score_key(key) && group.entries.iter().all(is_single);
    let is_counter = |entry: &(Arc<str>, Value)| entry.1.tensors() == 0 || (is_single(entry) && is_score_key(&entry.0));
    let is_progress = has_word(key, &["train", "trainer", "training"]) && group.entries.iter().all(is_counter);
    is_optimizer(group)
        || is_progress
        || is_scheduler
        || is_history
        || is_master_key(key)
        || (is_training_key(key) && !is_network(group))
}

/// A scaler that has none of a loss scaler's fields was fitted to data, and belongs to the model.
fn is_fitted_scaler(key: &str, group: &Group) -> bool {
    let is_field = |name: &str| ["growth", "loss_scale", "cur_scale"].iter().any(|part| name.contains(part));
    has_word(key, &["scaler"]) && !group.entries.iter().any(|(name, _)| is_field(name))
}

/// Whether a tensor has one element and is not known to be learned.
pub fn is_scalar(value: &Value, marks: &Marks) -> bool {
    value.layout().is_some_and(|layout| layout.numel() == 1 && marks.get(layout) != Some(&Mark::Parameter))
}

/// What the groups around a tensor make it.
#[derive(Clone, Copy, Default)]
struct Within {
    /// An optimizer's record of each parameter.
    slots: bool,
    /// Any group that is set aside, or one of metrics.
    bookkeeping: bool,
    generator: bool,
    masters: bool,
}

impl Within {
    /// `parent` is the group that has `key`.
    fn enter(self, parent: &Group, key: &str, value: &Value) -> Self {
        let group = value.group();
        // Some optimizers keep an average of the weights among their slots.
        let is_average = has_word(key, &["ema", "swa", "shadow"]);
        let is_slots = matches!(key, "state" | "param_groups" | "defaults") && parent.get("param_groups").is_some();
        let slots = !is_average && (self.slots || is_slots || group.is_some_and(is_paddle_optimizer));
        if group.is_some_and(|group| is_network(group) || is_fitted_scaler(key, group)) {
            return Self { slots, ..Self::default() };
        }
        Self {
            slots,
            bookkeeping: self.bookkeeping || group.is_some_and(|group| key == "metrics" || is_set_aside(key, group)),
            generator: self.generator || has_word(key, &["rng", "rngs", "random"]),
            masters: !is_average && (self.masters || (group.is_some() && is_master_key(key))),
        }
    }

    fn makes_state(self, key: &str, value: &Value, marks: &Marks) -> bool {
        let is_generator_state = |layout: &Arc<Layout>| match (layout.dtype(), layout.shape()) {
            (Dtype::U8, [CPU_GENERATOR_BYTES]) => true,
            (Dtype::U8 | Dtype::U32 | Dtype::U64, [_]) => self.generator,
            _ => false,
        };
        self.slots
            || self.masters
            || value.layout().and_then(|layout| marks.get(layout)) == Some(&Mark::TrainingState)
            || (self.bookkeeping && SLOTS.contains(&last_segment(key)))
            || value.layout().is_some_and(is_generator_state)
            || (self.generator && matches!(value, Value::Opaque(Opaque::Shard)))
            || (is_scalar(value, marks) && (self.bookkeeping || is_score_key(key)))
    }
}

/// For each tensor and opaque entry under `root` in file order, whether it is training state.
pub(super) fn training_state(root: &Group, marks: &Marks) -> Vec<bool> {
    fn visit(group: &Group, within: Within, marks: &Marks, found: &mut Vec<bool>) {
        for (key, value) in group.entries.iter().filter(|(_, value)| value.tensors() > 0) {
            let within = within.enter(group, key, value);
            match value.group() {
                Some(inner) => visit(inner, within, marks, found),
                None => found.push(within.makes_state(key, value, marks)),
            }
        }
    }
    let mut found = Vec::new();
    visit(root, Within { slots: is_paddle_optimizer(root), ..Within::default() }, marks, &mut found);
    found
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keys_are_matched_by_whole_words() {
        for key in ["optG_optim", "OPTIM_g", "lr_scheduler", "gradScaler", "rng_states", "optimizer1", "opt"] {
            assert!(is_training_key(key), "{key}");
        }
        for key in ["upscaler", "optimal_policy", "optimus", "cornGrader", "opt_125m", "sampler"] {
            assert!(!is_training_key(key), "{key}");
        }
        assert_eq!(["best_prec1", "lossG", "F1"].map(is_score_key), [true; 3]);
        assert_eq!(["loss_weight", "log_alpha", "t", "0"].map(is_score_key), [false; 4]);
    }
}
