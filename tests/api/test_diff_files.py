"""A diff lists the files that changed, and the changed fields of a configuration."""

import json

import pytest
import safetensors.torch
from support.checkpoints import saved, state
from support.client import ok

CONFIG = {"num_hidden_layers": 12, "rope": {"theta": 1e4}, "limit": [0, float("inf")], "transformers_version": "5"}
FILES = {
    "model.safetensors": safetensors.torch.save(state()),
    "2_Dense/model.safetensors": safetensors.torch.save(state(1)),
    "config.json": json.dumps(CONFIG),
    "vocab.txt": "a",
    "README.md": "# A",
    "scheduler.pt": saved({"last_epoch": 1}),
}


def compare(server, model, changes, **options):
    server.publish_files(model, FILES, **options)
    server.publish_files(model, {name: data for name, data in (FILES | changes).items() if data}, **options)
    return {"from": f"{model}@1", "to": f"{model}@2"}


@pytest.mark.parametrize(
    ("name", "data", "status", "identical"),
    [
        ("2_Dense/model.safetensors", safetensors.torch.save(state(2)), "changed", False),
        ("2_Dense/model.safetensors", None, "removed", False),
        ("head.pt", saved(state(3)), "added", False),
        ("vocab.txt", "b", "changed", False),
        ("config.json", json.dumps(CONFIG | {"transformers_version": "6"}, indent=2), "changed", True),
        ("README.md", "# B", "changed", True),
        ("scheduler.pt", saved({"last_epoch": 2}), "changed", True),
        ("LICENSE", "MIT", "added", True),
    ],
    ids=lambda value: value if value in ("changed", "removed", "added", *FILES) else "",
)
def test_versions_are_identical_only_if_no_side_file_changes_the_model(embedded, model, name, data, status, identical):
    versions = compare(embedded, model, {name: data})
    diff = embedded.json("/v1/diff", **versions)
    assert [(file["name"], file["status"]) for file in diff["files"]] == [(name, status)]
    assert (diff["identical"], diff["same_weights"]) == (identical, True)
    text = ok(embedded.get("/v1/diff", **versions, format="text")).text
    assert name in text and ("identical" in text) == identical


@pytest.mark.parametrize("options", [{}, {"dtype": "fp16", "keep_original": False}], ids=["plain", "only the cast"])
def test_the_changed_fields_of_a_configuration_are_listed(server, model, options):
    changed = CONFIG | {"num_hidden_layers": 6, "rope": {"theta": 5e5, "type": "<b>yarn</b>"}}
    versions = compare(server, model, {"config.json": "\ufeff" + json.dumps(changed)}, **options)
    diff = server.json("/v1/diff", **versions)
    assert diff["identical"] is False
    assert diff["files"][0]["fields"] == {
        "num_hidden_layers": {"from": 12, "to": 6},
        "rope.theta": {"from": 1e4, "to": 5e5},
        "rope.type": {"from": None, "to": "<b>yarn</b>"},
    }
    assert "config.json: num_hidden_layers" in ok(server.get("/v1/diff", **versions, format="markdown")).text
    page = ok(server.get("/diff", **versions)).text
    assert "theta" in page and "<b>yarn" not in page and "identical" not in page
