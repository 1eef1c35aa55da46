//! Finds the version that an adapter was trained on.

use super::{Ingest, Publish};
use crate::manifest::StatedBase;
use crate::records::{ModelName, Reference, Summary, VersionRef, Warning};
use crate::registry::{Error, LookupError, Result, find_revision};

impl Ingest {
    /// Sets an adapter's base: the parent that the publish states, or else the version here that its configuration
    /// names. `inherited` is the base of the adapter that this one follows.
    pub(super) async fn pin_base(
        &self,
        publish: &Publish,
        stated: &StatedBase,
        mut inherited: Option<VersionRef>,
        summary: &mut Summary,
    ) -> Result<()> {
        summary.base = None;
        if let Some(parent) = self.stated_parent(publish).await? {
            if !parent.summary.is_adapter() {
                summary.base = Some(parent.at());
                return Ok(());
            }
            inherited = parent.summary.base;
        }
        let Ok(model) = ModelName::of_repository(&stated.name) else { return Ok(()) };
        if stated.revision.is_none() && inherited.as_ref().is_some_and(|base| base.model == model) {
            summary.base = inherited;
            return Ok(());
        } else if publish.caller.reach(&model).is_err() {
            return Ok(());
        }
        let revision = stated.revision.as_deref().unwrap_or("main");
        let reference = Reference::of_revision(revision).unwrap_or(Reference::Number(0));
        let at = VersionRef::new(&model, reference);
        summary.base = match find_revision(&mut self.catalog.read().await?, &at).await {
            Ok(version) if version.summary.is_adapter() => version.summary.base,
            Ok(version) => Some(version.at()),
            Err(Error::Lookup(LookupError::NoModel(_) | LookupError::DeletedModel(_))) => return Ok(()),
            Err(Error::Lookup(_)) => None,
            Err(error) => return Err(error),
        };
        let message = match (&summary.base, &at.reference) {
            (Some(_), Reference::Number(_)) => return Ok(()),
            (Some(base), _) => format!(
                "the adapter names `{model}` without a version's number, so it is pinned to `{base}`; if it was trained on another, publish it with `parent`"
            ),
            (None, _) => format!(
                "the adapter names `{model}` at `{revision:.100}`, which is no base here; to pin it, publish it with `parent`"
            ),
        };
        summary.warnings.push(Warning::new("base_not_pinned", message));
        Ok(())
    }
}
