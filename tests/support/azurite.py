"""Azurite, Microsoft's emulator of Azure Blob Storage, on a loopback port and with an account of the test's own."""

import base64
import contextlib
import hmac
import os
import secrets
import tempfile
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote
from xml.etree import ElementTree

import requests

from .process import Process, free_ports
from .services import BUCKET, CACHE

ACCOUNT = "test"


@dataclass
class Azurite:
    endpoint: str
    key: str
    scheme = "az"

    @property
    def env(self):
        return {
            "AZURE_STORAGE_ENDPOINT": f"{self.endpoint}/{ACCOUNT}",
            "AZURE_STORAGE_ACCOUNT_NAME": ACCOUNT,
            "AZURE_STORAGE_ACCOUNT_KEY": self.key,
            "AZURE_ALLOW_HTTP": "true",
        }

    def _request(self, method, path="", body=None, **query):
        """A request to the container, under an account-wide shared access signature."""
        grant = {"sp": "rwdlc", "ss": "b", "srt": "sco", "se": "2999-01-01T00:00:00Z", "sv": "2019-12-12"}
        signed = "\n".join([ACCOUNT, grant["sp"], grant["ss"], grant["srt"], "", grant["se"], "", "", grant["sv"], ""])
        signature = base64.b64encode(hmac.digest(base64.b64decode(self.key), signed.encode(), "sha256"))
        response = requests.request(
            method,
            f"{self.endpoint}/{ACCOUNT}/{BUCKET}{quote(path)}",
            params=grant | {"sig": signature} | query,
            headers={"x-ms-blob-type": "BlockBlob"},
            data=body,
            timeout=30,
        )
        response.raise_for_status()
        return response.content

    def get(self, key):
        return self._request("GET", f"/{key}")

    def put(self, key, data):
        self._request("PUT", f"/{key}", data)

    def delete(self, key):
        self._request("DELETE", f"/{key}")

    def sizes(self, prefix):
        listing = ElementTree.fromstring(self._request("GET", restype="container", comp="list", prefix=f"{prefix}/"))
        assert not listing.findtext("NextMarker")
        return {
            blob.findtext("Name").removeprefix(f"{prefix}/"): int(blob.findtext("Properties/Content-Length"))
            for blob in listing.iter("Blob")
        }


@contextlib.contextmanager
def run_azurite():
    with tempfile.TemporaryDirectory(prefix="statehouse-azurite-") as home:
        (port,) = free_ports(1)
        azurite = Azurite(f"http://127.0.0.1:{port}", base64.b64encode(secrets.token_bytes(32)).decode())
        options = f"--blobHost 127.0.0.1 --blobPort {port} --inMemoryPersistence --disableTelemetry --silent"
        command = [CACHE / "statehouse/azurite/node_modules/.bin/azurite-blob", *options.split()]
        env = os.environ | {"AZURITE_ACCOUNTS": f"{ACCOUNT}:{azurite.key}"}
        process = Process(command, Path(home) / "azurite", cwd=home, env=env)
        try:
            process.wait_until(lambda: "successfully listens" in process.output, "Azurite to start")
            azurite._request("PUT", restype="container")
            yield azurite
        finally:
            process.kill()
