"""Every kind of tensor that PyTorch saves: views, dtypes, devices, and those that are not plain arrays."""

import io
import warnings

import numpy as np
import pytest
import torch
import torch.distributed as dist
from support.checkpoints import assert_same, cast, loaded, randn, saved, state
from support.client import ok, problem
from support.crafted import Call
from torch import nn

CONTAINERS = {"zip": {}, "legacy": {"_use_new_zipfile_serialization": False}}


def views():
    grid, lstm = randn(6, 8), nn.LSTM(3, 4).state_dict()
    flat = torch.cat([tensor.flatten() for tensor in lstm.values()])
    pieces = flat.split([tensor.numel() for tensor in lstm.values()])
    return {
        "whole": grid,
        "offset": grid[2:5],
        "transposed": grid.t(),
        "stepped": grid[1::2, ::3],
        "diagonal": grid.diagonal(),
        "element": grid[3, 3],
        "empty at the end": grid[6:],
        "overlapping": grid.flatten().unfold(0, 5, 2),
        "zero strides": grid[:, 1:2].expand(3, 6, 5),
        "channels last": randn(2, 3, 4, 5).to(memory_format=torch.channels_last),
        "permuted, several chunks": randn(70, 90, 101).permute(2, 0, 1),
    } | {name: piece.view_as(tensor) for (name, tensor), piece in zip(lstm.items(), pieces, strict=True)}


@pytest.mark.parametrize("container", CONTAINERS)
def test_views_are_gathered_by_stride(embedded, model, container):
    weights = views()
    body = saved(weights, **CONTAINERS[container])
    assert embedded.publish(model, body)["normalization"]["ties"] == []
    assert_same(embedded.weights(model), weights)
    assert_same(embedded.weights(model, dtype="fp16"), cast(weights, torch.float16))
    assert embedded.original(model) == body


def test_a_tie_needs_equal_storage_offset_shape_and_strides(embedded, model):
    square = randn(3, 3)
    weights = {
        "a": square,
        "same": square.detach(),
        "other storage": square.clone(),
        "other strides": square.t(),
        "other shape": square.view(9),
        "top": square[:2],
        "other offset": square[1:],
    }
    assert embedded.publish(model, weights)["normalization"]["ties"] == [["a", "same"]]
    assert_same(loaded(ok(embedded.download(model, format="pt")).content), weights)


@pytest.mark.parametrize(
    ("offset", "shape", "strides"),
    [(0, (5,), (1,)), (1, (4,), (1,)), (0, (2, 2), (3, 1)), (0, (3,), (2**63 - 1,)), (2**62, (1,), (1,))],
)
def test_a_view_outside_its_storage_is_refused(embedded, model, offset, shape, strides):
    view = Call(torch._utils._rebuild_tensor_v2, randn(4)._typed_storage(), offset, shape, strides, False, None)
    problem(embedded.upload(model, {"stray": view}), 422, "storage", "data/0")


def test_conj_and_neg_bits_are_applied(embedded, model):
    numbers = randn(3, 4, dtype=torch.complex64)
    weights = {"plain": numbers, "conj": numbers.conj(), "both": numbers.conj()._neg_view()}
    weights["neg"] = randn(5, dtype=torch.complex64).conj().imag
    assert weights["conj"].is_conj() and weights["neg"].is_neg()
    assert embedded.publish(model, weights)["normalization"]["ties"] == []
    assert_same(embedded.weights(model), weights)
    assert_same(embedded.weights(model, dtype="fp16"), cast(weights, torch.float16))


@pytest.mark.parametrize("container", CONTAINERS)
@pytest.mark.parametrize("device", ["cuda:3", "npu:0", "mps:0"])
def test_storages_saved_on_an_accelerator_are_read(embedded, model, monkeypatch, device, container):
    monkeypatch.setattr(torch.serialization, "location_tag", lambda storage: device)
    version = embedded.publish(model, saved(state(), **CONTAINERS[container]))
    assert version["provenance"]["devices"] == [device]
    assert_same(loaded(ok(embedded.download(model, format="pt")).content), state())


def test_xla_tensors_which_have_no_storage_are_read(embedded, model):
    a, b = randn(2, 3), randn(4).bfloat16()
    checkpoint = {
        "old": Call(torch._utils._rebuild_device_tensor_from_numpy, a.numpy(), a.dtype, "xla:0", False),
        "widened": Call(torch._utils._rebuild_device_tensor_from_numpy, b.float().numpy(), b.dtype, "xla:0", False),
        "new": Call(torch._utils._rebuild_device_tensor_from_cpu_tensor, b, b.dtype, "xla:0", False),
    }
    assert embedded.publish(model, checkpoint)["provenance"]["devices"].count("xla:0") == 1
    served = embedded.weights(model)
    assert torch.equal(served.pop("widened").float(), b.float())
    assert_same(served, {"old": a, "new": b})


EVERYWHERE = "bool uint8 int8 int16 int32 int64 uint16 uint32 uint64 float16 float32 float64 complex64"
NOT_IN_NUMPY = "bfloat16 float8_e4m3fn float8_e5m2"
CARRIED = {
    "pt": f"{EVERYWHERE} {NOT_IN_NUMPY} complex128 complex32 float8_e8m0fnu float8_e4m3fnuz float4_e2m1fn_x2".split(),
    "safetensors": f"{EVERYWHERE} {NOT_IN_NUMPY}".split(),
    "npz": f"{EVERYWHERE} complex128".split(),
}


def random_bits(dtype):
    generator = torch.Generator().manual_seed(0)
    top = 2 if dtype == "bool" else 256
    return torch.randint(0, top, (3, 32), dtype=torch.uint8, generator=generator).view(getattr(torch, dtype))


