"""Runs docs/ci.md as it is written, against a server of the test's own and stand-ins for GitHub and GitLab."""

import json
import re
from urllib.parse import parse_qs

import pytest
import torch
import yaml
from support.checkpoints import assert_same, state
from support.client import Client, ok, problem
from support.deployment import ROOT
from support.issuer import Issuer
from support.operations import mint, numbers
from support.recipes import Shell, blocks, user_environment
from support.stand_in import answering

# The temporary merge that a request's pipeline checks out.
MERGE = "f" * 40


@pytest.fixture
def shell(tmp_path):
    return Shell(tmp_path, user_environment(tmp_path))


class Platform:
    """Runs the page's pipeline. `block` says which of the page's rules and pipelines are its own."""

    def __init__(self, shell, issuer):
        self.shell, self.issuer, self.posts = shell, issuer, []
        self.url = issuer.enter_context(answering(self.respond))
        self.pipeline = yaml.safe_load(blocks("docs/ci.md", "yaml")[self.block])
        self.rules = [rule | {"issuer": issuer.url} for rule in json.loads(blocks("docs/ci.md", "json")[self.block])]

    def respond(self, request, body):
        self.posts.append((request.path, request.headers, body))
        return 201, {}

    def run(self, number, top1, is_request=False):
        """Runs a pipeline in a new checkout, to its end or its first failure, and returns that step's result."""
        self.shell.folder = folder = self.shell.folder / "next"
        folder.mkdir()
        torch.save(state(number), folder / "trained.pt")
        (folder / "train.sh").write_text(f"#!/bin/sh\ncp trained.pt model.pt\necho {top1} > top1.txt\n")
        (folder / "train.sh").chmod(0o755)
        (folder / "publish.sh").write_text(blocks("docs/ci.md", "sh")[1])
        self.claims = self.REQUEST if is_request else self.MAIN
        for script, variables in self.steps(str(number), f"{number:040x}", is_request):
            result = self.shell(script, variables, check=False)
            if result.returncode != 0:
                break
        return result


class GitHub(Platform):
    block = 0
    MAIN = {"sub": "repo:t/n:ref:refs/heads/main", "repository_id": "123", "event_name": "push"}
    MAIN |= {"ref": "refs/heads/main"}
    REQUEST = MAIN | {"sub": "repo:t/n:pull_request", "event_name": "pull_request", "ref": "refs/pull/7/merge"}
    OTHERS = [
        MAIN | {"event_name": "pull_request_target"},
        MAIN | {"event_name": "issue_comment"},
        # The run for a pull request that was closed by its merge.
        REQUEST | {"ref": "refs/heads/main"},
        MAIN | {"ref": "refs/heads/topic"},
        MAIN | {"ref": "refs/tags/main"},
    ]
    FORKS = [claims | {"repository_id": "456"} for claims in (MAIN, REQUEST)]

    def before_token(self):
        """A test replaces this to act between two of the script's requests."""

    def respond(self, request, body):
        if request.command == "POST":
            return super().respond(request, body)
        if request.headers["Authorization"] != "Bearer request-token":
            return 401, {}
        self.before_token()
        return 200, {"value": self.issuer.token(**self.claims, aud=parse_qs(request.path)["audience"][0])}

    def steps(self, number, commit, is_request):
        job = self.pipeline["jobs"]["model"]
        contexts = {
            "vars.STATEHOUSE_URL": self.registry,
            "github.token": "forge-token",
            "github.sha": MERGE if is_request else commit,
            "github.event.pull_request.head.sha": commit if is_request else "",
            "github.event.pull_request.number": "7" if is_request else "",
        }
        runner = {
            "GITHUB_EVENT_NAME": self.claims["event_name"],
            "GITHUB_RUN_NUMBER": number,
            "GITHUB_API_URL": self.url,
            "GITHUB_REPOSITORY": "t/n",
        }
        if self.pipeline["permissions"].get("id-token") == "write":
            runner["ACTIONS_ID_TOKEN_REQUEST_URL"] = f"{self.url}/token?api-version=2.0"
            runner["ACTIONS_ID_TOKEN_REQUEST_TOKEN"] = "request-token"

        def evaluate(found):
            return next(filter(None, (contexts[name] for name in found[1].split(" || "))), "")

        for step in job["steps"]:
            if "run" in step and {None: True, "github.event_name == 'pull_request'": is_request}[step.get("if")]:
                own = (job["env"] | step.get("env", {})).items()
                yield step["run"], runner | {name: re.sub(r"\$\{\{ (.+?) }}", evaluate, text) for name, text in own}

    def comment(self):
        path, headers, body = self.posts.pop()
        assert (path, headers["Authorization"]) == ("/repos/t/n/issues/7/comments", "Bearer forge-token")
        return json.loads(body)["body"]


class GitLab(Platform):
    block = 1
    MAIN = {"sub": "project_path:t/n:ref_type:branch:ref:main", "project_id": "123", "pipeline_source": "push"}
    MAIN |= {"ref": "main", "ref_path": "refs/heads/main"}
    REQUEST = MAIN | {"sub": "project_path:t/n:ref_type:branch:ref:topic", "pipeline_source": "merge_request_event"}
    REQUEST |= {"ref": "topic", "ref_path": "refs/heads/topic"}
    OTHERS = [
        MAIN | {"pipeline_source": "merge_request_event"},
        REQUEST | {"pipeline_source": "push"},
        MAIN | {"ref_path": "refs/tags/main"},
    ]
    FORKS = [claims | {"project_id": "456"} for claims in (MAIN, REQUEST)]

    def steps(self, number, commit, is_request):
        job = self.pipeline["model"]
        variables = {name: self.issuer.token(**self.claims, **token) for name, token in job["id_tokens"].items()} | {
            "STATEHOUSE_URL": self.registry,
            "COMMENT_TOKEN": "forge-token",
            "CI_COMMIT_SHA": MERGE if is_request else commit,
            "CI_PIPELINE_IID": number,
            "CI_PIPELINE_SOURCE": self.claims["pipeline_source"],
            "CI_API_V4_URL": self.url,
            "CI_PROJECT_ID": "123",
        }
        if is_request:
            variables |= {"CI_MERGE_REQUEST_IID": "7", "CI_MERGE_REQUEST_SOURCE_BRANCH_SHA": commit}
        yield "\n".join(job["script"]), variables

    def comment(self):
        path, headers, body = self.posts.pop()
        assert (path, headers["PRIVATE-TOKEN"]) == ("/projects/123/merge_requests/7/notes", "forge-token")
        return parse_qs(body)["body"][0]


