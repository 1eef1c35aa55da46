"""Which tensors of a checkpoint are its weights."""

import pytest
import torch
from support.checkpoints import Net, assert_same, cast, prefixed, randn, state, stepped_adam
from support.client import problem, warned

NET, OTHER = state(0), state(1)
ADAM = stepped_adam(Net()).state_dict()
WRAPPERS = ["state_dict", "model_state_dict", "model_state", "model", "module", "net", "network", "weights", "params"]

ONE_NETWORK = {
    "bare": (NET, None),
    "generator": ({"generator": NET}, "generator"),
    "params_ema": ({"params_ema": NET}, "params_ema"),
    "model is None": ({"model": None, "ema": NET}, "ema"),
    "list": ([NET, ADAM], "0"),
    "tuple": ((ADAM, NET, 12), "1"),
    "loss tensor": ({"net_state_dict": NET, "opt": ADAM, "loss": torch.tensor(0.25)}, "net_state_dict"),
    "nested wrappers": ({"state": {"model": {"module": NET}, "optimizer": ADAM}, "epoch": 1}, "state.model.module"),
    "model is a name": ({"model": "resnet18", "net": NET}, "net"),
    "optimizer under any key": ({"solver": ADAM, "backbone": NET}, "backbone"),
    "optimizer holding a wrapper key": ({"Optimizer": {"state_dict": ADAM}, "backbone": NET}, "backbone"),
}


@pytest.mark.parametrize(("checkpoint", "key"), ONE_NETWORK.values(), ids=ONE_NETWORK)
def test_the_one_network_is_found_without_prefix_or_moments(embedded, model, checkpoint, key):
    version = embedded.publish(model, checkpoint)
    assert (version["weights"]["key"], version["warnings"]) == (key, [])
    assert_same(embedded.weights(model), NET)


@pytest.mark.parametrize("index", range(len(WRAPPERS)), ids=WRAPPERS)
def test_wrapper_keys_are_tried_in_their_own_order(embedded, model, index):
    checkpoint = {"extra": OTHER} | dict.fromkeys(WRAPPERS[index + 1 :], OTHER) | {WRAPPERS[index]: NET}
    assert embedded.publish(model, checkpoint)["weights"]["key"] == WRAPPERS[index]
    assert_same(embedded.weights(model), NET)


@pytest.mark.parametrize(
    "key", ["OPTIM_g", "lr_scheduler", "grad_scaler", "rng_states", "opt", "amp", "loops", "callbacks"]
)
def test_a_group_named_as_training_state_is_set_aside_at_any_depth_and_its_arrays_are_named(embedded, model, key):
    checkpoint = {"G": {"body": NET, key: {"t": randn(5)}}, "D": OTHER, key: {"growth": randn(1)}}
    assert warned(embedded.publish(model, checkpoint)) == f"not among the weights: `G.{key}`; download each with `key`"
    assert_same(embedded.weights(model), prefixed("G.body.", NET) | prefixed("D.", OTHER))


def test_a_tensor_directly_under_a_training_word_is_a_weight(embedded, model):
    weights = {"scaler.weight": randn(3), "optimal_transport": randn(4), "rng": randn(5), "opt": randn(6)}
    embedded.publish(model, weights)
    assert_same(embedded.weights(model), weights)


def test_a_submodule_named_like_training_state_is_a_weight(embedded, model):
    net = torch.nn.ModuleDict({"scaler": torch.nn.Linear(2, 2), "model": torch.nn.Linear(2, 3)})
    embedded.publish(model, net)
    assert_same(embedded.weights(model), net.state_dict())


def test_several_networks_are_joined_with_dots(embedded, model):
    checkpoint = {"G": prefixed("module.", NET), "D": OTHER, "optG": ADAM, "fid": torch.tensor([31.5])}
    version = embedded.publish(model, checkpoint)
    assert (version["weights"]["key"], version["warnings"]) == (None, [])
    assert_same(embedded.weights(model), prefixed("G.", NET) | prefixed("D.", OTHER))


def test_a_larger_tensor_beside_a_group_keeps_everything(embedded, model):
    embedded.publish(model, {"encoder": NET, "centers": randn(4, 2), "scale": randn(1)})
    assert_same(embedded.weights(model), prefixed("encoder.", NET) | {"centers": randn(4, 2), "scale": randn(1)})


def test_a_lone_tensor_and_a_list_of_tensors_get_names(embedded, model):
    embedded.publish(model, randn(3, 2))
    assert_same(embedded.weights(model), {"tensor": randn(3, 2)})
    embedded.publish(model, [randn(2), "skipped", randn(3)])
    assert_same(embedded.weights(model), {"0": randn(2), "2": randn(3)})


def test_what_is_left_out_is_named_and_served_by_key(server, model):
    head = {"weight": randn(2, 4)}
    checkpoint = {
        "model": NET,
        "ema": prefixed("module.", OTHER),
        "classifier": head,
        "centers": randn(3, 3),
        "optimizer": ADAM,
        "best_loss": torch.tensor(0.1),
    }
    warnings = warned(server.publish(model, checkpoint))
    assert [key for key in checkpoint if f"`{key}`" in warnings] == ["ema", "classifier", "centers"]
    assert_same(server.weights(model, key="ema"), OTHER)
    assert_same(server.weights(model, key="classifier", dtype="fp16"), cast(head, torch.float16))
    assert_same(server.weights(model, key="optimizer.state.0"), ADAM["state"][0])
    problem(server.download(model, key="emma"), 422, "emma", "`ema`")


@pytest.mark.parametrize("key", ["ema", "state.model"])
def test_key_overrides_the_rules(embedded, model, key):
    checkpoint = {"model": OTHER, "ema": NET, "state": {"model": NET}}
    version = embedded.publish(model, checkpoint, key=key)
    assert version["weights"]["key"] == key
    assert "`model`" in warned(version)
    assert_same(embedded.weights(model), NET)


def test_an_unknown_key_lists_the_known_ones(embedded, model):
    problem(embedded.upload(model, {"model": NET, "ema": OTHER}, key="emma"), 422, "emma", "`model`", "`ema`")


@pytest.mark.parametrize("checkpoint", [ADAM, {"optimizer": ADAM, "epoch": 1}], ids=["bare", "wrapped"])
def test_an_optimizer_alone_is_not_a_model(embedded, model, checkpoint):
    problem(embedded.upload(model, checkpoint), 422, "key", code="no_weights")
