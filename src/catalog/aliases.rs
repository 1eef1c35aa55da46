//! Aliases, the history of their moves, and their gates.

use std::collections::BTreeMap;

use super::columns::{from_row, json};
use super::sql::sql;
use super::{Conn, Result};
use crate::records::{
    AliasMove, AliasName, Cause, DeferredMove, Gate, ModelId, MoveRecord, Mover, Time, Topic, Version, VersionId,
};

from_row!(AliasMove { id, from, to, cause, actor, override_reason, at });
from_row!(Mover { actor, ticket, override_reason });
from_row!(DeferredMove { alias; mover });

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
        let to_version = to.map(|version| version.version);
        self.point_alias(model, alias, to_version).await?;
        let entry = MoveRecord { from_version: from, to_version, cause, moved_at: Time::now(), mover: mover.clone() };
        self.add_move(model, alias, &entry).await
    }

    /// False if there is no version of that number.
    pub(super) async fn point_alias(&mut self, model: ModelId, alias: &AliasName, to: Option<i64>) -> Result<bool> {
        self.mark_topic(model, &Topic::Alias(alias.clone())).await?;
        self.run(sql!("DELETE FROM aliases WHERE model_id = ? AND name = ?", model, alias)).await?;
        let insert = "INSERT INTO aliases (model_id, name, version_id)
            SELECT model_id, ?, id FROM versions WHERE model_id = ? AND number = ?";
        Ok(to.is_none() || self.run(sql!(insert, alias, model, to)).await? == 1)
    }

    pub(super) async fn add_move(&mut self, model: ModelId, alias: &AliasName, entry: &MoveRecord) -> Result<()> {
        let insert = sql!(
            "INSERT INTO alias_moves (model_id, name, ticket, from_version, to_version, cause, actor, override_reason, moved_at)
             VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)",
            model,
            alias,
            entry.mover.ticket,
            entry.from_version,
            entry.to_version,
            json(&entry.cause),
            entry.mover.actor.as_str(),
            entry.mover.override_reason.as_deref(),
            entry.moved_at,
        );
        self.run(insert).await.map(drop)
    }

    /// Notes that a request left an alias where it was, so that no older request moves it afterwards.
    pub async fn confirm_alias(&mut self, model: ModelId, alias: &AliasName, ticket: i64) -> Result<()> {
        let update = sql!(
            "UPDATE alias_moves SET ticket = ? WHERE id = (SELECT MAX(id) FROM alias_moves WHERE model_id = ? AND name = ?)",
            ticket,
            model,
            alias,
        );
        self.run(update).await?;
        self.mark_topic(model, &Topic::Alias(alias.clone())).await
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

    pub async fn alias_names(&mut self, model: ModelId) -> Result<Vec<AliasName>> {
        self.column(sql!("SELECT name FROM aliases WHERE model_id = ? ORDER BY name", model)).await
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
        self.run(upsert).await?;
        self.mark_version(version).await
    }

    pub async fn take_deferred_aliases(&mut self, version: VersionId) -> Result<Vec<DeferredMove>> {
        let delete =
            "DELETE FROM pending_aliases WHERE version_id = ? RETURNING name AS alias, ticket, actor, override_reason";
        self.all(sql!(delete, version)).await
    }

    pub async fn gate(&mut self, model: ModelId, alias: &AliasName) -> Result<Option<Gate>> {
        self.optional_value(sql!("SELECT rules FROM gates WHERE model_id = ? AND alias = ?", model, alias)).await
    }

    /// By alias.
    pub async fn gates(&mut self, model: ModelId) -> Result<BTreeMap<AliasName, Gate>> {
        Ok(self.all(sql!("SELECT alias, rules FROM gates WHERE model_id = ?", model)).await?.into_iter().collect())
    }

    /// Sets or removes a gate, and returns the one before.
    pub async fn set_gate(&mut self, model: ModelId, alias: &AliasName, gate: Option<&Gate>) -> Result<Option<Gate>> {
        let delete = "DELETE FROM gates WHERE model_id = ? AND alias = ? RETURNING rules";
        let previous = self.optional_value(sql!(delete, model, alias)).await?;
        if let Some(gate) = gate {
            self.run(sql!("INSERT INTO gates (model_id, alias, rules) VALUES (?, ?, ?)", model, alias, json(gate)))
                .await?;
        }
        self.mark_topic(model, &Topic::Gate(alias.clone())).await?;
        Ok(previous)
    }
}
