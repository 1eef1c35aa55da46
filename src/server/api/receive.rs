//! Gets a publish's files into its draft, from a raw body, a multipart one, packets, or resumable uploads.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use axum::body::Body;
use axum::http::{HeaderMap, header};
use base64::prelude::{BASE64_STANDARD, Engine};
use futures_util::stream::{self, StreamExt, TryStreamExt};
use tokio::task::yield_now;

use super::App;
use super::body::frames;
use super::extract::Route;
use super::problem::{Answer, Problem};
use crate::formats::ReadError;
use crate::manifest::ManifestError;
use crate::records::{Digest, Sha256};
use crate::registry::{Draft, Error, IngestError, Keeper, Result};

/// The parser holds everything between files in memory. This is far more than a part's headers and one read.
const BETWEEN_PARTS: u64 = 16 << 20;

/// There is a keeper if the body is packets.
pub async fn receive(
    app: &App,
    route: &Route,
    headers: &HeaderMap,
    body: Body,
    keeper: Option<&Keeper>,
    draft: &mut Draft<'_>,
) -> Answer<()> {
    let options = &draft.publish.options;
    refuse_range(headers)?;
    let content_digest = content_digest(headers)?;
    let content_type = headers.get(header::CONTENT_TYPE).and_then(|value| value.to_str().ok()).unwrap_or_default();
    let mut body = frames(body, app);
    let mut whole = None;
    if !options.upload.is_empty() {
        if body.try_next().await?.is_some() {
            return Err(Problem::invalid("`upload` takes the place of the body, so send none"));
        }
        for id in &options.upload {
            app.registry.ingest.add_upload(id, &route.caller, draft).await?;
        }
    } else if let Some(keeper) = keeper {
        let mut files = app.registry.ingest.unpack(body, &route.caller, keeper).await?;
        while let Some(name) = files.next_file().await? {
            draft.add(&name, files.bytes()).await?;
        }
    } else if content_type.to_lowercase().starts_with("multipart/") {
        let boundary = multer::parse_boundary(content_type).map_err(multipart_error)?;
        let mut hasher = (content_digest.is_some() || !options.sha256.is_empty()).then(Sha256::new);
        let mut body = body.inspect_ok(|frame| hasher.iter_mut().for_each(|hasher| hasher.update(frame)));
        parts(draft, &mut body, boundary).await?;
        if draft.upload().files.is_empty() {
            let detail = "the upload is empty, because the form has no file; choose one for its `file` field";
            return Err(Problem::new(400, "empty_upload", detail));
        }
        let mut epilogue = 0;
        while epilogue < BETWEEN_PARTS
            && let Some(frame) = body.try_next().await?
        {
            epilogue += frame.len() as u64;
        }
        drop(body);
        whole = hasher.map(|hasher| hasher.finish());
    } else {
        draft.add(route.text("ref").unwrap_or("checkpoint"), body).await?;
    }
    let files: Vec<Digest> = draft.upload().files.iter().map(|file| file.sha256).collect();
    let first = *files.first().ok_or(ManifestError::Read(ReadError::Empty))?;
    for stated in options.sha256.iter().copied().chain(content_digest) {
        if !files.contains(&stated) && whole != Some(stated) {
            return Err(IngestError::DigestMismatch {
                stated,
                found: whole.filter(|_| files.len() > 1).unwrap_or(first),
            }
            .into());
        }
    }
    Ok(())
}

pub fn refuse_range(headers: &HeaderMap) -> Answer<()> {
    match headers.contains_key(header::CONTENT_RANGE) {
        true => Err(Problem::invalid(
            "a publish takes whole files, and `Content-Range` marks a part of one; resume through /v1/uploads instead",
        )),
        false => Ok(()),
    }
}

async fn parts(
    draft: &mut Draft<'_>,
    body: impl futures_util::Stream<Item = Result<bytes::Bytes>> + Send,
    boundary: String,
) -> Result<()> {
    let unclaimed = AtomicU64::new(0);
    let body = body.and_then(|frame| {
        let within = unclaimed.fetch_add(frame.len() as u64, Relaxed) < BETWEEN_PARTS;
        async move {
            yield_now().await;
            if within {
                Ok(frame)
            } else {
                Err(IngestError::Body("its multipart boundary was not found".into()).into())
            }
        }
    });
    // The parser takes all that is ready before it gives anything out, and misses a frame that comes in one poll
    // with the end. Pausing before each frame, and before the end, avoids both.
    let body = body.chain(stream::once(yield_now()).filter_map(|()| std::future::ready(None)));
    let mut multipart = multer::Multipart::new(body, boundary);
    while let Some(mut field) = multipart.next_field().await.map_err(multipart_error)? {
        let name = match (field.name() == Some("file"), field.file_name().map(String::from)) {
            (true, Some(name)) if !name.is_empty() => name,
            // What a form sends for a file picker that was left empty.
            (true, _) if field.try_next().await.map_err(multipart_error)?.is_none_or(|bytes| bytes.is_empty()) => {
                continue;
            }
            (true, _) => {
                return Err(Error::Invalid(
                    "the form's `file` is text without a file name; choose a file, or give curl `-F file=@PATH`".into(),
                ));
            }
            _ => {
                let name = field.name().unwrap_or_default();
                return Err(Error::Invalid(format!(
                    "the multipart field `{name}` is not a `file` with a file name; use `-F file=@PATH`, and put parameters in the query"
                )));
            }
        };
        draft.add(&name, field.map_err(multipart_error).inspect_ok(|_| unclaimed.store(0, Relaxed))).await?;
    }
    Ok(())
}

fn multipart_error(error: multer::Error) -> Error {
    match error {
        multer::Error::StreamReadFailed(cause) => {
            cause.downcast().map_or_else(|other| IngestError::Body(other.to_string()).into(), |error| *error)
        }
        other => IngestError::Body(format!("it is truncated, or not valid multipart ({other})")).into(),
    }
}

/// The SHA-256 in an RFC 9530 `Content-Digest`. One that cannot be checked is refused rather than ignored.
pub fn content_digest(headers: &HeaderMap) -> Answer<Option<Digest>> {
    let parse = |value: &axum::http::HeaderValue| {
        let encoded = value
            .to_str()
            .ok()?
            .split(',')
            .find_map(|member| member.trim().strip_prefix("sha-256=:")?.strip_suffix(':'))?;
        BASE64_STANDARD.decode(encoded).ok()?.try_into().ok()
    };
    let invalid = || Problem::invalid("`Content-Digest` must hold `sha-256=:BASE64:`");
    headers.get("content-digest").map(|value| parse(value).ok_or_else(invalid)).transpose()
}
