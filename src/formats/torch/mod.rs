//! Reads what `torch.save` and `torch.jit.save` write: the zip format and the legacy stream before it.

mod export;
mod legacy;
mod modules;
mod sharded;
mod tensors;
mod walk;

use std::collections::HashMap;

pub(super) use export::{FORMAT as EXPORT_FORMAT, read_export};
pub(super) use legacy::{is_legacy, read_legacy};
pub(super) use walk::{ZipWalk, holds_shards, saved_name};

use super::error::{ReadError, Result, corrupt};
use super::pickle::{Converter, Pickle};
use super::reading::Reading;
use super::zip::Archive;
use crate::tensor::Value;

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

/// Whether an entry is one of those that PyTorch writes for a checkpoint's own values or code.
pub(super) fn is_record(name: &str, folder: &str) -> bool {
    let records = ["data", "constants", "code", "bytecode", "traced_inputs", "callstack_debug_map"];
    let Some(name) = name.strip_prefix(folder) else { return false };
    let record = name.split_once('/').map(|(record, _)| record).or(name.strip_suffix(".pkl"));
    record.is_some_and(|record| records.contains(&record))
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
    }
    let pickle = Pickle::parse(&record("data.pkl")?.ok_or_else(|| corrupt("it has no `data.pkl`"))?)?;
    let root = Converter::new(&pickle, reading, file).root()?;
    if archive.entries().any(|entry| entry.name.starts_with(&format!("{folder}constants/"))) {
        // Freezing removes `training` with the other attributes, unless it is asked to preserve that.
        let attributes = pickle.call(pickle.root).map(|module| pickle.attributes(module)).unwrap_or_default();
        if root.tensors() == 0 || pickle.lookup(&attributes, "training").is_none() {
            return Err(ReadError::Part {
                what: "frozen TorchScript, whose weights are nameless constants of its code".into(),
                remedy: "publish the module as it was before freezing or tracing, and send this file beside it to keep it",
            });
        }
        let message = "tensors that TorchScript folded into its code as constants are not among the weights; they remain in the original";
        reading.warn("script_constants", message);
    }
    reading.finish(if is_script { "torchscript" } else { "torch-zip" }, root)
}
