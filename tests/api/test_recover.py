"""`statehouse recover` rebuilds a lost database from the bucket, and completes an old one."""

import contextlib
import itertools

import pytest
import torch
from support.checkpoints import assert_same, cast, randn, saved, state
from support.client import ok, problem, version_path
from support.operations import (
    await_recorded,
    collect,
    delta_chunks,
    fsck,
    noise,
    numbers,
    outlive_grace,
    packs,
    recover,
    sample,
)
from support.relay import Fault, Relay

on_s3 = pytest.mark.parametrize("deployment", ["postgres-s3"], indirect=True)


def step(number):
    return {"w": randn(20_000) + number * 1e-5 * randn(20_000, seed=1), "own": noise(5000, number)}


def everything(server):
    """All that the API says about the models, without the ids of rows."""
    found = {}
    for model in server.items("/v1/models"):
        path = f"/v1/models/{model['name']}"
        found[path] = model, server.get(f"{path}/aliases/prod/gate").text
        moves = server.get(f"{path}/aliases/prod/history").json().get("items", [])
        found[f"{path}/history"] = [move | {"id": 0} for move in moves]
        for version in server.items(f"{path}/versions"):
            at = version_path(model["name"], version["version"])
            (version["normalization"]["cast"] or {}).pop("job", None)
            original = server.get(f"{at}/download", format="original").content
            found[at] = version, original, ok(server.get(f"{at}/download")).content, server.items(f"{at}/metrics")
    return found


def test_a_lost_database_is_rebuilt(deployment):
    server = deployment.serve()
    for number in range(1, 5):
        server.publish("run", step(number), alias="prod", step=number, **{"tag.who": "é & ü", "metric.loss": "NaN"})
    ok(server.post("/v1/models/run/aliases/prod/rollback", json={}))
    ok(server.put("/v1/models/run/aliases/prod/gate", json={"finite": True}))
    ok(server.patch("/v1/models/run", json={"description": "a run", "goals": {"loss": "max"}}))
    ok(server.patch(version_path("run", 2), json={"tags": {"who": None, "ok": "yes"}, "metrics": {"top1": 0.1}}))
    log = [{"name": "loss", "step": index, "value": 1 / (index + 1)} for index in range(4700)]
    for records in (log, [{"name": "lr", "value": 0.5}, log[0] | {"value": 7}]):
        ok(server.post(f"{version_path('run', 2)}/metrics", json=records))
    server.publish("half", state(), dtype="fp16", keep_original=False)
    server.publish("gone", state(1), alias="prod")
    ok(server.delete("/v1/models/gone/aliases/prod"), 204)
    for path in ("/v1/models/gone", version_path("run", 1), version_path("run", 4)):
        ok(server.delete(path), 204)
    outlive_grace(deployment)
    collect(server)
    await_recorded(server)
    expected = everything(server)

    deployment.lose_database()
    objects = deployment.objects()
    assert "statehouse recover" in deployment.run("serve", "--listen", "127.0.0.1:0").stderr
    report = recover(deployment)
    assert (report["ok"], report["versions"], report["restored_versions"], report["restored_aliases"]) == (
        True,
        3,
        3,
        1,
    )
    server = deployment.serve()
    assert everything(server) == expected and deployment.objects() == objects

    assert recover(deployment)["restored_versions"] == 0
    collect(server, grace=0, sweep=True)
    assert everything(server) == expected and fsck(server)["ok"]
    assert ok(server.post("/v1/models/run/aliases/prod/rollback", json={})).json()["version"] == 2
    deltas = delta_chunks(deployment)
    assert [server.publish(model, step(5))["version"] for model in ("run", "gone")] == [5, 2]
    assert delta_chunks(deployment) > deltas


def test_a_cast_that_had_not_finished_is_queued_again(embedded_deployment, model):
    server = embedded_deployment.serve("--workers", "0")
    ok(server.upload(model, state(), dtype="fp16", wait=False, alias="prod"), 202)
    embedded_deployment.lose_database()
    recover(embedded_deployment)
    server = embedded_deployment.serve()
    server.wait_until(lambda: server.version(model, 1)["status"] == "ready", "the cast")
    assert_same(server.weights(model, "prod"), cast(state(), torch.float16))


