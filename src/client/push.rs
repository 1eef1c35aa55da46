//! Publishing files. The server checks their hashes before it makes a version, and every attempt has the same
//! idempotency key, so a push that is tried again changes things once.

use std::path::PathBuf;

use anyhow::Result;
use indicatif::ProgressBar;
use reqwest::header::CONTENT_LENGTH;
use reqwest::{Method, RequestBuilder, StatusCode, Url};
use serde_json::Value;

use super::draft::RemoteDraft;
use super::packer::{Contents, Packer};
use super::resume::{Resumable, gone, with_body};
use super::{Client, Failure, progress};
use crate::formats::{ReadError, Upload};
use crate::records::ModelName;

/// Files, and how they travel.
pub enum Outgoing {
    Packets(Box<Packer>),
    /// As they are, each with its SHA-256.
    Plain(Upload, Transfer),
}

impl Outgoing {
    pub fn upload(&self) -> &Upload {
        match self {
            Self::Packets(packer) => &packer.upload,
            Self::Plain(upload, _) => upload,
        }
    }
}

/// How plain bytes resume.
pub struct Transfer {
    /// A lone file up to this size goes in one request.
    pub resume_above: u64,
    /// Where unfinished uploads are noted.
    pub state: Option<PathBuf>,
}

pub struct Publisher<'a> {
    pub client: &'a Client,
    /// The route, with its parameters.
    pub url: Url,
    pub key: String,
}

impl Publisher<'_> {
    pub async fn push(self, model: &ModelName, outgoing: &Outgoing) -> Result<(StatusCode, Value)> {
        self.rehearse().await?;
        match outgoing {
            Outgoing::Packets(packer) => {
                let request = || self.client.request(Method::POST, &self.url).header("idempotency-key", &self.key);
                let bar = progress::bar("uploading", packer.upload.size());
                Ok(packer.send(request, Contents::AllFiles, &bar).await?)
            }
            Outgoing::Plain(upload, transfer) => self.plain(model, upload, transfer).await,
        }
    }

    async fn plain(mut self, model: &ModelName, upload: &Upload, transfer: &Transfer) -> Result<(StatusCode, Value)> {
        let digests = upload.files.iter().map(|file| ("sha256", file.sha256.to_string()));
        self.url.query_pairs_mut().extend_pairs(digests);
        if upload.files.len() == 1 && upload.size() <= transfer.resume_above {
            return self.at_once(upload).await;
        }
        let resumable = |file| Resumable::new(self.client, model, file, transfer.state.as_deref());
        let mut parts: Vec<_> = upload.files.iter().map(resumable).collect();
        let outcome = self.resuming(&mut parts, upload.size()).await;
        // After a refusal they stay, so that the same push with another flag sends nothing again.
        if outcome.as_ref().err().is_none_or(|failure| failure.code == "digest_mismatch") {
            for part in parts {
                part.discard().await;
            }
        }
        Ok(outcome?)
    }

    /// Adds the files, if there are any, and publishes all that the draft then has.
    pub async fn push_draft(&self, draft: &RemoteDraft<'_>, outgoing: &Outgoing) -> Result<(StatusCode, Value)> {
        self.rehearse().await?;
        draft.add(outgoing).await?;
        let mut url = draft.url(["publish"]);
        url.set_query(self.url.query());
        let bar = progress::waiting("publishing");
        let attempt = async || self.publish(self.client.request(Method::POST, &url).header(CONTENT_LENGTH, 0)).await;
        self.client.retrying(&bar, attempt).await
    }

    /// Publishes no bytes, so that a wrong token, parameter or parent is refused before any is sent.
    async fn rehearse(&self) -> Result<()> {
        let bar = ProgressBar::hidden();
        let attempt = async || {
            let request = self.client.request(Method::POST, &self.url).header(CONTENT_LENGTH, 0);
            match self.client.unless_stalled(&bar, self.client.send(request)).await {
                Err(failure) if failure.code == ReadError::Empty.code() => Ok(()),
                Err(failure) => Err(failure),
                Ok(response) => Err(self.client.unexpected(response.status())),
            }
        };
        self.client.retrying(&bar, attempt).await
    }

    /// It has no time limit, since the answer comes only when the version is stored and its job has ended.
    pub async fn publish(&self, request: RequestBuilder) -> Result<(StatusCode, Value), Failure> {
        let response = self.client.send(request.header("idempotency-key", &self.key)).await?;
        Ok((response.status(), self.client.read(response).await?))
    }

    async fn at_once(&self, upload: &Upload) -> Result<(StatusCode, Value)> {
        let file = &upload.files[0];
        let bar = progress::bar("uploading", upload.size());
        let mut url = self.url.clone();
        url.path_segments_mut().expect("an HTTP address has a path").push(&file.name);
        let attempt = async || {
            bar.set_position(0);
            self.publish(with_body(self.client, self.client.request(Method::PUT, &url), file.region.clone(), &bar))
                .await
        };
        self.client.retrying(&bar, attempt).await
    }

    async fn resuming(&self, parts: &mut [Resumable<'_>], size: u64) -> Result<(StatusCode, Value), Failure> {
        let mut retries = self.client.retries();
        loop {
            let attempt = async {
                let mut url = self.url.clone();
                let bar = progress::bar("uploading", size);
                for part in parts.iter_mut() {
                    let id = part.complete(&bar).await?;
                    url.query_pairs_mut().append_pair("upload", &id);
                }
                drop(bar);
                let _bar = progress::waiting("publishing");
                self.publish(self.client.request(Method::POST, &url).header(CONTENT_LENGTH, 0)).await.map_err(gone)
            };
            match attempt.await {
                Ok(answer) => return Ok(answer),
                Err(failure) => {
                    let reached = parts.iter().map(|part| part.received).sum();
                    retries.wait(failure, reached, &ProgressBar::hidden()).await?;
                }
            }
        }
    }
}
