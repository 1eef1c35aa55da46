"""What is stored: deduplication, compression, durability and verified reads."""

import contextlib

import pytest
import requests
import safetensors.torch
import torch
from support.checkpoints import assert_same, cast, prefixed, randn, saved, state
from support.client import ok
from support.deployment import Deployment

MIB = 1 << 20


def stored(deployment):
    return sum(deployment.objects().values())


def test_equal_tensors_are_stored_once_across_versions_models_and_containers(deployment):
    server = deployment.serve()
    weights = {"body": randn(MIB), "head": randn(10_000, seed=1)}
    bodies = [
        ("a", saved(weights)),
        ("a", saved(weights | {"head": randn(10_000, seed=2)})),
        ("b", saved({"epoch": 3, "model": prefixed("module.", weights)})),
        ("c", safetensors.torch.save(weights)),
        ("d", saved(weights, _use_new_zipfile_serialization=False)),
    ]
    server.publish(*bodies[0])
    first = stored(deployment)
    assert 3 * MIB < first < 0.85 * len(bodies[0][1])

    for name, body in bodies[1:]:
        assert server.publish(name, body)["stored_bytes"] < 50_000
        assert server.original(name) == body
    assert stored(deployment) - first < 60_000
    stats = server.json("/v1/stats")
    assert stats["logical_bytes"] == sum(len(body) for _, body in bodies)
    assert stats["stored_bytes"] == pytest.approx(stored(deployment), rel=0.01)


def test_tied_and_repeated_tensors_are_stored_once_even_when_cast(deployment, model):
    shared = randn(MIB // 2)
    deployment.serve().publish(model, {"embed": shared, "head": shared, "copy": shared.clone()}, dtype="fp16")
    assert 2 * MIB < stored(deployment) < 3 * MIB


def test_dropping_the_original_stores_only_the_cast(deployment, model):
    server = deployment.serve()
    server.publish(model, {"w": randn(MIB)}, dtype="fp16", keep_original=False)
    ok(server.post("/v1/gc", grace=0))
    assert MIB < stored(deployment) < 2 * MIB
    assert_same(server.weights(model), {"w": randn(MIB).half()})


def test_thousands_of_small_tensors_are_a_few_objects(deployment, model):
    server = deployment.serve()
    weights = {f"t{index}": row.clone() for index, row in enumerate(randn(2000, 300))}
    server.publish(model, safetensors.torch.save(weights))
    assert len(deployment.objects()) <= 10
    assert_same(server.weights(model), weights)


@pytest.mark.parametrize("end", ["stop", "kill"])
def test_an_acknowledged_publish_survives_a_restart(deployment, model, end):
    weights = state() | {"wide": randn(400_000)}
    body, key = saved(weights), {"Idempotency-Key": "k"}
    query = {"dtype": "fp16", "alias": "prod", "tag.a": "b", "headers": key}
    first = deployment.serve()
    version = first.publish(model, body, **query)
    assert getattr(first, end)() == (0 if end == "stop" else -9)

    second = deployment.serve()
    assert second.version(model, "prod") == version
    assert second.original(model) == body
    assert_same(second.weights(model), cast(weights, torch.float16))
    assert second.publish(model, body, **query) == version
    assert second.publish(model, state(1))["version"] == 2


@pytest.mark.parametrize("deployment", ["postgres-s3"], indirect=True)
def test_replicas_serve_each_others_versions(deployment, model):
    one, other = deployment.serve(), deployment.serve()
    one.publish(model, state(0), alias="prod")
    assert_same(other.weights(model, "prod"), state(0))
    other.publish(model, state(1), alias="prod")
    ours, theirs = (ok(server.download(model, "prod", format="pt")) for server in (one, other))
    assert (ours.content, ours.headers["ETag"]) == (theirs.content, theirs.headers["ETag"])
    assert_same(one.weights(model, "prod"), state(1))


def test_a_damaged_chunk_aborts_the_download_and_publishing_again_repairs_it(deployment, model):
    server, weights = deployment.serve(), {"w": randn(MIB)}
    body = saved(weights)
    server.publish(model, body)
    key, size = max(deployment.objects().items(), key=lambda item: item[1])
    pack = bytearray(deployment.read_object(key))
    pack[size // 2] ^= 1
    deployment.write_object(key, pack)

    with pytest.raises(requests.RequestException):
        server.download(model).raise_for_status()

    server.upload(model, body).raise_for_status()
    assert_same(server.weights(model, 1), weights)


def test_a_database_refuses_to_start_on_another_ones_bucket(postgres, s3, tmp_path_factory):
    with contextlib.ExitStack() as stack:
        one, other = (
            stack.enter_context(contextlib.closing(Deployment(tmp_path_factory.mktemp("pair"), postgres, s3)))
            for _ in range(2)
        )
        for deployment in (one, other):
            deployment.serve().stop()
        one.flags[-1] = other.flags[-1]
        result = one.run("serve", "--listen", "127.0.0.1:0")
    assert result.returncode != 0
    assert "instance" in result.stderr
