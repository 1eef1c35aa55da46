"""`PUT` and `POST /v1/models/{model}/versions` with one file."""

import base64
import hashlib
import re
import socket
from datetime import UTC, datetime, timedelta
from urllib.parse import urlsplit

import pytest
import safetensors.torch
import torch
from support.checkpoints import Net, assert_same, cast, prefixed, randn, saved, state, stepped_adam
from support.client import curl, ok, problem, version_path
from support.process import wait_until


@pytest.fixture
def epoch_12(tmp_path):
    net = Net()
    checkpoint = {
        "epoch": 12,
        "state_dict": prefixed("module.", net.state_dict()),
        "optimizer": stepped_adam(net).state_dict(),
    }
    torch.save(checkpoint, tmp_path / "epoch_12.pt")
    return tmp_path / "epoch_12.pt"


def test_one_curl_publishes_a_ddp_checkpoint_as_fp16(server, model, epoch_12):
    query = "dtype=fp16&alias=staging&metric.top1=0.76&tag.team=vision&description=first+run"
    status, version = curl("-T", epoch_12, f"{server.url}/v1/models/{model}/versions?{query}")

    assert status == 201
    expected = {
        "model": model,
        "version": 1,
        "status": "ready",
        "format": "torch-zip",
        "step": 12,
        "metrics": {"top1": 0.76},
        "tags": {"team": "vision"},
        "aliases": ["staging"],
        "description": "first run",
        "parent": None,
        "warnings": [],
    }
    assert {field: version[field] for field in expected} == expected
    assert abs(datetime.fromisoformat(version["created_at"]) - datetime.now(UTC)) < timedelta(minutes=5)
    [file] = version["files"]
    assert file["size"] == epoch_12.stat().st_size
    assert file["sha256"] == hashlib.sha256(epoch_12.read_bytes()).hexdigest()
    assert version["weights"]["key"] == "state_dict"
    assert version["weights"]["tensors"] == 9
    assert version["weights"]["parameters"] == sum(t.numel() for t in state().values())
    assert version["weights"]["dtypes"] == {"F16": 8, "I64": 1}
    assert version["normalization"]["stripped"] == {"module": 9}
    assert version["normalization"]["cast"]["dtype"] == "F16"
    assert version["stored_bytes"] > 0
    assert server.version(model, "staging") == version

    weights = server.weights(model, "staging")
    assert_same(weights, cast(state(), torch.float16))
    Net(seed=1).half().load_state_dict(weights, strict=True)
    assert server.original(model) == epoch_12.read_bytes()


@pytest.mark.parametrize("way", ["trailing slash", "form"])
def test_curl_can_name_the_file(server, model, epoch_12, way):
    url = f"{server.url}/v1/models/{model}/versions"
    status, version = curl("-F", f"file=@{epoch_12}", url) if way == "form" else curl("-T", epoch_12, f"{url}/")
    assert status == 201
    assert [file["name"] for file in version["files"]] == ["epoch_12.pt"]
    assert ok(server.get(f"{version_path(model)}/files/epoch_12.pt")).content == epoch_12.read_bytes()
    assert_same(server.weights(model), state())


@pytest.mark.parametrize("way", [["-T", "-"], ["--data-binary", "@-"]], ids=["chunked", "post"])
def test_curl_can_send_from_a_pipe(server, model, way):
    weights = {"w": randn(700_001)}
    body = saved(weights)
    status, _ = curl(*way, f"{server.url}/v1/models/{model}/versions", input=body)
    assert status == 201
    assert_same(server.weights(model), weights)
    assert server.original(model) == body


def test_the_answer_locates_the_version_and_times_its_stages(server, model):
    response = ok(server.upload(model, state()), 201)
    assert response.headers["Location"] == version_path(model, 1)
    stages = response.headers["Server-Timing"].split(",")
    assert len(stages) >= 3
    for stage in stages:
        assert re.fullmatch(r"\s*[\w-]+;dur=\d+(\.\d+)?", stage)


def test_the_parent_defaults_to_the_latest_and_can_be_another_model(server, model):
    server.publish(model, state(0), alias="base")
    assert server.publish(model, state(1))["parent"] == f"{model}@1"
    assert server.publish(model, state(2))["parent"] == f"{model}@2"
    assert server.publish(f"{model}-tuned", state(3), parent=f"{model}@base")["parent"] == f"{model}@1"
    assert_same(server.weights(f"{model}-tuned"), state(3))
    problem(server.upload(model, state(4), parent=f"{model}@9"), 422, f"{model}@9")


@pytest.mark.parametrize(
    ("values", "query", "step"),
    [
        ({"epoch": 3, "global_step": 600}, {"step": 7}, 7),
        ({"epoch": 3, "global_step": 600}, {}, 600),
        ({"epoch": 3, "step": 500}, {}, 500),
        ({"epoch": 3, "iteration": 400}, {}, 400),
        ({"epoch": 3, "global_step": torch.tensor(300)}, {}, 300),
        ({"epoch": 3}, {}, 3),
        ({}, {}, None),
    ],
)
def test_the_step_is_the_one_given_else_the_files_own(embedded, model, values, query, step):
    assert embedded.publish(model, values | {"model": state()}, **query)["step"] == step


