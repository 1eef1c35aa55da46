"""Who gets in, what they may do, and what is written down about it."""

import contextlib
import json
import re

import pytest
from support.checkpoints import assert_same, state
from support.client import Client, ok, problem, version_path
from support.deployment import Deployment
from support.operations import holder, mint, sample, succeeded
from support.process import wait_until

PUBLIC = {("GET", "/healthz"), ("GET", "/readyz")}
UNDOCUMENTED = ["/", "/models/x", "/hf/api/models/x", "/no/such/path", "/v1/models/x/versions/", "/healthz/x", "/docsx"]
ADMIN_ONLY = {
    ("POST", "/v1/gc"),
    ("POST", "/v1/fsck"),
    ("GET", "/v1/tokens"),
    ("POST", "/v1/tokens"),
    ("DELETE", "/v1/tokens/{id}"),
    ("GET", "/v1/audit"),
    ("GET", "/v1/webhooks"),
    ("POST", "/v1/webhooks"),
    ("GET", "/v1/webhooks/{id}"),
    ("DELETE", "/v1/webhooks/{id}"),
    ("POST", "/v1/webhooks/{id}/retry"),
}
BODIES = {
    "/tokens": {"scope": "read"},
    "/conversions": {"dtype": "fp16"},
    "{alias}": {"version": 1},
    "/gate": {"finite": True},
    "/webhooks": {"url": "http://127.0.0.1/"},
}


@pytest.fixture(scope="module")
def admin(tmp_path_factory):
    """An admin's client of a server under `--auth`."""
    with contextlib.closing(Deployment(tmp_path_factory.mktemp("auth"))) as deployment:
        token = mint(deployment, "admin", "--name", "root")
        yield Client(deployment.serve("--auth").url, token)


@pytest.fixture(scope="module")
def operations(admin):
    """The method and path template of every operation in the OpenAPI document, less the signed links' own."""
    paths = admin.json("/openapi.json")["paths"]
    found = {(method.upper(), path) for path in paths for method in paths[path]}
    assert found > PUBLIC | ADMIN_ONLY
    return sorted(operation for operation in found if not operation[1].startswith("/signed/"))


def call(client, method, template, model="x", **options):
    """Call an operation with a body that its route can parse, so that only access can be the reason for a 403."""
    body = next((body for end, body in BODIES.items() if template.endswith(end)), {})
    path = re.sub(r"{\w+}", "1", template.replace("{model}", model).replace("{alias}", "prod"))
    return client.request(method, path, json=body if method in ("POST", "PUT", "PATCH") else None, **options)


def statuses(client, operations, model="x", **options):
    return {operation: call(client, *operation, model, **options).status_code for operation in operations}


@pytest.mark.parametrize("authorization", [None, "Bearer", "Bearer sth_" + "0" * 64, "Basic cm9vdDpyb290"])
def test_every_route_is_closed(admin, operations, authorization):
    others = [(method, path) for path in UNDOCUMENTED for method in ("GET", "HEAD", "POST", "DELETE", "OPTIONS")]
    headers = {"Authorization": authorization} if authorization else {}
    answers = statuses(Client(admin.url), operations + others, headers=headers)
    assert {operation: status for operation, status in answers.items() if status != 401} == dict.fromkeys(PUBLIC, 200)


def test_a_refusal_says_how_to_get_in_and_the_description_stays_public(admin):
    stranger = Client(admin.url)
    refusal = stranger.get("/v1/models")
    problem(refusal, 401, "Authorization: Bearer", code="unauthenticated")
    assert refusal.headers["WWW-Authenticate"] == "Bearer"
    assert "swagger" in ok(stranger.get("/docs")).text.lower()
    assert stranger.json("/openapi.json")["components"]["securitySchemes"]["token"]["scheme"] == "bearer"
    assert stranger.get("/signed/made-up/x.pt").status_code in (400, 401, 403, 404)


def test_a_read_token_reads_and_changes_nothing(admin, operations, model):
    admin.publish(model, state(), alias="prod")
    reader = holder(admin, "read")
    assert_same(reader.weights(model, "prod"), state())
    # Signing a link only passes on what the token can read, and a pull posts the hashes that it has.
    reads = {("POST", f"/v1/models/{{model}}/versions/{{ref}}/{end}") for end in ("links", "download", "files/{name}")}
    writes = {(method, path) for method, path in operations if method not in ("GET", "HEAD", "OPTIONS")} - reads
    refused = {operation for operation, status in statuses(reader, operations, model).items() if status == 403}
    assert refused == writes | ADMIN_ONLY | {("HEAD", "/v1/uploads/{id}")}


