//! Git LFS's basic transfer, by which large files are sent ahead of their commit.

use axum::Json;
use axum::body::Body;
use axum::extract::rejection::PathRejection;
use axum::extract::{Path, State};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tracing::Instrument;

use crate::records::{Digest, ModelName, Reference, Time, VersionRef};
use crate::registry::IngestError;
use crate::server::api::extract::{JsonBody, Origin, Route};
use crate::server::api::signing::{Grant, invalid_link};
use crate::server::api::{Answer, App, frames};

#[derive(Deserialize)]
pub struct Batch {
    objects: Vec<Object>,
    r#ref: Option<Branch>,
}

#[derive(Deserialize)]
struct Branch {
    name: String,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
struct Object {
    oid: Digest,
    size: u64,
}

/// Clients send a file without their token, so its address is signed.
#[derive(Serialize, Deserialize)]
struct Leave {
    model: ModelName,
    object: Object,
}

/// Says where to send each file that the registry lacks.
pub async fn batch(
    State(app): State<App>,
    route: Route,
    Origin(origin): Origin,
    JsonBody(batch): JsonBody<Batch>,
) -> Answer<Json<Value>> {
    let id = route.repository();
    let model = route.reached(id.strip_suffix(".git").unwrap_or(&id))?;
    let branch = batch.r#ref.and_then(|branch| branch.name.parse().ok()).unwrap_or_else(Reference::main);
    let head = app.registry.ingest.head(&VersionRef::new(&model, branch)).await?;
    let mut objects = Vec::new();
    for object in batch.objects {
        let mut answer = json!(object);
        if object.size > app.spool.max_upload {
            return Err(IngestError::TooLarge(app.spool.max_upload).into());
        } else if !app.registry.ingest.has_object(&model, &head, object.oid).await? {
            let what = Leave { model: model.clone(), object };
            let grant = Grant { what, until: (Time::now() + app.upload_expiry).0, by: route.caller.id };
            answer["actions"] = json!({"upload": {"href": format!("{origin}/signed/{}", grant.seal(&app))}});
        }
        objects.push(answer);
    }
    Ok(Json(json!({"transfer": "basic", "objects": objects})))
}

pub async fn put_object(State(app): State<App>, token: Result<Path<String>, PathRejection>, body: Body) -> Answer<()> {
    let grant = Grant::<Leave>::open(&token.map_err(|_| invalid_link())?, &app)?;
    grant.check_signer(&app, &grant.what.model).await?;
    let Leave { model, object } = grant.what;
    let slot = app.spool.slot()?;
    let body = frames(body, &app);
    let tasks = app.tasks.clone();
    // In a task of its own, so that part of a file is cleared away when the client goes.
    let put = async move {
        let _slot = slot;
        app.registry.ingest.put_object(&model, object.oid, object.size, app.upload_expiry, body).await
    };
    Ok(tasks.spawn(put.in_current_span()).await.map_err(std::io::Error::other)??)
}
