"""Checkpoints written by real TensorFlow, Chainer and Paddle, compared with what those frameworks read from them."""

import hashlib
import io
import json

import numpy as np
import pytest
import torch
from fixtures.frameworks.record import DTYPES, FILES, describe, read
from support.checkpoints import assert_same, loaded, raw
from support.client import ok, problem, version_path

ALL = sorted(folder.name for folder in FILES.iterdir())
# These three have tests of their own: no fixed names, no safetensors dtype, and not readable.
READABLE = [name for name in ALL if name not in ("tf2-keras3", "tf2-complex128", "tf1-v1")]
NOT_IN_NUMPY = ("BF16", "F8_E5M2", "F8_E4M3")


def fixture(name):
    """The files to upload, and the framework's record of them."""
    expected = json.loads(read(name, "expected.json"))
    return {file: read(name, file) for file in expected["files"]}, expected


def publish(server, model, name, **options):
    files, expected = fixture(name)
    return server.publish_files(model, files, **options), expected


def described(weights):
    return {
        name: [DTYPES[str(t.dtype).removeprefix("torch.")], list(t.shape), hashlib.sha256(raw(t)).hexdigest()]
        for name, t in weights.items()
    }


def from_safetensors(response):
    body = ok(response).content
    start = 8 + int.from_bytes(body[:8], "little")
    header = json.loads(body[8:start])
    header.pop("__metadata__", None)
    data = body[start:]
    return {
        name: [t["dtype"], t["shape"], hashlib.sha256(data[slice(*t["data_offsets"])]).hexdigest()]
        for name, t in header.items()
    }


def from_npz(response):
    """None stands for an uninitialised parameter."""
    arrays = np.load(io.BytesIO(ok(response).content), allow_pickle=True)
    return {name: array.item() if array.dtype == object else describe(array) for name, array in arrays.items()}


def flipped(data, at):
    return data[:at] + bytes([data[at] ^ 4]) + data[at + 1 :]


def assert_refused(server, model, files, *mentions):
    problem(server.upload_files(model, files), 422, *mentions)
    problem(server.get(version_path(model)), 404)


@pytest.mark.parametrize("name", READABLE)
def test_the_version_holds_what_the_framework_reads(server, model, name):
    files, expected = fixture(name)
    version = server.publish_files(model, files)

    assert from_safetensors(server.download(model)) == expected["weights"]
    listed = {name: [row["dtype"], row["shape"]] for name, row in server.tensors(model).items() if row["dtype"]}
    assert listed == {name: tensor[:2] for name, tensor in expected["weights"].items()}
    assert (version["format"], version["step"]) == (expected["format"], expected["step"])
    for key, weights in expected["groups"].items():
        assert from_safetensors(server.download(model, key=key)) == weights
    for file, content in files.items():
        assert ok(server.get(f"{version_path(model)}/files/{file}")).content == content


@pytest.mark.parametrize("name", READABLE)
def test_pt_and_npz_downloads_hold_the_same_weights(embedded, model, name):
    _, expected = publish(embedded, model, name)
    weights = expected["weights"]
    assert described(loaded(ok(embedded.download(model, format="pt")).content)) == weights

    fitting = {name: tensor for name, tensor in weights.items() if tensor[0] not in NOT_IN_NUMPY}
    others = sorted(weights.keys() - fitting.keys())
    if others:
        problem(embedded.download(model, format="npz", include=others[0]), 422, others[0])
    if fitting:
        arrays = from_npz(embedded.download(model, format="npz", exclude=others))
        assert {name: array for name, array in arrays.items() if array} == fitting


@pytest.mark.parametrize("name", [name for name in READABLE if fixture(name)[1]["norm"]])
def test_mixed16_keeps_the_norm_layers_in_fp32_and_nothing_else(embedded, model, name):
    _, expected = publish(embedded, model, name)
    source = embedded.weights(model)
    assert described(source) == expected["weights"]

    mixed = embedded.weights(model, dtype="mixed16")
    kept = [name for name in expected["norm"] if source[name].is_floating_point()]
    assert sorted(name for name, t in mixed.items() if t.dtype == torch.float32) == kept
    assert_same(mixed, {n: t.half() if t.is_floating_point() and n not in kept else t for n, t in source.items()})


