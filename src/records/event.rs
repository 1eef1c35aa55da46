//! Events, and the webhooks that they are sent to.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{ModelName, Time, WebhookId};

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize, ToSchema)]
pub enum EventType {
    #[serde(rename = "version.ready")]
    VersionReady,
    #[serde(rename = "version.updated")]
    VersionUpdated,
    #[serde(rename = "version.deleted")]
    VersionDeleted,
    #[serde(rename = "version.restored")]
    VersionRestored,
    #[serde(rename = "alias.moved")]
    AliasMoved,
    #[serde(rename = "alias.deleted")]
    AliasDeleted,
    #[serde(rename = "model.deleted")]
    ModelDeleted,
    #[serde(rename = "job.failed")]
    JobFailed,
    #[serde(rename = "job.cancelled")]
    JobCancelled,
}

impl EventType {
    /// The event that an action of the audit log is too, if it is one.
    pub fn of_action(action: &str) -> Option<Self> {
        Some(match action {
            "version.delete" => Self::VersionDeleted,
            "version.restore" => Self::VersionRestored,
            "alias.move" => Self::AliasMoved,
            "alias.delete" => Self::AliasDeleted,
            "model.delete" => Self::ModelDeleted,
            "job.cancel" => Self::JobCancelled,
            _ => return None,
        })
    }
}

#[derive(Debug, Clone, Serialize, ToSchema)]
#[schema(example = json!({
    "id": 1_768_469_400_000_000_i64, "type": "alias.moved", "model": "resnet", "timestamp": "2026-01-15T09:30:00.000Z",
    "actor": "release", "data": {"alias": "prod", "from": 2, "to": 3, "cause": "move", "override": null}
}))]
pub struct Event {
    /// It rises along the feed, with gaps.
    pub id: i64,
    #[serde(rename = "type")]
    pub kind: EventType,
    pub model: ModelName,
    pub timestamp: Time,
    /// The name of the token that asked; null for what a worker did.
    pub actor: Option<String>,
    /// `version`, `alias`, `from`, `to` or `job`, as its type has them.
    #[schema(value_type = Object)]
    pub data: serde_json::Value,
}

/// Where to send which events. It is stored as JSON.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[schema(example = json!({"url": "https://deploy.example/hooks/statehouse", "types": ["alias.moved"]}))]
pub struct Subscription {
    pub url: String,
    /// Empty for all.
    #[serde(default)]
    pub types: Vec<EventType>,
    /// Globs of models; empty for all.
    #[serde(default)]
    pub models: Vec<String>,
}

#[derive(Debug, Clone, Serialize, ToSchema)]
pub struct Webhook {
    #[schema(value_type = i64)]
    pub id: WebhookId,
    #[serde(flatten)]
    pub subscription: Subscription,
    pub created_at: Time,
    /// It has had each of its events up to this id.
    pub position: i64,
    /// How many attempts in a row have failed.
    pub failures: i64,
    /// After a failure, when the next attempt is; null otherwise, and after a 410, which stops it.
    pub retry_at: Option<Time>,
    pub last_result: Option<DeliveryResult>,
}

/// How one attempt to send an event ended. It is stored as JSON.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct DeliveryResult {
    /// The event's id.
    pub event: i64,
    pub at: Time,
    pub ok: bool,
    /// The receiver's, if it answered.
    pub status: Option<u16>,
    pub error: Option<String>,
}
