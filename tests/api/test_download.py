"""What `/download` serves: formats and selections."""

import io
import zipfile

import numpy as np
import pytest
import safetensors
import safetensors.torch
import torch
from support.checkpoints import Net, assert_same, cast, loaded, prefixed, randn, saved, state
from support.client import ok, problem
from torch import nn


def load_npz(path):
    with np.load(path, allow_pickle=False) as archive:
        return {name: torch.from_numpy(array) for name, array in archive.items()}


LOADERS = {
    "safetensors": safetensors.torch.load_file,
    "pt": lambda path: torch.load(path, weights_only=True, mmap=True),
    "npz": load_npz,
}


@pytest.fixture
def fetch(tmp_path_factory):
    """Downloads to a file, and opens it with the format's own loader."""

    def download_and_load(server, model, format, **query):
        path = tmp_path_factory.mktemp("download") / "weights"
        path.write_bytes(ok(server.download(model, format=format, **query)).content)
        return LOADERS[format](path)

    return download_and_load


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(500, 16), nn.Linear(16, 500)
        self.head.weight = self.embed.weight


@pytest.mark.parametrize("format", LOADERS)
def test_each_format_loads_strictly_and_computes_the_same(server, model, fetch, format):
    server.publish(model, {"state_dict": prefixed("module.", state()), "epoch": 1})
    weights = fetch(server, model, format)
    assert_same(weights, state())
    net, images = Net(seed=1).eval(), randn(2, 3, 5, 5)
    net.load_state_dict(weights, strict=True)
    assert torch.equal(net(images), Net(seed=0).eval()(images))


@pytest.mark.parametrize("format", LOADERS)
def test_each_format_carries_tensors_of_several_chunks_cast_or_not(server, model, fetch, format):
    weights = {"odd": torch.ones(3, dtype=torch.uint8), "wide": randn(700, 1001), "turned": randn(501, 700).t()}
    server.publish(model, weights)
    assert_same(fetch(server, model, format), weights)
    assert_same(fetch(server, model, format, dtype="fp16"), cast(weights, torch.float16))


@pytest.mark.parametrize("format", ["pt", "npz"])
@pytest.mark.parametrize("query", [{}, {"dtype": "fp16"}], ids=["plain", "cast"])
def test_zip_formats_have_correct_checksums(embedded, model, format, query):
    embedded.publish(model, state() | {"wide": randn(600_001), "turned": randn(30, 20).t(), "none": randn(0)})
    with zipfile.ZipFile(io.BytesIO(ok(embedded.download(model, format=format, **query)).content)) as archive:
        assert archive.testzip() is None


def test_safetensors_is_the_default_and_is_marked_for_pytorch(embedded, model, tmp_path):
    embedded.publish(model, state())
    (tmp_path / "weights").write_bytes(ok(embedded.download(model)).content)
    with safetensors.safe_open(tmp_path / "weights", "pt") as file:
        assert file.metadata()["format"] == "pt"


@pytest.mark.parametrize("format", LOADERS)
def test_every_tied_name_is_served(embedded, model, fetch, format):
    net = Tied()
    version = embedded.publish(model, net.state_dict())
    assert version["normalization"]["ties"] == [["embed.weight", "head.weight"]]
    weights = fetch(embedded, model, format)
    assert_same(weights, net.state_dict())
    Tied().load_state_dict(weights, strict=True)


@pytest.mark.parametrize("query", [{}, {"dtype": "fp16"}], ids=["plain", "cast"])
def test_pt_keeps_ties_shared(embedded, model, fetch, query):
    embedded.publish(model, Tied().state_dict())
    weights = fetch(embedded, model, "pt", **query)
    assert weights["embed.weight"].data_ptr() == weights["head.weight"].data_ptr()


def test_dropping_ties_writes_them_once(server, model, tmp_path):
    net, fresh = Tied(), Tied()
    server.publish(model, net.state_dict())
    assert sorted(server.weights(model, ties="drop")) == ["embed.weight", "head.bias"]
    assert sorted(server.weights(model, ties="drop", include="head.*")) == ["head.bias", "head.weight"]
    (tmp_path / "weights").write_bytes(server.download(model, ties="drop").content)
    safetensors.torch.load_model(fresh, tmp_path / "weights", strict=True)
    assert_same(fresh.state_dict(), net.state_dict())


@pytest.mark.parametrize(
    ("query", "names"),
    [
        ({"include": "fc.*"}, ["fc.weight", "fc.bias"]),
        ({"include": ["fc.bias", "conv.*"]}, ["fc.bias", "conv.weight", "conv.bias"]),
        ({"exclude": ["bn.*", "*.bias"]}, ["conv.weight", "fc.weight"]),
        ({"include": "*.weight", "exclude": "bn.*"}, ["conv.weight", "fc.weight"]),
    ],
    ids=str,
)
def test_globs_select_normalized_names(server, model, query, names):
    server.publish(model, prefixed("module.", state()))
    assert_same(server.weights(model, **query), {name: state()[name] for name in names})


@pytest.mark.parametrize("parameter", ["include", "exclude"])
def test_a_glob_that_matches_nothing_is_refused(embedded, model, parameter):
    embedded.publish(model, state())
    problem(embedded.download(model, **{parameter: ["fc.*", "decoder.*"]}), 422, parameter, "decoder.*")


def test_a_selection_that_leaves_nothing_is_refused(embedded, model):
    embedded.publish(model, state())
    problem(embedded.download(model, exclude="*"), 422, "exclude")


def test_a_slice_does_not_drag_its_storage_into_pt(embedded, model):
    weights = {"row": randn(1000, 100)[7]}
    embedded.publish(model, weights)
    served = loaded(ok(embedded.download(model, format="pt")).content)
    assert_same(served, weights)
    assert served["row"].untyped_storage().nbytes() == 400


def test_the_original_is_untouched_by_a_cast(server, model):
    body = saved({"model": prefixed("module.", state()), "notes": "x" * 3_000_000, "ema": {"w": randn(300_001)}})
    server.publish(model, body, dtype="fp16")
    assert server.original(model) == body


@pytest.mark.parametrize("query", [{"dtype": "fp16"}, {"include": "fc.*"}], ids=str)
def test_the_original_cannot_be_altered(embedded, model, query):
    embedded.publish(model, state())
    problem(embedded.download(model, format="original", **query), 400, "original")


def test_npz_refuses_bf16_by_name(embedded, model):
    embedded.publish(model, {"fine": randn(2), "brain": randn(2).bfloat16()})
    problem(embedded.download(model, format="npz"), 422, "brain", "BF16")
    ok(embedded.download(model, format="npz", dtype="fp32"))
