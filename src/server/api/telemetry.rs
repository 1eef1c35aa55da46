//! Request ids, the access log and Prometheus metrics. Only a route's template is logged, never a URL or a header,
//! because those can hold secrets.

use std::time::Duration;

use axum::Router;
use axum::extract::{MatchedPath, Request};
use axum::http::{HeaderValue, header};
use axum::middleware::{Next, from_fn, map_request};
use axum::response::Response;
use prometheus::core::Collector;
use prometheus::{HistogramOpts, HistogramVec, IntCounter, IntCounterVec, IntGauge, Opts, Registry, TextEncoder};
use tower_http::request_id::{MakeRequestId, PropagateRequestIdLayer, RequestId, SetRequestIdLayer};
use tower_http::set_header::SetResponseHeaderLayer;
use tower_http::trace::TraceLayer;
use tracing::Span;

use super::App;
use crate::memory::Memory;
use crate::records::{Totals, random_id};

const REQUEST_ID: &str = "x-request-id";
const BUCKETS: [f64; 7] = [0.005, 0.025, 0.1, 0.5, 2.5, 10.0, 60.0];
const METHODS: [&str; 7] = ["GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS"];

#[derive(Clone)]
pub struct Telemetry {
    requests: IntCounterVec,
    durations: HistogramVec,
    pub downloaded: IntCounter,
}

/// What a request is counted under. Clients cannot add to the values of `route` or `method`.
#[derive(Clone)]
struct Labels {
    route: String,
    method: &'static str,
    model: Option<String>,
}

pub fn observed(routes: Router<App>, telemetry: &Telemetry) -> Router<App> {
    let telemetry = telemetry.clone();
    let span = |request: &Request| {
        let id = request.headers().get(REQUEST_ID).and_then(|id| id.to_str().ok());
        tracing::info_span!("request", request_id = %id.unwrap_or_default())
    };
    let trace = TraceLayer::new_for_http()
        .make_span_with(span)
        .on_request(())
        .on_response(move |response: &Response, latency: Duration, _: &Span| telemetry.count(response, latency))
        .on_eos(())
        .on_failure(());
    routes
        .layer(from_fn(label))
        .layer(trace)
        .layer(SetResponseHeaderLayer::overriding(header::X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff")))
        .layer(PropagateRequestIdLayer::x_request_id())
        .layer(SetRequestIdLayer::x_request_id(RandomId))
        .layer(map_request(drop_unsafe_id))
}

#[derive(Clone)]
struct RandomId;

impl MakeRequestId for RandomId {
    fn make_request_id<B>(&mut self, _: &Request<B>) -> Option<RequestId> {
        random_id().parse().ok().map(RequestId::new)
    }
}

/// A client's id goes into the log, so it must be a short word.
async fn drop_unsafe_id(mut request: Request) -> Request {
    let is_word = |id: &HeaderValue| {
        (1..=64).contains(&id.len())
            && id.as_bytes().iter().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(byte))
    };
    if !request.headers().get(REQUEST_ID).is_some_and(is_word) {
        request.headers_mut().remove(REQUEST_ID);
    }
    request
}

async fn label(request: Request, next: Next) -> Response {
    let route = request.extensions().get::<MatchedPath>().map_or("unmatched", MatchedPath::as_str);
    let segments = route.split('/').zip(request.uri().path().split('/'));
    let name =
        Vec::from_iter(segments.filter(|(name, _)| matches!(*name, "{owner}" | "{model}")).map(|(_, part)| part));
    let labels = Labels {
        model: (!name.is_empty()).then(|| name.join("/").replace("%2F", "/")),
        method: METHODS.into_iter().find(|known| *known == request.method()).unwrap_or("OTHER"),
        route: route.into(),
    };
    let mut response = next.run(request).await;
    response.extensions_mut().insert(labels);
    response
}

impl Telemetry {
    pub fn new() -> prometheus::Result<Self> {
        let labels = ["route", "method", "status"];
        let durations = HistogramOpts::new("http_request_duration_seconds", "Time to the head of the response.");
        Ok(Self {
            requests: IntCounterVec::new(Opts::new("http_requests_total", "Requests answered."), &labels)?,
            durations: HistogramVec::new(durations.buckets(BUCKETS.into()), &labels)?,
            downloaded: IntCounter::new("downloaded_bytes_total", "Bytes of downloads sent.")?,
        })
    }

    fn count(&self, response: &Response, latency: Duration) {
        let Some(Labels { route, method, model }) = response.extensions().get() else { return };
        let status = response.status();
        let seconds = latency.as_secs_f64();
        if status.as_u16() >= 400 || !matches!(route.as_str(), "/healthz" | "/readyz" | "/metrics") {
            tracing::info!(method, route, model, status = status.as_u16(), ms = (seconds * 1e4).round() / 10.0);
        }
        let values = [route.as_str(), method, status.as_str()];
        self.requests.with_label_values(&values).inc();
        self.durations.with_label_values(&values).observe(seconds);
    }

    /// The registry's gauges are left out when the database does not answer.
    pub fn render(
        &self,
        totals: Option<Totals>,
        (uploads, spool): (usize, u64),
        memory: &Memory,
    ) -> prometheus::Result<String> {
        let mut gauges = vec![
            ("uploads_in_progress", "Uploads being received or stored.", uploads as i64),
            ("spool_bytes", "Spool space that uploads have reserved.", spool as i64),
            ("memory_bytes", "What buffers and caches take of --memory.", memory.used() as i64),
            (
                "memory_wait_seconds",
                "How long the oldest work that lacks memory has waited.",
                memory.longest_wait() as i64,
            ),
            ("database_up", "Whether the database answered.", totals.is_some().into()),
        ];
        if let Some(totals) = totals {
            gauges.extend([
                ("versions", "Versions of all models.", totals.versions),
                ("logical_bytes", "The size of all versions as uploaded.", totals.logical_bytes),
                ("stored_bytes", "The size of all packs.", totals.stored_bytes),
                ("trash_bytes", "Collected packs that are not yet deleted.", totals.trash_bytes),
                ("damaged_chunks", "Chunks known to be damaged.", totals.damaged_chunks),
                ("active_jobs", "Jobs that are queued or running.", totals.active_jobs),
                ("unrecorded", "Changes, manifests and indexes that the bucket still lacks.", totals.unrecorded),
                ("database_behind", "Whether the database is older than the bucket.", totals.database_behind.into()),
            ]);
        }
        let mut metrics: Vec<Box<dyn Collector>> =
            vec![Box::new(self.requests.clone()), Box::new(self.durations.clone()), Box::new(self.downloaded.clone())];
        for (name, help, value) in gauges {
            let gauge = IntGauge::new(name, help)?;
            gauge.set(value);
            metrics.push(Box::new(gauge));
        }
        let registry = Registry::new_custom(Some("statehouse".into()), None)?;
        metrics.into_iter().try_for_each(|metric| registry.register(metric))?;
        TextEncoder::new().encode_to_string(&registry.gather())
    }
}
