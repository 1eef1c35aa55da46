//! Huffman coding of exponents and other skewed bytes, laid out by the tree's nodes instead of by symbol.
//!
//! Each fork holds one bit for every byte that reaches it. That is the size of an ordinary Huffman code, and no step
//! depends on the length of the code before it, so many bytes are handled at once.
//!
//! Layout: the tree in preorder, as a tag for each node and the byte of each leaf. Then for each tile of 32 KiB the
//! nodes again in preorder: a fork's bits, from the lowest and padded with zeros to a whole byte, with the child for
//! zeros first; nothing for a leaf; and for the node of rare bytes, those bytes as they are.
//!
//! No lengths are stored: the root gets the whole tile, and a fork's bits say how many bytes each child gets. Every
//! tree that is built has a node of rare bytes, so it codes any input, whatever the sample missed.

use std::cell::RefCell;
use std::io;

use super::invalid;
use super::partition::{STEP, Set, count_ones, merge, partition};

const TILE: usize = 32 << 10;
/// Counts must add up to millions before a Huffman tree can be this deep.
const MAX_DEPTH: usize = 32;

const FORK: u8 = 0;
const LEAF: u8 = 1;
const RARE: u8 = 2;

thread_local! {
    /// A tile, and the two parts of it at each depth.
    static SCRATCH: RefCell<Vec<u8>> = RefCell::new(vec![0; (2 * MAX_DEPTH + 1) * (TILE + STEP)]);
}

enum Node {
    /// With the bytes that lead to its second child.
    Fork(Box<[Node; 2]>, Set),
    Leaf(u8),
    /// Every byte that has no leaf.
    Rare,
}

/// Whether a coded section is one of these. A zstd frame starts with none of the tags.
pub fn detect(coded: &[u8]) -> bool {
    matches!(coded.first(), Some(&(FORK | LEAF | RARE)))
}

/// `counts` may come from a sample of at most a million bytes.
/// More could give a tree deeper than [`MAX_DEPTH`], which the decoder refuses.
pub fn encode(bytes: &[u8], counts: &[u32; 256], out: &mut Vec<u8>) {
    let root = Node::build(counts);
    out.reserve(bytes.len());
    root.write(out);
    SCRATCH.with_borrow_mut(|scratch| bytes.chunks(TILE).for_each(|tile| root.encode(tile, out, scratch)));
}

/// Fills `out`, whose length must be the one that was encoded. `coded` need not be trusted: the limits on depth and on
/// nodes keep the work bounded and within the scratch space.
pub fn decode(mut coded: &[u8], out: &mut [u8]) -> io::Result<()> {
    // 256 leaves and the rare node need 256 forks.
    let root = Node::parse(&mut coded, 0, &mut 513).ok_or_else(invalid)?;
    SCRATCH.with_borrow_mut(|scratch| {
        let (decoded, scratch) = scratch.split_at_mut(TILE + STEP);
        for tile in out.chunks_mut(TILE) {
            root.decode(&mut coded, tile.len(), decoded, scratch).ok_or_else(invalid)?;
            tile.copy_from_slice(&decoded[..tile.len()]);
        }
        Ok(())
    })
}

impl Node {
    fn build(counts: &[u32; 256]) -> Self {
        let union = |a: Set, b: Set| std::array::from_fn(|index| a[index] | b[index]);
        let mut trees = Vec::new();
        let mut rare = Set::default();
        for (byte, &count) in counts.iter().enumerate() {
            let mut own = Set::default();
            own[byte / 8] = 1 << (byte % 8);
            match count {
                0 => rare = union(rare, own),
                _ => trees.push((count, Self::Leaf(byte as u8), own)),
            }
        }
        let mut least = (1, Self::Rare, rare);
        trees.sort_by_key(|(count, ..)| std::cmp::Reverse(*count));
        loop {
            trees.insert(trees.partition_point(|(count, ..)| *count >= least.0), least);
            let (count, zeros, zeros_set) = trees.pop().expect("one was just added");
            let Some((other_count, ones, ones_set)) = trees.pop() else { return zeros };
            least = (count + other_count, Self::Fork(Box::new([zeros, ones]), ones_set), union(zeros_set, ones_set));
        }
    }

    fn write(&self, out: &mut Vec<u8>) {
        match self {
            Self::Fork(children, _) => {
                out.push(FORK);
                children.iter().for_each(|child| child.write(out));
            }
            Self::Leaf(byte) => out.extend([LEAF, *byte]),
            Self::Rare => out.push(RARE),
        }
    }

