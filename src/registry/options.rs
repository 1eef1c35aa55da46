//! What a publisher can ask for. The same fields are the route's parameters and the command line's flags.

use std::collections::BTreeMap;

use serde::{Deserialize, Deserializer, Serialize};

use crate::error::{Error, Result};
use crate::manifest::{Download, Reading};
use crate::normalize::Naming;
use crate::records::{AliasName, Digest, Label, ModelName, Overflow, Purpose, Recipe, Target, VersionRef};
use crate::tensor::Real;

/// A switch in a query, however the client's language spells it. Its name alone turns it on.
pub fn flag<'de, D: Deserializer<'de>, T: From<bool>>(deserializer: D) -> Result<T, D::Error> {
    match String::deserialize(deserializer)?.to_lowercase().as_str() {
        "" | "true" | "1" | "yes" => Ok(true.into()),
        "false" | "0" | "no" => Ok(false.into()),
        other => Err(serde::de::Error::custom(format!("`{other}` is neither true nor false"))),
    }
}

/// How to publish.
#[derive(Debug, Clone, Default, Serialize, Deserialize, utoipa::IntoParams, clap::Args)]
#[serde(default, deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct Options {
    /// An alias to move to this version once it is ready, such as `staging`. Repeats.
    #[arg(long, env = "STATEHOUSE_ALIAS")]
    #[param(value_type = Vec<String>)]
    pub alias: Vec<AliasName>,
    /// Cast the weights: fp16, bf16, fp32 or mixed16. Downloads then default to the cast.
    #[arg(long, env = "STATEHOUSE_DTYPE")]
    #[param(inline)]
    pub dtype: Option<Target>,
    /// A glob of tensors to exempt from the cast. Repeats.
    #[arg(long, env = "STATEHOUSE_KEEP")]
    pub keep: Vec<String>,
    /// What to do when a finite value would become infinite; by default, refuse.
    #[arg(long, env = "STATEHOUSE_OVERFLOW")]
    #[param(inline)]
    pub overflow: Option<Overflow>,
    /// False, with `dtype`, keeps only the cast weights, side files and plain values.
    #[arg(long, env = "STATEHOUSE_KEEP_ORIGINAL")]
    #[serde(deserialize_with = "flag")]
    pub keep_original: Option<bool>,
    /// The training step. Default: the one in the file.
    #[arg(long, env = "STATEHOUSE_STEP")]
    pub step: Option<i64>,
    /// Free text about this version.
    #[arg(long, env = "STATEHOUSE_DESCRIPTION")]
    pub description: Option<String>,
    /// The `model@ref` that this one descends from, and is stored against. Default: the model's latest.
    #[arg(long, env = "STATEHOUSE_PARENT")]
    #[param(value_type = Option<String>)]
    pub parent: Option<VersionRef>,
    /// Among several files, the one that is the checkpoint.
    #[arg(long, env = "STATEHOUSE_WEIGHTS")]
    pub weights: Option<String>,
    /// The entry that holds the weights, such as `ema` or `state.model`. Default: found by rule.
    #[arg(long, env = "STATEHOUSE_KEY")]
    pub key: Option<String>,
    /// Another leading segment to strip from names, such as `model`. Repeats.
    #[arg(long, env = "STATEHOUSE_STRIP")]
    pub strip: Vec<String>,
    /// Also remove inner `module` segments.
    #[arg(long, env = "STATEHOUSE_STRIP_INNER")]
    #[serde(deserialize_with = "flag")]
    pub strip_inner: bool,
    /// Rename nothing.
    #[arg(long, env = "STATEHOUSE_KEEP_NAMES")]
    #[serde(deserialize_with = "flag")]
    pub keep_names: bool,
    /// Move the aliases even past a failing gate, and record this reason.
    #[arg(long = "override", env = "STATEHOUSE_OVERRIDE", value_name = "REASON")]
    #[serde(rename = "override")]
    pub override_reason: Option<String>,
    /// False answers 202 with the cast's job, instead of waiting for it.
    #[arg(long, env = "STATEHOUSE_WAIT")]
    #[serde(deserialize_with = "flag")]
    pub wait: Option<bool>,
    /// Read and report, storing nothing.
    #[arg(long, env = "STATEHOUSE_DRY_RUN")]
    #[serde(deserialize_with = "flag")]
    pub dry_run: bool,
    /// Refuse the upload unless its body, or one of its files, has this SHA-256. Repeats.
    #[arg(skip)]
    #[param(value_type = Vec<String>)]
    pub sha256: Vec<Digest>,
    /// A finished resumable upload, in place of the body. Repeats.
    #[arg(skip)]
    pub upload: Vec<String>,
}

impl Options {
    pub fn recipe(&self) -> Result<Option<Recipe>> {
        Download { dtype: self.dtype, keep: self.keep.clone(), overflow: self.overflow, ..Download::default() }
            .recipe(None)
    }

    pub fn reading(&self) -> Result<Reading> {
        if self.keep_names && (self.strip_inner || !self.strip.is_empty()) {
            return Err(Error::Invalid(
                "`keep_names` renames nothing, so it cannot go with `strip` or `strip_inner`".into(),
            ));
        }
        let naming = Naming {
            strip: self.strip.clone(),
            strip_inner: self.strip_inner,
            keep_names: self.keep_names,
            ..Naming::default()
        };
        Ok(Reading { weights: self.weights.clone(), key: self.key.clone(), naming })
    }

    /// Refuses what is wrong whatever the upload holds.
    pub fn check(&self) -> Result<()> {
        if self.recipe()?.is_none() && self.keep_original == Some(false) {
            return Err(Error::Invalid(
                "`keep_original=false` keeps only the cast weights, so it needs a `dtype`".into(),
            ));
        }
        super::aliases::check_reason(self.override_reason.as_deref())?;
        self.reading().map(drop)
    }

    pub(super) fn purpose(&self) -> Purpose {
        if self.keep_original == Some(false) { Purpose::Replace } else { Purpose::Publish }
    }
}

#[derive(Debug, Clone, Default, Serialize)]
pub struct Labels {
    pub tags: BTreeMap<Label, String>,
    pub metrics: BTreeMap<Label, Real>,
}

pub struct Publish {
    pub model: ModelName,
    pub options: Options,
    pub labels: Labels,
    pub idempotency_key: Option<String>,
    pub actor: String,
}
