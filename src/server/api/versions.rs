//! The routes of models, versions and their tensors.

use axum::Json;
use axum::extract::State;
use serde::Deserialize;
use utoipa::IntoParams;

use super::App;
use super::extract::{JsonBody, Route};
use super::paging::Page;
use super::paging::Paging;
use super::problem::Answer;
use super::query::{NoQuery, RawQuery};
use crate::analysis::TensorInfo;
use crate::manifest::{ManifestError, NameFilter, flag};
use crate::records::{
    Digest, Filter, Label, Model, ModelName, Reference, Scope, Sort, Status, Version, VersionRef, Warning,
};
use crate::registry::{ModelPatch, VersionPatch};
use crate::tensor::Real;

#[derive(IntoParams)]
#[into_params(parameter_in = Query)]
#[expect(dead_code, reason = "it only describes parameters")]
struct Filters {
    /// Any number of `tag.NAME` (equal to), `min.METRIC` and `max.METRIC` parameters, such as
    /// `{"tag.team": "vision", "min.top1": "0.7"}`.
    #[param(style = Form, explode, example = json!({}))]
    filters: Option<std::collections::BTreeMap<String, String>>,
}

fn filter(query: &mut RawQuery) -> Answer<Filter> {
    let reals = |bounds: Vec<(Label, f64)>| bounds.into_iter().map(|(name, value)| (name, Real(value))).collect();
    let filter = Filter {
        tags: query.take("tag")?,
        at_least: reals(query.take("min")?),
        at_most: reals(query.take("max")?),
        ..Filter::default()
    };
    match filter.tags.len() + filter.at_least.len() + filter.at_most.len() {
        ..=32 => Ok(filter),
        _ => Err(super::Problem::invalid("a list takes at most 32 filters")),
    }
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
struct ModelListing {
    /// Text that the name contains, in any case.
    search: Option<String>,
    /// `name` (the default), `updated_at`, `stored_bytes`, `logical_bytes`, or `metric.NAME` of the latest version. A
    /// leading `-` reverses it.
    #[param(value_type = Option<String>)]
    sort: Option<Sort>,
}

/// List models
///
/// With filters, the models that have a version which passes them.
#[utoipa::path(get, path = "/v1/models", tag = "models", params(ModelListing, Paging, Filters),
    responses((status = 200, description = "A page of models.", body = Page<Model>)))]
pub async fn list_models(State(app): State<App>, route: Route, mut query: RawQuery) -> Answer<Json<Page<Model>>> {
    let filter = filter(&mut query)?;
    let window = query.group::<Paging>()?.window(100)?;
    let ModelListing { search, sort } = query.last_group()?;
    let search = search.unwrap_or_default().to_lowercase();
    let sort = sort.unwrap_or(Sort { descending: false, field: "name".into() });
    let visible = |name: &ModelName| route.caller.reach(name).is_ok() && name.as_str().to_lowercase().contains(&search);
    let (models, is_ranked) =
        app.registry.models.models(&filter, &sort, visible, window.skip(), window.limit as usize + 1).await?;
    let warnings = if is_ranked || models.is_empty() { Vec::new() } else { unranked(&sort, "model's latest version") };
    Ok(Json(Page { warnings, ..window.counted(models) }))
}

/// Get a model
#[utoipa::path(get, path = "/v1/models/{model}", tag = "models", responses((status = 200, description = "The model.", body = Model)))]
pub async fn get_model(State(app): State<App>, route: Route, _: NoQuery) -> Answer<Json<Model>> {
    Ok(Json(app.registry.models.model(&route.model()?).await?))
}

/// Change a model's description, metric goals or retention
///
/// Retention deletes versions, so setting it takes the admin scope.
#[utoipa::path(patch, path = "/v1/models/{model}", tag = "models", request_body = ModelPatch,
    responses((status = 200, description = "The model.", body = Model)))]
pub async fn patch_model(
    State(app): State<App>,
    route: Route,
    _: NoQuery,
    JsonBody(patch): JsonBody<ModelPatch>,
) -> Answer<Json<Model>> {
    route.caller.require(if patch.retention.is_some() { Scope::Admin } else { Scope::Write })?;
    Ok(Json(app.registry.models.patch_model(&route.model()?, patch, route.actor()).await?))
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
struct VersionListing {
    /// `version`, `step` or `metric.NAME`; a leading `-` reverses it. Default: `-version`, newest first.
    /// Versions without the value come last.
    #[param(value_type = Option<String>)]
    sort: Option<Sort>,
}

#[derive(Default, Deserialize, IntoParams)]
#[serde(default)]
#[into_params(parameter_in = Query)]
struct Conditions {
    #[param(inline)]
    status: Option<Status>,
    /// Those whose `weights.digest` is this.
    #[param(value_type = Option<String>)]
    digest: Option<Digest>,
    /// Those whose `parent` is this `model@ref`.
    #[param(value_type = Option<String>)]
    parent: Option<VersionRef>,
    /// Those that were quantized, merged or averaged from this `model@ref`.
    #[param(value_type = Option<String>)]
    source: Option<VersionRef>,
    /// Those that have been deleted and can be restored, in place of the others.
    #[serde(deserialize_with = "flag")]
    deleted: bool,
}

async fn version_filter(app: &App, route: &Route, query: &mut RawQuery) -> Answer<Filter> {
    // A number is taken as it is, so that a deleted version's descendants can be found.
    let by_number = async |at: Option<VersionRef>| -> Answer<Option<VersionRef>> {
        let Some(at) = at else { return Ok(None) };
        route.caller.reach(&at.model)?;
        Ok(Some(if matches!(at.reference, Reference::Number(_)) {
            at
        } else {
            app.registry.models.version(&at).await?.at()
        }))
    };
    let Conditions { status, digest, parent, source, deleted } = query.group()?;
    Ok(Filter {
        status,
        digest,
        parent: by_number(parent).await?,
        source: by_number(source).await?,
        deleted,
        ..filter(query)?
    })
}

/// List versions across models
///
/// From the one that was added last.
#[utoipa::path(get, path = "/v1/versions", tag = "versions", params(Conditions, Paging, Filters),
    responses((status = 200, description = "A page of versions.", body = Page<Version>)))]
