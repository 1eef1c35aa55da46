//! Makes a version of a commit: the files of its branch, with its changes.

use std::collections::BTreeSet;

use super::Commit;
use super::edit::Edit;
use super::layout::{Edition, Layout};
use super::upload::INLINE_BYTES;
use crate::formats::Upload;
use crate::records::{Digest, FileInfo, Reference, Version, VersionRef, Warning, quoted};
use crate::registry::{Draft, Error, Follows, Head, IngestError, Publish, Published, Stopwatch};
use crate::server::api::{Answer, App, Problem};

/// How often a commit is tried on a branch that others are moving.
const ATTEMPTS: usize = 16;

pub enum Deleted {
    File(String),
    Folder(String),
}

/// A commit, apart from its files' bytes.
pub struct Changes {
    branch: VersionRef,
    pub message: Option<String>,
    pub parent_commit: Option<String>,
    pub deleted: Vec<Deleted>,
    /// The large files that were sent ahead.
    pub objects: Vec<Digest>,
}

/// What became of a commit, and what its sender should know.
pub type Outcome = (Head, Vec<Warning>);

impl Changes {
    pub fn to(branch: VersionRef) -> Self {
        Self { branch, message: None, parent_commit: None, deleted: Vec::new(), objects: Vec::new() }
    }

    pub async fn apply(&self, app: &App, draft: Draft<'_>) -> Answer<(Commit, Vec<Warning>)> {
        let main = VersionRef::new(&self.branch.model, Reference::main());
        let main_before = if self.branch == main { None } else { Some(app.registry.ingest.head(&main).await?) };
        let (head, mut warnings) = self.make_head(app, draft).await?;
        if let Some((before, made)) = main_before.as_ref().and_then(Head::version).zip(head.version())
            && !is_aliased_main(before)
            && made.version > before.version
            && made.summary.weights.digest != before.summary.weights.digest
        {
            let message = format!(
                "`main` of `{}` is its latest version, so it now has the weights of this branch; to hold it, set the alias `main`",
                main.model
            );
            warnings.push(Warning::new("main_moved", message));
        }
        Ok((Commit::of(app, &self.branch.model, head).await?, warnings))
    }

    async fn make_head(&self, app: &App, draft: Draft<'_>) -> Answer<Outcome> {
        let added = draft.upload();
        let models = app.registry.ingest.models(added.clone()).await?;
        for _ in 0..ATTEMPTS {
            let head = app.registry.ingest.head(&self.branch).await?;
            self.check_parent(app, &head).await?;
            let publish = self.publish_on(&head, draft.publish);
            let outcome = match &head {
                Head::Waiting(files) => {
                    let deleted = self.deleted_among(files.iter().map(|file| &file.name))?;
                    check_folders(&added, files.iter().map(|file| &file.name), &deleted)?;
                    if !models.is_empty() {
                        return publish_first(app, publish, draft, files, &deleted).await;
                    }
                    self.keep_waiting(app, &added, &deleted).await?
                }
                Head::Version(previous) => {
                    let layout = Layout::of(app, previous, Edition::of(previous)).await?;
                    let paths = layout.paths().await?;
                    let uploaded = previous.summary.files.iter().map(|file| &file.name);
                    let listed = if self.deleted.is_empty() { Vec::new() } else { layout.list().await? };
                    let deleted = self.deleted_among(listed.iter().map(|entry| &entry.path).chain(uploaded))?;
                    check_folders(&added, paths.iter(), &deleted)?;
                    let edit = Edit { app, previous, layout, paths, added: &added, models: &models, deleted };
                    edit.check_variants()?;
                    if edit.changes_weights() {
                        return edit.publish(publish, draft).await;
                    }
                    edit.amend(&publish).await?
                }
            };
            if let Some(outcome) = outcome {
                return Ok(outcome);
            }
        }
        Err(IngestError::BranchMoved(self.branch.clone()).into())
    }

    async fn check_parent(&self, app: &App, head: &Head) -> Answer<()> {
        let Some(stated) = &self.parent_commit else { return Ok(()) };
        let id = Commit::of(app, &self.branch.model, head.clone()).await?.id;
        if id.starts_with(&stated.to_lowercase()) {
            return Ok(());
        }
        let detail = format!("`{}` is at `{id}`, not at the parent commit `{stated:.40}`", self.branch);
        Err(Problem::new(412, "precondition_failed", detail))
    }

