//! The routes by which `push`, `pull` and `copy` move only what changed.

use axum::Json;
use axum::body::{Body, HttpBody};
use axum::extract::State;
use axum::http::{HeaderMap, header};
use axum::response::{IntoResponse, Response};
use serde::Serialize;
use utoipa::{IntoParams, ToSchema};

use super::App;
use super::body::small_body;
use super::extract::Route;
use super::problem::{Answer, Problem};
use super::publish::Bytes;
use super::query::NoQuery;
use super::send::body_of;
use crate::codec::packet::{BASE_HEADER, MOST_HASHES, PACKETS, SIZE_HEADER, START_HEADER};
use crate::manifest::{Casting, Choices, Download, NameFilter};
use crate::records::Digest;
use crate::registry::{Holding, Keeper, Prepared};

/// A keeper for a request whose body is packets.
pub fn keeper_for(app: &App, route: &Route, headers: &HeaderMap, is_dry_run: bool) -> Option<Keeper> {
    let expiry = (!is_dry_run).then_some(app.upload_expiry);
    let is_packed = headers.get(header::CONTENT_TYPE).is_some_and(|kind| kind == PACKETS);
    is_packed.then(|| Keeper::new(&app.registry.ingest, route.caller.id, expiry))
}

/// The size of the files in a body, if the request says.
pub fn stated_size(headers: &HeaderMap, body: &Body) -> Answer<Option<u64>> {
    Ok(number(headers, SIZE_HEADER)?.or(body.size_hint().exact()))
}

async fn hashes(body: Body, app: &App) -> Answer<Vec<Digest>> {
    match small_body(body, app, (MOST_HASHES * size_of::<Digest>()) as u64).await?.as_chunks() {
        (hashes, []) => Ok(hashes.iter().copied().map(Digest).collect()),
        _ => Err(Problem::invalid("the body must be BLAKE3 hashes of 32 bytes each, one after another")),
    }
}

pub async fn holding(headers: &HeaderMap, body: Body, app: &App) -> Answer<Holding> {
    Ok(Holding { chunks: hashes(body, app).await?, version: number(headers, BASE_HEADER)? })
}

fn number<T: std::str::FromStr>(headers: &HeaderMap, name: &str) -> Answer<Option<T>> {
    let parse = |value: &header::HeaderValue| value.to_str().ok()?.parse().ok();
    let invalid = || Problem::invalid(format!("the header `{name}` must be a whole number"));
    headers.get(name).map(|value| parse(value).ok_or_else(invalid)).transpose()
}

#[derive(Serialize, ToSchema)]
pub struct Missing {
    /// Their places in the list, from 0.
    missing: Vec<usize>,
}

/// Find which chunks a push must send
///
/// The body is their BLAKE3 hashes, 32 bytes each. A chunk is missing unless a version that the token may read has it,
/// or the token has sent it in a push that did not finish.
#[utoipa::path(post, path = "/v1/chunks/missing", tag = "transfers",
    request_body(content = Bytes, content_type = "application/octet-stream"),
    responses((status = 200, description = "The chunks to send.", body = Missing)))]
pub async fn missing_chunks(State(app): State<App>, route: Route, _: NoQuery, body: Body) -> Answer<Json<Missing>> {
    let hashes = hashes(body, &app).await?;
    Ok(Json(Missing { missing: app.registry.ingest.missing_chunks(&hashes, &route.caller).await? }))
}

/// Find how a version's files were read
///
/// With this, `statehouse copy` makes another registry find the same weights in them.
#[utoipa::path(get, path = "/v1/models/{model}/versions/{ref}/reading", tag = "transfers",
    responses((status = 200, description = "What was chosen at its publish.", body = Choices)))]
pub async fn reading(State(app): State<App>, route: Route, _: NoQuery) -> Answer<Json<Choices>> {
    let version = app.registry.models.version(&route.at()?).await?;
    Ok(Json(Choices::of(&*app.registry.export.source(&version).await?)))
}

#[derive(IntoParams, serde::Deserialize)]
#[into_params(parameter_in = Header)]
#[serde(rename_all = "kebab-case")]
#[expect(dead_code, reason = "it only describes headers")]
struct PullHeaders {
    /// The offset in the download to continue from, if its ETag is still the one in `If-Range`.
    statehouse_start: Option<u64>,
    /// The number of the version that the listed chunks are of.
    statehouse_base: Option<i64>,
}

/// Download the weights as packets
///
/// The body is the BLAKE3 hashes of the chunks that the client has, 32 bytes each. It takes only the read scope.
#[utoipa::path(post, path = "/v1/models/{model}/versions/{ref}/download", tag = "transfers",
    params(Download, Casting, NameFilter, PullHeaders),
    request_body(content = Bytes, content_type = "application/octet-stream"),
    responses((status = 200, description = "The file from `Statehouse-Start` on. It has `Statehouse-Size` bytes in all.",
        body = Bytes, content_type = "application/vnd.statehouse.packets.v1")))]
pub async fn pull_weights(
    State(app): State<App>,
    route: Route,
    download: Download,
    headers: HeaderMap,
    body: Body,
) -> Answer<Response> {
    let version = app.registry.models.version(&route.at()?).await?;
    let holding = holding(&headers, body, &app).await?;
    let export = &app.registry.export;
    let prepared = export.prepare(&version, &download).await?;
    send_packets(&app, &headers, export.pack(prepared, &version, Some(&download), holding, &route.caller).await?).await
}

/// Download an uploaded file as packets
///
/// The same, for one of a version's files.
#[utoipa::path(post, path = "/v1/models/{model}/versions/{ref}/files/{*name}", tag = "transfers", params(PullHeaders),
    request_body(content = Bytes, content_type = "application/octet-stream"),
    responses((status = 200, description = "The file from `Statehouse-Start` on. It has `Statehouse-Size` bytes in all.",
        body = Bytes, content_type = "application/vnd.statehouse.packets.v1")))]
pub async fn pull_file(
    State(app): State<App>,
    route: Route,
    _: NoQuery,
    headers: HeaderMap,
    body: Body,
) -> Answer<Response> {
    let version = app.registry.models.version(&route.at()?).await?;
    let holding = holding(&headers, body, &app).await?;
    let export = &app.registry.export;
    let prepared = export.prepare_file(&version, route.text("name").unwrap_or_default()).await?;
    send_packets(&app, &headers, export.pack(prepared, &version, None, holding, &route.caller).await?).await
}

pub async fn send_packets(app: &App, request: &HeaderMap, prepared: Prepared) -> Answer<Response> {
    let etag = format!("\"{}\"", prepared.plan.etag);
    let size = prepared.plan.len;
    let is_same = request.get(header::IF_RANGE).is_some_and(|tag| *tag == etag);
    let start = number(request, START_HEADER)?.filter(|&start| is_same && start <= size).unwrap_or(0);
    let headers = [
        ("content-type", PACKETS.into()),
        ("etag", etag),
        (START_HEADER, start.to_string()),
        (SIZE_HEADER, size.to_string()),
    ];
    Ok((headers, body_of(app, prepared, start..size).await?).into_response())
}
