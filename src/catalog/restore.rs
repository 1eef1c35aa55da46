//! Puts what the bucket holds back into the catalog. Every step can be repeated.

use std::collections::{BTreeSet, HashMap};

use super::columns::json;
use super::sql::{BATCH, sql};
use super::{Conn, Location, Locked, ObjectKey, Result, StoredObject};
use crate::records::*;

impl Conn {
    /// Locks a model, and keeps it from giving out numbers up to `last_version`. One that is new here counts as deleted.
    pub async fn reserve_numbers(&mut self, name: &ModelName, last_version: i64) -> Result<Locked> {
        let upsert = "INSERT INTO models (name, created_at, deleted, last_version) VALUES (?, ?, 1, ?)
            ON CONFLICT (name) DO UPDATE SET ticket = models.ticket + 1, last_version =
                CASE WHEN models.last_version < excluded.last_version THEN excluded.last_version ELSE models.last_version END
            RETURNING id, ticket";
        self.one(sql!(upsert, name, Time::now(), last_version)).await
    }

    /// Takes a pack as sealed, whatever was known of it, and keeps its index for [`adopt_chunks`](Self::adopt_chunks).
    pub async fn adopt_pack(
        &mut self,
        pack: &StoredObject,
        is_inside: bool,
        written_at: Time,
        chunks: &[Location],
    ) -> Result<()> {
        let upsert =
            "INSERT INTO packs (key, size, indexed) VALUES (?, ?, ?) ON CONFLICT (key) DO UPDATE SET writer_id = NULL";
        self.run(sql!(upsert, &pack.key, pack.size, if is_inside { "inside" } else { "beside" })).await?;
        self.forget_trash(&[pack.key.clone(), ObjectKey::index_beside(&pack.key)]).await?;
        for batch in chunks.chunks(BATCH) {
            let row = |chunk: &Location| {
                let Location { hash, size, pack, start, stored_size, base, .. } = chunk.clone();
                [
                    hash.into(),
                    size.into(),
                    (&pack).into(),
                    start.into(),
                    stored_size.into(),
                    base.into(),
                    written_at.into(),
                ]
            };
            let insert =
                sql!("INSERT INTO found_chunks (hash, size, pack, start, stored_size, base, written_at) VALUES");
            self.run(insert.rows(batch.iter().map(row))).await?;
        }
        Ok(())
    }

    /// Gives a row to each chunk that was found and has no usable one, and says how many there were.
    ///
    /// A delta is taken only once its base is sound, so no cycle can form. Of several copies the shallowest is taken,
    /// and then the newest, which is the repair if there was one.
    pub async fn adopt_chunks(&mut self) -> Result<u64> {
        let upsert = "INSERT INTO chunks (hash, size, pack, start, stored_size, base, depth)
            SELECT hash, size, pack, start, stored_size, base, depth FROM (
                SELECT f.*, COALESCE(b.depth + 1, 0) AS depth,
                    ROW_NUMBER() OVER (PARTITION BY f.hash ORDER BY COALESCE(b.depth + 1, 0), f.written_at DESC) AS choice
                FROM found_chunks f
                    LEFT JOIN chunks b ON b.hash = f.base AND b.damaged = 0
                WHERE (f.base IS NULL OR b.hash IS NOT NULL) AND NOT EXISTS (
                    SELECT 1 FROM chunks c WHERE c.hash = f.hash AND (c.damaged = 0 OR c.pack = f.pack))) copies
            WHERE choice = 1
            ON CONFLICT (hash) DO UPDATE SET pack = excluded.pack, start = excluded.start,
                stored_size = excluded.stored_size, base = excluded.base, depth = excluded.depth, damaged = 0
            WHERE chunks.damaged = 1";
        self.run(sql!(upsert)).await
    }

    pub async fn forget_found_chunks(&mut self) -> Result<()> {
        self.run(sql!("DELETE FROM found_chunks")).await.map(drop)
    }

    /// Whether the database has this record's state, or a later one.
    pub async fn knows_record(&mut self, model: ModelId, key: &RecordKey) -> Result<bool> {
        let select = "SELECT EXISTS (SELECT 1 FROM records WHERE model_id = ? AND topic = ? AND revision >= ?)";
        self.value(sql!(select, model, &key.topic, key.revision)).await
    }

