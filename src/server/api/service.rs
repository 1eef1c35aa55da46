//! The routes that describe the service itself.

use std::time::Duration;

use axum::Json;
use axum::extract::State;
use axum::http::header;
use axum::response::IntoResponse;
use serde::Serialize;
use utoipa::ToSchema;

use super::App;
use super::problem::{Answer, Problem};
use super::query::NoQuery;
use crate::codec::packet::PACKETS;
use crate::formats::{FORMATS, limits};
use crate::records::Totals;

#[derive(Serialize, ToSchema)]
pub struct Health {
    #[schema(example = "ok")]
    status: &'static str,
}

/// Check that the process answers
#[utoipa::path(get, path = "/healthz", tag = "service", security(()), responses((status = 200, description = "It does.", body = Health)))]
pub async fn healthz() -> Json<Health> {
    Json(Health { status: "ok" })
}

/// Check that the database and the object store answer
#[utoipa::path(get, path = "/readyz", tag = "service", security(()), responses((status = 200, description = "Both do.", body = Health)))]
pub async fn readyz(State(app): State<App>) -> Answer<Json<Health>> {
    if app.draining.is_cancelled() {
        return Err(Problem::new(503, "not_ready", "the server is shutting down"));
    }
    let late = |_| Problem::new(503, "not_ready", "the database or the object store did not answer in time");
    tokio::time::timeout(Duration::from_secs(3), app.registry.maintain.ready()).await.map_err(late)??;
    Ok(Json(Health { status: "ok" }))
}

#[derive(Serialize, ToSchema)]
pub struct Info {
    version: &'static str,
    #[schema(example = "sqlite")]
    database: &'static str,
    /// Whether requests need a token.
    auth: bool,
    /// The formats that are read.
    formats: Vec<&'static str>,
    download_formats: Vec<&'static str>,
    /// The types of body in which only what changed is moved.
    transfers: Vec<&'static str>,
    limits: Limits,
}

#[derive(Serialize, ToSchema)]
pub struct Limits {
    upload_bytes: u64,
    files: usize,
    tensors: u64,
    rank: usize,
    name_bytes: usize,
    /// A pickle without its array data; also a header or an index.
    pickle_bytes: u64,
    pickle_opcodes: u64,
    pickle_objects: usize,
    pickle_depth: u32,
    /// Decompressed data and tensor values may each be this many bytes, plus `expansion_ratio` times the upload.
    expansion_bytes: u64,
    expansion_ratio: u64,
}

/// Get the server's version, formats and limits
#[utoipa::path(get, path = "/v1/info", tag = "service", responses((status = 200, description = "The server.", body = Info)))]
pub async fn info(State(app): State<App>, _: NoQuery) -> Json<Info> {
    Json(Info {
        version: env!("CARGO_PKG_VERSION"),
        database: app.registry.maintain.database_kind(),
        auth: app.admission.auth,
        formats: FORMATS.into(),
        download_formats: vec!["safetensors", "pt", "npz", "original"],
        transfers: vec![PACKETS],
        limits: Limits {
            upload_bytes: app.spool.max_upload,
            files: limits::FILES,
            tensors: limits::TENSORS,
            rank: limits::RANK,
            name_bytes: crate::normalize::MAX_NAME,
            pickle_bytes: limits::STRUCTURE_BYTES,
            pickle_opcodes: limits::PICKLE_OPCODES,
            pickle_objects: limits::PICKLE_OBJECTS,
            pickle_depth: limits::DEPTH,
            expansion_bytes: limits::EXPANSION_FLOOR,
            expansion_ratio: limits::EXPANSION_RATIO,
        },
    })
}

/// Get the bytes uploaded and stored
#[utoipa::path(get, path = "/v1/stats", tag = "service", responses((status = 200, description = "The totals.", body = Totals)))]
pub async fn stats(State(app): State<App>, _: NoQuery) -> Answer<Json<Totals>> {
    Ok(Json(app.registry.maintain.totals().await?))
}

/// Get Prometheus metrics
#[utoipa::path(get, path = "/metrics", tag = "service",
    responses((status = 200, description = "The text format.", body = String, content_type = "text/plain")))]
pub async fn prometheus(State(app): State<App>) -> Answer<impl IntoResponse> {
    let totals = tokio::time::timeout(Duration::from_secs(3), app.registry.maintain.totals()).await;
    let text = app.telemetry.render(totals.ok().and_then(Result::ok), app.spool.load(), &app.memory);
    Ok(([(header::CONTENT_TYPE, prometheus::TEXT_FORMAT)], text.map_err(std::io::Error::other)?))
}
