//! `push`: publishes files. The server checks each one's SHA-256 before it makes a version, and every attempt has the
//! same idempotency key, so a push that is tried again changes things once.

use std::path::PathBuf;

use anyhow::Result;
use bytesize::ByteSize;
use indicatif::ProgressBar;
use reqwest::header::CONTENT_LENGTH;
use reqwest::{Method, RequestBuilder, StatusCode, Url};
use serde::Deserialize;
use serde_json::Value;

use super::client::{Client, Remote, add_labels, labelled};
use super::failure::Failure;
use super::resume::{Resumable, gone, with_body};
use super::storage::size;
use super::{describe, files, output};
use crate::formats::{ReadError, Upload};
use crate::records::{Label, ModelName, Version, random_id};
use crate::registry::Options;

/// Each file takes about 110 bytes of the publish's address, which may have 64 KiB.
const MAX_FILES: usize = 500;

#[derive(clap::Args)]
pub struct Push {
    /// A checkpoint with its shards and side files, or the folder that holds them
    #[arg(required = true, value_name = "FILE")]
    files: Vec<PathBuf>,
    /// The model to add a version to; the first push creates it
    model: ModelName,
    /// A tag to set, such as `commit=3f2a91c`. Repeats
    #[arg(long, env = "STATEHOUSE_TAG", value_name = "NAME=VALUE", value_parser = labelled::<String>)]
    tag: Vec<(Label, String)>,
    /// A metric to set, such as `top1=0.76`. Repeats
    #[arg(long, env = "STATEHOUSE_METRIC", value_name = "NAME=NUMBER", value_parser = labelled::<f64>)]
    metric: Vec<(Label, f64)>,
    #[command(flatten)]
    options: Options,
    /// A push that repeats a key within a day gets the first one's answer [default: a random key]
    #[arg(long, env = "STATEHOUSE_IDEMPOTENCY_KEY", value_name = "KEY", value_parser = key, help_heading = "Transfer")]
    idempotency_key: Option<String>,
    /// A lone file up to this size goes in one request; anything else goes as uploads that can resume
    #[arg(long, env = "STATEHOUSE_RESUME_ABOVE", default_value = "64MiB", value_name = "SIZE", value_parser = size, help_heading = "Transfer")]
    resume_above: u64,
    /// Where unfinished uploads are noted [default: $XDG_STATE_HOME/statehouse, or ~/.local/state/statehouse]
    #[arg(long, env = "STATEHOUSE_STATE_DIR", help_heading = "Transfer")]
    state_dir: Option<PathBuf>,
    #[command(flatten)]
    remote: Remote,
}

fn key(text: &str) -> Result<String, &'static str> {
    let is_valid = (1..=256).contains(&text.len()) && text.bytes().all(|byte| matches!(byte, b' '..=b'~'));
    is_valid.then(|| text.into()).ok_or("use 1 to 256 printable ASCII characters")
}

fn default_state_dir() -> Option<PathBuf> {
    let chosen = std::env::var_os("XDG_STATE_HOME").map(PathBuf::from).filter(|path| path.is_absolute());
    Some(chosen.or_else(|| Some(std::env::home_dir()?.join(".local/state")))?.join("statehouse"))
}

impl Push {
    pub async fn run(self, as_json: bool) -> Result<()> {
        let Self { files, model, tag, metric, options, idempotency_key, resume_above, state_dir, remote } = self;
        options.check()?;
        let (client, upload) = (Client::new(remote)?, files::open(&files, MAX_FILES).await?);
        let mut url = client.url(&["models", model.as_str(), "versions"]);
        url.set_query(Some(&serde_html_form::to_string(&options)?));
        add_labels(&mut url, "tag", &tag);
        add_labels(&mut url, "metric", &metric);
        let mut publisher = Publisher { client: &client, url, key: idempotency_key.unwrap_or_else(random_id) };
        publisher.rehearse().await?;
        let digests = upload.files.iter().map(|file| ("sha256", file.sha256.to_string()));
        publisher.url.query_pairs_mut().extend_pairs(digests);

        let (status, answer) = if upload.files.len() == 1 && upload.size() <= resume_above {
            publisher.at_once(&upload).await?
        } else {
            let state = state_dir.or_else(default_state_dir);
            let mut parts: Vec<_> =
                upload.files.iter().map(|file| Resumable::new(&client, &model, file, state.as_deref())).collect();
            let outcome = publisher.resuming(&mut parts, upload.size()).await;
            // After a refusal they stay, so that the same push with another flag sends nothing again.
            if outcome.as_ref().err().is_none_or(|failure| failure.code == "digest_mismatch") {
                for part in parts {
                    part.discard().await;
                }
            }
            outcome?
        };
        let version = Version::deserialize(&answer).map_err(|error| client.unexpected(error))?;
        output::warn(&version.summary.warnings);
        Ok(if as_json { output::json(&answer) } else { output::text(&outcome(status, &version)) }?)
    }
}

fn outcome(status: StatusCode, version: &Version) -> String {
    let (at, weights) = (version.at(), describe::weights(&version.summary.weights));
    let head = match &version.job {
        Some(job) => format!("stored {at}; job {} casts it", job.id),
        None if version.version == 0 => format!("would publish a version of {}", version.model),
        None if status == StatusCode::CREATED => format!("published {at}"),
        None => format!("{at} already has these weights"),
    };
    let aliases = if version.aliases.is_empty() { String::new() } else { format!(" ({})", version.aliases.join(", ")) };
    let stored = Some(ByteSize(version.stored_bytes)).filter(|_| status == StatusCode::CREATED);
    format!("{head}{aliases}: {weights}{}", stored.map(|size| format!("; {size} stored")).unwrap_or_default())
}

struct Publisher<'a> {
    client: &'a Client,
    url: Url,
    key: String,
}

impl Publisher<'_> {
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

    /// It has no time limit, since the answer comes only when the version is stored and cast.
    async fn publish(&self, request: RequestBuilder) -> Result<(StatusCode, Value), Failure> {
        let response = self.client.send(request.header("idempotency-key", &self.key)).await?;
        Ok((response.status(), self.client.read(response).await?))
    }

    async fn at_once(&self, upload: &Upload) -> Result<(StatusCode, Value)> {
        let (file, mut url, bar) = (&upload.files[0], self.url.clone(), output::progress("uploading", upload.size()));
        url.path_segments_mut().expect("an HTTP address has a path").push(&file.name);
        let attempt = async || {
            bar.set_position(0);
            self.publish(with_body(self.client.request(Method::PUT, &url), file.region.clone(), &bar)).await
        };
        self.client.retrying(&bar, attempt).await
    }

    async fn resuming(&self, parts: &mut [Resumable<'_>], size: u64) -> Result<(StatusCode, Value), Failure> {
        let mut patience = self.client.patience();
        loop {
            let attempt = async {
                let (mut url, bar) = (self.url.clone(), output::progress("uploading", size));
                for part in parts.iter_mut() {
                    let id = part.complete(&bar).await?;
                    url.query_pairs_mut().append_pair("upload", &id);
                }
                drop(bar);
                let _bar = output::waiting("publishing");
                self.publish(self.client.request(Method::POST, &url).header(CONTENT_LENGTH, 0)).await.map_err(gone)
            };
            match attempt.await {
                Ok(answer) => return Ok(answer),
                Err(failure) => {
                    let reached = parts.iter().map(|part| part.received).sum();
                    patience.wait(failure, reached, &ProgressBar::hidden()).await?;
                }
            }
        }
    }
}
