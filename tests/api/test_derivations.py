"""What every derivation shares, mostly shown with an average: its version, its job, its tasks and its commands."""

import json

import pytest
import safetensors.torch
import torch
from support.checkpoints import assert_same, cast, loaded, randn, saved, state
from support.client import Client, ok, problem, version_path, warned, warning_codes
from support.deployment import statehouse
from support.models import ask, derive, fetched, files_in, report_of, write_files
from support.operations import await_recorded
from support.process import wait_until


def average(*sources, **fields):
    return {"op": "average", "from": list(sources)} | fields


def averaged(states, weights, dtype=None):
    def mean(name, last):
        if not last.is_floating_point():
            return last
        exact = sum(each[name].double() * (weight / sum(weights)) for each, weight in zip(states, weights, strict=True))
        return exact.to(dtype or states[0][name].dtype)

    return {name: mean(name, last) for name, last in states[-1].items()}


def two_versions(server, model):
    states = [state(0), state(1)]
    for each in states:
        server.publish(model, each)
    return average(f"{model}@1", f"{model}@2"), averaged(states, [1, 1])


def layered(seed):
    """A model of four matrices, whose rows straddle chunks."""
    weights = {f"layers.{index}.fc.weight": randn(350, 1584, seed=seed + index).bfloat16() for index in range(4)}
    config = json.dumps({"model_type": "llama"}).encode()
    return {"model.safetensors": safetensors.torch.save(weights | {"norm.weight": randn(9)}), "config.json": config}


def adapter():
    weights = {}
    for index in range(3):
        parts = {"A.weight": randn(5, 1584), "B.weight": randn(350, 5, seed=index), "magnitude_vector": randn(350)}
        weights |= {f"base_model.model.layers.{index}.fc.lora_{part}": tensor for part, tensor in parts.items()}
    config = json.dumps({"peft_type": "LORA", "r": 5, "lora_alpha": 1, "use_dora": True}).encode()
    return {"adapter_model.safetensors": safetensors.torch.save(weights), "adapter_config.json": config}


SOURCES = {"a": layered(0), "b": layered(10), "lora": adapter()}
# Each as a request, and as a command's arguments before its output.
OPERATIONS = {
    "fp8": ({"op": "quantize", "from": ["a"], "scheme": "fp8"}, "quantize --scheme fp8 a"),
    "int8": ({"op": "quantize", "from": ["a"], "scheme": "int8"}, "quantize --scheme int8 a"),
    "int4": (
        {"op": "quantize", "from": ["a"], "scheme": "int4", "group_size": 48},
        "quantize --scheme int4 --group-size 48 a",
    ),
    "merge": ({"op": "merge_lora", "from": ["lora"], "base": "a"}, "merge --base a lora"),
    "average": (average("a", "b", weights=[1, 2]), "average --weights 1,2 a b"),
}


def test_an_average_is_weighted_in_f64_and_takes_integers_from_the_last_source(server, model):
    states = [state(seed) | {"big": randn(300_001, seed=seed), "count": torch.tensor([seed])} for seed in range(3)]
    states[1] = cast(states[1], torch.bfloat16)
    for step, each in enumerate(states):
        server.publish(model, each, step=step, alias="newest")
    body = average(f"{model}@1", f"{model}@v2", f"{model}@newest", weights=[1, 2, 4])
    labels = {"tag.kind": "swa", "metric.top1": 0.5}
    response = ok(ask(server, f"{model}-avg", body, alias="prod", description="three", **labels), 201)
    version = response.json()
    assert_same(server.weights(f"{model}-avg", "prod"), averaged(states, [1, 2, 4]))

    assert response.headers["Location"] == version_path(f"{model}-avg", 1)
    assert version == server.version(f"{model}-avg")
    assert (version["tags"], version["metrics"], version["description"]) == ({"kind": "swa"}, {"top1": 0.5}, "three")
    assert (version["status"], version["format"], version["step"]) == ("ready", "derived", 2)
    derived = version["derived"]
    assert (derived["op"], derived["parameters"]) == ("average", {"weights": [1, 2, 4]})
    assert derived["sources"] == [f"{model}@{number}" for number in (1, 2, 3)]
    assert server.publish(f"{model}-same", averaged(states, [1, 2, 4]))["weights"] == version["weights"]
    job = server.json(f"/v1/jobs/{derived['job']}")
    assert (job["purpose"], job["status"], job["progress"], job["report"]["device"]) == (
        "derivation",
        "succeeded",
        1,
        "cpu",
    )


