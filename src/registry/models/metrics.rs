//! Importing a version's metric logs, and summarizing metrics per version and per model.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::json;
use utoipa::ToSchema;

use crate::analysis::WeightHealth;
use crate::analysis::metrics::{Log, Meter, ModelMetrics, Series, VersionMetrics};
use crate::catalog::{Conn, LoggedRecord, NamedPoint};
use crate::cpu;
use crate::memory::Use;
use crate::records::{Digest, Goal, Label, ModelName, Point, Record, Version, VersionId, VersionRef, Warning};
use crate::registry::{EditError, IngestError, Models, Result, find_model, find_version, lock};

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
pub async fn refresh_last(tx: &mut Conn, version: VersionId, name: &str) -> Result<()> {
    let records = tx.last_records(version, name).await?;
    let mut meter = Meter::default();
    records.iter().for_each(|record| meter.add(record));
    if !records.is_empty() {
        tx.set_metric(version, name, meter.last(), false).await?;
    }
    Ok(())
}

impl Models {
    pub async fn import_metrics(&self, at: &VersionRef, body: Vec<u8>, key: Option<String>) -> Result<Imported> {
        let request = Digest::of_json(&("metrics", at, Digest::of(&body)));
        // Its records take several times the room of its text.
        let _share = self.chunks.memory.take(Use::Plan, 4 * body.len() as u64).await;
        let mut log = cpu::run_sized(body.len() as u64, move || Log::parse(&body)).await?;
        let ignored = std::mem::take(&mut log.ignored);
        let mut names: Vec<String> = log.names.iter().map(ToString::to_string).collect();
        names.sort();
        let replaced = log.replaced;
        let warnings = std::mem::take(&mut log.warnings);
        let records = log.into_records();
        // A job may well use one key for its publish and its log.
        let key = key.map(|key| format!("metrics\n{key}"));
        let (mut tx, model) = lock(&self.catalog, &at.model).await?;
        if let Some(key) = &key
            && let Some(replay) = tx.replay(model.id, key).await?
        {
            return if replay.request == request {
                Ok(serde_json::from_str(&replay.answer).map_err(std::io::Error::other)?)
            } else {
                Err(IngestError::KeyReused.into())
            };
        }
        let version = find_version(&mut tx, at).await?;
        if version.locked {
            return Err(EditError::Locked(version.at()).into());
        }
        let ids = version.ids;
        tx.add_records(ids.version, &records).await?;
        for name in &names {
            refresh_last(&mut tx, ids.version, name).await?;
        }
        let imported = Imported {
            records: records.len(),
            metrics: names,
            ignored: ignored.into_keys().collect(),
            replaced,
            warnings,
        };
        if let Some(key) = &key {
            tx.put_replay(ids, key, request, json!(imported).to_string()).await?;
        }
        self.chunks.commit(tx, model).await?;
        Ok(imported)
    }

    /// A page of a version's log.
    pub async fn records(
        &self,
        version: &Version,
        name: Option<&Label>,
        after: i64,
        limit: u64,
    ) -> Result<Vec<LoggedRecord>> {
        Ok(self.catalog.read().await?.records(version.ids.version, name, after, limit).await?)
    }

    pub async fn version_metrics(&self, version: &Version, only: Option<&Label>) -> Result<VersionMetrics> {
        let mut meters = BTreeMap::<String, Meter>::new();
        let mut after = 0;
        loop {
            let page = self.records(version, None, after, 20_000).await?;
            let Some(last) = page.last() else { break };
            after = last.id;
            page.iter()
                .for_each(|LoggedRecord { record, .. }| meters.entry(record.name.to_string()).or_default().add(record));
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
        let unknown = only.and_then(|only| Warning::unknown_metric(version.at(), only, meters.keys()));
        meters.retain(|name, _| only.is_none_or(|only| only.as_str() == name));
        let manifest = self.chunks.admit_manifest(version.ids.weights, None).await?;
        Ok(VersionMetrics {
            model: version.model.clone(),
            version: version.version,
            step: version.step,
            metrics: meters.into_iter().map(|(name, meter)| (name, meter.summary())).collect(),
            values: version.metrics.clone(),
            health: cpu::run_sized(manifest.weight(), move || WeightHealth::of(&manifest)).await,
            warnings: unknown.into_iter().collect(),
        })
    }

    pub async fn model_metrics(&self, model: &ModelName, only: Option<&Label>) -> Result<ModelMetrics> {
        let mut conn = self.catalog.read().await?;
        let id = find_model(&mut conn, model).await?;
        let settings = conn.settings(id).await?;
        let mut metrics = BTreeMap::<String, Series>::new();
        for NamedPoint { name, point } in conn.model_metrics(id, only).await? {
            let new =
                |name: &String| Series { goal: settings.goal(name), best: None, latest: point, series: Vec::new() };
            let series = metrics.entry(name).or_insert_with_key(new);
            let value = point.value;
            let beats = |best: Point| if series.goal == Goal::Min { value < best.value } else { value > best.value };
            if value.0.is_finite() && series.best.is_none_or(beats) {
                series.best = Some(point);
            }
            series.latest = point;
            series.series.push(point);
        }
        let mut warnings = Vec::new();
        if let Some(only) = only.filter(|_| metrics.is_empty()) {
            let known = conn.metric_names(id).await?;
            warnings.extend(Warning::unknown_metric(model, only, &known));
        }
        Ok(ModelMetrics { model: model.clone(), metrics, warnings })
    }
}
