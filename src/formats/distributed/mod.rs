//! Reads what many ranks saved as one checkpoint, whose tensors are views on the ranks' own bytes.
//!
//! A set of files is known by its names, and is then joined whole or refused.

mod dcp;
mod join;
mod names;
mod ranks;
mod safetensors;
mod zero;

use join::Joining;
pub use names::is_rank_file;
pub(super) use names::{Set, sets};

use super::error::{ReadError, Result};
use super::reading::Reading;
use crate::tensor::Value;

/// Who wrote a set.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Writer {
    /// `torch.distributed.checkpoint`, or Megatron through it.
    Dcp,
    DcpSafetensors,
    /// One `torch.save` on each rank.
    Ranks,
    Zero,
}

impl Writer {
    /// Reads the files that `reading` has been given.
    pub fn read(self, reading: &mut Reading) -> Result<Value> {
        reading.is_rank = true;
        let files = Vec::from_iter(reading.found.files.iter().map(|&index| &reading.files[index]));
        let mut joining = Joining::new(reading);
        let (format, root) = match self {
            Self::Dcp => dcp::read(&files, &mut joining)?,
            Self::DcpSafetensors => ("dcp-safetensors", safetensors::read(&files, &mut joining)?),
            Self::Ranks => ("torch-ranks", ranks::read(&files, &mut joining)?),
            Self::Zero => ("deepspeed-zero", zero::read(&files, &mut joining)?),
        };
        joining.check_twins()?;
        reading.found.globals.retain(|global| !is_bookkeeping(global));
        reading.finish(format, root)
    }
}

/// The classes in which the frameworks describe their shards. They are in every such checkpoint, and hold only data.
fn is_bookkeeping(global: &str) -> bool {
    const CLASSES: &str = "DTensor DTensorSpec TensorMeta ShardOrderEntry DeviceMesh _MeshLayout Shard _StridedShard \
        Replicate ShardedTensor ShardedTensorMetadata ShardMetadata ChunkShardingSpec EnumerableShardingSpec \
        _remote_device Metadata \
        MetadataIndex StorageMeta _StorageInfo TensorStorageMetadata BytesStorageMetadata ChunkStorageMetadata \
        TensorProperties MEM_FORMAT_ENCODING _MEM_FORMAT_ENCODING PosixPath ZeroStageEnum LossScaler \
        DynamicLossScaler fragment_address";
    let (module, class) = global.rsplit_once('.').unwrap_or_default();
    ["torch.distributed.", "deepspeed.", "pathlib"].iter().any(|start| module.starts_with(start))
        && CLASSES.split_whitespace().any(|known| known == class)
}

fn incomplete(cause: impl Into<String>) -> ReadError {
    ReadError::IncompleteRanks(cause.into())
}

fn mismatched(cause: impl Into<String>) -> ReadError {
    ReadError::MismatchedRanks(cause.into())
}
