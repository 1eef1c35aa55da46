//! The list of models.

use axum::extract::State;
use maud::html;
use serde::Deserialize;

use super::frame::Page;
use super::parts::{self, bytes, count, pager, saving, table, time, url};
use super::snippets;
use crate::records::{Filter, ModelName, Sort};
use crate::server::api::extract::{Origin, Route};
use crate::server::api::paging::Window;
use crate::server::api::query::Query;
use crate::server::api::{Answer, App};

const MODELS: u64 = 100;

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Search {
    search: String,
    cursor: Option<String>,
}

pub async fn index(
    State(app): State<App>,
    route: Route,
    Origin(origin): Origin,
    Query(Search { search, cursor }): Query<Search>,
) -> Answer<Page> {
    let window = Window::new(None, cursor, MODELS)?;
    let wanted = search.trim().to_lowercase();
    let visible = |name: &ModelName| route.caller.reach(name).is_ok() && name.as_str().to_lowercase().contains(&wanted);
    let newest = Sort { descending: true, field: "updated_at".into() };
    let (models, _) =
        app.registry.models.models(&Filter::default(), &newest, visible, window.skip(), MODELS as usize + 1).await?;
    let models = window.counted(models);
    let rows = html! {
        @for model in &models.items {
            tr {
                td.wide {
                    a.strong href=(parts::model_url(&model.name)) { (model.name) }
                    @if let Some(text) = &model.settings.description { div.muted.brief { (format!("{text:.200}")) } }
                }
                td { div.badges { @for (alias, number) in &model.aliases {
                    a.badge.alias href={ (parts::model_url(&model.name)) "/versions/" (number) } { (alias) " → v" (number) }
                } } }
                td.num { (count(model.versions)) }
                td.num { (bytes(model.logical_bytes)) }
                td.num { (bytes(model.stored_bytes)) }
                td.num { (saving(model.logical_bytes, model.stored_bytes)) }
                td.num { (time(model.updated_at)) }
            }
        }
    };
    let publish = snippets::publish(&origin, app.admission.auth, "my-model");
    let body = html! {
        div.heading {
            h1 { "Models" }
            form.row role="search" action="/" {
                input type="search" name="search" value=(search) placeholder="Search by name" aria-label="Search by name";
                button { "Search" }
            }
        }
        @if !models.items.is_empty() {
            (table(&["Model", "Aliases", ">Versions", ">Uploaded", ">Stored", ">Saved", ">Updated"], rows))
            details.aside { summary { "Publish a checkpoint" } (publish) }
        } @else if wanted.is_empty() {
            section.card.padded {
                p { "There is no model here yet. Publishing a checkpoint creates one:" }
                (publish)
            }
        } @else {
            p.card.padded { "No model's name contains “" (search) "”." }
        }
        (pager(window.cursor, models.next.as_deref(), |cursor| url("/", &[("search", &search), ("cursor", cursor)])))
    };
    Ok(Page::new("Models", body).seen_by(&route.caller))
}
