//! Keeps the bucket's records in step with the catalog.
//!
//! A record is never changed: a newer one has a higher revision in its name. Both the state and the revision are taken
//! under the model's lock, so on one topic a higher revision never holds an older state, however late it arrives.

use std::time::Duration;

use bytes::Bytes;
use futures_util::stream::{self, StreamExt, TryStreamExt};
use serde::{Deserialize, Serialize};

use super::head::Head;
use super::{ChunkError, ChunkStore, Result};
use crate::catalog::{Conn, Locked, ObjectKey};
use crate::codec::{compress_json, decompress_json};
use crate::records::{BucketRecord, ModelId, RecordKey, Topic};

const FORMAT: u32 = 2;
/// How many topics are recorded under one revision.
const BATCH: usize = 128;
/// How long an edit waits for its record, so that an alias can be moved while the bucket is away.
const EDIT_WAIT: Duration = Duration::from_secs(2);

#[derive(Serialize, Deserialize)]
struct Stored<T> {
    format: u32,
    record: T,
}

/// Records are written in this order, so that wherever it stops, no alias points to a version that is not there.
fn stage(key: &RecordKey) -> u8 {
    match key.topic {
        _ if key.is_tombstone => 2,
        Topic::Alias(_) => 1,
        _ => 0,
    }
}

impl ChunkStore {
    /// Commits a change, and returns once its records are durable. After an error the change may still have been made.
    pub async fn commit_durably(&self, tx: Conn, model: Locked) -> Result<()> {
        tx.commit().await?;
        self.record(model.id, Some(model.ticket)).await
    }

    /// Commits a change. Its records are written now if the bucket is prompt, and otherwise in the background.
    pub async fn commit(&self, tx: Conn, model: Locked) -> Result<()> {
        tx.commit().await?;
        let store = self.clone();
        let task = tokio::spawn(async move {
            if let Err(error) = store.record(model.id, Some(model.ticket)).await {
                tracing::warn!(%error, "a change will be recorded later");
            }
        });
        tokio::time::timeout(EDIT_WAIT, task).await.ok();
        Ok(())
    }

    /// Returns once a version's record is durable, with those of the changes that came with it.
    pub async fn record_version(&self, model: ModelId, number: i64) -> Result<()> {
        let ticket = self.catalog.read().await?.unrecorded_ticket(model, &Topic::Version(number)).await?;
        if ticket.is_some() { self.record(model, ticket).await } else { Ok(()) }
    }

    /// Records a model's changes. A request gives its ticket, and leaves what an upgrade marked to the background.
    ///
    /// A database that is behind records only what a request has just done: other marks are from its past, and would
    /// replace newer records.
    async fn record(&self, model: ModelId, request: Option<i64>) -> Result<()> {
        let mut head = self.head().await?;
        let is_behind = head.is_behind;
        let since = match request {
            Some(ticket) if is_behind => ticket,
            Some(ticket) => ticket.min(0),
            None if is_behind => return Err(ChunkError::Behind),
            None => i64::MIN,
        };
        let mut topics = self.catalog.read().await?.unrecorded(model, since).await?;
        topics.sort();
        for (index, topics) in topics.chunks(BATCH).enumerate() {
            if index > 0 {
                head = if is_behind { self.head().await? } else { self.current_head().await? };
            }
            self.record_topics(model, topics, &head).await?;
        }
        Ok(())
    }

    async fn record_topics(&self, model: ModelId, topics: &[Topic], head: &Head) -> Result<()> {
        let mut tx = self.catalog.begin().await?;
        let (locked, name) = tx.lock_model_by_id(model).await?;
        let mut topics = Vec::from(topics);
        let mut states = Vec::new();
        while let Some(topic) = topics.get(states.len()).cloned() {
            let record = tx.record(model, &topic).await?;
            // An alias may have moved to a new version since the topics were chosen.
            if let Some(target) = record.as_ref().and_then(BucketRecord::alias_target).map(Topic::Version)
                && !head.is_behind
                && !topics.contains(&target)
                && tx.unrecorded_ticket(model, &target).await?.is_some()
            {
                topics.push(target);
            }
            states.push((topic, record));
        }
        let revision = tx.next_revision().await?;
        let mut objects = Vec::new();
        for (topic, record) in states {
            let key = RecordKey { model: name.clone(), topic, is_tombstone: record.is_none(), revision };
            if let Some(record) = record {
                tx.add_record(model, &key).await?;
                objects.push((key, Bytes::from(compress_json(&Stored { format: FORMAT, record })?)));
            } else if matches!(key.topic, Topic::Version(_)) {
                objects.push((key, Bytes::new()));
            }
        }
        tx.commit().await?;

        self.advance(head, revision, self.put_records(&objects)).await?;

        let mut tx = self.catalog.begin().await?;
        tx.lock_model_by_id(model).await?;
        tx.mark_recorded(locked, &topics).await?;
        for (key, _) in &objects {
            tx.supersede(model, key).await?;
        }
        Ok(tx.commit().await?)
    }

    async fn put_records(&self, objects: &[(RecordKey, Bytes)]) -> Result<()> {
        for current in 0..=2 {
            let staged = objects.iter().filter(|(key, _)| stage(key) == current);
            let puts: Vec<(ObjectKey, Bytes)> = staged.map(|(key, body)| (key.into(), body.clone())).collect();
            let put = |(key, body)| async move { self.bucket.put(&key, [body]).await };
            stream::iter(puts).map(put).buffer_unordered(16).try_collect::<()>().await?;
        }
        Ok(())
    }

    /// Records every change so far, unless the database is behind.
    pub async fn record_all(&self) -> Result<()> {
        let models = self.catalog.read().await?.unrecorded_models().await?;
        for model in models {
            self.record(model, None).await?;
        }
        Ok(())
    }

    /// Writes again each record that is damaged or gone, and says how many there were.
    pub(super) async fn check_records(&self) -> Result<u64> {
        if self.head().await?.is_behind {
            return Ok(0);
        }
        let records = self.catalog.read().await?.current_records().await?;
        let check = |(model, key): (ModelId, RecordKey)| async move {
            if self.read_record(&key).await?.is_some() {
                return Ok::<_, ChunkError>(0);
            }
            self.catalog.write().await?.mark_topic(model, &key.topic).await?;
            Ok(1)
        };
        let counts: Vec<u64> = stream::iter(records).map(check).buffer_unordered(16).try_collect().await?;
        self.record_all().await?;
        Ok(counts.iter().sum())
    }

    /// In order. Objects with other names are not ours.
    pub(super) async fn list_records(&self) -> Result<Vec<RecordKey>> {
        let listing = self.bucket.list(ObjectKey::RECORDS);
        let mut keys: Vec<RecordKey> = listing
            .try_filter_map(|object| std::future::ready(Ok(object.key.name().parse().ok())))
            .try_collect()
            .await?;
        keys.sort();
        Ok(keys)
    }

    /// Nothing, if it is gone or damaged.
    pub(super) async fn read_record(&self, key: &RecordKey) -> Result<Option<BucketRecord>> {
        let bytes = self.bucket.get_whole(&key.into()).await?.unwrap_or_default();
        match decompress_json::<Stored<serde_json::Value>>(&bytes) {
            Ok(Stored { format: FORMAT, record }) => Ok(serde_json::from_value(record).ok()),
            Ok(Stored { format, .. }) => Err(ChunkError::Newer(format)),
            Err(_) => Ok(None),
        }
    }
}
