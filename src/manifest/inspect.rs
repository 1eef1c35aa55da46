//! Reads an upload into a manifest and a summary, storing nothing. Every refusal of a file comes from here.

use std::collections::{BTreeMap, HashMap};
use std::path::PathBuf;
use std::sync::Arc;

use super::facts::{Facts, bounded_json};
use super::scan::{Scans, Spooled, cut, scan};
use super::{Item, Manifest};
use crate::catalog::{FileInfo, Label, Normalization, Summary};
use crate::cpu;
use crate::error::{Error, Result};
use crate::formats::{self, Checkpoint, Opened, ReadError, Region, Scratch, Upload, limits};
use crate::normalize::{self, Flattened, Naming};
use crate::stopwatch::Stopwatch;
use crate::tensor::{Digest, Opaque, Real, Value, View, Warning, quoted};

/// How to read an upload.
#[derive(Debug, Clone, Default)]
pub struct Reading {
    pub weights: Option<String>,
    pub key: Option<String>,
    pub naming: Naming,
}

pub struct Inspection {
    pub manifest: Manifest,
    pub summary: Summary,
    pub step: Option<i64>,
    pub metrics: BTreeMap<Label, Real>,
    /// Every chunk. Those of one storage are consecutive and in order.
    pub chunks: Vec<Spooled>,
    /// The storages that tensors are views on.
    pub regions: Vec<Region>,
}

/// A checkpoint's tensors, chosen and named. The manifest has no storages, files or hashes yet.
pub(super) struct Outline {
    pub manifest: Manifest,
    pub views: Vec<View>,
    facts: Facts,
    stripped: BTreeMap<String, u64>,
    warnings: Vec<Warning>,
}

struct Structure {
    outline: Outline,
    storages: Vec<formats::Storage>,
    chunks: Vec<Spooled>,
    format: String,
}

pub async fn inspect(
    upload: Upload,
    reading: Reading,
    spool: PathBuf,
    scans: Arc<Scans>,
    stopwatch: &mut Stopwatch,
) -> Result<Inspection> {
    let files = upload
        .files
        .iter()
        .map(|file| FileInfo { name: file.name.clone(), size: file.region.len(), sha256: file.sha256 })
        .collect();
    let Structure { outline: Outline { mut manifest, views, facts, stripped, warnings }, storages, chunks, format } =
        cpu::run(move || structure(&upload, reading, &spool)).await?;
    stopwatch.lap("parse");
    let chunks = scan(&storages, views, chunks, scans, &mut manifest).await?;
    let summarize = move || {
        let mut warnings = warnings;
        let broken: Vec<&str> = manifest
            .dense()
            .filter(|(.., tensor)| tensor.stats.nan + tensor.stats.inf > 0)
            .map(|(name, ..)| name)
            .collect();
        if !broken.is_empty() {
            warnings
                .push(Warning::new("non_finite", format!("there are NaN or infinite values in {}", quoted(broken))));
        }
        let normalization = Normalization { stripped, ties: manifest.ties(), cast: None };
        let summary = Summary {
            format,
            files,
            original_kept: true,
            weights: manifest.weights_info(),
            normalization,
            provenance: facts.provenance,
            warnings,
        };
        let regions = storages.into_iter().map(|storage| storage.region).collect();
        Inspection { manifest, summary, step: facts.step, metrics: facts.metrics, chunks, regions }
    };
    let inspection = cpu::run(summarize).await;
    stopwatch.lap("scan");
    Ok(inspection)
}

fn structure(upload: &Upload, reading: Reading, spool: &std::path::Path) -> Result<Structure> {
    let limit = limits::expansion(upload.size());
    let Opened { mut checkpoint, side_storages } =
        upload.open(reading.weights.as_deref(), &Scratch::new(spool, limit)?)?;
    let mut outline = outline(&mut checkpoint, reading, limit)?;
    let Outline { manifest, views, .. } = &mut outline;
    manifest.opaque = Some(Digest::of_digests(checkpoint.files.iter().map(|&index| &upload.files[index].sha256)));
    let mut storages = checkpoint.storages;
    storages.extend(side_storages.into_iter().map(|storage| formats::Storage { crc32: None, ..storage }));
    let mut used = vec![false; storages.len()];
    views.iter().for_each(|view| used[view.storage as usize] = true);
    let chunks = cut(upload, &storages, &used, manifest, |index| !checkpoint.files.contains(&index));
    Ok(Structure { outline, storages, chunks, format: checkpoint.format })
}

/// `limit` is the most bytes that the tensors may hold.
pub(super) fn outline(checkpoint: &mut Checkpoint, reading: Reading, limit: u64) -> Result<Outline> {
    let root = normalize::as_group(std::mem::take(&mut checkpoint.root));
    let flat = if root.tensors() == 0 { Flattened::default() } else { Flattened::of(&root)? };
    let selection = normalize::select(&root, &flat, reading.key.as_deref().or(checkpoint.weights_key.as_deref()))?;
    let facts = Facts::gather(checkpoint, &root, &flat, &selection);

    let mut manifest =
        Manifest { naming: reading.naming, metadata: checkpoint.metadata.clone(), ..Manifest::default() };
    let (mut views, mut indices, mut listed) = (Vec::new(), HashMap::new(), 0u64);
    for (path, value) in &flat.leaves {
        let item = match value {
            Value::Tensor(view) => {
                listed = listed.saturating_add(view.len());
                Item::Tensor(*indices.entry(&**view).or_insert_with(|| {
                    views.push(View::clone(view));
                    views.len() as u32 - 1
                }))
            }
            Value::Opaque(kind) => Item::Opaque(*kind),
            _ => continue,
        };
        manifest.entries.push((path.clone(), item));
    }
    let distinct = views.iter().fold(0u64, |sum, view| sum.saturating_add(view.len()));
    let stored = checkpoint.storages.iter().map(|storage| storage.region.len()).sum::<u64>();
    // Tied names cost nothing to store, but each is written out in most downloads.
    if distinct.max(stored).max(listed / 8) > limit {
        return Err(Error::Read(ReadError::Limit {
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

    let (weights, renamed) = manifest.name(selection.key, selection.members, |index| &views[index])?;
    let mut warnings = [std::mem::take(&mut checkpoint.warnings), selection.warnings, renamed.warnings].concat();
    let opaque = |uninitialized: bool| {
        let names = weights.entries.iter().filter(
            |weight| matches!(weight.item, Item::Opaque(kind) if (kind == Opaque::Uninitialized) == uninitialized),
        );
        Some(quoted(names.map(|weight| &weight.name))).filter(|names| !names.is_empty())
    };
    warnings.extend(opaque(false).map(|names| {
        Warning::new(
            "opaque_entries",
            format!("only the original can carry {names}; other downloads must `exclude` them"),
        )
    }));
    warnings.extend(opaque(true).map(|names| {
        Warning::new("uninitialized", format!("{names} had no values yet; only npz downloads list them"))
    }));
    if facts.provenance.unsafe_to_load {
        let globals = quoted(&facts.provenance.globals);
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
    Ok(Outline { manifest, views, facts, stripped: renamed.stripped, warnings })
}
