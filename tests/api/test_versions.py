"""Reading, changing, deleting and listing models and their versions."""

import pytest
from support.checkpoints import assert_same, randn, state
from support.client import ok, problem, version_path


def listed(server, model, **query):
    return [version["version"] for version in server.items(f"/v1/models/{model}/versions", **query)]


def test_a_ref_is_a_number_an_alias_or_latest(server, model):
    server.publish(model, state(0), alias="prod")
    server.publish(model, state(1))
    found = {ref: server.version(model, ref)["version"] for ref in ("1", "v1", "prod", "v2", "latest")}
    assert found == {"1": 1, "v1": 1, "prod": 1, "v2": 2, "latest": 2}
    for ref in ("3", "staging", "Prod"):
        problem(server.get(version_path(model, ref)), 404, ref)
    problem(server.get(version_path(f"{model}-absent")), 404, f"{model}-absent")


def test_model_names_are_case_sensitive(server, model):
    longest = f"9{model}_a.b".ljust(96, "x")
    for seed, name in enumerate([longest, longest.upper()]):
        assert server.publish(name, state(seed))["version"] == 1
    assert_same(server.weights(longest), state(0))


@pytest.mark.parametrize("name", ["-x", ".x", "_x", "a b", "a@1", "caf\u00e9", "x" * 97])
def test_a_malformed_model_name_is_refused(embedded, name):
    problem(embedded.upload(name, state()), 400, "model name")


def test_patch_sets_tags_metrics_and_description_and_nothing_else(server, model):
    before = server.publish(model, state(), **{"tag.team": "vision", "tag.old": "x", "metric.top1": 0.5})
    changes = {"tags": {"stage": "h\u00e9 ✓", "old": None}, "metrics": {"top1": 0.75, "loss": 2}, "description": "ok"}
    after = ok(server.patch(version_path(model), json=changes)).json()
    assert after == before | {
        "tags": {"team": "vision", "stage": "h\u00e9 ✓"},
        "metrics": {"top1": 0.75, "loss": 2},
        "description": "ok",
    }
    assert server.version(model) == after


def test_non_finite_metrics_are_strings(server, model):
    version = server.publish(model, state(), **{"metric.a": "nan", "metric.b": "inf", "metric.c": "-inf"})
    assert version["metrics"] == server.version(model)["metrics"] == {"a": "NaN", "b": "Infinity", "c": "-Infinity"}


def test_a_deleted_number_is_never_reused(server, model):
    for seed in range(2):
        server.publish(model, state(seed))
    ok(server.delete(version_path(model, 2)), 204)
    problem(server.get(version_path(model, 2)), 404)
    problem(server.delete(version_path(model, 2)), 404)
    assert server.version(model)["version"] == 1
    assert server.publish(model, state(1))["version"] == 3
    assert_same(server.weights(model), state(1))


def test_a_version_outlives_the_parent_that_it_shares_tensors_with(server, model):
    base = {"frozen": randn(300_000), "tuned": randn(300_000, seed=1)}
    child = base | {"tuned": base["tuned"] * 1.0001}
    server.publish(model, base)
    server.publish(model, child)
    ok(server.delete(version_path(model, 1)), 204)
    assert_same(server.weights(model), child)


def test_an_alias_protects_its_version_and_model(server, model):
    server.publish(model, state(), alias="prod")
    problem(server.delete(version_path(model, 1)), 409, "prod")
    problem(server.delete(f"/v1/models/{model}"), 409, "prod")
    assert_same(server.weights(model, "prod"), state())

    ok(server.delete(f"/v1/models/{model}/aliases/prod"), 204)
    ok(server.delete(f"/v1/models/{model}"), 204)
    problem(server.get(f"/v1/models/{model}"), 404)
    problem(server.get(f"/v1/models/{model}/versions"), 404)
    assert model not in [item["name"] for item in server.items("/v1/models", limit=10_000)]


def test_numbers_are_not_reused_after_the_model_is_deleted(server, model):
    server.publish(model, state(0))
    ok(server.delete(f"/v1/models/{model}"), 204)
    assert server.publish(model, state(1))["version"] == 2


@pytest.mark.parametrize("limit", [2, 10_000])
def test_versions_are_filtered_sorted_and_paged(server, model, limit):
    for seed, (loss, team) in enumerate([(0.5, "a"), (10, "b"), (None, "a"), (-1, "a"), (2, "b")]):
        server.publish(model, {"w": randn(2, seed=seed)}, **{"metric.loss": loss, "tag.team": team, "tag.n": seed})

    assert listed(server, model, limit=limit) == [5, 4, 3, 2, 1]
    assert listed(server, model, limit=limit, sort="metric.loss") == [4, 1, 5, 2, 3]
    assert listed(server, model, limit=limit, sort="-metric.loss") == [2, 5, 1, 4, 3]
    assert listed(server, model, limit=limit, **{"tag.team": "a"}) == [4, 3, 1]
    assert listed(server, model, limit=limit, sort="metric.loss", **{"tag.team": "b"}) == [5, 2]
    assert listed(server, model, limit=limit, **{"tag.team": "a", "tag.n": "3"}) == [4]
    assert listed(server, model, limit=limit, **{"tag.team": "c"}) == []


def test_paging_through_equal_metrics_loses_and_repeats_nothing(server, model):
    for seed in range(5):
        server.publish(model, {"w": randn(2, seed=seed)}, **{"metric.loss": 1})
    assert sorted(listed(server, model, limit=2, sort="metric.loss")) == [1, 2, 3, 4, 5]


def test_a_publish_between_pages_repeats_nothing(server, model):
    for seed in range(4):
        server.publish(model, {"w": randn(2, seed=seed)})
    first = server.json(f"/v1/models/{model}/versions", limit=2)
    server.publish(model, state())
    second = server.json(f"/v1/models/{model}/versions", limit=2, cursor=first["next"])
    assert [version["version"] for version in first["items"] + second["items"]] == [4, 3, 2, 1]
    assert second["next"] is None


def test_models_are_filtered_sorted_and_paged(deployment):
    server = deployment.serve()
    assert server.json("/v1/models") == {"items": [], "next": None}
    for name, top1, team in [("vit", 0.8, "x"), ("bert", 0.6, "y"), ("Zoo", 0.1, "y"), ("resnet", 0.7, "x")]:
        server.publish(name, state(), **{"metric.top1": top1, "tag.team": team})

    def names(**query):
        return [item["name"] for item in server.items("/v1/models", limit=3, **query)]

    assert names() == ["Zoo", "bert", "resnet", "vit"]
    assert names(sort="-metric.top1") == ["vit", "resnet", "bert", "Zoo"]
    assert names(**{"tag.team": "x"}) == ["resnet", "vit"]
