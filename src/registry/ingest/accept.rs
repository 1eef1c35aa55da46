//! Decides what version an upload would make, or refuses it. Nothing here reads or writes the registry.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::{IngestError, Options, Publish};
use crate::convert::CastPlan;
use crate::manifest::{Inspection, Item, Manifest, Scores, TRAINER_STATE, Weight};
use crate::records::{
    CastInfo, Digest, Goal, Kept, Label, Purpose, Recipe, Status, Summary, Target, Time, Version, VersionIds, Warning,
    quoted, split_path,
};
use crate::registry::Result;
use crate::registry::promote::Candidate;
use crate::tensor::{Opaque, Real};

/// What a publish is known by, before its files are read.
#[derive(Clone, Copy)]
pub struct Identity {
    /// Of the files.
    contents: Digest,
    /// Of the files and the parameters, for an idempotency key.
    pub request: Digest,
}

impl Identity {
    pub fn of<'a>(publish: &Publish, files: impl ExactSizeIterator<Item = (&'a String, Digest)>) -> Self {
        // A lone file is the same file under any name.
        let is_named = files.len() > 1;
        let mut files: Vec<_> = files.map(|(name, sha256)| (sha256, is_named.then_some(name))).collect();
        files.sort();
        let contents = Digest::of_json(&files);
        let options = Options { sha256: Vec::new(), upload: Vec::new(), ..publish.options.clone() };
        Self { contents, request: Digest::of_json(&(contents, options, &publish.labels)) }
    }
}

/// An upload that has been read and accepted, or a derivation that has been planned.
pub struct Accepted {
    pub manifest: Arc<Manifest>,
    /// The version that it would be.
    pub version: Version,
    /// Of its job, if it has one.
    pub purpose: Purpose,
    /// Whether it takes its weights from the version that it follows, and so needs no job.
    pub is_amendment: bool,
    made_infinite: Vec<String>,
    /// The goals that the checkpoint states.
    pub goals: BTreeMap<Label, Goal>,
    /// Equal for two publishes that give the same weights from the same files.
    pub fingerprint: Digest,
    pub request: Digest,
}

impl Accepted {
    pub fn new(publish: &Publish, identity: Identity, inspection: Inspection) -> Result<Self> {
        let Inspection { manifest, mut summary, scores, .. } = inspection;
        let Scores { step, metrics, goals, .. } = scores;
        let options = &publish.options;
        let recipe = options.casting.recipe(None)?;
        let weights = &summary.weights;
        let mut fingerprint =
            Digest::of_json(&(identity.contents, weights.digest, &weights.key, &recipe, options.purpose()));
        // The same adapter on another base is another model. A base that was only looked up may move between retries.
        if let Some(base) = summary.base.as_ref().filter(|_| options.parent.is_some()) {
            fingerprint = Digest::of_json(&(fingerprint, base));
        }
        let mut made_infinite = Vec::new();
        if let Some(recipe) = &recipe {
            let plan = manifest.plan_cast(&manifest.weights, recipe, &[], true)?;
            // A version whose cast narrowed its codes or scales is not the one that this publish makes.
            if plan.kept.values().any(|&reason| reason == Kept::Quantized) {
                fingerprint = Digest::of_json(&(fingerprint, Kept::Quantized));
            }
            describe_cast(&mut summary, &manifest, recipe, &plan);
            made_infinite = plan.made_infinite;
        }
        if options.purpose() == Purpose::Replace {
            check_release(&mut summary, &manifest)?;
        }
        let version = labelled(publish, summary, step, metrics);
        let manifest = Arc::new(manifest);
        let purpose = options.purpose();
        let request = identity.request;
        Ok(Self { manifest, version, purpose, is_amendment: false, made_infinite, goals, fingerprint, request })
    }

    /// A version that a job will make from others. `outline` has its names and shapes.
    pub fn derived(
        publish: &Publish,
        request: Digest,
        outline: Arc<Manifest>,
        summary: Summary,
        step: Option<i64>,
        non_finite: Vec<String>,
    ) -> Self {
        let fingerprint = Digest::of_json(&summary.derived);
        let version = labelled(publish, summary, step, BTreeMap::new());
        let purpose = Purpose::Derivation;
        Self {
            manifest: outline,
            version,
            purpose,
            is_amendment: false,
            made_infinite: non_finite,
            goals: BTreeMap::new(),
            fingerprint,
            request,
        }
    }

