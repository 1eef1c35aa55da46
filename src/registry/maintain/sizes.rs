//! Keeps `stored_bytes` true when versions go or come back, and says what deleting some would free.
//!
//! A publish knows its own figure, so only the heirs of deleted versions are measured. A figure that a crash or a race
//! leaves wrong is corrected by the next full scan.

use crate::catalog::{Catalog, RetentionCandidate};
use crate::records::{Deletion, ModelName, Time, VersionId};
use crate::registry::Result;

/// Measures some versions, or else all.
pub async fn measure(catalog: &Catalog, versions: Option<&[VersionId]>) -> Result<()> {
    let sizes = catalog.read().await?.stored_sizes(versions).await?;
    for size in sizes {
        let bytes = catalog.read().await?.measure(size.version).await?;
        if bytes != size.bytes {
            let mut tx = catalog.begin().await?;
            tx.lock_model_by_id(size.model).await?;
            tx.set_stored_size(size, bytes).await?;
            tx.commit().await?;
        }
    }
    Ok(())
}

pub async fn measure_heirs(catalog: &Catalog, deleted: &[VersionId]) -> Result<()> {
    let heirs = catalog.read().await?.heirs(deleted).await?;
    measure(catalog, Some(&heirs)).await
}

/// What deleting these versions would free, beyond what those that are deleted already will.
pub async fn freed_by(catalog: &Catalog, versions: &[VersionId]) -> Result<u64> {
    let mut conn = catalog.read().await?;
    let deleted = Vec::from_iter(conn.deleted_versions(Time(i64::MAX)).await?.iter().map(|version| version.id));
    let anyway = conn.needed_only_by(&deleted).await?;
    let in_all = conn.needed_only_by(&[&deleted, versions].concat()).await?;
    Ok((in_all - anyway).max(0) as u64)
}

/// What deleting these versions of a model would come to.
pub async fn deletion_of(catalog: &Catalog, model: &ModelName, versions: &[RetentionCandidate]) -> Result<Deletion> {
    let ids = Vec::from_iter(versions.iter().map(|version| version.id));
    let versions = versions.iter().map(|version| model.at(version.number).to_string()).collect();
    Ok(Deletion { versions, freed_bytes: freed_by(catalog, &ids).await?, warnings: Vec::new() })
}
