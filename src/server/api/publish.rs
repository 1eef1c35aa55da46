//! The publish routes.

use axum::Json;
use axum::body::Body;
use axum::extract::State;
use axum::http::{HeaderMap, StatusCode, header};
use axum::response::{AppendHeaders, IntoResponse, Response};
use tracing::Instrument;
use utoipa::{IntoParams, ToSchema};

use super::App;
use super::extract::Route;
use super::problem::{Answer, Problem};
use super::query::RawQuery;
use super::receive::receive;
use super::transfers::{keeper_for, stated_size};
use crate::manifest::{Casting, Reading};
use crate::records::Version;
use crate::registry::{Draft, Labels, Options, Publish, Published, Stopwatch};
use crate::tensor::Real;

#[derive(ToSchema)]
#[expect(dead_code, reason = "it only describes the body")]
pub struct Files {
    /// The checkpoint, with any shards and side files. Choose them all at once.
    #[schema(inline)]
    file: Vec<Bytes>,
}

#[derive(ToSchema)]
#[schema(value_type = String, format = Binary)]
#[expect(dead_code, reason = "it only describes a body")]
pub struct Bytes(Vec<u8>);

#[derive(IntoParams)]
#[into_params(parameter_in = Query)]
#[expect(dead_code, reason = "it only describes parameters")]
pub struct Extras {
    /// Any number of `tag.NAME` and `metric.NAME` parameters, such as `{"tag.team": "vision", "metric.top1": "0.76"}`.
    #[param(style = Form, explode, example = json!({}))]
    labels: Option<std::collections::BTreeMap<String, String>>,
}

/// Publish a checkpoint
///
/// Send one file with `curl -T epoch_12.pt URL`, or several with `curl -F file=@A -F file=@B URL`: shards with their
/// index, a TensorFlow index with its data, and side files such as `config.json`. The format comes from the content,
/// and no pickle is run. The first publish creates the model. A refused one leaves nothing behind.
#[utoipa::path(method(post, put), path = "/v1/models/{model}/versions", tag = "versions",
    params(Options, Casting, Reading, Extras,
        ("Idempotency-Key" = Option<String>, Header, description = "Repeating a key within a day replays its first answer."),
        ("Content-Digest" = Option<String>, Header, description = "`sha-256=:BASE64:` of the body.")),
    request_body(content((Files = "multipart/form-data"), (Bytes = "application/octet-stream"),
        (Bytes = "application/vnd.statehouse.packets.v1"))),
    responses(
        (status = 201, description = "A new version. `Server-Timing` gives the time of each stage.", body = Version),
        (status = 200, description = "The newest version already had these bytes, or this was a dry run.", body = Version),
        (status = 202, description = "Stored; `job` is its cast.", body = Version)))]
pub async fn publish(
    State(app): State<App>,
    route: Route,
    query: RawQuery,
    headers: HeaderMap,
    body: Body,
) -> Answer<Response> {
    let publish = requested(&route, query, &headers)?;
    let spooling = app.spool.admit(stated_size(&headers, &body)?)?;
    let tasks = app.tasks.clone();
    // In a task of its own: if the client goes, a whole upload is seen through and part of one is cleared away.
    let work = async move {
        let mut stopwatch = Stopwatch::default();
        let mut draft = Draft::new(&app.registry.ingest, &publish, spooling);
        let keeper = keeper_for(&app, &route, &headers, publish.options.dry_run);
        let outcome = match receive(&app, &route, &headers, body, keeper.as_ref(), &mut draft).await {
            Ok(()) => {
                stopwatch.lap("receive");
                app.registry.ingest.publish(draft, &mut stopwatch).await.map_err(Problem::from)
            }
            Err(problem) => {
                draft.abandon().await;
                Err(problem)
            }
        };
        if let Some(keeper) = keeper {
            keeper.finish(outcome.is_ok()).await;
        }
        outcome.map(|published| (published, stopwatch))
    };
    let (published, stopwatch) = tasks.spawn(work.in_current_span()).await.map_err(std::io::Error::other)??;
    Ok(answer(published, &stopwatch))
}

/// What a request asks of a publish, checked as far as it can be without the files.
pub fn requested(route: &Route, mut query: RawQuery, headers: &HeaderMap) -> Answer<Publish> {
    let labels = labels(&mut query)?;
    let options = Options { casting: query.group()?, reading: query.group()?, ..query.last_group()? };
    publish_of(route, options, labels, headers)
}

pub fn labels(query: &mut RawQuery) -> Answer<Labels> {
    let tags = query.take("tag")?.into_iter().collect();
    let metrics = query.take("metric")?.into_iter().map(|(name, value)| (name, Real(value))).collect();
    Ok(Labels { tags, metrics })
}

pub fn publish_of(route: &Route, options: Options, labels: Labels, headers: &HeaderMap) -> Answer<Publish> {
    let publish = Publish::new(route.model()?, options, labels, route.caller.clone());
    let publish = Publish { idempotency_key: idempotency_key(headers)?, ..publish };
    publish.options.check()?;
    publish.options.parent.iter().try_for_each(|parent| route.caller.reach(&parent.model))?;
    Ok(publish)
}

pub fn answer(Published { version, created }: Published, stopwatch: &Stopwatch) -> Response {
    let (status, location) = match &version.job {
        Some(job) => (StatusCode::ACCEPTED, format!("/v1/jobs/{}", job.id)),
        None => (
            if created { StatusCode::CREATED } else { StatusCode::OK },
            format!("/v1/models/{}/versions/{}", version.model.segment(), version.version),
        ),
    };
    let timing: Vec<String> = stopwatch.laps.iter().map(|(stage, ms)| format!("{stage};dur={ms:.1}")).collect();
    let location = AppendHeaders((version.version > 0).then_some((header::LOCATION, location)));
    (status, location, [("server-timing", timing.join(", "))], Json(version)).into_response()
}

/// Publish one file under a name
///
/// The same, with the last segment as the file's name. `curl -T` adds it to a URL that ends in a slash.
#[utoipa::path(method(post, put), path = "/v1/models/{model}/versions/{ref}", tag = "versions",
    params(("ref" = String, Path, description = "The file's name."), Options, Casting, Reading, Extras),
    request_body(content = Bytes, content_type = "application/octet-stream"),
    responses(
        (status = 201, description = "A new version.", body = Version),
        (status = 200, description = "The newest version already had these bytes, or this was a dry run.", body = Version),
        (status = 202, description = "Stored; `job` is its cast.", body = Version)))]
pub async fn publish_named(
    app: State<App>,
    route: Route,
    query: RawQuery,
    headers: HeaderMap,
    body: Body,
) -> Answer<Response> {
    publish(app, route, query, headers, body).await
}

pub fn idempotency_key(headers: &HeaderMap) -> Answer<Option<String>> {
    let check = |value: &axum::http::HeaderValue| {
        value.to_str().ok().filter(|key| (1..=256).contains(&key.len())).map(String::from)
    };
    let invalid = || Problem::invalid("`Idempotency-Key` must be 1 to 256 ASCII characters");
    headers.get("idempotency-key").map(|value| check(value).ok_or_else(invalid)).transpose()
}
