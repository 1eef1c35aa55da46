//! `import`: brings a model from another kind of registry.

use std::collections::BTreeMap;
use std::io::Write;

use anyhow::{Result, bail};
use reqwest::{Method, Url};
use serde_json::{Value, json};

use super::flags::{Remote, address};
use super::{exit, output};
use crate::client::mlflow::{Metric, Mlflow, ModelVersion, Pair, RegisteredModel, Tracked};
use crate::client::model::RemoteModel;
use crate::client::{Failure, Peer, progress};
use crate::formats::{Region, Upload, UploadedFile};
use crate::manifest::Reading;
use crate::records::{Digest, Label, Model, ModelName, Record, Status, Version};
use crate::registry::Options;
use crate::tensor::Real;

/// The tags by which a later run knows what has been imported.
const MODEL_TAG: &str = "mlflow.model";
const VERSION_TAG: &str = "mlflow.version";
/// A model that is registered anew, or on another server, has the same numbers.
const CREATED_TAG: &str = "mlflow.creation_timestamp";
/// It also keeps apart two versions that have the same files.
const ORIGIN_FILE: &str = "mlflow_version.json";

#[derive(clap::Subcommand)]
pub enum Import {
    /// A registered model's versions, with their metrics, tags and aliases. Run it again to bring what is new
    Mlflow(FromMlflow),
}

#[derive(clap::Args)]
pub struct FromMlflow {
    /// The MLflow server
    #[arg(value_name = "URL", value_parser = address)]
    server: Url,
    /// The registered model
    model: String,
    /// Its name here [default: the same]
    #[arg(long = "as", env = "STATEHOUSE_AS", value_name = "MODEL")]
    name: Option<ModelName>,
    /// A bearer token for MLflow
    #[arg(long, env = "MLFLOW_TRACKING_TOKEN", hide_env_values = true)]
    mlflow_token: Option<String>,
    /// A user for MLflow's basic authentication
    #[arg(long, env = "MLFLOW_TRACKING_USERNAME")]
    mlflow_user: Option<String>,
    /// That user's password
    #[arg(long, env = "MLFLOW_TRACKING_PASSWORD", hide_env_values = true)]
    mlflow_password: Option<String>,
    #[command(flatten)]
    reading: Reading,
    #[command(flatten)]
    remote: Remote,
}

struct Importer<'a> {
    mlflow: Mlflow,
    target: RemoteModel<'a>,
    reading: &'a Reading,
    sources: Vec<ModelVersion>,
    /// What the model had before.
    existing: Vec<Version>,
}

impl FromMlflow {
    fn mlflow(&self) -> Result<Mlflow> {
        let mut url = self.server.clone();
        if let Some(user) = &self.mlflow_user {
            url.set_username(user).and(url.set_password(self.mlflow_password.as_deref())).ok();
        }
        let peer = Peer { kind: "MLflow", address: "its URL", token: "--mlflow-token or MLFLOW_TRACKING_TOKEN" };
        Ok(Mlflow(self.remote.client_of(url, peer, self.mlflow_token.as_deref())?))
    }

