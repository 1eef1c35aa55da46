//! Reads metric records from a request: records proper, or a training log with a field per metric.
//! `json_log` and `csv_log` only cut their text into rows; what a row means is decided here, once.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use indexmap::IndexMap;

use super::layout::{Layout, Place};
use super::mixed_runs::MixedRunSigns;
use super::{csv_log, json_log};
use crate::formats::Foreign;
use crate::records::{Label, Record, Warning, quoted};
use crate::tensor::Real;

const MAX_RECORDS: usize = 2_000_000;
const MAX_NAMES: usize = 10_000;
pub(super) const STEP_FIELDS: [&str; 7] =
    ["step", "global_step", "trainer/global_step", "train/global_step", "_step", "iteration", "iter"];
/// What other tools call a record's `name`.
const NAME_FIELDS: [&str; 3] = ["tag", "key", "metric"];
const PHASES: [&str; 9] = ["train", "training", "val", "valid", "validation", "eval", "dev", "test", "testing"];

#[derive(Debug, thiserror::Error)]
#[error("line {line}: {reason}; nothing was stored")]
pub struct LogError {
    pub line: u64,
    pub reason: String,
}

pub(super) enum Cell {
    Number(f64),
    Text(String),
    /// It says that there is no value.
    Missing,
}

/// How people, spreadsheets and data frames write that there is no value.
pub(super) fn is_missing(text: &str) -> bool {
    let spellings = ["n/a", "#n/a", "na", "n.a.", "<na>", "none", "null", "-", "--", "–", "—"];
    spellings.iter().any(|spelling| text.eq_ignore_ascii_case(spelling))
}

/// A row's fields that are not empty.
pub(super) type Row = Vec<(String, Cell)>;

type Key = (Arc<str>, Result<(i64, i64), usize>);

#[derive(Default)]
pub struct Log {
    /// By name, step and rank, or by position without a step. A later record replaces an earlier one.
    records: IndexMap<Key, Record>,
    pub names: HashSet<Arc<str>>,
    /// Fields that hold text, such as a time stamp, and so are no metrics; each with its first value.
    pub ignored: BTreeMap<String, String>,
    /// How many values a different, later one with the same name, step and rank replaced.
    pub replaced: usize,
    pub warnings: Vec<Warning>,
    /// What an earlier reading of this log found. This one counts steps and names metrics by it.
    known: Layout,
    /// What this reading finds.
    found: Layout,
    mixed_runs: MixedRunSigns,
    by_epoch: bool,
    used_epoch: bool,
    repeats: bool,
}

impl Log {
    pub fn parse(bytes: &[u8]) -> Result<Self, LogError> {
        if let Some(foreign) = Foreign::of(&bytes[..bytes.len().min(4096)]).filter(|it| !it.holds_weights) {
            return Err(LogError { line: 1, reason: format!("this is {}; {}", foreign.what, foreign.remedy) });
        }
        let text = str::from_utf8(bytes).map_err(|error| LogError {
            line: 1 + bytes[..error.valid_up_to()].iter().filter(|&&byte| byte == b'\n').count() as u64,
            reason: "the log is not UTF-8 text; save it as UTF-8".into(),
        })?;
        let text = text.trim_start_matches('\u{feff}');
        let read = |by_epoch, known: Layout| {
            let mut log = Self { by_epoch, warnings: known.warnings(), known, ..Self::default() };
            let visit = |row| log.add(row);
            let outcome = match is_json(text) {
                true => json_log::rows(text, visit).map(|()| None),
                false => csv_log::rows(text, visit),
            };
            (log, outcome)
        };
        // Epochs stand in for steps only if all are whole and none repeats. Otherwise `epoch` is a metric like any other.
        let (mut log, mut outcome) = read(true, Layout::default());
        if outcome.is_ok() && !log.found.warnings().is_empty() {
            (log, outcome) = read(true, log.found);
        }
        if log.used_epoch && (outcome.is_err() || log.repeats) {
            (log, outcome) = read(false, log.known);
        }
        log.warnings.extend(outcome?);
        log.warnings.extend(log.mixed_runs.warnings());
        if log.replaced > 0 && !log.ignored.is_empty() {
            let message = format!(
                "later rows replaced {} values of the same step. If {} tells such rows apart, give each kind its own column",
                log.replaced,
                quoted(log.ignored.keys())
            );
            log.warnings.push(Warning::new("values_replaced", message));
        }
        match log.records.is_empty() {
            true => Err(LogError { line: 1, reason: "no metric was found; send records with a `name` and a `value`, or a log with a numeric column per metric".into() }),
            false => Ok(log),
        }
    }

    pub fn into_records(self) -> Vec<Record> {
        self.records.into_values().collect()
    }