def test_with_a_parent_the_result_is_stored_as_a_delta(embedded, model):
    for step in range(2):
        embedded.publish(model, {"w": randn(100_000) + step * 1e-5 * randn(100_000, seed=1)})
    sources = f"{model}@1", f"{model}@2"
    alone = derive(embedded, f"{model}-avg", average(*sources))
    delta = derive(embedded, f"{model}-avg", average(*sources, weights=[1, 2]), parent=model)
    assert (alone["parent"], delta["parent"]) == (None, f"{model}@2")
    assert delta["stored_bytes"] < 0.5 * alone["stored_bytes"]
    assert_same(embedded.weights(f"{model}-avg"), averaged([embedded.weights(model, ref) for ref in (1, 2)], [1, 2]))


def test_a_dtype_is_reached_from_the_exact_sum(embedded, model):
    states = [cast(state(seed), torch.bfloat16) for seed in range(2)]
    for each in states:
        embedded.publish(model, each)
    derive(embedded, model, average(f"{model}@1", f"{model}@2"), dtype="fp32")
    assert_same(embedded.weights(model), averaged(states, [1, 1], torch.float32))
    embedded.publish(model, states[0] | {"fc.bias": torch.tensor([1e9, 0])})
    problem(ask(embedded, model, average(f"{model}@4", f"{model}@1"), dtype="fp16"), 422, "fc.bias", code="overflow")


def test_a_derived_version_is_served_cast_and_derived_from_like_any_other(embedded, model):
    shared = randn(5, 3)
    embedded.publish(model, {"a": shared, "b": shared, "empty": torch.zeros(0, 2)})
    version = derive(embedded, model, average(model, model))
    assert version["normalization"]["ties"] == [["a", "b"]]
    expected = embedded.weights(model, 1)
    assert_same(loaded(ok(embedded.download(model, format="pt")).content), expected)
    assert_same(embedded.weights(model, dtype="fp16"), cast(expected, torch.float16))
    job = ok(embedded.post(f"{version_path(model)}/conversions", json={"dtype": "bf16"}), 202).json()
    wait_until(lambda: embedded.json(f"/v1/jobs/{job['id']}")["status"] == "succeeded", "the cast")
    assert_same(embedded.weights(model, dtype="bf16"), cast(expected, torch.bfloat16))
    assert derive(embedded, model, average(f"{model}@2", f"{model}@1"))["weights"] == version["weights"]
    problem(embedded.download(model, format="original"), 422, "derived", code="no_original")
    page = ok(embedded.get(f"/models/{model}/versions/2")).text
    assert "Made from" in page and "3 tensors were converted on cpu" in page


def test_other_weights_and_training_state_are_left_behind_and_the_weights_keep_their_name(embedded, model, tmp_path):
    weights = safetensors.torch.save(state())
    files = {"unet/diffusion_pytorch_model.safetensors": weights, "unet/config.json": b"{}", "notes/a.txt": b"a"}
    stale = {"unet/ema.pt": saved(state(1)), "unet/optimizer.pt": saved({"state": {}, "param_groups": []})}
    embedded.publish_files(model, files | stale)
    version = derive(embedded, model, average(model, model))
    assert warning_codes(version) == ["side_files_left"] and all(name in warned(version) for name in stale)
    assert files_in(fetched(embedded, model, tmp_path)).keys() == files.keys()


def test_sources_that_do_not_match_are_refused_at_once(embedded, model):
    def refused(other, *mentions, status=422, **fields):
        embedded.upload(model, other)
        problem(ask(embedded, f"{model}-avg", average(f"{model}@1", model) | fields), status, *mentions)

    embedded.publish(model, state())
    refused(state() | {"fc.bias": randn(3)}, "fc.bias", "[2]", "[3]")
    refused(state() | {"more": randn(3)}, "`more`")
    refused(state() | {"fc.bias": torch.tensor([1, 2])}, "fc.bias", "I64")
    refused(state() | {"fc.bias": randn(2).cfloat()}, "fc.bias", "C64")
    refused(state() | {"fc.weight": randn(2, 4).to_sparse()}, "fc.weight", "dense")
    refused(state(1), "3 `weights` for 2", status=400, weights=[1, 2, 3])
    refused(state(1), "sum above 0", status=400, weights=[1, -1])
    refused(state(1), "2 to 64", status=400, **{"from": [model]})
    refused(state(1), "99", status=404, **{"from": [model, f"{model}@99"]})
    problem(ask(embedded, model, average(model, model), keep_original=False), 400, "keep_original")
    problem(embedded.get(f"/v1/models/{model}-avg"), 404)


