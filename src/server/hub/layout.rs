//! The files of a version's repository: its normalized weights as safetensors, and its side files. An uploaded file
//! that a library would load as the model is never among them, and any other checkpoint is served but not listed.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde_json::Value;

use super::names::{as_weights, cut, is_sought, is_variant, place_of_weights};
use crate::formats::{python_json, rewrite_python_json};
use crate::manifest::{
    ADAPTER_CONFIG, CONFIG, Casting, Download, LARGEST_CONFIG, ManifestError, Selected, set_base, set_dtype,
};
use crate::normalize::PIPELINE_INDEX;
use crate::records::{Digest, FileInfo, Target, Version, component_prefix, split_path};
use crate::registry::{Error, ExportError, Planned, Prepared, Result};
use crate::server::api::{Answer, App, Problem};

/// The rules for a version's files. Any change to them is a new one, and the earlier ones stay, for their commit ids.
#[derive(Clone, Copy, PartialEq)]
pub enum Edition {
    /// Side files are as they were uploaded.
    First = 1,
    /// Configurations state the cast and the base, and a pipeline lists its variant.
    Second = 2,
}

impl Edition {
    /// The newest that makes a difference, so that other versions keep their ids.
    pub fn of(version: &Version) -> Self {
        let summary = &version.summary;
        let is_restated = summary.normalization.cast.is_some() || summary.base.is_some();
        let has_components = !summary.components.is_empty() || summary.file(PIPELINE_INDEX).is_some();
        if is_restated || has_components { Self::Second } else { Self::First }
    }
}

pub struct Entry {
    pub path: String,
    pub size: u64,
    pub etag: Digest,
    /// Unless it would take a pass over the file.
    pub sha256: Option<Digest>,
}

impl Entry {
    pub fn uploaded(file: &FileInfo) -> Self {
        Self { path: file.name.clone(), size: file.size, etag: file.sha256, sha256: Some(file.sha256) }
    }

    fn prepared(path: &str, file: &Prepared) -> Self {
        Self { path: path.into(), size: file.plan.len, etag: file.plan.etag, sha256: file.sha256 }
    }
}

/// One model's weights: all of a version's, unless it has several components.
#[derive(Clone)]
pub struct Component {
    /// The name of the file that they were uploaded in.
    pub checkpoint: String,
    /// The path under which they are listed, up to its extension.
    stem: String,
    /// What their names start with in the version.
    prefix: String,
}

impl Component {
    pub fn folder(&self) -> &str {
        split_path(&self.stem).0
    }

    /// Whether a listed path is one of its weights' files.
    pub fn lists(&self, path: &str) -> bool {
        as_weights(path).is_some_and(|(folder, _)| folder == self.folder())
    }
}

pub struct Layout<'a> {
    app: &'a App,
    version: &'a Version,
    edition: Edition,
    pub components: Vec<Component>,
    /// The uploaded files that hold the weights.
    pub checkpoint_files: Vec<&'a FileInfo>,
    sides: Vec<&'a FileInfo>,
}

fn has_no_variant(error: &Error) -> bool {
    matches!(error, Error::Manifest(ManifestError::Convert(_)) | Error::Export(ExportError::OriginalReleased(_)))
}

fn components(version: &Version, checkpoint_files: &[&FileInfo], sides: &[&FileInfo]) -> Vec<Component> {
    let summary = &version.summary;
    let of_several = |checkpoint: &String| {
        let name = as_weights(checkpoint).map_or("model", |(_, name)| name);
        let stem = format!("{}{name}", split_path(checkpoint).0);
        Component { checkpoint: checkpoint.clone(), stem, prefix: component_prefix(checkpoint) }
    };
    if !summary.components.is_empty() {
        return summary.components.iter().map(of_several).collect();
    }
    let derived = summary.derived.iter().map(|derived| derived.checkpoint.as_str());
    let names = Vec::from_iter(checkpoint_files.iter().map(|file| file.name.as_str()).chain(derived));
    let (home, name) = place_of_weights(names.iter().copied(), sides.iter().map(|file| file.name.as_str()));
    let checkpoint = names.iter().find(|name| name.ends_with(".json")).or(names.first()).copied().unwrap_or_default();
    vec![Component { checkpoint: checkpoint.into(), stem: format!("{home}{name}"), prefix: String::new() }]
}

impl<'a> Layout<'a> {
    pub async fn of(app: &'a App, version: &'a Version, edition: Edition) -> Result<Self> {
        let source = app.registry.export.manifest(version.ids.source).await?;
        let is_side = |file: &&FileInfo| source.files.iter().any(|kept| kept.side && kept.name == file.name);
        let (mut sides, checkpoint_files): (Vec<_>, Vec<_>) = version.summary.files.iter().partition(is_side);
        let components = components(version, &checkpoint_files, &sides);
        let is_at_top = |name: &str| as_weights(name).is_some_and(|(folder, _)| folder.is_empty());
        sides.retain(|file| !is_at_top(&file.name) && !components.iter().any(|component| component.lists(&file.name)));
        Ok(Self { app, version, edition, components, checkpoint_files, sides })
    }

