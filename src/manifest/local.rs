//! Cuts a client's files where the registry would, so that their chunks have the hashes that it knows.
//!
//! Any cut gives the same bytes back, so nothing here fails: what cannot be read is cut at every [`BLOCK`].

use std::collections::HashMap;

use super::bases::storage_names;
use super::inspect::parse;
use super::{Parsed, Reading};
use crate::codec::packet::WORTH_NAMING;
use crate::formats::{Region, Scratch, Storage, Upload, storages_alone};
use crate::records::Digest;
use crate::tensor::{BLOCK, Dtype, steps};

/// Tensors that have to be inflated do not lie in their file, so it is no use to inflate many.
const SCRATCH_BYTES: u64 = 16 * BLOCK;

#[derive(Clone)]
pub struct LocalChunk {
    pub region: Region,
    pub dtype: Option<Dtype>,
    /// Each is equal for the chunk in the same place of another version: by its tensor's name, and then by its position.
    pub places: Vec<Digest>,
}

/// The chunks of each file, in order.
pub fn cut_local(upload: &Upload, reading: Reading) -> Vec<Vec<LocalChunk>> {
    let scratch = || Scratch::new(&std::env::temp_dir(), SCRATCH_BYTES).ok();
    let parsed = scratch().and_then(|scratch| parse(upload, reading, &scratch).ok());
    let names = parsed.as_ref().map(|parsed| storage_names(parsed.manifest())).unwrap_or_default();
    let mut files = Vec::new();
    for (index, file) in upload.files.iter().enumerate() {
        let storages = match &parsed {
            Some(parsed) => in_file(parsed, index, &names),
            None => {
                let alone = scratch().map(|scratch| storages_alone(&file.region, &scratch)).unwrap_or_default();
                alone.into_iter().map(|storage| (storage, None)).collect()
            }
        };
        files.push(cut_file(&file.name, &file.region, storages));
    }
    files
}

type Named<'a> = (Storage, Option<&'a String>);

fn in_file<'a>(parsed: &Parsed, index: usize, names: &'a HashMap<u32, String>) -> Vec<Named<'a>> {
    let ids = parsed.manifest().files[index].extents.iter().map(|(id, ..)| id);
    ids.filter_map(|id| Some((parsed.storages.get(*id as usize)?.clone(), names.get(id)))).collect()
}

fn cut_file(file_name: &str, file: &Region, mut storages: Vec<Named>) -> Vec<LocalChunk> {
    let blocks = |region: Region| steps(region.len(), BLOCK).map(move |block| region.after(block.start).first(BLOCK));
    let untyped = |region| LocalChunk { region, dtype: None, places: Vec::new() };
    storages.retain(|(storage, _)| storage.region.len() >= WORTH_NAMING);
    storages.sort_by_key(|(storage, _)| storage.region.place());
    let mut chunks = Vec::new();
    let mut position = 0;
    for (ordinal, (Storage { region, dtype, .. }, name)) in storages.into_iter().enumerate() {
        let Some(offset) = region.offset_in(file).filter(|offset| *offset >= position) else { continue };
        chunks.extend(blocks(file.after(position).first(offset - position)).map(untyped));
        position = offset + region.len();
        for (index, region) in blocks(region).enumerate() {
            let by_name = name.map(|name| Digest::of_json(&(name, index, region.len())));
            let by_position = Digest::of_json(&(file_name, ordinal, index, region.len()));
            chunks.push(LocalChunk { region, dtype, places: by_name.into_iter().chain([by_position]).collect() });
        }
    }
    chunks.extend(blocks(file.after(position)).map(untyped));
    chunks
}
