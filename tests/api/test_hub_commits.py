"""Writing through `/hf`, with the real huggingface_hub."""

import hashlib
import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import requests
import safetensors.torch
import torch
from huggingface_hub import constants, errors
from support.checkpoints import assert_same, cast, prefixed, randn, saved, state
from support.client import Client, ok, problem, version_path, warned
from support.hub import commit, component, hub, pipeline, resolve, snapshot, weights
from support.models import derive, write_files
from support.operations import await_recorded, collect, fsck, mint, numbers, recover

CONFIG = b'{"dtype": "float32", "hidden": 4}'


@pytest.fixture
def hub_log(caplog, monkeypatch):
    """The client logs a warning once in a process, and an earlier test may have had it."""
    monkeypatch.setattr("huggingface_hub.utils._http._WARNED_TOPICS", set())
    return caplog


def tensors(seed=0):
    return safetensors.torch.save({name: tensor.clone() for name, tensor in state(seed).items()})


def shards(seed, count):
    names = {name: f"model-0000{1 + index % count}-of-0000{count}.safetensors" for index, name in enumerate(state())}
    parts = {
        file: {name: state(seed)[name].clone() for name in names if names[name] == file} for file in names.values()
    }
    files = {file: safetensors.torch.save(part) for file, part in parts.items()}
    return files | {"model.safetensors.index.json": json.dumps({"weight_map": names}).encode()}


def file_names(version):
    return sorted(file["name"] for file in version["files"])


def test_files_wait_for_the_first_weights(server, model, tmp_path):
    api = hub(server)
    assert api.create_repo(model).repo_id == f"_/{model}" == api.create_repo(model, exist_ok=True).repo_id
    with pytest.raises(errors.HfHubHTTPError, match="exists already"):
        api.create_repo(model)
    assert api.list_repo_files(model) == []
    commit(server, model, {"README.md": b"# Old", "gone.txt": b"x", "empty": b""})
    last = commit(server, model, {"README.md": b"# Card", "gone.txt": None, "tokenizer.json": b"{}"})
    waiting = {"README.md": b"# Card", "tokenizer.json": b"{}", "empty": b""}
    assert snapshot(server, model, tmp_path, revision=last.oid) == waiting
    assert numbers(server, model) == []

    write_files(tmp_path / "save", {"pytorch_model.bin": saved(prefixed("module.", state())), "config.json": CONFIG})
    made = api.upload_folder(repo_id=model, folder_path=tmp_path / "save", commit_message="First weights")
    files = snapshot(server, model, tmp_path, revision=made.oid)
    assert_same(safetensors.torch.load(files.pop("model.safetensors")), state())
    assert files == waiting | {"config.json": CONFIG}
    assert server.version(model, 1)["description"] == "First weights"
    assert server.items(f"/v1/models/{model}/drafts") == []


def test_a_deleted_model_takes_its_waiting_files_along(embedded, model):
    hub(embedded).create_repo(model)
    commit(embedded, model, {"secret.txt": b"x"})
    ok(embedded.delete(f"/v1/models/{model}"), 204)
    hub(embedded).create_repo(model)
    assert hub(embedded).list_repo_files(model) == []


KINDS = {
    "plain": ({}, torch.float32),
    "cast": ({"dtype": "bf16"}, torch.bfloat16),
    "released": ({"dtype": "fp16", "keep_original": False}, torch.float16),
    "derived": (None, torch.float32),
}


