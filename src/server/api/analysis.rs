//! The routes of diffs and metrics.

use axum::Json;
use axum::body::{Body, HttpBody};
use axum::extract::State;
use axum::http::{HeaderMap, header};
use axum::response::{IntoResponse, Response};
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use super::App;
use super::body::small_body;
use super::extract::Route;
use super::paging::Paging;
use super::paging::{Page, Window};
use super::problem::{Answer, Problem};
use super::publish::{Bytes, idempotency_key};
use super::query::RawQuery;
use super::query::{NoQuery, Query};
use crate::analysis::Style;
use crate::analysis::diff::{self, Diff, Order, Scope};
use crate::analysis::metrics::{self, ModelMetrics, VersionMetrics};
use crate::manifest::NameFilter;
use crate::records::{Label, Record, VersionRef};
use crate::registry::Imported;

const MAX_LOG: u64 = 64 << 20;

#[derive(Clone, Copy, Serialize, Deserialize, ToSchema, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum DiffFormat {
    Json,
    Text,
    Markdown,
}

#[derive(Serialize, Deserialize, IntoParams, clap::Args)]
#[into_params(parameter_in = Query)]
pub struct DiffQuery {
    /// The earlier version, as `model@ref`.
    #[param(value_type = String, example = "resnet@1")]
    pub from: VersionRef,
    /// The later version, as `model@ref`.
    #[param(value_type = String, example = "resnet@latest")]
    pub to: VersionRef,
    /// `json`, `text` for a terminal, or `markdown` for a pull request.
    #[arg(long, env = "STATEHOUSE_FORMAT")]
    #[param(inline)]
    pub format: Option<DiffFormat>,
    #[command(flatten)]
    #[serde(flatten)]
    #[param(ignore, value_type = ())]
    names: NameFilter,
    /// Count a tensor as unchanged if no value moved by more than this.
    #[arg(long, env = "STATEHOUSE_TOLERANCE")]
    #[param(minimum = 0)]
    tolerance: Option<f64>,
    /// The measure to sort by, largest first; `relative_l2` by default.
    #[arg(long, env = "STATEHOUSE_SORT")]
    #[param(inline)]
    sort: Option<Order>,
    /// Roll modules up to this many leading segments of their names.
    #[arg(long, env = "STATEHOUSE_DEPTH")]
    depth: Option<u8>,
    /// The most tensors to list: by default 1,000 in JSON, and 30 otherwise.
    #[arg(long, env = "STATEHOUSE_LIMIT")]
    #[param(minimum = 1, maximum = 10000)]
    limit: Option<u64>,
    /// The `next` of the page before.
    #[arg(long, env = "STATEHOUSE_CURSOR")]
    cursor: Option<String>,
}

fn styled<T: Serialize>(value: T, style: Option<Style>, render: fn(&T, Style) -> String) -> Response {
    let content_type = match style {
        None => return Json(value).into_response(),
        Some(Style::Text) => "text/plain; charset=utf-8",
        Some(Style::Markdown) => "text/markdown; charset=utf-8",
        Some(Style::Csv) => "text/csv; charset=utf-8",
    };
    ([(header::CONTENT_TYPE, content_type)], style.map(|style| render(&value, style)).unwrap_or_default())
        .into_response()
}

/// Compare two versions
///
/// Across models, formats and dtypes, in f64. Equal chunks are never read, and the result is cached.
#[utoipa::path(get, path = "/v1/diff", tag = "analysis", params(DiffQuery, NameFilter), responses(
    (status = 200, description = "The differences.", content((Diff = "application/json"), (String = "text/plain"), (String = "text/markdown")))))]
pub async fn diff(State(app): State<App>, route: Route, mut query: RawQuery) -> Answer<Response> {
    let NameFilter { include, exclude } = query.group()?;
    let DiffQuery { from, to, format, tolerance, sort, depth, limit, cursor, .. } = query.last_group()?;
    [&from, &to].into_iter().try_for_each(|at| route.caller.reach(&at.model))?;
    if tolerance.is_some_and(|tolerance| tolerance.is_nan() || tolerance < 0.0) {
        return Err(Problem::invalid("parameter `tolerance` must be zero or more"));
    }
    let style = match format {
        None | Some(DiffFormat::Json) => None,
        Some(DiffFormat::Text) => Some(Style::Text),
        Some(DiffFormat::Markdown) => Some(Style::Markdown),
    };
    let window = Window::new(limit, cursor, if style.is_some() { 30 } else { 1000 })?;
    let scope = Scope { include, exclude, tolerance, order: sort.unwrap_or_default(), depth: depth.map(usize::from) };
    let from = app.registry.models.version(&from).await?;
    let to = app.registry.models.version(&to).await?;
    let diff = app.registry.export.diff(&from, &to, scope).await?;
    let Page { items: tensors, next, .. } = window.counted(diff.tensors.into_iter().skip(window.skip()));
    Ok(styled(Diff { tensors, next, ..diff }, style, diff::text::diff))
}