    /// A snapshot fetches all that is listed, so the variant is left out where it can be. transformers asks for a
    /// single file by its name, but takes shards from the list, as diffusers does every file.
    pub async fn list(&self) -> Result<Vec<Entry>> {
        let mut entries = self.weight_entries(None).await?;
        let is_pipeline = self.edition != Edition::First && self.version.summary.file(PIPELINE_INDEX).is_some();
        let is_listed = |entries: &[Entry]| is_pipeline || entries.len() > self.components.len();
        if is_listed(&entries) {
            match self.weight_entries(Some(Target::Fp16)).await {
                Ok(variant) if is_listed(&variant) => entries.extend(variant),
                Err(error) if !has_no_variant(&error) => return Err(error),
                _ => {}
            }
        }
        for file in &self.sides {
            let restated = self.restated(file).await?;
            entries.push(restated.map_or_else(|| Entry::uploaded(file), |bytes| Entry::prepared(&file.name, &bytes)));
        }
        entries.sort_by(|a, b| a.path.cmp(&b.path));
        Ok(entries)
    }

    /// The paths of the weights, without their variant, and of the side files.
    pub async fn paths(&self) -> Result<Vec<String>> {
        let weights = self.weight_entries(None).await?.into_iter().map(|entry| entry.path);
        Ok(weights.chain(self.sides.iter().map(|file| file.name.clone())).collect())
    }

    pub async fn file(&self, path: &str) -> Answer<Option<Prepared>> {
        if let Some(file) = self.sides.iter().find(|file| file.name == path) {
            return Ok(Some(match self.restated(file).await? {
                Some(restated) => restated,
                None => self.app.registry.export.prepare_file(self.version, path).await?,
            }));
        }
        let is_uploaded = self.version.summary.file(path).is_some();
        if is_uploaded && !is_sought(path) {
            return Ok(Some(self.app.registry.export.prepare_file(self.version, path).await?));
        }
        match self.weights_file(path).await? {
            None if is_uploaded => {
                let detail = format!(
                    "`{path}` is served only under /v1, since a library would load it in place of the version's weights"
                );
                Err(Problem::new(404, "not_found", detail))
            }
            file => Ok(file),
        }
    }

    /// An adapter in its base's repository must not answer for that base.
    fn is_beside_its_base(&self) -> bool {
        let base = self.version.summary.base.as_ref();
        base.is_some_and(|base| base.model == self.version.model)
    }

    async fn weights_file(&self, path: &str) -> Answer<Option<Prepared>> {
        let stem = as_weights(path).filter(|_| path.contains(".safetensors"));
        let Some(stem) = stem.map(|(folder, stem)| format!("{folder}{stem}")) else { return Ok(None) };
        let components = match &self.components[..] {
            all if all.iter().any(|component| component.stem == stem) => all.to_vec(),
            [only] if stem == "model" && !self.is_beside_its_base() => vec![Component { stem, ..only.clone() }],
            _ => return Ok(None),
        };
        let variant = is_variant(path).then_some(Target::Fp16);
        match self.weights(components, variant).await {
            Err(error) if variant.is_some() && has_no_variant(&error) => {
                Err(Problem::new(404, "no_variant", format!("there is no fp16 variant: {error}")))
            }
            files => Ok(files.map(|files| files.value.get(path).map(|file| file.part_of(&files)))?),
        }
    }

    /// A configuration that, as it was uploaded, would make a library load something else than the version.
    async fn restated(&self, file: &FileInfo) -> Result<Option<Prepared>> {
        let summary = &self.version.summary;
        let (folder, name) = split_path(&file.name);
        let dtype = summary.recipe().and_then(|recipe| recipe.loading_dtype()).filter(|_| name == CONFIG);
        let base = summary.base.as_ref().filter(|_| name == ADAPTER_CONFIG);
        let is_read =
            self.components.iter().any(|component| component.folder() == folder) && file.size <= LARGEST_CONFIG;
        if self.edition == Edition::First || !is_read || (dtype.is_none() && base.is_none()) {
            return Ok(None);
        }
        let text = self.app.registry.export.read_small_file(self.version, &file.name).await?;
        let Some(Value::Object(uploaded)) = python_json(&text) else { return Ok(None) };
        let mut config = uploaded.clone();
        if let Some(dtype) = dtype {
            set_dtype(&mut config, dtype);
        }
        if let Some(base) = base {
            set_base(&mut config, base);
        }
        Ok((config != uploaded).then(|| Prepared::of_bytes(rewrite_python_json(&config.into(), &text), "json")))
    }

    async fn weight_entries(&self, variant: Option<Target>) -> Result<Vec<Entry>> {
        let files = self.weights(self.components.clone(), variant).await?;
        Ok(files.value.iter().map(|(path, file)| Entry::prepared(path, file)).collect())
    }

    async fn weights(
        &self,
        components: Vec<Component>,
        variant: Option<Target>,
    ) -> Result<Arc<Planned<BTreeMap<String, Prepared>>>> {
        let download = Download { casting: Casting { dtype: variant, ..Casting::default() }, ..Download::default() };
        let shard_size = self.app.shard_size;
        let stems = Vec::from_iter(components.iter().map(|component| component.stem.clone()));
        let make = move |selected: Selected| {
            if let [only] = &components[..] {
                return cut(selected, &only.stem, variant, shard_size);
            }
            let mut files = BTreeMap::new();
            for component in &components {
                let own = selected.renamed(|name| own_name(name, component, &components));
                files.extend(cut(own, &component.stem, variant, shard_size)?);
            }
            Ok(files)
        };
        self.app.registry.export.plan(self.version, &download, stems, make).await
    }
}

/// What a component calls one of the version's weights, if that is its own: the longest prefix wins.
fn own_name<'n>(name: &'n str, component: &Component, all: &[Component]) -> Option<&'n str> {
    let is_anothers =
        all.iter().any(|other| other.prefix.len() > component.prefix.len() && name.starts_with(&other.prefix));
    name.strip_prefix(&component.prefix).filter(|_| !is_anothers)
}
