//! `quantize`, `merge` and `average`: on a registry's versions, or on local files.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use reqwest::Method;
use serde::Deserialize;
use serde_json::json;

use super::derive_local::LocalDerivation;
use super::flags::{Labelling, Remote};
use super::{describe, output};
use crate::client::push::Publisher;
use crate::client::{Client, Failure, files, progress};
use crate::records::{Derivation, Job, ModelName, Operation, Quantization, Report, Version, VersionRef, random_id};
use crate::server::api::DeriveOptions;

#[derive(clap::Args)]
pub struct Quantize {
    /// A version, as MODEL@REF, or a local model's folder
    source: PathBuf,
    /// The model to add the result to, or for a local source a new folder
    output: PathBuf,
    #[command(flatten)]
    quantization: Quantization,
    #[command(flatten)]
    common: Common,
}

#[derive(clap::Args)]
pub struct Merge {
    /// A peft adapter, as MODEL@REF or a local folder
    adapter: PathBuf,
    /// The model to add the result to, or for a local adapter a new folder
    output: PathBuf,
    /// What to merge it into, given in the same way [default: its parent, or what its adapter_config.json names]
    // `STATEHOUSE_BASE` is a file for `push` and `pull`.
    #[arg(long, env = "STATEHOUSE_MERGE_BASE")]
    base: Option<PathBuf>,
    #[command(flatten)]
    common: Common,
}

#[derive(clap::Args)]
pub struct Average {
    /// Versions, as MODEL@REF, or local checkpoints or folders
    #[arg(required = true, value_name = "SOURCE")]
    sources: Vec<PathBuf>,
    /// The model to add the result to; for local sources a new folder, or a .safetensors, .pt or .npz file
    output: PathBuf,
    /// One for each source, such as `1,2,3`. They are divided by their sum [default: equal ones]
    // `STATEHOUSE_WEIGHTS` is a file for `push`.
    #[arg(long, env = "STATEHOUSE_AVERAGE_WEIGHTS", value_delimiter = ',', allow_hyphen_values = true)]
    weights: Option<Vec<f64>>,
    #[command(flatten)]
    common: Common,
}

#[derive(clap::Args)]
struct Common {
    #[command(flatten)]
    options: DeriveOptions,
    #[command(flatten)]
    labels: Labelling,
    /// For local files: the entry that holds the weights, such as `ema`. Default: found by rule
    #[arg(long, env = "STATEHOUSE_KEY")]
    key: Option<String>,
    #[command(flatten)]
    remote: Remote,
}

/// The version that an argument names, unless it is a path. One that is mistyped in a folder that exists is a path too.
fn version_of(argument: &Path) -> Option<VersionRef> {
    let text = argument.to_str().filter(|_| !argument.exists())?;
    let is_path = files::format_of(argument).is_some() || argument.parent().is_some_and(Path::is_dir);
    text.parse().ok().filter(|_| text.contains('@') || !is_path)
}

/// The versions that some arguments name, unless they are all paths.
fn versions_of<'a>(arguments: impl IntoIterator<Item = &'a PathBuf>) -> Result<Option<Vec<VersionRef>>> {
    let (versions, paths): (Vec<_>, Vec<_>) =
        arguments.into_iter().partition(|argument| version_of(argument).is_some());
    if let (Some(version), Some(path)) = (versions.first(), paths.first()) {
        let mixed = format!(
            "`{}` is a local path and `{}` is not; give all sources in one way",
            path.display(),
            version.display()
        );
        return Err(Failure::usage(mixed).into());
    }
    Ok(paths.is_empty().then(|| versions.into_iter().filter_map(|argument| version_of(argument)).collect()))
}

impl Quantize {
    pub async fn run(self, as_json: bool) -> Result<()> {
        let Self { source, output, quantization, common } = self;
        let Some(from) = versions_of([&source])? else {
            return common.local(Operation::quantize(quantization), vec![source], None, output, as_json).await;
        };
        let Quantization { scheme, group_size, include, keep } = quantization;
        common.remote(&Derivation::Quantize { from, scheme, group_size, include, keep }, &output, as_json).await
    }
}

impl Merge {
    pub async fn run(self, as_json: bool) -> Result<()> {
        let Self { adapter, output, base, common } = self;
        let Some(mut from) = versions_of([&adapter].into_iter().chain(&base))? else {
            return common.local(Operation::MergeLora {}, vec![adapter], base, output, as_json).await;
        };
        let base = from.split_off(1).pop();
        common.remote(&Derivation::MergeLora { from, base }, &output, as_json).await
    }
}

impl Average {
    pub async fn run(self, as_json: bool) -> Result<()> {
        let Self { sources, output, weights, common } = self;
        let operation = Operation::average(weights.clone(), sources.len());
        let Some(from) = versions_of(&sources)? else {
            return common.local(operation, sources, None, output, as_json).await;
        };
        // JSON has no NaN for the server to refuse.
        operation.check(from.len()).map_err(Failure::usage)?;
        common.remote(&Derivation::Average { from, weights }, &output, as_json).await
    }
}

impl Common {
    async fn local(
        self,
        operation: Operation,
        sources: Vec<PathBuf>,
        base: Option<PathBuf>,
        output: PathBuf,
        as_json: bool,
    ) -> Result<()> {
        operation.check(sources.len()).map_err(Failure::usage)?;
        let others = DeriveOptions { dtype: None, ..self.options };
        ensure!(
            json!(others) == json!(DeriveOptions::default()) && self.labels.is_empty(),
            Failure::usage(
                "the sources are local files, so no version is made; of a version's flags, only --dtype applies"
            )
        );
        LocalDerivation { operation, sources, base, output, dtype: self.options.dtype, key: self.key }
            .run(as_json)
            .await
    }

    async fn remote(self, derivation: &Derivation, output: &Path, as_json: bool) -> Result<()> {
        ensure!(
            self.key.is_none(),
            Failure::usage("--key is for local files; a version's weights were chosen when it was published")
        );
        let not_a_model = |reason| {
            Failure::usage(format!(
                "no file is named `{}`, so it is taken for a version, but {reason}",
                derivation.from()[0].model
            ))
        };
        let model: ModelName = output.to_string_lossy().parse().map_err(not_a_model)?;
        let client = self.remote.client()?;
        let mut url = client.url(&["models", model.as_str(), "derivations"]);
        url.set_query(Some(&serde_html_form::to_string(&self.options)?));
        self.labels.add_to(&mut url);
        let publisher = Publisher { client: &client, url, key: random_id() };
        let bar = progress::waiting("converting");
        let request = || client.request(Method::POST, &publisher.url).body(json!(derivation).to_string());
        let (status, answer) = client.retrying(&bar, async || publisher.publish(request()).await).await?;
        drop(bar);
        let version = Version::deserialize(&answer).map_err(|error| client.unexpected(error))?;
        output::warn(&version.summary.warnings);
        if as_json {
            return Ok(output::json(&answer)?);
        }
        output::text(&describe::outcome(status, &version))?;
        Ok(report(&client, &version).await.map_or(Ok(()), |report| output::text(&describe::report(&report)))?)
    }
}

/// The version is made whether or not this can be had.
async fn report(client: &Client, version: &Version) -> Option<Report> {
    client.look_up::<Job>(&client.url(&["jobs", &version.summary.job()?.to_string()])).await.ok()?.report
}