def test_a_write_token_publishes_but_does_not_administer(admin, model):
    writer = holder(admin, "write")
    writer.publish(model, state(0))
    writer.publish(model, state(1), alias="prod")
    ok(writer.delete(version_path(model, 1)), 204)
    assert set(statuses(writer, ADMIN_ONLY).values()) == {403}
    problem(writer.patch(f"/v1/models/{model}", json={"retention": {"keep_last": 1}}), 403, "admin")
    problem(writer.put(f"/v1/models/{model}/aliases/prod/gate", json={"finite": True}), 403, "admin")
    problem(writer.delete(f"/v1/models/{model}"), 403, "admin")


def test_model_patterns_bound_even_an_admin_token(admin, operations, model):
    ours, theirs = f"{model}-a", f"other-{model}"
    admin.publish(theirs, state(), alias="prod")
    job = ok(admin.post(f"{version_path(theirs)}/conversions", json={"dtype": "bf16"}), 202).json()["id"]
    limited = holder(admin, "admin", models=[f"{model}-*", "exact"])
    limited.publish(ours, state(1))
    limited.publish("exact", state(1))
    problem(limited.upload("exactly", state(1)), 403, "exactly")

    named = [operation for operation in operations if "{model}" in operation[1]]
    answers = statuses(limited, [*named, *ADMIN_ONLY], theirs)
    assert {operation: status for operation, status in answers.items() if status != 403} == {}
    problem(limited.get("/v1/diff", **{"from": f"{ours}@1", "to": f"{theirs}@1"}), 403, theirs)
    problem(limited.upload(ours, state(2), parent=f"{theirs}@1"), 403, theirs)
    problem(limited.get(f"/v1/jobs/{job}"), 403)
    problem(limited.delete(f"/v1/jobs/{job}"), 403)
    assert limited.items("/v1/jobs") == []
    assert {row["name"] for row in limited.items("/v1/models")} == {ours, "exact"}


def test_a_token_expires(admin):
    ok(holder(admin, "read", expires="1h").get("/v1/models"))
    brief = holder(admin, "read", expires="200ms")
    wait_until(lambda: brief.get("/v1/models").status_code != 200, "the token to expire")
    problem(brief.get("/v1/models"), 401, "expired")


@pytest.mark.parametrize("details", [{"expires": "soon"}, {"models": ["[a"]}, {"scope": "root"}, {"model": ["a"]}])
def test_a_token_that_cannot_be_understood_is_not_made(admin, details):
    before = admin.items("/v1/tokens")
    assert admin.post("/v1/tokens", json={"scope": "read"} | details).status_code in (400, 422)
    assert admin.items("/v1/tokens") == before


def test_the_cookie_of_the_pages_only_reads(admin, model):
    cookie = {"Cookie": f"statehouse_token={holder(admin, 'write').token['token']}"}
    ok(Client(admin.url).get("/v1/models", headers=cookie))
    problem(Client(admin.url).upload(model, state(), headers=cookie), 401)


def test_the_life_of_a_token_leaves_its_secret_nowhere(deployment, model):
    server = deployment.serve("--auth", "--log", "debug")
    secret = mint(deployment, "write", "--name", "ci", "--model", "m-*", "--expires", "90d")
    assert re.fullmatch("sth_[0-9a-f]{64}", secret)
    client = Client(server.url, secret)
    client.publish(model, state())
    problem(client.get("/v1/models", token=secret), 400)
    problem(client.get(f"/v1/{secret}"), 404)

    listing = succeeded(deployment.run("token", "list", "--json"))
    (token,) = json.loads(listing)["items"]
    assert (token["name"], token["scope"], token["models"]) == ("ci", "write", ["m-*"])
    succeeded(deployment.run("token", "revoke", token["id"]))
    problem(client.get("/v1/models"), 401, "revoked")
    assert "revoked" in succeeded(deployment.run("token", "list"))
    assert deployment.run("token", "revoke", 99).returncode == 4

    if deployment.postgres:
        at_rest = deployment.postgres.sql(
            "SELECT t::text FROM tokens t UNION SELECT a::text FROM audit a", deployment.name
        )
        at_rest = at_rest.encode()
        assert deployment.postgres.password not in server.log
        assert deployment.env["AWS_SECRET_ACCESS_KEY"] not in server.log
    else:
        at_rest = b"".join(path.read_bytes() for path in deployment.data_dir.glob("catalog.db*"))
    assert b"m-*" in at_rest
    for form in (secret[4:].encode(), bytes.fromhex(secret[4:]), secret.encode().hex().encode()):
        assert form not in at_rest
    assert model in server.log and secret[4:] not in server.log + server.output + listing


def test_a_wrong_database_password_is_not_printed(embedded_deployment, postgres):
    url = postgres.url("postgres").replace(postgres.password, "not-the-password")
    for arguments in (["fsck"], ["serve", "--help"]):
        result = embedded_deployment.run(*arguments, env={"STATEHOUSE_DATABASE_URL": url})
        assert "database" in result.stdout + result.stderr
        assert "not-the-password" not in result.stdout + result.stderr


