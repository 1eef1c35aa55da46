"""Beyond a stated limit comes a 4xx that quotes it; what users really bring is well inside."""

import json
import struct
import zipfile

import pytest
import torch
from support.checkpoints import assert_same, randn, saved, state
from support.client import curl, ok, problem
from support.crafted import entries, safetensors_file, with_entry, zipped
from support.process import wait_until


@pytest.fixture
def limits(embedded):
    return embedded.json("/v1/info")["limits"]


def pickled(opcodes):
    return with_entry(saved(None), "data.pkl", b"\x80\x02" + opcodes + b".")


def test_the_upload_size(embedded_deployment, model, tmp_path):
    fits = saved({"w": randn(100_000)})
    server = embedded_deployment.serve("--max-upload", len(fits))
    assert server.json("/v1/info")["limits"]["upload_bytes"] == len(fits)
    large = tmp_path / "large.pt"
    torch.save({"w": randn(5_000_000)}, large)

    for way in (["-T", large], ["-T", large, "-H", "Transfer-Encoding: chunked"], ["-F", f"file=@{large}"]):
        status, refusal = curl(*way, f"{server.url}/v1/models/{model}/versions")
        assert status == 413 and "--max-upload" in refusal["detail"]
    problem(server.upload_files(model, {"a.pt": fits, "config.json": b"{}"}), 413)
    wait_until(lambda: not embedded_deployment.spooled(), "the spool to empty")
    assert server.publish(model, fits)["version"] == 1


def test_the_number_of_tensors(embedded, model, limits):
    checkpoint = [[randn(1)] * 1000] * (limits["tensors"] // 1000 + 1)
    problem(embedded.upload(model, checkpoint), 422, "tensors", str(limits["tensors"]), code="limit_exceeded")


def test_shared_containers_cannot_multiply_tensors(embedded, model):
    checkpoint = randn(1)
    for _ in range(100):
        checkpoint = [checkpoint, checkpoint]
    problem(embedded.upload(model, checkpoint), 422, "tensors", code="limit_exceeded")


def test_shared_containers_cannot_multiply_plain_values(embedded, model):
    values = "x"
    for _ in range(100):
        values = [values, values]
    version = embedded.publish(model, {"values": values, "model": state()})
    assert len(json.dumps(version)) < 200_000


def test_the_depth_of_a_pickle(embedded, model, limits):
    problem(embedded.upload(model, pickled(b"N" + b"\x85" * 100_000)), 422, "depth", str(limits["pickle_depth"]))


def test_weights_nested_deeply_but_within_the_limit(embedded, model):
    checkpoint = state()
    for _ in range(200):
        checkpoint = {"model": checkpoint}
    embedded.publish(model, checkpoint)
    assert_same(embedded.weights(model), state())


def test_the_length_of_a_pickle(embedded, model, limits):
    body = pickled(b"N0" * (limits["pickle_opcodes"] // 2) + b"N")
    problem(embedded.upload(model, body), 422, "pickle", str(limits["pickle_opcodes"]), code="limit_exceeded")


@pytest.mark.parametrize("opcode", [b"\x8d", b"\x8e", b"\x96"], ids=["text", "bytes", "bytearray"])
def test_a_length_that_a_pickle_only_declares(embedded, model, opcode):
    problem(embedded.upload(model, pickled(opcode + struct.pack("<Q", 2**50))), 422)


def test_the_size_of_a_safetensors_header(embedded, model, limits):
    body = struct.pack("<Q", limits["pickle_bytes"] + 1) + safetensors_file(b'{"w": {}}', b"")[8:]
    problem(embedded.upload(model, body), 422, "header", code="limit_exceeded")


@pytest.mark.parametrize("shape", [(2**40,), (2**31, 2**31)])
@pytest.mark.parametrize("place", ["model", "ema"])
def test_expansion_by_zero_strides(embedded, model, shape, place):
    checkpoint = {"model": state()} | {place: {"w": randn(1).expand(shape)}}
    problem(embedded.upload(model, checkpoint), 422, code="limit_exceeded")


@pytest.mark.parametrize(("size", "code"), [(2**32 - 2, "limit_exceeded"), (1000, "corrupt")], ids=["stated", "hidden"])
def test_expansion_by_deflate(embedded, model, size, code):
    members = entries(saved({"w": torch.zeros(250)}))
    del members["archive/data/0"]
    body = bytearray(zipped(members | {"archive/data/0": bytes(10_000_000)}, zipfile.ZIP_DEFLATED))
    struct.pack_into("<I", body, body.rindex(b"PK\x01\x02") + 24, size)
    problem(embedded.upload(model, bytes(body)), 422, code=code)
    ok(embedded.get("/healthz"))
