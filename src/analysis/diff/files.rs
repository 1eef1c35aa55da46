//! Compares the files of two versions, and the fields of their configurations.

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;
use utoipa::ToSchema;

use super::Status;
use super::values::{Change, changes, flattened};
use crate::formats::python_json;
use crate::manifest::Manifest;
use crate::normalize::is_training_file;
use crate::records::{FileInfo, Version, split_path};

/// The largest file that is compared by field, and the most fields that are listed.
const CONFIGURATION_BYTES: u64 = 1 << 20;
const MOST_FIELDS: usize = 1000;

#[derive(Debug, Serialize, ToSchema)]
pub struct FileDiff {
    pub name: String,
    /// `added`, `removed` or `changed`.
    pub status: Status,
    pub from: Option<FileInfo>,
    pub to: Option<FileInfo>,
    /// False for the checkpoint's own files.
    pub side: bool,
    /// Whether it is a side file that holds weights, which the tensors of this diff do not cover.
    pub other_weights: bool,
    /// For a changed JSON configuration: the fields that differ, by dotted key.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub fields: Option<BTreeMap<String, Change>>,
}

impl FileDiff {
    /// The files that differ, given each version and the manifest of its source.
    pub fn between(versions: [&Version; 2], sources: [&Manifest; 2]) -> Vec<Self> {
        let [from, to] = versions.map(|version| {
            version.summary.files.iter().map(|file| (file.name.as_str(), file)).collect::<BTreeMap<_, _>>()
        });
        let side_files = || sources.iter().flat_map(|source| &source.files).filter(|file| file.side);
        let sides: BTreeSet<&str> = side_files().map(|file| file.name.as_str()).collect();
        let weights: BTreeSet<&str> = side_files().filter(|file| file.other_weights).map(|it| &*it.name).collect();
        let names: BTreeSet<&str> = from.keys().chain(to.keys()).copied().collect();
        let compare = |name: &str| {
            let status = match (from.get(name), to.get(name)) {
                (Some(from), Some(to)) if from.sha256 == to.sha256 => return None,
                (Some(_), Some(_)) => Status::Changed,
                (Some(_), None) => Status::Removed,
                (None, _) => Status::Added,
            };
            Some(Self {
                name: name.into(),
                status,
                from: from.get(name).copied().cloned(),
                to: to.get(name).copied().cloned(),
                side: sides.contains(name),
                other_weights: weights.contains(name),
                fields: None,
            })
        };
        names.into_iter().filter_map(compare).collect()
    }

    pub fn is_changed_configuration(&self) -> bool {
        let (_, name) = split_path(&self.name);
        let is_named_so = ["config", "params", "args", "modules", "model_index"].iter().any(|word| name.contains(word));
        let is_small = self.from.iter().chain(&self.to).all(|file| file.size <= CONFIGURATION_BYTES);
        self.side && self.status == Status::Changed && name.ends_with(".json") && is_named_so && is_small
    }

    pub fn compare_fields(&mut self, from: &[u8], to: &[u8]) {
        self.fields = python_json(from).zip(python_json(to)).map(|(from, to)| {
            let fields = changes([&from, &to].map(|document| flattened([(String::new(), document)])));
            fields.into_iter().take(MOST_FIELDS).collect()
        });
    }

    /// Whether the two versions may load as different models because of this side file. Notes, logs and training
    /// state do not count, and nor do the fields by which a library records when and where it saved.
    pub fn changes_the_model(&self) -> bool {
        let (_, name) = split_path(&self.name);
        let is_note = name.ends_with(".md") || name.ends_with(".log") || name.contains("tfevents");
        let is_bookkeeping = |key: &String| key.ends_with("_name_or_path") || key.ends_with("transformers_version");
        let differs = self.fields.as_ref().is_none_or(|fields| !fields.keys().all(is_bookkeeping));
        self.other_weights
            || (self.side && self.status == Status::Changed && differs && !is_note && !is_training_file(name))
    }
}
