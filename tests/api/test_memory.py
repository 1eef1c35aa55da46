"""The budget of memory: who waits and who does not, and the work that readers share. `benches/run` has the figures."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import safetensors.torch
import torch
from support.checkpoints import assert_same, cast, randn, saved, state
from support.client import ok, problem, version_path
from support.operations import MIB, Exchange, noise, sample


def together(count, work):
    start = threading.Barrier(count)
    with ThreadPoolExecutor(count) as threads:
        return list(threads.map(lambda index: (start.wait(), work(index))[1], range(count)))


def test_readers_of_one_version_share_what_is_fetched(cluster, store_proxy, model):
    server, weights = cluster.serve(), {"a": noise(12 * MIB), "b": noise(12 * MIB, 1)}
    body = saved(weights)
    server.publish(model, body)
    before = store_proxy.down.carried
    downloads = together(32, lambda index: server.original(model) if index % 2 else server.weights(model))
    assert store_proxy.down.carried - before < 2 * len(body)
    assert set(downloads[1::2]) == {body}
    for download in downloads[::2]:
        assert_same(download, weights)


def test_identical_diffs_and_checksums_are_computed_once(cluster, store_proxy, model):
    server = cluster.serve()
    for seed in range(2):
        server.publish(model, {"w": noise(2 * MIB, seed)})
    for path, size in ((f"/v1/diff?from={model}@1&to={model}@2", 4), (f"{version_path(model)}/download/sha256", 2)):
        before = store_proxy.down.carried
        assert len(set(together(16, lambda _, path=path: ok(server.get(path)).text))) == 1
        assert size * MIB < store_proxy.down.carried - before < 1.1 * size * MIB


def test_shared_frames_are_each_readers_own_bytes(embedded_deployment, model):
    """The same chunks under other types, casts, formats and ranges, all at once."""
    server, values = embedded_deployment.serve(), randn(700_000)
    server.publish("float", {"w": values})
    server.publish("half", {"w": values.view(torch.bfloat16)})
    server.publish("int", {"w": values.view(torch.int32)})
    requests = [
        (name, {"dtype": dtype, "format": kind, "headers": {"Range": f"bytes={start}-"}})
        for name in ("float", "half", "int")
        for dtype, kind in (("source", "safetensors"), ("fp16", "safetensors"), ("bf16", "pt"))
        for start in (0, 300_001)
    ]
    expected = [server.download(name, overflow=None if o["dtype"] == "source" else "inf", **o) for name, o in requests]

    def again(index):
        name, options = requests[index]
        overflow = None if options["dtype"] == "source" else "inf"
        return [ok(server.download(name, overflow=overflow, **options), 206).content for _ in range(2)]

    assert together(len(requests), again) == [[ok(response, 206).content] * 2 for response in expected]


def test_everything_ends_under_the_smallest_budget(embedded_deployment):
    server = embedded_deployment.serve("--memory", "16MiB")
    many = {f"t{index}": torch.tensor([float(index)]) for index in range(3000)}

    def work(seed):
        name, weights = f"m{seed}", {"w": randn(1_200_000, seed=seed), "strided": randn(500, 400).T}
        server.publish(name, weights)
        server.publish(name, weights | {"w": weights["w"] * 1.0001} | many, dtype="fp16")
        assert_same(server.weights(name, 1, dtype="fp16"), cast(weights, torch.float16))
        assert server.json("/v1/diff", **{"from": f"{name}@1", "to": f"{name}@2"})["tensors"]
        assert len(server.weights(name)) == 3002

    together(3, work)


@pytest.mark.waits
def test_readers_that_stand_still_hold_a_frame_each_and_keep_no_small_request_out(embedded_deployment, model):
    server, weights = embedded_deployment.serve("--memory", "16MiB"), {"w": noise(80 * MIB)}
    server.publish(model, weights)
    server.publish("small", state())
    expected = safetensors.torch.save(weights, {"format": "pt"})
    # Far enough apart that no two have a frame in common.
    starts = [index * 3 * MIB for index in range(24)]
    path = f"{version_path(model)}/download"
    readers = [Exchange(server, "GET", path, {"Range": f"bytes={start}-{start + 3 * MIB - 1}"}) for start in starts]
    server.wait_until(lambda: sample(server, "memory_wait_seconds") > 10, "the queue to stand still")
    assert sample(server, "memory_bytes") <= 17 * MIB

    refusal = server.download(model)
    problem(refusal, 429, "--memory", code="busy")
    assert int(refusal.headers["Retry-After"]) > 0
    ok(server.get("/readyz"))
    assert_same(server.weights("small"), state())
    server.publish("small", state(1))

    bodies = together(len(readers), lambda index: readers[index].getresponse().read())
    assert b"".join(bodies) == expected[: starts[-1] + 3 * MIB]
    server.wait_until(lambda: sample(server, "memory_bytes") < MIB, "memory to fall")


def test_slow_senders_keep_no_publish_or_download_out(embedded_deployment, model):
    server, body = embedded_deployment.serve("--memory", "16MiB"), saved({"w": noise(9 * MIB)})
    path = f"/v1/models/{model}/drafts/k/files"
    senders = [Exchange(server, "PUT", f"{path}/{index}", {"Content-Length": len(body)}) for index in range(6)]
    senders += [Exchange(server, "PUT", "/v1/models/slow/versions", {"Content-Length": len(body)})]
    for sender in senders:
        sender.send(body[: 5 * MIB])
    server.publish(model, body)
    assert server.original(model) == body
    for sender in senders:
        sender.send(body[5 * MIB :])
        assert sender.answer()[0] == 201
    ok(server.post(f"/v1/models/{model}/drafts/k/publish", weights="0"), 201)
    assert ok(server.get(f"{version_path(model)}/files/5")).content == body


def test_a_budget_too_small_to_work_in_is_refused(embedded_deployment):
    result = embedded_deployment.run("serve", "--listen", "127.0.0.1:0", "--memory", "512")
    assert result.returncode == 1 and "--memory must be at least" in result.stderr
