//! Admits requests. It wraps the whole router, so a route is closed unless it is listed here, and anything but a
//! read takes the write scope. Handlers ask for more where they need it.

use axum::extract::{MatchedPath, Request, State};
use axum::http::uri::Authority;
use axum::http::{HeaderMap, Method, header};
use axum::middleware::Next;
use axum::response::Response;

use super::App;
use super::problem::{Answer, Problem};
use crate::records::Scope;
use crate::registry::{AccessError, Caller};
use crate::server::{Issuers, is_loopback};

/// The cookie in which the pages keep a token. It is good for reads, and for the pages' own forms.
pub const COOKIE: &str = "statehouse_token";

/// Whom the server lets in.
pub struct Admission {
    pub auth: bool,
    /// For an open server on loopback: the other host names that it answers to. None if it answers to any.
    pub hosts: Option<Vec<String>>,
    pub issuers: Option<Issuers>,
}

fn is_public(path: &str) -> bool {
    // A signed link carries its own proof.
    matches!(path, "/healthz" | "/readyz" | "/openapi.json" | "/docs" | "/login" | "/logout")
        || ["/docs/", "/signed/"].iter().any(|prefix| path.starts_with(prefix))
}

/// A pull lists what it has in its body, as the Hub's clients do the paths to describe. Signing a link only passes on
/// what the caller can read.
fn posts_to_read(route: &str) -> bool {
    let of_version = route.strip_prefix("/v1/models/{model}/versions/{ref}/");
    let is_hubs = route.starts_with("/hf/") && (route.contains("/resolve/") || route.contains("/paths-info/"));
    is_hubs || matches!(of_version, Some("links" | "download" | "files/{*name}"))
}

pub async fn guard(State(app): State<App>, mut request: Request, next: Next) -> Answer<Response> {
    let headers = request.headers();
    let is_read = request.method().is_safe();
    let is_public = is_public(request.uri().path());
    if !app.admission.auth || is_public {
        check_browser(&app.admission, headers, is_read)?;
    }
    if !app.admission.auth {
        request.extensions_mut().insert(Caller::anonymous());
    } else if !is_public {
        let route = request.extensions().get::<MatchedPath>().map_or("", MatchedPath::as_str);
        let is_a_form =
            !is_read && route.starts_with("/models/") && bearer(headers).is_none() && cookie(headers).is_some();
        if is_a_form && is_foreign(headers) != Some(false) {
            return Err(cross_origin());
        }
        let secret = bearer(headers).or_else(|| cookie(headers).filter(|_| is_read || is_a_form));
        let missing = AccessError::Unauthenticated(
            "this server needs a token: send `Authorization: Bearer TOKEN`, with one from `statehouse token create`"
                .into(),
        );
        let caller = authenticate(&app, secret.ok_or(missing)?).await?;
        let only_reads = is_read || (request.method() == Method::POST && posts_to_read(route));
        caller.require(if only_reads { Scope::Read } else { Scope::Write })?;
        request.extensions_mut().insert(caller);
    }
    Ok(next.run(request).await)
}

/// An ID token has dots, and none of ours has.
pub async fn authenticate(app: &App, secret: &str) -> Answer<Caller> {
    let access = &app.registry.access;
    Ok(match &app.admission.issuers {
        Some(issuers) if secret.contains('.') => access.admit(issuers.verify(secret).await?).await?,
        _ => access.authenticate(secret).await?,
    })
}

fn text(headers: &HeaderMap, name: impl header::AsHeaderName) -> Option<&str> {
    headers.get(name).map(|value| value.to_str().unwrap_or_default())
}

fn bearer(headers: &HeaderMap) -> Option<&str> {
    let (scheme, secret) = text(headers, header::AUTHORIZATION)?.split_once(' ')?;
    scheme.eq_ignore_ascii_case("bearer").then_some(secret.trim())
}

pub fn cookie(headers: &HeaderMap) -> Option<&str> {
    text(headers, header::COOKIE)?.split(';').find_map(|pair| pair.trim().strip_prefix(COOKIE)?.strip_prefix('='))
}

/// Without tokens, any page in the user's browser could otherwise write here, or read by rebinding its own name.
fn check_browser(admission: &Admission, headers: &HeaderMap, is_read: bool) -> Answer<()> {
    let host = text(headers, header::HOST);
    if let Some((allowed, host)) = admission.hosts.as_ref().zip(host) {
        let name = host.parse::<Authority>().map(|authority| authority.host().to_lowercase()).unwrap_or_default();
        if !is_loopback(&name) && !allowed.iter().any(|other| other.eq_ignore_ascii_case(&name)) {
            return Err(Problem::new(
                403,
                "foreign_host",
                "an open server answers only to localhost; start it with --auth, or name this host with --allow-host",
            ));
        }
    }
    if !is_read && is_foreign(headers) == Some(true) { Err(cross_origin()) } else { Ok(()) }
}

/// Whether a page of another origin made the request. Nothing, if it does not say, as only a browser does.
fn is_foreign(headers: &HeaderMap) -> Option<bool> {
    let by_origin =
        |origin: &str| origin.split_once("://").map(|(_, authority)| authority) != text(headers, header::HOST);
    let by_site = text(headers, "sec-fetch-site").map(|site| !matches!(site, "same-origin" | "none"));
    by_site.or_else(|| text(headers, header::ORIGIN).map(by_origin))
}

fn cross_origin() -> Problem {
    Problem::new(403, "cross_origin", "a page from another origin may not write to this server")
}
