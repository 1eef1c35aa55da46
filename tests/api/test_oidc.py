"""ID tokens in place of the registry's own: what they may do, which are refused, and where their keys come from."""

import contextlib
import json
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime

import pytest
from support import tus
from support.checkpoints import assert_same, saved, state
from support.client import Client, ok, problem, version_path
from support.deployment import statehouse
from support.issuer import DISCOVERY, Issuer, Key, encoded
from support.operations import mint, succeeded

MAIN = {"sub": "repo:team/net:ref:refs/heads/main", "repository_id": "123", "ref": "refs/heads/main"}


@pytest.fixture
def issuer():
    with Issuer("RS256") as running:
        yield running


def rule(issuer, **fields):
    usual = {"issuer": issuer.url, "audience": "statehouse", "claims": {"repository_id": "123"}, "scope": "write"}
    return usual | fields


def serve(deployment, *rules):
    (deployment.home / "rules.json").write_text(json.dumps(rules))
    return deployment.serve("--auth", "--oidc", deployment.home / "rules.json", "--log", "debug")


def models(server, token):
    return Client(server.url, token).get("/v1/models")


def test_the_first_rule_that_matches_gives_the_scope_and_the_models(deployment, issuer):
    with Issuer("ES256") as second:
        release = {"repository_id": "123", "ref": "refs/{heads/main,tags/*}"}
        server = serve(
            deployment,
            rule(issuer, claims=release, models=["resnet", "team/*"]),
            rule(issuer, scope="read", models=["resnet"]),
            rule(issuer, audience="previews", models=["resnet-pr"]),
            rule(second, claims={"project_id": "7", "protected": "true"}, scope="admin"),
        )

        def job(**claims):
            return Client(server.url, issuer.token(**MAIN | claims))

        job().publish("resnet", state())
        job(ref="refs/tags/v1/rc").publish("team%2Fnet", state())
        problem(job().upload("resnet-pr", state()), 403, "resnet-pr")
        problem(job().delete("/v1/models/resnet"), 403, "admin")

        # These have the same `sub`, so each must get its rights from its own claims and not from an earlier token's.
        for reader in (job(ref="refs/heads/main2"), job(ref=None)):
            assert [row["name"] for row in reader.items("/v1/models")] == ["resnet"]
            problem(reader.upload("resnet", state(1)), 403, "write")
        job(aud=["elsewhere", "previews"]).publish("resnet-pr", state())
        problem(job(aud="previews").upload("resnet", state(1)), 403, "resnet")
        job().publish("resnet", state(1))

        project = {"sub": "project:7", "project_id": 7, "protected": True}
        ok(Client(server.url, second.token(**project)).delete("/v1/models/resnet-pr"), 204)
        for token, subject in [
            (issuer.token(**MAIN | {"repository_id": "1234"}), MAIN["sub"]),
            (second.token(**project | {"protected": False}), "project:7"),
            (issuer.token(**project), "project:7"),
            (second.token(**MAIN), MAIN["sub"]),
        ]:
            problem(models(server, token), 403, subject, code="forbidden")
    assert issuer.asked == [DISCOVERY, "/keys"]


def test_a_bad_token_is_refused_with_its_cause_and_no_token_is_logged(deployment, issuer):
    server, (key,), now = serve(deployment, rule(issuer)), issuer.keys, int(time.time())

    def token(**claims):
        return issuer.token(**MAIN | claims)

    head, _, signature = token(repository_id="9").split(".")
    good = [token(), token(exp=now - 10), token(nbf=now + 20), token(nbf=None)]
    good += [token(exp=now + 60.5), token(sub="s" * 300)]
    with Issuer() as stranger:
        bad = [
            ("audience", token(aud="elsewhere")),
            ("issuer", stranger.token(**MAIN)),
            ("issuer", token(iss=f"{issuer.url}/other")),
            ("algorithm", key.sign(issuer.claims(**MAIN), alg="none")),
            ("algorithm", key.sign(issuer.claims(**MAIN), alg="HS256")),
            ("expired", token(exp=now - 40)),
            ("not valid yet", token(nbf=now + 90)),
            ("signature", f"{head}.{encoded(issuer.claims(**MAIN))}.{signature}"),
            ("signature", stranger.keys[0].sign(issuer.claims(**MAIN), kid=key.id, jku=f"{stranger.url}/keys")),
            *((name, token(**{name: None})) for name in ("exp", "iss", "aud", "sub")),
        ]
        for each in good:
            ok(models(server, each))
        for cause, each in bad:
            problem(models(server, each), 401, cause, code="unauthenticated")
        assert stranger.asked == [] and issuer.asked == [DISCOVERY, "/keys"]

    server.stop()
    assert server.log.count("/v1/models") >= len(good) + len(bad)
    for each in good + [each for _, each in bad]:
        assert not any(part in server.log + server.output for part in each.split(".")[1:] if part)


