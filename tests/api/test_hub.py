"""Reading through `/hf`, with the real huggingface_hub."""

import hashlib
import json
import re
from pathlib import Path

import pytest
import safetensors.torch
import torch
from huggingface_hub import errors
from support.checkpoints import assert_same, cast, prefixed, randn, saved, state
from support.client import Client, ok, problem, version_path, warning_codes
from support.hub import commit, hub, resolve, snapshot, weights
from support.models import derive
from support.operations import mint

CONFIG = b'{"hidden": 4}'


def test_a_snapshot_holds_the_normalized_weights_once_and_the_side_files(server, model, tmp_path):
    sides = {"config.json": CONFIG, "1_Pooling/config.json": b"{}", "read me é.md": b"# Hi", "empty": b""}
    server.publish_files(model, sides | {"pytorch_model.bin": saved(prefixed("module.", state()))}, alias="prod")
    server.publish(model, state(1))
    files = snapshot(server, model, tmp_path, revision="prod")
    assert_same(safetensors.torch.load(files.pop("model.safetensors")), state())
    assert files == sides


def test_uploaded_weights_never_stand_in_for_ours(embedded, model, tmp_path):
    stale = safetensors.torch.save(prefixed("module.", state(1)))
    others = ["model.safetensors", "model.fp16.safetensors", "model-00001-of-00001.safetensors"]
    index = json.dumps({"weight_map": {"module.fc.bias": others[2]}}).encode()
    files = dict.fromkeys(others, stale) | {"pytorch_model.bin": saved(state(1)), "model.safetensors.index.json": index}
    embedded.publish_files(model, files | {"best.pt": saved(prefixed("module.", state()))}, weights="best.pt")
    assert list(snapshot(embedded, model, tmp_path)) == ["model.safetensors"]
    assert_same(weights(embedded, model), state())
    assert_same(weights(embedded, model, "model.fp16.safetensors"), cast(state(), torch.float16))
    for name in ("pytorch_model.bin", "model.safetensors.index.json", others[2]):
        headers = ok(resolve(embedded, model, name), 404).headers
        assert headers["X-Error-Code"] == "EntryNotFound" and "only under /v1" in headers["X-Error-Message"]


@pytest.mark.parametrize("name", ["best.pt", "model.pt", "pytorch_lora_weights.safetensors"])
def test_a_checkpoint_that_no_library_looks_for_answers_to_its_own_name(embedded, model, tmp_path, name):
    uploaded = safetensors.torch.save({"w": randn(3)}) if name.endswith("safetensors") else saved(state())
    embedded.publish_files(model, {name: uploaded})
    assert Path(hub(embedded).hf_hub_download(model, name, cache_dir=tmp_path)).read_bytes() == uploaded
    assert hub(embedded).list_repo_files(model) == ["model.safetensors"]


@pytest.mark.parametrize(
    "config, uploaded, served",
    [
        ("adapter_config.json", "adapter_model.bin", "adapter_model.safetensors"),
        ("unet/config.json", "unet/diffusion_pytorch_model.bin", "unet/diffusion_pytorch_model.safetensors"),
        ("config.json", "step-5/pytorch_model.bin", "model.safetensors"),
    ],
)
def test_weights_keep_the_name_that_their_library_expects(embedded, model, tmp_path, config, uploaded, served):
    embedded.publish_files(model, {config: CONFIG, uploaded: saved(prefixed("module.", state()))})
    files = snapshot(embedded, model, tmp_path)
    assert set(files) == {config, served}
    assert_same(safetensors.torch.load(files[served]), state())
    assert_same(weights(embedded, model), state())


def test_revisions_and_a_warm_cache_follow_the_alias(server, model, tmp_path):
    def fetch(revision=None):
        path = hub(server).hf_hub_download(model, "model.safetensors", revision=revision, cache_dir=tmp_path)
        return safetensors.torch.load_file(path)

    server.publish(model, state(1), alias="prod")
    pinned = hub(server).model_info(model, revision="prod").sha
    assert re.fullmatch("[0-9a-f]{40}", pinned)
    assert_same(fetch("prod"), state(1))
    server.publish(model, state(2), alias="prod")
    for revision, seed in (("prod", 2), (None, 2), ("latest", 2), ("1", 1), ("v1", 1), (pinned, 1)):
        assert_same(fetch(revision), state(seed))
    assert ok(resolve(server, model, "model.safetensors", pinned)).headers["X-Repo-Commit"] == pinned
    ok(server.put(f"/v1/models/{model}/aliases/main", json={"version": 1}))
    assert_same(fetch(), state(1))
    branches = {branch.name: branch.target_commit for branch in hub(server).list_repo_refs(model).branches}
    assert branches == {"main": pinned, "prod": hub(server).model_info(model, revision="2").sha}


