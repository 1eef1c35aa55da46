//! How long requests to a cloud store are waited for.
//!
//! A store that answers "slow down" is alive, so its request is repeated for minutes. One that cannot be reached is
//! given up within seconds. No limit covers a whole transfer, which a slow link would always exceed: only silence is timed.

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use http_body_util::BodyExt;
use object_store::client::{
    HttpClient, HttpConnector, HttpError, HttpErrorKind, HttpRequest, HttpResponse, HttpResponseBody, HttpService,
    ReqwestConnector,
};
use object_store::{BackoffConfig, ClientConfigKey, ClientOptions, RetryConfig};
use parking_lot::Mutex;
use tokio::time::sleep;
use tower_http::timeout::TimeoutBody;

const SILENCE: Duration = Duration::from_secs(20);
/// Bytes a second. How far a request's body has got cannot be seen, so it is allowed the time that this link would take.
const SLOWEST_LINK: u64 = 64_000;
/// How long a store that cannot be reached is tried for.
const UNREACHABLE: Duration = Duration::from_secs(15);
const FIRST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(4);

/// For connections that fail, or break off in the middle of an answer.
pub fn retries(store_wait: Duration) -> RetryConfig {
    let backoff = BackoffConfig { init_backoff: Duration::from_millis(250), max_backoff: LONGEST_PAUSE, base: 3.0 };
    RetryConfig { backoff, max_retries: 5, retry_timeout: store_wait.max(UNREACHABLE) }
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
        Ok(HttpClient::new(Transport {
            client,
            store_wait: self.store_wait,
            sending: AtomicU64::new(0),
            outage: Mutex::default(),
        }))
    }
}

#[derive(Debug)]
struct Transport {
    client: HttpClient,
    store_wait: Duration,
    /// The bodies of all unanswered requests, which share the link.
    sending: AtomicU64,
    /// From the first to the last of the failures since the last answer. A request that joins an outage is given up
    /// with the others, or those who wait for one another would each sit through all of it.
    outage: Mutex<Option<Range<Instant>>>,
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

/// Of a kind that is not tried again.
fn last_failure(cause: impl Into<Box<dyn std::error::Error + Send + Sync>>) -> HttpError {
    HttpError::new_boxed(HttpErrorKind::Unknown, cause.into())
}

#[async_trait::async_trait]
impl HttpService for Transport {
    async fn call(&self, request: HttpRequest) -> Result<HttpResponse, HttpError> {
        let started = Instant::now();
        let mut pause = FIRST_PAUSE;
        loop {
            let asked = Instant::now();
            let cause = match self.attempt(request.clone()).await {
                Ok(Some(response)) if !matches!(response.status().as_u16(), 429 | 500 | 502..=504) => {
                    *self.outage.lock() = None;
                    return Ok(response);
                }
                Ok(Some(response)) => format!("it answered {}", response.status()),
                Ok(None) => "it was silent".into(),
                Err(error) if error.kind() == HttpErrorKind::Connect && self.note_failure(asked) > UNREACHABLE => {
                    return Err(last_failure(error));
                }
                Err(error) => return Err(error),
            };
            if self.note_failure(asked).max(started.elapsed()) >= self.store_wait {
                return Err(last_failure(format!("{cause}, and --store-wait has passed")));
            } else if pause == FIRST_PAUSE {
                tracing::warn!(cause, "waiting for the object store");
            }
            sleep(pause.mul_f64(rand::random_range(0.5..1.0))).await;
            pause = (2 * pause).min(LONGEST_PAUSE);
        }
    }
}

impl Transport {
    /// Says how long the outage has lasted. Of one in which nothing has been asked for a while, nothing is known.
    fn note_failure(&self, asked: Instant) -> Duration {
        let now = Instant::now();
        let mut outage = self.outage.lock();
        let start =
            outage.take().filter(|known| asked < known.end + 2 * LONGEST_PAUSE).map_or(now, |known| known.start);
        *outage = Some(start..now);
        now - start
    }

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
