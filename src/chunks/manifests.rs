//! Reads stored manifests. They are cached by their digest, which the database gives anew for every use: no cache may
//! go by a row's id, because a failover can give that id to other content while this process runs.

use std::sync::Arc;

use bytes::Bytes;
use futures_util::FutureExt;

use super::{ChunkError, ChunkStore, Result};
use crate::cpu;
use crate::manifest::{Bases, Index, Manifest, Root, Subset};
use crate::memory::{Share, Use};
use crate::records::{Digest, HolderId};

/// For how many seconds a manifest or a page is kept after its last use. A large one goes soon, so that memory falls.
const KEPT_FOR: u64 = 600;
const LARGE_KEPT_FOR: u64 = 5;
/// About how much larger than its root a manifest without pages is.
const ROOT_RATIO: u64 = 16;

struct Page {
    bytes: Bytes,
    _share: Share,
}

/// A manifest, with the chunks that it is itself stored in.
pub(super) struct Stored {
    pub manifest: Manifest,
    pub pages: Vec<Digest>,
}

enum Opened {
    Whole(Arc<Manifest>),
    Paged(Arc<Index>),
}

async fn decode_root(root: Bytes) -> Result<Root> {
    Ok(cpu::run_sized(root.len() as u64 * ROOT_RATIO, move || Root::decode(&root)).await?)
}

impl ChunkStore {
    /// For work that has begun, and so must not wait for memory: it may have a transaction, or another manifest.
    pub async fn manifest(&self, holder: HolderId) -> Result<Arc<Manifest>> {
        let read = async { self.whole(holder, self.manifest_digest(holder).await?).await };
        self.noting_damage(holder, read.await).await
    }

    /// For the start of a request, which waits for its share of memory. With a subset, the manifest has at least those
    /// weights, and the time that it takes does not grow with the rest.
    pub async fn admit_manifest(&self, holder: HolderId, subset: Option<&Subset>) -> Result<Arc<Manifest>> {
        let read = async {
            let digest = self.manifest_digest(holder).await?;
            let cached = self.memory.cache.get::<Manifest>(digest);
            if let Some(manifest) = cached.filter(|manifest| subset.is_none() || !manifest.is_paged()) {
                return Ok(self.kept(manifest));
            } else if self.catalog.read().await?.has_format_1_manifest(holder).await? {
                return self.whole(holder, digest).await;
            }
            let index = match &*self.memory.cache.once(digest, self.open_root(digest)).await? {
                Opened::Whole(manifest) => return Ok(manifest.clone()),
                Opened::Paged(index) => index.clone(),
            };
            if let Some(subset) = subset
                && let Some(part) = index.subset(subset, &|pages| self.cached_pages(pages).boxed()).await?
            {
                return Ok(Arc::new(self.counted(part, None)));
            }
            // The share is waited for apart from the reading, so that whoever must not wait can still do that.
            let admit = self.memory.admit(Use::Manifest, index.weight());
            let share = self.memory.cache.once(digest, admit).await?;
            let read = async {
                let manifest = index.whole(&|pages| self.pages(pages).boxed()).await?;
                Ok::<_, ChunkError>(self.counted(manifest, Some(share)))
            };
            Ok(self.kept(self.memory.cache.once(digest, read).await?))
        };
        self.noting_damage(holder, read.await).await
    }

    async fn open_root(&self, digest: Digest) -> Result<Opened> {
        let root = self.cached_pages(vec![digest]).await?.concat();
        self.opened(digest, root.into()).await
    }

    async fn opened(&self, digest: Digest, root: Bytes) -> Result<Opened> {
        Ok(match decode_root(root).await? {
            Root::Whole(manifest) => {
                Opened::Whole(self.kept(self.memory.cache.get_or(digest, self.counted(manifest, None))))
            }
            Root::Paged(index) => Opened::Paged(Arc::new(index)),
        })
    }

    /// Caches a manifest that is being written, unless it is paged: a new version is soon read, or is the next one's
    /// parent. It is decoded from what is stored, so that its writer serves just what other replicas do.
    pub(super) async fn cache_written(&self, digest: Digest, root: Bytes) -> Result<()> {
        self.opened(digest, root).await.map(drop)
    }

