//! The table of a model's versions, with the metrics that the viewer chooses, in the order that they choose.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use maud::{Markup, html};
use serde::Deserialize;

use super::links::Links;
use super::parts::{self, bytes, model_url, number, pager, saving, table_under, time, url, version_url};
use crate::analysis::metrics::Series;
use crate::records::{Filter, Goal, Model, Sort, Version, VersionRef};
use crate::registry::Caller;
use crate::server::api::paging::Window;
use crate::server::api::{Answer, App};

const VERSIONS: u64 = 50;
const USUAL_COLUMNS: usize = 3;

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct View {
    /// The columns.
    metric: Vec<String>,
    sort: Option<Sort>,
    cursor: Option<String>,
}

struct Table<'a> {
    model: &'a Model,
    metrics: &'a BTreeMap<String, Series>,
    columns: Vec<&'a str>,
    sort: Sort,
}

/// Unless others are chosen: those that `decisive` names, and then those that most versions have.
fn columns<'a>(metrics: &'a BTreeMap<String, Series>, view: &View, decisive: &[&str]) -> Vec<&'a str> {
    let known = |name: &str| metrics.get_key_value(name).map(|(name, _)| name.as_str());
    let mut columns = Vec::from_iter(view.metric.iter().filter_map(|name| known(name)));
    if columns.is_empty() {
        columns.extend(metrics.keys().map(String::as_str));
        columns.sort_by_key(|name| (!decisive.contains(name), Reverse(metrics[*name].series.len())));
        columns.truncate(USUAL_COLUMNS);
    }
    // First, so that it is in view on a phone.
    if let Some(sorted) = view.sort.as_ref().and_then(Sort::metric).and_then(known) {
        columns.retain(|name| *name != sorted);
        columns.insert(0, sorted);
    }
    columns
}

pub async fn versions(
    app: &App,
    caller: &Caller,
    model: &Model,
    metrics: &BTreeMap<String, Series>,
    decisive: &[&str],
    view: View,
) -> Answer<Markup> {
    let columns = columns(metrics, &view, decisive);
    let table = Table { model, metrics, columns, sort: view.sort.unwrap_or_else(Sort::newest) };
    let window = Window::new(None, view.cursor, VERSIONS)?;
    let found =
        app.registry.models.versions(&model.name, &Filter::default(), &table.sort, window.cursor, VERSIONS + 1).await?;
    let page = window.of_versions(found, &table.sort);
    let compared = page.items.iter().filter_map(Version::parent).chain(table.prod()).collect();
    let links = Links::new(app, caller, &page.items, compared).await?;
    let rows = html! { @for version in &page.items { (table.row(version, &links)) } };
    Ok(html! {
        section #versions {
            div.heading { h2 { "Versions" } @if metrics.len() > 1 { (table.chooser()) } }
            (table_under(table.headings(), rows))
            (pager(window.cursor, page.next.as_deref(), |cursor| table.url(&table.sort, cursor)))
        }
    })
}

impl Table<'_> {
    fn prod(&self) -> Option<VersionRef> {
        self.model.aliases.get("prod").map(|&number| self.model.name.at(number))
    }

    fn url(&self, sort: &Sort, cursor: &str) -> String {
        let sort = sort.to_string();
        let columns = self.columns.iter().map(|name| ("metric", *name));
        let parameters = Vec::from_iter(columns.chain([("sort", sort.as_str()), ("cursor", cursor)]));
        url(&model_url(&self.model.name), &parameters) + "#versions"
    }

    fn chooser(&self) -> Markup {
        html! {
            details.chooser {
                summary { "Choose metrics" }
                form.row action={ (model_url(&self.model.name)) "#versions" } {
                    @for name in self.metrics.keys() {
                        label { input type="checkbox" name="metric" value=(name) checked[self.columns.contains(&name.as_str())]; " " (parts::name(name)) }
                    }
                    button { "Show" }
                }
            }
        }
    }

    /// The first click puts the newest or the best first, and the next reverses that.
    fn sorter(&self, field: String, descending: bool, text: Markup) -> Markup {
        let current = (self.sort.field == field).then_some(self.sort.descending);
        let next = Sort { descending: current.map_or(descending, |descending| !descending), field };
        let order = current.map(|descending| if descending { "descending" } else { "ascending" });
        html! { th.sorts.num[next.field != "version"] aria-sort=[order] { a href=(self.url(&next, "")) { (text) } } }
    }

    fn headings(&self) -> Markup {
        html! {
            (self.sorter("version".into(), true, html! { "Version" }))
            th { "Aliases" }
            @for name in &self.columns {
                (self.sorter(format!("metric.{name}"), self.metrics[*name].goal == Goal::Max, parts::name(name)))
            }
            th { "Compare" }
            (self.sorter("step".into(), true, html! { "Step" }))
            th { "Tags" } th { "Dtypes" } th.num { "Stored" } th.num { "Saved" } th.num { "Published" }
        }
    }

    fn row(&self, version: &Version, links: &Links) -> Markup {
        let at = version.at();
        let uploaded = version.summary.files.iter().map(|file| file.size).sum();
        html! {
            tr {
                td { a.strong href=(version_url(&at)) { "v" (version.version) } " " (parts::state(version)) }
                td.aliases { div.badges.brief { (parts::aliases(&version.model, &version.aliases)) } }
                @for name in &self.columns {
                    td.num.best[self.metrics[*name].best.is_some_and(|best| best.version == version.version)] {
                        (number(version.metrics.get(*name).copied()))
                    }
                }
                td.tight.actions {
                    @if let Some(parent) = version.parent() && let Some(diff) = links.diff(&parent, &at) {
                        a href=(diff) title={ "Compare with " (parent) } { "Diff" }
                    }
                    @if let Some(diff) = self.prod().and_then(|prod| links.diff(&prod, &at)) { a href=(diff) { "vs prod" } }
                }
                td.num { @if let Some(step) = version.step { (step) } }
                td { div.badges.brief { (parts::tags(&version.tags)) } }
                td.tight { @for dtype in version.summary.weights.dtypes.keys() { (dtype) " " } }
                td.num { (bytes(version.stored_bytes)) }
                td.num { @if version.summary.derived.is_none() { (saving(uploaded, version.stored_bytes)) } }
                td.num { (time(version.created_at)) }
            }
        }
    }
}
