//! The feed of events, and the webhooks that follow it.

mod webhooks;

use std::time::Duration;

use tokio::sync::watch;
pub use webhooks::{Delivery, Message, Reply};

use crate::catalog::Catalog;
use crate::records::{Event, EventType, ModelName};
use crate::registry::Result;
use crate::registry::access::ModelGlobs;

/// How often a server looks for new events: once, however many readers wait.
const POLL: Duration = Duration::from_millis(200);
/// How many events are read at a time, before those that are not wanted are left out.
const BATCH: u64 = 1000;

/// Which events a reader wants, and may have.
pub struct Interest {
    pub model: Option<ModelName>,
    pub reach: ModelGlobs,
    /// Empty for all.
    pub types: Vec<EventType>,
}

impl Interest {
    fn covers(&self, event: &Event) -> bool {
        self.reach.matches(&event.model) && (self.types.is_empty() || self.types.contains(&event.kind))
    }
}

/// The wanted events of a stretch of the feed.
pub struct Stretch {
    pub events: Vec<Event>,
    /// Where it ends, and the next one starts.
    pub last: i64,
    /// Whether it stops short of the feed's end.
    pub has_more: bool,
}

#[derive(Clone)]
pub struct Events {
    pub(super) catalog: Catalog,
    /// How long a webhook's claim outlives its sender.
    pub lease: Duration,
    /// The feed's end, as this process last saw it.
    pub(super) end: watch::Sender<i64>,
}

impl Events {
    /// The position of the last event that has been committed.
    pub async fn end(&self) -> Result<i64> {
        let end = self.catalog.read().await?.feed_end().await?;
        let mut position = end.position;
        if end.has_more {
            let mut tx = self.catalog.begin().await?;
            position = tx.extend_feed().await?;
            tx.commit().await?;
        }
        self.end.send_if_modified(|known| std::mem::replace(known, position) != position);
        Ok(position)
    }

    /// Wakes this process's readers when any process has added an event. It never returns.
    pub async fn watch(self) {
        loop {
            let is_up = self.end().await.is_ok();
            tokio::time::sleep(if is_up { POLL } else { 5 * POLL }).await;
        }
    }

    /// Up to `limit` of the events after a position.
    pub async fn read(&self, interest: &Interest, after: i64, limit: u64) -> Result<Stretch> {
        self.read_until(interest, after, self.end().await?, limit).await
    }

    /// The same, but with none there, it waits for one until `give_up` ends.
    pub async fn wait(&self, interest: &Interest, after: i64, limit: u64, give_up: impl Future) -> Result<Stretch> {
        let mut give_up = std::pin::pin!(give_up);
        let mut ends = self.end.subscribe();
        let mut stretch = self.read(interest, after, limit).await?;
        while stretch.events.is_empty() {
            tokio::select! {
                _ = &mut give_up => break,
                _ = ends.changed() => {}
            }
            let end = *ends.borrow_and_update();
            stretch = self.read_until(interest, stretch.last, end, limit).await?;
        }
        Ok(stretch)
    }

    async fn read_until(&self, interest: &Interest, mut after: i64, end: i64, limit: u64) -> Result<Stretch> {
        let mut events: Vec<Event> = Vec::new();
        while after < end {
            let batch = self.catalog.read().await?.events(interest.model.as_ref(), after, end, BATCH).await?;
            after = batch.get(BATCH as usize - 1).map_or(end, |last| last.id);
            events.extend(batch.into_iter().filter(|event| interest.covers(event)));
            if events.len() as u64 > limit {
                events.truncate(limit as usize);
                return Ok(Stretch { last: events[events.len() - 1].id, events, has_more: true });
            }
        }
        Ok(Stretch { events, last: after, has_more: false })
    }
}
