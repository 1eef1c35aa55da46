//! Lists a commit's files, and serves them.

use std::collections::BTreeSet;
use std::time::Duration;

use axum::Json;
use axum::body::Body;
use axum::extract::State;
use axum::http::request::Parts;
use axum::http::{HeaderMap, header};
use axum::response::{IntoResponse, Response};
use serde::Deserialize;
use serde_json::{Value, json};
use tracing::Instrument;

use super::layout::Entry;
use super::{Commit, requested};
use crate::manifest::{Download, flag};
use crate::records::Digest;
use crate::registry::{Error, Prepared};
use crate::server::api::extract::Route;
use crate::server::api::query::Query;
use crate::server::api::send::{file_name, send};
use crate::server::api::transfers::{holding, send_packets};
use crate::server::api::{Answer, App, Problem, small_body};

/// A listing waits for the SHA-256s of so many bytes.
const QUICKLY_HASHED: u64 = 64 << 20;
/// For more it waits only so long, because every snapshot starts with one. They are computed all the same.
const CHECKSUM_WAIT: Duration = Duration::from_millis(250);
/// What a Git LFS pointer has besides the digits of the size.
const POINTER_BYTES: usize = 125;

fn name_for(commit: &Commit, file: &Prepared) -> String {
    commit.head.version().map_or_else(|| file.plan.etag.to_string(), |version| file_name(version, file))
}

pub async fn resolve(State(app): State<App>, route: Route, request: Parts) -> Answer<Response> {
    let commit = requested(&app, &route).await?;
    let answer = async {
        let file = commit.file(&app, route.text("path").unwrap_or_default()).await?;
        send(&app, &request, &name_for(&commit, &file), file).await
    };
    Ok(([("x-repo-commit", &commit.id)], answer.await).into_response())
}

/// The same file as packets, for `pull`.
pub async fn pull(State(app): State<App>, route: Route, headers: HeaderMap, body: Body) -> Answer<Response> {
    let commit = requested(&app, &route).await?;
    let version = commit.head.version().ok_or_else(|| Problem::invalid("only a version's files come as packets"))?;
    let holding = holding(&headers, body, &app).await?;
    let file = commit.file(&app, route.text("path").unwrap_or_default()).await?;
    let packed = app.registry.export.pack(file, version, Some(&Download::default()), holding, &route.caller).await?;
    send_packets(&app, &headers, packed).await
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Listing {
    #[serde(deserialize_with = "flag")]
    recursive: bool,
    /// Wait for every SHA-256.
    #[serde(deserialize_with = "flag")]
    checksums: bool,
}

impl Listing {
    /// `hf cache verify` sends the same request as a snapshot, but names its own version, as `hf download` does not.
    fn needs_checksums(&self, headers: &HeaderMap) -> bool {
        let agent = headers.get(header::USER_AGENT).and_then(|agent| agent.to_str().ok()).unwrap_or_default();
        let version = agent.strip_prefix("huggingface-cli/").unwrap_or_default();
        self.checksums || version.starts_with(|first: char| first.is_ascii_digit())
    }
}

pub async fn tree(
    State(app): State<App>,
    route: Route,
    Query(listing): Query<Listing>,
    headers: HeaderMap,
) -> Answer<Response> {
    let commit = requested(&app, &route).await?;
    let root = route.text("path").map(|path| format!("{}/", path.trim_end_matches('/'))).unwrap_or_default();
    let is_shown = |path: &str| path.strip_prefix(&root).is_some_and(|rest| listing.recursive || !rest.contains('/'));
    let entries = describe_paths(&app, &commit, is_shown, listing.needs_checksums(&headers)).await?;
    let is_missing = entries.is_empty() && !root.is_empty();
    let answer = if is_missing { Err(Problem::from(Error::not_found("file", &root))) } else { Ok(Json(entries)) };
    Ok(([("x-repo-commit", &commit.id)], answer).into_response())
}

pub async fn paths_info(
    State(app): State<App>,
    route: Route,
    Query(listing): Query<Listing>,
    body: Body,
) -> Answer<Json<Vec<Value>>> {
    let commit = requested(&app, &route).await?;
    let form = small_body(body, &app, 1 << 20).await?;
    let fields = form_urlencoded::parse(&form).filter(|(name, _)| name == "paths");
    let paths: BTreeSet<String> = fields.map(|(_, path)| path.trim_end_matches('/').into()).collect();
    Ok(Json(describe_paths(&app, &commit, |path| paths.contains(path), listing.checksums).await?))
}

async fn describe_paths(
    app: &App,
    commit: &Commit,
    is_shown: impl Fn(&str) -> bool,
    needs_checksums: bool,
) -> Answer<Vec<Value>> {
    let last_commit = json!({"id": commit.id, "title": commit.title(), "date": commit.time()});
    let mut files = commit.list(app).await?;
    let folders: BTreeSet<&str> =
        files.iter().flat_map(|file| file.path.match_indices('/').map(|(end, _)| &file.path[..end])).collect();
    let describe_folder = |path: &str| {
        let oid = Digest::of_json(&(&commit.id, path));
        json!({"type": "directory", "path": path, "size": 0, "oid": oid, "lastCommit": last_commit})
    };
    let mut entries = Vec::from_iter(folders.into_iter().filter(|path| is_shown(path)).map(describe_folder));

    files.retain(|file| is_shown(&file.path));
    add_checksums(app, commit, &mut files, needs_checksums).await?;
    for Entry { path, size, etag, sha256 } in files {
        let mut entry = json!({"type": "file", "path": path, "size": size, "oid": etag, "lastCommit": last_commit});
        if let Some(sha256) = sha256 {
            entry["lfs"] = json!({"oid": sha256, "size": size, "pointerSize": POINTER_BYTES + size.to_string().len()});
        }
        entries.push(entry);
    }
    Ok(entries)
}

/// Weights are laid out on the fly, so their SHA-256 takes one pass, after which it is remembered.
async fn add_checksums(app: &App, commit: &Commit, files: &mut [Entry], waits: bool) -> Answer<()> {
    for file in files.iter_mut().filter(|file| file.sha256.is_none()) {
        file.sha256 = app.registry.export.known_sha256(file.etag).await?;
    }
    let lacking = Vec::from_iter(files.iter_mut().filter(|file| file.sha256.is_none()));
    if lacking.is_empty() {
        return Ok(());
    }
    let paths = lacking.iter().map(|file| file.path.clone()).collect();
    let computing = tokio::spawn(compute_checksums(app.clone(), commit.clone(), paths).in_current_span());
    let is_quick = lacking.iter().map(|file| file.size).sum::<u64>() <= QUICKLY_HASHED;
    let patience = if waits || is_quick { Duration::MAX } else { CHECKSUM_WAIT };
    if let Ok(computed) = tokio::time::timeout(patience, computing).await {
        for (file, sha256) in lacking.into_iter().zip(computed.map_err(std::io::Error::other)??) {
            file.sha256 = Some(sha256);
        }
    }
    Ok(())
}

async fn compute_checksums(app: App, commit: Commit, paths: Vec<String>) -> Answer<Vec<Digest>> {
    let mut checksums = Vec::new();
    for path in paths {
        checksums.push(app.registry.export.sha256(commit.file(&app, &path).await?).await?);
    }
    Ok(checksums)
}
