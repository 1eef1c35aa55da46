//! `ls` and `diff`: commands that only ask the server.

use anyhow::Result;
use reqwest::Method;
use serde::Deserialize;
use serde_json::{Value, json};

use super::flags::{Remote, labelled};
use super::{describe, output};
use crate::client::{add_labels, progress};
use crate::records::{Label, ModelName, Warning};
use crate::server::api::{DiffFormat, DiffQuery};

const PAGE: u64 = 1000;

#[derive(clap::Args)]
pub struct Ls {
    /// List this model's versions, newest first, instead of the models
    model: Option<ModelName>,
    /// Only models whose name contains this, in any case
    #[arg(long, env = "STATEHOUSE_SEARCH", conflicts_with = "model")]
    search: Option<String>,
    /// Only versions with this tag, or the models that have one. Repeats
    #[arg(long, env = "STATEHOUSE_TAG", value_name = "NAME=VALUE", value_parser = labelled::<String>)]
    tag: Vec<(Label, String)>,
    /// `metric.NAME`; `name` or `updated_at` for models; `version` or `step` for versions. A leading `-` reverses it
    #[arg(long, env = "STATEHOUSE_SORT", allow_hyphen_values = true)]
    sort: Option<String>,
    /// The most to list [default: all]
    #[arg(long, env = "STATEHOUSE_LIMIT", value_parser = clap::value_parser!(u64).range(1..))]
    limit: Option<u64>,
    #[command(flatten)]
    remote: Remote,
}

#[derive(Deserialize)]
struct Page {
    items: Vec<Value>,
    next: Option<String>,
    #[serde(default)]
    warnings: Vec<Warning>,
}

impl Ls {
    pub async fn run(self, as_json: bool) -> Result<()> {
        let client = self.remote.client()?;
        let limit = self.limit.unwrap_or(u64::MAX);
        let mut list = match &self.model {
            Some(model) => client.url(&["models", model.as_str(), "versions"]),
            None => client.url(&["models"]),
        };
        add_labels(&mut list, "tag", &self.tag);
        let mut items = Vec::new();
        let mut cursor = None;
        let mut warnings = Vec::new();
        loop {
            let mut url = list.clone();
            let wanted = Some(PAGE.min(limit - items.len() as u64).to_string());
            let query = [("search", &self.search), ("sort", &self.sort), ("limit", &wanted), ("cursor", &cursor)];
            url.query_pairs_mut().extend_pairs(query.iter().filter_map(|(name, value)| Some((name, value.as_ref()?))));
            let page: Page = client.look_up(&url).await?;
            if items.is_empty() {
                warnings = page.warnings;
            }
            items.extend(page.items);
            cursor = page.next;
            if cursor.is_none() || items.len() as u64 >= limit {
                break;
            }
        }
        output::warn(&warnings);
        if as_json {
            let mut list = json!({"items": items, "next": cursor});
            if !warnings.is_empty() {
                list["warnings"] = json!(warnings);
            }
            return Ok(output::json(&list)?);
        }
        let table = match self.model {
            Some(_) => serde_json::from_value(items.into()).map(describe::versions),
            None => serde_json::from_value(items.into()).map(describe::models),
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
