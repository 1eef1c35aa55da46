//! Publishing: read and check everything, write the chunks to a draft, then make the version in one transaction.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serde_json::json;

use super::bases::Bases;
use super::draft::Draft;
use super::gates::Candidate;
use super::goals::{adopt_goals, overruled_goals};
use super::{Intake, Options, Publish, Registry};
use crate::catalog::{Conn, NewVersion};
use crate::cpu;
use crate::error::{Error, Result};
use crate::manifest::{Inspection, Item, Manifest, Scores, Spooled};
use crate::records::{Digest, Kept, Recipe, Warning, quoted, *};
use crate::registry::Stopwatch;
use crate::tensor::{Opaque, Real};

#[derive(Serialize, Deserialize)]
pub struct Published {
    pub version: Version,
    /// False when an earlier publish had made it, and in a dry run.
    pub created: bool,
}

/// An upload that has been read and accepted.
struct Accepted {
    manifest: Arc<Manifest>,
    /// The version that it would be.
    preview: Version,
    recipe: Option<Recipe>,
    made_infinite: Vec<String>,
    /// The goals that the checkpoint states.
    goals: BTreeMap<Label, Goal>,
    fingerprint: Digest,
    /// Identifies the request, for its idempotency key.
    request: Digest,
}

impl Accepted {
    fn candidate<'a>(&'a self, metrics: &'a BTreeMap<String, Real>) -> Candidate<'a> {
        Candidate { manifest: &self.manifest, made_infinite: &self.made_infinite, metrics, goals: &self.goals }
    }
}

impl Registry {
    pub async fn publish(&self, mut intake: Intake<'_>, stopwatch: &mut Stopwatch) -> Result<Published> {
        let (publish, upload) = (intake.publish, intake.upload());
        let Publish { model, options, .. } = publish;
        // A lone file is the same file under any name.
        let mut files: Vec<_> = upload
            .files
            .iter()
            .map(|file| (file.sha256, (upload.files.len() > 1).then(|| file.name.clone())))
            .collect();
        files.sort();
        let contents = Digest::of_json(&files);
        let request = Digest::of_json(&(
            contents,
            Options { sha256: Vec::new(), upload: Vec::new(), ..options.clone() },
            &publish.labels,
        ));
        drop(upload);
        let outcome = async {
            options.check()?;
            let model = self.catalog.read().await?.model_id(model).await?;
            if let Some(id) = model.filter(|_| !options.dry_run)
                && let Some(published) = replayed(&mut self.catalog.read().await?, id, publish, request).await?
            {
                return Ok(published);
            }
            self.publish_anew(&mut intake, (contents, request), model, stopwatch).await
        };
        let outcome = outcome.await;
        intake.end(outcome.as_ref().ok().map(|published| published.version.keys.source)).await;
        let mut published = outcome?;
        if let Some(job) = published.version.job.as_ref().map(|job| job.id).filter(|_| options.wait != Some(false)) {
            published.version = self.await_job(job, &published.version).await?;
            stopwatch.lap("cast");
            if let Some(key) = &publish.idempotency_key {
                let answer = json!(published).to_string();
                self.catalog.write().await?.put_replay(published.version.keys, key, request, answer).await?;
            }
        }
        Ok(published)
    }

    async fn publish_anew(
        &self,
        intake: &mut Intake<'_>,
        digests: (Digest, Digest),
        model: Option<ModelId>,
        stopwatch: &mut Stopwatch,
    ) -> Result<Published> {
        let publish = intake.publish;
        let parent = self.parent(publish).await?;
        let inspection = intake.inspect(stopwatch).await?;
        let (mut accepted, chunks) = accept(publish, inspection, digests)?;
        accepted.preview.parent = parent.as_ref().map(|parent| parent.at().to_string());
        let mut retried = None;
        if let Some(model) = model {
            let mut conn = self.catalog.read().await?;
            retried = conn.retried_version(model, accepted.fingerprint).await?;
            let mut metrics = retried.as_ref().map_or(&accepted.preview, |version| version).metrics.clone();
            metrics.extend(publish.labels.metrics.iter().map(|(name, value)| (name.to_string(), *value)));
            let overruled = overruled_goals(&accepted.goals, &conn.settings(model).await?.goals);
            accepted.preview.summary.warnings.extend(overruled);
            let candidate = accepted.candidate(&metrics);
            for alias in publish
                .options
                .alias
                .iter()
                .filter(|alias| !retried.iter().any(|version| version.aliases.contains(&alias.to_string())))
            {
                self.pass_gate(
                    &mut conn,
                    (model, &publish.model),
                    alias,
                    &candidate,
                    publish.options.override_reason.as_deref(),
                )
                .await?;
            }
        }
        if publish.options.dry_run {
            return Ok(Published { version: accepted.preview, created: false });
        }
        let damaged = self.repairable(model, accepted.fingerprint).await?;
        if retried.is_some()
            && damaged.is_empty()
            && let Some(published) = self.commit(publish, &accepted, None).await?
        {
            stopwatch.lap("commit");
            return Ok(published);
        }
        let draft = intake.store(&accepted.manifest, chunks, parent.map(|parent| parent.keys.source)).await?;
        stopwatch.lap("store");
        let mut repairs = Vec::new();
        for version in &damaged {
            repairs.extend(self.repair(version, draft.0, publish.options.purpose()).await?);
        }
        let mut published = self.commit(publish, &accepted, Some(draft)).await?.ok_or(Error::LeaseLost)?;
        stopwatch.lap("commit");
        let version = &mut published.version;
        let own_repair = repairs.into_iter().find(|job| job.at() == version.at());
        version.job = own_repair.or(version.job.take());
        Ok(published)
    }