def test_listings_and_metadata(embedded, model):
    embedded.publish_files(model, {"w.pt": saved(state()), "config.json": CONFIG, "a/b/c.txt": b"c", "a/d.txt": b"d"})
    api = hub(embedded)

    def paths(*arguments, **options):
        return sorted(entry.path for entry in api.list_repo_tree(model, *arguments, **options))

    assert paths() == ["a", "config.json", "model.safetensors"]
    assert paths("a") == ["a/b", "a/d.txt"]
    assert paths("a", recursive=True) == ["a/b", "a/b/c.txt", "a/d.txt"]
    with pytest.raises(errors.EntryNotFoundError):
        paths("config")
    siblings = api.model_info(model).siblings
    assert [file.rfilename for file in siblings] == api.list_repo_files(model)
    for file in siblings:
        assert len(ok(resolve(embedded, model, file.rfilename)).content) == file.size
    tensors = api.get_safetensors_metadata(model).files_metadata["model.safetensors"].tensors
    assert {name: info.shape for name, info in tensors.items()} == {k: list(t.shape) for k, t in state().items()}


def test_heads_ranges_and_an_etag_for_each_dtype(embedded, model):
    embedded.publish(model, state())
    etags = set()
    for name, dtype in (("", torch.float32), (".fp16", torch.float16)):
        name = f"model{name}.safetensors"
        head, body = ok(resolve(embedded, model, name, method="HEAD")), resolve(embedded, model, name).content
        assert_same(safetensors.torch.load(body), cast(state(), dtype))
        assert int(head.headers["Content-Length"]) == len(body)
        assert ok(resolve(embedded, model, name, headers={"Range": "bytes=9-"}), 206).content == body[9:]
        etags.add(re.fullmatch(r'"([\w-]+)"', head.headers["ETag"])[1])
    assert len(etags) == 2


def test_what_is_missing_raises_the_clients_own_errors(embedded, model, tmp_path):
    embedded.publish(model, state())
    api = hub(embedded)
    sha = api.model_info(model).sha
    for repo, revision, file, error in [
        ("absent", None, "config.json", errors.RepositoryNotFoundError),
        (f"owner/{model}", None, "config.json", errors.RepositoryNotFoundError),
        (model, "prod", "config.json", errors.RevisionNotFoundError),
        (model, "refs/pr/1", "config.json", errors.RevisionNotFoundError),
        (model, "f" * 30 + sha[30:], "model.safetensors", errors.RevisionNotFoundError),
        (model, None, "config.json", errors.RemoteEntryNotFoundError),
        (model, None, "model.int8.safetensors", errors.RemoteEntryNotFoundError),
    ]:
        with pytest.raises(error):
            api.hf_hub_download(repo, file, revision=revision, cache_dir=tmp_path)
    assert resolve(embedded, model, "config.json", method="HEAD").headers["X-Repo-Commit"] == sha
    assert api.repo_exists(model) and not api.repo_exists(f"owner/{model}")


def test_a_variant_that_would_overflow_is_missing_and_says_why(embedded, model):
    embedded.publish(model, {"huge": torch.tensor([1e6])})
    refusal = resolve(embedded, model, "model.fp16.safetensors")
    problem(refusal, 404, "huge", "overflow")
    assert refusal.headers["X-Error-Code"] == "EntryNotFound" and "huge" in refusal.headers["X-HF-Warning"]


def test_a_version_published_with_a_cast_serves_the_cast(embedded, model, tmp_path):
    embedded.publish_files(model, {"w.pt": saved(state()), "config.json": CONFIG}, dtype="fp16", keep_original=False)
    files = snapshot(embedded, model, tmp_path)
    assert files["config.json"] == CONFIG
    assert_same(safetensors.torch.load(files["model.safetensors"]), cast(state(), torch.float16))
    assert_same(weights(embedded, model, "model.fp16.safetensors"), cast(state(), torch.float16))
    embedded.publish(model, state(1), dtype="bf16", keep_original=False)
    assert_same(weights(embedded, model), cast(state(1), torch.bfloat16))
    problem(resolve(embedded, model, "model.fp16.safetensors"), 404, "keep_original")