    fn publish_on(&self, head: &Head, plain: &Publish) -> Publish {
        let mut publish =
            Publish { follows: Some(Follows { branch: self.branch.clone(), head: head.clone() }), ..plain.clone() };
        let is_aliased = head.version().is_some_and(is_aliased_main);
        if let Reference::Alias(alias) = &self.branch.reference
            && (self.branch.reference != Reference::main() || is_aliased)
        {
            publish.options.alias.push(alias.clone());
        }
        publish.options.description = self.message.clone();
        // This is how the Trainer states the step of what it pushes.
        let step = self.message.as_deref().and_then(|message| message.strip_prefix("Training in progress, step "));
        publish.options.step = step.and_then(|step| step.parse().ok());
        publish
    }

    /// The paths that it deletes. Each deletion must find one.
    fn deleted_among<'a>(&self, paths: impl Iterator<Item = &'a String> + Clone) -> Answer<Vec<String>> {
        let mut found = Vec::new();
        for deleted in &self.deleted {
            let before = found.len();
            let (Deleted::File(name) | Deleted::Folder(name)) = deleted;
            let folder = format!("{}/", name.trim_end_matches('/'));
            let is_deleted = |path: &&String| match deleted {
                Deleted::File(_) => *path == name,
                Deleted::Folder(_) => path.starts_with(&folder),
            };
            found.extend(paths.clone().filter(is_deleted).cloned());
            if found.len() == before {
                return Err(Error::not_found("file", name).into());
            }
        }
        Ok(found)
    }

    /// Nothing, if the first version came meanwhile, and may have missed these files.
    async fn keep_waiting(&self, app: &App, added: &Upload, deleted: &[String]) -> Answer<Option<Outcome>> {
        let large = quoted(added.files.iter().filter(|file| file.region.len() > INLINE_BYTES).map(|file| &file.name));
        if !large.is_empty() {
            let detail = format!(
                "the model has no weights yet, and none are in this commit. Only files of up to 64 MiB wait for them, so commit {large} with them or later"
            );
            return Err(Problem::new(422, "no_checkpoint", detail));
        }
        let deleted = Vec::from_iter(deleted.iter().filter(|name| added.file(name).is_none()).cloned());
        app.registry.ingest.change_waiting(&self.branch.model, &added.files, &deleted).await?;
        let head = app.registry.ingest.head(&self.branch).await?;
        Ok(head.version().is_none().then_some((head, Vec::new())))
    }
}

fn is_aliased_main(version: &Version) -> bool {
    version.aliases.iter().any(|alias| alias == "main")
}

/// No client could write a snapshot in which one name is both a file and a folder.
fn check_folders<'a>(added: &'a Upload, before: impl Iterator<Item = &'a String>, deleted: &[String]) -> Answer<()> {
    let staying = before.filter(|path| !deleted.contains(path));
    let paths = BTreeSet::from_iter(staying.chain(added.files.iter().map(|file| &file.name)).map(String::as_str));
    let mut folders = paths.iter().flat_map(|path| path.match_indices('/').map(|(end, _)| &path[..end]));
    match folders.find(|folder| paths.contains(folder)) {
        Some(name) => Err(Problem::invalid(format!("`{name}` would be both a file and a folder"))),
        None => Ok(()),
    }
}

pub fn outcome_of(Published { version, .. }: Published, known: &[Warning]) -> Outcome {
    let warnings = version.summary.warnings.iter().filter(|warning| !known.contains(warning)).cloned().collect();
    (Head::Version(version.into()), warnings)
}

async fn publish_first(
    app: &App,
    publish: Publish,
    draft: Draft<'_>,
    waiting: &[FileInfo],
    deleted: &[String],
) -> Answer<Outcome> {
    let ingest = &app.registry.ingest;
    let added = draft.upload();
    let mut draft = draft.decide(&publish);
    for file in waiting.iter().filter(|file| added.file(&file.name).is_none() && !deleted.contains(&file.name)) {
        let moved = || IngestError::BranchMoved(VersionRef::new(&publish.model, Reference::main()));
        let bytes = ingest.read_waiting(&publish.model, file).await?.ok_or_else(moved)?;
        draft.add(&file.name, futures_util::stream::iter([Ok(bytes.into())])).await?;
    }
    Ok(outcome_of(ingest.publish(draft, &mut Stopwatch::default()).await?, &[]))
}
