//! A lease keeps a holder alive while it is being written, before anything points to it.
//!
//! If its process goes silent the lease runs out, and a collection may take the holder. Every later write to it then
//! fails on a foreign key, so a late writer can commit nothing.

use std::time::Duration;

use tokio_util::task::AbortOnDropHandle;

use super::{ChunkError, ChunkStore, Result};
use crate::catalog::{Catalog, CatalogError, Conn};
use crate::records::{HolderId, Time};

pub struct Lease {
    pub holder: HolderId,
    catalog: Catalog,
    _renewal: AbortOnDropHandle<()>,
}

/// Makes a write to a holder, and again if it lost a race with a collection or another writer. If it keeps failing so,
/// the holder itself has been collected.
pub(super) async fn retry<T, F: Future<Output = Result<T>>>(write: impl Fn() -> F) -> Result<T> {
    for _ in 0..4 {
        match write().await {
            Err(ChunkError::Catalog(CatalogError::Raced(_))) => {}
            outcome => return outcome,
        }
    }
    Err(ChunkError::LeaseLost)
}

impl ChunkStore {
    /// A new holder, whose lease is renewed until this is dropped.
    pub async fn lease(&self) -> Result<Lease> {
        let catalog = self.catalog.clone();
        let length = self.lease;
        let holder = catalog.write().await?.new_holder(Time::now() + length).await?;
        let renewal = tokio::spawn(async move {
            loop {
                tokio::time::sleep(length / 5).await;
                let renew = async { catalog.write().await?.renew_lease(holder, Time::now() + length).await };
                if let Err(error) = renew.await {
                    tracing::warn!(%error, "a lease could not be renewed");
                }
            }
        });
        Ok(Lease { holder, catalog: self.catalog.clone(), _renewal: AbortOnDropHandle::new(renewal) })
    }

    /// Waits until no other process collects, upgrades or recovers. Safety never rests on this: it saves double work.
    pub(super) async fn become_collector(&self) -> Result<Lease> {
        const FIRST_PAUSE: Duration = Duration::from_millis(10);
        let lease = self.lease().await?;
        let mut pause = FIRST_PAUSE;
        loop {
            let mut tx = self.catalog.begin().await?;
            if tx.become_collector(lease.holder).await? {
                tx.commit().await?;
                return Ok(lease);
            }
            drop(tx);
            if pause == FIRST_PAUSE {
                tracing::info!("waiting for another collection or recovery to end, or for its lease to run out");
            }
            tokio::time::sleep(pause).await;
            pause = (2 * pause).min(self.lease / 10);
        }
    }
}

impl Lease {
    /// Ends the lease in the transaction that points to its holder, on condition that it has not been collected.
    pub async fn settle(&self, tx: &mut Conn) -> Result<HolderId> {
        if tx.set_lease(self.holder, Time(0)).await? { Ok(self.holder) } else { Err(ChunkError::LeaseLost) }
    }

    /// The same for a version's content. Its manifest is noted last, so a database that has gone back lacks that first.
    pub async fn settle_content(&self, tx: &mut Conn) -> Result<HolderId> {
        let holder = self.settle(tx).await?;
        tx.manifest_digest(holder).await?.map(|_| holder).ok_or(ChunkError::LeaseLost)
    }

    /// Ends the lease, so that a collection need not wait for it. Harmless after a commit, even one of unknown outcome.
    pub async fn release(self) {
        if let Err(error) = async { self.catalog.write().await?.set_lease(self.holder, Time(0)).await }.await {
            tracing::warn!(%error, "a lease was left to run out");
        }
    }
}
