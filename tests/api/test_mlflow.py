"""`import mlflow`, against a real MLflow that its own client has filled."""

import json
import os
import subprocess
import sys

import pytest
import requests
import torch
from support.checkpoints import assert_same
from support.client import ok, version_path
from support.deployment import statehouse
from support.operations import numbers
from support.process import Process, free_ports

NAME = "Bob's net"
QUIET = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",
    "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
}

# Versions 1 to 4 lie behind the server's proxy, and 5 to 7 in a folder of their experiment.
FILL = """
import mlflow, pathlib, sys, time, torch
name, expected, client = sys.argv[1], [], mlflow.MlflowClient()
sys.stdin.readline()

def log_model(format, step):
    net = torch.nn.Sequential(torch.nn.Linear(2, 2))
    expected.append(net.state_dict())
    example = torch.ones(2, 2).numpy() if format == "pt2" else None
    return mlflow.pytorch.log_model(net, name="net", input_example=example, serialization_format=format, step=step,
                                    pip_requirements=["torch"], registered_model_name=name).model_id

def log_file():
    torch.save({"w": torch.randn(3)}, "w.pt")
    expected.extend([torch.load("w.pt")] * 2)
    run = mlflow.active_run().info
    mlflow.log_artifact("w.pt", "saves")
    client.create_model_version(name, f"runs:/{run.run_id}/saves", run.run_id, {"team": "a&b"}, description="Third")
    client.create_model_version(name, f"{run.artifact_uri}/saves/w.pt", run.run_id)

with mlflow.start_run():
    mlflow.log_param("lr", 0.1)
    for step in range(4):
        mlflow.log_metric("loss", 8 - step, step=step)
    mlflow.log_metric("top1", 0.5, model_id=log_model("pt2", 2))
with mlflow.start_run():
    for step in range(4):
        mlflow.log_metric("loss", 4 - step, step=step)
    mlflow.log_metric("grad", float("nan"))
    log_model("pickle", 0)
with mlflow.start_run():
    log_file()
with mlflow.start_run(experiment_id=client.create_experiment("direct", pathlib.Path("direct").resolve().as_uri())):
    log_model("pickle", 0)
    log_file()
client.set_registered_model_alias(name, "champion", 2)
client.update_registered_model(name, "A small one")
torch.save(expected, "expected.pt")
"""


@pytest.fixture
def mlflow(tmp_path):
    (port,) = free_ports(1)
    url = f"http://127.0.0.1:{port}"
    env = os.environ | QUIET | {"MLFLOW_TRACKING_URI": url}
    options = f"--host 127.0.0.1 --port {port} --workers 1 --backend-store-uri sqlite:///mlflow.db"
    server = Process(
        [sys.executable, "-m", "mlflow", "server", *options.split()], tmp_path / "mlflow", cwd=tmp_path, env=env
    )
    pipes = {"stdin": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    try:
        with subprocess.Popen([sys.executable, "-c", FILL, NAME], cwd=tmp_path, env=env, **pipes) as user:
            try:
                server.wait_until(lambda: "Application startup complete" in server.log, "MLflow", timeout=240)
                _, errors = user.communicate("\n", timeout=240)
            finally:
                user.kill()
        assert user.returncode == 0, errors[-4000:]
        yield url
    finally:
        server.stop()


def test_an_import_brings_everything_and_can_be_run_again(mlflow, embedded, model, tmp_path):
    def run(*flags, status=0, name=NAME):
        result = statehouse("import", "mlflow", mlflow, name, "--url", embedded.url, *flags)
        assert result.returncode == status, result.stdout + result.stderr
        return result

    def change(route, **body):
        return ok(requests.post(f"{mlflow}/api/2.0/mlflow/{route}", json={"name": NAME} | body, timeout=60)).json()

    assert "--as" in run(status=2).stderr
    assert "absent" in run(name="absent", status=4).stderr
    run("--as", model)
    expected = torch.load(tmp_path / "expected.pt")
    assert numbers(embedded, model) == [1, 2, 3, 4, 5, 6, 7]
    for number, weights in enumerate(expected, 1):
        assert_same(embedded.weights(model, number), weights)
    first, second, third = (embedded.version(model, number) for number in (1, 2, 3))
    assert (first["step"], first["metrics"]) == (2, {"loss": 6, "top1": 0.5})
    assert (second["step"], second["metrics"], second["aliases"]) == (None, {"loss": 1, "grad": "NaN"}, ["champion"])
    assert [row["value"] for row in embedded.items(f"{version_path(model, 2)}/metrics", name="loss")] == [4, 3, 2, 1]
    assert (third["description"], third["tags"]["team"], third["tags"]["mlflow.version"]) == ("Third", "a&b", "3")
    assert embedded.json(f"{version_path(model, 1)}/files/mlflow_version.json")["params"] == {"lr": "0.1"}
    assert embedded.json(f"/v1/models/{model}")["description"] == "A small one"

    change("registered-models/alias", alias="champion", version="3")
    change("model-versions/set-tag", version="1", key="approved", value="yes")
    rows = json.loads(run("--as", model, "--json").stdout)["versions"]
    assert [(row["version"], row["created"]) for row in rows] == [(number, False) for number in range(1, 8)]
    assert embedded.version(model, "champion")["version"] == 3
    assert embedded.version(model, 1)["tags"]["approved"] == "yes"

    for name, data in (("notes.txt", b"no weights"), ("w.pt", (tmp_path / "w.pt").read_bytes())):
        info = change("runs/create", experiment_id="0")["run"]["info"]
        folder = info["artifact_uri"].removeprefix("mlflow-artifacts:/")
        ok(requests.put(f"{mlflow}/api/2.0/mlflow-artifacts/artifacts/{folder}/{name}", data=data, timeout=60))
        change("model-versions/create", source=info["artifact_uri"], run_id=info["run_id"])
    embedded.publish(model, {"own": torch.ones(1)}, alias="champion")
    errors = run("--as", model, status=3).stderr
    assert "version 8 was not imported" in errors and f"stays at {model}@8" in errors
    assert embedded.version(model, 9)["tags"]["mlflow.version"] == "9"
    assert embedded.version(model, "champion")["version"] == 8

    # The same name and number, for other weights.
    ok(embedded.put(f"/v1/models/{model}/aliases/champion", json={"version": 1}))
    ok(requests.delete(f"{mlflow}/api/2.0/mlflow/registered-models/delete", json={"name": NAME}, timeout=60))
    change("registered-models/create")
    change("model-versions/create", source=info["artifact_uri"], run_id=info["run_id"])
    change("registered-models/alias", alias="champion", version="1")
    run("--as", model)
    assert embedded.version(model, "champion")["tags"]["mlflow.version"] == "1"
    assert_same(embedded.weights(model, "champion"), expected[-1])
