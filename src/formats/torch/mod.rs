//! Reads what `torch.save` and `torch.jit.save` write: the zip format and the legacy stream before it.

mod legacy;
mod modules;
mod tensors;
mod walk;

use std::collections::HashMap;

pub(super) use legacy::{is_legacy, read_legacy};
pub(super) use walk::ZipWalk;

use super::error::{Result, corrupt};
use super::pickle::{Converter, Pickle};
use super::reading::Reading;
use super::zip::Archive;
use crate::tensor::{Value, Warning};

/// Where a pickle's tensors find their storages.
#[derive(Default)]
pub(super) struct TorchFile<'a> {
    /// Storages by key. Those of an archive are added as they are first used.
    storages: HashMap<String, u32>,
    /// The archive, and the folder in it that holds storages.
    archive: Option<(&'a Archive, String)>,
    big_endian: bool,
    /// For each TorchScript class, the attributes that are parameters or buffers.
    script_state: HashMap<String, Vec<String>>,
}

/// The folder of a PyTorch archive, with its slash. It may have any name.
pub(super) fn folder(archive: &Archive) -> Option<String> {
    let folders = archive.entries().filter_map(|entry| entry.name.strip_suffix("data.pkl"));
    folders
        .filter(|folder| folder.is_empty() || folder.ends_with('/'))
        .min_by_key(|folder| folder.len())
        .map(String::from)
}

pub(super) fn read_zip(archive: &Archive, folder: &str, reading: &mut Reading) -> Result<Value> {
    let scratch = reading.scratch;
    let record = |name: &str| archive.get(&format!("{folder}{name}")).map(|entry| entry.contents(scratch)).transpose();
    let big_endian = match record("byteorder")?.map(|order| order.head(16)).transpose()?.as_deref() {
        None | Some(b"little") => false,
        Some(b"big") => true,
        Some(_) => return Err(corrupt("its `byteorder` record is neither `little` nor `big`")),
    };
    let mut file = TorchFile { archive: Some((archive, format!("{folder}data/"))), big_endian, ..TorchFile::default() };
    let is_script = record("constants.pkl")?.is_some();
    if is_script {
        file.script_state = modules::script_state(archive, folder, scratch)?;
        if archive.entries().any(|entry| entry.name.starts_with(&format!("{folder}constants/"))) {
            let message =
                "tensors that TorchScript folded into its code are not among the weights; they remain in the original";
            reading.found.warnings.push(Warning::new("script_constants", message));
        }
    }
    let pickle = Pickle::parse(&record("data.pkl")?.ok_or_else(|| corrupt("it has no `data.pkl`"))?)?;
    let root = Converter::new(&pickle, reading, file).root()?;
    reading.finish(if is_script { "torchscript" } else { "torch-zip" }, root)
}
