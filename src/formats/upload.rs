//! The files of an upload, gathered into the saves that they belong to.

use std::collections::{HashMap, HashSet};

use super::detect::Container;
use super::distributed::{self, Set, Writer};
use super::error::{ReadError, Result};
use super::reading::Reading;
use super::shards::{self, Numbered};
use super::{Checkpoint, Region, Scratch, Storage, parts, tensorflow, torch};
use crate::records::{Digest, FileInfo};

/// Only its name can say that a file in an unknown format holds weights.
const WEIGHTS_EXTENSIONS: [&str; 11] = [
    ".bin",
    ".pt",
    ".pth",
    ".ckpt",
    ".safetensors",
    ".pdiparams",
    ".params",
    ".weights",
    ".onnx_data",
    ".onnx.data",
    ".engine",
];

#[derive(Debug, Clone)]
pub struct UploadedFile {
    pub name: String,
    pub region: Region,
    pub sha256: Digest,
}

#[derive(Debug, Clone)]
pub struct Upload {
    pub files: Vec<UploadedFile>,
}

/// What one call to save wrote: a file, a set of shards, the files of all ranks, or a TensorFlow index with its data.
pub struct Save {
    /// Indices of the upload's files. The first is the one to read, and leads to the others.
    pub files: Vec<usize>,
    /// Whether the upload itself names a later save.
    pub is_superseded: bool,
    container: Option<Container>,
    /// Who wrote it, if several ranks did.
    writer: Option<Writer>,
}

impl Save {
    fn new(files: Vec<usize>, container: Option<Container>) -> Self {
        Self { files, is_superseded: false, container, writer: None }
    }

    pub fn is_distributed(&self) -> bool {
        self.writer.is_some()
    }

    pub fn is_shard_index(&self) -> bool {
        self.container == Some(Container::ShardIndex)
    }

    /// Whether it is in a format that is mostly made from a checkpoint, and kept beside that. `read` is what it gave.
    pub fn is_export(&self, read: Option<&Checkpoint>) -> bool {
        self.container == Some(Container::Gguf)
            || read.is_some_and(|checkpoint| checkpoint.format == torch::EXPORT_FORMAT)
    }

    /// Whether its tensors lie in its files as they are, so that those can be cut along them.
    pub fn is_in_place(&self) -> bool {
        use Container::{Safetensors, ShardIndex, TorchLegacy, Zip};
        self.is_distributed() || matches!(self.container, Some(Zip | TorchLegacy | Safetensors | ShardIndex))
    }

    /// Whether a save that gave this error may hold weights that are not read, as an export or an archive does.
    pub fn may_hold_weights(&self, name: &str, error: &ReadError) -> bool {
        match error.cause() {
            ReadError::Foreign(foreign) => foreign.holds_weights,
            ReadError::Unsupported(_) | ReadError::Wrapped(..) | ReadError::Compressed => true,
            ReadError::Unrecognized if WEIGHTS_EXTENSIONS.iter().any(|extension| name.ends_with(extension)) => true,
            _ => self.is_broken_checkpoint(error),
        }
    }

    /// Whether a save that gave this error is a checkpoint nonetheless, and not some other kind of file.
    pub fn is_broken_checkpoint(&self, error: &ReadError) -> bool {
        match error.cause() {
            _ if self.is_distributed() => true,
            ReadError::LfsPointer | ReadError::Part { .. } | ReadError::SeveralSaves => true,
            ReadError::MissingFile { .. } => true,
            ReadError::Unsupported(_) => {
                matches!(self.container, Some(Container::Table | Container::Hdf5 | Container::Gguf))
            }
            ReadError::Empty | ReadError::NotACheckpoint(_) | ReadError::Unrecognized => false,
            ReadError::Foreign(_) | ReadError::Wrapped(..) | ReadError::NothingInside(..) | ReadError::Compressed => {
                false
            }
            _ => self.container.is_some() || self.files.len() > 1,
        }
    }
}

impl UploadedFile {
    pub fn info(&self) -> FileInfo {
        FileInfo { name: self.name.clone(), size: self.region.len(), sha256: self.sha256 }
    }
}

impl Upload {
    pub fn size(&self) -> u64 {
        self.files.iter().map(|file| file.region.len()).sum()
    }

    pub fn file(&self, name: &str) -> Option<&UploadedFile> {
        self.files.iter().find(|file| file.name == name)
    }

