//! Commit ids. Clients cache everything under one for ever, missing files included, so an id fixes every answer:
//! it is a digest of all that decides them, followed by the version's number.

use crate::formats::write;
use crate::records::{Digest, ModelName, Reference, Version, VersionRef};
use crate::registry::{Error, LookupError};
use crate::server::api::{Answer, App, Problem};

/// Raised by any change to which files a version has, or to how they are named or cut.
const LAYOUT: u32 = 1;
const DIGEST_DIGITS: usize = 30;
const NUMBER_DIGITS: usize = 10;

pub struct Commit {
    pub id: String,
    pub version: Version,
}

impl Commit {
    /// A revision is a commit id, `main`, or any reference to a version. The version is ready.
    pub async fn find(app: &App, model: &ModelName, revision: &str) -> Answer<Self> {
        let missing = |detail: String| Problem::new(404, "version_not_found", detail);
        let number = number_in(revision);
        let reference = number.map_or_else(|| revision.parse(), |number| Ok(Reference::Number(number)));
        let version = match app.registry.models.revision(&VersionRef::new(model, reference.map_err(missing)?)).await {
            Err(Error::Lookup(LookupError::NoVersion(_))) => {
                return Err(missing(format!("model `{model}` has no revision `{revision}`")));
            }
            found => found?,
        };
        let id = id_of(app, &version).await?;
        if number.is_some() && id != revision {
            return Err(missing(format!(
                "commit `{revision}` is not served here, or no longer with the same files; ask for revision `v{}`",
                version.version
            )));
        }
        Ok(Self { id, version })
    }
}

fn number_in(revision: &str) -> Option<i64> {
    let is_id = revision.len() == DIGEST_DIGITS + NUMBER_DIGITS && revision.bytes().all(|c| c.is_ascii_hexdigit());
    is_id.then(|| i64::from_str_radix(&revision[DIGEST_DIGITS..], 16).ok())?
}

async fn id_of(app: &App, version: &Version) -> Answer<String> {
    let weights = app.registry.export.weights(version).await?;
    let summary = &version.summary;
    // The variant is no larger than the weights, so below the shard size, changing it changes no file and no id.
    let size: u64 = weights.dense().map(|(.., tensor)| tensor.layout.len()).sum();
    let digest = Digest::of_json(&(
        (LAYOUT, write::VERSION, Some(app.shard_size).filter(|&limit| size > limit)),
        (&version.model, version.created_at),
        (&summary.files, summary.original_kept, &summary.weights.key, summary.weights.digest),
        summary.normalization.cast.as_ref().map(|cast| cast.recipe()),
    ));
    Ok(format!("{:.DIGEST_DIGITS$}{:0NUMBER_DIGITS$x}", digest.to_string(), version.version))
}
