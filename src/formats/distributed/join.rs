//! Joins what the ranks hold: pieces into tensors, replicas into one, and the ranks' trees into one tree.

use std::collections::HashMap;
use std::sync::Arc;

use indexmap::IndexMap;

use super::names::Ranked;
use super::{incomplete, mismatched};
use crate::formats::detect::Container;
use crate::formats::error::{ReadError, Result, corrupt, within};
use crate::formats::reading::Reading;
use crate::formats::{Region, UploadedFile, limits};
use crate::records::quoted;
use crate::tensor::{Dtype, Group, Layout, Opaque, Piece, PieceError, Pieces, Shard, Value, View, steps};

/// Ranks that differ in one of these were saved at different times.
const STEP_KEYS: [&str; 6] = ["step", "global_step", "global_steps", "iteration", "epoch", "last_epoch"];

/// A value, with the name of the file that holds it.
pub(super) type Held<'a> = (&'a str, &'a Value);

pub(super) struct Joining<'a, 'r> {
    pub reading: &'a mut Reading<'r>,
    /// The file that holds each storage.
    holders: Vec<&'r str>,
    /// The pieces that tensors were made of, by file.
    taken: IndexMap<&'r str, Vec<View>>,
    /// The bytes that have been read, compared or listed, and the most that may be.
    work: u64,
    limit: u64,
}

impl<'a, 'r> Joining<'a, 'r> {
    pub fn new(reading: &'a mut Reading<'r>) -> Self {
        let limit = limits::expansion(reading.files.iter().map(|file| file.region.len()).sum());
        Self { reading, holders: Vec::new(), taken: IndexMap::new(), work: 0, limit }
    }

    pub fn read_file(&mut self, file: &'r UploadedFile) -> Result<Value> {
        check_filled(file)?;
        self.read(&file.name, &file.region)
    }

    /// Reads one save, which is some or all of the named file.
    pub fn read(&mut self, file: &'r str, save: &Region) -> Result<Value> {
        let mut read = || {
            let root = match Container::detect(save)? {
                container @ (Container::Zip | Container::TorchLegacy | Container::Safetensors) => {
                    container.read(save, self.reading)?
                }
                _ => return Err(corrupt("a rank's shard must be a PyTorch or safetensors file")),
            };
            within(root.tensors(), limits::TENSORS, "the number of tensors").map(|()| root)
        };
        let root = read().map_err(|error| error.in_file(file))?;
        self.holders.resize(self.reading.found.storages.len(), file);
        Ok(root)
    }

