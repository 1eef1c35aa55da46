"""Every error is a problem document that names its cause, whichever layer finds it."""

import pytest
from support.checkpoints import state
from support.client import problem, version_path


@pytest.mark.parametrize("path", ["/v2/models", "/v1/model/x", "/v1/models/x/versions/1/absent"])
def test_an_unknown_route(embedded, path):
    problem(embedded.get(path), 404)


def test_a_wrong_method(embedded):
    response = embedded.delete("/v1/info")
    problem(response, 405)
    assert "GET" in response.headers["Allow"]


def test_every_documented_route_refuses_an_unknown_query_parameter(embedded, model):
    version = embedded.publish(model, state(), alias="prod")
    values = {"model": model, "ref": "1", "alias": "prod"}
    answers = {}
    for template, operations in embedded.json("/openapi.json")["paths"].items():
        if template.startswith("/v1/"):
            path = "/".join(values.get(s[1:-1], "1") if s.startswith("{") else s for s in template.split("/"))
            for method in operations.keys() - {"head", "options"}:
                response = embedded.request(method, path, headers={"Tus-Resumable": "1.0.0"}, json={}, misspelt=1)
                answers[method, template] = response.status_code, "misspelt" in response.text
    assert len(answers) > 15
    assert {route: answer for route, answer in answers.items() if answer != (400, True)} == {}
    assert embedded.version(model) == version


@pytest.mark.parametrize(
    ("query", "mention"),
    [
        ({"dtype": "int4"}, "fp16"),
        ({"dtype": ["fp16", "bf16"]}, "dtype"),
        ({"dtype": "fp16", "overflow": "wrap"}, "clamp"),
        ({"dtype": "fp16", "keep": "[a"}, "keep"),
        ({"keep": "fc.*"}, "dtype"),
        ({"step": "soon"}, "step"),
        ({"metric.top1": "high"}, "top1"),
        ({"tag.": "x"}, "tag"),
        ({"tag.a": "a\0"}, "NUL"),
        ({"description": "a\0"}, "NUL"),
        ({"dry_run": "perhaps"}, "dry_run"),
        ({"parent": "a b"}, "parent"),
        ({"sha256": "abc"}, "sha256"),
    ],
    ids=ascii,
)
def test_a_bad_publish_parameter(server, model, query, mention):
    problem(server.upload(model, state(), **query), 400, mention)


@pytest.mark.parametrize(
    ("route", "query", "mention"),
    [
        ("/1/download", {"format": "onnx"}, "safetensors"),
        ("/1/download", {"ties": "cut"}, "drop"),
        ("/1/tensors", {"cursor": "nonsense"}, "cursor"),
        ("", {"limit": 10_001}, "limit"),
        ("", {"limit": 0}, "limit"),
        ("", {"cursor": "nonsense"}, "cursor"),
        ("", {"sort": "colour"}, "sort"),
    ],
    ids=str,
)
def test_a_bad_read_parameter(embedded, model, route, query, mention):
    embedded.publish(model, state())
    problem(embedded.get(f"/v1/models/{model}/versions{route}", **query), 400, mention)


@pytest.mark.parametrize(
    ("body", "mention"),
    [("{", "JSON"), ('{"tag": {}}', "`tag`"), ('{"metrics": {"top1": []}}', "top1"), ('{"weights": {}}', "weights")],
)
def test_a_bad_json_body(embedded, model, body, mention):
    embedded.publish(model, state())
    problem(embedded.patch(version_path(model), data=body, headers={"Content-Type": "application/json"}), 400, mention)


@pytest.mark.parametrize("content_type", ["multipart/form-data", "multipart/form-data; boundary=x"])
def test_a_broken_form(embedded, model, content_type):
    body = b'--x\r\nContent-Disposition: form-data; name="file"; filename="a"\r\n\r\nno end'
    problem(embedded.upload(model, body, headers={"Content-Type": content_type}), 400, "multipart")
