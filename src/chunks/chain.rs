//! Bounds a chain of deltas by what it costs to read, so that sparse ones can form long chains and dense ones cannot.

use super::fetch::Locations;
use crate::catalog::Location;
use crate::records::Digest;

/// A chain takes another link while it costs no more than this many dense deltas.
const LIMIT: f64 = 3.0;
/// What any link costs, for its row and its request to the store.
const LOOKUP: f64 = 1.0 / 12.0;
/// A sparse delta costs in proportion to its size, and as much as a dense one at this share of its chunk's.
const DENSE_SHARE: f64 = 1.0 / 16.0;

fn cost(delta: &Location) -> f64 {
    (LOOKUP + delta.stored_size as f64 / delta.size as f64 / DENSE_SHARE).min(1.0)
}

/// A delta's codec is not in its row, but a dense one is seldom this small.
pub(super) fn is_sparse(delta: &Location) -> bool {
    cost(delta) < 1.0
}

/// The base for a chunk whose predecessor is `wanted`. After a full chain of sparse deltas, that is the chain's first
/// chunk, which still differs little. After one of dense deltas there is none.
pub(super) fn affordable_base(wanted: Digest, locations: &Locations) -> Option<Digest> {
    let links = std::iter::successors(locations.get(&wanted), |link| locations.get(&link.base?));
    let chain = Vec::from_iter(links.take(locations.len()));
    let (first, deltas) = chain.split_last()?;
    if deltas.iter().copied().map(cost).sum::<f64>() <= LIMIT {
        return Some(wanted);
    }
    deltas.iter().copied().any(is_sparse).then_some(first.hash)
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;
    use crate::catalog::ObjectKey;

    /// The place in the chain of the next chunk's base, after some deltas of one size.
    fn base_after(deltas: i64, stored_size: u64) -> Option<i64> {
        let hash = |depth: i64| Digest::of_json(&depth);
        let link = |depth| Location {
            hash: hash(depth),
            size: 1 << 20,
            pack: ObjectKey::default(),
            start: 0,
            stored_size,
            base: (depth > 0).then(|| hash(depth - 1)),
            depth,
            damaged: false,
        };
        let locations: Locations = Arc::new((0..=deltas).map(|depth| (hash(depth), link(depth))).collect());
        affordable_base(hash(deltas), &locations).map(|base| locations[&base].depth)
    }

    #[test]
    fn dense_chains_end_after_four_links_and_sparse_ones_start_again_from_their_first_chunk() {
        assert_eq!([0, 3, 4].map(|deltas| base_after(deltas, 400_000)), [Some(0), Some(3), None]);
        assert_eq!([4, 26, 27].map(|deltas| base_after(deltas, 2000)), [Some(4), Some(26), Some(0)]);
    }
}
