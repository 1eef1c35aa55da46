//! Verified downloads. Bytes gather in `PATH.part`, which a later pull continues, and take the name `PATH` only when
//! their SHA-256 is the one that the server states.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use bytesize::ByteSize;
use indicatif::ProgressBar;
use reqwest::header::{IF_RANGE, RANGE};
use reqwest::{Method, StatusCode, Url};
use serde::Deserialize;

use super::{Client, Failure, files, header, progress};
use crate::formats::Region;
use crate::manifest::Download;
use crate::records::{Digest, FileInfo, Sha256, Version};

pub struct Pulled {
    pub path: PathBuf,
    pub size: u64,
    pub sha256: Digest,
}

#[derive(Deserialize)]
struct Checksum {
    sha256: Digest,
}

/// By number, so that it stays the same version even if an alias moves meanwhile.
fn route(client: &Client, version: &Version, rest: &[&str]) -> Url {
    client.url(&[&["models", version.model.as_str(), "versions", &version.version.to_string()], rest].concat())
}

/// One of a version's files, as it was uploaded.
pub async fn file(client: &Client, version: &Version, file: &FileInfo, path: PathBuf) -> Result<Pulled> {
    let segments: Vec<&str> = ["files"].into_iter().chain(file.name.split('/')).collect();
    fetch(client, &route(client, version, &segments), path, async |_| Ok(file.sha256)).await
}

pub async fn weights(client: &Client, version: &Version, download: &Download, path: PathBuf) -> Result<Pulled> {
    let mut url = route(client, version, &["download"]);
    url.set_query(Some(&serde_html_form::to_string(download)?));
    let mut checksum = route(client, version, &["download", "sha256"]);
    checksum.set_query(url.query());
    // The server may have to read everything for it, so it has no time limit.
    let ask = async || client.read::<Checksum>(client.send(client.request(Method::GET, &checksum)).await?).await;
    fetch(client, &url, path, async |bar| Ok(client.retrying(bar, &ask).await?.sha256)).await
}

async fn fetch(
    client: &Client,
    url: &Url,
    path: PathBuf,
    stated: impl AsyncFnOnce(&ProgressBar) -> Result<Digest>,
) -> Result<Pulled> {
    let mut partial = Partial::open(files::destination(&path)?)?;
    let is_inherited = partial.len > 0;
    let bar = progress::bar("downloading", 0);
    let (mut found, stated) = tokio::try_join!(partial.fill(client, url, &bar), stated(&bar))?;
    if found != stated && is_inherited {
        bar.suspend(|| progress::note("the partial file was damaged; starting again"));
        partial.restart("")?;
        found = partial.fill(client, url, &bar).await?;
    }
    if found != stated {
        partial.restart("")?;
        let detail = format!("the download's SHA-256 is {found}, not the stated {stated}, so it was discarded");
        return Err(Failure::new("digest_mismatch", detail).into());
    }
    partial.file.sync_all().and_then(|()| fs::rename(&partial.path, &partial.destination))?;
    fs::remove_file(&partial.note).ok();
    Ok(Pulled { path, size: partial.len, sha256: found })
}

/// The start of a download, locked against other pulls.
struct Partial {
    file: File,
    path: PathBuf,
    destination: PathBuf,
    /// Holds the ETag of the download that these bytes begin.
    note: PathBuf,
    etag: String,
    len: u64,
    hasher: Sha256,
}

impl Partial {
    fn open(destination: PathBuf) -> Result<Self> {
        let path = destination.with_added_extension("part");
        let note = path.with_added_extension("etag");
        let file = File::options().read(true).append(true).create(true).open(&path);
        let file = file.with_context(|| format!("cannot write {}", path.display()))?;
        // Some network file systems have no locks, and a pull there goes ahead without.
        let is_taken = matches!(file.try_lock(), Err(fs::TryLockError::WouldBlock));
        ensure!(!is_taken, "another pull is writing {}", destination.display());
        let region = Region::whole(file.try_clone()?)?;
        let mut hasher = Sha256::new();
        region.for_each_block(|block| hasher.update(block))?;
        let etag = fs::read_to_string(&note).ok().filter(|etag| etag.bytes().all(|byte| byte.is_ascii_graphic()));
        Ok(Self { file, path, destination, note, etag: etag.unwrap_or_default(), len: region.len(), hasher })
    }

    fn restart(&mut self, etag: &str) -> io::Result<()> {
        self.file.set_len(0)?;
        self.etag = etag.into();
        self.len = 0;
        self.hasher = Sha256::new();
        fs::write(&self.note, etag)
    }

    /// Gets the rest, and gives the SHA-256 of the whole.
    async fn fill(&mut self, client: &Client, url: &Url, bar: &ProgressBar) -> Result<Digest> {
        let mut retries = client.retries();
        while let Err(error) = self.attempt(client, url, bar).await {
            retries.wait(Failure::of(error), self.len, bar).await?;
        }
        Ok(self.hasher.clone().finish())
    }

    async fn attempt(&mut self, client: &Client, url: &Url, bar: &ProgressBar) -> Result<()> {
        let mut request = client.request(Method::GET, url);
        if self.len > 0 && !self.etag.is_empty() {
            request = request.header(RANGE, format!("bytes={}-", self.len)).header(IF_RANGE, &self.etag);
        }
        let mut response = match client.send(request).await {
            // Nothing follows what is already here.
            Err(failure) if failure.status == Some(416) => return Ok(()),
            response => response?,
        };
        let path = self.path.clone();
        let unwritable = || format!("cannot write {}", path.display());
        if response.status() == StatusCode::PARTIAL_CONTENT {
            bar.suspend(|| progress::note(&format!("resuming from {}", ByteSize(self.len))));
        } else {
            self.restart(header(&response, "etag").unwrap_or_default()).with_context(unwritable)?;
        }
        bar.set_length(self.len.saturating_add(response.content_length().unwrap_or(0)));
        bar.set_position(self.len);
        bar.reset_eta();
        while let Some(bytes) =
            client.unless_stalled(bar, async { response.chunk().await.map_err(|error| client.broken(error)) }).await?
        {
            self.file.write_all(&bytes).with_context(unwritable)?;
            self.hasher.update(&bytes);
            self.len += bytes.len() as u64;
            bar.set_position(self.len);
        }
        Ok(())
    }
}

impl Drop for Partial {
    /// A pull that got nothing leaves nothing.
    fn drop(&mut self) {
        if self.len == 0 {
            fs::remove_file(&self.path).ok();
            fs::remove_file(&self.note).ok();
        }
    }
}
