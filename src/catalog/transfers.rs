//! The chunks that a client may name instead of sending them: those of versions that it may read, and those that were
//! kept from its own unfinished pushes.

use std::collections::{HashMap, HashSet};

use sqlx::FromRow;

use super::sql::{BATCH, Sql, sql};
use super::{Conn, Result};
use crate::records::{Digest, HolderId, ModelId, ModelName, Time, TokenId};

/// The models whose versions count.
#[derive(Clone)]
pub enum Reach {
    All,
    Only(Vec<ModelId>),
}

#[derive(FromRow)]
pub struct KeptChunk {
    pub hash: Digest,
    pub holder: HolderId,
    /// The staged chunk that holds it, as it was sent.
    pub packet: Digest,
}

#[derive(FromRow)]
struct NamedModel {
    id: ModelId,
    name: ModelName,
}

impl Conn {
    /// Deleted ones too, whose versions may still be restored.
    pub async fn models_where(&mut self, is_wanted: impl Fn(&ModelName) -> bool) -> Result<Vec<ModelId>> {
        let models: Vec<NamedModel> = self.all(sql!("SELECT id, name FROM models")).await?;
        Ok(models.into_iter().filter(|model| is_wanted(&model.name)).map(|model| model.id).collect())
    }

    /// Whether the reference `r` is that of a version within reach, or of its cast.
    fn is_readable(&self, reach: &Reach) -> Sql {
        let of_cast =
            ") OR EXISTS (SELECT 1 FROM casts JOIN live_versions v ON v.id = version_id WHERE holder_id = r.holder_id";
        sql!("(EXISTS (SELECT 1 FROM live_versions v WHERE v.source_id = r.holder_id")
            .then(self.within(reach))
            .then(sql!(of_cast))
            .then(self.within(reach))
            .then(sql!("))"))
    }

    /// Those of some chunks that a version within reach has, and that are not known to be damaged.
    pub async fn readable_chunks(&mut self, hashes: &[Digest], reach: &Reach) -> Result<HashSet<Digest>> {
        let mut found = HashSet::new();
        for batch in hashes.chunks(BATCH) {
            let select = sql!("SELECT hash FROM chunks c WHERE damaged = 0 AND hash IN")
                .list(batch.iter().copied())
                .then(sql!("AND EXISTS (SELECT 1 FROM refs r WHERE r.chunk = c.hash AND"))
                .then(self.is_readable(reach))
                .then(sql!(")"));
            found.extend(self.column::<Digest>(select).await?);
        }
        Ok(found)
    }

    /// The holder within reach that has the most of some chunks, judged by a sample of them.
    pub async fn closest_holder(&mut self, hashes: &[Digest], reach: &Reach) -> Result<Option<HolderId>> {
        if hashes.is_empty() {
            return Ok(None);
        }
        let select = sql!("SELECT r.holder_id FROM refs r WHERE r.chunk IN")
            .list(hashes.iter().copied().step_by(hashes.len().div_ceil(BATCH / 4)))
            .then(sql!("AND"))
            .then(self.is_readable(reach))
            .then(sql!("GROUP BY r.holder_id ORDER BY COUNT(*) DESC, r.holder_id LIMIT 1"));
        self.optional_value(select).await
    }

    pub async fn kept_chunks(&mut self, token: TokenId, hashes: &[Digest]) -> Result<HashMap<Digest, KeptChunk>> {
        let mut found = HashMap::new();
        for batch in hashes.chunks(BATCH) {
            let select = "SELECT k.hash, k.holder_id AS holder, k.packet FROM kept_chunks k
                JOIN holders h ON h.id = k.holder_id WHERE k.token_id = ? AND h.lease_until > ? AND k.hash IN";
            let rows: Vec<KeptChunk> = self.all(sql!(select, token, Time::now()).list(batch.iter().copied())).await?;
            found.extend(rows.into_iter().map(|row| (row.hash, row)));
        }
        Ok(found)
    }

    /// Their holder has no process to renew it, and lasts until they expire.
    pub async fn keep_chunks(&mut self, token: TokenId, chunks: &[KeptChunk], expires_at: Time) -> Result<()> {
        for batch in chunks.chunks(BATCH) {
            self.renew_lease(batch[0].holder, expires_at).await?;
            let rows =
                batch.iter().map(|kept| [kept.hash.into(), kept.holder.into(), token.into(), kept.packet.into()]);
            let insert = sql!("INSERT INTO kept_chunks (hash, holder_id, token_id, packet) VALUES").rows(rows);
            self.run(insert.then(sql!("ON CONFLICT DO NOTHING"))).await?;
        }
        Ok(())
    }

    pub async fn expire_kept_chunks(&mut self, holder: HolderId) -> Result<()> {
        self.set_lease(holder, Time(0)).await.map(drop)
    }
}
