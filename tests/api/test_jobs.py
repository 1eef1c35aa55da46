"""Cast jobs: their life, their reports, and one contract for both back ends."""

import contextlib
import math
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support.checkpoints import assert_same, cast, randn, saved, state
from support.client import ok, problem, version_path, warned
from support.deployment import Deployment, torch_build
from support.operations import await_recorded
from support.process import wait_until

TARGETS = {"fp16": torch.float16, "bf16": torch.bfloat16, "fp32": torch.float32}
INF, NAN = math.inf, math.nan


def ended(server, job):
    def probe():
        now = server.json(f"/v1/jobs/{job['id']}")
        return now["status"] not in ("queued", "running") and now

    return wait_until(probe, "the job to end")


def convert(server, model, ref=1, **recipe):
    return server.post(f"{version_path(model, ref)}/conversions", json=recipe)


def queue(server, model, checkpoint, **query):
    """Publish as fp16 without waiting. Returns the job."""
    return ok(server.upload(model, checkpoint, dtype="fp16", wait=False, **query), 202).json()["job"]


def report_of(server, version):
    return server.json(f"/v1/jobs/{version['normalization']['cast']['job']}")["report"]


@pytest.fixture
def idle(deployment):
    """A server whose jobs wait until the test starts a worker."""
    return deployment.serve("--workers", "0", "--job-wait", "200ms")


@pytest.fixture(scope="module", params=["native", "torch"])
def caster(request, tmp_path_factory):
    """A server that casts with each back end in turn."""
    with contextlib.closing(Deployment(tmp_path_factory.mktemp(request.param))) as deployment:
        with torch_build():
            server = deployment.serve("--backend", request.param, "--device", "cpu")
        server.backend = request.param
        yield server


def edges(source, target):
    """Values at which a cast to `target` decides something, and their neighbours in `source`."""
    if source.itemsize == 2:
        return torch.arange(-(2**15), 2**15).to(torch.int16).view(source)
    if target.itemsize == 2:
        lower = torch.arange(2**15).to(torch.int16).view(target)
    else:
        lower = torch.arange(0, 2**31, 2**17 - 1).to(torch.int32).view(target)
    lower = torch.cat([lower[lower.isfinite()], torch.tensor([torch.finfo(target).max], dtype=target)])
    upper = lower.nextafter(torch.full_like(lower, INF)).double()
    upper[upper.isinf()] = 2.0 ** math.frexp(torch.finfo(target).max)[1]
    special = torch.tensor([0.0, INF, NAN, 1e-300, 1e-45, 1e38, 1e100], dtype=torch.float64)
    values = torch.cat([lower.double(), (lower.double() + upper) / 2, special]).to(source)
    values = torch.cat([values, *(values.nextafter(torch.full_like(values, to)) for to in (0, INF))])
    # Leave out the largest f64, whose square no oracle can sum.
    values = values[~(values.isfinite() & (values.double().abs() > 1e101))]
    return torch.cat([values, -values])


def expected_cast(source, target, overflow):
    want = source.to(target)
    if overflow == "clamp":
        largest = torch.finfo(target).max
        want = torch.where(source.isfinite(), want.clamp(-largest, largest), want)
    return torch.where(source.isnan(), torch.full_like(want, NAN), want)


def assert_loss(reported, pairs):
    """`reported` is what PyTorch measures in float64 over these pairs of source and cast."""
    overflowed = sum((source.isfinite() & source.to(result.dtype).isinf()).sum().item() for source, result in pairs)
    before, after = (torch.cat([tensor.double().flatten() for tensor in side]) for side in zip(*pairs, strict=True))
    error = (after - before)[after.isfinite()]
    assert reported["overflowed"] == overflowed
    assert reported["flushed_to_zero"] == ((before != 0) & (after == 0)).sum().item()
    assert reported["max_abs_error"] == error.abs().max().item()
    relative = (error.norm() / before[after.isfinite()].norm()).item()
    assert reported["relative_l2"] == pytest.approx(relative, rel=1e-9, abs=0)


