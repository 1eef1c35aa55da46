"""Signed links, and `torch.hub` as their client."""

import base64
import time

import pytest
import requests
import safetensors.torch
import torch
from support.checkpoints import Net, assert_same, cast, prefixed, randn, saved, state
from support.client import Client, ok, problem, version_path


def sign(client, model, ref="latest", **query):
    return ok(client.post(f"{version_path(model, ref)}/links", **query)).json()


def follow(link, **options):
    return requests.get(link["url"], timeout=60, **options)


def private(deployment):
    """A server that asks for tokens, and a client that is its admin."""
    admin = deployment.run("token", "create", "--scope", "admin").stdout.strip()
    server = deployment.serve("--auth")
    return server, Client(server.url, admin)


def reader(admin, **fields):
    made = ok(admin.post("/v1/tokens", json={"scope": "read"} | fields), 201).json()
    return made["id"], Client(admin.url, made["token"])


def wait_for_refusal(link):
    deadline = time.monotonic() + 30
    while (answer := follow(link)).ok and time.monotonic() < deadline:
        time.sleep(0.1)
    return answer


def test_torch_hub_loads_from_a_private_registry_and_never_from_a_stale_cache(deployment, tmp_path):
    _, admin = private(deployment)
    _, user = reader(admin)

    def load(model, **query):
        url = sign(user, model, "prod", format="pt", **query)["url"]
        return torch.hub.load_state_dict_from_url(url, model_dir=tmp_path, progress=False, weights_only=True)

    for seed, model in enumerate(["a", "b", "a"]):
        admin.publish(model, {"state_dict": prefixed("module.", state(seed))}, alias="prod")
        net, x = Net(99).eval(), randn(2, 3, 5, 5)
        net.load_state_dict(load(model), strict=True)
        assert torch.equal(net(x), Net(seed).eval()(x))
    assert_same(load("a", dtype="fp16"), cast(state(2), torch.float16))
    assert_same(load("a"), state(2))
    assert len(list(tmp_path.iterdir())) == 4, "a second link to the same content uses the cache"


def test_a_link_is_the_download_of_the_version_that_it_was_made_for(server, model):
    server.publish(model, state(1), alias="prod")
    query = {"dtype": "mixed16", "include": ["fc.*", "bn.*"], "format": "npz"}
    link, download = sign(server, model, "prod", **query), ok(server.download(model, **query))
    server.publish(model, state(2), alias="prod")
    answer = ok(follow(link))
    assert answer.content == download.content and answer.headers["ETag"] == download.headers["ETag"]
    assert (link["version"], link["size"], link["url"]) == (1, len(download.content), server.url + link["path"])
    assert ok(follow(link, headers={"Range": "bytes=7-"}), 206).content == download.content[7:]
    assert ok(server.head(link["path"])).headers["Content-Length"] == str(link["size"])
    assert ok(follow(sign(server, model, 1, format="original"))).content == saved(state(1))
    ok(server.delete(version_path(model, 1)), 204)
    problem(follow(link), 404)


def test_a_changed_link_is_refused(embedded, embedded_deployment, model):
    embedded.publish(model, state(1))
    embedded.publish(model, state(2))
    path, other = (sign(embedded, model, number)["path"] for number in (1, 2))
    token, name = path.split("/")[2:]
    grant = base64.urlsafe_b64decode(token + "==")
    edited = base64.urlsafe_b64encode(grant.replace(f"{model}@1".encode(), f"{model}@2".encode())).rstrip(b"=")
    assert edited.decode() != token
    for changed in (f"{edited.decode()}/{other.split('/')[3]}", f"{token[:-4]}/{name}", f"{token}/w.pt", "%ff/w.pt"):
        problem(embedded.get(f"/signed/{changed}"), 403, code="invalid_link")
    problem(embedded.get(path, dtype="fp16"), 400, "dtype")
    problem(embedded_deployment.serve().get(path), 403, code="invalid_link")


def test_a_link_ends_with_its_time_or_its_token(embedded_deployment):
    server, admin = private(embedded_deployment)
    admin.publish("m", state())
    (token, user), (_, brief) = reader(admin), reader(admin, expires="3s")
    by_brief_token, short, long = sign(brief, "m"), sign(user, "m", expires="3s"), sign(user, "m", expires="30d")
    assert_same(safetensors.torch.load(ok(follow(short)).content), state())
    problem(wait_for_refusal(short), 403, short["expires_at"], code="link_expired")
    problem(wait_for_refusal(by_brief_token), 403, code="link_revoked")
    ok(follow(long))
    ok(admin.delete(f"/v1/tokens/{token}"), 204)
    problem(follow(long), 403, code="link_revoked")
    assert long["path"].split("/")[2] not in server.log
    assert [entry["action"] for entry in admin.items("/v1/audit")].count("link.create") == 3


def test_signing_takes_a_token_that_reaches_the_model(embedded_deployment):
    server, admin = private(embedded_deployment)
    admin.publish("m", state())
    problem(server.post(f"{version_path('m')}/links"), 401)
    problem(reader(admin, models=["other-*"])[1].post(f"{version_path('m')}/links"), 403)


def test_a_link_survives_a_restart_but_not_the_closing_of_an_open_server(embedded_deployment):
    server = embedded_deployment.serve()
    server.publish("m", state())
    path = sign(server, "m")["path"]
    server.kill()
    server = embedded_deployment.serve()
    ok(server.get(path))
    server.kill()
    problem(private(embedded_deployment)[0].get(path), 403, code="link_revoked")


def test_the_url_is_the_one_that_a_proxy_was_asked_for(embedded, model):
    embedded.publish(model, state())
    link = sign(embedded, model, headers={"Host": "localhost:8443", "X-Forwarded-Proto": "https"})
    assert link["url"] == "https://localhost:8443" + link["path"]


@pytest.mark.parametrize(
    "request_, status, mention",
    [
        ({"expires": "31d"}, 400, "expires"),
        ({"expires": "0s"}, 400, "expires"),
        ({"expires": "soon"}, 400, "expires"),
        ({"expires": ["1h", "2h"]}, 400, "once"),
        ({"fromat": "pt"}, 400, "fromat"),
        ({"json": {"format": "pt"}}, 400, "format"),
        ({"include": ["huge"] * 1000}, 400, "too long"),
        ({"include": "absent.*"}, 422, "absent"),
        ({"dtype": "fp16"}, 422, "overflow"),
    ],
)
def test_a_link_that_could_not_work_is_not_signed(embedded, model, request_, status, mention):
    embedded.publish(model, {"huge": torch.tensor([1e6])})
    problem(embedded.post(f"{version_path(model)}/links", **request_), status, mention)
