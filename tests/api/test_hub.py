"""`/hf`, through the real huggingface_hub, transformers and timm."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import safetensors.torch
import torch
from huggingface_hub import HfApi, errors
from support.checkpoints import assert_same, cast, prefixed, randn, saved, state
from support.client import Client, ok, problem, version_path

CONFIG = b'{"hidden": 4}'

# These libraries read HF_ENDPOINT and HF_TOKEN on import, so they get a process of their own.
USER = """
import sys, pathlib, requests, os, torch, timm, transformers as tf

url, token, home = sys.argv[1], sys.argv[2], pathlib.Path(sys.argv[3])
def publish(name, files, **query):
    parts = [("file", (file.name, file.read_bytes())) for file in files]
    headers = {"Authorization": f"Bearer {token}"}
    requests.post(f"{url}/v1/models/{name}/versions", files=parts, params=query, headers=headers).raise_for_status()

def gpt(seed, name, width):
    torch.manual_seed(seed)
    config = tf.GPT2Config(n_layer=2, n_head=2, n_embd=width, n_positions=16, vocab_size=40, bos_token_id=0,
                           eos_token_id=0)
    model, folder = tf.GPT2LMHeadModel(config).eval(), home / f"{name}-{seed}"
    config.save_pretrained(folder)
    tf.BertTokenizer(vocab={word: i for i, word in enumerate("[PAD] [UNK] [CLS] [SEP] [MASK] a b".split())}
                     ).save_pretrained(folder)
    wrapped = {f"module.{key}": value for key, value in model.state_dict().items()}
    torch.save({"state_dict": wrapped, "epoch": 3}, folder / "epoch_3.pt")
    publish(name, folder.iterdir(), alias="prod" if seed == 1 else "staging")
    return model

ids, results = torch.tensor([[2, 5, 6, 3]]), {}
def load(case, source, name, **options):
    model, info = tf.AutoModelForCausalLM.from_pretrained(name, output_loading_info=True, **options)
    results[case] = {
        "actual": model.eval()(ids).logits, "expected": source(ids).logits,
        "complaints": [key for keys in info.values() for key in keys],
        "tied": model.lm_head.weight is model.transformer.wte.weight,
    }

first, second, large = gpt(1, "gpt", 8), gpt(2, "gpt", 8), gpt(1, "large", 256)
load("alias", first, "gpt", revision="prod")
load("main", second, "gpt")
load("sharded", large, "large")
load("fp16", first.half().float(), "gpt", revision="prod", variant="fp16", dtype=torch.float32)
load("sharded fp16", large.half().float(), "large", variant="fp16", dtype=torch.float32)
results["tokens"] = tf.AutoTokenizer.from_pretrained("gpt", revision="prod")("a b")["input_ids"]

config = tf.LlamaConfig(vocab_size=40, hidden_size=32, intermediate_size=64, num_hidden_layers=1, num_attention_heads=2)
llama = tf.LlamaForCausalLM(config).eval()
llama.save_pretrained(home / "llama")
publish("llama", (home / "llama").iterdir())
body, headers = {"op": "quantize", "from": ["llama"], "scheme": "int8"}, {"Authorization": f"Bearer {token}"}
requests.post(f"{url}/v1/models/llama-int8/derivations", json=body, headers=headers).raise_for_status()
results["quantized"] = tf.AutoModelForCausalLM.from_pretrained("llama-int8")(ids).logits, llama(ids).logits

vision, image = timm.create_model("test_resnet", num_classes=3).eval(), torch.randn(1, 3, 32, 32)
timm.models._hub.save_for_hf(vision, home / "vision", safe_serialization=False)
publish("vision", (home / "vision").iterdir(), alias="prod")
results["timm"] = timm.create_model("hf-hub:vision@prod", pretrained=True).eval()(image), vision(image)
results["fetched"] = [f"{path.parents[2].name}/{path.name}" for path in home.glob("hf/hub/*/snapshots/*/*")]
torch.save(results, home / "results.pt")
"""


def token(deployment, *flags):
    made = deployment.run("token", "create", *flags)
    assert made.returncode == 0, made.stderr
    return made.stdout.strip()


def hub(server, token=False):
    return HfApi(endpoint=f"{server.url}/hf", token=token)


def snapshot(server, model, cache, **options):
    folder = Path(hub(server).snapshot_download(model, cache_dir=cache, **options))
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def resolve(server, model, file, revision="main", method="GET", **options):
    return server.request(method, f"/hf/{model}/resolve/{revision}/{file}", **options)


def weights(server, model, file="model.safetensors", revision="main"):
    return safetensors.torch.load(ok(resolve(server, model, file, revision)).content)


def test_transformers_and_timm_give_the_outputs_of_the_source(embedded_deployment, tmp_path):
    writer, reader = (token(embedded_deployment, "--scope", scope) for scope in ("write", "read"))
    server = embedded_deployment.serve("--auth", "--hf-shard-size", "2500KB")
    env = {name: value for name, value in os.environ.items() if not name.startswith("HF_")} | {
        "HF_ENDPOINT": f"{server.url}/hf",
        "HF_TOKEN": reader,
        "HF_HOME": str(tmp_path / "hf"),
        "HF_HUB_DISABLE_TELEMETRY": "1",
    }
    command = [sys.executable, "-c", USER, server.url, writer, tmp_path]
    run = subprocess.run(command, env=env, cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert run.returncode == 0, run.stderr[-6000:]

    results = torch.load(tmp_path / "results.pt")
    for case in ("alias", "main", "sharded", "fp16", "sharded fp16"):
        result = results[case]
        assert torch.equal(result["actual"], result["expected"]), case
        assert (case, result["complaints"], result["tied"]) == (case, [], True)
    for one, other in (("alias", "main"), ("alias", "fp16"), ("sharded", "sharded fp16")):
        assert not torch.equal(results[one]["actual"], results[other]["actual"])
    assert results["tokens"] == [2, 5, 6, 3]
    assert torch.equal(*results["timm"])
    assert torch.allclose(*results["quantized"], atol=0.01) and not torch.equal(*results["quantized"])
    assert {
        "models--gpt/model.fp16.safetensors",
        "models--large/model.safetensors.index.json",
        "models--large/model.safetensors.index.fp16.json",
        "models--vision/model.safetensors",
    } <= set(results["fetched"])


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
    for name in ("best.pt", "pytorch_model.bin", "model.safetensors.index.json", others[2]):
        assert ok(resolve(embedded, model, name), 404).headers["X-Error-Code"] == "EntryNotFound"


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
    writer = token(embedded_deployment, "--scope", "write")
    limited = token(embedded_deployment, "--scope", "read", "--model", "open-*", "--name", "laptop")
    server = embedded_deployment.serve("--auth")
    for name in ("open-1", "closed"):
        Client(server.url, writer).publish(name, state())
    assert hub(server, limited).list_repo_files("open-1") == ["model.safetensors"]
    assert hub(server, limited).whoami()["name"] == "laptop"
    with pytest.raises(errors.HfHubHTTPError, match="HF_TOKEN"):
        hub(server).model_info("open-1")
    assert ok(resolve(server, "open-1", "model.safetensors", method="HEAD"), 401).headers["X-Error-Message"]
    routes = ["", "/revision/main", "/tree/main", "/refs", "/auth-check"]
    for path in [*(f"/hf/api/models/closed{route}" for route in routes), "/hf/closed/resolve/main/model.safetensors"]:
        problem(Client(server.url, limited).get(path), 403, "closed")
