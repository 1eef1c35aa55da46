//! Reads stored manifests. They are cached by their digest, which the database gives anew for every use: no cache may
//! go by a row's id, because a failover can give that id to other content while this process runs.

use std::sync::Arc;

use bytes::Bytes;
use futures_util::FutureExt;
use quick_cache::sync::Cache;
use quick_cache::{OptionsBuilder, Weighter};

use super::{ChunkError, ChunkStore, Result};
use crate::cpu;
use crate::manifest::{Bases, Manifest, Root, Subset};
use crate::records::{Digest, HolderId};

const MANIFEST_BYTES: u64 = 96 << 20;
const PAGE_BYTES: u64 = 8 << 20;

pub(super) struct Caches {
    manifests: Cache<Digest, Cached, Weight>,
    /// For subsets, which are not cached themselves.
    pages: Cache<Digest, Bytes, Weight>,
}

#[derive(Clone)]
struct Cached {
    manifest: Arc<Manifest>,
    is_paged: bool,
}

#[derive(Clone)]
struct Weight;

impl Weighter<Digest, Cached> for Weight {
    fn weight(&self, _: &Digest, cached: &Cached) -> u64 {
        // Even the largest fits, so that it is not decoded for every request.
        cached.manifest.weight().min(MANIFEST_BYTES * 3 / 4)
    }
}

impl Weighter<Digest, Bytes> for Weight {
    fn weight(&self, _: &Digest, page: &Bytes) -> u64 {
        page.len() as u64 + 128
    }
}

impl Caches {
    pub fn new() -> anyhow::Result<Self> {
        let options =
            |bytes| OptionsBuilder::new().shards(1).estimated_items_capacity(1000).weight_capacity(bytes).build();
        Ok(Self {
            manifests: Cache::with_options(options(MANIFEST_BYTES)?, Weight, Default::default(), Default::default()),
            pages: Cache::with_options(options(PAGE_BYTES)?, Weight, Default::default(), Default::default()),
        })
    }

    fn keep(&self, digest: Digest, manifest: Manifest, is_paged: bool) -> Arc<Manifest> {
        let manifest = Arc::new(manifest);
        self.manifests.insert(digest, Cached { manifest: manifest.clone(), is_paged });
        manifest
    }

    /// Keeps a manifest that is being written, unless it is paged: a new version is soon read, or is the next one's
    /// parent. It is decoded from what is stored, so that its writer serves just what other replicas do.
    pub async fn keep_written(&self, digest: Digest, root: Bytes) -> Result<()> {
        if let Root::Whole(manifest) = cpu::run(move || Root::decode(&root)).await? {
            self.keep(digest, manifest, false);
        }
        Ok(())
    }
}

/// A manifest, with the chunks that it is itself stored in.
pub(super) struct Stored {
    pub manifest: Manifest,
    pub pages: Vec<Digest>,
}

impl ChunkStore {
    pub async fn manifest(&self, holder: HolderId) -> Result<Arc<Manifest>> {
        let read = async {
            let digest = self.manifest_digest(holder).await?;
            if let Some(cached) = self.caches.manifests.get(&digest) {
                return Ok(cached.manifest);
            }
            let Stored { manifest, pages } = self.read_manifest(holder, digest).await?;
            Ok(self.caches.keep(digest, manifest, pages.len() > 1))
        };
        self.noting_damage(holder, read.await).await
    }

    /// A manifest that has at least some weights, if not the rest. The time that it takes does not grow with the rest.
    pub async fn manifest_with(&self, holder: HolderId, subset: Option<&Subset>) -> Result<Arc<Manifest>> {
        let Some(subset) = subset else { return self.manifest(holder).await };
        let read = async {
            let digest = self.manifest_digest(holder).await?;
            let is_at_hand = self.caches.manifests.get(&digest).is_some_and(|cached| !cached.is_paged);
            if is_at_hand || self.catalog.read().await?.has_format_1_manifest(holder).await? {
                return Ok(None);
            }
            let root = self.cached_pages(vec![digest]).await?.concat();
            match cpu::run(move || Root::decode(&root)).await? {
                Root::Paged(index) => {
                    Ok(index.subset(subset, &|pages| self.cached_pages(pages).boxed()).await?.map(Arc::new))
                }
                Root::Whole(manifest) => Ok(Some(self.caches.keep(digest, manifest, false))),
            }
        };
        match self.noting_damage(holder, read.await).await? {
            Some(manifest) => Ok(manifest),
            None => self.manifest(holder).await,
        }
    }

    /// A parent only saves bytes, so one that has just been deleted is no error.
    pub async fn bases(&self, child: &Arc<Manifest>, parent: Option<HolderId>) -> Option<Arc<Bases>> {
        let child = child.clone();
        let parent = self.manifest(parent?).await.ok()?;
        Some(Arc::new(cpu::run(move || Bases::new(&child, parent)).await))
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
        let root = cpu::run(move || Root::decode(&root)).await?;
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
        if let Some(pages) = hashes.iter().map(|hash| self.caches.pages.get(hash)).collect() {
            return Ok(pages);
        }
        let pages = self.pages(hashes.clone()).await?;
        for (hash, page) in hashes.into_iter().zip(&pages) {
            // A copy, so that the cache does not keep a pooled buffer.
            self.caches.pages.insert(hash, Bytes::copy_from_slice(page));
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
