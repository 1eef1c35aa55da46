//! What is recorded about a version, as it is stored and as the API shows it.
//! These are stored as JSON: a field may be added with a default, and never renamed or removed.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use utoipa::ToSchema;

use super::{CastInfo, Derived, Digest, JobId, Recipe, VersionRef, Warning, split_path};
use crate::tensor::{Dtype, Opaque};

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
    /// Present if it was made from other versions. Its `files` are then only side files.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub derived: Option<Derived>,
    /// If it is several models, such as a diffusers pipeline: the checkpoint file of each. The names of a component's
    /// weights start with its folder.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub components: Vec<String>,
    /// If it is an adapter whose base is here: the version that it loads on.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<String>, example = "llama@3")]
    pub base: Option<VersionRef>,
    pub warnings: Vec<Warning>,
}

impl Summary {
    pub fn file(&self, name: &str) -> Option<&FileInfo> {
        self.files.iter().find(|file| file.name == name)
    }

    pub fn is_adapter(&self) -> bool {
        self.files.iter().any(|file| split_path(&file.name).1 == "adapter_config.json")
    }

    /// The job that makes its weights, if one does.
    pub fn job(&self) -> Option<JobId> {
        let of_cast = self.normalization.cast.as_ref().and_then(|cast| cast.job);
        of_cast.or(self.derived.as_ref().and_then(|derived| derived.job))
    }

    pub fn set_job(&mut self, job: Option<JobId>) {
        self.normalization.cast.iter_mut().for_each(|cast| cast.job = job);
        self.derived.iter_mut().for_each(|derived| derived.job = job);
    }

    /// The versions that it is made from.
    pub fn sources(&self) -> &[VersionRef] {
        self.derived.as_ref().map_or(&[], |derived| &derived.sources)
    }

    /// What that job casts them to.
    pub fn recipe(&self) -> Option<Recipe> {
        let of_cast = self.normalization.cast.as_ref().map(CastInfo::recipe);
        of_cast.or(self.derived.as_ref().map(Derived::recipe))
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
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

#[derive(Debug, Clone, Default, Serialize, Deserialize, ToSchema)]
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
