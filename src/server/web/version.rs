//! A version: what it is, how to load it, and what reading and casting it found.

use axum::extract::State;
use axum::response::Redirect;
use maud::{Markup, html};

use super::frame::Page;
use super::jobs::{conversion, progress};
use super::lineage::Lineage;
use super::parts::{self, bytes, count, name, plain, sentence, table, tiles, time, version_url};
use super::snippets;
use super::tensors::{Listing, tensors};
use crate::manifest::Manifest;
use crate::records::{Job, Model, Reference, Status, Version, VersionRef, quoted};
use crate::server::api::extract::{Origin, Route};
use crate::server::api::query::Query;
use crate::server::api::{Answer, App};

const TIES: usize = 10;
const JOBS: u64 = 5;

/// The address that Hub clients print after a commit. Before the first weights, there is no version to show.
pub async fn of_commit(route: Route) -> Answer<Redirect> {
    let model = route.model()?;
    let page = match Reference::of_revision(route.text("revision").unwrap_or_default()) {
        Ok(Reference::Number(0)) | Err(_) => parts::model_url(&model),
        Ok(reference) => version_url(&VersionRef::new(&model, reference)),
    };
    Ok(Redirect::to(&page))
}

pub async fn version(
    State(app): State<App>,
    route: Route,
    Origin(origin): Origin,
    Query(listing): Query<Listing>,
) -> Answer<Page> {
    let at = route.at()?;
    let version = app.registry.models.version(&at).await?;
    let model = app.registry.models.model(&version.model).await?;
    let lineage = Lineage::of(&app, &route.caller, &model, &version).await?;
    let is_ready = version.status == Status::Ready;
    // Before any manifest is held, since planning a download may wait for memory.
    let loading = if is_ready {
        snippets::loading(&app, &origin, &at, &version).await?
    } else {
        html! {}
    };
    let source = app.registry.export.manifest(version.ids.source).await?;
    let files = files(&version, &source);
    let about = about(&version, &source, &lineage);
    drop(source);
    let weights = app.registry.export.manifest(version.ids.weights).await?;
    let jobs = jobs(&app, &version).await?;
    let summary = &version.summary;
    let body = html! {
        div.heading {
            h1 { a href=(parts::model_url(&version.model)) { (version.model) } span.muted { " / " } "v" (version.version) }
            div.badges { (parts::state(&version)) (parts::aliases(&model.name, &version.aliases)) (parts::tags(&version.tags)) }
        }
        @if is_ready { div.row.actions { (lineage.comparisons()) (promotion(&model, &version)) } }
        @if let Some(text) = &version.description { p.description { (text) } }
        (tiles(&[
            ("Parameters", count(summary.weights.parameters)),
            ("Tensors", count(summary.weights.tensors)),
            ("Uploaded", bytes(summary.files.iter().map(|file| file.size).sum())),
            ("Stored", bytes(version.stored_bytes)),
        ]))
        (readiness(&version, jobs.first()))
        @for warning in &summary.warnings { p.warning { (sentence(&warning.message)) "." } }
        (loading)
        div.columns {
            section { h2 { "About" } (about) }
            section { (metrics(&version)) (files) }
        }
        @for job in &jobs { (conversion(job, summary)) }
        @if !weights.weights.entries.is_empty() { (tensors(&version_url(&at), &weights, listing)?) }
    };
    Ok(Page::new(version.at(), body).live(version.status == Status::Converting).seen_by(&route.caller))
}

/// It leads to the alias's page, which has the gate's verdict and makes the move.
fn promotion(model: &Model, version: &Version) -> Markup {
    html! {
        form.row action={ (parts::model_url(&model.name)) "/aliases" } {
            input type="hidden" name="version" value=(version.version);
            input name="alias" list="aliases" placeholder="An alias, such as prod" aria-label="Alias" required;
            datalist #aliases { @for alias in model.aliases.keys() { option value=(alias) {} } }
            button { "Promote…" }
        }
    }
}

/// `job` is the one that makes its weights.
fn readiness(version: &Version, job: Option<&Job>) -> Markup {
    let is_derived = version.summary.derived.is_some();
    html! {
        @match version.status {
            Status::Ready => {}
            Status::Converting => div #progress .card.padded {
                @if let Some(job) = job { (progress(job)) }
                p.muted {
                    "This page follows it. "
                    @if is_derived { "The version has no weights until then." }
                    @else { "Until then only the uploaded files can be downloaded, and the tensors below are theirs." }
                }
            },
            Status::Failed if is_derived => p.warning { "Its job has failed, so it has no weights." },
            Status::Failed => p.warning { "Its cast has failed, so only the original can be downloaded. The tensors below are the original's." },
        }
    }
}

/// The job that made its weights, and the newest of the others, with their reports.
async fn jobs(app: &App, version: &Version) -> Answer<Vec<Job>> {
    let own = version.summary.job();
    let newest = app.registry.derive.jobs(Some(version.ids.version), None, i64::MAX, JOBS).await?;
    let mut jobs = Vec::new();
    for id in own.into_iter().chain(newest.iter().map(|job| job.id).filter(|&id| Some(id) != own)) {
        jobs.push(app.registry.derive.job(id).await?);
    }
    Ok(jobs)
}

fn about(version: &Version, source: &Manifest, lineage: &Lineage) -> Markup {
    let summary = &version.summary;
    let provenance = &version.summary.provenance;
    let ties = &summary.normalization.ties;
    let stripped = &summary.normalization.stripped;
    html! {
        dl.card.facts {
            dt { "Published" } dd { (time(version.created_at)) " UTC" }
            @if let Some(step) = version.step { dt { "Step" } dd { (step) } }
            (lineage.facts())
            dt { "Format" } dd { (summary.format) @if let Some(framework) = &provenance.framework { ", " (framework) } }
            dt { "Dtypes" } dd.badges { @for (dtype, tensors) in &summary.weights.dtypes { span.badge { (dtype) " × " (tensors) } } }
            @if let Some(key) = &summary.weights.key { dt { "Weights from" } dd { (name(key)) } }
            @if !stripped.is_empty() {
                dt { "Stripped" } dd { @for (segment, names) in stripped { div {
                    (name(segment)) " from " (count(*names)) " names"
                    @if let Some((old, new)) = source.renamed_by(segment) { ", as in " (name(&old)) " → " (name(new)) }
                } } }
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
            @if version.status == Status::Ready { dt { "Digest" } dd { code { (summary.weights.digest) } } }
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
    html! { h2 { @if version.summary.derived.is_some() { "Side files" } @else { "Uploaded files" } } (table(&["File", ">Size"], rows)) }
}
