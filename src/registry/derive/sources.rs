//! Finds the versions that a conversion reads, and opens them.

use std::sync::Arc;

use futures_util::TryStreamExt;

use crate::convert::ConvertError;
use crate::cpu;
use crate::manifest::{Converter, Manifest, Origin, Plan};
use crate::records::{Derivation, Derived, HolderId, Job, ModelName, Purpose, Reference, Version, VersionRef, Warning};
use crate::registry::export::weights_of;
use crate::registry::{Caller, Derive, Error, Result, find_revision, find_version};

/// A derivation's sources, as it is asked for.
pub struct Sources {
    /// A merge's base comes first.
    pub versions: Vec<Version>,
    pub origins: Vec<Origin>,
    pub warnings: Vec<Warning>,
}

impl Derive {
    /// Pins each reference to the version that it means now.
    pub(in crate::registry) async fn sources(&self, request: &Derivation, caller: &Caller) -> Result<Sources> {
        let mut sources = Sources { versions: Vec::new(), origins: Vec::new(), warnings: Vec::new() };
        for at in request.from() {
            let version = self.reach(at, caller).await?;
            sources.origins.push(self.origin(&version).await?);
            sources.versions.push(version);
        }
        if let Derivation::MergeLora { base, .. } = request {
            let base = match base {
                Some(at) => self.reach(at, caller).await?,
                None => self.default_base(&mut sources, caller).await?,
            };
            sources.origins.insert(0, self.origin(&base).await?);
            sources.versions.insert(0, base);
        }
        Ok(sources)
    }

    async fn reach(&self, at: &VersionRef, caller: &Caller) -> Result<Version> {
        caller.reach(&at.model)?;
        find_version(&mut self.catalog.read().await?, at).await
    }

    /// The adapter's base. One that has none may have it as its parent, or name a model that has come here since.
    async fn default_base(&self, sources: &mut Sources, caller: &Caller) -> Result<Version> {
        let adapter = &sources.versions[0];
        if let Some(at) = &adapter.summary.base {
            let guessed = adapter.summary.warnings.iter().filter(|warning| warning.code == "base_not_pinned");
            sources.warnings.extend(guessed.cloned());
            return self.reach(at, caller).await;
        } else if let Some(at) = adapter.parent.as_ref().and_then(|parent| parent.parse::<VersionRef>().ok()) {
            let parent = self.catalog.read().await?.version(&at).await?;
            // A base that is gone has no stand-in. An earlier adapter that is gone says nothing.
            if parent.map_or(at.model != adapter.model, |parent| !parent.summary.is_adapter()) {
                return self.reach(&at, caller).await;
            }
        }
        let setting = |key: &str| sources.origins[0].adapter_config()?.get(key)?.as_str();
        let stated = setting("base_model_name_or_path").unwrap_or_default();
        let unknown = || {
            let detail = format!(
                "`{}` has no parent that is a base, and no `adapter_config.json` that names a version here; give `base`",
                adapter.at()
            );
            Error::from(ConvertError::refused("unknown_base", detail))
        };
        let model = ModelName::of_repository(stated).map_err(|_| unknown())?;
        let reference = Reference::of_revision(setting("revision").unwrap_or("main")).map_err(|_| unknown())?;
        caller.reach(&model)?;
        let found = find_revision(&mut self.catalog.read().await?, &VersionRef::new(&model, reference.clone())).await;
        let base = found.map_err(|error| if matches!(error, Error::Lookup(_)) { unknown() } else { error })?;
        if !matches!(reference, Reference::Number(_)) {
            let message = format!(
                "the adapter names `{model}` without a version's number, so `{}` was taken; if it was trained on another, give `base`",
                base.at()
            );
            sources.warnings.push(Warning::new("base_not_pinned", message));
        }
        Ok(base)
    }

    async fn origin(&self, version: &Version) -> Result<Origin> {
        let weights = self.chunks.manifest(weights_of(version)?).await?;
        let source = self.chunks.manifest(version.ids.source).await?;
        let is_side = |name: &String| source.files.iter().any(|file| file.side && file.name == *name);
        let uploaded = version.summary.files.iter().map(|file| &file.name).find(|name| !is_side(name));
        let derived = version.summary.derived.as_ref().map(|derived| &derived.checkpoint);
        let checkpoint = derived.or(version.summary.components.first()).or(uploaded).cloned().unwrap_or_default();
        let mut origin = Origin::new(version.at().to_string(), weights, checkpoint, &source.files);
        origin.cast = version.summary.normalization.cast.as_ref().and_then(|cast| cast.recipe().loading_dtype());
        origin.has_components = !version.summary.components.is_empty();
        for file in origin.config_files()? {
            let plan = Plan::of_file(&source, source.file_index(file.sha256).expect("it is one of the source's"));
            let whole = 0..plan.len;
            let text = self.chunks.download(plan, whole, None).await?.map_ok(Vec::from).try_concat().await?;
            origin.add_config(file.name, text)?;
        }
        Ok(origin)
    }

    /// Plans a job. `own` is the manifest of its version's source.
    pub(super) async fn converter(&self, job: &Job, version: &Version, own: &Arc<Manifest>) -> Result<Converter> {
        let recipe = job.cast.clone();
        let Some(derived) = version.summary.derived.clone().filter(|_| job.purpose == Purpose::Derivation) else {
            let source = own.clone();
            let at_publish = job.purpose != Purpose::Conversion;
            return Ok(cpu::run_sized(own.weight(), move || Converter::cast(source, &recipe, at_publish)).await?);
        };
        let Derived { operation, sources, source_digests, .. } = derived;
        let mut origins = Vec::new();
        for (at, digest) in sources.iter().zip(source_digests) {
            let source = self.catalog.read().await?.version(at).await?;
            // A restored database may have given its number to other weights.
            let source = source.filter(|source| source.summary.weights.digest == digest);
            let gone = || ConvertError::refused("source_gone", format!("its source `{at}` has been deleted or lost"));
            origins.push(self.origin(&source.ok_or_else(gone)?).await?);
        }
        let weight = origins.iter().map(|origin| origin.weights.weight()).sum();
        Ok(cpu::run_sized(weight, move || Converter::derive(&operation, &recipe, &origins)).await?)
    }

    /// The weights that a job's result is likely to be near.
    pub(super) async fn parent_weights(&self, version: &Version) -> Result<Option<HolderId>> {
        let Some(parent) = version.parent.as_ref().and_then(|parent| parent.parse().ok()) else { return Ok(None) };
        Ok(self.catalog.read().await?.version(&parent).await?.map(|parent| parent.ids.weights))
    }
}
