//! Publishes a version that is made from others. It is planned here, so that every refusal comes at once, and stored
//! with its side files alone. Its job then gives it its weights, as a cast's does.

use std::sync::Arc;

use bytes::Bytes;

use super::accept::Accepted;
use super::start::Start;
use super::{Ingest, Publish, Published};
use crate::chunks::NewChunk;
use crate::cpu;
use crate::manifest::{Converter, File, Manifest, SideFiles, Storage};
use crate::records::{
    Derivation, Derived, Digest, FileInfo, Normalization, Provenance, Recipe, Sha256, Summary, Target, Warning, quoted,
};
use crate::registry::derive::Sources;
use crate::registry::{Error, Result, Stopwatch};
use crate::tensor::BLOCK;

/// A manifest of a derivation's side files.
fn start(side_files: SideFiles, source: &Manifest) -> Start {
    let mut manifest = Manifest::default();
    manifest.adopt_files(source, side_files.carried);
    let mut chunks = Vec::new();
    if let Some((name, text)) = side_files.config {
        let len = text.len() as u64;
        let extents = vec![(manifest.storages.len() as u32, 0, len)];
        let sha256 = Sha256::new().with(&text).finish();
        manifest.files.push(File { name, sha256, side: true, other_weights: false, extents });
        let chunk = |bytes: &[u8]| NewChunk::plain(Digest::of(bytes), Bytes::copy_from_slice(bytes));
        chunks.extend(text.chunks(BLOCK as usize).map(chunk));
        manifest.storages.push(Storage { len, chunks: chunks.iter().map(|chunk| chunk.hash).collect() });
    }
    manifest.files.sort_by(|a, b| a.name.cmp(&b.name));
    Start { manifest: Arc::new(manifest), chunks }
}

impl Ingest {
    pub async fn derive(
        &self,
        publish: &Publish,
        derivation: &Derivation,
        stopwatch: &mut Stopwatch,
    ) -> Result<Published> {
        derivation.operation().check(derivation.from().len()).map_err(Error::Invalid)?;
        let request = Digest::of_json(&(derivation, &publish.options, &publish.labels));
        let published = match self.replay(publish, request).await? {
            Some(published) => published,
            None => {
                let sources = self.derive.sources(derivation, &publish.caller).await?;
                let (mut accepted, start) = self.plan_derivation(publish, derivation, request, sources).await?;
                stopwatch.lap("plan");
                // A delta takes as long to code as all the rest, so there is no parent unless one is asked for.
                accepted.version.parent = self.stated_parent(publish).await?.map(|parent| parent.at().to_string());
                self.publish_start(publish, accepted, start, stopwatch).await?
            }
        };
        self.acknowledge(publish, request, published, stopwatch).await
    }

    async fn plan_derivation(
        &self,
        publish: &Publish,
        derivation: &Derivation,
        request: Digest,
        sources: Sources,
    ) -> Result<(Accepted, Start)> {
        let Sources { versions, origins, mut warnings } = sources;
        let dtype = publish.options.casting.dtype.filter(|dtype| *dtype != Target::Source);
        let derived = Derived {
            operation: derivation.operation(),
            dtype,
            sources: versions.iter().map(|version| version.at()).collect(),
            source_digests: versions.iter().map(|version| version.summary.weights.digest).collect(),
            checkpoint: origins[0].checkpoint.clone(),
            job: None,
        };
        let operation = derived.operation.clone();
        let weight = origins.iter().map(|origin| origin.weights.weight()).sum();
        let plan = move || {
            let converter = Converter::derive(&operation, &Recipe::of_derivation(dtype), &origins)?;
            let side_files = origins[0].side_files(&converter.plan.config);
            Result::<_>::Ok((converter, side_files))
        };
        let (converter, mut side_files) = cpu::run_sized(weight, plan).await?;
        let non_finite = converter.non_finite();
        warnings.extend(converter.plan.warnings.clone());
        warnings.extend(side_files.warning.take());
        if !non_finite.is_empty() {
            warnings.push(Warning::new(
                "non_finite",
                format!("there are NaN or infinite values in {}", quoted(&non_finite)),
            ));
        }

        let start = start(side_files, &*self.chunks.manifest(versions[0].ids.source).await?);
        let info = |file: &File| FileInfo { name: file.name.clone(), size: file.size(), sha256: file.sha256 };
        let outline = converter.outline;
        let mut summary = Summary {
            format: "derived".into(),
            files: start.manifest.files.iter().map(info).collect(),
            original_kept: true,
            weights: outline.weights_info(),
            normalization: Normalization { stripped: Default::default(), ties: outline.ties(), cast: None },
            provenance: Provenance::default(),
            derived: Some(derived),
            components: versions[0].summary.components.clone(),
            base: versions[0].summary.base.clone(),
            warnings,
        };
        summary.weights.digest = Digest([0; 32]);
        let step = versions.last().and_then(|version| version.step);
        Ok((Accepted::derived(publish, request, outline, summary, step, non_finite), start))
    }
}
