//! Adds files to a draft. Each goes with its SHA-256, and sending one again only replaces it with itself.

use anyhow::Result;
use indicatif::ProgressBar;
use reqwest::header::CONTENT_LENGTH;
use reqwest::{Method, Url};

use super::push::Transfer;
use super::resume::{Resumable, gone, with_body};
use super::{Client, Failure, progress};
use crate::formats::{Upload, UploadedFile};
use crate::records::{DraftKey, ModelName};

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

    pub async fn add(&self, upload: &Upload, transfer: &Transfer) -> Result<()> {
        let bar = progress::bar("uploading", upload.size());
        for file in &upload.files {
            let mut url = self.url(["files"].into_iter().chain(file.name.split('/')));
            url.query_pairs_mut().append_pair("sha256", &file.sha256.to_string());
            if file.region.len() <= transfer.resume_above {
                self.at_once(&url, file, &bar).await?;
                continue;
            }
            let mut resumable = Resumable::new(self.client, self.model, file, transfer.state.as_deref());
            let outcome = self.resuming(&url, &mut resumable, &bar).await;
            if outcome.as_ref().err().is_none_or(|failure| failure.code == "digest_mismatch") {
                resumable.discard().await;
            }
            outcome?;
        }
        Ok(())
    }

    async fn at_once(&self, url: &Url, file: &UploadedFile, bar: &ProgressBar) -> Result<()> {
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
