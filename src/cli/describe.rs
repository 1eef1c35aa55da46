//! Models, versions and checkpoints as text for a terminal.

use std::fmt::Display;

use bytesize::ByteSize;
use indexmap::IndexMap;
use indicatif::HumanCount;
use reqwest::StatusCode;
use serde_json::json;

use crate::analysis::{Cell, Style, Table, TensorInfo, printable};
use crate::manifest::Inspection;
use crate::records::{AliasMove, KeptTensor, Model, Report, Summary, Time, Version, WeightsInfo, quoted};

fn listed(items: impl IntoIterator<Item = impl ToString>) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(", ")
}

fn assigned(pairs: impl IntoIterator<Item = (impl Display, impl Display)>) -> String {
    listed(pairs.into_iter().map(|(name, value)| format!("{name}={value}")))
}

fn minute(time: Time) -> Cell {
    Cell::word(format!("{:.16}Z", time.to_string()))
}

pub fn weights(weights: &WeightsInfo) -> String {
    let dtypes = listed(weights.dtypes.iter().map(|(dtype, count)| format!("{count} {dtype}")));
    let tensors = if weights.tensors == 1 { "tensor" } else { "tensors" };
    format!("{} {tensors} ({dtypes}), {} parameters", weights.tensors, HumanCount(weights.parameters))
}

/// What became of a publish.
pub fn outcome(status: StatusCode, version: &Version) -> String {
    let at = version.at();
    let weights = weights(&version.summary.weights);
    let head = match &version.job {
        Some(job) if version.summary.derived.is_some() => format!("queued {at}; job {} makes it", job.id),
        Some(job) => format!("stored {at}; job {} casts it", job.id),
        None if version.version == 0 => format!("would publish a version of {}", version.model),
        None if status == StatusCode::CREATED => format!("published {at}"),
        None => format!("{at} already has these weights"),
    };
    let aliases = if version.aliases.is_empty() { String::new() } else { format!(" ({})", version.aliases.join(", ")) };
    let stored = Some(ByteSize(version.stored_bytes)).filter(|_| status == StatusCode::CREATED);
    format!("{head}{aliases}: {weights}{}", stored.map(|size| format!("; {size} stored")).unwrap_or_default())
}

/// What a conversion did, in a few lines.
pub fn report(report: &Report) -> String {
    let Report { device, backend, total, tensors, kept, .. } = report;
    let loss = total.as_ref().map(|total| format!(", with a relative error of {:.4}", total.relative_l2.0));
    let mut text = format!("converted {} tensors on {device} ({backend}){}", tensors.len(), loss.unwrap_or_default());
    let mut by_reason = IndexMap::<String, Vec<&str>>::new();
    for KeptTensor { name, reason } in kept {
        by_reason.entry(json!(reason).as_str().unwrap_or_default().into()).or_default().push(name);
    }
    text.extend(by_reason.into_iter().map(|(reason, names)| format!("\nleft alone ({reason}): {}", quoted(names))));
    text
}

pub fn models(models: Vec<Model>) -> String {
    let rows = models.into_iter().map(|model| {
        vec![
            Cell::name(model.name),
            Cell::count(model.versions as i64),
            Cell::count(model.latest),
            minute(model.updated_at),
            Cell::word(ByteSize(model.logical_bytes)),
            Cell::word(ByteSize(model.stored_bytes)),
            Cell::name(assigned(model.aliases)),
        ]
    });
    Table::new(&["model", "versions", "latest", "updated", "uploaded", "stored", "aliases"], rows).render(Style::Text)
}

/// With `across`, each is named with its model.
pub fn versions(versions: Vec<Version>, across: bool) -> String {
    let rows = versions.into_iter().map(|version| {
        let status =
            version.deleted_at.map_or(version.status.name().into(), |at| format!("deleted {:.16}Z", at.to_string()));
        vec![
            if across { Cell::name(version.at()) } else { Cell::count(version.version) },
            Cell::word(if version.locked { format!("{status}, locked") } else { status }),
            minute(version.created_at),
            Cell::count(version.step),
            Cell::word(listed(version.summary.weights.dtypes.keys())),
            Cell::word(ByteSize(version.stored_bytes)),
            Cell::name(listed(version.aliases)),
            Cell::name(assigned(version.metrics)),
            Cell::name(assigned(version.tags)),
        ]
    });
    let header = &["version", "status", "created", "step", "dtypes", "stored", "aliases", "metrics", "tags"];
    Table::new(header, rows).render(Style::Text)
}

pub fn moves(moves: &[AliasMove]) -> String {
    let rows = moves.iter().map(|entry| {
        vec![
            minute(entry.at),
            Cell::count(entry.from),
            Cell::count(entry.to),
            Cell::word(entry.cause.name()),
            Cell::name(&entry.actor),
            Cell::name(listed(&entry.override_reason)),
        ]
    });
    Table::new(&["at", "from", "to", "cause", "by", "override"], rows).render(Style::Text)
}

/// Those that have a value, a line each.
fn facts(facts: &[(&str, String)]) -> String {
    let given = facts.iter().filter(|(_, value)| !value.is_empty());
    given.map(|(name, value)| format!("{name:<12}{}\n", printable(value))).collect()
}

pub fn labels(version: &Version) -> String {
    facts(&[
        ("version", version.at().to_string()),
        ("tags", assigned(&version.tags)),
        ("metrics", assigned(&version.metrics)),
        ("description", listed(&version.description)),
    ])
}

pub fn inspection(inspection: &Inspection, tensors: Vec<TensorInfo>) -> String {
    let Summary { format, files, weights: found, normalization, provenance, components, .. } = &inspection.summary;
    let facts = facts(&[
        ("format", format.clone()),
        ("framework", provenance.framework.clone().unwrap_or_default()),
        ("files", listed(files.iter().map(|file| format!("{} ({})", file.name, ByteSize(file.size))))),
        ("components", listed(components)),
        ("key", found.key.clone().unwrap_or_default()),
        ("weights", weights(found)),
        ("digest", found.digest.to_string()),
        ("stripped", listed(normalization.stripped.iter().map(|(name, count)| format!("{name} from {count} names")))),
        ("ties", listed(normalization.ties.iter().map(|names| names.join(" = ")))),
        ("other keys", listed(provenance.groups.iter().map(|group| &group.key))),
        ("step", listed(inspection.scores.step)),
        ("metrics", assigned(&inspection.scores.metrics)),
    ]);
    let rows = tensors.into_iter().map(|tensor| {
        let unusual = |count: u64| Cell::count((count > 0).then_some(count as i64));
        let kind = tensor.kind.map(|kind| kind.describe().to_string());
        let shape = tensor.shape.map(|shape| format!("{shape:?}"));
        [Cell::Name(tensor.name), Cell::word(listed(tensor.dtype)), Cell::word(listed(shape.or(kind)))]
            .into_iter()
            .chain([tensor.min, tensor.max, tensor.mean, tensor.std].map(Cell::Number))
            .chain([tensor.nan, tensor.inf].map(unusual))
            .collect()
    });
    let header = &["tensor", "dtype", "shape", "min", "max", "mean", "std", "NaN", "inf"];
    format!("{facts}\n{}", Table::new(header, rows).render(Style::Text))
}
