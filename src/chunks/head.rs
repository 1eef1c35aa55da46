//! Notices a database that is older than its bucket.
//!
//! Before it writes a record or deletes a pack, a database takes its next revision and leaves an empty object of that
//! name under `head/`. A database that finds a higher one there than it has given out has missed something. It is then
//! *behind* until a recovery ends: it goes on above the bucket's numbers, and collects nothing.
//!
//! One race is tolerated: between a look at the head and the next statement, another replica completes a whole change,
//! and a failover loses exactly that one.

use std::collections::{BTreeMap, HashSet};

use futures_util::TryStreamExt;
use futures_util::future::join_all;

use super::{ChunkError, ChunkStore, Result};
use crate::catalog::{ObjectKey, PackKind};
use crate::records::{ModelName, RecordKey, Topic};

const HEAD: &str = "head";

/// The bucket's head, just after the database has been compared with it.
pub struct Head {
    pub is_behind: bool,
    /// More than one if older ones have not been deleted yet.
    markers: Vec<ObjectKey>,
}

impl ChunkStore {
    /// Comes before anything that trusts the database to know the bucket.
    pub async fn head(&self) -> Result<Head> {
        // The bucket first: whatever this database wrote there, it had counted before.
        let markers: Vec<ObjectKey> = self.bucket.list(HEAD).map_ok(|marker| marker.key).try_collect().await?;
        let highest = markers.iter().filter_map(|marker| marker.name().parse().ok()).max().unwrap_or(0);
        let instance = self.catalog.read().await?.instance().await?;
        if instance.revision < highest {
            tracing::warn!("the database is older than the object store, and stays so until `statehouse recover` ends");
            self.fall_behind(highest).await?;
        }
        Ok(Head { is_behind: instance.behind || instance.revision < highest, markers })
    }

    /// The head, unless the database is behind.
    pub async fn current_head(&self) -> Result<Head> {
        Some(self.head().await?).filter(|head| !head.is_behind).ok_or(ChunkError::Behind)
    }

    /// Makes a revision that was taken after `head` the bucket's head, and only then does what it was taken for.
    pub(super) async fn advance(
        &self,
        head: &Head,
        revision: i64,
        then: impl Future<Output = Result<()>>,
    ) -> Result<()> {
        self.bucket.put(&ObjectKey::new(HEAD, &revision.to_string()), []).await?;
        // An old marker that stays is harmless, and goes next time.
        let tidy = join_all(head.markers.iter().map(|marker| self.bucket.delete(marker)));
        tokio::join!(then, tidy).0
    }

    /// Makes it safe to publish: no number in the bucket is given out again, no chunk that has left it is shared, and
    /// no answer about a deleted version is replayed. The head is adopted last, so this is repeated until it has ended once.
    async fn fall_behind(&self, head: i64) -> Result<()> {
        let mut highest = BTreeMap::<ModelName, i64>::new();
        for RecordKey { model, topic, .. } in self.list_records().await? {
            if let Topic::Version(number) = topic {
                highest.entry(model).and_modify(|known| *known = number.max(*known)).or_insert(number);
            }
        }
        for (model, number) in highest {
            self.catalog.write().await?.reserve_numbers(&model, number).await?;
        }
        self.mark_missing_packs().await?;
        self.catalog.write().await?.forget_replays().await?;
        Ok(self.catalog.write().await?.fall_behind(head).await?)
    }

    pub(super) async fn mark_missing_packs(&self) -> Result<()> {
        let mut present = HashSet::new();
        for kind in PackKind::ALL {
            present.extend(self.bucket.list(kind.folder()).map_ok(|pack| pack.key).try_collect::<Vec<_>>().await?);
        }
        let mut after = ObjectKey::default();
        loop {
            let packs = self.catalog.read().await?.pack_keys(&after).await?;
            let Some(last) = packs.last() else { return Ok(()) };
            after = last.clone();
            for pack in packs.iter().filter(|pack| !present.contains(pack)) {
                // It may have been written since the listing.
                if !self.bucket.has(pack).await? {
                    self.catalog.write().await?.mark_pack_damaged(pack).await?;
                }
            }
        }
    }
}
