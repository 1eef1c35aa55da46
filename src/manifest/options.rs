//! How to read an upload, and what to download. Each struct is a route's parameters and a command's flags at once.

use serde::{Deserialize, Deserializer, Serialize};
use utoipa::IntoParams;

use super::{ManifestError, Result, Subset};
use crate::convert::{ConvertError, Globs, literal_start};
use crate::formats::write::Format;
use crate::normalize::{Naming, Wanted};
use crate::records::{Overflow, Recipe, Target};

/// A switch in a query, however the client's language spells it. Its name alone turns it on.
pub fn flag<'de, D: Deserializer<'de>, T: From<bool>>(deserializer: D) -> Result<T, D::Error> {
    match String::deserialize(deserializer)?.to_lowercase().as_str() {
        "" | "true" | "1" | "yes" => Ok(true.into()),
        "false" | "0" | "no" => Ok(false.into()),
        other => Err(serde::de::Error::custom(format!("`{other}` is neither true nor false"))),
    }
}

/// Which tensors of an upload are its weights, and how they are named.
#[derive(Debug, Clone, Default, Serialize, Deserialize, IntoParams, clap::Args)]
#[serde(default)]
#[into_params(parameter_in = Query)]
pub struct Reading {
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
}

impl Reading {
    pub(super) fn wanted(&self) -> Wanted<'_> {
        match (&self.weights, &self.key) {
            (Some(name), _) => Wanted::File(name),
            (None, Some(_)) => Wanted::Part,
            (None, None) => Wanted::Model,
        }
    }

    pub fn naming(&self) -> Result<Naming> {
        if self.keep_names && (self.strip_inner || !self.strip.is_empty()) {
            return Err(ManifestError::Conflict(
                "`keep_names` renames nothing, so it cannot go with `strip` or `strip_inner`",
            ));
        }
        Ok(Naming {
            strip: self.strip.clone(),
            strip_inner: self.strip_inner,
            keep_names: self.keep_names,
            ..Naming::default()
        })
    }
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, IntoParams, clap::Args)]
#[serde(default)]
#[into_params(parameter_in = Query)]
pub struct Casting {
    /// Cast float tensors: fp16, bf16, fp32 or mixed16. A cast at publish is the default of downloads, and `source` undoes it.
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
}

impl Casting {
    /// The cast that is asked for. What is left unsaid comes from the version's own cast, if the target is the same.
    pub fn recipe(&self, own: Option<&Recipe>) -> Result<Option<Recipe>> {
        let own = own.filter(|own| self.dtype.is_none_or(|dtype| dtype == own.dtype));
        match self.dtype.or(own.map(|own| own.dtype)).filter(|&dtype| dtype != Target::Source) {
            None if self.keep.is_empty() && self.overflow.is_none() => Ok(None),
            None => Err(ManifestError::Conflict("`keep` and `overflow` modify a cast, so they need a `dtype`")),
            Some(dtype) => {
                let keep = own.filter(|_| self.keep.is_empty()).map_or(&self.keep, |own| &own.keep).clone();
                let overflow = self.overflow.or(own.map(|own| own.overflow)).unwrap_or_default();
                Ok(Some(Recipe::new(dtype, keep, overflow)))
            }
        }
    }
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, IntoParams, clap::Args)]
#[serde(default)]
#[into_params(parameter_in = Query)]
pub struct NameFilter {
    /// Only tensors that match this glob, such as `encoder.*`. Repeats.
    #[arg(long, env = "STATEHOUSE_INCLUDE")]
    pub include: Vec<String>,
    /// No tensors that match this glob. Repeats.
    #[arg(long, env = "STATEHOUSE_EXCLUDE")]
    pub exclude: Vec<String>,
}

impl NameFilter {
    /// Whether each name passes.
    pub fn wanted<'n>(&self, names: impl Iterator<Item = &'n str> + Clone) -> Result<Vec<bool>, ConvertError> {
        Globs::filter(&self.include, &self.exclude, names)
    }
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize, utoipa::ToSchema, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Ties {
    /// Every tied name is present, so that a strict load succeeds.
    #[default]
    Keep,
    /// Only the first name of each tensor.
    Drop,
}

/// Which weights to give, and how.
#[derive(Debug, Clone, Default, Serialize, Deserialize, IntoParams, clap::Args)]
#[serde(default)]
#[into_params(parameter_in = Query)]
pub struct Download {
    /// The file format; safetensors by default. `original` is a single-file upload as it came.
    // `pull` takes one more, so each command declares its own flag.
    #[arg(skip)]
    #[param(inline)]
    pub format: Option<Format>,
    #[command(flatten)]
    #[serde(flatten)]
    #[param(ignore, value_type = ())]
    pub casting: Casting,
    #[command(flatten)]
    #[serde(flatten)]
    #[param(ignore, value_type = ())]
    pub names: NameFilter,
    /// Another group of the checkpoint, such as `ema` or `optimizer.state`.
    // `convert` has `Reading`'s flag of this name, so `pull` declares its own.
    #[arg(skip)]
    pub key: Option<String>,
    /// `drop` writes tied tensors once.
    #[arg(long, env = "STATEHOUSE_TIES")]
    #[param(inline)]
    pub ties: Option<Ties>,
}

impl Download {
    pub fn is_original(&self) -> Result<bool> {
        let untouched = matches!(self.casting.recipe(None), Ok(None))
            && self.key.is_none()
            && self.ties.is_none()
            && self.names.include.is_empty()
            && self.names.exclude.is_empty();
        match self.format == Some(Format::Original) {
            true if !untouched => {
                Err(ManifestError::Conflict("`format=original` is the file as it came, and takes no other parameter"))
            }
            original => Ok(original),
        }
    }

    /// The only weights that it can need, if the starts of their names say so.
    pub fn subset(&self) -> Option<Subset> {
        let NameFilter { include, exclude } = &self.names;
        let subset = Subset {
            prefixes: include.iter().map(|glob| literal_start(glob).into()).collect(),
            modules: self.needs_modules(),
        };
        (!include.is_empty() && exclude.is_empty() && self.key.is_none()).then_some(subset)
    }

    /// Whether the state dict's `_metadata` goes into the file or its ETag.
    pub(super) fn needs_modules(&self) -> bool {
        self.format == Some(Format::Pt) || self.names.include.is_empty()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_download_inherits_from_the_versions_cast_only_with_the_same_target() {
        let own = Recipe::new(Target::Fp16, vec!["head.*".into()], Overflow::Clamp);
        let asked = |dtype| Casting { dtype, ..Casting::default() }.recipe(Some(&own)).unwrap();
        assert_eq!(asked(None), Some(own.clone()));
        assert_eq!(asked(Some(Target::Fp16)), Some(own.clone()));
        assert_eq!(asked(Some(Target::Bf16)), Some(Recipe::new(Target::Bf16, Vec::new(), Overflow::Error)));
        assert_eq!(asked(Some(Target::Source)), None);
    }

    #[test]
    fn options_that_contradict_each_other_are_refused() {
        assert!(Casting { keep: vec!["a".into()], ..Casting::default() }.recipe(None).is_err());
        assert!(Reading { keep_names: true, strip_inner: true, ..Reading::default() }.naming().is_err());
        let original = Download { format: Some(Format::Original), ..Download::default() };
        assert!(original.is_original().unwrap());
        assert!(Download { key: Some("ema".into()), ..original }.is_original().is_err());
    }
}
