"""Too many uploads, too little spool, clients that stall or crawl, and shutdown."""

import http.client
import signal
import socket
import time
from pathlib import Path
from urllib.parse import urlsplit

import pytest
import requests
from support.checkpoints import assert_same, saved, state
from support.client import ok, problem, version_path
from support.operations import MIB, Exchange, half_published, long_download, noise, numbers, sample
from support.tus import append, begin

BODY = saved(state())
REST = BODY[len(BODY) // 2 :]


def await_idle(server):
    server.wait_until(lambda: sample(server, "uploads_in_progress") == sample(server, "spool_bytes") == 0, "no upload")


def test_uploads_beyond_the_limit_are_told_to_retry(embedded_deployment):
    server = embedded_deployment.serve("--max-concurrent-uploads", "2")
    finishing, leaving = (half_published(server, name, BODY) for name in "ab")
    refusal = server.upload("c", bytes(8 * MIB))
    problem(refusal, 429, code="busy")
    assert int(refusal.headers["Retry-After"]) > 0
    problem(append(server, begin(server, 1), 0, b"x"), 429)
    assert server.items("/v1/models") == []

    leaving.close()
    finishing.send(REST)
    assert finishing.answer()[0] == 201
    await_idle(server)
    server.publish("c", BODY)
    assert [model["name"] for model in server.items("/v1/models")] == ["a", "c"]


def test_uploads_share_the_spool(embedded_deployment, model):
    server = embedded_deployment.serve("--max-spool", "1MiB")
    first, second = (saved({"w": noise(600_000, seed)}) for seed in range(2))
    running = half_published(server, model, first)
    server.wait_until(lambda: sample(server, "spool_bytes") >= len(first) - 4, "it to earn its reservation")
    problem(server.upload(model, second), 507, "--max-spool", code="storage_full")
    problem(server.put(f"/v1/models/{model}/versions", data=iter([second])), 507, "--max-spool")
    running.send(first[len(first) // 2 :])
    assert running.answer()[0] == 201
    await_idle(server)
    assert server.publish(model, second)["version"] == 2


def test_an_upload_that_states_much_and_sends_little_keeps_nobody_out(embedded_deployment, model):
    server = embedded_deployment.serve("--max-spool", "64MiB")
    idle = Exchange(server, "PUT", "/v1/models/idle/versions", {"Content-Length": 64 * MIB})
    idle.send(b"x")
    server.wait_until(lambda: sample(server, "spool_bytes") > 0, "its byte to arrive")
    assert sample(server, "spool_bytes") == 4
    server.publish(model, {"w": noise(5 * MIB)})
    idle.close()


def test_an_upload_larger_than_the_disk_is_refused_before_it_is_sent(embedded_deployment, model):
    server = embedded_deployment.serve("--max-upload", 2**61)
    headers = {"Content-Length": 2**60, "Expect": "100-continue"}
    status, refusal = Exchange(server, "PUT", f"/v1/models/{model}/versions", headers).answer()
    assert (status, refusal["code"]) == (507, "storage_full")
    await_idle(server)


def test_a_stalled_client_is_dropped_and_a_slow_one_is_not(embedded_deployment):
    server = embedded_deployment.serve("--stall-timeout", "1s")
    stalled = Exchange(server, "PUT", "/v1/models/stalled/versions", {"Content-Length": len(BODY)})
    stalled.send(BODY[:100])
    headless = socket.create_connection(("127.0.0.1", urlsplit(server.url).port), timeout=60)
    headless.sendall(b"GET /healthz HT")

    slow = Exchange(server, "PUT", "/v1/models/slow/versions", {"Content-Length": len(BODY)})
    step = len(BODY) // 20
    for start in range(0, len(BODY), step):
        slow.send(BODY[start : start + step])
        time.sleep(0.1)
    assert slow.answer()[0] == 201

    status, refusal = stalled.answer()
    assert (status, refusal["code"]) == (408, "stalled")
    with headless:
        assert b"200 OK" not in headless.makefile("rb").read()
    await_idle(server)
    assert [model["name"] for model in server.items("/v1/models")] == ["slow"]


def is_connected(exchange_port, server):
    """Whether the server's end of a connection is still established."""
    ends = f":{urlsplit(server.url).port:04X} 0100007F:{exchange_port:04X} 01 "
    return ends in Path("/proc/net/tcp").read_text()


def test_a_download_that_is_not_read_is_dropped(embedded_deployment, model):
    server = embedded_deployment.serve("--stall-timeout", "1s")
    server.publish(model, long_download(64))
    exchange = Exchange(server, "GET", f"{version_path(model)}/download")
    port = exchange.sock.getsockname()[1]
    response = exchange.getresponse()
    server.wait_until(lambda: not is_connected(port, server), "the server to hang up")
    with pytest.raises(http.client.IncompleteRead):
        response.read()


def begin_shutdown(server):
    server.child.send_signal(signal.SIGTERM)
    server.wait_until(lambda: "shutting down" in server.log, "the shutdown to begin")


def test_a_shutdown_finishes_the_publish_in_progress_and_its_cast(deployment, model):
    server = deployment.serve()
    idle = Exchange(server, "GET", "/healthz")
    idle.getresponse().read()
    running = half_published(server, model, BODY, "?dtype=fp16")
    begin_shutdown(server)
    with pytest.raises(requests.ConnectionError):
        server.get("/healthz")
    running.send(REST)
    status, version = running.answer()
    assert (status, version["status"], server.child.wait(60)) == (201, "ready", 0)
    assert "still in progress" not in server.log
    assert_same(deployment.serve().weights(model, dtype="source"), state())


@pytest.mark.parametrize("limit", ["time-out", "second signal"])
def test_a_shutdown_does_not_wait_for_ever(embedded_deployment, model, limit):
    server = embedded_deployment.serve("--shutdown-timeout", "300ms" if limit == "time-out" else "1h")
    server.publish(model, state(1))
    running = half_published(server, model, BODY)
    if limit == "second signal":
        begin_shutdown(server)
    assert server.stop() == 0
    assert "still in progress" in server.log
    running.close()

    restarted = embedded_deployment.serve()
    assert numbers(restarted, model) == [1] and embedded_deployment.spooled() == []
    ok(restarted.get("/readyz"))