def test_a_version_has_no_commit_until_it_is_ready(embedded_deployment):
    server = embedded_deployment.serve("--workers", "0")
    ok(server.upload("m", state(), dtype="fp16", wait=False), 202)
    answer = resolve(server, "m", "model.safetensors", "1")
    problem(answer, 409, code="not_ready")
    assert "X-Repo-Commit" not in answer.headers


def test_a_commit_changes_with_the_shard_size_only_if_its_files_do(embedded_deployment, tmp_path):
    large = {f"layer.{index}": randn(1000, seed=index) for index in range(5)}
    server = embedded_deployment.serve()
    server.publish("large", large)
    server.publish("small", {"w": randn(10)})
    before = {name: hub(server).model_info(name).sha for name in ("large", "small")}
    assert list(snapshot(server, "large", tmp_path)) == ["model.safetensors"]
    server.kill()

    server = embedded_deployment.serve("--hf-shard-size", "8000")
    assert hub(server).model_info("small").sha == before["small"]
    problem(resolve(server, "large", "model.safetensors", before["large"]), 404, "v1")
    files = snapshot(server, "large", tmp_path, ignore_patterns="*.fp16*")
    index = json.loads(files.pop("model.safetensors.index.json"))
    assert sorted(files) == [f"model-0000{number}-of-00003.safetensors" for number in (1, 2, 3)]
    assert index["metadata"]["total_size"] == 20_000
    assert_same({name: safetensors.torch.load(files[file])[name] for name, file in index["weight_map"].items()}, large)
    assert hub(server).get_safetensors_metadata("large").parameter_count == {"F32": 5000}


def test_two_registries_do_not_share_a_commit_for_different_content(embedded, embedded_deployment, model):
    servers = [embedded, embedded_deployment.serve()]
    for seed, server in enumerate(servers):
        server.publish(model, state(seed))
    assert len({hub(server).model_info(model).sha for server in servers}) == 2


def test_a_commit_outlives_edits_but_not_its_version(embedded, model):
    embedded.publish(model, state())
    sha = hub(embedded).model_info(model).sha
    ok(embedded.patch(version_path(model), json={"tags": {"approved": "yes"}, "description": "Good"}))
    assert hub(embedded).model_info(model).sha == sha
    ok(embedded.delete(version_path(model)), 204)
    embedded.publish(model, state(1))
    assert ok(resolve(embedded, model, "model.safetensors", sha), 404).headers["X-Error-Code"] == "RevisionNotFound"


def test_tokens_reach_only_their_models(embedded_deployment):
    writer = mint(embedded_deployment, "write")
    limited = mint(embedded_deployment, "read", "--model", "open-*", "--name", "laptop")
    server = embedded_deployment.serve("--auth")
    for name in ("open-1", "closed"):
        Client(server.url, writer).publish(name, state())
    assert hub(server, limited).list_repo_files("open-1") == ["model.safetensors"]
    assert hub(server, limited).get_paths_info("open-1", ["model.safetensors"])[0].size > 0
    assert hub(server, limited).whoami()["name"] == "laptop"
    with pytest.raises(errors.HfHubHTTPError, match="HF_TOKEN"):
        hub(server).model_info("open-1")
    assert ok(resolve(server, "open-1", "model.safetensors", method="HEAD"), 401).headers["X-Error-Message"]
    routes = ["", "/revision/main", "/tree/main", "/refs", "/auth-check", "/commits/main"]
    for path in [*(f"/hf/api/models/closed{route}" for route in routes), "/hf/closed/resolve/main/model.safetensors"]:
        problem(Client(server.url, limited).get(path), 403, "closed")


