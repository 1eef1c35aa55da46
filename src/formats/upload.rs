//! Finds the checkpoint among the files of an upload, and reads it.

use super::detect::Container;
use super::error::{ReadError, Result, within};
use super::reading::Reading;
use super::{Checkpoint, Region, Scratch, Storage, limits, tensorflow};
use crate::tensor::{Digest, Warning};

const USUAL_NAMES: [&str; 3] = ["model.safetensors", "pytorch_model.bin", "adapter_model.safetensors"];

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

pub struct Opened {
    pub checkpoint: Checkpoint,
    /// Where tensors lie in the other files, such as an optimizer's state. It only guides how they are cut.
    pub side_storages: Vec<Storage>,
}

impl Upload {
    pub fn size(&self) -> u64 {
        self.files.iter().map(|file| file.region.len()).sum()
    }

    pub fn open(&self, weights: Option<&str>, scratch: &Scratch) -> Result<Opened> {
        let mut containers = Vec::new();
        for file in &self.files {
            match Container::detect(&file.region) {
                Err(ReadError::Spool(error)) => return Err(error.into()),
                detected => containers.push(detected.ok()),
            }
        }
        let mut checkpoint = match self.named(weights, &containers)? {
            Some(index) => self.read(index, scratch)?,
            None => self.only_checkpoint(&containers, scratch)?,
        };
        let in_place = |index: &usize| {
            matches!(containers[*index], Some(Container::Zip | Container::TorchLegacy | Container::Safetensors))
        };
        let side_files = (0..self.files.len()).filter(|index| !checkpoint.files.contains(index)).filter(in_place);
        let mut side_storages = Vec::new();
        for index in side_files.collect::<Vec<_>>() {
            match self.read(index, scratch) {
                Ok(side) => side_storages.extend(side.storages),
                Err(ReadError::InFile { name, source }) if matches!(*source, ReadError::Truncated(_)) => {
                    let message = format!("the side file `{name}` seems to be cut short; it is stored as it came");
                    checkpoint.warnings.push(Warning::new("side_file_truncated", message));
                }
                Err(_) => {}
            }
        }
        Ok(Opened { side_storages, checkpoint })
    }

    fn names(&self, indices: impl IntoIterator<Item = usize>) -> Vec<String> {
        indices.into_iter().map(|index| self.files[index].name.clone()).collect()
    }

    /// The checkpoint, where names alone settle it.
    fn named(&self, weights: Option<&str>, containers: &[Option<Container>]) -> Result<Option<usize>> {
        let position = |name: &str| self.files.iter().position(|file| file.name == name);
        if let Some(name) = weights {
            let missing = || ReadError::NoSuchFile { name: name.into(), files: self.names(0..self.files.len()) };
            return position(name).or(position(&format!("{name}.index"))).ok_or_else(missing).map(Some);
        }
        let indexes: Vec<usize> =
            (0..containers.len()).filter(|&i| containers[i] == Some(Container::ShardIndex)).collect();
        let usual_index = USUAL_NAMES.iter().find_map(|name| position(&format!("{name}.index.json")));
        Ok(match indexes[..] {
            _ if self.files.len() == 1 => Some(0),
            _ if usual_index.is_some() => usual_index,
            [index] => Some(index),
            [] => USUAL_NAMES.into_iter().find_map(position),
            _ => return Err(ReadError::Ambiguous(self.names(indexes))),
        })
    }

    /// A damaged checkpoint still counts as one, so that a healthy neighbour is never published in its place.
    fn only_checkpoint(&self, containers: &[Option<Container>], scratch: &Scratch) -> Result<Checkpoint> {
        let mut candidates = Vec::new();
        for (index, file) in
            self.files.iter().enumerate().filter(|(_, file)| tensorflow::index_of(&file.name).is_none())
        {
            match self.read(index, scratch) {
                Ok(found) if found.root.tensors() == 0 => {}
                Err(ReadError::InFile { source, .. }) if !is_damaged_checkpoint(&source, containers[index]) => {}
                Err(ReadError::Spool(error)) => return Err(error.into()),
                outcome => {
                    let is_optimizer = outcome.as_ref().is_ok_and(|found| {
                        found.root.get("param_groups").is_some()
                            || matches!(found.root.entries(), [(key, _)] if &**key == "optimizer")
                    });
                    candidates.push((index, is_optimizer || is_training_file(&file.name), outcome));
                }
            }
        }
        if candidates.iter().any(|(_, training, _)| !training) {
            candidates.retain(|(_, training, _)| !training);
        }
        if candidates.len() > 1 {
            return Err(ReadError::Ambiguous(self.names(candidates.iter().map(|(index, ..)| *index))));
        }
        candidates.pop().map(|(.., outcome)| outcome).unwrap_or_else(|| {
            Err(self
                .files
                .iter()
                .find_map(|file| self.lacks_index(file))
                .unwrap_or(ReadError::NoCheckpoint(self.names(0..self.files.len()))))
        })
    }

    fn lacks_index(&self, file: &UploadedFile) -> Option<ReadError> {
        let index = tensorflow::index_of(&file.name)?;
        match self.files.iter().find(|other| other.name == index) {
            Some(index) => Some(corrupt_index(&index.name)),
            None => Some(ReadError::MissingFile { index: file.name.clone(), missing: vec![index] }),
        }
    }

    fn read(&self, index: usize, scratch: &Scratch) -> Result<Checkpoint> {
        let file = &self.files[index];
        let found = Checkpoint { files: [index].into(), ..Checkpoint::default() };
        let mut reading = Reading { found, scratch, name: &file.name, files: &self.files };
        let root = Container::detect(&file.region)
            .map_err(|error| self.lacks_index(file).unwrap_or(error))
            .and_then(|container| container.read(&file.region, &mut reading))
            .map_err(|error| if self.files.len() > 1 { error.in_file(&file.name) } else { error })?;
        within(root.tensors(), limits::TENSORS, "the number of tensors")?;
        Ok(Checkpoint { root, ..reading.found })
    }
}

fn corrupt_index(name: &str) -> ReadError {
    ReadError::Corrupt("it is not a whole TensorFlow index, and may be truncated".into()).in_file(name)
}

fn is_damaged_checkpoint(error: &ReadError, container: Option<Container>) -> bool {
    match error {
        ReadError::LfsPointer => true,
        ReadError::Unsupported(_) => container == Some(Container::Table),
        ReadError::Empty | ReadError::NotACheckpoint(_) | ReadError::Unrecognized => false,
        _ => container.is_some(),
    }
}

/// The names under which training loops save everything but the model.
fn is_training_file(name: &str) -> bool {
    let name = name.rsplit('/').next().unwrap_or(name).to_lowercase();
    ["optimizer", "scheduler", "scaler", "rng_state", "random_states", "training_args"]
        .iter()
        .any(|word| name.starts_with(word))
        || name.ends_with(".pdopt")
}
