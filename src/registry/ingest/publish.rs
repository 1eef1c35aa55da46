//! Publishing: read and check everything, store the chunks under a lease, make the version in one transaction, and
//! answer once its record is in the bucket.

use serde::{Deserialize, Serialize};
use serde_json::json;

use super::accept::{Accepted, Identity};
use super::goals::{adopt_goals, overruled_goals};
use super::{Draft, Ingest, IngestError, Publish};
use crate::catalog::{Conn, Locked, NewVersion};
use crate::chunks::{ChunkError, Lease};
use crate::records::{Cause, Digest, EventType, ModelId, Mover, Reference, Status, Version, VersionId, VersionRef};
use crate::registry::models::edit;
use crate::registry::promote::GateCheck;
use crate::registry::{Result, Stopwatch};

#[derive(Serialize, Deserialize)]
pub struct Published {
    pub version: Version,
    /// False when an earlier publish had made it, and in a dry run.
    pub created: bool,
}

/// A draft's content, durable in the store.
#[derive(Clone, Copy)]
pub struct Stored<'a> {
    pub lease: &'a Lease,
    /// What it added to the store.
    pub bytes: u64,
}

impl Ingest {
    pub async fn publish(&self, mut draft: Draft<'_>, stopwatch: &mut Stopwatch) -> Result<Published> {
        let publish = draft.publish;
        let identity = Identity::of(publish, draft.upload().files.iter().map(|file| (&file.name, file.sha256)));
        let outcome = self.make_version(&mut draft, identity, stopwatch).await;
        let uploads = std::mem::take(&mut draft.uploads);
        draft.end(outcome.as_ref().ok().map(|published| published.version.ids.source)).await;
        let published = outcome?;
        if publish.options.dry_run {
            return Ok(published);
        }
        self.release_uploads(uploads, published.version.ids.source).await;
        self.acknowledge(publish, identity.request, published, stopwatch).await
    }

    /// Waits until a version can be recovered from the bucket and, if the request asks for that, for its job.
    pub(super) async fn acknowledge(
        &self,
        publish: &Publish,
        request: Digest,
        mut published: Published,
        stopwatch: &mut Stopwatch,
    ) -> Result<Published> {
        let model = published.version.ids.model;
        let number = published.version.version;
        self.chunks.record_version(model, number).await?;
        stopwatch.lap("record");
        let job = published.version.job.as_ref().map(|job| job.id);
        if let Some(job) = job.filter(|_| publish.options.wait != Some(false)) {
            published.version = self.derive.await_job(job, &published.version).await?;
            self.chunks.record_version(model, number).await?;
            stopwatch.lap("cast");
            remember(&mut self.catalog.write().await?, publish, request, &published).await?;
        }
        Ok(published)
    }

    async fn make_version(
        &self,
        draft: &mut Draft<'_>,
        identity: Identity,
        stopwatch: &mut Stopwatch,
    ) -> Result<Published> {
        let publish = draft.publish;
        publish.options.check()?;
        if let Some(published) = self.replay(publish, identity.request).await? {
            return Ok(published);
        }
        let model = self.catalog.read().await?.model_id(&publish.model).await?;
        let parent = self.parent(publish).await?;
        let mut inspection = draft.inspect(stopwatch).await?;
        let chunks = std::mem::take(&mut inspection.chunks);
        if let Some(stated) = &inspection.stated_base {
            self.pin_base(publish, stated, None, &mut inspection.summary).await?;
        }
        // An adapter descends from its base, but is stored against the adapter before it.
        let base = inspection.summary.base.clone().filter(|_| publish.options.parent.is_none());
        let mut accepted = Accepted::new(publish, identity, inspection)?;
        accepted.version.parent = base.or(parent.as_ref().map(Version::at)).map(|at| at.to_string());
        let is_retry = match model {
            Some(model) => self.rehearse(publish, model, &mut accepted).await?,
            None => false,
        };
        if publish.options.dry_run {
            return Ok(Published { version: accepted.version, created: false });
        }
        let damaged = self.repairable(model, accepted.fingerprint).await?;
        if is_retry
            && damaged.is_empty()
            && let Some(published) = self.commit(publish, &accepted, None).await?
        {
            stopwatch.lap("commit");
            return Ok(published);
        }
        let stored = draft.store(&accepted.manifest, chunks, parent.map(|parent| parent.ids.source)).await?;
        stopwatch.lap("store");
        let mut repairs = Vec::new();
        for version in &damaged {
            repairs.extend(self.repair(version, stored.lease.holder, publish.options.purpose()).await?);
        }
        let mut published = self.commit(publish, &accepted, Some(stored)).await?.ok_or(ChunkError::LeaseLost)?;
        stopwatch.lap("commit");
        let version = &mut published.version;
        let own_repair = repairs.into_iter().find(|job| job.at() == version.at());
        version.job = own_repair.or(version.job.take());
        Ok(published)
    }

