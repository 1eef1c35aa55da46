"""`--hf-upstream`, against a second local server, and a local stand-in for a hub that redirects to its store."""

import contextlib
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler
from pathlib import Path

import pytest
import safetensors.torch
from huggingface_hub import HfFileSystem, errors
from support.checkpoints import assert_same, randn, saved, state
from support.client import Client, ok, problem
from support.hub import commit, hub, resolve, snapshot, weights
from support.operations import mint
from support.process import free_ports
from support.stand_in import serving


class Stranger(BaseHTTPRequestHandler):
    def answer(self):
        self.server.requests.append((self.path, dict(self.headers)))
        if "/resolve/" in self.path:
            headers = {
                "Location": "/store/blob",
                "X-Repo-Commit": "c" * 40,
                "X-Linked-Etag": '"abc"',
                "X-Xet-Hash": "x",
            }
        else:
            headers = {"ETag": '"store"', "Content-Type": "text/html", "Set-Cookie": "a=b"}
        self.send_response(302 if "Location" in headers else 200)
        for name, value in (headers | {"Content-Length": "5"}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else b"bytes")

    do_GET = do_HEAD = do_POST = answer

    def log_message(self, *_):
        pass


@pytest.fixture
def stranger():
    with serving(Stranger) as server:
        server.requests = []
        yield server


def test_a_name_that_is_not_ours_loads_from_upstream(deployment, embedded, model, tmp_path):
    embedded.publish_files(f"{model}%2Fnet", {"w.pt": saved(state(1)), "config.json": b"{}"})
    for index in range(51):
        embedded.publish(model, {"w": randn(1, seed=index)})
    server = deployment.serve("--hf-upstream", f"{embedded.url}/hf")
    files = snapshot(server, f"{model}/net", tmp_path)
    assert_same(safetensors.torch.load(files["model.safetensors"]), state(1))
    assert ok(resolve(server, f"{model}/net", "config.json", headers={"Range": "bytes=1-"}), 206).content == b"}"
    assert HfFileSystem(endpoint=f"{server.url}/hf", token=False).read_text(f"{model}/net/config.json") == "{}"
    link = server.get(f"/hf/api/models/{model}/commits/main").headers["Link"]
    assert link.startswith(f"<{server.url}/hf/") and len(hub(server).list_repo_commits(model)) == 51
    with pytest.raises(errors.RemoteEntryNotFoundError):
        hub(server).hf_hub_download(f"{model}/net", "absent.json", cache_dir=tmp_path)
    with pytest.raises(errors.RepositoryNotFoundError):
        commit(server, f"{model}/net", {"a.txt": b"a"})

    server.publish(model, state(2))
    assert_same(weights(server, model), state(2))
    server.publish(f"{model}%2Fother", state())
    problem(resolve(server, f"{model}/net", "config.json"), 404, code="model_not_found")


def test_neither_our_names_nor_our_tokens_go_upstream(embedded_deployment, stranger, tmp_path):
    token = mint(embedded_deployment, "admin")
    server = embedded_deployment.serve("--auth", "--hf-upstream", f"http://127.0.0.1:{stranger.server_port}")
    client = Client(server.url, token)
    for name in ("team%2Fnet", "gone"):
        client.publish(name, state())
    ok(client.delete("/v1/models/gone"), 204)
    for name in ("team/typo", "TEAM/net", "team%2Ftypo", "gone", "_/absent"):
        problem(resolve(client, name, "config.json"), 404, code="model_not_found")
    problem(resolve(server, "public/net", "config.json"), 401)
    escape = "/hf/public/net/resolve/main/%2e%2e/%2e%2e/%2e%2e/%2e%2e/team/typo/resolve/main/a"
    with contextlib.closing(HTTPConnection(server.url.removeprefix("http://"))) as raw:
        raw.request("GET", escape, headers=client.headers)
        assert raw.getresponse().status == 400
    assert stranger.requests == []

    path = hub(server, token).hf_hub_download("public/net", "file.bin", cache_dir=tmp_path)
    assert Path(path).read_bytes() == b"bytes" and "c" * 40 in path
    answer = ok(resolve(client, "public/net", "page.html", headers={"Cookie": f"statehouse_token={token}"}))
    assert answer.headers["Content-Type"] == "application/octet-stream"
    assert not {"set-cookie", "x-xet-hash", "location"} & {name.lower() for name in answer.headers}
    assert "/store/blob" in dict(stranger.requests) and token not in repr(stranger.requests)


def test_an_upstream_that_is_away_or_leads_back_is_an_error(embedded_deployment):
    own, closed = free_ports(2)
    circular = embedded_deployment.serve("--hf-upstream", f"127.0.0.1:{own}/hf", listen=f"127.0.0.1:{own}")
    assert ok(resolve(circular, "public/net", "a"), 404).headers["X-Error-Code"] == "RepoNotFound"
    away = embedded_deployment.serve("--hf-upstream", f"127.0.0.1:{closed}")
    problem(resolve(away, "public/net", "a"), 502, "cannot be reached")
