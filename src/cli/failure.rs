//! Why a command failed, as a problem document and an exit code. The server's refusals and local ones look alike.

use std::process::ExitCode;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use super::output;
use crate::error::Error;
use crate::server::api::Problem;

pub const EXIT_CODES: &str = "\
Exit codes:
  0  done
  1  a local failure, such as a file that cannot be read; also damage found by fsck
  2  the command line is wrong
  3  refused: the checkpoint, a cast, a gate or a parameter
  4  no such model, version or file in the registry
  5  the token is missing, wrong, or may not do this
  6  the server is unreachable or unavailable
  7  damage: a digest does not match";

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

    fn exit_code(&self) -> u8 {
        match (self.code.as_str(), self.status) {
            ("usage", _) => 2,
            ("damaged" | "digest_mismatch", _) => 7,
            (_, Some(401 | 403)) => 5,
            ("unreachable" | "unexpected_answer" | "upload_gone", _) | (_, Some(408 | 429 | 500..)) => 6,
            (_, Some(404 | 410)) => 4,
            (_, Some(_)) => 3,
            (_, None) => 1,
        }
    }
}

impl From<anyhow::Error> for Failure {
    fn from(error: anyhow::Error) -> Self {
        match error.downcast::<Self>().map_err(anyhow::Error::downcast::<Error>) {
            Ok(failure) => failure,
            Err(Ok(error @ (Error::Io(_) | Error::Full(_) | Error::Database(_) | Error::Store(_)))) => {
                Self::new("local", error.to_string())
            }
            Err(Ok(error)) => {
                let Problem { status, code, detail, .. } = error.into();
                Self { status: Some(status), ..Self::new(code, detail) }
            }
            Err(Err(error)) => Self::new("local", format!("{error:#}")),
        }
    }
}

/// Says what went wrong, and gives the exit code.
pub fn report(error: anyhow::Error, as_json: bool) -> ExitCode {
    let failure = Failure::from(error);
    output::note(&format!("error: {failure}"));
    if failure.status == Some(401) {
        output::note("hint: this command takes its token from --token or STATEHOUSE_TOKEN");
    }
    if as_json {
        output::json(&json!(failure)).ok();
    }
    failure.exit_code().into()
}
