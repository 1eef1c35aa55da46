//! How long requests to a cloud store are waited for.
//!
//! A store that answers "slow down" is alive, so its request is repeated for minutes. One that cannot be reached is
//! given up within seconds. No limit covers a whole transfer, which a slow link would always exceed: only silence is timed.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use http_body_util::BodyExt;
use object_store::client::{
    HttpClient, HttpConnector, HttpError, HttpErrorKind, HttpRequest, HttpResponse, HttpResponseBody, HttpService,
    ReqwestConnector,
};
use object_store::{BackoffConfig, ClientConfigKey, ClientOptions, RetryConfig};
use tokio::time::sleep;
use tower_http::timeout::TimeoutBody;

const SILENCE: Duration = Duration::from_secs(20);
/// Bytes a second. How far a request's body has got cannot be seen, so it is allowed the time that this link would take.
const SLOWEST_LINK: u64 = 64_000;
const FIRST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(4);

/// For connections that fail, or break off in the middle of an answer. A long answer may break off late.
pub fn retries() -> RetryConfig {
    let backoff = BackoffConfig { init_backoff: Duration::from_millis(250), max_backoff: LONGEST_PAUSE, base: 3.0 };
    RetryConfig { backoff, max_retries: 5, retry_timeout: Duration::from_secs(600) }
}

#[derive(Debug)]
pub struct Connector {
    /// How long a request is repeated while the store is busy.
    pub store_wait: Duration,
}

impl HttpConnector for Connector {
    fn connect(&self, options: &ClientOptions) -> object_store::Result<HttpClient> {
        let limit = |options: &ClientOptions| options.get_config_value(&ClientConfigKey::Timeout);
        let is_stated = limit(options) != limit(&ClientOptions::default());
        let options = if is_stated { options.clone() } else { options.clone().with_timeout_disabled() };
        let client = ReqwestConnector::default().connect(&options)?;
        Ok(HttpClient::new(Transport { client, store_wait: self.store_wait, sending: AtomicU64::new(0) }))
    }
}

#[derive(Debug)]
struct Transport {
    client: HttpClient,
    store_wait: Duration,
    /// The bodies of all unanswered requests, which share the link.
    sending: AtomicU64,
}

struct Sending<'a> {
    total: &'a AtomicU64,
    bytes: u64,
}

impl Drop for Sending<'_> {
    fn drop(&mut self) {
        self.total.fetch_sub(self.bytes, Relaxed);
    }
}

fn failure(kind: HttpErrorKind, message: String) -> HttpError {
    HttpError::new_boxed(kind, message.into())
}

#[async_trait::async_trait]
impl HttpService for Transport {
    async fn call(&self, request: HttpRequest) -> Result<HttpResponse, HttpError> {
        let started = Instant::now();
        let mut pause = FIRST_PAUSE;
        loop {
            let cause = match self.attempt(request.clone()).await? {
                Some(response) if !matches!(response.status().as_u16(), 429 | 500 | 502..=504) => return Ok(response),
                Some(response) => format!("it answered {}", response.status()),
                None => "it was silent".into(),
            };
            if started.elapsed() >= self.store_wait {
                // Of a kind that is not tried again.
                return Err(failure(HttpErrorKind::Unknown, format!("{cause}, and --store-wait has passed")));
            } else if pause == FIRST_PAUSE {
                tracing::warn!(cause, "waiting for the object store");
            }
            sleep(pause.mul_f64(rand::random_range(0.5..1.0))).await;
            pause = (2 * pause).min(LONGEST_PAUSE);
        }
    }
}

impl Transport {
    /// Nothing, if the store stays silent. Every request of ours may safely be sent twice.
    async fn attempt(&self, request: HttpRequest) -> Result<Option<HttpResponse>, HttpError> {
        let bytes = request.body().content_length() as u64;
        self.sending.fetch_add(bytes, Relaxed);
        let _sending = Sending { total: &self.sending, bytes };
        let silence = async {
            let mut unsent = bytes as f64;
            while unsent > 0.0 {
                sleep(Duration::from_secs(1)).await;
                unsent -= SLOWEST_LINK as f64 * bytes as f64 / self.sending.load(Relaxed) as f64;
            }
            sleep(SILENCE).await;
        };
        let timed = |body| {
            let broken = |error| HttpError::new_boxed(HttpErrorKind::Interrupted, error);
            HttpResponseBody::new(TimeoutBody::new(SILENCE, body).map_err(broken))
        };
        tokio::select! {
            response = self.client.execute(request) => Ok(Some(response?.map(timed))),
            () = silence => Ok(None),
        }
    }
}
