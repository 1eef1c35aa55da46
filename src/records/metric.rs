//! A logged value of a metric, and which way a metric should go.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::tensor::Real;

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
#[schema(example = json!({"name": "loss", "value": 0.42, "count": 32, "step": 100, "rank": 0}))]
pub struct Record {
    #[schema(value_type = String)]
    pub name: Arc<str>,
    pub value: Real,
    /// The value's weight, such as its batch size; 1 by default.
    #[schema(required = false)]
    pub count: f64,
    pub step: Option<i64>,
    /// 0 by default.
    #[schema(required = false)]
    pub rank: i64,
}

/// Whether a lower or a higher value is better.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum Goal {
    Min,
    Max,
}

/// Lower is better for losses, errors, distances and costs; higher for anything else.
pub fn goal_of(name: &str) -> Goal {
    const LOWER: &str = "err ppl mse mae rmse mape smape msle rmsle wer cer ter fid kid lpips nll ce bce kl kld bpc bpb bpd eer ece brier \
        cost latency time runtime distance regret epe fvd der hd hausdorff chamfer minade minfde mpjpe absrel";
    let name = name.to_lowercase();
    let is_lower = ["loss", "error", "perplexity", "crossentropy", "cross_entropy", "abs_rel"]
        .iter()
        .any(|part| name.contains(part))
        || name
            .split(|c: char| !c.is_ascii_alphabetic())
            .any(|word| LOWER.split_whitespace().any(|lower| lower == word));
    if is_lower { Goal::Min } else { Goal::Max }
}

/// A version's value of some metric.
#[derive(Debug, Clone, Copy, Serialize, ToSchema)]
pub struct Point {
    pub version: i64,
    pub step: Option<i64>,
    pub value: Real,
}
