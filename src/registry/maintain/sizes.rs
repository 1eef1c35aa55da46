//! Keeps `stored_bytes` true when versions go or come back.
//!
//! A publish knows its own figure, so only the heirs of deleted versions are measured. A figure that a crash or a race
//! leaves wrong is corrected by the next full scan.

use crate::catalog::Catalog;
use crate::records::VersionId;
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
