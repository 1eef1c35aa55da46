//! The summaries of a version's metrics and of a model's.

use std::collections::BTreeMap;

use serde::Serialize;
use utoipa::ToSchema;

use super::MeterSummary;
use crate::analysis::WeightHealth;
use crate::records::{Goal, ModelName, Point, Warning};
use crate::tensor::Real;

#[derive(Debug, Serialize, ToSchema)]
pub struct VersionMetrics {
    pub model: ModelName,
    pub version: i64,
    pub step: Option<i64>,
    /// Each logged metric. One that was only set on the version counts as a single record.
    pub metrics: BTreeMap<String, MeterSummary>,
    /// The version's value for each: the one set on it, else `last`.
    pub values: BTreeMap<String, Real>,
    pub health: WeightHealth,
    /// Present if the metric that was asked for is not there.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    #[schema(required = false)]
    pub warnings: Vec<Warning>,
}

#[derive(Debug, Serialize, ToSchema)]
pub struct ModelMetrics {
    pub model: ModelName,
    pub metrics: BTreeMap<String, Series>,
    /// Present if the metric that was asked for is not there.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    #[schema(required = false)]
    pub warnings: Vec<Warning>,
}

/// One metric over a model's ready versions.
#[derive(Debug, Serialize, ToSchema)]
pub struct Series {
    pub goal: Goal,
    /// The first version to reach the best finite value.
    pub best: Option<Point>,
    pub latest: Point,
    pub series: Vec<Point>,
}
