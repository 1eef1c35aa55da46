"""A thin HTTP client. Keyword arguments are query parameters; lists repeat, and booleans are lower-case."""

import functools
import json
import re
import subprocess
from pathlib import Path
from urllib.parse import urlsplit

import requests
import safetensors.torch

from .checkpoints import saved


def ok(response, status=200):
    assert response.status_code == status, f"{response.status_code} from {response.url}: {response.text[:2000]}"
    return response


@functools.cache
def operations():
    """Each documented operation, after its method and a pattern of its path."""
    paths = json.loads((Path(__file__).resolve().parents[2] / "openapi/openapi.json").read_text())["paths"]
    patterns = {path: re.sub(r"\{\w+}", "[^/]+", path.replace("{name}", ".+")) for path in paths}
    return [(method.upper(), patterns[path], found) for path in paths for method, found in paths[path].items()]


def assert_documented(response, code):
    asked = response.request
    for method, pattern, operation in operations():
        if method == asked.method and re.fullmatch(pattern, urlsplit(asked.url).path) and code != "no_route":
            codes = operation["responses"].get(str(response.status_code), {}).get("x-codes", [])
            assert code in codes, f"{operation['operationId']} does not list {response.status_code} {code}"


def problem(response, status, *mentions, code=None):
    """Assert that the response is an RFC 9457 problem whose detail has each of `mentions`, in any case, and that
    the OpenAPI document lists for its route."""
    body = ok(response, status).json()
    assert response.headers["Content-Type"] == "application/problem+json"
    assert body["status"] == status and body["code"] and body["title"] and body["detail"], body
    assert code in (None, body["code"]), body
    assert_documented(response, body["code"])
    for mention in mentions:
        assert mention.lower() in body["detail"].lower(), f"{mention!r} is not in {body}"
    return body


def version_path(model, ref="latest"):
    return f"/v1/models/{model}/versions/{ref}"


class Client:
    def __init__(self, url, token=None):
        self.url = url
        self.headers = {"Authorization": f"Bearer {token}"} if token else {}

    def request(self, method, path, /, *, headers=None, data=None, json=None, files=None, stream=False, **query):
        params = {name: str(value).lower() if isinstance(value, bool) else value for name, value in query.items()}
        return requests.request(
            method,
            self.url + path,
            params=params,
            headers=self.headers | (headers or {}),
            data=data,
            json=json,
            files=files,
            stream=stream,
            timeout=120,
        )

    def get(self, path, /, **options):
        return self.request("GET", path, **options)

    def head(self, path, /, **options):
        return self.request("HEAD", path, **options)

    def put(self, path, /, **options):
        return self.request("PUT", path, **options)

    def post(self, path, /, **options):
        return self.request("POST", path, **options)

    def patch(self, path, /, **options):
        return self.request("PATCH", path, **options)

    def delete(self, path, /, **options):
        return self.request("DELETE", path, **options)

    def json(self, path, /, **options):
        return ok(self.get(path, **options)).json()

    def items(self, path, /, **query):
        """Every item of a list, across its pages."""
        page = self.json(path, **query)
        items = page["items"]
        while page["next"] is not None:
            page = self.json(path, **query, cursor=page["next"])
            items += page["items"]
        return items

    def upload(self, model, checkpoint, /, **options):
        """Send one raw file: bytes as they are, anything else through `torch.save`. Returns the response."""
        body = checkpoint if isinstance(checkpoint, bytes) else saved(checkpoint)
        return self.put(f"/v1/models/{model}/versions", data=body, **options)

    def upload_files(self, model, files, /, **options):
        """Send `{name: bytes}` as a multipart form. Returns the response."""
        parts = [("file", part) for part in files.items()]
        return self.post(f"/v1/models/{model}/versions", files=parts, **options)

    def publish(self, model, checkpoint, /, **options):
        """`upload`, which must make a new version. Returns the version."""
        return ok(self.upload(model, checkpoint, **options), 201).json()

    def publish_files(self, model, files, /, **options):
        return ok(self.upload_files(model, files, **options), 201).json()

    def version(self, model, ref="latest"):
        return self.json(version_path(model, ref))

    def tensors(self, model, ref="latest", /, **query):
        """The rows of `/tensors`, by name."""
        return {row["name"]: row for row in self.items(f"{version_path(model, ref)}/tensors", **query)}

    def download(self, model, ref="latest", /, **options):
        """The response to a download, unchecked."""
        return self.get(f"{version_path(model, ref)}/download", **options)

    def weights(self, model, ref="latest", /, **options):
        """A safetensors download, as PyTorch tensors."""
        return safetensors.torch.load(ok(self.download(model, ref, **options)).content)

    def original(self, model, ref="latest"):
        return ok(self.download(model, ref, format="original")).content


def curl(*arguments, **options):
    """Run curl as the README does. Returns the status and the JSON body."""
    command = ["curl", "-sS", "-m", "120", "-w", "%{http_code}", *map(str, arguments)]
    output = subprocess.run(command, capture_output=True, check=True, **options).stdout
    return int(output[-3:]), json.loads(output[:-3])


def warned(version):
    """Every warning's message, as one text."""
    return "\n".join(warning["message"] for warning in version["warnings"])


def warning_codes(answer):
    return [warning["code"] for warning in answer["warnings"]]
