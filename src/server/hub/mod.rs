//! The read side of the Hugging Face protocol, under `/hf`. A model is a repository, and a version is a commit.
//! Clients send parameters of their own, so these routes ignore the ones that they do not know.

mod commit;
mod errors;
mod layout;

use std::collections::BTreeSet;

use axum::extract::State;
use axum::http::request::Parts;
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use axum::{Json, Router};
use commit::Commit;
pub use errors::speak_hub;
use layout::Layout;
pub use layout::place_of_weights;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::records::Digest;
use crate::registry::Error;
use crate::server::api::extract::Route;
use crate::server::api::query::Query;
use crate::server::api::send::{file_name, send};
use crate::server::api::{Answer, App, Problem};

pub fn routes() -> Router<App> {
    let unknown = async || {
        let detail = "a repository here is a model's name, without an owner, and its files can only be listed and read";
        Problem::new(404, "model_not_found", detail)
    };
    Router::new()
        .route("/hf/{model}/resolve/{revision}/{*path}", get(resolve))
        .route("/hf/{model}/{name}/resolve/{*rest}", get(unknown))
        .route("/hf/api/models/{model}", get(describe))
        .route("/hf/api/models/{model}/revision/{revision}", get(describe))
        .route("/hf/api/models/{model}/tree/{revision}", get(tree))
        .route("/hf/api/models/{model}/tree/{revision}/{*path}", get(tree))
        .route("/hf/api/models/{model}/refs", get(refs))
        .route("/hf/api/models/{model}/auth-check", get(check_access))
        .route("/hf/api/models/{model}/{name}", get(unknown))
        .route("/hf/api/models/{model}/{name}/revision/{revision}", get(unknown))
        .route("/hf/api/whoami-v2", get(whoami))
}

async fn commit(app: &App, route: &Route) -> Answer<Commit> {
    Commit::find(app, &route.model()?, route.text("revision").unwrap_or("main")).await
}

fn no_entry(path: &str) -> Problem {
    Error::not_found("file", path).into()
}

async fn resolve(State(app): State<App>, route: Route, request: Parts) -> Answer<Response> {
    let commit = commit(&app, &route).await?;
    let path = route.text("path").unwrap_or_default();
    let answer = async {
        let prepared = Layout::of(&app, &commit.version).await?.file(path).await?.ok_or_else(|| no_entry(path))?;
        send(&app, &request, &file_name(&commit.version, &prepared), prepared).await
    };
    Ok(([("x-repo-commit", &commit.id)], answer.await).into_response())
}

async fn describe(State(app): State<App>, route: Route) -> Answer<Json<Value>> {
    let Commit { id, version } = commit(&app, &route).await?;
    let files = Layout::of(&app, &version).await?.list().await?;
    let published = version.created_at.to_string();
    Ok(Json(json!({
        "id": version.model,
        "modelId": version.model,
        "sha": id,
        "private": app.admission.auth,
        "gated": false,
        "disabled": false,
        "createdAt": published,
        "lastModified": published,
        "tags": [],
        "siblings": files.iter().map(|file| json!({"rfilename": file.path, "size": file.size})).collect::<Value>(),
    })))
}

#[derive(Deserialize)]
struct Walk {
    recursive: Option<String>,
}

async fn tree(State(app): State<App>, route: Route, Query(walk): Query<Walk>) -> Answer<Response> {
    let commit = commit(&app, &route).await?;
    let files = Layout::of(&app, &commit.version).await?.list().await?;
    let recursive = walk.recursive.is_some_and(|text| text == "1" || text.eq_ignore_ascii_case("true"));
    let root = route.text("path").map(|path| format!("{}/", path.trim_end_matches('/'))).unwrap_or_default();
    let is_shown = |path: &str| path.strip_prefix(&root).is_some_and(|rest| recursive || !rest.contains('/'));
    let folders: BTreeSet<&str> =
        files.iter().flat_map(|file| file.path.match_indices('/').map(|(end, _)| &file.path[..end])).collect();
    let folders = folders
        .into_iter()
        .filter(|path| is_shown(path))
        .map(|path| json!({"type": "directory", "path": path, "size": 0, "oid": Digest::of_json(&(&commit.id, path))}));
    let files = files
        .iter()
        .filter(|file| is_shown(&file.path))
        .map(|file| json!({"type": "file", "path": file.path, "size": file.size, "oid": file.etag}));
    let entries: Vec<Value> = folders.chain(files).collect();
    let answer = if entries.is_empty() { Err(no_entry(&root)) } else { Ok(Json(entries)) };
    Ok(([("x-repo-commit", &commit.id)], answer).into_response())
}

/// Aliases are branches.
async fn refs(State(app): State<App>, route: Route) -> Answer<Json<Value>> {
    let model = app.registry.models.model(&route.model()?).await?;
    let names: BTreeSet<&str> = model.aliases.keys().map(String::as_str).chain(model.latest.map(|_| "main")).collect();
    let mut branches = Vec::new();
    for name in names {
        let commit = Commit::find(&app, &model.name, name).await?;
        branches.push(json!({"name": name, "ref": format!("refs/heads/{name}"), "targetCommit": commit.id}));
    }
    Ok(Json(json!({"branches": branches, "tags": [], "converts": [], "pullRequests": []})))
}

async fn check_access(State(app): State<App>, route: Route) -> Answer<()> {
    Ok(app.registry.models.model(&route.model()?).await.map(drop)?)
}

/// What `hf auth login` asks before it keeps a token.
async fn whoami(route: Route) -> Json<Value> {
    let name = route.actor();
    let token = json!({"displayName": name, "role": "read"});
    Json(json!({"type": "user", "name": name, "orgs": [], "auth": {"type": "access_token", "accessToken": token}}))
}
