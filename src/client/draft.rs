//! Adds files to a draft. Each goes with its SHA-256, and sending one again only replaces it with itself.

use std::collections::HashSet;

use anyhow::Result;
use futures_util::stream::{self, StreamExt, TryStreamExt};
use indicatif::ProgressBar;
use reqwest::header::CONTENT_LENGTH;
use reqwest::{Method, Url};

use super::push::Transfer;
use super::resume::{Resumable, gone, with_body};
use super::{Client, Failure, progress};
use crate::formats::{Upload, UploadedFile};
use crate::records::{Digest, DraftInfo, DraftKey, ModelName};

/// A file up to this size costs more in waiting than in sending, so several go at once.
const SMALL: u64 = 1 << 20;
const AT_ONCE: usize = 4;
const FEW: usize = 64;

pub struct RemoteDraft<'a> {
    pub client: &'a Client,
    pub model: &'a ModelName,
    pub key: &'a DraftKey,
}

impl RemoteDraft<'_> {
    pub fn url<'s>(&'s self, rest: impl IntoIterator<Item = &'s str>) -> Url {
        let draft = ["models", self.model.as_str(), "drafts", self.key.as_str()];
        self.client.url(&Vec::from_iter(draft.into_iter().chain(rest)))
    }

    /// Files that the draft has already are not sent again.
    pub async fn add(&self, upload: &Upload, transfer: &Transfer) -> Result<()> {
        let present = self.present(upload).await?;
        let lacking = upload.files.iter().filter(|file| !present.contains(&(file.name.clone(), file.sha256)));
        let bar = progress::bar("uploading", lacking.clone().map(|file| file.region.len()).sum());
        let (small, large): (Vec<_>, Vec<_>) =
            lacking.partition(|file| file.region.len() <= SMALL.min(transfer.resume_above));
        let send = async |file: &UploadedFile| {
            self.at_once(file, &ProgressBar::hidden()).await.inspect(|()| bar.inc(file.region.len()))
        };
        stream::iter(small).map(Ok).try_for_each_concurrent(AT_ONCE, &send).await?;
        for file in large {
            if file.region.len() <= transfer.resume_above {
                self.at_once(file, &bar).await?;
                continue;
            }
            let mut resumable = Resumable::new(self.client, self.model, file, transfer.state.as_deref());
            let outcome = self.resuming(&self.file_url(file), &mut resumable, &bar).await;
            if outcome.as_ref().err().is_none_or(|failure| failure.code == "digest_mismatch") {
                resumable.discard().await;
            }
            outcome?;
        }
        Ok(())
    }

    /// Every rank of a large run sends a few files, and listing the draft for each would cost more than it saves.
    async fn present(&self, upload: &Upload) -> Result<HashSet<(String, Digest)>> {
        if upload.files.len() <= FEW {
            return Ok(HashSet::new());
        }
        let ask = async || match self.client.send(self.client.request(Method::GET, &self.url([]))).await {
            Err(failure) if failure.status == Some(404) => Ok(Vec::new()),
            response => Ok(self.client.read::<DraftInfo>(response?).await?.files),
        };
        let files = self.client.retrying(&ProgressBar::hidden(), ask).await?;
        Ok(files.into_iter().map(|file| (file.name, file.sha256)).collect())
    }

    fn file_url(&self, file: &UploadedFile) -> Url {
        let mut url = self.url(["files"].into_iter().chain(file.name.split('/')));
        url.query_pairs_mut().append_pair("sha256", &file.sha256.to_string());
        url
    }

    async fn at_once(&self, file: &UploadedFile, bar: &ProgressBar) -> Result<()> {
        let url = &self.file_url(file);
        let start = bar.position();
        let attempt = async || {
            bar.set_position(start);
            let request = with_body(self.client.request(Method::PUT, url), file.region.clone(), bar);
            self.client.unless_stalled(bar, self.client.send(request)).await.map(drop)
        };
        self.client.retrying(bar, attempt).await
    }

    async fn resuming(&self, url: &Url, resumable: &mut Resumable<'_>, bar: &ProgressBar) -> Result<(), Failure> {
        let start = bar.position();
        let mut retries = self.client.retries();
        loop {
            let attempt = async {
                bar.set_position(start);
                let mut url = url.clone();
                let id = resumable.complete(bar).await?;
                url.query_pairs_mut().append_pair("upload", &id);
                self.client.send(self.client.request(Method::PUT, &url).header(CONTENT_LENGTH, 0)).await.map_err(gone)
            };
            match attempt.await {
                Ok(_) => return Ok(()),
                Err(failure) => retries.wait(failure, resumable.received, bar).await?,
            }
        }
    }
}
