"""GGUF, as llama.cpp's package writes it."""

import gguf
import numpy as np
import pytest
import safetensors.torch
import torch
from support.checkpoints import assert_same, randn, saved, state
from support.client import problem, warned, warning_codes
from support.gguf_files import gguf_file, gguf_files

PLAIN = {
    "token_embd.weight": randn(5, 3).half(),
    "blk.0.attn_norm.weight": randn(3),
    "blk.0.ffn_up.weight": randn(2, 3, 4).bfloat16(),
    "f64": randn(2).double(),
    **{f"i{bits}": torch.arange(-3, 3, dtype=getattr(torch, f"int{bits}")) for bits in (8, 16, 32, 64)},
}
ARRAYS = {name: (t.view(torch.uint16) if t.dtype == torch.bfloat16 else t).numpy() for name, t in PLAIN.items()}
# Q8_1 is only used while computing, and the package and ggml disagree on its size.
QUANTIZED = [kind.name for kind, (values, _) in gguf.GGML_QUANT_SIZES.items() if values > 1 and kind.name != "Q8_1"]


@pytest.mark.parametrize("alignment", [None, 8, 4096])
def test_plain_tensors_are_decoded(embedded, model, alignment):
    file = gguf_file(ARRAYS, alignment=alignment)
    version = embedded.publish(model, file)
    assert (version["format"], version["warnings"]) == ("gguf", [])
    assert_same(embedded.weights(model), PLAIN)
    assert embedded.original(model) == file
    stated = version["provenance"]["values"]["__metadata__"]
    assert (stated["general.architecture"], stated["llama.block_count"]) == ("llama", "2")


def test_quantized_tensors_are_listed_and_only_the_original_has_them(embedded, model):
    file = gguf_file(ARRAYS, quantized=QUANTIZED)
    version = embedded.publish(model, file)
    assert version["weights"]["opaque"] == {"quantized": len(QUANTIZED)}
    assert warning_codes(version) == ["opaque_entries"]
    assert {name for name, row in embedded.tensors(model).items() if row.get("kind") == "quantized"} == {*QUANTIZED}
    problem(embedded.download(model), 422, "quantized", "format=original")
    assert_same(embedded.weights(model, exclude=QUANTIZED), PLAIN)
    assert embedded.original(model) == file


@pytest.mark.parametrize("kind", QUANTIZED)
def test_each_quantized_type_has_its_size(embedded, model, kind):
    file = gguf_file({"w": np.ones(8, np.float32)}, quantized=[kind]).rstrip(b"\0")
    assert "trailing_bytes" not in warning_codes(embedded.publish(model, file))
    problem(embedded.upload(model, file[:-1]), 422, kind, code="truncated")


def test_a_split_model_is_read_whole_or_refused(embedded, model):
    files = gguf_files(ARRAYS, split_max_tensors=3)
    assert embedded.publish_files(model, files)["format"] == "gguf-sharded"
    assert_same(embedded.weights(model), PLAIN)
    first, second, _ = files
    problem(embedded.upload_files(model, {name: files[name] for name in (first, second)}), 422, "00003-of-00003")
    problem(embedded.upload(model, files[first]), 422, "one of a model's 3")


def test_beside_a_checkpoint_it_stays_a_side_file(embedded, model):
    version = embedded.publish_files(model, {"a.gguf": gguf_file(ARRAYS), "epoch_3.pt": saved(state())})
    assert_same(embedded.weights(model), state())
    assert "`a.gguf`" in warned(version)
    files = {"a.gguf": gguf_file(ARRAYS), "model.safetensors": safetensors.torch.save(state())}
    embedded.publish_files(model, files, weights="a.gguf")
    assert_same(embedded.weights(model), PLAIN)


def test_other_kinds_and_damaged_files_are_refused_by_cause(embedded, model):
    file = gguf_file({"w": np.ones(8, np.float32)})
    problem(
        embedded.upload(model, gguf_file({"w": np.ones(8, np.float32)}, endianess=gguf.GGUFEndian.BIG)), 422, "endian"
    )
    problem(embedded.upload(model, file[:4] + b"\1" + file[5:]), 422, "version 1")
    problem(embedded.upload(model, file[:60]), 422, "header", code="truncated")
    problem(embedded.upload(model, file[:8] + bytes([255] * 8) + file[16:]), 422, "number of tensors")
    kind = file.index(b"\1\0\0\0\0\0\0\0w") + 21
    problem(embedded.upload(model, file[:kind] + b"\x63" + file[kind + 1 :]), 422, "`w`", "type 99")