    /// A version that has the weights of `previous`.
    pub fn amended(publish: &Publish, previous: &Version, weights: Arc<Manifest>, summary: Summary) -> Self {
        let fingerprint = Digest::of_json(&(previous.at(), previous.created_at, &summary.files));
        let mut version = labelled(publish, summary, None, BTreeMap::new());
        version.parent = Some(previous.at().to_string());
        Self {
            manifest: weights,
            version,
            purpose: Purpose::Publish,
            is_amendment: true,
            made_infinite: Vec::new(),
            goals: BTreeMap::new(),
            fingerprint,
            request: fingerprint,
        }
    }

    pub fn candidate<'a>(&'a self, metrics: &'a BTreeMap<String, Real>) -> Candidate<'a> {
        Candidate { manifest: &self.manifest, made_infinite: &self.made_infinite, metrics, goals: &self.goals }
    }
}

/// A version with the step and the metrics that were found, unless the publish states others.
fn labelled(publish: &Publish, summary: Summary, step: Option<i64>, mut metrics: BTreeMap<Label, Real>) -> Version {
    let Publish { model, options, labels, .. } = publish;
    metrics.extend(labels.metrics.clone());
    Version {
        model: model.clone(),
        version: 0,
        status: Status::Ready,
        created_at: Time::now(),
        summary,
        step: options.step.or(step),
        description: options.description.clone(),
        metrics: metrics.into_iter().map(|(name, value)| (name.into(), value)).collect(),
        tags: labels.tags.iter().map(|(name, value)| (name.to_string(), value.clone())).collect(),
        aliases: options.alias.iter().map(ToString::to_string).collect(),
        parent: None,
        stored_bytes: 0,
        locked: false,
        deleted_at: None,
        job: None,
        ids: VersionIds::default(),
    }
}

/// Makes the summary say what the weights will be once they are cast.
fn describe_cast(summary: &mut Summary, manifest: &Manifest, recipe: &Recipe, plan: &CastPlan) {
    summary.weights.dtypes.clear();
    for (_, id, tensor) in manifest.dense() {
        let dtype = plan.conversions.get(&id).map_or(tensor.layout.dtype(), |conversion| conversion.to);
        *summary.weights.dtypes.entry(dtype).or_default() += 1;
    }
    summary.warnings.extend(plan.warnings.clone());
    let is_resumable = summary.files.iter().any(|file| split_path(&file.name).1 == TRAINER_STATE);
    if is_resumable && recipe.dtype != Target::Fp32 && !plan.conversions.is_empty() {
        let message = "a Trainer that resumes from this version's `/hf` folder would start from the rounded weights; resume from the uploaded files, which `pull --format original` gives unless `keep_original=false`";
        summary.warnings.push(Warning::new("rounded_resume", message));
    }
    let Recipe { dtype: target, keep, overflow } = recipe.clone();
    summary.normalization.cast =
        target.dtype().map(|dtype| CastInfo { dtype, target, keep, overflow, device: None, job: None });
}

/// Refuses to release an original that alone can carry some weights, and warns of its other groups.
fn check_release(summary: &mut Summary, manifest: &Manifest) -> Result<(), IngestError> {
    let is_lost = |weight: &&Weight| matches!(weight.item, Item::Opaque(kind) if kind != Opaque::Uninitialized);
    let lost = quoted(manifest.weights.entries.iter().filter(is_lost).map(|weight| &weight.name));
    if !lost.is_empty() {
        return Err(IngestError::OriginalNeeded(lost));
    }
    if !summary.provenance.groups.is_empty() {
        let groups = quoted(summary.provenance.groups.iter().map(|group| &group.key));
        let message = format!("`keep_original=false` does not keep {groups}");
        summary.warnings.push(Warning::new("groups_released", message));
    }
    Ok(())
}
