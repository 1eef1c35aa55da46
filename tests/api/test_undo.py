"""Mistakes that can be seen beforehand, or undone: deletions, retention and edits."""

import pytest
import torch
from support.checkpoints import assert_same, cast, randn, saved, state
from support.client import Client, ok, problem, version_path, warning_codes
from support.operations import MIB, await_recorded, collect, delete, fsck, holder, mint, noise, numbers, packs, recover


def restore(server, model, number):
    return server.post(f"{version_path(model, number)}/restore")


def test_a_version_comes_back_whole_after_a_collection_and_the_loss_of_the_database(deployment):
    server = deployment.serve()
    weights = {"w": randn(200_000), "b": randn(3)}
    labels = {"tag.team": "vision", "metric.top1": 0.5, "description": "kept", "step": 7}
    server.publish("m", weights, dtype="fp16", **labels)
    ok(server.post(f"{version_path('m', 1)}/metrics", data="step,loss\n1,0.9\n2,0.7\n"))
    server.publish("m", state(), headers={"Idempotency-Key": "k"})
    ok(server.patch(version_path("m", 2), json={"locked": True}))
    before, log = server.version("m", 1), server.items(f"{version_path('m', 1)}/metrics")

    delete(server, "m", 1)
    assert collect(server)["purged"] == 0
    problem(server.download("m", 1), 404, "has been deleted", code="version_not_found")
    problem(server.put("/v1/models/m/aliases/prod", json={"version": 1}), 404)
    assert (numbers(server, "m"), server.json("/v1/models/m")["versions"], server.items("/v1/jobs")) == ([2], 1, [])
    assert server.json("/v1/models/m/metrics/summary")["metrics"] == {} and server.json("/v1/stats")["versions"] == 1
    assert ok(restore(server, "m", 1)).json() == before
    assert warning_codes(ok(restore(server, "m", 1)).json()) == ["not_deleted"]

    delete(server, "m", 1)
    await_recorded(server)
    deployment.lose_database()
    assert recover(deployment)["versions"] == 1
    server = deployment.serve()
    collect(server, sweep=True)
    assert numbers(server, "m") == [2] and server.version("m", 2)["locked"]
    assert ok(restore(server, "m", 1)).json()["tags"] == before["tags"]
    assert server.items(f"{version_path('m', 1)}/metrics") == log
    assert_same(server.weights("m", 1), cast(weights, torch.float16))
    assert server.original("m", 1) == saved(weights)

    deployment.lose_database()
    assert recover(deployment)["versions"] == 2
    server = deployment.serve()
    delete(server, "m", 1)
    assert collect(server, grace=0, dry_run=True)["purged"] == collect(server, grace=0)["purged"] == 1
    for model, number in (("m", 1), ("m", 9), ("absent", 1)):
        problem(restore(server, model, number), 404, "cannot be restored", code="not_restorable")
    problem(restore(server, "m", "latest"), 400, "its number")
    assert sum(packs(deployment).values()) < 20_000 and fsck(server)["ok"]
    assert [model["name"] for model in server.items("/v1/models")] == ["m"]


def test_the_grace_period_counts_from_each_deletion(embedded_deployment):
    server = embedded_deployment.serve()
    for seed in range(2):
        server.publish("m", state(seed))
        delete(server, "m", seed + 1)
    embedded_deployment.sql("UPDATE versions SET deleted_at = deleted_at - 25 * 3600 * 1000 WHERE number = 1")
    assert collect(server)["purged"] == 1
    problem(restore(server, "m", 1), 404)
    ok(restore(server, "m", 2))


def test_retention_is_previewed_and_can_keep_what_a_rollback_needs(server, model):
    for seed in range(6):
        server.publish(model, {"w": noise(100_000, f"{model}{seed}")}, alias=["prod"] * (seed in (0, 1, 2, 4)))
    path = f"/v1/models/{model}"

    def preview(**rule):
        answer = ok(server.post(f"{path}/retention/preview", json=rule)).json()
        return [int(at.split("@")[1]) for at in answer["versions"]], warning_codes(answer), answer["freed_bytes"]

    assert preview(keep_last=1) == ([4, 3, 2, 1], ["rollback_lost"], pytest.approx(400_000, rel=0.03))
    assert preview(keep_last=1, keep_previous=2)[:2] == ([4, 1], [])
    assert preview(keep_best=1, metric="los") == ([], ["unknown_metric"], 0)
    problem(server.post(f"{path}/retention/preview", json={"keep_previous": 1}), 400, "keep_last")
    assert server.json(path)["retention"] is None

    ok(server.patch(version_path(model, 1), json={"locked": True}))
    ok(server.patch(path, json={"retention": {"keep_last": 1, "keep_previous": 1}}))
    collect(server)
    assert numbers(server, model) == [1, 3, 5, 6]
    assert ok(server.post(f"{path}/aliases/prod/rollback")).json() == {"model": model, "alias": "prod", "version": 3}
    further = ok(server.post(f"{path}/aliases/prod/rollback", json={"dry_run": True})).json()
    assert (further["version"], warning_codes(further)) == (1, ["skipped_deleted"])
    assert warning_codes(ok(restore(server, model, 2)).json()) == []
    assert warning_codes(ok(restore(server, model, 4)).json()) == ["expires"]
    assert ok(server.post(f"{path}/aliases/prod/rollback")).json()["version"] == 2
    ok(server.patch(path, json={"retention": None}))


