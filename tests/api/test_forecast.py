"""Large uploads are stored while they arrive. That must never change what is published, or leave anything behind."""

import io
import zipfile

import pytest
import requests
import safetensors.torch
import torch
from support.checkpoints import assert_same, loaded, randn, saved
from support.client import ok, problem, version_path
from support.operations import MIB, Exchange, collect, delta_chunks, fsck, noise, packs

# A pack's worth, and all that may wait before it in a paused upload.
BULK = {"bulk": noise(28 * MIB)}
WEIGHTS = {"a": randn(300_000), "b": randn(600, 500, seed=1).half(), "empty": torch.zeros(0)} | BULK
TAIL = 1000


def begun(server, model, body, query="", headers=None):
    """A publish that has written a pack, with the last `TAIL` bytes of its body still to send."""
    before = len(packs(server.deployment))
    headers = {"Content-Length": len(body)} | dict(headers or {})
    exchange = Exchange(server, "POST", f"/v1/models/{model}/versions{query}", headers)
    exchange.send(body[:-TAIL])
    server.wait_until(lambda: server.json("/v1/stats")["packs"] > before, "a pack to be written")
    return exchange


def finished(exchange, body, status=201):
    exchange.send(body[-TAIL:])
    answer = exchange.answer()
    assert answer[0] == status, answer
    return answer[1]


def assert_nothing_stored(server):
    stats = server.json("/v1/stats")
    assert (packs(server.deployment), stats["packs"], stats["trash_bytes"], stats["models"]) == ({}, 0, 0, 0)


@pytest.mark.parametrize("save", [saved, safetensors.torch.save])
def test_what_is_stored_early_is_stored_once_and_exactly(deployment, model, save):
    server, body = deployment.serve(), save(WEIGHTS)
    running = begun(server, model, body)
    assert 0 < sum(512 * file.stat().st_blocks for file in deployment.spooled()) < 8 * MIB
    version = finished(running, body)
    stored = sum(packs(deployment).values())
    assert 0.999 * stored < version["stored_bytes"] < stored < len(body)
    assert version["weights"] == ok(server.upload("unstored", body, dry_run=True)).json()["weights"]
    assert server.original(model) == body
    assert_same(server.weights(model), WEIGHTS)
    assert "refill" not in ok(server.upload(model, body)).headers["Server-Timing"]
    assert fsck(server)["ok"]


def test_views_that_do_not_fill_their_storage_get_their_own_values(embedded_deployment, model):
    flat = randn(700_000)
    weights = {"head": flat[:1000], "turned": flat[100_000:].view(600, 1000).t()} | BULK
    server, body = embedded_deployment.serve(), saved(weights)
    assert "refill" not in ok(server.upload(model, body), 201).headers["Server-Timing"]
    assert_same(server.weights(model), weights)
    assert server.tensors(model)["head"]["max"] == flat[:1000].max().item()


