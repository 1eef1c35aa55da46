"""Packets through a proxy that cuts and damages them, from a damaged store, and with a server that knows none."""

import contextlib
import json
import subprocess
import zlib

import pytest
import safetensors.torch
from support.client import ok
from support.deployment import binary, environment, statehouse
from support.operations import fsck, packs
from support.packets import policies
from support.proxy import Proxy
from support.relay import Fault

MB = 1_000_000


@pytest.fixture
def files(request, tmp_path):
    """Two steps of 5 MB, which no other test has published, as `0` and `1`."""
    steps = list(map(safetensors.torch.save, policies(2, zlib.crc32(request.node.name.encode()), rows=4096)))
    for index, file in enumerate(steps):
        (tmp_path / str(index)).write_bytes(file)
    return steps


@pytest.fixture
def cli(relay, tmp_path):
    def run(*arguments, code=0, url=relay.url):
        result = statehouse(*arguments, "--json", "--url", url, cwd=tmp_path, env={"XDG_STATE_HOME": str(tmp_path)})
        assert result.returncode == code, result.stderr
        result.json = json.loads(result.stdout)
        return result

    return run


def pushes(relay):
    return [seen for seen in relay.seen if "Statehouse-Size" in seen.headers]


def on_push(**fault):
    return Fault("", header="Statehouse-Size", **fault)


@pytest.mark.parametrize("flags", [[], ["--draft", "d", "--publish"]], ids=["publish", "draft"])
def test_a_push_that_gains_ground_outlasts_its_retries(cli, relay, embedded, model, files, flags):
    relay.faults.append(on_push(cut_request=MB, times=4))
    cli("push", "0", model, "--retries", 1, *flags)
    assert embedded.original(model) == files[0]
    assert [seen.forwarded for seen in pushes(relay)[:3]] == [MB] * 3 and pushes(relay)[-1].forwarded < MB


def test_a_push_whose_answer_is_lost_makes_one_version(cli, relay, embedded, model, files):
    relay.faults += [
        on_push(status=502),
        on_push(cut_answer=0),
        on_push(before=lambda: embedded.publish(model, files[1])),
    ]
    assert cli("push", "0", model).json["version"] == 1
    assert embedded.version(model)["version"] == 2 and pushes(relay)[-1].forwarded < 2000


def test_a_refused_push_is_not_sent_again(cli, model, files):
    cli("push", "0", model, "--key", "ema", code=3)
    assert cli("push", "0", model).json["transferred_bytes"] < 5000


def test_a_push_damaged_on_the_way_makes_no_version(cli, relay, embedded, model, files):
    relay.faults.append(on_push(flip=True))
    assert "damaged on the way" in cli("push", "0", model, code=7).stderr
    ok(embedded.get(f"/v1/models/{model}"), 404)
    cli("push", "0", model)
    assert embedded.original(model) == files[0]


def test_a_file_that_is_saved_over_during_its_push_makes_no_version(cli, relay, embedded, model, files, tmp_path):
    relay.faults.append(Fault("POST", "/missing", before=lambda: (tmp_path / "0").write_bytes(files[1])))
    assert "changed while" in cli("push", "0", model, code=1).stderr
    ok(embedded.get(f"/v1/models/{model}"), 404)


def test_a_base_that_is_deleted_during_a_push_is_done_without(cli, relay, embedded, model, files):
    embedded.publish(f"{model}-old", files[0])
    relay.faults.append(on_push(before=lambda: ok(embedded.delete(f"/v1/models/{model}-old"), 204)))
    cli("push", "1", model, "--base", "0")
    assert [seen.status for seen in pushes(relay)] == [409, 201]
    assert embedded.original(model) == files[1]


@pytest.mark.waits
def test_a_long_push_outlasts_the_crash_of_its_server(cluster, cli, tmp_path):
    file = safetensors.torch.save(policies(1, seed=0, rows=16384)[0])
    (tmp_path / "big").write_bytes(file)
    crashing, other = cluster.serve(), cluster.serve()
    with contextlib.closing(Proxy(int(crashing.url.rpartition(":")[2]))) as link:
        link.up.rate = MB / 2
        command = [binary(), "push", "big", "m", "--url", link.url, "--retries", "0"]
        with subprocess.Popen(command, cwd=tmp_path, env=environment()) as push:
            crashing.wait_until(lambda: int(cluster.sql("SELECT COUNT(*) FROM kept_chunks")) >= 5, "chunks to be kept")
            crashing.kill()
            link.drop()
            assert push.wait(60) == 6
    assert cli("push", "big", "m", url=other.url).json["transferred_bytes"] < 0.53 * len(file)
    assert other.original("m") == file and not packs(cluster, "staged/")


