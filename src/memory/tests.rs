use std::convert::Infallible;
use std::pin::pin;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use futures_util::FutureExt;
use futures_util::future::join_all;
use proptest::prelude::*;

use super::*;
use crate::records::Digest;
use crate::testing::seeded;

const MIB: u64 = 1 << 20;
const KEY: Digest = Digest([0; 32]);

fn at_once(memory: &Memory, purpose: Use, bytes: u64) -> Option<Share> {
    memory.take(purpose, bytes).now_or_never()
}

#[test]
fn work_past_the_budget_waits_its_turn() {
    let memory = Memory::new(320 * MIB);
    let running = at_once(&memory, Use::Batch, 300 * MIB).unwrap();
    let mut first = pin!(memory.take(Use::Batch, 310 * MIB));
    let mut second = pin!(memory.take(Use::Batch, 20 * MIB));
    assert!(first.as_mut().now_or_never().is_none());
    assert!(second.as_mut().now_or_never().is_none(), "it would fit, but must not starve the first");
    drop(running);
    let first = first.now_or_never().unwrap();
    assert!(second.as_mut().now_or_never().is_none());
    drop(first);
    assert!(second.now_or_never().is_some());
    assert_eq!(memory.used(), 0);
}

#[test]
fn small_work_and_other_work_do_not_wait_behind_large() {
    let memory = Memory::new(320 * MIB);
    let _alone = at_once(&memory, Use::Manifest, 400 * MIB).unwrap();
    let mut waiting = pin!(memory.take(Use::Manifest, 100 * MIB));
    assert!(waiting.as_mut().now_or_never().is_none());
    let allowed: Vec<_> = std::iter::from_fn(|| at_once(&memory, Use::Manifest, MIB)).collect();
    assert_eq!(allowed.len(), 10);
    assert!(at_once(&memory, Use::Manifest, TINY).is_some() && at_once(&memory, Use::Pack, 30 * MIB).is_some());
    assert!(memory.spare(Use::Batch, MIB).is_none());
}

#[test]
fn a_queue_that_stands_still_turns_new_requests_away() {
    let memory = Memory::new(32 * MIB);
    let _running: Vec<_> = std::iter::from_fn(|| at_once(&memory, Use::Batch, MIB)).collect();
    let admit = |bytes| memory.admit(Use::Batch, bytes).now_or_never().map(|share| share.is_ok());
    let mut waiting = Box::pin(memory.take(Use::Batch, MIB));
    assert!(waiting.as_mut().now_or_never().is_none());
    assert_eq!(admit(MIB), None);
    (0..=CONGESTED_AFTER).for_each(|_| _ = memory.tick());
    assert_eq!((admit(MIB), admit(TINY)), (Some(false), Some(true)));
    drop(waiting);
    assert_eq!(admit(MIB), None);
}

#[test]
fn the_cache_gives_way_and_empties_in_time() {
    let memory = Memory::new(32 * MIB);
    let cached = |key| memory.cache.get_or(key, memory.charge(Use::Batch, 12 * MIB));
    let other = Digest([1; 32]);
    memory.cache.keep(&cached(KEY), 1);
    memory.cache.keep(&cached(other), 1);
    assert!(at_once(&memory, Use::Pack, 12 * MIB).is_some());
    assert!(memory.cache.get::<Share>(KEY).is_none() && memory.cache.get::<Share>(other).is_some());
    (0..2).for_each(|_| _ = memory.tick());
    assert_eq!(memory.used(), 0);

    let held = memory.cache.hold(cached(KEY));
    assert!(memory.spare(Use::Batch, 20 * MIB).is_none(), "one reader does not undo what another has just read ahead");
    drop(held);
    assert_eq!(memory.used(), 0);
}

#[tokio::test]
async fn identical_work_runs_once_unless_it_fails() {
    let memory = Memory::new(MIB);
    let runs = AtomicU64::new(0);
    let make = || async {
        tokio::task::yield_now().await;
        Some(runs.fetch_add(1, Relaxed)).filter(|run| *run > 0).ok_or("the first fails")
    };
    // Each drops its result before the next is polled.
    let results = join_all((0..4).map(|_| async { memory.cache.once(KEY, make()).await.map(|run| *run) })).await;
    assert_eq!(results, [Err("the first fails"), Ok(1), Ok(1), Ok(1)]);
    assert_eq!(memory.cache.once(KEY, async { Ok::<_, Infallible>(7u64) }).await, Ok(Arc::new(7)));
}

proptest! {
    #![proptest_config(seeded(200))]

    #[test]
    fn work_that_waits_in_order_always_ends(requests in prop::collection::vec([0..80 * MIB, 0..3 * MIB, 0..20 * MIB], 1..40)) {
        let memory = Memory::new(64 * MIB);
        let request = async |[manifest, plan, batch]: [u64; 3]| {
            let manifest = Arc::new(memory.take(Use::Manifest, manifest).await);
            memory.cache.keep(&manifest, 5);
            tokio::task::yield_now().await;
            let _plan = memory.take(Use::Plan, plan).await;
            let _batch = memory.take(Use::Batch, batch).await;
            tokio::task::yield_now().await;
            assert!(memory.used() <= (64 + 80 + 8 + 3 + 20 + 8 + 6) * MIB);
        };
        let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
        let all = join_all(requests.into_iter().map(request));
        runtime.block_on(async { tokio::time::timeout(std::time::Duration::from_secs(60), all).await }).unwrap();
    }
}
