//! The routes of aliases and their gates.

use axum::Json;
use axum::extract::State;
use axum::http::StatusCode;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use super::App;
use super::extract::{JsonBody, Route};
use super::paging::{Page, Paging};
use super::problem::Answer;
use super::query::{NoQuery, Query, RawQuery};
use crate::records::{AliasMove, Cause, Gate, Reference, Scope, Verdict, VersionRef, Warning};
use crate::registry::{Alias, AliasRequest, Error, LookupError};

/// List a model's aliases
#[utoipa::path(get, path = "/v1/models/{model}/aliases", tag = "aliases", params(Paging),
    responses((status = 200, description = "A page of aliases.", body = Page<Alias>)))]
pub async fn list_aliases(
    State(app): State<App>,
    route: Route,
    Query(paging): Query<Paging>,
) -> Answer<Json<Page<Alias>>> {
    let window = paging.window(1000)?;
    let model = app.registry.models.model(&route.model()?).await?;
    let aliases = model.aliases.into_iter().map(|(alias, version)| Alias::new(&model.name, alias, version));
    Ok(Json(window.counted(aliases.skip(window.skip()))))
}

/// Get an alias
#[utoipa::path(get, path = "/v1/models/{model}/aliases/{alias}", tag = "aliases", responses((status = 200, description = "The alias.", body = Alias)))]
pub async fn get_alias(State(app): State<App>, route: Route, _: NoQuery) -> Answer<Json<Alias>> {
    let version =
        app.registry.models.version(&VersionRef::new(&route.model()?, Reference::Alias(route.alias()?))).await?;
    Ok(Json(Alias::new(&version.model, route.alias()?, version.version)))
}

/// Move an alias
///
/// If the alias has a gate, a refusal is a 422 that lists each failed check.
#[utoipa::path(put, path = "/v1/models/{model}/aliases/{alias}", tag = "aliases", request_body = AliasRequest,
    responses((status = 200, description = "The alias.", body = Alias)))]
pub async fn move_alias(
    State(app): State<App>,
    route: Route,
    _: NoQuery,
    JsonBody(request): JsonBody<AliasRequest>,
) -> Answer<Json<Alias>> {
    Ok(Json(
        app.registry.promote.move_alias(&route.model()?, &route.alias()?, request, Cause::Move, route.actor()).await?,
    ))
}

/// Undo an alias's last move
///
/// Repeating it walks further back. It passes over deleted versions, with a warning. The gate applies here too, but
/// for its metrics if the body has `ignore_metrics`.
#[utoipa::path(post, path = "/v1/models/{model}/aliases/{alias}/rollback", tag = "aliases",
    request_body(content = Option<AliasRequest>, example = json!({})), responses((status = 200, description = "The alias.", body = Alias)))]
pub async fn roll_back_alias(
    State(app): State<App>,
    route: Route,
    _: NoQuery,
    JsonBody(request): JsonBody<AliasRequest>,
) -> Answer<Json<Alias>> {
    Ok(Json(
        app.registry
            .promote
            .move_alias(&route.model()?, &route.alias()?, request, Cause::Rollback, route.actor())
            .await?,
    ))
}

/// Delete an alias
///
/// Its gate stays. A gate compares with the alias's current version, so deleting a gated alias takes the admin scope.
#[utoipa::path(delete, path = "/v1/models/{model}/aliases/{alias}", tag = "aliases", responses((status = 204, description = "Deleted.")))]
pub async fn delete_alias(State(app): State<App>, route: Route, _: NoQuery) -> Answer<StatusCode> {
    let model = route.model()?;
    let alias = route.alias()?;
    match app.registry.promote.gate(&model, &alias).await {
        Err(Error::Lookup(LookupError::NotFound { .. })) => {}
        Err(error) => return Err(error.into()),
        Ok(_) => route.caller.require(Scope::Admin)?,
    }
    app.registry.promote.delete_alias(&model, &alias, route.actor()).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// List an alias's moves, newest first
#[utoipa::path(get, path = "/v1/models/{model}/aliases/{alias}/history", tag = "aliases", params(Paging),
    responses((status = 200, description = "A page of moves.", body = Page<AliasMove>)))]
