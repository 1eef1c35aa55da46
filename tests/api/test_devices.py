"""A worker does not trust its device. The faults are injected into libtorch, which runs on the CPU here."""

import subprocess

import pytest
import torch
from support.checkpoints import assert_same, cast, state
from support.client import ok
from support.deployment import ROOT

pytestmark = pytest.mark.usefixtures("with_torch")

TORCH = ("--backend", "torch", "--device", "cpu")
CAUSES = {"wrong": "wrongly", "poisoned": "illegal memory access"}


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    path = tmp_path_factory.mktemp("faults") / "faulty_device.so"
    subprocess.check_call(["c++", "-shared", "-fPIC", "-o", path, ROOT / "tests/support/faulty_device.cpp"])
    return path


@pytest.fixture
def fault(tmp_path):
    return tmp_path / "fault"


@pytest.fixture
def faulty(library, fault):
    """The environment of a process whose device has the fault that `fault` names."""
    return {"LD_PRELOAD": str(library), "FAULT": str(fault)}


def queue_cast(server, model):
    job = ok(server.upload(model, state(), dtype="fp16", wait=False), 202).json()["job"]
    return lambda: server.json(f"/v1/jobs/{job['id']}")


@pytest.mark.parametrize("kind", CAUSES)
def test_a_device_that_fails_its_test_takes_no_job(embedded_deployment, faulty, fault, kind):
    fault.write_text(kind)
    worker = embedded_deployment.spawn("worker", *TORCH, env=faulty)
    assert worker.child.wait(20) == 1
    assert "failed its test" in worker.log and CAUSES[kind] in worker.log


@pytest.mark.parametrize("kind", CAUSES)
@pytest.mark.parametrize("command", [["worker"], ["serve", "--listen", "127.0.0.1:0"]], ids=["worker", "serve"])
def test_a_device_that_fails_in_a_job_ends_its_process_and_another_casts(
    embedded_deployment, model, faulty, fault, command, kind
):
    server = embedded_deployment.serve("--workers", "0")
    process = embedded_deployment.spawn(*command, *TORCH, env=faulty)
    process.wait_until(lambda: server.json("/v1/workers")["items"], "the worker")
    fault.write_text(kind)
    job = queue_cast(server, model)
    assert process.child.wait(20) == 1
    assert (job()["status"], job()["attempts"]) == ("queued", 1) and CAUSES[kind] in job()["error"]

    embedded_deployment.spawn("worker")
    server.wait_until(lambda: job()["status"] == "succeeded", "the cast")
    assert_same(server.weights(model), cast(state(), torch.float16))


def test_a_device_that_is_out_of_memory_for_a_while_keeps_its_worker(embedded_deployment, model, faulty, fault):
    server = embedded_deployment.serve(*TORCH, env=faulty)
    fault.write_text("full")
    job = queue_cast(server, model)
    server.wait_until(lambda: "out of memory" in (job()["error"] or ""), "an attempt to fail")
    fault.unlink()
    server.wait_until(lambda: job()["status"] == "succeeded", "the cast")
    assert_same(server.weights(model), cast(state(), torch.float16))
