//! Tells formats apart by content, never by name, and says what a file is when it is no checkpoint.

use std::io::BufReader;

use super::error::{ReadError, Result};
use super::reading::Reading;
use super::zip::Archive;
use super::{Region, hdf5, npz, paddle, safetensors, sharded, tensorflow, torch};
use crate::tensor::Value;

#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Container {
    Zip,
    Gzip,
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
            _ if head.starts_with(b"\x89HDF\r\n\x1a\n") => Self::Hdf5,
            _ if head.starts_with(b"\x93NUMPY") => Self::Npy,
            _ if tail == tensorflow::TABLE_MAGIC => Self::Table,
            _ if torch::is_legacy(&head) => Self::TorchLegacy,
            _ if head.get(257..262) == Some(b"ustar") => Self::Tar,
            _ if is_pickle(&head, &tail) => Self::Pickle,
            _ if sharded::detect(file, &head)? => Self::ShardIndex,
            _ => return Err(impostor(&head)),
        })
    }

    pub fn read(self, file: &Region, reading: &mut Reading) -> Result<Value> {
        match self {
            Self::Zip => {
                let archive = Archive::open(file, reading.scratch)?;
                match (torch::folder(&archive), archive.get("model.weights.h5")) {
                    (Some(folder), _) => torch::read_zip(&archive, &folder, reading),
                    (None, Some(keras)) => hdf5::read(&keras.contents(reading.scratch)?, reading),
                    (None, None) => npz::read(&archive, reading),
                }
            }
            Self::Gzip => {
                let decoder = flate2::bufread::MultiGzDecoder::new(BufReader::with_capacity(1 << 16, file.reader()));
                let inner = reading.scratch.keep(decoder, "the gzip stream")?;
                match Self::detect(&inner)? {
                    Self::Gzip | Self::ShardIndex => Err(ReadError::Unsupported("decompress this file first".into())),
                    container => container.read(&inner, reading),
                }
            }
            Self::Hdf5 => hdf5::read(file, reading),
            Self::Npy => npz::read_single(file, reading),
            Self::Tar => paddle::read_tar(file, reading),
            Self::TorchLegacy => torch::read_legacy(file, reading),
            Self::Pickle => paddle::read_pickle(file, reading),
            Self::Safetensors => safetensors::read(file, reading),
            Self::ShardIndex => sharded::read(file, reading),
            Self::Table => tensorflow::read(file, reading),
        }
    }
}

/// Protocols 0 and 1 have no header: they are known by how a container starts, and by the final STOP.
fn is_pickle(head: &[u8], tail: &[u8]) -> bool {
    let starts: [&[u8]; 6] = [b"(dp", b"(lp", b"}q", b"]q", b"ccollections\n", b"ccopy_reg\n"];
    matches!(head, [0x80, 2..=5, ..]) || (starts.iter().any(|start| head.starts_with(start)) && tail.ends_with(b"."))
}

fn impostor(head: &[u8]) -> ReadError {
    let text = String::from_utf8_lossy(head).to_lowercase();
    let text = text.trim_start_matches(['\u{feff}', ' ', '\t', '\r', '\n']);
    let is_text = !head.iter().any(|&byte| byte < 9) && text.matches('\u{fffd}').count() < 2;
    ReadError::NotACheckpoint(match head {
        _ if text.starts_with("version https://git-lfs") => return ReadError::LfsPointer,
        _ if text.starts_with("<?xml") && !text.contains("<html") => "an XML document, probably an error page",
        _ if is_text && text.starts_with('<') => "an HTML page, probably an error or a login page",
        _ if is_text && text.starts_with(['{', '[']) => "a JSON document, perhaps an error page",
        [b'G', b'G', b'U', b'F', ..] => "a GGUF model",
        [_, _, _, _, b'T', b'F', b'L', b'3', ..] => "a TensorFlow Lite model",
        [0x28, 0xb5, 0x2f, 0xfd, ..] | [0xfd, b'7', b'z', ..] | [b'B', b'Z', b'h', ..] | [b'7', b'z', 0xbc, ..] => {
            "a compressed archive that must be unpacked first"
        }
        _ if tensorflow::starts_like_index(head) => return ReadError::Truncated("the TensorFlow index".into()),
        _ if is_text => "plain text",
        _ => return ReadError::Unrecognized,
    })
}
