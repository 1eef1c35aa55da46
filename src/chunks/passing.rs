//! Passes stored chunks on to a receiver as they are, and a run of sparse links as one delta.
//!
//! Nothing is decoded or verified here, since the receiver checks each chunk's hash.

use std::collections::HashMap;

use super::fetch::Fetched;
use super::packing::{Form, Step};
use super::reader::Task;
use super::source::Part;
use super::{ChunkStore, Result, chain};
use crate::catalog::Location;
use crate::codec;
use crate::codec::packet::Chunk;
use crate::cpu;
use crate::records::Digest;
use crate::tensor::Dtype;

/// More than any chain has, so that a damaged catalog cannot lead in a circle.
const MOST_LINKS: usize = 64;

/// Lets a task's chunk go as it is stored, if that is whole and no base is at hand, or if deltas lead to that very base.
pub(super) fn prefer_stored((parts, step): Task<Step>, locate: impl Fn(Digest) -> Option<Location>) -> Task<Step> {
    let Form::Encoded(dtype) = step.form else { return (parts, step) };
    let chunks = Option::<Vec<Digest>>::from_iter(parts.iter().map(Part::whole_chunk));
    let Some(chunks) = chunks.filter(|_| step.output.is_verbatim()) else { return (parts, step) };
    let base = chunks.get(1).copied();
    let before = |link: &Location| locate(link.base.filter(|hash| Some(*hash) != base)?);
    let links = Vec::from_iter(std::iter::successors(locate(chunks[0]), before).take(MOST_LINKS));
    // The manifest has no types for the tensors of a side file, which are most often an optimizer's.
    let dtype = dtype.or((links.len() > 1 || base.is_some()).then_some(Dtype::F32));
    let is_cheap = links.len() == 1 || (base.is_some() && links.iter().all(chain::is_sparse));
    match is_cheap && links.last().is_some_and(|last| last.base == base) && !links[0].damaged {
        true => (Vec::new(), Step { form: Form::Stored(links, dtype), ..step }),
        false => (parts, Step { form: Form::Encoded(dtype), ..step }),
    }
}

impl ChunkStore {
    /// The packets of those steps that are [`Form::Stored`].
    pub(super) async fn stored_packets(&self, tasks: &[Task<Step>]) -> Result<HashMap<Digest, Chunk>> {
        let stored = |(_, step): &Task<Step>| match &step.form {
            Form::Stored(links, dtype) => Some((links.clone(), *dtype)),
            _ => None,
        };
        let (chains, dtypes): (Vec<_>, Vec<_>) = tasks.iter().filter_map(stored).unzip();
        let links: HashMap<Digest, Location> = chains.iter().flatten().map(|link| (link.hash, link.clone())).collect();
        let fetched = self.fetch_at(links.into_values().collect()).await?;
        let work = chains.iter().filter(|links| links.len() > 1).flatten().map(|link| link.size).sum();
        let combine = move || Vec::from_iter(chains.into_iter().map(|links| (as_one(&links, &fetched), links)));
        let mut packets = HashMap::new();
        for ((packet, links), dtype) in cpu::run_batch(work, combine).await.into_iter().zip(dtypes) {
            let packet = match packet {
                Some(packet) => packet,
                None => self.recoded(links[0].hash, dtype, links[links.len() - 1].base).await?,
            };
            packets.insert(packet.hash, packet);
        }
        Ok(packets)
    }

    /// For links that have moved, are damaged, or do not combine after all.
    async fn recoded(&self, hash: Digest, dtype: Option<Dtype>, base: Option<Digest>) -> Result<Chunk> {
        let hashes = Vec::from_iter([hash].into_iter().chain(base));
        let plain = self.get(hashes.clone(), &self.locate(hashes).await?).await?;
        let encode = move || Chunk::encode(hash, &plain[0], dtype, base.zip(plain.get(1).map(|base| &**base)));
        Ok(cpu::run(encode).await?)
    }
}

fn as_one(links: &[Location], fetched: &Fetched) -> Option<Chunk> {
    let whole = |link: &Location| {
        fetched.0.get(&link.hash).map(|(_, bytes)| bytes).filter(|bytes| bytes.len() as u64 == link.stored_size)
    };
    let Location { hash, size, .. } = links[0];
    let encoded = match &links.iter().map(whole).collect::<Option<Vec<_>>>()?[..] {
        [only] => (*only).clone(),
        several => codec::combine(&Vec::from_iter(several.iter().map(|link| &link[..])), size as usize)?,
    };
    Some(Chunk { hash, size, base: links.last()?.base, encoded: Some(encoded) })
}
