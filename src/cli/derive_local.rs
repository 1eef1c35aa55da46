//! A derivation from local files: a worker's plan and kernels, so the result has the bytes of a registry's download.

use std::collections::HashMap;
use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use bytes::Bytes;
use bytesize::ByteSize;
use futures_util::{StreamExt, TryStreamExt};
use serde_json::json;

use super::offline::{keep, temporary_beside};
use super::{describe, output};
use crate::client::{Failure, files, progress};
use crate::convert::{Backend, ConvertError};
use crate::cpu;
use crate::formats::write::{Format, Segment};
use crate::formats::{Storage, Upload, read_values};
use crate::manifest::{
    Batches, Converter, Download, Inspection, Manifest, ManifestError, NewBlock, Origin, Parsed, ReadValues, Reading,
    Scope, Selected, Span,
};
use crate::records::{Operation, Recipe, Report, Target, TaskInfo, Warning};
use crate::registry::Error;
use crate::server::place_of_weights;
use crate::tensor::BLOCK;

/// So much of the sources is converted at a time, which bounds how much of an adapter is in memory.
const TASK_SIZE: u64 = 256 << 20;

pub struct LocalDerivation {
    pub operation: Operation,
    pub sources: Vec<PathBuf>,
    /// A merge's, if it was given.
    pub base: Option<PathBuf>,
    pub output: PathBuf,
    pub dtype: Option<Target>,
    pub key: Option<String>,
}

/// The sources, read and checked.
#[derive(Default)]
struct Sources {
    origins: Vec<Origin>,
    uploads: Vec<Upload>,
    storages: Vec<Arc<[Storage]>>,
    warnings: Vec<Warning>,
}

impl Sources {
    async fn insert(&mut self, index: usize, path: &Path, key: Option<String>) -> Result<()> {
        let _bar = progress::waiting("reading");
        let upload = files::list(&[path.into()])?;
        let parsed = Parsed::of(upload.clone(), Reading { key, ..Reading::default() }, std::env::temp_dir()).await?;
        self.storages.insert(index, parsed.storages.clone());
        let Inspection { manifest, summary, .. } = parsed.scan(Scope::Weights).await?;
        if !summary.components.is_empty() {
            let detail = format!("{} has several components; give the folder of one", path.display());
            bail!(Error::from(ConvertError::refused("several_components", detail)));
        }
        let manifest = Arc::new(manifest);
        let checkpoint =
            manifest.files.iter().find(|file| !file.side).map(|file| file.name.clone()).unwrap_or_default();
        let mut origin = Origin::new(path.display().to_string(), manifest.clone(), checkpoint, &manifest.files);
        for file in origin.config_files().map_err(Error::from)? {
            let text = upload.file(&file.name).expect("it was listed").region.head(u64::MAX)?;
            origin.add_config(file.name, text).map_err(Error::from)?;
        }
        self.origins.insert(index, origin);
        self.uploads.insert(index, upload);
        self.warnings.extend(summary.warnings);
        Ok(())
    }
}

impl ReadValues for Sources {
    type Error = Error;

    async fn read<T: Send + Sync + 'static, R: Send + 'static>(
        &self,
        steps: Vec<(Vec<Span>, T)>,
        work: impl Fn(T, Vec<Bytes>) -> R + Clone + Send + Sync + 'static,
    ) -> Result<Batches<R, Error>, Error> {
        let manifests = self.origins.iter().map(|origin| origin.weights.clone());
        let sources: Arc<[(Arc<Manifest>, _)]> = manifests.zip(self.storages.clone()).collect();
        let values = move |Span { input, elements }| {
            let (manifest, storages) = &sources[input.source];
            read_values(storages, &manifest.tensors[input.tensor as usize].layout, elements).map(Bytes::from)
        };
        let size = |span: &Span| (span.elements.end - span.elements.start) * span.input.dtype.size();
        let batches = cpu::batches(steps, 4 * BLOCK, |(spans, _)| spans.iter().map(size).sum());
        let run = move |(spans, step): (Vec<Span>, T)| {
            io::Result::Ok(work(step, spans.into_iter().map(&values).collect::<io::Result<_>>()?))
        };
        Ok(cpu::map(batches, run).err_into().boxed())
    }
}