def test_history_and_listing(server, model):
    api = hub(server)
    server.publish(f"{model}%2Fb", state(), alias="prod")
    commit(server, f"{model}/b", {"a.txt": b"a"}, commit_message="Title", commit_description="More")
    server.publish(f"{model}%2Fa", state())
    history = api.list_repo_commits(f"{model}/b")
    assert [(entry.title, entry.message) for entry in history] == [("Title", "More"), ("Version 1", "")]
    assert [entry.commit_id for entry in history] == [api.model_info(f"{model}/b", revision=v).sha for v in ("2", "1")]
    assert len(api.list_repo_commits(f"{model}/b", revision="prod")) == 1
    assert [entry.id for entry in api.list_models(author=model)] == [f"{model}/a", f"{model}/b"]
    assert [entry.id for entry in api.list_models(search=f"{model}/B")] == [f"{model}/b"]
    assert [entry.id for entry in api.list_models(author=model, sort="last_modified", limit=1)] == [f"{model}/a"]
    assert list(api.list_models(author=model, filter="text-generation")) == []


def test_a_listing_states_the_sha256_of_what_is_served(embedded, model):
    embedded.publish_files(
        model, {"w.pt": saved(state()), "config.json": b'{"dtype": "x"}', "a.txt": b""}, dtype="bf16"
    )
    for entry in hub(embedded).list_repo_tree(model):
        assert entry.lfs.sha256 == hashlib.sha256(resolve(embedded, model, entry.path).content).hexdigest()


def test_the_configuration_states_the_cast_but_the_upload_stays(embedded, model):
    config = b'{"torch_dtype": "float32", "limit": Infinity, "text_config": {"dtype": "float32"}, "a": {"dtype": 1}}'
    files = {"w.pt": saved(state()), "config.json": config, "other/config.json": config}

    def served(dtype):
        return {"torch_dtype": dtype, "limit": float("inf"), "text_config": {"dtype": dtype}, "a": {"dtype": 1}}

    embedded.publish_files(model, files, dtype="bf16")
    assert json.loads(resolve(embedded, model, "config.json").content) == served("bfloat16")
    assert resolve(embedded, model, "other/config.json").content == config
    assert embedded.get(f"{version_path(model)}/files/config.json").content == config
    derive(embedded, model, {"op": "average", "from": [model, model]})
    assert json.loads(resolve(embedded, model, "config.json").content) == served("bfloat16")
    # Loading it all in fp16 could make the kept tensor infinite.
    for options in ({"dtype": "fp16", "keep": "fc.bias"}, {"dtype": "fp16", "overflow": "keep"}, {"dtype": "mixed16"}):
        embedded.publish_files(model, files, **options)
        assert resolve(embedded, model, "config.json").content == config


def test_an_adapter_is_pinned_to_its_base(embedded, model):
    adapter = f"{model}-lora"

    def publish(seed, name=model, revision=None, **options):
        config = json.dumps({"base_model_name_or_path": name, "revision": revision}).encode()
        files = {"adapter_model.bin": saved({"a": randn(2, seed=seed)}), "adapter_config.json": config}
        version = embedded.publish_files(adapter, files, **options)
        assert embedded.get(f"{version_path(adapter)}/files/adapter_config.json").content == config
        served = resolve(embedded, adapter, "adapter_config.json").json()
        return version.get("base"), version["parent"], served["revision"], warning_codes(version)

    for seed in range(3):
        embedded.publish(model, state(seed), **({"alias": "prod"} if seed == 1 else {}))
    one, two, three = (f"{model}@{number}" for number in (1, 2, 3))
    assert publish(0, "public/base") == (None, None, None, [])
    assert publish(1, "./local", parent=f"{model}@prod") == (two, two, "v2", [])
    assert publish(1, "./local", parent=one) == (one, one, "v1", [])
    assert publish(2, parent=adapter) == (one, f"{adapter}@3", "v1", [])
    assert publish(3, f"_/{model}") == (three, three, "v3", ["base_not_pinned"])
    assert publish(4, revision="prod") == (two, two, "v2", ["base_not_pinned"])
    assert publish(5, revision="absent") == (None, f"{adapter}@6", "absent", ["base_not_pinned"])
    assert publish(6, revision=hub(embedded).model_info(model, revision="v1").sha) == (one, one, "v1", [])
    commit(embedded, adapter, {"adapter_config.json": json.dumps({"base_model_name_or_path": model, "r": 1}).encode()})
    assert resolve(embedded, adapter, "adapter_config.json").json()["revision"] == "v1"
