//! Chooses the stored content that answers a download, and streams its plan.

mod diff;

use std::io;
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use futures_util::stream::{self, BoxStream, StreamExt, TryStreamExt};
use sha2::{Digest as _, Sha256};

use crate::catalog::Catalog;
use crate::chunks::{ChunkError, ChunkStore, Source, Task, coalesced};
use crate::cpu;
use crate::manifest::{Download, Manifest, Output, Plan, Selected};
use crate::records::{Digest, HolderId, Recipe, Status, Version, VersionRef, quoted};
use crate::registry::{Error, Result};

#[derive(Debug, thiserror::Error)]
pub enum ExportError {
    #[error("`{at}` is {status}, not ready; its original is still there, with `format=original` or `dtype=source`")]
    NotReady { at: VersionRef, status: &'static str },
    #[error("`{0}` was published with `keep_original=false`, so only its cast weights and side files remain")]
    OriginalReleased(VersionRef),
    #[error("this version has several files, so fetch each from `/files/NAME`: {}", quoted(.0))]
    SeveralFiles(Vec<String>),
}

/// A download whose length and ETag are known, and whose refusals are past.
pub struct Prepared {
    pub plan: Plan,
    pub extension: String,
    /// The SHA-256, if it is an uploaded file's.
    sha256: Option<Digest>,
    /// Set while the plan's zip headers lack the CRCs of cast tensors.
    unfinished: Option<Selected>,
}

impl Prepared {
    pub fn new(selected: Selected) -> Result<Self> {
        Ok(Self {
            plan: selected.plan()?,
            extension: selected.format.extension().into(),
            sha256: None,
            unfinished: Some(selected).filter(|selected| selected.lacking_crcs().next().is_some()),
        })
    }

    pub fn of_bytes(bytes: Vec<u8>, extension: &str) -> Self {
        Self { plan: Plan::of_bytes(bytes), extension: extension.into(), sha256: None, unfinished: None }
    }
}

fn tasks<T: Copy>(plan: &Plan, range: Range<u64>, tag: T) -> Vec<Task<(T, Output)>> {
    let mut current: Option<Arc<Source>> = None;
    let task = |output: Output| {
        let Output::Values { layout, elements, .. } = &output else { return (Vec::new(), (tag, output)) };
        current.take_if(|source| !source.is_of(layout));
        (
            vec![current.get_or_insert_with(|| Source::new(&plan.manifest, layout.clone())).part(elements.clone())],
            (tag, output),
        )
    };
    plan.outputs(range).into_iter().map(task).collect()
}

fn weights_of(version: &Version) -> Result<HolderId, ExportError> {
    match version.status {
        Status::Ready => Ok(version.ids.weights),
        status => Err(ExportError::NotReady { at: version.at(), status: status.name() }),
    }
}

fn original_of(version: &Version) -> Result<HolderId, ExportError> {
    version
        .summary
        .original_kept
        .then_some(version.ids.source)
        .ok_or_else(|| ExportError::OriginalReleased(version.at()))
}

/// Gives weights and files back, and compares them.
#[derive(Clone)]
pub struct Export {
    pub(super) catalog: Catalog,
    pub(super) chunks: ChunkStore,
}

impl Export {
    pub async fn manifest(&self, holder: HolderId) -> Result<Arc<Manifest>> {
        Ok(self.chunks.manifest(holder).await?)
    }

    /// The manifest of the weights that a plain download gives.
    pub async fn weights(&self, version: &Version) -> Result<Arc<Manifest>> {
        self.manifest(weights_of(version)?).await
    }

    /// The manifest of the upload.
    pub async fn source(&self, version: &Version) -> Result<Arc<Manifest>> {
        self.manifest(original_of(version)?).await
    }