impl LocalDerivation {
    pub async fn run(self, as_json: bool) -> Result<()> {
        let format = files::format_of(&self.output).filter(|_| !self.output.is_dir());
        self.check_output(format)?;
        let mut sources = self.read_sources().await?;
        let converter = Converter::derive(&self.operation, &Recipe::of_derivation(self.dtype), &sources.origins);
        let converter = Arc::new(converter.map_err(Error::from)?.unshared());
        let written = match format {
            Some(format) => self.write_file(&converter, &mut sources, format).await,
            None => self.write_folder(&converter, &mut sources).await,
        };
        let (size, report) = written?;
        let warnings = [sources.warnings, report.warnings.clone()].concat();
        output::warn(&warnings);
        let path = self.output.to_string_lossy();
        let tensors = converter.plan.names.len();
        let result = json!({"path": path, "size": size, "tensors": tensors, "warnings": warnings, "report": report});
        let text = format!("wrote {path}: {tensors} tensors, {}\n{}", ByteSize(size), describe::report(&report));
        Ok(output::either(as_json, &result, &text)?)
    }

    fn check_output(&self, format: Option<Format>) -> Result<()> {
        if format.is_some() && matches!(self.operation, Operation::Quantize(_)) {
            bail!(Failure::usage(
                "quantized weights load only beside their config.json, so the output must be a folder"
            ));
        }
        let is_free =
            !self.output.exists() || fs::read_dir(&self.output).is_ok_and(|mut entries| entries.next().is_none());
        let taken = format!("{} exists; the output must be a new or an empty folder", self.output.display());
        ensure!(format.is_some() || is_free, Failure::usage(taken));
        Ok(())
    }

    async fn read_sources(&self) -> Result<Sources> {
        let mut sources = Sources::default();
        for (index, path) in self.sources.iter().enumerate() {
            sources.insert(index, path, self.key.clone()).await?;
        }
        if matches!(self.operation, Operation::MergeLora {}) {
            let stated = sources.origins[0].adapter_config().and_then(|config| config.get("base_model_name_or_path"));
            let stated = stated.and_then(|path| path.as_str()).map(PathBuf::from).filter(|path| path.is_dir());
            let detail = "the adapter has no `adapter_config.json` that names a local folder as its base; give --base";
            let base =
                self.base.clone().or(stated).ok_or(Error::from(ConvertError::refused("unknown_base", detail)))?;
            sources.insert(0, &base, None).await?;
        }
        Ok(sources)
    }

    async fn write_file(
        &self,
        converter: &Arc<Converter>,
        sources: &mut Sources,
        format: Format,
    ) -> Result<(u64, Report)> {
        let destination = files::destination(&self.output)?;
        let unwritable = || format!("cannot write {}", self.output.display());
        let file = temporary_beside(&destination).with_context(unwritable)?;
        let report = write_weights(converter, sources, format, file.as_file()).await?;
        if !converter.plan.config.is_empty() {
            let message =
                format!("a lone file has no config.json, which needs these changes: {}", json!(converter.plan.config));
            sources.warnings.push(Warning::new("config_not_written", message));
        }
        Ok((keep(file, &destination).with_context(unwritable)?, report))
    }

