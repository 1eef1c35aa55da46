//! Things remembered for a while: answers to idempotent requests, and results that can be computed again.

use std::time::Duration;

use sqlx::Result;

use super::sql::{Conn, digest, sql};
use crate::records::{Digest, Keys, ModelId, Time};

const REPLAYS_KEPT: Duration = Duration::from_secs(24 * 3600);
const MEMOS_KEPT: Duration = Duration::from_secs(30 * 24 * 3600);

impl Conn {
    /// The digest of the request that used this key, and its answer.
    pub async fn replay(&mut self, model: ModelId, key: &str) -> Result<Option<(Digest, String)>> {
        let select = sql!(
            "SELECT request, answer FROM replays WHERE model_id = ? AND key = ? AND created_at > ?",
            model,
            key,
            Time::now() - REPLAYS_KEPT
        );
        self.optional(select).await?.map(|(request, answer)| Ok((digest(request)?, answer))).transpose()
    }

    /// Remembers an answer about a version, until that version is deleted.
    pub async fn put_replay(&mut self, version: Keys, key: &str, request: Digest, answer: String) -> Result<()> {
        let upsert = sql!(
            "INSERT INTO replays (model_id, key, version_id, request, answer, created_at) VALUES (?, ?, ?, ?, ?, ?)
             ON CONFLICT (model_id, key) DO UPDATE SET version_id = excluded.version_id, request = excluded.request,
                 answer = excluded.answer, created_at = excluded.created_at",
            version.model,
            key,
            version.id,
            request,
            answer,
            Time::now(),
        );
        self.run(upsert).await.map(drop)
    }

    pub async fn memo(&mut self, key: Digest) -> Result<Option<Vec<u8>>> {
        Ok(self.optional(sql!("SELECT body FROM memos WHERE key = ?", key)).await?.map(|(body,)| body))
    }

    pub async fn put_memo(&mut self, key: Digest, body: Vec<u8>) -> Result<()> {
        self.run(sql!(
            "INSERT INTO memos (key, body, created_at) VALUES (?, ?, ?) ON CONFLICT DO NOTHING",
            key,
            body,
            Time::now()
        ))
        .await
        .map(drop)
    }

    pub async fn prune_memos(&mut self) -> Result<()> {
        self.run(sql!("DELETE FROM replays WHERE created_at < ?", Time::now() - REPLAYS_KEPT)).await?;
        self.run(sql!("DELETE FROM memos WHERE created_at < ?", Time::now() - MEMOS_KEPT)).await.map(drop)
    }
}
