"""Publishing several files at once: side files, a Trainer's folder, shards."""

import argparse
import hashlib
import json
import random

import huggingface_hub
import numpy as np
import pytest
import safetensors.torch
import torch
from support.checkpoints import assert_same, cast, randn, saved, state, stepped_adam
from support.client import curl, ok, problem, version_path


def folder(path):
    return {file.name: file.read_bytes() for file in sorted(path.iterdir())}


def assert_files_come_back(server, version, files):
    listed = {file["name"]: (file["size"], file["sha256"]) for file in version["files"]}
    assert listed == {name: (len(data), hashlib.sha256(data).hexdigest()) for name, data in files.items()}
    for name, data in files.items():
        assert ok(server.get(f"{version_path(version['model'])}/files/{name}")).content == data


def test_side_files_are_stored_as_they_are(server, model):
    files = {
        "config.json": b'{"hidden": 4}\n',
        "best.ckpt": saved(state()),
        "1_Pooling/config.json": b'{"mode": "mean"}',
        "notes on r\u00e9sum\u00e9.txt": b"<html>not an error page</html>",
        "empty": b"",
        "tokenizer.model": random.Random(0).randbytes(1_500_000),
    }
    version = server.publish_files(model, files)
    assert_same(server.weights(model), state())
    assert_files_come_back(server, version, files)
    problem(server.get(f"{version_path(model)}/files/absent.json"), 404, "absent.json")
    problem(server.download(model, format="original"), 422, "files")


def test_curl_sends_repeated_file_parts(server, model, tmp_path):
    torch.save(state(), tmp_path / "a.pt")
    (tmp_path / "c.json").write_text("{}")
    parts = ["-F", "file=@a.pt", "-F", "file=@c.json;filename=sub/config.json"]
    status, version = curl(*parts, f"{server.url}/v1/models/{model}/versions", cwd=tmp_path)
    assert status == 201
    assert_files_come_back(server, version, {"a.pt": (tmp_path / "a.pt").read_bytes(), "sub/config.json": b"{}"})


@pytest.mark.parametrize("name", ["../config.json", "a/../../b", "/etc/config.json", "a.pt"])
def test_a_file_name_may_not_leave_the_folder_or_repeat(embedded, model, name):
    parts = [("file", ("a.pt", saved(state()))), ("file", (name, b"{}"))]
    problem(embedded.post(f"/v1/models/{model}/versions", files=parts), 400, name)


def test_a_part_that_is_not_called_file_is_refused(embedded, model):
    parts = [("file", ("a.pt", saved(state()))), ("dtype", (None, "fp16"))]
    problem(embedded.post(f"/v1/models/{model}/versions", files=parts), 400, "dtype")


@pytest.mark.parametrize("name", ["model.safetensors", "pytorch_model.bin", "adapter_model.safetensors"])
def test_a_conventional_name_wins_among_checkpoints(embedded, model, name):
    body = saved(state()) if name.endswith(".bin") else safetensors.torch.save(state())
    embedded.publish_files(model, {"another.pt": saved(state(1)), name: body})
    assert_same(embedded.weights(model), state())


def test_an_ambiguous_set_lists_the_candidates_and_weights_chooses(server, model):
    files = {"first.pt": saved(state(0)), "second.pt": saved(state(1)), "config.json": b"{}"}
    refusal = problem(server.upload_files(model, files), 422, "first.pt", "second.pt", "weights")
    assert "config.json" not in refusal["detail"]
    problem(server.upload_files(model, files, weights="third.pt"), 422, "third.pt")
    server.publish_files(model, files | {"pytorch_model.bin": saved(state(2))}, weights="second.pt")
    assert_same(server.weights(model), state(1))


def test_side_files_alone_are_refused(embedded, model):
    problem(embedded.upload_files(model, {"config.json": b"{}", "README.md": b"# Model"}), 422, "checkpoint")


def test_a_damaged_checkpoint_among_side_files_is_named(embedded, model):
    files = {"config.json": b"{}", "last.pt": saved(state())[:-200]}
    problem(embedded.upload_files(model, files), 422, "last.pt", "truncated")


def test_a_trainer_folder_just_works(server, model, tmp_path):
    import transformers

    config = transformers.GPT2Config(
        n_layer=1, n_head=2, n_embd=8, n_positions=8, vocab_size=32, bos_token_id=0, eos_token_id=0
    )
    net = transformers.GPT2LMHeadModel(config)
    optimizer = stepped_adam(net)
    net.save_pretrained(tmp_path)
    torch.save(optimizer.state_dict(), tmp_path / "optimizer.pt")
    torch.save(torch.optim.lr_scheduler.StepLR(optimizer, 3).state_dict(), tmp_path / "scheduler.pt")
    generators = {"python": random.getstate(), "numpy": np.random.get_state(), "cpu": torch.get_rng_state()}
    torch.save(generators, tmp_path / "rng_state.pth")
    torch.save(argparse.Namespace(strategy=transformers.IntervalStrategy.STEPS), tmp_path / "training_args.bin")
    transformers.TrainerState(global_step=500).save_to_json(tmp_path / "trainer_state.json")
    files = folder(tmp_path)

    version = server.publish_files(model, files)

    assert_same(server.weights(model), safetensors.torch.load(files["model.safetensors"]))
    assert_files_come_back(server, version, files)


@pytest.fixture(params=["safetensors", "bin"])
def shards(request, tmp_path):
    weights = {f"layers.{i}.weight": randn(16, 16, seed=i) for i in range(6)}
    safe = request.param == "safetensors"
    huggingface_hub.save_torch_state_dict(dict(weights), tmp_path, max_shard_size=2100, safe_serialization=safe)
    files = folder(tmp_path)
    assert len(files) == 4
    return weights, files


def test_shards_and_their_index_become_one_set_of_weights(server, model, shards):
    weights, files = shards
    files |= {"optimizer.pt": saved(stepped_adam(torch.nn.Linear(2, 2)).state_dict()), "config.json": b"{}"}
    version = server.publish_files(model, dict(reversed(files.items())))
    assert_same(server.weights(model), weights)
    assert_same(server.weights(model, dtype="bf16"), cast(weights, torch.bfloat16))
    assert_files_come_back(server, version, files)


def test_shards_are_found_beside_an_index_in_a_subfolder(embedded, model, shards):
    weights, files = shards
    embedded.publish_files(model, {f"unet/{name}": data for name, data in files.items()})
    assert_same(embedded.weights(model), weights)


def test_a_missing_shard_is_named(embedded, model, shards):
    _, files = shards
    [second] = [name for name in files if "00002-of" in name]
    del files[second]
    problem(embedded.upload_files(model, files), 422, second)


def test_a_tensor_that_the_index_promises_must_be_in_its_shard(embedded, model, shards):
    _, files = shards
    [name] = [name for name in files if name.endswith(".index.json")]
    index = json.loads(files[name])
    index["weight_map"]["lm_head.weight"] = index["weight_map"]["layers.0.weight"]
    problem(embedded.upload_files(model, files | {name: json.dumps(index).encode()}), 422, "lm_head.weight")
