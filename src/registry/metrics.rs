//! Importing a version's metric logs, and summarizing metrics per version and per model.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::json;
use utoipa::ToSchema;

use super::{Registry, find_version};
use crate::analysis::WeightHealth;
use crate::analysis::metrics::{Log, Meter, ModelMetrics, Point, Series, VersionMetrics};
use crate::catalog::Conn;
use crate::cpu;
use crate::error::{Error, Result};
use crate::records::{Digest, Goal, Label, ModelName, Record, Version, VersionId, VersionRef, Warning, goal_of};

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Imported {
    pub records: usize,
    /// The metrics that they belong to.
    pub metrics: Vec<String>,
    /// Fields that hold text, and so were left out.
    pub ignored: Vec<String>,
    /// Values that a different one for the same name, step and rank replaced, further down the same log.
    pub replaced: usize,
    /// How the log was read, where that was not plain.
    #[serde(default)]
    pub warnings: Vec<Warning>,
}

/// Brings a version's value for a metric in line with its log, unless one was set.
pub(super) async fn refresh_last(tx: &mut Conn, version: VersionId, name: &str) -> Result<()> {
    let (records, mut meter) = (tx.last_records(version, name).await?, Meter::default());
    records.iter().for_each(|record| meter.add(record));
    if !records.is_empty() {
        tx.set_metric(version, name, meter.last(), false).await?;
    }
    Ok(())
}

impl Registry {
    pub async fn import_metrics(&self, at: &VersionRef, body: Vec<u8>, key: Option<String>) -> Result<Imported> {
        let request = Digest::of_json(&("metrics", at, Digest::of(&body)));
        let mut log = cpu::run(move || Log::parse(&body)).await?;
        let (mut names, ignored): (Vec<String>, _) =
            (log.names.iter().map(ToString::to_string).collect(), std::mem::take(&mut log.ignored));
        names.sort();
        let replaced = log.replaced;
        let warnings = std::mem::take(&mut log.warnings);
        let records = log.into_records();
        // A job may well use one key for its publish and its log.
        let key = key.map(|key| format!("metrics\n{key}"));
        let (mut tx, model, _) = self.lock(&at.model).await?;
        if let Some(key) = &key
            && let Some((first, answer)) = tx.replay(model, key).await?
        {
            return if first == request {
                Ok(serde_json::from_str(&answer).map_err(std::io::Error::other)?)
            } else {
                Err(Error::KeyReused)
            };
        }
        let version = find_version(&mut tx, at).await?.keys;
        tx.add_records(version.id, &records).await?;
        for name in &names {
            refresh_last(&mut tx, version.id, name).await?;
        }
        let imported = Imported {
            records: records.len(),
            metrics: names,
            ignored: ignored.into_keys().collect(),
            replaced,
            warnings,
        };
        if let Some(key) = &key {
            tx.put_replay(version, key, request, json!(imported).to_string()).await?;
        }
        tx.commit().await?;
        Ok(imported)
    }

    pub async fn version_metrics(&self, version: &Version) -> Result<VersionMetrics> {
        let (mut meters, mut after) = (BTreeMap::<String, Meter>::new(), 0);
        loop {
            let page = self.catalog.read().await?.records(version.keys.id, None, after, 20_000).await?;
            let Some((last, _)) = page.last() else { break };
            after = *last;
            page.iter().for_each(|(_, record)| meters.entry(record.name.to_string()).or_default().add(record));
        }
        for (name, &value) in &version.metrics {
            if !meters.contains_key(name) {
                meters.entry(name.clone()).or_default().add(&Record {
                    name: name.as_str().into(),
                    value,
                    count: 1.0,
                    step: None,
                    rank: 0,
                });
            }
        }
        let manifest = self.manifest(version.keys.weights).await?;
        Ok(VersionMetrics {
            model: version.model.clone(),
            version: version.version,
            step: version.step,
            metrics: meters.into_iter().map(|(name, meter)| (name, meter.summary())).collect(),
            values: version.metrics.clone(),
            health: cpu::run(move || WeightHealth::of(&manifest)).await,
        })
    }

    pub async fn model_metrics(&self, model: &ModelName, only: Option<&Label>) -> Result<ModelMetrics> {
        let id = self.model_id(model).await?;
        let mut conn = self.catalog.read().await?;
        let (goals, mut metrics) = (conn.settings(id).await?.goals, BTreeMap::<String, Series>::new());
        for (name, version, step, value) in conn.model_metrics(id, only).await? {
            let point = Point { version, step, value };
            let series = metrics.entry(name).or_insert_with_key(|name| {
                let set = goals.iter().find(|(metric, _)| metric.as_str() == name).map(|(_, goal)| *goal);
                Series { goal: set.unwrap_or_else(|| goal_of(name)), best: None, latest: point, series: Vec::new() }
            });
            let beats = |best: Point| if series.goal == Goal::Min { value < best.value } else { value > best.value };
            if value.0.is_finite() && series.best.is_none_or(beats) {
                series.best = Some(point);
            }
            series.latest = point;
            series.series.push(point);
        }
        Ok(ModelMetrics { model: model.clone(), metrics })
    }
}
