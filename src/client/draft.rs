//! Adds files to a draft. Sending one again only replaces it with itself.

use std::collections::HashMap;

use anyhow::Result;
use futures_util::stream::{self, StreamExt, TryStreamExt};
use indicatif::ProgressBar;
use reqwest::header::CONTENT_LENGTH;
use reqwest::{Method, Url};
use serde::Deserialize;

use super::packer::Contents;
use super::push::{Outgoing, Transfer};
use super::resume::{Resumable, gone, with_body};
use super::{Client, Failure, files, progress};
use crate::formats::{Upload, UploadedFile};
use crate::records::{DraftInfo, DraftKey, FileInfo, ModelName};

/// A file up to this size costs more in waiting than in sending, so several go at once.
const SMALL: u64 = 1 << 20;
const AT_ONCE: usize = 4;
/// Every rank of a large run sends a few files, and listing the draft for each would cost more than it saves. It is
/// listed for more files than this, or for several that have more bytes.
const FEW_FILES: usize = 64;
const FEW_BYTES: u64 = 64 << 20;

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

    /// Describes the files. Those that the draft has already are not sent again.
    pub async fn add(&self, outgoing: &Outgoing) -> Result<Vec<FileInfo>> {
        let files = &outgoing.upload().files;
        let mut added = self.present(outgoing.upload()).await?;
        let lacking = (0..files.len()).filter(|&index| !added.contains_key(&files[index].name));
        let size = |index: &usize| files[*index].region.len();
        let (small, large): (Vec<_>, Vec<_>) = lacking.partition(|index| size(index) <= SMALL);
        let bar = progress::bar("uploading", small.iter().chain(&large).map(size).sum());
        let send_small = async |index: usize| {
            self.send(outgoing, index, &ProgressBar::hidden()).await.inspect(|file| bar.inc(file.size))
        };
        let mut sent: Vec<_> = stream::iter(small).map(&send_small).buffer_unordered(AT_ONCE).try_collect().await?;
        for index in large {
            sent.push(self.send(outgoing, index, &bar).await?);
        }
        added.extend(sent.into_iter().map(|file| (file.name.clone(), file)));
        let describe =
            |file: &UploadedFile| added.remove(&file.name).ok_or_else(|| self.client.unexpected("another file"));
        Ok(files.iter().map(describe).collect::<Result<_, _>>()?)
    }

    /// By name.
    async fn present(&self, upload: &Upload) -> Result<HashMap<String, FileInfo>> {
        if upload.files.len() <= 1 || (upload.files.len() <= FEW_FILES && upload.size() <= FEW_BYTES) {
            return Ok(HashMap::new());
        }
        let ask = async || match self.client.send(self.client.request(Method::GET, &self.url([]))).await {
            Err(failure) if failure.status == Some(404) => Ok(Vec::new()),
            response => Ok(self.client.read::<DraftInfo>(response?).await?.files),
        };
        let listed = self.client.retrying(&ProgressBar::hidden(), ask).await?;
        let listed: HashMap<String, FileInfo> = listed.into_iter().map(|file| (file.name.clone(), file)).collect();
        let has_size = |file: &&UploadedFile| listed.get(&file.name).is_some_and(|info| info.size == file.region.len());
        let alike = files::hash(Upload { files: upload.files.iter().filter(has_size).cloned().collect() }).await?;
        let same = alike.files.iter().filter(|file| listed[&file.name].sha256 == file.sha256);
        Ok(same.map(|file| (file.name.clone(), file.info())).collect())
    }

    async fn send(&self, outgoing: &Outgoing, index: usize, bar: &ProgressBar) -> Result<FileInfo> {
        let file = &outgoing.upload().files[index];
        let mut url = self.url(["files"].into_iter().chain(file.name.split('/')));
        match outgoing {
            Outgoing::Packets(packer) => {
                let (_, answer) =
                    packer.send(|| self.client.request(Method::PUT, &url), Contents::File(index), bar).await?;
                Ok(FileInfo::deserialize(answer).map_err(|error| self.client.unexpected(error))?)
            }
            Outgoing::Plain(_, transfer) => {
                url.query_pairs_mut().append_pair("sha256", &file.sha256.to_string());
                self.plain(&url, file, transfer, bar).await.map(|()| file.info())
            }
        }
    }

    async fn plain(&self, url: &Url, file: &UploadedFile, transfer: &Transfer, bar: &ProgressBar) -> Result<()> {
        if file.region.len() <= transfer.resume_above {
            return self.at_once(url, file, bar).await;
        }
        let mut resumable = Resumable::new(self.client, self.model, file, transfer.state.as_deref());
        let outcome = self.resuming(url, &mut resumable, bar).await;
        if outcome.as_ref().err().is_none_or(|failure| failure.code == "digest_mismatch") {
            resumable.discard().await;
        }
        Ok(outcome?)
    }

    async fn at_once(&self, url: &Url, file: &UploadedFile, bar: &ProgressBar) -> Result<()> {
        let start = bar.position();
        let attempt = async || {
            bar.set_position(start);
            let request = with_body(self.client, self.client.request(Method::PUT, url), file.region.clone(), bar);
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