    fn add(&mut self, mut row: Row) -> Result<(), String> {
        let position = |row: &Row, name: &str| row.iter().position(|(field, _)| field.eq_ignore_ascii_case(name));
        let take = |row: &mut Row, name: &str| position(row, name).map(|index| row.remove(index));
        if position(&row, "value").is_some()
            && position(&row, "name").is_none()
            && let Some(index) = NAME_FIELDS.iter().find_map(|name| position(&row, name))
            && matches!(row[index].1, Cell::Text(_))
        {
            row[index].0 = "name".into();
        }
        let is_valueless =
            |(field, cell): &(String, Cell)| matches!(cell, Cell::Missing) && field.eq_ignore_ascii_case("value");
        if row.iter().any(is_valueless) && position(&row, "name").is_some() {
            return Ok(());
        }
        row.retain(|(_, cell)| !matches!(cell, Cell::Missing));
        let mut step = STEP_FIELDS.into_iter().find_map(|name| take(&mut row, name)).as_ref().map(whole).transpose()?;
        if self.by_epoch
            && step.is_none()
            && let Some(epoch) = take(&mut row, "epoch")
        {
            self.used_epoch = true;
            step = Some(whole(&epoch)?);
        }
        let rank = take(&mut row, "rank").as_ref().map(whole).transpose()?.unwrap_or(0);
        let epoch = position(&row, "epoch").and_then(|index| whole(&row[index]).ok());
        let phase = row.iter().find_map(|(field, cell)| match cell {
            Cell::Text(text) if !field.eq_ignore_ascii_case("name") => phase_named(text),
            _ => None,
        });
        let place = Place { step, epoch, rank, phase };
        let is_record = position(&row, "name").is_some()
            && (position(&row, "value").is_some()
                || row.iter().all(|(field, cell)| matches!(cell, Cell::Text(_)) || field == "count"));
        if !is_record {
            if position(&row, "value").is_some()
                && row.iter().all(|(field, _)| ["value", "count"].contains(&field.to_lowercase().as_str()))
            {
                return Err("the record has no `name`".into());
            }
            for (name, cell) in row {
                match cell {
                    Cell::Number(_) if let Some(text) = self.ignored.get(&name) => {
                        return Err(format!("`{name}` is a number here, but {text:?} on an earlier line"));
                    }
                    Cell::Number(value) => self.push(&name, value, 1.0, &place)?,
                    Cell::Missing => {}
                    Cell::Text(text) if self.names.contains(name.as_str()) || looks_numeric(&text) => {
                        return Err(not_a_number(&name, &text));
                    }
                    Cell::Text(text) => self.ignore(name, &text),
                }
            }
            return Ok(());
        }
        let Some((_, Cell::Text(name))) = take(&mut row, "name") else {
            return Err("the record's `name` is not text".into());
        };
        let value = number(&take(&mut row, "value").ok_or_else(|| format!("the record `{name}` has no `value`"))?)?;
        let count = take(&mut row, "count").as_ref().map(number).transpose()?.unwrap_or(1.0);
        if !(count > 0.0 && count <= 1e18) {
            return Err(format!("`count` is {count}, and must be a positive number of at most 1e18"));
        }
        for (field, cell) in row {
            match cell {
                _ if field.to_lowercase().contains("time") || field.eq_ignore_ascii_case("epoch") => {}
                Cell::Text(text) => self.ignore(field, &text),
                _ => {
                    return Err(format!(
                        "a record has no field `{field}`, only `name`, `value`, `count`, `step` and `rank`"
                    ));
                }
            }
        }
        self.push(&name, value, count, &place)
    }

    fn ignore(&mut self, field: String, text: &str) {
        if self.ignored.len() < MAX_NAMES {
            if phase_named(text).is_none() {
                self.mixed_runs.observe_text(&field, text);
            }
            self.ignored.entry(field).or_insert_with(|| format!("{text:.60}"));
        }
    }

    fn push(&mut self, name: &str, value: f64, count: f64, place: &Place) -> Result<(), String> {
        let renamed = self.known.name(name, place);
        let name = renamed.as_deref().unwrap_or(name);
        let step = self.known.step(place);
        let rank = place.rank;
        let name = match self.names.get(name) {
            Some(known) => known.clone(),
            None => name.parse::<Label>()?.as_str().into(),
        };
        self.names.insert(name.clone());
        self.found.observe(&name, place);
        if let Some(step) = step.filter(|_| !name.eq_ignore_ascii_case("epoch")) {
            self.mixed_runs.observe_step(&name, rank, step);
        }
        let key = (name.clone(), step.map(|step| (step, rank)).ok_or(self.records.len()));
        let earlier = self.records.insert(key, Record { name, value: Real(value), count, step, rank });
        self.repeats |= earlier.is_some();
        self.replaced += usize::from(earlier.is_some_and(|earlier| earlier.value.0.to_bits() != value.to_bits()));
        match self.records.len() <= MAX_RECORDS && self.names.len() <= MAX_NAMES {
            true => Ok(()),
            false => Err(format!("the log is over the limit of {MAX_RECORDS} values, or of {MAX_NAMES} metrics")),
        }
    }
}

fn phase_named(text: &str) -> Option<&'static str> {
    PHASES.into_iter().find(|phase| text.eq_ignore_ascii_case(phase))
}

/// A table's title may start with a bracket too, as `[run 7]` does.
fn is_json(text: &str) -> bool {
    let text = text.trim_start();
    let is_title = |rest: &str| rest.trim_start().starts_with(char::is_alphabetic);
    text.starts_with('{') || text.strip_prefix('[').is_some_and(|rest| !is_title(rest))
}