    /// `nodes` is how many more there may be.
    fn parse(input: &mut &[u8], depth: usize, nodes: &mut u32) -> Option<Self> {
        *nodes = nodes.checked_sub(1)?;
        match *input.split_off_first()? {
            FORK if depth < MAX_DEPTH => {
                let children = [Self::parse(input, depth + 1, nodes)?, Self::parse(input, depth + 1, nodes)?];
                Some(Self::Fork(Box::new(children), Set::default()))
            }
            LEAF => input.split_off_first().copied().map(Self::Leaf),
            RARE => Some(Self::Rare),
            _ => None,
        }
    }

    fn encode(&self, bytes: &[u8], out: &mut Vec<u8>, scratch: &mut [u8]) {
        match self {
            Self::Fork(children, set) if !bytes.is_empty() => {
                let (zeros, scratch) = scratch.split_at_mut(bytes.len() + STEP);
                let (ones, scratch) = scratch.split_at_mut(bytes.len() + STEP);
                let count = partition(bytes, set, out, zeros, ones);
                children[0].encode(&zeros[..bytes.len() - count], out, scratch);
                children[1].encode(&ones[..count], out, scratch);
            }
            Self::Rare => out.extend_from_slice(bytes),
            Self::Fork(..) | Self::Leaf(_) => {}
        }
    }

    /// Fills the first `len` bytes of `out`, which has a step to spare.
    fn decode(&self, input: &mut &[u8], len: usize, out: &mut [u8], scratch: &mut [u8]) -> Option<()> {
        match self {
            _ if len == 0 => {}
            Self::Fork(children, _) => {
                let bits = input.split_off(..len.div_ceil(8))?;
                // A one among the padding would bring what the scratch space held before into the output.
                if u32::from(*bits.last()?) >> (len - 8 * (bits.len() - 1)) != 0 {
                    return None;
                }
                let count = count_ones(bits);
                let zero_count = len - count;
                let (zeros, scratch) = scratch.split_at_mut(zero_count + 2 * STEP);
                let (ones, scratch) = scratch.split_at_mut(count + STEP);
                children[0].decode(input, zero_count, zeros, scratch)?;
                children[1].decode(input, count, ones, scratch)?;
                merge(bits, zeros, ones, out);
            }
            Self::Leaf(byte) => out[..len].fill(*byte),
            Self::Rare => out[..len].copy_from_slice(input.split_off(..len)?),
        }
        Some(())
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use rand::rngs::StdRng;
    use rand::{RngExt, SeedableRng};

    use super::*;
    use crate::testing::seeded;

    #[test]
    fn the_layout_is_as_documented() {
        let tree = [FORK, LEAF, 7, FORK, RARE, LEAF, 9];
        let first = [&[0b1100_0010][..], &[0; TILE / 8 - 1], &[0b101], &[200]].concat();
        let mut out = vec![0; TILE + 3];
        decode(&[&tree[..], &first, &[0b011, 0b10, 201]].concat(), &mut out).unwrap();
        assert_eq!((&out[..9], &out[TILE - 1..]), (&[7, 9, 7, 7, 7, 7, 200, 9, 7][..], &[7, 201, 9, 7][..]));
        assert!(decode(&[&tree[..], &first, &[0b1011, 0b110, 201]].concat(), &mut out).is_err());
    }

    proptest! {
        #![proptest_config(seeded(60))]

        /// The counts are of a prefix, so that they miss some bytes.
        #[test]
        fn any_bytes_come_back_and_damage_never_panics(
            (seed, len, counted, spread) in (any::<u64>(), 1..3 * TILE, 0..12_000usize, 0..8u32),
            damages in prop::collection::vec((any::<prop::sample::Index>(), 1..=255u8), 4),
        ) {
            let mut random = StdRng::seed_from_u64(seed);
            let skewed = |word: u32| ((word.leading_zeros() << spread) + word % (1 << spread)) as u8 ^ seed as u8;
            let bytes: Vec<u8> = (0..len).map(|_| skewed(random.random())).collect();
            let mut counts = [0; 256];
            let mut coded = Vec::new();
            let mut out = vec![0; len];
            bytes.iter().take(counted).for_each(|&byte| counts[usize::from(byte)] += 1);
            encode(&bytes, &counts, &mut coded);
            decode(&coded, &mut out).unwrap();
            prop_assert!(detect(&coded) && out == bytes);
            prop_assert!(decode(&coded[..coded.len() - 1], &mut out).is_err());
            for (reach, (at, flip)) in [20, 200, usize::MAX, usize::MAX].into_iter().zip(damages) {
                let mut damaged = coded.clone();
                damaged[at.index(coded.len().min(reach))] ^= flip;
                decode(&damaged, &mut out).ok();
            }
        }
    }
}
