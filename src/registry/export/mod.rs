//! Chooses the stored content that answers a download, and streams its plan.

mod checksums;
mod diff;
mod packed;

use std::any::Any;
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use futures_util::stream::{BoxStream, StreamExt, TryStreamExt};
pub use packed::Holding;
use serde::Serialize;
use tokio::sync::OnceCell;

use crate::catalog::Catalog;
use crate::chunks::{ChunkError, ChunkStore, Receiver};
use crate::cpu;
use crate::manifest::{Download, Manifest, Plan, Selected};
use crate::memory::{Share, Use};
use crate::records::{Digest, HolderId, Recipe, Sha256, Status, Version, VersionRef, quoted};
use crate::registry::{Error, Result};

/// For how many seconds a plan waits for the next request like it, as a `GET` follows a `HEAD`.
const PLAN_KEPT_FOR: u64 = 3;

#[derive(Debug, thiserror::Error)]
pub enum ExportError {
    #[error("`{at}` is {status}, not ready; its original is still there, with `format=original` or `dtype=source`")]
    NotReady { at: VersionRef, status: &'static str },
    #[error("`{at}` is {status}, and a derived version has no weights until its job has succeeded")]
    NotDerived { at: VersionRef, status: &'static str },
    #[error(
        "`{0}` was derived from other versions, so it has no original; take its weights as safetensors or pt, its side files from `/files/NAME`, or its whole folder through `/hf` or with `pull --format hf`"
    )]
    NoOriginal(VersionRef),
    #[error("`{0}` was published with `keep_original=false`, so only its cast weights and side files remain")]
    OriginalReleased(VersionRef),
    #[error("this version has several files, so fetch each from `/files/NAME`: {}", quoted(.0))]
    SeveralFiles(Vec<String>),
}

/// A download whose length and ETag are known, and whose refusals are past.
#[derive(Clone)]
pub struct Prepared {
    pub plan: Arc<Plan>,
    pub extension: String,
    /// The SHA-256, unless it would take a pass over the download.
    pub sha256: Option<Digest>,
    /// Set if the plan's zip headers lack the CRCs of cast tensors.
    unfinished: Option<Arc<Unfinished>>,
    /// What it was planned with, which has its share of memory.
    planned: Option<Arc<dyn Any + Send + Sync>>,
    /// Set if it goes as packets.
    receiver: Option<Arc<Receiver>>,
}

struct Unfinished {
    selected: Selected,
    finished: OnceCell<(Arc<Plan>, Share)>,
}

/// What some requests that ask the same of a manifest have worked out, once for all of them.
pub struct Planned<T> {
    pub value: T,
    /// Its address is part of the key, and must not be given to another.
    _manifest: Arc<Manifest>,
    _share: Share,
}

impl Prepared {
    pub fn new(selected: Selected) -> Result<Self> {
        let prepared = Self::of_plan(selected.plan()?, selected.format.extension());
        let is_unfinished = selected.lacking_crcs().next().is_some();
        let unfinished = is_unfinished.then(|| Arc::new(Unfinished { selected, finished: OnceCell::new() }));
        Ok(Self { unfinished, ..prepared })
    }

    fn of_plan(plan: Arc<Plan>, extension: &str) -> Self {
        Self { plan, extension: extension.into(), sha256: None, unfinished: None, planned: None, receiver: None }
    }

    /// A file that is made in memory.
    pub fn of_bytes(bytes: Vec<u8>, extension: &str) -> Self {
        Self { sha256: Some(Sha256::new().with(&bytes).finish()), ..Self::of_plan(Plan::of_bytes(bytes), extension) }
    }

    /// A copy that keeps what it is part of counted and shared.
    pub fn part_of<T: Send + Sync + 'static>(&self, planned: &Arc<Planned<T>>) -> Self {
        Self { planned: Some(planned.clone()), ..self.clone() }
    }
}

pub fn weights_of(version: &Version) -> Result<HolderId, ExportError> {
    match version.status {
        Status::Ready => Ok(version.ids.weights),
        status if version.summary.derived.is_some() => {
            Err(ExportError::NotDerived { at: version.at(), status: status.name() })
        }
        status => Err(ExportError::NotReady { at: version.at(), status: status.name() }),
    }
}

/// What casts start from: the upload, or what a derivation made.
pub(super) fn original_of(version: &Version) -> Result<HolderId, ExportError> {
    if version.summary.derived.is_some() {
        return weights_of(version);
    }
    version
        .summary
        .original_kept
        .then_some(version.ids.source)
        .ok_or_else(|| ExportError::OriginalReleased(version.at()))
}

