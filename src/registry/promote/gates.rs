//! Gates: the checks that a version must pass to take an alias. They use statistics, and read no tensor.

use std::collections::BTreeMap;

use serde_json::json;

use crate::catalog::Conn;
use crate::manifest::Manifest;
use crate::records::{
    AliasName, FailedCheck, Gate, Goal, Label, MetricCheck, ModelId, ModelName, Reference, Version, VersionRef,
    goal_of, quoted,
};
use crate::registry::{Error, Promote, PromoteError, Result, find_model};
use crate::tensor::Real;

pub struct Candidate<'a> {
    pub manifest: &'a Manifest,
    /// Tensors that a job still to come will give NaNs or infinities.
    pub made_infinite: &'a [String],
    pub metrics: &'a BTreeMap<String, Real>,
    /// Goals that the model will adopt with it.
    pub goals: &'a BTreeMap<Label, Goal>,
}

/// An alias's gate, with what it compares a candidate to.
pub struct GateCheck {
    alias: AliasName,
    gate: Gate,
    /// The version that the alias points to now.
    current: Option<Version>,
    goals: BTreeMap<Label, Goal>,
}

impl GateCheck {
    /// Nothing if the alias has no gate.
    pub async fn load(conn: &mut Conn, id: ModelId, model: &ModelName, alias: &AliasName) -> Result<Option<Self>> {
        let Some(gate) = conn.gate(id, alias).await? else { return Ok(None) };
        let current = conn.version(&VersionRef::new(model, Reference::Alias(alias.clone()))).await?;
        Ok(Some(Self { alias: alias.clone(), gate, current, goals: conn.settings(id).await?.goals }))
    }
}

impl Promote {
    /// Refuses a candidate that fails a gate, unless there is a reason to override it. Returns whether that reason
    /// was needed.
    pub async fn pass_gate(&self, check: &GateCheck, candidate: &Candidate<'_>, reason: Option<&str>) -> Result<bool> {
        let GateCheck { alias, gate, current, goals } = check;
        let mut checks = Vec::new();
        let mut fail = |check: &str, detail: Option<String>| {
            checks.extend(detail.map(|detail| FailedCheck { check: check.into(), detail }))
        };
        if gate.finite {
            fail("finite", non_finite(candidate));
        }
        if let Some(current) = current.as_ref().filter(|_| gate.same_shapes) {
            let manifest = self.chunks.manifest(current.ids.weights).await?;
            fail("same_shapes", shape_changes(&manifest, candidate.manifest));
        }
        for check in &gate.metrics {
            let name = check.name.as_str();
            let stated = goals.get(&check.name).or(candidate.goals.get(&check.name));
            let goal = check.goal.or(stated.copied()).unwrap_or_else(|| goal_of(name));
            let before = current.as_ref().and_then(|current| current.metrics.get(name));
            fail(&format!("metric.{name}"), regression(check, goal, candidate.metrics.get(name), before));
        }
        if checks.is_empty() || reason.is_some() {
            Ok(!checks.is_empty())
        } else {
            Err(PromoteError::Gate { alias: alias.clone(), checks }.into())
        }
    }

    pub async fn gate(&self, model: &ModelName, alias: &AliasName) -> Result<Gate> {
        let mut conn = self.catalog.read().await?;
        let id = find_model(&mut conn, model).await?;
        conn.gate(id, alias).await?.ok_or_else(|| no_gate(alias))
    }

    /// Sets or removes a gate. One may be set before the model's first publish, which it then guards.
    pub async fn set_gate(&self, name: &ModelName, alias: &AliasName, gate: Option<&Gate>, actor: &str) -> Result<()> {
        let mut tx = self.catalog.begin().await?;
        let model = tx.lock_or_create_model(name).await?;
        if !tx.set_gate(model.id, alias, gate).await? && gate.is_none() {
            return Err(no_gate(alias));
        }
        tx.audit(
            actor,
            if gate.is_some() { "gate.set" } else { "gate.delete" },
            Some(name),
            json!({"alias": alias, "gate": gate}),
        )
        .await?;
        Ok(self.chunks.commit(tx, model).await?)
    }
}

fn no_gate(alias: &AliasName) -> Error {
    Error::not_found("a gate for alias", alias)
}

fn non_finite(candidate: &Candidate) -> Option<String> {
    let broken = candidate.manifest.non_finite();
    let names = quoted(broken.chain(candidate.made_infinite.iter().map(String::as_str)));
    (!names.is_empty()).then(|| format!("the weights are not finite: there are NaN or infinite values in {names}"))
}

fn shape_changes(current: &Manifest, candidate: &Manifest) -> Option<String> {
    fn shapes(manifest: &Manifest) -> BTreeMap<&str, Option<&[u64]>> {
        let entries = manifest.weights.entries.iter();
        entries
            .map(|weight| (weight.name.as_str(), manifest.tensor(weight.item).map(|tensor| tensor.layout.shape())))
            .collect()
    }
    let old = shapes(current);
    let new = shapes(candidate);
    let changes = [
        ("missing", quoted(old.keys().filter(|name| !new.contains_key(*name)))),
        ("added", quoted(new.keys().filter(|name| !old.contains_key(*name)))),
        ("reshaped", quoted(new.keys().filter(|name| old.get(*name).is_some_and(|shape| *shape != new[*name])))),
    ];
    let changes: Vec<String> =
        changes.iter().filter(|(_, names)| !names.is_empty()).map(|(what, names)| format!("{what} {names}")).collect();
    (!changes.is_empty()).then(|| format!("names and shapes differ from the holder's: {}", changes.join(", ")))
}

fn regression(check: &MetricCheck, goal: Goal, value: Option<&Real>, before: Option<&Real>) -> Option<String> {
    let MetricCheck { name, margin, .. } = check;
    let Some(value) = value.filter(|value| value.0.is_finite()) else {
        return Some(format!("the version has no finite value for metric `{name}`"));
    };
    let before = before.filter(|before| before.0.is_finite())?;
    let worse_by = if goal == Goal::Min { value.0 - before.0 } else { before.0 - value.0 };
    // Decimal values exactly a margin apart pass, although their binary difference may be a little over.
    let rounding = 4.0 * f64::EPSILON * value.0.abs().max(before.0.abs());
    (worse_by > margin + rounding).then(|| {
        format!("metric `{name}` is {} against the holder's {}, beyond the margin of {margin}", value.0, before.0)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn passes(goal: Goal, margin: f64, value: f64, before: f64) -> bool {
        let check = MetricCheck { name: "m".parse().unwrap(), margin, goal: None };
        regression(&check, goal, Some(&Real(value)), Some(&Real(before))).is_none()
    }

    #[test]
    fn a_value_exactly_a_margin_worse_passes() {
        assert!(passes(Goal::Max, 0.005, 0.755, 0.76) && !passes(Goal::Max, 0.005, 0.7549, 0.76));
        assert!(passes(Goal::Min, 0.1, 0.4, 0.3) && !passes(Goal::Min, -0.1, 0.25, 0.3));
    }

    #[test]
    fn only_the_candidate_must_be_finite() {
        assert!(!passes(Goal::Max, 0.0, f64::INFINITY, 0.5));
        assert!(passes(Goal::Max, 0.0, 0.1, f64::NAN));
    }
}
