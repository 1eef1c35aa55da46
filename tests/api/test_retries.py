"""A publish that is sent again makes one version."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from support.checkpoints import assert_same, prefixed, randn, saved, state
from support.client import ok, problem, version_path


def numbers(server, model):
    return sorted(version["version"] for version in server.items(f"/v1/models/{model}/versions"))


def together(calls):
    with ThreadPoolExecutor(len(calls)) as pool:
        return list(pool.map(lambda call: call(), calls))


@pytest.mark.parametrize("query", [{}, {"dtype": "fp16"}], ids=["plain", "cast"])
def test_a_retry_gives_the_existing_version_and_still_applies_its_labels(server, model, query):
    body = saved(state())
    server.publish(model, body, **query, **{"tag.a": "1"})
    again = ok(server.upload(model, body, alias="prod", **query, **{"tag.b": "2", "metric.top1": 0.5})).json()
    assert (again["version"], again["aliases"]) == (1, ["prod"])
    assert (again["tags"], again["metrics"]) == ({"a": "1", "b": "2"}, {"top1": 0.5})
    assert numbers(server, model) == [1]


@pytest.mark.parametrize("query", [{"dtype": "fp16"}, {"keep_names": True}, {"key": "ema"}, {"strip": "fc"}], ids=str)
def test_the_same_bytes_normalized_otherwise_are_a_new_version(server, model, query):
    body = saved({"model": prefixed("module.", state()), "ema": state(1)})
    server.publish(model, body)
    assert server.publish(model, body, **query)["version"] == 2


def test_only_the_newest_version_counts_as_a_retry(server, model):
    first = saved(state(0))
    versions = [server.publish(model, body)["version"] for body in (first, saved(state(1)), first)]
    assert versions == [1, 2, 3]


def test_a_changed_side_file_is_a_new_version(server, model):
    files = {"a.pt": saved(state()), "config.json": b"{}"}
    server.publish_files(model, files)
    assert ok(server.upload_files(model, dict(reversed(files.items())))).json()["version"] == 1
    assert server.publish_files(model, files | {"config.json": b"[]"})["version"] == 2


@pytest.mark.parametrize("query", [{}, {"dtype": "fp16"}], ids=["plain", "cast"])
def test_concurrent_retries_make_one_version(server, model, query):
    body = saved({"w": randn(600_000)})
    responses = together([lambda: server.upload(model, body, **query)] * 6)
    assert sorted(response.status_code for response in responses) == [200] * 5 + [201]
    assert {(r.json()["version"], r.json()["status"]) for r in responses} == {(1, "ready")}
    assert numbers(server, model) == [1]
    assert server.original(model) == body


def test_concurrent_publishes_of_different_files_each_get_a_number(server, model):
    sets = [{"shared": randn(300_000, seed=99), "own": randn(100, seed=seed)} for seed in range(8)]
    versions = together([lambda weights=weights: server.publish(model, weights) for weights in sets])
    assert sorted(version["version"] for version in versions) == list(range(1, 9))
    for version, weights in zip(versions, sets, strict=True):
        assert_same(server.weights(model, version["version"]), weights)


KEY = {"Idempotency-Key": "run-7-epoch-3"}


def test_an_idempotency_key_replays_the_first_answer_and_changes_nothing(server, model):
    body = saved(state())
    first = server.publish(model, body, alias="prod", headers=KEY)
    server.publish(model, state(1), alias="prod")

    assert ok(server.upload(model, body, alias="prod", headers=KEY), 201).json() == first
    assert server.version(model, "prod")["version"] == 2
    assert numbers(server, model) == [1, 2]


def test_an_idempotency_key_with_another_request_is_refused(server, model):
    body = saved(state())
    server.publish(model, body, headers=KEY)
    problem(server.upload(model, state(1), headers=KEY), 422, "Idempotency-Key")
    problem(server.upload(model, body, alias="prod", headers=KEY), 422, "Idempotency-Key")
    assert server.version(model)["aliases"] == []
    assert numbers(server, model) == [1]


def test_an_idempotency_key_belongs_to_one_model(server, model):
    server.publish(model, state(0), headers=KEY)
    assert server.publish(f"{model}-other", state(1), headers=KEY)["model"] == f"{model}-other"


def test_a_refused_publish_does_not_use_up_its_key(server, model):
    problem(server.upload(model, saved(state())[:-50], headers=KEY), 422)
    assert server.publish(model, state(), headers=KEY)["version"] == 1


def test_of_concurrent_requests_with_one_key_only_one_publishes(server, model):
    bodies = [saved(state(seed)) for seed in range(4)]
    responses = together([lambda body=body: server.upload(model, body, headers=KEY) for body in bodies])
    assert sorted(response.status_code for response in responses) == [201, 422, 422, 422]
    assert numbers(server, model) == [1]


@pytest.mark.parametrize("query", [{}, {"dtype": "fp16"}], ids=["plain", "cast"])
def test_a_key_is_forgotten_with_its_version(server, model, query):
    body = saved(state())
    server.publish(model, body, headers=KEY, **query)
    ok(server.delete(version_path(model, 1)), 204)
    assert server.publish(model, body, headers=KEY, **query)["version"] == 2
    assert server.original(model, 2) == body


def test_a_logs_key_is_forgotten_with_its_version(server, model):
    def log():
        return server.post(f"{version_path(model)}/metrics", data="loss\n0.5\n", headers=KEY)

    server.publish(model, state(0))
    ok(log())
    ok(server.delete(version_path(model, 1)), 204)
    problem(log(), 404)
    server.publish(model, state(1))
    ok(log())
    assert server.version(model)["metrics"] == {"loss": 0.5}
