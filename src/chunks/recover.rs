//! Rebuilds or completes the database from the bucket: the chunks from the packs' indexes, the models from their
//! records, and the references between the two from the manifests. It writes nothing to the bucket, and every step can be repeated.
//!
//! The database counts as behind until the last step, so nothing is collected on the strength of half a recovery.

use std::collections::BTreeSet;

use futures_util::stream::{self, StreamExt, TryStreamExt};
use serde::Serialize;

use super::{ChunkError, ChunkStore, Result};
use crate::catalog::{Conn, ObjectKey, PackKind, StoredObject};
use crate::records::{BucketRecord, ModelId, RecordKey, Topic};

#[derive(Debug, Default, Serialize)]
pub struct Recovered {
    /// Whether nothing was found wrong.
    pub ok: bool,
    /// What the bucket holds.
    pub packs: u64,
    pub versions: u64,
    /// What the database lacked, or had in an older state.
    pub restored_chunks: u64,
    pub restored_versions: u64,
    pub restored_aliases: u64,
    /// Versions that the database still had, although they were deleted.
    pub deleted_versions: Vec<String>,
    /// Publishing the same file again repairs each.
    pub damaged_versions: Vec<String>,
    /// Aliases that are left unset, because their versions do not exist.
    pub lost_aliases: Vec<String>,
    /// Objects that the database does not know, and that have no sound index.
    pub unindexed_packs: Vec<String>,
    pub damaged_records: Vec<String>,
    /// Whether a record, a manifest or a chunk is still missing, so that nothing will be collected.
    pub database_behind: bool,
}

impl ChunkStore {
    pub async fn recover(&self) -> Result<Recovered> {
        let lease = self.become_collector().await?;
        let outcome = self.recover_all().await;
        lease.release().await;
        outcome
    }

    async fn recover_all(&self) -> Result<Recovered> {
        let mut done = Recovered::default();
        self.head().await?;
        // Listed before the packs, so that these include all that the records need.
        let records = self.list_records().await?;
        // In a copy of a running bucket, records may be ahead of the head.
        let highest = records.iter().map(|key| key.revision).max().unwrap_or(0);
        self.catalog.write().await?.fall_behind(highest).await?;
        self.trash_orphans(PackKind::Staged, false).await?;
        self.recover_chunks(&mut done).await?;
        for records in records.chunk_by(|a, b| a.model == b.model) {
            self.recover_model(records, &mut done).await?;
        }
        let damage = self.damaged_versions(true).await?;
        done.damaged_versions = damage.versions;
        // Otherwise chunks that survive would look like garbage.
        done.database_behind = damage.lacks_references || !done.damaged_records.is_empty();
        if !done.database_behind {
            self.catalog.write().await?.mark_recovered().await?;
        }
        let faults = [&done.damaged_versions, &done.lost_aliases, &done.unindexed_packs, &done.damaged_records];
        Ok(Recovered { ok: faults.iter().all(|found| found.is_empty()), ..done })
    }

    async fn recover_chunks(&self, done: &mut Recovered) -> Result<()> {
        self.mark_missing_packs().await?;
        self.catalog.write().await?.forget_found_chunks().await?;
        let read = |pack: StoredObject| async move {
            let inside = if pack.size > 0 { self.index_inside(&pack).await? } else { None };
            let is_inside = inside.is_some();
            let index = if is_inside { inside } else { self.index_beside(&pack.key).await? };
            Ok::<_, ChunkError>((pack, is_inside, index))
        };
        let packs =
            stream::iter([PackKind::Data, PackKind::Manifests]).flat_map(|kind| self.bucket.list(kind.folder()));
        let mut batches =
            packs.err_into().map_ok(read).try_buffer_unordered(16).try_chunks(64).map_err(|error| error.1).boxed();
        while let Some(batch) = batches.try_next().await? {
            let mut tx = self.catalog.begin().await?;
            for (pack, is_inside, index) in batch {
                done.packs += 1;
                if let Some(index) = index {
                    tx.adopt_pack(&pack, is_inside, index.written_at, &index.chunks).await?;
                } else if tx.known_keys(&[&pack.key]).await?.is_empty() {
                    done.unindexed_packs.push(format!("{}/{}", pack.key.folder(), pack.key.name()));
                }
            }
            tx.commit().await?;
        }
        // A delta may have been marked only for its base's sake. Once it is found sound, others can be based on it.
        self.adopt_chunks(done).await?;
        let mut damaged = u64::MAX;
        loop {
            let remaining = self.recheck_damage().await?;
            if self.adopt_chunks(done).await? == 0 || remaining >= damaged {
                return Ok(self.catalog.write().await?.forget_found_chunks().await?);
            }
            damaged = remaining;
        }
    }

    /// One round for each link of the longest chain of deltas.
    async fn adopt_chunks(&self, done: &mut Recovered) -> Result<u64> {
        let before = done.restored_chunks;
        while let adopted @ 1.. = self.catalog.write().await?.adopt_chunks().await? {
            done.restored_chunks += adopted;
        }
        Ok(done.restored_chunks - before)
    }

    /// Reads the chunks that are marked as damaged, and says how many really are.
    async fn recheck_damage(&self) -> Result<u64> {
        let packs = self.catalog.read().await?.packs_with_damage().await?;
        let mut remaining = 0;
        for pack in packs {
            let mut chunks = self.catalog.read().await?.chunks_in(&pack).await?;
            chunks.retain(|chunk| chunk.damaged);
            remaining += self.check(&chunks).await?.1.len() as u64;
        }
        Ok(remaining)
    }

