//! What is recorded about a version and a cast, as it is stored and as the API shows it.
//! These are stored as JSON: a field may be added with a default, and never renamed or removed.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use utoipa::ToSchema;

use crate::cast::{Kept, Overflow, Recipe, Target};
use crate::tensor::{Digest, Dtype, Opaque, Real, Warning};

/// What reading a checkpoint found.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct Summary {
    #[schema(example = "torch-zip")]
    pub format: String,
    pub files: Vec<FileInfo>,
    /// False when `keep_original=false` has released the checkpoint's own files.
    pub original_kept: bool,
    pub weights: WeightsInfo,
    pub normalization: Normalization,
    pub provenance: Provenance,
    pub warnings: Vec<Warning>,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct FileInfo {
    pub name: String,
    pub size: u64,
    pub sha256: Digest,
}

/// The tensors that a plain download gives.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct WeightsInfo {
    /// Where they are in the checkpoint; null for its root.
    pub key: Option<String>,
    pub tensors: u64,
    /// Elements, counting tied tensors once.
    pub parameters: u64,
    /// How many tensors have each dtype.
    #[schema(value_type = BTreeMap<String, u64>)]
    pub dtypes: BTreeMap<Dtype, u64>,
    /// Covers names, dtypes, shapes and values, whatever the container, order or layout.
    pub digest: Digest,
    /// How many entries of each kind are not dense tensors. Only the original holds those.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    #[schema(value_type = BTreeMap<String, u64>)]
    pub opaque: BTreeMap<Opaque, u64>,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct Normalization {
    /// How many names lost each segment.
    pub stripped: BTreeMap<String, u64>,
    /// Sets of names that are one tensor.
    pub ties: Vec<Vec<String>>,
    pub cast: Option<CastInfo>,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct CastInfo {
    pub dtype: Dtype,
    pub target: Target,
    pub keep: Vec<String>,
    pub overflow: Overflow,
    /// Where it ran; null until it has.
    pub device: Option<String>,
    /// The job, whose report says what the cast lost.
    pub job: Option<i64>,
}

impl CastInfo {
    pub fn recipe(&self) -> Recipe {
        Recipe::new(self.target, self.keep.clone(), self.overflow)
    }
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct Provenance {
    /// The framework and its version, where the file states them.
    pub framework: Option<String>,
    pub devices: Vec<String>,
    /// The file's other top-level values, such as hyper-parameters. Long ones are cut, and end in `…`.
    #[schema(value_type = Object)]
    pub values: Map<String, Value>,
    /// Its other tensor groups, each of which a download's `key` serves.
    pub groups: Vec<GroupInfo>,
    /// Pickle globals outside plain data. None of them was run.
    pub globals: Vec<String>,
    /// Whether `torch.load` of the original would run those.
    pub unsafe_to_load: bool,
    /// The state of mixed-precision loss scalers, by key.
    #[schema(value_type = Object)]
    pub loss_scalers: Map<String, Value>,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct GroupInfo {
    pub key: String,
    pub tensors: u64,
    pub parameters: u64,
}

/// What a cast lost.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct CastReport {
    pub device: String,
    pub backend: String,
    pub total: LossInfo,
    /// Each tensor that was cast.
    pub tensors: Vec<TensorLoss>,
    /// Float tensors that were left as they are.
    pub kept: Vec<KeptTensor>,
    pub warnings: Vec<Warning>,
    /// Milliseconds. `cast` is summed over threads, and overlaps `transfer`, the whole pass from store to store.
    pub stage_ms: BTreeMap<String, f64>,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct LossInfo {
    /// This and `relative_l2` cover the values that are finite after the cast.
    pub max_abs_error: Real,
    pub relative_l2: Real,
    /// Finite values beyond the target's range.
    pub overflowed: u64,
    pub flushed_to_zero: u64,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct TensorLoss {
    pub name: String,
    pub from: Dtype,
    pub to: Dtype,
    #[serde(flatten)]
    pub loss: LossInfo,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct KeptTensor {
    pub name: String,
    pub reason: Kept,
}
