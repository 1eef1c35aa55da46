"""Casts at publish and on download, against PyTorch's `.to()` bit for bit."""

import pytest
import torch
from support.checkpoints import assert_same, cast, loaded, randn, state
from support.client import ok, problem, warned
from torch import nn

TARGETS = {"fp16": torch.float16, "bf16": torch.bfloat16, "fp32": torch.float32}
INF = float("inf")


@pytest.fixture(params=["at publish", "on download"])
def casting(request, embedded, model):
    """Casts some weights one way or the other, and returns the result."""

    def at_publish(checkpoint, **query):
        embedded.publish(model, checkpoint, **query)
        return embedded.weights(model)

    def on_download(checkpoint, **query):
        embedded.publish(model, checkpoint)
        return embedded.weights(model, **query)

    return at_publish if request.param == "at publish" else on_download


def awkward_values():
    """Every 16-bit value, every rounding boundary between them with its neighbours, and random bits."""
    every = torch.arange(-(2**15), 2**15).to(torch.int16)
    halves = {"f16": every.view(torch.float16), "bf16": every.clone().view(torch.bfloat16)}
    ladders = [values[2**15 :].double() for values in halves.values()]
    ties = torch.cat([(ladder[1:] + ladder[:-1]) / 2 for ladder in ladders] + [torch.tensor([65520.0, -65520.0])])
    generator = torch.Generator().manual_seed(0)
    noise = torch.randint(0, 256, (400_008,), dtype=torch.uint8, generator=generator)

    def around(values):
        return [values, -values, values.nextafter(values * 2), values.nextafter(values * 0)]

    return halves | {
        "f32": torch.cat([*around(ties.float()), noise.view(torch.float32)]),
        "f64": torch.cat([*around(ties), noise.view(torch.float64)]),
    }


@pytest.mark.parametrize("target", TARGETS)
def test_every_source_dtype_rounds_as_pytorch_does(casting, target):
    source = awkward_values()
    result, expected = casting(source, dtype=target, overflow="inf"), cast(source, TARGETS[target])
    for name, want in expected.items():
        assert torch.equal(result[name].isnan(), want.isnan())
        if source[name].dtype != want.dtype:
            nans = result[name][want.isnan()]
            assert_same({"nan": nans}, {"nan": torch.full_like(nans, float("nan"))})
        assert_same({name: result[name][~want.isnan()]}, {name: want[~want.isnan()]})


def test_tensors_of_any_length_are_cast_whole(casting):
    weights = {f"n{n}": randn(n, seed=n) for n in [*range(35), 2**18 - 1, 2**18, 2**19 + 1]}
    assert_same(casting(weights, dtype="fp16"), cast(weights, torch.float16))


def test_only_the_four_float_types_are_cast(casting):
    untouched = {
        "num_batches_tracked": torch.tensor(100_000),
        "mask": torch.tensor([True, False]),
        "causal": torch.ones(2, 2, dtype=torch.uint8),
        "position_ids": torch.arange(70_000).expand(1, -1),
        "freqs": randn(4, dtype=torch.complex64),
        "fp8": randn(4).to(torch.float8_e4m3fn),
    }
    assert_same(casting(untouched | {"w": randn(4)}, dtype="fp16"), untouched | {"w": randn(4).half()})


@pytest.mark.parametrize(
    ("spelling", "dtype"),
    [(name, torch.float16) for name in ("float16", "half", "F16")]
    + [(name, torch.bfloat16) for name in ("bfloat16", "BF16")]
    + [(name, torch.float32) for name in ("float32", "F32")],
)
def test_dtypes_go_by_their_usual_names(embedded, model, spelling, dtype):
    weights = {"w": randn(4, dtype=torch.float64)}
    embedded.publish(model, weights)
    assert_same(embedded.weights(model, dtype=spelling), cast(weights, dtype))


def test_mixed16_leaves_normalization_layers_in_fp32(casting):
    net = nn.ModuleDict(
        {
            "downsample": nn.Sequential(nn.Conv2d(2, 2, 1), nn.BatchNorm2d(2)),
            "layer": nn.TransformerEncoderLayer(4, 2, 8),
            "ln_f": nn.LayerNorm(4),
            "input_layernorm": nn.RMSNorm(4),
            "normal_head": nn.Linear(4, 3),
        }
    )
    source = {name: tensor.clone() for name, tensor in net.state_dict().items()}
    for module in net.modules():
        if not isinstance(module, nn.BatchNorm2d | nn.LayerNorm | nn.RMSNorm):
            for parameter in module.parameters(recurse=False):
                parameter.data = parameter.data.half()
    assert_same(casting(source, dtype="mixed16"), net.state_dict())


def test_mixed16_finds_a_layer_norm_that_has_only_a_number_for_a_name(embedded, model):
    weights = nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4)).state_dict()
    assert embedded.publish(model, weights, dtype="mixed16")["weights"]["dtypes"] == {"F16": 2, "F32": 2}