    async fn whole(&self, holder: HolderId, digest: Digest) -> Result<Arc<Manifest>> {
        let read = async { self.read_manifest(holder, digest).await.map(|stored| self.counted(stored.manifest, None)) };
        Ok(self.kept(self.memory.cache.once(digest, read).await?))
    }

    fn counted(&self, manifest: Manifest, share: Option<Arc<Share>>) -> Manifest {
        let share = share.unwrap_or_else(|| Arc::new(self.memory.charge(Use::Manifest, manifest.weight())));
        Manifest { share: Some(share), ..manifest }
    }

    fn kept(&self, manifest: Arc<Manifest>) -> Arc<Manifest> {
        let is_large = manifest.weight() > self.memory.limit() / 32;
        self.memory.cache.keep(&manifest, if is_large { LARGE_KEPT_FOR } else { KEPT_FOR });
        manifest
    }

    /// A parent only saves bytes, so one that has just been deleted is no error.
    pub async fn bases(&self, child: &Arc<Manifest>, parent: Option<HolderId>) -> Option<Arc<Bases>> {
        let child = child.clone();
        let parent = self.manifest(parent?).await.ok()?;
        Some(Arc::new(cpu::run_sized(child.weight() + parent.weight(), move || Bases::new(&child, parent)).await))
    }

    pub(super) async fn manifest_digest(&self, holder: HolderId) -> Result<Digest> {
        let mut conn = self.catalog.read().await?;
        match conn.manifest_digest(holder).await? {
            Some(digest) => Ok(digest),
            None if conn.has_holder(holder).await? => Err(ChunkError::DamagedManifest),
            None => Err(ChunkError::Collected(holder)),
        }
    }

    /// Reads and verifies a manifest, past every cache.
    pub(super) async fn read_manifest(&self, holder: HolderId, digest: Digest) -> Result<Stored> {
        // An upgrade stores the chunk before it deletes the row, so one of the two is there.
        let in_database = self.catalog.read().await?.format_1_manifest(holder).await?;
        let mut pages = Vec::from_iter(in_database.is_none().then_some(digest));
        let root = match in_database {
            Some(old) => Some(old.body).filter(|body| Digest::of(body) == digest).ok_or(ChunkError::DamagedManifest)?,
            None => self.pages(vec![digest]).await?.concat(),
        };
        let root = decode_root(root.into()).await?;
        pages.extend(root.pages());
        let manifest = match root {
            Root::Whole(manifest) => manifest,
            Root::Paged(index) => index.whole(&|pages| self.pages(pages).boxed()).await?,
        };
        Ok(Stored { manifest, pages })
    }

    async fn pages(&self, hashes: Vec<Digest>) -> Result<Vec<Bytes>> {
        let locations = self.locate(hashes.clone()).await?;
        match self.get(hashes, &locations).await {
            Err(ChunkError::Damaged(_)) => Err(ChunkError::DamagedManifest),
            pages => pages,
        }
    }

    async fn cached_pages(&self, hashes: Vec<Digest>) -> Result<Vec<Bytes>> {
        let cache = &self.memory.cache;
        if let Some(pages) = hashes.iter().map(|hash| Some(cache.get::<Page>(*hash)?.bytes.clone())).collect() {
            return Ok(pages);
        }
        let pages = self.pages(hashes.clone()).await?;
        for (hash, page) in hashes.into_iter().zip(&pages) {
            let share = self.memory.charge(Use::Manifest, page.len() as u64);
            // A copy, so that the cache does not keep a pooled buffer.
            cache.keep(&cache.get_or(hash, Page { bytes: Bytes::copy_from_slice(page), _share: share }), KEPT_FOR);
        }
        Ok(pages)
    }

    /// Marks a holder whose manifest could not be read, unless that is because it has been collected meanwhile.
    async fn noting_damage<T>(&self, holder: HolderId, outcome: Result<T>) -> Result<T> {
        if matches!(outcome, Err(ChunkError::DamagedManifest)) {
            if !self.catalog.read().await?.has_holder(holder).await? {
                return Err(ChunkError::Collected(holder));
            }
            let catalog = self.catalog.clone();
            super::note_damage(async move { Ok(catalog.write().await?.mark_manifest_damaged(holder).await?) }).await;
        }
        outcome
    }
}
