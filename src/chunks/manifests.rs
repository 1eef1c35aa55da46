//! Reads stored manifests. They are cached by their digest, which the database gives anew for every use: no cache may
//! go by a row's id, because a failover can give that id to other content while this process runs.

use std::sync::Arc;

use quick_cache::{OptionsBuilder, Weighter};

use super::{ChunkError, ChunkStore, Result};
use crate::catalog::{Catalog, Conn, StoredManifest};
use crate::cpu;
use crate::manifest::{self, Bases, Manifest};
use crate::records::{Digest, HolderId};

const CACHE_BYTES: u64 = 96 << 20;

pub(super) type Cache = quick_cache::sync::Cache<Digest, Arc<Manifest>, ManifestWeight>;

#[derive(Clone)]
pub(super) struct ManifestWeight;

impl Weighter<Digest, Arc<Manifest>> for ManifestWeight {
    fn weight(&self, _: &Digest, manifest: &Arc<Manifest>) -> u64 {
        // Even the largest fits, so that it is not decoded for every request.
        manifest.weight().min(CACHE_BYTES * 3 / 4)
    }
}

pub(super) fn cache() -> anyhow::Result<Cache> {
    let options =
        OptionsBuilder::new().shards(1).estimated_items_capacity(1000).weight_capacity(CACHE_BYTES).build()?;
    Ok(Cache::with_options(options, ManifestWeight, Default::default(), Default::default()))
}

/// Gives a digest to each manifest that was stored without one.
pub(super) async fn record_digests(catalog: &Catalog) -> Result<()> {
    let holders = catalog.read().await?.manifests_without_digests().await?;
    for batch in holders.chunks(256) {
        let mut tx = catalog.begin().await?;
        for &holder in batch {
            if let Some(stored) = tx.manifest(holder).await? {
                tx.set_manifest_digest(holder, Digest::of(&stored.body)).await?;
            }
        }
        tx.commit().await?;
    }
    Ok(())
}

impl ChunkStore {
    pub async fn put_manifest(&self, holder: HolderId, manifest: &Arc<Manifest>) -> Result<()> {
        let shared = manifest.clone();
        let (digest, body) = cpu::run(move || shared.encode().map(|body| (Digest::of(&body), body))).await?;
        let stored = StoredManifest { format: manifest::FORMAT, body };
        super::lease::retry(|| async {
            let mut tx = self.catalog.begin().await?;
            tx.put_manifest(holder, &stored, digest).await?;
            Ok(tx.commit().await?)
        })
        .await
    }

    pub async fn manifest(&self, holder: HolderId) -> Result<Arc<Manifest>> {
        let mut conn = self.catalog.read().await?;
        if let Some(manifest) = conn.manifest_digest(holder).await?.and_then(|digest| self.manifests.get(&digest)) {
            return Ok(manifest);
        }
        let outcome = read(&mut conn, holder).await;
        drop(conn);
        if matches!(outcome, Err(ChunkError::DamagedManifest)) {
            let catalog = self.catalog.clone();
            super::note_damage(async move { Ok(catalog.write().await?.mark_manifest_damaged(holder).await?) }).await;
        }
        let (digest, manifest) = outcome?;
        self.manifests.insert(digest, manifest.clone());
        Ok(manifest)
    }

    /// A parent only saves bytes, so one that has just been deleted is no error.
    pub async fn bases(&self, child: &Arc<Manifest>, parent: Option<HolderId>) -> Option<Arc<Bases>> {
        let child = child.clone();
        let parent = self.manifest(parent?).await.ok()?;
        Some(Arc::new(cpu::run(move || Bases::new(&child, parent)).await))
    }
}

/// Reads and verifies a manifest as the database has it now.
pub(super) async fn read(conn: &mut Conn, holder: HolderId) -> Result<(Digest, Arc<Manifest>)> {
    let recorded = conn.manifest_digest(holder).await?;
    let Some(stored) = conn.manifest(holder).await? else {
        let deleted = ChunkError::Collected(holder);
        return Err(if conn.has_holder(holder).await? { ChunkError::DamagedManifest } else { deleted });
    };
    if stored.format != manifest::FORMAT {
        let reason = format!("a newer release wrote this version, in manifest format {}", stored.format);
        return Err(std::io::Error::other(reason).into());
    }
    cpu::run(move || {
        let digest = Digest::of(&stored.body);
        let is_as_recorded = recorded.is_none_or(|recorded| recorded == digest);
        let manifest = Manifest::decode(&stored.body).ok().filter(|_| is_as_recorded);
        Ok((digest, Arc::new(manifest.ok_or(ChunkError::DamagedManifest)?)))
    })
    .await
}
