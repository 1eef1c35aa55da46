//! Resumable uploads: tus 1.0 with its creation, expiration and termination extensions.

use axum::body::{Body, HttpBody};
use axum::extract::{Request, State};
use axum::http::{HeaderMap, HeaderValue, StatusCode, header};
use axum::middleware::Next;
use axum::response::{AppendHeaders, IntoResponse, Response};
use base64::prelude::{BASE64_STANDARD, Engine};
use utoipa::IntoParams;

use super::App;
use super::body::frames;
use super::extract::Route;
use super::problem::{Answer, Problem};
use super::publish::Bytes;
use super::query::NoQuery;
use crate::catalog::Resumable;
use crate::records::{Scope, check_file_name};
use crate::registry::IngestError;

const VERSION: &str = "1.0.0";

#[derive(IntoParams)]
#[into_params(parameter_in = Header)]
#[expect(dead_code, reason = "it only describes a header")]
#[derive(serde::Deserialize)]
struct Tus {
    #[serde(rename = "Tus-Resumable")]
    #[param(example = "1.0.0")]
    version: String,
}

/// Every answer here names the protocol's version.
pub async fn speak_tus(request: Request, next: Next) -> Response {
    let is_tus = request.uri().path().starts_with("/v1/uploads");
    let mut response = next.run(request).await;
    if is_tus {
        response.headers_mut().insert("tus-resumable", HeaderValue::from_static(VERSION));
        response.headers_mut().insert("tus-version", HeaderValue::from_static(VERSION));
    }
    response
}

fn check_version(headers: &HeaderMap) -> Answer<()> {
    let refusal = || Problem::new(412, "tus_version", "this route speaks tus 1.0: send `Tus-Resumable: 1.0.0`");
    headers.get("tus-resumable").filter(|version| *version == VERSION).map(drop).ok_or_else(refusal)
}

fn number(headers: &HeaderMap, name: &str) -> Answer<u64> {
    headers
        .get(name)
        .and_then(|value| value.to_str().ok()?.parse().ok())
        .ok_or_else(|| Problem::invalid(format!("the header `{name}` must be a number of bytes")))
}

fn progress(upload: &Resumable) -> [(&'static str, String); 4] {
    [
        ("upload-offset", upload.received.to_string()),
        ("upload-length", upload.size.to_string()),
        ("upload-expires", httpdate::fmt_http_date(upload.expires_at.into())),
        ("cache-control", "no-store".into()),
    ]
}

/// Describe the resumable upload protocol
#[utoipa::path(options, path = "/v1/uploads", tag = "uploads", responses((status = 204, description = "See the `Tus-*` headers.")))]
pub async fn describe_uploads(State(app): State<App>) -> impl IntoResponse {
    (
        StatusCode::NO_CONTENT,
        [
            ("tus-extension", "creation,expiration,termination".into()),
            ("tus-max-size", app.spool.max_upload.to_string()),
        ],
    )
}

/// Begin a resumable upload
///
/// When it is complete, publish it with `upload=ID`, the last segment of its `Location`.
#[utoipa::path(post, path = "/v1/uploads", tag = "uploads",
    params(Tus, ("Upload-Length" = u64, Header), ("Upload-Metadata" = Option<String>, Header, description = "`filename BASE64` names the file.")),
    responses((status = 201, description = "`Location` is the upload.")))]
