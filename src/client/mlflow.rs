//! Reads a registered model through MLflow's REST API.

use std::fs::File;
use std::io::{Seek, Write};

use anyhow::{Context, Result, bail, ensure};
use futures_util::TryStreamExt;
use indicatif::ProgressBar;
use reqwest::{Method, Url};
use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::{Client, Failure, progress};
use crate::formats::{Region, UploadedFile, limits};
use crate::records::{Digest, check_file_name, split_path};
use crate::registry::Error;
use crate::tensor::Real;

const API: &str = "api/2.0/mlflow";
const PROXY: &str = "api/2.0/mlflow-artifacts/artifacts";

pub struct Mlflow(pub Client);

#[derive(Deserialize)]
pub struct RegisteredModel {
    pub name: String,
    pub description: Option<String>,
    #[serde(default)]
    pub aliases: Vec<Alias>,
}

#[derive(Deserialize)]
pub struct Alias {
    pub alias: String,
    pub version: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct ModelVersion {
    pub name: String,
    pub version: String,
    pub creation_timestamp: i64,
    pub current_stage: String,
    pub description: String,
    pub source: String,
    pub run_id: String,
    pub tags: Vec<Pair>,
    model_id: String,
}

#[derive(Deserialize)]
pub struct Pair {
    pub key: String,
    #[serde(default)]
    pub value: String,
}

#[derive(Deserialize)]
pub struct Metric {
    pub key: String,
    pub value: Real,
    pub timestamp: i64,
    #[serde(default)]
    pub step: i64,
}

/// A run, or a model that one has logged.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Tracked {
    pub info: Info,
    pub data: Data,
    pub outputs: Outputs,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Info {
    artifact_uri: String,
    pub creation_timestamp_ms: i64,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Data {
    pub metrics: Vec<Metric>,
    pub params: Vec<Pair>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Outputs {
    pub model_outputs: Vec<Output>,
}

#[derive(Deserialize)]
pub struct Output {
    pub model_id: String,
    #[serde(default)]
    pub step: i64,
}

#[derive(Deserialize)]
struct Artifact {
    path: String,
    #[serde(default)]
    is_dir: bool,
    file_size: Option<u64>,
}

/// The routes that lead to a version's files.
enum Store<'a> {
    /// The server's own proxy.
    Proxy,
    Run(&'a str),
    LoggedModel(&'a str),
}

impl ModelVersion {
    pub fn logged_model(&self) -> Option<&str> {
        let of_source = self.source.strip_prefix("models:/").filter(|id| id.starts_with("m-") && !id.contains('/'));
        of_source.or(Some(self.model_id.as_str()).filter(|id| !id.is_empty()))
    }
}

impl Mlflow {
    fn url(&self, path: &str, query: &[(&str, &str)]) -> Url {
        let mut url = self.0.address(path.split('/'));
        url.query_pairs_mut().extend_pairs(query.iter().filter(|(_, value)| !value.is_empty()));
        url
    }

    async fn get<T: DeserializeOwned>(&self, path: &str, query: &[(&str, &str)], field: &str) -> Result<T> {
        let mut answer: serde_json::Value = self.0.look_up(&self.url(path, query)).await?;
        Ok(T::deserialize(answer[field].take()).map_err(|error| self.0.unexpected(error))?)
    }

    async fn list<T: DeserializeOwned>(&self, path: &str, query: &[(&str, &str)], field: &str) -> Result<Vec<T>> {
        let mut items = Vec::new();
        let mut token = String::new();
        loop {
            let url = self.url(path, &[query, &[("page_token", &token)]].concat());
            let page: serde_json::Value = self.0.look_up(&url).await?;
            let listed = Option::<Vec<T>>::deserialize(&page[field]).map_err(|error| self.0.unexpected(error))?;
            items.extend(listed.unwrap_or_default());
            token = page["next_page_token"].as_str().unwrap_or_default().into();
            if token.is_empty() {
                return Ok(items);
            }
        }
    }

    pub async fn model(&self, name: &str) -> Result<RegisteredModel> {
        self.get(&format!("{API}/registered-models/get"), &[("name", name)], "registered_model").await
    }

    /// Oldest first.
    pub async fn versions(&self, name: &str) -> Result<Vec<ModelVersion>> {
        // A filter has no escapes, so a quote is matched as any character.
        let filter = format!("name {} '{}'", if name.contains('\'') { "LIKE" } else { "=" }, name.replace('\'', "_"));
        let query = [("filter", filter.as_str()), ("max_results", "1000")];
        let mut versions: Vec<ModelVersion> =
            self.list(&format!("{API}/model-versions/search"), &query, "model_versions").await?;
        versions.retain(|version| version.name == name);
        versions.sort_by_key(|version| version.version.parse::<u64>().ok());
        Ok(versions)
    }

    /// Nothing, if it has been deleted for good.
    async fn tracked(&self, path: &str, query: &[(&str, &str)], field: &str) -> Result<Tracked> {
        match self.get(path, query, field).await.map_err(Failure::of) {
            Err(failure) if failure.status == Some(404) => Ok(Tracked::default()),
            tracked => Ok(tracked?),
        }
    }

    pub async fn run(&self, id: &str) -> Result<Tracked> {
        if id.is_empty() {
            return Ok(Tracked::default());
        }
        self.tracked(&format!("{API}/runs/get"), &[("run_id", id)], "run").await
    }

    pub async fn logged_model(&self, id: &str) -> Result<Tracked> {
        self.tracked(&format!("{API}/logged-models/{id}"), &[], "model").await
    }

    pub async fn history(&self, run: &str, metric: &str) -> Result<Vec<Metric>> {
        let query = [("run_id", run), ("metric_key", metric), ("max_results", "25000")];
        self.list(&format!("{API}/metrics/get-history"), &query, "metrics").await
    }

    /// Downloads a version's files into nameless temporary ones.
    pub async fn files(&self, version: &ModelVersion, run: &Tracked) -> Result<Vec<UploadedFile>> {
        let query = [("name", version.name.as_str()), ("version", &version.version)];
        let uri: String = self.get(&format!("{API}/model-versions/get-download-uri"), &query, "artifact_uri").await?;
        let (store, root) = locate(&uri, version, run)?;
        let root = root.trim_matches('/');
        let mut files = Vec::new();
        let mut folders = vec![root.to_owned()];
        while let Some(folder) = folders.pop() {
            let mut artifacts = self.artifacts(&store, &folder).await?;
            // A lone file lists as nothing, or as if it were inside itself.
            let (parent, own_name) = split_path(&folder);
            if folder == root && !root.is_empty() && artifacts.len() < 2 {
                let siblings = self.artifacts(&store, parent.trim_end_matches('/')).await?;
                if let Some(lone) = siblings.into_iter().find(|other| other.path == folder && !other.is_dir) {
                    return Ok(vec![self.download(&store, version, &lone, own_name).await?]);
                }
            }
            folders.extend(artifacts.extract_if(.., |artifact| artifact.is_dir).map(|artifact| artifact.path));
            for artifact in artifacts {
                let name = artifact.path.strip_prefix(root).unwrap_or(&artifact.path).trim_start_matches('/');
                files.push(self.download(&store, version, &artifact, name).await?);
            }
            ensure!(files.len() + folders.len() < limits::FILES, Error::Invalid(format!("`{uri}` has too many files")));
        }
        ensure!(!files.is_empty(), Error::Invalid(format!("MLflow has no file at `{uri}`")));
        Ok(files)
    }

    /// Each with its path from the top of the store.
    async fn artifacts(&self, store: &Store<'_>, folder: &str) -> Result<Vec<Artifact>> {
        match store {
            Store::Run(id) => {
                self.list(&format!("{API}/artifacts/list"), &[("run_id", id), ("path", folder)], "files").await
            }
            Store::LoggedModel(id) => {
                let path = format!("{API}/logged-models/{id}/artifacts/directories");
                self.list(&path, &[("artifact_directory_path", folder)], "files").await
            }
            Store::Proxy => {
                let mut artifacts: Vec<Artifact> = self.list(PROXY, &[("path", folder)], "files").await?;
                for artifact in artifacts.iter_mut().filter(|_| !folder.is_empty()) {
                    artifact.path = format!("{folder}/{}", artifact.path);
                }
                Ok(artifacts)
            }
        }
    }

    async fn download(
        &self,
        store: &Store<'_>,
        version: &ModelVersion,
        artifact: &Artifact,
        name: &str,
    ) -> Result<UploadedFile> {
        check_file_name(name).map_err(Error::Invalid)?;
        let path = artifact.path.as_str();
        let url = match store {
            Store::Proxy => self.url(&format!("{PROXY}/{path}"), &[]),
            Store::Run(id) => self.url("get-artifact", &[("run_id", id), ("path", path)]),
            Store::LoggedModel(_) => self.url(
                "model-versions/get-artifact",
                &[("name", &version.name), ("version", &version.version), ("path", path)],
            ),
        };
        let file = tempfile::tempfile().context("cannot make a temporary file")?;
        let bar = progress::bar("downloading", artifact.file_size.unwrap_or(0));
        self.0.retrying(&bar, async || self.fill(&file, &url, &bar).await.map_err(Failure::of)).await?;
        let region = Region::whole(file)?;
        if artifact.file_size.is_some_and(|size| size != region.len()) {
            bail!(Failure::new(
                "damaged",
                format!("MLflow gave {} bytes of `{path}`, not as many as it lists", region.len())
            ));
        }
        Ok(UploadedFile { name: name.into(), region, sha256: Digest([0; 32]) })
    }

    async fn fill(&self, mut file: &File, url: &Url, bar: &ProgressBar) -> Result<()> {
        let client = &self.0;
        file.set_len(0)?;
        file.rewind()?;
        bar.set_position(0);
        // The server may first fetch the whole file from its own store.
        let mut body = client.body(client.send(client.request(Method::GET, url)).await?);
        while let Some(bytes) = client.unless_stalled(bar, body.try_next()).await? {
            file.write_all(&bytes).context("cannot write a temporary file; TMPDIR sets its folder")?;
            bar.inc(bytes.len() as u64);
        }
        Ok(())
    }
}

/// The store that a version's address is in, and its path there.
fn locate<'a>(uri: &'a str, version: &'a ModelVersion, run: &Tracked) -> Result<(Store<'a>, &'a str)> {
    let proxied = uri.strip_prefix("mlflow-artifacts:").map(|rest| match rest.strip_prefix("//") {
        Some(with_host) => with_host.split_once('/').map_or("", |(_, path)| path),
        None => rest,
    });
    let in_run = uri.strip_prefix(&run.info.artifact_uri).filter(|_| !run.info.artifact_uri.is_empty());
    if let Some(path) = proxied.or(uri.split_once(PROXY).map(|(_, path)| path)) {
        Ok((Store::Proxy, path))
    } else if let Some(rest) = uri.strip_prefix("runs:/") {
        let (id, path) = rest.split_once('/').unwrap_or((rest, ""));
        Ok((Store::Run(id), path))
    } else if let Some(id) = version.logged_model() {
        Ok((Store::LoggedModel(id), ""))
    } else if let Some(path) = in_run {
        Ok((Store::Run(&version.run_id), path))
    } else {
        bail!(Error::Invalid(format!("its files are at `{uri}`, which the MLflow server does not list; `push` them")))
    }
}
