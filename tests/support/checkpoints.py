"""Small checkpoints written by real PyTorch, and exact comparison of tensors."""

import io
import tarfile
from pathlib import Path
from types import SimpleNamespace

import safetensors.torch
import torch
from torch import nn


class Net(nn.Module):
    """A small network with a convolution, batch statistics and an integer buffer."""

    def __init__(self, seed=0):
        super().__init__()
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(seed)
            self.conv = nn.Conv2d(3, 4, 3)
            self.bn = nn.BatchNorm2d(4)
            self.fc = nn.Linear(4, 2)
            self(torch.randn(8, 3, 5, 5))

    def forward(self, x):
        return self.fc(self.bn(self.conv(x)).mean((2, 3)))


def state(seed=0):
    return Net(seed).state_dict()


def randn(*shape, seed=0, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=dtype)


def stepped_adam(net):
    """An optimizer that holds moments for every parameter, and has not changed any."""
    optimizer = torch.optim.Adam(net.parameters(), lr=0.0)
    sum(p.square().sum() for p in net.parameters()).backward()
    optimizer.step()
    optimizer.zero_grad()
    return optimizer


def prefixed(prefix, weights):
    return {prefix + name: tensor for name, tensor in weights.items()}


def cast(weights, dtype):
    return {name: t.to(dtype) if t.is_floating_point() else t for name, t in weights.items()}


def saved(value, **options):
    buffer = io.BytesIO()
    torch.save(value, buffer, **options)
    return buffer.getvalue()


def loaded(data):
    return torch.load(io.BytesIO(data), weights_only=True)


def raw(tensor):
    """A tensor's values as row-major little-endian bytes."""
    dense = torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor.detach())
    return dense.reshape(-1).view(torch.uint8).numpy().tobytes()


def assert_same(actual, expected):
    """The same names, dtypes and shapes, and the same values bit for bit."""
    assert sorted(actual) == sorted(expected)
    for name, want in expected.items():
        got = actual[name]
        assert (name, got.dtype, got.shape) == (name, want.dtype, want.shape)
        same = raw(got) == raw(want)
        assert same, f"{name} differs:\n{got}\n{want}"


def written_by(library):
    """The files of a fixture that a real library wrote, by name."""
    folder = Path(__file__).parents[1] / "fixtures/libraries/files" / library
    return {file.name: file.read_bytes() for file in sorted(folder.iterdir())}


def saved_by_ranks(case):
    """A fixture that a real framework wrote on six ranks: its files by name, and the tensors that it gathered."""
    with tarfile.open(Path(__file__).parents[1] / f"fixtures/distributed/files/{case}.tar.xz") as archive:
        members = {member.name: archive.extractfile(member).read() for member in archive}

    def under(folder):
        return {name.removeprefix(folder): data for name, data in members.items() if name.startswith(folder)}

    weights, moments = (safetensors.torch.load(members[f"{name}.safetensors"]) for name in ("weights", "moments"))
    return SimpleNamespace(files=under("saved/"), other_run=under("other/"), weights=weights, moments=moments)
