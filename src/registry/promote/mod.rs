//! Moving aliases. Every way of giving one to a version goes through `promote`, and so through its gate.

mod gates;

pub use gates::{Candidate, GateCheck};
use serde::{Deserialize, Serialize};
use serde_json::json;
use utoipa::ToSchema;

use crate::catalog::{Catalog, Conn};
use crate::chunks::ChunkStore;
use crate::records::{
    AliasMove, AliasName, Cause, FailedCheck, ModelId, ModelName, Mover, Reference, Status, Version, VersionRef,
    present, quoted,
};
use crate::registry::{Error, ExportError, Result, find_model, find_version, lock};

#[derive(Debug, thiserror::Error)]
pub enum PromoteError {
    #[error("an alias still points here: move or delete {} first", quoted(.0))]
    Aliased(Vec<String>),
    #[error("alias `{alias}` is at {found}, not the expected {expected}")]
    Moved { alias: AliasName, expected: String, found: String },
    #[error("alias `{0}` has no earlier holder that still exists")]
    NothingToRollBack(AliasName),
    #[error("the gate of `{alias}` refuses this version: {}. To move it anyway, give a reason in `override`", .checks.iter().map(|check| check.detail.as_str()).collect::<Vec<_>>().join("; "))]
    Gate { alias: AliasName, checks: Vec<FailedCheck> },
}

#[derive(Debug, Serialize, ToSchema)]
pub struct Alias {
    pub model: ModelName,
    pub alias: String,
    pub version: i64,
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
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(untagged, expecting = "a version number or a reference")]
pub enum NumberOrText {
    Number(i64),
    Text(String),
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

/// The versions that a rollback may return to, the first choice first. Each rollback undoes one move, so repeating it
/// walks back through the history, which comes newest first.
fn rollback_targets(history: &[AliasMove]) -> Vec<i64> {
    let mut earlier = Vec::new();
    for entry in history.iter().rev() {
        match entry.cause {
            Cause::Rollback => earlier.truncate(earlier.iter().rposition(|from| *from == entry.to).unwrap_or(0)),
            _ => earlier.push(entry.from),
        }
    }
    earlier.into_iter().rev().flatten().collect()
}

async fn previous_version(tx: &mut Conn, id: ModelId, model: &ModelName, alias: &AliasName) -> Result<Version> {
    let current = tx.alias_target(id, alias).await?;
    let targets = rollback_targets(&tx.alias_history(id, alias, i64::MAX, 100_000).await?);
    for number in targets.into_iter().filter(|number| Some(*number) != current) {
        if let Some(version) = tx.version(&VersionRef::new(model, Reference::Number(number))).await? {
            return Ok(version);
        }
    }
    Err(PromoteError::NothingToRollBack(alias.clone()).into())
}

/// Moves aliases, through their gates.
#[derive(Clone)]
pub struct Promote {
    pub(super) catalog: Catalog,
    pub(super) chunks: ChunkStore,
}

impl Promote {
    /// Gives an alias to a version, in a transaction that has the model's lock.
    pub(super) async fn promote(
        &self,
        tx: &mut Conn,
        alias: &AliasName,
        version: &Version,
        cause: Cause,
        mover: &Mover,
    ) -> Result<()> {
        if version.status != Status::Ready {
            return Err(ExportError::NotReady { at: version.at(), status: version.status.name() }.into());
        }
        let model = version.ids.model;
        let from = tx.alias_target(model, alias).await?;
        if from == Some(version.version) {
            return Ok(tx.confirm_alias(model, alias, mover.ticket).await?);
        }
        let mut overridden = false;
        if let Some(gate) = GateCheck::load(tx, model, &version.model, alias).await? {
            let manifest = self.chunks.manifest(version.ids.weights).await?;
            let candidate = Candidate {
                manifest: &manifest,
                made_infinite: &[],
                metrics: &version.metrics,
                goals: &Default::default(),
            };
            overridden = self.pass_gate(&gate, &candidate, mover.override_reason.as_deref()).await?;
        }
        let mover = Mover { override_reason: mover.override_reason.clone().filter(|_| overridden), ..mover.clone() };
        tx.move_alias(model, alias, from, Some(version), cause, &mover).await?;
        let detail = json!({"alias": alias, "from": from, "to": version.version, "cause": cause, "override": mover.override_reason});
        Ok(tx.audit(&mover.actor, "alias.move", Some(&version.model), detail).await?)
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
        let version = match (request.version, cause) {
            (Some(_), Cause::Rollback) => return Err(Error::Invalid("a rollback takes no `version`".into())),
            (None, Cause::Rollback) => previous_version(&mut tx, model.id, name, alias).await?,
            (Some(target), _) => {
                let reference = match target {
                    NumberOrText::Number(number) => Reference::Number(number),
                    NumberOrText::Text(text) => text.parse().map_err(Error::Invalid)?,
                };
                find_version(&mut tx, &VersionRef::new(name, reference)).await?
            }
            (None, _) => return Err(Error::Invalid("the body needs a `version`, as in {\"version\": 3}".into())),
        };
        let mover = Mover { actor: actor.into(), ticket: model.ticket, override_reason: request.override_reason };
        self.promote(&mut tx, alias, &version, cause, &mover).await?;
        self.chunks.commit(tx, model).await?;
        Ok(Alias { model: name.clone(), alias: alias.to_string(), version: version.version })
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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::records::Time;

    #[test]
    fn each_rollback_undoes_one_move() {
        let mut history = Vec::new();
        let mut step = |from, to, cause| {
            let entry = AliasMove {
                id: 0,
                from,
                to: Some(to),
                cause,
                actor: String::new(),
                override_reason: None,
                at: Time(0),
            };
            history.insert(0, entry);
            rollback_targets(&history)
        };
        assert_eq!(step(None, 1, Cause::Publish), [0; 0]);
        assert_eq!(step(Some(1), 2, Cause::Move), [1]);
        assert_eq!(step(Some(2), 3, Cause::Move), [2, 1]);
        assert_eq!(step(Some(3), 2, Cause::Rollback), [1]);
        assert_eq!(step(Some(2), 4, Cause::Move), [2, 1]);
    }
}
