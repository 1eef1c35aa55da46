"""`/v1/diff`, against PyTorch in float64."""

import math

import pytest
import safetensors.torch
import torch
from support.checkpoints import cast, prefixed, randn, state
from support.client import ok, problem

INF, NAN = math.inf, math.nan


def request(server, old, new, **query):
    return server.get("/v1/diff", **{"from": old, "to": new}, **query)


def between(server, model, old, new):
    """Publish both. Returns a function that gives their diff, as JSON or in the `format` asked for."""
    server.publish(model, old)
    server.publish(model, new)

    def diff(**query):
        response = ok(request(server, f"{model}@1", f"{model}@2", **query))
        return response.text if "format" in query else response.json()

    return diff


def rows(diff, field="tensors"):
    return {row["name"]: row for row in diff[field]}


def counts(diff):
    return {status: count for status, count in diff["summary"].items() if count}


def assert_size(reported, old, new, names):
    """`reported` is what PyTorch measures over these tensors, where both sides are finite."""
    a, b = (torch.cat([side[name].double().flatten() for name in names]) for side in (old, new))
    changed, finite = (a != b) & ~(a.isnan() & b.isnan()), a.isfinite() & b.isfinite()
    a, b = a[finite], b[finite]
    expected = {
        "max_abs": (b - a).abs().max(),
        "l2": (b - a).norm(),
        "relative_l2": (b - a).norm() / a.norm(),
        "cosine": a.dot(b) / (a.norm() * b.norm()),
        "changed_fraction": changed.double().mean(),
        "non_finite": (changed & ~finite).sum(),
    }
    expected = {name: value.item() for name, value in expected.items()}
    assert {name: reported[name] for name in expected} == pytest.approx(expected, rel=1e-9, abs=0)


def test_figures_agree_with_pytorch_per_tensor_per_module_and_in_total(server, model):
    old = {
        "a.0.weight": randn(700, 1000),
        "a.0.bias": randn(700, seed=1),
        "a.1.weight": randn(31, 7, seed=2).t(),
        "b.half": randn(5000, seed=3).bfloat16(),
        "b.double": 1e9 + randn(100, dtype=torch.float64),
        "b.count": torch.arange(10),
        "b.mask": torch.tensor([True, True, False]),
    }
    new = {name: tensor.clone() for name, tensor in old.items()}
    new["a.0.weight"][350] += 0.25
    new["a.1.weight"] = (old["a.1.weight"] * 1.5).contiguous()
    new["b.half"] += randn(5000, seed=4).bfloat16() / 64
    new["b.double"] += 1e-3
    new["b.count"][3] = -7
    new["b.mask"][0] = False
    diff = between(server, model, old, new)
    result = diff()
    assert (result["identical"], counts(result)) == (False, {"changed": 6, "unchanged": 1})
    assert set(rows(result)) == set(old) - {"a.0.bias"}
    for name, row in rows(result).items():
        assert_size(row, old, new, [name])
    assert_size(result["total"], old, new, old)
    for modules, names in ((result, {"a.0", "a.1", "b"}), (diff(depth=1), {"a", "b"})):
        assert set(rows(modules, "modules")) == names
        for module, row in rows(modules, "modules").items():
            assert_size(row, old, new, [name for name in old if name.startswith(f"{module}.")])


def test_the_same_weights_are_identical_across_models_formats_and_prefixes(server, model):
    server.publish(model, {"epoch": 3, "state_dict": prefixed("module.", state())})
    server.publish(f"{model}-b", safetensors.torch.save(state()), alias="prod")
    diff = ok(request(server, f"{model}@1", f"{model}-b@prod")).json()
    assert (diff["identical"], counts(diff), diff["tensors"]) == (True, {"unchanged": 9}, [])
    assert (diff["from"], diff["to"]) == (f"{model}@1", f"{model}-b@1")


