//! An issuer's public keys, found by discovery. However many tokens name a key that it lacks, it is asked once a second.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, ensure};
use jsonwebtoken::DecodingKey;
use jsonwebtoken::jwk::JwkSet;
use reqwest::{Client, Url};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use tokio::time::{Instant, sleep_until};

use crate::server::api::{Answer, Problem};
use crate::server::{http_builder, is_loopback};

/// A key that the issuer withdraws works for this long at most, or for `USABLE` if the issuer is away.
const FRESH: Duration = Duration::from_secs(300);
const USABLE: Duration = Duration::from_secs(3600);
const BETWEEN_FETCHES: Duration = Duration::from_secs(1);
const TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Deserialize)]
struct Discovery {
    issuer: String,
    jwks_uri: String,
}

#[derive(Clone, Copy)]
struct Attempt {
    started: Instant,
    succeeded: bool,
}

#[derive(Clone, Default)]
struct Known {
    /// The newest set, and when it was fetched.
    set: Option<(Arc<JwkSet>, Instant)>,
    last: Option<Attempt>,
}

impl Known {
    fn key(&self, id: Option<&str>) -> Option<DecodingKey> {
        let (set, _) = self.set.as_ref().filter(|(_, fetched)| fetched.elapsed() < USABLE)?;
        DecodingKey::from_jwk(set.keys.iter().find(|key| key.common.key_id.as_deref() == id)?).ok()
    }
}

pub struct Keys {
    issuer: String,
    http: Client,
    known: parking_lot::Mutex<Known>,
    /// Held while fetching, so that tokens with known keys need not wait.
    turn: tokio::sync::Mutex<()>,
}

/// Whoever could change the keys on their way could sign anything.
fn secure(address: &str) -> anyhow::Result<Url> {
    let url: Url = address.parse().with_context(|| format!("`{address}` is not a URL"))?;
    let is_local = url.scheme() == "http" && url.host_str().is_some_and(is_loopback);
    ensure!(url.scheme() == "https" || is_local, "an issuer must use https, and `{address}` does not");
    Ok(url)
}

impl Keys {
    pub fn new(issuer: &str) -> anyhow::Result<Self> {
        let http = http_builder(&secure(issuer)?, TIMEOUT).timeout(TIMEOUT).build()?;
        Ok(Self { issuer: issuer.into(), http, known: Default::default(), turn: Default::default() })
    }

    /// Nothing, if the issuer does not have that key now.
    pub async fn find(&self, id: Option<&str>) -> Answer<Option<DecodingKey>> {
        let asked = Instant::now();
        let known = self.known.lock().clone();
        if let Some(key) = known.key(id).filter(|_| known.last.is_some_and(|last| last.started.elapsed() < FRESH)) {
            return Ok(Some(key));
        }
        let attempt = self.refresh_since(asked).await;
        match self.known.lock().key(id) {
            None if !attempt.succeeded => {
                let detail = format!("the keys of `{}` could not be fetched; try again shortly", self.issuer);
                Err(Problem::new(503, "issuer_unavailable", detail))
            }
            key => Ok(key),
        }
    }

    /// Requests that wait together share one fetch.
    async fn refresh_since(&self, asked: Instant) -> Attempt {
        let _turn = self.turn.lock().await;
        let last = self.known.lock().last;
        match last {
            Some(last) if last.started >= asked => return last,
            Some(last) => sleep_until(last.started + BETWEEN_FETCHES).await,
            None => {}
        }
        let started = Instant::now();
        let fetched = self.fetch().await;
        let attempt = Attempt { started, succeeded: fetched.is_ok() };
        let mut known = self.known.lock();
        known.last = Some(attempt);
        match fetched {
            Ok(set) => known.set = Some((Arc::new(set), started)),
            Err(error) => tracing::warn!(issuer = self.issuer, error = format!("{error:#}"), "no keys were fetched"),
        }
        attempt
    }

    async fn fetch(&self) -> anyhow::Result<JwkSet> {
        let address = format!("{}/.well-known/openid-configuration", self.issuer.trim_end_matches('/'));
        let discovery: Discovery = self.get(&address).await?;
        ensure!(discovery.issuer == self.issuer, "it calls itself `{}`", discovery.issuer);
        self.get(&discovery.jwks_uri).await
    }

    async fn get<T: DeserializeOwned>(&self, address: &str) -> anyhow::Result<T> {
        let response = self.http.get(secure(address)?).send().await?;
        ensure!(response.status().is_success(), "{address} answered {}", response.status());
        Ok(serde_json::from_slice(&response.bytes().await?)?)
    }
}
