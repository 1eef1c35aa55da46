//! Signs that a log holds more than one run, so that a metric's last value may not be the one that was meant.
//! They prove nothing, so the log is stored as it stands.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use crate::records::{Warning, quoted};

#[derive(Default)]
pub(super) struct MixedRunSigns {
    /// By metric and rank.
    steps: HashMap<(Arc<str>, i64), Steps>,
    /// By field.
    texts: BTreeMap<String, Texts>,
}

struct Steps {
    last: i64,
    highest: i64,
    /// False for a log that is sorted newest first.
    have_risen: bool,
}

struct Texts {
    first: String,
    have_changed: bool,
    /// The first came again after another, which a time stamp never does.
    alternate: bool,
}

impl MixedRunSigns {
    pub fn observe_step(&mut self, name: &Arc<str>, rank: i64, step: i64) {
        let first = Steps { last: step, highest: step, have_risen: false };
        let steps = self.steps.entry((name.clone(), rank)).or_insert(first);
        steps.have_risen |= step > steps.last;
        steps.highest = steps.highest.max(step);
        steps.last = step;
    }

    pub fn observe_text(&mut self, field: &str, text: &str) {
        let first = || Texts { first: text.into(), have_changed: false, alternate: false };
        let texts = self.texts.entry(field.into()).or_insert_with(first);
        texts.alternate |= texts.have_changed && texts.first == text;
        texts.have_changed |= texts.first != text;
    }

    pub fn warnings(&self) -> Vec<Warning> {
        let mut warnings = Vec::new();
        let gone_back = self.steps.iter().filter(|(_, steps)| steps.have_risen && steps.last < steps.highest);
        let names: BTreeSet<&str> = gone_back.map(|((name, _), _)| &**name).collect();
        if !names.is_empty() {
            let message = format!(
                "the log ends below the highest step of {}, and `last` is the value at the highest. If the run was resumed from an earlier step, send the log without the rows that it abandoned",
                quoted(names)
            );
            warnings.push(Warning::new("steps_go_back", message));
        }
        let fields = quoted(self.texts.iter().filter(|(_, texts)| texts.alternate).map(|(field, _)| field));
        if !fields.is_empty() {
            let message = format!(
                "rows that differ in {fields} were read as one series; if they are not, give each kind its own column"
            );
            warnings.push(Warning::new("mixed_rows", message));
        }
        warnings
    }
}
