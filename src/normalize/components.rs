//! A model that is saved as several, each in its own folder: a diffusers pipeline, or sentence-transformers' modules.
//! They are read as one checkpoint, in which each name starts with its component's folder.

use serde_json::Value as Json;

use crate::formats::{Checkpoint, ReadError, Save, Scratch, Upload, limits, python_json};
use crate::records::component_prefix;
use crate::tensor::Value;

pub const PIPELINE_INDEX: &str = "model_index.json";
pub const MODULE_INDEX: &str = "modules.json";

/// The folders in which the upload's index puts a component, each with any slash.
pub(super) fn listed_folders(upload: &Upload) -> Result<Vec<String>, ReadError> {
    let read = |name: &str| -> Result<Option<Json>, ReadError> {
        let Some(file) = upload.file(name) else { return Ok(None) };
        Ok(python_json(&file.region.head(limits::STRUCTURE_BYTES / 4)?))
    };
    let mut folders = Vec::new();
    if let Some(Json::Object(pipeline)) = read(PIPELINE_INDEX)? {
        folders.extend(pipeline.iter().filter(|(_, class)| class.is_array()).map(|(name, _)| format!("{name}/")));
    } else if let Some(Json::Array(modules)) = read(MODULE_INDEX)? {
        let paths = modules.iter().filter_map(|module| module["path"].as_str());
        folders.extend(paths.map(|path| if path.is_empty() { String::new() } else { format!("{path}/") }));
    }
    folders.sort();
    folders.dedup();
    Ok(folders)
}

pub(super) fn join(upload: &Upload, saves: &[&Save], scratch: &Scratch) -> Result<Checkpoint, ReadError> {
    let mut joined = Checkpoint::default();
    let mut entries = Vec::new();
    for save in saves {
        let component = upload.read_after(std::mem::take(&mut joined.storages), save, scratch)?;
        match component_prefix(&component.name).strip_suffix('.') {
            Some(key) => entries.push((key.into(), super::as_group(component.root))),
            None => entries.extend(super::as_group(component.root).entries().iter().cloned()),
        }
        if joined.components.is_empty() {
            joined.name = component.name.clone();
            joined.format = component.format;
        }
        joined.components.push(component.name);
        joined.storages = component.storages;
        joined.marks.extend(component.marks);
        joined.unlisted.extend(component.unlisted);
        joined.devices.extend(component.devices);
        joined.globals.extend(component.globals);
        joined.metadata.extend(component.metadata);
        joined.warnings.extend(component.warnings);
        joined.files.extend(component.files);
    }
    Ok(Checkpoint { root: Value::mapping(entries), ..joined })
}
