//! Moving aliases. Every way of giving one to a version goes through `promote`, and so through its gate.

mod gates;
mod rollback;

pub use gates::{Candidate, GateCheck};
pub use rollback::{Previous, earlier_versions};
use serde::{Deserialize, Serialize};
use serde_json::json;
use utoipa::ToSchema;

use crate::catalog::{Catalog, Conn};
use crate::chunks::ChunkStore;
use crate::records::{
    AliasMove, AliasName, Cause, FailedCheck, ModelName, Mover, Reference, Version, VersionRef, Warning, present,
    quoted,
};
use crate::registry::{Error, Result, find_model, find_version, lock};

#[derive(Debug, thiserror::Error)]
pub enum PromoteError {
    #[error("an alias still points here, so it cannot be deleted: move or delete {} first", quoted(.0))]
    Aliased(Vec<String>),
    #[error("alias `{alias}` is at {found}, not the expected {expected}")]
    Moved { alias: AliasName, expected: String, found: String },
    #[error("a rollback of `{alias}` now leads to version {found}, not the expected version {expected}")]
    OtherTarget { alias: AliasName, expected: i64, found: i64 },
    #[error("alias `{alias}` has no earlier holder that still exists{}", if .deleted.is_empty() { String::new() } else { format!("; it had {}. {}", quoted(.deleted), rollback::RESTORE) })]
    NothingToRollBack { alias: AliasName, deleted: Vec<String> },
    #[error("the gate of `{alias}` refuses this version: {}. To move it anyway, give a reason in `override`", details(.checks))]
    Gate { alias: AliasName, checks: Vec<FailedCheck> },
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Alias {
    pub model: ModelName,
    pub alias: String,
    pub version: i64,
    /// Present if a rollback passes over deleted versions, or a move fails its gate and is made anyway.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub warnings: Vec<Warning>,
}

impl Alias {
    pub fn new(model: &ModelName, alias: impl ToString, version: i64) -> Self {
        Self { model: model.clone(), alias: alias.to_string(), version, warnings: Vec::new() }
    }
}

/// A move or a rollback.
#[derive(Debug, Default, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
#[schema(example = json!({"version": 3}))]
pub struct AliasRequest {
    /// The version to move to: a number, or a reference such as `staging`. A rollback takes none.
    #[schema(value_type = Option<NumberOrText>)]
    pub version: Option<NumberOrText>,
    /// Move only if this version holds the alias now; null, only if none does.
    #[serde(deserialize_with = "present")]
    #[schema(value_type = Option<i64>)]
    pub expect: Option<Option<i64>>,
    /// Move even past a failing gate, and record this reason.
    #[serde(rename = "override")]
    pub override_reason: Option<String>,
    /// For a rollback: pass the gate's checks of metrics, which an earlier version often fails. Its others still apply.
    pub ignore_metrics: bool,
    /// For a rollback: go back only if that leads to this version.
    pub expect_to: Option<i64>,
    /// Give the answer or the refusal, and move nothing.
    pub dry_run: bool,
}

fn details(checks: &[FailedCheck]) -> String {
    Vec::from_iter(checks.iter().map(|check| check.detail.as_str())).join("; ")
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(untagged, expecting = "a version number or a reference")]
pub enum NumberOrText {
    Number(i64),
    Text(String),
}

impl NumberOrText {
    fn reference(self) -> Result<Reference> {
        match self {
            Self::Number(number) => Ok(Reference::Number(number)),
            Self::Text(text) => text.parse().map_err(Error::Invalid),
        }
    }
}

pub fn check_reason(reason: Option<&str>) -> Result<()> {
    // `override=false` must not read as a reason.
    match reason.map(|reason| reason.trim().to_lowercase()).as_deref() {
        Some("" | "false" | "0" | "no") => {
            Err(Error::Invalid("`override` takes the reason for passing a failing gate; leave it out otherwise".into()))
        }
        _ => Ok(()),
    }
}

/// Moves aliases, through their gates.
#[derive(Clone)]
pub struct Promote {
    pub(super) catalog: Catalog,
    pub(super) chunks: ChunkStore,
}

impl Promote {
    /// Gives an alias to a version, in a transaction that has the model's lock. Returns the checks that it overrode.
    pub(super) async fn promote(
        &self,
        tx: &mut Conn,
        alias: &AliasName,
        version: &Version,
        cause: Cause,
        mover: &Mover,
    ) -> Result<Vec<FailedCheck>> {
        let model = version.ids.model;
        let from = tx.alias_target(model, alias).await?;
        if from == Some(version.version) {
            tx.confirm_alias(model, alias, mover.ticket).await?;
            return Ok(Vec::new());
        }
        let gate = GateCheck::load(tx, model, &version.model, alias).await?;
        let failed = self.checks_failed_by(gate.as_ref(), version).await?;
        let failed = gates::pass(alias, failed, mover.override_reason.as_deref())?;
        let override_reason = mover.override_reason.clone().filter(|_| !failed.is_empty());
        let mover = Mover { override_reason, ..mover.clone() };
        tx.move_alias(model, alias, from, Some(version), cause, &mover).await?;
        let detail = json!({"alias": alias, "from": from, "to": version.version, "cause": cause, "override": mover.override_reason});
        tx.audit(&mover.actor, "alias.move", Some(&version.model), detail).await?;
        Ok(failed)
    }