def test_a_card_moves_no_weights_keeps_the_labels_and_outlives_its_parent(deployment):
    server = deployment.serve()
    big = {"w": randn(300, 300)}
    files = {"last.pt": saved({"model": prefixed("module.", big)}), "config.json": CONFIG, "old.txt": b"old"}
    labels = {"metric.top1": 0.5, "tag.run": "a", "step": 7}
    log = [{"name": "loss", "value": 0.25, "step": 7, "count": 1, "rank": 0}]
    for kind, (options, _) in KINDS.items():
        name = f"team%2F{kind}"
        if options is None:
            derive(server, name, {"op": "average", "from": ["team/plain@1"] * 2}, **labels)
        else:
            server.publish_files(name, files, **options, **labels)
        ok(server.post(f"{version_path(name)}/metrics", json=log))
        commit(server, f"team/{kind}", {"README.md": b"# Card", "old.txt": None})
        commit(server, f"team/{kind}", {"config.json": CONFIG.replace(b"4", b"5")})
        assert server.version(name)["stored_bytes"] < 200 and server.items("/v1/jobs", status="queued") == []

    def check(server):
        for kind, (_, dtype) in KINDS.items():
            name = f"team%2F{kind}"
            version = server.version(name)
            assert (version["version"], version["step"], version["tags"]) == (3, 7, {"run": "a"})
            assert version["metrics"] == {"top1": 0.5, "loss": 0.25}
            assert server.items(f"{version_path(name)}/metrics") == log
            assert hub(server).list_repo_files(f"team/{kind}") == ["README.md", "config.json", "model.safetensors"]
            assert_same(weights(server, f"team/{kind}"), cast(big, dtype))
            served = ok(resolve(server, f"team/{kind}", "config.json")).json()
            assert served == {"dtype": str(dtype).removeprefix("torch."), "hidden": 5}
        assert ok(server.get(f"{version_path('team%2Fcast')}/files/last.pt")).content == files["last.pt"]
        assert fsck(server)["ok"]

    for kind in KINDS:
        for number in (1, 2):
            ok(server.delete(version_path(f"team%2F{kind}", number)), 204)
    collect(server, grace=0)
    check(server)
    await_recorded(server)
    deployment.lose_database()
    assert recover(deployment)["ok"]
    check(deployment.serve())


def test_new_weights_take_neither_the_labels_nor_the_cast_of_the_old(embedded, model, tmp_path):
    trainer_state = json.dumps({"global_step": 9, "log_history": [{"step": 9, "eval_loss": 0.1}]}).encode()
    files = {"epoch.pt": saved(state()), "config.json": CONFIG, "trainer_state.json": trainer_state}
    first = embedded.publish_files(model, files, dtype="bf16", **{"tag.approved": "yes"})
    assert first["metrics"] == {"eval_loss": 0.1} and "resumes" in warned(first)
    commit(embedded, model, {"model.safetensors": tensors(1)})
    second = embedded.version(model)
    assert (second["metrics"], second["tags"], second["step"], second["parent"]) == ({}, {}, None, f"{model}@1")
    files = snapshot(embedded, model, tmp_path)
    assert_same(safetensors.torch.load(files.pop("model.safetensors")), state(1))
    assert files == {"config.json": CONFIG}


def test_a_snapshot_that_is_edited_and_uploaded_keeps_the_labels(embedded, model, tmp_path):
    embedded.publish_files(model, {"w.pt": saved(state()), "config.json": CONFIG}, dtype="bf16", **{"metric.a": 1})
    commit(embedded, model, snapshot(embedded, model, tmp_path) | {"README.md": b"# Card"})
    assert embedded.version(model, 2)["metrics"] == {"a": 1}
    assert_same(weights(embedded, model), cast(state(), torch.bfloat16))


