"""Schemathesis makes requests from our OpenAPI document, valid and not. Every answer must be a documented one."""

import os
import subprocess
import sys

from support.checkpoints import saved, state
from support.client import ok, version_path
from support.deployment import ROOT
from support.operations import fsck, sample
from support.tus import begin

CHECKS = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"
# For a longer search, set these: for example to 100, any seed, and `examples,coverage,fuzzing`.
EXAMPLES, SEED = os.environ.get("SCHEMA_EXAMPLES", "5"), os.environ.get("SCHEMA_SEED", "1")
PHASES = os.environ.get("SCHEMA_PHASES", "examples,fuzzing")
# Most requests name what exists, so that they get past the look-up. Pinned aliases keep it from being deleted.
CONFIG = """
hooks = "{hooks}"

[dictionaries]
models.values = ["resnet"]
refs.values = ["1", "2", "latest", "prod"]
versions.values = ["resnet@1", "resnet@2"]
aliases.values = ["prod"]

[parameters]
"path.model" = {{ dictionary = "models", probability = 0.9 }}
"path.ref" = {{ dictionary = "refs", probability = 0.9 }}
"path.alias" = {{ dictionary = "aliases", probability = 0.7 }}
"query.from" = {{ dictionary = "versions", probability = 0.9 }}
"query.to" = {{ dictionary = "versions", probability = 0.9 }}

[[operations]]
include-path = "/v1/uploads/{{id}}"
parameters = {{ id = "{upload}", Tus-Resumable = "1.0.0" }}
"""


def test_generated_requests_get_documented_answers(deployment, tmp_path):
    server = deployment.serve()
    server.publish("resnet", state(0), alias=["prod", "pinned-1"], **{"metric.loss": "NaN", "tag.team": "vision"})
    files = {"model.pt": saved(state(1)), "config.json": b"{}"}
    server.publish_files("resnet", files, dtype="fp16", alias="pinned-2", **{"metric.loss": 0.5})
    ok(server.post(f"{version_path('resnet')}/metrics", json=[{"name": "loss", "value": 0.5, "step": 1}]))
    (tmp_path / "checkpoint.pt").write_bytes(saved(state(2)))
    config = CONFIG.format(hooks=ROOT / "tests/support/schema_hooks.py", upload=begin(server, 1000))
    (tmp_path / "schemathesis.toml").write_text(config)

    options = f"""
        --checks {CHECKS} --phases {PHASES} --max-examples {EXAMPLES} --seed {SEED} --generation-database none
        --no-shrink --suppress-health-check all --max-redirects 0 --request-timeout 60 --warnings off --no-color
    """
    command = [sys.executable, "-m", "schemathesis.cli", "run", f"{server.url}/openapi.json", *options.split()]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    print(result.stdout, result.stderr)
    assert result.returncode == 0
    assert sample(server, "http_requests_total", route="/v1/models/{model}/versions/{ref}/download", status="200") > 0
    assert fsck(server)["ok"]