def sha256_parameter(body):
    return {"sha256": hashlib.sha256(body).hexdigest()}


def content_digest(body):
    return {"headers": {"Content-Digest": f"sha-256=:{base64.b64encode(hashlib.sha256(body).digest()).decode()}:"}}


@pytest.mark.parametrize("claim", [sha256_parameter, content_digest])
def test_a_claimed_digest_is_checked(server, model, claim):
    body = saved(state())
    problem(server.upload(model, body, **claim(b"other")), 422, hashlib.sha256(body).hexdigest())
    problem(server.get(version_path(model)), 404)
    server.publish(model, body, **claim(body))


def test_a_dry_run_reports_what_a_publish_would_and_stores_nothing(deployment, model):
    server = deployment.serve()
    before = server.json("/v1/stats"), deployment.objects()
    checkpoint = {"model": prefixed("module.", state()), "ema": state(1)}

    report = ok(server.upload(model, checkpoint, dry_run=True, dtype="fp16", alias="prod")).json()

    assert (server.json("/v1/stats"), deployment.objects()) == before
    assert server.items("/v1/models") == []
    version = server.publish(model, checkpoint, dtype="fp16")
    assert version["version"] == 1
    for field in ("key", "tensors", "parameters", "dtypes"):
        assert report["weights"][field] == version["weights"][field]
    assert report["normalization"]["stripped"] == {"module": 9}
    assert report["warnings"] == version["warnings"] != []


def test_a_dry_run_refuses_what_a_publish_would(embedded, model):
    problem(embedded.upload(model, {"w": torch.tensor([1e6, 1])}, dry_run=True, dtype="fp16"), 422, "`w`")


def test_refusals_leave_no_version_moved_alias_object_or_spool_file(deployment, model):
    server = deployment.serve()
    server.publish(model, state(), alias="prod")

    def everything():
        lists = ["/v1/models", f"/v1/models/{model}/versions", f"/v1/models/{model}/aliases/prod/history"]
        return [server.items(path) for path in lists], server.json("/v1/stats"), deployment.objects()

    before = everything()
    good = saved({"w": randn(400_000), "big": torch.tensor([1e6, 0])})
    refusals = [
        (good[:-100], {}),
        (b"", {}),
        (good, {"dtype": "fp16"}),
        (good, {"key": "absent"}),
        (good, {"dtype": "bf16", "keep": "absent"}),
        (good, sha256_parameter(b"other")),
        (saved({"module.w": randn(2), "w": randn(3)}), {}),
    ]
    for body, options in refusals:
        for name in (model, f"{model}-new"):
            assert 400 <= server.upload(name, body, alias="prod", **options).status_code < 500

    assert everything() == before
    wait_until(lambda: not deployment.spooled(), "the spool to empty")
    assert server.publish(model, good)["version"] == 2


def test_an_upload_that_breaks_off_leaves_nothing(embedded_deployment, model):
    server = embedded_deployment.serve()
    body = saved({"w": randn(3_000_000)})
    with socket.create_connection(("127.0.0.1", urlsplit(server.url).port)) as connection:
        head = f"PUT /v1/models/{model}/versions HTTP/1.1\r\nHost: localhost\r\n"
        head += f"Content-Length: {len(body) + 1}\r\n\r\n"
        connection.sendall(head.encode() + body)
        wait_until(embedded_deployment.spooled, "the upload to be spooled")
    wait_until(lambda: not embedded_deployment.spooled(), "the spool to empty")
    assert server.items("/v1/models") == []


def test_an_early_refusal_reaches_a_client_that_is_still_sending(embedded, model, tmp_path):
    (tmp_path / "large").write_bytes(bytes(64 << 20))
    url = f"{embedded.url}/v1/models/{model}/versions?dtpye=fp16"
    for expect in ("Expect: 100-continue", "Expect:"):
        status, body = curl("-H", expect, "-T", tmp_path / "large", url)
        assert status == 400 and "dtpye" in body["detail"]


def test_without_the_original_only_the_cast_weights_and_side_files_stay(server, model):
    files = {"last.pt": saved({"epoch": 4, "model": state(), "ema": state(1)}), "config.json": b"{}"}
    version = server.publish_files(model, files, dtype="fp16", keep_original=False)

    assert version["original_kept"] is False
    assert version["step"] == 4
    assert_same(server.weights(model), cast(state(), torch.float16))
    assert ok(server.get(f"{version_path(model)}/files/config.json")).content == b"{}"
    problem(server.get(f"{version_path(model)}/files/last.pt"), 410, "keep_original")
    for query in ({"dtype": "source"}, {"dtype": "bf16"}, {"key": "ema"}):
        problem(server.download(model, **query), 410, "keep_original")


def test_dropping_the_original_needs_a_cast(embedded, model):
    problem(embedded.upload(model, state(), keep_original=False), 400, "dtype")


def test_a_safetensors_file_is_published_like_any_other(server, model):
    body = safetensors.torch.save(prefixed("module.", state()), metadata={"format": "pt"})
    assert server.publish(model, body)["format"] == "safetensors"
    assert_same(server.weights(model), state())
    assert server.original(model) == body
