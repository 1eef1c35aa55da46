"""`/tensors` and `weights.digest`: what the registry knows of the values."""

import re
import zipfile

import pytest
import safetensors.torch
import torch
from support.checkpoints import cast, prefixed, randn, saved, state
from support.client import version_path
from support.crafted import entries, zipped

NAN, INF = float("nan"), float("inf")


def assert_describes(row, tensor):
    values = tensor.double().flatten()
    finite = values[values.isfinite()]
    assert row["shape"] == list(tensor.shape)
    assert (row["nan"], row["inf"], row["zeros"]) == (values.isnan().sum(), values.isinf().sum(), (values == 0).sum())
    assert (row["min"], row["max"]) == (finite.min(), finite.max())
    for field, expected in {"mean": finite.mean(), "std": finite.std(correction=0), "l2": finite.norm()}.items():
        assert row[field] == pytest.approx(expected.item(), rel=1e-9, abs=1e-12), (row["name"], field)


def test_statistics_equal_pytorchs_in_float64(server, model):
    holed = randn(700_001)
    holed[::1000], holed[1::5000], holed[2::7000], holed[3::11] = NAN, INF, -INF, -0.0
    grid = randn(40, 30, seed=1)
    weights = {
        "holed": holed,
        "large mean": randn(300_000, dtype=torch.float64) + 1e6,
        "column": grid[:, 3],
        "rows": grid[5:9],
        "repeated": grid[0].expand(7, 30),
        "scalar": torch.tensor(-2.5),
        "bool": grid > 0,
    }
    for dtype in (torch.float16, torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2, torch.int8, torch.int64):
        weights[str(dtype)] = (grid * 20).to(dtype)
    server.publish(model, weights)

    rows = server.tensors(model)
    assert list(rows) == list(weights)
    for name, tensor in weights.items():
        assert_describes(rows[name], tensor)
    assert [row["dtype"] for row in rows.values()][-7:] == ["BOOL", "F16", "BF16", "F8_E4M3", "F8_E5M2", "I8", "I64"]


def test_a_tensor_without_finite_values_has_only_counts(server, model):
    server.publish(model, {"empty": randn(0, 3), "diverged": torch.tensor([NAN, NAN, INF])})
    rows = server.tensors(model)
    assert [(row["nan"], row["inf"], row["zeros"]) for row in rows.values()] == [(0, 0, 0), (2, 1, 0)]
    assert {row[field] for row in rows.values() for field in ("min", "max", "mean", "std")} == {None}


def test_a_cast_version_is_described_as_cast(server, model):
    weights = {"w": randn(5000), "tiny": torch.tensor([1e-10, 1.0]), "big": torch.tensor([1e6, 1.0])}
    server.publish(model, {"model": prefixed("module.", weights), "ema": state()}, dtype="fp16", overflow="inf")
    rows = server.tensors(model)
    assert {name: row["dtype"] for name, row in rows.items()} == dict.fromkeys(weights, "F16")
    for name, tensor in weights.items():
        assert_describes(rows[name], tensor.half())


def test_tensors_are_paged(server, model):
    server.publish(model, state())
    page = server.json(f"{version_path(model)}/tensors", limit=4)
    assert len(page["items"]) == 4 and page["next"] is not None
    assert [row["name"] for row in server.items(f"{version_path(model)}/tensors", limit=4)] == list(state())
    assert server.json(f"{version_path(model)}/tensors", limit=9)["next"] is None


WEIGHTS = {"wide": randn(900, 700), "bias": randn(6, seed=1), "copy": randn(6, seed=1), "count": torch.tensor(3)}


def test_the_digest_ignores_container_prefix_order_and_layout(embedded, model):
    padded = torch.cat([randn(12345), WEIGHTS["wide"].flatten()])
    forms = {
        "plain": saved(WEIGHTS),
        "legacy": saved(WEIGHTS, _use_new_zipfile_serialization=False),
        "safetensors": safetensors.torch.save(WEIGHTS),
        "deflated": zipped(entries(saved(WEIGHTS)), zipfile.ZIP_DEFLATED),
        "wrapped": saved({"epoch": 3, "model": prefixed("module.", WEIGHTS), "ema": state()}),
        "reversed": saved(dict(reversed(WEIGHTS.items()))),
        "column-major": saved(WEIGHTS | {"wide": WEIGHTS["wide"].t().contiguous().t()}),
        "offset": saved(WEIGHTS | {"wide": padded[12345:].view(900, 700)}),
        "tied": saved(WEIGHTS | {"copy": WEIGHTS["bias"]}),
    }
    digests = {name: embedded.publish(model, body)["weights"]["digest"] for name, body in forms.items()}
    assert re.fullmatch("[0-9a-f]{64}", digests["plain"])
    assert digests == dict.fromkeys(forms, digests["plain"])


def test_the_digest_covers_names_dtypes_shapes_and_every_value(embedded, model):
    nudged = WEIGHTS["wide"].clone()
    nudged.view(torch.int32)[-1, -1] ^= 1
    variants = [
        WEIGHTS,
        WEIGHTS | {"wide": nudged},
        WEIGHTS | {"bias": WEIGHTS["bias"].view(2, 3)},
        WEIGHTS | {"bias": WEIGHTS["bias"].clone().view(torch.int32)},
        WEIGHTS | {"count": torch.tensor([3])},
        WEIGHTS | {"empty": randn(0)},
        prefixed("x", WEIGHTS),
    ]
    assert len({embedded.publish(model, weights)["weights"]["digest"] for weights in variants}) == len(variants)


def test_a_cast_version_has_the_digest_of_pytorchs_own_cast(server, model):
    ours = server.publish(model, WEIGHTS, dtype="fp16")
    theirs = server.publish(model, cast(WEIGHTS, torch.float16))
    assert ours["weights"]["digest"] == theirs["weights"]["digest"]
