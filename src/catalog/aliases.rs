//! Aliases, the history of their moves, and their gates.

use sqlx::Result;

use super::sql::{Conn, json, parsed, sql};
use crate::records::{AliasMove, AliasName, Cause, Gate, ModelId, Mover, Time, Version, VersionId};

type MoveRow = (i64, Option<i64>, Option<i64>, String, String, Option<String>, i64);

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
        self.run(sql!("DELETE FROM aliases WHERE model_id = ? AND name = ?", model, alias.as_str())).await?;
        if let Some(version) = to {
            self.run(sql!(
                "INSERT INTO aliases (model_id, name, version_id) VALUES (?, ?, ?)",
                model,
                alias.as_str(),
                version.keys.id
            ))
            .await?;
        }
        let record = sql!(
            "INSERT INTO alias_moves (model_id, name, ticket, from_version, to_version, cause, actor, override_reason, moved_at)
             VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)",
            model,
            alias.as_str(),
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
            alias.as_str(),
        );
        self.run(update).await.map(drop)
    }

    /// The ticket of the newest request that moved an alias.
    pub async fn alias_ticket(&mut self, model: ModelId, alias: &AliasName) -> Result<i64> {
        self.number(sql!(
            "SELECT COALESCE(MAX(ticket), -1) FROM alias_moves WHERE model_id = ? AND name = ?",
            model,
            alias.as_str()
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
            "SELECT id, from_version, to_version, cause, actor, override_reason, moved_at FROM alias_moves
             WHERE model_id = ? AND name = ? AND id < ? ORDER BY id DESC LIMIT ?",
            model,
            alias.as_str(),
            before,
            limit,
        );
        let entry = |(id, from, to, cause, actor, override_reason, at): MoveRow| {
            Ok(AliasMove { id, from, to, cause: parsed(&cause)?, actor, override_reason, at: Time(at) })
        };
        self.all(select).await?.into_iter().map(entry).collect()
    }

    pub async fn defer_alias(&mut self, version: VersionId, alias: &AliasName, mover: &Mover) -> Result<()> {
        let upsert = sql!(
            "INSERT INTO pending_aliases (version_id, name, ticket, actor, override_reason) VALUES (?, ?, ?, ?, ?)
             ON CONFLICT (version_id, name) DO UPDATE
                 SET ticket = excluded.ticket, actor = excluded.actor, override_reason = excluded.override_reason",
            version,
            alias.as_str(),
            mover.ticket,
            mover.actor.as_str(),
            mover.override_reason.as_deref(),
        );
        self.run(upsert).await.map(drop)
    }

    pub async fn take_deferred_aliases(&mut self, version: VersionId) -> Result<Vec<(AliasName, Mover)>> {
        let rows = self
            .all(sql!(
                "DELETE FROM pending_aliases WHERE version_id = ? RETURNING name, ticket, actor, override_reason",
                version
            ))
            .await?;
        Ok(rows
            .into_iter()
            .map(|(name, ticket, actor, override_reason)| (AliasName(name), Mover { actor, ticket, override_reason }))
            .collect())
    }

    pub async fn gate(&mut self, model: ModelId, alias: &AliasName) -> Result<Option<Gate>> {
        let rules: Option<(String,)> = self
            .optional(sql!("SELECT rules FROM gates WHERE model_id = ? AND alias = ?", model, alias.as_str()))
            .await?;
        rules.map(|(rules,)| parsed(&rules)).transpose()
    }

    /// Sets or removes a gate, and says whether there was one.
    pub async fn set_gate(&mut self, model: ModelId, alias: &AliasName, gate: Option<&Gate>) -> Result<bool> {
        let existed =
            self.run(sql!("DELETE FROM gates WHERE model_id = ? AND alias = ?", model, alias.as_str())).await? > 0;
        if let Some(gate) = gate {
            self.run(sql!(
                "INSERT INTO gates (model_id, alias, rules) VALUES (?, ?, ?)",
                model,
                alias.as_str(),
                json(gate)
            ))
            .await?;
        }
        Ok(existed)
    }
}
