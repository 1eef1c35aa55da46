//! Gates: the checks that a version must pass to take an alias. They use statistics, and read no tensor.

use std::collections::BTreeMap;

use serde_json::json;

use crate::catalog::Conn;
use crate::manifest::Manifest;
use crate::records::{
    AliasName, FailedCheck, Gate, Goal, Label, MetricCheck, ModelId, ModelName, Reference, Verdict, Version,
    VersionRef, Warning, goal_of, quoted,
};
use crate::registry::export::weights_of;
use crate::registry::{Error, Promote, PromoteError, Result, find_model, find_version, lock};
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

/// Refuses a version that has failed checks, unless there is a reason to override them. Then it gives them back.
pub(super) fn pass(alias: &AliasName, checks: Vec<FailedCheck>, reason: Option<&str>) -> Result<Vec<FailedCheck>> {
    match checks.is_empty() || reason.is_some() {
        true => Ok(checks),
        false => Err(PromoteError::Gate { alias: alias.clone(), checks }.into()),
    }
}

impl Promote {
    /// Refuses a candidate that fails a gate, unless there is a reason to override it.
    pub async fn pass_gate(&self, check: &GateCheck, candidate: &Candidate<'_>, reason: Option<&str>) -> Result<()> {
        pass(&check.alias, self.failed_checks(check, candidate).await?, reason).map(drop)
    }

    pub(super) async fn pass_all_but_metrics(&self, tx: &mut Conn, alias: &AliasName, version: &Version) -> Result<()> {
        let check = GateCheck::load(tx, version.ids.model, &version.model, alias).await?;
        let mut failed = self.checks_failed_by(check.as_ref(), version).await?;
        failed.retain(|check| !check.is_of_a_metric());
        pass(alias, failed, None).map(drop)
    }

    /// What an alias's gate would say of a version, which may be another model's.
    pub async fn verdict(&self, model: &ModelName, alias: &AliasName, at: &VersionRef) -> Result<Verdict> {
        let mut conn = self.catalog.read().await?;
        let id = find_model(&mut conn, model).await?;
        let version = find_version(&mut conn, at).await?;
        let current = conn.alias_target(id, alias).await?;
        let check = GateCheck::load(&mut conn, id, model, alias).await?;
        drop(conn);
        let checks = self.checks_failed_by(check.as_ref(), &version).await?;
        let gate = check.map(|check| check.gate);
        Ok(Verdict { alias: alias.clone(), version: version.at(), current, gate, passes: checks.is_empty(), checks })
    }

    /// A version that is not ready is refused, with or without a gate.
    pub(super) async fn checks_failed_by(
        &self,
        check: Option<&GateCheck>,
        version: &Version,
    ) -> Result<Vec<FailedCheck>> {
        let weights = weights_of(version)?;
        let Some(check) = check else { return Ok(Vec::new()) };
        let manifest = self.chunks.manifest(weights).await?;
        let candidate =
            Candidate { manifest: &manifest, made_infinite: &[], metrics: &version.metrics, goals: &BTreeMap::new() };
        self.failed_checks(check, &candidate).await
    }

