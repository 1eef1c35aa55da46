//! Models as repositories: making, listing and describing them, with their history and branches.

use std::collections::BTreeSet;

use axum::Json;
use axum::extract::State;
use axum::http::{StatusCode, Uri, header};
use axum::response::{AppendHeaders, IntoResponse, Response};
use serde::Deserialize;
use serde_json::{Value, json};

use super::errors::warn;
use super::{Commit, requested};
use crate::records::{Cause, Filter, ModelName, Reference, Scope, Sort, Status, VersionRef, Warning};
use crate::registry::{AliasRequest, Error, Head, NumberOrText, PromoteError};
use crate::server::api::extract::{JsonBody, Origin, Route};
use crate::server::api::paging::{Page, Window};
use crate::server::api::query::Query;
use crate::server::api::{Answer, App, Problem};

/// Clients take a repository's id from the end of this, and need it to have an owner.
pub fn repository_url(Origin(origin): &Origin, model: &ModelName) -> String {
    format!("{origin}/hf/{}", model.repository())
}

#[derive(Deserialize)]
pub struct NewRepository {
    name: String,
    organization: Option<String>,
    r#type: Option<String>,
    visibility: Option<String>,
    private: Option<bool>,
}

pub async fn create(
    State(app): State<App>,
    route: Route,
    origin: Origin,
    JsonBody(new): JsonBody<NewRepository>,
) -> Answer<Response> {
    if let Some(kind) = new.r#type.filter(|kind| kind != "model") {
        return Err(Problem::invalid(format!("a repository here is a model, not a {kind}")));
    }
    let model = route.reached(&format!("{}/{}", new.organization.as_deref().unwrap_or("_"), new.name))?;
    let is_new = app.registry.models.create(&model, route.actor()).await?;
    let mut answer = json!({"url": repository_url(&origin, &model), "name": model.repository()});
    if !is_new {
        answer["error"] = format!("model `{model}` exists already").into();
    }
    let is_private = new.private == Some(true) || new.visibility.is_some_and(|visibility| visibility != "public");
    let exposed = (is_private && !app.admission.auth)
        .then(|| Warning::new("not_private", "this server runs without --auth, so whoever can reach it can read this"));
    Ok((if is_new { StatusCode::OK } else { StatusCode::CONFLICT }, warn(&exposed), Json(answer)).into_response())
}

pub async fn describe(State(app): State<App>, route: Route) -> Answer<Response> {
    let commit = requested(&app, &route).await?;
    let files = commit.list(&app).await?;
    let description = json!({
        "id": commit.model,
        "modelId": commit.model,
        "author": commit.model.owner(),
        "sha": commit.id,
        "private": app.admission.auth,
        "gated": false,
        "disabled": false,
        "createdAt": commit.time(),
        "lastModified": commit.time(),
        "tags": [],
        "siblings": files.iter().map(|file| json!({"rfilename": file.path, "size": file.size})).collect::<Value>(),
    });
    Ok((warn(&moved_base(&app, &route, &commit).await), Json(description)).into_response())
}

/// peft loads an adapter on the `revision` in its configuration. transformers ignores that, and loads the base at the
/// revision that the adapter was asked for.
async fn moved_base(app: &App, route: &Route, commit: &Commit) -> Option<Warning> {
    let base = commit.head.version()?.summary.base.as_ref()?;
    route.caller.reach(&base.model).ok()?;
    let asked = Reference::of_revision(route.text("revision").unwrap_or("main")).ok()?;
    let other = app.registry.models.revision(&VersionRef::new(&base.model, asked)).await.ok()?.at();
    let message = format!(
        "adapter `{}` is pinned to `{base}`. peft's AutoPeftModel loads that, but transformers' AutoModel would load it on `{other}`",
        commit.model
    );
    (other != *base).then(|| Warning::new("base_moved", message))
}

#[derive(Deserialize)]
pub struct Search {
    author: Option<String>,
    search: Option<String>,
    sort: Option<String>,
    /// No model has the Hub's tags, so these match nothing.
    #[serde(default)]
    filter: Vec<String>,
    pipeline_tag: Option<String>,
    cursor: Option<String>,
}

pub async fn list(
    State(app): State<App>,
    route: Route,
    origin: Origin,
    uri: Uri,
    Query(query): Query<Search>,
) -> Answer<Response> {
    let window = Window::new(None, query.cursor, 1000)?;
    let search = query.search.unwrap_or_default().to_lowercase();
    let is_untagged = query.filter.is_empty() && query.pipeline_tag.is_none();
    let is_shown = |name: &ModelName| {
        let is_authors = query.author.as_deref().is_none_or(|author| name.owner().unwrap_or("_") == author);
        is_untagged && is_authors && name.as_str().to_lowercase().contains(&search) && route.caller.reach(name).is_ok()
    };
    let sort = match query.sort.as_deref() {
        None => Sort { descending: false, field: "name".into() },
        Some("lastModified") => Sort { descending: true, field: "updated_at".into() },
        Some(other) => return Err(Problem::invalid(format!("models can be sorted by `last_modified`, not `{other}`"))),
    };
    let limit = window.limit as usize + 1;
    let (models, _) = app.registry.models.models(&Filter::default(), &sort, is_shown, window.skip(), limit).await?;
    let items = models.iter().map(|model| {
        json!({
            "id": model.name,
            "modelId": model.name,
            "author": model.name.owner(),
            "private": app.admission.auth,
            "createdAt": model.created_at,
            "lastModified": model.updated_at,
            "tags": [],
        })
    });
    Ok(linked(window.counted(items), &origin, &uri))
}

