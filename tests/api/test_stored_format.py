"""A registry in any released stored format opens, reads back exactly, takes new versions, and can be recovered."""

import contextlib
import gzip
import hashlib
import json
import shutil
import sqlite3
import subprocess

import pytest
import safetensors.torch
from support.checkpoints import assert_same, randn, saved
from support.client import Client, ok, problem
from support.deployment import ROOT, Deployment
from support.hub import served_files
from support.operations import await_recorded, collect, delta_chunks, described, fsck, packs, recover
from support.process import wait_until
from support.services import SERVERS

FIXTURES = ROOT / "tests/fixtures"


@pytest.fixture(params=["format-1", "format-1-postgres", "format-2"])
def stored(request, tmp_path):
    """A deployment that holds a copy of a fixture, with what it must answer as `expected`."""
    folder = FIXTURES / request.param
    dump = folder / "catalog.sql.gz"
    postgres = request.getfixturevalue("postgres") if dump.exists() else None
    with contextlib.closing(Deployment(tmp_path, postgres)) as deployment:
        shutil.copytree(folder / "data", deployment.data_dir)
        if postgres:
            command = [SERVERS / "bin/psql", "-Xq", "-v", "ON_ERROR_STOP=1", postgres.url(deployment.name)]
            subprocess.run(command, input=gzip.decompress(dump.read_bytes()), check=True, capture_output=True)
        deployment.expected = json.loads((folder / "expected.json").read_text())
        yield deployment


def within(actual, expected):
    """`actual` without the fields that `expected` lacks, since later builds may add some."""
    if isinstance(actual, dict) and isinstance(expected, dict):
        return {key: within(value, expected[key]) for key, value in actual.items() if key in expected}
    if isinstance(actual, list) and isinstance(expected, list) and len(actual) == len(expected):
        return list(map(within, actual, expected))
    return actual


def without(value, *names):
    if isinstance(value, dict):
        return {key: without(item, *names) for key, item in value.items() if key not in names}
    return [without(item, *names) for item in value] if isinstance(value, list) else value


def assert_content(client, expected):
    files = {path: hashlib.sha256(ok(client.get(path)).content).hexdigest() for path in expected["files"]}
    assert files == expected["files"]
    for download in expected["downloads"]:
        tensors = safetensors.torch.load(ok(client.get(download["path"], **download["query"])).content)
        assert described(tensors) == download["tensors"], download["path"]
    cast = client.version("cast", 2)
    assert cast in client.items("/v1/versions", digest=cast["weights"]["digest"])
    problem(client.download("cast", 2, format="original"), 410)
    for commit, served in expected.get("commits", {}).items():
        assert served_files(client, *commit.split("@")) == served, commit


def test_everything_reads_back_and_then_outlives_the_database(stored):
    before = {key: stored.read_object(key) for key in packs(stored)}
    server = stored.serve("--auth")
    server.headers = Client(server.url, stored.expected["token"]).headers
    assert delta_chunks(stored) > 0
    assert_content(server, stored.expected)
    for path, answer in stored.expected["answers"].items():
        assert within(server.json(path), answer) == answer, path
    await_recorded(server)
    assert fsck(server)["ok"] and {key: stored.read_object(key) for key in before} == before

    stored.lose_database()
    assert recover(stored)["ok"]
    server = stored.serve()
    assert_content(server, stored.expected)
    for path, answer in stored.expected["answers"].items():
        if path.startswith("/v1/models"):
            answer = without(answer, "job", "id")
            assert within(server.json(path), answer) == answer, path
    assert server.publish("deflated", {"w": randn(5)})["version"] == 3


