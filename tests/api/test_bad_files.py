"""Files that are not checkpoints, or are damaged, get a 4xx that says which it is."""

import gzip
import io
import json
import random
import tarfile

import pytest
import safetensors.torch
from support.checkpoints import randn, saved, state
from support.client import problem
from support.crafted import safetensors_file, with_entry, zipped


def oldest_torch_format():
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w", format=tarfile.PAX_FORMAT) as archive:
        for name in ("sys_info", "pickle", "tensors", "storages"):
            archive.addfile(tarfile.TarInfo(name))
    return buffer.getvalue()


ONE = saved({"w": randn(4)})
BAD = {
    "LFS pointer": (b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"a" * 64 + b"\nsize 9\n", "git lfs"),
    "HTML page": (b"\n<!DOCTYPE html>\n<html><body>Sign in</body></html>", "HTML"),
    "JSON error": (b'{"error": "Entry not found"}', "JSON"),
    "empty": (b"", "empty"),
    "no tensors": (saved({"epoch": 3, "model": {}}), "no tensors"),
    "None": (saved(None), "no tensors"),
    "noise": (random.Random(0).randbytes(5000), "format"),
    "another zip": (zipped({"notes.txt": b"hello"}), "zip"),
    "oldest torch format": (oldest_torch_format(), "tar"),
    "missing storage": (with_entry(ONE, "data/0", None), "storage `0` is missing"),
    "short storage": (with_entry(ONE, "data/0", bytes(15)), "storage"),
    "broken pickle": (with_entry(ONE, "data.pkl", b"\x80\x02\xff."), "pickle"),
}


@pytest.mark.parametrize(("body", "mention"), BAD.values(), ids=BAD)
def test_the_refusal_says_what_the_file_is(embedded, model, body, mention):
    problem(embedded.upload(model, body), 422 if body else 400, mention)
    problem(embedded.get(f"/v1/models/{model}"), 404)


WHOLE = {
    "zip": saved(state()),
    "legacy": saved(state(), _use_new_zipfile_serialization=False),
    "safetensors": safetensors.torch.save(state()),
    "gzip": gzip.compress(saved(state())),
}


@pytest.mark.parametrize("body", WHOLE.values(), ids=WHOLE)
def test_a_file_cut_anywhere_is_called_truncated(embedded, model, body):
    for length in [*range(40, len(body), len(body) // 15), len(body) - 1]:
        problem(embedded.upload(model, body[:length]), 422, "truncated")


def entry(first, last, shape=(2,), dtype="F32"):
    return {"dtype": dtype, "shape": shape, "data_offsets": [first, last]}


MALFORMED = {
    "overlap": {"a": entry(0, 8), "bad": entry(4, 16, [3])},
    "gap": {"a": entry(0, 4, [1]), "bad": entry(8, 16)},
    "shape and size differ": {"bad": entry(0, 16, [3])},
    "shape overflows": {"bad": entry(0, 16, [2**62 + 1, 4])},
    "backwards": {"bad": entry(16, 0, [4])},
    "unknown dtype": {"bad": entry(0, 16, [4], "F33")},
}


@pytest.mark.parametrize("header", MALFORMED.values(), ids=MALFORMED)
def test_safetensors_that_its_own_library_rejects_is_refused_by_tensor_name(embedded, model, header):
    body = safetensors_file(json.dumps(header).encode(), bytes(16))
    with pytest.raises(safetensors.SafetensorError):
        safetensors.torch.load(body)
    problem(embedded.upload(model, body), 422, "`bad`")
