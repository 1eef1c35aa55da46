//! A model in a registry, as commands read and fill it. Each step can be taken again.

use std::collections::BTreeMap;

use anyhow::Result;
use indicatif::ProgressBar;
use reqwest::{Method, Url};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::packer::Packer;
use super::push::{Outgoing, Publisher};
use super::{Client, Failure, add_labels};
use crate::formats::Upload;
use crate::records::{AliasName, Label, Model, ModelName, Record, Reference, Version, random_id};
use crate::registry::Options;
use crate::tensor::Real;

const RECORDS_AT_ONCE: usize = 10_000;

pub struct RemoteModel<'a> {
    pub client: &'a Client,
    pub name: &'a ModelName,
}

impl RemoteModel<'_> {
    pub fn url(&self, rest: &[&str]) -> Url {
        self.client.url(&[&["models", self.name.as_str()], rest].concat())
    }

    pub fn version_url(&self, version: &Version, rest: &[&str]) -> Url {
        self.url(&[&["versions", &version.version.to_string()], rest].concat())
    }

    pub async fn version(&self, reference: &Reference) -> Result<Version> {
        self.client.look_up(&self.url(&["versions", &reference.to_string()])).await
    }

    /// Newest first. A model that does not exist has none.
    pub async fn versions(&self) -> Result<Vec<Version>> {
        match self.client.list(&self.url(&["versions"]), None).await.map_err(Failure::of) {
            Err(failure) if failure.code == "model_not_found" => Ok(Vec::new()),
            versions => Ok(versions?.items),
        }
    }

    pub async fn log(&self, version: &Version) -> Result<Vec<Record>> {
        Ok(self.client.list(&self.version_url(version, &["metrics"]), None).await?.items)
    }

    /// The version that an alias points to, if it is set.
    pub async fn alias(&self, alias: &AliasName) -> Result<Option<i64>> {
        Ok(self.client.look_up::<Model>(&self.url(&[])).await?.aliases.get(alias.as_str()).copied())
    }

    pub async fn delete(&self, url: &Url) -> Result<()> {
        let delete = async || self.client.send(self.client.request(Method::DELETE, url)).await;
        self.client.retrying(&ProgressBar::hidden(), delete).await.map(drop)
    }

    /// A request that may be repeated.
    pub async fn change<T: DeserializeOwned>(&self, method: Method, url: &Url, body: Value) -> Result<T> {
        let client = self.client;
        let key = random_id();
        let request = || client.request(method.clone(), url).header("idempotency-key", &key).body(body.to_string());
        client.retrying(&ProgressBar::hidden(), async || client.read(client.send(request()).await?).await).await
    }

    /// Also says whether the version is new.
    pub async fn publish(
        &self,
        upload: Upload,
        options: &Options,
        tags: &[(Label, String)],
    ) -> Result<(Version, bool)> {
        let client = self.client;
        let mut url = self.url(&["versions"]);
        url.set_query(Some(&serde_html_form::to_string(options)?));
        add_labels(&mut url, "tag", tags);
        let outgoing = Outgoing::Packets(Packer::new(client, upload, Vec::new(), &options.reading).await?.into());
        let (status, answer) = Publisher { client, url, key: random_id() }.push(self.name, &outgoing).await?;
        Ok((Version::deserialize(answer).map_err(|error| client.unexpected(error))?, status.as_u16() == 201))
    }

    pub async fn add_to_log(&self, version: &Version, records: &[Record]) -> Result<()> {
        for batch in records.chunks(RECORDS_AT_ONCE) {
            self.change::<Value>(Method::POST, &self.version_url(version, &["metrics"]), json!(batch)).await?;
        }
        Ok(())
    }

    /// Sets those that differ, so that a metric which follows the log goes on doing so.
    pub async fn label(
        &self,
        version: &Version,
        mut tags: BTreeMap<String, String>,
        mut metrics: BTreeMap<String, Real>,
    ) -> Result<Version> {
        let url = self.version_url(version, &[]);
        let current: Version = self.client.look_up(&url).await?;
        tags.retain(|name, value| current.tags.get(name) != Some(value));
        metrics.retain(|name, value| current.metrics.get(name).map(|other| json!(other)) != Some(json!(value)));
        if tags.is_empty() && metrics.is_empty() {
            return Ok(current);
        }
        self.change(Method::PATCH, &url, json!({"tags": tags, "metrics": metrics})).await
    }

    /// Through the alias's gate.
    pub async fn give_alias(&self, alias: &str, version: &Version) -> Result<()> {
        let body = json!({"version": version.version});
        self.change::<Value>(Method::PUT, &self.url(&["aliases", alias]), body).await.map(drop)
    }
}
