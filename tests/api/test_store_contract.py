"""What the registry needs of an object store, on each kind that can run here: writes, ranges, listings and deletes."""

import contextlib

import pytest
import torch
from support.checkpoints import assert_same, cast, randn, saved, state
from support.client import ok, problem, version_path
from support.deployment import Deployment
from support.operations import MIB, await_recorded, collect, fsck, noise, numbers, packs, recover
from support.tus import TUS, append, begin


@pytest.fixture(params=["folder", "s3", "azurite"])
def deployment(request, tmp_path):
    store = None if request.param == "folder" else request.getfixturevalue(request.param)
    postgres = request.getfixturevalue("postgres") if request.param == "s3" else None
    with contextlib.closing(Deployment(tmp_path, postgres, store)) as private:
        yield private


def test_what_is_written_is_read_whole_and_by_range(deployment, model):
    server, weights = deployment.serve(), {"large": noise(20 * MIB), "w": randn(50_000)}
    body = saved(weights)
    server.publish(model, body, dtype="fp16")
    assert len(packs(deployment, "packs/")) > 2
    reader = deployment.serve()
    assert reader.original(model) == body
    assert_same(reader.weights(model, include="w"), cast({"w": weights["w"]}, torch.float16))
    for first, last in [(0, 0), (MIB - 1, 9 * MIB), (len(body) - 5, len(body) - 1)]:
        part = reader.download(model, format="original", headers={"Range": f"bytes={first}-{last}"})
        assert ok(part, 206).content == body[first : last + 1]


def test_what_is_deleted_is_gone_and_a_stray_is_listed(deployment, model):
    server, body = deployment.serve(), saved(state(1))
    server.publish(model, state(0))
    needed = packs(deployment)
    upload = begin(server, len(body))
    ok(append(server, upload, 0, body), 204)
    assert packs(deployment, "staged/")
    ok(server.post("/v1/models/other/versions", upload=upload), 201)
    ok(server.delete(f"/v1/uploads/{upload}", headers=TUS), 204)
    ok(server.delete(version_path("other", 1)), 204)
    deployment.write_object(f"packs/{'0' * 32}", b"stray")
    for _ in range(2):
        collect(server, grace=0, sweep=True)
    assert packs(deployment) == needed and fsck(server)["ok"]


@pytest.mark.parametrize("loss", ["cut", "emptied", "deleted"])
def test_a_pack_that_is_cut_or_gone_is_damage(deployment, model, loss):
    server, body = deployment.serve(), saved({"a": randn(20_000), "b": randn(20_000, seed=1)})
    server.publish(model, body)
    (key,) = packs(deployment, "packs/")
    if loss != "deleted":
        deployment.write_object(key, deployment.read_object(key)[: 50_000 if loss == "cut" else 0])
    else:
        deployment.delete_object(key)

    problem(server.download(model, include="b"), 500, code="damaged")
    assert fsck(server)["damaged_versions"] == [f"{model}@1"]
    ok(server.upload(model, body))
    assert fsck(server)["ok"] and server.original(model) == body


def test_the_listing_rebuilds_a_lost_database(deployment, model):
    server = deployment.serve()
    for seed in range(3):
        server.publish(model, state(seed), alias="prod")
    ok(server.delete(version_path(model, 2)), 204)
    await_recorded(server)
    deployment.lose_database()
    assert recover(deployment)["restored_versions"] == 2
    server = deployment.serve()
    assert numbers(server, model) == [1, 3]
    assert_same(server.weights(model, "prod"), state(2))
