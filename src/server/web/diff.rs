//! Two versions compared.

use std::collections::BTreeMap;

use axum::extract::State;
use maud::{Markup, html};
use serde::Deserialize;

use super::frame::Page;
use super::heat::heat_map;
use super::parts::{count, name, number, pager, percent, plain, table, tiles, url, version_url};
use crate::analysis::diff::text::note;
use crate::analysis::diff::{Change, Diff, Scope, TensorDiff};
use crate::analysis::printable;
use crate::cpu;
use crate::records::VersionRef;
use crate::server::api::extract::Route;
use crate::server::api::paging::Window;
use crate::server::api::query::Query;
use crate::server::api::{Answer, App, Problem};

const TENSORS: u64 = 50;

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Sides {
    from: String,
    to: String,
    cursor: Option<String>,
}

pub async fn diff(State(app): State<App>, route: Route, Query(sides): Query<Sides>) -> Answer<Page> {
    let form = html! {
        form.row.sides action="/diff" {
            input name="from" value=(sides.from) placeholder="model@1" aria-label="From" required;
            span.muted { "→" }
            input name="to" value=(sides.to) placeholder="model@latest" aria-label="To" required;
            button { "Compare" }
        }
    };
    if sides.from.is_empty() || sides.to.is_empty() {
        let body = html! {
            h1 { "Compare" }
            section.card.padded {
                p { "Name two versions, of the same model or of different ones, each by its number or an alias." }
                (form)
            }
        };
        return Ok(Page::new("Compare", body).seen_by(&route.caller));
    }
    let resolve = async |text: &str| -> Answer<_> {
        let at: VersionRef = text.trim().parse().map_err(Problem::invalid)?;
        route.caller.reach(&at.model)?;
        Ok(app.registry.models.version(&at).await?)
    };
    let old = resolve(&sides.from).await?;
    let new = resolve(&sides.to).await?;
    let window = Window::new(None, sides.cursor, TENSORS)?;
    let diff = app.registry.export.diff(&old, &new, Scope::default()).await?;
    let weights = app.registry.export.weights(&new).await?;
    let (heat, diff) = cpu::run_sized(weights.weight(), move || (heat_map(&diff, &weights), diff)).await;
    let page = window.counted(diff.tensors.iter().skip(window.skip()));
    let pair = [("from", diff.from.as_str()), ("to", diff.to.as_str())];
    let body = html! {
        div.heading {
            h1 { a href=(version_url(&old.at())) { (diff.from) } span.muted { " → " } a href=(version_url(&new.at())) { (diff.to) } }
            (form)
        }
        (overview(&diff))
        @if diff.tensors.is_empty() {
            p.card.padded {
                @if diff.identical || !diff.same_weights { "The weights are identical." }
                @else { "The checkpoints have the same weights, but their side files differ." }
            }
        } @else {
            (heat)
        }
        div.columns {
            (metrics(&diff))
            (changes("Tags", &diff.tags))
            (changes("Other values", &diff.hyperparameters))
            (files(&diff))
            @for file in &diff.files {
                @if let Some(fields) = &file.fields { (changes(&printable(&file.name), fields)) }
            }
        }
        @if !page.items.is_empty() {
            section #tensors {
                div.heading {
                    h2 { "Tensors, largest change first" }
                    a href=(url("/v1/diff", &[pair[0], pair[1], ("format", "markdown")])) { "As Markdown" }
                }
                (tensors(&page.items))
                (pager(window.cursor, page.next.as_deref(), |cursor| {
                    url("/diff", &[pair[0], pair[1], ("cursor", cursor)]) + "#tensors"
                }))
            }
        }
    };
    Ok(Page::new(format!("{} → {}", diff.from, diff.to), body).seen_by(&route.caller))
}

fn overview(diff: &Diff) -> Markup {
    let counts = &diff.summary;
    let total = diff.total;
    let structure = [
        ("Added", counts.added),
        ("Removed", counts.removed),
        ("Reshaped", counts.reshaped),
        ("Renamed", counts.renamed),
    ];
    let mut figures = vec![
        ("Tensors changed", format!("{} of {}", count(counts.changed), count(counts.changed + counts.unchanged))),
        ("Values changed", percent(total.changed_fraction)),
        ("Relative L2", percent(total.relative_l2.0)),
        ("Largest change", number(total.max_abs)),
    ];
    figures.extend(structure.into_iter().filter(|(_, found)| *found > 0).map(|(what, found)| (what, count(found))));
    html! {
        (tiles(&figures))
        @if total.non_finite > 0 { p.warning { "Changed values that are NaN or infinite on one side: " (count(total.non_finite)) "." } }
    }
}

fn tensors(tensors: &[&TensorDiff]) -> Markup {
    let rows = html! {
        @for tensor in tensors {
            tr {
                td.wide { (name(&tensor.name)) }
                td.tight { (tensor.status.name()) " " span.muted { (printable(&note(tensor))) } }
                @if let Some(size) = tensor.size {
                    td.num.alarm[size.non_finite > 0] { (percent(size.relative_l2.0)) }
                    td.num { (number(size.max_abs)) }
                    td.num { @if let Some(cosine) = size.cosine { (cosine) } }
                    td.num { (percent(size.changed_fraction)) }
                } @else {
                    td colspan="4" {}
                }
            }
        }
    };
    table(&["Tensor", "Status", ">Relative L2", ">Largest change", ">Cosine", ">Values changed"], rows)
}

fn metrics(diff: &Diff) -> Markup {
    let rows = html! {
        @for (metric, change) in &diff.metrics {
            tr {
                td { (name(metric)) }
                td.num { (number(change.from)) }
                td.num { (number(change.to)) }
                td.num { @if change.delta.is_some_and(|delta| delta.0 > 0.0) { "+" } (number(change.delta)) }
            }
        }
    };
    html! { @if !diff.metrics.is_empty() { section { h2 { "Metrics" } (table(&["Metric", ">From", ">To", ">Change"], rows)) } } }
}

fn files(diff: &Diff) -> Markup {
    let rows = html! {
        @for file in diff.notable_files() {
            tr {
                td { (name(&file.name)) }
                td { (file.status.name()) @if file.other_weights { " " span.muted { "holds weights" } } }
            }
        }
    };
    html! { @if diff.notable_files().next().is_some() { section { h2 { "Files" } (table(&["File", "Status"], rows)) } } }
}

fn changes(heading: &str, changes: &BTreeMap<String, Change>) -> Markup {
    let rows = html! {
        @for (key, change) in changes {
            tr { td { (name(key)) } td { code { (plain(&change.from)) } } td { code { (plain(&change.to)) } } }
        }
    };
    html! { @if !changes.is_empty() { section { h2 { (heading) } (table(&["Name", "From", "To"], rows)) } } }
}
