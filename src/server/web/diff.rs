//! Two versions compared.

use std::collections::BTreeMap;

use axum::extract::State;
use axum::response::{IntoResponse, Response};
use maud::{Markup, html};
use serde::Deserialize;

use super::frame::Page;
use super::heat::heat_map;
use super::parts::{count, diff_url, name, number, pager, percent, plain, sentence, table, tiles, url, version_url};
use super::suggest::suggestions;
use crate::analysis::diff::text::note;
use crate::analysis::diff::{Change, Diff, LayerDiff, Scope, TensorDiff};
use crate::analysis::printable;
use crate::cpu;
use crate::records::VersionRef;
use crate::registry::weights_of;
use crate::server::api::extract::Route;
use crate::server::api::paging::Window;
use crate::server::api::query::Query;
use crate::server::api::{Answer, App, Problem};

const TENSORS: u64 = 50;
const LAYERS: usize = 300;

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Sides {
    from: String,
    to: String,
    cursor: Option<String>,
}

pub async fn diff(State(app): State<App>, route: Route, Query(sides): Query<Sides>) -> Answer<Response> {
    let form = html! {
        form.row.sides action="/diff" {
            input name="from" value=(sides.from) placeholder="model@1" aria-label="From" required;
            span.muted { "→" }
            input name="to" value=(sides.to) placeholder="model@latest" aria-label="To" required;
            button { "Compare" }
        }
    };
    let ask = |below: Markup| {
        Page::new("Compare", html! { h1 { "Compare" } section.card.padded { (form) (below) } }).seen_by(&route.caller)
    };
    if sides.from.is_empty() || sides.to.is_empty() {
        let help = "Name two versions, of the same model or of different ones, each by its number or an alias.";
        return Ok(ask(html! { p.muted { (help) } }).into_response());
    }
    let resolve = async |text: &str| -> Answer<_> {
        let at: VersionRef = text.trim().parse().map_err(Problem::invalid)?;
        route.caller.reach(&at.model)?;
        let version = app.registry.models.version(&at).await?;
        weights_of(&version)?;
        Ok(version)
    };
    let (old, new) = match (resolve(&sides.from).await, resolve(&sides.to).await) {
        (Ok(old), Ok(new)) => (old, new),
        (Err(problem), _) => {
            let instead = suggestions(&app, &route.caller, &sides.from).await?;
            return Ok(ask(mistaken(&problem, &instead, |from| diff_url(from, &sides.to))).explaining(problem));
        }
        (_, Err(problem)) => {
            let instead = suggestions(&app, &route.caller, &sides.to).await?;
            return Ok(ask(mistaken(&problem, &instead, |to| diff_url(&sides.from, to))).explaining(problem));
        }
    };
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
            @if diff.compared > 0 { (layers(&diff.layers)) }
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
    Ok(Page::new(format!("{} → {}", diff.from, diff.to), body).seen_by(&route.caller).into_response())
}

fn mistaken(problem: &Problem, suggestions: &[String], link: impl Fn(&str) -> String) -> Markup {
    html! {
        p.warning role="alert" { (sentence(&problem.detail)) "." }
        @if !suggestions.is_empty() {
            p #suggestions .row { span.muted { "Did you mean" } @for text in suggestions { a.button href=(link(text)) { (text) } } }
        }
    }
}

/// Each layer's change as a whole, with a bar that is full for the largest.
fn layers(layers: &[LayerDiff]) -> Markup {
    let change = |layer: &LayerDiff| layer.size.map(|size| size.relative_l2.0);
    let largest =
        layers.iter().filter_map(change).filter(|change| change.is_finite()).fold(f64::MIN_POSITIVE, f64::max);
    html! {
        div.heading { h2 { "Change by layer" } p.legend.muted { "Relative L2 over all of a layer's tensors" } }
        dl #layers .card.layers { @for layer in layers.iter().take(LAYERS) { div {
            dt { (name(&layer.name)) }
            dd { @match layer.size {
                Some(size) if size.non_finite > 0 => span.alarm { "not finite" },
                Some(size) => { (percent(size.relative_l2.0)) progress value=(format!("{:.3}", (size.relative_l2.0 / largest).min(1.0))) {} }
                None => span.muted { "not compared" },
            } }
        } } }
        @if layers.len() > LAYERS { p.muted { "These are the first " (LAYERS) " of " (count(layers.len() as u64)) "." } }
    }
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
    let mut figures = Vec::new();
    if counts.changed + counts.unchanged > 0 {
        figures.push((
            "Tensors changed",
            format!("{} of {}", count(counts.changed), count(counts.changed + counts.unchanged)),
        ));
    }
    if diff.nothing_compared().is_none() {
        figures.extend([
            ("Values changed", percent(total.changed_fraction)),
            ("Relative L2", percent(total.relative_l2.0)),
            ("Largest change", number(total.max_abs)),
        ]);
    }
    figures.extend(structure.into_iter().filter(|(_, found)| *found > 0).map(|(what, found)| (what, count(found))));
    html! {
        (tiles(&figures))
        @if let Some(reason) = diff.nothing_compared() { p.warning { (sentence(reason)) "." } }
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