/// The index of an uploaded file in the version's source.
fn file_of(version: &Version, source: &Manifest, name: &str) -> Result<usize> {
    let uploaded = version.summary.file(name).ok_or_else(|| Error::not_found("file", name))?;
    // By content, because a repair may have brought the file under another name.
    Ok(source.file_index(uploaded.sha256).ok_or_else(|| ExportError::OriginalReleased(version.at()))?)
}

/// Gives weights and files back, and compares them.
#[derive(Clone)]
pub struct Export {
    pub(super) catalog: Catalog,
    pub(super) chunks: ChunkStore,
}

impl Export {
    /// This and all below may wait for memory, so their caller must hold no manifest or plan.
    pub async fn manifest(&self, holder: HolderId) -> Result<Arc<Manifest>> {
        Ok(self.chunks.admit_manifest(holder, None).await?)
    }

    /// The manifest of the weights that a plain download gives.
    pub async fn weights(&self, version: &Version) -> Result<Arc<Manifest>> {
        self.manifest(weights_of(version)?).await
    }

    /// The manifest of the upload.
    pub async fn source(&self, version: &Version) -> Result<Arc<Manifest>> {
        self.manifest(original_of(version)?).await
    }

    /// What `make` makes of the tensors of a download. `key` is all else that it depends on.
    pub async fn plan<T: Send + Sync + 'static>(
        &self,
        version: &Version,
        download: &Download,
        key: impl Serialize,
        make: impl FnOnce(Selected) -> Result<T> + Send + 'static,
    ) -> Result<Arc<Planned<T>>> {
        let mut download = download.clone();
        download.key.take_if(|key| Some(&*key) == version.summary.weights.key.as_ref());
        let own =
            version.summary.normalization.cast.as_ref().map(|cast| cast.recipe()).filter(|_| download.key.is_none());
        let recipe = download.casting.recipe(own.as_ref())?;
        let subset = download.subset();
        let stored = match &recipe {
            Some(_) if recipe == own && (download.casting.dtype.is_none() || version.status == Status::Ready) => {
                Some(self.chunks.admit_manifest(weights_of(version)?, subset.as_ref()).await?)
            }
            Some(recipe) if download.key.is_none() => self.stored_cast(version, recipe).await?,
            _ => None,
        };
        let (manifest, recipe) = match stored {
            Some(manifest) => (manifest, None),
            None => {
                // What a cast does to one weight depends on the others.
                let subset = subset.filter(|_| recipe.is_none());
                (self.chunks.admit_manifest(original_of(version)?, subset.as_ref()).await?, recipe)
            }
        };
        let key = Digest::of_json(&(&download, &recipe, key));
        let bytes = Selected::cost(&manifest, &download);
        self.plan_once(manifest, key, bytes, move |manifest| make(Selected::new(manifest, &download, recipe.as_ref())?))
            .await
    }

    async fn plan_once<T: Send + Sync + 'static>(
        &self,
        manifest: Arc<Manifest>,
        key: Digest,
        bytes: u64,
        make: impl FnOnce(Arc<Manifest>) -> Result<T> + Send + 'static,
    ) -> Result<Arc<Planned<T>>> {
        let memory = &self.chunks.memory;
        let key = Digest::of_json(&(Arc::as_ptr(&manifest).addr(), key));
        let plan = async {
            let mut share = memory.admit(Use::Plan, bytes).await?;
            let plan = move || {
                let value = make(manifest.clone())?;
                // The rest was needed only for the planning.
                share.shrink(bytes / 2);
                Ok::<_, Error>(Planned { value, _manifest: manifest, _share: share })
            };
            cpu::run_sized(bytes, plan).await
        };
        let planned = memory.cache.once(key, plan).await?;
        memory.cache.keep(&planned, PLAN_KEPT_FOR);
        Ok(planned)
    }

    /// A stored cast is only a cache, so it is used if its content is what casting the source would give.
    async fn stored_cast(&self, version: &Version, recipe: &Recipe) -> Result<Option<Arc<Manifest>>> {
        let holder = self.catalog.read().await?.stored_cast(version.ids.version, Digest::of_json(recipe)).await?;
        let Some(holder) = holder else { return Ok(None) };
        let cast = match self.chunks.admit_manifest(holder, None).await {
            Err(ChunkError::DamagedManifest) => return Ok(None),
            cast => cast?,
        };
        if !version.summary.original_kept {
            return Ok(Some(cast));
        }
        let source = self.chunks.manifest(version.ids.source).await?;
        let recipe = recipe.clone();
        Ok(cpu::run_sized(source.weight(), move || source.is_cast_by(&recipe, &cast).then_some(cast)).await)
    }

    pub async fn prepare(&self, version: &Version, download: &Download) -> Result<Prepared> {
        if !download.is_original()? {
            let planned = self.plan(version, download, (), Prepared::new).await?;
            return Ok(planned.value.part_of(&planned));
        }
        match &version.summary.files[..] {
            _ if version.summary.derived.is_some() => Err(ExportError::NoOriginal(version.at()).into()),
            [only] => self.prepare_file(version, &only.name).await,
            _ if !version.summary.original_kept => Err(ExportError::OriginalReleased(version.at()).into()),
            files => Err(ExportError::SeveralFiles(files.iter().map(|file| file.name.clone()).collect()).into()),
        }
    }

    pub async fn prepare_file(&self, version: &Version, name: &str) -> Result<Prepared> {
        let manifest = self.manifest(version.ids.source).await?;
        let index = file_of(version, &manifest, name)?;
        let sha256 = manifest.files[index].sha256;
        let bytes = 96 * manifest.files[index].extents.len() as u64;
        let plan = move |manifest: Arc<Manifest>| Ok(Plan::of_file(&manifest, index));
        let planned = self.plan_once(manifest, sha256, bytes, plan).await?;
        let own = name
            .rsplit_once('.')
            .map(|(_, extension)| extension)
            .filter(|text| text.len() <= 16 && text.chars().all(|c| c.is_ascii_alphanumeric()));
        let usual = match version.summary.format.as_str() {
            "safetensors" => "safetensors",
            format if format.starts_with("torch") => "pt",
            _ => "bin",
        };
        let prepared = Prepared::of_plan(planned.value.clone(), own.unwrap_or(usual));
        Ok(Prepared { sha256: Some(sha256), ..prepared.part_of(&planned) })
    }

    /// A side file that is small enough to have in memory.
    pub async fn read_small_file(&self, version: &Version, name: &str) -> Result<Vec<u8>> {
        self.read_file(version, &self.manifest(version.ids.source).await?, name).await
    }

    async fn read_file(&self, version: &Version, source: &Arc<Manifest>, name: &str) -> Result<Vec<u8>> {
        let plan = Plan::of_file(source, file_of(version, source, name)?);
        self.stream_whole(plan).await?.map_ok(Vec::from).try_concat().await
    }

    /// The file of a holder that has this digest, if it has one.
    pub(super) async fn stream_file(
        &self,
        holder: HolderId,
        sha256: Digest,
    ) -> Result<Option<BoxStream<'static, Result<Bytes>>>> {
        let manifest = self.chunks.manifest(holder).await?;
        let Some(index) = manifest.file_index(sha256) else { return Ok(None) };
        self.stream_whole(Plan::of_file(&manifest, index)).await.map(Some)
    }

    async fn stream_whole(&self, plan: Arc<Plan>) -> Result<BoxStream<'static, Result<Bytes>>> {
        let whole = 0..plan.len;
        Ok(self.chunks.download(plan, whole, None).await?.err_into().boxed())
    }

    /// A result that depends on nothing but its key. Failing to remember it is no error.
    async fn cached(&self, key: Digest, compute: impl Future<Output = Result<Vec<u8>>>) -> Result<Arc<Vec<u8>>> {
        let find_or_compute = async {
            if let Some(known) = self.catalog.read().await?.cached(key).await? {
                return Ok(known);
            }
            let computed = compute.await?;
            if let Err(error) = async { self.catalog.write().await?.put_cached(key, computed.clone()).await }.await {
                tracing::warn!(%error, "a result could not be cached");
            }
            Ok(computed)
        };
        self.chunks.memory.cache.once(key, find_or_compute).await
    }

    /// The bytes of a range. An error ends the stream before any byte that could be wrong.
    pub async fn stream(&self, prepared: Prepared, range: Range<u64>) -> Result<BoxStream<'static, Result<Bytes>>> {
        let Prepared { mut plan, unfinished, planned, receiver, .. } = prepared;
        if let Some(Unfinished { selected, finished }) = unfinished.as_deref() {
            let etag = plan.etag;
            let finish = || async {
                let share = self.chunks.memory.charge(Use::Plan, selected.weight());
                self.with_crcs(etag, selected.clone()).await.map(|plan| (plan, share))
            };
            plan = finished.get_or_try_init(finish).await?.0.clone();
        }
        let frames = self.chunks.download(plan, range, receiver).await?;
        let keep_planned = move |_: &Result<Bytes>| {
            let _kept = &planned;
        };
        Ok(frames.err_into().inspect(keep_planned).boxed())
    }
}
