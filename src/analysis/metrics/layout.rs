//! What only the whole of a log shows: that its steps start again each epoch, or that it has one name for a metric
//! in training and in validation. Read as it stands, such a log would end on the wrong value.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use crate::records::{Warning, quoted};

/// Where in a run a row was logged.
#[derive(Clone, Default)]
pub(super) struct Place {
    pub step: Option<i64>,
    pub epoch: Option<i64>,
    pub rank: i64,
    /// Such as `train` or `val`.
    pub phase: Option<&'static str>,
}

#[derive(PartialEq, Eq, Hash)]
struct Series {
    name: Arc<str>,
    rank: i64,
    phase: Option<&'static str>,
}

#[derive(Default)]
pub(super) struct Layout {
    /// The newest epoch and step of each series.
    newest: HashMap<Series, (i64, i64)>,
    restarts: bool,
    counts_epochs_from_zero: bool,
    counts_steps_from_zero: bool,
    highest_step: i64,
    first_phases: HashMap<Arc<str>, &'static str>,
    in_several_phases: BTreeSet<Arc<str>>,
}

impl Layout {
    pub fn observe(&mut self, name: &Arc<str>, place: &Place) {
        if name.eq_ignore_ascii_case("epoch") {
            return;
        }
        if let Some((epoch, step)) = place.epoch.zip(place.step) {
            let series = Series { name: name.clone(), rank: place.rank, phase: place.phase };
            let before = self.newest.insert(series, (epoch, step));
            self.restarts |= before.is_some_and(|(last_epoch, last_step)| epoch > last_epoch && step <= last_step);
            self.counts_epochs_from_zero |= epoch == 0;
            self.counts_steps_from_zero |= step == 0;
            self.highest_step = self.highest_step.max(step);
        }
        if let Some(phase) = place.phase
            && *self.first_phases.entry(name.clone()).or_insert(phase) != phase
        {
            self.in_several_phases.insert(name.clone());
        }
    }

    fn epoch_length(&self) -> i64 {
        self.highest_step + i64::from(self.counts_steps_from_zero)
    }

    /// A row's step, counted through the whole run.
    pub fn step(&self, place: &Place) -> Option<i64> {
        let epochs_before =
            place.epoch.filter(|_| self.restarts).map(|it| it - i64::from(!self.counts_epochs_from_zero));
        Some(place.step?.saturating_add(epochs_before.unwrap_or(0).saturating_mul(self.epoch_length())))
    }

    /// A metric's name outside training, if it needs one of its own.
    pub fn name(&self, name: &str, place: &Place) -> Option<String> {
        let phase = place.phase.filter(|phase| !phase.starts_with("train"))?;
        self.in_several_phases.contains(name).then(|| format!("{phase}_{name}"))
    }

    /// What a reading by this layout changes.
    pub fn warnings(&self) -> Vec<Warning> {
        let steps = format!(
            "the log's `step` or `iter` starts again each epoch, so steps were counted on, at {} to an epoch",
            self.epoch_length()
        );
        let names = format!(
            "the log has {} in several phases; outside training, the phase starts the name, as in `val_loss`",
            quoted(&self.in_several_phases)
        );
        let steps = self.restarts.then(|| Warning::new("steps_restart", steps));
        let names = (!self.in_several_phases.is_empty()).then(|| Warning::new("several_phases", names));
        steps.into_iter().chain(names).collect()
    }
}
