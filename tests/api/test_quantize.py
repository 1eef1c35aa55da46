"""Quantized versions, with transformers and compressed-tensors as the oracles."""

import json

import pytest
import safetensors.torch
import torch
from support.checkpoints import assert_same, randn, saved
from support.client import ok, problem, version_path, warning_codes
from support.models import TOKENS, ask, derive, fetched, files_of, load, report_of, tiny, with_fields

SCHEMES = {"fp8": {}, "int8": {}, "int4": {"group_size": 16}}
LARGEST_ERRORS = {"fp8": 0.03, "int8": 0.008, "int4": 0.085}
ENCODERS = ["bert", "distilbert", "roberta"]
DECODERS = [
    "cohere",
    "gemma",
    "gemma2",
    "gemma3_text",
    "gpt_neox",
    "granite",
    "llama",
    "mistral",
    "olmo",
    "olmo2",
    "opt",
    "phi",
    "phi3",
    "qwen2",
    "qwen3",
    "smollm3",
    "starcoder2",
]


def request(source, scheme="int4", **fields):
    return {"op": "quantize", "from": [source], "scheme": scheme} | SCHEMES[scheme] | fields


def dequantized(network):
    """The weights that a loaded model computes with."""
    with torch.no_grad():
        network(TOKENS)
    return {name: tensor for name, tensor in network.state_dict().items() if "weight_" not in name}


def relative_error(pairs):
    before, after = (torch.cat([tensor.double().flatten() for tensor in side]) for side in zip(*pairs, strict=True))
    return ((after - before).norm() / before.norm()).item()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("scheme", SCHEMES)
def test_transformers_loads_it_and_finds_the_loss_that_the_report_and_the_diff_give(
    embedded, model, tmp_path, scheme, dtype
):
    network = tiny(tie_word_embeddings=True).to(dtype)
    source = network.state_dict()
    embedded.publish_files(model, files_of(network))
    version = derive(embedded, f"{model}-q", request(model, scheme))
    loaded = dequantized(load(fetched(embedded, f"{model}-q", tmp_path)))

    report = report_of(embedded, version)
    linear = [name for name in source if "_proj" in name]
    assert sorted(row["name"] for row in report["tensors"]) == sorted(linear)
    assert report["kept"] == [{"name": "model.embed_tokens.weight", "reason": "not_linear"}]
    assert_same(*({name: side[name] for name in source if name not in linear} for side in (loaded, source)))
    error = relative_error([(source[name], loaded[name]) for name in linear])
    assert report["total"]["relative_l2"] == pytest.approx(error, rel=1e-9) and error < LARGEST_ERRORS[scheme]

    diff = embedded.json("/v1/diff", **{"from": model, "to": f"{model}-q"})
    assert (diff["summary"]["changed"], diff["summary"]["added"], diff["summary"]["removed"]) == (len(linear), 0, 0)
    for row in diff["tensors"]:
        assert row["relative_l2"] == pytest.approx(relative_error([(source[row["name"]], loaded[row["name"]])]))
        assert row["to"]["dequantized"] == scheme


@pytest.mark.parametrize("architecture", ENCODERS + DECODERS)
def test_each_known_architecture_loads_with_every_weight_near_its_source(embedded, model, tmp_path, architecture):
    auto_class = "AutoModelForMaskedLM" if architecture in ENCODERS else "AutoModelForCausalLM"
    network = tiny(architecture, auto_class)
    embedded.publish_files(model, files_of(network))
    # A layer that is kept shows that the loader knows its modules by their stored names.
    version = derive(embedded, model, request(model, "int8", keep=["*.0.*"]))
    assert len(report_of(embedded, version)["tensors"]) >= 4
    loaded = dequantized(load(fetched(embedded, model, tmp_path), auto_class))
    torch.testing.assert_close(loaded, network.state_dict(), atol=1e-3, rtol=0)


