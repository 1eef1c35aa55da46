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
mod goals;
mod head_start;
mod incoming;
mod intake;
mod jobs;
mod manifests;
mod metrics;
mod options;
mod pack;
mod publish;
mod reader;
mod repair;
mod resumable;
mod spool;
mod stopwatch;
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
pub use metrics::Imported;
pub use options::{Labels, Options, Publish, flag};
pub use publish::Published;
pub use spool::{Spool, Spooling, check_file_name};
pub use stopwatch::Stopwatch;
pub use tokens::{Caller, NewToken};
use tokio::sync::{Semaphore, watch};
pub use versions::{ModelPatch, VersionPatch};

use crate::catalog::{Catalog, Conn};
use crate::chunks::Store;
use crate::cpu;
use crate::error::{Error, Result};
use crate::records::{ModelId, ModelName, Version, VersionRef};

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
    manifests: manifests::Cache,
    /// One for each pack being built. It bounds the memory of all publishes together.
    pack_slots: Arc<Semaphore>,
    /// Signals that this process has queued or ended a job. Other processes find out by polling.
    pub jobs_changed: watch::Sender<()>,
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
        manifests::record_digests(&catalog).await?;
        Ok(Self(Arc::new(Shared {
            catalog,
            store,
            settings,
            link_secret: blake3::hash(instance.link_secret.as_bytes()).into(),
            manifests: manifests::cache()?,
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
