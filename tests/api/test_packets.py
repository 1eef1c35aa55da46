"""A client that lies can neither store a wrong chunk, nor learn of or obtain one that its token may not read."""

import struct

import pytest
import safetensors.torch
from support import packets
from support.checkpoints import raw
from support.client import Client, ok, problem, version_path
from support.operations import collect, fsck, holder, mint, packs
from support.packets import digest, policies

STEPS = [{"w": step["head.weight"]} for step in policies(2, seed=0)]
SECRET, CHILD = (raw(step["w"]) for step in STEPS)
FILE = safetensors.torch.save(STEPS[0])
HEADER = FILE[: -len(SECRET)]
# A sparse delta of no changes, which gives its base back.
NO_CHANGE = bytes([4, 2, 1, 7]) + bytes(20)


def publish(client, model, *chunks, body=None):
    body = packets.push(packets.raw(HEADER), *chunks) if body is None else body
    return client.post(f"/v1/models/{model}/versions", data=body, headers=packets.TYPE)


def missing(client, *chunks):
    return ok(client.post("/v1/chunks/missing", data=b"".join(map(digest, chunks)))).json()["missing"]


def pull(client, model, *held, **headers):
    answer = client.post(f"{version_path(model)}/download", data=b"".join(map(digest, held)), headers=headers)
    return packets.read(ok(answer).content)[-1]


@pytest.fixture
def admin(deployment):
    token = mint(deployment, "admin")
    return Client(deployment.serve("--auth").url, token)


def test_a_hash_reveals_and_grants_nothing_beyond_a_tokens_models(admin):
    outsider = holder(admin, "write", models=["open*"])
    named = packets.chunk(digest(SECRET), len(SECRET))
    as_base = packets.chunk(digest(SECRET), len(SECRET), NO_CHANGE, base=digest(SECRET))

    def probe():
        answers = [problem(publish(outsider, "open", it), 409, code="unknown_chunk") for it in (named, as_base)]
        return missing(outsider, SECRET), answers

    before = probe()
    admin.publish("secret", FILE)
    assert probe() == before and before[0] == [0]
    assert missing(admin, CHILD, SECRET) == [0]
    for index, chunk in enumerate((named, as_base)):
        ok(publish(admin, f"copy{index}", chunk), 201)
        assert admin.original(f"copy{index}") == FILE

    # The child is stored as a delta on the secret, which its reader could then work out.
    admin.publish("open", STEPS[1], parent="secret@1")
    assert probe() == before
    assert pull(admin, "open", SECRET).base == digest(SECRET)
    for headers in ({}, {"Statehouse-Base": "1"}):
        chunk = pull(outsider, "open", SECRET, **headers)
        assert chunk.base is None and chunk.hash == digest(CHILD) and len(chunk.encoded) > len(CHILD) / 2
    assert pull(outsider, "open", CHILD).encoded is None
    problem(outsider.post(f"{version_path('secret')}/download"), 403)

    reader = holder(admin, "read")
    assert pull(reader, "secret").hash == digest(SECRET)
    for path in ("/v1/chunks/missing", "/v1/models/m/versions/download", "/v1/models/m/drafts/d/publish"):
        problem(reader.post(path), 403)
    for model in ("secret", "copy0", "copy1"):
        ok(admin.delete(f"/v1/models/{model}"), 204)
    assert missing(admin, SECRET) == [0]


def test_a_clients_encoding_is_stored_only_if_its_token_is_for_all_models(admin):
    stored = admin.publish("first", FILE)["stored_bytes"]
    padded = packets.chunk(digest(SECRET), len(SECRET), pull(admin, "first").encoded + bytes(1000))
    ok(admin.delete("/v1/models/first"), 204)
    for client, added in ((holder(admin, "write", models=["m"]), 0), (holder(admin, "write"), 1000)):
        collect(admin, grace=0)
        assert ok(publish(client, "m", padded), 201).json()["stored_bytes"] == stored + added
        assert admin.original("m") == FILE and fsck(admin)["ok"]
        ok(admin.delete("/v1/models/m"), 204)


