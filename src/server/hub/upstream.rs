//! Reads repositories that are not ours from another hub. Requests are relayed, not redirected, because clients would
//! carry their token along. Only the headers listed here pass, in either direction.

use std::time::Duration;

use axum::body::Body;
use axum::extract::{Request, State};
use axum::http::{HeaderMap, HeaderValue, Method, header};
use axum::middleware::Next;
use axum::response::Response;
use reqwest::Url;

use crate::records::ModelName;
use crate::server::api::extract::{Origin, Route};
use crate::server::api::{Answer, App, Problem, small_body};
use crate::server::http_builder;

const REQUEST_HEADERS: [&str; 5] = ["range", "if-range", "if-none-match", "content-type", "via"];
/// About the body that is passed on.
const BODY_HEADERS: [&str; 3] = ["content-length", "content-range", "accept-ranges"];
/// About the file. The hub says these before it redirects to a store, which knows the file under another ETag.
const HUB_HEADERS: [&str; 11] = [
    "etag",
    "x-repo-commit",
    "x-linked-etag",
    "x-linked-size",
    "x-error-code",
    "x-error-message",
    "x-hf-warning",
    "x-xet-cas-url",
    "x-xet-access-token",
    "x-xet-token-expiration",
    "retry-after",
];
const VIA: &str = "1.1 statehouse";
/// Of redirects, and of registries that read from each other.
const MOST_HOPS: usize = 5;

pub struct Upstream {
    url: Url,
    http: reqwest::Client,
}

fn unavailable(cause: &str) -> Problem {
    Problem::new(502, "upstream_unavailable", format!("this name is not one of ours, and the upstream hub {cause}"))
}

fn copy(from: &HeaderMap, to: &mut HeaderMap, names: &[&'static str]) {
    for &name in names {
        if !to.contains_key(name) {
            for value in from.get_all(name) {
                to.append(name, value.clone());
            }
        }
    }
}

impl Upstream {
    pub fn new(url: Url, stall_timeout: Duration) -> reqwest::Result<Self> {
        let http = http_builder(&url, stall_timeout).read_timeout(stall_timeout).build()?;
        Ok(Self { url, http })
    }

    fn root(&self) -> &str {
        self.url.as_str().trim_end_matches('/')
    }

    async fn relay(&self, app: &App, id: &str, Origin(origin): Origin, request: Request) -> Answer<Response> {
        let (request, body) = request.into_parts();
        let path = request.uri.path_and_query().map_or("", |path| path.as_str()).trim_start_matches("/hf");
        let mut url =
            Url::parse(&format!("{}{path}", self.root())).map_err(|error| Problem::invalid(error.to_string()))?;
        // Dot segments would lead to another repository, which may be one of ours.
        if !["", "/api/models"].iter().any(|start| url.as_str().starts_with(&format!("{}{start}/{id}", self.root()))) {
            return Err(Problem::invalid("the path leaves its repository"));
        }
        let mut headers = HeaderMap::new();
        copy(&request.headers, &mut headers, &REQUEST_HEADERS);
        if headers.get_all(header::VIA).iter().filter(|via| *via == VIA).count() >= MOST_HOPS {
            return Err(Problem::new(404, "model_not_found", format!("no registry in this chain has `{id}`")));
        }
        headers.append(header::VIA, HeaderValue::from_static(VIA));
        let body = small_body(body, app, 1 << 20).await?;

        let mut passed = HeaderMap::new();
        for _ in 0..MOST_HOPS {
            let mut attempt = self.http.request(request.method.clone(), url.clone()).headers(headers.clone());
            if request.method == Method::POST {
                attempt = attempt.body(body.clone());
            }
            let answer = attempt.send().await.map_err(|error| {
                tracing::warn!(error = %anyhow::Error::from(error.without_url()).root_cause(), "the upstream hub failed");
                unavailable("cannot be reached")
            })?;
            copy(answer.headers(), &mut passed, &HUB_HEADERS);
            let location = answer.headers().get(header::LOCATION).filter(|_| answer.status().is_redirection());
            match location.and_then(|location| url.join(location.to_str().ok()?).ok()) {
                Some(next) => url = next,
                None => return Ok(self.pass_on(answer, passed, &origin)),
            }
        }
        Err(unavailable("redirects too often"))
    }

    fn pass_on(&self, answer: reqwest::Response, mut headers: HeaderMap, origin: &str) -> Response {
        copy(answer.headers(), &mut headers, &BODY_HEADERS);
        let text =
            |name| answer.headers().get(name).and_then(|value: &HeaderValue| value.to_str().ok()).unwrap_or_default();
        // A stranger's page must not run on this origin.
        let is_json = text(header::CONTENT_TYPE).starts_with("application/json");
        let kind = if is_json { "application/json" } else { "application/octet-stream" };
        headers.insert(header::CONTENT_TYPE, HeaderValue::from_static(kind));
        let next_page = text(header::LINK).split(',').find(|link| link.contains("rel=\"next\""));
        let next_page = next_page.and_then(|link| link.split_once("/api/models/"));
        if let Some(link) = next_page.and_then(|(_, rest)| format!("<{origin}/hf/api/models/{rest}").parse().ok()) {
            headers.insert(header::LINK, link);
        }
        let status = answer.status();
        let mut response = Response::new(Body::from_stream(answer.bytes_stream()));
        *response.status_mut() = status;
        *response.headers_mut() = headers;
        response
    }
}

pub async fn forward(
    State(app): State<App>,
    route: Route,
    origin: Origin,
    request: Request,
    next: Next,
) -> Answer<Response> {
    let id = route.repository();
    let is_read = request.method().is_safe() || request.uri().path().starts_with("/hf/api/");
    // `_/name` is no name elsewhere, so it does not parse.
    match (&app.upstream, id.parse::<ModelName>()) {
        (Some(upstream), Ok(name)) if is_read && !app.registry.models.claims(&name).await? => {
            upstream.relay(&app, &id, origin, request).await
        }
        _ => Ok(next.run(request).await),
    }
}
