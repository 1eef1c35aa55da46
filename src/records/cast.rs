//! A cast as it is asked for.
//! These are stored as JSON: a field may be added with a default, and never renamed or removed.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::JobId;
use crate::tensor::Dtype;

/// The type to cast to. `mixed16` is fp16 with normalization layers left as they are.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase", try_from = "String")]
pub enum Target {
    Fp16,
    Bf16,
    Fp32,
    Mixed16,
    /// The dtypes that were uploaded.
    Source,
}

impl Target {
    pub fn dtype(self) -> Option<Dtype> {
        match self {
            Self::Fp16 | Self::Mixed16 => Some(Dtype::F16),
            Self::Bf16 => Some(Dtype::BF16),
            Self::Fp32 => Some(Dtype::F32),
            Self::Source => None,
        }
    }
}

impl FromStr for Target {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.to_lowercase().trim_start_matches("torch.") {
            "fp16" | "f16" | "float16" | "half" => Ok(Self::Fp16),
            "bf16" | "bfloat16" => Ok(Self::Bf16),
            "fp32" | "f32" | "float32" | "float" | "single" => Ok(Self::Fp32),
            "mixed16" => Ok(Self::Mixed16),
            "source" => Ok(Self::Source),
            _ => Err(format!("`{text}` is not a dtype to cast to; use fp16, bf16, fp32, mixed16 or source")),
        }
    }
}

impl TryFrom<String> for Target {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}

/// What to do with a tensor in which a finite value would become infinite.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Overflow {
    /// Refuse the cast.
    #[default]
    Error,
    /// Leave the tensor as it is.
    Keep,
    /// Saturate at the largest finite value.
    Clamp,
    /// Let it become infinite, as PyTorch does.
    Inf,
}

/// A cast, completely specified. Equal recipes give equal bytes.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Recipe {
    pub dtype: Target,
    /// Globs of tensors to leave as they are.
    #[serde(default)]
    pub keep: Vec<String>,
    #[serde(default)]
    pub overflow: Overflow,
}

impl Recipe {
    /// The type that a library should load the result in. It has one for all tensors, so there is none where that
    /// could make infinite those that were kept out of fp16.
    pub fn loading_dtype(&self) -> Option<Dtype> {
        let may_keep = !self.keep.is_empty() || self.overflow == Overflow::Keep || self.dtype == Target::Mixed16;
        self.dtype.dtype().filter(|&dtype| dtype != Dtype::F16 || !may_keep)
    }

    pub fn new(dtype: Target, mut keep: Vec<String>, overflow: Overflow) -> Self {
        keep.sort();
        keep.dedup();
        Self { dtype, keep, overflow }
    }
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
    #[schema(value_type = Option<i64>)]
    pub job: Option<JobId>,
}

impl CastInfo {
    pub fn recipe(&self) -> Recipe {
        Recipe::new(self.target, self.keep.clone(), self.overflow)
    }
}
