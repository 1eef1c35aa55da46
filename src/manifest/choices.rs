//! What was chosen when an upload was read, so that another registry can be made to choose the same.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{Manifest, Reading};

/// How a version's weights were found in its files, and named.
#[derive(Serialize, Deserialize, ToSchema)]
pub struct Choices {
    /// The files that hold the weights. The others are side files.
    checkpoint: Vec<String>,
    key: Option<String>,
    /// How many entries the weights have.
    entries: usize,
    strip: Vec<String>,
    strip_inner: bool,
    keep_names: bool,
}

impl Choices {
    pub fn of(manifest: &Manifest) -> Self {
        let mut checkpoint =
            Vec::from_iter(manifest.files.iter().filter(|file| !file.side).map(|file| file.name.clone()));
        checkpoint.sort();
        Self {
            checkpoint,
            key: manifest.weights.key.clone(),
            entries: manifest.weights.entries.len(),
            strip: manifest.naming.strip.clone(),
            strip_inner: manifest.naming.strip_inner,
            keep_names: manifest.naming.keep_names,
        }
    }

    /// The parameters that may have led to them, the fewest first. A manifest does not say which were stated.
    pub fn readings(&self) -> Vec<Reading> {
        let file = self.checkpoint.iter().find(|name| name.ends_with(".json")).or(self.checkpoint.first());
        let reading = |weights: Option<&String>, key: Option<&String>| Reading {
            weights: weights.cloned(),
            key: key.cloned(),
            strip: self.strip.clone(),
            strip_inner: self.strip_inner,
            keep_names: self.keep_names,
        };
        let key = self.key.as_ref();
        vec![reading(None, None), reading(None, key), reading(file, None), reading(file, key)]
    }

    pub fn were_made_in(&self, manifest: &Manifest) -> bool {
        let other = Self::of(manifest);
        // A repair may have brought a lone file under another name.
        let has_files = manifest.files.len() == 1 || other.checkpoint == self.checkpoint;
        has_files && other.key == self.key && other.entries == self.entries
    }
}