    pub fn holder(&self, view: &View) -> &'r str {
        self.holders[view.storage as usize]
    }

    /// One value for what some ranks hold at a dotted path.
    pub fn merge(&mut self, path: &str, held: &[Held]) -> Result<Value> {
        check_steps(path, held)?;
        let (first_file, first) = held[0];
        if held.iter().all(|(_, value)| value.tensors() == 0) {
            return Ok(first.clone());
        }
        if let Some((file, _)) = held.iter().find(|(_, value)| !is_same_kind(first, value)) {
            let what = if path.is_empty() { "the state".into() } else { format!("`{path}`") };
            return Err(mismatched(format!("{what} has one shape or type in `{first_file}`, and another in `{file}`")));
        }
        match first {
            Value::Tensor(_) if held.len() == 1 => Ok(first.clone()),
            Value::Group(group) => self.merge_entries(path, group, held),
            Value::Shard(shard) => self.merge_shards(path, shard, held),
            Value::Tensor(_) => self.merge_copies(path, &Vec::from_iter(held.iter().filter_map(|(_, it)| it.view()))),
            _ => Ok(first.clone()),
        }
    }

    fn merge_entries(&mut self, path: &str, first: &Group, held: &[Held]) -> Result<Value> {
        let mut by_key = IndexMap::<&Arc<str>, Vec<Held>>::new();
        for (file, group) in held {
            group.entries().iter().for_each(|(key, value)| by_key.entry(key).or_default().push((file, value)));
        }
        let mut entries = Vec::new();
        for (key, held) in by_key {
            self.spend((path.len() + key.len() + 64 * held.len()) as u64)?;
            let inner = if path.is_empty() { key.to_string() } else { format!("{path}.{key}") };
            entries.push((key.clone(), self.merge(&inner, &held)?));
        }
        Ok(Group { modules: first.modules.clone(), ..Group::new(first.kind.clone(), entries) }.into())
    }

    fn merge_shards(&mut self, path: &str, whole: &Shard, held: &[Held]) -> Result<Value> {
        let mut by_box = IndexMap::<(&[u64], &[u64]), Vec<&View>>::new();
        for (_, value) in held {
            let Value::Shard(shard) = value else { continue };
            self.spend(64 * shard.pieces.len() as u64)?;
            for Piece { origin, view } in shard.pieces.iter().filter(|piece| piece.view.numel() > 0) {
                by_box.entry((origin, &view.shape)).or_default().push(view);
            }
        }
        let mut pieces = Vec::new();
        for ((origin, shape), replicas) in by_box {
            if let Some(cause) = self.disagreement(path, &replicas)? {
                return if shape == whole.shape { Ok(self.unjoined(path, cause)) } else { Err(mismatched(cause)) };
            }
            pieces.push(Piece { origin: origin.into(), view: replicas[0].clone() });
        }
        let tiled = self.tile(path, whole.dtype, whole.shape.clone(), pieces).map_err(|error| match error {
            ReadError::IncompleteRanks(cause) => incomplete(format!("{cause}{}", next_rank(held))),
            other => other,
        })?;
        Ok(Layout::from(tiled).into())
    }

    fn merge_copies(&mut self, path: &str, copies: &[&View]) -> Result<Value> {
        Ok(match self.disagreement(path, copies)? {
            Some(cause) => self.unjoined(path, cause),
            None => copies[0].clone().into(),
        })
    }

    /// Ranks may each have state of their own, such as a generator's. It is refused only if it is among the weights.
    fn unjoined(&mut self, path: &str, cause: String) -> Value {
        self.reading.found.disagreements.insert(path.into(), cause);
        Value::Opaque(Opaque::Shard)
    }

    /// Says which of some replicas differ, if any do.
    fn disagreement(&mut self, path: &str, replicas: &[&View]) -> Result<Option<String>> {
        let first = replicas[0];
        for other in &replicas[1..] {
            if !self.are_equal(first, other)? {
                let files = quoted([self.holder(first), self.holder(other)]);
                if is_step(path) && first.numel() == 1 {
                    return Err(mismatched(format!(
                        "{files} were saved at different steps: they disagree on `{path}`"
                    )));
                }
                return Ok(Some(format!("the replicas of `{path}` disagree between {files}")));
            }
        }
        Ok(None)
    }

    fn are_equal(&mut self, a: &View, b: &View) -> Result<bool> {
        if (a.dtype, &a.shape) != (b.dtype, &b.shape) {
            return Ok(false);
        }
        self.spend(a.len())?;
        let found = &self.reading.found;
        for elements in steps(a.numel(), a.step().max(b.step())) {
            if found.values(a, elements.clone())? != found.values(b, elements)? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Counts work that shared values and zero strides could otherwise repeat without bound.
    pub fn spend(&mut self, bytes: u64) -> Result<()> {
        self.work = self.work.saturating_add(bytes);
        within(self.work, self.limit, "the size in bytes of the ranks' shards, written out,")
    }

    pub fn tile(&mut self, name: &str, dtype: Dtype, shape: Vec<u64>, pieces: Vec<Piece>) -> Result<Pieces> {
        within(shape.len() as u64, limits::RANK as u64, "a tensor's number of dimensions")?;
        for Piece { view, .. } in &pieces {
            self.taken.entry(self.holder(view)).or_default().push(view.clone());
        }
        Pieces::new(dtype, shape, pieces).map_err(|error| match error {
            PieceError::Gap => incomplete(format!("the pieces of `{name}` leave a gap")),
            _ => mismatched(format!("in `{name}`, {error}")),
        })
    }

    /// Looks for a file that was copied over another rank's. Where shards are of one size, only their values show it.
    pub fn check_twins(self) -> Result<()> {
        let found = &self.reading.found;
        let checksum = |view: &View| Some((found.storages[view.storage as usize].crc32?, view.offset, view.numel()));
        let mut by_checksums = HashMap::new();
        for (&file, views) in &self.taken {
            let checksums: Option<Vec<_>> = views.iter().map(checksum).collect();
            let twin = checksums.and_then(|checksums| by_checksums.insert(checksums, file));
            let Some(twin) = twin.filter(|twin| rank_of(twin) != rank_of(file)) else { continue };
            // Indices, and shards that are all zeros or all ones, may be equal by right.
            for view in views.iter().filter(|view| view.dtype.is_float()) {
                let start = found.values(view, 0..view.numel().min(1024))?;
                let width = view.dtype.size() as usize;
                if start.chunks(width).any(|value| value != &start[..width]) {
                    return Err(mismatched(format!("a rank is repeated: `{twin}` and `{file}` hold the same values")));
                }
            }
        }
        Ok(())
    }
}

fn rank_of(file: &str) -> Option<u64> {
    Ranked::of(file).map(|name| name.rank)
}

pub(super) fn check_filled(file: &UploadedFile) -> Result<()> {
    if file.region.len() > 0 {
        return Ok(());
    }
    let rank = rank_of(&file.name).map(|rank| format!(", of rank {rank},")).unwrap_or_default();
    Err(incomplete(format!("`{}`{rank} is empty", file.name)))
}

/// Where nothing states the number of ranks, a gap is the only sign of a missing last one.
fn next_rank(held: &[Held]) -> String {
    let last = held.iter().filter_map(|(file, _)| Ranked::of(file)).max_by_key(|name| name.rank);
    let hint = last.map(|last| {
        format!(
            ": a rank is repeated, or the ranks after {} are missing, from `{}` on",
            last.rank,
            last.of_rank(last.rank.saturating_add(1))
        )
    });
    hint.unwrap_or_default()
}

fn is_same_kind(a: &Value, b: &Value) -> bool {
    match (a, b) {
        (Value::Shard(a), Value::Shard(b)) => (a.dtype, &a.shape) == (b.dtype, &b.shape),
        _ => std::mem::discriminant(a) == std::mem::discriminant(b),
    }
}

fn is_step(path: &str) -> bool {
    path.rsplit('.').next().is_some_and(|key| STEP_KEYS.contains(&key))
}

fn check_steps(path: &str, held: &[Held]) -> Result<()> {
    let mut steps = held.iter().filter_map(|(file, value)| Some((file, value.int()?))).filter(|_| is_step(path));
    let Some((first_file, first)) = steps.next() else { return Ok(()) };
    match steps.find(|(_, step)| *step != first) {
        Some((file, step)) => Err(mismatched(format!("`{path}` is {first} in `{first_file}`, but {step} in `{file}`"))),
        None => Ok(()),
    }
}