def test_a_repeat_gives_the_same_version_and_a_key_replays_past_a_moved_alias(embedded, model):
    body, _ = two_versions(embedded, model)
    first = derive(embedded, f"{model}-avg", body)
    assert ok(ask(embedded, f"{model}-avg", body, alias="prod")).json()["version"] == first["version"]

    key = {"Idempotency-Key": "k"}
    moving = average(f"{model}@1", model, weights=[1, 3])
    second = derive(embedded, f"{model}-avg", moving, headers=key)
    embedded.publish(model, state(2))
    assert derive(embedded, f"{model}-avg", moving, headers=key) == second
    problem(ask(embedded, f"{model}-avg", body, headers=key), 422, code="idempotency_key_reused")


def test_gates_judge_the_result_before_any_work(embedded, model):
    body, _ = two_versions(embedded, model)
    embedded.publish(model, state(2) | {"fc.bias": torch.tensor([0.0, torch.nan])})
    embedded.publish(f"{model}-avg", state(), alias="prod")
    ok(embedded.put(f"/v1/models/{model}-avg/aliases/prod/gate", json={"finite": True, "same_shapes": True}))
    problem(
        ask(embedded, f"{model}-avg", average(f"{model}@1", model), alias="prod"), 422, "fc.bias", code="gate_failed"
    )
    quantize = {"op": "quantize", "from": [f"{model}@1"], "scheme": "fp8", "include": ["fc.weight"]}
    problem(ask(embedded, f"{model}-avg", quantize, alias="prod"), 422, "fc.weight_scale", code="gate_failed")
    assert derive(embedded, f"{model}-avg", body, alias="prod")["version"] == 2
    assert warning_codes(derive(embedded, f"{model}-avg", average(f"{model}@1", model))) == ["non_finite"]


def test_a_queued_derivation_has_no_weights_and_keeps_its_sources(deployment, model):
    idle = deployment.serve("--workers", "0", "--job-wait", "200ms")
    body, expected = two_versions(idle, model)
    response = ok(ask(idle, "avg", body, alias="prod", wait=False), 202)
    job = response.json()["job"]
    assert (response.json()["status"], response.headers["Location"]) == ("converting", f"/v1/jobs/{job['id']}")
    for query in ({}, {"dtype": "source"}, {"dtype": "fp16"}):
        problem(idle.download("avg", 1, **query), 409, "no weights")
    problem(idle.post(f"{version_path('avg', 1)}/conversions", json={"dtype": "fp16"}), 409, "no weights")
    problem(ask(idle, "again", average("avg@1", "avg@1")), 409, "converting")
    assert "no weights until" in ok(idle.get("/models/avg/versions/1")).text
    problem(ask(idle, "avg", body), 503, "statehouse worker")

    for path in (version_path(model, 1), f"/v1/models/{model}", version_path("avg", 1)):
        problem(idle.delete(path), 409, f"job {job['id']}")
    ok(idle.patch(f"/v1/models/{model}", json={"retention": {"keep_last": 1}}))
    ok(idle.post("/v1/gc", grace=0))
    cancelled = ok(ask(idle, "avg", body | {"weights": [1, 5]}, wait=False), 202).json()["job"]
    ok(idle.delete(f"/v1/jobs/{cancelled['id']}"))
    assert idle.version("avg", 2)["status"] == "failed"

    deployment.spawn("worker")
    wait_until(lambda: idle.version("avg", 1)["aliases"] == ["prod"], "the average")
    ok(idle.delete(f"/v1/models/{model}"), 204)
    ok(idle.post("/v1/gc", grace=0))
    assert_same(idle.weights("avg", "prod"), expected)
    assert deployment.run("fsck").returncode == 0


def test_derived_versions_and_their_unfinished_jobs_come_back_from_the_bucket(deployment, model):
    server = deployment.serve()
    body, expected = two_versions(server, model)
    done = derive(server, "a", body)
    server.stop()
    idle = deployment.serve("--workers", "0")
    ok(ask(idle, "b", body, alias="prod", wait=False), 202)
    await_recorded(idle)
    deployment.lose_database()
    assert deployment.run("recover").returncode == 0

    server = deployment.serve()
    wait_until(lambda: server.version("b", 1)["aliases"] == ["prod"], "the average")
    assert server.version("a")["derived"] == done["derived"] | {"job": None}
    for name in "ab":
        assert_same(server.weights(name), expected)


def test_a_token_must_reach_every_source(embedded_deployment):
    def client(*flags):
        return Client(server.url, embedded_deployment.run("token", "create", *flags).stdout.strip())

    server = embedded_deployment.serve("--auth")
    admin, limited = client("--scope", "admin"), client("--scope", "write", "--model", "mine*")
    admin.publish_files("theirs", SOURCES["a"])
    admin.publish_files("mine", SOURCES["lora"], parent="theirs")
    for body in (average("mine", "theirs"), {"op": "merge_lora", "from": ["mine"]}):
        problem(ask(limited, "mine-2", body), 403, "`theirs`")
    problem(ask(limited, "theirs", average("mine", "mine")), 403, "`theirs`")
    assert warning_codes(derive(limited, "mine-2", average("mine", "mine"))) == ["averaged_adapters"]


