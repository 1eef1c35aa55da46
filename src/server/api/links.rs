//! Signed links to downloads, for clients that send no credentials.

use std::time::Duration;

use axum::Json;
use axum::extract::rejection::PathRejection;
use axum::extract::{Path, State};
use axum::http::request::Parts;
use axum::response::Response;
use serde::{Deserialize, Serialize};
use serde_json::json;
use utoipa::ToSchema;

use super::App;
use super::extract::{JsonBody, Origin, Route};
use super::problem::{Answer, Problem};
use super::query::{NoQuery, Nothing, RawQuery};
use super::send::{file_name, send};
use super::signing::{Grant, invalid_link};
use crate::manifest::{Casting, Download, NameFilter};
use crate::records::{Time, VersionRef};

const DEFAULT_LIFETIME: Duration = Duration::from_secs(3600);
const MAX_LIFETIME: Duration = Duration::from_secs(30 * 24 * 3600);
/// Proxies refuse URLs that are much longer.
const MAX_TOKEN: usize = 6000;

#[derive(Serialize, Deserialize)]
struct Linked {
    at: VersionRef,
    download: Download,
}

#[derive(Serialize, ToSchema)]
pub struct Link {
    /// Anyone who has it can download. Its last segment is unique to the content.
    url: String,
    /// The same without the scheme and host.
    path: String,
    /// The version that it gives, wherever an alias moves later.
    version: i64,
    size: u64,
    /// It ends sooner if the token that asked for it does.
    expires_at: Time,
}

/// Sign a link to a download
///
/// For clients that send no credentials, such as `torch.hub.load_state_dict_from_url`, which needs `format=pt`. The
/// read scope is enough. The link stops working when it expires, or when the token that asked for it does, or is revoked.
#[utoipa::path(post, path = "/v1/models/{model}/versions/{ref}/links", tag = "downloads",
    params(Download, Casting, NameFilter, ("expires" = Option<String>, Query, description = "How long it lasts, such as `15m`: `1h` by default, and `30d` at most.")),
    responses((status = 200, description = "The link.", body = Link)))]
pub async fn create_link(
    State(app): State<App>,
    route: Route,
    Origin(origin): Origin,
    mut query: RawQuery,
    _: JsonBody<Nothing>,
) -> Answer<Json<Link>> {
    let lifetime = query
        .take_one("expires")?
        .map_or(Some(DEFAULT_LIFETIME), |text| humantime::parse_duration(&text).ok())
        .filter(|lifetime| !lifetime.is_zero() && *lifetime <= MAX_LIFETIME)
        .ok_or_else(|| Problem::invalid("parameter `expires` must be a duration such as `15m`, of up to `30d`"))?;
    let download = query.download()?;
    let version = app.registry.models.version(&route.at()?).await?;
    let prepared = app.registry.export.prepare(&version, &download).await?;
    let expires_at = Time::now() + lifetime;
    let what = Linked { at: version.at(), download };
    let token = Grant { what, until: expires_at.0, by: route.caller.id }.seal(&app);
    if token.len() > MAX_TOKEN {
        return Err(Problem::invalid("these parameters are too long for a link; use fewer or shorter globs"));
    }
    let name = file_name(&version, &prepared);
    let detail = json!({"version": version.version, "file": name, "expires_at": expires_at});
    app.registry.access.audit(route.actor(), "link.create", &version.model, detail).await?;
    let path = format!("/signed/{token}/{name}");
    Ok(Json(Link {
        url: format!("{origin}{path}"),
        path,
        version: version.version,
        size: prepared.plan.len,
        expires_at,
    }))
}

pub async fn follow_link(
    State(app): State<App>,
    path: Result<Path<(String, String)>, PathRejection>,
    _: NoQuery,
    request: Parts,
) -> Answer<Response> {
    let Path((token, name)) = path.map_err(|_| invalid_link())?;
    let grant = Grant::<Linked>::open(&token, &app)?;
    let Linked { at, download } = &grant.what;
    grant.check_signer(&app, &at.model).await?;
    let version = app.registry.models.version(at).await?;
    let prepared = app.registry.export.prepare(&version, download).await?;
    // Clients cache by this name, so these bytes never go out under another.
    if name != file_name(&version, &prepared) {
        return Err(invalid_link());
    }
    send(&app, &request, &name, prepared).await
}