@pytest.mark.parametrize(
    "before, change, seed",
    [
        (lambda: shards(0, 3), lambda: shards(1, 2), 1),
        (lambda: shards(0, 3), lambda: {"model.safetensors": tensors(1)}, 1),
        (lambda: {"model.safetensors": tensors()}, lambda: shards(1, 2), 1),
        (lambda: {"model.safetensors": tensors()}, lambda: {"pytorch_model.bin": saved(state(1))}, 1),
        (lambda: {"best.pt": saved(state())}, lambda: {"best.pt": saved(state(1))}, 1),
        (lambda: {"best.pt": saved(state())}, lambda: {"best.pt": None, "last.pt": saved(state(1))}, 1),
        (lambda: {"best.pt": saved(state())}, lambda: {"ema.pt": saved(state(1))}, 0),
        (lambda: {"model.safetensors": tensors()}, lambda: {"model.safetensors": None, "best.pt": saved(state(1))}, 1),
        (lambda: {"model.safetensors": tensors()}, lambda: {"ema.pt": saved(state(1))}, 0),
        (lambda: {"model.safetensors": tensors()}, lambda: {"old/model.safetensors": tensors(1)}, 0),
    ],
)
def test_a_commit_has_the_weights_that_a_library_would_load_or_warns(embedded, model, before, change, seed):
    embedded.publish_files(model, before() | {"config.json": CONFIG})
    commit(embedded, model, change())
    assert_same(weights(embedded, model), state(seed))
    assert_same(embedded.weights(model, 2), state(seed))
    assert ("stored only as files" in warned(embedded.version(model))) == (seed == 0)


def test_weights_that_go_or_stay_unlike_on_the_hub_are_named(embedded, model, hub_log):
    embedded.publish_files(model, {"best.pt": saved(state())})
    commit(embedded, model, {"ema.pt": saved(state(1))})
    assert "to make `ema.pt` the weights, delete `best.pt`" in hub_log.text
    commit(embedded, model, {"model.safetensors": tensors(2)})
    assert f"`best.pt` held the weights before, so it is left behind in `{model}@2`" in hub_log.text
    assert "`main` of" not in hub_log.text
    commit(embedded, model, {"model.safetensors": tensors(3)}, revision="dev")
    assert f"`main` of `{model}` is its latest version" in hub_log.text


def test_weights_in_a_subfolder_stay_when_others_come_at_the_top(embedded, model):
    embedded.publish_files(model, {"a/model.safetensors": tensors(), "a/config.json": CONFIG})
    commit(embedded, model, {"model.safetensors": tensors(1), "config.json": CONFIG})
    assert_same(embedded.weights(model, 2), state(1))
    assert_same(weights(embedded, model), state(1))
    assert_same(weights(embedded, model, "a/model.safetensors"), state())


def test_an_adapter_and_a_whole_model_never_stand_in_for_each_other(embedded, model):
    embedded.publish_files(model, {"model.safetensors": tensors(), "config.json": CONFIG})
    config = json.dumps({"base_model_name_or_path": model}).encode()
    commit(embedded, model, {"adapter_model.safetensors": tensors(1), "adapter_config.json": config})
    assert embedded.version(model)["base"] == f"{model}@1"
    ok(resolve(embedded, model, "model.safetensors"), 404)
    commit(embedded, model, {"model.safetensors": tensors(2)})
    assert hub(embedded).list_repo_files(model) == ["config.json", "model.safetensors"]
    assert_same(weights(embedded, model), state(2))


def test_a_pipeline_can_come_in_pieces_and_from_its_own_snapshot(embedded, model, tmp_path):
    hub(embedded).create_repo(model)
    for start in ("unet/", "vae/", "text_encoder/", "model_index"):
        made = commit(embedded, model, {name: data for name, data in pipeline().items() if name.startswith(start)})
    assert len(embedded.version(model)["components"]) == 3
    assert ok(requests.get(made.commit_url, timeout=60)).url == f"{embedded.url}/models/{model}/versions/4"
    for card in (b"# One", b"# Two"):
        commit(embedded, model, snapshot(embedded, model, tmp_path) | {"README.md": card})
    assert_same(
        weights(embedded, model, "vae/diffusion_pytorch_model.fp16.safetensors"), cast(component(2), torch.half)
    )


def test_training_state_is_a_side_file(embedded, model):
    embedded.publish_files(model, {"epoch.pt": saved(state())})
    commit(
        embedded,
        model,
        {"training_args.bin": saved({"lr": 0.1}), "rng_state.pth": saved({"cpu": torch.get_rng_state()})},
    )
    version = embedded.version(model)
    assert (file_names(version), version["warnings"]) == (["epoch.pt", "rng_state.pth", "training_args.bin"], [])


