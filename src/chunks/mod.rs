//! The chunk store: puts, gets, collects and checks chunks. It alone knows packs, leases and the bucket.
//!
//! It guarantees four things. Plain bytes leave it only if they match their hash. A chunk has a row only once its pack is
//! durable. A chunk stays for as long as a holder references it, which foreign keys enforce. And the bucket alone
//! holds enough to rebuild every version whose record has been written.

mod bucket;
mod chain;
mod check;
mod cloud;
mod collect;
mod compact;
mod download;
mod error;
mod fetch;
mod frames;
mod head;
mod index;
mod lease;
mod manifests;
mod pack;
mod packing;
mod passing;
mod reader;
mod received;
mod records;
mod recover;
mod source;
mod staging;
mod transport;
mod upgrade;
mod writer;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, bail, ensure};
pub use bucket::{Bucket, ensure_room};
pub use check::Checked;
pub use collect::{Collected, Collection};
use error::Result;
pub use error::{ChunkError, is_full};
use futures_util::TryStreamExt;
pub use lease::Lease;
pub use pack::{Data, NewChunk};
pub use packing::Receiver;
pub use reader::Decoded;
pub use recover::Recovered;
pub use source::{Part, Source, tasks_of};
pub use staging::{Pinned, StagedChunk, Stager};
pub use writer::Writer;

use crate::catalog::{Catalog, ObjectKey, PackKind};
use crate::memory::Memory;

#[derive(Clone)]
pub struct ChunkStore {
    catalog: Catalog,
    bucket: Bucket,
    spool: Arc<PathBuf>,
    /// How long a lease outlives the process that was renewing it.
    lease: Duration,
    pub memory: Memory,
}

impl ChunkStore {
    /// Pairs a database with a bucket. Each refuses any other afterwards: a collection run on a mismatched pair would
    /// take every pack for garbage.
    pub async fn open(
        catalog: Catalog,
        bucket: Bucket,
        spool: PathBuf,
        lease: Duration,
        memory: Memory,
    ) -> anyhow::Result<Self> {
        let instance = catalog.write().await?.ensure_instance().await?;
        match bucket.instance().await.map_err(ChunkError::from).context("cannot read the object store")? {
            Some(id) if id == instance.id => {}
            Some(id) => bail!(
                "the object store belongs to another database (instance {id}, not {}); check --database-url, --store-url and --data-dir. If that database is lost, run `statehouse recover`",
                instance.id
            ),
            None if instance.paired => bail!(
                "the database belongs to another object store (instance {}), and this one is empty; check --store-url and --data-dir",
                instance.id
            ),
            None => bucket
                .set_instance(&instance.id)
                .await
                .map_err(ChunkError::from)
                .context("cannot write to the object store")?,
        }
        if !instance.paired {
            catalog.write().await?.pair(&instance.id).await?;
        }
        upgrade::record_digests(&catalog).await?;
        let store = Self { catalog, bucket, spool: Arc::new(spool), lease, memory };
        store.head().await?;
        Ok(store)
    }

    /// Pairs a new database with a bucket that has lost its own.
    pub async fn adopt(catalog: &Catalog, bucket: &Bucket) -> anyhow::Result<()> {
        let id = bucket.instance().await.map_err(ChunkError::from).context("cannot read the object store")?;
        let id = id.context("there is no registry in the object store; check --store-url and --data-dir")?;
        if catalog.write().await?.ensure_instance().await?.paired {
            return Ok(());
        }
        let has_any = |folder| async move { bucket.list(folder).try_next().await.map(|first| first.is_some()) };
        ensure!(
            has_any(ObjectKey::RECORDS).await? || !has_any(PackKind::Data.folder()).await?,
            "the object store has packs but no records, as one in format 1 has; restore the database from a backup"
        );
        Ok(catalog.write().await?.pair(&id).await?)
    }

    /// Tests the database and the bucket.
    pub async fn ready(&self) -> Result<()> {
        self.catalog.read().await?.instance().await?;
        Ok(self.bucket.check_instance().await?)
    }
}

/// Records damage that a read has found. The reader may be inside a transaction that this has to wait for, so the
/// reader does not wait long.
async fn note_damage(mark: impl Future<Output = Result<()>> + Send + 'static) {
    let task = tokio::spawn(async {
        if let Err(error) = mark.await {
            tracing::warn!(%error, "the damage could not be recorded");
        }
    });
    tokio::time::timeout(Duration::from_secs(1), task).await.ok();
}
