"""Health, `/v1/info` and the OpenAPI document."""

import json
import re
import tomllib

from support.checkpoints import state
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


def test_a_client_that_sends_the_documents_defaults_changes_nothing(embedded, model):
    schemas = embedded.json("/openapi.json")["components"]["schemas"]
    path = f"/v1/models/{model}"
    embedded.publish(model, state(), description="kept", alias="prod")
    ok(embedded.patch(path, json={"description": "kept", "retention": {"keep_last": 9}}))
    for method, route, schema, given in [
        ("PATCH", path, "ModelPatch", {}),
        ("PATCH", f"{path}/versions/1", "VersionPatch", {}),
        ("PUT", f"{path}/aliases/prod", "AliasRequest", {"version": 1}),
    ]:
        fields = schemas[schema]["properties"]
        defaults = {name: field["default"] for name, field in fields.items() if "default" in field}
        before = embedded.json(route)
        assert ok(embedded.request(method, route, json=defaults | given)).json() == before


def test_the_document_lists_the_headers_that_are_sent(embedded, model):
    paths = embedded.json("/openapi.json")["paths"]
    usual = {"content-type", "content-length", "transfer-encoding", "date", "x-content-type-options"}
    tus = {"Tus-Resumable": "1.0.0", "Upload-Length": "1"}
    download = "/v1/models/{model}/versions/{ref}/download"
    for path, response in [
        ("/v1/models/{model}/versions", embedded.upload(model, state())),
        (download, embedded.download(model)),
        (download, embedded.download(model, headers={"Range": "bytes=0-1"})),
        (download, embedded.download(model, headers={"Range": "bytes=999999-"})),
        (download, embedded.post(download.format(model=model, ref=1))),
        ("/v1/uploads", embedded.post("/v1/uploads", headers=tus)),
    ]:
        listed = paths[path][response.request.method.lower()]["responses"][str(response.status_code)]["headers"]
        assert set(map(str.lower, listed)) - usual == set(map(str.lower, response.headers)) - usual, path
