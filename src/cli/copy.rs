//! `copy`: brings a version to another registry, with its cast, metrics, tags and aliases.

use std::path::Path;

use anyhow::{Context, Result, bail};
use bytesize::ByteSize;
use reqwest::{Method, Url};
use serde_json::json;

use super::flags::{Remote, address};
use super::output;
use crate::client::base::Held;
use crate::client::hub::Snapshot;
use crate::client::model::RemoteModel;
use crate::client::pull::Puller;
use crate::client::{Failure, Peer, files, progress};
use crate::formats::{Upload, UploadedFile};
use crate::manifest::{Casting, Choices, Parsed, Reading};
use crate::records::{FileInfo, ModelName, Status, Version, VersionRef, check_file_name};
use crate::registry::{Error, ExportError, Options};
use crate::server::is_variant;

#[derive(clap::Args)]
pub struct CopyVersion {
    /// The version, in the registry at --url; a model alone means its latest
    #[arg(value_name = "MODEL@REF")]
    at: VersionRef,
    /// The other registry's address
    #[arg(long, env = "STATEHOUSE_TO", value_name = "URL", value_parser = address, hide_env_values = true)]
    to: Url,
    /// A token for the other registry, which never gets --token
    #[arg(long, env = "STATEHOUSE_TO_TOKEN", hide_env_values = true)]
    to_token: Option<String>,
    /// The model's name there [default: the same]
    #[arg(long = "as", env = "STATEHOUSE_AS", value_name = "MODEL")]
    name: Option<ModelName>,
    /// Move no alias there
    #[arg(long, env = "STATEHOUSE_NO_ALIASES")]
    no_aliases: bool,
    #[command(flatten)]
    remote: Remote,
}

struct Copier<'a> {
    source: RemoteModel<'a>,
    target: RemoteModel<'a>,
    version: &'a Version,
    /// Stands in for the uploaded files of a version that has none.
    snapshot: Option<Snapshot<'a>>,
}

impl CopyVersion {
    pub async fn run(self, as_json: bool) -> Result<()> {
        let from = self.remote.client()?;
        let peer = Peer { kind: "a registry", address: "--to", token: "--to-token or STATEHOUSE_TO_TOKEN" };
        let to = self.remote.client_of(self.to.clone(), peer, self.to_token.as_deref())?;
        let source = RemoteModel { client: &from, name: &self.at.model };
        let target = RemoteModel { client: &to, name: self.name.as_ref().unwrap_or(source.name) };
        let version = source.version(&self.at.reference).await?;
        if version.status != Status::Ready {
            bail!(Error::from(ExportError::NotReady { at: version.at(), status: version.status.name() }));
        }
        let has_original = version.summary.original_kept && version.summary.derived.is_none();
        let snapshot = if has_original { None } else { Some(Snapshot::of(&from, &version).await?) };
        let copier = Copier { source, target, version: &version, snapshot };

        let (copy, created) = copier.find_or_publish().await?;
        let Copier { source, target, .. } = copier;
        let present = target.log(&copy).await?.len();
        // A record without a step would be added twice.
        let records =
            (0..).zip(source.log(&version).await?).filter(|(index, record)| record.step.is_some() || *index >= present);
        target.add_to_log(&copy, &Vec::from_iter(records.map(|(_, record)| record))).await?;
        target.label(&copy, version.tags.clone(), version.metrics.clone()).await?;
        for alias in version.aliases.iter().filter(|_| !self.no_aliases) {
            let failed = |failure: Failure| failure.after(&format!("{} is there", copy.at()));
            target.give_alias(alias, &copy).await.map_err(Failure::of).map_err(failed)?;
        }

        let copy: Version = to.look_up(&target.version_url(&copy, &[])).await?;
        let transferred = from.transferred() + to.transferred();
        if as_json {
            let mut answer = json!(copy);
            answer["created"] = created.into();
            answer["transferred_bytes"] = transferred.into();
            return Ok(output::json(&answer)?);
        }
        let outcome = if created { "was copied as" } else { "is already there as" };
        let aliases =
            if copy.aliases.is_empty() { String::new() } else { format!(", with {}", copy.aliases.join(", ")) };
        Ok(output::text(&format!(
            "{} {outcome} {}{aliases}; {} transferred",
            version.at(),
            copy.at(),
            ByteSize(transferred)
        ))?)
    }
}

