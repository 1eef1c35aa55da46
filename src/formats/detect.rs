//! Tells formats apart by content, never by name, and says what a file is when it is no checkpoint.

use std::io::BufReader;

use super::error::{ReadError, Result};
use super::reading::Reading;
use super::zip::Archive;
use super::{Foreign, Region, gguf, hdf5, npz, paddle, safetensors, shards, tensorflow, torch};
use crate::records::quoted;
use crate::tensor::Value;

#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Container {
    Zip,
    Gzip,
    Gguf,
    Hdf5,
    Npy,
    Tar,
    TorchLegacy,
    Pickle,
    Safetensors,
    ShardIndex,
    Table,
}

impl Container {
    pub fn detect(file: &Region) -> Result<Self> {
        let head = file.head(4096)?;
        let tail = file.after(file.len().saturating_sub(8)).head(8)?;
        Ok(match head.as_slice() {
            [] => return Err(ReadError::Empty),
            // First, because its leading length can spell any other format's magic.
            _ if safetensors::detect(&head) => Self::Safetensors,
            [b'P', b'K', 3, 4, ..] | [b'P', b'K', 5, 6, ..] => Self::Zip,
            [0x1f, 0x8b, 8, ..] => Self::Gzip,
            _ if head.starts_with(gguf::MAGIC) => Self::Gguf,
            _ if head.starts_with(b"\x89HDF\r\n\x1a\n") => Self::Hdf5,
            _ if head.starts_with(b"\x93NUMPY") => Self::Npy,
            _ if tail == tensorflow::TABLE_MAGIC => Self::Table,
            _ if torch::is_legacy(&head) => Self::TorchLegacy,
            _ if head.get(257..262) == Some(b"ustar") => Self::Tar,
            _ if is_pickle(&head, &tail) => Self::Pickle,
            _ if shards::is_index(file, &head)? => Self::ShardIndex,
            _ => return Err(not_a_checkpoint(&head)),
        })
    }

    pub fn read(self, file: &Region, reading: &mut Reading) -> Result<Value> {
        match self {
            Self::Zip => read_zip(file, reading),
            Self::Gzip => {
                let decoder = flate2::bufread::MultiGzDecoder::new(BufReader::with_capacity(1 << 16, file.reader()));
                let inner = reading.scratch.keep(decoder, "the gzip stream")?;
                match Self::detect(&inner)? {
                    Self::Gzip | Self::ShardIndex => Err(ReadError::Unsupported("decompress this file first".into())),
                    container => container.read(&inner, reading),
                }
            }
            Self::Gguf => gguf::read(file, reading),
            Self::Hdf5 => hdf5::read(file, reading),
            Self::Npy => npz::read_single(file, reading),
            Self::Tar => paddle::read_tar(file, reading),
            Self::TorchLegacy => torch::read_legacy(file, reading),
            Self::Pickle => paddle::read_pickle(file, reading),
            Self::Safetensors => safetensors::read(file, reading),
            Self::ShardIndex => shards::read_index(file, reading),
            Self::Table => tensorflow::read(file, reading),
        }
    }
}

fn read_zip(file: &Region, reading: &mut Reading) -> Result<Value> {
    const KERAS_WEIGHTS: &str = "model.weights.h5";
    let archive = Archive::open(file, reading.scratch)?;
    check_end(&file.after(archive.end), reading)?;
    if let Some(foreign) = Foreign::of_zip(&archive) {
        return torch::read_export(&archive, reading)?.ok_or(ReadError::Foreign(foreign));
    }
    if let Some(folder) = torch::folder(&archive) {
        check_other_entries(&archive, |name| torch::is_record(name, &folder), reading)?;
        torch::read_zip(&archive, &folder, reading)
    } else if let Some(keras) = archive.get(KERAS_WEIGHTS) {
        check_other_entries(&archive, |name| name == KERAS_WEIGHTS, reading)?;
        hdf5::read(&keras.contents(reading.scratch)?, reading)
    } else {
        check_other_entries(&archive, |name| name.ends_with(".npy"), reading)?;
        npz::read(&archive, reading)
    }
}

/// Refuses an archive that holds a checkpoint among the entries that its reader would pass over.
fn check_other_entries(archive: &Archive, is_read: impl Fn(&str) -> bool, reading: &Reading) -> Result<()> {
    let mut checkpoints = Vec::new();
    for entry in archive.entries().filter(|entry| !is_read(&entry.name)) {
        if is_save(&entry.unchecked(reading.scratch)?)? {
            checkpoints.push(&entry.name);
        }
    }
    if checkpoints.is_empty() { Ok(()) } else { Err(ReadError::Wrapped("zip", quoted(checkpoints))) }
}

/// Whether some bytes are in a format that holds tensors, be it one that is read or not.
pub(super) fn is_save(file: &Region) -> Result<bool> {
    match Container::detect(file) {
        Ok(_) => Ok(true),
        Err(ReadError::Foreign(foreign)) => Ok(foreign.holds_weights),
        Err(error @ ReadError::Spool(_)) => Err(error),
        Err(_) => Ok(false),
    }
}

/// Accounts for what follows the end of a save. Padding is nothing, and a second save is refused.
pub(super) fn check_end(rest: &Region, reading: &mut Reading) -> Result<()> {
    let mut is_padding = true;
    rest.for_each_block(|block| is_padding &= block.iter().all(|byte| *byte == 0 || byte.is_ascii_whitespace()))?;
    if is_padding {
        return Ok(());
    }
    if is_save(rest)? {
        return Err(ReadError::SeveralSaves);
    }
    let message = format!("{} bytes follow the end of the checkpoint; only the original holds them", rest.len());
    reading.warn("trailing_bytes", message);
    Ok(())
}

/// Protocols 0 and 1 have no header: they are known by how a container starts, and by the final STOP.
fn is_pickle(head: &[u8], tail: &[u8]) -> bool {
    let starts: [&[u8]; 6] = [b"(dp", b"(lp", b"}q", b"]q", b"ccollections\n", b"ccopy_reg\n"];
    matches!(head, [0x80, 2..=5, ..]) || (starts.iter().any(|start| head.starts_with(start)) && tail.ends_with(b"."))
}

fn not_a_checkpoint(head: &[u8]) -> ReadError {
    if let Some(foreign) = Foreign::of(head) {
        return ReadError::Foreign(foreign);
    }
    let text = String::from_utf8_lossy(head).to_lowercase();
    let text = text.trim_start_matches(['\u{feff}', ' ', '\t', '\r', '\n']);
    let is_text = !head.iter().any(|&byte| byte < 9) && text.matches('\u{fffd}').count() < 2;
    ReadError::NotACheckpoint(match head {
        _ if text.starts_with("version https://git-lfs") => return ReadError::LfsPointer,
        _ if text.starts_with("<?xml") && !text.contains("<html") => "an XML document, probably an error page",
        _ if is_text && text.starts_with('<') => "an HTML page, probably an error or a login page",
        _ if is_text && text.starts_with(['{', '[']) => "a JSON document, perhaps an error page",
        [0x28, 0xb5, 0x2f, 0xfd, ..] | [0xfd, b'7', b'z', ..] | [b'B', b'Z', b'h', ..] | [b'7', b'z', 0xbc, ..] => {
            return ReadError::Compressed;
        }
        _ if tensorflow::starts_like_index(head) => return ReadError::Truncated("the TensorFlow index".into()),
        _ if is_text => "plain text",
        _ => return ReadError::Unrecognized,
    })
}
