"""Health, `/v1/info` and the OpenAPI document."""

import json
import re
import tomllib

from support.client import ok
from support.deployment import ROOT


def test_health_and_readiness(server):
    ok(server.get("/healthz"))
    ok(server.get("/readyz"))


def test_info_states_the_version_and_formats(server):
    info = server.json("/v1/info")
    assert info["version"] == tomllib.loads((ROOT / "Cargo.toml").read_text())["package"]["version"]
    assert {"torch-zip", "torch-legacy", "safetensors"} <= set(info["formats"])


def test_the_committed_openapi_document_is_the_served_one(embedded):
    committed = json.loads((ROOT / "openapi/openapi.json").read_text())
    assert embedded.json("/openapi.json") == committed, "save the served /openapi.json as openapi/openapi.json"


def test_every_reference_in_the_openapi_document_resolves(embedded):
    document = embedded.json("/openapi.json")
    references = set(re.findall(r'"\$ref": "#/components/(\w+)/([^"]+)"', json.dumps(document)))
    assert references
    assert {(kind, name) for kind, name in references if name not in document["components"].get(kind, {})} == set()


def test_every_operation_has_a_summary_its_own_id_and_its_path_parameters(embedded):
    ids = []
    for path, operations in embedded.json("/openapi.json")["paths"].items():
        for method, operation in operations.items():
            assert operation.get("summary"), (method, path)
            declared = {p["name"] for p in operation.get("parameters", []) if p["in"] == "path"}
            assert declared == set(re.findall(r"{(\w+)}", path)), (method, path)
            ids.append(operation["operationId"])
    assert len(ids) == len(set(ids)) > 0