def test_the_architectures_that_are_named_are_those_that_are_tested(embedded, model):
    embedded.publish_files(model, with_fields(files_of(tiny()), "config.json", model_type="novel"))
    detail = problem(ask(embedded, model, request(model)), 422, "`novel`", "include", code="unknown_architecture")
    assert detail["detail"].rpartition(" are ")[2].split(", ") == sorted(ENCODERS + DECODERS)


def test_kept_layers_and_heads_load_under_any_class(embedded, model, tmp_path):
    network = tiny(auto_class="AutoModel")
    embedded.publish_files(model, files_of(network))
    version = derive(embedded, model, request(model, include=["layers.0.*"], keep=["*.down_proj.weight"]))
    reasons = {row["name"]: row["reason"] for row in report_of(embedded, version)["kept"]}
    assert (reasons["layers.0.mlp.down_proj.weight"], reasons["layers.1.mlp.up_proj.weight"]) == (
        "keep",
        "not_included",
    )

    wrapped = load(fetched(embedded, model, tmp_path), "AutoModelForSequenceClassification", may_lack=["score.weight"])
    loaded = dequantized(wrapped)
    changed = {name for name, tensor in network.state_dict().items() if not loaded[f"model.{name}"].equal(tensor)}
    assert changed == {name for name in network.state_dict() if "_proj" in name} - reasons.keys() and len(changed) == 6