    pub async fn select(&self, version: &Version, download: &Download) -> Result<Selected> {
        let mut download = download.clone();
        download.key.take_if(|key| Some(&*key) == version.summary.weights.key.as_ref());
        let own =
            version.summary.normalization.cast.as_ref().map(|cast| cast.recipe()).filter(|_| download.key.is_none());
        let recipe = download.casting.recipe(own.as_ref())?;
        let subset = download.subset();
        let stored = match &recipe {
            Some(_) if recipe == own && (download.casting.dtype.is_none() || version.status == Status::Ready) => {
                Some(self.chunks.manifest_with(weights_of(version)?, subset.as_ref()).await?)
            }
            Some(recipe) if download.key.is_none() => self.stored_cast(version, recipe).await?,
            _ => None,
        };
        let (manifest, recipe) = match stored {
            Some(manifest) => (manifest, None),
            None => {
                // What a cast does to one weight depends on the others.
                let subset = subset.filter(|_| recipe.is_none());
                (self.chunks.manifest_with(original_of(version)?, subset.as_ref()).await?, recipe)
            }
        };
        Ok(cpu::run(move || Selected::new(manifest, &download, recipe.as_ref())).await?)
    }

    /// A stored cast is only a cache, so it is used if its content is what casting the source would give.
    async fn stored_cast(&self, version: &Version, recipe: &Recipe) -> Result<Option<Arc<Manifest>>> {
        let holder = self.catalog.read().await?.stored_cast(version.ids.version, Digest::of_json(recipe)).await?;
        let Some(holder) = holder else { return Ok(None) };
        let cast = match self.chunks.manifest(holder).await {
            Err(ChunkError::DamagedManifest) => return Ok(None),
            cast => cast?,
        };
        if !version.summary.original_kept {
            return Ok(Some(cast));
        }
        let source = self.source(version).await?;
        let recipe = recipe.clone();
        Ok(cpu::run(move || source.is_cast_by(&recipe, &cast).then_some(cast)).await)
    }

    pub async fn prepare(&self, version: &Version, download: &Download) -> Result<Prepared> {
        if !download.is_original()? {
            let selected = self.select(version, download).await?;
            return cpu::run(move || Prepared::new(selected)).await;
        }
        match &version.summary.files[..] {
            [only] => self.prepare_file(version, &only.name).await,
            _ if !version.summary.original_kept => Err(ExportError::OriginalReleased(version.at()).into()),
            files => Err(ExportError::SeveralFiles(files.iter().map(|file| file.name.clone()).collect()).into()),
        }
    }

    pub async fn prepare_file(&self, version: &Version, name: &str) -> Result<Prepared> {
        let manifest = self.chunks.manifest(version.ids.source).await?;
        let uploaded = version.summary.files.iter().find(|file| file.name == name);
        let uploaded = uploaded.ok_or_else(|| Error::not_found("file", name))?;
        // By content, because a repair may have brought the file under another name.
        let file = manifest.files.iter().find(|file| file.sha256 == uploaded.sha256);
        let file = file.ok_or_else(|| ExportError::OriginalReleased(version.at()))?;
        let own = name
            .rsplit_once('.')
            .map(|(_, extension)| extension)
            .filter(|text| text.len() <= 16 && text.chars().all(|c| c.is_ascii_alphanumeric()));
        let usual = match version.summary.format.as_str() {
            "safetensors" => "safetensors",
            format if format.starts_with("torch") => "pt",
            _ => "bin",
        };
        Ok(Prepared {
            plan: Plan::of_file(&manifest, file),
            extension: own.unwrap_or(usual).into(),
            sha256: Some(file.sha256),
            unfinished: None,
        })
    }

    /// The file of a holder that has this digest, if it has one.
    pub(super) async fn stream_file(
        &self,
        holder: HolderId,
        sha256: Digest,
    ) -> Result<Option<BoxStream<'static, Result<Bytes>>>> {
        let manifest = self.chunks.manifest(holder).await?;
        let Some(file) = manifest.files.iter().find(|file| file.sha256 == sha256) else { return Ok(None) };
        let plan = Plan::of_file(&manifest, file);
        let whole = 0..plan.len;
        self.stream_plan(plan, whole).await.map(Some)
    }

