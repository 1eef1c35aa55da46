"""A draft collects files from many requests, through any replica, and is published once."""

import hashlib
import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import safetensors.torch
import torch
from support.checkpoints import assert_same, cast, randn, saved, state
from support.client import Client, curl, ok, problem, version_path
from support.deployment import statehouse
from support.operations import MIB, Exchange, collect, holder, mint, noise, numbers, packs, sample, succeeded
from support.tus import append, begin


def path_of(model, key="step-1"):
    return f"/v1/models/{model}/drafts/{key}"


def put(server, model, name, body, key="step-1", **options):
    return server.put(f"{path_of(model, key)}/files/{name}", data=body, **options)


def publish(server, model, key="step-1", **options):
    return server.post(f"{path_of(model, key)}/publish", **options)


def sharded(count, seed=0):
    """Some weights, and the files that hold them."""
    weights = {f"layer.{index}": randn(3000, seed=seed + index) for index in range(count)}
    places = {name: f"model-{index + 1:05}-of-{count:05}.safetensors" for index, name in enumerate(weights)}
    files = {file: safetensors.torch.save({name: weights[name]}) for name, file in places.items()}
    index = json.dumps({"weight_map": places}).encode()
    return weights, files | {"model.safetensors.index.json": index, "tokenizer/vocab.txt": b"a\nb\n", ".metadata": b""}


def test_ranks_fill_one_draft_through_any_replica_and_all_may_publish(deployment, model):
    servers, (weights, files) = [deployment.serve(), deployment.serve()], sharded(6)
    with ThreadPoolExecutor(8) as threads:
        list(threads.map(lambda at, name: ok(put(servers[at % 2], model, name, files[name]), 201), range(99), files))
        draft = servers[0].json(path_of(model))
        assert servers[1].items(f"/v1/models/{model}/drafts") == [draft]
        listed = {file["name"]: (file["size"], file["sha256"]) for file in draft["files"]}
        assert listed == {name: (len(body), hashlib.sha256(body).hexdigest()) for name, body in files.items()}
        problem(servers[0].get(f"/v1/models/{model}"), 404)
        answers = list(threads.map(lambda server: publish(server, model, alias="prod"), 2 * servers))

    server = servers[0]
    assert [ok(answer, 201).json()["version"] for answer in answers] == [1] * 4
    assert_same(server.weights(model, "prod"), weights)
    assert {name: ok(server.get(f"{version_path(model)}/files/{name}")).content for name in files} == files
    assert server.items(f"/v1/models/{model}/drafts") == [] and packs(deployment, "staged/") == {}
    problem(server.get(path_of(model)), 404, "step-1")


def test_a_repeat_gives_the_same_version(server, model):
    ok(put(server, model, "a.pt", saved(state())), 201)
    first = ok(publish(server, model), 201).json()
    assert ok(publish(server, model, alias="prod")).json()["aliases"] == ["prod"]
    server.publish(model, state(1))
    assert ok(publish(server, model, headers={"Idempotency-Key": "other"}), 201).json() == first
    assert numbers(server, model) == [1, 2]


def test_a_cast_that_failed_can_be_tried_again(embedded_deployment, model):
    server = embedded_deployment.serve("--workers", "0")
    ok(put(server, model, "a.pt", saved(state())), 201)
    job = ok(publish(server, model, dtype="fp16", wait=False), 202).json()["job"]
    ok(server.delete(f"/v1/jobs/{job['id']}"))
    assert ok(publish(server, model, dtype="fp16", wait=False), 202).json()["version"] == 2


def test_a_key_that_is_used_again_starts_empty(server, model):
    for name, body in sharded(2)[1].items():
        ok(put(server, model, name, body), 201)
    ok(publish(server, model), 201)
    ok(put(server, model, "a.pt", saved(state())), 201)
    assert [file["name"] for file in ok(publish(server, model), 201).json()["files"]] == ["a.pt"]
    assert_same(server.weights(model, 2), state())


def test_a_draft_that_is_filled_again_is_no_repeat(server, model):
    for number, seed in enumerate([0, 1, 0], 1):
        ok(put(server, model, "a.pt", saved(state(seed))), 201)
        assert ok(publish(server, model, alias="prod"), 201).json()["version"] == number
        assert_same(server.weights(model, "prod"), state(seed))
    ok(put(server, model, "a.pt", saved(state())), 201)
    assert ok(publish(server, model, alias="prod"), 200).json()["version"] == 3


def test_a_refusal_or_a_dry_run_keeps_the_draft(server, model):
    weights, files = sharded(2)
    last = "model-00002-of-00002.safetensors"
    for name in files.keys() - {last}:
        ok(put(server, model, name, files[name]), 201)
    problem(publish(server, model), 422, last)
    ok(put(server, model, last, b"not yet"), 201)
    problem(publish(server, model), 422)
    ok(put(server, model, last, files[last]), 200)
    problem(publish(server, model, sha256="0" * 64), 422, code="digest_mismatch")
    assert ok(publish(server, model, dry_run=True)).json()["version"] == 0
    assert len(server.json(path_of(model))["files"]) == len(files)
    assert ok(publish(server, model, dtype="fp16", **{"tag.run": "7"}), 201).json()["tags"] == {"run": "7"}
    assert_same(server.weights(model), cast(weights, torch.float16))


