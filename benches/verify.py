"""Checks of what was downloaded. They run outside the timings, and a failure voids the section."""

import subprocess
from collections.abc import Mapping
from pathlib import Path

import safetensors.torch
import torch

from .measure import CURL, check, curl


def same_bytes(url: str, file: Path) -> None:
    with subprocess.Popen([*CURL, url], stdout=subprocess.PIPE) as download:
        compared = subprocess.run(["cmp", "-", file], stdin=download.stdout)
    check(download.returncode == 0 and compared.returncode == 0, f"{url} differs from {file}")


def same_weights(url: str, expected: Mapping[str, torch.Tensor], file: Path) -> None:
    """Download to `file`, load it as its suffix says, and compare names, dtypes, shapes and bits."""
    curl("--output", file, url)
    got = torch.load(file, weights_only=True, mmap=True) if file.suffix == ".pt" else safetensors.torch.load_file(file)
    file.unlink()
    same_tensors(got, expected, url)


def same_tensors(got: Mapping[str, torch.Tensor], expected: Mapping[str, torch.Tensor], source: str) -> None:
    check(got.keys() == expected.keys(), f"{source} has other names")
    for name, want in expected.items():
        check((got[name].dtype, got[name].shape) == (want.dtype, want.shape), f"{source}: {name} has another layout")
        bits = {2: torch.int16, 4: torch.int32}[want.element_size()]
        check(torch.equal(got[name].view(bits), want.view(bits)), f"{source}: {name} has other values")


def weights_of(file: Path) -> dict[str, torch.Tensor]:
    """PyTorch's own reading of a DDP checkpoint."""
    state = torch.load(file, weights_only=True, mmap=True)["model_state_dict"]
    return {name.removeprefix("module."): tensor for name, tensor in state.items()}
