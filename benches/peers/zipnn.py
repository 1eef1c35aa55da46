"""ZipNN, which compresses each file by itself."""

from pathlib import Path

from zipnn import ZipNN

from ..measure import check


def compressed_size(file: Path, dtype: str) -> int:
    """The size of the whole file as a stream of `dtype`. The few bytes after the last whole word stay raw."""
    data = file.read_bytes()
    # Tensors must start on a word for the byte planes to line up, and a safetensors header need not end on one.
    head = len(data) % 4 if file.suffix == ".safetensors" else 0
    words = data[head : head + (len(data) - head) // 4 * 4]
    codec = ZipNN(input_format="byte", bytearray_dtype=dtype)
    # It reorders its input in place.
    packed = codec.compress(bytearray(words))
    check(codec.decompress(packed) == words, f"ZipNN did not give {file} back")
    return len(packed) + len(data) - len(words)
