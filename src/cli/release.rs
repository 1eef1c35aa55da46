//! `promote`, `rollback`, `history` and `gate`: the commands of aliases.

use std::collections::BTreeMap;

use anyhow::Result;
use reqwest::Method;
use serde::Deserialize;
use serde_json::{Value, json};

use super::flags::{Remote, labelled};
use super::{describe, output};
use crate::client::Failure;
use crate::client::model::RemoteModel;
use crate::records::{AliasMove, AliasName, Gate, Label, MetricCheck, ModelName, Verdict, VersionRef, Warning};
use crate::registry::{self, Alias, PromoteError};

#[derive(clap::Args)]
struct Moving {
    /// Move only if the alias is at this version now; `none`, only if it is unset
    #[arg(long, env = "STATEHOUSE_EXPECT", value_name = "NUMBER", value_parser = expected)]
    expect: Option<Expected>,
    /// Move even past a failing gate, and record this reason
    #[arg(long = "override", env = "STATEHOUSE_OVERRIDE", value_name = "REASON")]
    override_reason: Option<String>,
}

#[derive(Clone, Copy)]
struct Expected(Option<i64>);

fn expected(text: &str) -> Result<Expected, &'static str> {
    match text {
        "none" => Ok(Expected(None)),
        _ => text
            .trim_start_matches('v')
            .parse()
            .map(Some)
            .map(Expected)
            .map_err(|_| "give a version's number, or `none`"),
    }
}

fn report_move(moved: &Alias, from: Option<i64>, dry_run: bool, as_json: bool) -> Result<()> {
    let Alias { model, alias, version, warnings } = moved;
    output::warn(warnings);
    let verb = if dry_run { "would move" } else { "moved" };
    let text = match from {
        Some(from) if from == *version => format!("{alias} is at {model}@{version} already"),
        Some(from) => format!("{verb} {alias} from {model}@{from} to {model}@{version}"),
        None => format!("{verb} {alias} to {model}@{version}"),
    };
    let mut result = json!(moved);
    result["from"] = json!(from);
    Ok(output::either(as_json, &result, &text)?)
}

#[derive(clap::Args)]
pub struct Promote {
    /// The version; a model alone means its latest
    #[arg(value_name = "MODEL@REF")]
    version: VersionRef,
    /// The alias to give it
    alias: AliasName,
    #[command(flatten)]
    moving: Moving,
    /// Only ask the gate, which the read scope may do
    #[arg(long, env = "STATEHOUSE_DRY_RUN", conflicts_with_all = ["expect", "override_reason"])]
    dry_run: bool,
    #[command(flatten)]
    remote: Remote,
}

impl Promote {
    pub async fn run(self, as_json: bool) -> Result<()> {
        let model = RemoteModel { client: &self.remote.client()?, name: &self.version.model };
        // By number, so that a repeated request means the same version.
        let version = model.version(&self.version.reference).await?.version;
        if self.dry_run {
            let mut url = model.url(&["aliases", self.alias.as_str(), "gate", "verdict"]);
            url.query_pairs_mut().append_pair("version", &version.to_string());
            let Verdict { alias, current, passes, checks, .. } = model.client.look_up(&url).await?;
            if !passes {
                return Err(registry::Error::from(PromoteError::Gate { alias, checks }).into());
            }
            return report_move(&Alias::new(model.name, alias, version), current, true, as_json);
        }
        let from = model.alias(&self.alias).await?;
        let mut body = json!({"version": version, "override": self.moving.override_reason});
        if let Some(Expected(number)) = self.moving.expect {
            body["expect"] = json!(number);
        }
        let moved = model.change(Method::PUT, &model.url(&["aliases", self.alias.as_str()]), body).await?;
        report_move(&moved, from, false, as_json)
    }
}

#[derive(clap::Args)]
pub struct Rollback {
    model: ModelName,
    alias: AliasName,
    #[command(flatten)]
    moving: Moving,
    /// Only say where it would go
    #[arg(long, env = "STATEHOUSE_DRY_RUN", conflicts_with_all = ["expect", "override_reason"])]
    dry_run: bool,
    #[command(flatten)]
    remote: Remote,
}

impl Rollback {
    pub async fn run(self, as_json: bool) -> Result<()> {
        let model = RemoteModel { client: &self.remote.client()?, name: &self.model };
        let url = model.url(&["aliases", self.alias.as_str(), "rollback"]);
        let from = model.alias(&self.alias).await?;
        // It always expects a version, so that a request which is sent again cannot go back twice.
        let Expected(expect) = self.moving.expect.unwrap_or(Expected(from));
        let body = json!({"expect": expect, "override": self.moving.override_reason, "ignore_metrics": true});
        let moved = match self.dry_run {
            true => model.client.look_up(&url).await?,
            false => model.change(Method::POST, &url, body).await?,
        };
        report_move(&moved, from, self.dry_run, as_json)
    }
}