def test_keep_exempts_tensors_and_whatever_is_tied_to_them(casting):
    shared = randn(4, 2)
    kept = {"embed.weight": shared, "head.weight": shared, "a.bias": randn(2), "b.bias": randn(3)}
    result = casting(kept | {"a.weight": randn(5)}, dtype="fp16", keep=["head.*", "*.bias"])
    assert_same(result, kept | {"a.weight": randn(5).half()})


def test_a_keep_that_matches_nothing_is_refused(embedded, model):
    problem(embedded.upload(model, state(), dtype="fp16", keep=["fc.*", "haed.*"]), 422, "haed.*")


def test_another_dtype_is_cast_from_the_source_never_from_the_cast(server, model):
    weights = {"w": randn(400_000)}
    server.publish(model, weights, dtype="fp16")
    assert_same(server.weights(model), cast(weights, torch.float16))
    assert_same(server.weights(model, dtype="bf16"), cast(weights, torch.bfloat16))
    assert_same(server.weights(model, dtype="fp32"), weights)
    assert_same(server.weights(model, dtype="source"), weights)


def test_ties_survive_a_stored_cast(server, model):
    shared = randn(8, 4)
    server.publish(model, {"embed": shared, "head": shared.detach()}, dtype="bf16")
    weights = loaded(ok(server.download(model, format="pt")).content)
    assert_same(weights, cast({"embed": shared, "head": shared}, torch.bfloat16))
    assert weights["embed"].data_ptr() == weights["head"].data_ptr()


def overflowing():
    weights = state()
    weights["bn.running_var"] = torch.tensor([1.5, 70000.0, INF, 2.0])
    weights["fc.bias"] = torch.tensor([-1e9, 0.1])
    return weights


def test_an_overflow_is_refused_by_tensor_name_and_the_alias_stays_put(server, model):
    server.publish(model, overflowing(), alias="prod")
    for response in (
        server.upload(model, overflowing(), dtype="fp16", alias="prod"),
        server.download(model, dtype="fp16"),
    ):
        refusal = problem(response, 422, "bn.running_var", "fc.bias", "overflow")
        assert "conv.weight" not in refusal["detail"]
    assert server.version(model, "prod")["version"] == server.version(model)["version"] == 1


@pytest.mark.parametrize(
    ("overflow", "variance", "bias"),
    [
        ("keep", torch.tensor([1.5, 70000.0, INF, 2.0]), torch.tensor([-1e9, 0.1])),
        ("clamp", torch.tensor([1.5, 65504.0, INF, 2.0]).half(), torch.tensor([-65504.0, 0.1]).half()),
        ("inf", torch.tensor([1.5, INF, INF, 2.0]).half(), torch.tensor([-INF, 0.1]).half()),
    ],
)
def test_overflow_turns_the_refusal_into_a_warning(embedded, model, overflow, variance, bias):
    expected = cast(overflowing(), torch.float16) | {"bn.running_var": variance, "fc.bias": bias}
    embedded.publish(model, overflowing())
    assert_same(embedded.weights(model, dtype="fp16", overflow=overflow), expected)
    warnings = warned(embedded.publish(model, overflowing(), dtype="fp16", overflow=overflow))
    assert "bn.running_var" in warnings and "fc.bias" in warnings
    assert_same(embedded.weights(model), expected)


@pytest.mark.parametrize(
    ("value", "source", "target"),
    [
        (65519.996, torch.float32, "fp16"),
        (65520.0, torch.float32, "fp16"),
        (65519.9999, torch.float64, "fp16"),
        (65536.0, torch.bfloat16, "fp16"),
        (3.39e38, torch.float32, "bf16"),
        (3.4e38, torch.float32, "bf16"),
        (3.4e38, torch.float64, "fp32"),
        (1e39, torch.float64, "fp32"),
    ],
)
def test_the_refusal_starts_exactly_where_pytorch_gives_infinity(embedded, model, value, source, target):
    weights = {"w": torch.tensor([0.0, -value], dtype=source)}
    embedded.publish(model, weights)
    overflows = weights["w"].to(TARGETS[target]).isinf().any()
    ok(embedded.download(model, dtype=target), 422 if overflows else 200)


def test_a_value_that_is_already_infinite_is_no_overflow(casting):
    weights = {"mask": torch.tensor([0.0, -INF, INF])}
    assert_same(casting(weights, dtype="fp16"), cast(weights, torch.float16))


def test_an_overflow_outside_what_is_cast_refuses_nothing(embedded, model):
    storage = torch.tensor([1e9, 1.0, 1e9, 2.0])
    embedded.publish(model, {"model": {"odd": storage[1::2]}, "ema": {"all": storage}}, dtype="fp16")
    assert_same(embedded.weights(model), {"odd": torch.tensor([1.0, 2.0]).half()})

    embedded.publish(model, overflowing())
    assert len(embedded.weights(model, dtype="fp16", include="conv.*")) == 2
    assert len(embedded.weights(model, dtype="mixed16", keep="fc.bias")) == 9
