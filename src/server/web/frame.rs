//! What every page shares: its head, its navigation and its security headers.

use std::sync::LazyLock;

use axum::Extension;
use axum::http::header;
use axum::response::{Html, IntoResponse, Response};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use maud::{DOCTYPE, Markup, PreEscaped, html};

use crate::records::Sha256;
use crate::registry::Caller;
use crate::server::api::Problem;

const STYLE: &str = include_str!("style.css");
const SCRIPT: &str = include_str!("copy.js");
const LOGO: &str = "M8 1 15 5v1.5H1V5zM2.5 7.5h2v5h-2zM7 7.5h2v5H7zM11.5 7.5h2v5h-2zM1 13.5h14V15H1z";

static POLICY: LazyLock<String> = LazyLock::new(|| {
    let [style, script] = [STYLE, SCRIPT].map(|text| STANDARD.encode(Sha256::new().with(text).finish().0));
    format!(
        "default-src 'none'; style-src 'sha256-{style}'; script-src 'sha256-{script}'; img-src data:; \
         form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    )
});

#[derive(Clone)]
pub struct Page {
    title: String,
    body: Markup,
    /// The name of the token that is signed in.
    viewer: Option<String>,
    /// Whether it shows work in progress, and so loads itself again.
    is_live: bool,
}

impl Page {
    pub fn new(title: impl ToString, body: Markup) -> Self {
        Self { title: title.to_string(), body, viewer: None, is_live: false }
    }

    pub fn live(self, is_live: bool) -> Self {
        Self { is_live, ..self }
    }

    /// A refusal, with this as the page that a browser gets for it.
    pub fn explaining(self, problem: Problem) -> Response {
        (Extension(self), problem).into_response()
    }

    pub fn seen_by(self, caller: &Caller) -> Self {
        Self { viewer: (caller.id.0 != 0).then(|| caller.name.clone()), ..self }
    }
}

impl IntoResponse for Page {
    fn into_response(self) -> Response {
        let icon = format!(
            "data:image/svg+xml,<svg xmlns='http://www.w3.org/2000/svg' viewBox='0 0 16 16'><path fill='%233b6fd4' d='{LOGO}'/></svg>"
        );
        let document = html! {
            (DOCTYPE)
            html lang="en" {
                head {
                    meta charset="utf-8";
                    meta name="viewport" content="width=device-width, initial-scale=1";
                    @if self.is_live { meta http-equiv="refresh" content="3"; }
                    title { (self.title) " · Statehouse" }
                    link rel="icon" href=(icon);
                    style { (PreEscaped(STYLE)) }
                }
                body {
                    header {
                        nav {
                            a.brand href="/" {
                                svg viewBox="0 0 16 16" aria-hidden="true" { path d=(LOGO) {} }
                                "Statehouse"
                            }
                            a href="/" { "Models" }
                            a href="/diff" { "Compare" }
                            a href="/docs/" { "API" }
                            @if let Some(name) = &self.viewer {
                                form method="post" action="/logout" {
                                    span.muted { (name) }
                                    button { "Sign out" }
                                }
                            }
                        }
                    }
                    main { (self.body) }
                    script { (PreEscaped(SCRIPT)) }
                }
            }
        };
        let headers = [
            (header::CONTENT_SECURITY_POLICY, POLICY.as_str()),
            (header::CACHE_CONTROL, "no-store"),
            (header::REFERRER_POLICY, "same-origin"),
        ];
        (headers, Html(document.into_string())).into_response()
    }
}
