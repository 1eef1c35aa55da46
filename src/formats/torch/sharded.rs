//! PyTorch's distributed tensors, read as what one rank holds of a whole.

use std::ops::Range;
use std::sync::Arc;

use crate::formats::error::{ReadError, Result, corrupt};
use crate::formats::limits;
use crate::formats::pickle::{Converter, Item, Pickle};
use crate::tensor::{Opaque, Piece, Shard, Value};

const SAVE_AS_DCP: &str = "save it with `torch.distributed.checkpoint.save`, or save the full state dict";

/// How one axis of a device mesh divides a dimension of a tensor.
struct Division {
    dimension: usize,
    /// The length of the axis, and this rank's place on it.
    ranks: u64,
    place: u64,
    /// Into how many runs later axes had already cut the dimension.
    split_factor: u64,
}

pub(super) fn is_shard(class: &str) -> bool {
    matches!(short_name(class), "DTensor" | "ShardedTensor" | "FlatParameter" | "LocalShardsWrapper")
}

fn short_name(class: &str) -> &str {
    class.rsplit('.').next().unwrap_or(class)
}

fn unsupported(layout: &str) -> ReadError {
    ReadError::Part { what: format!("one rank's shard of {layout}, which is not joined"), remedy: SAVE_AS_DCP }
}

fn invalid() -> ReadError {
    corrupt("a distributed tensor does not say which part of the whole it is")
}

impl Division {
    /// As `torch.chunk` does it: the last runs are short or empty.
    fn of(&self, range: &Range<u64>) -> Range<u64> {
        let run = (range.end - range.start).div_ceil(self.ranks);
        let start = |place: u64| range.start.saturating_add(run.saturating_mul(place)).min(range.end);
        start(self.place)..start(self.place + 1)
    }
}

/// The box that a rank holds. Axes divide it from the first on, except that a strided one waits for those that had
/// cut the dimension before it.
fn held_box(shape: &[u64], mut divisions: Vec<Division>) -> Result<Vec<Range<u64>>> {
    let mut held: Vec<Range<u64>> = shape.iter().map(|&size| 0..size).collect();
    let mut runs = vec![1u64; shape.len()];
    divisions.sort_by_key(|division| division.split_factor);
    for division in divisions {
        let range = held.get_mut(division.dimension).ok_or_else(invalid)?;
        let runs = &mut runs[division.dimension];
        if division.split_factor > 1 && division.split_factor != *runs {
            return Err(unsupported("a `_StridedShard` whose shards interleave"));
        }
        *range = division.of(range);
        *runs = runs.saturating_mul(division.ranks);
    }
    Ok(held)
}

impl Pickle {
    /// The length of a mesh's axis, which may be nested.
    fn axis_length(&self, item: Item, budget: &mut usize) -> Option<u64> {
        *budget = budget.checked_sub(1)?;
        let Some(parts) = self.list(item) else { return item.size() };
        parts.iter().try_fold(1u64, |product, &part| product.checked_mul(self.axis_length(part, budget)?))
    }
}

impl Converter<'_, '_> {
    /// `arguments` are those of the tensor's wrapper, which describe the whole.
    pub(super) fn shard(&mut self, class: &str, arguments: Item, state: Item) -> Result<Value> {
        let pickle = self.pickle;
        if !self.reading.is_rank {
            return Ok(Value::Opaque(Opaque::Shard));
        }
        let Some(&[_, dtype, shape, ..]) = pickle.list(arguments) else { return Ok(Value::Opaque(Opaque::Shard)) };
        let (dtype, shape) = pickle.dtype(dtype).zip(pickle.sizes(shape)).ok_or_else(invalid)?;
        let pieces = match short_name(class) {
            "DTensor" => vec![self.local_piece(class, &shape, state)?],
            "ShardedTensor" => self.listed_pieces(state)?,
            _ => return Ok(Value::Opaque(Opaque::Shard)),
        };
        Ok(Value::Shard(Arc::new(Shard { dtype, shape, pieces })))
    }

    /// A `DTensor` stores no offsets: they follow from its placements.
    fn local_piece(&mut self, class: &str, shape: &[u64], state: Item) -> Result<Piece> {
        let pickle = self.pickle;
        let attributes = pickle.state_attributes(state);
        self.spend(attributes.len())?;
        let (local, spec) =
            pickle.lookup(&attributes, "_local_tensor").zip(pickle.lookup(&attributes, "_spec")).ok_or_else(invalid)?;
        let divisions = self.divisions(spec)?;
        let is_cut_twice =
            |division: &Division| divisions.iter().filter(|it| it.dimension == division.dimension).count() > 1;
        if class.starts_with("torch.distributed._tensor.") && divisions.iter().any(is_cut_twice) {
            return Err(unsupported(
                "a `DTensor` from before PyTorch 2.5, whose placements mislabel FSDP over tensor parallelism",
            ));
        }
        let held = held_box(shape, divisions)?;
        let sizes: Vec<u64> = held.iter().map(|range| range.end - range.start).collect();
        self.piece(local, held.iter().map(|range| range.start).collect(), &sizes)
    }

