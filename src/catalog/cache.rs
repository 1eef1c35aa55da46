//! Things remembered for a while: answers to idempotent requests, and results that can be computed again.

use std::time::Duration;

use sqlx::FromRow;

use super::sql::sql;
use super::{Conn, Result};
use crate::records::{Digest, ModelId, Time, VersionIds};

const REPLAYS_KEPT: Duration = Duration::from_secs(24 * 3600);
const RESULTS_KEPT: Duration = Duration::from_secs(30 * 24 * 3600);

/// The first answer to a request that had an idempotency key.
#[derive(FromRow)]
pub struct Replay {
    pub request: Digest,
    pub answer: String,
}

impl Conn {
    pub async fn replay(&mut self, model: ModelId, key: &str) -> Result<Option<Replay>> {
        let select = sql!(
            "SELECT request, answer FROM replays WHERE model_id = ? AND key = ? AND created_at > ?",
            model,
            key,
            Time::now() - REPLAYS_KEPT
        );
        self.optional(select).await
    }

    /// Remembers an answer about a version, until that version is deleted.
    pub async fn put_replay(&mut self, ids: VersionIds, key: &str, request: Digest, answer: String) -> Result<()> {
        let upsert = sql!(
            "INSERT INTO replays (model_id, key, version_id, request, answer, created_at) VALUES (?, ?, ?, ?, ?, ?)
             ON CONFLICT (model_id, key) DO UPDATE SET version_id = excluded.version_id, request = excluded.request,
                 answer = excluded.answer, created_at = excluded.created_at",
            ids.model,
            key,
            ids.version,
            request,
            answer,
            Time::now(),
        );
        self.run(upsert).await.map(drop)
    }

    pub async fn forget_replays(&mut self) -> Result<()> {
        self.run(sql!("DELETE FROM replays")).await.map(drop)
    }

    pub async fn cached(&mut self, key: Digest) -> Result<Option<Vec<u8>>> {
        self.optional_value(sql!("SELECT body FROM memos WHERE key = ?", key)).await
    }

    pub async fn put_cached(&mut self, key: Digest, body: Vec<u8>) -> Result<()> {
        self.run(sql!(
            "INSERT INTO memos (key, body, created_at) VALUES (?, ?, ?) ON CONFLICT DO NOTHING",
            key,
            body,
            Time::now()
        ))
        .await
        .map(drop)
    }

    pub async fn prune_caches(&mut self) -> Result<()> {
        self.run(sql!("DELETE FROM replays WHERE created_at < ?", Time::now() - REPLAYS_KEPT)).await?;
        self.run(sql!("DELETE FROM memos WHERE created_at < ?", Time::now() - RESULTS_KEPT)).await.map(drop)
    }
}
