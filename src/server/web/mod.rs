//! Pages to browse, rendered here. They are under the same guard as the API. Templates escape all text, and
//! the content security policy admits nothing but our own style sheet and script.

mod alias;
mod diff;
mod form;
mod frame;
mod heat;
mod index;
mod jobs;
mod lineage;
mod links;
mod model;
mod parts;
mod plot;
mod session;
mod snippets;
mod suggest;
mod tensors;
mod version;
mod versions;

use axum::Router;
use axum::extract::Request;
use axum::http::{Method, header};
use axum::middleware::{Next, from_fn};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use frame::Page;
use maud::html;

use crate::server::api::{self, App, Problem, guard};

/// The API with the pages.
pub fn router(app: App) -> Router {
    let mut pages = Router::new()
        .route("/", get(index::index))
        .route("/models/{model}/versions/{ref}/restore", post(model::restore))
        .route("/hf/{owner}/{model}/commit/{revision}", get(version::of_commit))
        .route("/login", get(session::ask).post(session::login))
        .route("/logout", post(session::logout));
    for (path, page) in [
        ("/models", get(index::index)),
        ("/models/{model}", get(model::model)),
        ("/models/{model}/versions", get(model::model)),
        ("/models/{model}/versions/{ref}", get(version::version)),
        ("/models/{model}/aliases", get(alias::choose)),
        ("/models/{model}/aliases/{alias}", get(alias::alias).post(alias::decide)),
        ("/diff", get(diff::diff)),
    ] {
        pages = pages.route(&format!("{path}/"), page.clone()).route(path, page);
    }
    api::router(app, pages).layer(from_fn(problems_as_pages))
}

/// Shows a browser a page in place of a problem, with the same status. The API's own routes answer every client alike,
/// except that a person who follows a link to one, such as a download's, is asked to sign in.
async fn problems_as_pages(request: Request, next: Next) -> Response {
    let headers = request.headers();
    let accepted = headers.get(header::ACCEPT).and_then(|value| value.to_str().ok());
    let is_api = ["/v1/", "/hf/"].iter().any(|prefix| request.uri().path().starts_with(prefix));
    // Some libraries accept HTML too, but only a browser that goes to an address sends this.
    let is_navigation = headers.contains_key(header::UPGRADE_INSECURE_REQUESTS);
    if (is_api && !is_navigation) || !accepted.is_some_and(|types| types.contains("text/html")) {
        return next.run(request).await;
    }
    let was_signed_in = guard::cookie(headers).is_some();
    let wanted = request.uri().path_and_query().filter(|_| request.method() == Method::GET).map(ToString::to_string);
    let (mut head, body) = next.run(request).await.into_parts();
    let page = match head.extensions.remove::<Problem>() {
        Some(problem) if problem.status == 401 => {
            session::form(wanted.as_deref(), was_signed_in.then_some(&problem.detail))
        }
        Some(problem) if !is_api => head.extensions.remove().unwrap_or_else(|| explain(&problem)),
        _ => return Response::from_parts(head, body),
    };
    let (own, body) = page.into_response().into_parts();
    head.headers.remove(header::CONTENT_LENGTH);
    head.headers.extend(own.headers);
    Response::from_parts(head, body)
}

fn explain(problem: &Problem) -> Page {
    let body = html! {
        section.card.notice {
            p.muted { (problem.status) " · " (problem.code) }
            h1 { (problem.title) }
            p { (parts::sentence(&problem.detail)) "." }
            p.row {
                a.button href="/" { "All models" }
                @if problem.code == "forbidden" { a.button href="/login" { "Use another token" } }
            }
        }
    };
    Page::new(problem.title, body)
}
