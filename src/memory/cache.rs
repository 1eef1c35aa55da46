//! Lets identical work run once, and its result be shared.
//!
//! A value can be found by its key for as long as anyone has it. The cache may have it too, for a time, and lets go
//! when the budget needs the room. It counts nothing itself: each value holds its own share.

use std::any::{Any, TypeId};
use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use tokio::sync::OnceCell;

use super::ledger::Ledger;
use crate::records::Digest;

/// For how many seconds a held value is safe from work that only wants spare room.
const FRESH: u64 = 2;

type Value = dyn Any + Send + Sync;
/// By type as well, so that keys need differ only among values of one type.
type Known = HashMap<(TypeId, Digest), Weak<Value>>;

#[derive(Clone)]
pub struct Cache {
    ledger: Arc<Ledger>,
    known: Arc<Mutex<Known>>,
    kept: Arc<Mutex<Kept>>,
}

/// Dropping a value may come back here, so none is dropped under the lock.
#[derive(Default)]
struct Kept {
    /// Oldest first.
    entries: BTreeMap<u64, Entry>,
    /// The entry that `keep` made for a value, by the value's address.
    by_address: HashMap<usize, u64>,
    count: u64,
}

struct Entry {
    value: Arc<Value>,
    fresh_until: u64,
    expires: u64,
}

/// Keeps a value until this is dropped, or the room is needed.
pub struct Held {
    kept: Arc<Mutex<Kept>>,
    entry: u64,
}

fn address<T: ?Sized>(value: &Arc<T>) -> usize {
    Arc::as_ptr(value).addr()
}

impl Kept {
    fn add(&mut self, entry: Entry) -> u64 {
        self.count += 1;
        self.entries.insert(self.count, entry);
        self.count
    }

    fn remove(&mut self, number: u64) -> Option<Entry> {
        let entry = self.entries.remove(&number)?;
        if self.by_address.get(&address(&entry.value)) == Some(&number) {
            self.by_address.remove(&address(&entry.value));
        }
        Some(entry)
    }
}

impl Cache {
    pub(super) fn new(ledger: Arc<Ledger>) -> Self {
        Self { ledger, known: Arc::default(), kept: Arc::default() }
    }

    pub fn get<T: Any + Send + Sync>(&self, key: Digest) -> Option<Arc<T>> {
        self.known.lock().get(&(TypeId::of::<T>(), key))?.upgrade()?.downcast().ok()
    }

    /// The value that the key has, or else this one.
    pub fn get_or<T: Any + Send + Sync>(&self, key: Digest, value: T) -> Arc<T> {
        let value = Arc::new(value);
        let mut known = self.known.lock();
        let slot = known.entry((TypeId::of::<T>(), key)).or_insert_with(|| Weak::<T>::new());
        let found = slot.upgrade().and_then(|found| found.downcast().ok());
        if found.is_none() {
            *slot = Arc::<T>::downgrade(&value);
        }
        drop(known);
        found.unwrap_or(value)
    }

    /// The value that the key has. If it has none, one caller makes it while the others wait; if that one fails or
    /// goes, the next tries.
    pub fn once<T: Any + Send + Sync, E>(
        &self,
        key: Digest,
        make: impl Future<Output = Result<T, E>>,
    ) -> impl Future<Output = Result<Arc<T>, E>> {
        // Each future that it passes through would hold a copy of it, and nested ones would fill the stack.
        let make = Box::pin(make);
        async move {
            if let Some(value) = self.get(key) {
                return Ok(value);
            }
            let making = self.get_or(key, OnceCell::<Arc<T>>::new());
            let find_or_make = async {
                match self.get(key) {
                    Some(value) => Ok(value),
                    None => Ok(self.get_or(key, make.await?)),
                }
            };
            making.get_or_try_init(|| find_or_make).await.cloned()
        }
    }

    /// Those who have the key's value keep it, but nobody else is given it.
    pub fn forget<T: Any>(&self, key: Digest) {
        self.known.lock().remove(&(TypeId::of::<T>(), key));
    }

    /// The key's value, which is then no longer kept.
    pub fn take<T: Any + Send + Sync>(&self, key: Digest) -> Option<Arc<T>> {
        let value = self.get(key)?;
        let mut kept = self.kept.lock();
        if let Some(&number) = kept.by_address.get(&address(&value)) {
            kept.remove(number);
        }
        Some(value)
    }

    /// Keeps a value for some seconds from now, or until the room is needed.
    pub fn keep<T: Any + Send + Sync>(&self, value: &Arc<T>, seconds: u64) {
        let entry = Entry { value: value.clone(), fresh_until: 0, expires: self.ledger.now() + seconds };
        let mut kept = self.kept.lock();
        let number = kept.add(entry);
        if let Some(earlier) = kept.by_address.insert(address(value), number) {
            kept.entries.remove(&earlier);
        }
        drop(kept);
        self.ledger.changed.notify_waiters();
    }

    pub fn hold<T: Any + Send + Sync>(&self, value: Arc<T>) -> Held {
        let entry = Entry { value, fresh_until: self.ledger.now() + FRESH, expires: u64::MAX };
        let entry = self.kept.lock().add(entry);
        self.ledger.changed.notify_waiters();
        Held { kept: self.kept.clone(), entry }
    }

    /// Lets go of the oldest value, and says whether there was one. That frees nothing if somebody else has it.
    pub(super) fn evict(&self, even_fresh: bool) -> bool {
        let now = self.ledger.now();
        let mut kept = self.kept.lock();
        let oldest = kept.entries.iter().find(|(_, entry)| even_fresh || entry.fresh_until <= now);
        let evicted = oldest.map(|(number, _)| *number).and_then(|number| kept.remove(number));
        drop(kept);
        evicted.is_some()
    }

    pub(super) fn expire(&self) {
        let now = self.ledger.now();
        let mut kept = self.kept.lock();
        let due = kept.entries.iter().filter(|(_, entry)| entry.expires < now).map(|(number, _)| *number);
        let expired: Vec<_> = Vec::from_iter(due).into_iter().map(|number| kept.remove(number)).collect();
        drop(kept);
        drop(expired);
        self.known.lock().retain(|_, value| value.strong_count() > 0);
    }
}

impl Drop for Held {
    fn drop(&mut self) {
        let entry = self.kept.lock().remove(self.entry);
        drop(entry);
    }
}
