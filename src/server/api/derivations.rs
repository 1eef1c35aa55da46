//! The route that makes a version from others.

use axum::extract::{FromRequest, Request, State};
use axum::response::Response;
use serde::{Deserialize, Serialize};
use tracing::Instrument;
use utoipa::IntoParams;

use super::App;
use super::extract::{JsonBody, Route};
use super::problem::Answer;
use super::publish::{Extras, answer, labels, publish_of};
use super::query::RawQuery;
use crate::manifest::{Casting, flag};
use crate::records::{AliasName, Derivation, Target, Version, VersionRef};
use crate::registry::{Options, Stopwatch};

/// The part of a publish's options that a derivation has.
#[derive(Debug, Clone, Default, Serialize, Deserialize, IntoParams, clap::Args)]
#[serde(default)]
#[into_params(parameter_in = Query)]
pub struct DeriveOptions {
    /// The type of the result's float tensors: fp16, bf16, fp32 or mixed16. Default: the first source's.
    #[arg(long, env = "STATEHOUSE_DTYPE")]
    #[param(inline)]
    pub dtype: Option<Target>,
    /// An alias to move to this version once it is ready, such as `staging`. Repeats.
    #[arg(long, env = "STATEHOUSE_ALIAS")]
    #[param(value_type = Vec<String>)]
    pub alias: Vec<AliasName>,
    /// The training step. Default: that of the last version in `from`.
    #[arg(long, env = "STATEHOUSE_STEP")]
    pub step: Option<i64>,
    /// Free text about this version.
    #[arg(long, env = "STATEHOUSE_DESCRIPTION")]
    pub description: Option<String>,
    /// A `model@ref` to store this one against, which takes fewer bytes and more time. Default: none.
    #[arg(long, env = "STATEHOUSE_PARENT")]
    #[param(value_type = Option<String>)]
    pub parent: Option<VersionRef>,
    /// Move the aliases even past a failing gate, and record this reason.
    #[arg(long = "override", env = "STATEHOUSE_OVERRIDE", value_name = "REASON")]
    #[serde(rename = "override")]
    pub override_reason: Option<String>,
    /// False answers 202 with the job, instead of waiting for it.
    #[arg(long, env = "STATEHOUSE_WAIT")]
    #[serde(deserialize_with = "flag")]
    pub wait: Option<bool>,
}

impl From<DeriveOptions> for Options {
    fn from(DeriveOptions { dtype, alias, step, description, parent, override_reason, wait }: DeriveOptions) -> Self {
        let casting = Casting { dtype, ..Casting::default() };
        Self { casting, alias, step, description, parent, override_reason, wait, ..Self::default() }
    }
}

/// Quantize, merge or average
///
/// Makes a new version of this model from stored ones, on the workers. It takes the first source's side files, or a
/// merge's base's, with `config.json` brought up to date. Its `derived` says how it was made.
#[utoipa::path(post, path = "/v1/models/{model}/derivations", tag = "jobs",
    params(DeriveOptions, Extras,
        ("Idempotency-Key" = Option<String>, Header, description = "Repeating a key within a day replays its first answer.")),
    request_body(content = Derivation, example = json!({"op": "average", "from": ["resnet@1", "resnet@2"]})),
    responses(
        (status = 201, description = "A new version.", body = Version),
        (status = 200, description = "The newest version was already made in this way.", body = Version),
        (status = 202, description = "Queued; `job` makes its weights.", body = Version)))]
pub async fn derive(State(app): State<App>, route: Route, mut query: RawQuery, request: Request) -> Answer<Response> {
    let labels = labels(&mut query)?;
    let publish = publish_of(&route, query.last_group::<DeriveOptions>()?.into(), labels, request.headers())?;
    let JsonBody(derivation) = JsonBody::<Derivation>::from_request(request, &app).await?;
    let tasks = app.tasks.clone();
    // In a task of its own, so that it is seen through if the client goes.
    let work = async move {
        let mut stopwatch = Stopwatch::default();
        let published = app.registry.ingest.derive(&publish, &derivation, &mut stopwatch).await;
        published.map(|published| answer(published, &stopwatch))
    };
    Ok(tasks.spawn(work.in_current_span()).await.map_err(std::io::Error::other)??)
}