@pytest.mark.parametrize("overflow", ["inf", "clamp"])
@pytest.mark.parametrize("target", TARGETS)
def test_both_back_ends_equal_pytorch_at_every_edge(caster, model, target, overflow):
    """Rounding ties, subnormals, both zeros, the overflow edge, infinities and NaNs, from every other float type."""
    dtype = TARGETS[target]
    sources = {str(source): edges(source, dtype) for source in {torch.float64, *TARGETS.values()} - {dtype}}
    expected = {name: expected_cast(source, dtype, overflow) for name, source in sources.items()}
    report = report_of(caster, caster.publish(model, sources, dtype=target, overflow=overflow))
    assert (report["backend"], report["device"]) == (caster.backend, "cpu")
    assert_same(caster.weights(model), expected)
    assert sorted(row["name"] for row in report["tensors"]) == sorted(sources)
    for row in report["tensors"]:
        assert_loss(row, [(sources[row["name"]], expected[row["name"]])])
    assert report["total"]["overflowed"] > 0 and report["total"]["flushed_to_zero"] > 0


def test_both_back_ends_cast_tensors_of_any_size_and_layout(caster, model):
    weights = {f"n{n}": randn(n, seed=n) for n in [0, 1, 7, 33, 2**18 - 1, 2**19 + 1]}
    weights |= {"scalar": torch.tensor(0.1), "transposed": randn(30, 7).t(), "count": torch.tensor([100_000])}
    caster.publish(model, weights, dtype="fp16")
    assert_same(caster.weights(model), cast(weights, torch.float16))


def test_the_report_gives_the_loss_and_the_reason_for_each_kept_tensor(caster, model):
    weights = state() | {"big": randn(700_000), "tiny": randn(100) * 1e-7, "huge": torch.tensor([1e9, 1.0])}
    version = caster.publish(model, weights, dtype="mixed16", keep="fc.bias", overflow="keep")
    report = report_of(caster, version)
    norm = dict.fromkeys(["bn.weight", "bn.bias", "bn.running_mean", "bn.running_var"], "normalization")
    assert {row["name"]: row["reason"] for row in report["kept"]} == norm | {"fc.bias": "keep", "huge": "overflow"}

    narrowed = ["conv.weight", "conv.bias", "fc.weight", "big", "tiny"]
    pairs = {name: (weights[name], weights[name].half()) for name in narrowed}
    assert [(row["name"], row["from"], row["to"]) for row in report["tensors"]] == [(n, "F32", "F16") for n in pairs]
    for row in report["tensors"]:
        assert_loss(row, [pairs[row["name"]]])
    assert_loss(report["total"], list(pairs.values()))
    assert version["normalization"]["cast"]["device"] == report["device"] == "cpu"
    assert report["stage_ms"]["cast"] > 0 and report["stage_ms"]["transfer"] > 0


def test_narrowing_weights_that_are_already_16_bit_warns(embedded, model):
    version = embedded.publish(model, {"low": randn(4).bfloat16(), "full": randn(4)}, dtype="fp16")
    assert [warning["code"] for warning in report_of(embedded, version)["warnings"]] == ["already_16_bit"]
    assert "low" in warned(version) and "full" not in warned(version)


def test_a_stored_cast_is_byte_identical_to_the_one_on_the_fly(server, model):
    shared = randn(300_000)
    server.publish(model, state() | {"embed": shared, "head": shared})

    def downloads():
        responses = [ok(server.download(model, dtype="fp16", format=kind)) for kind in ("safetensors", "pt", "npz")]
        return [(response.headers["ETag"], response.content) for response in responses]

    before, version = downloads(), server.version(model)
    response = ok(convert(server, model, dtype="fp16"), 202)
    assert response.headers["Location"] == f"/v1/jobs/{response.json()['id']}"
    job = ended(server, response.json())
    assert (job["status"], job["progress"], job["attempts"], job["error"]) == ("succeeded", 1, 1, None)
    assert downloads() == before
    assert server.version(model)["weights"] == version["weights"]
    assert [row["id"] for row in server.items(f"{version_path(model)}/conversions")] == [job["id"]]


