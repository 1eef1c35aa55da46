//! Drafts that have a key, and so can take their files in many requests, through any replica.
//!
//! Each file is staged whole, and joins the draft in one transaction. A publish reads the files that the draft had when
//! it began, and checks each against its SHA-256. A file that is replaced meanwhile fails that publish.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::Stream;

use super::accept::Identity;
use super::draft::take_frames;
use super::spool::Spool;
use super::{Draft, Ingest, IngestError, Publish, Published};
use crate::catalog::{Conn, DraftFile, DraftRow};
use crate::chunks::{Lease, Stager};
use crate::cpu;
use crate::formats::limits;
use crate::records::{Digest, DraftInfo, DraftKey, FileInfo, HolderId, ModelName, Sha256, Time, check_file_name};
use crate::registry::{Caller, Error, LookupError, Result, Stopwatch};
use crate::tensor::BLOCK;

#[derive(Clone)]
pub struct DraftRef {
    pub model: ModelName,
    pub key: DraftKey,
}

/// A file on its way into a draft.
pub struct NewFile {
    pub draft: DraftRef,
    pub name: String,
    /// Each must be the file's.
    pub stated: Vec<Digest>,
    pub max_size: u64,
    /// How long the draft lasts without another file.
    pub expiry: Duration,
}

impl DraftRef {
    fn missing(&self) -> Error {
        LookupError::NoDraft(format!("{}/{}", self.model, self.key)).into()
    }

    async fn find(&self, conn: &mut Conn) -> Result<DraftRow> {
        conn.draft(&self.model, &self.key).await?.ok_or_else(|| self.missing())
    }
}

fn holders(files: &[DraftFile]) -> Vec<HolderId> {
    files.iter().filter_map(|file| file.holder).collect()
}

async fn describe(conn: &mut Conn, model: &ModelName, row: DraftRow) -> Result<DraftInfo> {
    let files: Vec<FileInfo> = conn.draft_files(row.id).await?.into_iter().map(Into::into).collect();
    let DraftRow { key, created_at, expires_at, .. } = row;
    Ok(DraftInfo {
        model: model.clone(),
        key,
        created_at,
        expires_at,
        size: files.iter().map(|file| file.size).sum(),
        files,
    })
}

impl Ingest {
    /// Some of a model's drafts that are not published yet.
    pub async fn drafts(&self, model: &ModelName, skip: usize, limit: u64) -> Result<Vec<DraftInfo>> {
        let mut conn = self.catalog.read().await?;
        let mut drafts = Vec::new();
        for row in conn.open_drafts(model, skip, limit).await? {
            drafts.push(describe(&mut conn, model, row).await?);
        }
        Ok(drafts)
    }

    pub async fn draft(&self, at: &DraftRef) -> Result<DraftInfo> {
        let mut conn = self.catalog.read().await?;
        let row = Some(at.find(&mut conn).await?).filter(|row| !row.published).ok_or_else(|| at.missing())?;
        describe(&mut conn, &at.model, row).await
    }

    pub async fn delete_draft(&self, at: &DraftRef) -> Result<()> {
        let mut tx = self.catalog.begin().await?;
        let row = at.find(&mut tx).await?;
        tx.lock_draft(row.id).await?;
        let files = tx.draft_files(row.id).await?;
        tx.delete_draft(row.id).await?;
        tx.commit().await?;
        self.chunks.discard(holders(&files)).await;
        Ok(())
    }

    /// Adds a file, and says whether its name is new to the draft. A refused one leaves the draft as it was.
    pub async fn put_file(
        &self,
        file: &NewFile,
        body: impl Stream<Item = Result<Bytes>> + Unpin,
    ) -> Result<(FileInfo, bool)> {
        let name = file.name.strip_prefix("./").unwrap_or(&file.name);
        check_file_name(name).map_err(Error::Invalid)?;
        // A slow file must not outlast the others.
        let open = self.catalog.read().await?.draft(&file.draft.model, &file.draft.key).await?;
        if let Some(row) = open.filter(|row| !row.published) {
            self.catalog.write().await?.set_draft_expiry(row.id, Time::now() + file.expiry).await?;
        }
        let lease = self.chunks.lease().await?;
        let mut stager = Stager::new(&self.chunks, lease.holder);
        let outcome = self.stage_file(file, name, body, &lease, &mut stager).await;
        if outcome.is_err() {
            stager.discard().await;
            lease.release().await;
        }
        outcome
    }

    /// The same, from a finished resumable upload.
    pub async fn put_upload(&self, file: &NewFile, id: &str, caller: &Caller) -> Result<(FileInfo, bool)> {
        let (_, opened) = self.open_upload(id, caller).await?;
        self.read_opened(opened, |body| self.put_file(file, body)).await
    }

