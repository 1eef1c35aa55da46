//! Local files of an earlier version, which supply a transfer's chunks and the bases of its deltas.
//!
//! They are known only by the hashes of their bytes, so a stale, damaged or unrelated one just supplies less.

use std::collections::HashMap;
use std::path::Path;

use futures_util::TryStreamExt;

use super::{files, progress};
use crate::codec::packet::{MOST_HASHES, WORTH_NAMING};
use crate::cpu::{self, Buffer};
use crate::formats::{Region, Upload, UploadedFile};
use crate::manifest::{LocalChunk, Reading, cut_local};
use crate::records::Digest;
use crate::tensor::{BLOCK, ReadAt};

/// Where the chunks that a pull has lie, by their hashes.
pub type Held = HashMap<Digest, Region>;

/// Its files' chunks, by the files' names.
#[derive(Default)]
pub struct Base(HashMap<String, Vec<LocalChunk>>);

pub fn read(region: &Region) -> std::io::Result<Buffer> {
    let mut bytes = Buffer::dirty(region.len() as usize);
    region.read_at(0, &mut bytes).map(|()| bytes)
}

/// The files of a `--base`. A transfer goes ahead without one that cannot be read, as at a run's first step.
pub fn list(path: &Path) -> Option<Vec<UploadedFile>> {
    let warn = |error: &anyhow::Error| {
        progress::note(&format!("warning: going on without --base {}: {error:#}", path.display()))
    };
    files::list(&[path.into()]).inspect_err(warn).map(|upload| upload.files).ok()
}

impl Base {
    /// `names` are those of the files that are moved. A lone base stands for a lone file, whatever its name.
    pub async fn new(mut files: Vec<UploadedFile>, names: &[&str], reading: Reading) -> Self {
        match (&mut files[..], names) {
            ([], _) => return Self::default(),
            ([base], [name]) => base.name = name.to_string(),
            _ => {}
        }
        let upload = Upload { files };
        let names = Vec::from_iter(upload.files.iter().map(|file| file.name.clone()));
        Self(names.into_iter().zip(cpu::run_apart(move || cut_local(&upload, reading)).await).collect())
    }

    /// Its chunks by their [places](LocalChunk::places).
    pub fn by_place(self) -> HashMap<Digest, Region> {
        let placed = |LocalChunk { region, places, .. }| places.into_iter().map(move |place| (place, region.clone()));
        self.0.into_values().flatten().flat_map(placed).collect()
    }

    /// Takes out the file of some name, or without one every file, and hashes its chunks.
    pub async fn take(&mut self, name: Option<&str>) -> Held {
        let chunks = match name {
            Some(name) => self.0.remove(name).unwrap_or_default(),
            None => self.0.drain().flat_map(|(_, chunks)| chunks).collect(),
        };
        let regions = chunks.into_iter().map(|chunk| chunk.region).filter(|region| region.len() >= WORTH_NAMING);
        let batches = cpu::batches(regions.take(MOST_HASHES), 4 * BLOCK, Region::len);
        let hash = |region: Region| read(&region).map(|bytes| (Digest::of(&bytes), region));
        cpu::map(batches, hash).try_concat().await.unwrap_or_default().into_iter().collect()
    }
}
