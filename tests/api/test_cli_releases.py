"""The commands of a release: promote, rollback, history, gate, tag, lock, rm and restore."""

import json
import re

import pytest
from support.checkpoints import assert_same, state
from support.client import Client, ok
from support.deployment import statehouse
from support.operations import numbers, succeeded
from support.relay import Fault


@pytest.fixture
def cli(server, model):
    """Run a command and require its exit code. The model has versions 1 to 3, whose `top1` is 0.6, 0.8 and 0.7."""

    def run(*arguments, code=0):
        result = statehouse(*arguments, env={"STATEHOUSE_URL": server.url})
        assert result.returncode == code, result.stderr
        return result

    for seed, top1 in enumerate([0.6, 0.8, 0.7]):
        server.publish(model, state(seed), step=1000 + seed, **{"metric.top1": top1})
    return run


def parsed(result):
    return json.loads(result.stdout)


def test_promote_goes_through_the_gate_and_rollback_does_not_stop_at_metrics(cli, server, model):
    assert cli("promote", f"{model}@1", "prod").stdout == f"moved prod to {model}@1\n"
    shown = cli("gate", model, "prod", "--finite", "--metric", "top1=0.05", "--min", "top1=0.65").stdout
    assert shown == cli("gate", model, "prod").stdout and "`top1` is at least 0.65" in shown
    assert parsed(cli("gate", model, "prod", "--json")) == {
        "finite": True,
        "same_shapes": False,
        "metrics": [{"name": "top1", "margin": 0.05, "goal": None, "min": 0.65}],
    }
    assert cli("promote", f"{model}@2", "prod", "--dry-run").stdout.startswith(f"would move prod from {model}@1")
    assert "not the expected" in cli("promote", f"{model}@2", "prod", "--expect", "none", code=3).stderr
    moved = parsed(cli("promote", f"{model}@2", "prod", "--expect", "1", "--json"))
    assert moved == {"model": model, "alias": "prod", "version": 2, "from": 1}
    assert cli("gate", model, "prod", "--check", "2").stdout == f"{model}@2 passes the gate of prod\n"
    assert "would move" in cli("promote", model, "prod", "--dry-run", "--override", "why not").stdout
    for command, *flags in (["promote"], ["promote", "--dry-run"], ["gate", "--check", "latest"]):
        refusal = parsed(cli(command, model, "prod", "--json", *flags, code=3))
        assert (refusal["code"], refusal["checks"][0]["check"]) == ("gate_failed", "metric.top1")

    assert cli("rollback", model, "prod", "--dry-run").stdout == f"would move prod from {model}@2 to {model}@1\n"
    ok(server.post(f"/v1/models/{model}/aliases/prod/rollback"), 422)
    assert "below the minimum" in cli("rollback", model, "prod").stderr
    assert_same(server.weights(model, "prod"), state(0))
    assert "no earlier holder" in cli("rollback", model, "prod", code=3).stderr

    lines = cli("history", model, "prod").stdout.splitlines()
    assert [re.findall(r" (\d|rollback|move)\b", line)[:3] for line in lines[1:]] == [
        ["2", "1", "rollback"],
        ["1", "2", "move"],
        ["1", "move"],
    ]
    newest = parsed(cli("history", model, "prod", "--limit", "1", "--json"))
    assert newest == server.json(f"/v1/models/{model}/aliases/prod/history", limit=1)
    cli("gate", model, "prod", "--remove")
    cli("gate", model, "prod", code=4)
    cli("history", model, "prdo", code=4)
    cli("promote", f"{model}@9", "prod", code=4)
    cli("gate", model, "prod", "--min", "top1=nan", code=2)


def test_a_rollback_still_stops_at_other_checks_and_names_what_it_passes_over(cli, server, model):
    server.publish(model, {"other": state()["fc.bias"]})
    for number in (1, 2, 4):
        cli("promote", f"{model}@{number}", "prod")
    cli("rm", f"{model}@2")
    cli("gate", model, "prod", "--same-shapes", "--min", "top1=0.9")
    refusal = cli("rollback", model, "prod", code=3).stderr
    assert "shapes differ" in refusal and "top1" not in refusal
    result = cli("rollback", model, "prod", "--override", "incident")
    assert f"deleted: `{model}@2`" in result.stderr and result.stdout.endswith(f"to {model}@1\n")


def test_a_gate_says_when_a_name_looks_mistyped(cli, model):
    assert f"there was no model `{model}x`" in cli("gate", f"{model}x", "prod", "--finite").stderr
    assert "no metric `topl`; the closest is `top1`" in cli("gate", model, "prod", "--metric", "topl").stderr
    assert "no longer asks that metric `topl`" in cli("gate", model, "prod", "--finite").stderr


def test_tag_lock_rm_and_restore(cli, server, model):
    tagged = parsed(cli("tag", f"{model}@1", "a=b=c", "gone=1", "--metric", "f1=0.5", "--description", "d", "--json"))
    assert (tagged["tags"], tagged["metrics"]["f1"], tagged["description"]) == ({"a": "b=c", "gone": "1"}, 0.5, "d")
    assert cli("tag", f"{model}@1", "--remove", "gone").stdout == cli("tag", f"{model}@1").stdout
    assert (server.version(model, 1)["tags"], server.version(model, 1)["description"]) == ({"a": "b=c"}, "d")

    cli("lock", f"{model}@1")
    assert re.search(r"1 +ready, locked .* 1000 ", cli("ls", model).stdout)
    for refused in (["tag", f"{model}@1", "a=x"], ["rm", f"{model}@1"], ["rm", model, "--all"]):
        assert "is locked" in cli(*refused, code=3).stderr
    cli("unlock", f"{model}@1")

    assert "--all" in cli("rm", model, code=2).stderr
    assert cli("rm", f"{model}@latest", "--dry-run").stdout.startswith(f"would delete {model}@3, and free")
    assert numbers(server, model) == [1, 2, 3]
    cli("promote", model, "prod")
    assert "alias still points here" in cli("rm", f"{model}@prod", code=3).stderr
    cli("rm", model, "--alias", "prod")
    assert cli("rm", f"{model}@latest").stdout == f"deleted {model}@3\n"
    assert f"statehouse restore {model}@3" in cli("rm", f"{model}@3", code=4).stderr
    assert [version["version"] for version in parsed(cli("ls", model, "--deleted", "--json"))["items"]] == [3]
    cli("rm", model, "--all")
    assert f"{model}@2 " in cli("ls", "--deleted").stdout and "--deleted" in cli("ls", model, code=4).stderr
    assert len(parsed(cli("ls", model, "--deleted", "--json"))["items"]) == 3
    assert cli("restore", f"{model}@2").stdout == f"restored {model}@2\n"
    assert numbers(server, model) == [2]
    assert_same(server.weights(model), state(1))
    assert f"{model}@2 " in cli("ls", "--parent", f"{model}@1").stdout


def test_a_rollback_whose_answer_is_lost_goes_back_only_once(embedded, relay, model):
    for seed in range(3):
        embedded.publish(model, state(seed), alias="prod")
    relay.faults.append(Fault("POST", "/rollback", cut_answer=0))
    result = statehouse("rollback", model, "prod", "--url", relay.url)
    assert "is at version 2, not the expected version 3" in result.stderr
    assert embedded.version(model, "prod")["version"] == 2


def test_token_create_prints_json(deployment):
    made = json.loads(succeeded(deployment.run("token", "create", "--scope", "admin", "--name", "ci", "--json")))
    secret = made.pop("token")
    assert Client(deployment.serve("--auth").url, secret).items("/v1/tokens") == [made]