def test_an_old_database_is_noticed_and_completed(deployment):
    server = deployment.serve()
    key = {"Idempotency-Key": "first"}
    server.publish("run", step(1), alias="prod", headers=key)
    server.publish("run", step(2))
    restore = deployment.back_up_database()
    server.wait_until(lambda: server.get("/readyz").ok, "the database")
    server.publish("run", step(3), alias="prod")
    server.publish("new", state())
    ok(server.patch("/v1/models/new", json={"description": "kept"}))
    ok(server.patch(version_path("run", 2), json={"tags": {"ok": "yes"}}))
    ok(server.delete(version_path("run", 1)), 204)
    collect(server, grace=0)
    expected = everything(server)
    server.kill()

    restore()
    server, objects = deployment.serve(), deployment.objects()
    assert server.json("/v1/stats")["database_behind"] and sample(server, "database_behind") == 1
    problem(server.post("/v1/gc", grace=0, sweep=True), 409, "statehouse recover", code="database_behind")
    assert deployment.objects() == objects
    # The old database believes that it still has this key's version, and these chunks.
    assert server.publish("run", step(1), headers=key)["version"] == 4
    assert server.publish("new", state(1))["version"] == 2

    report = recover(deployment)
    assert (report["ok"], report["deleted_versions"]) == (True, ["run@1"])
    collect(server, grace=0, sweep=True)
    found = everything(server)
    versions = [path for path in expected if "/versions/" in path or path.endswith("/history")]
    assert {path: found[path] for path in versions} == {path: expected[path] for path in versions}
    assert server.json("/v1/models/new")["description"] == "kept"
    assert numbers(server, "run") == [2, 3, 4] and fsck(server)["ok"]
    assert_same(server.weights("run", 4), step(1))


def test_damage_is_reported_and_never_taken_for_garbage(embedded_deployment):
    deployment = embedded_deployment
    server = deployment.serve()
    server.publish("torn", {"w": noise(50_000)})
    (torn,) = packs(deployment, "packs/")
    server.publish("unreadable", state(), alias="prod")
    log = f"{version_path('unreadable', 1)}/metrics"
    ok(server.post(log, json=[{"name": "loss", "value": 0.5}]))
    collect(server)
    deployment.lose_database()
    (record,) = packs(deployment, "records/unreadable@version-1@")
    sound = deployment.read_object(record)
    deployment.write_object(record, sound[:-1])
    deployment.write_object(torn, deployment.read_object(torn)[:-1])

    report = recover(deployment, status=1)
    assert (report["damaged_versions"], report["unindexed_packs"]) == (["torn@1"], [torn])
    assert (report["damaged_records"], report["lost_aliases"]) == ([record], ["unreadable@prod"])
    deployment.write_object(record, sound)
    assert recover(deployment, status=1)["restored_versions"] == 1
    server = deployment.serve()
    problem(server.post("/v1/gc"), 409, code="database_behind")
    problem(server.download("torn"), 500, code="damaged")
    assert_same(server.weights("unreadable", "prod"), state())
    assert len(server.items(log)) == 1

    server.publish("torn", {"w": noise(50_000)})
    assert not recover(deployment, status=1)["database_behind"] and fsck(server)["ok"]


def test_fsck_writes_a_damaged_record_again(embedded_deployment, model):
    server = embedded_deployment.serve()
    server.publish(model, state(), alias="prod")
    for key in packs(embedded_deployment, "records/"):
        embedded_deployment.write_object(key, b"")
    assert [fsck(server)["rewritten_records"] for _ in range(2)] == [3, 0]
    embedded_deployment.lose_database()
    assert recover(embedded_deployment)["restored_aliases"] == 1


def test_an_edit_after_a_recovery_outranks_records_that_were_ahead_of_the_head(embedded_deployment, model):
    server = embedded_deployment.serve()
    for seed in range(3):
        server.publish(model, state(seed), alias="prod")
    embedded_deployment.lose_database()
    for key in packs(embedded_deployment, "head/"):
        embedded_deployment.delete_object(key)
    recover(embedded_deployment)
    ok(embedded_deployment.serve().put(f"/v1/models/{model}/aliases/prod", json={"version": 1}))
    embedded_deployment.lose_database()
    recover(embedded_deployment)
    assert embedded_deployment.serve().version(model, "prod")["version"] == 1


