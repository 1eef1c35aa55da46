"""Outages of the database and the store, crashes, mismatched pairs, and the backups that the docs describe."""

import contextlib
import resource
import shutil
import signal
import sqlite3
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
import requests
import torch
from support.checkpoints import assert_same, cast, state
from support.client import Client, ok, problem, version_path
from support.deployment import Deployment
from support.operations import (
    MIB,
    collect,
    fsck,
    mint,
    noise,
    numbers,
    outlive_grace,
    packs,
    recover,
    sample,
    succeeded,
)
from support.proxy import Proxy
from support.services import SERVERS
from support.tus import append, begin

on_postgres_and_s3 = pytest.mark.parametrize("deployment", ["postgres-s3"], indirect=True)


def await_ready(server):
    server.wait_until(lambda: server.get("/readyz").status_code == 200, "the server to be ready")


@on_postgres_and_s3
def test_the_server_outlives_an_outage_of_the_database(deployment, model):
    postgres = deployment.postgres
    with contextlib.closing(Proxy(postgres.port)) as proxy:
        deployment.connect_through(proxy.port)
        server = deployment.serve()
        server.publish(model, state(0))
        with proxy.away(), ThreadPoolExecutor() as threads:
            readiness, publish = threads.submit(server.get, "/readyz"), threads.submit(server.upload, model, state(1))
            assert sample(server, "database_up") == 0
            ok(server.get("/healthz"))
            problem(readiness.result(), 503)
            problem(publish.result(), 503, code="database_unavailable")
            assert "Retry-After" in publish.result().headers
        await_ready(server)
        assert server.publish(model, state(1), dtype="fp16")["version"] == 2
        assert_same(server.weights(model), cast(state(1), torch.float16))
        assert fsck(server)["ok"] and postgres.password not in server.log


@on_postgres_and_s3
def test_an_outage_of_the_store_is_not_taken_for_damage(deployment, model):
    with contextlib.closing(Proxy(deployment.store.port)) as proxy:
        server = deployment.serve(env={"AWS_ENDPOINT": proxy.url})
        server.publish(model, state(0))
        needed = packs(deployment)
        with proxy.away(), ThreadPoolExecutor(4) as threads:
            readiness = threads.submit(server.get, "/readyz")
            attempts = [
                threads.submit(server.upload, "other", state(1)),
                threads.submit(server.download, model, format="original"),
                threads.submit(server.post, "/v1/fsck"),
            ]
            problem(readiness.result(), 503)
            for attempt in attempts:
                problem(attempt.result(), 503, code="store_unavailable")
            assert numbers(server, model) == [1] and sample(server, "damaged_chunks") == 0
        await_ready(server)
        collect(server, grace=0)
        assert packs(deployment) == needed and server.json("/v1/stats")["packs"] == len(needed)
        assert server.publish("other", state(1))["version"] == 1
        assert_same(server.weights(model), state(0))


def test_a_crash_in_the_middle_of_a_pack_leaves_nothing(embedded_deployment):
    """SIGXFSZ kills the server at the very write that takes a pack past the limit."""
    server = embedded_deployment.serve("--upload-expiry", "1s")
    resource.prlimit(server.child.pid, resource.RLIMIT_CORE, (0, 0))
    resource.prlimit(server.child.pid, resource.RLIMIT_FSIZE, (2 * MIB, 2 * MIB))
    with pytest.raises(requests.ConnectionError):
        append(server, begin(server, 3 * MIB), 0, noise(3 * MIB).numpy().tobytes())
    assert server.child.wait(60) == -signal.SIGXFSZ
    assert sum(packs(embedded_deployment).values()) == 2 * MIB

    server = embedded_deployment.serve()
    server.wait_until(lambda: collect(server, grace=0)["objects"], "the pack to be collected")
    assert packs(embedded_deployment) == {}


@pytest.mark.parametrize("lost", ["catalog.db*", "objects"])
def test_half_a_registry_refuses_to_start_or_collect(embedded_deployment, model, tmp_path, lost):
    server = embedded_deployment.serve()
    server.publish(model, state())
    server.stop()
    moved = [shutil.move(path, tmp_path) for path in embedded_deployment.data_dir.glob(lost)]
    remaining = packs(embedded_deployment)
    for command in (["serve", "--listen", "127.0.0.1:0"], ["gc", "--sweep", "--grace", "0"]):
        result = embedded_deployment.run(*command)
        assert result.returncode == 1 and "belongs to another" in result.stderr
    assert packs(embedded_deployment) == remaining

    for path in embedded_deployment.data_dir.glob(lost):
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    for path in moved:
        shutil.move(path, embedded_deployment.data_dir)
    assert_same(embedded_deployment.serve().weights(model), state())


@pytest.mark.parametrize("command", [["gc"], ["fsck"], ["token", "list"]])
def test_a_mistyped_folder_is_not_a_healthy_registry(embedded_deployment, command):
    result = embedded_deployment.run(*command)
    assert result.returncode == 1 and "no registry" in result.stderr
    assert not embedded_deployment.data_dir.exists()


def copy_database(source, target):
    if source.postgres:
        dump = target.home / "catalog.dump"
        subprocess.check_call([SERVERS / "bin/pg_dump", "-Fc", "-f", dump, source.postgres.url(source.name)])
        subprocess.check_call([SERVERS / "bin/pg_restore", "--no-owner", "-d", target.postgres.url(target.name), dump])
    else:
        (target.data_dir / "objects/packs").mkdir(parents=True)
        with contextlib.closing(sqlite3.connect(source.data_dir / "catalog.db")) as catalog:
            catalog.execute("VACUUM INTO ?", [str(target.data_dir / "catalog.db")])


def test_a_backup_of_a_running_registry_restores(deployment, model, tmp_path_factory):
    """The database first, then the objects. What happens in between does no harm within the grace period."""
    token = mint(deployment, "admin")
    live = Client(deployment.serve("--auth").url, token)
    first = {"shared": noise(10_000), "own": noise(100_000, seed=1)}
    live.publish(model, first)
    live.publish(model, state() | {"shared": first["shared"]}, dtype="fp16", alias="prod", **{"metric.top1": 0.5})
    versions = live.items(f"/v1/models/{model}/versions")

    with contextlib.closing(
        Deployment(tmp_path_factory.mktemp("backup"), deployment.postgres, deployment.store)
    ) as backup:
        copy_database(deployment, backup)
        ok(live.delete(version_path(model, 1)), 204)
        live.publish(model, state(2))
        outlive_grace(deployment)
        assert collect(live)["rewritten_packs"] == 1
        for key in deployment.objects():
            backup.write_object(key, deployment.read_object(key))

        succeeded(backup.run("fsck"))
        restored = Client(backup.serve("--auth").url, token)
        assert restored.items(f"/v1/models/{model}/versions") == versions
        assert_same(restored.weights(model, 1), first)
        assert ok(restored.download(model, "prod")).content == ok(live.download(model, "prod")).content
        assert restored.publish(model, state(3), dtype="bf16")["version"] == 4
        assert recover(backup)["deleted_versions"] == [f"{model}@1"]
        collect(restored, grace=0, sweep=True)
        assert numbers(restored, model) == [2, 3, 4] and fsck(restored)["ok"]
