"""`/v1/models/{model}/aliases`."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from support.checkpoints import assert_same, randn, state
from support.client import ok, problem, version_path


@pytest.fixture
def prod(server, model):
    """The path of an alias, not yet set, of a model with four versions."""
    for seed in range(1, 5):
        server.publish(model, {"w": randn(2, seed=seed)})
    return f"/v1/models/{model}/aliases/prod"


def test_an_alias_is_set_moved_and_removed(server, model, prod):
    for number in (1, 3):
        assert ok(server.put(prod, json={"version": number})).json()["version"] == number
        assert_same(server.weights(model, "prod"), {"w": randn(2, seed=number)})
    assert (server.version(model, 1)["aliases"], server.version(model, 3)["aliases"]) == ([], ["prod"])

    ok(server.delete(prod), 204)
    problem(server.get(version_path(model, "prod")), 404, "prod")
    problem(server.delete(prod), 404, "prod")


def test_a_publish_can_set_several_aliases(server, model):
    server.publish(model, state(0), alias=["prod", "best"])
    assert server.publish(model, state(1), alias=["best", "nightly"])["aliases"] == ["best", "nightly"]
    assert server.version(model, 1)["aliases"] == ["prod"]


def test_an_alias_needs_an_existing_version(server, model, prod):
    ok(server.put(prod, json={"version": 1}))
    problem(server.put(prod, json={"version": 9}), 404, "9")
    assert server.version(model, "prod")["version"] == 1


def test_expect_makes_a_move_conditional(server, model, prod):
    problem(server.put(prod, json={"version": 2, "expect": 1}), 409, "prod")
    ok(server.put(prod, json={"version": 1}))
    problem(server.put(prod, json={"version": 3, "expect": 2}), 409, "prod", "1")
    assert server.version(model, "prod")["version"] == 1
    ok(server.put(prod, json={"version": 3, "expect": 1}))
    assert server.version(model, "prod")["version"] == 3


def test_of_concurrent_conditional_moves_one_wins(server, model, prod):
    ok(server.put(prod, json={"version": 1}))
    targets = [2, 3, 4] * 2
    with ThreadPoolExecutor(len(targets)) as pool:
        statuses = list(pool.map(lambda to: server.put(prod, json={"version": to, "expect": 1}).status_code, targets))
    assert sorted(statuses) == [200] + [409] * 5
    assert server.version(model, "prod")["version"] == targets[statuses.index(200)]


def test_history_lists_every_move_newest_first(server, model, prod):
    ok(server.put(prod, json={"version": 2}))
    server.publish(model, state(), alias="prod")
    ok(server.put(prod, json={"version": 2}))
    ok(server.delete(prod), 204)
    moves = [(move["from"], move["to"]) for move in server.items(f"{prod}/history", limit=3)]
    assert moves == [(2, None), (5, 2), (2, 5), (None, 2)]


@pytest.mark.parametrize("alias", ["latest", "3", "v3", "ab" * 20, "-x", "x" * 97])
def test_an_alias_may_not_look_like_another_kind_of_ref(embedded, model, alias):
    embedded.publish(model, state(0), alias=["v3x", "ab" * 19])
    problem(embedded.put(f"/v1/models/{model}/aliases/{alias}", json={"version": 1}), 400, "alias")
    problem(embedded.upload(model, state(1), alias=alias), 400, "alias")
    assert embedded.version(model)["version"] == 1
