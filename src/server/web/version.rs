//! A version: what it is, how to load it, and what reading and casting it found.

use axum::extract::State;
use maud::{Markup, html};

use super::frame::Page;
use super::parts::{self, bytes, count, name, number, plain, sentence, table, tiles, time, url, version_url};
use super::snippets;
use super::tensors::{Listing, tensors};
use crate::manifest::Manifest;
use crate::records::{CastReport, Job, Kept, Status, Version, VersionRef, quoted};
use crate::server::api::extract::{Origin, Route};
use crate::server::api::query::Query;
use crate::server::api::{Answer, App};

const CAST_ROWS: usize = 10;
const TIES: usize = 10;
const JOBS: u64 = 5;

pub async fn version(
    State(app): State<App>,
    route: Route,
    Origin(origin): Origin,
    Query(listing): Query<Listing>,
) -> Answer<Page> {
    let at = route.at()?;
    let version = app.registry.models.version(&at).await?;
    let files = files(&version, &*app.registry.export.manifest(version.ids.source).await?);
    let weights = app.registry.export.manifest(version.ids.weights).await?;
    let jobs = jobs(&app, &version).await?;
    let summary = &version.summary;
    let download = format!("/v1{}/download", version_url(&version.at()));
    let is_ready = version.status == Status::Ready;
    let body = html! {
        div.heading {
            h1 { a href={ "/models/" (version.model) } { (version.model) } span.muted { " / " } "v" (version.version) }
            div.badges { (parts::status(version.status)) (parts::aliases(&version.aliases)) (parts::tags(&version.tags)) }
            @if let Some(parent) = &version.parent {
                a.button href=(url("/diff", &[("from", parent), ("to", &version.at().to_string())])) { "Compare with " (parent) }
            }
        }
        @if let Some(text) = &version.description { p.description { (text) } }
        (tiles(&[
            ("Parameters", count(summary.weights.parameters)),
            ("Tensors", count(summary.weights.tensors)),
            ("Uploaded", bytes(summary.files.iter().map(|file| file.size).sum())),
            ("Added to the store", bytes(version.stored_bytes)),
        ]))
        @if !is_ready {
            p.warning { "Its cast has not succeeded, so only the original can be downloaded. The tensors below are the original's." }
        }
        @for warning in &summary.warnings { p.warning { (sentence(&warning.message)) "." } }
        @if is_ready {
            div.heading {
                h2 { "Load" }
                p.row {
                    span.muted { "Download" }
                    @for format in ["safetensors", "pt", "npz"] { a.button href={ (download) "?format=" (format) } { (format) } }
                }
            }
            (snippets::loading(&origin, app.admission.auth, &at, &version))
        }
        div.columns {
            section { h2 { "About" } (about(&version)) }
            section { (metrics(&version)) (files) }
        }
        @for job in &jobs { (cast(job)) }
        (tensors(&version_url(&at), &weights, listing)?)
    };
    Ok(Page::new(version.at(), body).seen_by(&route.caller))
}

/// The cast made at publish, and the newest of the others, with their reports.
async fn jobs(app: &App, version: &Version) -> Answer<Vec<Job>> {
    let own = version.summary.normalization.cast.as_ref().and_then(|cast| cast.job);
    let newest = app.registry.derive.jobs(Some(version.ids.version), None, i64::MAX, JOBS).await?;
    let mut jobs = Vec::new();
    for id in own.into_iter().chain(newest.iter().map(|job| job.id).filter(|&id| Some(id) != own)) {
        jobs.push(app.registry.derive.job(id).await?);
    }
    Ok(jobs)
}

fn about(version: &Version) -> Markup {
    let summary = &version.summary;
    let provenance = &version.summary.provenance;
    let ties = &summary.normalization.ties;
    let stripped = &summary.normalization.stripped;
    html! {
        dl.card.facts {
            dt { "Published" } dd { (time(version.created_at)) " UTC" }
            @if let Some(step) = version.step { dt { "Step" } dd { (step) } }
            @if let Some(parent) = version.parent.as_ref().and_then(|parent| parent.parse::<VersionRef>().ok()) {
                dt { "Parent" } dd { a href=(version_url(&parent)) { (parent) } }
            }
            dt { "Format" } dd { (summary.format) @if let Some(framework) = &provenance.framework { ", " (framework) } }
            dt { "Dtypes" } dd.badges { @for (dtype, tensors) in &summary.weights.dtypes { span.badge { (dtype) " × " (tensors) } } }
            @if let Some(key) = &summary.weights.key { dt { "Weights from" } dd { (name(key)) } }
            @if !stripped.is_empty() {
                dt { "Stripped" } dd { @for (segment, names) in stripped { div { (name(segment)) " from " (names) " names" } } }
            }
            @if !ties.is_empty() {
                dt { "Tied" }
                dd {
                    @for names in ties.iter().take(TIES) { div { (sentence(&quoted(names))) } }
                    @if ties.len() > TIES { div { "and " (ties.len() - TIES) " more sets" } }
                }
            }
            @if !provenance.groups.is_empty() {
                dt { "Other groups" }
                dd { @for group in &provenance.groups { div { (name(&group.key)) ", " (count(group.tensors)) " tensors" } } }
            }
            dt { "Digest" } dd { code { (summary.weights.digest) } }
            @if !provenance.values.is_empty() {
                dt { "Other values" }
                dd { details open[provenance.values.len() < 4] {
                    summary { (provenance.values.len()) " in the checkpoint" }
                    @for (key, value) in &provenance.values { div { (name(key)) " = " code { (plain(value)) } } }
                } }
            }
        }
    }
}