@pytest.mark.parametrize("scheme", SCHEMES)
def test_rows_that_straddle_chunks_get_the_codes_of_the_packages_own_quantizer(embedded, model, scheme):
    """Given the same scales, that is. The source is strided, and its rows have every magnitude."""
    from compressed_tensors.compressors.pack_quantized.helpers import unpack_from_int32

    weight = (randn(528, 2100) * torch.logspace(-6, 2, 2100)).t()
    weight[7] = 0
    embedded.publish(model, {"fc.weight": weight, "fc.bias": randn(2100)})
    version = derive(embedded, model, request(model, scheme, include=["fc.*"]))
    assert warning_codes(version) == ["unchecked_architecture"]
    made = embedded.weights(model)
    scales = made["fc.weight_scale"].repeat_interleave(528 // made["fc.weight_scale"].shape[1], 1)
    exact = weight * scales.reciprocal()
    if scheme == "fp8":
        assert_same({"": made["fc.weight"]}, {"": exact.clamp(-448, 448).to(torch.float8_e4m3fn)})
    else:
        bits = int(scheme[-1])
        codes = unpack_from_int32(made["fc.weight_packed"], bits, made["fc.weight_shape"])
        assert codes.equal(exact.round().clamp(-(2 ** (bits - 1)), 2 ** (bits - 1) - 1).to(torch.int8))
    diff = embedded.json("/v1/diff", **{"from": f"{model}@1", "to": f"{model}@2"})
    assert diff["tensors"][0]["relative_l2"] == pytest.approx(report_of(embedded, version)["total"]["relative_l2"])


def test_a_searched_scale_loses_less_than_one_from_the_largest_value(embedded, model):
    weight = randn(256, 128)
    embedded.publish(model, {"fc.weight": weight})
    version = derive(embedded, model, {"op": "quantize", "from": [model], "scheme": "int4", "include": ["*"]})
    assert version["derived"]["parameters"]["group_size"] == 128
    scales = weight.abs().amax(1, keepdim=True) / 7.5
    plain = relative_error([(weight, (weight / scales).round().clamp(-8, 7) * scales)])
    assert report_of(embedded, version)["total"]["relative_l2"] < 0.95 * plain


def test_two_quantized_versions_are_compared_by_their_values(embedded, model):
    same, other = randn(8, 32), randn(8, 32, seed=1)
    for last in (other, other * 2):
        embedded.publish(model, {"a.weight": same, "b.weight": last})
        derive(embedded, f"{model}-q", request(model, include=["*"]))
    diff = embedded.json("/v1/diff", **{"from": f"{model}-q@1", "to": f"{model}-q@2"})
    assert [(row["name"], row["relative_l2"]) for row in diff["tensors"]] == [("b.weight", 1.0)]
    assert diff["total"]["relative_l2"] == pytest.approx((other.norm() / torch.cat([same, other]).norm()).item(), 0.02)
    assert "F32 → int4" in ok(embedded.get("/v1/diff", format="text", **{"from": model, "to": f"{model}-q"})).text


def test_a_dtype_casts_the_scales_and_the_rest_and_the_configuration_says_so(embedded, model, tmp_path):
    embedded.publish_files(model, files_of(tiny()))
    version = derive(embedded, model, request(model, "fp8"), dtype="bf16")
    assert sorted(version["weights"]["dtypes"]) == ["BF16", "F8_E4M3"]
    assert embedded.json(f"{version_path(model)}/files/config.json")["dtype"] == "bfloat16"
    assert {tensor.dtype for tensor in dequantized(load(fetched(embedded, model, tmp_path))).values()} == {
        torch.bfloat16
    }


def test_what_could_load_wrong_is_refused_and_leaves_nothing(embedded, model):
    def refused(files, code, *mentions, **fields):
        embedded.publish_files(model, files)
        problem(ask(embedded, f"{model}-q", request(model) | fields), 422, *mentions, code=code)

    llama = files_of(tiny())
    weights = safetensors.torch.load(llama["model.safetensors"])
    first = "model.layers.0.mlp.up_proj.weight"

    def having(tensor):
        return llama | {"model.safetensors": safetensors.torch.save(weights | {first: tensor})}

    refused(llama, "shape_does_not_fit", "`group_size` to 32", first, group_size=64)
    refused(having(randn(64, 30)), "shape_does_not_fit", "multiple of 4", scheme="int8", group_size=None)
    refused(having(weights[first] / 0), "non_finite", first)
    refused(having(weights[first].double()), "unsupported_entry", first, "F64")
    refused(having(torch.full((64, 32), 65000.0).half()), "overflow", first)
    refused(having(weights[first].to(torch.float8_e4m3fn)), "already_quantized", first)
    refused(with_fields(llama, "config.json", quantization_config={"bits": 4}), "already_quantized", "config.json")
    refused(llama | {"config.json": b"{"}, "invalid_config", "config.json")
    refused(with_fields(llama, "config.json", model_type="vit"), "unknown_architecture", first, include=["*attn*"])
    refused(llama, "no_match", "typo", keep=["typo"])
    refused(files_of(tiny("gpt2")), "unknown_architecture", "Conv1D", include=["*"])
    refused(llama, "nothing_to_convert", "embeddings", include=["*embed*", "lm_head.weight"])
    refused({"w.pt": saved(weights)}, "unknown_architecture", "config.json", "include")
    problem(embedded.get(f"/v1/models/{model}-q"), 404)

    derive(embedded, model, request(model, include=["*_proj.weight"]))
    problem(ask(embedded, model, request(model)), 422, code="already_quantized")
    assert json.loads(ok(embedded.get(f"{version_path(model)}/files/config.json")).text).keys() == {
        "quantization_config"
    }


@pytest.mark.parametrize(
    ("fields", "mention"),
    [
        ({"scheme": "int3"}, "int3"),
        ({"group_size": 24}, "multiple of 16"),
        ({"group_size": 0}, "multiple of 16"),
        ({"scheme": "fp8"}, "only with int4"),
        ({"from": []}, "one version"),
        ({"weights": [1]}, "weights"),
        ({"op": "prune"}, "prune"),
        ({"keep": ["["]}, "glob"),
    ],
)
def test_a_request_that_is_wrong_in_itself_is_a_400(embedded, model, fields, mention):
    embedded.publish(model, {"fc.weight": randn(4, 16)})
    problem(ask(embedded, model, request(model, include=["*"]) | fields), 400, mention)
