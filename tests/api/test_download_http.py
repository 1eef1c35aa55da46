"""How downloads are served: lengths, validators, ranges and file names."""

import hashlib
import random
import re
import subprocess

import pytest
from support.checkpoints import randn, saved, state
from support.client import ok, problem, version_path

BODY = saved({"model": {"wide": randn(600_001), "turned": randn(300, 301).t()} | state(), "ema": state(1)})
VIEWS = [
    "download",
    "download?dtype=fp16",
    "download?format=pt",
    "download?format=pt&dtype=bf16",
    "download?format=npz",
    "download?format=original",
    "files/last.pt",
]


@pytest.fixture
def base(server, model):
    server.publish_files(model, {"last.pt": BODY})
    return version_path(model, 1)


def file_name(response):
    return re.search(r'filename="([^"]+)"', response.headers["Content-Disposition"])[1]


@pytest.mark.parametrize("view", VIEWS)
def test_head_and_any_range_agree_with_the_whole(server, base, view):
    path = f"{base}/{view}"
    head, tail = ok(server.head(path)), ok(server.get(path, headers={"Range": "bytes=-300"}), 206)
    response = ok(server.get(path))
    whole, size = response.content, len(response.content)
    assert tail.content == whole[-300:]
    assert int(response.headers["Content-Length"]) == size
    assert re.fullmatch(r'"[\w-]+"', response.headers["ETag"])
    assert response.headers["Accept-Ranges"] == "bytes"
    for header in ("Content-Length", "Content-Type", "Content-Disposition", "ETag"):
        assert head.headers[header] == response.headers[header]

    generator = random.Random(view)
    spans = [(0, 0), (size - 1, size - 1), (2**20 - 3, 2**20 + 1001), (0, size - 1)]
    spans += [sorted(generator.sample(range(size), 2)) for _ in range(6)]
    for first, last in spans:
        part = ok(server.get(path, headers={"Range": f"bytes={first}-{last}"}), 206)
        assert part.headers["Content-Range"] == f"bytes {first}-{last}/{size}"
        assert part.headers["ETag"] == response.headers["ETag"]
        same = part.content == whole[first : last + 1]
        assert same, (first, last)


def test_ranges_at_and_past_the_end(server, base):
    def get(span):
        return server.get(f"{base}/files/last.pt", headers={"Range": span})

    size = len(BODY)
    assert ok(get(f"bytes={size - 5}-"), 206).content == BODY[-5:]
    assert ok(get(f"bytes={size - 5}-{size + 99}"), 206).content == BODY[-5:]
    assert len(ok(get(f"bytes=-{size + 99}"), 206).content) == size
    assert len(ok(get("rows=1-2")).content) == size
    beyond = get(f"bytes={size}-")
    problem(beyond, 416)
    assert beyond.headers["Content-Range"] == f"bytes */{size}"


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"If-None-Match": "{etag}"}, 304),
        ({"If-None-Match": '"other", W/{etag}'}, 304),
        ({"If-None-Match": "*"}, 304),
        ({"If-None-Match": '"other"'}, 200),
        ({"If-Match": "{etag}"}, 200),
        ({"If-Match": '"other"'}, 412),
        ({"If-Range": "{etag}", "Range": "bytes=5-"}, 206),
        ({"If-Range": '"other"', "Range": "bytes=5-"}, 200),
    ],
    ids=str,
)
def test_conditional_requests(embedded, model, headers, status):
    embedded.publish(model, state())
    etag = embedded.download(model).headers["ETag"]
    ok(embedded.download(model, headers={name: value.format(etag=etag) for name, value in headers.items()}), status)


def test_a_moved_alias_does_not_validate_the_old_download(server, model):
    server.publish(model, state(0), alias="prod")
    old = server.download(model, "prod")
    server.publish(model, state(1), alias="prod")
    new = ok(server.download(model, "prod", headers={"If-None-Match": old.headers["ETag"]}))
    assert new.content != old.content
    assert file_name(new) != file_name(old)
    assert server.download(model, 1).headers["ETag"] == old.headers["ETag"]


def test_different_content_has_a_different_etag_file_name_and_digest(server, base):
    queries = [{}, {"format": "pt"}, {"format": "npz"}, {"format": "original"}, {"dtype": "fp16"}, {"dtype": "bf16"}]
    queries += [{"dtype": "fp16", "keep": "fc.*"}, {"include": "fc.*"}, {"exclude": "fc.*"}, {"key": "ema"}]
    responses = [ok(server.get(f"{base}/download", **query)) for query in queries]
    assert len({response.headers["ETag"] for response in responses}) == len(queries)
    assert len({file_name(response) for response in responses}) == len(queries)
    assert [file_name(response).rsplit(".")[-1] for response in responses[:3]] == ["safetensors", "pt", "npz"]
    for query, response in 2 * list(zip(queries, responses, strict=True)):
        digest = server.json(f"{base}/download/sha256", **query)
        assert digest["sha256"] == hashlib.sha256(response.content).hexdigest()


@pytest.mark.parametrize("format", ["safetensors", "pt", "npz"])
def test_both_back_ends_serve_the_same_bytes(embedded, postgres_s3, model, format):
    digests = set()
    for server in (embedded, postgres_s3):
        server.publish(model, BODY)
        digests.add(hashlib.sha256(ok(server.download(model, format=format, dtype="fp16")).content).hexdigest())
    assert len(digests) == 1


def test_curl_resumes_a_download(server, base, tmp_path):
    path = f"{base}/download?format=pt&dtype=fp16"
    whole = ok(server.get(path)).content
    (tmp_path / "partial").write_bytes(whole[:700_001])
    subprocess.run(["curl", "-sSf", "-C", "-", "-o", tmp_path / "partial", server.url + path], check=True)
    assert (tmp_path / "partial").read_bytes() == whole
