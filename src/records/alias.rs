//! The moves of an alias, and its gate.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{Goal, Label, Time};

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum Cause {
    Publish,
    Move,
    Rollback,
    Delete,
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

/// The version has this metric, and it is no worse than that of the alias's version by more than `margin`.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct MetricCheck {
    pub name: Label,
    /// Negative to demand an improvement.
    #[serde(default)]
    pub margin: f64,
    /// Default: the model's goal for this metric.
    pub goal: Option<Goal>,
}

/// A check of a gate that a version did not pass.
#[derive(Debug, Clone, Serialize, ToSchema)]
pub struct FailedCheck {
    /// `finite`, `same_shapes`, or `metric.` and a name.
    pub check: String,
    pub detail: String,
}
