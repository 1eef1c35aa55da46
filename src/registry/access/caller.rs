//! Who is asking, and what they may do.

use std::sync::Arc;

use globset::{Glob, GlobSet};

use crate::catalog::{Conn, Reach};
use crate::records::{ModelName, Scope, Time, Token, TokenId};
use crate::registry::{Error, Result};

#[derive(Debug, thiserror::Error)]
pub enum AccessError {
    #[error("{0}")]
    Unauthenticated(String),
    #[error("{0}")]
    Forbidden(String),
}

#[derive(Debug, Clone)]
pub struct Caller {
    pub name: String,
    /// The token's id; 0 on an open server.
    pub id: TokenId,
    scope: Scope,
    pub models: ModelGlobs,
}

/// Some models, by globs of their names. Without any glob it is all of them.
#[derive(Debug, Clone, Default)]
pub struct ModelGlobs(Option<Arc<GlobSet>>);

impl ModelGlobs {
    pub fn new(patterns: &[String]) -> Result<Self> {
        let set =
            patterns.iter().map(|pattern| Glob::new(pattern)).collect::<Result<Vec<_>, _>>().and_then(GlobSet::new);
        let set = set.map_err(|error| Error::Invalid(error.to_string()))?;
        Ok(Self((!patterns.is_empty()).then(|| Arc::new(set))))
    }

    pub fn matches(&self, model: &ModelName) -> bool {
        self.0.as_ref().is_none_or(|globs| globs.is_match(model.as_str()))
    }

    fn is_all(&self) -> bool {
        self.0.is_none()
    }
}

impl Caller {
    pub fn anonymous() -> Self {
        Self { name: "anonymous".into(), id: TokenId(0), scope: Scope::Admin, models: ModelGlobs::default() }
    }

    pub(super) fn of(token: Option<Token>) -> Result<Self> {
        let refusal = |state: &str| Err(AccessError::Unauthenticated(format!("this token {state}")).into());
        match token {
            None => refusal("is not known here"),
            Some(token) if token.revoked_at.is_some() => refusal("has been revoked"),
            Some(token) if token.expires_at.is_some_and(|end| end <= Time::now()) => refusal("has expired"),
            Some(token) => {
                Ok(Self { models: ModelGlobs::new(&token.models)?, name: token.name, id: token.id, scope: token.scope })
            }
        }
    }

    pub fn require(&self, scope: Scope) -> Result<(), AccessError> {
        let refusal = || {
            AccessError::Forbidden(format!(
                "this takes the {} scope, and the token has {}",
                scope.name(),
                self.scope.name()
            ))
        };
        (self.scope >= scope).then_some(()).ok_or_else(refusal)
    }

    pub fn reach(&self, model: &ModelName) -> Result<(), AccessError> {
        let refusal = || AccessError::Forbidden(format!("this token does not reach model `{model}`"));
        self.models.matches(model).then_some(()).ok_or_else(refusal)
    }

    /// All the models that it reaches.
    pub(in crate::registry) async fn models(&self, conn: &mut Conn) -> Result<Reach> {
        Ok(match self.models.is_all() {
            true => Reach::All,
            false => Reach::Only(conn.models_where(|name| self.models.matches(name)).await?),
        })
    }

    /// For what affects the whole registry.
    pub fn require_operator(&self) -> Result<(), AccessError> {
        self.require(Scope::Admin)?;
        self.models.is_all().then_some(()).ok_or_else(|| {
            AccessError::Forbidden("this takes an admin token that is not limited to some models".into())
        })
    }
}
