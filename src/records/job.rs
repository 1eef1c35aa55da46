//! Jobs, and the workers that take them.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{HolderId, JobId, ModelName, Recipe, Report, Time, VersionRef};

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum JobStatus {
    Queued,
    Running,
    Succeeded,
    Failed,
    Cancelled,
}

impl JobStatus {
    pub fn name(self) -> String {
        format!("{self:?}").to_lowercase()
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Purpose {
    /// The cast becomes the version's weights.
    Publish,
    /// The same, and the original is then released.
    Replace,
    /// The cast is stored beside them.
    Conversion,
    /// The version's weights are made from other versions, as its `derived` says.
    Derivation,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct Job {
    #[schema(value_type = i64)]
    pub id: JobId,
    pub model: ModelName,
    pub version: i64,
    pub status: JobStatus,
    pub purpose: Purpose,
    /// For a derivation that was given no `dtype`, that is `source`.
    pub cast: Recipe,
    /// From 0 to 1.
    pub progress: f64,
    /// The most that any of its tasks has had.
    pub attempts: i64,
    /// The worker of the newest attempt.
    pub worker: Option<String>,
    /// Why the newest attempt failed.
    pub error: Option<String>,
    /// Once it has succeeded. Lists leave it out.
    pub report: Option<Report>,
    pub created_at: Time,
    pub finished_at: Option<Time>,
    #[serde(skip)]
    pub source: Option<HolderId>,
}

/// A part of a job, which one worker does at a time.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct TaskId {
    pub job: JobId,
    pub number: i64,
}

impl Job {
    pub fn at(&self) -> VersionRef {
        self.model.at(self.version)
    }
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct Worker {
    pub id: String,
    #[schema(example = "cuda:0")]
    pub device: String,
    #[schema(example = "torch")]
    pub backend: String,
    pub threads: usize,
    /// Whether it runs inside a server.
    pub in_process: bool,
    /// Of Statehouse, and of the libraries that it converts with.
    pub versions: std::collections::BTreeMap<String, String>,
    pub started_at: Time,
}
