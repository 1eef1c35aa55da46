//! One budget of bytes for the process, and the cache that lives in what is left of it.
//!
//! Work takes its share before it allocates. If that does not fit, cached things are dropped; if it still does not,
//! the work waits its turn. Three rules keep this fair and free of deadlock:
//!
//! - A tiny share never waits, so neither does a small request.
//! - Each [`Use`] has a queue for small shares and one for large, so nothing waits behind another kind of work.
//! - However full the budget is, a queue may fill a small allowance, or run one piece of work alone. Whoever holds a
//!   share waits only for a later `Use`, so the last one always moves, and so in turn do the others.

mod cache;
mod ledger;

use std::sync::Arc;

pub use cache::{Cache, Held};
pub use ledger::Share;
use ledger::{Ledger, QUEUES, queue};

/// Shares up to this size never wait.
pub const TINY: u64 = 128 << 10;
/// Shares above this size have a queue of their own.
const SMALL: u64 = 8 << 20;
/// When a queue's first has waited for this many seconds, new requests are turned away from it.
const CONGESTED_AFTER: u64 = 10;

/// What a share is for, in the order in which work may wait for them.
#[derive(Debug, Clone, Copy)]
pub enum Use {
    /// What a client is sending. It sets the pace, so nothing waits for this.
    Upload,
    /// A file that is read back from the store, to be published.
    ReadBack,
    Manifest,
    /// The layout of a download, or the rows of a diff or a metric log.
    Plan,
    /// Where a reader's chunks lie.
    Locations,
    /// Chunks that are being read, and the bytes that they give.
    Batch,
    Pack,
}

#[derive(Debug, thiserror::Error)]
#[error("the server's memory, which --memory sets, is taken by other requests; try again shortly")]
pub struct Busy;

#[derive(Clone)]
pub struct Memory {
    ledger: Arc<Ledger>,
    /// Whoever has a queue's lock is its first.
    turns: Arc<[tokio::sync::Mutex<()>; QUEUES]>,
    pub cache: Cache,
}

impl Memory {
    pub fn new(limit: u64) -> Self {
        let ledger = Arc::new(Ledger::new(limit));
        Self { cache: Cache::new(ledger.clone()), ledger, turns: Arc::default() }
    }

    pub fn limit(&self) -> u64 {
        self.ledger.limit
    }

    /// With what is cached.
    pub fn used(&self) -> u64 {
        self.ledger.used()
    }

    /// In seconds.
    pub fn longest_wait(&self) -> u64 {
        (0..QUEUES).map(|queue| self.ledger.wait_of(queue)).max().unwrap_or(0)
    }

    /// Waits for a share.
    pub async fn take(&self, purpose: Use, bytes: u64) -> Share {
        if bytes <= TINY {
            return self.charge(purpose, bytes);
        }
        let queue = queue(purpose, bytes);
        let arrived = self.ledger.now();
        let _turn = self.turns[queue].lock().await;
        let _first = self.ledger.note_first(queue, arrived);
        loop {
            let changed = self.ledger.changed.notified();
            if let Some(share) = self.ledger.take_within(self.limit(), purpose, bytes) {
                return share;
            } else if self.cache.evict(true) {
                continue;
            } else if let Some(share) = self.ledger.take_allowance(purpose, bytes) {
                return share;
            }
            changed.await;
        }
    }

    /// The same for a request that has not begun, which is refused at once if the wait would be long.
    pub async fn admit(&self, purpose: Use, bytes: u64) -> Result<Share, Busy> {
        self.check(purpose, bytes)?;
        Ok(self.take(purpose, bytes).await)
    }

    /// Refuses a request that would have to wait long for such shares.
    pub fn check(&self, purpose: Use, bytes: u64) -> Result<(), Busy> {
        if self.ledger.wait_of(queue(purpose, bytes)) > CONGESTED_AFTER { Err(Busy) } else { Ok(()) }
    }

    /// A share for work that only makes things faster. What is read ahead is dropped for those who wait, so it may fill
    /// more of the budget than what a slow client could keep for long.
    pub fn spare(&self, purpose: Use, bytes: u64) -> Option<Share> {
        let quarters = if matches!(purpose, Use::Batch) { 3 } else { 2 };
        while !self.ledger.has_waiters() {
            let share = self.ledger.take_within(self.limit() / 4 * quarters, purpose, bytes);
            if share.is_some() || !self.cache.evict(false) {
                return share;
            }
        }
        None
    }

    /// Counts memory that is in use already, or that work needs which must not wait. Others then wait longer.
    pub fn charge(&self, purpose: Use, bytes: u64) -> Share {
        let share = self.ledger.charge(purpose, bytes);
        while self.used() > self.limit() && self.cache.evict(true) {}
        share
    }

    /// Must be called once a second, for this is the only clock here. Says how many bytes were freed since the last call.
    pub fn tick(&self) -> u64 {
        self.ledger.tick();
        self.cache.expire();
        self.ledger.take_freed()
    }
}

#[cfg(test)]
mod tests;
