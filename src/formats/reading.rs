//! What readers share: the table of storages, the one check of every view, and the facts about the file.

use std::collections::{BTreeMap, BTreeSet};

use super::error::{ReadError, Result, within};
use super::{Region, Scratch, UploadedFile, limits};
use crate::tensor::{Dtype, Value, View, Warning};

/// A run of bytes that tensors are views on.
#[derive(Debug, Clone)]
pub struct Storage {
    pub name: String,
    pub region: Region,
    /// The type of the first view on it, which guides compression.
    pub dtype: Option<Dtype>,
    /// The CRC-32 that the container states. It is checked in the pass that hashes the data.
    pub crc32: Option<u32>,
}

impl Storage {
    /// Whether a view's values are exactly these bytes.
    pub fn is_filled_by(&self, view: &View) -> bool {
        view.is_plain() && view.len() == self.region.len()
    }
}

/// A file, read.
#[derive(Debug, Default)]
pub struct Checkpoint {
    pub format: String,
    pub root: Value,
    pub storages: Vec<Storage>,
    /// Where the format itself says that the weights are.
    pub weights_key: Option<String>,
    pub devices: BTreeSet<String>,
    /// Pickle globals outside plain data.
    pub globals: BTreeSet<String>,
    /// A safetensors file's `__metadata__`.
    pub metadata: BTreeMap<String, String>,
    pub warnings: Vec<Warning>,
    /// The uploaded files that were read, by index.
    pub files: BTreeSet<usize>,
}

/// A checkpoint in the making.
pub(super) struct Reading<'a> {
    pub found: Checkpoint,
    pub scratch: &'a Scratch,
    /// The name of the file being read, and all of the upload, for formats that span files.
    pub name: &'a str,
    pub files: &'a [UploadedFile],
}

impl<'a> Reading<'a> {
    pub fn storage(&mut self, name: impl Into<String>, region: Region) -> Result<u32> {
        within(self.found.storages.len() as u64 + 1, limits::TENSORS, "the number of tensors")?;
        self.found.storages.push(Storage { name: name.into(), region, dtype: None, crc32: None });
        Ok(self.found.storages.len() as u32 - 1)
    }

    /// Admits a view, which must lie inside its storage.
    pub fn tensor(&mut self, mut view: View) -> Result<Value> {
        within(view.shape.len() as u64, limits::RANK as u64, "a tensor's number of dimensions")?;
        let longest = view.shape.iter().copied().max().unwrap_or(0);
        within(longest, i64::MAX as u64, "the length of a tensor's dimension")?;
        if view.numel() == 0 {
            view.offset = 0;
        }
        let storage = &mut self.found.storages[view.storage as usize];
        let (needed, available) = (view.extent().end, storage.region.len());
        if needed > available {
            return Err(ReadError::StorageTooShort { storage: storage.name.clone(), needed, available });
        }
        storage.dtype.get_or_insert(view.dtype);
        Ok(view.into())
    }

    /// A tensor that fills a storage of its own. The view's storage index is set here.
    pub fn array(&mut self, name: &str, region: Region, view: View) -> Result<Value> {
        if view.len() < region.len() {
            return Err(ReadError::Corrupt(format!(
                "`{name}` has {} bytes for a shape of {}",
                region.len(),
                view.len()
            )));
        }
        let storage = self.storage(name, region)?;
        self.tensor(View { storage, ..view })
    }

    /// Files that the one being read names, relative to its own folder.
    pub fn siblings(&mut self, names: &[String]) -> Result<Vec<&'a UploadedFile>> {
        let folder = self.name.rsplit_once('/').map_or(String::new(), |(folder, _)| format!("{folder}/"));
        let (mut found, mut missing) = (Vec::new(), Vec::new());
        for name in names.iter().map(|name| format!("{folder}{}", name.trim_start_matches("./"))) {
            match self.files.iter().position(|file| file.name == name) {
                Some(index) => {
                    self.found.files.insert(index);
                    found.push(&self.files[index]);
                }
                None => missing.push(name),
            }
        }
        if missing.is_empty() { Ok(found) } else { Err(ReadError::MissingFile { index: self.name.into(), missing }) }
    }

    pub fn finish(&mut self, format: &str, root: Value) -> Result<Value> {
        self.found.format = format.into();
        Ok(root)
    }
}

impl Checkpoint {
    /// The plain value of a tensor that has one element.
    pub fn scalar(&self, view: &View) -> Option<Value> {
        let storage = &self.storages[view.storage as usize].region;
        (view.numel() == 1).then(|| super::arrays::scalar(view, storage).ok()).flatten()
    }
}