    pub async fn restore_model(&mut self, model: ModelId, record: &ModelRecord) -> Result<()> {
        let update = "UPDATE models SET created_at = ?, deleted = ?, settings = ? WHERE id = ?";
        self.run(sql!(update, record.created_at, record.deleted, json(&record.settings), model)).await.map(drop)
    }

    /// A version that has an alias exists, and so does a model that has versions.
    pub async fn revive(&mut self, model: ModelId) -> Result<()> {
        let aliased = "SELECT DISTINCT v.id FROM aliases a JOIN versions v ON v.id = a.version_id
            WHERE a.model_id = ? AND v.deleted_at IS NOT NULL";
        for version in self.column(sql!(aliased, model)).await? {
            self.undelete(version).await?;
        }
        let revive = "UPDATE models SET deleted = 0, created_at = (SELECT MIN(created_at) FROM live_versions WHERE model_id = models.id)
            WHERE id = ? AND deleted = 1 AND EXISTS (SELECT 1 FROM live_versions WHERE model_id = models.id)";
        if self.run(sql!(revive, model)).await? > 0 {
            self.mark_topic(model, &Topic::Model).await?;
        }
        Ok(())
    }

    /// The numbers of a model's versions that are deleted, or else of those that are not.
    pub async fn version_numbers(&mut self, model: ModelId, deleted: bool) -> Result<BTreeSet<i64>> {
        let select = "SELECT number FROM versions WHERE model_id = ? AND (deleted_at IS NOT NULL) = (? = 1)";
        Ok(self.column(sql!(select, model, deleted)).await?.into_iter().collect())
    }

    /// Keeps a model's next ticket after one that is being restored.
    async fn reserve_ticket(&mut self, model: ModelId, ticket: i64) -> Result<()> {
        self.run(sql!("UPDATE models SET ticket = ? WHERE id = ? AND ticket < ?", ticket, model, ticket))
            .await
            .map(drop)
    }

    /// A holder for each manifest of a record: the one that the version has for it, or else a new one with no references.
    async fn holders_for(
        &mut self,
        model: ModelId,
        number: i64,
        record: &VersionRecord,
    ) -> Result<HashMap<Option<Digest>, HolderId>> {
        let existing = "SELECT h.id FROM versions v LEFT JOIN casts c ON c.version_id = v.id
                JOIN holders h ON h.id IN (v.source_id, v.weights_id, c.holder_id)
            WHERE v.model_id = ? AND v.number = ? AND h.manifest = ?";
        let casts = record.casts.iter().map(|cast| Some(cast.manifest));
        let mut holders = HashMap::new();
        for manifest in BTreeSet::from_iter(casts.chain([record.source, record.weights])) {
            let holder = match self.optional_value(sql!(existing, model, number, manifest)).await? {
                Some(holder) => holder,
                None => self.new_holder(Time(0)).await?,
            };
            self.run(sql!("UPDATE holders SET manifest = ? WHERE id = ?", manifest, holder)).await?;
            holders.insert(manifest, holder);
        }
        Ok(holders)
    }

