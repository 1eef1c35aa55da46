"""How tensor names are normalized."""

import pytest
import torch
from support.checkpoints import Net, assert_same, loaded, prefixed, randn, state
from support.client import ok, problem, warned


@pytest.mark.parametrize(
    ("prefix", "stripped"),
    [
        ("", {}),
        ("module.", {"module": 9}),
        ("module.module.", {"module": 9}),
        ("_orig_mod.module.", {"_orig_mod": 9, "module": 9}),
        ("module._orig_mod.", {"_orig_mod": 9, "module": 9}),
    ],
)
def test_wrapper_prefixes_are_stripped_and_a_second_pass_changes_nothing(embedded, model, prefix, stripped):
    first = embedded.publish(model, prefixed(prefix, state()))
    assert first["normalization"]["stripped"] == stripped
    assert_same(embedded.weights(model), state())

    once = ok(embedded.download(model)).content
    second = embedded.publish(f"{model}-again", once)
    assert second["normalization"]["stripped"] == {}
    assert second["weights"]["digest"] == first["weights"]["digest"]


@pytest.mark.parametrize(
    ("before", "query", "after"),
    [
        ("submodule.x", {}, "submodule.x"),
        ("_forward_module.x", {}, "_forward_module.x"),
        ("module_list.0.x", {}, "module_list.0.x"),
        ("modules.x", {}, "modules.x"),
        ("module", {}, "module"),
        ("model.x", {}, "model.x"),
        ("schicht.gr\u00f6\u00dfe/\u91cd\u307f", {}, "schicht.gr\u00f6\u00dfe/\u91cd\u307f"),
        ("a._orig_mod.x", {}, "a.x"),
        ("_fsdp_wrapped_module.h.0._fsdp_wrapped_module._checkpoint_wrapped_module.x", {}, "h.0.x"),
        ("features.module.0.x", {"strip_inner": True}, "features.0.x"),
        ("model.module.model.x", {"strip": "model"}, "x"),
        ("student.backbone.x", {"strip": ["backbone", "student"]}, "x"),
        ("models.model.x", {"strip": "model"}, "models.model.x"),
        ("module._orig_mod.x", {"keep_names": True}, "module._orig_mod.x"),
    ],
    ids=str,
)
def test_only_whole_segments_are_removed(embedded, model, before, query, after):
    warnings = embedded.publish(model, {before: randn(2), "other": randn(3)}, **query)["warnings"]
    assert [warning["code"] for warning in warnings] == (
        ["strip_unused"] if "strip" in query and before == after else []
    )
    assert_same(embedded.weights(model), {after: randn(2), "other": randn(3)})


def test_a_prefix_on_only_some_names_is_stripped_from_those(embedded, model):
    version = embedded.publish(model, {"module.a": randn(2), "b": randn(3)})
    assert version["normalization"]["stripped"] == {"module": 1}
    assert_same(embedded.weights(model), {"a": randn(2), "b": randn(3)})


def test_an_inner_module_stays_with_a_warning(embedded, model):
    net = torch.nn.ModuleDict({"features": torch.nn.DataParallel(torch.nn.Sequential(torch.nn.Linear(2, 2)))})
    warnings = warned(embedded.publish(model, net.state_dict()))
    assert "features.module.0.weight" in warnings and "strip_inner" in warnings
    assert_same(embedded.weights(model), net.state_dict())


def test_two_tensors_may_not_get_one_name(embedded, model):
    checkpoint = {"module.w": randn(2), "w": randn(2, seed=1)}
    problem(embedded.upload(model, checkpoint), 422, "`module.w`", "`w`", code="name_collision")
    embedded.publish(model, checkpoint, keep_names=True)
    assert_same(embedded.weights(model), checkpoint)


def test_one_tensor_under_two_names_may_get_one(embedded, model):
    shared = randn(2)
    embedded.publish(model, {"module.w": shared, "w": shared.detach()})
    assert_same(embedded.weights(model), {"w": shared})


@pytest.mark.parametrize("wrap", [lambda net: net, torch.nn.DataParallel, torch.compile], ids=["bare", "dp", "compile"])
def test_state_dict_metadata_is_kept_and_renamed_with_the_tensors(embedded, model, wrap):
    embedded.publish(model, {"model": wrap(Net()).state_dict()})
    weights = loaded(ok(embedded.download(model, format="pt")).content)
    assert weights._metadata == state()._metadata
    assert weights._metadata["bn"] == {"version": 2}
    assert list(weights) == list(state())
    Net(seed=1).load_state_dict(weights, strict=True)
