"""`pull --format hf`, and `copy` between two registries."""

import json

import pytest
import safetensors.torch
import torch
from support.checkpoints import assert_same, cast, prefixed, saved, state
from support.client import Client, ok, version_path
from support.deployment import statehouse
from support.hub import pipeline, resolve, snapshot
from support.models import derive, files_in, write_files
from support.operations import mint, numbers
from support.ranks import dcp_files

CONFIG = b'{"dtype": "float32"}'


def run(*arguments, status=0):
    result = statehouse(*arguments)
    assert result.returncode == status, result.stdout + result.stderr
    return result


@pytest.mark.parametrize("flags", [[], ["--plain"], ["--json"]])
def test_a_pull_gives_what_a_snapshot_does(embedded, model, tmp_path, flags):
    folder = tmp_path / "out"
    for seed in (1, 2):
        files = pipeline(unet=seed) | {"read me é#?.md": b"# Hi", "empty": b""}
        embedded.publish_files(f"{model}%2Fa", files, dtype="bf16")
        run("pull", f"{model}/a", "--format", "hf", "-o", folder, "--url", embedded.url, *flags)
        assert files_in(folder) == snapshot(embedded, f"{model}/a", tmp_path / "cache")


def test_a_pull_refuses_a_folder_that_would_load_as_something_else(embedded, model, tmp_path):
    embedded.publish_files(model, {"w.pt": saved(state()), "config.json": CONFIG})
    pull = ["pull", model, "--format", "hf", "-o", tmp_path, "--url", embedded.url]
    assert "no flag" in run(*pull, "--dtype", "fp16", status=2).stderr
    (tmp_path / "adapter_model.safetensors").write_bytes(b"old")
    assert "adapter_model.safetensors" in run(*pull, status=2).stderr
    assert list(files_in(tmp_path)) == ["adapter_model.safetensors"]
    stray = tmp_path / "adapter_model.safetensors"
    for name in ("adapter_config.json", "modules.json"):
        stray = stray.rename(tmp_path / name)
        assert name in run(*pull, status=2).stderr
    stray.rename(tmp_path / "chat_template.jinja")
    assert "may read: `chat_template.jinja`" in run(*pull).stderr


def test_a_file_is_not_taken_for_a_model_with_an_owner(embedded, tmp_path, monkeypatch):
    write_files(tmp_path / "save", {"a.pt": saved(state()), "config.json": CONFIG})
    monkeypatch.chdir(tmp_path)
    assert "is a file" in run("push", "save/a.pt", "save/config.json", "--url", embedded.url, status=2).stderr


def test_a_copy_keeps_the_cast_the_files_and_the_labels(postgres_s3, embedded, model):
    checkpoint = {"model": state(), "ema": prefixed("net.", state(1))}
    files = {"last.pt": saved(checkpoint), "other.pt": saved(state(2)), "config.json": CONFIG, ".gitattributes": b"x"}
    options = {"weights": "last.pt", "key": "ema", "strip": "net", "dtype": "bf16", "keep": "fc.bias"}
    labels = {"alias": "prod", "step": 4, "description": "Good", "metric.top1": 0.5, "tag.run": "a&b"}
    embedded.publish_files(model, files, **options, **labels)
    log = [{"name": name, "value": step / 4, "step": step} for name in ("loss", "top1") for step in range(3)]
    ok(embedded.post(f"{version_path(model)}/metrics", json=[*log, {"name": "grad", "value": "NaN"}]))
    postgres_s3.publish(model, state(3))
    command = ["copy", f"{model}@prod", "--url", embedded.url, "--to", postgres_s3.url, "--json"]
    for created in (True, False):
        assert json.loads(run(*command).stdout)["created"] == created
        source, copy = embedded.version(model), postgres_s3.version(model, 2)
        for field in ("files", "weights", "metrics", "tags", "aliases", "step", "description"):
            assert copy[field] == source[field], field
        assert postgres_s3.items(f"{version_path(model, 2)}/metrics") == embedded.items(
            f"{version_path(model)}/metrics"
        )
        postgres_s3.publish(model, state(4 + created))
    expected = cast(state(1), torch.bfloat16) | {"fc.bias": state(1)["fc.bias"]}
    assert_same(postgres_s3.weights(model, "prod"), expected)
    assert_same(postgres_s3.weights(model, "prod", dtype="source"), state(1))


@pytest.mark.parametrize("kind", ["released", "derived", "pipeline", "ranks"])
def test_every_kind_of_version_arrives_with_its_weights(embedded, model, tmp_path, kind):
    files = {"w.pt": saved(prefixed("module.", state())), "config.json": CONFIG}
    if kind == "released":
        embedded.publish_files(model, files, dtype="bf16", keep_original=False)
    elif kind == "ranks":
        embedded.publish_files(model, dcp_files({"w": state()["fc.weight"]}, ranks=2))
    else:
        embedded.publish_files(model, pipeline() if kind == "pipeline" else files)
        derive(embedded, model, {"op": "average", "from": [model, model]}, dtype="bf16")
    for _ in range(2):
        run("copy", model, "--url", embedded.url, "--to", embedded.url, "--as", f"{model}/copy")
    assert numbers(embedded, f"{model}%2Fcopy") == [1]
    assert_same(embedded.weights(f"{model}%2Fcopy"), embedded.weights(model))
    source, copy = (snapshot(embedded, name, tmp_path, ignore_patterns="*.fp16*") for name in (model, f"{model}/copy"))
    assert source == copy


def test_an_adapter_needs_its_base_and_each_registry_its_own_token(embedded, embedded_deployment, model):
    token = mint(embedded_deployment, "write")
    target = embedded_deployment.serve("--auth")
    client = Client(target.url, token)
    embedded.publish(model, state(1))
    adapter = {"adapter_model.safetensors": safetensors.torch.save({"a": torch.ones(2)}), "adapter_config.json": b"{}"}
    embedded.publish_files(f"{model}-lora", adapter, parent=model, alias="prod")
    client.publish(model, state(2))

    def copy(name, *flags, status=0):
        return run("copy", name, "--url", embedded.url, "--to", target.url, *flags, status=status).stderr

    assert "--to-token" in copy(model, "--token", token, status=5)
    assert "copy that first" in copy(f"{model}-lora", "--to-token", token, status=3)
    copy(model, "--to-token", token)
    copy(f"{model}-lora", "--to-token", token, "--no-aliases")
    assert client.version(f"{model}-lora")["aliases"] == []
    served = resolve(client, f"{model}-lora", "adapter_config.json").json()
    assert served == {"base_model_name_or_path": model, "revision": "v2"}
