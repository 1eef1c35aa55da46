"""Write a starting corpus for each fuzz target into the folder given."""

import collections
import hashlib
import io
import lzma
import pickle
import sys
import zipfile
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
import torch.distributed as dist
from support import packets
from support.checkpoints import loaded, saved_by_ranks
from support.gguf_files import gguf_file
from support.ranks import dcp_files, zero_3_files
from torch.distributed._shard import sharded_tensor
from torch.distributed._shard.sharding_spec import ChunkShardingSpec
from torch.distributed.tensor import DTensor, Replicate, Shard, init_device_mesh
from torch.distributed.tensor.placement_types import _StridedShard
from torch.testing._internal.distributed.fake_pg import FakeStore

FIXTURES = Path(__file__).parent.parent / "fixtures" / "frameworks" / "files"


def written(write):
    buffer = io.BytesIO()
    write(buffer)
    return buffer.getvalue()


def contents(path):
    return lzma.decompress(path.read_bytes()) if path.suffix == ".xz" else path.read_bytes()


def torch_seeds():
    net = torch.nn.DataParallel(torch.nn.Sequential(torch.nn.Linear(2, 3), torch.nn.BatchNorm1d(3)))
    grid = torch.arange(24.0).reshape(2, 3, 4)
    views = {"t": grid.permute(2, 0, 1), "c": grid.cfloat().conj(), "u": grid.to(torch.uint16), "s": grid.to_sparse()}
    for value in (net, {"model": net.state_dict(), "loss": np.float32(1), "set": {1}}, views):
        for protocol in (0, 1, 2, 4):
            archive = written(lambda f, v=value, p=protocol: torch.save(v, f, pickle_protocol=p))
            yield "archives", archive
            yield "torch_zip", zipfile.ZipFile(io.BytesIO(archive)).read("archive/data.pkl")
        yield "torch_legacy", written(lambda f, v=value: torch.save(v, f, _use_new_zipfile_serialization=False))[15:]
    yield "archives", written(lambda f: torch.jit.save(torch.jit.script(net.module), f))
    yield "pickle", pickle.dumps(net.state_dict(), 4)[2:]
    yield "safetensors", safetensors.torch.save({"a": grid, "b": grid.half(), "e": torch.zeros(0)}, {"k": "v"})


def other_seeds():
    for array in (np.ones((2, 3), ">f4", order="F"), np.array(None), np.array("text"), np.zeros(2, "i4,f4")):
        yield "npy", written(lambda f, a=array: np.save(f, a))[6:]
        for protocol in (0, 2, 5):
            yield "pickle", pickle.dumps(collections.OrderedDict(w=array), protocol)
    yield "gguf", gguf_file({"w": np.ones((2, 3), np.float32)}, quantized=["Q8_0"])[4:]
    for path in filter(Path.is_file, FIXTURES.glob("*/*")):
        data = contents(path)
        if data.startswith(b"\x89HDF"):
            yield "hdf5", data[8:]
        elif data.startswith(b"\x80") and "paddle" in path.parent.name:
            yield "pickle", data[2:]
        elif data.startswith((b"PK", b"\x1f\x8b")) or data[257:262] == b"ustar":
            yield "archives", data
        elif ".index" in path.name:
            # The first block ends at its restart array and trailer, just before the empty metaindex block.
            block = data[: data.rfind(b"\0\0\0\0\1\0\0\0\0\xc0\xf2\xa1\xb0") - 5]
            for shard in path.parent.glob("*.data-00000-of-00001*"):
                yield "tf_index", contents(shard)[:8192].ljust(8192, b"\0") + block
    yield "metric_log", b'\xef\xbb\xbfStep;loss;"a;b"\r\n1;0,5;\r\n2;;1e-3\r\n'
    yield "metric_log", b'{"log_history": [{"step": 1, "loss": NaN, "x": {"y": -Infinity}}]}'
    yield "metric_log", b'{"name": "loss", "value": 1.5, "count": 2, "step": 1, "rank": 0}\n{"epoch": 0.5, "a": "\\""}'


def distributed_seeds():
    def pickled(value):
        return zipfile.ZipFile(io.BytesIO(written(lambda f: torch.save(value, f)))).read("archive/data.pkl")

    def joined(files):
        return "distributed", b"".join(name.encode() + b"\n--\n" + data + b"\n--\n" for name, data in files.items())

    weights = {"a": torch.randn(3, 4), "optimizer.state.m.a": torch.randn(2)}
    yield joined(dcp_files(weights, ranks=2, axes={"a": 1}))
    yield joined({name: pickled(loaded(data)) for name, data in zero_3_files(weights, ranks=2).items()})
    yield joined(saved_by_ranks("dcp-even").files)
    yield joined(saved_by_ranks("dcp-safetensors").files)
    slots = {"state": {0: {"step": torch.ones(()), "exp_avg": torch.ones(8)}}, "param_groups": []}
    optimizer = {"single_partition_of_fp32_groups": [torch.ones(8)], "base_optimizer_state": slots}
    optimizer |= {"partition_count": [2], "param_alignment_paddings": [[2, 0]]}
    model = {"module": weights, "param_shapes": [{name: it.shape for name, it in weights.items()}], "shared_params": {}}
    rank = pickled({"optimizer_state_dict": optimizer})
    ranks = {f"zero_pp_rank_{index}_mp_rank_00_optim_states.pt": rank for index in range(2)}
    yield joined(ranks | {"mp_rank_00_model_states.pt": pickled(model)})

    # A process group whose other ranks are imagined opens no socket.
    grids, lists = {}, {}
    for index in range(4):
        dist.init_process_group("fake", rank=index, world_size=4, store=FakeStore())
        mesh = init_device_mesh("cpu", (2, 2))
        layouts = {"s": [_StridedShard(0, split_factor=2), Shard(0)], "r": [Replicate(), Shard(1)]}
        grid = {name: DTensor.from_local(torch.ones(2, 2), mesh, placements) for name, placements in layouts.items()}
        grids[f"model_world_size_4_rank_{index}.pt"] = pickled(grid | {"step": 1, "b": torch.ones(2)})
        spec = ChunkShardingSpec(dim=0, placements=[f"rank:{other}/cpu" for other in range(4)])
        lists[f"rank{index}.pt"] = pickled({"w": sharded_tensor.ones(spec, 7, 2)})
        dist.destroy_process_group()
    yield joined(grids)
    yield joined(lists)


def packet_seeds():
    def section(contents):
        return len(contents).to_bytes(4, "little") + contents

    # A zstd frame of 16 equal bytes, and a code tree of 16 bytes with a fork, a leaf and rare ones.
    frame = bytes.fromhex("28b52ffd2010830000") + b"\1"
    tree = bytes([0, 1, 2, 2, 0b101, 0, 3, 4])
    for coded in (bytes(16), frame, tree):
        encodings = {
            16: [b"\0" + bytes(16), b"\1" + frame],
            64: [b"\2\4\1" + section(coded) * 4, b"\3\4\1\x17\0" + section(coded) + bytes(24)],
            256: [b"\4\2\1\7\x10\0\0\0" + section(coded) * 2 + bytes(32)],
        }
        for size, encoded in ((size, encoded) for size, each in encodings.items() for encoded in each):
            yield "packets", packets.name("a") + packets.chunk(bytes(32), size, encoded, base=bytes(32))


for target, seed in [*torch_seeds(), *other_seeds(), *distributed_seeds(), *packet_seeds()]:
    folder = Path(sys.argv[1], target)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / hashlib.sha256(seed).hexdigest()[:16]).write_bytes(seed)
