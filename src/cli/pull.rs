//! `pull`: downloads one version, even if its alias moves meanwhile. Bytes gather in `PATH.part`, which a later pull
//! continues, and take the name `PATH` only when their SHA-256 is the one that the server states.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use bytesize::ByteSize;
use indicatif::ProgressBar;
use reqwest::header::{IF_RANGE, RANGE};
use reqwest::{Method, StatusCode, Url};
use serde::Deserialize;
use serde_json::json;
use sha2::{Digest as _, Sha256};

use super::client::{Client, Remote, header};
use super::failure::Failure;
use super::{files, output};
use crate::formats::Region;
use crate::manifest::Download;
use crate::records::{Digest, Version, VersionRef};
use crate::registry::check_file_name;

#[derive(clap::Args)]
pub struct Pull {
    /// The version; a model alone means its latest
    #[arg(value_name = "MODEL@REF")]
    at: VersionRef,
    /// The file to write, whose extension is the default format; or a folder to write into
    #[arg(short, long, env = "STATEHOUSE_OUTPUT", value_name = "PATH", default_value = ".")]
    output: PathBuf,
    #[command(flatten)]
    download: Download,
    #[command(flatten)]
    remote: Remote,
}

#[derive(Deserialize)]
struct Checksum {
    sha256: Digest,
}

impl Pull {
    pub async fn run(self, as_json: bool) -> Result<()> {
        let Self { at, output: path, mut download, remote } = self;
        let (client, is_original, model) = (Client::new(remote)?, download.is_original()?, at.model.as_str());
        let version: Version =
            client.look_up(&client.url(&["models", model, "versions", &at.reference.to_string()])).await?;
        let number = version.version.to_string();
        let route = |rest: &[&str]| client.url(&[&["models", model, "versions", &number], rest].concat());
        let is_folder = path.is_dir() || path.as_os_str().as_encoded_bytes().ends_with(b"/");
        let mut pulled = Vec::new();
        if is_original {
            for file in &version.summary.files {
                check_file_name(&file.name)?;
                let url = route(&["files"].into_iter().chain(file.name.split('/')).collect::<Vec<_>>());
                let is_inside = is_folder || version.summary.files.len() > 1;
                let path = if is_inside { path.join(&file.name) } else { path.clone() };
                pulled.push((fetch(&client, &url, &path, async |_| Ok(file.sha256)).await?, path));
            }
        } else {
            download.format = download.format.or(files::format_of(&path).filter(|_| !is_folder));
            let name = format!("{model}-v{number}.{}", download.format.unwrap_or_default().extension());
            let path = if is_folder { path.join(name) } else { path };
            let (mut url, mut checksum) = (route(&["download"]), route(&["download", "sha256"]));
            url.set_query(Some(&serde_html_form::to_string(&download)?));
            checksum.set_query(url.query());
            // The server may have to read everything for it, so it has no time limit.
            let ask =
                async || client.read::<Checksum>(client.send(client.request(Method::GET, &checksum)).await?).await;
            let stated = async |bar: &ProgressBar| Ok(client.retrying(bar, &ask).await?.sha256);
            pulled.push((fetch(&client, &url, &path, stated).await?, path));
        }
        if as_json {
            let files = pulled
                .iter()
                .map(|((size, sha256), path)| json!({"path": path.to_string_lossy(), "size": size, "sha256": sha256}));
            output::json(&json!({"model": model, "version": version.version, "files": files.collect::<Vec<_>>()}))?;
        } else {
            for ((size, _), path) in &pulled {
                let line = format!("pulled {} to {}: {}, verified", version.at(), path.display(), ByteSize(*size));
                output::text(&line)?;
            }
        }
        Ok(())
    }
}

/// Downloads to a path, and gives the size and the digest.
async fn fetch(
    client: &Client,
    url: &Url,
    path: &Path,
    stated: impl AsyncFnOnce(&ProgressBar) -> Result<Digest>,
) -> Result<(u64, Digest)> {
    let mut partial = Partial::open(files::destination(path)?)?;
    let (is_inherited, bar) = (partial.len > 0, output::progress("downloading", 0));
    let (mut found, stated) = tokio::try_join!(partial.fill(client, url, &bar), stated(&bar))?;
    if found != stated && is_inherited {
        bar.suspend(|| output::note("the partial file was damaged; starting again"));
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
    Ok((partial.len, found))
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
        let (region, mut hasher) = (Region::whole(file.try_clone()?)?, Sha256::new());
        region.for_each_block(|block| hasher.update(block))?;
        let etag = fs::read_to_string(&note).ok().filter(|etag| etag.bytes().all(|byte| byte.is_ascii_graphic()));
        Ok(Self { file, path, destination, note, etag: etag.unwrap_or_default(), len: region.len(), hasher })
    }

    fn restart(&mut self, etag: &str) -> io::Result<()> {
        self.file.set_len(0)?;
        (self.etag, self.len, self.hasher) = (etag.into(), 0, Sha256::new());
        fs::write(&self.note, etag)
    }

    /// Gets the rest, and gives the SHA-256 of the whole.
    async fn fill(&mut self, client: &Client, url: &Url, bar: &ProgressBar) -> Result<Digest> {
        let mut patience = client.patience();
        while let Err(error) = self.attempt(client, url, bar).await {
            patience.wait(error.into(), self.len, bar).await?;
        }
        Ok(Digest(self.hasher.clone().finalize().into()))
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
            bar.suspend(|| output::note(&format!("resuming from {}", ByteSize(self.len))));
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
