//! The routes for operators. Each takes an admin token that reaches every model.

use std::time::Duration;

use axum::Json;
use axum::extract::State;
use axum::http::StatusCode;
use serde::Deserialize;
use utoipa::IntoParams;

use super::App;
use super::extract::{JsonBody, Route};
use super::paging::{Page, Paging};
use super::problem::Answer;
use super::query::RawQuery;
use super::query::{NoQuery, Query};
use crate::chunks::{Checked, Collected, Collection};
use crate::manifest::flag;
use crate::records::{AuditEntry, ModelName, Token};
use crate::registry::{CreatedToken, NewToken};

#[derive(Default, Deserialize, IntoParams)]
#[serde(default, deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct CollectOptions {
    /// Seconds for which deleted versions can be restored, and their packs are then kept. 0 frees both at once, even
    /// under running downloads.
    grace: Option<u32>,
    /// Report what would go, and change nothing.
    #[serde(deserialize_with = "flag")]
    dry_run: bool,
    /// Also scan every row, and list the store for objects that the database does not know.
    #[serde(deserialize_with = "flag")]
    sweep: bool,
}

/// Collect garbage now
#[utoipa::path(post, path = "/v1/gc", tag = "admin", params(CollectOptions), responses((status = 200, description = "What was freed.", body = Collected)))]
pub async fn collect(
    State(app): State<App>,
    route: Route,
    Query(options): Query<CollectOptions>,
) -> Answer<Json<Collected>> {
    route.caller.require_operator()?;
    let grace = options.grace.map_or(app.trash_grace, |seconds| Duration::from_secs(seconds.into()));
    Ok(Json(
        app.registry
            .maintain
            .collect(&Collection { grace, dry_run: options.dry_run, sweep: options.sweep }, route.actor())
            .await?,
    ))
}

/// Verify every stored chunk
#[utoipa::path(post, path = "/v1/fsck", tag = "admin", responses((status = 200, description = "What was found.", body = Checked)))]
pub async fn fsck(State(app): State<App>, route: Route, _: NoQuery) -> Answer<Json<Checked>> {
    route.caller.require_operator()?;
    Ok(Json(app.registry.maintain.fsck().await?))
}

/// List tokens
#[utoipa::path(get, path = "/v1/tokens", tag = "admin", params(Paging), responses((status = 200, description = "A page of tokens.", body = Page<Token>)))]
pub async fn list_tokens(
    State(app): State<App>,
    route: Route,
    Query(paging): Query<Paging>,
) -> Answer<Json<Page<Token>>> {
    route.caller.require_operator()?;
    let window = paging.window(100)?;
    Ok(Json(window.counted(app.registry.access.tokens().await?.into_iter().skip(window.skip()))))
}

/// Create a token
///
/// Only under `--auth`: a token that anyone could mint on an open server would outlive its being closed.
#[utoipa::path(post, path = "/v1/tokens", tag = "admin", request_body = NewToken, responses((status = 201, description = "The token.", body = CreatedToken)))]
pub async fn create_token(
    State(app): State<App>,
    route: Route,
    _: NoQuery,
    JsonBody(new): JsonBody<NewToken>,
) -> Answer<(StatusCode, Json<CreatedToken>)> {
    route.caller.require_operator()?;
    if !app.admission.auth {
        return Err(super::Problem::new(
            403,
            "forbidden",
            "this server is open; make the first token with `statehouse token create`",
        ));
    }
    Ok((StatusCode::CREATED, Json(app.registry.access.create_token(new, route.actor()).await?)))
}

/// Revoke a token
#[utoipa::path(delete, path = "/v1/tokens/{id}", tag = "admin", responses((status = 204, description = "Revoked.")))]
pub async fn revoke_token(State(app): State<App>, route: Route, _: NoQuery) -> Answer<StatusCode> {
    route.caller.require_operator()?;
    app.registry.access.revoke_token(route.get("id")?, route.actor()).await?;
    Ok(StatusCode::NO_CONTENT)
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct AuditListing {
    /// Only what was done to this model.
    #[param(value_type = Option<String>)]
    model: Option<ModelName>,
}

/// List who published, moved or deleted what, newest first
#[utoipa::path(get, path = "/v1/audit", tag = "admin", params(AuditListing, Paging), responses((status = 200, description = "A page of entries.", body = Page<AuditEntry>)))]
pub async fn audit_log(State(app): State<App>, route: Route, mut query: RawQuery) -> Answer<Json<Page<AuditEntry>>> {
    route.caller.require_operator()?;
    let window = query.group::<Paging>()?.window(100)?;
    let listing: AuditListing = query.last_group()?;
    let entries = app.registry.access.audit_log(listing.model.as_ref(), window.before(), window.limit + 1).await?;
    Ok(Json(window.keyed(entries, |entry| entry.id)))
}