def test_only_an_admin_locks_and_a_lock_stops_every_edit(embedded_deployment):
    admin = Client(embedded_deployment.serve("--auth").url, mint(embedded_deployment, "admin"))
    writer, path = holder(admin, "write"), version_path("m", 1)
    writer.publish("m", state(), **{"tag.a": "1"})
    problem(writer.patch(path, json={"locked": True}), 403)
    locked = ok(admin.patch(path, json={"locked": True, "description": "released"})).json()
    problem(writer.patch(path, json={"locked": False}), 403)
    for refused in (
        admin.patch(path, json={"metrics": {"top1": 1}}),
        admin.post(f"{path}/metrics", data="step,top1\n1,1\n"),
        admin.upload("m", state(), **{"tag.a": "2"}),
        admin.delete(path),
        admin.delete("/v1/models/m", dry_run=True),
    ):
        problem(refused, 409, "m@1", code="locked")
    assert admin.version("m", 1) == locked
    assert ok(writer.upload("m", state(), alias="prod", **{"tag.a": "1"})).json()["aliases"] == ["prod"]
    assert ok(admin.patch(path, json={"locked": False, "tags": {"a": None}})).json()["tags"] == {}


def test_the_audit_log_keeps_what_each_edit_replaced(server, model):
    path, gate = f"/v1/models/{model}", {"finite": True, "same_shapes": False, "metrics": []}
    server.publish(model, state(), description="first", **{"tag.a": "1", "metric.top1": 0.5})
    ok(server.patch(version_path(model), json={"tags": {"a": None, "b": "2"}, "description": "second"}))
    ok(server.upload(model, state(), **{"metric.top1": 0.9}))
    for description in ("old", None):
        ok(server.patch(path, json={"description": description}))
    for body in (gate, {"same_shapes": True}):
        ok(server.put(f"{path}/aliases/prod/gate", json=body))
    ok(server.delete(path), 204)
    replaced = [entry["detail"].get("previous") for entry in server.items("/v1/audit", model=model)][::-1]
    assert replaced[1:3] == [{"tags": {"a": "1", "b": None}, "description": "first"}, {"metrics": {"top1": 0.5}}]
    assert (replaced[4]["description"], replaced[5], replaced[6]) == ("old", None, gate)
    assert replaced[7]["gates"]["prod"]["same_shapes"]


def test_sizes_stay_true_when_what_was_shared_is_deleted(deployment):
    server = deployment.serve()
    shared, base = noise(2 * MIB), randn(300_000)
    server.publish("m", {"shared": shared, "own": noise(MIB, 1), "tuned": base})
    server.publish("m", {"shared": shared, "own": noise(MIB, 2), "tuned": base * 1.0001})
    server.publish("copy", {"shared": shared})

    def sizes():
        return {model["name"]: model["stored_bytes"] for model in server.items("/v1/models", sort="-stored_bytes")}

    def freed(path):
        return ok(server.delete(path, dry_run=True)).json()["freed_bytes"]

    at_first = sizes()
    assert list(at_first) == ["m", "copy"] and at_first["copy"] < 2000
    assert freed(version_path("m", 1)) == pytest.approx(MIB, rel=0.01) and freed("/v1/models/copy") < 3000
    assert freed("/v1/models/m") == pytest.approx(at_first["m"] - 2 * MIB, rel=0.01)
    delete(server, "m", 1)
    assert sizes()["m"] == server.version("m", 2)["stored_bytes"] == pytest.approx(at_first["m"] - MIB, rel=0.01)
    assert freed(version_path("m", 2)) == pytest.approx(at_first["m"] - 3 * MIB, rel=0.01), "with the base of its delta"
    ok(restore(server, "m", 1))
    assert sizes() == at_first

    delete(server, "m", 1)
    collect(server, grace=0)
    assert sizes()["m"] == pytest.approx(sum(packs(deployment).values()), rel=0.01)
    ok(server.delete("/v1/models/m"), 204)
    assert sizes() == {"copy": pytest.approx(2 * MIB, rel=0.01)}
    deployment.sql("UPDATE versions SET stored_bytes = 0")
    collect(server, sweep=True)
    assert sizes() == {"copy": pytest.approx(2 * MIB, rel=0.01)}
