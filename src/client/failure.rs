//! Why a request or a command failed, as a problem document. The server's refusals and local ones look alike.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

#[derive(Debug, Default, Serialize, Deserialize, thiserror::Error)]
#[error("{detail}")]
pub struct Failure {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub status: Option<u16>,
    pub code: String,
    pub detail: String,
    /// The rest of a server's problem, such as a gate's `checks`.
    #[serde(flatten)]
    more: Map<String, Value>,
    #[serde(skip)]
    pub retry_after: Option<Duration>,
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

    pub fn usage(detail: impl Into<String>) -> Self {
        Self::new("usage", detail)
    }

    /// Whether the same request may yet succeed.
    pub fn is_transient(&self) -> bool {
        match self.code.as_str() {
            "unreachable" | "upload_offset" | "upload_gone" => true,
            // The server has already waited, and the version is stored.
            "no_worker" => false,
            _ => matches!(self.status, Some(408 | 429 | 502..=504)),
        }
    }
}
