"""Damage is never served, is named by `fsck`, and is repaired by publishing again. A full disk loses nothing."""

import json
import resource
import subprocess

import pytest
import torch
from support.checkpoints import assert_same, cast, randn, saved, state
from support.client import ok, problem, version_path
from support.operations import MIB, Exchange, collect, delta_chunks, fsck, noise, numbers, packs, sample, succeeded
from support.tus import append, begin


def largest(sizes):
    return max(sizes, key=sizes.get)


def flip(deployment, key, where=0.5):
    pack = bytearray(deployment.read_object(key))
    pack[int(len(pack) * where)] ^= 1
    deployment.write_object(key, pack)


def test_fsck_names_every_version_that_damage_touches(deployment):
    server, weights = deployment.serve(), {"w": randn(50_000)}
    server.publish("a", weights)
    damaged = largest(packs(deployment))
    server.publish("a", state())
    server.publish("b", weights | {"head": randn(10)})
    assert "0 damaged" in succeeded(deployment.run("fsck"))

    flip(deployment, damaged)
    result = deployment.run("fsck", "--json")
    report = json.loads(result.stdout)
    assert (result.returncode, report["damaged_chunks"], report["damaged_versions"]) == (1, 1, ["a@1", "b@1"])
    assert sample(server, "damaged_chunks") == 1
    for query in ({}, {"format": "pt"}, {"format": "npz"}, {"dtype": "fp16"}):
        problem(server.download("b", **query), 500, "fsck", code="damaged")
    assert_same(server.weights("a", 2), state())

    server.publish("elsewhere", weights)
    succeeded(deployment.run("fsck"))
    collect(server, grace=0)
    assert damaged not in packs(deployment)
    assert_same(server.weights("a", 1), weights)
    assert_same(server.weights("b", include="w"), weights)


def test_a_flipped_bit_late_in_a_download_fails_curl_after_only_right_bytes(embedded_deployment, model, tmp_path):
    server, body = embedded_deployment.serve(), saved({"w": noise(6 * MIB)})
    server.publish(model, body)
    flip(embedded_deployment, largest(packs(embedded_deployment)), 0.9)
    url = f"{server.url}{version_path(model)}/download?format=original"
    partial_file = 18
    assert subprocess.run(["curl", "-sf", "-o", tmp_path / "out", url]).returncode == partial_file
    received = (tmp_path / "out").read_bytes()
    assert len(received) < len(body) and body.startswith(received)
    problem(server.get(f"{version_path(model)}/download/sha256"), 500, "fsck", code="damaged")

    assert ok(server.upload(model, body)).json()["version"] == 1
    assert server.original(model) == body


def test_a_repair_reaches_new_downloads_while_an_old_one_stands_still(embedded_deployment, model):
    server, body = embedded_deployment.serve(), saved({"w": noise(7 * MIB)})
    server.publish(model, body)
    url = f"{version_path(model)}/download?format=original"
    flip(embedded_deployment, largest(packs(embedded_deployment)), 0.9)
    standing = Exchange(server, "GET", url).getresponse()
    assert subprocess.run(["curl", "-sf", "-o", "/dev/null", server.url + url]).returncode != 0
    ok(server.upload(model, body))
    assert server.original(model) == body
    standing.close()


def test_a_pack_put_back_from_a_backup_is_sound_again(embedded_deployment, model):
    server = embedded_deployment.serve()
    server.publish(model, {"w": randn(50_000)})
    key = largest(packs(embedded_deployment))
    flip(embedded_deployment, key)
    assert not fsck(server)["ok"]
    collect(server, grace=0)
    flip(embedded_deployment, key)
    assert fsck(server)["ok"] and sample(server, "damaged_chunks") == 0


def test_a_damaged_cast_is_made_again(embedded_deployment, model):
    server, weights = embedded_deployment.serve(), {"w": randn(50_000)}
    server.publish("source", weights)
    source = packs(embedded_deployment)
    server.publish(model, weights, dtype="bf16")
    flip(embedded_deployment, largest({k: v for k, v in packs(embedded_deployment).items() if k not in source}))
    assert fsck(server)["damaged_versions"] == [f"{model}@1"]
    ok(server.upload(model, weights, dtype="bf16"))
    assert fsck(server)["ok"]
    assert_same(server.weights(model, 1), {"w": weights["w"].to(torch.bfloat16)})