    fn divisions(&mut self, spec: Item) -> Result<Vec<Division>> {
        let pickle = self.pickle;
        let mesh = self.field(spec, "mesh")?.ok_or_else(invalid)?;
        let placements = self.field(spec, "placements")?.and_then(|list| pickle.list(list)).ok_or_else(invalid)?;
        let places = self.field(mesh, "_coordinate_on_dim")?.and_then(|list| pickle.sizes(list));
        let (places, lengths) = places.zip(self.mesh_shape(mesh)?).ok_or_else(invalid)?;
        if placements.len() != places.len() || lengths.len() != places.len() {
            return Err(invalid());
        }
        // A mesh that was sliced from a larger one lists all of that one's ranks.
        let all_ranks = self.field(mesh, "_flatten_rank_map")?.and_then(|list| pickle.list(list)).unwrap_or_default();
        let own_ranks = lengths.iter().copied().fold(1, u64::saturating_mul);
        self.reading.world = self.reading.world.max(own_ranks).max(all_ranks.len() as u64);
        let mut divisions = Vec::new();
        for (&placement, (place, ranks)) in placements.iter().zip(places.into_iter().zip(lengths)) {
            let class = short_name(pickle.call(placement).map(|call| pickle.callee(call).0).ok_or_else(invalid)?);
            let split_factor = match class {
                "Replicate" => continue,
                "Shard" => Some(1),
                "_StridedShard" => self.field(placement, "split_factor")?.and_then(Item::size),
                _ => return Err(unsupported(&format!("a `DTensor` with the placement `{class}`"))),
            };
            let dimension = self.field(placement, "dim")?.and_then(Item::size).filter(|_| place < ranks);
            let (dimension, split_factor) = dimension.zip(split_factor).ok_or_else(invalid)?;
            divisions.push(Division { dimension: dimension as usize, ranks, place, split_factor });
        }
        Ok(divisions)
    }

    /// Before PyTorch 2.10, it is the shape of a tensor of ranks.
    fn mesh_shape(&mut self, mesh: Item) -> Result<Option<Vec<u64>>> {
        let pickle = self.pickle;
        if let Some(ranks) = self.field(mesh, "mesh")? {
            return Ok(self.value(ranks)?.view().map(|view| view.shape.clone()));
        }
        let Some(layout) = self.field(mesh, "_layout")? else { return Ok(None) };
        let Some(shape) = self.field(layout, "shape")? else { return Ok(None) };
        let mut budget = limits::RANK;
        let nested = || pickle.list(shape)?.iter().map(|&axis| pickle.axis_length(axis, &mut budget)).collect();
        Ok(pickle.sizes(shape).or_else(nested))
    }

    /// A `ShardedTensor` lists this rank's pieces, each with its place.
    fn listed_pieces(&mut self, state: Item) -> Result<Vec<Piece>> {
        let pickle = self.pickle;
        let listed = pickle.list(state).and_then(|state| pickle.list(*state.first()?)).ok_or_else(invalid)?;
        let piece = |&local: &Item| {
            let (tensor, place) =
                self.field(local, "tensor")?.zip(self.field(local, "metadata")?).ok_or_else(invalid)?;
            let mut sizes = |name| self.field(place, name)?.and_then(|list| pickle.sizes(list)).ok_or_else(invalid);
            let origin = sizes("shard_offsets")?;
            let sizes = sizes("shard_sizes")?;
            self.piece(tensor, origin, &sizes)
        };
        listed.iter().map(piece).collect()
    }

    fn piece(&mut self, tensor: Item, origin: Vec<u64>, sizes: &[u64]) -> Result<Piece> {
        let tensor = self.value(tensor)?;
        let view = tensor.view().ok_or_else(|| unsupported("a tensor whose local values are not dense"))?;
        // An empty piece may have any empty shape.
        if view.shape != sizes && !(view.numel() == 0 && sizes.contains(&0)) {
            return Err(unsupported(&format!("the shape {:?} where its placement gives {sizes:?}", view.shape)));
        }
        Ok(Piece { origin, view: view.clone() })
    }

    fn field(&mut self, object: Item, name: &str) -> Result<Option<Item>> {
        let attributes = self.pickle.call(object).map(|call| self.pickle.attributes(call)).unwrap_or_default();
        self.spend(1 + attributes.len() / 16)?;
        Ok(self.pickle.lookup(&attributes, name))
    }
}
