"""What an operator looks at: tokens, gauges, the catalog's rows, and requests that are left half done."""

import contextlib
import hashlib
import http.client
import json
import random
import socket
from urllib.parse import urlsplit

import torch
from prometheus_client.parser import text_string_to_metric_families

from .checkpoints import raw
from .client import Client, ok, version_path

MIB = 1 << 20


def noise(size, seed=0):
    """A tensor of `size` bytes that no codec can shrink."""
    return torch.frombuffer(bytearray(random.Random(seed).randbytes(size)), dtype=torch.uint8)


def long_download(mebibytes):
    """Weights that are quick to publish and long to download: one tensor under many names."""
    return dict.fromkeys((f"body.{index}" for index in range(mebibytes)), noise(MIB))


def described(tensors):
    """Each tensor's dtype, shape and SHA-256, as JSON can hold them."""
    return {name: [str(t.dtype), list(t.shape), hashlib.sha256(raw(t)).hexdigest()] for name, t in tensors.items()}


def succeeded(result):
    assert result.returncode == 0, result.stderr
    return result.stdout


def mint(deployment, scope, *flags):
    """A new token's secret, from the command line."""
    return succeeded(deployment.run("token", "create", "--scope", scope, *flags)).removesuffix("\n")


def holder(admin, scope, **details):
    """A client with a new token, made through the API."""
    token = ok(admin.post("/v1/tokens", json={"scope": scope, **details}), 201).json()
    client = Client(admin.url, token["token"])
    client.token = token
    return client


def collect(server, **query):
    return ok(server.post("/v1/gc", **query)).json()


def delete(server, model, ref):
    ok(server.delete(version_path(model, ref)), 204)


def outlive_grace(deployment):
    """Make every deletion so old that the next collection purges its version."""
    deployment.sql("UPDATE versions SET deleted_at = 1 WHERE deleted_at IS NOT NULL")


def fsck(server):
    return ok(server.post("/v1/fsck")).json()


def numbers(server, model):
    return sorted(version["version"] for version in server.items(f"/v1/models/{model}/versions"))


def packs(deployment, folders=("packs/", "manifests/", "staged/")):
    """The size of every pack, by key."""
    return {key: size for key, size in deployment.objects().items() if key.startswith(folders)}


def recover(deployment, status=0):
    result = deployment.run("recover", "--json")
    assert result.returncode == status, result.stdout + result.stderr
    return json.loads(result.stdout)


def await_recorded(server):
    server.wait_until(lambda: server.json("/v1/stats")["unrecorded"] == 0, "the bucket to have everything")


def sample(server, name, **labels):
    """The sum of the Prometheus samples that have this name and these labels."""
    families = text_string_to_metric_families(ok(server.get("/metrics")).text)
    samples = [s for family in families for s in family.samples if s.name == f"statehouse_{name}"]
    assert samples, f"there is no metric {name}"
    return sum(s.value for s in samples if labels.items() <= s.labels.items())


def delta_chunks(deployment):
    """How many chunks are coded against another."""
    return int(deployment.sql("SELECT COUNT(*) FROM chunks WHERE base IS NOT NULL"))


class Exchange(http.client.HTTPConnection):
    """A request whose head is sent, and whose body and response move only when the test says so."""

    def __init__(self, server, method, path, headers=None):
        address = urlsplit(server.url)
        super().__init__(address.hostname, address.port)
        self.sock = socket.socket()
        self.sock.settimeout(60)
        # A fixed window, so that the kernel cannot take a whole download on the reader's behalf.
        self.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 256 << 10)
        self.sock.connect((self.host, self.port))
        self.putrequest(method, path)
        for name, value in (headers or {}).items():
            self.putheader(name, value)
        self.endheaders()

    def answer(self):
        """The status and the JSON body."""
        with contextlib.closing(self):
            response = self.getresponse()
            return response.status, json.load(response)


def half_published(server, model, body, query=""):
    """A publish that the server has admitted, with `body[len(body) // 2 :]` still to send."""
    before = sample(server, "uploads_in_progress")
    exchange = Exchange(server, "PUT", f"/v1/models/{model}/versions{query}", {"Content-Length": len(body)})
    exchange.send(body[: len(body) // 2])
    server.wait_until(lambda: sample(server, "uploads_in_progress") > before, "the upload to be admitted")
    return exchange