@pytest.fixture(scope="module")
def made_locally(tmp_path_factory):
    """The files that each operation's command writes."""
    home = tmp_path_factory.mktemp("local")
    for name, files in SOURCES.items():
        write_files(home / name, files)
    for name, (_, arguments) in OPERATIONS.items():
        done = statehouse(*arguments.split(), f"out/{name}", cwd=home)
        assert done.returncode == 0, done.stderr
    return {name: files_in(home / "out" / name) for name in OPERATIONS}


@pytest.mark.parametrize("backend", ["native", "torch"])
def test_any_back_end_and_any_split_give_the_bytes_of_the_local_command(
    embedded_deployment, with_torch, made_locally, tmp_path, backend
):
    server = embedded_deployment.serve("--backend", backend, "--device", "cpu", "--workers", "2", "--task-size", "1MB")
    for name, files in SOURCES.items():
        server.publish_files(name, files)
    for name, (body, _) in OPERATIONS.items():
        report = report_of(server, derive(server, name, body))
        assert report["backend"] == backend and len(report["tasks"]) >= 3
        assert files_in(fetched(server, name, tmp_path)) == made_locally[name], name
    ok(server.post("/v1/gc", grace=0))
    assert embedded_deployment.sql("SELECT COUNT(*) FROM tasks") == "0"
    assert embedded_deployment.run("fsck").returncode == 0


def test_the_commands_take_versions(embedded, model, tmp_path):
    def run(*arguments):
        return statehouse(*arguments, "--url", embedded.url, cwd=tmp_path)

    embedded.publish_files(model, SOURCES["a"], alias="prod")
    embedded.publish_files(f"{model}-lora", SOURCES["lora"], parent=model)
    merged = run("merge", f"{model}-lora@1", f"{model}-tuned", "--alias", "staging", "--tag", "a=b")
    assert f"published {model}-tuned@1 (staging)" in merged.stdout and embedded.version(f"{model}-tuned")["tags"] == {
        "a": "b"
    }
    quantized = run("quantize", f"{model}@prod", f"{model}-fp8", "--scheme", "fp8", "--keep", "layers.0.*")
    assert "3 tensors on cpu (native), with a relative error of 0.02" in quantized.stdout
    assert "left alone (keep): `layers.0.fc.weight`" in quantized.stdout
    answer = json.loads(run("average", model, f"{model}-tuned", f"{model}-avg", "--weights", "-1,2", "--json").stdout)
    assert answer["derived"]["parameters"] == {"weights": [-1, 2]}

    assert run("quantize", f"{model}-fp8", model, "--scheme", "int4").returncode == 3
    assert run("average", f"{model}@1", f"{model}@9", model).returncode == 4
    assert run("average", f"{model}@1", ".", model).returncode == 2
    pulled = run("pull", f"{model}-fp8", "--format", "original", "-o", "folder/")
    assert pulled.returncode == 3 and "derived" in pulled.stderr


def test_a_local_average_writes_any_format_and_a_refusal_leaves_nothing(tmp_path):
    def run(*arguments):
        return statehouse(*arguments, cwd=tmp_path)

    states = [state(0), state(1)]
    for index, each in enumerate(states):
        torch.save({"model": state(5), "ema": each}, tmp_path / f"{index}.pt")
    done = run("average", "0.pt", "1.pt", "avg.pt", "--key", "ema", "--dtype", "fp16", "--json")
    assert json.loads(done.stdout)["report"]["backend"] == "native"
    assert_same(loaded((tmp_path / "avg.pt").read_bytes()), averaged(states, [1, 1], torch.float16))

    write_files(tmp_path / "a", SOURCES["a"])
    before = files_in(tmp_path), sorted(tmp_path.iterdir())
    for arguments, status, mention in [
        ("average 0.pt absent.pt out.pt", 1, "absent.pt"),
        ("average 0.pt a out", 3, "lacks"),
        ("average 0.pt 1.pt a", 2, "exists"),
        ("average 0.pt 1.pt out.pt --alias prod", 2, "no version is made"),
        ("quantize a out.safetensors --scheme fp8", 2, "folder"),
        ("quantize a out --scheme int4", 3, "`group_size` to 16"),
        ("merge a out", 3, "--base"),
    ]:
        refused = run(*arguments.split())
        assert refused.returncode == status and mention in refused.stderr, refused.stderr
    assert (files_in(tmp_path), sorted(tmp_path.iterdir())) == before
