//! A model: its aliases, its metrics over versions, and its versions.

use axum::extract::State;
use maud::{Markup, html};
use serde::Deserialize;

use super::frame::Page;
use super::parts::{self, bytes, count, number, pager, saved, saving, table, tiles, time, url, version_url};
use super::plot::plot;
use crate::analysis::metrics::Series;
use crate::analysis::printable;
use crate::records::{Filter, Sort, Version};
use crate::server::api::extract::Route;
use crate::server::api::paging::Window;
use crate::server::api::query::Query;
use crate::server::api::{Answer, App};

const VERSIONS: u64 = 50;
const PLOTS: usize = 24;
const METRIC_COLUMNS: usize = 3;

#[derive(Deserialize)]
pub struct Position {
    cursor: Option<String>,
}

pub async fn model(State(app): State<App>, route: Route, Query(position): Query<Position>) -> Answer<Page> {
    let model = app.registry.models.model(&route.model()?).await?;
    let window = Window::new(None, position.cursor, VERSIONS)?;
    let newest = Sort { descending: true, field: "version".into() };
    let versions =
        app.registry.models.versions(&model.name, &Filter::default(), &newest, window.cursor, VERSIONS + 1).await?;
    let versions = window.keyed(versions, |version| version.version);
    let mut metrics: Vec<_> = app.registry.models.model_metrics(&model.name, None).await?.metrics.into_iter().collect();
    metrics.sort_by_key(|(_, series)| std::cmp::Reverse(series.series.len()));
    let path = parts::model_url(&model.name);
    let uploaded = model.logical_bytes;
    let stored = model.stored_bytes;
    let body = html! {
        div.heading {
            h1 { (model.name) }
            div.badges {
                @for (alias, number) in &model.aliases {
                    a.badge.alias href={ (path) "/versions/" (alias) } { (alias) " → v" (number) }
                }
                @if let Some(number) = model.latest { a.badge href={ (path) "/versions/latest" } { "latest → v" (number) } }
            }
        }
        @if let Some(text) = &model.settings.description { p.description { (text) } }
        (tiles(&[
            ("Versions", count(model.versions)),
            ("Uploaded", bytes(uploaded)),
            ("Stored", bytes(stored)),
            ("Saved", match uploaded.checked_sub(stored) {
                Some(spared) => format!("{} ({:.0}%)", bytes(spared), 100.0 * saved(uploaded, stored)),
                None => "none".into(),
            }),
        ]))
        @if !metrics.is_empty() {
            h2 { "Metrics" }
            div.plots { @for (name, series) in metrics.iter().take(PLOTS) { (plot(&path, name, series)) } }
            @if metrics.len() > PLOTS {
                p { a href={ "/v1" (path) "/metrics/summary?format=text" } { "All " (metrics.len()) " metrics" } }
            }
        }
        h2 { "Versions" }
        (version_table(&versions.items, &metrics[..metrics.len().min(METRIC_COLUMNS)]))
        (pager(window.cursor, versions.next.as_deref(), |cursor| url(&path, &[("cursor", cursor)])))
    };
    Ok(Page::new(&model.name, body).seen_by(&route.caller))
}

fn version_table(versions: &[Version], metrics: &[(String, Series)]) -> Markup {
    let names: Vec<String> = metrics.iter().map(|(name, _)| format!(">{:.24}", printable(name))).collect();
    let headings: Vec<&str> = ["Version", "Aliases and tags", ">Step"]
        .into_iter()
        .chain(names.iter().map(String::as_str))
        .chain(["Dtypes", ">Stored", ">Saved", ">Published", ""])
        .collect();
    let rows = html! {
        @for version in versions {
            @let uploaded = version.summary.files.iter().map(|file| file.size).sum();
            tr {
                td.tight {
                    a.strong href=(version_url(&version.at())) { "v" (version.version) } " " (parts::status(version.status))
                }
                td { div.badges.brief { (parts::aliases(&version.aliases)) (parts::tags(&version.tags)) } }
                td.num { @if let Some(step) = version.step { (step) } }
                @for (name, series) in metrics {
                    td.num.best[series.best.is_some_and(|best| best.version == version.version)] {
                        (number(version.metrics.get(name).copied()))
                    }
                }
                td.tight { @for dtype in version.summary.weights.dtypes.keys() { (dtype) " " } }
                td.num { (bytes(version.stored_bytes)) }
                td.num { (saving(uploaded, version.stored_bytes)) }
                td.num { (time(version.created_at)) }
                td.num { @if let Some(parent) = &version.parent {
                    a href=(url("/diff", &[("from", parent), ("to", &version.at().to_string())])) title={ "Compare with " (parent) } { "Diff" }
                } }
            }
        }
    };
    table(&headings, rows)
}