/// Text such as `12%`, `1,234.5` or `tensor(0.5)` was meant as a number. A date or a time was not.
fn looks_numeric(text: &str) -> bool {
    let is_time = text.contains(':')
        || text.matches(['-', '/', '.']).count() >= 2
            && text.len() <= 10
            && !text.contains([',', '%', 'e'])
            && !text.starts_with('-');
    let rest = text.trim_start_matches("tensor").trim_start_matches(|c: char| !c.is_alphanumeric());
    rest.starts_with(|c: char| c.is_ascii_digit())
        && !is_time
        && !(text.len() >= 7 && text.chars().all(|c| c.is_ascii_hexdigit()))
}

fn not_a_number(name: &str, text: &str) -> String {
    format!("`{name}` is {:?}, which is not a number", format!("{text:.60}"))
}

fn number((name, cell): &(String, Cell)) -> Result<f64, String> {
    match cell {
        Cell::Number(number) => Ok(*number),
        Cell::Text(text) => Err(not_a_number(name, text)),
        Cell::Missing => Err(format!("`{name}` has no value")),
    }
}

fn whole(field: &(String, Cell)) -> Result<i64, String> {
    let number = number(field)?;
    if number.fract() == 0.0 && number.abs() < 9e15 {
        Ok(number as i64)
    } else {
        Err(format!("`{}` is {number}, which is not a whole number", field.0))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each record as `name@step=value`, with `-` for no step.
    fn records(text: &str) -> Vec<String> {
        let spelled = |record: Record| {
            let step = record.step.map_or("-".into(), |step| step.to_string());
            format!("{}@{step}={}", record.name, record.value)
        };
        Log::parse(text.as_bytes()).unwrap().into_records().into_iter().map(spelled).collect()
    }

    fn warnings(text: &str) -> Vec<String> {
        Log::parse(text.as_bytes()).unwrap().warnings.into_iter().map(|warning| warning.code).collect()
    }

    #[test]
    fn a_table_json_lines_and_records_say_the_same() {
        let logs = [
            "step,loss\n1,0.5\n2,0.25\n",
            "step;loss\n1;0,5\n2;0,25\n",
            "{\"step\": 1, \"loss\": 0.5}\n{\"step\": 2, \"loss\": 0.25}\n",
            r#"{"log_history": [{"step": 1, "loss": 0.5}, {"step": 2, "loss": 0.25}], "max_steps": 2}"#,
            r#"[{"name": "loss", "step": 1, "value": 0.5}, {"name": "loss", "step": 2, "value": 0.25}]"#,
        ];
        for log in logs {
            assert_eq!(records(log), ["loss@1=0.5", "loss@2=0.25"], "{log}");
        }
    }

    #[test]
    fn a_missing_value_is_skipped_but_nan_is_kept() {
        assert_eq!(records("step,loss\n1,n/a\n2,\n3,NaN\n"), ["loss@3=NaN"]);
    }

    #[test]
    fn a_later_row_replaces_one_of_the_same_step_and_rank() {
        assert_eq!(records("step,rank,loss\n1,0,5\n1,1,6\n1,0,7\n"), ["loss@1=7", "loss@1=6"]);
    }

    #[test]
    fn epochs_stand_in_for_steps_only_if_none_repeats() {
        assert_eq!(records("epoch,loss\n1,5\n2,4\n"), ["loss@1=5", "loss@2=4"]);
        assert_eq!(records("epoch,loss\n1,5\n1,4\n"), ["epoch@-=1", "loss@-=5", "epoch@-=1", "loss@-=4"]);
    }

    #[test]
    fn steps_that_start_again_each_epoch_are_counted_on() {
        let log = "epoch,step,loss\n0,0,9\n0,1,8\n1,0,7\n1,1,6\n";
        let mut losses = records(log);
        losses.retain(|record| record.starts_with("loss"));
        assert_eq!(losses, ["loss@0=9", "loss@1=8", "loss@2=7", "loss@3=6"]);
        assert_eq!(warnings(log), ["steps_restart"]);
    }

    #[test]
    fn a_name_in_several_phases_is_prefixed_outside_training() {
        let log = "step,phase,loss\n1,train,5\n1,val,6\n";
        assert_eq!(records(log), ["loss@1=5", "val_loss@1=6"]);
        assert_eq!(warnings(log), ["several_phases"]);
    }

    #[test]
    fn steps_that_go_back_are_a_warning_unless_the_log_is_newest_first() {
        assert_eq!(warnings("step,loss\n1,5\n3,4\n2,3\n"), ["steps_go_back"]);
        assert!(warnings("step,loss\n3,5\n2,4\n1,3\n").is_empty());
    }

    #[test]
    fn text_that_was_meant_as_a_number_is_refused_with_its_line() {
        let error = Log::parse(b"step,accuracy\n1,0.5\n2,75%\n").err().unwrap();
        assert_eq!(error.line, 3);
        assert_eq!(error.reason, r#"`accuracy` is "75%", which is not a number"#);
    }
}
