//! Pages to browse, rendered here. They only read, under the same guard as the API. Templates escape all text, and
//! the content security policy admits nothing but our own style sheet and script.

mod diff;
mod frame;
mod heat;
mod index;
mod jobs;
mod model;
mod parts;
mod plot;
mod session;
mod snippets;
mod tensors;
mod version;

use axum::Router;
use axum::extract::Request;
use axum::http::{Method, header};
use axum::middleware::{Next, from_fn};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use frame::Page;
use maud::html;

use crate::server::api::{self, App, Problem};

/// The API with the pages.
pub fn router(app: App) -> Router {
    let pages = Router::new()
        .route("/", get(index::index))
        .route("/models", get(index::index))
        .route("/models/{model}", get(model::model))
        .route("/models/{model}/versions/{ref}", get(version::version))
        .route("/hf/{owner}/{model}/commit/{revision}", get(version::of_commit))
        .route("/diff", get(diff::diff))
        .route("/login", get(session::ask).post(session::login))
        .route("/logout", post(session::logout));
    api::router(app, pages).layer(from_fn(problems_as_pages))
}

/// Shows a browser a page in place of a problem, with the same status. The API's own routes answer every client alike.
async fn problems_as_pages(request: Request, next: Next) -> Response {
    let accepted = request.headers().get(header::ACCEPT).and_then(|value| value.to_str().ok());
    let is_api = ["/v1/", "/hf/"].iter().any(|prefix| request.uri().path().starts_with(prefix));
    if is_api || !accepted.is_some_and(|types| types.contains("text/html")) {
        return next.run(request).await;
    }
    let wanted = request.uri().path_and_query().filter(|_| request.method() == Method::GET).map(ToString::to_string);
    let (mut head, body) = next.run(request).await.into_parts();
    let Some(problem) = head.extensions.remove::<Problem>() else { return Response::from_parts(head, body) };
    let page = if problem.status == 401 { session::form(wanted.as_deref(), None) } else { explain(&problem) };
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
