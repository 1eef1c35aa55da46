//! `push`: publishes files, or adds them to a draft.

use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use bytesize::ByteSize;
use serde::Deserialize;
use serde_json::json;

use super::flags::{Labelling, Remote, Saving, size};
use super::{describe, output};
use crate::client::draft::RemoteDraft;
use crate::client::packer::Packer;
use crate::client::push::{Outgoing, Publisher, Transfer};
use crate::client::{Client, Failure, base, files, progress};
use crate::formats::{Upload, UploadedFile};
use crate::records::{Digest, DraftKey, FileInfo, ModelName, Version, random_id};
use crate::registry::Options;

/// Each plain file takes about 110 bytes of the publish's address, which may have 64 KiB. More go through a draft.
const MAX_FILES: usize = 500;

#[derive(clap::Args)]
#[command(allow_missing_positional = true)]
pub struct Push {
    /// A checkpoint with its shards and side files, or the folder that holds them
    #[arg(required_unless_present = "publish", value_name = "FILE")]
    files: Vec<PathBuf>,
    /// The model to add a version to; the first push creates it
    model: ModelName,
    /// Add the files to this draft, which other machines may be filling too, instead of publishing them
    #[arg(long, env = "STATEHOUSE_DRAFT", value_name = "KEY")]
    draft: Option<DraftKey>,
    /// Then publish the draft; with this, no file need be given
    #[arg(long, env = "STATEHOUSE_PUBLISH", requires = "draft")]
    publish: bool,
    #[command(flatten)]
    labels: Labelling,
    #[command(flatten)]
    options: Options,
    /// A push that repeats a key within a day gets the first one's answer [default: a random key]
    #[arg(long, env = "STATEHOUSE_IDEMPOTENCY_KEY", value_name = "KEY", value_parser = key, help_heading = "Transfer")]
    idempotency_key: Option<String>,
    #[command(flatten)]
    saving: Saving,
    /// For plain bytes: a lone file up to this size goes in one request, and anything else goes as uploads that can resume
    #[arg(long, env = "STATEHOUSE_RESUME_ABOVE", default_value = "64MiB", value_name = "SIZE", value_parser = size, help_heading = "Transfer")]
    resume_above: u64,
    /// Where unfinished uploads of plain bytes are noted [default: $XDG_STATE_HOME/statehouse, or ~/.local/state/statehouse]
    #[arg(long, env = "STATEHOUSE_STATE_DIR", help_heading = "Transfer")]
    state_dir: Option<PathBuf>,
    #[command(flatten)]
    remote: Remote,
}

fn key(text: &str) -> Result<String, &'static str> {
    let is_valid = (1..=256).contains(&text.len()) && text.bytes().all(|byte| matches!(byte, b' '..=b'~'));
    is_valid.then(|| text.into()).ok_or("use 1 to 256 printable ASCII characters")
}

fn default_state_dir() -> Option<PathBuf> {
    let chosen = std::env::var_os("XDG_STATE_HOME").map(PathBuf::from).filter(|path| path.is_absolute());
    Some(chosen.or_else(|| Some(std::env::home_dir()?.join(".local/state")))?.join("statehouse"))
}

impl Push {
    pub async fn run(self, as_json: bool) -> Result<()> {
        self.options.check()?;
        let model = self.model.as_str();
        if self.model.owner().is_some() && Path::new(model).is_file() {
            bail!(Failure::usage(format!("`{model}` is a file, but the last argument must be the model's name")));
        }
        if self.draft.is_some() && self.options.dry_run && !self.files.is_empty() {
            bail!(Failure::usage("--dry-run stores nothing, so it cannot add files to a draft; add them first"));
        }
        let client = self.remote.client()?;
        let upload = match &self.files[..] {
            [] if self.publish => Upload { files: Vec::new() },
            files => files::list(files)?,
        };
        if !self.saving.plain && !upload.files.is_empty() && client.takes_packets().await? {
            let base = self.saving.base.as_deref().and_then(base::list).unwrap_or_default();
            let packer = Packer::new(&client, upload.clone(), base, &self.options.reading).await?;
            match self.send(&client, &Outgoing::Packets(packer.into()), as_json).await.map_err(Failure::of) {
                Err(failure) if failure.is_proxys_limit() => {
                    progress::note("warning: a proxy refused one long request; sending plain bytes in shorter ones");
                }
                outcome => return Ok(outcome?),
            }
        }
        let transfer =
            Transfer { resume_above: self.resume_above, state: self.state_dir.clone().or_else(default_state_dir) };
        self.send(&client, &Outgoing::Plain(files::hash(upload).await?, transfer), as_json).await
    }

    async fn send(&self, client: &Client, outgoing: &Outgoing, as_json: bool) -> Result<()> {
        let Self { model, labels, options, .. } = self;
        let mut url = client.url(&["models", model.as_str(), "versions"]);
        let query = serde_html_form::to_string(options)?;
        url.set_query(Some(&query));
        labels.add_to(&mut url);
        let publisher = Publisher { client, url, key: self.idempotency_key.clone().unwrap_or_else(random_id) };
        let own_draft = match outgoing {
            Outgoing::Plain(upload, _) if self.draft.is_none() && upload.files.len() > MAX_FILES => {
                Some(draft_key(upload))
            }
            _ => None,
        };
        let draft = self.draft.as_ref().or(own_draft.as_ref()).map(|key| RemoteDraft { client, model, key });
        let (status, mut answer) = match draft {
            None => publisher.push(model, outgoing).await?,
            Some(draft) if self.publish || own_draft.is_some() => publisher.push_draft(&draft, outgoing).await?,
            Some(draft) => {
                if !labels.is_empty() || query != serde_html_form::to_string(Options::default())? {
                    progress::note("warning: a draft keeps only files; give the publish's flags with --publish");
                }
                return Ok(report_added(&draft, &draft.add(outgoing).await?, as_json)?);
            }
        };
        let version = Version::deserialize(&answer).map_err(|error| client.unexpected(error))?;
        output::warn(&version.summary.warnings);
        answer["transferred_bytes"] = client.transferred().into();
        let line = format!("{}; {} transferred", describe::outcome(status, &version), ByteSize(client.transferred()));
        Ok(output::either(as_json, &answer, &line)?)
    }
}

/// The same for the same files, so that a push that is run again finds what it has sent.
fn draft_key(upload: &Upload) -> DraftKey {
    let digest = Digest::of_json(&Vec::from_iter(upload.files.iter().map(UploadedFile::info)));
    format!("push-{:.16}", digest.to_string()).parse().expect("letters, digits and a hyphen make a key")
}

fn report_added(draft: &RemoteDraft, files: &[FileInfo], as_json: bool) -> std::io::Result<()> {
    let RemoteDraft { client, model, key } = draft;
    let transferred = client.transferred();
    if as_json {
        return output::json(&json!({"model": model, "key": key, "files": files, "transferred_bytes": transferred}));
    }
    let what = match files {
        [only] => only.name.clone(),
        files => format!("{} files", files.len()),
    };
    let size = ByteSize(files.iter().map(|file| file.size).sum());
    output::text(&format!("added {what} ({size}) to draft {key} of {model}; {} transferred", ByteSize(transferred)))
}