@pytest.mark.parametrize("format", CARRIED)
def test_every_dtype_and_degenerate_shape_is_carried_bit_for_bit(embedded, model, format):
    weights = {dtype: random_bits(dtype) for dtype in CARRIED[format]}
    weights |= {"rank 0": torch.tensor(1.5), "no elements": randn(2, 0, 3), "rank 9": randn(*[1] * 8, 2)}
    embedded.publish(model, weights)
    body = ok(embedded.download(model, format=format)).content
    if format == "npz":
        assert_same({name: torch.from_numpy(array) for name, array in np.load(io.BytesIO(body)).items()}, weights)
    else:
        assert_same(loaded(body) if format == "pt" else embedded.weights(model), weights)


@pytest.mark.parametrize(
    ("format", "dtype"), [("safetensors", "complex128"), ("safetensors", "complex32"), ("npz", "float8_e5m2")]
)
def test_a_format_that_cannot_hold_a_dtype_refuses_by_name(embedded, model, format, dtype):
    embedded.publish(model, {"fine": randn(2), "exotic": random_bits(dtype)})
    problem(embedded.download(model, format=format), 422, "exotic", "exclude")
    ok(embedded.download(model, format=format, exclude="exotic"))


class Tagged(torch.Tensor):
    pass


def test_parameters_and_tensors_with_attributes_are_plain_tensors(embedded, model):
    noted, noted_parameter = randn(2), nn.Parameter(randn(3))
    noted.note = noted_parameter.note = "kept by pickle"
    weights = {
        "parameter": nn.Parameter(randn(4)),
        "grad": randn(5).requires_grad_(),
        "noted": noted,
        "noted parameter": noted_parameter,
        "subclass": randn(6).as_subclass(Tagged),
    }
    embedded.publish(model, weights)
    assert_same(embedded.weights(model), weights)


with warnings.catch_warnings(action="ignore"):
    NOT_ARRAYS = {
        "per-tensor": ("quantized", torch.quantize_per_tensor(randn(3, 4), 0.1, 3, torch.qint8)),
        "per-channel": (
            "quantized",
            torch.quantize_per_channel(randn(2, 4), torch.tensor([0.1, 0.2]), torch.tensor([0, 1]), 0, torch.quint8),
        ),
        "coo": ("sparse", torch.eye(3).to_sparse()),
        "csr": ("sparse", torch.eye(3).to_sparse_csr()),
        "nested": ("nested", torch.nested.nested_tensor([randn(2), randn(3)])),
    }


def assert_listed_but_never_served(server, model, body, name, kind, rest):
    assert set(server.tensors(model)) == {name, *rest}
    for format in ("safetensors", "pt", "npz"):
        problem(server.download(model, format=format), 422, name, kind, "exclude", "format=original")
    assert_same(server.weights(model, exclude=name), rest)
    assert server.original(model) == body


@pytest.mark.parametrize(("kind", "tensor"), NOT_ARRAYS.values(), ids=NOT_ARRAYS)
def test_quantized_and_sparse_tensors_are_listed_and_never_served_as_integers(embedded, model, kind, tensor):
    body = saved({"module.special": tensor, "module.bias": randn(3)})
    embedded.publish(model, body)
    assert_listed_but_never_served(embedded, model, body, "special", kind, {"bias": randn(3)})


@pytest.mark.filterwarnings("ignore")
def test_a_dynamically_quantized_model_is_not_mistaken_for_its_biases(embedded, model):
    net = torch.ao.quantization.quantize_dynamic(nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4)))
    body = saved(net.state_dict())
    embedded.publish(model, body)
    assert {"0.scale", "1.weight", "1.bias"} <= set(embedded.tensors(model))
    problem(embedded.download(model), 422, "0._packed_params", "quantized")
    assert embedded.original(model) == body


@pytest.mark.parametrize(
    "extra",
    [b"\x00\xff raw", saved({"inner": randn(2)}), io.BytesIO(saved({"inner": randn(2)})), {"calls": 3}],
    ids=["bytes", "another pickle", "BytesIO", "dict"],
)
def test_extra_state_is_listed_and_never_decoded(embedded, model, extra):
    class Stateful(nn.Linear):
        def get_extra_state(self):
            return extra

    weights = nn.Sequential(Stateful(2, 2)).state_dict()
    body = saved(weights)
    embedded.publish(model, body)
    del weights["0._extra_state"]
    assert_listed_but_never_served(embedded, model, body, "0._extra_state", "extra state", weights)


@pytest.fixture
def rank_0_of_2():
    """A process group whose other rank is imagined, so it opens no socket."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
    yield
    dist.destroy_process_group()


def dtensor():
    from torch.distributed.tensor import DTensor, Shard, init_device_mesh

    return {"fc.weight": DTensor.from_local(randn(2, 4), init_device_mesh("cpu", (2,)), [Shard(0)])}


def sharded_tensor():
    from torch.distributed._shard import sharded_tensor, sharding_spec

    spec = sharding_spec.ChunkShardingSpec(dim=0, placements=["rank:0/cpu", "rank:1/cpu"])
    return {"fc.weight": sharded_tensor.ones(spec, 4, 4)}


def flat_parameter():
    return {"fc._fsdp_wrapped_module._flat_param": nn.Parameter(randn(10))}


def meta_tensor():
    return {"fc.weight": torch.empty(4, 4, device="meta")}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("part", [dtensor, sharded_tensor, flat_parameter, meta_tensor])
def test_weights_without_all_their_values_are_refused_with_the_remedy(embedded, model, rank_0_of_2, part):
    checkpoint = {"model": {"norm.weight": randn(4)} | part()}
    problem(embedded.upload(model, checkpoint), 422, "fc.", "full state dict", code="incomplete_weights")