    /// Every file is in a save. Only a shard that two indexes list is in more than one. `weights` names the checkpoint,
    /// if the publisher did.
    pub fn saves(&self, weights: Option<&str>) -> Result<Vec<Save>> {
        let positions: HashMap<&str, usize> = self.files.iter().map(|file| file.name.as_str()).zip(0..).collect();
        let mut containers = Vec::new();
        for file in &self.files {
            match Container::detect(&file.region) {
                Err(ReadError::Spool(error)) => return Err(error.into()),
                detected => containers.push(detected.ok()),
            }
        }
        let numbered_set = |index: usize| Numbered::of(&self.files[index].name).map(|shard| shard.set());
        let of_ranks =
            |Set { writer, files, is_superseded }| Save { files, is_superseded, container: None, writer: Some(writer) };
        let mut saves = Vec::from_iter(distributed::sets(&self.files, weights)?.into_iter().map(of_ranks));
        for (index, file) in self.files.iter().enumerate() {
            if containers[index] == Some(Container::ShardIndex) {
                let listed = shards::listed(&file.name, &file.region)?;
                let listed: HashSet<usize> = listed.iter().filter_map(|name| positions.get(&**name).copied()).collect();
                let sets: HashSet<_> = listed.iter().filter_map(|&shard| numbered_set(shard)).collect();
                let belongs = |other: &usize| {
                    listed.contains(other) || numbered_set(*other).is_some_and(|set| sets.contains(&set))
                };
                let files = [index].into_iter().chain((0..self.files.len()).filter(belongs)).collect();
                saves.push(Save::new(files, containers[index]));
            }
        }
        let indexed: HashSet<usize> = saves.iter().flat_map(|save| save.files.iter().copied()).collect();
        let mut first_of_set = HashMap::new();
        let mut by_first = indexmap::IndexMap::<usize, Vec<usize>>::new();
        for index in (0..self.files.len()).filter(|index| !indexed.contains(index)) {
            let first = match (tensorflow::index_of(&self.files[index].name), numbered_set(index)) {
                (Some(name), _) => positions.get(name.as_str()).copied().unwrap_or(index),
                (None, Some(set)) => *first_of_set.entry(set).or_insert(index),
                (None, None) => index,
            };
            by_first.entry(first).or_insert_with(|| vec![first]).extend((first != index).then_some(index));
        }
        saves.extend(by_first.into_iter().map(|(first, files)| Save::new(files, containers[first])));
        Ok(saves)
    }

    pub fn name(&self, save: &Save) -> &str {
        &self.files[save.files[0]].name
    }

    /// Reads a save, unless it is only a part of a model.
    pub fn read(&self, save: &Save, scratch: &Scratch) -> Result<Checkpoint> {
        self.read_after(Vec::new(), save, scratch)
    }

    /// The same, numbering its storages after those of other saves.
    pub fn read_after(&self, storages: Vec<Storage>, save: &Save, scratch: &Scratch) -> Result<Checkpoint> {
        let mut reading = Reading::new(self.name(save), &self.files, scratch);
        reading.found.storages = storages;
        if let Some(writer) = save.writer {
            reading.found.files.extend(&save.files);
            let root = writer.read(&mut reading)?;
            return reading.into_checkpoint(root);
        }
        let named = |error: ReadError| if self.files.len() > 1 { error.in_file(self.name(save)) } else { error };
        self.read_unnamed(save, reading).map_err(named)
    }

    fn read_unnamed(&self, save: &Save, mut reading: Reading) -> Result<Checkpoint> {
        let UploadedFile { name, region, .. } = &self.files[save.files[0]];
        if let Some(index) = tensorflow::index_of(name) {
            return Err(ReadError::MissingFile { index: name.clone(), missing: vec![index] });
        }
        let has_data = save.files.iter().any(|&index| tensorflow::index_of(&self.files[index].name).is_some());
        if has_data && save.container.is_none() {
            return Err(ReadError::Corrupt("it is not a whole TensorFlow index, and may be truncated".into()));
        }
        if save.container.is_some() {
            parts::check_name(name, &self.files)?;
        }
        reading.found.files.insert(save.files[0]);
        let container = Container::detect(region)?;
        let root = match Numbered::of(name).filter(|_| !save.is_shard_index()) {
            Some(shard) if shard.is_one_of_several() => shards::read_numbered(&shard, &mut reading)?,
            _ => container.read(region, &mut reading)?,
        };
        let mut checkpoint = reading.into_checkpoint(root)?;
        parts::check_contents(&mut checkpoint)?;
        Ok(checkpoint)
    }
}
