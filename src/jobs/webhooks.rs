//! Delivers events to webhooks. Every server does, and a claim gives each webhook to one of them at a time.

use std::sync::Arc;

use tokio_util::sync::CancellationToken;

use super::{Queue, consume};
use crate::registry::{Delivery, Events, Message, Reply, Result};

/// So that receivers which hang do not hold up the others.
const AT_ONCE: usize = 32;

struct Webhooks<S> {
    events: Events,
    send: S,
    stop: CancellationToken,
}

/// Runs until `stop`. `send` makes the request.
pub async fn deliver<S, F>(events: Events, send: S, stop: CancellationToken)
where
    S: Fn(Message) -> F + Send + Sync + 'static,
    F: Future<Output = Reply> + Send + 'static,
{
    consume("webhooks", Arc::new(Webhooks { events, send, stop: stop.clone() }), AT_ONCE, stop).await;
}

impl<S, F> Queue for Webhooks<S>
where
    S: Fn(Message) -> F + Send + Sync + 'static,
    F: Future<Output = Reply> + Send + 'static,
{
    type Task = Delivery;

    async fn next(&self) -> Result<Delivery> {
        self.events.next_delivery().await
    }

    async fn attempt(self: Arc<Self>, delivery: Delivery) {
        if let Err(error) = self.events.deliver(delivery, &self.send, &self.stop).await {
            tracing::warn!(%error, "a delivery could not be recorded, and will be repeated");
        }
    }
}