    pub(super) async fn parent(&self, publish: &Publish) -> Result<Option<Version>> {
        let mut conn = self.catalog.read().await?;
        match &publish.options.parent {
            Some(parent) => conn.version(parent).await?.map(Some).ok_or_else(|| Error::UnknownParent(parent.clone())),
            None => Ok(conn.version(&VersionRef::new(&publish.model, Reference::Latest)).await?),
        }
    }

    /// A parent only saves bytes, so one that has just been deleted is no error.
    pub(super) async fn bases(&self, child: &Arc<Manifest>, parent: Option<HolderId>) -> Option<Arc<Bases>> {
        let (child, parent) = (child.clone(), self.manifest(parent?).await.ok()?);
        Some(Arc::new(cpu::run(move || Bases::new(&child, parent)).await))
    }

    /// The one transaction. Without a draft it can only confirm a retry, and gives nothing if that no longer is one.
    async fn commit(
        &self,
        publish: &Publish,
        accepted: &Accepted,
        draft: Option<(&Draft, u64)>,
    ) -> Result<Option<Published>> {
        let Publish { options, labels, actor, .. } = publish;
        let mut tx = self.catalog.begin().await?;
        let (model, ticket) = tx.lock_or_create_model(&publish.model).await?;
        if let Some(published) = replayed(&mut tx, model, publish, accepted.request).await? {
            return Ok(Some(published));
        }
        let retried = tx.retried_version(model, accepted.fingerprint).await?;
        let created = retried.is_none();
        let mut version = match (retried, draft) {
            (None, None) => return Ok(None),
            (None, Some((draft, stored))) => {
                insert(&mut tx, model, accepted, (draft, stored), options.purpose()).await?
            }
            (Some(version), _) => version,
        };
        version.step = options.step.or(version.step);
        version.description = options.description.clone().or(version.description);
        tx.update_version(&version).await?;
        for (name, value) in &labels.tags {
            tx.set_tag(version.keys.id, name, Some(value)).await?;
        }
        for (name, value) in &labels.metrics {
            tx.set_metric(version.keys.id, name.as_str(), *value, true).await?;
        }
        adopt_goals(&mut tx, model, publish, &accepted.goals).await?;
        let version = tx.version_by_id(version.keys.id).await?;
        let mover = Mover { actor: actor.clone(), ticket, override_reason: options.override_reason.clone() };
        let candidate = accepted.candidate(&version.metrics);
        for alias in &options.alias {
            if version.status == Status::Ready {
                self.promote(&mut tx, alias, &version, Cause::Publish, &mover).await?;
            } else {
                self.pass_gate(&mut tx, (model, &publish.model), alias, &candidate, mover.override_reason.as_deref())
                    .await?;
                tx.defer_alias(version.keys.id, alias, &mover).await?;
            }
        }
        let action = if created { "version.publish" } else { "version.republish" };
        tx.audit(actor, action, Some(&publish.model), json!({"version": version.version})).await?;
        let mut version = tx.version_by_id(version.keys.id).await?;
        version.job = match version.summary.normalization.cast.as_ref().and_then(|cast| cast.job) {
            Some(job) if version.status == Status::Converting => tx.job(job).await?,
            _ => None,
        };
        let published = Published { version, created };
        if let Some(key) = &publish.idempotency_key {
            tx.put_replay(published.version.keys, key, accepted.request, json!(published).to_string()).await?;
        }
        tx.commit().await?;
        if published.version.job.is_some() {
            self.jobs_changed.send_replace(());
        }
        Ok(Some(published))
    }
}