def starts(relay):
    return [int(seen.headers.get("Statehouse-Start", 0)) for seen in relay.requests("POST", "/download")]


@pytest.fixture
def download(embedded, model, files):
    embedded.publish(model, files[0])
    return ok(embedded.download(model)).content


def test_a_cut_pull_continues(cli, relay, model, download, tmp_path):
    relay.faults += [Fault("POST", "/download", cut_answer=MB, hang=hang) for hang in (False, True, False)]
    cli("pull", model, "-o", "w", "--retries", 1, "--stall-timeout", "2s")
    assert (tmp_path / "w").read_bytes() == download
    assert [start >> 20 for start in starts(relay)] == [0, 1, 2, 3] and not relay.requests("GET", "/download")


@pytest.mark.parametrize("meanwhile", ["nothing", "a new version", "damage", "a plain start"])
def test_a_pull_resumes_in_a_later_command(cli, relay, embedded, model, files, download, tmp_path, meanwhile):
    relay.faults.append(Fault("POST", "/download", cut_answer=2 * MB))
    cli("pull", model, "-o", "w", "--retries", 0, code=6)
    part = tmp_path / "w.part"
    assert len(part.read_bytes()) > 2 * MB and download.startswith(part.read_bytes())
    if meanwhile == "a new version":
        embedded.publish(model, files[1])
    elif meanwhile != "nothing":
        part.write_bytes(bytes(MB) if meanwhile == "damage" else download[: 2 * MB + 1])
    pulled = cli("pull", model, "-o", "w").json
    assert (tmp_path / "w").read_bytes() == ok(embedded.download(model)).content
    assert (
        pulled["files"][0]["sha256"] == embedded.json(f"/v1/models/{model}/versions/latest/download/sha256")["sha256"]
    )
    assert (pulled["transferred_bytes"] < 2.5 * MB) == (meanwhile in ("nothing", "a plain start"))


@pytest.mark.parametrize("fault", ["a flipped bit", "the base changes", "a lost packet"])
def test_a_pull_that_fails_a_check_comes_plain(cli, relay, embedded, model, files, download, tmp_path, fault):
    embedded.publish(model, files[1])
    faults = {
        "a flipped bit": {"flip": True},
        "the base changes": {"before": lambda: (tmp_path / "0").write_bytes(bytes(len(files[0])))},
        "a lost packet": {"rewrite": lambda body: body[41 + int.from_bytes(body[37:41], "little") :]},
    }
    relay.faults.append(Fault("POST", "/download", **faults[fault]))
    assert "plain bytes" in cli("pull", model, "-o", "w", "--base", "0").stderr
    assert (tmp_path / "w").read_bytes() == ok(embedded.download(model)).content


def test_a_damaged_chunk_reaches_no_file_and_a_push_repairs_it(embedded_deployment, cli, files, tmp_path):
    server = embedded_deployment.serve()
    server.publish("m", files[0])
    key = max(sizes := packs(embedded_deployment), key=sizes.get)
    pack = embedded_deployment.read_object(key)
    embedded_deployment.write_object(key, pack[:100] + bytes(50) + pack[150:])
    assert cli("pull", "m", "-o", "w", url=server.url, code=7).json["code"] == "damaged"
    assert not (tmp_path / "w").exists()
    assert cli("push", "0", "m", url=server.url).json["transferred_bytes"] < MB
    assert fsck(server)["ok"] and server.original("m") == files[0]


def test_a_server_without_packets_gets_and_gives_plain_bytes(cli, relay, embedded, model, files, tmp_path):
    relay.faults.append(Fault("GET", "/info", times=2, rewrite=lambda body: body.replace(b"transfers", b"other")))
    assert cli("push", "1", model, "--base", "0").json["transferred_bytes"] > len(files[1])
    assert cli("pull", model, "-o", "0", "--format", "original").json["transferred_bytes"] > len(files[1])
    assert (tmp_path / "0").read_bytes() == files[1] and not pushes(relay)


@pytest.mark.parametrize("status", [411, 413])
def test_a_proxy_that_refuses_one_long_request_gets_short_ones(cli, relay, embedded, model, files, status):
    relay.faults.append(on_push(status=status))
    assert "a proxy refused" in cli("push", "0", model, "--resume-above", "1MB").stderr
    assert embedded.original(model) == files[0] and relay.requests("PATCH")