    async fn failed_checks(&self, check: &GateCheck, candidate: &Candidate<'_>) -> Result<Vec<FailedCheck>> {
        let GateCheck { gate, current, goals, .. } = check;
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
            fail(&format!("metric.{name}"), metric_fault(check, goal, candidate.metrics.get(name), before));
        }
        Ok(checks)
    }

    pub async fn gate(&self, model: &ModelName, alias: &AliasName) -> Result<Gate> {
        let mut conn = self.catalog.read().await?;
        let id = find_model(&mut conn, model).await?;
        conn.gate(id, alias).await?.ok_or_else(|| no_gate(alias))
    }

    pub async fn gates(&self, model: &ModelName) -> Result<BTreeMap<AliasName, Gate>> {
        let mut conn = self.catalog.read().await?;
        let id = find_model(&mut conn, model).await?;
        Ok(conn.gates(id).await?)
    }

    /// A gate may be set before the model's first publish, which it then guards. So a name that may be mistyped is
    /// warned of, not refused.
    pub async fn set_gate(
        &self,
        name: &ModelName,
        alias: &AliasName,
        gate: &Gate,
        actor: &str,
    ) -> Result<Vec<Warning>> {
        let mut tx = self.catalog.begin().await?;
        let is_new = tx.model_id(name).await?.is_none();
        let model = tx.lock_or_create_model(name).await?;
        let previous = tx.set_gate(model.id, alias, Some(gate)).await?;
        tx.audit(actor, "gate.set", Some(name), json!({"alias": alias, "gate": gate, "previous": previous})).await?;
        let mut warnings = Vec::new();
        if is_new {
            let message =
                format!("there was no model `{name}`, so it has been created, and its gate guards nothing yet");
            warnings.push(Warning::new("model_created", message));
        }
        let kept = gate.demands();
        let dropped = Vec::from_iter(previous.iter().flat_map(Gate::demands).filter(|demand| !kept.contains(demand)));
        if !dropped.is_empty() {
            warnings.push(Warning::new(
                "checks_dropped",
                format!("the gate no longer asks that {}", dropped.join(", or that ")),
            ));
        }
        let known = tx.metric_names(model.id).await?;
        for check in gate.metrics.iter().filter(|_| !known.is_empty()) {
            warnings.extend(Warning::unknown_metric(name, &check.name, &known));
        }
        self.chunks.commit(tx, model).await?;
        Ok(warnings)
    }

    pub async fn delete_gate(&self, name: &ModelName, alias: &AliasName, actor: &str) -> Result<()> {
        let (mut tx, model) = lock(&self.catalog, name).await?;
        let previous = tx.set_gate(model.id, alias, None).await?.ok_or_else(|| no_gate(alias))?;
        tx.audit(actor, "gate.delete", Some(name), json!({"alias": alias, "gate": null, "previous": previous})).await?;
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
    (!changes.is_empty()).then(|| format!("names and shapes differ from the current version's: {}", changes.join(", ")))
}

fn metric_fault(check: &MetricCheck, goal: Goal, value: Option<&Real>, before: Option<&Real>) -> Option<String> {
    let MetricCheck { name, margin, min, max, .. } = check;
    let Some(value) = value.filter(|value| value.0.is_finite()) else {
        return Some(format!("the version has no finite value for metric `{name}`"));
    };
    if let Some(min) = min.filter(|min| value.0 < *min) {
        return Some(format!("metric `{name}` is {}, below the minimum of {min}", value.0));
    } else if let Some(max) = max.filter(|max| value.0 > *max) {
        return Some(format!("metric `{name}` is {}, above the maximum of {max}", value.0));
    }
    let margin = (*margin)?;
    let before = before.filter(|before| before.0.is_finite())?;
    let worse_by = if goal == Goal::Min { value.0 - before.0 } else { before.0 - value.0 };
    // Decimal values exactly a margin apart pass, although their binary difference may be a little over.
    let rounding = 4.0 * f64::EPSILON * value.0.abs().max(before.0.abs());
    (worse_by > margin + rounding).then(|| {
        format!(
            "metric `{name}` is {} against the current version's {}, beyond the margin of {margin}",
            value.0, before.0
        )
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn passes(goal: Goal, margin: f64, value: f64, before: f64) -> bool {
        let check = MetricCheck { name: "m".parse().unwrap(), margin: Some(margin), goal: None, min: None, max: None };
        metric_fault(&check, goal, Some(&Real(value)), Some(&Real(before))).is_none()
    }

    #[test]
    fn a_value_exactly_a_margin_worse_passes() {
        assert!(passes(Goal::Max, 0.005, 0.755, 0.76) && !passes(Goal::Max, 0.005, 0.7549, 0.76));
        assert!(passes(Goal::Min, 0.1, 0.4, 0.3) && !passes(Goal::Min, -0.1, 0.25, 0.3));
    }

    #[test]
    fn limits_are_inclusive_and_alone_compare_with_nothing() {
        let check =
            MetricCheck { name: "m".parse().unwrap(), margin: None, goal: None, min: Some(0.7), max: Some(0.9) };
        let passes = |value| metric_fault(&check, Goal::Max, Some(&Real(value)), Some(&Real(0.85))).is_none();
        assert_eq!([0.69, 0.7, 0.9, 0.91, f64::NAN].map(passes), [false, true, true, false, false]);
    }

    #[test]
    fn only_the_candidate_must_be_finite() {
        assert!(!passes(Goal::Max, 0.0, f64::INFINITY, 0.5));
        assert!(passes(Goal::Max, 0.0, 0.1, f64::NAN));
    }
}