@pytest.mark.parametrize(
    "change, cause",
    [
        (lambda: {"model.safetensors": tensors(1)[:-9]}, "model.safetensors"),
        (lambda: {"model.safetensors": b"<html>"}, "HTML"),
        (lambda: dict([next(iter(shards(1, 3).items()))]), "one shard of 3"),
        (lambda: {"model.safetensors": None}, "must have weights"),
        (lambda: {"absent.txt": None}, "absent.txt"),
        (lambda: {"model.fp16.safetensors": tensors(1)}, "would never be served"),
        (lambda: {"config.json/a": b"a"}, "both a file and a folder"),
    ],
)
def test_a_commit_that_is_refused_changes_nothing(embedded, model, change, cause):
    embedded.publish_files(model, {"w.pt": saved(state()), "config.json": CONFIG})
    with pytest.raises(errors.HfHubHTTPError, match=cause):
        commit(embedded, model, change())
    assert numbers(embedded, model) == [1]


def test_a_commit_without_a_change_makes_no_version(embedded, model):
    hub(embedded).create_repo(model)
    files = {"model.safetensors": tensors(), "config.json": CONFIG}
    first = commit(embedded, model, files).oid
    assert commit(embedded, model, files).oid == commit(embedded, model, files, revision="prod").oid == first
    assert embedded.json(f"/v1/models/{model}")["aliases"] == {"prod": 1}


def test_a_branch_is_an_alias_with_its_gate(server, model):
    api = hub(server)
    server.publish_files(model, {"w.pt": saved(state())}, alias="prod", **{"metric.top1": 0.5})
    server.publish(model, state(1))
    ok(server.put(f"/v1/models/{model}/aliases/prod/gate", json={"finite": True, "metrics": [{"name": "top1"}]}))
    commit(server, model, {"README.md": b"# Card"}, revision="prod")
    assert server.version(model, "prod")["version"] == 3
    assert_same(weights(server, model, revision="prod"), state())
    with pytest.raises(errors.HfHubHTTPError, match="gate of `prod`"):
        commit(server, model, {"model.safetensors": tensors(2)}, revision="prod")
    assert numbers(server, model) == [1, 2, 3]

    api.create_branch(model, branch="old", revision="v2")
    api.create_branch(model, branch="old", exist_ok=True)
    assert server.version(model, "old")["version"] == 2
    api.delete_branch(model, branch="old")
    ok(server.put(f"/v1/models/{model}/aliases/main", json={"version": 2}))
    commit(server, model, {"a.txt": b"a"})
    assert server.json(f"/v1/models/{model}")["aliases"] == {"main": 4, "prod": 3}
    assert_same(weights(server, model), state(1))


def test_what_is_not_served_is_refused_by_name(embedded, model):
    api = hub(embedded)
    with pytest.raises(errors.RepositoryNotFoundError):
        commit(embedded, model, {"a.txt": b"a"})
    with pytest.raises(errors.HfHubHTTPError, match="not a dataset"):
        api.create_repo(model, repo_type="dataset")
    embedded.publish(model, state())
    old = api.model_info(model).sha
    commit(embedded, model, {"a.txt": b"a"}, parent_commit=old)
    for options, cause in (
        ({"create_pr": True}, "pull requests"),
        ({"revision": "v1"}, "neither"),
        ({"parent_commit": old}, "parent commit"),
    ):
        with pytest.raises(errors.HfHubHTTPError, match=cause):
            commit(embedded, model, {"b.txt": b"b"}, **options)
    with pytest.raises(errors.HfHubHTTPError, match="not served"):
        api.create_tag(model, tag="one")
    route = f"/hf/api/models/{model}/commit/main"
    problem(embedded.post(route, data=b'{"key": "file", "value": {"path": "../a", "content": ""}}'), 400, "file name")
    problem(
        embedded.post(route, data=b'{"key": "file", "value": {"path": "a", "content": "!"}}'), 400, "cannot be read"
    )
    missing = {"key": "lfsFile", "value": {"path": "a", "oid": "0" * 64}}
    problem(embedded.post(route, json=missing), 409, "has not been sent")
    assert numbers(embedded, model) == [1, 2]


