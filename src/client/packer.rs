//! Sends files as [packets](crate::codec::packet), in one request. Window by window, it hashes their chunks, asks which
//! of those the registry lacks, and encodes them; several windows are under way while the one before them is sent.
//!
//! It keeps no notes. The registry keeps what an unfinished push has sent, and then no longer lacks it.

use std::collections::{HashMap, HashSet};
use std::io;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::SystemTime;

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use futures_util::stream::{self, StreamExt, TryStreamExt};
use indicatif::ProgressBar;
use reqwest::header::CONTENT_TYPE;
use reqwest::{Body, Method, RequestBuilder, StatusCode};
use serde::Deserialize;
use serde_json::Value;
use tokio::sync::mpsc;

use super::base::{Base, read};
use super::{Client, Failure};
use crate::codec::packet::{Chunk, PACKETS, Packet, SIZE_HEADER, Tally, WORTH_NAMING};
use crate::cpu::{self, Buffer};
use crate::formats::{Region, Upload, UploadedFile};
use crate::manifest::{LocalChunk, Reading, cut_local};
use crate::records::Digest;
use crate::tensor::{BLOCK, Dtype};

/// Each holds its bytes and their bases, so these two bound the memory of a push.
const WINDOW_BYTES: u64 = 6 * BLOCK;
const MOST_WINDOWS: usize = 8;

pub struct Packer {
    client: Client,
    pub upload: Upload,
    /// For each file, its chunks and when it was last changed.
    chunks: Vec<Vec<LocalChunk>>,
    modified: Vec<SystemTime>,
    bases: HashMap<Digest, Region>,
}

/// What a request carries.
#[derive(Clone, Copy)]
pub enum Contents {
    AllFiles,
    /// Without its name, which the address has.
    File(usize),
}

#[derive(Clone)]
enum Item {
    File(String),
    Chunk { region: Region, dtype: Option<Dtype>, base: Option<Region> },
}

enum Hashed {
    File(String),
    Chunk { hash: Digest, plain: Buffer, dtype: Option<Dtype>, base: Option<(Digest, Buffer)> },
}

#[derive(Deserialize)]
struct Missing {
    missing: HashSet<usize>,
}

/// One try at a request's body.
struct Attempt<'a> {
    packer: &'a Packer,
    contents: Contents,
    /// False once the registry has failed to supply a chunk that it had.
    may_name: bool,
    /// The bytes that did not have to be sent, which grow from one attempt to the next.
    spared: AtomicU64,
}

impl Packer {
    pub async fn new(client: &Client, upload: Upload, base: Vec<UploadedFile>, reading: &Reading) -> Result<Self> {
        let modified = upload.files.iter().map(|file| file.region.modified()).collect::<io::Result<_>>()?;
        let names = Vec::from_iter(upload.files.iter().map(|file| file.name.as_str()));
        let cut = (upload.clone(), reading.clone());
        let cutting = cpu::run_apart(move || cut_local(&cut.0, cut.1));
        let (chunks, base) = tokio::join!(cutting, Base::new(base, &names, reading.clone()));
        Ok(Self { client: client.clone(), upload, chunks, modified, bases: base.by_place() })
    }

    fn indices(&self, contents: Contents) -> std::ops::Range<usize> {
        match contents {
            Contents::AllFiles => 0..self.upload.files.len(),
            Contents::File(index) => index..index + 1,
        }
    }

    fn items(&self, contents: Contents) -> Vec<Item> {
        let mut items = Vec::new();
        for index in self.indices(contents) {
            if let Contents::AllFiles = contents {
                items.push(Item::File(self.upload.files[index].name.clone()));
            }
            for LocalChunk { region, dtype, places } in &self.chunks[index] {
                let base = places.iter().find_map(|place| self.bases.get(place)).cloned();
                items.push(Item::Chunk { region: region.clone(), dtype: *dtype, base });
            }
        }
        items
    }

    /// A file is read once, so one that is saved over meanwhile would go as a mixture.
    fn check_unchanged(&self, contents: Contents) -> Result<()> {
        for index in self.indices(contents) {
            let UploadedFile { name, region, .. } = &self.upload.files[index];
            ensure!(
                region.modified()? == self.modified[index],
                "{name} changed while it was being sent; push it again"
            );
        }
        Ok(())
    }

    /// Makes a request until it gets an answer. That has no time limit, since it comes only when all is stored.
    pub async fn send(
        &self,
        request: impl Fn() -> RequestBuilder,
        contents: Contents,
        bar: &ProgressBar,
    ) -> Result<(StatusCode, Value), Failure> {
        let size: u64 = self.upload.files[self.indices(contents)].iter().map(|file| file.region.len()).sum();
        let mut retries = self.client.retries();
        let mut may_name = true;
        let start = bar.position();
        loop {
            let attempt = Attempt { packer: self, contents, may_name, spared: AtomicU64::new(0) };
            let (sender, mut receiver) = mpsc::channel::<Bytes>(4);
            let body = stream::poll_fn(move |context| receiver.poll_recv(context)).map(io::Result::Ok);
            let request =
                request().header(CONTENT_TYPE, PACKETS).header(SIZE_HEADER, size).body(Body::wrap_stream(body));
            let answer = async {
                let response = self.client.send(request).await?;
                Ok((response.status(), self.client.read(response).await?))
            };
            let sending =
                self.client.unless_stalled(bar, async { attempt.fill(sender, bar).await.map_err(Failure::of) });
            let failure = match tokio::try_join!(sending, answer) {
                Ok(((), answer)) => return Ok(answer),
                Err(failure) => failure,
            };
            may_name &= failure.code != "unknown_chunk";
            retries.wait(failure, attempt.spared.into_inner(), bar).await?;
            bar.set_position(start);
        }
    }
}