@pytest.fixture
def set_up(embedded_deployment, shell, tmp_path):
    """Follows the page's set-up for a platform, and returns it with an admin's client."""
    with Issuer("RS256") as issuer:

        def start(kind):
            ci, admin = kind(shell, issuer), mint(embedded_deployment, "admin")
            (tmp_path / "rules.json").write_text(json.dumps(ci.rules))
            ci.registry = embedded_deployment.serve("--auth", "--oidc", tmp_path / "rules.json").url
            shell(blocks("docs/ci.md", "sh")[0], {"ADMIN_TOKEN": admin, "STATEHOUSE_URL": ci.registry})
            return ci, Client(ci.registry, admin)

        yield start


def passed(result):
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.mark.parametrize("kind", [GitHub, GitLab])
def test_main_releases_in_order_through_the_gate_and_a_request_only_hears_its_verdict(kind, set_up):
    ci, registry = set_up(kind)

    def built_by(model, ref):
        tags = registry.version(model, ref)["tags"]
        assert tags["commit"] == f"{int(tags['ci_run']):040x}"
        return int(tags["ci_run"])

    passed(ci.run(1, 0.5, is_request=True))
    assert ci.comment().startswith("Nothing is in prod yet.\n")
    passed(ci.run(2, 0.75))
    passed(ci.run(3, 0.8, is_request=True))
    diff = ok(registry.get("/v1/diff", **{"from": "resnet@prod", "to": "resnet-pr@2"}, format="markdown"))
    assert ci.comment().startswith(diff.text)
    assert ci.run(4, 0.7, is_request=True).returncode != 0
    assert "metric.top1" in ci.comment()
    assert (built_by("resnet", "latest"), built_by("resnet-pr", "latest")) == (2, 4)

    refused = ci.run(5, 0.7)
    assert refused.returncode != 0 and "gate_failed" in refused.stdout
    assert (built_by("resnet", "latest"), built_by("resnet", "prod")) == (5, 2)
    passed(ci.run(10, 0.8))
    assert "later run 10" in passed(ci.run(9, 0.9))
    assert (built_by("resnet", "latest"), built_by("resnet", "prod")) == (9, 10)
    assert_same(registry.weights("resnet", "prod"), state(10))
    assert not ci.posts

    # A request may change its pipeline to ask for any audience, and to send anything.
    for audience in {rule["audience"] for rule in ci.rules}:
        for claims in [ci.REQUEST, *ci.OTHERS, *ci.FORKS]:
            job = Client(ci.registry, ci.issuer.token(**claims, aud=audience))
            problem(job.upload("resnet", state(11)), 403)
            problem(job.put("/v1/models/resnet/aliases/prod", json={"version": "latest"}), 403)
            if claims in ci.FORKS:
                problem(job.get("/v1/models"), 403)
    assert numbers(registry, "resnet") == [1, 2, 3, 4]


def test_a_run_does_not_undo_a_move_that_came_after_its_look_at_prod(set_up):
    ci, registry = set_up(GitHub)
    passed(ci.run(1, 0.75))
    # The script asks for a token to publish, to look at prod, and to move it.
    acts = iter([None, None, {"alias": "prod", "tag.ci_run": 3, "metric.top1": 0.75}])
    ci.before_token = lambda: (query := next(acts)) and registry.publish("resnet", state(3), **query)
    overtaken = ci.run(2, 0.8)
    assert overtaken.returncode != 0 and '"status":409' in overtaken.stdout
    assert_same(registry.weights("resnet", "prod"), state(3))


TRAINING = """
import sys
from support.checkpoints import Net

dist.init_process_group("gloo", init_method=sys.argv[1], rank=int(sys.argv[2]), world_size=2)
net = torch.nn.parallel.DistributedDataParallel(Net())
publish("resnet", net, 100, 0.25)
publish("out-of-reach", net, 200, 0.2)
dist.destroy_process_group()
"""


def test_rank_0_publishes_and_training_outlives_a_refusal(embedded_deployment, shell, tmp_path):
    token = mint(embedded_deployment, "write", "--model", "resnet")
    registry = Client(embedded_deployment.serve("--auth").url, token)
    (tmp_path / "train.py").write_text(blocks("docs/ci.md", "python")[0] + TRAINING)
    variables = {
        "STATEHOUSE_URL": registry.url,
        "STATEHOUSE_TOKEN": token,
        "PYTHONPATH": str(ROOT / "tests"),
        "GLOO_SOCKET_IFNAME": "lo",
    }
    rank = f"timeout 100 python train.py file://{tmp_path}/group"
    result = shell(f"{rank} 1 & {rank} 0; wait $!", variables)
    assert result.stdout.count("resnet@1") == 1
    assert "out-of-reach-200.pt was not published" in result.stderr
    version = registry.version("resnet", "nightly")
    assert (version["step"], version["metrics"]["val_loss"]) == (100, 0.25)
    assert_same(registry.weights("resnet"), state())