    async fn stage_file(
        &self,
        file: &NewFile,
        name: &str,
        mut body: impl Stream<Item = Result<Bytes>> + Unpin,
        lease: &Lease,
        stager: &mut Stager,
    ) -> Result<(FileInfo, bool)> {
        let mut hasher = Sha256::new();
        let mut chunks = Vec::new();
        let mut size = 0;
        while let frames @ [_, ..] = &take_frames(&mut body, 2 * BLOCK as usize).await?[..] {
            let bytes = Bytes::from(frames.concat());
            size += bytes.len() as u64;
            if size > file.max_size {
                return Err(IngestError::TooLarge(file.max_size).into());
            }
            let shared = bytes.clone();
            let hashing = cpu::run(move || hasher.with(shared));
            chunks.extend(stager.add(bytes).await?.iter().map(|chunk| chunk.hash));
            hasher = hashing.await;
        }
        let sha256 = hasher.finish();
        if let Some(&stated) = file.stated.iter().find(|&&stated| stated != sha256) {
            return Err(IngestError::DigestMismatch { stated, found: sha256 }.into());
        }
        stager.seal().await?;

        let mut tx = self.catalog.begin().await?;
        let draft = tx.open_draft(&file.draft.model, &file.draft.key, Time::now() + file.expiry).await?;
        let holder = Some(lease.settle(&mut tx).await?);
        let replaced =
            tx.put_draft_file(draft, &DraftFile { name: name.into(), size, sha256, holder }, &chunks).await?;
        if tx.count_draft_files(draft).await? > limits::FILES {
            return Err(Error::Invalid(format!("the draft is over the limit of {} files", limits::FILES)));
        }
        tx.commit().await?;
        if let Some(replaced) = replaced {
            self.chunks.discard([replaced]).await;
        }
        Ok((FileInfo { name: name.into(), size, sha256 }, replaced.is_none()))
    }

    /// Publishes a draft's files, and then frees them.
    pub async fn publish_draft(
        &self,
        at: &DraftRef,
        mut publish: Publish,
        spool: &Arc<Spool>,
        stopwatch: &mut Stopwatch,
    ) -> Result<Published> {
        let mut conn = self.catalog.read().await?;
        let row = at.find(&mut conn).await?;
        let files = conn.draft_files(row.id).await?;
        drop(conn);
        let first = files.first().ok_or_else(|| at.missing())?;
        if let Some(&stated) =
            publish.options.sha256.iter().find(|&&stated| files.iter().all(|file| file.sha256 != stated))
        {
            return Err(IngestError::DigestMismatch { stated, found: first.sha256 }.into());
        }
        // With this key, a repeat or a rival gives the same version, even after newer ones. A draft that is filled again
        // was created later, so it is no repeat.
        let request = Identity::of(&publish, files.iter().map(|file| (&file.name, file.sha256))).request;
        publish.repeat_key = Some(format!("draft\n{}\n{}\n{request}", at.key, row.created_at.0));

        let published = match self.replay(&publish, request).await? {
            Some(published) => self.acknowledge(&publish, request, published, stopwatch).await?,
            None => {
                let spooling = spool.admit(Some(files.iter().map(|file| file.size).sum()))?;
                let mut draft = Draft::new(self, &publish, spooling);
                for file in &files {
                    if let Err(error) = self.add_draft_file(at, file, &mut draft).await {
                        draft.abandon().await;
                        let Some(published) = self.replay(&publish, request).await? else { return Err(error) };
                        return self.acknowledge(&publish, request, published, stopwatch).await;
                    }
                }
                stopwatch.lap("receive");
                self.publish(draft, stopwatch).await?
            }
        };
        if !publish.options.dry_run
            && let Err(error) = self.close_draft(&row, &files, published.version.ids.source).await
        {
            tracing::warn!(%error, "a published draft was left to expire");
        }
        Ok(published)
    }

    async fn add_draft_file(&self, at: &DraftRef, file: &DraftFile, draft: &mut Draft<'_>) -> Result<()> {
        let mut opened = self.open_draft_file(file).await?;
        let source = at.find(&mut self.catalog.read().await?).await?.source;
        if let Some(source) = source.filter(|_| opened.is_none()) {
            opened = self.open_published(source, file.sha256).await?;
        }
        let gone = || IngestError::DraftFileGone(file.name.clone());
        self.read_opened(opened.ok_or_else(gone)?, |body| draft.add(&file.name, body)).await?;
        match draft.last_digest() == Some(file.sha256) {
            true => Ok(()),
            false => Err(gone().into()),
        }
    }

    /// A draft that has gained or changed a file since `files` were read stays open.
    async fn close_draft(&self, row: &DraftRow, files: &[DraftFile], source: HolderId) -> Result<()> {
        let mut tx = self.catalog.begin().await?;
        tx.lock_draft(row.id).await?;
        if row.published || tx.draft_files(row.id).await? != files {
            return Ok(());
        }
        tx.mark_draft_published(row.id, source).await?;
        tx.commit().await?;
        self.chunks.discard(holders(files)).await;
        Ok(())
    }
}
