//! `inspect` and `convert`: the server's own readers, names, casts and writers, on local files. So a converted file
//! has the bytes of the download with the same parameters.

use std::fs::Permissions;
use std::io::{self, BufWriter, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, bail};
use bytes::Bytes;
use bytesize::ByteSize;
use futures_util::TryStreamExt;
use serde_json::json;
use tempfile::NamedTempFile;

use super::{describe, output};
use crate::analysis::TensorInfo;
use crate::client::{Failure, files, progress};
use crate::cpu;
use crate::formats::write::Format;
use crate::formats::{Storage, Upload, read_values};
use crate::manifest::{Download, Inspection, Output, Parsed, Plan, Reading, Scope, Selected};
use crate::tensor::BLOCK;

#[derive(clap::Args)]
struct Input {
    /// A checkpoint with its shards, or the folder that holds them
    #[arg(required = true, value_name = "FILE")]
    files: Vec<PathBuf>,
    #[command(flatten)]
    reading: Reading,
}

impl Input {
    async fn parse(self, upload: Upload) -> Result<Parsed> {
        let _bar = progress::waiting("reading");
        Ok(Parsed::of(upload, self.reading, std::env::temp_dir()).await?)
    }
}

async fn scan(parsed: Parsed, scope: Scope) -> Result<Inspection> {
    let _bar = progress::waiting("reading");
    Ok(parsed.scan(scope).await?)
}

#[derive(clap::Args)]
pub struct Inspect {
    #[command(flatten)]
    input: Input,
}

impl Inspect {
    pub async fn run(self, as_json: bool) -> Result<()> {
        self.input.reading.naming()?;
        let upload = files::hash(files::list(&self.input.files)?).await?;
        let inspection = scan(self.input.parse(upload).await?, Scope::Everything(Arc::default())).await?;
        let Inspection { manifest, summary, scores, .. } = &inspection;
        let tensors: Vec<_> = manifest.weights.entries.iter().map(|weight| TensorInfo::new(manifest, weight)).collect();
        if as_json {
            let mut document = json!(summary);
            document["step"] = json!(scores.step);
            document["metrics"] = json!(scores.metrics);
            document["tensors"] = json!(tensors);
            output::json(&document)?;
        } else {
            output::text(&describe::inspection(&inspection, tensors))?;
        }
        output::warn(&summary.warnings);
        Ok(())
    }
}

#[derive(clap::Args)]
pub struct Convert {
    #[command(flatten)]
    input: Input,
    /// The file to write. Its extension gives the format, unless --format does
    #[arg(value_name = "OUT")]
    output: PathBuf,
    /// The file format [default: by the output's extension]
    #[arg(long, env = "STATEHOUSE_FORMAT")]
    format: Option<Format>,
    #[command(flatten)]
    download: Download,
}

impl Convert {
    pub async fn run(self, as_json: bool) -> Result<()> {
        let Self { input, output: path, format, mut download } = self;
        download.format = match format.or(files::format_of(&path)) {
            Some(Format::Original) => bail!(Failure::usage("the input is the original; choose safetensors, pt or npz")),
            None => bail!(Failure::usage("end the output's name in .safetensors, .pt or .npz, or pass --format")),
            format => format,
        };
        let recipe = download.casting.recipe(None)?;
        let destination = files::destination(&path)?;
        input.reading.naming()?;
        let upload = files::list(&input.files)?;
        let parsed = input.parse(upload).await?;
        let storages = parsed.storages.clone();
        let write = async |manifest| {
            let mut selected = Selected::new(Arc::new(manifest), &download, recipe.as_ref())?;
            let file = write(&mut selected, &storages, &destination).await?;
            anyhow::Ok((selected, file))
        };
        // A cast needs the tensors' statistics first, and a zip their CRCs. Otherwise the scan only checks them.
        let (summary, (selected, file)) = if recipe.is_some() || download.format.is_some_and(Format::is_zip) {
            let Inspection { manifest, summary, .. } = scan(parsed, Scope::Weights).await?;
            (summary, write(manifest).await?)
        } else {
            let writing = write(parsed.manifest().clone());
            let checking = cpu::spawn(async { Ok(parsed.scan(Scope::Weights).await?.summary) });
            tokio::try_join!(checking, writing)?
        };
        let size = keep(file, &destination).with_context(|| format!("cannot write {}", path.display()))?;

        let format = selected.format.extension();
        let tensors = selected.contents.names.len();
        let warnings = [summary.warnings, selected.warnings].concat();
        output::warn(&warnings);
        let path = path.to_string_lossy();
        let result = json!({"path": path, "format": format, "size": size, "tensors": tensors, "warnings": warnings});
        let text = format!("wrote {path}: {format}, {tensors} tensors, {}", ByteSize(size));
        Ok(output::either(as_json, &result, &text)?)
    }
}

/// Writes a download to a temporary file beside its destination.
async fn write(selected: &mut Selected, storages: &Arc<[Storage]>, destination: &Path) -> Result<NamedTempFile> {
    // A format's refusal comes before the pass for the CRCs.
    let size = selected.plan()?.len;
    let lacking: Vec<_> = selected.lacking_crcs().collect();
    let bar = progress::bar("converting", size + lacking.iter().map(|(_, plan)| plan.len).sum::<u64>());
    for (index, plan) in lacking {
        let mut crc = crc32fast::Hasher::new();
        render(&plan, storages, |bytes| {
            crc.update(bytes);
            bar.inc(bytes.len() as u64);
            Ok(())
        })
        .await?;
        selected.contents.tensors[index].crc32 = crc.finalize();
    }
    let plan = selected.plan()?;
    let write = async {
        let file = temporary_beside(destination)?;
        // Writing is faster into room that is reserved. Not every file system can reserve it.
        fs4::FileExt::allocate(file.as_file(), size).ok();
        let mut writer = bar.wrap_write(BufWriter::new(file.as_file()));
        render(&plan, storages, |bytes| writer.write_all(bytes)).await?;
        writer.flush()?;
        drop(writer);
        io::Result::Ok(file)
    };
    write.await.with_context(|| format!("cannot write {}", destination.display()))
}

pub fn temporary_beside(destination: &Path) -> io::Result<NamedTempFile> {
    let folder = destination.parent().unwrap_or(Path::new("/"));
    tempfile::Builder::new().permissions(Permissions::from_mode(0o666)).tempfile_in(folder)
}

/// Gives a finished file its name, and says how large it is.
pub fn keep(file: NamedTempFile, destination: &Path) -> io::Result<u64> {
    // A crash must not cost the file that is replaced. A new one can be made again.
    if destination.exists() {
        file.as_file().sync_all()?;
    }
    Ok(file.persist(destination)?.metadata()?.len())
}

/// Gives a plan's bytes to `sink`, in order, while the pool reads and casts a few batches ahead.
async fn render(
    plan: &Arc<Plan>,
    storages: &Arc<[Storage]>,
    mut sink: impl FnMut(&[u8]) -> io::Result<()>,
) -> io::Result<()> {
    let storages = storages.clone();
    let produce = move |output: Output| -> io::Result<Bytes> {
        let values = match &output {
            Output::Literal(_) => Vec::new(),
            Output::Values { layout, elements, .. } => read_values(&storages, layout, elements.clone())?,
        };
        Ok(output.render(values.into()))
    };
    let mut batches =
        std::pin::pin!(cpu::map(cpu::batches(plan.outputs(0..plan.len), 2 * BLOCK, Output::len), produce));
    while let Some(batch) = batches.try_next().await? {
        batch.iter().try_for_each(|bytes| sink(bytes))?;
    }
    Ok(())
}