@pytest.mark.parametrize("name", ["tf1-partitioned", "chainer-hdf5-chunks", "paddle-split-2", "paddle-v2-open-tar-gz"])
def test_a_cast_at_publish_works_on_tensors_that_the_file_stores_in_pieces(server, model, name):
    _, expected = publish(server, model, name, dtype="bf16")
    source = server.weights(model, dtype="source")
    assert described(source) == expected["weights"]
    assert_same(server.weights(model), {n: t.bfloat16() if t.is_floating_point() else t for n, t in source.items()})


@pytest.mark.parametrize(
    "name", ["chainer-npz", "chainer-snapshot-hdf5", "paddle-nested-2", "paddle-v2-open-tar-gz", "tensorpack-training"]
)
def test_a_file_without_a_name_is_known_by_its_content(embedded, model, name):
    files, expected = fixture(name)
    (content,) = files.values()
    assert embedded.publish(model, content)["format"] == expected["format"]
    assert embedded.original(model) == content


@pytest.mark.parametrize(
    "names",
    [
        ("chainer-npz", "chainer-npz-stored", "chainer-hdf5", "chainer-hdf5-plain"),
        ("paddle-flat-2", "paddle-flat-4", "paddle-nested-3", "paddle-split-2"),
        ("tensorpack-weights", "tensorpack-training"),
    ],
    ids=lambda names: names[0],
)
def test_the_same_weights_have_one_digest_in_every_container(embedded, model, names):
    digests = {publish(embedded, model, name)[0]["weights"]["digest"] for name in names}
    assert len(digests) == 1
    assert embedded.json("/v1/diff", **{"from": f"{model}@1", "to": f"{model}@latest"})["identical"]


@pytest.mark.parametrize(("name", "tensor"), [("tensorpack-training", "conv0/W"), ("tf1-adam", "conv0/kernel")])
@pytest.mark.parametrize("suffix", ["", ":0"])
def test_a_glob_matches_with_or_without_the_output_index(embedded, model, name, tensor, suffix):
    weights = publish(embedded, model, name)[1]["weights"]
    assert from_safetensors(embedded.download(model, include=tensor + suffix)) == {tensor: weights[tensor]}
    assert from_safetensors(embedded.download(model, exclude=tensor + suffix)).keys() == weights.keys() - {tensor}
    assert len(embedded.weights(model, include=f"logits/*{suffix}")) == 2


def test_keras_3_weights_stored_under_the_optimizer_are_still_the_weights(embedded, model):
    version, expected = publish(embedded, model, "tf2-keras3")
    source = from_safetensors(embedded.download(model))
    assert sorted(source.values()) == sorted(expected["weights"].values())
    assert version["step"] == expected["step"]

    mixed = from_safetensors(embedded.download(model, dtype="mixed16"))
    kept = [tensor for tensor in mixed.values() if tensor[0] == "F32"]
    assert sorted(kept) == sorted(expected["weights"][name] for name in expected["norm"])


def test_complex128_is_served_by_the_formats_that_have_it(embedded, model):
    weights = publish(embedded, model, "tf2-complex128")[1]["weights"]
    assert from_npz(embedded.download(model, format="npz")) == weights
    assert described(loaded(ok(embedded.download(model, format="pt")).content)) == weights
    problem(embedded.download(model), 422, "phase")


@pytest.mark.parametrize("name", ["chainer-uninitialised-npz", "chainer-uninitialised-hdf5"])
def test_uninitialised_parameters_are_none_in_npz(embedded, model, name):
    weights = publish(embedded, model, name)[1]["weights"]
    unset = dict.fromkeys(["pending/W", "bn/gamma", "bn/beta", "bn/avg_mean", "bn/avg_var"])
    assert from_npz(embedded.download(model, format="npz")) == weights | unset
    assert {name for name, row in embedded.tensors(model).items() if row["dtype"] is None} == unset.keys()


