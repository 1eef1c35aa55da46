"""Every tensor of an upload is served, or is training state by its structure, or is named in a warning."""

import argparse
import io
import json
import lzma
import pickle
import random

import numpy as np
import pytest
import safetensors.torch
import torch
from support.checkpoints import Net, assert_same, prefixed, randn, saved, state, stepped_adam, written_by
from support.client import problem, warned, warning_codes
from support.crafted import entries, zipped
from torch import nn

NET, OTHER = state(0), state(1)
ADAM = stepped_adam(Net()).state_dict()
GENERATORS = {"python": random.getstate(), "numpy": np.random.get_state(), "cpu": torch.get_rng_state()}


def npy(array):
    buffer = io.BytesIO()
    np.save(buffer, array)
    return buffer.getvalue()


@pytest.mark.parametrize("key", ["upscaler", "scaler", "optimal_policy", "scheduler_net", "amp", "opt", "rng"])
def test_a_network_is_served_whatever_it_is_called(embedded, model, key):
    version = embedded.publish(model, {"epoch": 1, key: dict(NET), f"{key}_optimizer": ADAM, "critic": OTHER})
    assert version["warnings"] == []
    assert_same(embedded.weights(model), prefixed(f"{key}.", NET) | prefixed("critic.", OTHER))


SLOT_AVERAGES = {"state": {0: ADAM["state"][0] | {"ema": randn(4)}}, "param_groups": []}
HIDDEN = {
    "callbacks.EMA.ema_state_dict": {"callbacks": {"EMA": {"ema_state_dict": OTHER, "decay": torch.tensor(0.9)}}},
    "optimizer_states.0.ema": {"optimizer_states": [{"opt": ADAM, "ema": tuple(OTHER.values())}]},
    "optimizer.ema": {"optimizer": ADAM | {"ema": OTHER}},
    "optimizer.state.0.ema": {"optimizer": SLOT_AVERAGES},
    "noise_schedule": {"noise_schedule": {"betas": randn(10)}},
    "target_scaler": {"target_scaler": {"mean": torch.tensor(3.0), "std": torch.tensor(2.0)}},
    "master": {"master": OTHER},
    "log_alpha": {"log_alpha": torch.zeros(1, requires_grad=True)},
    "loss_weight": {"loss_weight": torch.tensor(2.0)},
}


@pytest.mark.parametrize("key", HIDDEN)
def test_weights_among_training_state_are_named_by_a_key_that_serves_them(embedded, model, key):
    version = embedded.publish(model, {"state_dict": NET} | HIDDEN[key])
    assert warned(version) == f"not among the weights: `{key}`; download each with `key`"
    assert_same(embedded.weights(model), NET)
    assert embedded.weights(model, key=key)


def test_real_training_state_earns_no_warning(embedded, model):
    optimizer = torch.optim.AdamW(Net().parameters(), lr=torch.tensor(0.1))
    checkpoint = {
        "generator": NET,
        "solver": ADAM,
        "moments_optim": ADAM["state"],
        "plan": torch.optim.lr_scheduler.StepLR(optimizer, 3).state_dict(),
        "scaler": torch.amp.GradScaler("cpu").state_dict(),
        "rng_states": GENERATORS,
        "train_losses": [torch.tensor(0.5), torch.tensor(0.25)],
        "best_val_loss": torch.tensor(0.5, requires_grad=True),
    }
    assert embedded.publish(model, checkpoint)["warnings"] == []
    assert_same(embedded.weights(model), NET)


def test_a_parameter_of_one_element_is_a_weight_and_no_metric(embedded, model):
    scale = {"loss": torch.tensor(2.5)}
    version = embedded.publish(model, {"image": NET, "text": OTHER, "loss": nn.Parameter(scale["loss"])})
    assert_same(embedded.weights(model), prefixed("image.", NET) | prefixed("text.", OTHER) | scale)
    version = embedded.publish(model, {"model": NET, "loss": nn.Parameter(scale["loss"])})
    assert (version["metrics"], "`loss`" in warned(version)) == ({}, True)


class Annotated(dict):
    pass


def test_tensors_outside_any_state_dict_are_named(embedded, model):
    layer = nn.Linear(2, 2)
    layer.register_buffer("cache", randn(3), persistent=False)
    layer.statistics = argparse.Namespace(mean=np.ones(2))
    layer.bias.master = randn(5)
    notes = Annotated(epoch=1)
    notes.prototypes = randn(6)
    version = embedded.publish(model, {"model": nn.Sequential(layer), "notes": notes})
    names = ["model.0.cache", "model.0.statistics.mean", "model.0.bias.master", "notes.prototypes"]
    assert [name for name in names if f"`{name}`" in warned(version)] == names
    assert_same(embedded.weights(model), prefixed("0.", layer.state_dict()))


