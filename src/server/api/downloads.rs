//! The download routes.

use axum::Json;
use axum::extract::State;
use axum::http::request::Parts;
use axum::response::Response;
use serde::Serialize;
use utoipa::ToSchema;

use super::App;
use super::extract::Route;
use super::problem::Answer;
use super::publish::Bytes;
use super::query::NoQuery;
use super::send::{file_name, send};
use crate::manifest::{Casting, Download, NameFilter};
use crate::records::Digest;

/// Download the weights
///
/// Normalized, deterministic and streamed, with `HEAD`, `Range` and conditional requests. By default the result loads
/// with `load_state_dict(strict=True)`.
#[utoipa::path(get, path = "/v1/models/{model}/versions/{ref}/download", tag = "downloads", params(Download, Casting, NameFilter), responses(
    (status = 200, description = "The file.", body = Bytes, content_type = "application/octet-stream"),
    (status = 206, description = "The requested range.", body = Bytes, content_type = "application/octet-stream"),
    (status = 304, description = "The ETag in `If-None-Match` is current.")))]
pub async fn download(State(app): State<App>, route: Route, download: Download, request: Parts) -> Answer<Response> {
    let version = app.registry.models.version(&route.at()?).await?;
    let prepared = app.registry.export.prepare(&version, &download).await?;
    send(&app, &request, &file_name(&version, &prepared), prepared).await
}

#[derive(Serialize, ToSchema)]
pub struct Checksum {
    sha256: Digest,
    size: u64,
}

/// Get a download's SHA-256
///
/// For the download with the same parameters. It is computed once.
#[utoipa::path(get, path = "/v1/models/{model}/versions/{ref}/download/sha256", tag = "downloads", params(Download, Casting, NameFilter),
    responses((status = 200, description = "The digest and the size.", body = Checksum)))]
pub async fn download_sha256(State(app): State<App>, route: Route, download: Download) -> Answer<Json<Checksum>> {
    let prepared = app.registry.export.prepare(&app.registry.models.version(&route.at()?).await?, &download).await?;
    Ok(Json(Checksum { size: prepared.plan.len, sha256: app.registry.export.sha256(prepared).await? }))
}

/// Download an uploaded file
///
/// Byte for byte. The ETag is its SHA-256.
#[utoipa::path(get, path = "/v1/models/{model}/versions/{ref}/files/{*name}", tag = "downloads", responses(
    (status = 200, description = "The file.", body = Bytes, content_type = "application/octet-stream"),
    (status = 206, description = "The requested range.", body = Bytes, content_type = "application/octet-stream"),
    (status = 304, description = "The ETag in `If-None-Match` is current.")))]
pub async fn download_file(State(app): State<App>, route: Route, _: NoQuery, request: Parts) -> Answer<Response> {
    let version = app.registry.models.version(&route.at()?).await?;
    let prepared = app.registry.export.prepare_file(&version, route.text("name").unwrap_or_default()).await?;
    send(&app, &request, &file_name(&version, &prepared), prepared).await
}
