//! What a publisher can ask for. The same fields are the route's parameters and the command line's flags.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::Follows;
use crate::manifest::{Casting, Reading, flag};
use crate::records::{AliasName, Digest, Label, ModelName, Purpose, Summary, Version, VersionRef};
use crate::registry::{Caller, Error, Result, VersionPatch};
use crate::tensor::Real;

/// How to publish.
#[derive(Debug, Clone, Default, Serialize, Deserialize, utoipa::IntoParams, clap::Args)]
#[serde(default)]
#[into_params(parameter_in = Query)]
pub struct Options {
    /// An alias to move to this version once it is ready, such as `staging`. Repeats.
    #[arg(long, env = "STATEHOUSE_ALIAS")]
    #[param(value_type = Vec<String>)]
    pub alias: Vec<AliasName>,
    #[command(flatten)]
    #[serde(flatten)]
    #[param(ignore, value_type = ())]
    pub casting: Casting,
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
    #[command(flatten)]
    #[serde(flatten)]
    #[param(ignore, value_type = ())]
    pub reading: Reading,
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
    /// Refuses what is wrong whatever the upload holds.
    pub fn check(&self) -> Result<()> {
        if self.casting.recipe(None)?.is_none() && self.keep_original == Some(false) {
            return Err(Error::Invalid(
                "`keep_original=false` keeps only the cast weights, so it needs a `dtype`".into(),
            ));
        }
        crate::registry::promote::check_reason(self.override_reason.as_deref())?;
        self.reading.naming()?;
        Ok(())
    }

    pub fn purpose(&self) -> Purpose {
        if self.keep_original == Some(false) { Purpose::Replace } else { Purpose::Publish }
    }
}

#[derive(Debug, Clone, Default, Serialize)]
pub struct Labels {
    pub tags: BTreeMap<Label, String>,
    pub metrics: BTreeMap<Label, Real>,
}

#[derive(Clone)]
pub struct Publish {
    pub model: ModelName,
    pub options: Options,
    pub labels: Labels,
    pub idempotency_key: Option<String>,
    /// Of a draft that has a key. It works as an idempotency key, except that a failed cast can be tried again.
    pub repeat_key: Option<String>,
    /// If it is a Hub commit.
    pub follows: Option<Follows>,
    pub caller: Caller,
}

impl Publish {
    pub fn new(model: ModelName, options: Options, labels: Labels, caller: Caller) -> Self {
        Self { model, options, labels, idempotency_key: None, repeat_key: None, follows: None, caller }
    }

    /// The version that a commit follows, if that has these weights. Its metrics, tags and step still hold then.
    pub(super) fn predecessor(&self, summary: &Summary) -> Option<&Version> {
        let previous = self.follows.as_ref()?.head.version()?;
        (previous.summary.weights.digest == summary.weights.digest).then_some(previous)
    }

    /// The step, description, tags and metrics that it states.
    pub(super) fn patch(&self) -> VersionPatch {
        let Labels { tags, metrics } = self.labels.clone();
        VersionPatch {
            tags: tags.into_iter().map(|(name, value)| (name, Some(value))).collect(),
            metrics: metrics.into_iter().map(|(name, value)| (name, Some(value))).collect(),
            description: self.options.description.clone().map(Some),
            step: self.options.step,
            locked: None,
        }
    }

    pub(super) fn replay_keys(&self) -> impl Iterator<Item = &String> {
        self.idempotency_key.iter().chain(&self.repeat_key)
    }
}
