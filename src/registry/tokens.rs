//! Tokens, and what their holders may do.

use std::sync::Arc;

use globset::{Glob, GlobSet};
use serde::Deserialize;
use serde_json::json;

use super::Registry;
use crate::error::{Error, Result};
use crate::records::{Digest, Label, ModelName, Scope, Time, Token, random_id};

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

/// Who is asking.
#[derive(Debug, Clone)]
pub struct Caller {
    pub name: String,
    /// The token's id; 0 on an open server.
    pub id: i64,
    scope: Scope,
    models: Option<Arc<GlobSet>>,
}

fn globs(patterns: &[String]) -> Result<Option<Arc<GlobSet>>> {
    let set = patterns.iter().map(|pattern| Glob::new(pattern)).collect::<Result<Vec<_>, _>>().and_then(GlobSet::new);
    Ok(Some(Arc::new(set.map_err(|error| Error::Invalid(error.to_string()))?)).filter(|_| !patterns.is_empty()))
}

impl Caller {
    pub fn anonymous() -> Self {
        Self { name: "anonymous".into(), id: 0, scope: Scope::Admin, models: None }
    }

    fn holding(token: Option<Token>) -> Result<Self> {
        match token {
            None => Err(Error::Unauthenticated("this token is not known here")),
            Some(token) if token.revoked_at.is_some() => Err(Error::Unauthenticated("this token has been revoked")),
            Some(token) if token.expires_at.is_some_and(|end| end <= Time::now()) => {
                Err(Error::Unauthenticated("this token has expired"))
            }
            Some(token) => {
                Ok(Self { models: globs(&token.models)?, name: token.name, id: token.id, scope: token.scope })
            }
        }
    }

    pub fn require(&self, scope: Scope) -> Result<()> {
        let refusal = || {
            Error::Forbidden(format!("this takes the {} scope, and the token has {}", scope.name(), self.scope.name()))
        };
        (self.scope >= scope).then_some(()).ok_or_else(refusal)
    }

    pub fn reach(&self, model: &ModelName) -> Result<()> {
        let refusal = || Error::Forbidden(format!("this token does not reach model `{model}`"));
        self.models.as_ref().is_none_or(|models| models.is_match(model.as_str())).then_some(()).ok_or_else(refusal)
    }

    /// For what affects the whole registry.
    pub fn require_operator(&self) -> Result<()> {
        self.require(Scope::Admin)?;
        self.models
            .is_none()
            .then_some(())
            .ok_or_else(|| Error::Forbidden("this takes an admin token that is not limited to some models".into()))
    }
}

impl Registry {
    pub async fn authenticate(&self, secret: &str) -> Result<Caller> {
        Caller::holding(self.catalog.read().await?.token_by_hash(Digest::of(secret.as_bytes())).await?)
    }

    /// The holder of a token, if it is still good.
    pub async fn caller(&self, id: i64) -> Result<Caller> {
        Caller::holding(self.catalog.read().await?.token(id).await?)
    }

    /// A new token and its secret, which is random enough that a plain hash protects it.
    pub async fn create_token(&self, new: NewToken, actor: &str) -> Result<(Token, String)> {
        globs(&new.models)?;
        let lifetime = new.expires.as_deref().map(humantime::parse_duration).transpose();
        let lifetime =
            lifetime.map_err(|error| Error::Invalid(format!("`expires` is not a duration such as `90d`: {error}")))?;
        let (secret, now) = (format!("sth_{}{}", random_id(), random_id()), Time::now());
        let name = new.name.map_or_else(|| format!("{}-{:.6}", new.scope.name(), random_id()), String::from);
        let mut token = Token {
            id: 0,
            name,
            scope: new.scope,
            models: new.models,
            created_at: now,
            expires_at: lifetime.map(|lifetime| now + lifetime),
            revoked_at: None,
        };
        let mut tx = self.catalog.begin().await?;
        token.id = tx.insert_token(Digest::of(secret.as_bytes()), &token).await?;
        tx.audit(actor, "token.create", None, json!(token)).await?;
        tx.commit().await?;
        Ok((token, secret))
    }

    pub async fn revoke_token(&self, id: i64, actor: &str) -> Result<()> {
        let mut tx = self.catalog.begin().await?;
        let token = tx.token(id).await?.ok_or_else(|| Error::NotFound { what: "token", name: id.to_string() })?;
        tx.revoke_token(id).await?;
        tx.audit(actor, "token.revoke", None, json!({"id": id, "name": token.name})).await?;
        Ok(tx.commit().await?)
    }

    /// A code that only this registry, and its replicas, can make for a message.
    pub fn sign(&self, message: &[u8]) -> blake3::Hash {
        blake3::keyed_hash(&self.link_secret, message)
    }
}
