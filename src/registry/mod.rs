//! The registry's operations, as services. Each has only the handles that it uses, and knows nothing of HTTP.

mod access;
mod derive;
mod error;
mod events;
mod export;
mod ingest;
mod lookup;
mod maintain;
mod models;
mod promote;
mod stopwatch;
#[cfg(test)]
mod tests;

use std::path::PathBuf;
use std::time::Duration;

pub use access::{Access, AccessError, Caller, CreatedToken, ModelGlobs, NewToken, Subject};
use anyhow::Context;
pub use derive::{Derive, DeriveError, Runner};
pub use error::{Error, Result};
pub use events::{Delivery, Events, Interest, Message, Reply};
pub use export::{Export, ExportError, Holding, Planned, Prepared, weights_of};
pub use ingest::{
    Amendment, Draft, DraftRef, Follows, Head, Ingest, IngestError, Keeper, Labels, NewFile, Options, Publish,
    Published, Spool,
};
pub use lookup::LookupError;
use lookup::{find_model, find_revision, find_version, lock};
pub use maintain::Maintain;
pub use models::{EditError, Imported, ModelPatch, Models, VersionPatch};
pub use promote::{Alias, AliasRequest, NumberOrText, Previous, Promote, PromoteError};
pub use stopwatch::Stopwatch;

use crate::catalog::Catalog;
use crate::chunks::{Bucket, ChunkStore};
use crate::memory::Memory;

#[derive(Clone)]
pub struct Settings {
    pub spool: PathBuf,
    /// How long a lease or a job outlives the process that was working on it.
    pub lease: Duration,
    /// How long a publish waits for a worker to appear.
    pub job_wait: Duration,
    pub memory: Memory,
}

#[derive(Clone)]
pub struct Registry {
    pub access: Access,
    pub models: Models,
    pub ingest: Ingest,
    pub export: Export,
    pub promote: Promote,
    pub derive: Derive,
    pub maintain: Maintain,
    pub events: Events,
}

impl Registry {
    pub async fn open(catalog: Catalog, bucket: Bucket, settings: Settings) -> anyhow::Result<Self> {
        let Settings { spool, lease, job_wait, memory } = settings;
        std::fs::create_dir_all(&spool).with_context(|| format!("cannot create {}", spool.display()))?;
        let chunks = ChunkStore::open(catalog.clone(), bucket, spool.clone(), lease, memory).await?;
        let export = Export { catalog: catalog.clone(), chunks: chunks.clone() };
        let promote = Promote { catalog: catalog.clone(), chunks: chunks.clone() };
        let derive = Derive {
            catalog: catalog.clone(),
            chunks: chunks.clone(),
            promote: promote.clone(),
            lease,
            job_wait,
            changed: Default::default(),
        };
        let ingest = Ingest {
            catalog: catalog.clone(),
            chunks: chunks.clone(),
            export: export.clone(),
            promote: promote.clone(),
            derive: derive.clone(),
            spool: spool.into(),
        };
        Ok(Self {
            access: Access::open(catalog.clone()).await?,
            models: Models { catalog: catalog.clone(), chunks: chunks.clone() },
            events: Events { catalog: catalog.clone(), lease, end: Default::default() },
            maintain: Maintain { catalog, chunks },
            ingest,
            export,
            promote,
            derive,
        })
    }
}
