"""A store that throttles, is slow or far, drops connections, goes silent, or whose 404 is not its own."""

import contextlib
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support.checkpoints import assert_same, cast, saved, state
from support.client import ok, problem, version_path
from support.operations import MIB, Exchange, collect, fsck, noise, packs, sample
from support.relay import Fault, Relay

ALWAYS = 10**9


@pytest.fixture
def relay(cluster):
    with contextlib.closing(Relay(cluster.store.endpoint)) as running:
        cluster.env["AWS_ENDPOINT"] = running.url
        yield running


def answer_all(relay, status):
    relay.faults[:] = [
        Fault(method, times=ALWAYS, status=status) for method in ("GET", "HEAD", "PUT", "POST", "DELETE")
    ]


@pytest.mark.waits
def test_a_minute_of_503s_fails_no_request(cluster, relay, model):
    server, body = cluster.serve(), saved({"w": noise(12 * MIB)})
    server.publish(model, body)
    server.publish("source", state(1))
    running = Exchange(server, "GET", f"{version_path(model)}/download?format=original")
    running.sock.settimeout(120)
    running = running.getresponse()
    answer_all(relay, 503)
    with ThreadPoolExecutor() as threads:
        rest = threads.submit(running.read)
        publish = threads.submit(server.publish, "other", state(2), dtype="fp16")
        download = threads.submit(server.weights, "source")
        job = ok(server.post(f"{version_path('source')}/conversions", json={"dtype": "bf16"}), 202).json()
        time.sleep(60)
        assert not publish.done() and not download.done() and server.version(model)["version"] == 1
        relay.faults.clear()
        assert rest.result() == body and publish.result()["status"] == "ready"
        assert_same(download.result(), state(1))
    server.wait_until(lambda: server.json(f"/v1/jobs/{job['id']}")["status"] == "succeeded", "the cast")
    assert server.json(f"/v1/jobs/{job['id']}")["attempts"] == 1
    assert_same(server.weights("other"), cast(state(2), torch.float16))
    assert fsck(server)["ok"]


def test_a_store_that_throttles_for_too_long_is_given_up(cluster, relay, model):
    server = cluster.serve("--store-wait", "1s")
    server.publish(model, state(0))
    answer_all(relay, 503)
    problem(server.download(model), 503, code="store_unavailable")
    (key,) = packs(cluster, "packs/")
    asked = len(relay.requests("GET", key))
    with ThreadPoolExecutor(8) as threads:
        for response in threads.map(server.download, [model] * 8):
            problem(response, 503, code="store_unavailable")
    assert len(relay.requests("GET", key)) == asked + 8, "each reader sat through the whole wait again"
    problem(server.upload(model, state(1)), 503, code="store_unavailable")
    relay.faults.clear()
    assert server.publish(model, state(1))["version"] == 2 and sample(server, "damaged_chunks") == 0


@pytest.mark.waits
def test_a_link_of_one_megabit_carries_a_publish_and_a_download(cluster, store_proxy, model):
    """Each takes over half a minute in one request to the store, or would."""
    server, bodies = cluster.serve(), [saved({"w": noise(4 * MIB + 1, seed)}) for seed in range(2)]
    server.publish(model, bodies[0])
    store_proxy.up.rate = store_proxy.down.rate = 125_000
    with ThreadPoolExecutor() as threads:
        publish = threads.submit(server.publish, "other", bodies[1])
        assert server.original(model) == bodies[0] and publish.result()["version"] == 1
    assert max(store_proxy.up.carried - 4 * MIB, store_proxy.down.carried) < 4.5 * MIB, "something was sent twice"
    store_proxy.up.rate = store_proxy.down.rate = None
    assert server.original("other") == bodies[1]


def test_requests_to_a_far_store_overlap(cluster, relay, model):
    server, body = cluster.serve(), saved({"w": noise(48 * MIB)})
    under_way, most = [], {}

    def delay(method):
        under_way.append(method)
        most[method] = max(most.get(method, 0), under_way.count(method))
        time.sleep(1 if method == "PUT" else 0.2)
        under_way.remove(method)

    relay.faults += [Fault(method, times=ALWAYS, before=lambda m=method: delay(m)) for method in ("GET", "PUT")]
    server.publish(model, body)
    assert server.original(model) == body
    assert min(most.values()) >= 2, most