    /// A result that depends on nothing but its key. Failing to remember it is no error.
    async fn cached(&self, key: Digest, compute: impl Future<Output = Result<Vec<u8>>>) -> Result<Vec<u8>> {
        if let Some(known) = self.catalog.read().await?.cached(key).await? {
            return Ok(known);
        }
        let computed = compute.await?;
        if let Err(error) = async { self.catalog.write().await?.put_cached(key, computed.clone()).await }.await {
            tracing::warn!(%error, "a result could not be cached");
        }
        Ok(computed)
    }

    /// Takes the CRCs of cast tensors in a pass of its own, once, so that any range of a zip is cheap afterwards.
    async fn finish(&self, etag: Digest, mut selected: Selected) -> Result<Plan> {
        let lacking: Vec<_> = selected.lacking_crcs().collect();
        let compute = async {
            let all = lacking
                .iter()
                .enumerate()
                .flat_map(|(position, (_, plan))| tasks(plan, 0..plan.len, position))
                .collect();
            let mut batches = self
                .chunks
                .read(all, |batch| {
                    let checksum = |((position, output), mut values): ((usize, Output), Vec<Bytes>)| {
                        let mut crc = crc32fast::Hasher::new();
                        crc.update(&output.render(values.pop().unwrap_or_default()));
                        (position, crc)
                    };
                    batch.map(|task| task.map(checksum)).collect::<Result<Vec<_>, _>>()
                })
                .await?;
            let mut crcs = vec![crc32fast::Hasher::new(); lacking.len()];
            while let Some(batch) = batches.try_next().await? {
                batch.iter().for_each(|(position, crc)| crcs[*position].combine(crc));
            }
            Ok(crcs.into_iter().flat_map(|crc| crc.finalize().to_le_bytes()).collect())
        };
        let cast: Vec<Digest> = lacking.iter().map(|(_, plan)| plan.etag).collect();
        let crcs = self.cached(Digest::of_json(&("crc32", etag, cast)), compute).await?;
        for ((index, _), crc) in lacking.iter().zip(crcs.as_chunks().0) {
            selected.contents.tensors[*index].crc32 = u32::from_le_bytes(*crc);
        }
        Ok(cpu::run(move || selected.plan()).await?)
    }

    /// The bytes of a range. An error ends the stream before any byte that could be wrong.
    pub async fn stream(&self, prepared: Prepared, range: Range<u64>) -> Result<BoxStream<'static, Result<Bytes>>> {
        let plan = match prepared.unfinished {
            Some(selected) => self.finish(prepared.plan.etag, selected).await?,
            None => prepared.plan,
        };
        self.stream_plan(plan, range).await
    }

    async fn stream_plan(&self, plan: Plan, range: Range<u64>) -> Result<BoxStream<'static, Result<Bytes>>> {
        let batches = self.chunks.read(cpu::run(move || tasks(&plan, range, ())).await, |batch| {
            let rendered = batch
                .map(|task| task.map(|(((), output), mut values)| output.render(values.pop().unwrap_or_default())));
            rendered.collect::<Result<Vec<_>, _>>().map(coalesced)
        });
        Ok(batches.await?.err_into::<Error>().map_ok(|buffers| stream::iter(buffers).map(Ok)).try_flatten().boxed())
    }

    pub async fn sha256(&self, prepared: Prepared) -> Result<Digest> {
        if let Some(known) = prepared.sha256 {
            return Ok(known);
        }
        let key = Digest::of_json(&("sha256", prepared.plan.etag));
        let len = prepared.plan.len;
        let compute = async {
            let absorb = |mut hasher: Sha256, bytes: Bytes| {
                cpu::run(move || {
                    hasher.update(bytes);
                    Ok(hasher)
                })
            };
            Ok(self.stream(prepared, 0..len).await?.try_fold(Sha256::new(), absorb).await?.finalize().to_vec())
        };
        Ok(self.cached(key, compute).await?.try_into().map_err(io::Error::other)?)
    }
}