    /// Makes a version, or puts the record in place of the one that has its number. An unfinished job is queued anew.
    pub async fn restore_version(&mut self, model: ModelId, number: i64, record: VersionRecord) -> Result<()> {
        let holders = self.holders_for(model, number, &record).await?;
        let source = holders[&record.source];
        let weights = holders[&record.weights];
        self.unexamine_holders(sql!("model_id = ? AND number = ?", model, number)).await?;
        let upsert = sql!(
            "INSERT INTO versions (model_id, number, status, created_at, fingerprint, source_id, weights_id, summary,
                 parent, logical_bytes, stored_bytes)
             VALUES (?, ?, '', ?, ?, ?, ?, '', ?, ?, 0)
             ON CONFLICT (model_id, number) DO UPDATE SET created_at = excluded.created_at,
                 fingerprint = excluded.fingerprint, parent = excluded.parent, logical_bytes = excluded.logical_bytes
             RETURNING id",
            model,
            number,
            record.created_at,
            record.fingerprint,
            source,
            weights,
            record.parent,
            record.summary.files.iter().map(|file| file.size).sum::<u64>(),
        );
        let id: VersionId = self.value(upsert).await?;
        for delete in [
            "DELETE FROM tags WHERE version_id = ?",
            "DELETE FROM metrics WHERE version_id = ?",
            "DELETE FROM casts WHERE version_id = ?",
            "DELETE FROM pending_aliases WHERE version_id = ?",
            "DELETE FROM cast_jobs WHERE version_id = ? AND source_id IS NOT NULL",
        ] {
            self.run(sql!(delete, id)).await?;
        }
        let mut summary = record.summary;
        // In a new database, the job's id would be another's.
        let kept = sql!("SELECT id FROM cast_jobs WHERE id = ? AND version_id = ?", summary.job(), id);
        let job = match record.purpose.zip(summary.recipe()) {
            Some((purpose, recipe)) => Some(self.create_job(id, source, summary.sources(), purpose, &recipe).await?.id),
            None => self.optional_value(kept).await?,
        };
        summary.set_job(job);
        let update = sql!(
            "UPDATE versions SET status = ?, source_id = ?, weights_id = ?, summary = ?, step = ?, description = ?,
                 stored_bytes = ?, locked = ?, deleted_at = ? WHERE id = ?",
            record.status.name(),
            source,
            weights,
            json(&summary),
            record.step,
            record.description,
            record.stored_bytes,
            record.locked,
            record.deleted_at,
            id,
        );
        self.run(update).await?;
        self.add_sources(id, &summary).await?;
        for (name, value) in record.tags {
            self.set_tag(id, &Label(name), Some(&value)).await?;
        }
        for metric in record.metrics {
            self.set_metric(id, &metric.name, metric.value, metric.was_set).await?;
        }
        for cast in record.casts {
            self.store_cast(id, cast.recipe, holders[&Some(cast.manifest)]).await?;
        }
        for DeferredMove { alias, mover } in record.deferred {
            self.reserve_ticket(model, mover.ticket).await?;
            self.defer_alias(id, &alias, &mover).await?;
        }
        Ok(())
    }

    /// Purges a version that has a tombstone, and returns the aliases that still pointed to it.
    pub async fn purge_with_aliases(&mut self, version: VersionId) -> Result<Vec<AliasName>> {
        let aliases = self.column(sql!("DELETE FROM aliases WHERE version_id = ? RETURNING name", version)).await?;
        self.purge_where(sql!("id = ?", version)).await.map(|()| aliases)
    }

    pub async fn restore_log_page(&mut self, version: VersionId, page: i64, records: &[Record]) -> Result<()> {
        self.run(sql!("DELETE FROM metric_records WHERE version_id = ? AND page = ?", version, page)).await?;
        for batch in records.chunks(BATCH) {
            self.upsert_records(version, page, batch).await?;
        }
        Ok(())
    }

    /// Replaces an alias's moves from the first of these on. False if its version does not exist, which leaves it unset.
    pub async fn restore_alias(&mut self, model: ModelId, alias: &AliasName, moves: &[MoveRecord]) -> Result<bool> {
        let since = moves.iter().map(|entry| entry.moved_at).min().unwrap_or(Time(0));
        self.run(sql!(
            "DELETE FROM alias_moves WHERE model_id = ? AND name = ? AND moved_at >= ?",
            model,
            alias,
            since
        ))
        .await?;
        for entry in moves {
            self.reserve_ticket(model, entry.mover.ticket).await?;
            self.add_move(model, alias, entry).await?;
        }
        self.point_alias(model, alias, moves.last().and_then(|entry| entry.to_version)).await
    }

    /// Clears a topic's mark, once it has been restored from the bucket.
    pub async fn mark_restored(&mut self, model: ModelId, topic: &Topic) -> Result<()> {
        self.run(sql!("DELETE FROM unrecorded WHERE model_id = ? AND topic = ?", model, topic)).await.map(drop)
    }
}