fn metrics(version: &Version) -> Markup {
    let rows = html! { @for (metric, value) in &version.metrics { tr { td { (name(metric)) } td.num { (value) } } } };
    html! { @if !version.metrics.is_empty() { h2 { "Metrics" } (table(&["Metric", ">Value"], rows)) } }
}

fn files(version: &Version, source: &Manifest) -> Markup {
    let folder = format!("/v1{}/files", version_url(&version.at()));
    let href = |name: &str| {
        let encode = |segment| percent_encoding::utf8_percent_encode(segment, percent_encoding::NON_ALPHANUMERIC);
        name.split('/').fold(folder.clone(), |path, segment| format!("{path}/{}", encode(segment)))
    };
    let rows = html! {
        @for file in &version.summary.files {
            tr {
                td {
                    @if source.files.iter().any(|kept| kept.name == file.name) {
                        a href=(href(&file.name)) { (name(&file.name)) }
                    } @else {
                        (name(&file.name)) " " span.badge { "not kept" }
                    }
                }
                td.num { (bytes(file.size)) }
            }
        }
    };
    html! { h2 { "Uploaded files" } (table(&["File", ">Size"], rows)) }
}

fn cast(job: &Job) -> Markup {
    html! {
        section.cast {
            div.heading {
                h2 { "Cast to " (job.cast.dtype) }
                a href={ "/v1/jobs/" (job.id) } { "Job " (job.id) ": " (job.status.name()) }
            }
            @match (&job.report, &job.error) {
                (Some(found), _) => (report(found)),
                (None, Some(error)) => p.warning { (sentence(error)) },
                (None, None) => p.card.padded { (format!("{:.0}% done.", 100.0 * job.progress)) },
            }
        }
    }
}

fn report(report: &CastReport) -> Markup {
    let mut worst: Vec<_> = report.tensors.iter().collect();
    worst.sort_by(|a, b| b.loss.relative_l2.0.total_cmp(&a.loss.relative_l2.0));
    let rows = html! {
        @for tensor in worst.iter().take(CAST_ROWS) {
            tr {
                td.wide { (name(&tensor.name)) }
                td.tight { (tensor.from) " → " (tensor.to) }
                td.num { (number(tensor.loss.relative_l2)) }
                td.num { (number(tensor.loss.max_abs_error)) }
                td.num.alarm[tensor.loss.overflowed > 0] { (count(tensor.loss.overflowed)) }
                td.num { (count(tensor.loss.flushed_to_zero)) }
            }
        }
    };
    let reasons = [
        (Kept::Keep, "by request"),
        (Kept::Normalization, "as normalization layers"),
        (Kept::Overflow, "because they would overflow"),
        (Kept::MasterParameters, "as master parameters"),
    ];
    html! {
        (tiles(&[
            ("Relative L2 error", number(report.total.relative_l2)),
            ("Largest error", number(report.total.max_abs_error)),
            ("Overflowed", count(report.total.overflowed)),
            ("Flushed to zero", count(report.total.flushed_to_zero)),
        ]))
        p.muted {
            (count(worst.len() as u64)) " tensors were cast on " (report.device) " (" (report.backend) ")."
            @if worst.len() > CAST_ROWS { " These lost the most." }
        }
        @if !worst.is_empty() {
            (table(&["Tensor", "Cast", ">Relative L2", ">Largest error", ">Overflowed", ">Flushed"], rows))
        }
        @for (reason, why) in reasons {
            @let names: Vec<_> = report.kept.iter().filter(|kept| kept.reason == reason).map(|kept| &kept.name).collect();
            @if !names.is_empty() {
                details { summary { (names.len()) " left as they were, " (why) } p { (sentence(&quoted(names))) } }
            }
        }
    }
}