def test_bad_requests_are_refused_by_name(embedded, model):
    problem(put(embedded, model, "a.pt", b"x", sha256="0" * 64), 422, code="digest_mismatch")
    problem(put(embedded, model, "a.pt", b"x", key="-no"), 400, "draft's key")
    problem(put(embedded, model, "a%2F..%2Fb", b"x"), 400, "..")
    problem(put(embedded, model, "a.pt", b"x", alias="prod"), 400, "alias")
    problem(put(embedded, model, "a.pt", b"x", upload="0"), 400, "body")
    problem(put(embedded, model, "a.pt", None, files={"file": b"x"}), 400, "curl -T")
    problem(put(embedded, model, "a.pt", b"x", headers={"Content-Range": "bytes 0-0/2"}), 400, "Content-Range")
    problem(publish(embedded, model, data=b"x"), 400, "no body")
    problem(embedded.put(path_of(model), data=b"x"), 405, "files/NAME")
    problem(embedded.put(f"{path_of(model)}/files", data=b"x"), 404, "files/NAME")
    for response in (publish(embedded, model), embedded.get(path_of(model)), embedded.delete(path_of(model))):
        problem(response, 404, "draft", "step-1")


def test_what_is_replaced_dropped_cut_or_idle_is_freed(deployment, model):
    server = deployment.serve("--max-upload", "20MiB")
    body = noise(100_000).numpy().tobytes()
    for status in (201, 200):
        ok(put(server, model, "a.pt", body), status)
    collect(server, grace=0, sweep=True)
    assert len(body) < sum(packs(deployment).values()) < 1.01 * len(body)
    ok(server.delete(path_of(model)), 204)
    assert packs(deployment) == {}

    problem(put(server, model, "a.pt", bytes(21 * MIB)), 413)
    cut = Exchange(server, "PUT", f"{path_of(model)}/files/a.pt", {"Content-Length": 20 * MIB})
    cut.send(noise(17 * MIB).numpy().tobytes())
    server.wait_until(lambda: packs(deployment), "a pack")
    cut.close()
    server.wait_until(lambda: sample(server, "uploads_in_progress") == 0, "the upload to end")
    assert packs(deployment) == {} and server.items(f"/v1/models/{model}/drafts") == []

    ok(put(server, model, "a.pt", body), 201)
    deployment.sql("UPDATE drafts SET expires_at = 1")
    problem(publish(server, model), 404)
    collect(server, grace=0)
    assert packs(deployment) == {}


def test_drafts_follow_a_tokens_scope_and_models(embedded_deployment):
    token = mint(embedded_deployment, "admin")
    admin = Client(embedded_deployment.serve("--auth").url, token)
    ranks = [holder(admin, "write", models=["ours"]) for _ in range(2)]
    reader = holder(admin, "read")
    ok(put(ranks[0], "ours", "a.pt", saved(state())), 201)
    ok(put(admin, "theirs", "a.pt", saved(state())), 201)
    assert reader.json(path_of("ours"))["size"] > 0
    refused = [put(reader, "ours", "b", b""), publish(reader, "ours"), reader.delete(path_of("ours"))]
    refused += [ranks[0].get(path_of("theirs")), ranks[0].get("/v1/models/theirs/drafts"), publish(ranks[0], "theirs")]
    assert [response.status_code for response in refused] == [403] * 6
    ok(publish(ranks[1], "ours"), 201)


def test_curl_and_push_fill_a_draft_together(embedded_deployment, model, tmp_path):
    server, (weights, files) = embedded_deployment.serve(), sharded(2)
    del files[".metadata"]
    for name, body in files.items():
        (tmp_path / "rank" / name).parent.mkdir(exist_ok=True)
        (tmp_path / "rank" / name).write_bytes(body)
    first = (tmp_path / "rank/model-00001-of-00002.safetensors").rename(tmp_path / "model-00001-of-00002.safetensors")
    flags = ["--url", server.url, "--state-dir", tmp_path / "state", "--draft", "step-1"]

    added = statehouse("push", tmp_path / "rank", model, *flags, "--resume-above", "1KiB", "--alias", "early")
    assert "added 3 files" in succeeded(added) and "--publish" in added.stderr
    refused = statehouse("push", model, *flags, "--publish")
    assert refused.returncode == 3 and first.name in refused.stderr
    assert curl("-T", first, f"{server.url}{path_of(model)}/files/{first.name}")[0] == 201
    version = json.loads(succeeded(statehouse("push", model, *flags, "--publish", "--alias", "prod", "--json")))
    assert version["aliases"] == ["prod"] and {file["name"] for file in version["files"]} == set(files)
    assert_same(server.weights(model, 1), weights)
    assert packs(embedded_deployment, "staged/") == {}


@pytest.mark.parametrize(
    "arguments", [["m", "--publish"], ["m", "--draft", "k"], ["f", "m", "--draft", "k", "--dry-run"]]
)
def test_push_refuses_flags_that_do_not_go_together(arguments):
    assert statehouse("push", *arguments, "--url", "http://127.0.0.1:9").returncode == 2


def test_a_resumable_upload_is_stored_once_and_can_still_be_published_again(deployment, model):
    server, body = deployment.serve(), saved({"w": noise(2 * MIB)})
    upload = begin(server, len(body))
    ok(append(server, upload, 0, body), 204)
    server.publish(model, b"", upload=upload)
    assert sum(deployment.objects().values()) < 1.01 * len(body)

    ok(server.delete(version_path(model, 1)), 204)
    collect(server, grace=0)
    server.publish("again", b"", upload=upload)
    assert server.original("again") == body
