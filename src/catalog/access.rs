//! Tokens, of which only hashes are stored, and the audit log.

use sqlx::FromRow;

use super::columns::{json, parsed};
use super::sql::{Sql, sql};
use super::{Conn, Result};
use crate::records::{AuditEntry, Digest, EventType, ModelName, Scope, Time, Token, TokenId};

#[derive(FromRow)]
struct TokenRow {
    id: TokenId,
    name: String,
    scope: Scope,
    models: String,
    created_at: Time,
    expires_at: Option<Time>,
    revoked_at: Option<Time>,
}

#[derive(FromRow)]
struct AuditRow {
    id: i64,
    happened_at: Time,
    actor: String,
    action: String,
    model: Option<String>,
    detail: String,
}

impl Conn {
    /// Makes a token, or lets the one that has this hash last longer.
    pub async fn put_token(&mut self, hash: Digest, token: &Token) -> Result<TokenId> {
        let insert = sql!(
            "INSERT INTO tokens (hash, name, scope, models, created_at, expires_at) VALUES (?, ?, ?, ?, ?, ?)
             ON CONFLICT (hash) DO UPDATE SET expires_at =
                 CASE WHEN tokens.expires_at < excluded.expires_at THEN excluded.expires_at ELSE tokens.expires_at END
             RETURNING id",
            hash,
            token.name.as_str(),
            json(&token.scope),
            json(&token.models),
            token.created_at,
            token.expires_at,
        );
        self.value(insert).await
    }

    async fn tokens_where(&mut self, condition: Sql) -> Result<Vec<Token>> {
        let select =
            sql!("SELECT id, name, scope, models, created_at, expires_at, revoked_at FROM tokens").then(condition);
        let token = |TokenRow { id, name, scope, models, created_at, expires_at, revoked_at }| {
            Ok(Token { id, name, scope, models: parsed(&models)?, created_at, expires_at, revoked_at })
        };
        self.all(select).await?.into_iter().map(token).collect()
    }

    pub async fn token_by_hash(&mut self, hash: Digest) -> Result<Option<Token>> {
        Ok(self.tokens_where(sql!("WHERE hash = ?", hash)).await?.pop())
    }

    pub async fn token(&mut self, id: TokenId) -> Result<Option<Token>> {
        Ok(self.tokens_where(sql!("WHERE id = ?", id)).await?.pop())
    }

    pub async fn tokens(&mut self) -> Result<Vec<Token>> {
        self.tokens_where(sql!("ORDER BY id")).await
    }

    pub async fn revoke_token(&mut self, id: TokenId) -> Result<()> {
        self.run(sql!("UPDATE tokens SET revoked_at = ? WHERE id = ? AND revoked_at IS NULL", Time::now(), id))
            .await
            .map(drop)
    }

    /// Records an action in the transaction that takes it, with the event that it is.
    pub async fn audit(
        &mut self,
        actor: &str,
        action: &str,
        model: Option<&ModelName>,
        detail: serde_json::Value,
    ) -> Result<()> {
        if let Some((kind, model)) = EventType::of_action(action).zip(model) {
            self.add_event(kind, model, Some(actor), &detail).await?;
        }
        let insert = sql!(
            "INSERT INTO audit (happened_at, actor, action, model, detail) VALUES (?, ?, ?, ?, ?)",
            Time::now(),
            actor,
            action,
            model,
            json(&detail)
        );
        self.run(insert).await.map(drop)
    }

    /// Newest first.
    pub async fn audit_log(&mut self, model: Option<&ModelName>, before: i64, limit: u64) -> Result<Vec<AuditEntry>> {
        let select = sql!("SELECT id, happened_at, actor, action, model, detail FROM audit WHERE id < ?", before);
        let select = select.then(model.map_or(sql!(""), |model| sql!("AND model = ?", model)));
        let entry = |AuditRow { id, happened_at, actor, action, model, detail }| {
            Ok(AuditEntry { id, at: happened_at, actor, action, model, detail: parsed(&detail)? })
        };
        self.all(select.then(sql!("ORDER BY id DESC LIMIT ?", limit))).await?.into_iter().map(entry).collect()
    }
}
