//! What `HuggingFaceStorageWriter` saves from each rank: safetensors whose metadata says where each piece starts.
//! Nothing states a tensor's whole shape, or the number of ranks.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::sync::Arc;

use indexmap::IndexMap;
use serde::Deserialize;

use super::join::Joining;
use super::names::{Ranked, check_missing};
use super::{incomplete, mismatched};
use crate::formats::error::{ReadError, Result, corrupt};
use crate::formats::parts::SHARDING_INFO;
use crate::formats::shards::Numbered;
use crate::formats::{UploadedFile, limits};
use crate::records::quoted;
use crate::tensor::{Layout, Piece, Value};

#[derive(Deserialize)]
struct Place {
    saved_offsets: Vec<u64>,
}

pub(super) fn read<'r>(files: &[&'r UploadedFile], joining: &mut Joining<'_, 'r>) -> Result<Value> {
    let last = check_ranks(files)?;
    check_numbers(files, last)?;
    let mut tensors = IndexMap::<String, Vec<Piece>>::new();
    for file in files {
        for (name, piece) in pieces(file, joining)? {
            tensors.entry(name).or_default().push(piece);
        }
    }
    let mut entries = Vec::new();
    for (name, pieces) in tensors {
        let mut shape = vec![0; pieces[0].origin.len()];
        for Piece { origin, view } in &pieces {
            for (size, (start, len)) in shape.iter_mut().zip(origin.iter().zip(&view.shape)) {
                *size = start.saturating_add(*len).max(*size);
            }
        }
        let tiled = joining.tile(&name, pieces[0].view.dtype, shape, pieces).map_err(|error| match error {
            ReadError::IncompleteRanks(cause) => {
                incomplete(format!("{cause}, so a file is missing, perhaps that of rank {}", last + 1))
            }
            ReadError::MismatchedRanks(cause) => {
                mismatched(format!("{cause}, so a rank is repeated or is of another save"))
            }
            other => other,
        })?;
        entries.push((name, Layout::from(tiled).into()));
    }
    joining.reading.found.metadata.retain(|key, _| !key.starts_with("DCP_"));
    let message = format!(
        "these files state neither the number of ranks nor the whole shapes. They were joined as ranks 0 to {last}; if more ranks saved, the tensors are cut short"
    );
    joining.reading.warn("ranks_unverified", message);
    Ok(Value::mapping(entries))
}

/// The last rank.
fn check_ranks(files: &[&UploadedFile]) -> Result<u64> {
    let ranks: BTreeSet<u64> = files.iter().filter_map(|file| Some(Ranked::of(&file.name)?.rank)).collect();
    let first_absent = (0..).find(|rank| !ranks.contains(rank)).unwrap_or_default();
    if ranks.last() > Some(&first_absent) || ranks.is_empty() {
        let start = format!("shard-{:05}-", first_absent + 1);
        return Err(incomplete(format!(
            "what was saved by rank {first_absent} is missing: no name starts with `{start}`"
        )));
    } else if first_absent == 1 {
        return Err(ReadError::Part {
            what: format!("the shard of rank 0 alone, {}", quoted(files.iter().map(|file| &file.name))),
            remedy: "send the files of rank 1 and the others with it. If one process saved everything in one file, rename that `model.safetensors`",
        });
    }
    Ok(first_absent - 1)
}

/// A large model is also divided among numbered files. Only the stages of a pipeline write different ones.
fn check_numbers(files: &[&UploadedFile], last: u64) -> Result<()> {
    let count = files.iter().filter_map(|file| Some(Numbered::of(&file.name)?.count)).max().unwrap_or(0);
    let numbers: BTreeSet<u64> = files.iter().filter_map(|file| Numbered::of(&file.name)?.number()).collect();
    if let Some(number) = (1..=count).find(|number| !numbers.contains(number)) {
        return Err(incomplete(format!("no rank's `model-{number:05}-of-{count:05}` is there")));
    }
    let first_ranks = Vec::from_iter(files.iter().filter_map(|file| Ranked::of(&file.name)).filter(|it| it.rank == 0));
    if first_ranks.len() as u64 != count {
        return Ok(());
    }
    let present: HashSet<&str> = files.iter().map(|file| file.name.as_str()).collect();
    let expected = (1..=last).flat_map(|rank| first_ranks.iter().map(move |name| name.of_rank(rank)));
    check_missing(expected.filter(|name| !present.contains(name.as_str())).take(limits::FILES).collect())
}

fn pieces<'r>(file: &'r UploadedFile, joining: &mut Joining<'_, 'r>) -> Result<Vec<(String, Piece)>> {
    let root = joining.read_file(file)?;
    let info = joining.reading.found.metadata.remove(SHARDING_INFO).unwrap_or_default();
    let mut places: HashMap<String, Place> = serde_json::from_str(&info).unwrap_or_default();
    let piece = |(name, value): &(Arc<str>, Value)| {
        let (place, view) = places.remove(&**name).zip(value.view()).ok_or_else(|| {
            corrupt(format!("its `{SHARDING_INFO}` does not say where the piece of `{name}` starts"))
                .in_file(&file.name)
        })?;
        Ok((name.to_string(), Piece { origin: place.saved_offsets, view: view.clone() }))
    };
    root.entries().iter().map(piece).collect()
}
