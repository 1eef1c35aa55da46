//! `pull`: downloads one version and verifies it, or keeps a file at an alias's version.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Result, ensure};
use bytesize::ByteSize;
use serde_json::json;

use super::flags::{Remote, Saving, duration};
use super::output;
use crate::client::base::{self, Base};
use crate::client::hub::Snapshot;
use crate::client::model::RemoteModel;
use crate::client::partial::Taken;
use crate::client::pull::{Pulled, Puller};
use crate::client::{Client, Failure, files, progress};
use crate::formats::UploadedFile;
use crate::formats::write::Format;
use crate::manifest::{ADAPTER_CONFIG, Download, Reading};
use crate::normalize::{MODULE_INDEX, PIPELINE_INDEX};
use crate::records::{Reference, Version, VersionRef, check_file_name, quoted, split_path};
use crate::registry::{Error, ExportError};
use crate::server::is_weights_name;

/// How many intervals --follow waits after a fault.
const AFTER_FAULT: u32 = 10;

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum PullFormat {
    Safetensors,
    Pt,
    Npz,
    /// The uploaded files, as they came
    Original,
    /// The folder that Hugging Face's libraries load: weights, configuration and other side files
    Hf,
}

#[derive(clap::Args)]
pub struct Pull {
    /// The version; a model alone means its latest
    #[arg(value_name = "MODEL@REF")]
    at: VersionRef,
    /// The file to write, whose extension is the default format; or a folder to write into
    #[arg(short, long, env = "STATEHOUSE_OUTPUT", value_name = "PATH", default_value = ".")]
    output: PathBuf,
    /// The format; safetensors by default
    #[arg(long, env = "STATEHOUSE_FORMAT")]
    format: Option<PullFormat>,
    #[command(flatten)]
    download: Download,
    /// Another group of the checkpoint, such as `ema` or `optimizer.state`
    #[arg(long, env = "STATEHOUSE_KEY")]
    key: Option<String>,
    #[command(flatten)]
    saving: Saving,
    /// Keep running, and replace the file whenever the alias moves
    #[arg(long, env = "STATEHOUSE_FOLLOW", help_heading = "Transfer")]
    follow: bool,
    /// How often --follow looks at the alias
    #[arg(long, env = "STATEHOUSE_INTERVAL", default_value = "1s", value_parser = duration, help_heading = "Transfer")]
    interval: Duration,
    #[command(flatten)]
    remote: Remote,
}

impl Pull {
    pub async fn run(mut self, as_json: bool) -> Result<()> {
        self.download.key = self.key.take();
        if self.format == Some(PullFormat::Hf) {
            let detail = "--format hf is the version's folder as it is, so it takes no flag that changes the weights";
            ensure!(json!(self.download) == json!(Download::default()), Failure::usage(detail));
        }
        self.download.format = match self.format {
            Some(PullFormat::Safetensors) => Some(Format::Safetensors),
            Some(PullFormat::Pt) => Some(Format::Pt),
            Some(PullFormat::Npz) => Some(Format::Npz),
            Some(PullFormat::Original) => Some(Format::Original),
            Some(PullFormat::Hf) | None => None,
        };
        let client = self.remote.client()?;
        if !self.download.is_original()? && !self.is_folder() {
            self.download.format = self.download.format.or(files::format_of(&self.output));
        }
        if self.follow {
            return self.follow(&client, as_json).await;
        }
        self.pull(&client, &self.look_up(&client).await?, None, as_json).await
    }

    fn is_folder(&self) -> bool {
        self.format == Some(PullFormat::Hf)
            || self.output.is_dir()
            || self.output.as_os_str().as_encoded_bytes().ends_with(b"/")
    }

    async fn look_up(&self, client: &Client) -> Result<Version> {
        RemoteModel { client, name: &self.at.model }.version(&self.at.reference).await
    }

    /// Ends only for a failure that waiting cannot mend. A worker may start before its trainer, or outlast an outage.
    async fn follow(&self, client: &Client, as_json: bool) -> Result<()> {
        let is_alias = !matches!(self.at.reference, Reference::Number(_));
        ensure!(is_alias, Failure::usage("--follow takes an alias or `latest`, since a numbered version never moves"));
        ensure!(!self.is_folder(), Failure::usage("--follow keeps one file up to date, so give its path with -o"));
        let mut current: Option<Version> = None;
        let mut reported = String::new();
        loop {
            let update = async {
                let version = self.look_up(client).await?;
                let identity = |version: &Version| (version.version, version.created_at);
                if current.as_ref().map(identity) != Some(identity(&version)) || !self.output.exists() {
                    self.pull(client, &version, current.as_ref(), as_json).await?;
                }
                anyhow::Ok(version)
            };
            let outcome = update.await;
            let is_taken = outcome.as_ref().is_err_and(|error| error.is::<Taken>());
            let outcome = outcome.map_err(Failure::of);
            // A pull that keeps failing would otherwise read its file and load the registry without a pause.
            let is_fault = outcome.as_ref().is_err_and(|failure| !matches!(failure.status, Some(404 | 409)));
            let pause = if is_fault { self.interval * AFTER_FAULT } else { self.interval };
            match outcome {
                Ok(version) => {
                    current = Some(version);
                    reported.clear();
                }
                Err(failure) if !failure.may_pass() && !is_taken => return Err(failure.into()),
                Err(failure) if failure.detail == reported => {}
                Err(failure) => {
                    progress::note(&format!("waiting: {failure}"));
                    reported = failure.detail;
                }
            }
            tokio::time::sleep(pause).await;
        }
    }