def test_a_stored_cast_is_served_without_reading_the_source(embedded_deployment, model):
    server, weights = embedded_deployment.serve(), {"w": randn(300_000)}
    server.publish(model, weights)
    source_packs = [key for key in embedded_deployment.objects() if key.startswith("packs/")]
    assert ended(server, ok(convert(server, model, dtype="bf16"), 202).json())["status"] == "succeeded"
    for key in source_packs:
        embedded_deployment.write_object(key, b"")
    assert_same(server.weights(model, dtype="bf16"), cast(weights, torch.bfloat16))
    problem(server.download(model, dtype="fp16"), 500, "damaged")


def test_a_conversion_that_cannot_succeed_is_refused_at_once(embedded, model):
    embedded.publish(model, {"w": torch.tensor([1e9, 1.0])})
    problem(convert(embedded, model, dtype="fp16"), 422, "overflow", "`w`")
    problem(convert(embedded, model, dtype="bf16", keep=["typo"]), 422, "typo")
    problem(convert(embedded, model, dtype="int8"), 400, "int8")
    problem(convert(embedded, model, dtype="source"), 400, "dtype")
    problem(convert(embedded, model, 2, dtype="bf16"), 404, "2")
    assert embedded.items(f"{version_path(model)}/conversions") == []


def test_a_version_and_its_alias_wait_for_a_worker(idle, model):
    idle.publish(model, state(0), alias="prod")
    response = ok(idle.upload(model, state(1), dtype="fp16", alias="prod", wait=False), 202)
    version, job = response.json(), response.json()["job"]
    assert (version["status"], version["aliases"]) == ("converting", [])
    assert (job["status"], job["progress"], job["attempts"], job["version"]) == ("queued", 0, 0, 2)
    assert idle.json(response.headers["Location"])["id"] == job["id"]
    assert idle.version(model)["version"] == idle.version(model, "prod")["version"] == 1
    problem(idle.download(model, 2), 409, "converting")
    problem(idle.put(f"/v1/models/{model}/aliases/other", json={"version": 2}), 409, "converting")

    idle.deployment.spawn("worker")
    assert ended(idle, job)["status"] == "succeeded"
    assert idle.version(model)["version"] == 2
    assert_same(idle.weights(model, "prod"), cast(state(1), torch.float16))


def test_without_a_worker_the_503_names_a_job_that_outlives_the_server(idle, model):
    checkpoint = saved(state())
    refusal = problem(idle.upload(model, checkpoint, dtype="fp16"), 503, "statehouse worker")
    [job] = idle.items("/v1/jobs", status="queued")
    assert f"/v1/jobs/{job['id']}" in refusal["detail"]
    idle.kill()

    server = idle.deployment.serve()
    retried = ok(server.upload(model, checkpoint, dtype="fp16")).json()
    assert (retried["version"], retried["status"]) == (1, "ready")
    assert [(row["id"], row["status"]) for row in server.items("/v1/jobs")] == [(job["id"], "succeeded")]


def test_a_cancelled_job_leaves_a_failed_version_with_its_original(idle, model):
    idle.publish(model, state(0), alias="prod")
    checkpoint = saved(state(1))
    job = queue(idle, model, checkpoint, alias="prod", keep_original=False)
    assert ok(idle.delete(f"/v1/jobs/{job['id']}")).json()["status"] == "cancelled"
    problem(idle.delete(f"/v1/jobs/{job['id']}"), 409, "ended")
    problem(idle.get("/v1/jobs/999"), 404, "999")

    later = queue(idle, "other", state(2))
    idle.deployment.spawn("worker")
    assert ended(idle, later)["status"] == "succeeded"
    assert (ended(idle, job)["status"], ended(idle, job)["attempts"]) == ("cancelled", 0)
    assert idle.version(model, 2)["status"] == "failed"
    assert idle.version(model)["version"] == idle.version(model, "prod")["version"] == 1
    assert idle.original(model, 2) == checkpoint


