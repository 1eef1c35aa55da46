//! Drafts: leased holders, to which chunks and a manifest are written before any version points to them.

use std::sync::Arc;

use tokio_util::task::AbortOnDropHandle;

use super::Registry;
use crate::catalog::{Conn, StoredManifest, lost_race};
use crate::cpu;
use crate::error::{Error, Result};
use crate::manifest::{self, Manifest};
use crate::records::{Digest, HolderId, Time};

pub(super) struct Draft {
    pub id: HolderId,
    registry: Registry,
    _renewal: AbortOnDropHandle<()>,
}

/// Makes a write to a draft, and again if it lost a race with a collection or another writer. If it keeps failing so,
/// the draft itself has been collected.
pub(super) async fn persevere<T, F: Future<Output = Result<T>>>(write: impl Fn() -> F) -> Result<T> {
    for _ in 0..4 {
        match write().await {
            Err(Error::Database(error)) if lost_race(&error) => {}
            outcome => return outcome,
        }
    }
    Err(Error::LeaseLost)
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
        let encode = move || shared.encode().map(|body| (Digest::of(&body), body));
        let (digest, body) = cpu::run(encode).await?;
        let stored = StoredManifest { format: manifest::FORMAT, body };
        persevere(|| async {
            let mut tx = self.registry.catalog.begin().await?;
            tx.put_manifest(self.id, &stored, digest).await?;
            Ok(tx.commit().await?)
        })
        .await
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
