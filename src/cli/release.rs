//! `promote`, `rollback`, `history` and `gate`: the commands of aliases.

use std::collections::BTreeMap;

use anyhow::Result;
use reqwest::Method;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use super::flags::{Remote, labelled};
use super::{describe, output};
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
    /// Say what would happen, and move nothing
    #[arg(long, env = "STATEHOUSE_DRY_RUN")]
    dry_run: bool,
}

impl Moving {
    fn body(&self) -> Value {
        let mut body = json!({"override": self.override_reason});
        if let Some(Expected(number)) = self.expect {
            body["expect"] = json!(number);
        }
        // An older server refuses the field.
        if self.dry_run {
            body["dry_run"] = true.into();
        }
        body
    }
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
    #[command(flatten)]
    remote: Remote,
}

impl Promote {
    pub async fn run(self, as_json: bool) -> Result<()> {
        let model = RemoteModel { client: &self.remote.client()?, name: &self.version.model };
        // By number, so that a repeated request means the same version.
        let version = model.version(&self.version.reference).await?.version;
        let from = model.alias(&self.alias).await?;
        let mut body = self.moving.body();
        body["version"] = version.into();
        let moved = model.change(Method::PUT, &model.url(&["aliases", self.alias.as_str()]), body).await?;
        report_move(&moved, from, self.moving.dry_run, as_json)
    }
}

#[derive(clap::Args)]
pub struct Rollback {
    model: ModelName,
    alias: AliasName,
    #[command(flatten)]
    moving: Moving,
    #[command(flatten)]
    remote: Remote,
}

impl Rollback {
    pub async fn run(self, as_json: bool) -> Result<()> {
        let model = RemoteModel { client: &self.remote.client()?, name: &self.model };
        let url = model.url(&["aliases", self.alias.as_str(), "rollback"]);
        let from = model.alias(&self.alias).await?;
        // It always expects a version, so that a request which is sent again cannot go back twice.
        let moving = Moving { expect: self.moving.expect.or(Some(Expected(from))), ..self.moving };
        let mut body = moving.body();
        body["ignore_metrics"] = true.into();
        report_move(&model.change(Method::POST, &url, body).await?, from, moving.dry_run, as_json)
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
    /// Ask the gate about a version, as REF or MODEL@REF, which the read scope may do. Exits with 3 if it fails
    #[arg(long, env = "STATEHOUSE_GATE_CHECK", value_name = "REF", conflicts_with_all = ["Checks", "remove"])]
    check: Option<String>,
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

#[derive(Serialize, Deserialize)]
struct GateAnswer {
    #[serde(flatten)]
    gate: Map<String, Value>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    warnings: Vec<Warning>,
}

impl GateCommand {
    pub async fn run(self, as_json: bool) -> Result<()> {
        let Self { model: name, alias, checks, remove, check, remote } = self;
        let model = RemoteModel { client: &remote.client()?, name: &name };
        let url = model.url(&["aliases", alias.as_str(), "gate"]);
        if let Some(version) = check {
            return ask_gate(&model, &alias, &version, as_json).await;
        } else if remove {
            model.delete(&url).await?;
            return Ok(output::either(as_json, &Value::Null, &format!("removed the gate of {name}@{alias}"))?);
        }
        let answer: GateAnswer = match checks.gate() {
            Some(gate) => model.change(Method::PUT, &url, json!(gate)).await?,
            None => model.client.look_up(&url).await?,
        };
        output::warn(&answer.warnings);
        let gate = Gate::deserialize(&answer.gate).map_err(|error| model.client.unexpected(error))?;
        let text = format!("a version takes {name}@{alias} only if:\n  {}", gate.demands().join("\n  "));
        Ok(output::either(as_json, &json!(answer), &text)?)
    }
}

async fn ask_gate(model: &RemoteModel<'_>, alias: &AliasName, version: &str, as_json: bool) -> Result<()> {
    let mut url = model.url(&["aliases", alias.as_str(), "gate", "verdict"]);
    url.query_pairs_mut().append_pair("version", version);
    let verdict: Verdict = model.client.look_up(&url).await?;
    if !verdict.passes {
        return Err(registry::Error::from(PromoteError::Gate { alias: verdict.alias, checks: verdict.checks }).into());
    }
    let passes = if verdict.gate.is_some() { "passes the gate of" } else { "has no gate to pass for" };
    Ok(output::either(as_json, &json!(verdict), &format!("{} {passes} {alias}", verdict.version))?)
}