def test_a_job_pins_its_source(idle, model):
    idle.publish(model, state())
    job = ok(convert(idle, model, dtype="bf16"), 202).json()
    assert ok(convert(idle, model, dtype="bfloat16"), 202).json()["id"] == job["id"]
    for path in (version_path(model, 1), f"/v1/models/{model}"):
        problem(idle.delete(path), 409, f"job {job['id']}")
    ok(idle.post("/v1/gc", grace=0))

    idle.deployment.spawn("worker")
    assert ended(idle, job)["status"] == "succeeded"
    assert_same(idle.weights(model, dtype="bf16"), cast(state(), torch.bfloat16))
    ok(idle.delete(version_path(model, 1)), 204)


def test_a_slow_job_never_takes_an_alias_from_a_newer_request(idle, model):
    job = queue(idle, model, state(0), alias=["published", "moved", "free"])
    idle.publish(model, state(1), alias="published")
    ok(idle.put(f"/v1/models/{model}/aliases/moved", json={"version": 2}))
    both = [queue(idle, model, state(seed), alias="queued") for seed in (2, 3)]
    idle.deployment.spawn("worker")
    assert [ended(idle, each)["status"] for each in (job, *both)] == ["succeeded"] * 3
    assert idle.json(f"/v1/models/{model}")["aliases"] == {"published": 2, "moved": 2, "free": 1, "queued": 4}
    warnings = warned(idle.version(model, 1))
    assert "`published`" in warnings and "`moved`" in warnings and "`free`" not in warnings


def test_the_original_is_released_only_after_the_cast_is_verified(idle, model):
    weights = {"w": randn(500_000)}
    checkpoint = saved(weights)
    job = queue(idle, model, checkpoint, keep_original=False)
    ok(idle.post("/v1/gc", grace=0))
    assert idle.original(model, 1) == checkpoint

    idle.deployment.spawn("worker")
    assert "verify" in ended(idle, job)["report"]["stage_ms"]
    ok(idle.post("/v1/gc", grace=0))
    assert sum(idle.deployment.objects().values()) < 0.55 * len(checkpoint)
    assert_same(idle.weights(model), cast(weights, torch.float16))
    for response in (idle.download(model, format="original"), convert(idle, model, dtype="bf16")):
        problem(response, 410, "keep_original")


def test_a_damaged_source_fails_the_job_without_retries(idle, model):
    job = queue(idle, model, {"w": randn(50_000)}, alias="prod")
    for key, size in idle.deployment.objects().items():
        if key.startswith("packs/"):
            idle.deployment.write_object(key, bytes(size))
    idle.deployment.spawn("worker")
    job = ended(idle, job)
    assert (job["status"], job["attempts"]) == ("failed", 1) and "damaged" in job["error"]
    assert idle.version(model, 1)["status"] == "failed"
    for ref in ("prod", "latest"):
        problem(idle.get(version_path(model, ref)), 404, ref)


@pytest.mark.parametrize("deployment", ["postgres-s3"], indirect=True)
def test_a_waiting_publish_is_told_that_its_version_was_deleted(deployment, model):
    waiting = deployment.serve("--workers", "0")
    with ThreadPoolExecutor(1) as threads:
        answer = threads.submit(waiting.upload, model, saved(state()), dtype="fp16")
        wait_until(lambda: waiting.json("/v1/stats")["active_jobs"] == 1, "the job to be queued")
        await_recorded(waiting)
        waiting.child.send_signal(signal.SIGSTOP)
        try:
            other = deployment.serve()
            wait_until(lambda: other.json(version_path(model, 1))["status"] == "ready", "the cast")
            ok(other.delete(version_path(model, 1)), 204)
        finally:
            waiting.child.send_signal(signal.SIGCONT)
        problem(answer.result(), 404, f"{model}@1", "was deleted", code="not_found")
