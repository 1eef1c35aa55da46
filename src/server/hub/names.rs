//! The names under which libraries look for weights.

use std::collections::BTreeMap;

use serde_json::json;

use crate::manifest::{ADAPTER_CONFIG, CONFIG, Selected};
use crate::records::{Target, split_path};
use crate::registry::{Prepared, Result};

/// What libraries call a model's weights, and what each calls them as safetensors.
const STEMS: [(&str, &str); 8] = [
    ("model", "model"),
    ("pytorch_model", "model"),
    ("tf_model", "model"),
    ("flax_model", "model"),
    ("adapter_model", "adapter_model"),
    ("diffusion_pytorch_model", "diffusion_pytorch_model"),
    ("open_clip_model", "open_clip_model"),
    ("open_clip_pytorch_model", "open_clip_model"),
];
const EXTENSIONS: [&str; 7] = ["safetensors", "bin", "pt", "pth", "ckpt", "h5", "msgpack"];

/// For a file that some library takes for weights or their index: its folder, with any slash, and its stem.
pub(super) fn as_weights(path: &str) -> Option<(&str, &'static str)> {
    let (folder, name) = split_path(path);
    let start = name.split(['.', '-']).next()?;
    let is_index = name.contains(".index.") && name.ends_with(".json");
    let is_weights = is_index || name.rsplit_once('.').is_some_and(|(_, extension)| EXTENSIONS.contains(&extension));
    STEMS.iter().find(|(known, _)| is_weights && *known == start).map(|(_, stem)| (folder, *stem))
}

/// Whether a library may take a file for a model's weights.
pub fn is_weights_name(path: &str) -> bool {
    as_weights(path).is_some()
}

/// Whether a library may ask for a file by this name, unbidden, to load it as the model.
pub(super) fn is_sought(path: &str) -> bool {
    is_weights_name(path) && ![".pt", ".pth", ".ckpt"].iter().any(|extension| path.ends_with(extension))
}

/// Whether a file's name is that of the fp16 variant of some weights.
pub fn is_variant(path: &str) -> bool {
    is_weights_name(path) && split_path(path).1.contains(".fp16")
}

/// The folder and the stem under which a library looks for a checkpoint's weights: beside their configuration.
pub fn place_of_weights<'a, 'b>(
    mut checkpoint: impl Iterator<Item = &'a str>,
    mut sides: impl Iterator<Item = &'b str>,
) -> (&'a str, &'static str) {
    let (folder, stem) = checkpoint.find_map(as_weights).unwrap_or(("", "model"));
    let is_configured = sides.any(|name| matches!(name.strip_prefix(folder), Some(CONFIG | ADAPTER_CONFIG)));
    (if is_configured { folder } else { "" }, stem)
}

/// One file, or shards and their index, named as transformers names them.
pub(super) fn cut(
    selected: Selected,
    stem: &str,
    variant: Option<Target>,
    size: u64,
) -> Result<BTreeMap<String, Prepared>> {
    let variant = variant.map(|variant| format!(".{variant}")).unwrap_or_default();
    let shards = selected.shards(size);
    if shards.len() < 2 {
        return Ok([(format!("{stem}{variant}.safetensors"), Prepared::new(selected)?)].into());
    }
    let (folder, name) = split_path(stem);
    let mut files = BTreeMap::new();
    let mut weight_map = BTreeMap::new();
    let mut total_size = 0;
    let count = shards.len();
    for (number, shard) in (1..).zip(shards) {
        let file = format!("{name}{variant}-{number:05}-of-{count:05}.safetensors");
        for (tensor, index) in &shard.contents.names {
            weight_map.insert(tensor.clone(), file.clone());
            total_size += shard.contents.tensors[*index].len;
        }
        files.insert(format!("{folder}{file}"), Prepared::new(shard)?);
    }
    let index = json!({"metadata": {"total_size": total_size}, "weight_map": weight_map});
    let index = Prepared::of_bytes(format!("{index:#}\n").into(), "json");
    files.insert(format!("{stem}.safetensors.index{variant}.json"), index);
    Ok(files)
}
