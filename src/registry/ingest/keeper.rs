//! Keeps what a push has sent, so that its token's next push need not send that again.
//!
//! Most pushes soon succeed, so packets first wait in the spool. They are staged once the push has failed or has run
//! for a while. It is only a cache: what cannot be kept is dropped, and never slows or fails a push.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use parking_lot::Mutex;
use tokio::sync::{mpsc, watch};
use tokio::task::JoinHandle;

use crate::catalog::KeptChunk;
use crate::chunks::{Stager, ensure_room};
use crate::codec::packet::{Chunk, WORTH_NAMING};
use crate::cpu;
use crate::formats::{Region, Scratch};
use crate::records::{Digest, HolderId, Time, TokenId};
use crate::registry::{Ingest, Result};
use crate::tensor::BLOCK;

/// About the most of a push that a server's crash makes its client send again.
const START_AFTER: Duration = Duration::from_secs(10);
/// How many batches of packets may wait. Most have one.
const MOST_WAITING: usize = 2048;
const STAGED_AT_ONCE: usize = 16;
/// The spool is freed in files of this size.
const FILE_BYTES: u64 = 64 * BLOCK;

/// Packets in the spool, each with its chunk's hash.
type Batch = Vec<(Digest, Region)>;

#[derive(Clone, Copy, PartialEq)]
enum Push {
    Running,
    Failed,
    Succeeded,
}

pub struct Keeper {
    pub(super) inbox: Arc<Inbox>,
    push: watch::Sender<Push>,
    staging: JoinHandle<()>,
}

/// The keeper's side that the decoding of packets has.
pub(super) struct Inbox {
    ingest: Ingest,
    /// Nothing, if nothing is to be kept.
    waiting: Option<mpsc::Sender<Batch>>,
    file: Mutex<Option<Scratch>>,
    /// Of the kept chunks that this push has made or used, which are not needed once it succeeds.
    holders: Mutex<HashSet<HolderId>>,
}

impl Keeper {
    /// Chunks are kept for `expiry`. Without one, none is.
    pub fn new(ingest: &Ingest, token: TokenId, expiry: Option<Duration>) -> Self {
        let (sender, waiting) = mpsc::channel(MOST_WAITING);
        let (push, watched) = watch::channel(Push::Running);
        let inbox = Arc::new(Inbox {
            ingest: ingest.clone(),
            waiting: expiry.map(|_| sender),
            file: Mutex::default(),
            holders: Mutex::default(),
        });
        let shared = inbox.clone();
        let staging = tokio::spawn(async move {
            if let Err(error) = shared.stage_all(waiting, watched, token, expiry.unwrap_or_default()).await {
                tracing::warn!(%error, "the chunks of a push could not be kept");
            }
        });
        Self { inbox, push, staging }
    }

    /// Waits until all is kept or, after a success, freed. What is not freed expires.
    pub async fn finish(self, has_succeeded: bool) {
        self.push.send_replace(if has_succeeded { Push::Succeeded } else { Push::Failed });
        self.staging.await.ok();
        let Inbox { ingest, waiting, holders, .. } = &*self.inbox;
        let holders = std::mem::take(&mut *holders.lock());
        if !has_succeeded || waiting.is_none() {
            return;
        }
        for holder in holders {
            if async { ingest.catalog.write().await?.expire_kept_chunks(holder).await }.await.is_ok() {
                ingest.chunks.discard([holder]).await;
            }
        }
    }
}

impl Inbox {
    pub fn note_used(&self, holder: HolderId) {
        self.holders.lock().insert(holder);
    }

    /// Takes chunks that have been decoded and found right. It blocks while it writes them.
    pub fn offer<'a>(&self, chunks: impl Iterator<Item = &'a Chunk>) {
        let Some(Ok(slot)) = self.waiting.as_ref().map(mpsc::Sender::try_reserve) else { return };
        let worth_it = chunks.filter(|chunk| chunk.encoded.is_some() && chunk.size >= WORTH_NAMING);
        let batch: Batch = worth_it.filter_map(|chunk| Some((chunk.hash, self.spool(chunk)?))).collect();
        if !batch.is_empty() {
            slot.send(batch);
        }
    }

    fn spool(&self, chunk: &Chunk) -> Option<Region> {
        let [head, encoded] = chunk.parts();
        let region = self.reserve((head.len() + encoded.len()) as u64)?;
        region.write_at(0, &head).and_then(|()| region.write_at(head.len() as u64, &encoded)).ok()?;
        Some(region)
    }

    fn reserve(&self, len: u64) -> Option<Region> {
        let mut file = self.file.lock();
        if let Some(Ok(region)) = file.as_ref().map(|file| file.reserve(len)) {
            return Some(region);
        }
        ensure_room(&self.ingest.spool, FILE_BYTES).ok()?;
        file.insert(Scratch::new(&self.ingest.spool, FILE_BYTES).ok()?).reserve(len).ok()
    }

    async fn stage_all(
        &self,
        mut waiting: mpsc::Receiver<Batch>,
        mut push: watch::Receiver<Push>,
        token: TokenId,
        expiry: Duration,
    ) -> Result<()> {
        tokio::time::timeout(START_AFTER, push.changed()).await.ok();
        let mut holder = None;
        loop {
            let mut batches = Vec::new();
            tokio::select! {
                biased;
                _ = waiting.recv_many(&mut batches, STAGED_AT_ONCE) => {}
                _ = push.wait_for(|push| *push != Push::Running) => {}
            }
            if batches.is_empty() || *push.borrow() == Push::Succeeded {
                // Freeing large files takes a while.
                tokio::task::spawn_blocking(move || drop((waiting, batches)));
                return Ok(());
            }
            let holder = match holder {
                Some(holder) => holder,
                None => *holder.insert(self.ingest.catalog.write().await?.new_holder(Time::now() + expiry).await?),
            };
            self.note_used(holder);
            let kept = self.stage(batches, holder).await?;
            self.ingest.catalog.write().await?.keep_chunks(token, &kept, Time::now() + expiry).await?;
        }
    }

    async fn stage(&self, batches: Vec<Batch>, holder: HolderId) -> Result<Vec<KeptChunk>> {
        let mut stager = Stager::new(&self.ingest.chunks, holder);
        let mut kept = Vec::new();
        for batch in batches {
            let (hashes, regions): (Vec<_>, Vec<_>) = batch.into_iter().unzip();
            let read = move || regions.iter().map(|packet| packet.head(u64::MAX).map(Bytes::from)).collect();
            let packets: std::io::Result<_> = cpu::run(read).await;
            let staged = stager.add_parts(packets?).await?;
            kept.extend(hashes.into_iter().zip(staged).map(|(hash, packet)| KeptChunk {
                hash,
                holder,
                packet: packet.hash,
            }));
        }
        stager.seal().await?;
        Ok(kept)
    }
}
