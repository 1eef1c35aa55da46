//! What a Hub commit builds on: the head of its branch, the files that wait for a model's first weights, and the large
//! files that were sent ahead of it. The last two are drafts.

use std::time::Duration;

use bytes::Bytes;
use futures_util::{Stream, TryStreamExt};

use super::{Draft, DraftRef, Ingest, IngestError, NewFile};
use crate::catalog::{Conn, DraftFile};
use crate::formats::{Upload, UploadedFile};
use crate::manifest::find_models;
use crate::normalize::ModelSave;
use crate::records::{Digest, DraftKey, FileInfo, ModelName, Reference, Time, Version, VersionRef};
use crate::registry::{Error, LookupError, Result, find_revision};

/// Files wait for the first weights however long the training takes.
const WAITING_EXPIRY: Duration = Duration::from_secs(100 * 365 * 24 * 3600);

/// What a branch has.
#[derive(Clone)]
pub enum Head {
    Version(Box<Version>),
    /// The model has no version that is ready, so these files wait for one.
    Waiting(Vec<FileInfo>),
}

/// A commit's place. Its version is made only if the branch has not moved since.
#[derive(Clone)]
pub struct Follows {
    pub branch: VersionRef,
    pub head: Head,
}

impl Head {
    pub fn version(&self) -> Option<&Version> {
        if let Self::Version(version) = self { Some(version) } else { None }
    }

    fn is(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Version(one), Self::Version(other)) => one.ids == other.ids,
            (Self::Waiting(one), Self::Waiting(other)) => one == other,
            _ => false,
        }
    }
}

fn waiting(model: &ModelName) -> DraftRef {
    DraftRef { model: model.clone(), key: DraftKey::waiting() }
}

fn object(model: &ModelName, sha256: Digest) -> DraftRef {
    DraftRef { model: model.clone(), key: format!("lfs-{sha256}").parse().expect("hex digits make a key") }
}

async fn files_of(conn: &mut Conn, at: &DraftRef) -> Result<Vec<DraftFile>> {
    match conn.draft(&at.model, &at.key).await?.filter(|row| !row.published) {
        Some(row) => Ok(conn.draft_files(row.id).await?),
        None => Ok(Vec::new()),
    }
}

/// A branch that has no alias yet starts at `main`.
async fn find_head(conn: &mut Conn, branch: &VersionRef) -> Result<Head> {
    for at in [branch.clone(), VersionRef::new(&branch.model, Reference::main())] {
        match find_revision(conn, &at).await {
            Err(Error::Lookup(LookupError::NoVersion(_))) => {}
            found => return Ok(Head::Version(found?.into())),
        }
    }
    Ok(Head::Waiting(files_of(conn, &waiting(&branch.model)).await?.into_iter().map(Into::into).collect()))
}

impl Follows {
    /// For the transaction that makes the version, and has the model's lock. The version takes over the waiting files.
    pub(super) async fn confirm(&self, tx: &mut Conn) -> Result<()> {
        let DraftRef { model, key } = waiting(&self.branch.model);
        let draft = tx.open_draft(&model, &key, Time::now() + WAITING_EXPIRY).await?;
        if !find_head(tx, &self.branch).await?.is(&self.head) {
            return Err(IngestError::BranchMoved(self.branch.clone()).into());
        }
        Ok(tx.delete_draft(draft).await?)
    }
}

impl Ingest {
    pub async fn head(&self, branch: &VersionRef) -> Result<Head> {
        find_head(&mut self.catalog.read().await?, branch).await
    }

    /// The saves among a commit's files that hold a model.
    pub async fn models(&self, upload: Upload) -> Result<Vec<ModelSave>> {
        Ok(find_models(upload, self.spool.to_path_buf()).await?)
    }

    /// Changes the files that wait for a model's first weights.
    pub async fn change_waiting(&self, model: &ModelName, added: &[UploadedFile], deleted: &[String]) -> Result<()> {
        let draft = waiting(model);
        for file in added {
            let bytes = Bytes::from(file.region.head(u64::MAX)?);
            let name = file.name.clone();
            let file =
                NewFile { draft: draft.clone(), name, stated: Vec::new(), max_size: u64::MAX, expiry: WAITING_EXPIRY };
            self.put_file(&file, futures_util::stream::iter([Ok(bytes)])).await?;
        }
        for name in deleted {
            let mut tx = self.catalog.begin().await?;
            let id = tx.open_draft(model, &draft.key, Time::now() + WAITING_EXPIRY).await?;
            let holder = tx.delete_draft_file(id, name).await?;
            tx.commit().await?;
            self.chunks.discard(holder).await;
        }
        Ok(())
    }

    /// Nothing, if that file no longer waits.
    pub async fn read_waiting(&self, model: &ModelName, file: &FileInfo) -> Result<Option<Vec<u8>>> {
        let files = files_of(&mut self.catalog.read().await?, &waiting(model)).await?;
        let Some(file) = files.iter().find(|other| other.sha256 == file.sha256) else { return Ok(None) };
        let Some(opened) = self.open_draft_file(file).await? else { return Ok(None) };
        self.read_opened(opened, |body| body.map_ok(Vec::from).try_concat()).await.map(Some)
    }

    /// Whether a commit can name a large file without sending it: it has been sent, or the branch has it.
    pub async fn has_object(&self, model: &ModelName, head: &Head, sha256: Digest) -> Result<bool> {
        if let Some(version) = head.version()
            && self.chunks.manifest(version.ids.source).await?.file_index(sha256).is_some()
        {
            return Ok(true);
        }
        Ok(!files_of(&mut self.catalog.read().await?, &object(model, sha256)).await?.is_empty())
    }

    /// Takes a large file ahead of the commit that names it.
    pub async fn put_object(
        &self,
        model: &ModelName,
        sha256: Digest,
        size: u64,
        expiry: Duration,
        body: impl Stream<Item = Result<Bytes>> + Unpin,
    ) -> Result<()> {
        let draft = object(model, sha256);
        let file = NewFile { draft, name: "object".into(), stated: vec![sha256], max_size: size, expiry };
        self.put_file(&file, body).await.map(drop)
    }

    pub async fn add_object(&self, draft: &mut Draft<'_>, head: &Head, name: &str, sha256: Digest) -> Result<()> {
        let files = files_of(&mut self.catalog.read().await?, &object(&draft.publish.model, sha256)).await?;
        let mut opened = None;
        if let Some(file) = files.first() {
            opened = self.open_draft_file(file).await?;
        }
        if let Some(version) = head.version().filter(|_| opened.is_none()) {
            opened = self.open_published(version.ids.source, sha256).await?;
        }
        let missing = || IngestError::ObjectMissing(name.into());
        self.read_opened(opened.ok_or_else(missing)?, |body| draft.add(name, body)).await?;
        if draft.last_digest() == Some(sha256) { Ok(()) } else { Err(missing().into()) }
    }

    /// Frees a large file that a commit has taken. If that fails, it expires.
    pub async fn drop_object(&self, model: &ModelName, sha256: Digest) {
        self.delete_draft(&object(model, sha256)).await.ok();
    }
}
