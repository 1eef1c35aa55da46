"""Questions across models."""

import safetensors.torch
from support.checkpoints import randn, state
from support.client import Client, ok, problem, version_path
from support.models import derive
from support.operations import holder, mint, recover


def found(client, **query):
    return [f"{version['model']}@{version['version']}" for version in client.items("/v1/versions", limit=2, **query)]


def test_versions_are_found_by_tag_digest_parent_and_source_within_a_tokens_reach(deployment):
    admin = Client(deployment.serve("--auth").url, mint(deployment, "admin"))
    digest = admin.publish("base", state(0), alias="prod", **{"tag.commit": "abc"})["weights"]["digest"]
    admin.publish("base", state(1), **{"metric.top1": 0.9})
    admin.publish("tuned", state(2), parent="base@1", **{"tag.commit": "abc", "metric.top1": 0.5})
    admin.publish_files("copy", {"digest": safetensors.torch.save(state(0))})
    cast = admin.publish("half", state(0), dtype="fp16")
    derive(admin, "mean", {"op": "average", "from": ["base@1", "tuned@1"]})

    assert found(admin) == ["mean@1", "half@1", "copy@1", "tuned@1", "base@2", "base@1"]
    assert found(admin, **{"tag.commit": "abc"}) == ["tuned@1", "base@1"]
    assert found(admin, **{"min.top1": 0.6}) == ["base@2"]
    assert found(admin, digest=digest) == ["copy@1", "base@1"]
    assert found(admin, digest=cast["weights"]["digest"]) == ["half@1"]
    assert found(admin, parent="base@prod") == found(admin, parent="base@1") == ["tuned@1", "base@2"]
    assert found(admin, source="tuned") == ["mean@1"]
    problem(admin.get("/v1/versions", digest="abc"), 400, "digest")
    problem(admin.get("/v1/versions", parent="base@prdo"), 404)

    reader = holder(admin, "read", models=["base"])
    assert found(reader, parent="base@1") == ["base@2"] and found(reader, digest=digest) == ["base@1"]
    problem(reader.get("/v1/versions", source="tuned@1"), 403)

    ok(admin.delete(version_path("tuned", 1)), 204)
    assert found(admin, deleted=True) == ["tuned@1"] and found(admin, parent="base@1") == ["base@2"]
    deployment.lose_database()
    recover(deployment)
    assert found(deployment.serve(), source="tuned@1") == ["mean@1"]


def test_models_are_sorted_by_size(server, model):
    for name, size in (("b", 9000), ("a", 100), ("c", 3000)):
        server.publish(model + name, {"w": randn(size, seed=hash(model) % 2**32 + size)})
    for sort, order in (("-stored_bytes", "bca"), ("logical_bytes", "acb")):
        assert "".join(found["name"][-1] for found in server.items("/v1/models", search=model, sort=sort)) == order
