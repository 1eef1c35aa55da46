//! Answers with a download: `HEAD`, ranges and conditional requests, the same for every format.

use std::ops::Range;

use axum::body::Body;
use axum::http::request::Parts;
use axum::http::{HeaderName, Method, StatusCode, header};
use axum::response::{AppendHeaders, IntoResponse, Response};
use bytes::Bytes;
use futures_util::stream::{self, Stream, StreamExt, TryStreamExt};
use tokio::sync::oneshot;

use super::App;
use super::problem::{Answer, Problem};
use crate::records::Version;
use crate::registry::Prepared;

/// A name that differs whenever the bytes do, because some clients cache by name alone.
pub fn file_name(version: &Version, prepared: &Prepared) -> String {
    let stem = version.model.file_stem();
    format!("{stem}-v{}-{:.16}.{}", version.version, prepared.plan.etag.to_string(), prepared.extension)
}

pub async fn send(app: &App, request: &Parts, name: &str, prepared: Prepared) -> Answer<Response> {
    let etag = format!("\"{}\"", prepared.plan.etag);
    let len = prepared.plan.len;
    let header = |name: HeaderName| request.headers.get(name).map(|value| value.to_str().unwrap_or_default().trim());
    let lists = |tags: &str, weak: &str| {
        tags.split(',').any(|tag| tag.trim() == "*" || tag.trim().trim_start_matches(weak) == etag)
    };
    // An alias may move, so caches must ask again each time.
    let validators =
        [(header::ETAG, etag.as_str()), (header::CACHE_CONTROL, "private, no-cache"), (header::ACCEPT_RANGES, "bytes")];
    if header(header::IF_MATCH).is_some_and(|tags| !lists(tags, "")) {
        return Err(Problem::new(412, "precondition_failed", "the download's ETag is no longer the one in `If-Match`"));
    } else if header(header::IF_NONE_MATCH).is_some_and(|tags| lists(tags, "W/")) {
        return Ok((StatusCode::NOT_MODIFIED, validators).into_response());
    }
    let part = header(header::RANGE)
        .filter(|_| header(header::IF_RANGE).is_none_or(|tag| tag == etag))
        .and_then(|text| range(text, len));
    if part.as_ref().is_some_and(Range::is_empty) {
        let problem = Problem::new(
            416,
            "range_not_satisfiable",
            format!("the download has {len} bytes, and none is in that range"),
        );
        return Ok(([(header::CONTENT_RANGE, format!("bytes */{len}"))], problem).into_response());
    }
    let content_range =
        part.as_ref().map(|part| (header::CONTENT_RANGE, format!("bytes {}-{}/{len}", part.start, part.end - 1)));
    let (status, part) = part.map_or((StatusCode::OK, 0..len), |part| (StatusCode::PARTIAL_CONTENT, part));
    let headers = [
        (header::CONTENT_LENGTH, (part.end - part.start).to_string()),
        (header::CONTENT_TYPE, "application/octet-stream".into()),
        (header::CONTENT_DISPOSITION, format!("attachment; filename=\"{name}\"")),
    ];
    let body = if request.method == Method::HEAD { Body::empty() } else { body_of(app, prepared, part).await? };
    Ok((status, validators, headers, AppendHeaders(content_range), body).into_response())
}

/// A failure in the first frame can still be a status. A later one cuts the body short.
pub async fn body_of(app: &App, prepared: Prepared, range: Range<u64>) -> Answer<Body> {
    let mut bytes = app.registry.export.stream(prepared, range).await?;
    let first = bytes.try_next().await?;
    let sent = app.telemetry.downloaded.clone();
    let bytes = stream::iter(first.map(Ok)).chain(bytes).inspect_ok(move |bytes| sent.inc_by(bytes.len() as u64));
    let bytes = bytes.inspect_err(|error| tracing::error!(%error, "a download was cut short"));
    Ok(Body::from_stream(one_at_a_time(bytes)))
}

/// Says that it has been written, by being dropped.
struct Sent {
    bytes: Bytes,
    _written: oneshot::Sender<()>,
}

impl AsRef<[u8]> for Sent {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

/// Takes each frame only when the last has been written. The connection would otherwise buffer frames that the
/// budget no longer counts.
fn one_at_a_time<E>(frames: impl Stream<Item = Result<Bytes, E>>) -> impl Stream<Item = Result<Bytes, E>> {
    frames.flat_map(|frame| {
        let (sender, written) = oneshot::channel();
        let frame = frame.map(|bytes| Bytes::from_owner(Sent { bytes, _written: sender }));
        stream::iter([frame]).chain(stream::once(written).filter_map(|_| std::future::ready(None)))
    })
}

/// A single byte range, empty if it cannot be satisfied. Anything else is ignored, as RFC 9110 allows.
fn range(text: &str, len: u64) -> Option<Range<u64>> {
    let number = |digits: &str| {
        (!digits.is_empty() && digits.bytes().all(|byte| byte.is_ascii_digit()))
            .then(|| digits.parse().unwrap_or(u64::MAX))
    };
    match text.strip_prefix("bytes=")?.trim().split_once('-')? {
        ("", last) => Some(len.saturating_sub(number(last)?)..len),
        (start, "") => Some(number(start)?..len),
        (start, end) => number(start)
            .zip(number(end))
            .filter(|(start, end)| start <= end)
            .map(|(start, end)| start..end.saturating_add(1).min(len)),
    }
}
