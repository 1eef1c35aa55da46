//! Receives a commit: lines of JSON that hold its small files, and name its large ones.

use axum::Json;
use axum::body::Body;
use axum::extract::State;
use axum::response::{IntoResponse, Response};
use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::{Bytes, BytesMut};
use futures_util::stream::{self, BoxStream, TryStreamExt};
use serde::Deserialize;
use serde_json::{Value, json};
use tracing::Instrument;

use super::changes::{Changes, Deleted};
use super::errors::warn;
use super::repositories::repository_url;
use crate::cpu;
use crate::manifest::flag;
use crate::memory::Use;
use crate::records::{Digest, Reference, VersionRef, Warning};
use crate::registry::{Draft, Error, Labels, Options, Publish, Result};
use crate::server::api::extract::{JsonBody, Origin, Route};
use crate::server::api::query::Query;
use crate::server::api::{Answer, App, Problem, frames, small_body};

/// Files that are no larger together go inside their commit. That needs no LFS, which a client that has Xet cannot use.
pub const INLINE_BYTES: u64 = 64 << 20;
/// Beside larger ones, only files up to this size do.
const SMALL_FILE_BYTES: u64 = 64 << 10;
const LONGEST_LINE: usize = INLINE_BYTES as usize / 3 * 4 + (64 << 10);

#[derive(Deserialize)]
pub struct Target {
    #[serde(default, deserialize_with = "flag")]
    create_pr: bool,
}

fn branch(route: &Route, target: &Target) -> Answer<VersionRef> {
    let revision = route.text("revision").unwrap_or_default();
    if target.create_pr {
        return Err(Problem::invalid("there are no pull requests here; commit to a branch with `revision`"));
    }
    match revision.parse() {
        Ok(Reference::Number(_)) | Err(_) => {
            Err(Problem::invalid(format!("a commit goes to `main` or to an alias, and `{revision}` is neither")))
        }
        Ok(reference) => Ok(VersionRef::new(&route.model()?, reference)),
    }
}

#[derive(Deserialize)]
struct Announced {
    files: Vec<AnnouncedFile>,
}

#[derive(Deserialize)]
struct AnnouncedFile {
    path: String,
    size: u64,
}

/// Says how to send each file. None is skipped, because the files of one save are only read together.
pub async fn preupload(
    State(app): State<App>,
    route: Route,
    Query(target): Query<Target>,
    body: Body,
) -> Answer<Response> {
    app.registry.ingest.head(&branch(&route, &target)?).await?;
    let Announced { files } = serde_json::from_slice(&small_body(body, &app, 4 << 20).await?)
        .map_err(|error| Problem::invalid(format!("the body does not list files: {error}")))?;
    let total = files.iter().fold(0u64, |total, file| total.saturating_add(file.size));
    let is_large = |file: &AnnouncedFile| total > INLINE_BYTES && file.size > SMALL_FILE_BYTES;
    let plan = |file: &AnnouncedFile| {
        let mode = if is_large(file) { "lfs" } else { "regular" };
        json!({"path": file.path, "uploadMode": mode, "shouldIgnore": false})
    };
    // A client does not say whether it will try Xet, and does not show why that was refused.
    let advice = Warning::new("xet_not_served", "if this upload fails at `xet-write-token`, set HF_HUB_DISABLE_XET=1");
    let warnings = warn(files.iter().any(is_large).then_some(&advice));
    Ok((warnings, Json(json!({"files": files.iter().map(plan).collect::<Value>()}))).into_response())
}

/// Clients ask before they commit a model card. Any will do here.
pub async fn accept_card(_: JsonBody<Value>) -> Json<Value> {
    Json(json!({"errors": [], "warnings": []}))
}

#[derive(Deserialize)]
#[serde(tag = "key", content = "value", rename_all = "camelCase", rename_all_fields = "camelCase")]
enum Line {
    Header { summary: String, description: Option<String>, parent_commit: Option<String> },
    File { path: String, content: Base64 },
    LfsFile { path: String, oid: Digest },
    DeletedFile { path: String },
    DeletedFolder { path: String },
}