#[derive(Deserialize)]
pub struct Cursor {
    cursor: Option<String>,
}

/// A revision's version, and the ready ones before it.
pub async fn history(
    State(app): State<App>,
    route: Route,
    origin: Origin,
    uri: Uri,
    Query(Cursor { cursor }): Query<Cursor>,
) -> Answer<Response> {
    let Commit { model, head, .. } = requested(&app, &route).await?;
    let window = Window::new(None, cursor, 50)?;
    let before = window.before().min(head.version().map_or(0, |version| version.version + 1));
    let ready = Filter { status: Some(Status::Ready), ..Filter::default() };
    let newest_first = Sort { descending: true, field: "version".into() };
    let versions = app.registry.models.versions(&model, &ready, &newest_first, Some(before), window.limit + 1).await?;
    let Page { items: versions, next, warnings } = window.keyed(versions, |version| version.version);
    let mut items = Vec::new();
    for version in versions {
        let description = version.description.clone().unwrap_or_default();
        let message = description.split_once('\n').map_or("", |(_, rest)| rest.trim());
        let commit = Commit::of(&app, &model, Head::Version(version.into())).await?;
        items.push(
            json!({"id": commit.id, "authors": [], "date": commit.time(), "title": commit.title(), "message": message}),
        );
    }
    Ok(linked(Page { items, next, warnings }, &origin, &uri))
}

/// A page as a bare list, with a link to the next.
fn linked(page: Page<Value>, Origin(origin): &Origin, uri: &Uri) -> Response {
    let link = page.next.map(|cursor| {
        let others =
            form_urlencoded::parse(uri.query().unwrap_or_default().as_bytes()).filter(|(name, _)| name != "cursor");
        let query = form_urlencoded::Serializer::new(String::new())
            .extend_pairs(others)
            .append_pair("cursor", &cursor)
            .finish();
        (header::LINK, format!("<{origin}{}?{query}>; rel=\"next\"", uri.path()))
    });
    (AppendHeaders(link), Json(page.items)).into_response()
}

pub async fn refs(State(app): State<App>, route: Route) -> Answer<Json<Value>> {
    let model = app.registry.models.model(&route.model()?).await?;
    let names: BTreeSet<&str> = model.aliases.keys().map(String::as_str).chain(model.latest.map(|_| "main")).collect();
    let mut branches = Vec::new();
    for name in names {
        let commit = Commit::find(&app, &model.name, name).await?;
        branches.push(json!({"name": name, "ref": format!("refs/heads/{name}"), "targetCommit": commit.id}));
    }
    Ok(Json(json!({"branches": branches, "tags": [], "converts": [], "pullRequests": []})))
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct NewBranch {
    starting_point: Option<String>,
}

/// Gives a new alias to a version, through its gate.
pub async fn create_branch(
    State(app): State<App>,
    route: Route,
    JsonBody(new): JsonBody<NewBranch>,
) -> Answer<Response> {
    let model = route.model()?;
    let alias = route.alias()?;
    let exists = (StatusCode::CONFLICT, Json(json!({"error": format!("the branch `{alias}` exists already")})));
    let start = Commit::find(&app, &model, new.starting_point.as_deref().unwrap_or("main")).await?;
    if Reference::Alias(alias.clone()) == Reference::main() {
        return Ok(exists.into_response());
    }
    // Its first commit with weights will make it.
    let Some(version) = start.head.version() else { return Ok(().into_response()) };
    let version = Some(NumberOrText::Number(version.version));
    let request = AliasRequest { version, expect: Some(None), ..AliasRequest::default() };
    match app.registry.promote.move_alias(&model, &alias, request, Cause::Move, route.actor()).await {
        Err(Error::Promote(PromoteError::Moved { .. })) => Ok(exists.into_response()),
        moved => Ok(moved.map(|_| ().into_response())?),
    }
}

pub async fn delete_branch(State(app): State<App>, route: Route) -> Answer<()> {
    Ok(app.registry.promote.delete_alias(&route.model()?, &route.alias()?, route.actor()).await?)
}

pub async fn check_access(State(app): State<App>, route: Route) -> Answer<()> {
    Ok(app.registry.models.model(&route.model()?).await.map(drop)?)
}

/// What `hf auth login` asks before it keeps a token.
pub async fn whoami(route: Route) -> Json<Value> {
    let name = route.actor();
    let role = if route.caller.require(Scope::Write).is_ok() { "write" } else { "read" };
    let token = json!({"displayName": name, "role": role});
    Json(json!({"type": "user", "name": name, "orgs": [], "auth": {"type": "access_token", "accessToken": token}}))
}