#[derive(clap::Args)]
pub struct History {
    model: ModelName,
    alias: AliasName,
    /// The most moves to list [default: all]
    #[arg(long, env = "STATEHOUSE_LIMIT", value_parser = clap::value_parser!(u64).range(1..))]
    limit: Option<u64>,
    #[command(flatten)]
    remote: Remote,
}

impl History {
    pub async fn run(self, as_json: bool) -> Result<()> {
        let model = RemoteModel { client: &self.remote.client()?, name: &self.model };
        let url = model.url(&["aliases", self.alias.as_str(), "history"]);
        let moves = model.client.list::<AliasMove>(&url, self.limit).await?;
        Ok(output::either(as_json, &json!(moves), &describe::moves(&moves.items))?)
    }
}

#[derive(clap::Args)]
pub struct GateCommand {
    model: ModelName,
    alias: AliasName,
    #[command(flatten)]
    checks: Checks,
    /// Remove the gate
    #[arg(long, env = "STATEHOUSE_GATE_REMOVE", conflicts_with = "Checks")]
    remove: bool,
    #[command(flatten)]
    remote: Remote,
}

/// With any of these, they replace the gate.
#[derive(clap::Args)]
#[command(next_help_heading = "Checks, which replace the gate's")]
struct Checks {
    /// No weight may be NaN or infinite
    #[arg(long, env = "STATEHOUSE_GATE_FINITE")]
    finite: bool,
    /// Names and shapes must be those of the alias's version
    #[arg(long, env = "STATEHOUSE_GATE_SAME_SHAPES")]
    same_shapes: bool,
    /// A metric may be no worse than that of the alias's version, or worse by at most a margin. Repeats
    #[arg(long, env = "STATEHOUSE_GATE_METRIC", value_name = "NAME[=MARGIN]", value_parser = margin)]
    metric: Vec<(Label, f64)>,
    /// A metric must be at least this, as in `top1=0.7`. Repeats
    #[arg(long, env = "STATEHOUSE_GATE_MIN", value_name = "NAME=NUMBER", value_parser = limit)]
    min: Vec<(Label, f64)>,
    /// A metric must be at most this. Repeats
    #[arg(long, env = "STATEHOUSE_GATE_MAX", value_name = "NAME=NUMBER", value_parser = limit)]
    max: Vec<(Label, f64)>,
}

/// JSON would carry any other number as null, which is no limit.
fn limit(text: &str) -> Result<(Label, f64), String> {
    Some(labelled::<f64>(text)?).filter(|(_, number)| number.is_finite()).ok_or("the number must be finite".into())
}

fn margin(text: &str) -> Result<(Label, f64), String> {
    if text.contains('=') { limit(text) } else { Ok((text.parse()?, 0.0)) }
}

impl Checks {
    fn gate(self) -> Option<Gate> {
        let [margins, mins, maxes] = [self.metric, self.min, self.max].map(BTreeMap::from_iter);
        let mut names = Vec::from_iter(margins.keys().chain(mins.keys()).chain(maxes.keys()));
        names.sort();
        names.dedup();
        let check = |name: &Label| MetricCheck {
            name: name.clone(),
            margin: margins.get(name).copied(),
            goal: None,
            min: mins.get(name).copied(),
            max: maxes.get(name).copied(),
        };
        let gate = Gate {
            finite: self.finite,
            same_shapes: self.same_shapes,
            metrics: names.into_iter().map(check).collect(),
        };
        Some(gate).filter(|gate| !gate.demands().is_empty())
    }
}

#[derive(Deserialize)]
struct GateAnswer {
    #[serde(default)]
    warnings: Vec<Warning>,
    #[serde(flatten)]
    gate: Value,
}

impl GateCommand {
    pub async fn run(self, as_json: bool) -> Result<()> {
        let Self { model: name, alias, checks, remove, remote } = self;
        let model = RemoteModel { client: &remote.client()?, name: &name };
        let url = model.url(&["aliases", alias.as_str(), "gate"]);
        if remove {
            model.delete(&url).await?;
            return Ok(output::either(as_json, &Value::Null, &format!("removed the gate of {name}@{alias}"))?);
        }
        let answer: Value = match checks.gate() {
            Some(gate) => model.change(Method::PUT, &url, json!(gate)).await?,
            None => model.client.look_up(&url).await?,
        };
        let unexpected = |error| -> Failure { model.client.unexpected(error) };
        let GateAnswer { warnings, gate } = GateAnswer::deserialize(&answer).map_err(unexpected)?;
        output::warn(&warnings);
        let demands = Gate::deserialize(gate).map_err(unexpected)?.demands().join("\n  ");
        Ok(output::either(as_json, &answer, &format!("a version takes {name}@{alias} only if:\n  {demands}"))?)
    }
}