    pub async fn run(self, as_json: bool) -> Result<()> {
        self.reading.naming()?;
        let unnamed = |reason| Failure::usage(format!("{reason}; give its name here with --as"));
        let name = self.name.clone().map_or_else(|| self.model.parse().map_err(unnamed), Ok)?;
        let client = self.remote.client()?;
        let target = RemoteModel { client: &client, name: &name };
        let mlflow = self.mlflow()?;
        let registered = mlflow.model(&self.model).await?;
        let sources = mlflow.versions(&self.model).await?;
        let importer = Importer { mlflow, existing: target.versions().await?, target, reading: &self.reading, sources };

        let mut imported = BTreeMap::new();
        let mut rows = Vec::new();
        let mut refusals = Vec::new();
        for source in &importer.sources {
            let from = format!("MLflow's version {}", source.version);
            match importer.import(source).await.map_err(exit::failure) {
                Ok((version, created)) => {
                    if !as_json {
                        output::text(&format!(
                            "{} {from} as {}",
                            if created { "imported" } else { "kept" },
                            version.at()
                        ))?;
                    }
                    rows.push(
                        json!({"mlflow_version": source.version, "version": version.version, "created": created}),
                    );
                    imported.insert(source.version.as_str(), version);
                }
                Err(failure) if matches!(failure.status, Some(400 | 404 | 413 | 422)) => {
                    progress::note(&format!("warning: {from} was not imported: {failure}"));
                    refusals.push(from);
                }
                Err(failure) => bail!(failure),
            }
        }
        refusals.extend(importer.give_aliases(&registered, &imported).await?);
        if !imported.is_empty() {
            importer.describe(&registered).await?;
        }
        if !refusals.is_empty() {
            let detail = format!(
                "{} of {} versions are here. Left out: {}",
                imported.len(),
                importer.sources.len(),
                refusals.join(", ")
            );
            bail!(Failure::new("import_incomplete", detail).with_status(422));
        }
        Ok(match (as_json, rows.is_empty()) {
            (true, _) => output::json(&json!({"model": name, "versions": rows})),
            (false, true) => output::text("the registered model has no version"),
            (false, false) => Ok(()),
        }?)
    }
}

