//! Tokens, signatures and the audit log.

mod caller;

pub use caller::{AccessError, Caller, ModelGlobs};
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::catalog::Catalog;
use crate::records::{AuditEntry, Digest, Label, ModelName, Scope, Time, Token, TokenId, random_id};
use crate::registry::{Error, Result};

#[derive(Debug, Deserialize, utoipa::ToSchema, clap::Args)]
#[serde(deny_unknown_fields)]
#[schema(example = json!({"name": "ci", "scope": "write", "models": ["vision-*"], "expires": "90d"}))]
pub struct NewToken {
    /// What the token may do. Each scope includes the ones before it.
    #[arg(long, env = "STATEHOUSE_SCOPE")]
    pub scope: Scope,
    /// Who holds it, for the audit log and alias history.
    #[arg(long, env = "STATEHOUSE_NAME")]
    pub name: Option<Label>,
    /// A glob of the models that it reaches. Repeats; default: all.
    #[arg(long = "model", env = "STATEHOUSE_MODEL", value_name = "GLOB")]
    #[serde(default)]
    pub models: Vec<String>,
    /// How long it lasts, such as `90d`; default: until it is revoked.
    #[arg(long, env = "STATEHOUSE_EXPIRES", value_name = "DURATION")]
    pub expires: Option<String>,
}

#[derive(Serialize, utoipa::ToSchema)]
pub struct CreatedToken {
    /// The secret. It cannot be shown again.
    pub token: String,
    #[serde(flatten)]
    pub details: Token,
}

/// Whom a verified ID token stands for, and what they may do.
pub struct Subject {
    pub issuer: String,
    pub name: String,
    pub scope: Scope,
    pub models: Vec<String>,
    pub expires_at: Time,
}

/// Says who a caller is, and keeps the record of what they did.
#[derive(Clone)]
pub struct Access {
    catalog: Catalog,
    link_secret: [u8; 32],
}

impl Access {
    pub(super) async fn open(catalog: Catalog) -> Result<Self> {
        let instance = catalog.read().await?.instance().await?;
        Ok(Self { catalog, link_secret: blake3::hash(instance.link_secret.as_bytes()).into() })
    }

    pub async fn tokens(&self) -> Result<Vec<Token>> {
        Ok(self.catalog.read().await?.tokens().await?)
    }

    /// Records an action that changes nothing else.
    pub async fn audit(&self, actor: &str, action: &str, model: &ModelName, detail: serde_json::Value) -> Result<()> {
        Ok(self.catalog.write().await?.audit(actor, action, Some(model), detail).await?)
    }

    /// Newest first.
    pub async fn audit_log(&self, model: Option<&ModelName>, before: i64, limit: u64) -> Result<Vec<AuditEntry>> {
        Ok(self.catalog.read().await?.audit_log(model, before, limit).await?)
    }

    pub async fn authenticate(&self, secret: &str) -> Result<Caller> {
        Caller::of(self.catalog.read().await?.token_by_hash(Digest::of(secret.as_bytes())).await?)
    }

    /// A subject has a token like any other, which lasts as long as its newest ID token. So it can be revoked, and what
    /// one ID token began the next can go on with. Its hash is keyed, so that no secret has it.
    pub async fn admit(&self, subject: Subject) -> Result<Caller> {
        let Subject { issuer, name, scope, models, expires_at } = subject;
        let hash = Digest(self.sign(json!([issuer, name, scope, models]).to_string().as_bytes()).into());
        let known = self.catalog.read().await?.token_by_hash(hash).await?;
        if known.as_ref().is_some_and(|token| token.expires_at >= Some(expires_at)) {
            return Caller::of(known);
        }
        let token = Token {
            id: TokenId(0),
            name,
            scope,
            models,
            created_at: Time::now(),
            expires_at: Some(expires_at),
            revoked_at: None,
        };
        let id = self.catalog.write().await?.put_token(hash, &token).await?;
        self.caller(id).await
    }

    /// Whoever has a token, if it is still good.
    pub async fn caller(&self, id: TokenId) -> Result<Caller> {
        Caller::of(self.catalog.read().await?.token(id).await?)
    }

    /// A new token and its secret, which is random enough that a plain hash protects it.
    pub async fn create_token(&self, new: NewToken, actor: &str) -> Result<CreatedToken> {
        ModelGlobs::new(&new.models)?;
        let lifetime = new.expires.as_deref().map(humantime::parse_duration).transpose();
        let lifetime =
            lifetime.map_err(|error| Error::Invalid(format!("`expires` is not a duration such as `90d`: {error}")))?;
        let secret = format!("sth_{}{}", random_id(), random_id());
        let now = Time::now();
        let name = new.name.map_or_else(|| format!("{}-{:.6}", new.scope.name(), random_id()), String::from);
        let mut token = Token {
            id: TokenId(0),
            name,
            scope: new.scope,
            models: new.models,
            created_at: now,
            expires_at: lifetime.map(|lifetime| now + lifetime),
            revoked_at: None,
        };
        let mut tx = self.catalog.begin().await?;
        token.id = tx.put_token(Digest::of(secret.as_bytes()), &token).await?;
        tx.audit(actor, "token.create", None, json!(token)).await?;
        tx.commit().await?;
        Ok(CreatedToken { token: secret, details: token })
    }

    pub async fn revoke_token(&self, id: TokenId, actor: &str) -> Result<()> {
        let mut tx = self.catalog.begin().await?;
        let token = tx.token(id).await?.ok_or_else(|| Error::not_found("token", id))?;
        tx.revoke_token(id).await?;
        tx.audit(actor, "token.revoke", None, json!({"id": id, "name": token.name})).await?;
        Ok(tx.commit().await?)
    }

    /// A code that only this registry, and its replicas, can make for a message.
    pub fn sign(&self, message: &[u8]) -> blake3::Hash {
        blake3::keyed_hash(&self.link_secret, message)
    }
}
