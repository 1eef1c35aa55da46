"""Merged adapters, with peft's `merge_and_unload` as the oracle."""

import copy

import pytest
import safetensors.torch
import torch
from support.checkpoints import Net, randn, saved
from support.client import ok, problem, version_path, warning_codes
from support.models import (
    TOKENS,
    ask,
    derive,
    fetched,
    files_of,
    load,
    report_of,
    tiny,
    trained,
    with_fields,
    write_files,
)

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning")

ATTENTION = {"target_modules": ["q_proj", "v_proj"]}
TIED = {"tie_word_embeddings": True}
GPT2 = {"architecture": "gpt2"}
PATTERNS = {
    "rank_pattern": {"v_proj": 7, r"^model\.layers\.1\.self_attn\.q_proj": 1},
    "alpha_pattern": {r"layers\.\d\.self_attn\.v_proj": 3, "proj": 100},
}
CASES = {
    "lora": ({}, {"target_modules": "all-linear"}),
    "rslora": ({}, ATTENTION | {"use_rslora": True}),
    "dora": ({}, ATTENTION | {"use_dora": True, "use_rslora": True}),
    "patterns": ({}, ATTENTION | PATTERNS),
    "some layers": ({}, ATTENTION | {"layers_to_transform": [1]}),
    "biases": ({"attention_bias": True}, ATTENTION | {"bias": "all"}),
    "fan_in_fan_out": (GPT2, {"target_modules": ["c_attn", "c_proj"], "fan_in_fan_out": True}),
    "fan_in_fan_out dora": (GPT2, {"target_modules": ["c_attn", "c_proj"], "fan_in_fan_out": True, "use_dora": True}),
    "conv1d beside linear": (GPT2, {"target_modules": ["c_proj", "lm_head"]}),
    "embedding": ({}, {"target_modules": ["embed_tokens", "lm_head"]}),
    "embedding dora": ({}, {"target_modules": ["embed_tokens"], "use_dora": True}),
    "renamed head": ({"architecture": "gpt_neox"}, {"target_modules": ["dense", "lm_head"]}),
    "modules_to_save": ({}, ATTENTION | {"modules_to_save": ["lm_head", "input_layernorm"]}),
    "tied": (TIED, ATTENTION),
    "tied embedding": (TIED, {"target_modules": ["embed_tokens"]}),
    "tied head": (TIED, {"target_modules": ["lm_head"]}),
    "tied, both": (TIED, {"target_modules": ["embed_tokens", "lm_head"]}),
    "tied, head saved": (TIED, ATTENTION | {"modules_to_save": ["lm_head"]}),
    "tied, embedding saved": (TIED, ATTENTION | {"modules_to_save": ["embed_tokens"]}),
    "tied, head saved, embedding adapted": (TIED, {"target_modules": ["embed_tokens"], "modules_to_save": ["lm_head"]}),
    "tied and kept so": (TIED, ATTENTION | {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
}


def merged_by_peft(base, adapter, folder):
    import peft

    return peft.PeftModel.from_pretrained(copy.deepcopy(base), write_files(folder, adapter)).merge_and_unload()


def request(model, **fields):
    return {"op": "merge_lora", "from": [f"{model}-lora"], "base": model} | fields


def merge(server, model, base_files, adapter, **query):
    server.publish_files(model, base_files)
    server.publish_files(f"{model}-lora", adapter)
    return derive(server, f"{model}-merged", request(model), **query)


def assert_equal_models(actual, expected, **tolerances):
    torch.testing.assert_close(actual.state_dict(), expected.state_dict(), **{"atol": 2e-7, "rtol": 1e-6} | tolerances)
    assert actual.config.tie_word_embeddings == expected.config.tie_word_embeddings


@pytest.mark.parametrize("case", CASES)
def test_a_merge_loads_as_the_model_that_peft_makes(embedded, model, tmp_path, case):
    settings, options = CASES[case]
    base = tiny(**settings)
    adapter = trained(base, **options)
    version = merge(embedded, model, files_of(base), adapter)
    actual = load(fetched(embedded, f"{model}-merged", tmp_path))
    assert_equal_models(actual, merged_by_peft(base, adapter, tmp_path / "adapter"))
    assert not torch.allclose(actual(TOKENS).logits, base(TOKENS).logits, atol=1e-3)
    is_tied_layer = case in ("tied embedding", "tied head", "tied, both", "conv1d beside linear")
    assert warning_codes(version) == ["tied_layer_merged"] * is_tied_layer


@pytest.mark.parametrize("form", ["pickle", "two copies", "no start"])
def test_a_tied_base_may_be_saved_in_any_form(embedded, model, tmp_path, form):
    base = tiny("gpt2")
    weights = base.state_dict()
    files = {
        "pickle": {"pytorch_model.bin": saved(weights)},
        "two copies": {"model.safetensors": safetensors.torch.save({k: v.clone() for k, v in weights.items()})},
        "no start": {"model.safetensors": safetensors.torch.save(base.transformer.state_dict())},
    }[form] | {"config.json": files_of(base)["config.json"]}
    adapter = trained(base, target_modules=["wte", "c_attn"])
    merge(embedded, model, files, adapter)
    actual = load(fetched(embedded, f"{model}-merged", tmp_path))
    assert_equal_models(actual, merged_by_peft(base, adapter, tmp_path / "adapter"))


@pytest.mark.parametrize("use_dora", [False, True])
def test_matrices_of_many_chunks_and_convolutions_merge_in_a_plain_module(embedded, model, tmp_path, use_dora):
    base = Net()
    base.fc, base.words = torch.nn.Linear(1100, 701), torch.nn.Embedding(9001, 70)
    adapter = trained(base, target_modules=["conv", "fc", "words"], use_dora=use_dora)
    version = merge(embedded, model, {"net.pt": saved(base.state_dict())}, adapter)
    expected = merged_by_peft(base, adapter, tmp_path).state_dict()
    torch.testing.assert_close(embedded.weights(f"{model}-merged"), dict(expected), atol=2e-6, rtol=1e-5)
    report = report_of(embedded, version)
    assert [row["name"] for row in report["tensors"]] == ["conv.weight", "fc.weight", "words.weight"]
    assert "total" not in report


def test_a_bf16_base_is_rounded_once_or_not_at_all(embedded, model, tmp_path):
    base = tiny().bfloat16()
    adapter = trained(base, **ATTENTION)
    merge(embedded, model, files_of(base), adapter)
    exact = merged_by_peft(copy.deepcopy(base).float(), adapter, tmp_path / "adapter")
    assert_equal_models(
        load(fetched(embedded, f"{model}-merged", tmp_path)), copy.deepcopy(exact).bfloat16(), rtol=2**-7
    )
    derive(embedded, f"{model}-merged", request(model), dtype="fp32")
    assert_equal_models(load(fetched(embedded, f"{model}-merged", tmp_path)), exact)


def test_an_adapter_with_more_tokens_resizes_the_model(embedded, model, tmp_path):
    base = tiny(**TIED)
    files = files_of(base)
    base.resize_token_embeddings(43, mean_resizing=False)
    adapter = trained(base, target_modules=["q_proj", "embed_tokens"])
    assert "vocabulary_resized" in warning_codes(merge(embedded, model, files, adapter))
    actual = load(fetched(embedded, f"{model}-merged", tmp_path))
    assert_equal_models(actual, merged_by_peft(base, adapter, tmp_path / "adapter"))


@pytest.mark.parametrize(("architecture", "target"), [("llama", "q_proj"), ("bert", "query"), ("roberta", "query")])
def test_a_classifiers_head_is_added_to_a_base_without_one(embedded, model, tmp_path, architecture, target):
    base = tiny(architecture, "AutoModelForSequenceClassification", num_labels=3)
    adapter = trained(base, target_modules=[target], task_type="SEQ_CLS", bias="all")
    bare = with_fields(files_of(base.base_model), "config.json", id2label={"0": "a"}, label2id={"a": 0})
    assert warning_codes(merge(embedded, model, bare, adapter)) == ["task_head_added"]
    actual = load(fetched(embedded, f"{model}-merged", tmp_path), "AutoModelForSequenceClassification")
    assert_equal_models(actual, merged_by_peft(base, adapter, tmp_path / "adapter"))
    assert actual.config.architectures == [type(base).__name__]


def test_a_head_with_other_labels_and_a_base_with_old_names_fit(embedded, model, tmp_path):
    base = tiny("bert", "AutoModelForSequenceClassification", num_labels=3)
    adapter = trained(base, target_modules=["word_embeddings"], task_type="SEQ_CLS", modules_to_save=["LayerNorm"])
    weights = base.state_dict() | {"classifier.weight": randn(2, 32), "classifier.bias": randn(2)}
    weights = {k.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): v for k, v in weights.items()}
    files = with_fields(files_of(base), "config.json", id2label={"0": "a", "1": "b"}, label2id={"a": 0, "b": 1})
    assert (
        merge(embedded, model, files | {"model.safetensors": safetensors.torch.save(weights)}, adapter)["warnings"]
        == []
    )
    actual = load(fetched(embedded, f"{model}-merged", tmp_path), "AutoModelForSequenceClassification")
    assert_equal_models(actual, merged_by_peft(base, adapter, tmp_path / "adapter"))


@pytest.mark.parametrize(
    ("settings", "embedding"),
    [
        ({"architecture": "bert", "auto_class": "AutoModelForMaskedLM"}, "word_embeddings"),
        ({"architecture": "t5", "auto_class": "AutoModelForSeq2SeqLM", "tie_word_embeddings": False}, "shared"),
    ],
    ids=["bert", "t5"],
)
def test_outside_a_causal_model_a_tied_update_warns_and_untying_is_refused(embedded, model, settings, embedding):
    base = tiny(**settings)
    assert warning_codes(merge(embedded, model, files_of(base), trained(base, target_modules=[embedding]))) == [
        "tied_layer_merged"
    ]
    embedded.publish_files(f"{model}-lora", trained(base, target_modules=["q", "query"], modules_to_save=[embedding]))
    problem(ask(embedded, model, request(model)), 422, "unties", embedding, code="unsupported_option")


def test_the_base_is_the_adapters_parent_or_what_its_configuration_names(embedded, model):
    def base_of(adapter, **query):
        embedded.publish_files(f"{model}-lora", adapter, **query)
        version = derive(embedded, f"{model}-merged", request(model, base=None))
        return version["derived"]["sources"][0], warning_codes(version)

    base = tiny()
    adapter = trained(base, **ATTENTION)
    embedded.publish_files(model, files_of(base), alias="prod")
    embedded.publish_files(model, files_of(tiny(seed=1)))
    assert base_of(adapter, parent=f"{model}@prod") == (f"{model}@1", [])
    named = with_fields(adapter, "adapter_config.json", base_model_name_or_path=model)
    assert base_of(named) == (f"{model}@2", ["base_not_pinned"])
    assert base_of(with_fields(named, "adapter_config.json", revision="v1")) == (f"{model}@1", [])
    for name in ("meta-llama/Llama-3.2-1B", "absent", None):
        embedded.publish_files(
            f"{model}-lora", with_fields(adapter, "adapter_config.json", base_model_name_or_path=name)
        )
        problem(ask(embedded, model, request(model, base=None)), 422, "give `base`", code="unknown_base")


def test_a_merge_has_its_bases_side_files_and_shares_what_it_leaves_alone(embedded, model):
    base = tiny(vocab_size=20_000)
    files = files_of(base) | {"tokenizer.json": b"{}"}
    version = merge(embedded, model, files, trained(base, **ATTENTION))
    assert [file["name"] for file in version["files"]] == ["config.json", "generation_config.json", "tokenizer.json"]
    assert ok(embedded.get(f"{version_path(f'{model}-merged')}/files/config.json")).content == files["config.json"]
    assert version["derived"]["sources"] == [f"{model}@1", f"{model}-lora@1"]
    assert 0 < version["stored_bytes"] < 0.01 * len(files["model.safetensors"])


@pytest.mark.parametrize(
    "option",
    [
        {"peft_type": "IA3"},
        {"lora_bias": True},
        {"init_lora_weights": "pissa_niter_4"},
        {"layer_replication": [[0, 2]]},
        {"trainable_token_indices": [3]},
        {"target_parameters": ["mlp.experts.gate_up_proj"]},
        {"alora_invocation_tokens": [1]},
        {"option_of_a_later_peft": 1},
        {"rank_pattern": {"(?<!k_)proj": 4}},
    ],
    ids=lambda option: next(iter(option)),
)
def test_an_option_that_is_not_implemented_is_refused_by_name(embedded, model, option):
    base = tiny()
    embedded.publish_files(model, files_of(base))
    embedded.publish_files(f"{model}-lora", with_fields(trained(base, **ATTENTION), "adapter_config.json", **option))
    problem(ask(embedded, model, request(model)), 422, f"`{next(iter(option))}`", code="unsupported_option")


def test_a_base_or_an_adapter_that_does_not_fit_is_refused(embedded, model):
    def refused(base, adapter, code, *mentions):
        embedded.upload_files(model, files_of(base))
        embedded.upload_files(f"{model}-lora", adapter)
        problem(ask(embedded, f"{model}-merged", request(model)), 422, *mentions, code=code)

    def changed(adapter, change):
        weights = safetensors.torch.load(adapter["adapter_model.safetensors"])
        return adapter | {"adapter_model.safetensors": safetensors.torch.save(change(weights))}

    base, tied = tiny(), tiny(**TIED)
    adapter = trained(base, **ATTENTION)
    refused(tiny(num_hidden_layers=1), adapter, "base_does_not_fit", "lacks `model.layers.1.self_attn.q_proj.weight`")
    refused(tiny(hidden_size=48), adapter, "base_does_not_fit", "[32, 48]", "[32, 32]")
    refused(base, with_fields(adapter, "adapter_config.json", r=8), "invalid_adapter", "rank 8")
    refused(base, with_fields(adapter, "adapter_config.json", use_dora=True), "invalid_adapter", "magnitude")
    refused(base, changed(adapter, lambda old: dict(list(old.items())[1:])), "invalid_adapter", "lacks one of the two")
    refused(base, changed(adapter, lambda old: {name: t / 0 for name, t in old.items()}), "non_finite", "lora_")
    refused(base, files_of(base), "invalid_adapter", "adapter_config.json")
    refused(base, trained(tiny(vocab_size=43), **ATTENTION, modules_to_save=["lm_head"]), "base_does_not_fit", "embed")
    both = trained(tied, target_modules=["embed_tokens"], ensure_weight_tying=True)
    refused(tied, both, "unsupported_option", "`ensure_weight_tying`")
    problem(embedded.get(f"/v1/models/{model}-merged"), 404)


def test_a_merge_that_overflows_fails_and_serves_nothing(embedded, model):
    base = tiny().half()
    adapter = trained(base, **ATTENTION)
    embedded.publish_files(model, files_of(base))
    embedded.publish_files(f"{model}-lora", with_fields(adapter, "adapter_config.json", lora_alpha=1e9))
    problem(ask(embedded, model, request(model), alias="prod"), 409, "infinite", "q_proj", code="cast_failed")
    assert (embedded.version(model, 2)["status"], embedded.version(model)["version"]) == ("failed", 1)
    problem(embedded.download(model, 2), 409, "no weights")
