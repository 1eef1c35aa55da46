//! `ls` and `diff`: commands that only ask the server.

use anyhow::Result;
use reqwest::Method;
use serde_json::{Value, json};

use super::flags::{Remote, labelled};
use super::{describe, output};
use crate::client::{Failure, add_labels, progress};
use crate::records::{Digest, Label, ModelName, VersionRef};
use crate::server::api::{DiffFormat, DiffQuery};

#[derive(clap::Args)]
pub struct Ls {
    /// List this model's versions, newest first, instead of the models
    model: Option<ModelName>,
    /// List the versions of all models. --digest, --parent and --deleted imply it
    #[arg(long, env = "STATEHOUSE_VERSIONS")]
    versions: bool,
    /// Only models whose name contains this, in any case
    #[arg(long, env = "STATEHOUSE_SEARCH", conflicts_with_all = ["model", "versions", "digest", "parent", "deleted"])]
    search: Option<String>,
    /// Only versions with this tag, or the models that have one. Repeats
    #[arg(long, env = "STATEHOUSE_TAG", value_name = "NAME=VALUE", value_parser = labelled::<String>)]
    tag: Vec<(Label, String)>,
    /// Only versions whose weights have this digest
    #[arg(long, env = "STATEHOUSE_DIGEST")]
    digest: Option<Digest>,
    /// Only versions that descend from this one
    #[arg(long, env = "STATEHOUSE_PARENT", value_name = "MODEL@REF")]
    parent: Option<VersionRef>,
    /// Only deleted versions that can be restored
    #[arg(long, env = "STATEHOUSE_DELETED")]
    deleted: bool,
    /// `metric.NAME`; `name`, `updated_at`, `stored_bytes` or `logical_bytes` for models; `version` or `step` for versions. A leading `-` reverses it
    #[arg(long, env = "STATEHOUSE_SORT", allow_hyphen_values = true)]
    sort: Option<String>,
    /// The most to list [default: all]
    #[arg(long, env = "STATEHOUSE_LIMIT", value_parser = clap::value_parser!(u64).range(1..))]
    limit: Option<u64>,
    #[command(flatten)]
    remote: Remote,
}

impl Ls {
    pub async fn run(self, as_json: bool) -> Result<()> {
        let client = self.remote.client()?;
        let filters = [
            ("digest", self.digest.map(|digest| digest.to_string())),
            ("parent", self.parent.map(|parent| parent.to_string())),
            ("deleted", self.deleted.then(|| "true".into())),
        ];
        let lists_versions = self.versions || self.model.is_some() || filters.iter().any(|(_, value)| value.is_some());
        if lists_versions && self.model.is_none() && self.sort.is_some() {
            return Err(
                Failure::usage("versions across models cannot be sorted; name a model, or leave --sort out").into()
            );
        }
        let mut url = match &self.model {
            Some(model) => client.url(&["models", model.as_str(), "versions"]),
            None => client.url(&[if lists_versions { "versions" } else { "models" }]),
        };
        add_labels(&mut url, "tag", &self.tag);
        let query = filters.into_iter().chain([("search", self.search), ("sort", self.sort)]);
        url.query_pairs_mut().extend_pairs(query.filter_map(|(name, value)| Some((name, value?))));
        let list = client.list::<Value>(&url, self.limit).await?;
        output::warn(&list.warnings);
        if as_json {
            return Ok(output::json(&json!(list))?);
        }
        let items = Value::from(list.items);
        let table = match lists_versions {
            true => serde_json::from_value(items).map(|versions| describe::versions(versions, self.model.is_none())),
            false => serde_json::from_value(items).map(describe::models),
        };
        Ok(output::text(&table.map_err(|error| client.unexpected(error))?)?)
    }
}

#[derive(clap::Args)]
pub struct Diff {
    #[command(flatten)]
    query: DiffQuery,
    #[command(flatten)]
    remote: Remote,
}

impl Diff {
    pub async fn run(mut self, as_json: bool) -> Result<()> {
        let format = if as_json { DiffFormat::Json } else { self.query.format.unwrap_or(DiffFormat::Text) };
        self.query.format = Some(format);
        let client = self.remote.client()?;
        let bar = progress::waiting("comparing");
        let mut url = client.url(&["diff"]);
        url.set_query(Some(&serde_html_form::to_string(&self.query)?));
        // The server may have to read both versions, so there is no time limit.
        let ask = async || {
            let response = client.send(client.request(Method::GET, &url)).await?;
            response.bytes().await.map_err(|error| client.broken(error))
        };
        let body = client.retrying(&bar, ask).await?;
        drop(bar);
        Ok(match format {
            DiffFormat::Json => output::json(&serde_json::from_slice(&body).map_err(|error| client.unexpected(error))?),
            DiffFormat::Text | DiffFormat::Markdown => output::text(&String::from_utf8_lossy(&body)),
        }?)
    }
}
