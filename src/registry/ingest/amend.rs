//! Publishes a version that has the weights of another, and other side files. No weight is read or stored.

use std::sync::Arc;

use super::accept::Accepted;
use super::start::Start;
use super::{Ingest, Publish, Published};
use crate::chunks::{Data, NewChunk};
use crate::formats::Upload;
use crate::manifest::{CONFIG, Inspection, Manifest, Parsed, Scope, Spooled};
use crate::records::{Summary, Version};
use crate::registry::{Result, Stopwatch};

/// Changes to a version's side files.
pub struct Amendment<'a> {
    pub previous: &'a Version,
    /// The name of its checkpoint file.
    pub checkpoint: &'a str,
    pub added: Upload,
    pub deleted: &'a [String],
}

impl Amendment<'_> {
    fn removes(&self, name: &str) -> bool {
        self.added.file(name).is_some() || self.deleted.iter().any(|deleted| deleted == name)
    }

    /// `added` is the summary of the new files.
    fn summary(&self, added: Summary) -> Summary {
        let mut summary = self.previous.summary.clone();
        summary.files.retain(|file| !self.removes(&file.name));
        summary.files.extend(added.files);
        if !summary.is_adapter() {
            summary.base = None;
        }
        let mut before = self.previous.summary.files.iter();
        let changes_config = before.any(|file| file.name.ends_with(CONFIG) && self.removes(&file.name));
        let is_outdated = |code: &str| match code {
            "config_mismatch" => changes_config,
            code => matches!(code, "alias_not_moved" | "base_not_pinned"),
        };
        summary.warnings.retain(|warning| !is_outdated(&warning.code) && !added.warnings.contains(warning));
        summary.warnings.extend(added.warnings);
        summary
    }
}

impl Ingest {
    pub async fn amend(&self, publish: &Publish, amendment: Amendment<'_>) -> Result<Published> {
        let previous = amendment.previous;
        let source = self.chunks.manifest(previous.ids.source).await?;
        let spool = self.spool.to_path_buf();
        let parsed =
            Parsed::beside(amendment.added.clone(), amendment.checkpoint.into(), source.clone(), spool).await?;
        let Inspection { manifest: added, summary, stated_base, chunks, .. } =
            parsed.scan(Scope::Everything(Arc::default())).await?;

        let mut summary = amendment.summary(summary);
        if let Some(stated) = &stated_base {
            self.pin_base(publish, stated, previous.summary.base.clone(), &mut summary).await?;
        }
        let mut manifest = Manifest { share: None, ..Manifest::clone(&source) };
        manifest.remove_files(|file| file.side && amendment.removes(&file.name));
        manifest.adopt_files(&added, added.files.clone());
        let manifest = Arc::new(manifest);
        let new_chunk = |(_, hash, chunk): (usize, _, Spooled)| NewChunk {
            hash,
            dtype: chunk.dtype,
            base: None,
            data: Data::Spooled(chunk),
        };
        let start = Start { manifest, chunks: added.identify(chunks).map(new_chunk).collect() };

        let weights = self.chunks.manifest(previous.ids.weights).await?;
        let accepted = Accepted::amended(publish, previous, weights, summary);
        let request = accepted.request;
        let stopwatch = &mut Stopwatch::default();
        let published = self.publish_start(publish, accepted, start, stopwatch).await?;
        self.acknowledge(publish, request, published, stopwatch).await
    }
}
