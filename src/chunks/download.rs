//! Streams a range of a plan, frame by frame.
//!
//! A download owns only the frame that it is sending. What it reads ahead belongs to the cache, which may drop it, so a
//! reader that slows down holds nothing more. Frames are known by their content: whoever needs one first makes it, and
//! the other readers of a rollout share it.

use std::collections::VecDeque;
use std::iter::Peekable;
use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

use bytes::Bytes;
use futures_util::stream::{self, BoxStream, StreamExt, TryStreamExt};
use tokio::sync::{Mutex, OwnedMutexGuard};

use super::frames::{FramePlan, Frames, steps_of};
use super::reader::{BATCH_BYTES, Reader};
use super::{ChunkStore, Receiver, Result};
use crate::codec::packet::ended;
use crate::manifest::Plan;
use crate::memory::{Held, Memory, Share, Use};
use crate::records::Digest;
use crate::tensor::BLOCK;

/// The most that is read ahead: enough to keep the cores busy, or to cover a store's latency too.
const LOCAL_WINDOW: u64 = 24 * BLOCK;
const REMOTE_WINDOW: u64 = 48 * BLOCK;
/// For how many seconds a frame waits for the other readers of its version.
const SHARED_FOR: u64 = 5;

/// Locked while it is being made, and empty after a failure.
type Frame = Mutex<Option<Made>>;

struct Made {
    bytes: Bytes,
    _share: Share,
}

/// A frame that one download has undertaken to make ahead of time.
struct Claim {
    place: OwnedMutexGuard<Option<Made>>,
    share: Share,
}

/// Each download of a version has the same one.
struct Audience;

struct Download {
    memory: Memory,
    reader: Arc<Reader>,
    audience: Arc<Audience>,
    frames: Peekable<Frames>,
    /// Those that have been started, in order.
    ahead: VecDeque<(FramePlan, Held)>,
    /// The bytes to read ahead: about what the last two seconds have taken.
    window: f64,
    widest_window: u64,
    sending: Option<Sending>,
}

/// The frame that is being sent.
struct Sending {
    _frame: Arc<Frame>,
    len: u64,
    asked: Instant,
}

impl ChunkStore {
    /// An error ends the stream before any byte that could be wrong. A frame counts against the budget until the next
    /// is asked for. With a receiver, the frames are packets.
    pub async fn download(
        &self,
        plan: Arc<Plan>,
        range: Range<u64>,
        receiver: Option<Arc<Receiver>>,
    ) -> Result<BoxStream<'static, Result<Bytes>>> {
        self.memory.check(Use::Batch, BLOCK.min(range.end - range.start))?;
        let cache = &self.memory.cache;
        // While the reader lives so does its plan, whose address is therefore no other's.
        let key =
            Digest::of_json(&(Arc::as_ptr(&plan).addr(), &range, receiver.as_ref().map(|receiver| receiver.identity)));
        let tasks = steps_of(&plan, range.clone(), receiver.as_ref());
        let reader = cache.once(key, Reader::of_plan(self, plan.clone(), tasks)).await?;
        let download = Download {
            memory: self.memory.clone(),
            audience: cache.get_or(plan.manifest.chunks().next().unwrap_or(plan.etag), Audience),
            frames: Frames::new(&plan, range, reader.clone(), receiver.clone()).peekable(),
            reader,
            ahead: VecDeque::new(),
            window: 0.0,
            widest_window: if self.bucket.is_remote() { REMOTE_WINDOW } else { LOCAL_WINDOW },
            sending: None,
        };
        let next = |mut download: Download| async { Ok(download.next().await?.map(|bytes| (bytes, download))) };
        // A repair moves the chunk that failed, so the next download must look it up again.
        let cache = cache.clone();
        let frames = stream::try_unfold(download, next).inspect_err(move |_| cache.forget::<Reader>(key)).boxed();
        Ok(if receiver.is_some() { ended(frames).boxed() } else { frames })
    }
}

impl Download {
    async fn next(&mut self) -> Result<Option<Bytes>> {
        let asked = Instant::now();
        if let Some(Sending { len, asked: last_asked, .. }) = self.sending {
            self.sending = None;
            let widened = self.window + 2.0 * len.max(BLOCK / 2) as f64;
            self.window = (widened * (-(asked - last_asked).as_secs_f64()).exp()).min(self.widest_window as f64);
            self.read_ahead();
        }
        let (plan, _held) = match self.ahead.pop_front() {
            Some((plan, held)) => (plan, Some(held)),
            None => match self.frames.next() {
                Some(plan) => (plan, None),
                None => return Ok(None),
            },
        };
        let frame = self.memory.cache.get_or(plan.key, Frame::default());
        let bytes = self.bytes_of(&frame, plan).await?;
        if Arc::strong_count(&self.audience) > 1 {
            self.memory.cache.keep(&frame, SHARED_FOR);
        }
        self.sending = Some(Sending { _frame: frame, len: bytes.len() as u64, asked });
        Ok(Some(bytes))
    }

    async fn bytes_of(&self, frame: &Frame, plan: FramePlan) -> Result<Bytes> {
        let mut made = frame.lock().await;
        if let Some(made) = &*made {
            return Ok(made.bytes.clone());
        }
        let share = self.memory.take(Use::Batch, plan.cost).await;
        let bytes = FramePlan::make(&self.reader, vec![plan]).await?.remove(0);
        Ok(made.insert(Made::new(bytes, share)).bytes.clone())
    }

    /// Starts frames until the window is full, a batch of them in each request to the store.
    fn read_ahead(&mut self) {
        let window = self.window as u64;
        let batch_bytes = (window / 2).clamp(BLOCK, BATCH_BYTES);
        while self.ahead.iter().map(|(plan, _)| plan.weight()).sum::<u64>() + batch_bytes <= window
            && self.start_batch(batch_bytes)
        {}
    }

    /// False if there was no room, or no more frames, for all of it.
    fn start_batch(&mut self, batch_bytes: u64) -> bool {
        let mut plans = Vec::new();
        let mut claims = Vec::new();
        let mut filled = 0;
        while filled < batch_bytes
            && let Some(plan) = self.frames.peek()
        {
            let frame = self.memory.cache.get_or(plan.key, Frame::default());
            if let Some(made) = frame.clone().try_lock_owned().ok().filter(|made| made.is_none()) {
                let Some(share) = self.memory.spare(Use::Batch, plan.cost) else { break };
                plans.push(plan.clone());
                claims.push(Claim { place: made, share });
            }
            filled += plan.weight();
            self.ahead.extend(self.frames.next().map(|plan| (plan, self.memory.cache.hold(frame))));
        }
        if !plans.is_empty() {
            tokio::spawn(make_ahead(self.reader.clone(), plans, claims));
        }
        filled >= batch_bytes
    }
}

/// A failure is left to whoever needs the frame, who tries again.
async fn make_ahead(reader: Arc<Reader>, plans: Vec<FramePlan>, claims: Vec<Claim>) {
    let made = FramePlan::make(&reader, plans).await.unwrap_or_default();
    for (bytes, Claim { mut place, share }) in made.into_iter().zip(claims) {
        *place = Some(Made::new(bytes, share));
    }
}

impl Made {
    fn new(bytes: Bytes, mut share: Share) -> Self {
        share.shrink(FramePlan::footprint(bytes.len() as u64));
        Self { bytes, _share: share }
    }
}
