//! The local files that a command reads, under the names that a version gives them, and the one that it writes.

use std::collections::HashSet;
use std::ffi::{OsStr, OsString};
use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use futures_util::TryStreamExt;

use super::{Failure, progress};
use crate::cpu;
use crate::formats::write::Format;
use crate::formats::{Region, Upload, UploadedFile, limits};
use crate::records::{Digest, Sha256, check_file_name};

/// Opens files and folders, and leaves their SHA-256s zero. A file is named as it is; those in a folder, by their path
/// within it.
pub fn list(paths: &[PathBuf]) -> Result<Upload> {
    let mut files = Vec::new();
    for path in paths {
        let name = if path.is_dir() { Path::new("") } else { Path::new(path.file_name().unwrap_or_default()) };
        find(path, name, &mut files)?;
    }
    ensure!(!files.is_empty(), "there is no file in that folder, hidden ones aside");
    let mut names = HashSet::new();
    if let Some(UploadedFile { name, .. }) = files.iter().find(|file| !names.insert(&file.name)) {
        bail!(Failure::usage(format!("two files are named `{name}`; give the folder that holds both instead")));
    }
    Ok(Upload { files })
}

/// Gives files their SHA-256s.
pub async fn hash(found: Upload) -> Result<Upload> {
    let bar = progress::bar("hashing", found.size());
    let hash = move |UploadedFile { name, region, .. }| {
        let mut hasher = Sha256::new();
        let absorb = |block: &[u8]| {
            hasher.update(block);
            bar.inc(block.len() as u64);
        };
        region.for_each_block(absorb).with_context(|| format!("cannot read {name}"))?;
        anyhow::Ok(UploadedFile { name, region, sha256: hasher.finish() })
    };
    Ok(Upload { files: cpu::map(found.files.into_iter().map(|file| vec![file]).collect(), hash).try_concat().await? })
}

/// Links are followed, since a Hugging Face snapshot is made of them. Hidden entries, such as `.git`, are left out,
/// except for a distributed checkpoint's `.metadata`.
fn find(path: &Path, name: &Path, found: &mut Vec<UploadedFile>) -> Result<()> {
    let unreadable = || format!("cannot read {}", path.display());
    let metadata = fs::metadata(path).with_context(unreadable)?;
    if metadata.is_dir() {
        let entries = fs::read_dir(path).and_then(|entries| entries.map(|entry| Ok(entry?.file_name())).collect());
        let mut entries: Vec<_> = entries.with_context(unreadable)?;
        let is_metadata = |entry: &OsStr| entry == ".metadata" && !path.join(entry).is_dir();
        entries.retain(|entry: &OsString| !entry.as_encoded_bytes().starts_with(b".") || is_metadata(entry));
        entries.sort();
        return entries.iter().try_for_each(|entry| find(&path.join(entry), &name.join(entry), found));
    }
    ensure!(metadata.is_file(), "{} is not a regular file; it is read twice, so save it first", path.display());
    let name = name.to_str().with_context(|| format!("the name of {} is not UTF-8", path.display()))?;
    check_file_name(name).map_err(|detail| Failure::new("invalid_request", detail).with_status(400))?;
    ensure!(found.len() < limits::FILES, Failure::usage(format!("the files are over the limit of {}", limits::FILES)));
    let region = File::open(path).and_then(Region::whole).with_context(unreadable)?;
    found.push(UploadedFile { name: name.into(), region, sha256: Digest([0; 32]) });
    Ok(())
}

/// The format that a file's extension stands for.
pub fn format_of(path: &Path) -> Option<Format> {
    match path.extension()?.to_str()?.to_lowercase().as_str() {
        "safetensors" => Some(Format::Safetensors),
        "pt" | "pth" | "bin" | "ckpt" => Some(Format::Pt),
        "npz" => Some(Format::Npz),
        _ => None,
    }
}

/// Where a finished file is renamed to, in a folder that now exists. A rename would replace a link or a device
/// itself, so the first is followed and the second refused.
pub fn destination(path: &Path) -> Result<PathBuf> {
    if path == Path::new("-") || path.exists() && !path.is_file() {
        bail!(Failure::usage(format!("the output must be a regular file, and {} is not one", path.display())));
    }
    let unwritable = || format!("cannot write {}", path.display());
    let path = if path.exists() { path.canonicalize() } else { std::path::absolute(path) }.with_context(unwritable)?;
    path.parent().map(fs::create_dir_all).transpose().with_context(unwritable)?;
    Ok(path)
}
