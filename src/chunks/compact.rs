//! Frees the room of dead chunks that live ones hold down: as the bases of their deltas, or by sharing their packs.
//!
//! Both copy live chunks to a new pack, after verifying them, and then point their rows there. What stays dead is under
//! a twentieth as bases and a twelfth in packs, so a version takes at most 1.15 times the room that it would alone.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use bytes::Bytes;
use futures_util::TryStreamExt;
use indexmap::IndexMap;

use super::fetch::Fetched;
use super::lease::retry;
use super::pack::placed;
use super::{ChunkError, ChunkStore, Result, index};
use crate::catalog::{Location, ObjectKey, PackKind, PackUse};
use crate::codec;
use crate::cpu;
use crate::records::{Digest, HolderId};
use crate::tensor::BLOCK;

/// A base that more deltas share than this earns its room.
const MOST_DELTAS: usize = 4;

/// Some chunks, and what depends on them.
struct Family {
    locations: IndexMap<Digest, Location>,
    deltas: HashMap<Digest, Vec<Location>>,
    unreferenced: HashSet<Digest>,
}

/// How to do without a dead base.
#[derive(Debug, PartialEq)]
struct Rebase {
    /// All that are coded against it.
    deltas: Vec<Location>,
    /// Its nearest ancestor that stays anyway.
    onto: Option<Digest>,
    /// Its stored size, with that of the ancestors that go with it.
    freed: u64,
}

impl Family {
    /// Nothing while a delta on it is dead or damaged. It comes up again when that one goes.
    fn rebase(&self, base: Digest) -> Option<Rebase> {
        let deltas = self.deltas.get(&base).filter(|deltas| deltas.len() <= MOST_DELTAS)?;
        let is_live = |delta: &Location| !delta.damaged && !self.unreferenced.contains(&delta.hash);
        if !self.unreferenced.contains(&base) || !deltas.iter().all(is_live) {
            return None;
        }
        let goes_too =
            |hash: &Digest| self.unreferenced.contains(hash) && self.deltas.get(hash).is_some_and(|on| on.len() == 1);
        let mut last = self.locations.get(&base)?;
        let mut freed = last.stored_size;
        while let Some(ancestor) = last.base.filter(goes_too) {
            last = self.locations.get(&ancestor)?;
            freed += last.stored_size;
        }
        Some(Rebase { deltas: deltas.clone(), onto: last.base, freed })
    }
}

impl Rebase {
    /// The deltas encoded anew, if that frees enough.
    fn encode(&self, fetched: &Fetched) -> Option<Vec<(Location, Bytes)>> {
        let base = match self.onto {
            Some(hash) => Some((&fetched.0.get(&hash)?.0, fetched.decode(hash).ok()?)),
            None => None,
        };
        let recode = |delta: &Location| {
            let (_, bytes) = fetched.0.get(&delta.hash).filter(|(found, _)| found == delta)?;
            let plain = fetched.decode(delta.hash).ok()?;
            let encoded = codec::recode(bytes, &plain, base.as_ref().map(|(_, bytes)| &**bytes)).ok()?;
            Some(placed(delta.hash, delta.size, base.as_ref().map(|(location, _)| *location), encoded))
        };
        let copies: Vec<_> = self.deltas.iter().map(recode).collect::<Option<_>>()?;
        let before = self.freed + self.deltas.iter().map(|delta| delta.stored_size).sum::<u64>();
        let after: u64 = copies.iter().map(|(copy, _)| copy.stored_size).sum();
        (before * 20 > after * 21).then_some(copies)
    }
}

impl PackUse {
    fn is_sparse(&self) -> bool {
        (self.bytes + index::size(self.chunks, self.deltas)) * 12 < self.size * 11
    }
}

impl ChunkStore {
    /// Deals with some dead bases. False if there was none, or no room.
    pub(super) async fn rebase(&self, collector: HolderId) -> Result<bool> {
        let mut conn = self.catalog.read().await?;
        let bases = conn.dead_bases().await?;
        if bases.is_empty() {
            return Ok(false);
        }
        let locations = conn.locate(bases.clone()).await?;
        let mut hashes = Vec::from_iter(locations.keys().copied());
        let mut deltas = HashMap::<Digest, Vec<Location>>::new();
        for delta in conn.deltas_on(&hashes).await? {
            hashes.push(delta.hash);
            deltas.entry(delta.base.expect("it was found by its base")).or_default().push(delta);
        }
        let family = Family { locations, deltas, unreferenced: conn.unreferenced(&hashes).await? };
        drop(conn);

        let plans = bases.iter().filter_map(|&base| family.rebase(base));
        for plans in cpu::batches(plans, 8 * BLOCK, |plan| plan.deltas.iter().map(|delta| delta.size).sum()) {
            let hashes: Vec<Digest> = plans.iter().flat_map(|plan| &plan.deltas).map(|delta| delta.hash).collect();
            let fetched = Arc::new(self.fetch(&hashes, &self.locate(hashes.clone()).await?).await?);
            let encode =
                move |plan: Rebase| Ok::<_, ChunkError>(plan.encode(&fetched).map(|copies| (plan.deltas, copies)));
            let batches = cpu::batches(plans, BLOCK, |plan| plan.deltas[0].size);
            let encoded = cpu::map(batches, encode).try_concat().await?.into_iter().flatten();
            let (chunks, copies): (Vec<_>, Vec<_>) =
                encoded.flat_map(|(chunks, copies)| chunks.into_iter().zip(copies)).unzip();
            if !self.relocate(collector, PackKind::Data, &chunks, copies).await? {
                return Ok(false);
            }
        }
        self.catalog.write().await?.forget_dead_bases(bases.len()).await?;
        Ok(true)
    }

