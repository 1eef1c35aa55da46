//! Finding models and versions, which every service does.

use super::{Error, Result};
use crate::catalog::{Catalog, Conn, Locked};
use crate::records::{ModelId, ModelName, Reference, Version, VersionRef};

#[derive(Debug, thiserror::Error)]
pub enum LookupError {
    #[error("there is no model `{0}`; names are case-sensitive, and the first publish creates one")]
    NoModel(ModelName),
    #[error("there is no model `{0}` any more; `statehouse ls {0} --deleted` lists the versions that can be restored")]
    DeletedModel(ModelName),
    #[error("model `{}` has no version or alias `{}`", .0.model, .0.reference)]
    NoVersion(VersionRef),
    #[error("`{0}` has been deleted; until its grace period ends, `statehouse restore {0}` brings it back")]
    Deleted(VersionRef),
    #[error("`{0}` cannot be restored: it never existed, or its grace period has ended")]
    NotRestorable(VersionRef),
    #[error("there is no open draft `{0}`: it has had no file, or was published, dropped or left to expire")]
    NoDraft(String),
    #[error("{what} `{name}` does not exist")]
    NotFound { what: &'static str, name: String },
}

pub async fn find_model(conn: &mut Conn, name: &ModelName) -> Result<ModelId> {
    match conn.model_id(name).await? {
        Some(id) => Ok(id),
        None if conn.restorable_model(name).await?.is_some() => Err(LookupError::DeletedModel(name.clone()).into()),
        None => Err(LookupError::NoModel(name.clone()).into()),
    }
}

pub async fn find_version(conn: &mut Conn, at: &VersionRef) -> Result<Version> {
    if let Some(version) = conn.version(at).await? {
        return Ok(version);
    }
    find_model(conn, &at.model).await?;
    if let Reference::Number(number) = at.reference
        && conn.deleted_version(&at.model, number).await?.is_some()
    {
        return Err(LookupError::Deleted(at.clone()).into());
    }
    Err(LookupError::NoVersion(at.clone()).into())
}

/// As the Hub's clients mean a reference: `main` is the latest version, unless an alias has that name.
pub async fn find_revision(conn: &mut Conn, at: &VersionRef) -> Result<Version> {
    match find_version(conn, at).await {
        Err(Error::Lookup(LookupError::NoVersion(_))) if at.reference == Reference::main() => {
            find_version(conn, &VersionRef::new(&at.model, Reference::Latest)).await
        }
        found => found,
    }
}

/// Starts a transaction that has a model's lock.
pub async fn lock(catalog: &Catalog, name: &ModelName) -> Result<(Conn, Locked)> {
    let mut tx = catalog.begin().await?;
    let model = tx.lock_model(name).await?.ok_or_else(|| LookupError::NoModel(name.clone()))?;
    Ok((tx, model))
}
