"""The ways that a PyTorch checkpoint is laid out on disk."""

import collections
import gzip
import io
import pickle
import zipfile

import numpy as np
import pytest
import torch
import torch.utils.serialization
from support.checkpoints import assert_same, loaded, randn, saved, state
from support.client import problem
from support.crafted import Call, entries, python2_pickle, with_entry, zipped

LEGACY = {"_use_new_zipfile_serialization": False}
WEIGHTS = state() | {"wide": randn(300_001), "half": randn(5).half()}


def assert_reads(server, model, body, weights=WEIGHTS):
    version = server.publish(model, body)
    assert_same(server.weights(model), weights)
    assert server.original(model) == body
    return version


@pytest.mark.parametrize("protocol", range(1, 6))
@pytest.mark.parametrize(("format", "options"), [("torch-zip", {}), ("torch-legacy", LEGACY)], ids=["zip", "legacy"])
def test_torch_save_with_any_pickle_protocol(embedded, model, protocol, format, options):
    checkpoint = {"model": WEIGHTS, "values": [b"\xff", {1}, frozenset([2]), bytearray(b"x"), 2**70, -1.5, "\u00e9\n"]}
    body = saved(checkpoint, pickle_protocol=protocol, **options)
    assert assert_reads(embedded, model, body)["format"] == format


def test_a_file_name_of_any_length(embedded, model, tmp_path):
    """PyTorch starts each zip entry's name with the file's."""
    weights = {"w": randn(3)}
    for length in range(1, 66):
        path = tmp_path / f"{'a' * length}.pt"
        torch.save(weights, path)
        assert_reads(embedded, model, path.read_bytes(), weights)


@pytest.mark.parametrize("protocol", range(6))
def test_numpy_arrays_with_any_pickle_protocol(embedded, model, protocol):
    weights = {"c": randn(3, 400), "fortran": randn(4, 3).t(), "every byte": torch.arange(256).to(torch.uint8)}
    arrays = {name: tensor.numpy() for name, tensor in weights.items()}
    assert_reads(embedded, model, saved({"model": arrays}, pickle_protocol=protocol), weights)


@pytest.mark.parametrize("protocol", [0, 2, 4])
def test_a_state_dict_written_by_pickle_itself(embedded, model, protocol):
    assert_reads(embedded, model, pickle.dumps(state(), protocol), state())


def test_python_2_strings_stay_bytes_until_their_use_is_known(embedded, model):
    array = np.array([-1.5, 200.25, -3e-9], dtype=np.float32)
    weights = collections.OrderedDict({"caf\u00e9.weight": randn(2, 2)})
    checkpoint = {"arch": "r\u00e9seau", "blob": b"\xff\xfe", "mean": array, "state_dict": weights}
    body = saved(checkpoint, pickle_module=python2_pickle, **LEGACY)
    assert np.array_equal(torch.load(io.BytesIO(body), weights_only=False, encoding="latin1")["mean"], array)

    version = assert_reads(embedded, model, body, weights)
    assert_same(embedded.weights(model, key="mean"), {"tensor": torch.from_numpy(array)})
    assert version["provenance"]["values"]["arch"] == "r\u00e9seau"


def test_the_rebuild_calls_of_early_pytorch(embedded, model):
    grid = randn(2, 3)
    tensor = Call(torch._utils._rebuild_tensor, grid._typed_storage(), 0, (3, 2), (1, 3))
    checkpoint = {
        "tensor": tensor,
        "parameter": Call(torch.nn.Parameter, tensor, state=(True, False, None)),
        "older parameter": Call(torch.nn.Parameter, state=(tensor, None, None, True, False)),
    }
    assert_reads(embedded, model, saved(checkpoint, **LEGACY), dict.fromkeys(checkpoint, grid.t()))


def test_big_endian_storages_are_swapped(embedded, model):
    dtypes = [torch.uint8, torch.int16, torch.bfloat16, torch.float32, torch.int64, torch.float64, torch.complex64]
    weights = {str(dtype): (randn(3, 4).abs() * 50).to(dtype).t() for dtype in dtypes}
    swapped = {name: tensor.clone() for name, tensor in weights.items()}
    for tensor in swapped.values():
        tensor.untyped_storage().byteswap(tensor.dtype)
    body = with_entry(saved(swapped), "byteorder", b"big")
    assert_same(loaded(body), weights)

    assert_reads(embedded, model, body, weights)
    assert embedded.tensors(model)["torch.float32"]["max"] == weights["torch.float32"].max()


def test_a_file_saved_without_checksums_is_accepted(embedded, model):
    with torch.utils.serialization.config.patch({"save.compute_crc32": False}):
        body = saved(WEIGHTS)
    assert {entry.CRC for entry in zipfile.ZipFile(io.BytesIO(body)).infolist()} == {0}
    assert_reads(embedded, model, body)


@pytest.mark.parametrize(
    ("entry", "marker"), [("data/1", b"\x07" * 64), ("data.pkl", b"second")], ids=["storage", "pickle"]
)
def test_a_wrong_checksum_is_refused_naming_the_entry(embedded, model, entry, marker):
    body = saved({"first": randn(4), "second": torch.full((64,), 7, dtype=torch.uint8)})
    problem(embedded.upload(model, body.replace(marker, b"x" + marker[1:])), 422, entry, code="checksum_mismatch")


def test_a_flipped_bit_deep_in_a_large_storage_is_refused(embedded, model):
    body = bytearray(saved({"w": randn(900_000)}))
    body[3_000_000] ^= 1
    problem(embedded.upload(model, bytes(body)), 422, "data/0", code="checksum_mismatch")


def with_folder_entries(body):
    members = {name.replace("archive/", "my run.v2/"): data for name, data in entries(body).items()}
    return zipped({"my run.v2/": b"", "my run.v2/data/": b""} | dict(reversed(members.items())))


REPACKED = {
    "deflated": lambda body: zipped(entries(body), zipfile.ZIP_DEFLATED),
    "another folder and order": with_folder_entries,
    "gzipped": gzip.compress,
    "gzipped legacy": lambda body: gzip.compress(saved(loaded(body), **LEGACY)),
    "gzipped in two members": lambda body: gzip.compress(body[:1000]) + gzip.compress(body[1000:]),
}


@pytest.mark.parametrize("repack", REPACKED.values(), ids=REPACKED)
def test_a_repacked_file_has_the_same_weights(server, model, repack):
    assert_reads(server, model, repack(saved(WEIGHTS)))


def test_the_zip64_sizes_and_offsets_of_files_over_4_gib(embedded, model, monkeypatch):
    members = entries(saved(WEIGHTS))
    monkeypatch.setattr(zipfile, "ZIP64_LIMIT", 8)
    body = zipped(members)
    assert zipfile.ZipFile(io.BytesIO(body)).infolist()[-1].extra.startswith(b"\x01\x00")
    assert_reads(embedded, model, body)


@pytest.mark.parametrize("name", ["model_best.pth.tar", "model.safetensors", "weights.npz", "checkpoint"])
def test_the_format_comes_from_the_content(embedded, model, name):
    assert embedded.publish_files(model, {name: saved(state())})["format"] == "torch-zip"
    assert_same(embedded.weights(model), state())


def test_a_pth_that_is_a_paddle_pickle(embedded, model):
    arrays = {"fc.weight": randn(3, 2).numpy(), "StructuredToParameterName@@": {"fc.weight": "linear_0.w_0"}}
    assert "paddle" in embedded.publish_files(model, {"model.pth": pickle.dumps(arrays, 4)})["format"]
    assert_same(embedded.weights(model), {"fc.weight": randn(3, 2)})
