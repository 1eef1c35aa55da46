//! How a command that failed ends: its message, and its exit code.

use std::process::ExitCode;

use serde_json::json;

use super::output;
use crate::client::{Failure, progress};
use crate::manifest::ManifestError;
use crate::registry::Error;
use crate::server::api::{Problem, problem_of};

pub const EXIT_CODES: &str = "\
Exit codes:
  0  done
  1  a local failure, such as a file that cannot be read; also damage found by fsck or recover
  2  the command line is wrong
  3  refused: the checkpoint, a conversion, a gate or a parameter
  4  no such model, version or file in the registry
  5  the token is missing, wrong, or may not do this
  6  the server is unreachable or unavailable
  7  damage: a digest does not match";

fn exit_code(failure: &Failure) -> u8 {
    match (failure.code.as_str(), failure.status) {
        ("usage", _) => 2,
        ("damaged" | "digest_mismatch", _) => 7,
        (_, Some(401 | 403)) => 5,
        ("unreachable" | "unexpected_answer" | "upload_gone", _) | (_, Some(408 | 429 | 500..)) => 6,
        (_, Some(404 | 410)) => 4,
        (_, Some(_)) => 3,
        (_, None) => 1,
    }
}

/// What the server would refuse is refused here with the same code. A fault of the machine shows its cause.
pub fn failure(error: anyhow::Error) -> Failure {
    let refusal = error.downcast::<Error>().or_else(|error| error.downcast::<ManifestError>().map(Error::from));
    let error = match refusal {
        Ok(error) => error,
        Err(error) => return Failure::of(error),
    };
    let cause = error.to_string();
    match problem_of(&error) {
        Problem { code: "internal" | "storage_full" | "database_unavailable" | "store_unavailable", .. } => {
            Failure::new("local", cause)
        }
        problem => serde_json::from_value(json!(problem)).expect("a failure has the fields of a problem"),
    }
}

/// Says what went wrong, and gives the exit code.
pub fn report(error: anyhow::Error, as_json: bool) -> ExitCode {
    let failure = failure(error);
    progress::note(&format!("error: {failure}"));
    if let Some(hint) = &failure.hint {
        progress::note(&format!("hint: {hint}"));
    }
    if as_json {
        output::json(&json!(failure)).ok();
    }
    exit_code(&failure).into()
}
