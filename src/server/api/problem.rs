//! Errors as RFC 9457 problems. Only this file maps each layer's errors to statuses and codes.

use axum::http::{HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use serde::Serialize;
use utoipa::ToSchema;

use crate::catalog::CatalogError;
use crate::chunks::{ChunkError, is_full};
use crate::codec::packet::PacketError;
use crate::convert::ConvertError;
use crate::formats::ReadError;
use crate::manifest::ManifestError;
use crate::records::FailedCheck;
use crate::registry::{
    AccessError, DeriveError, EditError, Error, ExportError, IngestError, LookupError, PromoteError,
};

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

    pub fn internal() -> Self {
        Self::new(500, "internal", "the server failed; its log has the cause under this request's id")
    }

    pub fn invalid(detail: impl Into<String>) -> Self {
        Self::new(400, "invalid_request", detail)
    }
}

impl<E: Into<Error>> From<E> for Problem {
    fn from(error: E) -> Self {
        let error = error.into();
        let problem = problem_of(&error);
        if problem.status >= 500 {
            tracing::error!(%error, code = problem.code);
        }
        problem
    }
}

pub fn problem_of(error: &Error) -> Problem {
    let stated = |status, code| Problem::new(status, code, error.to_string());
    match error {
        Error::Invalid(_) => stated(400, "invalid_request"),
        Error::Access(AccessError::Unauthenticated(_)) => stated(401, "unauthenticated"),
        Error::Access(AccessError::Forbidden(_)) => stated(403, "forbidden"),
        Error::Lookup(LookupError::NoModel(_) | LookupError::DeletedModel(_)) => stated(404, "model_not_found"),
        Error::Lookup(LookupError::NoVersion(_) | LookupError::Deleted(_)) => stated(404, "version_not_found"),
        Error::Lookup(LookupError::NotRestorable(_)) => stated(404, "not_restorable"),
        Error::Edit(EditError::Locked(_)) => stated(409, "locked"),
        Error::Lookup(LookupError::NotFound { .. } | LookupError::NoDraft(_)) => stated(404, "not_found"),
        Error::Export(ExportError::NotReady { .. } | ExportError::NotDerived { .. }) => stated(409, "not_ready"),
        Error::Export(ExportError::OriginalReleased(_)) => stated(410, "original_released"),
        Error::Export(ExportError::NoOriginal(_)) => stated(422, "no_original"),
        Error::Export(ExportError::SeveralFiles(_)) => stated(422, "several_files"),
        Error::Log(_) => stated(422, "invalid_metrics"),
        Error::Ingest(error) => of_ingest(error),
        Error::Promote(error) => of_promote(error),
        Error::Derive(error) => of_derive(error),
        Error::Manifest(error) => of_manifest(error),
        Error::Chunks(error) => of_chunks(error),
        Error::Catalog(error) => of_catalog(error),
        Error::Io(error) => of_io(error),
    }
}

fn of_ingest(error: &IngestError) -> Problem {
    let stated = |status, code| Problem::new(status, code, error.to_string());
    match error {
        IngestError::DigestMismatch { .. } => stated(422, "digest_mismatch"),
        IngestError::KeyReused => stated(422, "idempotency_key_reused"),
        IngestError::OriginalNeeded(_) => stated(422, "original_needed"),
        IngestError::UnknownParent(_) => stated(422, "unknown_parent"),
        IngestError::DraftFileGone(_) => stated(409, "draft_changed"),
        IngestError::BranchMoved(_) => stated(409, "branch_moved"),
        IngestError::ObjectMissing(_) => stated(409, "object_missing"),
        IngestError::ChunkLost => stated(503, "chunk_lost"),
        IngestError::UploadOffset { .. } => stated(409, "upload_offset"),
        IngestError::TooLarge(_) => stated(413, "too_large"),
        IngestError::Busy => stated(429, "busy"),
        IngestError::SpoolLimit(_) => full(error),
        IngestError::Stalled => stated(408, "stalled"),
        IngestError::Packets(PacketError::Damaged(_) | PacketError::WrongTally) => stated(422, "digest_mismatch"),
        IngestError::Body(_) | IngestError::Packets(_) => stated(400, "invalid_body"),
        IngestError::UnknownChunk => stated(409, "unknown_chunk"),
    }
}

