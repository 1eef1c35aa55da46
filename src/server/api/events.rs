//! The routes of the feed and of webhooks.

use std::time::Duration;

use axum::Json;
use axum::extract::State;
use axum::http::StatusCode;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use super::App;
use super::extract::{JsonBody, Route};
use super::paging::{Page, Paging};
use super::problem::{Answer, Problem};
use super::query::{NoQuery, Query, RawQuery};
use crate::records::{Event, EventType, ModelName, Subscription, Webhook};
use crate::registry::Interest;

const MAX_WAIT: Duration = Duration::from_secs(300);

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct FeedQuery {
    /// The `id` of the last event that you have, an answer's `last`, or `now`. Default: from the start.
    after: Option<String>,
    /// How long to wait if there is no event yet, such as `30s`; `5m` at most.
    wait: Option<String>,
    /// Only this model's. It need not exist yet.
    #[param(value_type = Option<String>)]
    model: Option<ModelName>,
    /// Only those of this type. Repeats.
    #[serde(default, rename = "type")]
    #[param(inline)]
    types: Vec<EventType>,
}

#[derive(Serialize, ToSchema)]
pub struct Feed {
    items: Vec<Event>,
    /// The `after` of the next request, even if this one found nothing.
    last: i64,
    /// The same, but null unless more events are there already.
    next: Option<String>,
}

fn wait_of(text: Option<&str>) -> Answer<Duration> {
    let parse = |text: &str| text.parse().map(Duration::from_secs).or_else(|_| humantime::parse_duration(text)).ok();
    let wait = text.map_or(Some(Duration::ZERO), parse).filter(|wait| *wait <= MAX_WAIT);
    wait.ok_or_else(|| Problem::invalid("parameter `wait` must be a duration such as `30s`, of up to `5m`"))
}

/// List events, oldest first, or wait for one
///
/// An event is committed with its change, and none ever appears before one that has been listed. A token gets those of
/// the models that it reaches.
#[utoipa::path(get, path = "/v1/events", tag = "events", params(FeedQuery, Paging),
    responses((status = 200, description = "The events; none, if the wait ended first.", body = Feed)))]
pub async fn list_events(State(app): State<App>, route: Route, mut query: RawQuery) -> Answer<Json<Feed>> {
    let events = &app.registry.events;
    let window = query.group::<Paging>()?.window(100)?;
    let FeedQuery { after, wait, model, types } = query.last_group()?;
    let wait = wait_of(wait.as_deref())?;
    model.iter().try_for_each(|model| route.caller.reach(model))?;
    let invalid = |_| Problem::invalid("parameter `after` must be the `id` of an event, or `now`");
    let after = match (window.cursor, after.as_deref()) {
        (Some(cursor), _) => cursor,
        (None, Some("now")) => events.end().await?,
        (None, after) => after.map_or(Ok(0), str::parse).map_err(invalid)?,
    };
    let interest = Interest { model, reach: route.caller.models.clone(), types };
    let give_up = app.draining.run_until_cancelled(tokio::time::sleep(wait));
    let stretch = events.wait(&interest, after, window.limit, give_up).await?;
    if app.admission.auth && !wait.is_zero() {
        // The token may have been revoked meanwhile.
        app.registry.access.caller(route.caller.id).await?;
    }
    Ok(Json(Feed {
        items: stretch.events,
        last: stretch.last,
        next: stretch.has_more.then(|| stretch.last.to_string()),
    }))
}

#[derive(Serialize, ToSchema)]
pub struct CreatedWebhook {
    /// The key of its signatures. It cannot be shown again.
    #[schema(example = "whsec_…")]
    secret: String,
    #[serde(flatten)]
    webhook: Webhook,
}

/// Create a webhook
///
/// It gets the events from now on: in order, at least once each, and signed as the Standard Webhooks specification
/// says. This and the routes below take an admin token that reaches every model.
#[utoipa::path(post, path = "/v1/webhooks", tag = "events", request_body = Subscription,
    responses((status = 201, description = "The webhook.", body = CreatedWebhook)))]
pub async fn create_webhook(
    State(app): State<App>,
    route: Route,
    _: NoQuery,
    JsonBody(subscription): JsonBody<Subscription>,
) -> Answer<(StatusCode, Json<CreatedWebhook>)> {
    route.caller.require_operator()?;
    app.webhooks.check(&subscription.url).await.map_err(Problem::invalid)?;
    let (webhook, secret) = app.registry.events.create_webhook(subscription, route.actor()).await?;
    Ok((StatusCode::CREATED, Json(CreatedWebhook { secret, webhook })))
}

/// List webhooks, each with its last result
#[utoipa::path(get, path = "/v1/webhooks", tag = "events", params(Paging),
    responses((status = 200, description = "A page of webhooks.", body = Page<Webhook>)))]
pub async fn list_webhooks(
    State(app): State<App>,
    route: Route,
    Query(paging): Query<Paging>,
) -> Answer<Json<Page<Webhook>>> {
    route.caller.require_operator()?;
    let window = paging.window(100)?;
    Ok(Json(window.counted(app.registry.events.webhooks().await?.into_iter().skip(window.skip()))))
}

/// Get a webhook, with its last result
#[utoipa::path(get, path = "/v1/webhooks/{id}", tag = "events", responses((status = 200, description = "The webhook.", body = Webhook)))]
pub async fn get_webhook(State(app): State<App>, route: Route, _: NoQuery) -> Answer<Json<Webhook>> {
    route.caller.require_operator()?;
    Ok(Json(app.registry.events.webhook(route.get("id")?).await?))
}

/// Try a failing or stopped webhook again now
#[utoipa::path(post, path = "/v1/webhooks/{id}/retry", tag = "events",
    responses((status = 202, description = "The webhook, before that attempt.", body = Webhook)))]
pub async fn retry_webhook(State(app): State<App>, route: Route, _: NoQuery) -> Answer<(StatusCode, Json<Webhook>)> {
    route.caller.require_operator()?;
    Ok((StatusCode::ACCEPTED, Json(app.registry.events.retry_webhook(route.get("id")?).await?)))
}

/// Delete a webhook
#[utoipa::path(delete, path = "/v1/webhooks/{id}", tag = "events", responses((status = 204, description = "Deleted.")))]
pub async fn delete_webhook(State(app): State<App>, route: Route, _: NoQuery) -> Answer<StatusCode> {
    route.caller.require_operator()?;
    app.registry.events.delete_webhook(route.get("id")?, route.actor()).await?;
    Ok(StatusCode::NO_CONTENT)
}
