"""Distributed checkpoints of any size, laid out by one process as the frameworks' ranks lay them out."""

import pickle

import torch
from torch.distributed.checkpoint.filesystem import _StorageInfo
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    Metadata,
    MetadataIndex,
    TensorProperties,
    TensorStorageMetadata,
)

from .checkpoints import saved


def dcp_files(weights, ranks, axes=None):
    """Each tensor is cut along its axis in `axes`, or its first."""
    files = {}
    metadata = Metadata({}, {name: (name,) for name in weights}, {})
    for name, tensor in weights.items():
        axis = (axes or {}).get(name, 0)
        origin = [0] * tensor.ndim
        chunks = []
        for rank, piece in enumerate(tensor.chunk(ranks, axis)):
            path = f"__{rank}_0.distcp"
            data = saved(piece.clone(memory_format=torch.contiguous_format))
            place = _StorageInfo(path, len(files.get(path, b"")), len(data))
            files[path] = files.get(path, b"") + data
            metadata.storage_data[MetadataIndex(name, origin)] = place
            chunks.append(ChunkStorageMetadata(torch.Size(origin), piece.shape))
            origin[axis] += piece.shape[axis]
        metadata.state_dict_metadata[name] = TensorStorageMetadata(TensorProperties(tensor.dtype), tensor.shape, chunks)
    return files | {".metadata": pickle.dumps(metadata)}


def zero_3_files(weights, ranks):
    padded = [torch.nn.functional.pad(it.flatten(), (0, -it.numel() % ranks)) for it in weights.values()]
    model = {
        "module": {name: torch.empty(0) for name in weights},
        "param_shapes": [{name: tensor.shape for name, tensor in weights.items()}],
    }
    files = {}
    for rank in range(ranks):
        flat = torch.cat([tensor.chunk(ranks)[rank] for tensor in padded])
        optimizer = {"zero_stage": 3, "partition_count": ranks, "fp32_flat_groups": [flat]}
        files[f"zero_pp_rank_{rank}_mp_rank_00_optim_states.pt"] = saved({"optimizer_state_dict": optimizer})
        files[f"zero_pp_rank_{rank}_mp_rank_00_model_states.pt"] = saved(model)
    return files


def write_files(folder, files):
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    return folder