fn identity(source: &ModelVersion) -> [(&'static str, String); 3] {
    [
        (MODEL_TAG, source.name.clone()),
        (VERSION_TAG, source.version.clone()),
        (CREATED_TAG, source.creation_timestamp.to_string()),
    ]
}

fn is_import_of(version: &Version, source: &ModelVersion) -> bool {
    identity(source).iter().all(|(name, value)| version.tags.get(*name) == Some(value))
}

fn pairs(pairs: &[Pair]) -> BTreeMap<String, String> {
    pairs.iter().map(|pair| (pair.key.clone(), pair.value.clone())).collect()
}

fn origin_file(source: &ModelVersion, run: &Tracked) -> Result<UploadedFile> {
    let origin = json!({
        "name": source.name,
        "version": source.version,
        "creation_timestamp": source.creation_timestamp,
        "source": source.source,
        "run_id": source.run_id,
        "params": pairs(&run.data.params),
    });
    let mut file = tempfile::tempfile()?;
    file.write_all(format!("{origin:#}\n").as_bytes())?;
    Ok(UploadedFile { name: ORIGIN_FILE.into(), region: Region::whole(file)?, sha256: Digest([0; 32]) })
}

impl Importer<'_> {
    /// Also says whether the version is new.
    async fn import(&self, source: &ModelVersion) -> Result<(Version, bool)> {
        let run = self.mlflow.run(&source.run_id).await?;
        // Whoever logs a model without a step gets 0.
        let output = run.outputs.model_outputs.iter().find(|output| Some(&*output.model_id) == source.logged_model());
        let step = output.map(|output| output.step).filter(|&step| step > 0);
        let known =
            self.existing.iter().find(|version| is_import_of(version, source) && version.status != Status::Failed);
        let version = match known {
            Some(version) => version.clone(),
            None => self.publish(source, &run, step).await?,
        };
        self.target.add_to_log(&version, &self.log(source, &run, step).await?).await?;
        let mut tags = pairs(&source.tags);
        tags.retain(|name, _| ![MODEL_TAG, VERSION_TAG, CREATED_TAG].contains(&name.as_str()));
        if source.current_stage != "None" || version.tags.contains_key("mlflow.stage") {
            tags.insert("mlflow.stage".into(), source.current_stage.clone());
        }
        let version = self.target.label(&version, tags, self.own_metrics(source, step).await?).await?;
        Ok((version, known.is_none()))
    }

    async fn publish(&self, source: &ModelVersion, run: &Tracked, step: Option<i64>) -> Result<Version> {
        let mut files = self.mlflow.files(source, run).await?;
        files.retain(|file| file.name != ORIGIN_FILE);
        files.push(origin_file(source, run)?);
        let description = Some(source.description.clone()).filter(|text| !text.is_empty());
        let options = Options { step, description, reading: self.reading.clone(), ..Options::default() };
        let run_tag = (!source.run_id.is_empty()).then(|| ("mlflow.run_id", source.run_id.clone()));
        let tags = identity(source).into_iter().chain(run_tag);
        let tags = Vec::from_iter(tags.map(|(name, value)| (Label(name.into()), value)));
        let (version, _) = self.target.publish(Upload { files }, &options, &tags).await?;
        output::warn(&version.summary.warnings);
        let sharing = self.sources.iter().filter(|other| other.run_id == source.run_id).count();
        if step.is_none() && sharing > 1 && !run.data.metrics.is_empty() {
            progress::note(&format!(
                "warning: {sharing} versions come from one run, and MLflow has no step for version {}, so it gets the run's last metrics",
                source.version
            ));
        }
        Ok(version)
    }

    /// The run's records, up to the step at which the model was logged.
    async fn log(&self, source: &ModelVersion, run: &Tracked, step: Option<i64>) -> Result<Vec<Record>> {
        let mut records = Vec::new();
        for metric in &run.data.metrics {
            let mut history = self.mlflow.history(&source.run_id, &metric.key).await?;
            history.retain(|point| step.is_none_or(|last| point.step <= last));
            history.sort_by_key(|point| point.timestamp);
            let by_step = BTreeMap::from_iter(history.into_iter().map(|point| (point.step, point.value)));
            let name = metric.key.as_str();
            let record = |(step, value)| Record { name: name.into(), value, count: 1.0, step: Some(step), rank: 0 };
            records.extend(by_step.into_iter().map(record));
        }
        Ok(records)
    }

    /// Those of the logged model itself. MLflow also gives it the run's earlier ones of its step, which says nothing if
    /// that is the default.
    async fn own_metrics(&self, source: &ModelVersion, step: Option<i64>) -> Result<BTreeMap<String, Real>> {
        let Some(id) = source.logged_model() else { return Ok(BTreeMap::new()) };
        let Tracked { info, mut data, .. } = self.mlflow.logged_model(id).await?;
        data.metrics.retain(|metric| step.is_some() || metric.timestamp >= info.creation_timestamp_ms);
        data.metrics.sort_by_key(|metric| (metric.step, metric.timestamp));
        Ok(data.metrics.into_iter().map(|Metric { key, value, .. }| (key, value)).collect())
    }

    /// Returns those that were refused. An alias that has since moved to a version of this registry's own stays there.
    async fn give_aliases(
        &self,
        registered: &RegisteredModel,
        imported: &BTreeMap<&str, Version>,
    ) -> Result<Vec<String>> {
        let mut refused = Vec::new();
        for entry in &registered.aliases {
            let alias = &entry.alias;
            let holder = self.existing.iter().find(|version| version.aliases.contains(alias));
            if let Some(holder) = holder.filter(|holder| holder.tags.get(MODEL_TAG) != Some(&registered.name)) {
                progress::note(&format!("warning: alias `{alias}` stays at {}, which was not imported", holder.at()));
                continue;
            }
            let outcome = match imported.get(entry.version.as_str()) {
                Some(version) => self.target.give_alias(alias, version).await.map_err(Failure::of),
                None => Err(Failure::usage("its version is not here").with_status(404)),
            };
            match outcome {
                Err(failure) if matches!(failure.status, Some(400 | 404 | 422)) => {
                    progress::note(&format!("warning: alias `{alias}` was not set: {failure}"));
                    refused.push(format!("alias `{alias}`"));
                }
                outcome => outcome?,
            }
        }
        Ok(refused)
    }

    async fn describe(&self, registered: &RegisteredModel) -> Result<()> {
        let url = self.target.url(&[]);
        let model: Model = self.target.client.look_up(&url).await?;
        if let Some(text) =
            registered.description.as_ref().filter(|text| !text.is_empty() && model.settings.description.is_none())
        {
            self.target.change::<Value>(Method::PATCH, &url, json!({"description": text})).await?;
        }
        Ok(())
    }
}