@pytest.mark.parametrize("has_weights", [True, False])
def test_commits_at_once_lose_no_file(server, model, has_weights):
    hub(server).create_repo(model)
    changes = [{f"{index}.txt": b"text"} for index in range(6)]
    if has_weights:
        server.publish(model, state())
    else:
        changes.insert(3, {"model.safetensors": tensors()})

    def send(files):
        try:
            commit(server, model, files)
        except errors.HfHubHTTPError as error:
            assert "model.safetensors" in files and "commit again" in str(error)
            send(files)

    with ThreadPoolExecutor(7) as pool:
        list(pool.map(send, changes))
    assert hub(server).list_repo_files(model) == [*(f"{index}.txt" for index in range(6)), "model.safetensors"]


def test_one_component_can_be_replaced_or_added(embedded, model):
    files = pipeline()
    vae = {name: files.pop(name) for name in list(files) if name.startswith("vae/")}
    embedded.publish_files(model, files, dtype="bf16")
    commit(embedded, model, vae)
    commit(embedded, model, {"unet/diffusion_pytorch_model.bin": saved(component(9))})
    expected = prefixed("unet.", component(9)) | prefixed("vae.", component(2))
    assert_same(embedded.weights(model, 3), expected | prefixed("text_encoder.", cast(component(3), torch.bfloat16)))
    assert resolve(embedded, model, "text_encoder/config.json").json() == {"dtype": "bfloat16"}


def test_large_files_go_through_lfs_once_and_need_the_write_scope(embedded_deployment, monkeypatch, hub_log):
    deployment = embedded_deployment
    writer, reader = mint(deployment, "write", "--model", "team/*"), mint(deployment, "read")
    server = deployment.serve("--auth")
    api = hub(server, writer)
    for token, name in ((reader, "team/large"), (writer, "other/large"), (False, "team/large")):
        with pytest.raises(errors.HfHubHTTPError, match=r"40[13]"):
            hub(server, token).create_repo(name)
    api.create_repo("team/large")
    with pytest.raises(errors.HfHubHTTPError, match="write scope"):
        commit(server, "team/large", {"a.txt": b"a"}, reader)

    large = {"w": torch.zeros(17 << 20), "b": randn(5)}
    files = {"model.safetensors": safetensors.torch.save(large)}
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", False)
    with pytest.raises(Exception, match="xet-write-token"):
        commit(server, "team/large", files, writer)
    assert "set HF_HUB_DISABLE_XET=1" in hub_log.text
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
    commit(server, "team/large", files, writer)
    commit(server, "team/large", files | {"config.json": CONFIG}, writer)
    assert server.log.count('route="/signed/{token}"') == 1
    client = Client(server.url, writer)
    assert_same(client.weights("team%2Flarge", 2), large)
    assert client.items("/v1/models/team%2Flarge/drafts") == []

    batch = {"operation": "upload", "objects": [{"oid": hashlib.sha256(b"right").hexdigest(), "size": 5}]}
    route = "/hf/team/large.git/info/lfs/objects/batch"
    problem(Client(server.url, reader).post(route, json=batch), 403, "write scope")
    address = ok(client.post(route, json=batch)).json()["objects"][0]["actions"]["upload"]["href"]
    problem(requests.put(address, data=b"wrong", timeout=60), 422, code="digest_mismatch")
    problem(requests.put(address, data=b"too long", timeout=60), 413)
    problem(requests.put(address[:-2], data=b"right", timeout=60), 403, code="invalid_link")
    problem(requests.get(f"{address}/file", timeout=60), 403, code="invalid_link")
    ok(requests.put(address, data=b"right", timeout=60))