def test_a_bucket_that_was_copied_only_in_part_can_be_completed(embedded_deployment, model):
    embedded_deployment.serve().publish(model, state())
    embedded_deployment.lose_database()
    late = {key: embedded_deployment.read_object(key) for key in packs(embedded_deployment)}
    for key in late:
        embedded_deployment.delete_object(key)
    report = recover(embedded_deployment, status=1)
    assert report["damaged_versions"] == [f"{model}@1"] and report["database_behind"]

    for key, data in late.items():
        embedded_deployment.write_object(key, data)
    assert recover(embedded_deployment)["ok"]
    server = embedded_deployment.serve()
    collect(server, grace=0)
    assert_same(server.weights(model), state())


def test_a_mistyped_folder_is_not_recovered(embedded_deployment):
    result = embedded_deployment.run("recover")
    assert result.returncode == 1 and "no registry" in result.stderr and not embedded_deployment.data_dir.exists()


class Refuser(Relay):
    """Refuses one request to S3, in a way that its client does not retry."""

    countdown = 0

    def admit(self, seen):
        with self._lock:
            self.countdown -= 1
            return Fault(seen.method, status=403 if self.countdown == 0 else None)


@on_s3
def test_whichever_request_to_s3_fails_nothing_acknowledged_is_lost(deployment):
    with contextlib.closing(Refuser(deployment.store.endpoint)) as relay:
        env = {"AWS_ENDPOINT": relay.url}
        server, kept, deleted = deployment.serve(env=env), {}, set()
        actions = {
            "publish": lambda model: server.upload(model, saved(step(2)), alias="prod"),
            "delete": lambda model: server.delete(version_path(model, 1)),
        }
        for name, act in actions.items():
            for request in itertools.count(1):
                model = f"{name}-{request}"
                server.publish(model, step(request + 2))
                relay.countdown = request
                response = act(model)
                reached, relay.countdown = relay.countdown <= 0, 0
                assert response.ok or (reached and response.status_code == 503), response.text
                if name == "publish":
                    kept |= {(model, 1): step(request + 2)} | ({(model, "prod"): step(2)} if response.ok else {})
                elif response.ok:
                    deleted.add(model)
                if not reached:
                    assert request > 3
                    break
        for request in itertools.count(1):
            relay.countdown = request
            if server.post("/v1/gc", grace=0).ok and relay.countdown > 0:
                break
        relay.countdown = 0

    deployment.lose_database()
    assert recover(deployment)["ok"]
    server = deployment.serve()
    for (model, ref), weights in kept.items():
        assert_same(server.weights(model, ref), weights)
    assert deleted and all(numbers(server, model) == [] for model in deleted)


@on_s3
def test_a_version_that_is_deleted_during_a_recovery_stays_deleted(deployment, model):
    server = deployment.serve()
    server.publish(model, state())
    with contextlib.closing(Relay(deployment.store.endpoint)) as relay:
        (pack,) = packs(deployment, "packs/")
        relay.faults.append(Fault("GET", pack, before=lambda: server.delete(version_path(model, 1))))
        assert deployment.run("recover", env={"AWS_ENDPOINT": relay.url}).returncode == 0
    assert numbers(server, model) == []


@on_s3
def test_whichever_request_to_s3_fails_a_recovery_can_be_run_again(deployment, model):
    server = deployment.serve()
    server.publish(model, step(1))
    restore = deployment.back_up_database()
    server.wait_until(lambda: server.get("/readyz").ok, "the database")
    server.publish(model, step(2), alias="prod")
    await_recorded(server)
    server.kill()
    restore()
    with contextlib.closing(Refuser(deployment.store.endpoint)) as relay:
        for request in itertools.count(1):
            relay.countdown = request
            result = deployment.run("recover", env={"AWS_ENDPOINT": relay.url})
            assert result.returncode == 0 or "403" in result.stderr, result.stderr
            if relay.countdown > 0:
                break
    server = deployment.serve()
    assert request > 10 and not server.json("/v1/stats")["database_behind"]
    assert_same(server.weights(model, "prod"), step(2))