def test_a_step_that_is_given_wins_over_the_files(embedded, model):
    assert publish(embedded, model, "tf1-adam", step=900)[0]["step"] == 900


@pytest.mark.parametrize(
    ("name", "missing"),
    [
        ("tf2-module", "ckpt-1.data-00000-of-00001"),
        ("tf1-momentum-shards", "model.ckpt-3.data-00001-of-00003"),
        ("tf2-saved-model", "variables/variables.data-00000-of-00001"),
    ],
)
def test_an_index_without_its_data_names_the_file_to_add(embedded, model, name, missing):
    files, _ = fixture(name)
    del files[missing]
    assert_refused(embedded, model, files, missing)


def test_an_index_sent_without_a_name_says_what_to_add(embedded, model):
    problem(embedded.upload(model, read("tf2-module", "ckpt-1.index")), 422, ".data-00000-of-00001")


def test_data_without_its_index_says_what_to_add(embedded, model):
    files, _ = fixture("tf2-module")
    del files["ckpt-1.index"]
    assert_refused(embedded, model, files, ".index")


def test_a_checkpoint_from_before_bundles_is_refused_by_name(embedded, model):
    assert_refused(embedded, model, fixture("tf1-v1")[0], "TensorFlow", "V1")


@pytest.mark.parametrize(
    ("name", "file", "at", "mentions"),
    [
        ("tf1-adam", "model.ckpt-7.data-00000-of-00001", 0, ["beta1_power"]),
        ("tf1-rmsprop", "model.ckpt-2.data-00000-of-00001", 1, ["dense/bias"]),
        ("tf1-partitioned-shards", "model.ckpt.data-00002-of-00003", 100, ["embedding"]),
        ("tf1-adam", "model.ckpt-7.index", 40, []),
        ("tf2-many-blocks", "ckpt.index", 550_000, []),
        ("chainer-npz-stored", "net.npz", 190, []),
    ],
)
def test_a_flipped_bit_fails_a_checksum(embedded, model, name, file, at, mentions):
    files, _ = fixture(name)
    assert_refused(embedded, model, files | {file: flipped(files[file], at)}, "checksum", *mentions)


@pytest.mark.parametrize(
    ("name", "file", "at"),
    [
        ("chainer-npz", "net.model", 150),
        ("tensorpack-weights", "model.npz", 200),
        ("paddle-v2-open-tar-gz", "params_pass_0.tar.gz", 900),
        ("paddle-v2-closed-tar-gz", "params_pass_0.tar.gz", 900),
    ],
)
def test_a_flipped_bit_in_compressed_data_is_refused(embedded, model, name, file, at):
    assert_refused(embedded, model, {file: flipped(read(name, file), at)})


@pytest.mark.parametrize(
    ("name", "file"),
    [
        ("tf1-adam", "model.ckpt-7.index"),
        ("tf1-adam", "model.ckpt-7.data-00000-of-00001"),
        ("tf1-partitioned-shards", "model.ckpt.data-00001-of-00003"),
        ("tf2-module", "ckpt-1.data-00000-of-00001"),
        ("tensorpack-weights", "model.npz"),
        ("chainer-npz-stored", "net.npz"),
        ("chainer-hdf5", "net.h5"),
        ("chainer-hdf5-plain", "net.h5"),
        ("paddle-flat-2", "net.pdparams"),
        ("paddle-nested-4", "epoch_12.pdparams"),
        ("paddle-v2-open-tar-gz", "params_pass_0.tar.gz"),
    ],
)
def test_a_truncated_file_is_refused(embedded, model, name, file):
    files, _ = fixture(name)
    size = len(files[file])
    for length in (size // 5, size // 2, size * 9 // 10, size - 1):
        assert_refused(embedded, model, files | {file: files[file][:length]})


@pytest.mark.parametrize("length", [550, 1024, 1100, 1540, 2100, 3072])
def test_a_v2_tar_cut_inside_a_parameter_or_before_its_config_is_refused(embedded, model, length):
    assert_refused(embedded, model, {"params.tar": read("paddle-v2-open-tar", "params_pass_0.tar")[:length]})
