//! The routes of drafts that collect their files from several requests.

use axum::Json;
use axum::body::{Body, HttpBody};
use axum::extract::State;
use axum::http::{HeaderMap, StatusCode, header};
use axum::response::Response;
use serde::Deserialize;
use tracing::Instrument;
use utoipa::IntoParams;

use super::App;
use super::body::frames;
use super::extract::Route;
use super::paging::{Page, Paging};
use super::problem::{Answer, Problem};
use super::publish::{Bytes, Extras, answer, requested};
use super::query::{NoQuery, Query, RawQuery};
use super::receive::{content_digest, refuse_range};
use super::transfers::{keeper_for, stated_size};
use crate::manifest::{Casting, Reading};
use crate::records::{Digest, DraftInfo, FileInfo, Version};
use crate::registry::{DraftRef, IngestError, NewFile, Options, Stopwatch};

fn draft_ref(route: &Route) -> Answer<DraftRef> {
    Ok(DraftRef { model: route.model()?, key: route.get("key")? })
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct FileOptions {
    /// Refuse the file unless it has this SHA-256.
    #[param(value_type = Option<String>)]
    sha256: Option<Digest>,
    /// A finished resumable upload, in place of the body.
    upload: Option<String>,
}

/// Add a file to a draft
///
/// The first file opens the draft, and one of the same name is replaced. Any number of machines may send their files
/// side by side, to any replica.
#[utoipa::path(put, path = "/v1/models/{model}/drafts/{key}/files/{*name}", tag = "drafts",
    params(FileOptions, ("Content-Digest" = Option<String>, Header, description = "`sha-256=:BASE64:` of the body.")),
    request_body(content((Bytes = "application/octet-stream"), (Bytes = "application/vnd.statehouse.packets.v1"))),
    responses(
        (status = 201, description = "The file was added.", body = FileInfo),
        (status = 200, description = "It replaced one of the same name.", body = FileInfo)))]
pub async fn put_draft_file(
    State(app): State<App>,
    route: Route,
    Query(options): Query<FileOptions>,
    headers: HeaderMap,
    body: Body,
) -> Answer<(StatusCode, Json<FileInfo>)> {
    refuse_range(&headers)?;
    let file = NewFile {
        draft: draft_ref(&route)?,
        name: route.text("name").unwrap_or_default().into(),
        stated: options.sha256.into_iter().chain(content_digest(&headers)?).collect(),
        max_size: app.spool.max_upload,
        expiry: app.upload_expiry,
    };
    let content_type = headers.get(header::CONTENT_TYPE).and_then(|value| value.to_str().ok()).unwrap_or_default();
    if content_type.to_lowercase().starts_with("multipart/") {
        return Err(Problem::invalid("a draft takes each file as the whole body: use `curl -T FILE`, not `-F`"));
    } else if options.upload.is_some() && !body.is_end_stream() {
        return Err(Problem::invalid("`upload` takes the place of the body, so send none"));
    } else if stated_size(&headers, &body)? > Some(file.max_size) {
        return Err(IngestError::TooLarge(file.max_size).into());
    }
    let slot = app.spool.slot()?;
    let body = frames(body, &app);
    let keeper = keeper_for(&app, &route, &headers, false);
    let ingest = app.registry.ingest.clone();
    // In a task of its own, so that part of a file is cleared away when the client goes.
    let put = async move {
        let _slot = slot;
        match (options.upload, keeper) {
            (Some(id), _) => ingest.put_upload(&file, &id, &route.caller).await,
            (None, None) => ingest.put_file(&file, body).await,
            (None, Some(keeper)) => {
                let bytes = ingest.unpack(body, &route.caller, &keeper).await?.into_bytes();
                let outcome = ingest.put_file(&file, bytes).await;
                keeper.finish(outcome.is_ok()).await;
                outcome
            }
        }
    };
    let (file, is_new) = app.tasks.spawn(put.in_current_span()).await.map_err(std::io::Error::other)??;
    Ok((if is_new { StatusCode::CREATED } else { StatusCode::OK }, Json(file)))
}

/// Publish a draft
///
/// As if its files had come in one request. A refusal keeps the draft, and a repeat gives the same version.
#[utoipa::path(post, path = "/v1/models/{model}/drafts/{key}/publish", tag = "drafts",
    params(Options, Casting, Reading, Extras,
        ("Idempotency-Key" = Option<String>, Header, description = "Repeating a key within a day replays its first answer.")),
    responses(
        (status = 201, description = "A new version.", body = Version),
        (status = 200, description = "The newest version already had these bytes, or this was a dry run.", body = Version),
        (status = 202, description = "Stored; `job` is its cast.", body = Version)))]
pub async fn publish_draft(
    State(app): State<App>,
    route: Route,
    query: RawQuery,
    headers: HeaderMap,
    body: Body,
) -> Answer<Response> {
    let at = draft_ref(&route)?;
    let publish = requested(&route, query, &headers)?;
    if !publish.options.upload.is_empty() || body.size_hint().lower() > 0 {
        return Err(Problem::invalid("this publishes the draft's own files, so it takes no body and no `upload`"));
    }
    let tasks = app.tasks.clone();
    let work = async move {
        let mut stopwatch = Stopwatch::default();
        let published = app.registry.ingest.publish_draft(&at, publish, &app.spool, &mut stopwatch).await?;
        Ok(answer(published, &stopwatch))
    };
    tasks.spawn(work.in_current_span()).await.map_err(std::io::Error::other)?
}

/// List a model's drafts
#[utoipa::path(get, path = "/v1/models/{model}/drafts", tag = "drafts", params(Paging),
    responses((status = 200, description = "A page of the drafts that are not published, by key.", body = Page<DraftInfo>)))]
pub async fn list_drafts(
    State(app): State<App>,
    route: Route,
    Query(paging): Query<Paging>,
) -> Answer<Json<Page<DraftInfo>>> {
    let window = paging.window(100)?;
    let drafts = app.registry.ingest.drafts(&route.model()?, window.skip(), window.limit + 1).await?;
    Ok(Json(window.counted(drafts)))
}

/// Get a draft, with its files
#[utoipa::path(get, path = "/v1/models/{model}/drafts/{key}", tag = "drafts",
    responses((status = 200, description = "The draft.", body = DraftInfo)))]
pub async fn get_draft(State(app): State<App>, route: Route, _: NoQuery) -> Answer<Json<DraftInfo>> {
    Ok(Json(app.registry.ingest.draft(&draft_ref(&route)?).await?))
}

/// Drop a draft
#[utoipa::path(delete, path = "/v1/models/{model}/drafts/{key}", tag = "drafts",
    responses((status = 204, description = "Dropped, with its files.")))]
pub async fn delete_draft(State(app): State<App>, route: Route, _: NoQuery) -> Answer<StatusCode> {
    app.registry.ingest.delete_draft(&draft_ref(&route)?).await?;
    Ok(StatusCode::NO_CONTENT)
}
