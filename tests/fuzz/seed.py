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


for target, seed in [*torch_seeds(), *other_seeds()]:
    folder = Path(sys.argv[1], target)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / hashlib.sha256(seed).hexdigest()[:16]).write_bytes(seed)
