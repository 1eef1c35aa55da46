//! Counts the shares of a budget.

use std::fmt;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::Notify;

use super::{SMALL, TINY, Use};

/// Two for each use, and the last for tiny shares.
pub const QUEUES: usize = 2 * (Use::Pack as usize + 1) + 1;

pub fn queue(purpose: Use, bytes: u64) -> usize {
    if bytes <= TINY { QUEUES - 1 } else { 2 * purpose as usize + usize::from(bytes > SMALL) }
}

pub struct Ledger {
    pub limit: u64,
    state: Mutex<State>,
    /// Signals that a waiter should look again.
    pub changed: Notify,
}

#[derive(Default)]
struct State {
    used: [u64; QUEUES],
    /// When each queue's first arrived, if it has one.
    arrivals: [Option<u64>; QUEUES],
    freed: u64,
    seconds: u64,
}

/// Bytes of the budget, given back when this is dropped.
pub struct Share {
    ledger: Arc<Ledger>,
    purpose: Use,
    bytes: u64,
}

/// The first of a queue, until this is dropped.
pub struct First<'a> {
    ledger: &'a Ledger,
    queue: usize,
}

impl Ledger {
    pub fn new(limit: u64) -> Self {
        Self { limit, state: Mutex::default(), changed: Notify::new() }
    }

    /// What each queue may have, even beyond the limit.
    fn allowance(&self) -> u64 {
        self.limit / 32
    }

    pub fn used(&self) -> u64 {
        self.state.lock().used.iter().sum()
    }

    pub fn take_within(self: &Arc<Self>, limit: u64, purpose: Use, bytes: u64) -> Option<Share> {
        self.take_if(purpose, bytes, |used| used.iter().sum::<u64>() + bytes <= limit)
    }

    pub fn take_allowance(self: &Arc<Self>, purpose: Use, bytes: u64) -> Option<Share> {
        let queue = queue(purpose, bytes);
        self.take_if(purpose, bytes, |used| used[queue] == 0 || used[queue] + bytes <= self.allowance())
    }

    fn take_if(self: &Arc<Self>, purpose: Use, bytes: u64, fits: impl Fn(&[u64]) -> bool) -> Option<Share> {
        let mut state = self.state.lock();
        fits(&state.used).then(|| self.add(&mut state, purpose, bytes))
    }

    pub fn charge(self: &Arc<Self>, purpose: Use, bytes: u64) -> Share {
        self.add(&mut self.state.lock(), purpose, bytes)
    }

    fn add(self: &Arc<Self>, state: &mut State, purpose: Use, bytes: u64) -> Share {
        state.used[queue(purpose, bytes)] += bytes;
        Share { ledger: self.clone(), purpose, bytes }
    }

    pub fn note_first(&self, queue: usize, arrived: u64) -> First<'_> {
        self.state.lock().arrivals[queue] = Some(arrived);
        First { ledger: self, queue }
    }

    pub fn has_waiters(&self) -> bool {
        self.state.lock().arrivals.iter().any(Option::is_some)
    }

    /// For how many seconds a queue's first has waited.
    pub fn wait_of(&self, queue: usize) -> u64 {
        let state = self.state.lock();
        state.arrivals[queue].map_or(0, |arrived| state.seconds - arrived)
    }

    pub fn now(&self) -> u64 {
        self.state.lock().seconds
    }

    pub fn tick(&self) {
        self.state.lock().seconds += 1;
    }

    pub fn take_freed(&self) -> u64 {
        std::mem::take(&mut self.state.lock().freed)
    }
}

impl Share {
    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    /// Gives back all but `bytes`.
    pub fn shrink(&mut self, bytes: u64) {
        let kept = bytes.min(self.bytes);
        let mut state = self.ledger.state.lock();
        state.used[queue(self.purpose, self.bytes)] -= self.bytes;
        state.used[queue(self.purpose, kept)] += kept;
        state.freed += self.bytes - kept;
        self.bytes = kept;
        drop(state);
        self.ledger.changed.notify_waiters();
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        self.shrink(0);
    }
}

impl fmt::Debug for Share {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "a share of {} bytes", self.bytes)
    }
}

impl Drop for First<'_> {
    fn drop(&mut self) {
        self.ledger.state.lock().arrivals[self.queue] = None;
    }
}
