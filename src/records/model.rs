//! A model and its settings.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{Goal, Label, ModelName, Time, Warning, goal_of};

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct Model {
    pub name: ModelName,
    pub created_at: Time,
    /// When its newest version was published.
    pub updated_at: Time,
    pub versions: u64,
    /// The highest version that is ready.
    pub latest: Option<i64>,
    pub aliases: BTreeMap<String, i64>,
    /// The size of its versions as uploaded.
    pub logical_bytes: u64,
    /// What they take in the store. What they share with an older version of another model counts there.
    pub stored_bytes: u64,
    #[serde(flatten)]
    pub settings: ModelSettings,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, ToSchema)]
#[serde(default)]
pub struct ModelSettings {
    pub description: Option<String>,
    /// Goals that replace the guess from a metric's name.
    #[schema(value_type = BTreeMap<String, Goal>)]
    pub goals: BTreeMap<Label, Goal>,
    pub retention: Option<Retention>,
}

impl ModelSettings {
    /// The goal that is set for a metric, or else the one that its name suggests.
    pub fn goal(&self, metric: &str) -> Goal {
        let set = self.goals.iter().find(|(name, _)| name.as_str() == metric);
        set.map_or_else(|| goal_of(metric), |(_, goal)| *goal)
    }
}

/// Which versions a collection keeps. Aliased and locked ones, the latest, and those with a running job always stay.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Retention {
    /// Keep this many of the newest.
    #[serde(default)]
    pub keep_last: u32,
    /// Keep this many of the best by `metric`.
    #[serde(default)]
    pub keep_best: u32,
    pub metric: Option<Label>,
    /// Also keep this many of the versions that each alias had before, so that it can be rolled back.
    #[serde(default, skip_serializing_if = "is_zero")]
    pub keep_previous: u32,
}

fn is_zero(count: &u32) -> bool {
    *count == 0
}

impl Retention {
    pub fn check(&self) -> Result<(), String> {
        match (self.keep_last > 0 || self.keep_best > 0) && (self.keep_best > 0) == self.metric.is_some() {
            true => Ok(()),
            false => {
                Err("`retention` needs `keep_last`, or `keep_best` with its `metric`, or both; each counts from 1"
                    .into())
            }
        }
    }
}

/// What would be deleted.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Deletion {
    #[schema(example = json!(["resnet@2"]))]
    pub versions: Vec<String>,
    /// The stored size of the chunks that nothing else needs. They go once the grace period is over.
    pub freed_bytes: u64,
    pub warnings: Vec<Warning>,
}

#[derive(Debug, Serialize, ToSchema)]
pub struct Totals {
    pub models: i64,
    pub versions: i64,
    /// The size of all versions as uploaded.
    pub logical_bytes: i64,
    /// The size of all packs, without the trash.
    pub stored_bytes: i64,
    /// Collected packs that wait out their grace period.
    pub trash_bytes: i64,
    pub packs: i64,
    pub chunks: i64,
    pub damaged_chunks: i64,
    pub active_jobs: i64,
    /// Changes, manifests and indexes that the bucket still lacks. At 0, `statehouse recover` can bring back everything.
    pub unrecorded: i64,
    /// Whether the database is older than the bucket, and so needs `statehouse recover`.
    pub database_behind: bool,
}
