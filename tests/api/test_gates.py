"""Promotion: who moved an alias, rollback, and gates on every way of moving one."""

import math
import subprocess
from datetime import UTC, datetime

import pytest
import torch
from support.checkpoints import randn
from support.client import Client, ok, problem
from support.process import wait_until

FULL = {"finite": True, "same_shapes": True, "metrics": [{"name": "top1", "margin": 0.01}]}


def run(seed=0, **metrics):
    return {"model": {"w": randn(4, seed=seed), "b": randn(2)}, **metrics}


def broken():
    return {"model": {"w": torch.tensor([1.0, math.nan]), "extra": randn(2)}, "top1": 0.5}


def failed_checks(response):
    return {row["check"]: row["detail"] for row in problem(response, 422, "gate", "override")["checks"]}


def holder(server, alias):
    return server.json(alias)["version"]


@pytest.fixture
def prod(model):
    return f"/v1/models/{model}/aliases/prod"


def test_a_refusal_lists_each_failed_check_and_fails_curl(server, model, prod):
    ok(server.put(f"{prod}/gate", json=FULL))
    server.publish(model, run(top1=0.76), alias="prod")
    server.publish(model, broken())
    checks = failed_checks(server.put(prod, json={"version": 2}))
    assert list(checks) == ["finite", "same_shapes", "metric.top1"]
    assert "`w`" in checks["finite"] and "`extra`" not in checks["finite"]
    assert all(part in checks["same_shapes"] for part in ("missing `b`", "added `extra`", "reshaped `w`"))
    assert "0.5" in checks["metric.top1"] and "0.76" in checks["metric.top1"]

    command = ["curl", "-s", "--fail-with-body", "-X", "PUT", "--json", '{"version": 2}', server.url + prod]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert result.returncode == 22 and "metric.top1" in result.stdout
    assert holder(server, prod) == 1


def test_a_publish_that_its_gate_refuses_leaves_nothing(deployment, model, prod):
    server = deployment.serve()
    server.publish(model, run(top1=0.76), alias="prod")
    ok(server.put(f"{prod}/gate", json=FULL))
    objects = deployment.objects()
    for query in ({}, {"dtype": "fp16"}, {"dtype": "fp16", "wait": False}, {"dry_run": True}):
        assert len(failed_checks(server.upload(model, broken(), alias=["other", "prod"], **query))) == 3
    assert len(server.items(f"/v1/models/{model}/versions")) == 1
    assert server.json(f"/v1/models/{model}")["aliases"] == {"prod": 1}
    assert (deployment.objects(), server.items("/v1/jobs")) == (objects, [])


def test_a_repeated_publish_and_a_rollback_meet_the_gate_too(server, model, prod):
    server.publish(model, run(0, top1=0.5), alias="prod")
    server.publish(model, run(1, top1=0.76), alias="prod")
    ok(server.put(f"{prod}/gate", json=FULL))
    server.publish(model, run(2, top1=0.5))
    for response in (server.upload(model, run(2, top1=0.5), alias="prod"), server.post(f"{prod}/rollback")):
        assert list(failed_checks(response)) == ["metric.top1"]
    assert holder(server, prod) == 2


def test_the_gate_sees_the_infinities_that_a_cast_will_make(embedded, model, prod):
    ok(embedded.put(f"{prod}/gate", json={"finite": True}))
    weights = {"w": torch.tensor([1e9, 1.0])}
    assert list(failed_checks(embedded.upload(model, weights, dtype="fp16", overflow="inf", alias="prod"))) == [
        "finite"
    ]
    assert embedded.publish(model, weights, dtype="fp16", overflow="clamp", alias="prod")["aliases"] == ["prod"]


def test_the_gate_is_checked_again_when_a_cast_ends(deployment, model, prod):
    server = deployment.serve("--workers", "0")
    server.publish(model, run(top1=0.76), alias="prod")
    ok(server.upload(model, run(1, top1=0.5), dtype="fp16", alias="prod", wait=False), 202)
    ok(server.put(f"{prod}/gate", json=FULL))
    deployment.spawn("worker")
    wait_until(lambda: server.version(model, 2)["status"] == "ready", "the cast")
    [warning] = server.version(model, 2)["warnings"]
    assert warning["code"] == "alias_not_moved" and "top1" in warning["message"]
    assert holder(server, prod) == 1


@pytest.mark.parametrize(
    ("check", "value", "passes"),
    [
        ({"name": "top1", "margin": 0.01}, 0.75, True),
        ({"name": "top1", "margin": 0.01}, 0.7499, False),
        ({"name": "top1"}, 0.76, True),
        ({"name": "top1", "margin": -0.01}, 0.765, False),
        ({"name": "top1", "goal": "min"}, 0.8, False),
        ({"name": "val_loss", "margin": 0.01}, 0.1, True),
        ({"name": "val_loss", "margin": 0.01}, 0.78, False),
        ({"name": "val_loss"}, math.nan, False),
        ({"name": "top1"}, math.inf, False),
        ({"name": "top1"}, None, False),
    ],
    ids=str,
)
def test_a_metric_may_be_worse_than_the_holders_by_the_margin(embedded, model, prod, check, value, passes):
    embedded.publish(model, run(top1=0.76, val_loss=0.76), alias="prod")
    ok(embedded.put(f"{prod}/gate", json={"metrics": [check]}))
    ok(embedded.upload(model, run(1, **{check["name"]: value}), alias="prod"), 201 if passes else 422)
    assert holder(embedded, prod) == (2 if passes else 1)