    /// Rewrites the packs that have lost enough chunks, which leaves them empty. Says how many there were.
    pub(super) async fn compact(&self, collector: HolderId) -> Result<u64> {
        let mut rewritten = 0;
        let mut after = ObjectKey::default();
        loop {
            let packs = self.catalog.read().await?.unexamined_packs(&after).await?;
            let Some(last) = packs.last() else { return Ok(rewritten) };
            after = last.key.clone();
            let (sparse, full): (Vec<_>, Vec<_>) = packs.iter().partition(|pack| pack.is_sparse());
            let full: Vec<&ObjectKey> = full.into_iter().map(|pack| &pack.key).collect();
            retry(|| async { Ok(self.catalog.write().await?.mark_packs_examined(&full, true).await?) }).await?;
            for pack in sparse.into_iter().filter(|pack| !pack.damaged && !pack.key.is_staged()) {
                rewritten += u64::from(self.rewrite(collector, &pack.key).await?);
            }
        }
    }

    async fn rewrite(&self, collector: HolderId, pack: &ObjectKey) -> Result<bool> {
        let chunks = self.catalog.read().await?.chunks_in(pack).await?;
        let (fetched, damaged) = self.check(&chunks).await?;
        let copy = |chunk: &Location| fetched.0.get(&chunk.hash).filter(|(found, _)| found == chunk).cloned();
        match chunks.iter().map(copy).collect() {
            Some(copies) if damaged.is_empty() => self.relocate(collector, pack.kind(), &chunks, copies).await,
            _ => Ok(false),
        }
    }

    /// False on a full disk, where freeing the rest matters more.
    async fn relocate(
        &self,
        collector: HolderId,
        kind: PackKind,
        chunks: &[Location],
        copies: Vec<(Location, Bytes)>,
    ) -> Result<bool> {
        if copies.is_empty() {
            return Ok(true);
        }
        let pack = match self.put_pack(collector, kind, copies).await {
            Err(ChunkError::Full) => return Ok(false),
            pack => pack?,
        };
        retry(|| async {
            let mut tx = self.catalog.begin().await?;
            if !tx.seal_packs(collector, &[&pack.key]).await? {
                return Err(ChunkError::LeaseLost);
            }
            tx.relocate(chunks, &pack.chunks).await?;
            tx.commit().await?;
            Ok(true)
        })
        .await
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn hash(name: char) -> Digest {
        Digest::of_json(&name)
    }

    /// Each link is a base and its delta. Capitals are referenced, and every chunk has a size of 1.
    fn plan(links: &str, base: char) -> Option<(usize, Option<Digest>, u64)> {
        let links: Vec<Vec<char>> = links.split(' ').map(|link| link.chars().collect()).collect();
        let location = |name: char| Location {
            hash: hash(name),
            size: 1,
            pack: ObjectKey::default(),
            start: 0,
            stored_size: 1,
            base: links.iter().find(|link| link[1] == name).map(|link| hash(link[0])),
            depth: 0,
            damaged: false,
        };
        let names = || links.iter().flatten().copied();
        let mut family = Family {
            locations: names().map(|name| (hash(name), location(name))).collect(),
            deltas: HashMap::new(),
            unreferenced: names().filter(char::is_ascii_lowercase).map(hash).collect(),
        };
        links.iter().for_each(|link| family.deltas.entry(hash(link[0])).or_default().push(location(link[1])));
        family.rebase(hash(base)).map(|plan| (plan.deltas.len(), plan.onto, plan.freed))
    }

    #[test]
    fn a_delta_moves_to_the_nearest_ancestor_that_stays() {
        assert_eq!(plan("ab bc cD", 'c'), Some((1, None, 3)));
        assert_eq!(plan("Ab bc cD cE", 'c'), Some((2, Some(hash('A')), 2)));
        assert_eq!(plan("ab bC aD", 'b'), Some((1, Some(hash('a')), 1)));
    }

    #[test]
    fn a_base_stays_if_it_is_live_or_widely_shared_or_not_yet_the_last() {
        assert_eq!(plan("AB", 'A'), None);
        assert_eq!(plan("aB aC aD aE aF", 'a'), None);
        assert_eq!(plan("ab bC", 'a'), None);
    }
}
