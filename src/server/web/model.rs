//! A model: its aliases, its metrics over versions, its versions, and those that can be restored.

use std::collections::{BTreeMap, BTreeSet};

use axum::extract::State;
use axum::response::{IntoResponse, Redirect, Response};
use maud::{Markup, html};

use super::frame::Page;
use super::parts::{self, bytes, count, saved, tiles, time, version_url};
use super::plot::plot;
use super::snippets;
use super::versions::{View, versions};
use crate::records::{AliasName, Filter, Gate, Model, Scope, Sort, Version};
use crate::registry::{Error, LookupError};
use crate::server::api::extract::{Origin, Route};
use crate::server::api::query::Query;
use crate::server::api::{Answer, App};

const PLOTS: usize = 24;
const DELETED: u64 = 20;

pub async fn model(
    State(app): State<App>,
    route: Route,
    Origin(origin): Origin,
    Query(view): Query<View>,
) -> Answer<Response> {
    let models = &app.registry.models;
    let name = route.model()?;
    let only_deleted = Filter { deleted: true, ..Filter::default() };
    let deleted = models.versions(&name, &only_deleted, &Sort::newest(), None, DELETED).await?;
    let may_restore = route.caller.require(Scope::Write).is_ok();
    let model = match models.model(&name).await {
        Err(error @ Error::Lookup(LookupError::DeletedModel(_))) => {
            let body = html! { h1 { (name) } p { "This model has been deleted." } (restorable(&deleted, may_restore)) };
            return Ok(Page::new(&name, body).seen_by(&route.caller).explaining(error.into()));
        }
        model => model?,
    };
    let gates = app.registry.promote.gates(&model.name).await?;
    let metrics = models.model_metrics(&model.name, None).await?.metrics;
    let gated = gates.values().flat_map(|gate| &gate.metrics).map(|check| &check.name);
    let retained = model.settings.retention.iter().flat_map(|retention| &retention.metric);
    let decisive: Vec<&str> =
        gated.chain(retained).chain(model.settings.goals.keys()).map(|name| name.as_str()).collect();
    let versions = versions(&app, &route.caller, &model, &metrics, &decisive, view).await?;
    let mut plotted = Vec::from_iter(&metrics);
    plotted.sort_by_key(|(_, series)| std::cmp::Reverse(series.series.len()));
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
            ("Saved", match saved(uploaded, stored) {
                Some(share) => format!("{} ({:.0}%)", bytes(uploaded - stored), 100.0 * share),
                None => "none".into(),
            }),
        ]))
        (aliases(&model, &gates))
        (versions)
        @if !deleted.is_empty() { (restorable(&deleted, may_restore)) }
        details.aside { summary { "Publish another version" } (snippets::publish(&origin, app.admission.auth, &model.name.segment())) }
        @if !metrics.is_empty() {
            h2 { "Metrics" }
            div.plots { @for (name, series) in plotted.iter().take(PLOTS) { (plot(&path, name, series)) } }
            @if metrics.len() > PLOTS {
                p { a href={ "/v1" (path) "/metrics/summary?format=text" } { "All " (metrics.len()) " metrics" } }
            }
        }
    };
    Ok(Page::new(&model.name, body).seen_by(&route.caller).into_response())
}

/// Those that are set, and those that have a gate.
fn aliases(model: &Model, gates: &BTreeMap<AliasName, Gate>) -> Markup {
    let names =
        BTreeSet::from_iter(model.aliases.keys().map(String::as_str).chain(gates.keys().map(AliasName::as_str)));
    html! {
        @if !names.is_empty() {
            p.row {
                span.muted { "Move, roll back, or read the history of" }
                @for alias in names { a.button href=(parts::alias_url(&model.name, alias)) { (alias) } }
            }
        }
    }
}

fn restorable(versions: &[Version], may_restore: bool) -> Markup {
    html! {
        details #deleted .aside {
            summary { "Deleted versions that can still be restored" }
            @for version in versions {
                form.row method="post" action={ (version_url(&version.at())) "/restore" } {
                    span.strong { "v" (version.version) }
                    @if let Some(at) = version.deleted_at { span.muted { "deleted " (time(at)) " UTC" } }
                    @if may_restore { button { "Restore v" (version.version) } }
                }
            }
            @if versions.len() as u64 == DELETED {
                p.muted { code { "statehouse ls " (versions[0].model) " --deleted" } " lists them all." }
            }
        }
    }
}

pub async fn restore(State(app): State<App>, route: Route) -> Answer<Redirect> {
    let version = app.registry.models.restore_version(&route.at()?, route.actor()).await?;
    Ok(Redirect::to(&version_url(&version.at())))
}
