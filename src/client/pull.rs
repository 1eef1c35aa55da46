//! Verified downloads.
//!
//! [Packets](crate::codec::packet) are checked one by one against their chunks' hashes, and together against their
//! tally. After a check that fails, the bytes come plain. A file that did not come as one unbroken stream of packets is
//! checked whole, against the SHA-256 that the server states.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Result, bail};
use bytes::Bytes;
use bytesize::ByteSize;
use futures_util::stream::{StreamExt, TryStreamExt};
use indicatif::ProgressBar;
use reqwest::header::{IF_RANGE, RANGE};
use reqwest::{Method, Response, StatusCode, Url};
use serde::Deserialize;

use super::base::Held;
use super::hub::Snapshot;
use super::model::RemoteModel;
use super::partial::Partial;
use super::unpack::{self, Batches};
use super::{Client, Failure, files, header, number, progress};
use crate::codec::packet::{BASE_HEADER, SIZE_HEADER, START_HEADER, packets};
use crate::manifest::Download;
use crate::records::{Digest, FileInfo, Version};

pub struct Pulled {
    pub path: PathBuf,
    pub size: u64,
    /// Unless it was neither known nor wanted.
    pub sha256: Option<Digest>,
}

pub struct Puller<'a> {
    pub client: &'a Client,
    pub version: &'a Version,
    pub as_packets: bool,
    /// The number of the version that the held chunks are of, if that is known.
    pub held_version: Option<i64>,
    pub wants_sha256: bool,
}

#[derive(Deserialize)]
struct Checksum {
    sha256: Digest,
}

impl Puller<'_> {
    /// By number, so that it stays the same version even if an alias moves meanwhile.
    fn route(&self, rest: &[&str]) -> Url {
        RemoteModel { client: self.client, name: &self.version.model }.version_url(self.version, rest)
    }

    /// One of a version's files, as it was uploaded.
    pub async fn file(&self, file: &FileInfo, path: PathBuf, held: Held) -> Result<Pulled> {
        let segments: Vec<&str> = ["files"].into_iter().chain(file.name.split('/')).collect();
        let partial = Partial::open(files::destination(&path)?)?;
        let pulled = self.fetch(self.route(&segments), partial, held, async |_| Ok(file.sha256)).await?;
        Ok(Pulled { path, size: pulled.size(), sha256: Some(file.sha256) })
    }

    pub async fn weights(&self, download: &Download, path: PathBuf, held: Held) -> Result<Pulled> {
        let client = self.client;
        let mut url = self.route(&["download"]);
        url.set_query(Some(&serde_html_form::to_string(download)?));
        let mut checksum = self.route(&["download", "sha256"]);
        checksum.set_query(url.query());
        let partial = self.partial(&path)?;
        // The server may have to read everything for it, so it has no time limit.
        let ask = async || client.read::<Checksum>(client.send(client.request(Method::GET, &checksum)).await?).await;
        let pulled = self.fetch(url, partial, held, async |bar| Ok(client.retrying(bar, &ask).await?.sha256)).await?;
        Ok(Pulled { path, size: pulled.size(), sha256: pulled.sha256() })
    }

    /// One of a version's files, as `/hf` serves it.
    pub async fn served(&self, snapshot: &Snapshot<'_>, name: &str, path: PathBuf, held: Held) -> Result<Pulled> {
        let stated = async |bar: &ProgressBar| Ok(snapshot.info(name, bar).await?.sha256);
        let pulled = self.fetch(snapshot.url(name), self.partial(&path)?, held, stated).await?;
        Ok(Pulled { path, size: pulled.size(), sha256: pulled.sha256() })
    }

    fn partial(&self, path: &Path) -> Result<Partial> {
        let mut partial = Partial::open(files::destination(path)?)?;
        if self.wants_sha256 {
            partial.hash()?;
        }
        Ok(partial)
    }

    async fn fetch(
        &self,
        url: Url,
        partial: Partial,
        held: Held,
        stated: impl AsyncFnOnce(&ProgressBar) -> Result<Digest>,
    ) -> Result<Partial> {
        let bar = progress::bar("downloading", 0);
        let held = self.as_packets.then(|| Arc::new(held));
        let mut fetch = Fetch { puller: self, url, is_continued: false, partial, held, bar: bar.clone() };
        if fetch.held.is_some() {
            fetch.fill().await?;
        }
        if fetch.held.is_none() || fetch.is_continued {
            fetch.partial.hash()?;
            let is_whole = fetch.held.is_some();
            let rest = async { if is_whole { Ok(()) } else { fetch.fill().await } };
            let ((), stated) = tokio::try_join!(rest, stated(&bar))?;
            fetch.check(stated).await?;
        }
        fetch.partial.finish()?;
        Ok(fetch.partial)
    }
}

