//! Commits. Clients cache everything under an id for ever, missing files included, so an id fixes every answer: it is a
//! digest of all that decides them, followed by the version's number.

use super::layout::{Edition, Entry, Layout};
use crate::formats::write;
use crate::records::{Digest, FileInfo, ModelName, Reference, Time, Version, VersionRef};
use crate::registry::{Error, Head, LookupError, Prepared, Result};
use crate::server::api::{Answer, App, Problem};

const DIGEST_DIGITS: usize = 40 - Reference::COMMIT_DIGITS;

#[derive(Clone)]
pub struct Commit {
    pub id: String,
    pub model: ModelName,
    pub head: Head,
    edition: Edition,
}

impl Commit {
    /// A revision is a commit id, `main`, or any reference to a version. The version is ready.
    pub async fn find(app: &App, model: &ModelName, revision: &str) -> Answer<Self> {
        let missing = |detail: String| Problem::new(404, "version_not_found", detail);
        let at = VersionRef::new(model, Reference::of_revision(revision).map_err(missing)?);
        let head = match app.registry.models.revision(&at).await {
            Ok(version) => Head::Version(version.into()),
            // Before the first weights, every branch has the files that wait for them.
            Err(Error::Lookup(LookupError::NoVersion(_))) => match app.registry.ingest.head(&at).await? {
                head @ Head::Waiting(_) if matches!(at.reference, Reference::Alias(_) | Reference::Number(0)) => head,
                _ => return Err(missing(format!("model `{model}` has no revision `{revision}`"))),
            },
            Err(error) => return Err(error.into()),
        };
        let current = Self::of(app, model, head).await?;
        if !Reference::is_commit(revision) || current.id == revision {
            return Ok(current);
        }
        let first = Self::in_edition(app, model, current.head, Edition::First).await?;
        if first.id == revision {
            return Ok(first);
        }
        let instead = first.head.version().map_or("main".into(), |version| format!("v{}", version.version));
        Err(missing(format!(
            "commit `{revision}` is not served here, or no longer with the same files; ask for revision `{instead}`"
        )))
    }

    pub async fn of(app: &App, model: &ModelName, head: Head) -> Result<Self> {
        let edition = head.version().map_or(Edition::First, Edition::of);
        Self::in_edition(app, model, head, edition).await
    }

    async fn in_edition(app: &App, model: &ModelName, head: Head, edition: Edition) -> Result<Self> {
        let (digest, number) = match &head {
            Head::Version(version) => (digest_of(app, version, edition).await?, version.version),
            Head::Waiting(files) => (Digest::of_json(&(model, files)), 0),
        };
        let id = format!("{:.DIGEST_DIGITS$}{number:0width$x}", digest.to_string(), width = Reference::COMMIT_DIGITS);
        Ok(Self { id, model: model.clone(), head, edition })
    }

    pub fn title(&self) -> String {
        let Some(version) = self.head.version() else { return "Files that wait for the first weights".into() };
        let first_line = version.description.as_deref().and_then(|text| text.lines().next());
        first_line.map_or_else(|| format!("Version {}", version.version), String::from)
    }

    pub fn time(&self) -> Time {
        self.head.version().map_or_else(Time::now, |version| version.created_at)
    }

    pub async fn list(&self, app: &App) -> Result<Vec<Entry>> {
        match &self.head {
            Head::Version(version) => Layout::of(app, version, self.edition).await?.list().await,
            Head::Waiting(files) => Ok(files.iter().map(Entry::uploaded).collect()),
        }
    }

    pub async fn file(&self, app: &App, path: &str) -> Answer<Prepared> {
        let file = match &self.head {
            Head::Version(version) => Layout::of(app, version, self.edition).await?.file(path).await?,
            Head::Waiting(files) => self.waiting_file(app, files, path).await?,
        };
        Ok(file.ok_or_else(|| Error::not_found("file", path))?)
    }

    async fn waiting_file(&self, app: &App, files: &[FileInfo], path: &str) -> Answer<Option<Prepared>> {
        let Some(file) = files.iter().find(|file| file.name == path) else { return Ok(None) };
        let replaced = || Problem::new(503, "draft_changed", format!("`{path}` has just changed; try again"));
        let bytes = app.registry.ingest.read_waiting(&self.model, file).await?.ok_or_else(replaced)?;
        Ok(Some(Prepared::of_bytes(bytes, "bin")))
    }
}

async fn digest_of(app: &App, version: &Version, edition: Edition) -> Result<Digest> {
    let weights = app.registry.export.weights(version).await?;
    let summary = &version.summary;
    // The variant is no larger than the weights, so below the shard size, changing it changes no file and no id.
    let size: u64 = weights.dense().map(|(.., tensor)| tensor.layout.len()).sum();
    Ok(Digest::of_json(&(
        (edition as u32, write::VERSION, Some(app.shard_size).filter(|&limit| size > limit)),
        (&version.model, version.created_at),
        (&summary.files, summary.original_kept, &summary.weights.key, summary.weights.digest),
        summary.normalization.cast.as_ref().map(|cast| cast.recipe()),
    )))
}
