//! The registry's operations, each a complete use of the catalog and the object store.

mod aliases;
mod bases;
mod collect;
mod convert;
mod diff;
mod download;
mod draft;
mod fetch;
mod fsck;
mod gates;
mod head_start;
mod incoming;
mod intake;
mod jobs;
mod metrics;
mod options;
mod pack;
mod publish;
mod reader;
mod resumable;
mod spool;
#[cfg(test)]
mod tests;
mod tokens;
mod versions;
mod writer;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

pub use aliases::{Alias, AliasRequest};
use anyhow::{Context, bail};
pub use collect::{Collected, Collection};
pub use download::Prepared;
pub use fsck::Checked;
pub use intake::Intake;
pub use metrics::{Imported, ModelMetrics, Series, VersionMetrics};
pub use options::{Labels, Options, Publish, flag};
pub use publish::Published;
pub use spool::{Spool, Spooling, check_file_name};
pub use tokens::{Caller, NewToken};
use tokio::sync::{Semaphore, watch};
pub use versions::{ModelPatch, TensorInfo, VersionPatch};

use crate::catalog::{Catalog, Conn, HolderId, ModelId, ModelName, Version, VersionRef};
use crate::cpu;
use crate::error::{Error, Result};
use crate::manifest::Manifest;
use crate::store::Store;

const MANIFEST_CACHE_BYTES: u64 = 96 << 20;

#[derive(Debug, Clone)]
pub struct Settings {
    pub spool: PathBuf,
    /// How long a draft or a job outlives the process that was working on it.
    pub lease: Duration,
    /// How long a publish waits for a worker to appear.
    pub job_wait: Duration,
}

#[derive(Clone)]
pub struct Registry(Arc<Shared>);

pub struct Shared {
    pub catalog: Catalog,
    pub store: Store,
    pub settings: Settings,
    link_secret: [u8; 32],
    manifests: quick_cache::sync::Cache<HolderId, Arc<Manifest>, ManifestWeight>,
    /// One for each pack being built. It bounds the memory of all publishes together.
    pack_slots: Arc<Semaphore>,
    /// Signals that this process has queued or ended a job. Other processes find out by polling.
    pub jobs_changed: watch::Sender<()>,
}

#[derive(Clone)]
struct ManifestWeight;

impl quick_cache::Weighter<HolderId, Arc<Manifest>> for ManifestWeight {
    fn weight(&self, _: &HolderId, manifest: &Arc<Manifest>) -> u64 {
        // Even the largest fits, so that it is not decoded for every request.
        manifest.weight().min(MANIFEST_CACHE_BYTES * 3 / 4)
    }
}

impl std::ops::Deref for Registry {
    type Target = Shared;

    fn deref(&self) -> &Shared {
        &self.0
    }
}

impl Registry {
    /// Pairs a database with a store. Each refuses any other afterwards: a collection run on a mismatched pair would
    /// take every pack for garbage.
    pub async fn open(catalog: Catalog, store: Store, settings: Settings) -> anyhow::Result<Self> {
        std::fs::create_dir_all(&settings.spool)
            .with_context(|| format!("cannot create {}", settings.spool.display()))?;
        let instance = catalog.write().await?.instance().await?;
        match store.instance().await.context("cannot read the object store")? {
            Some(id) if id == instance.id => {}
            Some(id) => bail!(
                "the object store belongs to another database (instance {id}, not {}); check --database-url, --store-url and --data-dir",
                instance.id
            ),
            None if instance.paired => bail!(
                "the database belongs to another object store (instance {}), and this one is empty; check --store-url and --data-dir",
                instance.id
            ),
            None => store.set_instance(&instance.id).await.context("cannot write to the object store")?,
        }
        if !instance.paired {
            catalog.write().await?.mark_paired().await?;
        }
        let options = quick_cache::OptionsBuilder::new()
            .shards(1)
            .estimated_items_capacity(1000)
            .weight_capacity(MANIFEST_CACHE_BYTES)
            .build()?;
        Ok(Self(Arc::new(Shared {
            catalog,
            store,
            settings,
            link_secret: blake3::hash(instance.link_secret.as_bytes()).into(),
            manifests: quick_cache::sync::Cache::with_options(
                options,
                ManifestWeight,
                Default::default(),
                Default::default(),
            ),
            pack_slots: Arc::new(Semaphore::new((cpu::threads() + 2).min(32))),
            jobs_changed: watch::Sender::new(()),
        })))
    }

    /// Tests both back ends.
    pub async fn ready(&self) -> Result<()> {
        self.catalog.read().await?.ping().await?;
        self.store
            .instance()
            .await?
            .map(drop)
            .ok_or_else(|| std::io::Error::other("the object store has lost its instance id").into())
    }

    pub async fn version(&self, at: &VersionRef) -> Result<Version> {
        find_version(&mut self.catalog.read().await?, at).await
    }

    pub async fn model_id(&self, name: &ModelName) -> Result<ModelId> {
        self.catalog.read().await?.model_id(name).await?.ok_or_else(|| Error::NoModel(name.clone()))
    }

    pub async fn manifest(&self, holder: HolderId) -> Result<Arc<Manifest>> {
        match self.manifests.get(&holder) {
            Some(manifest) => Ok(manifest),
            None => self.manifest_on(&mut self.catalog.read().await?, holder).await,
        }
    }

    async fn manifest_on(&self, conn: &mut Conn, holder: HolderId) -> Result<Arc<Manifest>> {
        if let Some(manifest) = self.manifests.get(&holder) {
            return Ok(manifest);
        }
        let (format, body) = conn
            .manifest(holder)
            .await?
            .ok_or(Error::NotFound { what: "the content of deleted version", name: holder.to_string() })?;
        let manifest = Arc::new(cpu::run(move || Manifest::decode(format, &body)).await?);
        self.manifests.insert(holder, manifest.clone());
        Ok(manifest)
    }

    /// Starts a transaction that holds a model's lock, and gives the model's id and a ticket.
    async fn lock(&self, model: &ModelName) -> Result<(Conn, ModelId, i64)> {
        let mut tx = self.catalog.begin().await?;
        let (id, ticket) = tx.lock_model(model).await?.ok_or_else(|| Error::NoModel(model.clone()))?;
        Ok((tx, id, ticket))
    }
}

async fn find_version(conn: &mut Conn, at: &VersionRef) -> Result<Version> {
    match conn.version(at).await? {
        Some(version) => Ok(version),
        None if conn.model_id(&at.model).await?.is_none() => Err(Error::NoModel(at.model.clone())),
        None => Err(Error::NoVersion(at.clone())),
    }
}
