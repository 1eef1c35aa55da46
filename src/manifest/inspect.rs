//! Reads an upload into a manifest and a summary, storing nothing. Every refusal of a file comes from here.

use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::cut::{Spooled, cut, split};
use super::provenance::{Beside, bounded_json, provenance};
use super::scan::{Scanned, Scope, scan};
use super::{Item, Manifest, Scores, StatedBase, config};
use super::{ManifestError, Reading, Result, Weights};
use crate::cpu;
use crate::formats::{self, Checkpoint, ReadError, Scratch, Upload, UploadedFile, limits};
use crate::normalize::{self, Flattened, ModelSave, Naming, NormalizeError, Opened, Selection};
use crate::records::{Digest, FileInfo, Normalization, Provenance, Summary, Warning, component_prefix, quoted};
use crate::tensor::{Opaque, Value};

pub struct Inspection {
    pub manifest: Manifest,
    pub summary: Summary,
    pub scores: Scores,
    /// Present if it is an adapter.
    pub stated_base: Option<StatedBase>,
    /// Every chunk. Those of one storage are consecutive and in order.
    pub chunks: Vec<Spooled>,
}

/// A checkpoint's tensors, chosen and named. The manifest has no storages, files, hashes or statistics yet.
pub(super) struct Outline {
    pub manifest: Manifest,
    stripped: BTreeMap<String, u64>,
    warnings: Vec<Warning>,
}

/// An upload whose structure has been read, but not its tensors' values.
pub struct Parsed {
    outline: Outline,
    scores: Scores,
    provenance: Provenance,
    components: Vec<String>,
    stated_base: Option<StatedBase>,
    /// What tensors are views on.
    pub storages: Arc<[formats::Storage]>,
    chunks: Vec<Spooled>,
    files: Vec<FileInfo>,
    format: String,
}

impl Parsed {
    pub async fn of(upload: Upload, reading: Reading, spool: PathBuf) -> Result<Self> {
        let scratch = scratch_for(&upload, &spool)?;
        cpu::run_apart(move || parse(&upload, reading, &scratch)).await
    }

    /// An upload of side files alone, for a checkpoint that is stored as `source`.
    pub async fn beside(upload: Upload, checkpoint: String, source: Arc<Manifest>, spool: PathBuf) -> Result<Self> {
        let scratch = scratch_for(&upload, &spool)?;
        let parse = move || {
            let opened = normalize::open_beside(&upload, checkpoint, &scratch)?;
            let mut warnings = opened.checkpoint.warnings.clone();
            warnings.extend(config::check_layers(&upload, &opened.checkpoint.name, &source.weights)?);
            let outline = Outline { manifest: Manifest::default(), stripped: BTreeMap::new(), warnings };
            Self::cut(&upload, &opened, outline, Scores::default(), Provenance::default())
        };
        cpu::run_apart(parse).await
    }

    fn cut(
        upload: &Upload,
        opened: &Opened,
        mut outline: Outline,
        scores: Scores,
        provenance: Provenance,
    ) -> Result<Self> {
        let checkpoint = &opened.checkpoint;
        // The storages of side files only guide how those are cut.
        let side_storages = opened.others.iter().flat_map(|other| &other.storages);
        let side_storages = side_storages.map(|storage| formats::Storage { crc32: None, ..storage.clone() });
        let mut storages: Vec<_> = checkpoint.storages.iter().cloned().chain(side_storages).collect();
        split(&mut storages, &mut outline.manifest.tensors);
        Ok(Self {
            chunks: cut(upload, &storages, &mut outline.manifest, opened),
            outline,
            scores,
            provenance,
            components: checkpoint.components.clone(),
            stated_base: StatedBase::of(upload, &checkpoint.name)?,
            storages: storages.into(),
            files: upload.files.iter().map(UploadedFile::info).collect(),
            format: checkpoint.format.clone(),
        })
    }

    /// It has no hashes or statistics.
    pub fn manifest(&self) -> &Manifest {
        &self.outline.manifest
    }

    pub async fn scan(self, scope: Scope) -> Result<Inspection> {
        let Self { outline, scores, provenance, components, stated_base, storages, chunks, files, format } = self;
        let Outline { mut manifest, stripped, mut warnings } = outline;
        let chunks = scan(&storages, chunks, scope, &mut manifest).await?;
        let weight = manifest.weight();
        let summarize = move || {
            let broken = quoted(manifest.non_finite());
            if !broken.is_empty() {
                warnings.push(Warning::new("non_finite", format!("there are NaN or infinite values in {broken}")));
            }
            let normalization = Normalization { stripped, ties: manifest.ties(), cast: None };
            let weights = manifest.weights_info();
            let summary = Summary {
                format,
                files,
                original_kept: true,
                weights,
                normalization,
                provenance,
                derived: None,
                components,
                base: None,
                warnings,
            };
            Inspection { manifest, summary, scores, stated_base, chunks }
        };
        Ok(cpu::run_sized(weight, summarize).await)
    }
}

fn scratch_for(upload: &Upload, spool: &Path) -> Result<Scratch> {
    Ok(Scratch::new(spool, limits::expansion(upload.size())).map_err(ReadError::Spool)?)
}

pub async fn find_models(upload: Upload, spool: PathBuf) -> Result<Vec<ModelSave>> {
    let scratch = scratch_for(&upload, &spool)?;
    Ok(cpu::run_apart(move || normalize::models(&upload, &scratch)).await?)
}

