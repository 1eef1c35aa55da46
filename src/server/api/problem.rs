//! Errors as RFC 9457 problems. Only this file maps the registry's errors to status codes.

use axum::http::{HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use serde::Serialize;
use utoipa::ToSchema;

use crate::convert::CastError;
use crate::error::Error;
use crate::formats::ReadError;
use crate::records::FailedCheck;

pub type Answer<T> = Result<T, Problem>;

#[derive(Debug, Clone, Serialize, ToSchema)]
#[schema(example = json!({"type": "about:blank", "title": "Unprocessable Entity", "status": 422, "code": "lfs_pointer",
    "detail": "this is a Git LFS pointer, not the checkpoint; run `git lfs pull` first"}))]
pub struct Problem {
    r#type: &'static str,
    pub title: &'static str,
    pub status: u16,
    /// Stable, for scripts.
    pub code: &'static str,
    /// The cause, and the remedy.
    pub detail: String,
    /// For a gate's refusal: each check that failed.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    #[schema(required = false)]
    checks: Vec<FailedCheck>,
    /// The job concerned.
    #[serde(skip_serializing_if = "Option::is_none")]
    job: Option<i64>,
}

impl Problem {
    pub fn new(status: u16, code: &'static str, detail: impl Into<String>) -> Self {
        let title = StatusCode::from_u16(status).ok().and_then(|status| status.canonical_reason()).unwrap_or_default();
        Self { r#type: "about:blank", title, status, code, detail: detail.into(), checks: Vec::new(), job: None }
    }

    pub fn invalid(detail: impl Into<String>) -> Self {
        Self::new(400, "invalid_request", detail)
    }
}

fn classify(error: &Error) -> (u16, &'static str) {
    match error {
        Error::Read(error @ ReadError::Empty) => (400, error.code()),
        Error::Read(error) => (422, error.code()),
        Error::Normalize(error) => (422, error.code()),
        Error::Cast(error @ CastError::InvalidGlob { .. }) => (400, error.code()),
        Error::Cast(error) => (422, error.code()),
        Error::Write(_) => (422, "unsupported_entry"),
        Error::Log(_) => (422, "invalid_metrics"),
        Error::Invalid(_) => (400, "invalid_request"),
        Error::NothingSelected => (422, "no_match"),
        Error::DigestMismatch { .. } => (422, "digest_mismatch"),
        Error::KeyReused => (422, "idempotency_key_reused"),
        Error::SeveralFiles(_) => (422, "several_files"),
        Error::OriginalNeeded(_) => (422, "original_needed"),
        Error::UnknownParent(_) => (422, "unknown_parent"),
        Error::Unauthenticated(_) => (401, "unauthenticated"),
        Error::Forbidden(_) => (403, "forbidden"),
        Error::NoModel(_) => (404, "model_not_found"),
        Error::NoVersion(_) => (404, "version_not_found"),
        Error::NotFound { .. } => (404, "not_found"),
        Error::OriginalReleased(_) => (410, "original_released"),
        Error::NotReady { .. } => (409, "not_ready"),
        Error::Aliased(_) => (409, "aliased"),
        Error::Pinned(_) => (409, "job_active"),
        Error::AliasMoved { .. } => (409, "alias_conflict"),
        Error::NothingToRollBack(_) => (409, "nothing_to_roll_back"),
        Error::Gate { .. } => (422, "gate_failed"),
        Error::JobEnded(_) => (409, "job_ended"),
        Error::CastFailed { .. } => (409, "cast_failed"),
        Error::NoWorker { .. } => (503, "no_worker"),
        Error::UploadOffset { .. } => (409, "upload_offset"),
        Error::TooLarge(_) => (413, "too_large"),
        Error::Busy => (429, "busy"),
        Error::Full(_) => (507, "storage_full"),
        Error::Stalled => (408, "stalled"),
        Error::Body(_) => (400, "invalid_body"),
        Error::Damaged(_) | Error::DamagedManifest => (500, "damaged"),
        Error::Restored(_) => (503, "database_restored"),
        Error::LeaseLost => (503, "lease_lost"),
        Error::Database(_) => (503, "database_unavailable"),
        Error::Store(_) => (503, "store_unavailable"),
        Error::Io(_) => (500, "internal"),
    }
}

impl<E: Into<Error>> From<E> for Problem {
    fn from(error: E) -> Self {
        let error = error.into();
        let (status, code) = classify(&error);
        if status >= 500 {
            tracing::error!(%error, code);
        }
        let problem = |detail: &str| Self::new(status, code, detail);
        match &error {
            // Their messages hold addresses and paths, which are for the log.
            Error::Database(_) => problem("the database is unavailable; try again shortly"),
            Error::Store(_) => problem("the object store is unavailable; try again shortly"),
            Error::Io(_) => problem("the server failed; its log has the cause under this request's id"),
            Error::Gate { checks, .. } => Self { checks: checks.clone(), ..problem(&error.to_string()) },
            Error::Pinned(job) | Error::CastFailed { job, .. } | Error::NoWorker { job, .. } => {
                Self { job: Some(*job), ..problem(&error.to_string()) }
            }
            _ => problem(&error.to_string()),
        }
    }
}

impl IntoResponse for Problem {
    fn into_response(self) -> Response {
        let status = StatusCode::from_u16(self.status).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR);
        let mut response =
            (status, [(header::CONTENT_TYPE, "application/problem+json")], format!("{}\n", serde_json::json!(self)))
                .into_response();
        match self.status {
            401 => response.headers_mut().insert(header::WWW_AUTHENTICATE, HeaderValue::from_static("Bearer")),
            429 | 503 => response.headers_mut().insert(header::RETRY_AFTER, HeaderValue::from_static("2")),
            _ => None,
        };
        // For the layers that answer in another protocol, or with a page.
        response.extensions_mut().insert(self);
        response
    }
}
