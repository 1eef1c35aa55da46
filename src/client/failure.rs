//! Why a request or a command failed, as a problem document. The server's refusals and local ones look alike.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

#[derive(Debug, Default, Serialize, Deserialize, thiserror::Error)]
#[error("{detail}")]
pub struct Failure {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub status: Option<u16>,
    /// The aliases are MLflow's words.
    #[serde(alias = "error_code")]
    pub code: String,
    #[serde(alias = "message")]
    pub detail: String,
    /// The rest of a server's problem, such as a gate's `checks`.
    #[serde(flatten)]
    more: Box<Map<String, Value>>,
    #[serde(skip)]
    pub retry_after: Option<Duration>,
    #[serde(skip)]
    pub hint: Option<String>,
}

impl Failure {
    pub fn new(code: &str, detail: impl Into<String>) -> Self {
        Self { code: code.into(), detail: detail.into(), ..Self::default() }
    }

    /// A fault on this machine, unless the error is a failure already.
    pub fn of(error: anyhow::Error) -> Self {
        error.downcast().unwrap_or_else(|error| Self::new("local", format!("{error:#}")))
    }

    pub fn with_status(self, status: u16) -> Self {
        Self { status: Some(status), ..self }
    }

    /// Says first what has been done.
    pub fn after(self, done: &str) -> Self {
        Self { detail: format!("{done}, but {}", self.detail), ..self }
    }

    pub fn usage(detail: impl Into<String>) -> Self {
        Self::new("usage", detail)
    }

    /// Whether the same request may yet succeed.
    pub fn is_transient(&self) -> bool {
        match self.code.as_str() {
            "unreachable" | "upload_offset" | "upload_gone" | "unknown_chunk" => true,
            // The server has already waited, and the version is stored.
            "no_worker" => false,
            _ => matches!(self.status, Some(408 | 429 | 502..=504)),
        }
    }

    /// Whether something in front of the registry refused a body for its length, or for not stating one.
    pub fn is_proxys_limit(&self) -> bool {
        matches!(self.status, Some(411 | 413)) && self.more.is_empty()
    }

    /// Whether it may pass when the registry comes back, or when an alias is given or moved.
    pub fn may_pass(&self) -> bool {
        self.is_transient() || self.code == "digest_mismatch" || matches!(self.status, Some(404 | 409 | 500..))
    }
}