pub(super) fn parse(upload: &Upload, reading: Reading, scratch: &Scratch) -> Result<Parsed> {
    let naming = reading.naming()?;
    let limit = limits::expansion(upload.size());
    let opened = normalize::open(upload, reading.wanted(), scratch)?;
    let checkpoint = &opened.checkpoint;
    let flat = Flattened::of(&checkpoint.root)?;
    let selection = normalize::select(checkpoint, &flat, reading.key.as_deref())?;
    let beside = Beside::of(checkpoint, &flat, &selection);
    let scores = Scores::of(upload, &opened, &beside, selection.key.as_deref())?;
    let provenance = provenance(checkpoint, &beside, &flat, &selection);

    let mut outline = outline(checkpoint, &flat, selection, naming, limit)?;
    let Outline { manifest, warnings, .. } = &mut outline;
    warnings.extend(config::check_layers(upload, &checkpoint.name, &manifest.weights)?);
    warnings.extend(scores.warnings());
    manifest.opaque = Some(Digest::of_digests(checkpoint.files.iter().map(|&index| &upload.files[index].sha256)));
    Parsed::cut(upload, &opened, outline, scores, provenance)
}

/// `limit` is the most bytes that the tensors may hold.
pub(super) fn outline(
    checkpoint: &Checkpoint,
    flat: &Flattened,
    selection: Selection,
    naming: Naming,
    limit: u64,
) -> Result<Outline> {
    let mut manifest = Manifest { naming, metadata: checkpoint.metadata.clone(), ..Manifest::default() };
    let mut layouts = Vec::new();
    let mut indices = HashMap::new();
    let mut listed = 0u64;
    for (path, value) in &flat.leaves {
        let item = match value {
            Value::Tensor(layout) => {
                listed = listed.saturating_add(layout.len());
                Item::Tensor(*indices.entry(&**layout).or_insert_with(|| {
                    layouts.push(&**layout);
                    layouts.len() as u32 - 1
                }))
            }
            Value::Opaque(kind) => Item::Opaque(*kind),
            _ => continue,
        };
        manifest.entries.push((path.clone(), item));
    }
    let distinct = layouts.iter().fold(0u64, |sum, layout| sum.saturating_add(layout.len()));
    let stored = checkpoint.storages.iter().map(|storage| storage.region.len()).sum::<u64>();
    // Tied names cost nothing to store, but each is written out in most downloads.
    if distinct.max(stored).max(listed / 8) > limit {
        return Err(ManifestError::Read(ReadError::Limit {
            what: "the expansion of the file by zero strides or shared storages, in bytes,",
            limit,
        }));
    }
    let mut budget = 64 << 20;
    manifest.modules = flat
        .modules
        .iter()
        .map(|(path, record)| (path.clone(), bounded_json(checkpoint, record, &mut budget)))
        .collect();

    let (weights, renamed) = manifest.name(selection.key, selection.members, |index| layouts[index].shape())?;
    check_components(checkpoint, &weights)?;
    let mut warnings = [checkpoint.warnings.clone(), selection.warnings, renamed.warnings].concat();
    let mut opaque = BTreeMap::<Opaque, Vec<&str>>::new();
    for weight in &weights.entries {
        if let Item::Opaque(kind) = weight.item {
            opaque.entry(kind).or_default().push(&weight.name);
        }
    }
    warnings.extend(opaque.into_iter().map(|(kind, names)| opaque_warning(kind, &quoted(names))));
    if !checkpoint.globals.is_empty() {
        let globals = quoted(&checkpoint.globals);
        let message = format!(
            "the original is unsafe for `torch.load` or `pickle.load`, which would import and call {globals}; nothing was run here, and the other download formats are safe"
        );
        warnings.push(Warning::new("unsafe_pickle", message));
    }
    let unused = manifest
        .naming
        .strip
        .iter()
        .filter(|prefix| !prefix.split('.').any(|segment| renamed.stripped.contains_key(segment)));
    warnings.extend(
        unused.map(|prefix| Warning::new("strip_unused", format!("no name starts with the segment `{prefix}`"))),
    );
    manifest.weights = weights;
    manifest.tensors = layouts.into_iter().map(|layout| Scanned::default().tensor(layout.clone())).collect();
    Ok(Outline { manifest, stripped: renamed.stripped, warnings })
}

/// Each component is served as the weights that start with its prefix, so those must be all its own, and no others.
fn check_components(checkpoint: &Checkpoint, weights: &Weights) -> Result<(), NormalizeError> {
    for component in &checkpoint.components {
        let prefix = component_prefix(component);
        let Some(key) = prefix.strip_suffix('.') else { continue };
        let named = weights.entries.iter().filter(|weight| weight.name.starts_with(&prefix)).count();
        if checkpoint.root.get(key).map(Value::tensors) != Some(named as u64) {
            return Err(NormalizeError::ComponentNames(component.clone()));
        }
    }
    Ok(())
}

fn opaque_warning(kind: Opaque, names: &str) -> Warning {
    if kind == Opaque::Uninitialized {
        return Warning::new("uninitialized", format!("{names} had no values yet; only npz downloads list them"));
    }
    let message =
        format!("only the original can carry {names} ({}); other downloads must `exclude` them", kind.describe());
    Warning::new("opaque_entries", message)
}