@pytest.mark.parametrize("republished", [1, 2], ids=["parent", "child"])
def test_damage_to_a_base_reaches_its_deltas(embedded_deployment, model, republished):
    server, parent = embedded_deployment.serve(), randn(50_000)
    versions = {1: {"w": parent}, 2: {"w": parent + 1e-5 * randn(50_000, seed=1)}}
    server.publish(model, versions[1])
    base = largest(packs(embedded_deployment))
    server.publish(model, versions[2])
    assert delta_chunks(embedded_deployment) > 0
    flip(embedded_deployment, base)
    assert fsck(server)["damaged_versions"] == [f"{model}@1", f"{model}@2"]

    server.publish("repair", versions[republished])
    assert fsck(server)["damaged_versions"] == ([] if republished == 1 else [f"{model}@1"])
    assert_same(server.weights(model, 2), versions[2])


def test_a_damaged_base_goes_once_its_last_delta_is_repaired(embedded_deployment, model):
    server, parent = embedded_deployment.serve(), randn(50_000)
    child = {"w": parent + 1e-5 * randn(50_000, seed=1)}
    server.publish(model, {"w": parent})
    base = largest(packs(embedded_deployment))
    server.publish(model, child)
    flip(embedded_deployment, base)
    ok(server.delete(version_path(model, 1)), 204)
    collect(server, grace=0)
    assert not fsck(server)["ok"]
    ok(server.upload(model, child))
    collect(server, grace=0)
    assert fsck(server)["ok"] and base not in packs(embedded_deployment)


def damage_manifests(deployment, damage):
    for key in packs(deployment, "manifests/"):
        flip(deployment, key) if damage == "flipped" else deployment.delete_object(key)


@pytest.mark.parametrize(
    ("deployment", "damage"), [("embedded", "flipped"), ("postgres-s3", "lost")], indirect=["deployment"]
)
@pytest.mark.parametrize(
    "query", [{}, {"dtype": "fp16"}, {"dtype": "fp16", "keep_original": False}], ids=["plain", "cast", "only the cast"]
)
def test_publishing_again_repairs_a_manifest(deployment, model, damage, query):
    server, body = deployment.serve(), saved(state())
    server.publish_files(model, {"first.pt": body}, **query)
    damage_manifests(deployment, damage)
    assert ok(server.upload_files(model, {"renamed.pt": body}, **query)).json()["version"] == 1

    collect(server, grace=0)
    assert fsck(server)["ok"]
    assert_same(server.weights(model), cast(state(), torch.float16) if query else state())
    assert "keep_original" in query or server.original(model) == body


def test_an_older_versions_manifest_is_repaired_from_any_model(deployment, model):
    server, body = deployment.serve(), saved(state())
    server.publish(model, body)
    damage_manifests(deployment, "flipped")
    server.publish("other", state(1))
    assert server.original(model) == body, "its writer still has the manifest"
    server.stop()
    server = deployment.serve()
    problem(server.download(model), 500, "publish the same file again", code="damaged")

    server.publish("elsewhere", body)
    assert fsck(server)["ok"] and server.original(model) == body


def test_a_full_disk_is_a_clear_error_and_loses_nothing(embedded_deployment, model):
    """Python ignores SIGXFSZ. A child that inherits that gets an error from a write beyond its file size limit."""
    server, body = embedded_deployment.serve(restore_signals=False), saved({"w": noise(3 * MIB)})
    server.publish(model, state())
    needed = packs(embedded_deployment)
    resource.prlimit(server.child.pid, resource.RLIMIT_FSIZE, (2 * MIB, resource.RLIM_INFINITY))

    problem(server.upload(model, body), 507, "spool", "full", code="storage_full")
    upload = begin(server, len(body))
    problem(append(server, upload, 0, body), 507, "object store", "full", code="storage_full")
    assert (numbers(server, model), packs(embedded_deployment)) == ([1], needed)
    assert_same(server.weights(model), state())
    assert fsck(server)["ok"]

    resource.prlimit(server.child.pid, resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
    ok(append(server, upload, 0, body), 204)
    assert server.publish(model, b"", upload=upload)["version"] == 2
    assert server.original(model) == body
