//! What readers share: the table of storages, the one check of every view, and the facts about the file.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::io;
use std::ops::Range;

use super::error::{ReadError, Result, within};
use super::{Region, Scratch, UploadedFile, limits};
use crate::records::{Warning, split_path};
use crate::tensor::{Dtype, Layout, Mark, Marks, Value, View};

/// A run of bytes that tensors are views on.
#[derive(Debug, Clone)]
pub struct Storage {
    pub name: String,
    pub region: Region,
    /// The type of the first view on it, which guides compression.
    pub dtype: Option<Dtype>,
    /// The CRC-32 that the container states. It is checked in the pass that hashes the data.
    pub crc32: Option<u32>,
    /// The storages that were split off its end, which that checksum covers too.
    pub continued_by: Range<usize>,
}

impl Storage {
    pub fn new(name: String, region: Region) -> Self {
        Self { name, region, dtype: None, crc32: None, continued_by: 0..0 }
    }

    /// Whether a view's values are exactly these bytes.
    pub fn is_filled_by(&self, view: &View) -> bool {
        view.is_plain() && view.len() == self.region.len()
    }
}

/// A file, read.
#[derive(Debug, Default)]
pub struct Checkpoint {
    /// The name of the file, or of the index of its shards.
    pub name: String,
    /// If it joins several models: the name of each, as above.
    pub components: Vec<String>,
    pub format: String,
    pub root: Value,
    pub marks: Marks,
    /// Tensors that the file holds outside the tree, such as a pickled module's plain attributes.
    pub unlisted: Vec<String>,
    /// The entries on which ranks disagree, by dotted path, each with the cause in words.
    pub disagreements: HashMap<String, String>,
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
    /// Whether it is one rank's, and will be joined with the others. Its shards and its lists are then read in full.
    pub is_rank: bool,
    /// The most ranks that any device mesh so far has.
    pub world: u64,
}

impl<'a> Reading<'a> {
    pub fn new(name: &'a str, files: &'a [UploadedFile], scratch: &'a Scratch) -> Self {
        let found = Checkpoint { name: name.into(), ..Checkpoint::default() };
        Self { found, scratch, name, files, is_rank: false, world: 0 }
    }

    pub fn storage(&mut self, name: impl Into<String>, region: Region) -> Result<u32> {
        within(self.found.storages.len() as u64 + 1, limits::TENSORS, "the number of tensors")?;
        self.found.storages.push(Storage::new(name.into(), region));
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
        let needed = view.extent().end;
        let available = storage.region.len();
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
        let mut found = Vec::new();
        let mut missing = Vec::new();
        for name in names.iter().map(|name| sibling(self.name, name)) {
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

    pub fn mark(&mut self, value: &Value, mark: Mark) {
        self.found.marks.extend(value.layout().map(|layout| (layout.clone(), mark)));
    }

    pub fn warn(&mut self, code: &str, message: impl Into<String>) {
        self.found.warnings.push(Warning::new(code, message));
    }

    pub fn finish(&mut self, format: &str, root: Value) -> Result<Value> {
        self.found.format = format.into();
        Ok(root)
    }

    pub fn into_checkpoint(self, root: Value) -> Result<Checkpoint> {
        within(root.tensors(), limits::TENSORS, "the number of tensors")?;
        Ok(Checkpoint { root, ..self.found })
    }
}

/// Some elements of a tensor whose views are on these storages.
pub fn read_values(storages: &[Storage], layout: &Layout, elements: Range<u64>) -> io::Result<Vec<u8>> {
    layout.read(elements, |run| {
        let view = layout.view(run.view);
        view.read(&storages[view.storage as usize].region, run.elements.clone())
    })
}

/// The path of the file that `of` calls `name`.
pub fn sibling(of: &str, name: &str) -> String {
    format!("{}{}", split_path(of).0, name.trim_start_matches("./"))
}

impl Checkpoint {
    pub fn values(&self, view: &View, elements: Range<u64>) -> io::Result<Vec<u8>> {
        view.read(&self.storages[view.storage as usize].region, elements)
    }

    /// The plain value of a tensor that has one element.
    pub fn scalar(&self, layout: &Layout) -> Option<Value> {
        let view = layout.whole()?;
        let storage = &self.storages[view.storage as usize].region;
        (view.numel() == 1).then(|| super::arrays::scalar(view, storage).ok()).flatten()
    }
}
