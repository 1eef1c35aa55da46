"""Hugging Face's libraries, and the recipes of docs/training.md, against an open server and then one with `--auth`."""

import contextlib
import json
import subprocess
import sys

from support.deployment import ROOT, Deployment
from support.operations import mint
from support.process import free_ports
from support.recipes import user_environment


def test_the_libraries_work_unchanged_with_and_without_auth(tmp_path):
    (port,) = free_ports(1)
    url = f"http://127.0.0.1:{port}"
    env = {name: value for name, value in user_environment(tmp_path).items() if not name.startswith("HF_")} | {
        "HF_ENDPOINT": f"{url}/hf",
        "HF_HOME": str(tmp_path / "hf"),
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "HF_HUB_DISABLE_UPDATE_CHECK": "1",
        "HF_HUB_DISABLE_PROGRESS_BARS": "1",
        "OMP_NUM_THREADS": "1",
        "PYTHONPATH": str(ROOT / "tests"),
        "STATEHOUSE_URL": url,
    }
    log = tmp_path / "user.log"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    command = ["timeout", "600", sys.executable, "-m", "support.hub_user"]
    with log.open("w") as errors, subprocess.Popen(command, env=env, cwd=tmp_path, stderr=errors, **pipes) as user:
        for auth in (False, True):
            (tmp_path / f"auth-{auth}").mkdir()
            with contextlib.closing(Deployment(tmp_path / f"auth-{auth}")) as deployment:
                tokens = [mint(deployment, scope) if auth else "" for scope in ("write", "read")]
                deployment.serve("--hf-shard-size", "2500KB", *["--auth"] * auth, listen=f"127.0.0.1:{port}")
                print(json.dumps(tokens), file=user.stdin, flush=True)
                assert user.stdout.readline() == "10 steps passed\n", f"{auth=}\n{log.read_text()[-8000:]}"
