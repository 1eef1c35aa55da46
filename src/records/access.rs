//! Tokens, and the entries of the audit log.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{Time, TokenId};

/// Each scope includes those before it.
#[derive(Debug, Clone, Copy, PartialEq, PartialOrd, Serialize, Deserialize, ToSchema, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Scope {
    Read,
    Write,
    Admin,
}

impl Scope {
    pub fn name(self) -> String {
        format!("{self:?}").to_lowercase()
    }
}

#[derive(Debug, Clone, Serialize, ToSchema)]
pub struct Token {
    #[schema(value_type = i64)]
    pub id: TokenId,
    pub name: String,
    pub scope: Scope,
    /// Globs of the models that it reaches; empty for all.
    pub models: Vec<String>,
    pub created_at: Time,
    pub expires_at: Option<Time>,
    pub revoked_at: Option<Time>,
}

#[derive(Debug, Serialize, ToSchema)]
pub struct AuditEntry {
    pub id: i64,
    pub at: Time,
    pub actor: String,
    #[schema(example = "version.publish")]
    pub action: String,
    pub model: Option<String>,
    #[schema(value_type = Object)]
    pub detail: serde_json::Value,
}
