//! `push`: publishes files, or adds them to a draft.

use std::path::PathBuf;

use anyhow::{Result, bail};
use bytesize::ByteSize;
use reqwest::StatusCode;
use serde::Deserialize;
use serde_json::json;

use super::flags::{Remote, labelled, size};
use super::{describe, output};
use crate::client::draft::RemoteDraft;
use crate::client::push::{Publisher, Transfer};
use crate::client::{Failure, add_labels, files, progress};
use crate::formats::{Upload, UploadedFile};
use crate::records::{Digest, DraftKey, Label, ModelName, Version, random_id};
use crate::registry::Options;

/// Each file takes about 110 bytes of the publish's address, which may have 64 KiB. More go through a draft.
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
    /// A tag to set, such as `commit=3f2a91c`. Repeats
    #[arg(long, env = "STATEHOUSE_TAG", value_name = "NAME=VALUE", value_parser = labelled::<String>)]
    tag: Vec<(Label, String)>,
    /// A metric to set, such as `top1=0.76`. Repeats
    #[arg(long, env = "STATEHOUSE_METRIC", value_name = "NAME=NUMBER", value_parser = labelled::<f64>)]
    metric: Vec<(Label, f64)>,
    #[command(flatten)]
    options: Options,
    /// A push that repeats a key within a day gets the first one's answer [default: a random key]
    #[arg(long, env = "STATEHOUSE_IDEMPOTENCY_KEY", value_name = "KEY", value_parser = key, help_heading = "Transfer")]
    idempotency_key: Option<String>,
    /// A lone file up to this size goes in one request; anything else goes as uploads that can resume
    #[arg(long, env = "STATEHOUSE_RESUME_ABOVE", default_value = "64MiB", value_name = "SIZE", value_parser = size, help_heading = "Transfer")]
    resume_above: u64,
    /// Where unfinished uploads are noted [default: $XDG_STATE_HOME/statehouse, or ~/.local/state/statehouse]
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
        let Self {
            files,
            model,
            draft,
            publish,
            tag,
            metric,
            options,
            idempotency_key,
            resume_above,
            state_dir,
            remote,
        } = self;
        options.check()?;
        if draft.is_some() && options.dry_run && !files.is_empty() {
            bail!(Failure::usage("--dry-run stores nothing, so it cannot add files to a draft; add them first"));
        }
        let client = remote.client()?;
        let upload = match &files[..] {
            [] if publish => Upload { files: Vec::new() },
            files => files::open(files).await?,
        };
        let mut url = client.url(&["models", model.as_str(), "versions"]);
        let query = serde_html_form::to_string(&options)?;
        url.set_query(Some(&query));
        add_labels(&mut url, "tag", &tag);
        add_labels(&mut url, "metric", &metric);
        let publisher = Publisher { client: &client, url, key: idempotency_key.unwrap_or_else(random_id) };
        let transfer = Transfer { resume_above, state: state_dir.or_else(default_state_dir) };
        let own_draft = (draft.is_none() && upload.files.len() > MAX_FILES).then(|| draft_key(&upload));
        let publish = publish || own_draft.is_some();
        let (status, answer) =
            match draft.or(own_draft).as_ref().map(|key| RemoteDraft { client: &client, model: &model, key }) {
                None => publisher.push(&model, &upload, &transfer).await?,
                Some(draft) if publish => publisher.push_draft(&draft, &upload, &transfer).await?,
                Some(draft) => {
                    if !tag.is_empty() || !metric.is_empty() || query != serde_html_form::to_string(Options::default())?
                    {
                        progress::note("warning: a draft keeps only files; give the publish's flags with --publish");
                    }
                    draft.add(&upload, &transfer).await?;
                    return Ok(report_added(&draft, &upload, as_json)?);
                }
            };
        let version = Version::deserialize(&answer).map_err(|error| client.unexpected(error))?;
        output::warn(&version.summary.warnings);
        Ok(if as_json { output::json(&answer) } else { output::text(&outcome(status, &version)) }?)
    }
}

/// The same for the same files, so that a push that is run again finds what it has sent.
fn draft_key(upload: &Upload) -> DraftKey {
    let digest = Digest::of_json(&Vec::from_iter(upload.files.iter().map(UploadedFile::info)));
    format!("push-{:.16}", digest.to_string()).parse().expect("letters, digits and a hyphen make a key")
}

fn report_added(draft: &RemoteDraft, upload: &Upload, as_json: bool) -> std::io::Result<()> {
    let RemoteDraft { model, key, .. } = draft;
    if as_json {
        let files = Vec::from_iter(upload.files.iter().map(UploadedFile::info));
        return output::json(&json!({"model": model, "key": key, "files": files}));
    }
    let what = match &upload.files[..] {
        [only] => only.name.clone(),
        files => format!("{} files", files.len()),
    };
    output::text(&format!("added {what} ({}) to draft {key} of {model}", ByteSize(upload.size())))
}

fn outcome(status: StatusCode, version: &Version) -> String {
    let at = version.at();
    let weights = describe::weights(&version.summary.weights);
    let head = match &version.job {
        Some(job) => format!("stored {at}; job {} casts it", job.id),
        None if version.version == 0 => format!("would publish a version of {}", version.model),
        None if status == StatusCode::CREATED => format!("published {at}"),
        None => format!("{at} already has these weights"),
    };
    let aliases = if version.aliases.is_empty() { String::new() } else { format!(" ({})", version.aliases.join(", ")) };
    let stored = Some(ByteSize(version.stored_bytes)).filter(|_| status == StatusCode::CREATED);
    format!("{head}{aliases}: {weights}{}", stored.map(|size| format!("; {size} stored")).unwrap_or_default())
}