def test_an_override_needs_a_reason_and_is_recorded_only_where_it_was_needed(server, model, prod):
    ok(server.put(f"{prod}/gate", json=FULL))
    server.publish(model, run(top1=0.76), alias="prod", override="not needed")
    problem(server.upload(model, broken(), alias="prod", override=False), 400, "reason")
    server.publish(model, broken(), alias="prod", dtype="bf16", override="new head")
    problem(server.put(prod, json={"version": 1, "override": " "}), 400, "reason")
    ok(server.post(f"{prod}/rollback", json={"override": "outage"}))
    assert [(move["to"], move["cause"], move["override"]) for move in server.items(f"{prod}/history")] == [
        (1, "rollback", "outage"),
        (2, "publish", "new head"),
        (1, "publish", None),
    ]


def test_a_gate_guards_one_alias_until_it_is_removed(server, model, prod):
    problem(server.put(f"{prod}/gate", json={}), 400, "checks nothing")
    problem(server.put(f"{prod}/gate", json={"finit": True}), 400, "finit")
    ok(server.put(f"{prod}/gate", json={"finite": True}))
    assert server.json(f"{prod}/gate") == {"finite": True, "same_shapes": False, "metrics": []}
    server.publish(model, broken(), alias="staging")
    server.publish(f"{model}-b", broken(), alias="prod")
    assert list(failed_checks(server.put(prod, json={"version": "staging"}))) == ["finite"]

    ok(server.delete(f"{prod}/gate"), 204)
    problem(server.get(f"{prod}/gate"), 404, "gate")
    ok(server.put(prod, json={"version": "staging"}))


def test_rollbacks_walk_back_through_the_history_past_deleted_versions(server, model, prod):
    for seed in range(4):
        server.publish(model, run(seed), alias="prod")
    ok(server.delete(f"/v1/models/{model}/versions/2"), 204)
    problem(server.post(f"{prod}/rollback", json={"expect": 3}), 409, "version 4")
    assert [ok(server.post(f"{prod}/rollback")).json()["version"] for _ in range(2)] == [3, 1]
    problem(server.post(f"{prod}/rollback"), 409, "no earlier holder")

    ok(server.put(prod, json={"version": 4}))
    ok(server.delete(prod), 204)
    assert ok(server.post(f"{prod}/rollback", json={"expect": None})).json()["version"] == 4


def test_history_says_who_and_when_and_only_an_admin_changes_a_gate(embedded_deployment, model, prod):
    server = embedded_deployment.serve("--auth")

    def client(name, scope):
        token = embedded_deployment.run("token", "create", "--name", name, "--scope", scope).stdout.strip()
        return Client(server.url, token)

    trainer, admin, start = client("trainer", "write"), client("release", "admin"), datetime.now(UTC)
    ok(admin.put(f"{prod}/gate", json={"finite": True}))
    trainer.publish(model, run(), alias="prod", dtype="fp16")
    trainer.publish(model, run(1))
    ok(admin.put(prod, json={"version": 2}))
    moves = trainer.items(f"{prod}/history")
    assert [(move["actor"], move["cause"]) for move in moves] == [("release", "move"), ("trainer", "publish")]
    newer, older = (datetime.fromisoformat(move["at"]) for move in moves)
    assert start.replace(microsecond=0) <= older <= newer <= datetime.now(UTC)

    for response in (trainer.put(f"{prod}/gate", json=FULL), trainer.delete(f"{prod}/gate"), trainer.delete(prod)):
        problem(response, 403, "admin")


def test_absolute_limits_need_no_holder_and_a_verdict_moves_nothing(server, model):
    prod = f"/v1/models/{model}/aliases/prod"
    limits = [{"name": "top1", "min": 0.7}, {"name": "loss", "max": 1.0}]
    created = ok(server.put(f"{prod}/gate", json={"metrics": limits})).json()
    assert [warning["code"] for warning in created["warnings"]] == ["model_created"]
    refused = failed_checks(server.upload(model, run(top1=0.5, loss=2.0), alias="prod"))
    assert "minimum of 0.7" in refused["metric.top1"] and "maximum of 1" in refused["metric.loss"]
    server.publish(model, run(top1=0.9, loss=0.5), alias="prod")
    server.publish(model, run(top1=0.7, loss=1.0))
    server.publish(f"{model}-pr", run(top1=0.6, loss=1.0))

    def verdict(version):
        found = server.json(f"{prod}/gate/verdict", version=version)
        return found["passes"], [check["check"] for check in found["checks"]], found["current"]

    assert verdict("latest") == (True, [], 1) and verdict(f"{model}-pr@1") == (False, ["metric.top1"], 1)
    ok(server.put(f"{prod}/gate", json={"metrics": [limits[0] | {"margin": 0.1}]}))
    assert verdict(2) == (False, ["metric.top1"], 1) and holder(server, prod) == 1
    problem(server.put(f"{prod}/gate", json={"metrics": [limits[0] | {"max": 0.6}]}), 400, "at least 0.7")
    problem(server.put(prod, json={"version": 2, "ignore_metrics": True}), 400, "only a rollback")
