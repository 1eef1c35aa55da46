"""Version lookups per second, on eight connections."""

import contextlib
import os
import re
import subprocess
from typing import Any

import requests
from support.client import ok

from ..bench import Bench
from ..measure import check


def _rate(url: str, seconds: int) -> float:
    os.sync()
    output = subprocess.check_output(["wrk", "-t1", "-c8", f"-d{seconds}s", url], text=True)
    check("Non-2xx" not in output and "Socket errors" not in output, output)
    return float(re.findall(r"Requests/sec:\s+(\S+)", output)[0])


def _post(url: str, **body: str) -> dict[str, Any]:
    return ok(requests.post(url, json=body, timeout=60)).json()


def run(bench: Bench) -> None:
    api = f"{bench.mlflow.url}/api/2.0/mlflow"
    info = _post(f"{api}/runs/create", experiment_id="0")["run"]["info"]
    _post(f"{api}/registered-models/create", name="run")
    _post(f"{api}/model-versions/create", name="run", source=f"{info['artifact_uri']}/model", run_id=info["run_id"])
    urls = {"mlflow": f"{api}/model-versions/get?name=run&version=1"}
    with contextlib.ExitStack() as stack:
        for backend in bench.backends:
            registry = stack.enter_context(bench.registry(backend))
            registry.publish("run", bench.workloads.training_run()[0])
            urls[backend] = f"{registry.server.url}/v1/models/run/versions/1"
        for url in urls.values():
            _rate(url, 1)
        for _ in range(bench.repeat):
            for who, url in urls.items():
                bench.record(who, "lookups_per_s", _rate(url, 2))
