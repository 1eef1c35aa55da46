//! Makes a version of a commit: the files of its branch, with its changes.
//!
//! A commit that leaves the weights alone amends the version. Any other is a publish of its own files and of those that
//! stay, as clients see them.

use super::Commit;
use super::layout::{Component, Edition, Layout};
use super::upload::INLINE_BYTES;
use crate::formats::{Upload, sibling};
use crate::manifest::CONFIG;
use crate::normalize::{MODULE_INDEX, ModelSave, PIPELINE_INDEX, is_usual_name};
use crate::records::{Cause, Digest, FileInfo, Reference, Version, VersionRef, Warning, quoted, split_path};
use crate::registry::{
    AliasRequest, Amendment, Draft, Error, Follows, Head, IngestError, NumberOrText, Publish, Published, Stopwatch,
};
use crate::server::api::{Answer, App, Problem};

/// How often a commit is tried on a branch that others are moving.
const ATTEMPTS: usize = 16;
const TRAINER_STATE: &str = "trainer_state.json";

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
type Outcome = (Head, Vec<Warning>);

impl Changes {
    pub fn to(branch: VersionRef) -> Self {
        Self { branch, message: None, parent_commit: None, deleted: Vec::new(), objects: Vec::new() }
    }

    pub async fn apply(&self, app: &App, draft: Draft<'_>) -> Answer<(Commit, Vec<Warning>)> {
        let (head, warnings) = self.make_head(app, draft).await?;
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
                    if !models.is_empty() {
                        return publish_first(app, publish, draft, files, &deleted).await;
                    }
                    self.keep_waiting(app, &added, &deleted).await?
                }
                Head::Version(previous) => {
                    let layout = Layout::of(app, previous, Edition::of(previous)).await?;
                    let paths = layout.paths().await?;
                    let uploaded = previous.summary.files.iter().map(|file| &file.name);
                    let listed = layout.list().await?;
                    let deleted = self.deleted_among(listed.iter().map(|entry| &entry.path).chain(uploaded))?;
                    let edit = Edit { app, previous, layout, paths, added: &added, models: &models, deleted };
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
        let is_aliased = head.version().is_some_and(|version| version.aliases.iter().any(|alias| alias == "main"));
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

fn outcome_of(Published { version, .. }: Published, known: &[Warning]) -> Outcome {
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

/// A commit on a version.
struct Edit<'a> {
    app: &'a App,
    previous: &'a Version,
    layout: Layout<'a>,
    /// Of the files that clients see, without the variant.
    paths: Vec<String>,
    added: &'a Upload,
    /// The saves among the added files that hold a model.
    models: &'a [ModelSave],
    deleted: Vec<String>,
}

impl Edit<'_> {
    fn is_known(&self, file: &FileInfo) -> bool {
        self.previous.summary.file(&file.name) == Some(file)
    }

    /// Whether a library, or a publish of both, would take a new save instead of a component's weights.
    fn displaces(&self, save: &ModelSave, component: &Component) -> bool {
        let name = &save.files[0].name;
        let folder = split_path(name).0;
        let is_lone = self.layout.components.len() == 1;
        let is_in_place = folder == component.folder() || (is_lone && folder.is_empty());
        let is_lesser = if save.is_export {
            save.format.as_ref().is_some_and(|format| *format != self.previous.summary.format)
        } else {
            is_usual_name(&component.checkpoint)
                && !is_usual_name(name)
                && save.format.is_some()
                && save.files.len() == 1
        };
        *name == component.checkpoint || (is_in_place && !is_lesser)
    }

    /// Whether the commit deletes or overwrites one of a component's files, as it is served or as it was uploaded.
    fn touches(&self, component: &Component) -> bool {
        let is_own = |name: &str| self.layout.components.len() == 1 || split_path(name).0 == component.folder();
        let uploaded = self.layout.checkpoint_files.iter().map(|file| &file.name).filter(|name| is_own(name));
        let served = self.paths.iter().filter(|path| component.lists(path));
        let is_overwritten = |name: &str| self.added.file(name).is_some_and(|file| !self.is_known(&file.info()));
        uploaded
            .chain(served)
            .any(|name| (self.deleted.contains(name) && self.added.file(name).is_none()) || is_overwritten(name))
    }

    fn has_index(&self) -> bool {
        let has = |name: &str| self.added.file(name).is_some() || self.previous.summary.file(name).is_some();
        has(PIPELINE_INDEX) || has(MODULE_INDEX)
    }

    fn changes_weights(&self) -> bool {
        let components = &self.layout.components;
        let is_change = |save: &ModelSave| {
            let name = &save.files[0].name;
            let may_be_component = self.has_index() && is_usual_name(name) && name.matches('/').count() == 1;
            may_be_component || components.iter().any(|component| self.displaces(save, component))
        };
        let mut new = self.models.iter().filter(|save| !save.files.iter().all(|file| self.is_known(file)));
        new.any(is_change) || components.iter().any(|component| self.touches(component))
    }

    /// Nothing, if the branch has moved.
    async fn amend(self, publish: &Publish) -> Answer<Option<Outcome>> {
        let registry = &self.app.registry;
        let previous = self.previous;
        let files = self.added.files.iter().filter(|file| !self.is_known(&file.info())).cloned().collect();
        let is_gone = |name: &&String| self.added.file(name).is_none() && previous.summary.file(name).is_some();
        let deleted = Vec::from_iter(self.deleted.iter().filter(is_gone).cloned());
        let checkpoint = &self.layout.components[0].checkpoint;
        let amendment = Amendment { previous, checkpoint, added: Upload { files }, deleted: &deleted };
        if amendment.added.files.is_empty() && deleted.is_empty() {
            for alias in publish.options.alias.iter().filter(|alias| !previous.aliases.contains(&alias.to_string())) {
                let request =
                    AliasRequest { version: Some(NumberOrText::Number(previous.version)), ..Default::default() };
                registry
                    .promote
                    .move_alias(&publish.model, alias, request, Cause::Publish, &publish.caller.name)
                    .await?;
            }
            return Ok(Some((Head::Version(previous.clone().into()), Vec::new())));
        }
        match registry.ingest.amend(publish, amendment).await {
            Err(Error::Ingest(IngestError::BranchMoved(_))) => Ok(None),
            published => Ok(Some(outcome_of(published?, &previous.summary.warnings))),
        }
    }

    async fn publish(self, mut publish: Publish, draft: Draft<'_>) -> Answer<Outcome> {
        let export = &self.app.registry.export;
        let components = &self.layout.components;
        let is_replaced = |component: &&Component| {
            self.touches(component) || self.models.iter().any(|save| self.displaces(save, component))
        };
        let replaced = Vec::from_iter(components.iter().filter(is_replaced));
        if self.models.is_empty() && replaced.len() == components.len() && self.added.files.is_empty() {
            let detail = format!("a version must have weights; to be rid of these, delete `{}`", self.previous.at());
            return Err(Problem::new(422, "no_checkpoint", detail));
        }
        // Weights that stay as side files must not be taken for the new ones, or in their place.
        let successors = Vec::from_iter(self.models.iter().filter(|save| self.displaces(save, &components[0])));
        if let ([only], false) = (&successors[..], self.has_index()) {
            publish.options.reading.weights = Some(only.files[0].name.clone());
        }

        let mut draft = draft.decide(&publish);
        let mut warnings = Vec::new();
        for path in self.paths.iter().filter(|path| self.added.file(path).is_none() && !self.deleted.contains(path)) {
            let is_beside =
                |name: &str| replaced.iter().any(|component| *path == format!("{}{name}", component.folder()));
            let file = if replaced.iter().any(|component| component.lists(path)) {
                continue;
            } else if successors.iter().any(|save| *path == sibling(&save.files[0].name, TRAINER_STATE)) {
                let message = format!("`{path}` has the step and scores of the weights before, so it is left behind");
                warnings.push(Warning::new("side_files_left", message));
                continue;
            } else if is_beside(CONFIG) {
                // As it is served, it states the cast of the weights before.
                export.prepare_file(self.previous, path).await?
            } else {
                self.layout.file(path).await?.ok_or_else(|| Error::not_found("file", path))?
            };
            let whole = 0..file.plan.len;
            draft.add(path, export.stream(file, whole).await?).await?;
        }
        let (head, others) = outcome_of(self.app.registry.ingest.publish(draft, &mut Stopwatch::default()).await?, &[]);
        Ok((head, [warnings, others].concat()))
    }
}