/// One file on its way.
struct Fetch<'a> {
    puller: &'a Puller<'a>,
    url: Url,
    partial: Partial,
    /// Nothing, once the bytes come plain.
    held: Option<Arc<Held>>,
    /// Whether it begins with the bytes of an earlier answer.
    is_continued: bool,
    bar: ProgressBar,
}

impl Fetch<'_> {
    fn note(&self, line: &str) {
        self.bar.suspend(|| progress::note(line));
    }

    async fn check(&mut self, stated: Digest) -> Result<()> {
        if self.partial.sha256() != Some(stated) && self.is_continued {
            self.note("the partial file was damaged; starting again");
            self.partial.restart("")?;
            self.held = None;
            self.fill().await?;
        }
        if let Some(found) = self.partial.sha256().filter(|found| *found != stated) {
            self.partial.restart("")?;
            let detail = format!("the download's SHA-256 is {found}, not the stated {stated}, so it was discarded");
            bail!(Failure::new("digest_mismatch", detail));
        }
        Ok(())
    }

    /// Gets the rest, unless it has to give up on packets.
    async fn fill(&mut self) -> Result<()> {
        let mut retries = self.puller.client.retries();
        while let Err(failure) = self.attempt().await.map_err(Failure::of) {
            if failure.code == "damaged" && self.held.take().is_some() {
                self.note(&format!("{failure}; fetching the rest as plain bytes"));
                break;
            }
            retries.wait(failure, self.partial.len, &self.bar).await?;
        }
        Ok(())
    }

    async fn attempt(&mut self) -> Result<()> {
        let client = self.puller.client;
        let body = match self.held.clone() {
            Some(held) => self.request_packets(held).await?,
            None => self.request_plain().await?,
        };
        let Some(mut body) = body else { return Ok(()) };
        while let Some(parts) = client.unless_stalled(&self.bar, body.try_next()).await? {
            parts.iter().try_for_each(|bytes| self.partial.write(bytes))?;
            self.bar.set_position(self.partial.len);
        }
        Ok(())
    }

    /// The plain bytes that follow those of the partial file, if any do.
    async fn request_plain(&mut self) -> Result<Option<Batches<Bytes>>> {
        let client = self.puller.client;
        let Partial { etag, len, .. } = &self.partial;
        let mut request = client.request(Method::GET, &self.url);
        if self.partial.can_continue() {
            request = request.header(IF_RANGE, etag).header(RANGE, format!("bytes={len}-"));
        }
        let response = match client.send(request).await {
            Err(failure) if failure.status == Some(416) => {
                self.is_continued = true;
                return Ok(None);
            }
            response => response?,
        };
        let start = if response.status() == StatusCode::PARTIAL_CONTENT { *len } else { 0 };
        self.begin(&response, start, start.saturating_add(response.content_length().unwrap_or(0)))?;
        Ok(Some(client.body(response).map_ok(|bytes| vec![bytes]).boxed()))
    }

    /// The same from packets. Nothing, if the destination is the download already.
    async fn request_packets(&mut self, held: Arc<Held>) -> Result<Option<Batches<Bytes>>> {
        let client = self.puller.client;
        let Partial { etag, len, .. } = &self.partial;
        let mut request = client.request(Method::POST, &self.url);
        if self.partial.can_continue() {
            request = request.header(IF_RANGE, etag).header(START_HEADER, *len);
        }
        if let Some(number) = self.puller.held_version {
            request = request.header(BASE_HEADER, number);
        }
        let response = client.send(client.with_hashes(request, held.keys())).await?;
        let start = number(&response, START_HEADER).filter(|start| [0, *len].contains(start));
        let (start, size) = start.zip(number(&response, SIZE_HEADER)).ok_or_else(|| client.unexpected("no packets"))?;
        self.begin(&response, start, size)?;
        let mut packets = packets(client.body(response)).boxed();
        if let Some(file) = self.partial.replaced().filter(|file| start == 0 && file.len() == size) {
            match unpack::unless_same(packets, file.clone(), client, &self.bar).await? {
                Some(all) => packets = all,
                None => return self.partial.settle_for(file).map(|()| None),
            }
        }
        Ok(Some(unpack::decoded(packets, held)))
    }

    fn begin(&mut self, response: &Response, start: u64, size: u64) -> Result<()> {
        self.is_continued = start > 0;
        if self.is_continued {
            self.note(&format!("resuming from {}", ByteSize(start)));
        } else {
            self.partial.restart(header(response, "etag").unwrap_or_default())?;
        }
        self.bar.set_length(size);
        self.bar.set_position(start);
        self.bar.reset_eta();
        Ok(())
    }
}
