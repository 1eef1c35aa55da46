//! Deleting versions and models, and bringing versions back before a collection purges them.

use serde_json::json;

use super::{EditError, replacing};
use crate::catalog::Conn;
use crate::records::{Deletion, Model, ModelId, ModelName, Reference, Version, VersionRef, Warning};
use crate::registry::maintain::{deletion_of, expired_versions, freed_by, measure, measure_heirs};
use crate::registry::{DeriveError, Error, LookupError, Models, PromoteError, Result, find_model, find_version, lock};

/// A version, unless something keeps it.
async fn deletable_version(conn: &mut Conn, at: &VersionRef) -> Result<Version> {
    let version = find_version(conn, at).await?;
    if version.locked {
        return Err(EditError::Locked(version.at()).into());
    } else if !version.aliases.is_empty() {
        return Err(PromoteError::Aliased(version.aliases).into());
    } else if let Some(job) = conn.job_needing(&at.model, Some(version.version)).await? {
        return Err(DeriveError::Pinned(job).into());
    }
    Ok(version)
}

/// A model, unless something keeps one of its versions.
async fn deletable_model(conn: &mut Conn, id: ModelId, name: &ModelName) -> Result<Model> {
    let model = conn.models(&[id]).await?.pop().ok_or_else(|| LookupError::NoModel(name.clone()))?;
    if let Some(number) = conn.locked_version(id).await? {
        return Err(EditError::Locked(name.at(number)).into());
    } else if !model.aliases.is_empty() {
        return Err(PromoteError::Aliased(model.aliases.into_keys().collect()).into());
    } else if let Some(job) = conn.job_needing(name, None).await? {
        return Err(DeriveError::Pinned(job).into());
    }
    Ok(model)
}

impl Models {
    pub async fn delete_version(&self, at: &VersionRef, actor: &str) -> Result<()> {
        // Refused whole while the bucket is away, because a recovery would undo what it has not recorded.
        self.chunks.head().await?;
        let (mut tx, model) = lock(&self.catalog, &at.model).await?;
        let version = deletable_version(&mut tx, at).await?;
        tx.delete_versions(&[version.ids.version]).await?;
        tx.audit(actor, "version.delete", Some(&at.model), json!({"version": version.version})).await?;
        self.chunks.commit_durably(tx, model).await?;
        measure_heirs(&self.catalog, &[version.ids.version]).await
    }

    pub async fn delete_model(&self, name: &ModelName, actor: &str) -> Result<()> {
        self.chunks.head().await?;
        let (mut tx, model) = lock(&self.catalog, name).await?;
        let found = deletable_model(&mut tx, model.id, name).await?;
        let previous = json!({"settings": found.settings, "gates": tx.gates(model.id).await?});
        let versions = tx.delete_model(model.id, actor).await?;
        tx.audit(actor, "model.delete", Some(name), replacing(&json!({"versions": found.versions}), &previous)).await?;
        self.chunks.commit_durably(tx, model).await?;
        measure_heirs(&self.catalog, &versions).await
    }

    /// What deleting a version would do, or why it would be refused.
    pub async fn preview_version_deletion(&self, at: &VersionRef) -> Result<Deletion> {
        let version = deletable_version(&mut self.catalog.read().await?, at).await?;
        let freed_bytes = freed_by(&self.catalog, &[version.ids.version]).await?;
        Ok(Deletion { versions: vec![version.at().to_string()], freed_bytes, warnings: Vec::new() })
    }

    pub async fn preview_model_deletion(&self, name: &ModelName) -> Result<Deletion> {
        let mut conn = self.catalog.read().await?;
        let id = find_model(&mut conn, name).await?;
        deletable_model(&mut conn, id, name).await?;
        let all = conn.retention_candidates(id).await?;
        drop(conn);
        deletion_of(&self.catalog, name, &all).await
    }

    /// Brings back a deleted version, and its model if that was deleted too. One that is there already stays as it is.
    pub async fn restore_version(&self, at: &VersionRef, actor: &str) -> Result<Version> {
        let VersionRef { model: name, reference: Reference::Number(number) } = at else {
            return Err(Error::Invalid("a deleted version has no alias and is not the latest; give its number".into()));
        };
        // A database that is behind cannot tell whether it has been purged.
        self.chunks.current_head().await?;
        let mut conn = self.catalog.read().await?;
        let deleted = conn.deleted_version(name, *number).await?;
        let mut resized = conn.heirs(deleted.as_slice()).await?;
        drop(conn);
        let mut tx = self.catalog.begin().await?;
        let model = tx.lock_or_create_model(name).await?;
        let Some(id) = tx.deleted_version(name, *number).await? else {
            let mut version = tx.version(at).await?.ok_or_else(|| LookupError::NotRestorable(at.clone()))?;
            version.summary.warnings.push(Warning::new("not_deleted", format!("`{at}` was there already")));
            return Ok(version);
        };
        tx.undelete(id).await?;
        tx.audit(actor, "version.restore", Some(name), json!({"version": number})).await?;
        let settings = tx.settings(model.id).await?;
        let expired = expired_versions(&mut tx, model.id, &settings).await?;
        self.chunks.commit_durably(tx, model).await?;
        resized.push(id);
        measure(&self.catalog, Some(&resized)).await?;
        let mut version = self.version(at).await?;
        if expired.iter().any(|version| version.id == id) {
            let message =
                format!("the next collection's retention will delete `{at}` again; give it an alias, or lock it");
            version.summary.warnings.push(Warning::new("expires", message));
        }
        Ok(version)
    }
}
