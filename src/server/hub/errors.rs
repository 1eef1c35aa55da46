//! Restates problems and warnings in the headers that Hugging Face clients read, since a `HEAD` has no body.

use axum::extract::Request;
use axum::http::{HeaderValue, Method};
use axum::middleware::Next;
use axum::response::{AppendHeaders, Response};

use crate::records::{Digest, Warning};
use crate::server::api::Problem;

/// Clients refuse an answer whose headers are much longer.
const MOST_WARNINGS: usize = 16;

fn for_header(text: &str) -> String {
    text.chars().map(|c| if c.is_ascii_graphic() { c } else { ' ' }).take(1000).collect()
}

/// Clients log each of these, once for each topic.
pub fn warn<'a>(warnings: impl IntoIterator<Item = &'a Warning>) -> AppendHeaders<Vec<(&'static str, String)>> {
    let header = |Warning { code, message }: &Warning| {
        let topic = Digest::of(message.as_bytes()).to_string();
        ("x-hf-warning", format!("{code}-{topic:.8}; {}", for_header(message)))
    };
    AppendHeaders(warnings.into_iter().take(MOST_WARNINGS).map(header).collect())
}

pub async fn speak_hub(request: Request, next: Next) -> Response {
    let is_hub = request.uri().path().starts_with("/hf/")
        || request.method() == Method::PUT && request.uri().path().starts_with("/signed/");
    let mut response = next.run(request).await;
    let Some(problem) = response.extensions().get::<Problem>().filter(|_| is_hub).cloned() else { return response };
    let code = match problem.code {
        "model_not_found" => Some("RepoNotFound"),
        "version_not_found" => Some("RevisionNotFound"),
        "not_found" | "no_variant" => Some("EntryNotFound"),
        _ => None,
    };
    let detail =
        if problem.status == 401 { format!("{}; set HF_TOKEN to a token", problem.detail) } else { problem.detail };
    let message = for_header(&detail);
    // Libraries replace most messages with a guess of their own, but they log a warning, once for each topic.
    let is_hidden = problem.code == "no_variant" || matches!(problem.status, 401 | 403 | 409 | 422);
    let warning = is_hidden.then(|| format!("{}; {message}", problem.code));
    let headers =
        [("x-error-code", code.map(String::from)), ("x-error-message", Some(message)), ("x-hf-warning", warning)];
    for (name, text) in headers {
        if let Some(value) = text.and_then(|text| HeaderValue::try_from(text).ok()) {
            response.headers_mut().insert(name, value);
        }
    }
    response
}