    /// `records` are all those of one model, in order.
    async fn recover_model(&self, records: &[RecordKey], done: &mut Recovered) -> Result<()> {
        let number = |key: &RecordKey| if let Topic::Version(number) = key.topic { Some(number) } else { None };
        let highest = records.iter().filter_map(number).max().unwrap_or(0);
        let model = self.catalog.write().await?.reserve_numbers(&records[0].model, highest).await?.id;
        let were_live = self.catalog.read().await?.version_numbers(model, false).await?;
        let purged: BTreeSet<i64> = records.iter().filter(|key| key.is_tombstone).filter_map(number).collect();
        // A log's later pages are inserted again after an earlier one, to keep its order.
        let mut open_log = None;
        for keys in records.chunk_by(|a, b| a.topic == b.topic) {
            let key = &keys[keys.len() - 1];
            let version = match key.topic {
                Topic::Version(version) | Topic::Log { version, .. } => Some(version),
                _ => None,
            };
            if version.is_some_and(|version| purged.contains(&version)) {
                continue;
            }
            let is_in_open_log = matches!(key.topic, Topic::Log { .. }) && version == open_log;
            if self.recover_topic(model, keys, is_in_open_log, done).await? && number(key).is_none() {
                open_log = version;
            }
        }

        let mut tx = self.catalog.begin().await?;
        tx.lock_model_by_id(model).await?;
        for key in records.iter().filter(|key| !key.is_tombstone) {
            if let Topic::Version(version) | Topic::Log { version, .. } = key.topic
                && purged.contains(&version)
            {
                tx.add_record(model, key).await?;
            }
        }
        for (key, number) in records.iter().filter(|key| key.is_tombstone).filter_map(|key| Some((key, number(key)?))) {
            if let Some(version) = tx.version_id(model, number).await? {
                let aliases = tx.purge_with_aliases(version).await?;
                done.lost_aliases.extend(aliases.iter().map(|alias| format!("{}@{alias}", key.model)));
            }
            tx.mark_restored(model, &key.topic).await?;
            tx.supersede(model, key).await?;
        }
        tx.revive(model).await?;
        let mut deleted = tx.version_numbers(model, true).await?;
        deleted.extend(purged);
        let recorded: BTreeSet<i64> = records.iter().filter_map(number).collect();
        done.versions += recorded.difference(&deleted).count() as u64;
        let name = &records[0].model;
        done.deleted_versions.extend(were_live.intersection(&deleted).map(|number| format!("{name}@{number}")));
        Ok(tx.commit().await?)
    }

    /// Restores the last of a topic's records, unless the database has that state or a later one. Says if it did.
    /// With `reinsert`, what the database has is then written again, after whatever has just been restored.
    async fn recover_topic(
        &self,
        model: ModelId,
        keys: &[RecordKey],
        reinsert: bool,
        done: &mut Recovered,
    ) -> Result<bool> {
        let key = &keys[keys.len() - 1];
        let is_known = self.catalog.read().await?.knows_record(model, key).await?;
        if is_known && !reinsert {
            return Ok(false);
        }
        let record = if is_known { None } else { self.read_record(key).await? };
        let mut tx = self.catalog.begin().await?;
        tx.lock_model_by_id(model).await?;
        let mut is_restored = false;
        // Asked again under the lock, because a server may have changed it meanwhile.
        if tx.knows_record(model, key).await? {
            if reinsert && let Some(own) = tx.record(model, &key.topic).await? {
                restore(&mut tx, model, key, own, done).await?;
            }
        } else if let Some(record) = record {
            is_restored = restore(&mut tx, model, key, record, done).await?;
            tx.mark_restored(model, &key.topic).await?;
        } else {
            done.damaged_records.push(ObjectKey::from(key).as_str().into());
            // So that its number stays used, should the object be deleted.
            tx.mark_topic(model, &Topic::Model).await?;
        }
        if is_restored {
            for older in keys {
                tx.add_record(model, older).await?;
            }
            tx.supersede(model, key).await?;
        }
        tx.commit().await?;
        Ok(is_restored)
    }
}

/// False if it refers to a version that does not exist. The next recovery then tries again.
async fn restore(
    tx: &mut Conn,
    model: ModelId,
    key: &RecordKey,
    record: BucketRecord,
    done: &mut Recovered,
) -> Result<bool> {
    match (&key.topic, record) {
        (Topic::Model, BucketRecord::Model(record)) => {
            tx.reserve_numbers(&key.model, record.last_version).await?;
            tx.restore_model(model, &record).await?;
        }
        (Topic::Version(number), BucketRecord::Version(record)) => {
            done.restored_versions += u64::from(record.deleted_at.is_none());
            tx.restore_version(model, *number, *record).await?;
        }
        (Topic::Log { version, page }, BucketRecord::Log(records)) => {
            let Some(version) = tx.version_id(model, *version).await? else { return Ok(false) };
            tx.restore_log_page(version, *page, &records).await?;
        }
        (Topic::Gate(alias), BucketRecord::Gate(gate)) => {
            tx.set_gate(model, alias, gate.as_ref()).await?;
        }
        (Topic::Alias(alias), BucketRecord::Alias(moves)) => {
            let target = moves.last().and_then(|last| last.to_version);
            tx.reserve_numbers(&key.model, target.unwrap_or(0)).await?;
            if !tx.restore_alias(model, alias, &moves).await? {
                done.lost_aliases.push(format!("{}@{alias}", key.model));
                return Ok(false);
            }
            done.restored_aliases += u64::from(target.is_some());
        }
        _ => {
            done.damaged_records.push(ObjectKey::from(key).as_str().into());
            return Ok(false);
        }
    }
    Ok(true)
}
