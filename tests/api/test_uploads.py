"""Resumable uploads, driven by the tus project's own Python client and by single requests."""

import hashlib
import io
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.checkpoints import assert_same, saved, state
from support.client import Client, ok, problem, version_path
from support.operations import MIB, Exchange, collect, holder, mint, noise, packs
from support.tus import APPEND, TUS, append, begin, look_up, offset
from tusclient.client import TusClient


def uploader(server, body, upload=None, **options):
    url = upload and f"{server.url}/v1/uploads/{upload}"
    return TusClient(f"{server.url}/v1/uploads").uploader(file_stream=io.BytesIO(body), url=url, **options)


def upload_id(client):
    return client.url.rpartition("/")[2]


def test_a_real_client_resumes_after_a_cut_a_kill_and_on_another_replica(deployment, model):
    first, other, body = deployment.serve(), deployment.serve(), saved({"w": noise(2 * MIB)})
    client = uploader(first, body, chunk_size=300_000, metadata={"filename": "epoch 3.pt"})
    client.upload(stop_at=600_000)
    upload = upload_id(client)

    headers = APPEND | {"Upload-Offset": 600_000, "Content-Length": len(body) - 600_000}
    cut = Exchange(first, "PATCH", f"/v1/uploads/{upload}", headers)
    cut.send(body[600_000:712_345])
    cut.close()
    first.wait_until(lambda: offset(first, upload) == 712_345, "what arrived to be saved")
    first.kill()

    client = uploader(other, body, upload, chunk_size=300_000)
    assert client.offset == 712_345
    client.upload_chunk()
    problem(other.upload(model, b"", upload=upload), 409, "1012345", code="upload_offset")
    collect(other, grace=0, sweep=True)

    restarted = deployment.serve()
    uploader(restarted, body, upload).upload()
    digest = hashlib.sha256(body).hexdigest()
    version = other.publish(model, b"", upload=upload, sha256=digest)
    assert version["files"] == [{"name": "epoch 3.pt", "size": len(body), "sha256": digest}]

    assert ok(other.upload(model, b"", upload=upload)).json()["version"] == 1
    ok(other.delete(f"/v1/uploads/{upload}", headers=TUS), 204)
    assert look_up(other, upload).status_code == 404
    collect(other, grace=0)
    assert restarted.original(model) == body
    assert sum(packs(deployment).values()) < 1.01 * len(body)


def test_several_uploads_make_one_version(server, model):
    files, uploads = {"model.pt": saved(state()), "sub/config.json": b"{}", "empty.txt": b""}, []
    for name, body in files.items():
        client = uploader(server, body, metadata={"filename": name})
        client.upload()
        uploads.append(upload_id(client))
    server.publish(model, b"", upload=uploads)
    assert {name: ok(server.get(f"{version_path(model)}/files/{name}")).content for name in files} == files
    assert_same(server.weights(model), state())


def test_an_abandoned_upload_expires_and_is_collected(deployment, model):
    server = deployment.serve("--upload-expiry", "1500ms")
    upload = begin(server, 200_000)
    assert "Upload-Expires" in ok(append(server, upload, 0, noise(100_000).numpy().tobytes()), 204).headers
    assert sum(packs(deployment).values()) >= 100_000
    server.wait_until(lambda: look_up(server, upload).status_code == 404, "the upload to expire")
    problem(append(server, upload, 100_000, b"x"), 404)
    problem(server.upload(model, b"", upload=upload), 404, upload)
    collect(server, grace=0)
    assert packs(deployment) == {}


def test_of_two_appends_at_one_offset_only_one_counts(server, model):
    bodies = [saved(state(seed)) for seed in range(2)]
    upload = begin(server, len(bodies[0]))
    with ThreadPoolExecutor(2) as threads:
        statuses = list(threads.map(lambda body: append(server, upload, 0, body).status_code, bodies))
    assert sorted(statuses) == [204, 409]
    server.publish(model, b"", upload=upload)
    assert server.original(model) == bodies[statuses.index(204)]


def test_requests_that_break_the_protocol_change_nothing(embedded):
    upload = begin(embedded, 10)
    path = f"/v1/uploads/{upload}"
    ok(append(embedded, upload, 0, b"abcd"), 204)
    problem(append(embedded, upload, 0, b"abcd"), 409, "4 of its 10")
    problem(append(embedded, upload, 5, b"f"), 409)
    problem(append(embedded, upload, -1, b"f"), 400, "Upload-Offset")
    problem(append(embedded, upload, 4, b"efghijk"), 400, "10 bytes")
    problem(append(embedded, upload, 4, iter([b"efghijk"])), 400, "10 bytes")
    problem(embedded.patch(path, data=b"e", headers=TUS | {"Upload-Offset": "4"}), 415)
    outdated = embedded.delete(path, headers={"Tus-Resumable": "0.2.2"})
    problem(outdated, 412)
    assert outdated.headers["Tus-Version"] == "1.0.0"
    assert offset(embedded, upload) == 4


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({}, 400),
        ({"Upload-Length": str(2**60)}, 413),
        ({"Upload-Length": "1", "Upload-Metadata": "filename !"}, 400),
        ({"Upload-Length": "1", "Upload-Metadata": "filename Li4vYQ=="}, 400),
    ],
    ids=["no length", "too long", "not base64", "parent folder"],
)
def test_an_upload_that_cannot_be_begun(embedded, headers, status):
    problem(embedded.post("/v1/uploads", headers=TUS | headers), status)


def test_the_protocol_is_described(embedded):
    headers = ok(embedded.request("OPTIONS", "/v1/uploads"), 204).headers
    assert set(headers["Tus-Extension"].split(",")) == {"creation", "expiration", "termination"}
    assert int(headers["Tus-Max-Size"]) == embedded.json("/v1/info")["limits"]["upload_bytes"]


def test_an_upload_belongs_to_the_token_that_began_it(embedded_deployment, model):
    owner = Client(embedded_deployment.serve("--auth").url, mint(embedded_deployment, "admin"))
    other, body = holder(owner, "write"), saved(state())
    upload = begin(owner, len(body))
    problem(append(other, upload, 0, body), 404)
    ok(append(owner, upload, 0, body), 204)
    problem(other.upload(model, b"", upload=upload), 404)
    problem(other.delete(f"/v1/uploads/{upload}", headers=TUS), 404)
    owner.publish(model, b"", upload=upload)


def test_the_tail_of_a_file_is_not_taken_for_the_whole(embedded, model):
    body = saved(state())
    headers = {"Content-Range": f"bytes 100-{len(body) - 1}/{len(body)}"}
    problem(embedded.upload(model, body[100:], headers=headers), 400, "Content-Range", "/v1/uploads")
    problem(embedded.get(f"/v1/models/{model}"), 404)
