//! A folder of `torch.distributed.checkpoint`: data files of many small saves, and metadata that lists them.

mod metadata;
mod nest;

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use super::join::{Joining, check_filled};
use super::names::{self, MEGATRON_COMMON};
use super::{incomplete, mismatched};
use crate::formats::detect::Container;
use crate::formats::error::{ReadError, Result};
use crate::formats::pickle::Pickle;
use crate::formats::{UploadedFile, sibling};
use crate::records::{quoted, split_path};
use crate::tensor::{Opaque, Piece, Shard, Value};
use metadata::{Chunk, Contents, Key, Metadata, Stored};
use nest::{Nest, OBJECTS};

const RENAME: &str = "PyTorch cannot join shards in this form. If one process saved everything in this one file, rename it `model.safetensors`; otherwise save the model again with the default `serialization_format`";

/// The folder's files, by their own names.
type Folder<'r> = HashMap<&'r str, &'r UploadedFile>;

/// The name of the format, and the state dict.
pub(super) fn read<'r>(files: &[&'r UploadedFile], joining: &mut Joining<'_, 'r>) -> Result<(&'static str, Value)> {
    let folder: Folder = files.iter().map(|&file| (split_path(&file.name).1, file)).collect();
    let data = Vec::from_iter(files.iter().copied().filter(|file| file.name.ends_with(".distcp")));
    if data.iter().any(|file| matches!(Container::detect(&file.region), Ok(Container::Safetensors))) {
        let what = "a shard of `torch.distributed.checkpoint` with safetensors in its `.distcp` files".into();
        return Err(ReadError::Part { what, remedy: RENAME });
    }
    let mut described = Vec::new();
    for file in metadata_files(files)? {
        check_filled(file)?;
        let pickle = Pickle::parse(&file.region).map_err(|error| error.in_file(&file.name))?;
        pickle.note_globals(&mut joining.reading.found.globals);
        described.push((file.name.as_str(), Metadata::parse(&pickle).map_err(|error| error.in_file(&file.name))?));
    }
    check_data_files(&described, &data, &folder)?;
    let common = folder.get(MEGATRON_COMMON).map(|file| joining.read_file(file)).transpose()?;
    let mut trees = Vec::new();
    for (name, metadata) in described {
        trees.push((name, tree(metadata, common.as_ref(), &folder, joining)?));
    }
    let root = joining.merge("", &Vec::from_iter(trees.iter().map(|(name, tree)| (*name, tree))))?;
    Ok((if common.is_some() { "megatron-dist" } else { "dcp" }, root))
}

/// The one `.metadata`, or each rank's own.
fn metadata_files<'r>(files: &[&'r UploadedFile]) -> Result<Vec<&'r UploadedFile>> {
    let all = files.iter().copied().filter(|file| names::is_dcp_metadata(split_path(&file.name).1));
    let (shared, own): (Vec<_>, Vec<_>) = all.partition(|file| split_path(&file.name).1 == ".metadata");
    match (&shared[..], &own[..]) {
        ([], []) => Err(incomplete(format!(
            "`{}` is missing, which is written last. It is a hidden file, so a shell's `*` passes over it",
            sibling(&files[0].name, ".metadata")
        ))),
        (_, []) => Ok(shared),
        ([], _) => {
            // A rank that wrote data wrote metadata too.
            let last = files.iter().filter_map(|file| Some(names::Ranked::of(&file.name)?.rank)).max();
            names::by_rank(&own, last.map(|last| last.saturating_add(1)))
        }
        ([shared, ..], [own, ..]) => {
            Err(mismatched(format!("`{}` and `{}` are of different saves", shared.name, own.name)))
        }
    }
}