pub async fn alias_history(
    State(app): State<App>,
    route: Route,
    Query(paging): Query<Paging>,
) -> Answer<Json<Page<AliasMove>>> {
    let window = paging.window(100)?;
    let alias = route.alias()?;
    let moves = app.registry.promote.history(&route.model()?, &alias, window.before(), window.limit + 1).await?;
    if moves.is_empty() && window.cursor.is_none() {
        return Err(Error::not_found("alias", alias).into());
    }
    Ok(Json(window.keyed(moves, |entry| entry.id)))
}

/// Get an alias's gate
#[utoipa::path(get, path = "/v1/models/{model}/aliases/{alias}/gate", tag = "aliases", responses((status = 200, description = "The gate.", body = Gate)))]
pub async fn get_gate(State(app): State<App>, route: Route, _: NoQuery) -> Answer<Json<Gate>> {
    Ok(Json(app.registry.promote.gate(&route.model()?, &route.alias()?).await?))
}

#[derive(Serialize, ToSchema)]
pub struct SetGate {
    #[serde(flatten)]
    gate: Gate,
    /// Present if the model did not exist, or has no metric of a name, or if checks have been replaced.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    #[schema(required = false)]
    warnings: Vec<Warning>,
}

/// Set an alias's gate
///
/// It is checked on every move: by a publish, a cast, a `PUT` or a rollback. It takes the admin scope.
#[utoipa::path(put, path = "/v1/models/{model}/aliases/{alias}/gate", tag = "aliases",
    request_body(content = Gate, example = json!({"finite": true, "same_shapes": true, "metrics": [{"name": "top1", "margin": 0.005}]})),
    responses((status = 200, description = "The gate.", body = SetGate)))]
pub async fn set_gate(
    State(app): State<App>,
    route: Route,
    _: NoQuery,
    JsonBody(gate): JsonBody<Gate>,
) -> Answer<Json<SetGate>> {
    route.caller.require(Scope::Admin)?;
    let gate = gate.completed().map_err(Error::Invalid)?;
    let warnings = app.registry.promote.set_gate(&route.model()?, &route.alias()?, &gate, route.actor()).await?;
    Ok(Json(SetGate { gate, warnings }))
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct Candidate {
    /// A number, an alias or `latest`; or `model@ref`, for another model's version.
    #[param(example = "latest")]
    version: String,
}

/// Ask an alias's gate about a version
///
/// Nothing moves, and the read scope is enough.
#[utoipa::path(get, path = "/v1/models/{model}/aliases/{alias}/gate/verdict", tag = "aliases", params(Candidate),
    responses((status = 200, description = "Whether it passes, and each check that it fails.", body = Verdict)))]
pub async fn gate_verdict(State(app): State<App>, route: Route, query: RawQuery) -> Answer<Json<Verdict>> {
    let model = route.model()?;
    let candidate: Candidate = query.rest()?;
    let text =
        if candidate.version.contains('@') { candidate.version } else { format!("{model}@{}", candidate.version) };
    let at: VersionRef = text.parse().map_err(Error::Invalid)?;
    route.caller.reach(&at.model)?;
    Ok(Json(app.registry.promote.verdict(&model, &route.alias()?, &at).await?))
}

/// Remove an alias's gate
///
/// It takes the admin scope.
#[utoipa::path(delete, path = "/v1/models/{model}/aliases/{alias}/gate", tag = "aliases", responses((status = 204, description = "Removed.")))]
pub async fn delete_gate(State(app): State<App>, route: Route, _: NoQuery) -> Answer<StatusCode> {
    route.caller.require(Scope::Admin)?;
    app.registry.promote.delete_gate(&route.model()?, &route.alias()?, route.actor()).await?;
    Ok(StatusCode::NO_CONTENT)
}
