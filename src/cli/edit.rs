//! `tag`, `lock`, `unlock`, `rm` and `restore`: the commands that change a stored version.

use std::collections::BTreeMap;

use anyhow::Result;
use bytesize::ByteSize;
use reqwest::{Method, Url};
use serde_json::{Value, json};

use super::flags::{Remote, labelled};
use super::{describe, output};
use crate::client::Failure;
use crate::client::model::RemoteModel;
use crate::records::{AliasName, Deletion, Label, ModelName, Version, VersionRef};
use crate::tensor::Real;

#[derive(clap::Args)]
pub struct Target {
    /// The version; a model alone means its latest
    #[arg(value_name = "MODEL@REF")]
    version: VersionRef,
    #[command(flatten)]
    remote: Remote,
}

impl Target {
    /// By number, so that a repeated request means the same version. An empty patch only looks it up.
    async fn patch(&self, patch: Value) -> Result<Version> {
        let model = RemoteModel { client: &self.remote.client()?, name: &self.version.model };
        let version = model.version(&self.version.reference).await?;
        if patch == json!({}) {
            return Ok(version);
        }
        model.change(Method::PATCH, &model.version_url(&version, &[]), patch).await
    }

    pub async fn lock(self, locked: bool, as_json: bool) -> Result<()> {
        let version = self.patch(json!({"locked": locked})).await?;
        let text = format!("{} {}", if locked { "locked" } else { "unlocked" }, version.at());
        Ok(output::either(as_json, &json!(version), &text)?)
    }
}

#[derive(clap::Args)]
pub struct Tag {
    #[command(flatten)]
    target: Target,
    /// Tags to set. With no change at all, the version's tags are listed
    #[arg(value_name = "NAME=VALUE", value_parser = labelled::<String>)]
    tags: Vec<(Label, String)>,
    /// A tag to remove. Repeats
    #[arg(long, env = "STATEHOUSE_REMOVE_TAG", value_name = "NAME")]
    remove: Vec<Label>,
    /// A metric to set, such as `top1=0.76`. Repeats
    #[arg(long, env = "STATEHOUSE_METRIC", value_name = "NAME=NUMBER", value_parser = labelled::<f64>)]
    metric: Vec<(Label, f64)>,
    /// Free text about the version
    #[arg(long, env = "STATEHOUSE_DESCRIPTION")]
    description: Option<String>,
}

impl Tag {
    pub async fn run(self, as_json: bool) -> Result<()> {
        let removed = self.remove.into_iter().map(|name| (name, None));
        let tags = BTreeMap::from_iter(removed.chain(self.tags.into_iter().map(|(name, value)| (name, Some(value)))));
        let metrics = BTreeMap::from_iter(self.metric.into_iter().map(|(name, value)| (name, Real(value))));
        let fields = [("tags", json!(tags)), ("metrics", json!(metrics)), ("description", json!(self.description))];
        let given = fields.into_iter().filter(|(_, value)| !value.is_null() && *value != json!({}));
        let version = self.target.patch(given.collect()).await?;
        Ok(output::either(as_json, &json!(version), &describe::labels(&version))?)
    }
}

#[derive(clap::Args)]
pub struct Restore {
    /// The deleted version; `ls --deleted` lists them
    #[arg(value_name = "MODEL@NUMBER")]
    version: VersionRef,
    #[command(flatten)]
    remote: Remote,
}

impl Restore {
    pub async fn run(self, as_json: bool) -> Result<()> {
        let model = RemoteModel { client: &self.remote.client()?, name: &self.version.model };
        let url = model.url(&["versions", &self.version.reference.to_string(), "restore"]);
        let version: Version = model.change(Method::POST, &url, json!({})).await?;
        output::warn(
            version.summary.warnings.iter().filter(|warning| matches!(&*warning.code, "expires" | "not_deleted")),
        );
        Ok(output::either(as_json, &json!(version), &format!("restored {}", version.at()))?)
    }
}

/// Unlike elsewhere, a model alone is not its latest version.
#[derive(Clone)]
enum Doomed {
    Version(VersionRef),
    Model(ModelName),
}

fn doomed(text: &str) -> Result<Doomed, String> {
    if text.contains('@') { text.parse().map(Doomed::Version) } else { text.parse().map(Doomed::Model) }
}

#[derive(clap::Args)]
pub struct Rm {
    /// A version; or a model, with --all or --alias
    #[arg(value_name = "MODEL@REF", value_parser = doomed)]
    what: Doomed,
    /// Delete the model with all its versions. It has no variable, so that it is never implied
    #[arg(long)]
    all: bool,
    /// Delete this alias of the model, and no version
    #[arg(long, env = "STATEHOUSE_REMOVE_ALIAS", conflicts_with_all = ["all", "dry_run"])]
    alias: Option<AliasName>,
    /// Say what would go and what that would free, and change nothing
    #[arg(long, env = "STATEHOUSE_DRY_RUN")]
    dry_run: bool,
    #[command(flatten)]
    remote: Remote,
}

impl Rm {
    pub async fn run(self, as_json: bool) -> Result<()> {
        let (Doomed::Model(name) | Doomed::Version(VersionRef { model: name, .. })) = &self.what;
        let model = RemoteModel { client: &self.remote.client()?, name };
        let (url, what) = match (&self.what, self.all, &self.alias) {
            (Doomed::Version(at), false, None) => {
                let version = model.version(&at.reference).await?;
                (model.version_url(&version, &[]), version.at().to_string())
            }
            (Doomed::Model(_), true, None) => (model.url(&[]), format!("model {name}")),
            (Doomed::Model(_), false, Some(alias)) => {
                (model.url(&["aliases", alias.as_str()]), format!("alias {alias}"))
            }
            _ => {
                let usage = format!(
                    "give `{name}@NUMBER` for a version, `{name} --alias ALIAS` for an alias, or `{name} --all`"
                );
                return Err(Failure::usage(usage).into());
            }
        };
        if self.dry_run {
            return preview(&model, url, &what, as_json).await;
        }
        model.delete(&url).await?;
        Ok(output::either(as_json, &json!({"deleted": what}), &format!("deleted {what}"))?)
    }
}

async fn preview(model: &RemoteModel<'_>, mut url: Url, what: &str, as_json: bool) -> Result<()> {
    url.set_query(Some("dry_run=true"));
    let deletion: Deletion = model.change(Method::DELETE, &url, json!({})).await?;
    let count =
        if deletion.versions == [what] { String::new() } else { format!(" with {} versions", deletion.versions.len()) };
    let text =
        format!("would delete {what}{count}, and free {} after the grace period", ByteSize(deletion.freed_bytes));
    Ok(output::either(as_json, &json!(deletion), &text)?)
}
