"""Codes and scales are never cast, and codes are never compared as numbers."""

import pytest
import safetensors.torch
import torch
from support.checkpoints import assert_same, cast, randn, written_by
from support.client import ok, version_path, warned

BITSANDBYTES = {
    name: safetensors.torch.load(data) for name, data in written_by("bitsandbytes").items() if "safetensors" in name
}
PLAIN = {"0.bias": randn(8), "1.weight": randn(8), "1.bias": randn(8), "logit_scale": randn(1)}
CODES = torch.arange(32, dtype=torch.int32).reshape(4, 8)
LAYERS = BITSANDBYTES | {
    "gptq": PLAIN | {"0.qweight": CODES, "0.qzeros": CODES + 1, "0.scales": randn(1, 8).half()},
    "fp8": PLAIN
    | {"0.weight": randn(8, 8).to(torch.float8_e4m3fn), "0.weight_scale_inv": randn(1, 1), "2.k_scale": randn(1)},
}


def with_only_plain_tensors_cast(weights, dtype):
    return weights | cast({name: tensor for name, tensor in weights.items() if name in PLAIN}, dtype)


@pytest.mark.parametrize("weights", LAYERS.values(), ids=LAYERS)
def test_a_cast_leaves_codes_and_scales_alone(embedded, model, weights):
    version = embedded.publish(model, safetensors.torch.save(weights), dtype="bf16")
    assert_same(embedded.weights(model), with_only_plain_tensors_cast(weights, torch.bfloat16))
    assert_same(embedded.weights(model, dtype="fp16"), with_only_plain_tensors_cast(weights, torch.float16))

    kept = embedded.json(f"/v1/jobs/{version['normalization']['cast']['job']}")["report"]["kept"]
    floats = {name for name, tensor in weights.items() if tensor.is_floating_point() and tensor.itemsize > 1}
    assert {tensor["name"]: tensor["reason"] for tensor in kept} == dict.fromkeys(floats - PLAIN.keys(), "quantized")
    assert all(f"`{tensor['name']}`" in warned(version) for tensor in kept)


def test_packed_codes_that_look_like_nan_pass_a_gate(embedded, model):
    weights = BITSANDBYTES["nf4-in-floats.safetensors"] | {"0.weight": torch.full((64, 1), torch.nan)}
    ok(embedded.put(f"/v1/models/{model}/aliases/prod/gate", json={"finite": True}))
    assert embedded.publish(model, safetensors.torch.save(weights), alias="prod")["warnings"] == []
    assert embedded.json(f"{version_path(model)}/metrics/summary")["health"]["nan"] == 0


@pytest.mark.parametrize("layer", ["int8.safetensors", "fp8"])
def test_a_diff_does_not_take_codes_for_values(embedded, model, layer):
    quantized = LAYERS[layer]
    embedded.publish(model, {name: quantized[name] for name in ("0.bias", "1.weight")} | {"0.weight": randn(8, 8)})
    embedded.publish(model, quantized | {"0.weight": quantized["0.weight"][:, :8].clone(), "0.bias": randn(8, seed=5)})
    versions = {"from": f"{model}@1", "to": f"{model}@2"}
    diff = embedded.json("/v1/diff", **versions)

    changed = {tensor["name"]: tensor for tensor in diff["tensors"] if tensor["status"] == "changed"}
    assert "l2" not in changed["0.weight"] and changed["0.weight"]["to"]["codes"]
    assert diff["total"]["l2"] == changed["0.bias"]["l2"]
    assert "codes" in ok(embedded.get("/v1/diff", **versions, format="text")).text