    /// The answer to an earlier publish that had one of this one's keys.
    pub(super) async fn replay(&self, publish: &Publish, request: Digest) -> Result<Option<Published>> {
        if publish.options.dry_run || publish.replay_keys().next().is_none() {
            return Ok(None);
        }
        // A database that turns out to be behind forgets its answers.
        self.chunks.head().await?;
        let mut conn = self.catalog.read().await?;
        match conn.model_id(&publish.model).await? {
            Some(model) => replayed(&mut conn, model, publish, request).await,
            None => Ok(None),
        }
    }

    pub(super) async fn stated_parent(&self, publish: &Publish) -> Result<Option<Version>> {
        let Some(at) = &publish.options.parent else { return Ok(None) };
        let parent = self.catalog.read().await?.version(at).await?;
        Ok(Some(parent.ok_or_else(|| IngestError::UnknownParent(at.clone()))?))
    }

    pub(super) async fn parent(&self, publish: &Publish) -> Result<Option<Version>> {
        match self.stated_parent(publish).await? {
            None if let Some(follows) = &publish.follows => Ok(follows.head.version().cloned()),
            None => Ok(self.catalog.read().await?.version(&VersionRef::new(&publish.model, Reference::Latest)).await?),
            stated => Ok(stated),
        }
    }

    /// Tries the gates before anything is stored; the commit tries them again. Says whether the model's newest version
    /// came from the same publish.
    pub(super) async fn rehearse(&self, publish: &Publish, model: ModelId, accepted: &mut Accepted) -> Result<bool> {
        let mut conn = self.catalog.read().await?;
        let retried = conn.retried_version(model, accepted.fingerprint).await?;
        let overruled = overruled_goals(&accepted.goals, &conn.settings(model).await?.goals);
        accepted.version.summary.warnings.extend(overruled);
        let mut gates = Vec::new();
        for alias in &publish.options.alias {
            if !retried.iter().any(|version| version.aliases.contains(&alias.to_string())) {
                gates.extend(GateCheck::load(&mut conn, model, &publish.model, alias).await?);
            }
        }
        drop(conn);
        let predecessor = publish.predecessor(&accepted.version.summary);
        let mut metrics = predecessor.map(|version| version.metrics.clone()).unwrap_or_default();
        metrics.extend(retried.as_ref().unwrap_or(&accepted.version).metrics.clone());
        metrics.extend(publish.labels.metrics.iter().map(|(name, value)| (name.to_string(), *value)));
        let reason = publish.options.override_reason.as_deref();
        for gate in &gates {
            self.promote.pass_gate(gate, &accepted.candidate(&metrics), reason).await?;
        }
        Ok(retried.is_some())
    }

    /// The one transaction. With nothing stored it can only confirm a retry, and gives nothing if that no longer is one.
    pub(super) async fn commit(
        &self,
        publish: &Publish,
        accepted: &Accepted,
        stored: Option<Stored<'_>>,
    ) -> Result<Option<Published>> {
        let is_behind = self.chunks.head().await?.is_behind;
        let mut tx = self.catalog.begin().await?;
        if let Some(stored) = stored
            && tx.has_damaged_chunks(stored.lease.holder).await?
        {
            return Err(IngestError::ChunkLost.into());
        }
        let model = tx.lock_or_create_model(&publish.model).await?;
        if let Some(published) = replayed(&mut tx, model.id, publish, accepted.request).await? {
            return Ok(Some(published));
        }
        if let Some(follows) = &publish.follows {
            follows.confirm(&mut tx).await?;
        }
        let retried = tx.retried_version(model.id, accepted.fingerprint).await?;
        let created = retried.is_none();
        let version = match (retried, stored) {
            (None, None) => return Ok(None),
            (None, Some(stored)) => insert(&mut tx, model.id, publish, accepted, stored).await?,
            (Some(version), _) => version,
        };
        let mut detail = json!({"version": version.version});
        let edited = edit(&mut tx, version, &publish.patch()).await?;
        if !created {
            edited.announce(&mut tx, &publish.caller.name).await?;
            detail["previous"] = json!(edited.previous);
        } else if edited.version.status == Status::Ready {
            tx.add_event(EventType::VersionReady, &publish.model, Some(&publish.caller.name), &detail).await?;
        }
        let version = edited.version;
        // Stale settings would replace those in the bucket.
        if !is_behind {
            adopt_goals(&mut tx, model.id, publish, &accepted.goals).await?;
        }
        self.give_aliases(&mut tx, model, &version, publish, accepted).await?;
        let action = if created { "version.publish" } else { "version.republish" };
        tx.audit(&publish.caller.name, action, Some(&publish.model), detail).await?;
        let published = Published { version: with_job(&mut tx, version.ids.version).await?, created };
        remember(&mut tx, publish, accepted.request, &published).await?;
        tx.commit().await?;
        if published.version.job.is_some() {
            self.derive.changed.send_replace(());
        }
        Ok(Some(published))
    }