def test_each_file_of_a_form_keeps_its_deltas(embedded_deployment, model):
    """The side file has the checkpoint's names, and must still be coded against its own predecessor."""
    server = embedded_deployment.serve()

    def files(drift):
        drifted = [{"w": randn(MIB // 4, seed=seed) + drift} for seed in range(2)]
        bulk = {"bulk": noise(28 * MIB, seed=drift)}
        return {"ema.pt": saved(drifted[1] | BULK), "model.safetensors": safetensors.torch.save(drifted[0] | bulk)}

    server.publish_files(model, files(0))
    form = requests.Request("POST", server.url, files=[("file", part) for part in files(1e-6).items()]).prepare()
    finished(begun(server, model, form.body, headers=form.headers), form.body)
    assert delta_chunks(embedded_deployment) == 2
    for name, content in files(1e-6).items():
        assert ok(server.get(f"{version_path(model)}/files/{name}")).content == content


def test_a_truncated_side_file_is_stored_as_it_came_with_a_warning(server, model):
    files = {"model.pt": saved({"w": randn(10)}), "optimizer.pt": saved(BULK)[: 7 * MIB]}
    [warning] = server.publish_files(model, files)["warnings"]
    assert warning["code"] == "side_file_truncated" and "optimizer.pt" in warning["message"]
    assert ok(server.get(f"{version_path(model)}/files/optimizer.pt")).content == files["optimizer.pt"]


def test_a_file_whose_front_misleads_is_read_by_its_directory(embedded_deployment, model):
    """An unlisted pickle at the front gives the first storage another type, and names one that is not a storage."""
    values = randn(300_000)
    real = zipfile.ZipFile(io.BytesIO(saved({"w": values})))
    decoy = zipfile.ZipFile(io.BytesIO(saved({"w": values.view(torch.int16)} | BULK)))
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name in ("archive/data.pkl", "archive/data/0", "archive/data/1"):
            archive.writestr(name, decoy.read(name))
        del archive.filelist[::2]
        archive.NameToInfo.clear()
        for name in sorted(set(real.namelist()) - {"archive/data/0"}):
            archive.writestr(name, real.read(name))
    server, body = embedded_deployment.serve(), buffer.getvalue()
    assert_same(loaded(body), {"w": values})

    assert "refill" in ok(server.upload(model, body), 201).headers["Server-Timing"]
    collect(server, grace=0)
    assert_same(server.weights(model), {"w": values})
    assert server.tensors(model)["w"]["max"] == values.max().item()
    assert server.original(model) == body
    assert sum(packs(embedded_deployment).values()) < len(body) and fsck(server)["ok"]


@pytest.mark.parametrize(
    ("query", "code"),
    [("", "checksum_mismatch"), (f"?sha256={'0' * 64}", "digest_mismatch"), ("?dtype=fp16", "overflow")],
    ids=["checksum", "digest", "overflow"],
)
def test_a_refusal_takes_back_what_was_written(deployment, model, query, code):
    server, body = deployment.serve(), bytearray(saved(BULK | {"large": torch.tensor([1e6])}))
    if code == "checksum_mismatch":
        body[10 * MIB] ^= 1
    assert finished(begun(server, model, body, query), body, 422)["code"] == code
    assert_nothing_stored(server)


def test_a_client_that_goes_leaves_nothing(deployment, model):
    server = deployment.serve()
    begun(server, model, saved(BULK)).close()
    server.wait_until(lambda: server.json("/v1/stats")["packs"] == server.json("/v1/stats")["trash_bytes"] == 0, "none")
    assert_nothing_stored(server)


def test_a_dry_run_writes_nothing(embedded_deployment, model):
    server = embedded_deployment.serve()
    ok(server.upload(model, BULK, dry_run=True))
    assert not (embedded_deployment.data_dir / "objects/packs").exists()


@pytest.mark.parametrize("drift", [0, 1e-6], ids=["duplicate", "base"])
def test_a_publish_keeps_what_it_builds_on_from_the_collector(deployment, model, drift):
    server = deployment.serve()
    server.publish(model, {"w": randn(MIB // 4)})
    weights = {"w": randn(MIB // 4) + drift} | BULK
    body = saved(weights)
    running = begun(server, model, body)
    ok(server.delete(version_path(model, 1)), 204)
    manifest_and_header = 2
    assert collect(server, grace=0)["chunks"] == manifest_and_header

    version = finished(running, body)
    assert_same(server.weights(model), weights)
    assert (delta_chunks(deployment), fsck(server)["ok"]) == (int(drift > 0), True)
    ok(server.delete(version_path(model, version["version"])), 204)
    collect(server, grace=0)
    assert packs(deployment) == {}


def test_a_store_that_fails_ends_the_upload_with_its_cause(embedded_deployment, model):
    server, folder = embedded_deployment.serve(), embedded_deployment.data_dir / "objects/packs"
    folder.write_text("not a folder")
    problem(server.upload(model, BULK), 503, code="store_unavailable")
    folder.unlink()
    collect(server, grace=0)
    assert_nothing_stored(server)
    server.publish(model, BULK)
    assert_same(server.weights(model), BULK)