async fn replayed(conn: &mut Conn, model: ModelId, publish: &Publish, request: Digest) -> Result<Option<Published>> {
    let Some(key) = &publish.idempotency_key else { return Ok(None) };
    match conn.replay(model, key).await? {
        Some((first, _)) if first != request => Err(Error::KeyReused),
        Some((_, answer)) => Ok(Some(serde_json::from_str(&answer).map_err(std::io::Error::other)?)),
        None => Ok(None),
    }
}

fn accept(
    publish: &Publish,
    inspection: Inspection,
    (contents, request): (Digest, Digest),
) -> Result<(Accepted, Vec<Spooled>)> {
    let Inspection { manifest, mut summary, scores, chunks, .. } = inspection;
    let Scores { step, mut metrics, goals, .. } = scores;
    let (options, mut made_infinite) = (&publish.options, Vec::new());
    let recipe = options.recipe()?;
    let mut fingerprint =
        Digest::of_json(&(contents, summary.weights.digest, &summary.weights.key, &recipe, options.purpose()));
    if let Some((recipe, dtype)) = recipe.as_ref().and_then(|recipe| Some((recipe, recipe.dtype.dtype()?))) {
        let plan = manifest.plan_cast(&manifest.weights, recipe, &[], true)?;
        // A version whose cast narrowed its codes or scales is not the one that this publish makes.
        if plan.kept.values().any(|&reason| reason == Kept::Quantized) {
            fingerprint = Digest::of_json(&(fingerprint, Kept::Quantized));
        }
        summary.weights.dtypes.clear();
        for (_, id, tensor) in manifest.dense() {
            *summary
                .weights
                .dtypes
                .entry(plan.conversions.get(&id).map_or(tensor.view.dtype, |conversion| conversion.to))
                .or_default() += 1;
        }
        summary.warnings.extend(plan.warnings);
        made_infinite = plan.made_infinite;
        let Recipe { dtype: target, keep, overflow } = recipe.clone();
        summary.normalization.cast = Some(CastInfo { dtype, target, keep, overflow, device: None, job: None });
    }
    if options.purpose() == Purpose::Replace {
        let opaque = manifest
            .weights
            .entries
            .iter()
            .filter(|weight| matches!(weight.item, Item::Opaque(kind) if kind != Opaque::Uninitialized));
        if let Some(names) = Some(quoted(opaque.map(|weight| &weight.name))).filter(|names| !names.is_empty()) {
            return Err(Error::OriginalNeeded(names));
        }
        if !summary.provenance.groups.is_empty() {
            let groups = quoted(summary.provenance.groups.iter().map(|group| &group.key));
            summary
                .warnings
                .push(Warning::new("groups_released", format!("`keep_original=false` does not keep {groups}")));
        }
    }
    metrics.extend(publish.labels.metrics.clone());
    let preview = Version {
        model: publish.model.clone(),
        version: 0,
        status: Status::Ready,
        created_at: Time::now(),
        summary,
        step: options.step.or(step),
        description: options.description.clone(),
        metrics: metrics.into_iter().map(|(name, value)| (name.into(), value)).collect(),
        tags: publish.labels.tags.iter().map(|(name, value)| (name.to_string(), value.clone())).collect(),
        aliases: options.alias.iter().map(ToString::to_string).collect(),
        parent: None,
        stored_bytes: 0,
        job: None,
        keys: Keys::default(),
    };
    Ok((Accepted { manifest: Arc::new(manifest), preview, recipe, made_infinite, goals, fingerprint, request }, chunks))
}

async fn insert(
    tx: &mut Conn,
    model: ModelId,
    accepted: &Accepted,
    (draft, stored_bytes): (&Draft, u64),
    purpose: Purpose,
) -> Result<Version> {
    let Accepted { preview, recipe, fingerprint, .. } = accepted;
    let source = draft.settle(tx).await?;
    let status = if recipe.is_some() { Status::Converting } else { Status::Ready };
    let new = NewVersion {
        model,
        status,
        fingerprint: *fingerprint,
        source,
        summary: &preview.summary,
        parent: preview.parent.clone(),
        stored_bytes,
    };
    let id = tx.insert_version(new).await?;
    for (name, value) in &preview.metrics {
        tx.set_metric(id, name, *value, true).await?;
    }
    let mut version = Version { step: preview.step, ..tx.version_by_id(id).await? };
    if let Some((cast, recipe)) = version.summary.normalization.cast.as_mut().zip(recipe.as_ref()) {
        cast.job = Some(tx.create_job(id, source, purpose, recipe).await?);
    }
    Ok(version)
}
