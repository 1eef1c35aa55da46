//! Making a version from others: the request, and the record that the new version keeps of it.
//! The record is stored as JSON: a field may be added with a default, and never renamed or removed.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{Digest, JobId, Overflow, Recipe, Target, VersionRef};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize, ToSchema, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Scheme {
    /// float8_e4m3fn, with a scale for each row
    Fp8,
    /// 8-bit integers, with a scale for each row
    Int8,
    /// 4-bit integers, with a searched scale for each group
    Int4,
}

impl Scheme {
    pub fn name(self) -> String {
        format!("{self:?}").to_lowercase()
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema, clap::Args)]
pub struct Quantization {
    /// How to code the weights.
    #[arg(long, env = "STATEHOUSE_SCHEME")]
    pub scheme: Scheme,
    /// For int4: how many values share a scale, in multiples of 16 up to 256. Default: 128.
    #[arg(long, env = "STATEHOUSE_GROUP_SIZE")]
    pub group_size: Option<u64>,
    /// A glob of the only tensors to quantize. An unknown architecture needs it. Repeats.
    #[arg(long, env = "STATEHOUSE_INCLUDE")]
    pub include: Vec<String>,
    /// A glob of tensors not to quantize. Repeats.
    #[arg(long, env = "STATEHOUSE_KEEP")]
    pub keep: Vec<String>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(tag = "op", content = "parameters", rename_all = "snake_case")]
pub enum Operation {
    Quantize(Quantization),
    MergeLora {},
    Average { weights: Vec<f64> },
}

/// What to make, and from which versions. Each is given as `model@ref`.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
#[serde(tag = "op", rename_all = "snake_case", deny_unknown_fields)]
pub enum Derivation {
    /// Quantizes one version to the `compressed-tensors` format.
    Quantize {
        #[schema(value_type = Vec<String>)]
        from: Vec<VersionRef>,
        scheme: Scheme,
        /// For int4: how many values share a scale, in multiples of 16 up to 256. Default: 128.
        group_size: Option<u64>,
        /// Globs of the only tensors to quantize. An unknown architecture needs them.
        #[serde(default)]
        include: Vec<String>,
        /// Globs of tensors not to quantize.
        #[serde(default)]
        keep: Vec<String>,
    },
    /// Merges one peft adapter into its base.
    MergeLora {
        #[schema(value_type = Vec<String>)]
        from: Vec<VersionRef>,
        /// Default: the adapter's parent, or else the model that its `adapter_config.json` names.
        #[schema(value_type = Option<String>)]
        base: Option<VersionRef>,
    },
    /// Averages versions that have the same tensors.
    Average {
        #[schema(value_type = Vec<String>)]
        from: Vec<VersionRef>,
        /// One for each version. They are divided by their sum. Default: equal ones.
        weights: Option<Vec<f64>>,
    },
}

impl Derivation {
    pub fn from(&self) -> &[VersionRef] {
        let (Self::Quantize { from, .. } | Self::MergeLora { from, .. } | Self::Average { from, .. }) = self;
        from
    }

    pub fn operation(&self) -> Operation {
        match self.clone() {
            Self::Quantize { scheme, group_size, include, keep, .. } => {
                Operation::quantize(Quantization { scheme, group_size, include, keep })
            }
            Self::MergeLora { .. } => Operation::MergeLora {},
            Self::Average { from, weights } => Operation::average(weights, from.len()),
        }
    }
}

impl Operation {
    pub const MOST_SOURCES: usize = 64;

    /// This and the next fill in the defaults, so that the record is complete.
    pub fn quantize(mut quantization: Quantization) -> Self {
        if quantization.scheme == Scheme::Int4 {
            quantization.group_size.get_or_insert(128);
        }
        Self::Quantize(quantization)
    }

    pub fn average(weights: Option<Vec<f64>>, sources: usize) -> Self {
        Self::Average { weights: weights.unwrap_or_else(|| vec![1.0; sources]) }
    }

    /// Refuses what is wrong whatever the sources hold. A merge's base is not among those counted.
    pub fn check(&self, sources: usize) -> Result<(), String> {
        let fault = match self {
            Self::Quantize(_) | Self::MergeLora {} if sources != 1 => "`from` must name one version",
            Self::Quantize(Quantization { scheme: Scheme::Fp8 | Scheme::Int8, group_size: Some(_), .. }) => {
                "fp8 and int8 have a scale for each row, so `group_size` goes only with int4"
            }
            Self::Quantize(Quantization { group_size: Some(size), .. })
                if size % 16 > 0 || !(16..=256).contains(size) =>
            {
                "`group_size` must be a multiple of 16, from 16 to 256"
            }
            Self::Average { .. } if !(2..=Self::MOST_SOURCES).contains(&sources) => {
                return Err(format!("an average takes 2 to {} sources, not {sources}", Self::MOST_SOURCES));
            }
            Self::Average { weights } if weights.len() != sources => {
                return Err(format!("there are {} `weights` for {sources} sources", weights.len()));
            }
            Self::Average { weights } if !(f64::MIN_POSITIVE..f64::MAX).contains(&weights.iter().sum()) => {
                "`weights` must be finite, and their sum above 0"
            }
            _ => return Ok(()),
        };
        Err(fault.into())
    }

    /// What it is, as a noun.
    pub fn describe(&self) -> String {
        match self {
            Self::Quantize(quantization) => format!("{} quantization", quantization.scheme.name()),
            Self::MergeLora {} => "LoRA merge".into(),
            Self::Average { .. } => "average".into(),
        }
    }
}

/// How a version was made from others.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct Derived {
    #[serde(flatten)]
    pub operation: Operation,
    /// What its float tensors were cast to; null if they have the first source's types.
    pub dtype: Option<Target>,
    /// Each by its number. A merge has its base, and then its adapter.
    #[schema(value_type = Vec<String>, example = json!(["llm@3"]))]
    pub sources: Vec<VersionRef>,
    /// Their `weights.digest`s.
    pub source_digests: Vec<Digest>,
    /// The first source's checkpoint file, after which `/hf` names the weights.
    pub checkpoint: String,
    /// The job, whose report says what was converted and what that lost.
    #[schema(value_type = Option<i64>)]
    pub job: Option<JobId>,
}

impl Derived {
    pub fn recipe(&self) -> Recipe {
        Recipe::of_derivation(self.dtype)
    }
}

impl Recipe {
    pub fn of_derivation(dtype: Option<Target>) -> Self {
        Self::new(dtype.unwrap_or(Target::Source), Vec::new(), Overflow::Error)
    }
}
