//! A client of the registry: its address and token, its problems as failures, and when to try again.

pub mod base;
pub mod draft;
mod failure;
pub mod files;
pub mod hub;
pub mod mlflow;
pub mod model;
pub mod packer;
pub mod partial;
pub mod progress;
pub mod pull;
pub mod push;
mod resume;
mod unpack;

use std::fmt::Display;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use anyhow::Result;
use bytes::Bytes;
pub use failure::Failure;
use futures_util::stream::{BoxStream, StreamExt};
use indicatif::ProgressBar;
use reqwest::header::{AUTHORIZATION, CONTENT_LENGTH, HeaderMap, HeaderValue, LOCATION, RETRY_AFTER};
use reqwest::{Method, RequestBuilder, Response, StatusCode, Url};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::codec::packet::PACKETS;
use crate::records::{Digest, Label, Warning};
use crate::server::http_builder;

/// Adds `PREFIX.NAME=VALUE` parameters.
pub fn add_labels(url: &mut Url, prefix: &str, labels: &[(Label, impl Display)]) {
    let pairs = labels.iter().map(|(name, value)| (format!("{prefix}.{name}"), value.to_string()));
    url.query_pairs_mut().extend_pairs(pairs);
}

#[derive(Deserialize)]
struct Info {
    /// An older server has none.
    #[serde(default)]
    transfers: Vec<String>,
}

#[derive(Serialize, Deserialize)]
pub struct List<T> {
    pub items: Vec<T>,
    next: Option<String>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub warnings: Vec<Warning>,
}

/// What a client talks to, and where the user gave its address and its token.
#[derive(Clone, Copy)]
pub struct Peer {
    pub kind: &'static str,
    pub address: &'static str,
    pub token: &'static str,
}

#[derive(Clone)]
pub struct Client {
    http: reqwest::Client,
    url: Url,
    peer: Peer,
    /// How many times in a row to try again without getting further.
    retries: u32,
    stall_timeout: Duration,
    transferred: Arc<AtomicU64>,
}

impl Client {
    pub fn new(url: Url, peer: Peer, token: Option<&str>, retries: u32, stall_timeout: Duration) -> Result<Self> {
        let mut headers = HeaderMap::new();
        if let Some(token) = token.map(str::trim).filter(|token| !token.is_empty()) {
            let mut value = HeaderValue::try_from(format!("Bearer {token}"))
                .map_err(|_| Failure::usage("the token has characters that no token has"))?;
            value.set_sensitive(true);
            headers.insert(AUTHORIZATION, value);
        }
        let http = http_builder(&url, stall_timeout).default_headers(headers).build()?;
        Ok(Self { http, url, peer, retries, stall_timeout, transferred: Arc::default() })
    }

    /// The bytes of all bodies so far, in both directions.
    pub fn transferred(&self) -> u64 {
        self.transferred.load(Relaxed)
    }

    fn count(&self, bytes: u64) {
        self.transferred.fetch_add(bytes, Relaxed);
    }

    pub async fn takes_packets(&self) -> Result<bool> {
        Ok(self.look_up::<Info>(&self.url(&["info"])).await?.transfers.iter().any(|kind| kind == PACKETS))
    }

