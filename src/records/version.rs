//! A version, and the conditions by which versions are found.

use std::collections::BTreeMap;
use std::ops::Not;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{Digest, HolderId, Job, Label, ModelId, ModelName, Summary, Time, VersionId, VersionRef};
use crate::tensor::Real;

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum Status {
    Ready,
    /// Its cast or derivation has not finished.
    Converting,
    /// That failed or was cancelled. An uploaded original is kept.
    Failed,
}

impl Status {
    pub fn name(self) -> &'static str {
        match self {
            Self::Ready => "ready",
            Self::Converting => "converting",
            Self::Failed => "failed",
        }
    }
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
#[schema(example = json!({
    "model": "resnet", "version": 3, "status": "ready", "created_at": "2026-01-15T09:30:00.000Z", "format": "torch-zip",
    "files": [{"name": "epoch_12.pt", "size": 93_000_000, "sha256": "5f".repeat(32)}], "original_kept": true,
    "weights": {"key": "state_dict", "tensors": 122, "parameters": 11_689_512, "dtypes": {"I64": 20, "F16": 102}, "digest": "c4".repeat(32)},
    "normalization": {"stripped": {"module": 122}, "ties": [],
        "cast": {"dtype": "F16", "target": "fp16", "keep": [], "overflow": "error", "device": "cpu", "job": 7}},
    "provenance": {"framework": null, "devices": ["cuda:0"], "values": {"epoch": 12, "global_step": 6000},
        "groups": [{"key": "optimizer", "tensors": 62, "parameters": 11_689_512}], "globals": [], "unsafe_to_load": false, "loss_scalers": {}},
    "warnings": [], "step": 6000, "description": null, "metrics": {"top1": 0.76}, "tags": {"team": "vision"},
    "aliases": ["staging"], "parent": "resnet@2", "stored_bytes": 97_000_000
}))]
pub struct Version {
    pub model: ModelName,
    /// 0 in a dry run.
    pub version: i64,
    pub status: Status,
    pub created_at: Time,
    #[serde(flatten)]
    pub summary: Summary,
    pub step: Option<i64>,
    pub description: Option<String>,
    pub metrics: BTreeMap<String, Real>,
    pub tags: BTreeMap<String, String>,
    pub aliases: Vec<String>,
    #[schema(example = "resnet@2")]
    pub parent: Option<String>,
    /// What it takes in the store beyond older versions, after deduplication and compression.
    pub stored_bytes: u64,
    /// Present if an admin has locked it against deletion and edits.
    #[serde(default, skip_serializing_if = "Not::not")]
    pub locked: bool,
    /// Present if it has been deleted, and can still be restored.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub deleted_at: Option<Time>,
    /// In the answer to a publish that did not wait: the job that makes its weights.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub job: Option<Job>,
    #[serde(skip)]
    pub ids: VersionIds,
}

#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct VersionIds {
    pub version: VersionId,
    pub model: ModelId,
    /// What was uploaded.
    pub source: HolderId,
    /// What a plain download gives: the same, unless the version was cast.
    pub weights: HolderId,
}

impl Version {
    pub fn at(&self) -> VersionRef {
        self.model.at(self.version)
    }

    pub fn parent(&self) -> Option<VersionRef> {
        self.parent.as_ref()?.parse().ok()
    }
}

/// Conditions on versions; all must hold.
#[derive(Debug, Default, PartialEq)]
pub struct Filter {
    pub tags: Vec<(Label, String)>,
    pub at_least: Vec<(Label, Real)>,
    pub at_most: Vec<(Label, Real)>,
    pub status: Option<Status>,
    /// Of the weights.
    pub digest: Option<Digest>,
    /// This and the next go by number.
    pub parent: Option<VersionRef>,
    /// One of those that it was derived from.
    pub source: Option<VersionRef>,
    /// Those that can be restored, in place of the others.
    pub deleted: bool,
}