#[derive(Deserialize)]
#[serde(try_from = "String")]
struct Base64(Bytes);

impl TryFrom<String> for Base64 {
    type Error = base64::DecodeError;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        BASE64_STANDARD.decode(text).map(|bytes| Self(bytes.into()))
    }
}

struct Lines {
    frames: BoxStream<'static, Result<Bytes>>,
    rest: BytesMut,
}

impl Lines {
    async fn next(&mut self) -> Result<Option<Bytes>> {
        let mut searched = 0;
        loop {
            if let Some(end) = self.rest[searched..].iter().position(|&byte| byte == b'\n') {
                return Ok(Some(self.rest.split_to(searched + end + 1).freeze()));
            }
            searched = self.rest.len();
            if searched > LONGEST_LINE {
                return Err(Error::Invalid("a file of more than 64 MiB must be sent through LFS".into()));
            }
            match self.frames.try_next().await? {
                Some(frame) => self.rest.extend_from_slice(&frame),
                None => return Ok((searched > 0).then(|| self.rest.split().freeze())),
            }
        }
    }
}

/// Spools the commit's files, and gives the rest of what it says.
async fn receive(app: &App, branch: VersionRef, body: Body, draft: &mut Draft<'_>) -> Answer<Changes> {
    let ingest = &app.registry.ingest;
    let head = ingest.head(&branch).await?;
    let mut changes = Changes::to(branch);
    let mut lines = Lines { frames: frames(body, app), rest: BytesMut::new() };
    let mut objects = Vec::new();
    while let Some(text) = lines.next().await? {
        let len = text.len() as u64;
        let _share = app.memory.charge(Use::Upload, 3 * len);
        let line = cpu::run_sized(len, move || serde_json::from_slice(&text)).await;
        match line.map_err(|error| Problem::invalid(format!("a line of the commit cannot be read: {error}")))? {
            Line::Header { summary, description, parent_commit } => {
                let message = format!("{summary}\n\n{}", description.unwrap_or_default()).replace('\0', "");
                changes.message = Some(message.trim().into());
                changes.parent_commit = parent_commit;
            }
            Line::File { path, content } => draft.add(&path, stream::iter([Ok(content.0)])).await?,
            Line::LfsFile { path, oid } => objects.push((path, oid)),
            Line::DeletedFile { path } => changes.deleted.push(Deleted::File(path)),
            Line::DeletedFolder { path } => changes.deleted.push(Deleted::Folder(path)),
        }
    }
    for (path, oid) in objects {
        ingest.add_object(draft, &head, &path, oid).await?;
        changes.objects.push(oid);
    }
    Ok(changes)
}

pub async fn commit(
    State(app): State<App>,
    route: Route,
    origin: Origin,
    Query(target): Query<Target>,
    body: Body,
) -> Answer<Response> {
    let branch = branch(&route, &target)?;
    let spooling = app.spool.admit(None)?;
    let tasks = app.tasks.clone();
    // In a task of its own: if the client goes, a whole commit is seen through.
    let work = async move {
        let publish = Publish::new(branch.model.clone(), Options::default(), Labels::default(), route.caller);
        let mut draft = Draft::undecided(&app.registry.ingest, &publish, spooling);
        let changes = receive(&app, branch, body, &mut draft).await?;
        let (commit, warnings) = changes.apply(&app, draft).await?;
        for oid in changes.objects {
            app.registry.ingest.drop_object(&publish.model, oid).await;
        }
        let url = format!("{}/commit/{}", repository_url(&origin, &publish.model), commit.id);
        Ok((warn(&warnings), Json(json!({"success": true, "commitOid": commit.id, "commitUrl": url}))).into_response())
    };
    tasks.spawn(work.in_current_span()).await.map_err(std::io::Error::other)?
}