def test_changes_of_structure_are_told_apart(embedded, model):
    old = {"same": randn(3), "gone": randn(4), "old": randn(5), "head": randn(2, 3), "moved": randn(7)}
    new = {"same": randn(3), "fresh": randn(4, seed=1), "new": randn(5), "head": randn(3, 2), "moved": -randn(7)}
    diff = between(embedded, model, old, new)()
    assert [(row["name"], row["status"]) for row in diff["tensors"]] == [
        ("head", "reshaped"),
        ("gone", "removed"),
        ("fresh", "added"),
        ("new", "renamed"),
        ("moved", "changed"),
    ]
    assert set(diff["summary"].values()) == {1}
    assert rows(diff)["new"]["from"]["name"] == "old"
    assert (rows(diff)["head"]["from"]["shape"], rows(diff)["head"]["to"]["shape"]) == ([2, 3], [3, 2])


def test_values_compare_numerically_across_dtypes(embedded, model):
    weights = {"rounded": randn(400_000), "exact": torch.tensor([0.5, 2.0])}
    embedded.publish(model, weights)
    embedded.publish(model, weights, dtype="fp16")
    diff = ok(request(embedded, f"{model}@1", f"{model}@2")).json()
    assert (diff["identical"], diff["dtype_changes"]) == (False, 2)
    for name, row in rows(diff).items():
        assert (row["from"]["dtype"], row["to"]["dtype"]) == ("F32", "F16")
        assert_size(row, weights, cast(weights, torch.float16), [name])
    assert counts(ok(request(embedded, f"{model}@1", f"{model}@2", tolerance=0)).json()) == {
        "changed": 1,
        "unchanged": 1,
    }


def test_nan_and_infinity_are_counted_and_kept_out_of_the_totals(embedded, model):
    old = {"w": torch.tensor([1.0, NAN, INF, 4.0, 5.0, INF, 7.0]), "big": randn(9)}
    new = {"w": torch.tensor([1.5, NAN, INF, NAN, -INF, 6.0, 7.0]), "big": randn(9) * 100}
    diff = between(embedded, model, old, new)
    row = diff()["tensors"][0]
    assert (row["name"], row["non_finite"], row["to"]["nan"], row["to"]["inf"]) == ("w", 3, 2, 2)
    assert_size(row, old, new, ["w"])
    assert_size(diff()["total"], old, new, old)
    assert list(rows(diff(tolerance=1e9))) == ["w"]


def test_a_change_from_zeros_and_one_between_huge_integers_are_seen(embedded, model):
    old = {"bias": torch.zeros(2), "seed": torch.tensor([2**60, 0])}
    new = {"bias": torch.tensor([3.0, 4.0]), "seed": torch.tensor([2**60 + 1, 0])}
    found = rows(between(embedded, model, old, new)())
    assert (found["bias"]["l2"], found["bias"]["relative_l2"], found["bias"]["cosine"]) == (5, "Infinity", None)
    assert (found["seed"]["max_abs"], found["seed"]["changed_fraction"]) == (1, 0.5)


def test_tensors_are_sorted_filtered_and_paged(embedded, model):
    old = {"x.small": torch.full((2,), 0.125), "x.wide": torch.ones(400), "y.large": torch.full((2,), 64.0)}
    new = {"x.small": old["x.small"] + 0.25, "x.wide": old["x.wide"] + 0.5, "y.large": old["y.large"] + 1}
    diff = between(embedded, model, old, new)
    assert list(rows(diff())) == ["x.small", "x.wide", "y.large"]
    assert list(rows(diff(sort="l2"))) == ["x.wide", "y.large", "x.small"]
    assert list(rows(diff(sort="max_abs"))) == ["y.large", "x.wide", "x.small"]
    assert list(rows(diff(include="x.*", exclude="*.small"))) == ["x.wide"]
    assert_size(diff(include="x.*")["total"], old, new, ["x.small", "x.wide"])
    assert counts(diff(tolerance=0.5)) == {"changed": 1, "unchanged": 2}
    assert not diff(tolerance=1)["identical"]

    first = diff(limit=2)
    second = diff(limit=2, cursor=first["next"])
    assert first["tensors"] + second["tensors"] == diff()["tensors"]
    assert (len(first["tensors"]), second["next"], second["summary"]) == (2, None, first["summary"])


