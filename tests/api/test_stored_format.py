"""A data folder written in stored format 1 opens, reads back exactly, and takes new versions."""

import contextlib
import hashlib
import json
import shutil
import sqlite3

import pytest
import safetensors.torch
from support.checkpoints import assert_same
from support.client import Client, ok, problem
from support.deployment import ROOT
from support.operations import collect, delta_chunks, described, succeeded

FIXTURE = ROOT / "tests/fixtures/format-1"
EXPECTED = json.loads((FIXTURE / "expected.json").read_text())


@pytest.fixture
def client(embedded_deployment):
    shutil.copytree(FIXTURE / "data", embedded_deployment.data_dir)
    return Client(embedded_deployment.serve("--auth").url, EXPECTED["token"])


def within(actual, expected):
    """`actual` without the fields that `expected` lacks, since later builds may add some."""
    if isinstance(actual, dict) and isinstance(expected, dict):
        return {key: within(value, expected[key]) for key, value in actual.items() if key in expected}
    if isinstance(actual, list) and isinstance(expected, list) and len(actual) == len(expected):
        return list(map(within, actual, expected))
    return actual


def assert_content(client):
    files = {path: hashlib.sha256(ok(client.get(path)).content).hexdigest() for path in EXPECTED["files"]}
    assert files == EXPECTED["files"]
    for download in EXPECTED["downloads"]:
        tensors = safetensors.torch.load(ok(client.get(download["path"], **download["query"])).content)
        assert described(tensors) == download["tensors"], download["path"]


def test_everything_reads_back(client, embedded_deployment):
    assert delta_chunks(embedded_deployment) > 0
    assert_content(client)
    for path, answer in EXPECTED["answers"].items():
        assert within(client.json(path), answer) == answer, path
    problem(client.download("cast", 2, format="original"), 410)
    succeeded(embedded_deployment.run("fsck"))


def test_new_versions_build_on_the_old(client, embedded_deployment):
    deltas, weights = delta_chunks(embedded_deployment), client.weights("run", 3)
    weights["f32"] *= 1.0001
    assert client.publish("run", weights, alias="prod")["version"] == 4
    assert delta_chunks(embedded_deployment) > deltas
    assert client.publish("deflated", weights, dtype="bf16")["version"] == 3
    assert collect(client, grace=0, sweep=True)["orphans"] == 0
    assert_same(client.weights("run", "prod"), weights)
    assert_content(client)


def test_a_database_from_a_later_build_is_refused(embedded_deployment):
    shutil.copytree(FIXTURE / "data", embedded_deployment.data_dir)
    with contextlib.closing(sqlite3.connect(embedded_deployment.data_dir / "catalog.db")) as catalog, catalog:
        columns = "version, description, success, checksum, execution_time"
        catalog.execute(f"INSERT INTO _sqlx_migrations ({columns}) VALUES (9999, 'later', TRUE, x'00', 0)")
    result = embedded_deployment.run("serve", "--listen", "127.0.0.1:0")
    assert result.returncode == 1 and "9999" in result.stderr