def test_a_subject_is_one_entry_that_outlasts_its_tokens_until_it_is_revoked(deployment, issuer, tmp_path):
    secret = mint(deployment, "admin", "--name", "root")
    server = serve(deployment, rule(issuer, models=["resnet"]))
    admin, now = Client(server.url, secret), int(time.time())

    def job(**claims):
        return Client(server.url, issuer.token(**MAIN | claims))

    (tmp_path / "model.pt").write_bytes(saved(state()))
    variables = {"STATEHOUSE_URL": server.url, "STATEHOUSE_TOKEN": issuer.token(**MAIN)}
    variables["STATEHOUSE_STATE_DIR"] = str(tmp_path / "state")
    succeeded(statehouse("push", tmp_path / "model.pt", "resnet", "--alias", "prod", env=variables))
    assert_same(job().weights("resnet", "prod"), state())

    body, other = saved(state(1)), job(sub="repo:team/net:pull_request")
    upload = tus.begin(job(), len(body))
    ok(tus.append(job(), upload, 0, body[:100]), 204)
    assert tus.look_up(other, upload).status_code in (403, 404)
    ok(tus.append(job(exp=now + 3600), upload, 100, body[100:]), 204)
    ok(job().post("/v1/models/resnet/versions", upload=upload), 201)
    link = ok(job().post(f"{version_path('resnet')}/links")).json()["path"]
    ok(server.get(link))

    assert {row["actor"] for row in admin.items("/v1/audit", model="resnet")} == {MAIN["sub"]}
    assert [move["actor"] for move in admin.items("/v1/models/resnet/aliases/prod/history")] == [MAIN["sub"]]
    (entry,) = (row for row in admin.items("/v1/tokens") if row["name"] == MAIN["sub"])
    assert (entry["scope"], entry["models"]) == ("write", ["resnet"])
    assert 3600 <= datetime.fromisoformat(entry["expires_at"]).timestamp() - now <= 3630

    succeeded(deployment.run("token", "revoke", entry["id"]))
    problem(job(exp=now + 7200).get("/v1/models"), 401, "revoked")
    assert server.get(link).status_code in (401, 403)
    ok(other.get("/v1/models"))


@pytest.mark.waits
def test_keys_are_rotated_at_once_and_outlast_their_issuer(embedded_deployment):
    with Issuer() as issuer, ThreadPoolExecutor(8) as pool:
        server = serve(embedded_deployment, rule(issuer))
        old = issuer.token(**MAIN)
        ok(models(server, old))

        issuer.keys = [Key()]
        new = issuer.token(**MAIN)
        for answer in pool.map(lambda _: models(server, new), range(8)):
            ok(answer)
        # One fetch serves all who wait for it; one who came while it ran may cause another.
        assert issuer.asked.count("/keys") <= 3
        problem(models(server, old), 401, "key", code="unauthenticated")

        issuer.faults[DISCOVERY] = (500, {})
        problem(models(server, old), 503, issuer.url, code="issuer_unavailable")
        ok(models(server, new))


@pytest.mark.waits
def test_keys_come_only_from_a_sound_issuer(embedded_deployment):
    with contextlib.ExitStack() as stack:
        issuers = down, misnamed, moved, elsewhere = [stack.enter_context(Issuer()) for _ in range(4)]
        down.faults["/keys"] = (503, {})
        misnamed.discovery["issuer"] = elsewhere.url
        moved.faults["/keys"] = (302, {}, ("Location", f"{elsewhere.url}/keys"))
        elsewhere.keys = moved.keys
        server = serve(embedded_deployment, *map(rule, issuers))
        for issuer in (down, misnamed, moved):
            problem(models(server, issuer.token(**MAIN)), 503, issuer.url, code="issuer_unavailable")
        assert elsewhere.asked == []

        down.faults.clear()
        ok(models(server, down.token(**MAIN)))


def test_a_server_does_not_start_on_rules_that_are_unsafe_or_unclear(embedded_deployment, issuer, tmp_path):
    def refusal(text, *flags):
        (tmp_path / "rules.json").write_text(text)
        variables = {"STATEHOUSE_OIDC": str(tmp_path / "rules.json")}
        result = embedded_deployment.run("serve", "--listen", "127.0.0.1:0", *flags, env=variables)
        assert result.returncode != 0 and "panicked" not in result.stderr, result.stderr
        return result.stderr

    assert "--auth" in refusal(json.dumps([rule(issuer)]))
    assert "rules.json" in refusal("[", "--auth")
    for cause, fields in [
        ("`model`", {"model": ["resnet"]}),
        ("claims", {"claims": {}}),
        ("claims", {"claims": {"sub": "*", "ref": "**"}}),
        ("claims", {"claims": {"sub": "?*", "iss": issuer.url}}),
        ("models", {"models": []}),
        ("https", {"issuer": "http://issuer.invalid"}),
        ("root", {"scope": "root"}),
        ("[a", {"models": ["[a"]}),
    ]:
        assert cause in refusal(json.dumps([rule(issuer), rule(issuer) | fields]), "--auth"), fields