    /// A version that waits for its job takes its aliases when that succeeds.
    async fn give_aliases(
        &self,
        tx: &mut Conn,
        model: Locked,
        version: &Version,
        publish: &Publish,
        accepted: &Accepted,
    ) -> Result<()> {
        let reason = &publish.options.override_reason;
        let mover = Mover { actor: publish.caller.name.clone(), ticket: model.ticket, override_reason: reason.clone() };
        for alias in &publish.options.alias {
            if version.status == Status::Ready {
                self.promote.promote(tx, alias, version, Cause::Publish, &mover).await?;
                continue;
            }
            if let Some(gate) = GateCheck::load(tx, model.id, &publish.model, alias).await? {
                self.promote.pass_gate(&gate, &accepted.candidate(&version.metrics), reason.as_deref()).await?;
            }
            tx.defer_alias(version.ids.version, alias, &mover).await?;
        }
        Ok(())
    }
}

async fn replayed(conn: &mut Conn, model: ModelId, publish: &Publish, request: Digest) -> Result<Option<Published>> {
    for key in publish.replay_keys() {
        let Some(replay) = conn.replay(model, key).await? else { continue };
        if replay.request != request {
            return Err(IngestError::KeyReused.into());
        }
        let mut published: Published = serde_json::from_str(&replay.answer).map_err(std::io::Error::other)?;
        let counts =
            |version: &Version| version.status != Status::Failed || publish.idempotency_key.as_ref() == Some(key);
        if let Some(version) = conn.version(&published.version.at()).await?.filter(counts) {
            // An answer does not carry them.
            published.version.ids = version.ids;
            return Ok(Some(published));
        }
    }
    Ok(None)
}

async fn remember(conn: &mut Conn, publish: &Publish, request: Digest, published: &Published) -> Result<()> {
    for key in publish.replay_keys() {
        conn.put_replay(published.version.ids, key, request, json!(published).to_string()).await?;
    }
    Ok(())
}

async fn insert(
    tx: &mut Conn,
    model: ModelId,
    publish: &Publish,
    accepted: &Accepted,
    stored: Stored<'_>,
) -> Result<Version> {
    let Accepted { version, purpose, fingerprint, .. } = accepted;
    let recipe = version.summary.recipe().filter(|_| !accepted.is_amendment);
    let source = stored.lease.settle_content(tx).await?;
    let new = NewVersion {
        model,
        status: if recipe.is_some() { Status::Converting } else { Status::Ready },
        fingerprint: *fingerprint,
        source,
        summary: &version.summary,
        parent: version.parent.clone(),
        stored_bytes: stored.bytes,
    };
    let id = tx.insert_version(new).await?;
    let predecessor = publish.predecessor(&version.summary);
    if let Some(predecessor) = predecessor {
        tx.copy_labels(predecessor.ids.version, id).await?;
    }
    for (name, value) in &version.metrics {
        tx.set_metric(id, name, *value, true).await?;
    }
    let step = version.step.or(predecessor.and_then(|version| version.step));
    let mut version = Version { step, ..tx.version_by_id(id).await? };
    if let Some((predecessor, cast)) = predecessor.zip(version.summary.normalization.cast.as_ref()) {
        // Where the original was released, the source is the cast.
        if version.summary.original_kept {
            version.ids.weights = predecessor.ids.weights;
        }
        tx.store_cast(id, Digest::of_json(&cast.recipe()), version.ids.weights).await?;
    }
    if let Some(recipe) = &recipe {
        let job = tx.create_job(id, source, version.summary.sources(), *purpose, recipe).await?;
        version.summary.set_job(Some(job.id));
    }
    Ok(version)
}

/// A version, with the job that it waits for.
async fn with_job(conn: &mut Conn, id: VersionId) -> Result<Version> {
    let mut version = conn.version_by_id(id).await?;
    if let Some(job) = version.summary.job().filter(|_| version.status == Status::Converting) {
        version.job = conn.job(job).await?;
    }
    Ok(version)
}