    fn with_hashes<'a>(&self, request: RequestBuilder, hashes: impl IntoIterator<Item = &'a Digest>) -> RequestBuilder {
        let body = Vec::from_iter(hashes.into_iter().flat_map(|hash| hash.0));
        self.count(body.len() as u64);
        request.header(CONTENT_LENGTH, body.len()).body(body)
    }

    fn body(&self, response: Response) -> BoxStream<'static, Result<Bytes, Failure>> {
        let client = self.clone();
        let frames = response.bytes_stream().map(move |frame| {
            frame.inspect(|bytes| client.count(bytes.len() as u64)).map_err(|error| client.broken(error))
        });
        frames.boxed()
    }

    /// The address of `/v1/SEGMENTS…`.
    pub fn url(&self, segments: &[&str]) -> Url {
        self.address(["v1"].iter().chain(segments).copied())
    }

    fn address<'a>(&self, segments: impl IntoIterator<Item = &'a str>) -> Url {
        let mut url = self.url.clone();
        url.path_segments_mut().expect("an HTTP address has a path").pop_if_empty().extend(segments);
        url
    }

    pub fn request(&self, method: Method, url: &Url) -> RequestBuilder {
        self.http.request(method, url.clone())
    }

    fn failure(&self, code: &str, what: impl Display) -> Failure {
        Failure::new(code, format!("{} {what}", self.url.origin().ascii_serialization()))
    }

    pub fn unexpected(&self, what: impl Display) -> Failure {
        let Peer { kind, address, .. } = self.peer;
        self.failure("unexpected_answer", format_args!("did not answer as {kind} does ({what}); check {address}"))
    }

    pub fn broken(&self, error: reqwest::Error) -> Failure {
        let what = if error.is_connect() { "cannot be reached" } else { "broke off" };
        self.failure("unreachable", format_args!("{what}: {}", anyhow::Error::from(error).root_cause()))
    }

    /// One attempt. Any answer but a success is a failure.
    pub async fn send(&self, request: RequestBuilder) -> Result<Response, Failure> {
        let response = request.send().await.map_err(|error| self.broken(error))?;
        let status = response.status();
        if status.is_success() {
            return Ok(response);
        }
        let retry_after = number(&response, RETRY_AFTER.as_str()).map(Duration::from_secs);
        let moved = header(&response, LOCATION.as_str()).map(|to| format!(", to {to}")).unwrap_or_default();
        let body = response.bytes().await.unwrap_or_default();
        let mut failure = serde_json::from_slice(&body).unwrap_or_else(|_| match status.as_u16() {
            502..=504 => self.failure("unreachable", format_args!("answered {status}")),
            413 | 414 => self.failure("too_large", format_args!("answered {status}; raise the limit of its proxy")),
            _ => self.unexpected(format_args!("{status}{moved}")),
        });
        if status == StatusCode::UNAUTHORIZED {
            failure.hint = Some(format!("this command takes its token from {}", self.peer.token));
        }
        failure.status = Some(status.as_u16());
        failure.retry_after = retry_after;
        Err(failure)
    }

    pub async fn read<T: DeserializeOwned>(&self, response: Response) -> Result<T, Failure> {
        let body = response.bytes().await.map_err(|error| self.broken(error))?;
        self.count(body.len() as u64);
        serde_json::from_slice(&body).map_err(|error| self.unexpected(error))
    }

    /// Gives up on a step when the bar has stood still for too long.
    pub async fn unless_stalled<T>(
        &self,
        bar: &ProgressBar,
        step: impl Future<Output = Result<T, Failure>>,
    ) -> Result<T, Failure> {
        let mut step = std::pin::pin!(step);
        loop {
            let before = bar.position();
            match tokio::time::timeout(self.stall_timeout, &mut step).await {
                Ok(outcome) => return outcome,
                Err(_) if bar.position() == before => return Err(self.failure("unreachable", "has gone silent")),
                Err(_) => {}
            }
        }
    }

    /// A document that the server only has to look up.
    pub async fn look_up<T: DeserializeOwned>(&self, url: &Url) -> Result<T> {
        let bar = ProgressBar::hidden();
        let get = async || self.read(self.send(self.request(Method::GET, url)).await?).await;
        self.retrying(&bar, async || self.unless_stalled(&bar, get()).await).await
    }

    /// A list across its pages, to its end or to `limit`.
    pub async fn list<T: DeserializeOwned>(&self, url: &Url, limit: Option<u64>) -> Result<List<T>> {
        const PAGE: u64 = 1000;
        let mut list = List { items: Vec::new(), next: None, warnings: Vec::new() };
        let room = |list: &List<T>| limit.unwrap_or(u64::MAX).saturating_sub(list.items.len() as u64);
        loop {
            let mut url = url.clone();
            url.query_pairs_mut().append_pair("limit", &PAGE.min(room(&list)).to_string());
            url.query_pairs_mut().extend_pairs(list.next.iter().map(|cursor| ("cursor", cursor)));
            let page: List<T> = self.look_up(&url).await?;
            if list.items.is_empty() {
                list.warnings = page.warnings;
            }
            list.items.extend(page.items);
            list.next = page.next;
            if list.next.is_none() || room(&list) == 0 {
                return Ok(list);
            }
        }
    }

    pub async fn retrying<T>(&self, bar: &ProgressBar, attempt: impl AsyncFn() -> Result<T, Failure>) -> Result<T> {
        let mut retries = self.retries();
        loop {
            match attempt().await {
                Ok(value) => return Ok(value),
                Err(failure) => retries.wait(failure, 0, bar).await?,
            }
        }
    }

    pub fn retries(&self) -> Retries {
        Retries { most: self.retries, used: 0, furthest: 0 }
    }
}

pub fn header<'a>(response: &'a Response, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

pub fn number(response: &Response, name: &str) -> Option<u64> {
    header(response, name)?.parse().ok()
}

/// Counts failures in a row, so that a transfer which keeps gaining ground is never given up.
pub struct Retries {
    most: u32,
    used: u32,
    furthest: u64,
}

impl Retries {
    /// Pauses before another attempt, or gives the failure back. `reached` is how many bytes are safely across.
    pub async fn wait(&mut self, failure: Failure, reached: u64, bar: &ProgressBar) -> Result<(), Failure> {
        if reached > self.furthest {
            self.furthest = reached;
            self.used = 0;
        }
        if !failure.is_transient() || self.used == self.most {
            return Err(failure);
        }
        let backoff = Duration::from_millis(250 << self.used.min(7)).mul_f64(rand::random_range(0.75..1.0));
        let pause = backoff.max(failure.retry_after.unwrap_or_default().min(Duration::from_secs(60)));
        self.used += 1;
        bar.suspend(|| progress::note(&format!("{failure}; trying again in {:.1} s", pause.as_secs_f64())));
        tokio::time::sleep(pause).await;
        Ok(())
    }
}