def test_the_audit_log_says_who_did_what(admin, model):
    trainer, reviewer = holder(admin, "write", name="trainer"), holder(admin, "write", name="reviewer")
    trainer.publish(model, state(0))
    trainer.publish(model, state(1))
    problem(trainer.upload(model, b"not a checkpoint"), 422)
    ok(reviewer.put(f"/v1/models/{model}/aliases/prod", json={"version": 2}))
    ok(admin.delete(version_path(model, 1)), 204)
    entries = admin.items("/v1/audit", model=model, limit=3)
    assert [(entry["actor"], entry["action"]) for entry in entries] == [
        ("root", "version.delete"),
        ("reviewer", "alias.move"),
        ("trainer", "version.publish"),
        ("trainer", "version.publish"),
    ]
    assert (entries[0]["detail"]["version"], entries[1]["detail"]["alias"]) == (1, "prod")

    ok(admin.delete(f"/v1/tokens/{trainer.token['id']}"), 204)
    problem(trainer.get("/v1/models"), 401, "revoked")
    newest = admin.json("/v1/audit", limit=1)["items"][0]
    assert (newest["actor"], newest["action"], newest["detail"]["name"]) == ("root", "token.revoke", "trainer")


def test_an_open_server_refuses_to_listen_beyond_loopback(embedded_deployment):
    result = embedded_deployment.run("serve", "--listen", "0.0.0.0:0")
    assert (result.returncode, result.stdout) == (1, "")
    assert "--auth" in result.stderr and "--allow-unauthenticated" in result.stderr


def test_an_open_server_makes_no_tokens(embedded):
    problem(embedded.post("/v1/tokens", json={"scope": "admin"}), 403, "token create")


@pytest.mark.parametrize(
    "headers",
    [
        {"Origin": "https://elsewhere.example"},
        {"Origin": "null"},
        {"Origin": "http://127.0.0.1:1"},
        {"Sec-Fetch-Site": "cross-site"},
        {"Sec-Fetch-Site": "same-site"},
    ],
)
def test_an_open_server_refuses_writes_from_other_origins(embedded, model, headers):
    problem(embedded.upload(model, state(), headers=headers), 403, code="cross_origin")
    unread = embedded.get(f"/v1/models/{model}", headers=headers)
    assert unread.status_code == 404 and "Access-Control-Allow-Origin" not in unread.headers
    embedded.publish(model, state(), headers={"Origin": embedded.url})


def test_an_open_server_answers_only_to_its_own_names(embedded_deployment, admin):
    server = embedded_deployment.serve("--allow-host", "models.example")
    for host in ("localhost:8080", "LOCALHOST", "127.0.0.1", "[::1]:80", "Models.example:443"):
        ok(server.get("/v1/models", headers={"Host": host}))
    for host in ("elsewhere.example", "localhost.example", "127.0.0.1.example", "a.models.example"):
        problem(server.get("/v1/models", headers={"Host": host}), 403, "--allow-host", code="foreign_host")
    ok(admin.get("/v1/models", headers={"Host": "elsewhere.example"}))


def test_json_logs_carry_the_request_id(embedded_deployment, model):
    server = embedded_deployment.serve(env={"STATEHOUSE_LOG_FORMAT": "json"})
    given = ok(server.upload(model, state(), headers={"X-Request-Id": "run-7.a"}), 201).headers["X-Request-Id"]
    made = server.get("/v1/models/absent", headers={"X-Request-Id": 'a "b"'}).headers["X-Request-Id"]
    assert given == "run-7.a" and re.fullmatch("[0-9a-f]{32}", made)
    assert server.stop() == 0

    lines = [json.loads(line) for line in server.log.splitlines()]
    served = {line["span"]["request_id"]: line for line in lines if "status" in line}
    assert {key: (line["method"], line["route"], line["model"], line["status"]) for key, line in served.items()} == {
        given: ("PUT", "/v1/models/{model}/versions", model, 201),
        made: ("GET", "/v1/models/{model}", "absent", 404),
    }


def test_prometheus_metrics_count_what_happened(embedded_deployment, model):
    server = embedded_deployment.serve()
    size = server.publish(model, state())["files"][0]["size"]
    downloaded = sum(len(ok(server.download(model)).content) for _ in range(2))
    for number in range(3):
        server.get(f"/unknown/{number}")

    route = "/v1/models/{model}/versions/{ref}/download"
    assert sample(server, "http_requests_total", route=route, method="GET", status="200") == 2
    assert sample(server, "http_request_duration_seconds_bucket", route=route, le="+Inf") == 2
    assert sample(server, "http_requests_total", route="unmatched", status="404") == 3
    gauges = {"downloaded_bytes_total": downloaded, "logical_bytes": size, "versions": 1, "database_up": 1}
    assert {name: sample(server, name) for name in gauges} == gauges
    assert model not in server.get("/metrics").text
