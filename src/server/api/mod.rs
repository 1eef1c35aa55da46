//! The HTTP interface. Handlers parse, call the registry, and render; a route and its description are registered together.

mod admin;
mod aliases;
mod analysis;
mod body;
mod deletion;
mod derivations;
mod document;
mod downloads;
mod drafts;
mod events;
pub mod extract;
pub mod guard;
mod jobs;
mod links;
pub mod paging;
mod problem;
mod publish;
pub mod query;
mod receive;
pub mod send;
mod service;
pub mod signing;
pub mod telemetry;
pub mod transfers;
mod uploads;
mod versions;

use std::sync::Arc;
use std::time::Duration;

pub use analysis::{DiffFormat, DiffQuery};
use axum::Router;
use axum::http::{Method, Uri};
use axum::middleware::{from_fn_with_state, map_request};
use axum::response::IntoResponse;
use axum::routing::get;
pub use body::{frames, small_body};
pub use derivations::DeriveOptions;
pub use problem::{Answer, Problem, problem_of};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use tower_http::catch_panic::CatchPanicLayer;
use utoipa::OpenApi;
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use super::{hub, webhooks};
use crate::memory::Memory;
use crate::registry::{Registry, Spool};

/// Shared, because axum clones its state in every layer of every request.
pub type App = Arc<AppState>;

pub struct AppState {
    pub registry: Registry,
    pub spool: Arc<Spool>,
    pub memory: Memory,
    /// Set once the process has been told to stop.
    pub draining: CancellationToken,
    pub admission: guard::Admission,
    /// How long a client may send nothing.
    pub stall_timeout: Duration,
    /// The default grace period of a collection.
    pub trash_grace: Duration,
    /// How long a resumable upload or a draft lasts after its last byte.
    pub upload_expiry: Duration,
    /// Weights larger than this are sharded under `/hf`.
    pub shard_size: u64,
    /// Where `/hf` reads the names that are not ours.
    pub upstream: Option<hub::Upstream>,
    pub webhooks: webhooks::Sender,
    /// Work that outlives its request, and that a shutdown waits for.
    pub tasks: TaskTracker,
    pub telemetry: telemetry::Telemetry,
}

fn documented() -> OpenApiRouter<App> {
    OpenApiRouter::with_openapi(document::Base::openapi())
        .routes(routes!(publish::publish, versions::list_versions))
        .routes(routes!(
            versions::get_version,
            versions::patch_version,
            deletion::delete_version,
            publish::publish_named
        ))
        .routes(routes!(deletion::restore_version))
        .routes(routes!(versions::list_tensors))
        .routes(routes!(versions::find_versions))
        .routes(routes!(transfers::reading))
        .routes(routes!(drafts::put_draft_file))
        .routes(routes!(drafts::publish_draft))
        .routes(routes!(drafts::list_drafts))
        .routes(routes!(drafts::get_draft, drafts::delete_draft))
        .routes(routes!(downloads::download, transfers::pull_weights))
        .routes(routes!(downloads::download_sha256))
        .routes(routes!(downloads::download_file, transfers::pull_file))
        .routes(routes!(transfers::missing_chunks))
        .routes(routes!(links::create_link))
        .routes(routes!(versions::list_models))
        .routes(routes!(versions::get_model, versions::patch_model, deletion::delete_model))
        .routes(routes!(deletion::preview_retention))
        .routes(routes!(aliases::list_aliases))
        .routes(routes!(aliases::get_alias, aliases::move_alias, aliases::delete_alias))
        .routes(routes!(aliases::alias_history))
        .routes(routes!(aliases::roll_back_alias))
        .routes(routes!(aliases::get_gate, aliases::set_gate, aliases::delete_gate))
        .routes(routes!(aliases::gate_verdict))
        .routes(routes!(events::list_events))
        .routes(routes!(events::list_webhooks, events::create_webhook))
        .routes(routes!(events::get_webhook, events::delete_webhook))
        .routes(routes!(events::retry_webhook))
        .routes(routes!(analysis::diff))
        .routes(routes!(analysis::import_metrics, analysis::list_metrics))
        .routes(routes!(analysis::version_summary))
        .routes(routes!(analysis::model_summary))
        .routes(routes!(derivations::derive))
        .routes(routes!(jobs::convert, jobs::list_conversions))
        .routes(routes!(jobs::list_jobs))
        .routes(routes!(jobs::get_job, jobs::cancel_job))
        .routes(routes!(jobs::list_workers))
        .routes(routes!(uploads::create_upload, uploads::describe_uploads))
        .routes(routes!(uploads::upload_offset, uploads::append_upload, uploads::delete_upload))
        .routes(routes!(admin::collect))
        .routes(routes!(admin::fsck))
        .routes(routes!(admin::list_tokens, admin::create_token))
        .routes(routes!(admin::revoke_token))
        .routes(routes!(admin::audit_log))
        .routes(routes!(service::info))
        .routes(routes!(service::stats))
        .routes(routes!(service::healthz))
        .routes(routes!(service::readyz))
        .routes(routes!(service::prometheus))
}

pub fn openapi() -> serde_json::Value {
    document::complete(&documented().into_openapi())
}

/// `pages` are served beside the API, behind the same guard.
pub fn router(app: App, pages: Router<App>) -> Router {
    let (routes, api) = documented().split_for_parts();
    let on_panic = |_| Problem::internal().into_response();
    let routes = routes
        .route(
            "/v1/models/{model}/versions/",
            get(versions::list_versions).post(publish::publish).put(publish::publish),
        )
        .route("/signed/{token}/{name}", get(links::follow_link))
        .merge(hub::routes(&app))
        .merge(pages)
        .merge(document::swagger::routes(document::complete(&api)))
        .fallback(no_route)
        .method_not_allowed_fallback(no_method)
        .layer(from_fn_with_state(app.clone(), guard::guard))
        .layer(axum::middleware::from_fn(uploads::speak_tus))
        .layer(axum::middleware::from_fn(hub::speak_hub))
        .layer(CatchPanicLayer::custom(on_panic));
    telemetry::observed(routes, &app.telemetry).layer(map_request(body::linger)).with_state(app)
}

async fn no_route(uri: Uri) -> Problem {
    let hint = hint(&uri).unwrap_or("/docs lists them");
    Problem::new(404, "no_route", format!("there is no route `{}`; {hint}", uri.path()))
}

async fn no_method(method: Method, uri: Uri) -> Problem {
    let hint = hint(&uri).unwrap_or("checkpoints go to /v1/models/MODEL/versions");
    let detail = format!("this route does not take {method}, only what `Allow` lists; {hint}");
    Problem::new(405, "method_not_allowed", detail)
}

fn hint(uri: &Uri) -> Option<&'static str> {
    match Vec::from_iter(uri.path().split('/').skip(1))[..] {
        ["hf", ..] => Some("this part of the Hub's protocol is not served"),
        ["v1", "models", _, "drafts", ..] => {
            Some("a draft takes PUT …/drafts/KEY/files/NAME for each file, and then POST …/drafts/KEY/publish")
        }
        ["v1", "models", _, _, "versions" | "aliases" | "drafts" | "derivations" | "metrics" | "gates", ..] => {
            Some("the slash of `owner/name` is `%2F` in a path")
        }
        _ => None,
    }
}