def test_what_a_broken_push_sent_is_kept_for_its_own_token_until_it_is_used(admin, deployment):
    sender, other = holder(admin, "write"), holder(admin, "write")
    named = packets.chunk(digest(SECRET), len(SECRET))
    problem(publish(sender, "m", body=packets.push(packets.raw(HEADER), packets.raw(SECRET))[:-33]), 400, "too soon")
    assert (missing(sender, SECRET), missing(other, SECRET)) == ([], [0])
    problem(publish(other, "m", named), 409, code="unknown_chunk")
    collect(admin, grace=0, sweep=True)
    ok(publish(sender, "m", named), 201)
    assert admin.original("m") == FILE and not packs(deployment, "staged/") and fsck(admin)["ok"]


def test_kept_chunks_expire_and_a_dry_run_keeps_none(embedded_deployment):
    server = embedded_deployment.serve("--upload-expiry", "2s")
    body = packets.push(packets.raw(SECRET))
    problem(server.post("/v1/models/m/versions", data=body, headers=packets.TYPE, dry_run=True), 422)
    assert missing(server, SECRET) == [0]
    problem(publish(server, "m", body=body), 422)
    assert packs(embedded_deployment)
    server.wait_until(lambda: missing(server, SECRET) == [0], "the chunk to expire")
    collect(server, grace=0)
    assert not packs(embedded_deployment)


WHOLE = packets.push(packets.raw(HEADER), packets.raw(CHILD))


@pytest.mark.parametrize(
    ("body", "status"),
    [
        pytest.param(packets.push(packets.chunk(digest(SECRET), len(SECRET), b"\0" + CHILD)), 422, id="other bytes"),
        pytest.param(packets.push(packets.chunk(digest(SECRET), len(SECRET), b"\x09")), 422, id="no codec"),
        pytest.param(packets.push(packets.chunk(digest(SECRET), len(SECRET), NO_CHANGE)), 422, id="no base"),
        pytest.param(packets.push(packets.chunk(digest(SECRET), (1 << 20) + 1, b"\0")), 400, id="too large"),
        pytest.param(packets.name("a") + struct.pack("<B32sII", 1, bytes(32), 9, 1 << 31), 400, id="too long"),
        pytest.param(WHOLE.replace(b"a.safetensors", b"b.safetensors"), 422, id="another name"),
        pytest.param(WHOLE + packets.raw(b"more"), 400, id="after the end"),
        pytest.param(WHOLE[:-1], 400, id="cut short"),
        pytest.param(WHOLE[len(packets.name("a.safetensors")) :], 400, id="no name"),
        pytest.param(packets.push(packets.raw(FILE), file="../a"), 400, id="a path outside"),
        pytest.param(FILE, 400, id="plain bytes"),
    ],
)
def test_a_wrong_push_stores_nothing(embedded, model, body, status):
    problem(publish(embedded, model, body=body), status)
    ok(embedded.get(f"/v1/models/{model}"), 404)
    assert missing(embedded, SECRET) == [0]


def test_names_count_against_the_limit_of_an_upload_and_a_draft_takes_one_file(embedded_deployment):
    server = embedded_deployment.serve("--max-upload", "1MB")
    server.publish("m", FILE)
    problem(publish(server, "m", *[packets.chunk(digest(SECRET), len(SECRET))] * 1000), 413)
    problem(publish(server, "m", packets.chunk(digest(SECRET), 5)), 422)
    problem(server.put("/v1/models/m/drafts/d/files/a", data=WHOLE, headers=packets.TYPE), 400)
    problem(server.post("/v1/chunks/missing", data=bytes(33)), 400, "32 bytes")
    ok(server.get("/v1/models/m/drafts/d"), 404)
