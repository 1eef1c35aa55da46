//! The bounded pool on which all tensor work runs, in pieces small enough that requests share it fairly.

mod buffer;

use std::future::Future;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

pub use buffer::{Buffer, coalesced, contiguous};
use futures_util::stream::{self, Stream, StreamExt};
use tokio::sync::oneshot;
use tokio_util::task::AbortOnDropHandle;

/// Readers recurse as deep as a file nests.
const STACK: usize = 32 << 20;
/// Work on this many bytes is done before it could be handed over.
const QUICK: u64 = 128 << 10;
/// Work on more would hold a thread of the pool for too long.
const LONG: u64 = 8 << 20;

/// Sets the number of threads, once.
pub fn start(threads: usize) {
    let pool = rayon::ThreadPoolBuilder::new()
        .num_threads(threads)
        .stack_size(STACK)
        .thread_name(|index| format!("cpu-{index}"));
    pool.build_global().ok();
}

pub fn threads() -> usize {
    rayon::current_num_threads()
}

/// Starts work on the pool. It is skipped if the caller has gone by its turn, and its panic is the caller's.
pub fn run<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> impl Future<Output = T> + Send {
    let (job, outcome) = package(work);
    rayon::spawn_fifo(job);
    outcome
}

/// Runs long work that cannot be cut into pieces on a thread of its own, so that the system shares the cores between
/// it and the pool. Its callers are few, because each holds an upload's slot or much of the memory.
pub async fn run_apart<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    let (job, outcome) = package(work);
    std::thread::Builder::new().name("long".into()).stack_size(STACK).spawn(job).expect("a thread can be started");
    outcome.await
}

/// Runs one batch of work on some `bytes`: here if they are few, so that small work never waits behind large.
pub async fn run_batch<T: Send + 'static>(bytes: u64, work: impl FnOnce() -> T + Send + 'static) -> T {
    if bytes <= QUICK { work() } else { run(work).await }
}

/// The same for work that may be of any length, which runs apart if it is long.
pub async fn run_sized<T: Send + 'static>(bytes: u64, work: impl FnOnce() -> T + Send + 'static) -> T {
    if bytes <= LONG {
        return run_batch(bytes, work).await;
    }
    let trimmed = move || {
        // What an earlier stage of the same work has freed would otherwise add to the peak.
        mimalloc::collect(bytes > 8 * LONG);
        work()
    };
    run_apart(trimmed).await
}

fn package<T: Send + 'static>(
    work: impl FnOnce() -> T + Send + 'static,
) -> (impl FnOnce() + Send + 'static, impl Future<Output = T> + Send) {
    let (sender, receiver) = oneshot::channel();
    let job = move || {
        if !sender.is_closed() {
            sender.send(catch_unwind(AssertUnwindSafe(work))).ok();
        }
    };
    (job, async { receiver.await.expect("a job is always run").unwrap_or_else(|panic| resume_unwind(panic)) })
}

/// Gives freed memory back to the system, which the allocator does by itself only while it is busy.
pub fn trim() {
    rayon::spawn_broadcast(|_| mimalloc::collect(true));
    mimalloc::collect(true);
}

/// Starts a future that makes progress even while nobody polls it, and stops when it is dropped.
pub fn spawn<T: Send + 'static>(future: impl Future<Output = T> + Send + 'static) -> impl Future<Output = T> + Send {
    let task = AbortOnDropHandle::new(tokio::spawn(future));
    async {
        match task.await {
            Ok(value) => value,
            Err(error) if error.is_panic() => resume_unwind(error.into_panic()),
            Err(_) => std::future::pending().await,
        }
    }
}

/// Groups consecutive items until each group weighs `target`. An item weighs at least a thousandth of that.
pub fn batches<T>(items: impl IntoIterator<Item = T>, target: u64, weight: impl Fn(&T) -> u64) -> Vec<Vec<T>> {
    let mut batches = Vec::<Vec<T>>::new();
    let mut filled = target;
    for item in items {
        if filled >= target {
            batches.push(Vec::new());
            filled = 0;
        }
        filled += weight(&item).max(target / 1024);
        batches.last_mut().expect("one was just added").push(item);
    }
    batches
}

/// Maps batches on the pool, a few at a time, in order.
pub fn map<T, R, E>(
    batches: Vec<Vec<T>>,
    work: impl Fn(T) -> Result<R, E> + Clone + Send + 'static,
) -> impl Stream<Item = Result<Vec<R>, E>> + Send
where
    T: Send + 'static,
    R: Send + 'static,
    E: Send + 'static,
{
    let start = move |batch: Vec<T>| {
        let work = work.clone();
        run(move || batch.into_iter().map(work).collect())
    };
    stream::iter(batches).map(start).buffered(2 * threads())
}