fn of_promote(error: &PromoteError) -> Problem {
    let stated = |status, code| Problem::new(status, code, error.to_string());
    match error {
        PromoteError::Aliased(_) => stated(409, "aliased"),
        PromoteError::Moved { .. } | PromoteError::OtherTarget { .. } => stated(409, "alias_conflict"),
        PromoteError::NothingToRollBack { .. } => stated(409, "nothing_to_roll_back"),
        PromoteError::Gate { checks, .. } => Problem { checks: checks.clone(), ..stated(422, "gate_failed") },
    }
}

fn of_derive(error: &DeriveError) -> Problem {
    let stated = |status, code| Problem::new(status, code, error.to_string());
    match *error {
        DeriveError::Pinned(job) => Problem { job: Some(job.0), ..stated(409, "job_active") },
        DeriveError::Ended(_) => stated(409, "job_ended"),
        DeriveError::Failed { job, .. } | DeriveError::NotDerived { job, .. } => {
            Problem { job: Some(job.0), ..stated(409, "cast_failed") }
        }
        DeriveError::NoWorker { job, .. } => Problem { job: Some(job.0), ..stated(503, "no_worker") },
        DeriveError::Restored(_) => stated(503, "database_restored"),
        DeriveError::Gone(_) => stated(404, "not_found"),
    }
}

fn of_manifest(error: &ManifestError) -> Problem {
    let stated = |status, code| Problem::new(status, code, error.to_string());
    match error {
        ManifestError::Read(ReadError::Spool(error)) => of_io(error),
        ManifestError::Read(error @ ReadError::Empty) => stated(400, error.code()),
        ManifestError::Read(error) => stated(422, error.code()),
        ManifestError::Normalize(error) => stated(422, error.code()),
        ManifestError::Convert(error @ ConvertError::InvalidGlob { .. }) => stated(400, error.code()),
        ManifestError::Convert(error) => stated(422, error.code()),
        ManifestError::Write(_) => stated(422, "unsupported_entry"),
        ManifestError::Conflict(_) => stated(400, "invalid_request"),
        ManifestError::NothingSelected => stated(422, "no_match"),
    }
}

// The messages of the database, the bucket and the disk hold addresses and paths, which are for the log alone.

fn of_chunks(error: &ChunkError) -> Problem {
    let stated = |status, code| Problem::new(status, code, error.to_string());
    match error {
        ChunkError::Damaged(_) | ChunkError::DamagedManifest => stated(500, "damaged"),
        ChunkError::Collected(_) => stated(404, "not_found"),
        ChunkError::LeaseLost => stated(503, "lease_lost"),
        ChunkError::Newer(_) => stated(500, "internal"),
        ChunkError::Behind => stated(409, "database_behind"),
        ChunkError::Busy(_) => stated(429, "busy"),
        ChunkError::Full => full(error),
        ChunkError::Bucket(_) => {
            Problem::new(503, "store_unavailable", "the object store is unavailable; try again shortly")
        }
        ChunkError::Catalog(error) => of_catalog(error),
        ChunkError::Io(error) => of_io(error),
    }
}

fn of_catalog(error: &CatalogError) -> Problem {
    match error {
        CatalogError::Full => full(error),
        _ => Problem::new(503, "database_unavailable", "the database is unavailable; try again shortly"),
    }
}

fn of_io(error: &std::io::Error) -> Problem {
    if is_full(error) { full("the disk of the spool is full") } else { Problem::internal() }
}

fn full(cause: impl std::fmt::Display) -> Problem {
    let detail = format!(
        "the server has no room for this; nothing was lost or stored. Try again later, or free space ({cause})"
    );
    Problem::new(507, "storage_full", detail)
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