    /// `previous` is what this command has already put at the path.
    async fn pull(&self, client: &Client, version: &Version, previous: Option<&Version>, as_json: bool) -> Result<()> {
        let before = client.transferred();
        let as_packets = !self.saving.plain && client.takes_packets().await?;
        let held_version = previous.map(|version| version.version);
        let puller = Puller { client, version, as_packets, held_version, wants_sha256: as_json };
        let stated_base = self.saving.base.as_deref().filter(|_| previous.is_none());
        let base = async |targets: &[(&str, PathBuf)]| {
            if !as_packets {
                return Base::default();
            }
            let replaced = || targets.iter().filter_map(|(name, path)| existing(name, path)).collect();
            let files = stated_base.and_then(base::list).unwrap_or_else(replaced);
            Base::new(files, &Vec::from_iter(targets.iter().map(|(name, _)| *name)), Reading::default()).await
        };
        let mut pulled = Vec::new();
        if self.format == Some(PullFormat::Hf) {
            let snapshot = Snapshot::of(client, version).await?;
            self.check_strays(&snapshot.paths)?;
            let targets = Vec::from_iter(snapshot.paths.iter().map(|name| (name.as_str(), self.output.join(name))));
            let mut base = base(&targets).await;
            for (name, path) in targets {
                pulled.push(puller.served(&snapshot, name, path, base.take(Some(name)).await).await?);
            }
        } else if self.download.is_original()? {
            let targets = self.original_paths(version)?;
            let mut base = base(&targets).await;
            let is_lone = targets.len() == 1;
            for (file, (name, path)) in version.summary.files.iter().zip(targets) {
                pulled.push(puller.file(file, path, base.take((!is_lone).then_some(name)).await).await?);
            }
        } else {
            let extension = self.download.format.unwrap_or_default().extension();
            let name = format!("{}-v{}.{extension}", version.model.file_stem(), version.version);
            let path = if self.is_folder() { self.output.join(&name) } else { self.output.clone() };
            let held = base(&[(&name, path.clone())]).await.take(None).await;
            pulled.push(puller.weights(&self.download, path, held).await?);
        }
        Ok(report(version, pulled, client.transferred() - before, as_json)?)
    }

    /// Libraries read whatever the folder has, so files that are left from another version can change what loads.
    fn check_strays(&self, paths: &[String]) -> Result<()> {
        let mut strays = Vec::new();
        for folder in BTreeSet::from_iter(paths.iter().map(|path| split_path(path).0)) {
            for entry in fs::read_dir(self.output.join(folder)).into_iter().flatten() {
                let entry = entry?;
                let name = entry.file_name().to_string_lossy().into_owned();
                let is_ignored = name.starts_with('.') || name.ends_with(".part") || name.ends_with(".part.etag");
                if !is_ignored && !entry.path().is_dir() {
                    strays.push(format!("{folder}{name}"));
                }
            }
        }
        strays.retain(|path| !paths.contains(path));
        strays.sort();

        let output = self.output.display();
        let chooses_weights = |path: &&String| {
            is_weights_name(path) || [ADAPTER_CONFIG, MODULE_INDEX, PIPELINE_INDEX].contains(&split_path(path).1)
        };
        let refused = quoted(strays.iter().filter(chooses_weights));
        let detail = format!(
            "{output} has files by which a library might load other weights: {refused}; remove them, or pull into another folder"
        );
        ensure!(refused.is_empty(), Failure::usage(detail));
        if !strays.is_empty() {
            let names = quoted(&strays);
            progress::note(&format!(
                "warning: {output} has files that this version lacks, and a library may read: {names}"
            ));
        }
        Ok(())
    }

    /// Each file's name, and where it goes.
    fn original_paths<'a>(&self, version: &'a Version) -> Result<Vec<(&'a str, PathBuf)>> {
        ensure!(version.summary.derived.is_none(), Error::from(ExportError::NoOriginal(version.at())));
        let files = &version.summary.files;
        let several = format!("{} has {} files, and --follow can replace only one at once", version.at(), files.len());
        ensure!(!self.follow || files.len() == 1, Failure::usage(several));
        let is_inside = self.is_folder() || files.len() > 1;
        let mut paths = Vec::new();
        for file in files {
            check_file_name(&file.name).map_err(Error::Invalid)?;
            paths
                .push((file.name.as_str(), if is_inside { self.output.join(&file.name) } else { self.output.clone() }));
        }
        Ok(paths)
    }
}

fn existing(name: &str, path: &Path) -> Option<UploadedFile> {
    let file = path.is_file().then(|| files::list(&[path.into()]).ok()?.files.pop())??;
    Some(UploadedFile { name: name.into(), ..file })
}

fn report(version: &Version, pulled: Vec<Pulled>, transferred: u64, as_json: bool) -> std::io::Result<()> {
    if as_json {
        let describe =
            |Pulled { path, size, sha256 }| json!({"path": path.to_string_lossy(), "size": size, "sha256": sha256});
        let files: Vec<_> = pulled.into_iter().map(describe).collect();
        let Version { model, version, .. } = version;
        return output::json(
            &json!({"model": model, "version": version, "files": files, "transferred_bytes": transferred}),
        );
    }
    let line = |Pulled { path, size, .. }| {
        format!("pulled {} to {}: {}, verified", version.at(), path.display(), ByteSize(size))
    };
    let lines = Vec::from_iter(pulled.into_iter().map(line)).join("\n");
    let in_all = if lines.contains('\n') { " in all" } else { "" };
    output::text(&format!("{lines}; {} transferred{in_all}", ByteSize(transferred)))
}
