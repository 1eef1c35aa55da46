//! The routes of jobs and workers.

use axum::Json;
use axum::extract::State;
use axum::http::{StatusCode, header};
use axum::response::IntoResponse;
use serde::Deserialize;
use utoipa::IntoParams;

use super::App;
use super::extract::{JsonBody, Route};
use super::paging::{Page, Paging};
use super::problem::Answer;
use super::query::RawQuery;
use super::query::{NoQuery, Query};
use crate::records::{Job, JobStatus, Recipe, Worker};

/// Store a cast
///
/// Downloads with the same `dtype`, `keep` and `overflow` are then served without casting.
#[utoipa::path(post, path = "/v1/models/{model}/versions/{ref}/conversions", tag = "jobs",
    request_body(content = Recipe, example = json!({"dtype": "bf16"})), responses((status = 202, description = "The job.", body = Job)))]
pub async fn convert(
    State(app): State<App>,
    route: Route,
    _: NoQuery,
    JsonBody(recipe): JsonBody<Recipe>,
) -> Answer<impl IntoResponse> {
    let job = app.registry.derive.request_conversion(&route.at()?, recipe, route.actor()).await?;
    Ok((StatusCode::ACCEPTED, [(header::LOCATION, format!("/v1/jobs/{}", job.id))], Json(job)))
}

/// List a version's jobs, newest first
#[utoipa::path(get, path = "/v1/models/{model}/versions/{ref}/conversions", tag = "jobs", params(Paging),
    responses((status = 200, description = "A page of jobs.", body = Page<Job>)))]
pub async fn list_conversions(
    State(app): State<App>,
    route: Route,
    Query(paging): Query<Paging>,
) -> Answer<Json<Page<Job>>> {
    let window = paging.window(100)?;
    let version = app.registry.models.version(&route.at()?).await?;
    let jobs = app.registry.derive.jobs(Some(version.ids.version), None, window.before(), window.limit + 1).await?;
    Ok(Json(window.keyed(jobs, |job| job.id.0)))
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct JobListing {
    #[param(inline)]
    status: Option<JobStatus>,
}

/// List jobs, newest first
#[utoipa::path(get, path = "/v1/jobs", tag = "jobs", params(JobListing, Paging), responses((status = 200, description = "A page of jobs.", body = Page<Job>)))]
pub async fn list_jobs(State(app): State<App>, route: Route, mut query: RawQuery) -> Answer<Json<Page<Job>>> {
    let window = query.group::<Paging>()?.window(100)?;
    let listing: JobListing = query.last_group()?;
    let jobs = app.registry.derive.jobs(None, listing.status, window.before(), window.limit + 1).await?;
    let mut page = window.keyed(jobs, |job| job.id.0);
    page.items.retain(|job| route.caller.reach(&job.model).is_ok());
    Ok(Json(page))
}

async fn find(app: &App, route: &Route) -> Answer<Job> {
    let job = app.registry.derive.job(route.get("id")?).await?;
    route.caller.reach(&job.model)?;
    Ok(job)
}

/// Get a job, with its progress or its report
#[utoipa::path(get, path = "/v1/jobs/{id}", tag = "jobs", responses((status = 200, description = "The job.", body = Job)))]
pub async fn get_job(State(app): State<App>, route: Route, _: NoQuery) -> Answer<Json<Job>> {
    Ok(Json(find(&app, &route).await?))
}

/// Cancel a job
///
/// A version that was waiting for it becomes `failed`, and keeps any original.
#[utoipa::path(delete, path = "/v1/jobs/{id}", tag = "jobs", responses((status = 200, description = "The cancelled job.", body = Job)))]
pub async fn cancel_job(State(app): State<App>, route: Route, _: NoQuery) -> Answer<Json<Job>> {
    Ok(Json(app.registry.derive.cancel_job(&find(&app, &route).await?, route.actor()).await?))
}

/// List live workers
#[utoipa::path(get, path = "/v1/workers", tag = "jobs", params(Paging), responses((status = 200, description = "A page of workers.", body = Page<Worker>)))]
pub async fn list_workers(State(app): State<App>, Query(paging): Query<Paging>) -> Answer<Json<Page<Worker>>> {
    let window = paging.window(1000)?;
    Ok(Json(window.counted(app.registry.derive.workers().await?.into_iter().skip(window.skip()))))
}
