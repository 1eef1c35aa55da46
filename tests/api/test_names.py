"""How tensor names are normalized."""

import pickle

import pytest
import torch
from support.checkpoints import Net, assert_same, loaded, prefixed, randn, saved, state
from support.client import ok, problem, warned
from support.crafted import Call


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
        ("_fsdp_wrapped_module._fpw_module.h._fsdp_wrapped_module._fpw_module.x", {}, "h.x"),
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
    assert "keep_names" in warned(version)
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


class Wrapping(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.module, self.head = Net(), torch.nn.Linear(2, 2)


@pytest.mark.parametrize("wrap", [lambda net: net, torch.nn.DataParallel, torch.compile], ids=["bare", "dp", "compile"])
def test_a_child_that_is_called_module_keeps_its_name(embedded, model, wrap):
    net = Wrapping()
    assert "`module` stays" in warned(embedded.publish(model, {"model": wrap(net).state_dict()}))
    weights = loaded(ok(embedded.download(model, format="pt")).content)
    assert_same(weights, net.state_dict())
    assert weights._metadata == net.state_dict()._metadata


def test_an_averaged_model_gives_the_model_inside_it(embedded, model):
    averaged = torch.optim.swa_utils.AveragedModel(torch.nn.DataParallel(Net())).state_dict()
    assert "n_averaged" in warned(embedded.publish(model, averaged))
    assert_same(embedded.weights(model), state())
    embedded.publish(model, {"model": state(1), "swa": averaged})
    assert_same(embedded.weights(model, key="swa"), state())
    embedded.publish(model, averaged, keep_names=True)
    assert_same(embedded.weights(model), averaged)


def reconstruct_persistent_obj(meta):
    """Stands for the function by which StyleGAN's pickles rebuild each of their modules."""


def test_a_stylegan_pickle_gives_its_state_dict(embedded, model):
    def persistent(module):
        attributes = vars(module) | {"_modules": {name: persistent(child) for name, child in module.named_children()}}
        return Call(reconstruct_persistent_obj, {"type": "class", "module_src": "", "state": attributes})

    embedded.publish(model, pickle.dumps({"G": persistent(Net(1)), "G_ema": persistent(Net())}), key="G_ema")
    assert_same(embedded.weights(model), state())


def test_a_list_of_named_tensors_keeps_the_names(embedded, model):
    embedded.publish(model, list(state().items()))
    assert_same(embedded.weights(model), state())


@pytest.mark.parametrize("protocol", [1, 2])
def test_integer_keys_of_any_size_are_spelled_exactly(embedded, model, protocol):
    weights = {key: randn(2, seed=seed) for seed, key in enumerate([2**63, 2**63 + 1, -(2**63) - 1, 10**40 + 1, 7])}
    embedded.publish(model, saved(weights, pickle_protocol=protocol))
    assert_same(embedded.weights(model), {str(key): tensor for key, tensor in weights.items()})
