//! A commit on a version.
//!
//! One that leaves the weights alone amends the version. Any other is a publish of its own files and of those that
//! stay, as clients see them.

use super::changes::{Outcome, outcome_of};
use super::layout::{Component, Layout};
use super::names::is_variant;
use crate::formats::{Upload, sibling};
use crate::manifest::{ADAPTER_CONFIG, CONFIG, TRAINER_STATE, is_adapter_name};
use crate::normalize::{MODULE_INDEX, ModelSave, PIPELINE_INDEX, is_usual_name};
use crate::records::{Cause, FileInfo, Version, Warning, quoted, split_path};
use crate::registry::{AliasRequest, Amendment, Draft, Error, Head, IngestError, NumberOrText, Publish, Stopwatch};
use crate::server::api::{Answer, App, Problem};

const INDEXES: [&str; 2] = [PIPELINE_INDEX, MODULE_INDEX];

pub struct Edit<'a> {
    pub app: &'a App,
    pub previous: &'a Version,
    pub layout: Layout<'a>,
    /// Of the files that clients see, without the variant.
    pub paths: Vec<String>,
    pub added: &'a Upload,
    /// The saves among the added files that hold a model.
    pub models: &'a [ModelSave],
    pub deleted: Vec<String>,
}

impl Edit<'_> {
    fn is_known(&self, file: &FileInfo) -> bool {
        self.previous.summary.file(&file.name) == Some(file)
    }

    /// Whether a new save is to be taken instead of a component's weights, which clients see under a usual name.
    fn displaces(&self, save: &ModelSave, component: &Component) -> bool {
        let name = save.name();
        let folder = split_path(name).0;
        let is_lone = self.layout.components.len() == 1;
        let is_in_place = folder == component.folder() || (is_lone && folder.is_empty());
        let is_lesser = if save.is_export {
            save.format.as_ref().is_some_and(|format| *format != self.previous.summary.format)
        } else {
            !is_usual_name(name) && save.format.is_some() && save.files.len() == 1
        };
        name == component.checkpoint || (is_in_place && !is_lesser)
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

    fn is_displaced(&self, component: &Component) -> bool {
        self.models.iter().any(|save| self.displaces(save, component))
    }

    /// Whether a component's files go. If they are displaced from another folder, they stay as side files.
    fn replaces(&self, component: &Component) -> bool {
        let is_successor = |save: &ModelSave| {
            let is_in_its_place =
                split_path(save.name()).0 == component.folder() || save.name() == component.checkpoint;
            is_in_its_place && self.displaces(save, component)
        };
        self.touches(component) || self.models.iter().any(is_successor)
    }

    fn had_index(&self) -> bool {
        INDEXES.iter().any(|name| self.previous.summary.file(name).is_some())
    }

    fn has_index(&self) -> bool {
        self.had_index() || INDEXES.iter().any(|name| self.added.file(name).is_some())
    }

    /// Refuses a variant of weights that stay, because its name would go on serving a cast of those.
    pub fn check_variants(&self) -> Answer<()> {
        let is_sent = |component: &Component| {
            self.added.files.iter().any(|file| component.lists(&file.name) && !is_variant(&file.name))
        };
        let stays = |component: &&Component| !self.replaces(component) && !is_sent(component);
        let staying = Vec::from_iter(self.layout.components.iter().filter(stays));
        let new = self.added.files.iter().filter(|file| is_variant(&file.name) && !self.is_known(&file.info()));
        let shadowed = new.filter(|file| staying.iter().any(|component| component.lists(&file.name)));
        let names = quoted(shadowed.map(|file| &file.name));
        if names.is_empty() {
            return Ok(());
        }
        let detail = format!(
            "the fp16 variant is made here from the weights, so {names} would never be served; if these are other weights, commit them without a variant"
        );
        Err(Problem::new(422, "variant_not_served", detail))
    }

    pub fn changes_weights(&self) -> bool {
        let components = &self.layout.components;
        let is_spare = |path: &String| is_usual_name(path) && !components.iter().any(|component| component.lists(path));
        // An index that comes last makes components of weights that were side files.
        if self.has_index() && !self.had_index() && self.paths.iter().any(is_spare) {
            return true;
        }
        let is_change = |save: &ModelSave| {
            let name = save.name();
            let may_be_component = self.has_index() && is_usual_name(name) && name.matches('/').count() == 1;
            may_be_component || components.iter().any(|component| self.displaces(save, component))
        };
        let mut new = self.models.iter().filter(|save| !save.files.iter().all(|file| self.is_known(file)));
        new.any(is_change) || components.iter().any(|component| self.touches(component))
    }

    /// Nothing, if the branch has moved.
    pub async fn amend(self, publish: &Publish) -> Answer<Option<Outcome>> {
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
            published => {
                let (head, mut warnings) = outcome_of(published?, &previous.summary.warnings);
                warnings.extend(self.advice());
                Ok(Some((head, warnings)))
            }
        }
    }

    /// A Hub client cannot pass `weights`, which the warning of a second checkpoint asks for.
    fn advice(&self) -> Option<Warning> {
        let [component] = &self.layout.components[..] else { return None };
        let name = self.models.first().filter(|_| !is_usual_name(&component.checkpoint))?.name();
        let message = format!("to make `{name}` the weights, delete `{}` in the same commit", component.checkpoint);
        (name != component.checkpoint).then(|| Warning::new("weights_kept", message))
    }

    /// On the Hub, weights stay when a commit brings others of another name or kind.
    fn warn_of_loss(&self, component: &Component) -> Option<Warning> {
        let old = &component.checkpoint;
        let is_alike = |save: &ModelSave| is_usual_name(old) && is_adapter_name(old) == is_adapter_name(save.name());
        let is_meant =
            self.added.file(old).is_some() || self.models.iter().any(is_alike) || !self.is_displaced(component);
        let message = format!("`{old}` held the weights before, so it is left behind in `{}`", self.previous.at());
        (!is_meant).then(|| Warning::new("weights_left", message))
    }

    pub async fn publish(self, mut publish: Publish, draft: Draft<'_>) -> Answer<Outcome> {
        let export = &self.app.registry.export;
        let components = &self.layout.components;
        let replaced = Vec::from_iter(components.iter().filter(|component| self.replaces(component)));
        if self.models.is_empty() && replaced.len() == components.len() && self.added.files.is_empty() {
            let detail = format!("a version must have weights; to be rid of these, delete `{}`", self.previous.at());
            return Err(Problem::new(422, "no_checkpoint", detail));
        }
        // Weights that stay as side files must not be taken for the new ones, or in their place.
        let successors = Vec::from_iter(self.models.iter().filter(|save| self.displaces(save, &components[0])));
        if let ([only], false) = (&successors[..], self.has_index()) {
            publish.options.reading.weights = Some(only.name().into());
        }

        let mut draft = draft.decide(&publish);
        let mut warnings = Vec::from_iter(replaced.iter().filter_map(|component| self.warn_of_loss(component)));
        let has_whole_model = !self.models.is_empty() && !self.models.iter().any(|save| is_adapter_name(save.name()));
        let ends_adapter = has_whole_model && is_adapter_name(&components[0].checkpoint);
        let stays = |path: &&String| {
            let is_replaced = self.added.file(path).is_some() || replaced.iter().any(|component| component.lists(path));
            !is_replaced && !self.deleted.contains(path)
        };
        for path in self.paths.iter().filter(stays) {
            let is_beside =
                |name: &str| replaced.iter().any(|component| *path == format!("{}{name}", component.folder()));
            if successors.iter().any(|save| *path == sibling(save.name(), TRAINER_STATE)) {
                warnings.push(left_behind(path, "has the step and scores of the weights before"));
                continue;
            }
            if ends_adapter && is_beside(ADAPTER_CONFIG) {
                warnings.push(left_behind(path, "belongs to the adapter that these weights replace"));
                continue;
            }
            let file = if is_beside(CONFIG) {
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

fn left_behind(path: &str, reason: &str) -> Warning {
    Warning::new("side_files_left", format!("`{path}` {reason}, so it is left behind"))
}
