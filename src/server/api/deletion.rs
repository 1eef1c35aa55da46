//! The routes that delete, that say what a deletion would do, and that undo one.

use axum::Json;
use axum::extract::State;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use serde::Deserialize;
use utoipa::IntoParams;

use super::App;
use super::extract::{JsonBody, Route};
use super::problem::Answer;
use super::query::{NoQuery, Query};
use crate::manifest::flag;
use crate::records::{Deletion, Retention, Scope, Version};

#[derive(Default, Deserialize, IntoParams)]
#[serde(default, deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct DeleteOptions {
    /// Say what would go and how many bytes that would free, and change nothing.
    #[serde(deserialize_with = "flag")]
    dry_run: bool,
}

/// Delete a version
///
/// A 409 while it is locked, an alias points to it or a job needs it. It can be restored for the grace period, and its
/// number is never used again.
#[utoipa::path(delete, path = "/v1/models/{model}/versions/{ref}", tag = "versions", params(DeleteOptions),
    responses((status = 204, description = "Deleted."), (status = 200, description = "A dry run.", body = Deletion)))]
pub async fn delete_version(
    State(app): State<App>,
    route: Route,
    Query(options): Query<DeleteOptions>,
) -> Answer<Response> {
    if options.dry_run {
        return Ok(Json(app.registry.models.preview_version_deletion(&route.at()?).await?).into_response());
    }
    app.registry.models.delete_version(&route.at()?, route.actor()).await?;
    Ok(StatusCode::NO_CONTENT.into_response())
}

/// Delete a model and all its versions
///
/// A 409 while it has aliases, locked versions or running jobs. It takes the admin scope.
#[utoipa::path(delete, path = "/v1/models/{model}", tag = "models", params(DeleteOptions),
    responses((status = 204, description = "Deleted."), (status = 200, description = "A dry run.", body = Deletion)))]
pub async fn delete_model(
    State(app): State<App>,
    route: Route,
    Query(options): Query<DeleteOptions>,
) -> Answer<Response> {
    route.caller.require(Scope::Admin)?;
    if options.dry_run {
        return Ok(Json(app.registry.models.preview_model_deletion(&route.model()?).await?).into_response());
    }
    app.registry.models.delete_model(&route.model()?, route.actor()).await?;
    Ok(StatusCode::NO_CONTENT.into_response())
}

/// Restore a deleted version
///
/// With its number, files, casts, tags and metrics, until a collection finds its grace period over.
#[utoipa::path(post, path = "/v1/models/{model}/versions/{ref}/restore", tag = "versions",
    params(("ref" = i64, Path, description = "The version's number.", example = 1)),
    responses((status = 200, description = "The version.", body = Version)))]
pub async fn restore_version(State(app): State<App>, route: Route, _: NoQuery) -> Answer<Json<Version>> {
    Ok(Json(app.registry.models.restore_version(&route.at()?, route.actor()).await?))
}

/// Preview a retention rule
///
/// What the next collection would delete if the model had this rule. It sets nothing, and takes the admin scope.
#[utoipa::path(post, path = "/v1/models/{model}/retention/preview", tag = "models",
    request_body(content = Retention, example = json!({"keep_last": 3, "keep_previous": 1})),
    responses((status = 200, description = "What would go.", body = Deletion)))]
pub async fn preview_retention(
    State(app): State<App>,
    route: Route,
    _: NoQuery,
    JsonBody(retention): JsonBody<Retention>,
) -> Answer<Json<Deletion>> {
    route.caller.require(Scope::Admin)?;
    Ok(Json(app.registry.maintain.preview_retention(&route.model()?, retention).await?))
}
