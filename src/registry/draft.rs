//! Drafts: leased holders, to which chunks and a manifest are written before any version points to them.

use std::sync::Arc;

use tokio_util::task::AbortOnDropHandle;

use super::Registry;
use crate::catalog::{Conn, HolderId, Time, lost_race};
use crate::cpu;
use crate::error::{Error, Result};
use crate::manifest::{self, Manifest};

pub(super) struct Draft {
    pub id: HolderId,
    registry: Registry,
    _renewal: AbortOnDropHandle<()>,
}

/// Names the failure of a write to a draft that lost a race with a collection, or with another writer.
pub(super) fn lease_lost(error: sqlx::Error) -> Error {
    if lost_race(&error) { Error::LeaseLost } else { error.into() }
}

impl Registry {
    pub(super) async fn draft(&self) -> Result<Draft> {
        let (registry, lease) = (self.clone(), self.settings.lease);
        let id = self.catalog.write().await?.new_holder(Time::now() + lease).await?;
        let renewal = tokio::spawn(async move {
            loop {
                tokio::time::sleep(lease / 5).await;
                if let Err(error) =
                    async { registry.catalog.write().await?.renew_lease(id, Time::now() + lease).await }.await
                {
                    tracing::warn!(%error, "a draft's lease could not be renewed");
                }
            }
        });
        Ok(Draft { id, registry: self.clone(), _renewal: AbortOnDropHandle::new(renewal) })
    }
}

impl Draft {
    pub async fn put_manifest(&self, manifest: &Arc<Manifest>) -> Result<()> {
        let shared = manifest.clone();
        let body = cpu::run(move || shared.encode()).await?;
        self.registry.catalog.write().await?.put_manifest(self.id, manifest::FORMAT, body).await.map_err(lease_lost)
    }

    /// Ends the lease in the transaction that points to this holder, on condition that it has not been collected.
    pub async fn settle(&self, tx: &mut Conn) -> Result<HolderId> {
        if tx.set_lease(self.id, Time(0)).await? { Ok(self.id) } else { Err(Error::LeaseLost) }
    }

    /// Ends the lease, so that a collection need not wait for it. Harmless after a commit, even one of unknown outcome.
    pub async fn release(self) {
        if let Err(error) = async { self.registry.catalog.write().await?.set_lease(self.id, Time(0)).await }.await {
            tracing::warn!(%error, "a draft was left to expire");
        }
    }
}
