//! Aliases, the history of their moves, and their gates.

use sqlx::FromRow;

use super::columns::{from_row, json};
use super::sql::sql;
use super::{Conn, Result};
use crate::records::{AliasMove, AliasName, Cause, Gate, ModelId, Mover, Time, Version, VersionId};

from_row!(AliasMove { id, from, to, cause, actor, override_reason, at });
from_row!(Mover { actor, ticket, override_reason });

/// A move that waits for its version's cast.
#[derive(FromRow)]
pub struct DeferredMove {
    pub alias: AliasName,
    #[sqlx(flatten)]
    pub mover: Mover,
}

impl Conn {
    /// Points an alias at a version, or deletes it, and records the move.
    pub async fn move_alias(
        &mut self,
        model: ModelId,
        alias: &AliasName,
        from: Option<i64>,
        to: Option<&Version>,
        cause: Cause,
        mover: &Mover,
    ) -> Result<()> {
        self.run(sql!("DELETE FROM aliases WHERE model_id = ? AND name = ?", model, alias)).await?;
        if let Some(version) = to {
            self.run(sql!(
                "INSERT INTO aliases (model_id, name, version_id) VALUES (?, ?, ?)",
                model,
                alias,
                version.ids.version
            ))
            .await?;
        }
        let record = sql!(
            "INSERT INTO alias_moves (model_id, name, ticket, from_version, to_version, cause, actor, override_reason, moved_at)
             VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)",
            model,
            alias,
            mover.ticket,
            from,
            to.map(|version| version.version),
            json(&cause),
            mover.actor.as_str(),
            mover.override_reason.as_deref(),
            Time::now(),
        );
        self.run(record).await.map(drop)
    }

    /// Notes that a request left an alias where it was, so that no older request moves it afterwards.
    pub async fn confirm_alias(&mut self, model: ModelId, alias: &AliasName, ticket: i64) -> Result<()> {
        let update = sql!(
            "UPDATE alias_moves SET ticket = ? WHERE id = (SELECT MAX(id) FROM alias_moves WHERE model_id = ? AND name = ?)",
            ticket,
            model,
            alias,
        );
        self.run(update).await.map(drop)
    }

    /// The ticket of the newest request that moved an alias.
    pub async fn alias_ticket(&mut self, model: ModelId, alias: &AliasName) -> Result<i64> {
        self.value(sql!(
            "SELECT COALESCE(MAX(ticket), -1) FROM alias_moves WHERE model_id = ? AND name = ?",
            model,
            alias
        ))
        .await
    }

    /// Newest first.
    pub async fn alias_history(
        &mut self,
        model: ModelId,
        alias: &AliasName,
        before: i64,
        limit: u64,
    ) -> Result<Vec<AliasMove>> {
        let select = sql!(
            r#"SELECT id, from_version AS "from", to_version AS "to", cause, actor, override_reason, moved_at AS at
               FROM alias_moves WHERE model_id = ? AND name = ? AND id < ? ORDER BY id DESC LIMIT ?"#,
            model,
            alias,
            before,
            limit,
        );
        self.all(select).await
    }

    /// The number of the version that an alias points to.
    pub async fn alias_target(&mut self, model: ModelId, alias: &AliasName) -> Result<Option<i64>> {
        let select =
            "SELECT v.number FROM aliases a JOIN versions v ON v.id = a.version_id WHERE a.model_id = ? AND a.name = ?";
        self.optional_value(sql!(select, model, alias)).await
    }

    pub async fn defer_alias(&mut self, version: VersionId, alias: &AliasName, mover: &Mover) -> Result<()> {
        let upsert = sql!(
            "INSERT INTO pending_aliases (version_id, name, ticket, actor, override_reason) VALUES (?, ?, ?, ?, ?)
             ON CONFLICT (version_id, name) DO UPDATE
                 SET ticket = excluded.ticket, actor = excluded.actor, override_reason = excluded.override_reason",
            version,
            alias,
            mover.ticket,
            mover.actor.as_str(),
            mover.override_reason.as_deref(),
        );
        self.run(upsert).await.map(drop)
    }

    pub async fn take_deferred_aliases(&mut self, version: VersionId) -> Result<Vec<DeferredMove>> {
        let delete =
            "DELETE FROM pending_aliases WHERE version_id = ? RETURNING name AS alias, ticket, actor, override_reason";
        self.all(sql!(delete, version)).await
    }

    pub async fn gate(&mut self, model: ModelId, alias: &AliasName) -> Result<Option<Gate>> {
        self.optional_value(sql!("SELECT rules FROM gates WHERE model_id = ? AND alias = ?", model, alias)).await
    }

    /// Sets or removes a gate, and says whether there was one.
    pub async fn set_gate(&mut self, model: ModelId, alias: &AliasName, gate: Option<&Gate>) -> Result<bool> {
        let existed = self.run(sql!("DELETE FROM gates WHERE model_id = ? AND alias = ?", model, alias)).await? > 0;
        if let Some(gate) = gate {
            self.run(sql!("INSERT INTO gates (model_id, alias, rules) VALUES (?, ?, ?)", model, alias, json(gate)))
                .await?;
        }
        Ok(existed)
    }
}