def test_metrics_tags_and_hyper_parameters_are_compared(embedded, model):
    for lr, labels in ((0.1, {"metric.top1": 0.5, "tag.data": "v1"}), (0.01, {"metric.top1": 0.75, "metric.f1": 1})):
        checkpoint = {"state_dict": state(), "hyper_parameters": {"lr": lr, "depth": 18}}
        embedded.publish(model, checkpoint, **labels, **{"tag.team": "vision"})
    diff = ok(request(embedded, f"{model}@1", f"{model}@2")).json()
    assert diff["metrics"] == {
        "top1": {"from": 0.5, "to": 0.75, "delta": 0.25},
        "f1": {"from": None, "to": 1, "delta": None},
    }
    assert diff["tags"] == {"data": {"from": "v1", "to": None}}
    assert diff["hyperparameters"] == {"hyper_parameters.lr": {"from": 0.1, "to": 0.01}}


def test_text_and_markdown_give_a_row_for_each_change(embedded, model):
    old, new = {"w": torch.tensor([3.0, 4.0]), "head": randn(2)}, {"w": torch.tensor([6.0, 8.0]), "head": randn(3)}
    diff = between(embedded, model, old, new)
    text, markdown = diff(format="text").splitlines(), diff(format="markdown").splitlines()
    assert text[0] == f"{model}@1 → {model}@2: 1 changed, 1 reshaped"
    assert text[-1].split() == ["w", "changed", "1", "4", "1", "100"]
    assert text[-2].split(maxsplit=2) == ["head", "reshaped", "F32 [2] → F32 [3]"]
    assert markdown[-1].startswith("| `w` | changed | 1 | 4 | 1 | 100 |")
    assert len({line.count("|") for line in markdown[-4:]}) == 1


def test_names_stay_text_in_a_terminal_and_in_markdown(embedded, model):
    names = ["a\x1b[31m\nb", "<img src=x> @team", "c|d", "e`f"]
    diff = between(embedded, model, {"w": randn(1)}, {"w": randn(1)} | {name: randn(2) for name in names})
    text, markdown = diff(format="text"), diff(format="markdown")
    assert "\x1b" not in text + markdown
    assert r"a\u{1b}[31m\nb" in text
    for cell in (r"`a\u{1b}[31m\nb`", "`<img src=x> @team`", r"`c\|d`", "`` e`f ``"):
        assert f"\n| {cell} | added |" in markdown


def test_equal_chunks_are_never_read_and_the_result_is_cached(embedded_deployment, model):
    def empty_packs(keys):
        for key in keys:
            if key.startswith("packs/"):
                embedded_deployment.write_object(key, b"")

    server = embedded_deployment.serve()
    frozen = randn(2**20)
    server.publish("base", {"frozen": frozen})
    base_packs = list(embedded_deployment.objects())
    old, new = ({"frozen": frozen, "grown": torch.cat([frozen, randn(99, seed=seed)])} for seed in (1, 2))
    diff = between(server, model, old, new)
    empty_packs(base_packs)
    problem(server.download("base"), 500, "damaged")
    first = diff()
    assert_size(first["total"], old, new, old)

    empty_packs(embedded_deployment.objects())
    server.stop()
    assert ok(request(embedded_deployment.serve(), f"{model}@1", f"{model}@2")).json() == first


def test_a_request_that_cannot_be_answered_names_the_cause(embedded, model):
    embedded.publish(model, state())
    one = f"{model}@1"
    problem(request(embedded, one, f"{model}@prod"), 404, "prod")
    problem(request(embedded, "absent@1", one), 404, "absent")
    problem(embedded.get("/v1/diff", to=one), 400, "from")
    problem(request(embedded, one, one, include="typo.*"), 422, "typo.*")
    problem(request(embedded, one, one, tolerance=-1), 400, "tolerance")
    problem(request(embedded, one, one, format="html"), 400, "markdown")
