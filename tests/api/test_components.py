"""Folders that hold several models: diffusers pipelines and sentence-transformers' modules."""

import json

import pytest
import safetensors.torch
import torch
from support.checkpoints import assert_same, cast, prefixed, saved
from support.client import ok, problem, version_path, warning_codes
from support.hub import component, pipeline, snapshot, weights
from support.models import ask, derive

UNET = "unet/diffusion_pytorch_model.safetensors"
SEEDS = {UNET: 1, "vae/diffusion_pytorch_model.safetensors": 2, "text_encoder/model.safetensors": 3}


def modules(dense=2):
    return {
        "modules.json": json.dumps([{"path": ""}, {"path": "1_Pooling"}, {"path": "2_Dense"}]).encode(),
        "config.json": b"{}",
        "pytorch_model.bin": saved(prefixed("module.", component(1))),
        "2_Dense/config.json": b"{}",
        "2_Dense/pytorch_model.bin": saved(component(dense)),
    }


@pytest.mark.parametrize("options", [{}, {"keep_original": False}])
def test_a_cast_covers_every_component(server, model, tmp_path, options):
    version = server.publish_files(model, pipeline(), dtype="bf16", **options)
    assert (sorted(version["components"]), version["warnings"]) == (sorted(SEEDS), [])
    files = snapshot(server, model, tmp_path)
    for path, seed in SEEDS.items():
        assert_same(safetensors.torch.load(files[path]), cast(component(seed), torch.bfloat16))
    assert json.loads(files["text_encoder/config.json"]) == {"dtype": "bfloat16"}
    assert sum(".fp16." in path for path in files) == (0 if options else 3)


def test_the_files_come_back_and_a_key_gives_one_component(embedded, model):
    embedded.publish_files(model, pipeline())
    for name, data in pipeline().items():
        assert ok(embedded.get(f"{version_path(model)}/files/{name}")).content == data
    assert_same(embedded.weights(model, key="vae"), component(2))


@pytest.mark.parametrize("files, changed", [(lambda seed: pipeline(vae=seed), "vae"), (modules, "2_Dense")])
def test_a_diff_covers_every_component(embedded, model, files, changed):
    for seed in (7, 8):
        embedded.publish_files(model, files(seed))
    rows = embedded.json("/v1/diff", **{"from": f"{model}@1", "to": f"{model}@2"})["tensors"]
    assert {row["name"] for row in rows if row["status"] == "changed"} == set(prefixed(f"{changed}.", component(0)))


def test_the_module_at_the_top_keeps_its_names(embedded, model):
    version = embedded.publish_files(model, modules() | {"checkpoint-5/pytorch_model.bin": saved(component(5))})
    assert warning_codes(version) == ["other_weights"]
    assert_same(embedded.weights(model), component(1) | prefixed("2_Dense.", component(2)))
    assert_same(weights(embedded, model), component(1))
    assert_same(weights(embedded, model, "2_Dense/model.safetensors"), component(2))
    alone = embedded.publish_files(model, modules(), weights="pytorch_model.bin")
    assert "components" not in alone
    assert_same(embedded.weights(model), component(1))


def test_each_component_is_sharded_alone(embedded_deployment, tmp_path):
    server = embedded_deployment.serve("--hf-shard-size", "50")
    server.publish_files("m", pipeline())
    files = snapshot(server, "m", tmp_path)
    for path, seed in SEEDS.items():
        folder = path.split("/")[0]
        index = json.loads(files[f"{path}.index.json"])["weight_map"]
        assert len(set(index.values())) == 2
        found = {name: safetensors.torch.load(files[f"{folder}/{file}"])[name] for name, file in index.items()}
        assert_same(found, component(seed))


def test_what_would_mix_up_components_is_refused(embedded, model):
    problem(embedded.upload_files(model, pipeline() | {UNET: pipeline()[UNET][:-4]}), 422, UNET)
    problem(embedded.upload_files(model, pipeline(), strip="unet"), 422, "unet", code="name_collision")
    clash = modules() | {"pytorch_model.bin": saved(prefixed("2_Dense.other.", component(1)))}
    problem(embedded.upload_files(model, clash), 422, "2_Dense", code="name_collision")
    problem(embedded.upload_files(model, pipeline(), key="unet"), 422, code="ambiguous_checkpoint")
    embedded.publish_files(model, pipeline())
    request = {"op": "quantize", "from": [model], "scheme": "int8"}
    problem(ask(embedded, f"{model}-q", request), 422, code="several_components")


def test_an_average_keeps_the_components(embedded, model):
    for seed in (7, 8):
        embedded.publish_files(model, pipeline(unet=seed))
    derive(embedded, model, {"op": "average", "from": [f"{model}@1", f"{model}@2"]})
    mean = {name: ((tensor.double() + component(8)[name]) / 2).float() for name, tensor in component(7).items()}
    assert_same(weights(embedded, model, UNET), mean)
    assert_same(weights(embedded, model, "text_encoder/model.safetensors"), component(3))