def test_new_versions_build_on_the_old(stored):
    server = stored.serve()
    deltas, weights = delta_chunks(stored), server.weights("run", 3)
    weights["f32"] *= 1.0001
    assert server.publish("run", weights, alias="prod")["version"] == 4
    assert delta_chunks(stored) > deltas
    assert server.publish("deflated", weights, dtype="bf16")["version"] == 3
    assert collect(server, grace=0, sweep=True)["orphans"] == 0
    assert_content(server, stored.expected)

    await_recorded(server)
    for number in (1, 2, 3):
        ok(server.delete(f"/v1/models/run/versions/{number}"), 204)
    collect(server, grace=0)
    beside = {key.removeprefix("indexes/") for key in packs(stored, "indexes/")}
    assert beside <= {key.removeprefix("packs/") for key in packs(stored)}
    stored.lose_database()
    assert recover(stored)["ok"]
    assert_same(stored.serve().weights("run", "prod"), weights)


@pytest.mark.parametrize("stored", ["format-1", "format-1-postgres"], indirect=True)
def test_a_job_that_was_running_before_the_upgrade_is_finished(stored):
    stored.sql("""INSERT INTO cast_jobs (version_id, source_id, purpose, recipe, status, attempts, due_at, created_at)
        SELECT MIN(id), MIN(source_id), '"conversion"', '{"dtype": "bf16"}', 'running', 1, 1, 1 FROM versions""")
    server = stored.serve()
    job = wait_until(lambda: (job := server.items("/v1/jobs")[0])["status"] == "succeeded" and job, "the job")
    assert (job["model"], job["cast"]["dtype"], job["attempts"]) == ("run", "bf16", 2)


@pytest.mark.parametrize("stored", ["format-1"], indirect=True)
def test_a_backup_from_before_the_upgrade_is_completed(stored):
    restore = stored.back_up_database()
    server = stored.serve()
    await_recorded(server)
    server.publish("run", {"w": randn(5)}, alias="staging")
    ok(server.patch("/v1/models/run/versions/1", json={"tags": {"run": "eight"}}))
    server.kill()
    # As though the upgrade had not come as far as the old manifests.
    for key, size in packs(stored, "manifests/").items():
        if size > 2000:
            stored.delete_object(key)
    restore()
    assert recover(stored)["ok"]
    server = stored.serve()
    await_recorded(server)
    collect(server, grace=0)
    assert_content(server, stored.expected)
    assert server.version("run", "staging")["version"] == 4 and server.version("run", 1)["tags"] == {"run": "eight"}


@pytest.mark.parametrize("stored", ["format-1"], indirect=True)
def test_a_format_1_store_alone_is_not_taken_for_an_empty_registry(stored):
    stored.lose_database()
    result = stored.run("recover")
    assert result.returncode == 1 and "no records" in result.stderr
    assert "belongs to another" in stored.run("gc", "--sweep", "--grace", "0").stderr


@pytest.mark.parametrize("stored", ["format-1"], indirect=True)
@pytest.mark.parametrize("damage", ["UPDATE manifests SET body = substr(body, 1, 40)", "DELETE FROM manifests"])
def test_a_damaged_format_1_manifest_is_named_and_does_not_stop_the_upgrade(stored, damage):
    source = "SELECT source_id FROM versions WHERE number = 1 AND summary LIKE '%net.npz%'"
    stored.sql(f"{damage} WHERE holder_id = ({source})")
    server = stored.serve()
    await_recorded(server)
    problem(server.download("deflated", 1), 500, code="damaged")
    server.publish("deflated", saved({"w": randn(3)}))
    stored.lose_database()
    assert recover(stored, status=1)["damaged_versions"] == ["deflated@1"]


@pytest.mark.parametrize("stored", ["format-1"], indirect=True)
def test_a_database_from_a_later_build_is_refused(stored):
    with contextlib.closing(sqlite3.connect(stored.data_dir / "catalog.db")) as catalog, catalog:
        columns = "version, description, success, checksum, execution_time"
        catalog.execute(f"INSERT INTO _sqlx_migrations ({columns}) VALUES (9999, 'later', TRUE, x'00', 0)")
    result = stored.run("serve", "--listen", "127.0.0.1:0")
    assert result.returncode == 1 and "9999" in result.stderr
