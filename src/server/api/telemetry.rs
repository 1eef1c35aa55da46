//! Request ids, the access log and Prometheus metrics. Only a route's template is logged, never a URL or a header,
//! because those can hold secrets.

use std::collections::BTreeMap;
use std::fmt::Write;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Instant;

use axum::extract::{MatchedPath, Request, State};
use axum::http::{HeaderValue, header};
use axum::middleware::Next;
use axum::response::Response;
use parking_lot::Mutex;
use tracing::Instrument;

use super::App;
use crate::records::{Totals, random_id};

const BUCKETS: [f64; 8] = [0.005, 0.025, 0.1, 0.5, 2.5, 10.0, 60.0, f64::INFINITY];
const METHODS: [&str; 7] = ["GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS"];

type Labels = (String, &'static str, u16);

#[derive(Default)]
pub struct Telemetry {
    /// By route, method and status: how many requests fell within each bucket, and their seconds.
    requests: Mutex<BTreeMap<Labels, ([u64; 8], f64)>>,
    downloaded: AtomicU64,
}

pub async fn observe(State(app): State<App>, request: Request, next: Next) -> Response {
    let is_tame = |id: &&str| {
        (1..=64).contains(&id.len()) && id.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte))
    };
    let id = request
        .headers()
        .get("x-request-id")
        .and_then(|id| id.to_str().ok())
        .filter(is_tame)
        .map_or_else(random_id, String::from);
    let route = request.extensions().get::<MatchedPath>().map_or("unmatched", MatchedPath::as_str).to_owned();
    let method = METHODS.into_iter().find(|known| *known == request.method()).unwrap_or("OTHER");
    let model = route
        .split('/')
        .zip(request.uri().path().split('/'))
        .find(|(name, _)| *name == "{model}")
        .map(|(_, model)| model.to_owned());
    let (span, started) = (tracing::info_span!("request", request_id = %id), Instant::now());
    let mut response = next.run(request).instrument(span.clone()).await;
    let (status, seconds) = (response.status().as_u16(), started.elapsed().as_secs_f64());
    if status >= 400 || !matches!(route.as_str(), "/healthz" | "/readyz" | "/metrics") {
        span.in_scope(|| tracing::info!(method, route, model, status, ms = (seconds * 1e4).round() / 10.0));
    }
    let mut requests = app.telemetry.requests.lock();
    let (counts, total) = requests.entry((route, method, status)).or_default();
    counts.iter_mut().zip(BUCKETS).for_each(|(count, limit)| *count += u64::from(seconds <= limit));
    *total += seconds;
    response
        .headers_mut()
        .extend(HeaderValue::try_from(id).ok().map(|id| (header::HeaderName::from_static("x-request-id"), id)));
    response.headers_mut().insert(header::X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
    response
}

impl Telemetry {
    pub fn count_download(&self, bytes: usize) {
        self.downloaded.fetch_add(bytes as u64, Relaxed);
    }

    pub fn render(&self, totals: Option<Totals>, (uploads, spool): (usize, u64)) -> String {
        let mut text = String::new();
        let mut family = |name: &str, kind: &str, help: &str, samples: Vec<(String, f64)>| {
            writeln!(text, "# HELP statehouse_{name} {help}\n# TYPE statehouse_{name} {kind}").ok();
            text.extend(samples.iter().map(|(suffix, value)| format!("statehouse_{name}{suffix} {value}\n")));
        };
        let (mut counts, mut durations) = (Vec::new(), Vec::new());
        for ((route, method, status), (buckets, seconds)) in self.requests.lock().iter() {
            let (labels, count) =
                (format!("route=\"{route}\",method=\"{method}\",status=\"{status}\""), buckets[7] as f64);
            let bucket = |(limit, count): (&f64, &u64)| {
                (format!("_bucket{{{labels},le=\"{}\"}}", limit.to_string().replace("inf", "+Inf")), *count as f64)
            };
            durations.extend(BUCKETS.iter().zip(buckets).map(bucket));
            durations.extend([(format!("_sum{{{labels}}}"), *seconds), (format!("_count{{{labels}}}"), count)]);
            counts.push((format!("{{{labels}}}"), count));
        }
        family("http_requests_total", "counter", "Requests answered.", counts);
        family("http_request_duration_seconds", "histogram", "Time to the head of the response.", durations);
        let mut single =
            |name: &str, kind: &str, help: &str, value: f64| family(name, kind, help, vec![(String::new(), value)]);
        single("downloaded_bytes_total", "counter", "Bytes of downloads sent.", self.downloaded.load(Relaxed) as f64);
        single("uploads_in_progress", "gauge", "Uploads being received or stored.", uploads as f64);
        single("spool_bytes", "gauge", "Spool space that uploads have reserved.", spool as f64);
        single("database_up", "gauge", "Whether the database answered.", totals.is_some().into());
        if let Some(totals) = totals {
            single("versions", "gauge", "Versions of all models.", totals.versions as f64);
            single("logical_bytes", "gauge", "The size of all versions as uploaded.", totals.logical_bytes as f64);
            single("stored_bytes", "gauge", "The size of all packs.", totals.stored_bytes as f64);
            single("trash_bytes", "gauge", "Collected packs that are not yet deleted.", totals.trash_bytes as f64);
            single("damaged_chunks", "gauge", "Chunks known to be damaged.", totals.damaged_chunks as f64);
            single("active_jobs", "gauge", "Cast jobs that are queued or running.", totals.active_jobs as f64);
        }
        text
    }
}
