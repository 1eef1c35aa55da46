"""Checkpoints that hold more than dicts of tensors, and what the version says of them."""

import argparse
import collections
import enum
import io
import json
import os
import pathlib
import pickletools

import numpy as np
import pytest
import torch
from support.checkpoints import Net, assert_same, cast, loaded, prefixed, randn, saved, state, stepped_adam
from support.client import ok
from support.crafted import Call
from torch import nn


class Stage(enum.Enum):
    FIT = "fit"


class AttributeDict(dict):
    pass


class Config:
    """A node that refers to its parent, as OmegaConf's do."""

    def __init__(self, parent=None):
        self.parent, self.rate = parent, 0.1
        self.children = [] if parent else [Config(self)]


class Assorted(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(randn(1))
        self.register_buffer("steps", torch.tensor(4))
        self.register_buffer("cache", randn(3), persistent=False)
        self.register_buffer("unset", None)
        self.scratch = randn(7)
        self.body = Net()
        self.heads = nn.ModuleList([nn.Linear(2, 2, bias=False), nn.Linear(2, 2)])
        self.heads[1].weight = self.heads[0].weight
        self.again = self.heads[1]
        self.extras = nn.ParameterList([randn(2)])
        self.rnn = nn.GRU(2, 2)

    def forward(self, x):
        return self.heads[1](self.body(x)) * self.scale


@pytest.mark.parametrize("new_format", [True, False], ids=["zip", "legacy"])
@pytest.mark.parametrize(
    "wrap",
    [lambda net: net, nn.DataParallel, lambda net: {"model": net, "optimizer": stepped_adam(net), "epoch": 3}],
    ids=["bare", "DataParallel", "with its optimizer"],
)
def test_a_pickled_module_gives_its_state_dict(embedded, model, wrap, new_format):
    net = Assorted()
    version = embedded.publish(model, saved(wrap(net), _use_new_zipfile_serialization=new_format))
    weights = loaded(ok(embedded.download(model, format="pt")).content)
    assert_same(weights, net.state_dict())
    assert list(weights) == list(net.state_dict())
    Assorted().load_state_dict(weights, strict=True)
    assert version["normalization"]["ties"] == [
        ["heads.0.weight", "heads.1.weight", "again.weight"],
        ["heads.1.bias", "again.bias"],
    ]
    assert "support.checkpoints.Net" in version["provenance"]["globals"]
    assert version["provenance"]["unsafe_to_load"] is True


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("how", ["script", "trace"])
def test_a_torchscript_archive_gives_its_state_dict(embedded, model, how):
    net = nn.Sequential(Net(), nn.Linear(2, 2, bias=False), nn.Linear(2, 2)).eval()
    net[2].weight = net[1].weight
    net[0].scratch = randn(7)
    compiled = torch.jit.script(net) if how == "script" else torch.jit.trace(net, randn(2, 3, 5, 5))
    buffer = io.BytesIO()
    torch.jit.save(compiled, buffer)

    assert embedded.publish(model, buffer.getvalue())["format"] == "torchscript"
    assert_same(embedded.weights(model), net.state_dict())
    assert embedded.original(model) == buffer.getvalue()


def test_a_lightning_checkpoint(server, model):
    net = Net()
    optimizer = stepped_adam(net)
    best = {"best_model_score": torch.tensor(0.25), "best_k_models": {"/runs/a.ckpt": torch.tensor(0.25)}}
    checkpoint = {
        "epoch": 4,
        "global_step": 2500,
        "pytorch-lightning_version": "2.4.0",
        "state_dict": prefixed("model.", net.state_dict()),
        "loops": {"fit_loop": {"state_dict": {}, "epoch_loop.batch_progress": {"total": {"ready": 2500}}}},
        "callbacks": {"ModelCheckpoint{'monitor': 'val_loss'}": best, Config: {"wait": torch.tensor(3)}},
        "optimizer_states": [optimizer.state_dict()],
        "lr_schedulers": [torch.optim.lr_scheduler.MultiStepLR(optimizer, [3, 6]).state_dict()],
        "hparams_name": "kwargs",
        "hyper_parameters": AttributeDict(lr=0.001, layers=[2, 2], stage=Stage.FIT, cfg=Config(), act=nn.ReLU),
    }
    version = server.publish(model, checkpoint, strip="model")

    assert (version["step"], version["weights"]["key"]) == (2500, "state_dict")
    assert [warning["code"] for warning in version["warnings"]] == ["unsafe_pickle"]
    assert_same(server.weights(model), state())
    values = version["provenance"]["values"]
    assert (values["hyper_parameters"]["lr"], values["hyper_parameters"]["layers"]) == (0.001, [2, 2])
    assert "2.4.0" in version["provenance"]["framework"]


def test_plain_data_is_shown_and_is_safe_to_load(server, model):
    plain = {"arch": "r\u00e9snet\0", "lr": 0.1, "amp": True, "resume": None, "cfg": {"depths": [2, 2], "n": 2**40}}
    odd = {"best": float("inf"), "size": (3, 4), "acc": torch.tensor(0.5), "device": torch.device("cuda:1")}
    checkpoint = plain | odd | {"model": state(), "ema": state(1), "optimizer": stepped_adam(Net()).state_dict()}
    provenance = server.publish(model, checkpoint)["provenance"]

    assert provenance == server.version(model)["provenance"]
    assert {key: provenance["values"][key] for key in plain} == plain
    assert [provenance["values"][key] for key in odd] == ["Infinity", [3, 4], 0.5, "cuda:1"]
    assert (provenance["globals"], provenance["unsafe_to_load"], provenance["devices"]) == ([], False, ["cpu"])
    groups = {group["key"]: (group["tensors"], group["parameters"]) for group in provenance["groups"]}
    assert groups == {"ema": (9, 139), "optimizer": (18, 266)}


def test_the_objects_that_real_files_hold_do_not_hide_the_weights(embedded, model):
    loop = {"name": "loop"}
    loop["self"] = loop
    optimizer = stepped_adam(Net()).state_dict()
    optimizer["state"] = {140_000_000_000_000 + key: value for key, value in optimizer["state"].items()}
    checkpoint = {
        "args": argparse.Namespace(lr=0.1, out=pathlib.PurePosixPath("/runs/1")),
        "best": np.float64(0.75),
        "epoch": np.int64(7),
        "labels": np.array(["cat", "dog"]),
        "ragged": np.array([[1], None], dtype=object),
        "seen": {1, 2},
        "history": collections.defaultdict(list, loss=[0.5]),
        "window": collections.deque([1, 2], maxlen=5),
        "by_class": {Config: 1, (1, 2): 3, None: 4},
        "shape": torch.Size([2, 3]),
        "dtype": torch.float16,
        "cycles": [loop, Config()],
        "optimizer": optimizer,
        "model": state(),
    }
    version = embedded.publish(model, checkpoint)
    assert_same(embedded.weights(model), state())
    values = version["provenance"]["values"]
    assert (version["step"], values["best"], values["args"]["lr"], values["history"]) == (7, 0.75, 0.1, {"loss": [0.5]})


def test_large_values_are_shown_within_bounds(embedded, model):
    checkpoint = {"log": "x" * 2_000_000, "losses": [0.5] * 200_000, "lr": 0.1, "model": state()}
    values = embedded.publish(model, checkpoint)["provenance"]["values"]
    assert len(json.dumps(values)) < 200_000
    assert values["lr"] == 0.1


@pytest.mark.parametrize("new_format", [True, False], ids=["zip", "legacy"])
def test_a_pickle_that_calls_code_runs_nothing_and_is_flagged(embedded, model, tmp_path, new_format):
    marker = tmp_path / "ran"
    calls = [Call(os.mkdir, str(marker)), Call(eval, f"open({str(marker)!r}, 'w')")]
    body = saved({"model": state(), "extra": calls}, _use_new_zipfile_serialization=new_format)
    version = embedded.publish(model, body)

    assert sorted(version["provenance"]["globals"]) == ["builtins.eval", "posix.mkdir"]
    assert version["provenance"]["unsafe_to_load"] is True
    assert_same(loaded(ok(embedded.download(model, format="pt")).content), state())
    assert embedded.original(model) == body
    assert not marker.exists()


@pytest.mark.parametrize("index", range(1, 5), ids=["protocol", "system", "object", "storage keys"])
def test_a_discarded_call_is_flagged_in_any_pickle_of_a_legacy_file(embedded, model, index):
    body = saved(state(), _use_new_zipfile_serialization=False)
    stream = io.BytesIO(body)
    for _ in range(index):
        list(pickletools.genops(stream))
    start = stream.tell() + 2
    hidden = body[:start] + b"cos\ngetpid\n)R0" + body[start:]
    assert_same(torch.load(io.BytesIO(hidden), weights_only=False), state())
    provenance = embedded.publish(model, hidden)["provenance"]
    assert (provenance["globals"], provenance["unsafe_to_load"]) == (["os.getpid"], True)


class LossScaler:
    def __init__(self):
        self.cur_scale = 512.0


def test_apex_amp_state_and_master_parameters(server, model):
    masters = [parameter.detach() for parameter in Net(seed=1).parameters()]
    amp = collections.OrderedDict(loss_scaler0={"loss_scale": 32768.0, "unskipped": 17})
    checkpoint = {"model": state(), "optimizer": stepped_adam(Net()).state_dict(), "amp": amp, "master params": masters}
    version = server.publish(model, checkpoint, dtype="fp16")

    assert list(version["provenance"]["loss_scalers"].values()) == [{"loss_scale": 32768.0, "unskipped": 17}]
    assert "master params" in [group["key"] for group in version["provenance"]["groups"]]
    assert version["warnings"] == []
    assert_same(server.weights(model), cast(state(), torch.float16))
    assert_same(server.weights(model, key="master params"), {str(i): t for i, t in enumerate(masters)})


def test_master_parameters_are_not_narrowed_even_when_published_as_the_weights(embedded, model):
    embedded.publish(model, {"model": state(), "master params": [randn(3)]}, key="master params", dtype="fp16")
    assert_same(embedded.weights(model), {"0": randn(3)})


@pytest.mark.parametrize(
    ("masters_key", "scaler"),
    [("fp32_from_fp16", {"loss_scaler": LossScaler()}), ("fp32_groups", {"cur_scale": 512.0, "cur_iter": 9})],
    ids=["fp16_utils", "contrib"],
)
def test_an_apex_fp16_optimizer(embedded, model, masters_key, scaler):
    optimizer = scaler | {
        "dynamic_loss_scale": True,
        "optimizer_state_dict": stepped_adam(Net()).state_dict(),
        masters_key: [[randn(3), randn(4)]],
    }
    half = cast(state(), torch.float16)
    version = embedded.publish(model, {"model": half, "optimizer": optimizer})

    assert "512" in json.dumps(version["provenance"]["loss_scalers"])
    assert f"optimizer.{masters_key}" in [group["key"] for group in version["provenance"]["groups"]]
    assert_same(embedded.weights(model), half)
    assert_same(embedded.weights(model, key=f"optimizer.{masters_key}"), {"0.0": randn(3), "0.1": randn(4)})
