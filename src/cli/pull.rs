//! `pull`: downloads one version, and verifies it.

use std::path::PathBuf;

use anyhow::Result;
use bytesize::ByteSize;
use serde_json::json;

use super::flags::Remote;
use super::output;
use crate::client::files;
use crate::client::pull::{self, Pulled};
use crate::manifest::Download;
use crate::records::{Version, VersionRef, check_file_name};
use crate::registry::Error;

#[derive(clap::Args)]
pub struct Pull {
    /// The version; a model alone means its latest
    #[arg(value_name = "MODEL@REF")]
    at: VersionRef,
    /// The file to write, whose extension is the default format; or a folder to write into
    #[arg(short, long, env = "STATEHOUSE_OUTPUT", value_name = "PATH", default_value = ".")]
    output: PathBuf,
    #[command(flatten)]
    download: Download,
    /// Another group of the checkpoint, such as `ema` or `optimizer.state`
    #[arg(long, env = "STATEHOUSE_KEY")]
    key: Option<String>,
    #[command(flatten)]
    remote: Remote,
}

impl Pull {
    pub async fn run(self, as_json: bool) -> Result<()> {
        let Self { at, output: path, download, key, remote } = self;
        let mut download = Download { key, ..download };
        let client = remote.client()?;
        let is_original = download.is_original()?;
        let url = client.url(&["models", at.model.as_str(), "versions", &at.reference.to_string()]);
        let version: Version = client.look_up(&url).await?;
        let is_folder = path.is_dir() || path.as_os_str().as_encoded_bytes().ends_with(b"/");
        let mut pulled = Vec::new();
        if is_original {
            for file in &version.summary.files {
                check_file_name(&file.name).map_err(Error::Invalid)?;
                let is_inside = is_folder || version.summary.files.len() > 1;
                let path = if is_inside { path.join(&file.name) } else { path.clone() };
                pulled.push(pull::file(&client, &version, file, path).await?);
            }
        } else {
            download.format = download.format.or(files::format_of(&path).filter(|_| !is_folder));
            let name = format!("{}-v{}.{}", at.model, version.version, download.format.unwrap_or_default().extension());
            let path = if is_folder { path.join(name) } else { path };
            pulled.push(pull::weights(&client, &version, &download, path).await?);
        }
        if as_json {
            let describe =
                |Pulled { path, size, sha256 }| json!({"path": path.to_string_lossy(), "size": size, "sha256": sha256});
            let files: Vec<_> = pulled.into_iter().map(describe).collect();
            output::json(&json!({"model": at.model, "version": version.version, "files": files}))?;
        } else {
            for Pulled { path, size, .. } in pulled {
                output::text(&format!("pulled {} to {}: {}, verified", version.at(), path.display(), ByteSize(size)))?;
            }
        }
        Ok(())
    }
}
