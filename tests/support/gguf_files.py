"""GGUF files, written by llama.cpp's own package."""

import tempfile
from pathlib import Path

import gguf
import numpy as np


def gguf_files(arrays, quantized=(), alignment=None, **options):
    """By name. A tensor of random blocks follows the arrays for each quantized type, under that type's name."""
    with tempfile.TemporaryDirectory() as folder:
        writer = gguf.GGUFWriter(Path(folder, "m.gguf"), "llama", **options)
        writer.add_block_count(2)
        writer.add_token_list(["a", "b"])
        writer.add_token_scores([0.5, 1.5])
        if alignment:
            writer.add_custom_alignment(alignment)
        for name, array in arrays.items():
            is_bf16 = array.dtype == np.uint16
            writer.add_tensor(name, array, raw_dtype=gguf.GGMLQuantizationType.BF16 if is_bf16 else None)
        for name in quantized:
            kind = gguf.GGMLQuantizationType[name]
            blocks = np.random.default_rng(kind.value).integers(1, 9, (5, 7 * gguf.GGML_QUANT_SIZES[kind][1]), np.uint8)
            writer.add_tensor(name, blocks, raw_dtype=kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return {path.name: path.read_bytes() for path in sorted(Path(folder).iterdir())}


def gguf_file(arrays, **options):
    return gguf_files(arrays, **options)["m.gguf"]
