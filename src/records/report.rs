//! The report of a job: what it converted, what that lost, and where it ran.
//! These are stored as JSON: a field may be added with a default, and never renamed or removed.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::Warning;
use crate::tensor::{Dtype, Real};

/// What a conversion did, and what it lost.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
#[schema(as = CastReport)]
pub struct Report {
    /// Where its tasks ran. If they differ, this and `backend` name each, with commas between.
    pub device: String,
    pub backend: String,
    /// Over the tensors that were cast, or else quantized. A merge and an average have none.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schema(nullable = false)]
    pub total: Option<LossInfo>,
    /// Each tensor that was converted.
    pub tensors: Vec<TensorLoss>,
    /// Float tensors that were not cast, or matrices that were not quantized.
    pub kept: Vec<KeptTensor>,
    pub warnings: Vec<Warning>,
    /// Milliseconds, summed over tasks. `cast`, the kernels' time, is summed over threads too, and overlaps `transfer`,
    /// the whole pass from store to store.
    pub stage_ms: BTreeMap<String, f64>,
    #[serde(default)]
    pub tasks: Vec<TaskInfo>,
}

/// The attempt that finished a task.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct TaskInfo {
    pub worker: String,
    pub device: String,
    pub backend: String,
    pub attempts: i64,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct LossInfo {
    /// This and `relative_l2` cover the values that are finite afterwards.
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
    /// Of a quantized tensor: the type in which its codes are stored.
    pub to: Dtype,
    #[serde(flatten)]
    pub loss: Option<LossInfo>,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct KeptTensor {
    pub name: String,
    pub reason: Kept,
}

/// Why a tensor is left as it is.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Kept {
    /// It, or a tensor tied to it, matches `keep`.
    Keep,
    Normalization,
    Overflow,
    /// Master parameters are never narrowed by a publish.
    MasterParameters,
    /// It holds the codes or the scales of a quantized layer.
    Quantized,
    /// It does not match `include`.
    NotIncluded,
    /// It is not known to be the weight of a `Linear` layer: an embedding, a router or a convolution, for one.
    NotLinear,
    /// It lies outside the model's numbered layers, as an output head does.
    Head,
    /// It has several names, which would have to share their scales.
    Tied,
}
