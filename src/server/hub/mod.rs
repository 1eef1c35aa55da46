//! The Hugging Face protocol, under `/hf`. A model is a repository, a version is a commit, and an alias is a branch.
//! Clients send parameters and fields of their own, so these routes ignore the ones that they do not know.

mod changes;
mod commit;
mod edit;
mod errors;
mod files;
mod layout;
mod lfs;
mod names;
mod repositories;
mod upload;
mod upstream;

use axum::Router;
use axum::middleware::from_fn_with_state;
use axum::routing::{get, post, put};
use commit::Commit;
pub use errors::speak_hub;
pub use names::{is_variant, is_weights_name, place_of_weights};
pub use upstream::Upstream;

use crate::server::api::extract::Route;
use crate::server::api::{Answer, App, Problem};

pub fn routes(app: &App) -> Router<App> {
    let mut reads = Router::new();
    let mut writes = Router::new();
    for id in ["{model}", "{owner}/{model}"] {
        let api = format!("/hf/api/models/{id}");
        reads = reads
            .route(&format!("/hf/{id}/resolve/{{revision}}/{{*path}}"), get(files::resolve).post(files::pull))
            .route(&api, get(repositories::describe))
            .route(&format!("{api}/revision/{{revision}}"), get(repositories::describe))
            .route(&format!("{api}/tree/{{revision}}"), get(files::tree))
            .route(&format!("{api}/tree/{{revision}}/{{*path}}"), get(files::tree))
            .route(&format!("{api}/paths-info/{{revision}}"), post(files::paths_info))
            .route(&format!("{api}/commits/{{revision}}"), get(repositories::history))
            .route(&format!("{api}/refs"), get(repositories::refs))
            .route(&format!("{api}/auth-check"), get(repositories::check_access))
            .route(&format!("{api}/xet-read-token/{{revision}}"), get(no_xet));
        writes = writes
            .route(&format!("{api}/preupload/{{revision}}"), post(upload::preupload))
            .route(&format!("{api}/commit/{{revision}}"), post(upload::commit))
            .route(
                &format!("{api}/branch/{{alias}}"),
                post(repositories::create_branch).delete(repositories::delete_branch),
            )
            .route(&format!("{api}/xet-write-token/{{revision}}"), get(no_xet))
            .route(&format!("/hf/{id}/info/lfs/objects/batch"), post(lfs::batch));
    }
    reads
        .route_layer(from_fn_with_state(app.clone(), upstream::forward))
        .merge(writes)
        .route("/hf/api/models", get(repositories::list))
        .route("/hf/api/repos/create", post(repositories::create))
        .route("/hf/api/validate-yaml", post(upload::accept_card))
        .route("/hf/api/whoami-v2", get(repositories::whoami))
        .route("/signed/{token}", put(lfs::put_object))
}

async fn requested(app: &App, route: &Route) -> Answer<Commit> {
    Commit::find(app, &route.model()?, route.text("revision").unwrap_or("main")).await
}

async fn no_xet() -> Problem {
    let detail = "Statehouse does not speak Xet, which the client uses for large files; set HF_HUB_DISABLE_XET=1";
    Problem::new(422, "xet_not_served", detail)
}
