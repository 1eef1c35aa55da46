//! Turns a pull's [packets](crate::codec::packet) into the file's bytes, with the chunks that are held.

use std::sync::Arc;

use bytes::Bytes;
use futures_util::stream::{self, BoxStream, StreamExt};
use indicatif::ProgressBar;

use super::base::{Held, read};
use super::{Client, Failure};
use crate::codec::packet::{Packet, PacketError};
use crate::cpu;
use crate::formats::Region;
use crate::records::Digest;
use crate::tensor::BLOCK;

const BATCHES_AT_ONCE: usize = 8;
/// The most encoded bytes that wait while a file still seems to be the download.
const MOST_WAITING: u64 = 16 * BLOCK;

pub type Batches<T> = BoxStream<'static, Result<Vec<T>, Failure>>;

impl From<PacketError> for Failure {
    fn from(error: PacketError) -> Self {
        Self::new("damaged", error.to_string())
    }
}

pub fn decoded(packets: Batches<Packet>, held: Arc<Held>) -> Batches<Bytes> {
    let start = move |batch: Result<Vec<Packet>, Failure>| {
        let held = held.clone();
        cpu::run(move || batch?.iter().map(|packet| decode(packet, &held)).collect())
    };
    packets.map(start).buffered(BATCHES_AT_ONCE).boxed()
}

/// A held chunk is read again here, and may have changed since it was hashed.
fn decode(packet: &Packet, held: &Held) -> Result<Bytes, Failure> {
    let chunk = packet.chunk().ok_or(PacketError::Malformed)?;
    let needed = chunk.needs().and_then(|hash| read(held.get(&hash)?).ok());
    let needed = needed.filter(|bytes| chunk.encoded.is_some() || Digest::of(bytes) == chunk.hash);
    chunk.decode(needed.map(Bytes::from).as_ref()).map_err(|error| match chunk.needs() {
        Some(_) => Failure::new("damaged", format!("{error}, or the local file that it builds on has changed")),
        None => error.into(),
    })
}

/// The same packets, unless `file` is already just what they describe.
pub async fn unless_same(
    mut packets: Batches<Packet>,
    mut file: Region,
    client: &Client,
    bar: &ProgressBar,
) -> Result<Option<Batches<Packet>>, Failure> {
    let mut seen = Vec::new();
    let mut waiting = 0;
    while let Some(batch) = client.unless_stalled(bar, async { packets.next().await.transpose() }).await? {
        let is_same = batch.iter().all(|packet| {
            let Some(chunk) = packet.chunk() else { return false };
            let place = file.clone().first(chunk.size);
            file = file.after(chunk.size);
            waiting += chunk.encoded.as_ref().map_or(0, |bytes| bytes.len() as u64);
            waiting <= MOST_WAITING && read(&place).is_ok_and(|bytes| Digest::of(&bytes) == chunk.hash)
        });
        seen.push(Ok(batch));
        if !is_same {
            return Ok(Some(stream::iter(seen).chain(packets).boxed()));
        }
    }
    Ok((file.len() > 0).then(|| stream::iter(seen).boxed()))
}