def test_dropped_connections_cost_no_request(cluster, store_proxy, model):
    server, body = cluster.serve(), saved({"w": noise(3 * MIB)})
    store_proxy.up.rate = store_proxy.down.rate = 4 * MIB
    for link, work in (
        (store_proxy.up, lambda: server.publish(model, body)),
        (store_proxy.down, lambda: server.original(model)),
    ):
        with ThreadPoolExecutor() as threads:
            running = threads.submit(work)
            server.wait_until(lambda link=link: link.carried > MIB // 2, "the transfer to be under way")
            store_proxy.drop()
    assert running.result() == body and fsck(server)["ok"]


@pytest.mark.waits
def test_connections_that_go_silent_cost_no_request(cluster, store_proxy, model):
    server, body = cluster.serve(), saved({"w": noise(2 * MIB)})
    server.publish(model, body)
    store_proxy.down.rate, before = MIB, store_proxy.down.carried
    with ThreadPoolExecutor() as threads:
        download = threads.submit(server.original, model)
        server.wait_until(lambda: store_proxy.down.carried > before + MIB // 4, "the download to be under way")
        store_proxy.silent_after = b"PUT /"
        publish = threads.submit(server.publish, "other", state())
        server.wait_until(lambda: not store_proxy.silent_after, "a pack to be sent")
        store_proxy.silence()
        assert download.result() == body and publish.result()["version"] == 1
    assert fsck(server)["ok"]


@pytest.mark.parametrize("scope", ["everything", "one pack", "the manifest"])
def test_a_404_from_a_proxy_is_not_damage(cluster, relay, model, scope):
    cluster.serve().publish(model, state())
    server = cluster.serve()
    if scope == "everything":
        answer_all(relay, 404)
    else:
        (key,) = packs(cluster, "packs/" if scope == "one pack" else "manifests/")
        relay.faults += [Fault(method, key, times=ALWAYS, status=404) for method in ("GET", "HEAD")]
    problem(server.download(model), 503, code="store_unavailable")
    problem(server.post("/v1/fsck"), 503, code="store_unavailable")
    relay.faults.clear()
    assert sample(server, "damaged_chunks") == 0
    assert_same(server.weights(model), state())


def test_a_byte_that_the_network_flips_is_not_damage(cluster, relay, model):
    server = cluster.serve()
    server.publish(model, {"w": noise(50_000)})
    (key,) = packs(cluster, "packs/")
    relay.faults.append(Fault("GET", key, flip=True))
    problem(server.download(model), 500, code="damaged")
    assert_same(server.weights(model), {"w": noise(50_000)})
    assert sample(server, "damaged_chunks") == 0


@pytest.mark.parametrize("stand_in", [None, b"another registry"])
def test_a_store_that_is_not_ours_proves_nothing(deployment, model, stand_in):
    """As with a disk that is not mounted, or a name that now leads to another bucket."""
    server = deployment.serve()
    server.publish(model, state())
    objects = {key: deployment.read_object(key) for key in deployment.objects()}
    for key in objects:
        deployment.delete_object(key)
    if stand_in:
        deployment.write_object("instance", stand_in)
    for response in (server.get("/readyz"), server.download(model), server.post("/v1/fsck")):
        problem(response, 503, code="store_unavailable")
    for key, data in objects.items():
        deployment.write_object(key, data)
    assert sample(server, "damaged_chunks") == 0
    collect(server, grace=0)
    assert_same(server.weights(model), state())


def test_a_404_at_start_does_not_give_the_bucket_to_a_new_database(cluster, relay, model):
    cluster.serve().publish(model, state())
    owner = cluster.read_object("instance")
    cluster.lose_database()
    relay.faults.append(Fault("GET", "/instance", times=ALWAYS, status=404))
    result = cluster.run("token", "list")
    assert result.returncode == 1 and "cannot read the object store" in result.stderr
    assert cluster.read_object("instance") == owner