pub async fn find_versions(State(app): State<App>, route: Route, mut query: RawQuery) -> Answer<Json<Page<Version>>> {
    let filter = version_filter(&app, &route, &mut query).await?;
    let window = query.last_group::<Paging>()?.window(100)?;
    let versions = app.registry.models.find_versions(&route.caller, &filter, window.before(), window.limit + 1).await?;
    Ok(Json(window.keyed(versions, |version| version.ids.version.0)))
}

/// List a model's versions
#[utoipa::path(get, path = "/v1/models/{model}/versions", tag = "versions", params(VersionListing, Conditions, Paging, Filters),
    responses((status = 200, description = "A page of versions.", body = Page<Version>)))]
pub async fn list_versions(State(app): State<App>, route: Route, mut query: RawQuery) -> Answer<Json<Page<Version>>> {
    let filter = version_filter(&app, &route, &mut query).await?;
    let window = query.group::<Paging>()?.window(100)?;
    let VersionListing { sort } = query.last_group()?;
    let sort = sort.unwrap_or_else(Sort::newest);
    let versions =
        app.registry.models.versions(&route.model()?, &filter, &sort, window.cursor, window.limit + 1).await?;
    // Versions without the value come last, so the first tells.
    let first = versions.first().filter(|_| window.skip() == 0);
    let has_value = |version: &Version| match sort.metric() {
        Some(name) => version.metrics.get(name).is_some_and(|value| !value.0.is_nan()),
        None => sort.field != "step" || version.step.is_some(),
    };
    let warnings = if first.is_none_or(has_value) { Vec::new() } else { unranked(&sort, "version") };
    Ok(Json(Page { warnings, ..window.of_versions(versions, &sort) }))
}

fn unranked(sort: &Sort, what: &str) -> Vec<Warning> {
    let message = format!("no {what} in this list has a value for `{}`, so its order is no ranking", sort.field);
    vec![Warning::new("unranked", message)]
}

/// Get a version
#[utoipa::path(get, path = "/v1/models/{model}/versions/{ref}", tag = "versions",
    responses((status = 200, description = "The version.", body = Version)))]
pub async fn get_version(State(app): State<App>, route: Route, _: NoQuery) -> Answer<Json<Version>> {
    Ok(Json(app.registry.models.version(&route.at()?).await?))
}

/// Change a version's tags, metrics or description, or lock it
#[utoipa::path(patch, path = "/v1/models/{model}/versions/{ref}", tag = "versions", request_body = VersionPatch,
    responses((status = 200, description = "The version.", body = Version)))]
pub async fn patch_version(
    State(app): State<App>,
    route: Route,
    _: NoQuery,
    JsonBody(patch): JsonBody<VersionPatch>,
) -> Answer<Json<Version>> {
    route.caller.require(if patch.locked.is_some() { Scope::Admin } else { Scope::Write })?;
    Ok(Json(app.registry.models.patch_version(&route.at()?, patch, route.actor()).await?))
}

#[derive(Default, Deserialize, IntoParams)]
#[serde(default, deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct TensorListing {
    /// Another group of the checkpoint, such as `ema`.
    key: Option<String>,
}

/// List a version's tensors, with their statistics
#[utoipa::path(get, path = "/v1/models/{model}/versions/{ref}/tensors", tag = "versions", params(NameFilter, TensorListing, Paging),
    responses((status = 200, description = "A page of tensors.", body = Page<TensorInfo>)))]
pub async fn list_tensors(State(app): State<App>, route: Route, mut query: RawQuery) -> Answer<Json<Page<TensorInfo>>> {
    let window = query.group::<Paging>()?.window(1000)?;
    let names: NameFilter = query.group()?;
    let TensorListing { mut key } = query.last_group()?;
    let version = app.registry.models.version(&route.at()?).await?;
    key.take_if(|key| Some(&*key) == version.summary.weights.key.as_ref());
    let manifest = if key.is_some() {
        app.registry.export.source(&version).await?
    } else {
        app.registry.export.weights(&version).await?
    };
    crate::cpu::run_sized(manifest.weight(), move || {
        let group = key.map(|key| manifest.group(&key)).transpose().map_err(ManifestError::from)?;
        let entries = &group.as_ref().unwrap_or(&manifest.weights).entries;
        let wanted = names.wanted(entries.iter().map(|weight| weight.name.as_str()))?;
        let chosen = entries.iter().zip(wanted).filter(|(_, wanted)| *wanted).skip(window.skip());
        Ok(Json(window.counted(chosen.map(|(weight, _)| TensorInfo::new(&manifest, weight)))))
    })
    .await
}
