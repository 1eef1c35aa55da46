//! The routes of cast jobs and workers.

use axum::Json;
use axum::extract::State;
use axum::http::{StatusCode, header};
use axum::response::IntoResponse;
use serde::Deserialize;
use utoipa::IntoParams;

use super::App;
use super::extract::{JsonBody, NoQuery, Page, Paging, Query, Route, Window};
use super::problem::Answer;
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
    let job = app.registry.request_conversion(&route.at()?, recipe, route.actor()).await?;
    Ok((StatusCode::ACCEPTED, [(header::LOCATION, format!("/v1/jobs/{}", job.id))], Json(job)))
}

/// List a version's cast jobs, newest first
#[utoipa::path(get, path = "/v1/models/{model}/versions/{ref}/conversions", tag = "jobs", params(Paging),
    responses((status = 200, description = "A page of jobs.", body = Page<Job>)))]
pub async fn list_conversions(
    State(app): State<App>,
    route: Route,
    Query(paging): Query<Paging>,
) -> Answer<Json<Page<Job>>> {
    let (window, version) = (Window::new(paging.limit, paging.cursor, 100)?, app.registry.version(&route.at()?).await?);
    let jobs = app
        .registry
        .catalog
        .read()
        .await?
        .jobs(Some(version.keys.id), None, window.cursor.unwrap_or(i64::MAX), window.limit + 1)
        .await?;
    Ok(Json(window.keyed(jobs, |job| job.id)))
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct JobListing {
    #[param(inline)]
    status: Option<JobStatus>,
    /// The most items to give; 100 by default.
    #[param(minimum = 1, maximum = 10000)]
    limit: Option<u64>,
    /// The `next` of the page before.
    cursor: Option<String>,
}

/// List jobs, newest first
#[utoipa::path(get, path = "/v1/jobs", tag = "jobs", params(JobListing), responses((status = 200, description = "A page of jobs.", body = Page<Job>)))]
pub async fn list_jobs(
    State(app): State<App>,
    route: Route,
    Query(listing): Query<JobListing>,
) -> Answer<Json<Page<Job>>> {
    let window = Window::new(listing.limit, listing.cursor, 100)?;
    let jobs = app
        .registry
        .catalog
        .read()
        .await?
        .jobs(None, listing.status, window.cursor.unwrap_or(i64::MAX), window.limit + 1)
        .await?;
    let mut page = window.keyed(jobs, |job| job.id);
    page.items.retain(|job| route.caller.reach(&job.model).is_ok());
    Ok(Json(page))
}

async fn find(app: &App, route: &Route) -> Answer<Job> {
    let job = app.registry.job(route.get("id")?).await?;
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
/// A version that was waiting for it becomes `failed`, and keeps its original.
#[utoipa::path(delete, path = "/v1/jobs/{id}", tag = "jobs", responses((status = 200, description = "The cancelled job.", body = Job)))]
pub async fn cancel_job(State(app): State<App>, route: Route, _: NoQuery) -> Answer<Json<Job>> {
    Ok(Json(app.registry.cancel_job(&find(&app, &route).await?, route.actor()).await?))
}

/// List live workers
#[utoipa::path(get, path = "/v1/workers", tag = "jobs", params(Paging), responses((status = 200, description = "A page of workers.", body = Page<Worker>)))]
pub async fn list_workers(State(app): State<App>, Query(paging): Query<Paging>) -> Answer<Json<Page<Worker>>> {
    let window = Window::new(paging.limit, paging.cursor, 1000)?;
    Ok(Json(window.counted(app.registry.catalog.read().await?.workers().await?.into_iter().skip(window.skip()))))
}
