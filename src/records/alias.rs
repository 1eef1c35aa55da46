//! The moves of an alias, and its gate.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{AliasName, Goal, Label, Time, VersionRef};

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum Cause {
    Publish,
    Move,
    Rollback,
    Delete,
}

impl Cause {
    pub fn name(self) -> String {
        format!("{self:?}").to_lowercase()
    }
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct AliasMove {
    pub id: i64,
    /// The version that held the alias before, if any.
    pub from: Option<i64>,
    /// The version that took it; null when it was deleted.
    pub to: Option<i64>,
    pub cause: Cause,
    /// The name of the token that asked, or `anonymous`.
    pub actor: String,
    /// Set when the move failed its gate and was made anyway: the reason given.
    #[serde(rename = "override")]
    pub override_reason: Option<String>,
    pub at: Time,
}

/// Who asks for a move, and when in the model's order of requests.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Mover {
    pub actor: String,
    pub ticket: i64,
    pub override_reason: Option<String>,
}

/// The checks that a version must pass to take an alias.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Gate {
    /// No weight is NaN or infinite.
    #[serde(default)]
    pub finite: bool,
    /// Tensor names and shapes equal those of the alias's version.
    #[serde(default)]
    pub same_shapes: bool,
    #[serde(default)]
    pub metrics: Vec<MetricCheck>,
}

impl Gate {
    /// Refuses one that is of no use, and fills in the default margins.
    pub fn completed(mut self) -> Result<Self, String> {
        if !self.finite && !self.same_shapes && self.metrics.is_empty() {
            return Err("this gate checks nothing; set `finite`, `same_shapes` or `metrics`".into());
        }
        for check in &mut self.metrics {
            match (check.min, check.max) {
                (None, None) => check.margin = check.margin.or(Some(0.0)),
                (Some(min), Some(max)) if min > max => {
                    return Err(format!("no value of `{}` is at least {min} and at most {max}", check.name));
                }
                _ => {}
            }
        }
        Ok(self)
    }

    /// What each check asks of a version, in words.
    pub fn demands(&self) -> Vec<String> {
        let mut demands = Vec::new();
        demands.extend(self.finite.then(|| "no weight is NaN or infinite".into()));
        demands.extend(self.same_shapes.then(|| "names and shapes are those of the current version".into()));
        for MetricCheck { name, margin, min, max, .. } in &self.metrics {
            demands.extend(min.map(|min| format!("metric `{name}` is at least {min}")));
            demands.extend(max.map(|max| format!("metric `{name}` is at most {max}")));
            demands.extend(margin.map(|margin| match margin {
                0.0 => format!("metric `{name}` is no worse than the current version's"),
                ..0.0 => format!("metric `{name}` is better than the current version's by {} or more", -margin),
                _ => format!("metric `{name}` is at most {margin} worse than the current version's"),
            }));
        }
        demands
    }
}

/// The version has a finite value of this metric, within each limit that is given.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct MetricCheck {
    pub name: Label,
    /// How much worse than that of the alias's version it may be; negative to demand an improvement. Default: 0, unless
    /// there is a `min` or a `max`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub margin: Option<f64>,
    /// For `margin`. Default: the model's goal for this metric.
    pub goal: Option<Goal>,
    /// The lowest value that passes.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub min: Option<f64>,
    /// The highest value that passes.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max: Option<f64>,
}

/// What an alias's gate says of a version.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Verdict {
    pub alias: AliasName,
    #[schema(value_type = String, example = "resnet@3")]
    pub version: VersionRef,
    /// The version that the alias points to, with which it was compared.
    pub current: Option<i64>,
    /// Null if the alias has none. Every version then passes.
    pub gate: Option<Gate>,
    pub passes: bool,
    /// Each check that failed.
    pub checks: Vec<FailedCheck>,
}

/// A check of a gate that a version did not pass.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct FailedCheck {
    /// `finite`, `same_shapes`, or `metric.` and a name.
    pub check: String,
    pub detail: String,
}

impl FailedCheck {
    pub fn is_of_a_metric(&self) -> bool {
        self.check.starts_with("metric.")
    }
}
