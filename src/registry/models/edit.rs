//! Editing models and versions. The audit log gets each value that an edit replaces.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};
use utoipa::ToSchema;

use super::metrics::refresh_last;
use crate::catalog::Conn;
use crate::records::{EventType, Goal, Label, Model, ModelName, Retention, Version, VersionRef, present};
use crate::registry::{Error, Models, Result, find_version, lock};
use crate::tensor::Real;

#[derive(Debug, thiserror::Error)]
pub enum EditError {
    #[error(
        "`{0}` is locked, so it can be neither edited nor deleted; an admin unlocks it with `statehouse unlock {0}`"
    )]
    Locked(VersionRef),
}

/// Changes to a version. A null removes a tag, a metric or the description; what is not named stays.
#[derive(Debug, Default, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
#[schema(example = json!({"tags": {"approved": "yes"}, "metrics": {"top1": 0.76}}))]
pub struct VersionPatch {
    #[schema(value_type = BTreeMap<String, Option<String>>)]
    pub tags: BTreeMap<Label, Option<String>>,
    #[schema(value_type = BTreeMap<String, Option<f64>>)]
    pub metrics: BTreeMap<Label, Option<Real>>,
    #[serde(deserialize_with = "present")]
    #[schema(value_type = Option<String>)]
    pub description: Option<Option<String>>,
    /// A locked version cannot be edited or deleted, even by retention. It takes the admin scope.
    pub locked: Option<bool>,
    /// Only a publish states one.
    #[serde(skip)]
    pub step: Option<i64>,
}

/// Changes to a model. A null removes a goal, the retention or the description; what is not named stays.
#[derive(Debug, Default, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
#[schema(example = json!({"goals": {"reward": "max"}}))]
pub struct ModelPatch {
    #[serde(deserialize_with = "present")]
    #[schema(value_type = Option<String>)]
    description: Option<Option<String>>,
    #[schema(value_type = BTreeMap<String, Option<String>>)]
    goals: BTreeMap<Label, Option<Goal>>,
    #[serde(deserialize_with = "present")]
    #[schema(value_type = Option<Retention>)]
    pub retention: Option<Option<Retention>>,
}

/// The detail of an audit entry: what was set, with what it replaced as `previous`.
pub fn replacing(new: &impl Serialize, previous: &impl Serialize) -> Value {
    let mut detail = json!(new);
    detail["previous"] = json!(previous);
    detail
}

/// The old value of each field that differs between two objects, however deep; null where there was none.
fn replaced(old: &Value, new: &Value) -> Map<String, Value> {
    let names = [old, new].into_iter().filter_map(Value::as_object).flat_map(Map::keys);
    let old_value = |name: &String| match &old[name] {
        Value::Object(_) => replaced(&old[name], &new[name]).into(),
        value => value.clone(),
    };
    names.filter(|name| old[name] != new[name]).map(|name| (name.clone(), old_value(name))).collect()
}

fn editable(version: &Version) -> Value {
    let Version { tags, metrics, description, step, locked, .. } = version;
    json!({"tags": tags, "metrics": metrics, "description": description, "step": step, "locked": locked})
}

pub struct Edited {
    pub version: Version,
    /// What it had, of all that has changed.
    pub previous: Map<String, Value>,
}

impl Edited {
    /// Makes it an event, if anything has changed.
    pub async fn announce(&self, tx: &mut Conn, actor: &str) -> Result<()> {
        if !self.previous.is_empty() {
            let data = json!({"version": self.version.version, "previous": self.previous});
            tx.add_event(EventType::VersionUpdated, &self.version.model, Some(actor), &data).await?;
        }
        Ok(())
    }
}

/// Edits a version, in a transaction that has its model's lock. One that stays locked takes no change.
pub async fn edit(tx: &mut Conn, mut version: Version, patch: &VersionPatch) -> Result<Edited> {
    let id = version.ids.version;
    let old = editable(&version);
    let was_locked = version.locked;
    version.description = patch.description.clone().unwrap_or(version.description);
    version.step = patch.step.or(version.step);
    version.locked = patch.locked.unwrap_or(version.locked);
    tx.update_version(&version).await?;
    for (name, value) in &patch.tags {
        tx.set_tag(id, name, value.as_deref()).await?;
    }
    for (name, value) in &patch.metrics {
        match value {
            Some(value) => tx.set_metric(id, name.as_str(), *value, true).await?,
            None => {
                tx.unset_metric(id, name).await?;
                refresh_last(tx, id, name.as_str()).await?;
            }
        }
    }
    let version = tx.version_by_id(id).await?;
    let previous = replaced(&old, &editable(&version));
    if was_locked && version.locked && !previous.is_empty() {
        return Err(EditError::Locked(version.at()).into());
    }
    Ok(Edited { version, previous })
}

impl Models {
    pub async fn patch_model(&self, name: &ModelName, patch: ModelPatch, actor: &str) -> Result<Model> {
        patch.retention.iter().flatten().try_for_each(Retention::check).map_err(Error::Invalid)?;
        let (mut tx, model) = lock(&self.catalog, name).await?;
        let previous = tx.settings(model.id).await?;
        let mut settings = previous.clone();
        settings.description = patch.description.unwrap_or(settings.description);
        settings.retention = patch.retention.unwrap_or(settings.retention);
        for (metric, goal) in patch.goals {
            settings.goals.remove(&metric);
            settings.goals.extend(goal.map(|goal| (metric, goal)));
        }
        tx.set_settings(model.id, &settings).await?;
        tx.audit(actor, "model.update", Some(name), replacing(&settings, &previous)).await?;
        self.chunks.commit(tx, model).await?;
        self.model(name).await
    }

    pub async fn patch_version(&self, at: &VersionRef, patch: VersionPatch, actor: &str) -> Result<Version> {
        let (mut tx, model) = lock(&self.catalog, &at.model).await?;
        let version = find_version(&mut tx, at).await?;
        let edited = edit(&mut tx, version, &patch).await?;
        edited.announce(&mut tx, actor).await?;
        let Edited { version, previous } = edited;
        let mut detail = json!({"version": version.version, "tags": patch.tags, "metrics": patch.metrics});
        if let Some(description) = patch.description {
            detail["description"] = description.into();
        }
        if let Some(locked) = patch.locked {
            detail["locked"] = locked.into();
        }
        tx.audit(actor, "version.update", Some(&at.model), replacing(&detail, &previous)).await?;
        self.chunks.commit(tx, model).await?;
        Ok(version)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_changed_is_kept() {
        let old = json!({"tags": {"kept": "a", "changed": "b", "removed": "c"}, "step": 1, "description": "old"});
        let new = json!({"tags": {"kept": "a", "changed": "x", "added": "y"}, "step": 1, "description": null});
        let expected = json!({"tags": {"changed": "b", "removed": "c", "added": null}, "description": "old"});
        assert_eq!(Value::from(replaced(&old, &new)), expected);
    }
}