/// The data files are those that the metadata lists, with the lengths that it gives them. A rank that had nothing to
/// write may leave an empty one.
fn check_data_files(described: &[(&str, Metadata)], data: &[&UploadedFile], folder: &Folder) -> Result<()> {
    let listed = || {
        described.iter().flat_map(|(by, metadata)| metadata.file_lens.iter().map(move |(name, len)| (*by, name, *len)))
    };
    let missing = listed().filter(|(_, name, _)| !folder.contains_key(name.as_str()));
    names::check_missing(missing.map(|(by, name, _)| sibling(by, name)).collect())?;
    for (by, name, len) in listed() {
        let file = folder[name.as_str()];
        check_filled(file)?;
        if file.region.len() != len {
            let fault = if file.region.len() < len { "truncated, repeated" } else { "repeated" };
            let cause = format!(
                "`{}` has {} bytes where `{by}` lists {len}, so it is {fault} or of another save",
                file.name,
                file.region.len()
            );
            return Err(mismatched(cause));
        }
    }
    let names: HashSet<&str> = listed().map(|(_, name, _)| name.as_str()).collect();
    let is_foreign = |file: &&&UploadedFile| file.region.len() > 0 && !names.contains(split_path(&file.name).1);
    let foreign = quoted(data.iter().filter(is_foreign).map(|file| &file.name));
    if foreign.is_empty() {
        Ok(())
    } else {
        Err(mismatched(format!("the metadata does not list {foreign}, which another save must have left")))
    }
}

/// What one metadata file describes. `common` is what Megatron saves beside it, unsharded.
fn tree<'r>(
    metadata: Metadata,
    common: Option<&Value>,
    folder: &Folder<'r>,
    joining: &mut Joining<'_, 'r>,
) -> Result<Value> {
    let has_paths = metadata.entries.iter().any(|entry| entry.path.is_some());
    let mut nest = Nest::default();
    for entry in metadata.entries {
        let value = match entry.contents {
            Contents::Object(stored) => load(&stored, folder, joining)?,
            Contents::Tensor { dtype: None, .. } => Value::Opaque(Opaque::Custom),
            Contents::Tensor { dtype: Some(dtype), shape, chunks } => {
                let pieces = chunks.into_iter().map(|chunk| piece(&entry.name, chunk, folder, joining));
                match pieces.collect::<Result<Option<_>>>()? {
                    Some(pieces) => Value::Shard(Arc::new(Shard { dtype, shape, pieces })),
                    None => Value::Opaque(Opaque::Custom),
                }
            }
        };
        match entry.path {
            Some(path) => nest.insert(path, value),
            None => nest.insert_named(&entry.name, value),
        }
    }
    for (key, value) in common.map(Value::entries).unwrap_or_default() {
        let is_set_apart = value.tensors() > 0 || nest.has(key);
        let path = [OBJECTS, key].map(|key| Key::Name(key.into()));
        nest.insert(path[usize::from(!is_set_apart)..].into(), value.clone());
    }
    nest.finish(Some(OBJECTS).filter(|_| !has_paths))
}

/// Nothing, if the chunk is not a dense tensor.
fn piece<'r>(name: &str, chunk: Chunk, folder: &Folder<'r>, joining: &mut Joining<'_, 'r>) -> Result<Option<Piece>> {
    let Chunk { origin, shape, stored } = chunk;
    match load(&stored, folder, joining)? {
        Value::Opaque(_) => Ok(None),
        value => match value.view().filter(|view| view.shape == shape) {
            Some(view) => Ok(Some(Piece { origin, view: view.clone() })),
            None => Err(mismatched(format!(
                "`{}` does not hold the piece of `{name}` that the metadata lists, so it is repeated or of another save",
                folder[stored.file.as_str()].name
            ))),
        },
    }
}

fn load<'r>(stored: &Stored, folder: &Folder<'r>, joining: &mut Joining<'_, 'r>) -> Result<Value> {
    let file = folder[stored.file.as_str()];
    joining.spend(stored.len)?;
    let bytes = file.region.slice(stored.offset, stored.len, &file.name)?;
    let save = match &stored.transforms[..] {
        [] => bytes,
        [only] if only == "stream.zstd/1" => {
            let decoder = zstd::Decoder::new(bytes.reader())?;
            joining.reading.scratch.keep(decoder, "a zstd stream").map_err(|error| error.in_file(&file.name))?
        }
        others => {
            let what = format!("a shard that was passed through {}, which is not read", quoted(others));
            return Err(ReadError::Part { what, remedy: "save it with no extension, or with `ZStandard` alone" });
        }
    };
    joining.read(&file.name, &save)
}
