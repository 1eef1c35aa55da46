//! Webhooks. Each is a place in the feed, so their table is the queue. A report on one is conditional on its claim.

use sqlx::FromRow;

use super::columns::{from_row, json};
use super::sql::{Sql, sql};
use super::{Conn, Result};
use crate::records::{DeliveryResult, Subscription, Time, Webhook, WebhookId};

from_row!(Webhook { id, subscription, created_at, position, failures, retry_at, last_result });

/// A webhook that one sender has to itself.
#[derive(Clone, FromRow)]
pub struct ClaimedWebhook {
    pub id: WebhookId,
    pub subscription: Subscription,
    pub secret: String,
    pub position: i64,
    pub failures: i64,
    claim: i64,
}

impl Conn {
    pub async fn insert_webhook(
        &mut self,
        subscription: &Subscription,
        secret: &str,
        position: i64,
    ) -> Result<WebhookId> {
        let insert = "INSERT INTO webhooks (subscription, secret, created_at, position, due_at)
            VALUES (?, ?, ?, ?, 0) RETURNING id";
        self.value(sql!(insert, json(subscription), secret, Time::now(), position)).await
    }

    /// One, or else all.
    pub async fn webhooks(&mut self, id: Option<WebhookId>) -> Result<Vec<Webhook>> {
        let select = "SELECT id, subscription, created_at, position, failures, last_result,
                CASE WHEN failures > 0 THEN due_at END AS retry_at
            FROM webhooks WHERE id = COALESCE(?, id) ORDER BY id";
        self.all(sql!(select, id)).await
    }

    pub async fn delete_webhook(&mut self, id: WebhookId) -> Result<()> {
        self.run(sql!("DELETE FROM webhooks WHERE id = ?", id)).await.map(drop)
    }

    /// Makes it due now, unless an attempt is under way.
    pub async fn retry_webhook(&mut self, id: WebhookId) -> Result<()> {
        self.run(sql!("UPDATE webhooks SET due_at = ? WHERE id = ? AND claim IS NULL", Time::now(), id)).await.map(drop)
    }

    /// Of those that are short of the feed's end, the one that has been due for longest.
    pub async fn due_webhook(&mut self, end: i64) -> Result<Option<WebhookId>> {
        let select = "SELECT id FROM webhooks WHERE position < ? AND due_at <= ? ORDER BY due_at LIMIT 1";
        self.optional_value(sql!(select, end, Time::now())).await
    }

    /// Nothing, if another sender came first.
    pub async fn claim_webhook(&mut self, id: WebhookId, lease_until: Time) -> Result<Option<ClaimedWebhook>> {
        let update = "UPDATE webhooks SET claim = ?, due_at = ? WHERE id = ? AND due_at <= ?
            RETURNING id, subscription, secret, position, failures, claim";
        self.optional(sql!(update, rand::random::<i64>(), lease_until, id, Time::now())).await
    }

    async fn update_claimed_webhook(&mut self, webhook: &ClaimedWebhook, update: Sql) -> Result<bool> {
        let condition = sql!("WHERE id = ? AND claim = ?", webhook.id, webhook.claim);
        Ok(self.run(sql!("UPDATE webhooks SET").then(update).then(condition)).await? == 1)
    }

    /// Moves it past an event that it has had, and renews the claim. False if that has been lost.
    pub async fn note_delivery(
        &mut self,
        webhook: &ClaimedWebhook,
        result: &DeliveryResult,
        lease_until: Time,
    ) -> Result<bool> {
        let update = "position = ?, failures = 0, last_result = ?, due_at = ?";
        self.update_claimed_webhook(webhook, sql!(update, result.event, json(result), lease_until)).await
    }

    /// This and the next end the claim.
    pub async fn note_failure(
        &mut self,
        webhook: &ClaimedWebhook,
        result: &DeliveryResult,
        retry_at: Option<Time>,
    ) -> Result<()> {
        let update = "claim = NULL, failures = failures + 1, last_result = ?, due_at = ?";
        self.update_claimed_webhook(webhook, sql!(update, json(result), retry_at)).await.map(drop)
    }

    pub async fn release_webhook(&mut self, webhook: &ClaimedWebhook, position: i64) -> Result<()> {
        self.update_claimed_webhook(webhook, sql!("claim = NULL, position = ?, due_at = ?", position, Time::now()))
            .await
            .map(drop)
    }
}
