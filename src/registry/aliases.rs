//! Moving aliases. Every way of giving one to a version goes through `promote`, and so through its gate.

use serde::{Deserialize, Deserializer, Serialize};
use serde_json::json;
use utoipa::ToSchema;

use super::gates::Candidate;
use super::{Registry, find_version};
use crate::catalog::Conn;
use crate::error::{Error, Result};
use crate::records::{AliasName, Cause, ModelName, Mover, Reference, Status, Version, VersionRef};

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

/// Tells a null from an absent field.
pub(super) fn present<'de, D: Deserializer<'de>, T: Deserialize<'de>>(deserializer: D) -> Result<Option<T>, D::Error> {
    T::deserialize(deserializer).map(Some)
}

pub(super) fn check_reason(reason: Option<&str>) -> Result<()> {
    // `override=false` must not read as a reason.
    match reason.map(|reason| reason.trim().to_lowercase()).as_deref() {
        Some("" | "false" | "0" | "no") => {
            Err(Error::Invalid("`override` takes the reason for passing a failing gate; leave it out otherwise".into()))
        }
        _ => Ok(()),
    }
}

async fn holder(conn: &mut Conn, model: &ModelName, alias: &AliasName) -> Result<Option<i64>> {
    Ok(conn.version(&VersionRef::new(model, Reference::Alias(alias.clone()))).await?.map(|version| version.version))
}

impl Registry {
    /// Gives an alias to a version, in a transaction that holds the model's lock.
    pub(super) async fn promote(
        &self,
        tx: &mut Conn,
        alias: &AliasName,
        version: &Version,
        cause: Cause,
        mover: &Mover,
    ) -> Result<()> {
        if version.status != Status::Ready {
            return Err(Error::NotReady { at: version.at(), status: version.status.name() });
        }
        let (model, from) = (version.keys.model, holder(tx, &version.model, alias).await?);
        if from == Some(version.version) {
            return Ok(tx.confirm_alias(model, alias, mover.ticket).await?);
        }
        let mut mover = mover.clone();
        let mut overridden = false;
        if tx.gate(model, alias).await?.is_some() {
            let manifest = self.manifest_on(tx, version.keys.weights).await?;
            let candidate = Candidate {
                manifest: &manifest,
                made_infinite: &[],
                metrics: &version.metrics,
                goals: &Default::default(),
            };
            overridden = self
                .pass_gate(tx, (model, &version.model), alias, &candidate, mover.override_reason.as_deref())
                .await?;
        }
        mover.override_reason.take_if(|_| !overridden);
        tx.move_alias(model, alias, from, Some(version), cause, &mover).await?;
        let detail = json!({"alias": alias, "from": from, "to": version.version, "cause": cause, "override": mover.override_reason});
        Ok(tx.audit(&mover.actor, "alias.move", Some(&version.model), detail).await?)
    }

    /// Moves an alias to the requested version or, for a rollback, to the one before.
    pub async fn move_alias(
        &self,
        model: &ModelName,
        alias: &AliasName,
        request: AliasRequest,
        cause: Cause,
        actor: &str,
    ) -> Result<Alias> {
        check_reason(request.override_reason.as_deref())?;
        let (mut tx, id, ticket) = self.lock(model).await?;
        let found = holder(&mut tx, model, alias).await?;
        if let Some(expected) = request.expect.filter(|expected| *expected != found) {
            let name = |version: Option<i64>| version.map_or("no version".into(), |number| format!("version {number}"));
            return Err(Error::AliasMoved { alias: alias.clone(), expected: name(expected), found: name(found) });
        }
        let target = match (request.version, cause) {
            (Some(_), Cause::Rollback) => return Err(Error::Invalid("a rollback takes no `version`".into())),
            (Some(NumberOrText::Number(number)), _) => Reference::Number(number),
            (Some(NumberOrText::Text(text)), _) => text.parse().map_err(Error::Invalid)?,
            (None, Cause::Rollback) => {
                // Each rollback undoes one move, so repeating it walks back through the history.
                let mut earlier = Vec::new();
                for entry in tx.alias_history(id, alias, i64::MAX, 100_000).await?.into_iter().rev() {
                    match entry.cause {
                        Cause::Rollback => {
                            earlier.truncate(earlier.iter().rposition(|from| *from == entry.to).unwrap_or(0))
                        }
                        _ => earlier.push(entry.from),
                    }
                }
                let mut target = None;
                for number in earlier.into_iter().rev().flatten().filter(|number| Some(*number) != found) {
                    if tx.version(&VersionRef::new(model, Reference::Number(number))).await?.is_some() {
                        target = Some(Reference::Number(number));
                        break;
                    }
                }
                target.ok_or_else(|| Error::NothingToRollBack(alias.clone()))?
            }
            (None, _) => return Err(Error::Invalid("the body needs a `version`, as in {\"version\": 3}".into())),
        };
        let version = find_version(&mut tx, &VersionRef::new(model, target)).await?;
        self.promote(
            &mut tx,
            alias,
            &version,
            cause,
            &Mover { actor: actor.into(), ticket, override_reason: request.override_reason },
        )
        .await?;
        tx.commit().await?;
        Ok(Alias { model: model.clone(), alias: alias.to_string(), version: version.version })
    }

    pub async fn delete_alias(&self, model: &ModelName, alias: &AliasName, actor: &str) -> Result<()> {
        let (mut tx, id, ticket) = self.lock(model).await?;
        let from = holder(&mut tx, model, alias)
            .await?
            .ok_or_else(|| Error::NotFound { what: "alias", name: alias.to_string() })?;
        tx.move_alias(
            id,
            alias,
            Some(from),
            None,
            Cause::Delete,
            &Mover { actor: actor.into(), ticket, override_reason: None },
        )
        .await?;
        tx.audit(actor, "alias.delete", Some(model), json!({"alias": alias, "from": from})).await?;
        Ok(tx.commit().await?)
    }
}
