"""The sizes that other codings give to the difference between two safetensors files of bf16 weights."""

from pathlib import Path

import numpy as np
import zstandard


def _values(file: Path) -> np.ndarray:
    data = np.fromfile(file, np.uint8)
    return data[8 + int.from_bytes(data[:8].tobytes(), "little") :].view(np.uint16)


def index_and_value(old: Path, new: Path) -> int:
    """A 32-bit index and the new value, for each element that changed."""
    return 6 * int(np.count_nonzero(_values(old) != _values(new)))


def xor_and_zstd(old: Path, new: Path) -> int:
    return len(zstandard.ZstdCompressor(level=3).compress((_values(old) ^ _values(new)).tobytes()))
