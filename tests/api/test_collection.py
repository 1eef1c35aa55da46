"""Collection frees what nothing needs, and only that."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import safetensors.torch
import torch
from support.checkpoints import assert_same, randn, state
from support.client import ok, version_path
from support.operations import (
    MIB,
    Exchange,
    collect,
    delete,
    delta_chunks,
    fsck,
    long_download,
    noise,
    numbers,
    outlive_grace,
    packs,
    succeeded,
)


def retain(server, model, **retention):
    ok(server.patch(f"/v1/models/{model}", json={"retention": retention}))


def test_garbage_is_estimated_then_trashed_then_deleted(deployment):
    server, kept = deployment.serve(), {"w": noise(50_000)}
    server.publish("kept", kept)
    needed = packs(deployment)
    server.publish("gone", {"other": noise(200_000, seed=1)})
    delete(server, "gone", 1)
    everything, stats = packs(deployment), server.json("/v1/stats")
    garbage = sum(everything.values()) - sum(needed.values())

    estimate = collect(server, dry_run=True, grace=0)
    assert estimate["freed_bytes"] == garbage > 200_000
    assert (packs(deployment), server.json("/v1/stats")) == (everything, stats)

    assert collect(server)["chunks"] == 0
    outlive_grace(deployment)
    trashed = collect(server)
    assert (trashed["chunks"], trashed["freed_bytes"], trashed["trash_bytes"]) == (estimate["chunks"], 0, garbage)
    assert packs(deployment) == everything

    freed = json.loads(succeeded(deployment.run("gc", "--grace", "0", "--json")))
    assert (freed["freed_bytes"], freed["trash_bytes"]) == (garbage, 0)
    assert packs(deployment) == needed
    assert_same(server.weights("kept"), kept)


def test_a_pack_is_rewritten_once_a_twelfth_of_it_is_dead(deployment):
    server = deployment.serve()
    parts = {name: noise(100_000, seed) for seed, name in enumerate("abcd")} | {"e": noise(20_000, seed=4)}
    for names in ("abcde", "abcd", "a"):
        server.publish(names, {name: parts[name] for name in names})

    delete(server, "abcde", 1)
    assert collect(server, grace=0)["rewritten_packs"] == 0
    assert sum(packs(deployment).values()) > 420_000
    delete(server, "abcd", 1)
    assert collect(server, grace=0)["rewritten_packs"] >= 1
    assert sum(packs(deployment).values()) == server.json("/v1/stats")["stored_bytes"] < 105_000
    assert_same(server.weights("a"), {"a": parts["a"]})
    assert fsck(server)["ok"]


def run_of(count, drift, dtype=torch.float32):
    """Related versions: one tensor is frozen, one drifts, and one is new each time."""
    moving = 0.02 * randn(100_000)
    for step in range(count):
        moving = moving + drift * randn(100_000, seed=step + 1)
        weights = {"frozen": randn(60_000, seed=99), "moving": moving, "new": randn(20_000, seed=50 + step)}
        yield {name: tensor.to(dtype) for name, tensor in weights.items()}


@pytest.mark.parametrize(
    ("deployment", "drift", "dtype"),
    [("embedded", 1e-3, torch.bfloat16), ("embedded", 1e-5, torch.float16), ("postgres-s3", 1e-4, torch.float32)],
    indirect=["deployment"],
)
def test_the_last_of_a_run_takes_little_more_than_it_would_alone(deployment, drift, dtype):
    server, versions = deployment.serve(), list(run_of(5, drift, dtype))
    server.publish("alone", versions[-1])
    alone = sum(packs(deployment).values())
    delete(server, "alone", 1)
    collect(server, grace=0)
    assert packs(deployment) == {}

    for weights in versions:
        server.publish("run", weights)
    assert delta_chunks(deployment) >= 4
    retain(server, "run", keep_last=1)
    collect(server, grace=0)
    assert sum(packs(deployment).values()) <= 1.15 * alone
    assert_same(server.weights("run", 5), versions[-1])
    assert fsck(server)["ok"]


def test_a_dead_base_stays_while_it_saves_room(embedded_deployment):
    server, base = embedded_deployment.serve(), randn(50_000)
    server.publish("base", {"w": base})
    children = {name: {"w": base + 1e-6 * randn(50_000, seed=seed)} for seed, name in enumerate("abc", 1)}
    for name, weights in children.items():
        server.publish(name, weights, parent="base@1")
    delete(server, "base", 1)
    collect(server, grace=0)
    assert delta_chunks(embedded_deployment) == 3

    for name in "ab":
        assert_same(server.weights(name), children[name])
        delete(server, name, 1)
    collect(server, grace=0)
    assert delta_chunks(embedded_deployment) == 0
    assert_same(server.weights("c"), children["c"])


def test_only_a_sweep_finds_garbage_that_left_no_note(embedded_deployment, model):
    server = embedded_deployment.serve()
    server.publish(model, state())
    delete(server, model, 1)
    embedded_deployment.sql("DELETE FROM versions")
    embedded_deployment.sql("UPDATE holders SET examined = 1")
    assert collect(server, grace=0)["chunks"] == 0
    assert collect(server, grace=0, sweep=True)["chunks"] > 0 and packs(embedded_deployment) == {}


@pytest.mark.parametrize(
    ("retention", "kept"),
    [
        ({"keep_last": 2}, [1, 5, 6]),
        ({"keep_last": 9}, [1, 2, 3, 4, 5, 6]),
        ({"keep_best": 2, "metric": "val_loss"}, [1, 2, 4, 6]),
        ({"keep_last": 2, "keep_best": 1, "metric": "top1"}, [1, 3, 5, 6]),
        ({"keep_best": 1, "metric": "val_los"}, [1, 2, 3, 4, 5, 6]),
    ],
    ids=["last", "fewer", "lowest", "highest", "mistyped"],
)
def test_retention_keeps_the_last_the_best_and_the_aliased(server, model, retention, kept):
    losses, accuracies = [0.9, 0.2, "NaN", 0.1, 0.5, 0.6], [0.1, 0.2, 0.9, 0.3, 0.4, 0.5]
    for number, (loss, top1) in enumerate(zip(losses, accuracies, strict=True), 1):
        labels = {"metric.val_loss": loss, "metric.top1": top1, "alias": ["prod"] if number == 1 else []}
        server.publish(model, {"w": randn(4, seed=number)}, **labels)
    retain(server, model, **retention)
    doomed = {f"{model}@{number}" for number in range(1, 7) if number not in kept}

    assert {name for name in collect(server, dry_run=True)["versions"] if name.startswith(model)} == doomed
    assert len(numbers(server, model)) == 6
    assert {name for name in collect(server)["versions"] if name.startswith(model)} == doomed
    assert numbers(server, model) == kept
    causes = [entry["detail"].get("cause") for entry in server.items("/v1/audit", model=model)]
    assert causes.count("retention") == len(doomed)


def test_a_waiting_cast_keeps_its_version_and_its_source(embedded_deployment, model):
    server = embedded_deployment.serve("--workers", "0")
    ok(server.upload(model, {"w": randn(1000)}, dtype="fp16", wait=False), 202)
    server.publish(model, state(1))
    retain(server, model, keep_last=1)
    assert collect(server, grace=0)["versions"] == []
    embedded_deployment.spawn("worker", "--device", "cpu")
    server.wait_until(lambda: server.version(model, 1)["status"] == "ready", "the cast")
    assert_same(server.weights(model, 1), {"w": randn(1000).half()})


def test_only_a_sweep_finds_objects_without_a_row(deployment, model):
    server = deployment.serve()
    server.publish(model, state())
    needed = packs(deployment)
    deployment.write_object("packs/" + "f" * 32, bytes(5000))
    deployment.write_object("notes.txt", b"not a pack")

    assert collect(server, grace=0)["objects"] == 0
    assert collect(server, grace=0, sweep=True, dry_run=True)["orphans"] == 1
    assert collect(server, sweep=True)["trash_bytes"] == 5000
    assert collect(server, grace=0)["freed_bytes"] == 5000
    assert packs(deployment) == needed and "notes.txt" in deployment.objects()
    assert_same(server.weights(model), state())


def test_collection_runs_by_itself(embedded_deployment, model):
    server = embedded_deployment.serve("--gc-interval", "100ms", "--gc-grace", "0")
    for seed in range(2):
        server.publish(model, {"w": noise(100_000, seed)})
    retain(server, model, keep_last=1)
    server.wait_until(lambda: server.json("/v1/stats")["stored_bytes"] < 110_000, "a collection")
    assert numbers(server, model) == [2]
    assert server.json("/v1/audit", limit=1)["items"][0]["actor"] == "collector"


def test_publishes_revive_garbage_while_two_servers_collect_it(deployment):
    servers, done = [deployment.serve(), deployment.serve()], threading.Event()
    pool = [noise(20_000, seed) for seed in range(3)]

    def churn(server, model):
        for turn in range(8):
            weights = {"shared": pool[turn % 3], "own": noise(50_000, f"{model}{turn}")}
            number = server.publish(model, weights)["version"]
            if turn:
                delete(server, model, number - 1)
            assert_same(server.weights(model, number), weights)

    def keep_collecting(server):
        freed = 0
        while not done.is_set():
            freed += collect(server, grace=0)["freed_bytes"]
        return freed

    with ThreadPoolExecutor(4) as threads:
        collectors = [threads.submit(keep_collecting, server) for server in servers]
        try:
            list(threads.map(churn, servers, "ab"))
        finally:
            done.set()
        assert sum(collector.result() for collector in collectors) > 0
    assert fsck(servers[0])["ok"]


def test_a_running_download_outlives_a_rewrite_and_then_its_version(embedded_deployment):
    """The download is far longer than what the server reads ahead, and its tail lies in a pack that dies."""
    server = embedded_deployment.serve("--threads", "1")
    weights = long_download(36) | {"tail": noise(100_000, seed=1)}
    server.publish("first", {"tail": weights["tail"], "dead": noise(500_000, seed=2)})
    server.publish("second", weights)
    path = f"{version_path('second')}/download"

    running = Exchange(server, "GET", path).getresponse()
    delete(server, "first", 1)
    assert collect(server, grace=0)["rewritten_packs"] == 1
    assert_same(safetensors.torch.load(running.read()), weights)

    running = Exchange(server, "GET", path).getresponse()
    delete(server, "second", 1)
    outlive_grace(embedded_deployment)
    assert collect(server)["trash_bytes"] > MIB
    assert_same(safetensors.torch.load(running.read()), weights)