impl Attempt<'_> {
    /// A body that is cut short has no end packet, so the registry refuses it.
    async fn fill(&self, body: mpsc::Sender<Bytes>, bar: &ProgressBar) -> Result<()> {
        let Packer { client, .. } = self.packer;
        let windows = cpu::batches(self.packer.items(self.contents), WINDOW_BYTES, Item::len);
        let pack = |window| cpu::spawn(pack(client.clone(), window, self.may_name));
        let mut windows = stream::iter(windows).map(pack).buffered(MOST_WINDOWS.min(cpu::threads() + 3));
        let mut tally = Tally::default();
        while let Some(packets) = windows.try_next().await? {
            packets.iter().for_each(|packet| tally.add(packet));
            let chunks = || packets.iter().filter_map(Packet::chunk);
            self.spared
                .fetch_add(chunks().filter(|chunk| chunk.encoded.is_none()).map(|chunk| chunk.size).sum(), Relaxed);
            let parts = cpu::coalesced(packets.iter().flat_map(Packet::parts).collect());
            let end = bar.position() + chunks().map(|chunk| chunk.size).sum::<u64>();
            for part in parts {
                bar.set_position(end.min(bar.position() + part.len() as u64));
                if !self.put(&body, part).await {
                    return Ok(());
                }
            }
            bar.set_position(end);
        }
        self.packer.check_unchanged(self.contents)?;
        self.put(&body, tally.end().parts().concat().into()).await;
        Ok(())
    }

    /// False if the request has ended, which it then explains.
    async fn put(&self, body: &mpsc::Sender<Bytes>, part: Bytes) -> bool {
        self.packer.client.count(part.len() as u64);
        body.send(part).await.is_ok()
    }
}

async fn pack(client: Client, window: Vec<Item>, may_name: bool) -> Result<Vec<Packet>> {
    let hashed = cpu::run(move || window.into_iter().map(Item::hash).collect::<io::Result<Vec<_>>>()).await;
    let hashed = hashed.context("cannot read the files to push")?;
    let mut known = Vec::from_iter(hashed.iter().filter(|_| may_name).flat_map(Hashed::names).flatten());
    if !known.is_empty() {
        let request = client.request(Method::POST, &client.url(&["chunks", "missing"]));
        let Missing { missing } = client.read(client.send(client.with_hashes(request, &known)).await?).await?;
        known =
            known.into_iter().enumerate().filter(|(index, _)| !missing.contains(index)).map(|(_, hash)| hash).collect();
    }
    let known = HashSet::from_iter(known);
    Ok(cpu::run(move || hashed.into_iter().map(|item| item.encode(&known)).collect::<io::Result<_>>()).await?)
}

impl Item {
    fn len(&self) -> u64 {
        if let Self::Chunk { region, .. } = self { region.len() } else { 0 }
    }

    fn hash(self) -> io::Result<Hashed> {
        let (region, dtype, base) = match self {
            Self::File(name) => return Ok(Hashed::File(name)),
            Self::Chunk { region, dtype, base } => (region, dtype, base),
        };
        let plain = read(&region)?;
        let base = base.and_then(|base| read(&base).ok()).filter(|base| **base != *plain);
        Ok(Hashed::Chunk { hash: Digest::of(&plain), plain, dtype, base: base.map(|base| (Digest::of(&base), base)) })
    }
}

impl Hashed {
    /// The hashes to ask about.
    fn names(&self) -> [Option<Digest>; 2] {
        match self {
            Self::Chunk { hash, plain, base, .. } if plain.len() as u64 >= WORTH_NAMING => {
                [Some(*hash), base.as_ref().map(|(hash, _)| *hash)]
            }
            _ => [None; 2],
        }
    }

    fn encode(self, known: &HashSet<Digest>) -> io::Result<Packet> {
        Ok(match self {
            Self::File(name) => Packet::File(name),
            Self::Chunk { hash, plain, .. } if known.contains(&hash) => {
                Packet::Chunk(Chunk::known(hash, plain.len() as u64))
            }
            Self::Chunk { hash, plain, dtype, base } => {
                let base =
                    base.as_ref().filter(|(hash, _)| known.contains(hash)).map(|(hash, bytes)| (*hash, &**bytes));
                Packet::Chunk(Chunk::encode(hash, &plain, dtype, base)?)
            }
        })
    }
}