/// Add metric records, or a training log
///
/// Records as a JSON array, JSON Lines or a page that `GET` gave; or a log as it is: CSV with a column per metric, `trainer_state.json`, or
/// Chainer's `log`. Send a file with `curl --data-binary @FILE` or `curl -T FILE`. A record for the same name, step and
/// rank replaces the first; one without a step is appended. A failed import stores nothing.
#[utoipa::path(method(post, put), path = "/v1/models/{model}/versions/{ref}/metrics", tag = "analysis",
    params(("Idempotency-Key" = Option<String>, Header, description = "Repeating a key within a day adds nothing.")),
    request_body(content((Bytes = "application/octet-stream"), (Vec<Record> = "application/json"), (String = "text/csv", example = "step,loss\n1,0.9\n2,0.7\n"))),
    responses((status = 200, description = "What was stored.", body = Imported)))]
pub async fn import_metrics(
    State(app): State<App>,
    route: Route,
    _: NoQuery,
    headers: HeaderMap,
    body: Body,
) -> Answer<Json<Imported>> {
    if headers.get(header::CONTENT_TYPE).is_some_and(|kind| kind.as_bytes().starts_with(b"multipart/")) {
        return Err(Problem::new(
            415,
            "unsupported_media_type",
            "send the log as the body itself, with `curl --data-binary @FILE`",
        ));
    }
    let at = route.at()?;
    let key = idempotency_key(&headers)?;
    // A large log is held in memory, so it counts as an upload.
    let _slot = body.size_hint().upper().is_none_or(|len| len > 1 << 20).then(|| app.spool.slot()).transpose()?;
    Ok(Json(app.registry.models.import_metrics(&at, small_body(body, &app, MAX_LOG).await?, key).await?))
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct RecordListing {
    /// Only this metric.
    #[param(value_type = Option<String>)]
    name: Option<Label>,
}

/// List a version's metric records
#[utoipa::path(get, path = "/v1/models/{model}/versions/{ref}/metrics", tag = "analysis", params(RecordListing, Paging),
    responses((status = 200, description = "A page of records, in the order in which they came.", body = Page<Record>)))]
pub async fn list_metrics(State(app): State<App>, route: Route, mut query: RawQuery) -> Answer<Json<Page<Record>>> {
    let window = query.group::<Paging>()?.window(1000)?;
    let listing: RecordListing = query.last_group()?;
    let version = app.registry.models.version(&route.at()?).await?;
    let after = window.cursor.unwrap_or(0);
    let records = app.registry.models.records(&version, listing.name.as_ref(), after, window.limit + 1).await?;
    let Page { items, next, warnings } = window.keyed(records, |logged| logged.id);
    Ok(Json(Page { items: items.into_iter().map(|logged| logged.record).collect(), next, warnings }))
}

#[derive(Clone, Copy, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
enum SummaryFormat {
    Json,
    Text,
    Csv,
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct SummaryQuery {
    #[param(inline)]
    format: Option<SummaryFormat>,
    /// Only this metric.
    #[param(value_type = Option<String>)]
    name: Option<Label>,
}

impl SummaryQuery {
    fn style(&self) -> Option<Style> {
        match self.format? {
            SummaryFormat::Json => None,
            SummaryFormat::Text => Some(Style::Text),
            SummaryFormat::Csv => Some(Style::Csv),
        }
    }
}

/// Summarize a version's metrics, and the health of its weights
#[utoipa::path(get, path = "/v1/models/{model}/versions/{ref}/metrics/summary", tag = "analysis", params(SummaryQuery), responses(
    (status = 200, description = "The summary.", content((VersionMetrics = "application/json"), (String = "text/plain"), (String = "text/csv")))))]
pub async fn version_summary(
    State(app): State<App>,
    route: Route,
    Query(query): Query<SummaryQuery>,
) -> Answer<Response> {
    let version = app.registry.models.version(&route.at()?).await?;
    let summary = app.registry.models.version_metrics(&version, query.name.as_ref()).await?;
    Ok(styled(summary, query.style(), metrics::text::version_metrics))
}

/// Find a model's best and latest version by each metric
#[utoipa::path(get, path = "/v1/models/{model}/metrics/summary", tag = "analysis", params(SummaryQuery), responses(
    (status = 200, description = "The summary.", content((ModelMetrics = "application/json"), (String = "text/plain"), (String = "text/csv")))))]
pub async fn model_summary(
    State(app): State<App>,
    route: Route,
    Query(query): Query<SummaryQuery>,
) -> Answer<Response> {
    Ok(styled(
        app.registry.models.model_metrics(&route.model()?, query.name.as_ref()).await?,
        query.style(),
        metrics::text::model_metrics,
    ))
}
