//! Webhooks. Each follows the feed in order, and moves past an event only when its receiver has taken it. So every
//! event is sent at least once, whatever is killed, and one that is refused holds back those after it.

use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use ring::hmac;
use serde_json::json;
use tokio_util::sync::CancellationToken;

use super::{Events, Interest};
use crate::catalog::ClaimedWebhook;
use crate::records::{DeliveryResult, Event, Subscription, Time, Webhook, WebhookId};
use crate::registry::access::ModelGlobs;
use crate::registry::{Error, Result};

const SECRET_PREFIX: &str = "whsec_";
/// How many events are sent under one claim, before other webhooks have their turn.
const TURN: u64 = 100;
const LONGEST_PAUSE: Duration = Duration::from_secs(600);
/// How often webhooks are looked at while no event comes, for those whose pause is over.
const POLL: Duration = Duration::from_millis(500);

/// A webhook that this process has claimed.
#[derive(Clone)]
pub struct Delivery(ClaimedWebhook);

/// An event as the Standard Webhooks specification has it sent.
pub struct Message {
    pub url: String,
    pub headers: [(&'static str, String); 3],
    pub body: String,
}

/// The receiver's status, or why there is none.
pub type Reply = Result<u16, String>;

fn signature(secret: &str, id: &str, seconds: i64, body: &str) -> String {
    let key = BASE64_STANDARD.decode(secret.trim_start_matches(SECRET_PREFIX)).expect("it was made here");
    let tag = hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, &key), format!("{id}.{seconds}.{body}").as_bytes());
    format!("v1,{}", BASE64_STANDARD.encode(tag))
}

impl Message {
    fn new(webhook: &ClaimedWebhook, event: &Event) -> Self {
        let id = event.id.to_string();
        let seconds = Time::now().0 / 1000;
        let body = json!(event).to_string();
        let signature = signature(&webhook.secret, &id, seconds, &body);
        let headers =
            [("webhook-id", id), ("webhook-timestamp", seconds.to_string()), ("webhook-signature", signature)];
        Self { url: webhook.subscription.url.clone(), headers, body }
    }
}

fn result_of(event: &Event, reply: Reply) -> DeliveryResult {
    let status = reply.as_ref().ok().copied();
    let error = match reply {
        Ok(200..300) => None,
        Ok(status @ 300..400) => Some(format!("it answered {status}, and redirects are not followed")),
        Ok(410) => Some("it answered 410, so nothing more is sent until the webhook is retried".into()),
        Ok(status) => Some(format!("it answered {status}")),
        Err(cause) => Some(cause),
    };
    DeliveryResult { event: event.id, at: Time::now(), ok: error.is_none(), status, error }
}

/// One second after the first failure, and twice as long after each other.
fn pause(earlier_failures: i64) -> Duration {
    Duration::from_secs(1 << earlier_failures.min(16)).min(LONGEST_PAUSE)
}

impl Events {
    /// A webhook for the events from now on, and its secret.
    pub async fn create_webhook(&self, subscription: Subscription, actor: &str) -> Result<(Webhook, String)> {
        ModelGlobs::new(&subscription.models)?;
        let secret = format!("{SECRET_PREFIX}{}", BASE64_STANDARD.encode(rand::random::<[u8; 32]>()));
        let end = self.end().await?;
        let mut tx = self.catalog.begin().await?;
        let id = tx.insert_webhook(&subscription, &secret, end).await?;
        tx.audit(actor, "webhook.create", None, json!({"id": id, "subscription": subscription})).await?;
        tx.commit().await?;
        Ok((self.webhook(id).await?, secret))
    }

    pub async fn webhooks(&self) -> Result<Vec<Webhook>> {
        Ok(self.catalog.read().await?.webhooks(None).await?)
    }

    pub async fn webhook(&self, id: WebhookId) -> Result<Webhook> {
        self.catalog.read().await?.webhooks(Some(id)).await?.pop().ok_or_else(|| Error::not_found("webhook", id))
    }

    pub async fn retry_webhook(&self, id: WebhookId) -> Result<Webhook> {
        self.catalog.write().await?.retry_webhook(id).await?;
        self.webhook(id).await
    }

    pub async fn delete_webhook(&self, id: WebhookId, actor: &str) -> Result<()> {
        let subscription = self.webhook(id).await?.subscription;
        let mut tx = self.catalog.begin().await?;
        tx.delete_webhook(id).await?;
        tx.audit(actor, "webhook.delete", None, json!({"id": id, "subscription": subscription})).await?;
        Ok(tx.commit().await?)
    }

    /// Waits for a webhook that has events to be sent, and claims it.
    pub async fn next_delivery(&self) -> Result<Delivery> {
        let mut ends = self.end.subscribe();
        loop {
            let end = *ends.borrow_and_update();
            let due = self.catalog.read().await?.due_webhook(end).await?;
            let Some(id) = due else {
                tokio::time::timeout(POLL, ends.changed()).await.ok();
                continue;
            };
            if let Some(claimed) = self.catalog.write().await?.claim_webhook(id, Time::now() + self.lease).await? {
                return Ok(Delivery(claimed));
            }
        }
    }

    /// Sends a webhook's next events, until one fails or until `stop`. `send` must take less than a lease.
    pub async fn deliver<F: Future<Output = Reply>>(
        &self,
        Delivery(mut webhook): Delivery,
        send: impl Fn(Message) -> F,
        stop: &CancellationToken,
    ) -> Result<()> {
        let Subscription { models, types, .. } = &webhook.subscription;
        let interest = Interest { model: None, reach: ModelGlobs::new(models)?, types: types.clone() };
        let stretch = self.read(&interest, webhook.position, TURN).await?;
        for event in &stretch.events {
            if stop.is_cancelled() {
                return Ok(self.catalog.write().await?.release_webhook(&webhook, webhook.position).await?);
            }
            let result = result_of(event, send(Message::new(&webhook, event)).await);
            let mut conn = self.catalog.write().await?;
            if !result.ok {
                tracing::warn!(webhook = %webhook.id, error = result.error, "an event was not delivered");
                let retry_at = (result.status != Some(410)).then(|| Time::now() + pause(webhook.failures));
                return Ok(conn.note_failure(&webhook, &result, retry_at).await?);
            } else if !conn.note_delivery(&webhook, &result, Time::now() + self.lease).await? {
                return Ok(());
            }
            webhook.position = event.id;
            webhook.failures = 0;
        }
        Ok(self.catalog.write().await?.release_webhook(&webhook, stretch.last).await?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pauses_double_up_to_ten_minutes() {
        assert_eq!([0, 1, 2, 9, 10, 5000].map(|failures| pause(failures).as_secs()), [1, 2, 4, 512, 600, 600]);
    }
}
