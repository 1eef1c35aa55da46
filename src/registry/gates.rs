//! Gates: the checks that a version must pass to take an alias. They use statistics, and read no tensor.

use std::collections::BTreeMap;

use serde_json::json;

use super::Registry;
use crate::catalog::Conn;
use crate::error::{Error, Result};
use crate::manifest::Manifest;
use crate::records::{
    AliasName, FailedCheck, Gate, Goal, Label, MetricCheck, ModelId, ModelName, Reference, VersionRef, goal_of, quoted,
};
use crate::tensor::Real;

pub(super) struct Candidate<'a> {
    pub manifest: &'a Manifest,
    /// Tensors that a cast still to come will give infinities.
    pub made_infinite: &'a [String],
    pub metrics: &'a BTreeMap<String, Real>,
    /// Goals that the model will adopt with it.
    pub goals: &'a BTreeMap<Label, Goal>,
}

impl Registry {
    /// Refuses a candidate that fails the alias's gate, unless there is a reason to override it.
    /// Returns whether that reason was needed.
    pub(super) async fn pass_gate(
        &self,
        conn: &mut Conn,
        (id, model): (ModelId, &ModelName),
        alias: &AliasName,
        candidate: &Candidate<'_>,
        reason: Option<&str>,
    ) -> Result<bool> {
        let Some(gate) = conn.gate(id, alias).await? else { return Ok(false) };
        let holder = conn.version(&VersionRef::new(model, Reference::Alias(alias.clone()))).await?;
        let mut checks = Vec::new();
        let mut fail = |check: &str, detail: Option<String>| {
            checks.extend(detail.map(|detail| FailedCheck { check: check.into(), detail }))
        };
        if gate.finite {
            fail("finite", non_finite(candidate));
        }
        if let Some(holder) = holder.as_ref().filter(|_| gate.same_shapes) {
            fail(
                "same_shapes",
                shape_changes(&*self.manifest_on(conn, holder.keys.weights).await?, candidate.manifest),
            );
        }
        let goals = conn.settings(id).await?.goals;
        for check in &gate.metrics {
            let stated = goals.get(&check.name).or(candidate.goals.get(&check.name));
            let goal = check.goal.or(stated.copied()).unwrap_or_else(|| goal_of(check.name.as_str()));
            let held = holder.as_ref().and_then(|holder| holder.metrics.get(check.name.as_str()));
            fail(
                &format!("metric.{}", check.name),
                regression(check, goal, candidate.metrics.get(check.name.as_str()), held),
            );
        }
        if checks.is_empty() || reason.is_some() {
            Ok(!checks.is_empty())
        } else {
            Err(Error::Gate { alias: alias.clone(), checks })
        }
    }

    pub async fn gate(&self, model: &ModelName, alias: &AliasName) -> Result<Gate> {
        let id = self.model_id(model).await?;
        self.catalog.read().await?.gate(id, alias).await?.ok_or_else(|| no_gate(alias))
    }

    /// Sets or removes a gate. One may be set before the model's first publish, which it then guards.
    pub async fn set_gate(&self, model: &ModelName, alias: &AliasName, gate: Option<&Gate>, actor: &str) -> Result<()> {
        let mut tx = self.catalog.begin().await?;
        let (id, _) = tx.lock_or_create_model(model).await?;
        if !tx.set_gate(id, alias, gate).await? && gate.is_none() {
            return Err(no_gate(alias));
        }
        tx.audit(
            actor,
            if gate.is_some() { "gate.set" } else { "gate.delete" },
            Some(model),
            json!({"alias": alias, "gate": gate}),
        )
        .await?;
        Ok(tx.commit().await?)
    }
}

fn no_gate(alias: &AliasName) -> Error {
    Error::NotFound { what: "a gate for alias", name: alias.to_string() }
}

fn non_finite(candidate: &Candidate) -> Option<String> {
    let broken = candidate.manifest.non_finite();
    let names = quoted(broken.chain(candidate.made_infinite.iter().map(String::as_str)));
    (!names.is_empty()).then(|| format!("the weights are not finite: there are NaN or infinite values in {names}"))
}

fn shape_changes(holder: &Manifest, candidate: &Manifest) -> Option<String> {
    fn shapes(manifest: &Manifest) -> BTreeMap<&str, Option<&[u64]>> {
        let entries = manifest.weights.entries.iter();
        entries
            .map(|weight| {
                (weight.name.as_str(), manifest.tensor(weight.item).map(|tensor| tensor.view.shape.as_slice()))
            })
            .collect()
    }
    let (old, new) = (shapes(holder), shapes(candidate));
    let changes = [
        ("missing", quoted(old.keys().filter(|name| !new.contains_key(*name)))),
        ("added", quoted(new.keys().filter(|name| !old.contains_key(*name)))),
        ("reshaped", quoted(new.keys().filter(|name| old.get(*name).is_some_and(|shape| *shape != new[*name])))),
    ];
    let changes: Vec<String> =
        changes.iter().filter(|(_, names)| !names.is_empty()).map(|(what, names)| format!("{what} {names}")).collect();
    (!changes.is_empty()).then(|| format!("names and shapes differ from the holder's: {}", changes.join(", ")))
}

fn regression(check: &MetricCheck, goal: Goal, value: Option<&Real>, held: Option<&Real>) -> Option<String> {
    let MetricCheck { name, margin, .. } = check;
    let Some(value) = value.filter(|value| value.0.is_finite()) else {
        return Some(format!("the version has no finite value for metric `{name}`"));
    };
    let held = held.filter(|held| held.0.is_finite())?;
    let worse_by = if goal == Goal::Min { value.0 - held.0 } else { held.0 - value.0 };
    // Decimal values exactly a margin apart pass, although their binary difference may be a little over.
    let rounding = 4.0 * f64::EPSILON * value.0.abs().max(held.0.abs());
    (worse_by > margin + rounding).then(|| {
        format!("metric `{name}` is {} against the holder's {}, beyond the margin of {margin}", value.0, held.0)
    })
}