    /// The folder gets its name only once it is whole.
    async fn write_folder(&self, converter: &Arc<Converter>, sources: &mut Sources) -> Result<(u64, Report)> {
        let unwritable = || format!("cannot write {}", self.output.display());
        let destination = self.output.canonicalize().or_else(|_| std::path::absolute(&self.output))?;
        let parent = destination.parent().unwrap_or(Path::new("/"));
        let mut builder = tempfile::Builder::new();
        builder.permissions(Permissions::from_mode(0o777));
        let mut folder =
            fs::create_dir_all(parent).and_then(|()| builder.tempdir_in(parent)).with_context(unwritable)?;
        let create = |name: &str| {
            let path = folder.path().join(name);
            path.parent().map(fs::create_dir_all).transpose().and_then(|_| File::create(path)).with_context(unwritable)
        };
        let side_files = sources.origins[0].side_files(&converter.plan.config);
        let mut size = 0;
        for file in &side_files.carried {
            let region = &sources.uploads[0].file(&file.name).expect("it was listed").region;
            size += io::copy(&mut region.reader(), &mut create(&file.name)?).with_context(unwritable)?;
        }
        if let Some((name, text)) = &side_files.config {
            size += io::copy(&mut &text[..], &mut create(name)?).with_context(unwritable)?;
        }
        let names =
            side_files.carried.iter().map(|file| &*file.name).chain(side_files.config.iter().map(|(name, _)| &**name));
        let (home, stem) = place_of_weights([&*sources.origins[0].checkpoint].into_iter(), names);
        let weights = create(&format!("{home}{stem}.safetensors"))?;
        let report = write_weights(converter, sources, Format::Safetensors, &weights).await?;
        fs::rename(folder.path(), &destination).with_context(unwritable)?;
        folder.disable_cleanup(true);
        sources.warnings.extend(side_files.warning);
        Ok((size + weights.metadata()?.len(), report))
    }
}

/// A file's literal bytes and its tensors, by their index in the manifest, each at its offset.
fn lay_out(manifest: Arc<Manifest>, format: Format) -> Result<Vec<(u64, Segment)>, Error> {
    let selected = Selected::new(manifest, &Download { format: Some(format), ..Download::default() }, None)?;
    let mut placed = Vec::new();
    let mut offset = 0;
    for segment in format.lay_out(&selected.contents).map_err(ManifestError::from)? {
        let (len, segment) = match segment {
            Segment::Literal(bytes) => (bytes.len() as u64, Segment::Literal(bytes)),
            Segment::Tensor(index) => {
                (selected.contents.tensors[index].len, Segment::Tensor(selected.sources[index].0 as usize))
            }
        };
        placed.push((offset, segment));
        offset += len;
    }
    Ok(placed)
}

/// Writes each block in its place as it is made, and the headers last, since a zip's hold the tensors' CRCs.
async fn write_weights(converter: &Arc<Converter>, sources: &Sources, format: Format, file: &File) -> Result<Report> {
    let mut offsets = HashMap::<usize, Vec<u64>>::new();
    for (offset, segment) in lay_out(converter.outline.clone(), format)? {
        if let Segment::Tensor(tensor) = segment {
            offsets.entry(tensor).or_default().push(offset);
        }
    }
    // Writing is faster into room that is reserved. Not every file system can reserve it.
    fs4::FileExt::allocate(file, converter.plan.tensors.iter().map(|tensor| tensor.len()).sum()).ok();
    let write = |bytes: &[u8], offset| file.write_all_at(bytes, offset).context("cannot write the weights");
    let backend = Arc::new(Backend::Native);
    let bar = progress::bar("converting", converter.size_of(0..converter.plan.works.len()));
    let mut parts = Vec::new();
    for works in converter.split(TASK_SIZE) {
        let before = bar.position();
        let mut run = converter.run(works, sources, &backend).await?;
        while let Some(blocks) = run.next().await? {
            for NewBlock { tensor, index, bytes, .. } in blocks {
                offsets[&tensor].iter().try_for_each(|offset| write(&bytes, offset + index as u64 * BLOCK))?;
            }
            bar.set_position(before + run.bytes_read());
        }
        parts.push(run.finish());
    }
    let manifest = converter.assemble(&parts).map_err(Error::from)?;
    for (offset, segment) in lay_out(Arc::new(manifest), format)? {
        if let Segment::Literal(bytes) = segment {
            write(&bytes, offset)?;
        }
    }
    let task =
        TaskInfo { worker: "local".into(), device: backend.device(), backend: backend.name().into(), attempts: 1 };
    Ok(converter.report(&parts, vec![task]))
}
