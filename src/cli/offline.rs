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

use super::{describe, output};
use crate::analysis::TensorInfo;
use crate::client::{Failure, files, progress};
use crate::cpu;
use crate::formats::write::Format;
use crate::formats::{Region, limits};
use crate::manifest::{Download, Inspection, Output, Plan, Reading, Selected, inspect};
use crate::tensor::BLOCK;
use crate::tensor::Run;

#[derive(clap::Args)]
struct Input {
    /// A checkpoint with its shards, or the folder that holds them
    #[arg(required = true, value_name = "FILE")]
    files: Vec<PathBuf>,
    #[command(flatten)]
    reading: Reading,
}

impl Input {
    async fn read(self) -> Result<Inspection> {
        self.reading.naming()?;
        let upload = files::open(&self.files, limits::FILES).await?;
        let _bar = progress::waiting("reading");
        Ok(inspect(upload, self.reading, std::env::temp_dir(), Arc::default(), |_| {}).await?)
    }
}

#[derive(clap::Args)]
pub struct Inspect {
    #[command(flatten)]
    input: Input,
}

impl Inspect {
    pub async fn run(self, as_json: bool) -> Result<()> {
        let inspection = self.input.read().await?;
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
    #[command(flatten)]
    download: Download,
}

impl Convert {
    pub async fn run(self, as_json: bool) -> Result<()> {
        let Self { input, output: path, mut download } = self;
        download.format = match download.format.or(files::format_of(&path)) {
            Some(Format::Original) => bail!(Failure::usage("the input is the original; choose safetensors, pt or npz")),
            None => bail!(Failure::usage("end the output's name in .safetensors, .pt or .npz, or pass --format")),
            format => format,
        };
        let recipe = download.casting.recipe(None)?;
        let destination = files::destination(&path)?;
        let Inspection { manifest, summary, regions, .. } = input.read().await?;
        let mut selected = Selected::new(Arc::new(manifest), &download, recipe.as_ref())?;
        let regions = regions.into();
        // A format's refusal comes before the pass for the CRCs.
        let size = selected.plan()?.len;
        let lacking: Vec<_> = selected.lacking_crcs().collect();
        let bar = progress::bar("converting", size + lacking.iter().map(|(_, plan)| plan.len).sum::<u64>());
        for (index, plan) in lacking {
            let mut crc = crc32fast::Hasher::new();
            render(&plan, &regions, |bytes| {
                crc.update(bytes);
                bar.inc(bytes.len() as u64);
                Ok(())
            })
            .await?;
            selected.contents.tensors[index].crc32 = crc.finalize();
        }
        let plan = selected.plan()?;
        let write = async {
            let folder = destination.parent().unwrap_or(Path::new("/"));
            let file = tempfile::Builder::new().permissions(Permissions::from_mode(0o666)).tempfile_in(folder)?;
            let mut writer = bar.wrap_write(BufWriter::new(file.as_file()));
            render(&plan, &regions, |bytes| writer.write_all(bytes)).await?;
            writer.flush()?;
            drop(writer);
            file.as_file().sync_all()?;
            anyhow::Ok(file.persist(&destination)?)
        };
        write.await.with_context(|| format!("cannot write {}", path.display()))?;
        drop(bar);

        let format = selected.format.extension();
        let tensors = selected.contents.names.len();
        let warnings = [summary.warnings, selected.warnings].concat();
        output::warn(&warnings);
        Ok(if as_json {
            let path = path.to_string_lossy();
            output::json(
                &json!({"path": path, "format": format, "size": size, "tensors": tensors, "warnings": warnings}),
            )
        } else {
            output::text(&format!("wrote {}: {format}, {tensors} tensors, {}", path.display(), ByteSize(size)))
        }?)
    }
}

/// Gives a plan's bytes to `sink`, in order, while the pool reads and casts a few batches ahead.
async fn render(
    plan: &Arc<Plan>,
    regions: &Arc<[Region]>,
    mut sink: impl FnMut(&[u8]) -> io::Result<()>,
) -> io::Result<()> {
    let regions = regions.clone();
    let produce = move |output: Output| -> io::Result<Bytes> {
        let values = match &output {
            Output::Literal(_) => Vec::new(),
            Output::Values { layout, elements, .. } => {
                let read = |run: &Run| {
                    let view = layout.view(run.view);
                    view.read(&regions[view.storage as usize], run.elements.clone())
                };
                layout.read(elements.clone(), read)?
            }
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