pub async fn create_upload(
    State(app): State<App>,
    route: Route,
    _: NoQuery,
    headers: HeaderMap,
) -> Answer<impl IntoResponse> {
    check_version(&headers)?;
    let size = number(&headers, "Upload-Length")?;
    if size > app.spool.max_upload {
        return Err(IngestError::TooLarge(app.spool.max_upload).into());
    }
    let invalid =
        || Problem::invalid("`Upload-Metadata` must be pairs of a key and base64 text, in at most 4096 bytes");
    let metadata = headers
        .get("upload-metadata")
        .map_or(Ok(""), HeaderValue::to_str)
        .ok()
        .filter(|text| text.len() <= 4096)
        .ok_or_else(invalid)?;
    let name = match metadata.split(',').find_map(|pair| pair.trim().strip_prefix("filename ")) {
        Some(encoded) => {
            BASE64_STANDARD.decode(encoded).ok().and_then(|bytes| String::from_utf8(bytes).ok()).ok_or_else(invalid)?
        }
        None => "checkpoint".into(),
    };
    check_file_name(&name).map_err(Problem::invalid)?;
    let upload =
        app.registry.ingest.create_upload(&route.caller, name, metadata.into(), size, app.upload_expiry).await?;
    Ok((StatusCode::CREATED, [(header::LOCATION, format!("/v1/uploads/{}", upload.id))], progress(&upload)))
}

async fn find(app: &App, route: &Route, headers: &HeaderMap) -> Answer<Resumable> {
    route.caller.require(Scope::Write)?;
    check_version(headers)?;
    Ok(app.registry.ingest.upload(route.text("id").unwrap_or_default(), &route.caller).await?)
}

/// Find where an upload stands
#[utoipa::path(head, path = "/v1/uploads/{id}", tag = "uploads", params(Tus), responses((status = 200, description = "`Upload-Offset` is the next byte to send.")))]
pub async fn upload_offset(
    State(app): State<App>,
    route: Route,
    _: NoQuery,
    headers: HeaderMap,
) -> Answer<impl IntoResponse> {
    let upload = find(&app, &route, &headers).await?;
    Ok((
        progress(&upload),
        AppendHeaders((!upload.metadata.is_empty()).then_some(("upload-metadata", upload.metadata))),
    ))
}

/// Continue an upload
#[utoipa::path(patch, path = "/v1/uploads/{id}", tag = "uploads", params(Tus, ("Upload-Offset" = u64, Header)),
    request_body(content = Bytes, content_type = "application/offset+octet-stream"),
    responses((status = 204, description = "`Upload-Offset` is the next byte to send.")))]
pub async fn append_upload(
    State(app): State<App>,
    route: Route,
    _: NoQuery,
    headers: HeaderMap,
    body: Body,
) -> Answer<impl IntoResponse> {
    let upload = find(&app, &route, &headers).await?;
    if headers.get(header::CONTENT_TYPE).is_none_or(|kind| kind != "application/offset+octet-stream") {
        return Err(Problem::new(
            415,
            "unsupported_media_type",
            "send `Content-Type: application/offset+octet-stream`",
        ));
    } else if number(&headers, "Upload-Offset")? != upload.received {
        return Err(IngestError::UploadOffset { received: upload.received, size: upload.size }.into());
    } else if body.size_hint().lower() > upload.size - upload.received {
        return Err(Problem::invalid(format!("the body runs past the upload's length of {} bytes", upload.size)));
    }
    // In a task of its own, so that what has arrived is saved when the connection breaks.
    let slot = app.spool.slot()?;
    let body = frames(body, &app);
    let ingest = app.registry.ingest.clone();
    let expiry = app.upload_expiry;
    let append = async move {
        let _slot = slot;
        ingest.append_upload(upload, body, expiry).await
    };
    let upload = app.tasks.spawn(append).await.map_err(std::io::Error::other)??;
    Ok((StatusCode::NO_CONTENT, progress(&upload)))
}

/// Discard an upload
#[utoipa::path(delete, path = "/v1/uploads/{id}", tag = "uploads", params(Tus), responses((status = 204, description = "Discarded.")))]
pub async fn delete_upload(State(app): State<App>, route: Route, _: NoQuery, headers: HeaderMap) -> Answer<StatusCode> {
    app.registry.ingest.delete_upload(&find(&app, &route, &headers).await?).await?;
    Ok(StatusCode::NO_CONTENT)
}