impl Copier<'_> {
    /// Also says whether it is new.
    async fn find_or_publish(&self) -> Result<(Version, bool)> {
        let files = self.files().await?;
        let parent = self.base().await?;
        let is_copy = |other: &Version| {
            let has_files =
                other.summary.files.len() == files.len() && files.iter().all(|file| other.summary.files.contains(file));
            has_files && has_weights_of(other, self.version) && (parent.is_none() || other.summary.base == parent)
        };
        if let Some(copy) = self.target.versions().await?.into_iter().find(is_copy) {
            return Ok((copy, false));
        }
        let folder = tempfile::tempdir().context("cannot make a temporary folder")?;
        let upload = self.download(&files, folder.path()).await?;
        let options = Options { parent, ..self.options(&upload).await? };
        let (copy, created) = self.target.publish(upload, &options, &[]).await?;
        if !has_weights_of(&copy, self.version) {
            let client = self.target.client;
            if created {
                client.send(client.request(Method::DELETE, &self.target.version_url(&copy, &[]))).await?;
            }
            let detail = "the other registry reads other weights from these files, so nothing was copied; `pull --format hf` and `push --keep-names` bring the weights alone";
            bail!(Failure::new("digest_mismatch", detail));
        }
        output::warn(copy.summary.warnings.iter().filter(|warning| !self.version.summary.warnings.contains(warning)));
        Ok((copy, created))
    }

    async fn files(&self) -> Result<Vec<FileInfo>> {
        let Some(snapshot) = &self.snapshot else { return Ok(self.version.summary.files.clone()) };
        let bar = progress::waiting("listing");
        let mut files = Vec::new();
        for path in &snapshot.paths {
            if !is_variant(path) || self.version.summary.file(path).is_some() {
                files.push(snapshot.info(path, &bar).await?);
            }
        }
        Ok(files)
    }

    /// For an adapter: the version there that has the weights of its base.
    async fn base(&self) -> Result<Option<VersionRef>> {
        let Some(at) = &self.version.summary.base else { return Ok(None) };
        let base = RemoteModel { name: &at.model, ..self.source }.version(&at.reference).await?;
        let there = RemoteModel { name: &at.model, ..self.target }.versions().await?;
        let detail = format!("this adapter loads on `{at}`, whose weights the other registry lacks; copy that first");
        let found = there.iter().find(|other| has_weights_of(other, &base));
        Ok(Some(found.ok_or_else(|| Failure::new("unknown_parent", detail).with_status(422))?.at()))
    }

    async fn download(&self, wanted: &[FileInfo], folder: &Path) -> Result<Upload> {
        let client = self.source.client;
        let as_packets = client.takes_packets().await?;
        let puller = Puller { client, version: self.version, as_packets, held_version: None, wants_sha256: false };
        let mut files = Vec::new();
        for (index, file) in wanted.iter().enumerate() {
            check_file_name(&file.name).map_err(Error::Invalid)?;
            let path = folder.join(index.to_string());
            match &self.snapshot {
                Some(snapshot) => puller.served(snapshot, &file.name, path.clone(), Held::new()).await?,
                None => puller.file(file, path.clone(), Held::new()).await?,
            };
            files.extend(
                files::list(&[path])?.files.pop().map(|local| UploadedFile { name: file.name.clone(), ..local }),
            );
        }
        Ok(Upload { files })
    }

    /// Those with which a publish of the files makes the same version.
    async fn options(&self, upload: &Upload) -> Result<Options> {
        let Version { summary, step, description, .. } = self.version;
        let labelled = Options { step: *step, description: description.clone(), ..Options::default() };
        if self.snapshot.is_some() {
            return Ok(Options { reading: Reading { keep_names: true, ..Reading::default() }, ..labelled });
        }
        let casting = summary.normalization.cast.clone().map(|cast| Casting {
            dtype: Some(cast.target),
            keep: cast.keep,
            overflow: Some(cast.overflow),
        });
        let choices: Choices = self.source.client.look_up(&self.source.version_url(self.version, &["reading"])).await?;
        for reading in choices.readings() {
            let parsed = Parsed::of(upload.clone(), reading.clone(), std::env::temp_dir()).await;
            if parsed.is_ok_and(|parsed| choices.were_made_in(parsed.manifest())) {
                return Ok(Options { reading, casting: casting.unwrap_or_default(), ..labelled });
            }
        }
        let detail = "this release reads other weights from these files; `pull --format hf` and `push --keep-names` bring the weights alone";
        bail!(Failure::new("digest_mismatch", detail))
    }
}

fn has_weights_of(one: &Version, other: &Version) -> bool {
    one.status == Status::Ready && one.summary.weights.digest == other.summary.weights.digest
}
