//! Turns a push's [packets](crate::codec::packet) back into its files' bytes, which then go the way of any upload.
//!
//! Nothing that a client says is believed. Each chunk is decoded and hashed. One that the token may not read is
//! treated exactly as one that is not there.

use std::collections::{HashMap, HashSet};
use std::pin::Pin;
use std::sync::Arc;

use bytes::{Bytes, BytesMut};
use futures_util::stream::{self, BoxStream, Peekable, Stream, StreamExt, TryStreamExt};

use super::keeper::{Inbox, Keeper};
use crate::catalog::Reach;
use crate::chunks::ChunkError;
use crate::codec::packet::{Packet, PacketError, packets};
use crate::cpu;
use crate::memory::{Share, Use};
use crate::records::{Digest, TokenId};
use crate::registry::{Caller, Error, Ingest, IngestError, Result};

const BATCHES_AT_ONCE: usize = 4;

enum Item {
    File(String),
    /// With its batch's share of memory.
    Bytes(Bytes, Arc<Share>),
}

/// The files of a push, one after another. The last one's bytes end in an error unless all of the push was sound.
pub struct Unpacked(Peekable<BoxStream<'static, Result<Item>>>);

impl Unpacked {
    pub async fn next_file(&mut self) -> Result<Option<String>> {
        match self.0.try_next().await? {
            Some(Item::File(name)) => Ok(Some(name)),
            Some(Item::Bytes(..)) => Err(PacketError::Malformed.into()),
            None => Ok(None),
        }
    }

    /// Those of the current file.
    pub fn bytes(&mut self) -> impl Stream<Item = Result<Bytes>> + Send {
        stream::unfold(&mut self.0, |items| async {
            let item = Pin::new(&mut *items).next_if(|item| !matches!(item, Ok(Item::File(_)))).await?;
            Some((item.and_then(Item::into_bytes), items))
        })
        .fuse()
    }

    /// Those of a push that has one file, and does not name it.
    pub fn into_bytes(self) -> BoxStream<'static, Result<Bytes>> {
        self.0.map(|item| item?.into_bytes()).fuse().boxed()
    }
}

impl Item {
    fn into_bytes(self) -> Result<Bytes> {
        match self {
            Self::Bytes(bytes, _share) => Ok(bytes),
            Self::File(_) => Err(PacketError::Malformed.into()),
        }
    }
}

impl Ingest {
    /// The places in a list of the chunks that a caller has to send.
    pub async fn missing_chunks(&self, hashes: &[Digest], caller: &Caller) -> Result<Vec<usize>> {
        let mut conn = self.catalog.read().await?;
        let reach = caller.models(&mut conn).await?;
        let readable = conn.readable_chunks(hashes, &reach).await?;
        let kept = conn.kept_chunks(caller.id, hashes).await?;
        let is_missing = |hash: &Digest| !readable.contains(hash) && !kept.contains_key(hash);
        Ok((0..hashes.len()).filter(|&index| is_missing(&hashes[index])).collect())
    }

    pub async fn unpack(
        &self,
        body: BoxStream<'static, Result<Bytes>>,
        caller: &Caller,
        keeper: &Keeper,
    ) -> Result<Unpacked> {
        let reach = caller.models(&mut self.catalog.read().await?).await?;
        let unpacker =
            Arc::new(Unpacker { ingest: self.clone(), token: caller.id, reach, inbox: keeper.inbox.clone() });
        // An error waits its turn behind the batches before it, so that those are kept.
        let start = move |batch: Result<Vec<Packet>>| {
            let unpacker = unpacker.clone();
            cpu::spawn(async move { unpacker.decode(batch?).await })
        };
        let batches = packets(body).map(start).buffered(BATCHES_AT_ONCE);
        Ok(Unpacked(batches.map_ok(|items| stream::iter(items).map(Ok)).try_flatten().boxed().peekable()))
    }
}

struct Unpacker {
    ingest: Ingest,
    token: TokenId,
    reach: Reach,
    inbox: Arc<Inbox>,
}

fn needs(batch: &[Packet]) -> Vec<Digest> {
    Vec::from_iter(HashSet::<Digest>::from_iter(batch.iter().filter_map(|packet| packet.chunk()?.needs())))
}

/// A client that is told so sends the chunk itself, which repairs it.
fn unless_damaged(error: ChunkError) -> Error {
    match error {
        ChunkError::Damaged(_) => IngestError::UnknownChunk.into(),
        error => error.into(),
    }
}

impl Unpacker {
    async fn decode(&self, arrived: Vec<Packet>) -> Result<Vec<Item>> {
        let batch = self.with_kept(&arrived).await?;
        let hashes = needs(&batch);
        let mut needed = HashMap::new();
        if !hashes.is_empty() {
            let chunks = self.ingest.chunks.read_chunks(hashes.clone()).await?;
            needed.extend(hashes.into_iter().zip(chunks.try_collect::<Vec<_>>().await.map_err(unless_damaged)?));
        }
        let size = batch.iter().filter_map(Packet::chunk).map(|chunk| chunk.size).sum();
        let share = Arc::new(self.ingest.chunks.memory.charge(Use::Upload, size));
        let inbox = self.inbox.clone();
        let store = self.ingest.chunks.clone();
        let reach = self.reach.clone();
        let decode = move || {
            let mut items = Vec::new();
            for packet in batch {
                match packet {
                    Packet::File(name) => items.push(Item::File(name)),
                    Packet::Chunk(chunk) => {
                        let needed = chunk.needs().and_then(|hash| needed.get(&hash));
                        let plain = store.decode_received(chunk, needed, &reach)?;
                        items.push(Item::Bytes(plain, share.clone()));
                    }
                    Packet::End(_) => {}
                }
            }
            inbox.offer(arrived.iter().filter_map(Packet::chunk));
            Ok(items)
        };
        cpu::run_batch(size, decode).await
    }

    /// The batch, with kept chunks in place of their names. It then needs only chunks that the token may read.
    async fn with_kept(&self, arrived: &[Packet]) -> Result<Vec<Packet>> {
        let mut batch = arrived.to_vec();
        let unreadable = self.unreadable(&batch).await?;
        if unreadable.is_empty() {
            return Ok(batch);
        }
        let kept = self.ingest.catalog.read().await?.kept_chunks(self.token, &unreadable).await?;
        for packet in &mut batch {
            let named = packet.chunk().filter(|chunk| chunk.encoded.is_none());
            let Some(kept) = named.and_then(|chunk| kept.get(&chunk.hash)) else { continue };
            self.inbox.note_used(kept.holder);
            let bytes =
                self.ingest.chunks.read_staged(vec![kept.packet]).await?.try_next().await.map_err(unless_damaged)?;
            *packet = Packet::take(&mut BytesMut::from(bytes.unwrap_or_default()))?;
        }
        if self.unreadable(&batch).await?.is_empty() { Ok(batch) } else { Err(IngestError::UnknownChunk.into()) }
    }

    async fn unreadable(&self, batch: &[Packet]) -> Result<Vec<Digest>> {
        let mut hashes = needs(batch);
        if !hashes.is_empty() {
            let readable = self.ingest.catalog.read().await?.readable_chunks(&hashes, &self.reach).await?;
            hashes.retain(|hash| !readable.contains(hash));
        }
        Ok(hashes)
    }
}