    /// Moves an alias to the requested version or, for a rollback, to the one before.
    pub async fn move_alias(
        &self,
        name: &ModelName,
        alias: &AliasName,
        request: AliasRequest,
        cause: Cause,
        actor: &str,
    ) -> Result<Alias> {
        check_reason(request.override_reason.as_deref())?;
        let (mut tx, model) = lock(&self.catalog, name).await?;
        let found = tx.alias_target(model.id, alias).await?;
        if let Some(expected) = request.expect.filter(|expected| *expected != found) {
            let name = |version: Option<i64>| version.map_or("no version".into(), |number| format!("version {number}"));
            return Err(
                PromoteError::Moved { alias: alias.clone(), expected: name(expected), found: name(found) }.into()
            );
        }
        let mut warnings = Vec::new();
        let mut override_reason = request.override_reason;
        let version = match (request.version, cause) {
            (Some(_), Cause::Rollback) => return Err(Error::Invalid("a rollback takes no `version`".into())),
            (None, Cause::Rollback) => {
                let Previous { version, warning } = rollback::previous(&mut tx, model.id, name, alias).await?;
                if let Some(expected) = request.expect_to.filter(|expected| *expected != version.version) {
                    return Err(
                        PromoteError::OtherTarget { alias: alias.clone(), expected, found: version.version }.into()
                    );
                }
                if request.ignore_metrics && override_reason.is_none() {
                    self.pass_all_but_metrics(&mut tx, alias, &version).await?;
                    override_reason = Some("a rollback, whatever the metrics".into());
                }
                warnings.extend(warning);
                version
            }
            _ if request.ignore_metrics || request.expect_to.is_some() => {
                return Err(Error::Invalid("only a rollback takes `ignore_metrics` and `expect_to`".into()));
            }
            (Some(target), _) => find_version(&mut tx, &VersionRef::new(name, target.reference()?)).await?,
            (None, _) => return Err(Error::Invalid("the body needs a `version`, as in {\"version\": 3}".into())),
        };
        let mover = Mover { actor: actor.into(), ticket: model.ticket, override_reason };
        let overridden = self.promote(&mut tx, alias, &version, cause, &mover).await?;
        if !request.dry_run {
            self.chunks.commit(tx, model).await?;
        }
        if !overridden.is_empty() {
            warnings
                .push(Warning::new("gate_overridden", format!("this goes past the gate: {}", details(&overridden))));
        }
        Ok(Alias { warnings, ..Alias::new(name, alias, version.version) })
    }

    pub async fn delete_alias(&self, name: &ModelName, alias: &AliasName, actor: &str) -> Result<()> {
        let (mut tx, model) = lock(&self.catalog, name).await?;
        let from = tx.alias_target(model.id, alias).await?.ok_or_else(|| Error::not_found("alias", alias))?;
        let mover = Mover { actor: actor.into(), ticket: model.ticket, override_reason: None };
        tx.move_alias(model.id, alias, Some(from), None, Cause::Delete, &mover).await?;
        tx.audit(actor, "alias.delete", Some(name), json!({"alias": alias, "from": from})).await?;
        Ok(self.chunks.commit(tx, model).await?)
    }

    /// Newest first.
    pub async fn history(
        &self,
        name: &ModelName,
        alias: &AliasName,
        before: i64,
        limit: u64,
    ) -> Result<Vec<AliasMove>> {
        let mut conn = self.catalog.read().await?;
        let model = find_model(&mut conn, name).await?;
        Ok(conn.alias_history(model, alias, before, limit).await?)
    }
}
