//! The files of a version's repository: its normalized weights as safetensors, and its side files. An uploaded file
//! that a library would load as the model is never among them.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde_json::json;

use crate::manifest::{Casting, Download, ManifestError, Plan, Selected};
use crate::records::{Digest, FileInfo, Target, Version, split_path};
use crate::registry::{Error, ExportError, Planned, Prepared, Result};
use crate::server::api::{Answer, App, Problem};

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

pub struct Entry {
    pub path: String,
    pub size: u64,
    pub etag: Digest,
}

pub struct Layout<'a> {
    app: &'a App,
    version: &'a Version,
    /// The path under which the weights are listed, up to its extension. They also answer to `model`.
    stem: String,
    sides: Vec<&'a FileInfo>,
}

/// For a file that some library takes for weights or their index: its folder, with any slash, and its stem.
fn as_weights(path: &str) -> Option<(&str, &'static str)> {
    let (folder, name) = split_path(path);
    let start = name.split(['.', '-']).next()?;
    let is_index = name.contains(".index.") && name.ends_with(".json");
    let is_weights = is_index || name.rsplit_once('.').is_some_and(|(_, extension)| EXTENSIONS.contains(&extension));
    STEMS.iter().find(|(known, _)| is_weights && *known == start).map(|(_, stem)| (folder, *stem))
}

/// The folder and the stem under which a library looks for a checkpoint's weights: beside their configuration.
pub fn place_of_weights<'a, 'b>(
    mut checkpoint: impl Iterator<Item = &'a str>,
    mut sides: impl Iterator<Item = &'b str>,
) -> (&'a str, &'static str) {
    let (folder, stem) = checkpoint.find_map(as_weights).unwrap_or(("", "model"));
    let is_configured =
        sides.any(|name| matches!(name.strip_prefix(folder), Some("config.json" | "adapter_config.json")));
    (if is_configured { folder } else { "" }, stem)
}

impl<'a> Layout<'a> {
    pub async fn of(app: &'a App, version: &'a Version) -> Result<Self> {
        let source = app.registry.export.manifest(version.ids.source).await?;
        let is_side = |file: &&FileInfo| source.files.iter().any(|kept| kept.side && kept.name == file.name);
        let (mut sides, checkpoint): (Vec<_>, Vec<_>) = version.summary.files.iter().partition(is_side);
        let derived = version.summary.derived.iter().map(|derived| derived.checkpoint.as_str());
        let checkpoint = checkpoint.iter().map(|file| file.name.as_str()).chain(derived);
        let (home, stem) = place_of_weights(checkpoint, sides.iter().map(|file| file.name.as_str()));
        sides.retain(|file| as_weights(&file.name).is_none_or(|(folder, _)| !["", home].contains(&folder)));
        Ok(Self { app, version, stem: format!("{home}{stem}"), sides })
    }

    /// A snapshot fetches all that is listed, so the variant is left out where it can be. Clients ask for a single
    /// file by its name, but take shards from the list.
    pub async fn list(&self) -> Result<Vec<Entry>> {
        let mut entries = self.weight_entries(None).await?;
        if entries.len() > 1 {
            match self.weight_entries(Some(Target::Fp16)).await {
                Ok(variant) if variant.len() > 1 => entries.extend(variant),
                Ok(_)
                | Err(Error::Manifest(ManifestError::Convert(_)) | Error::Export(ExportError::OriginalReleased(_))) => {
                }
                Err(error) => return Err(error),
            }
        }
        let sides = self.sides.iter().map(|file| Entry { path: file.name.clone(), size: file.size, etag: file.sha256 });
        entries.extend(sides);
        entries.sort_by(|a, b| a.path.cmp(&b.path));
        Ok(entries)
    }

    pub async fn file(&self, path: &str) -> Answer<Option<Prepared>> {
        if self.sides.iter().any(|file| file.name == path) {
            return Ok(Some(self.app.registry.export.prepare_file(self.version, path).await?));
        }
        let stem = as_weights(path).map(|(folder, stem)| format!("{folder}{stem}"));
        let Some(stem) = stem.filter(|stem| path.contains(".safetensors") && (*stem == self.stem || stem == "model"))
        else {
            return Ok(None);
        };
        let variant = path[path.rfind('/').unwrap_or(0)..].contains(".fp16").then_some(Target::Fp16);
        match self.weights(&stem, variant).await {
            Err(
                error @ (Error::Manifest(ManifestError::Convert(_)) | Error::Export(ExportError::OriginalReleased(_))),
            ) if variant.is_some() => {
                Err(Problem::new(404, "no_variant", format!("there is no fp16 variant: {error}")))
            }
            files => Ok(files.map(|files| files.value.get(path).map(|file| file.part_of(&files)))?),
        }
    }

    async fn weight_entries(&self, variant: Option<Target>) -> Result<Vec<Entry>> {
        let entry = |(path, file): (&String, &Prepared)| Entry {
            path: path.clone(),
            size: file.plan.len,
            etag: file.plan.etag,
        };
        Ok(self.weights(&self.stem, variant).await?.value.iter().map(entry).collect())
    }

    async fn weights(&self, stem: &str, variant: Option<Target>) -> Result<Arc<Planned<BTreeMap<String, Prepared>>>> {
        let download = Download { casting: Casting { dtype: variant, ..Casting::default() }, ..Download::default() };
        let shard_size = self.app.shard_size;
        let own_stem = stem.to_owned();
        let make = move |selected| cut(selected, &own_stem, variant, shard_size);
        self.app.registry.export.plan(self.version, &download, stem, make).await
    }
}

/// One file, or shards and their index, named as transformers names them.
fn cut(selected: Selected, stem: &str, variant: Option<Target>, size: u64) -> Result<BTreeMap<String, Prepared>> {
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
    let index = Prepared::of_plan(Plan::of_bytes(format!("{index:#}\n").into()), "json");
    files.insert(format!("{stem}.safetensors.index{variant}.json"), index);
    Ok(files)
}
