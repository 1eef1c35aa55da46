//! A version's folder as `/hf` serves it.

use anyhow::Result;
use indicatif::ProgressBar;
use reqwest::{Method, Url};
use serde::Deserialize;

use super::Client;
use crate::records::{Digest, FileInfo, Version, check_file_name};
use crate::registry::Error;

/// One commit, so that its files belong together.
pub struct Snapshot<'a> {
    client: &'a Client,
    repository: String,
    commit: String,
    pub paths: Vec<String>,
}

#[derive(Deserialize)]
struct Description {
    sha: String,
    siblings: Vec<Sibling>,
}

#[derive(Deserialize)]
struct Sibling {
    rfilename: String,
}

#[derive(Deserialize)]
struct PathInfo {
    size: u64,
    lfs: Checksum,
}

#[derive(Deserialize)]
struct Checksum {
    oid: Digest,
}

fn api(client: &Client, repository: &str, route: &str, revision: &str) -> Url {
    client.address(["hf", "api", "models"].into_iter().chain(repository.split('/')).chain([route, revision]))
}

impl<'a> Snapshot<'a> {
    pub async fn of(client: &'a Client, version: &Version) -> Result<Self> {
        let repository = version.model.to_string();
        let url = api(client, &repository, "revision", &format!("v{}", version.version));
        let Description { sha, siblings } = client.look_up(&url).await?;
        let paths = Vec::from_iter(siblings.into_iter().map(|sibling| sibling.rfilename));
        paths.iter().try_for_each(|path| check_file_name(path)).map_err(Error::Invalid)?;
        Ok(Self { client, repository, commit: sha, paths })
    }

    pub(super) fn url(&self, path: &str) -> Url {
        let start = ["hf"].into_iter().chain(self.repository.split('/')).chain(["resolve", &self.commit]);
        self.client.address(start.chain(path.split('/')))
    }

    /// The server may have to read the file for it, so it has no time limit.
    pub async fn info(&self, path: &str, bar: &ProgressBar) -> Result<FileInfo> {
        let client = self.client;
        let mut url = api(client, &self.repository, "paths-info", &self.commit);
        url.set_query(Some("checksums=true"));
        let form = serde_html_form::to_string([("paths", path)])?;
        let ask = async || client.read(client.send(client.request(Method::POST, &url).body(form.clone())).await?).await;
        let [PathInfo { size, lfs }] = client.retrying(bar, ask).await?;
        Ok(FileInfo { name: path.into(), size, sha256: lfs.oid })
    }
}