@pytest.mark.parametrize("protocol", [2, 4])
@pytest.mark.parametrize("kind", [bytes, io.BytesIO])
def test_a_save_that_is_kept_as_bytes_is_named(embedded, model, protocol, kind):
    inner = {"ema": saved(OTHER), "head": safetensors.torch.save(OTHER), "mean": npy(np.ones(3))}
    checkpoint = {name: kind(data) for name, data in (inner | {"code": zipped({"train.py": b"pass"})}).items()}
    version = embedded.publish(model, saved(checkpoint | {"model": NET}, pickle_protocol=protocol))
    assert [name for name in checkpoint if f"`{name}`" in warned(version)] == list(inner)


@pytest.mark.parametrize("name", ["nf4.pt", "nf4-in-floats.pt", "int8.pt"])
def test_a_pickled_quantized_module_is_never_served_without_its_scales(embedded, model, name):
    assert "`0.weight` (quantized)" in warned(embedded.publish(model, written_by("bitsandbytes")[name]))
    problem(embedded.download(model), 422, "0.weight", "quantized")


SAVES = {
    "zip": lambda seed: saved({"w": randn(2, seed=seed)}),
    "larger zip": lambda seed: saved({"w": randn(500, seed=seed)}),
    "legacy": lambda seed: saved({"w": randn(2, seed=seed)}, _use_new_zipfile_serialization=False),
    "pickle": lambda seed: pickle.dumps({"w": randn(2, seed=seed).numpy()}),
    "npy": lambda seed: npy(randn(2, seed=seed).numpy()),
    "safetensors": lambda seed: safetensors.torch.save({"w": randn(2, seed=seed)}),
    "hdf5": lambda seed: written_by("keras-bf16")["m.weights.h5"],
}


@pytest.mark.parametrize("first", SAVES)
def test_two_saves_in_one_file_are_refused(embedded, model, first):
    for second in SAVES.values():
        problem(embedded.upload(model, SAVES[first](0) + second(1)), 422, "more than one")


@pytest.mark.parametrize("save", ["zip", "legacy", "pickle", "npy"])
def test_padding_after_a_save_is_nothing_and_other_bytes_are_named(embedded, model, save):
    assert embedded.publish(model, SAVES[save](0) + bytes(500) + b"\n")["warnings"] == []
    assert warning_codes(embedded.publish(model, SAVES[save](0) + b"signed")) == ["trailing_bytes"]


@pytest.mark.parametrize(
    "beside", [{"features.npy": npy(np.ones(3))}, entries(saved(OTHER))], ids=["an npy", "an unpacked checkpoint"]
)
def test_a_zip_that_holds_a_checkpoint_beside_something_else_is_refused(embedded, model, beside):
    problem(embedded.upload(model, zipped(beside | {"voice.pth": saved(NET)})), 422, "voice.pth", "unpack")
    assert embedded.publish(model, zipped(beside | {"README.txt": b"notes"}))["warnings"] == []


SECOND_FILES = {
    "2_Dense/model.safetensors": safetensors.torch.save(OTHER),
    "model_1.safetensors": safetensors.torch.save(OTHER),
    "optimizer.pt": saved(ADAM | {"ema": OTHER}),
    "projection.npy": npy(np.ones(3)),
    "tf_model.h5": written_by("keras-bf16")["m.weights.h5"],
    "onnx/model.onnx": written_by("other-formats")["model.onnx"],
    "adapters.zip": zipped({"a.pt": saved(OTHER)}),
    "ema.pt.xz": lzma.compress(saved(OTHER)),
    "openvino_model.bin": randn(100).numpy().tobytes(),
    "head.pt": b"version https://git-lfs.github.com/spec/v1\n",
}


@pytest.mark.parametrize("name", SECOND_FILES)
def test_a_second_file_of_weights_is_named(embedded, model, name):
    quiet = {"config.json": b"{}", "rng_state_0.pth": saved(GENERATORS), "vocabulary.pkl": pickle.dumps({"a": 1})}
    quiet |= {"code.zip": zipped({"train.py": b"pass"})}
    files = quiet | {name: SECOND_FILES[name], "model.safetensors": safetensors.torch.save(NET)}
    version = embedded.publish_files(model, files)
    assert warning_codes(version) == ["other_weights"]
    assert [file for file in files if f"`{file}`" in warned(version)] == [name, "model.safetensors"]
    assert_same(embedded.weights(model), NET)


def test_a_configuration_that_counts_other_layers_than_the_weights_have(embedded, model):
    weights = safetensors.torch.save({f"model.layers.{layer}.mlp.0.weight": randn(2) for layer in range(4)})
    for layers, codes in [(4, []), (2, ["config_mismatch"]), (8, ["config_mismatch"])]:
        files = {"model.safetensors": weights, "config.json": json.dumps({"num_hidden_layers": layers})}
        assert warning_codes(embedded.publish_files(model, files)) == codes
