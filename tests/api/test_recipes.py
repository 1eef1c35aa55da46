"""Runs the steps of README.md and the docs' recipes as they are written, against a server of the test's own."""

import itertools
import json
import re
import shlex
import shutil
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.parse import parse_qs

import pytest
import safetensors.torch
import torch
import yaml
from support.checkpoints import assert_same, cast, state
from support.client import Client, ok
from support.deployment import ROOT
from support.models import files_of, tiny, trained, write_files
from support.process import Process
from support.recipes import blocks, user_environment


@pytest.fixture
def env(tmp_path):
    return user_environment(tmp_path)


@pytest.fixture
def shell(env, tmp_path):
    def run(script, variables=None, check=True):
        result = subprocess.run(
            ["bash", "-eo", "pipefail", "-c", script],
            cwd=tmp_path,
            env=env | (variables or {}),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=120,
        )
        assert not check or result.returncode == 0, f"{script}\n{result.stdout}\n{result.stderr}"
        return result

    return run


def shows(shown, output):
    """Whether the output has the lines that are shown, in order. `…` stands for anything, and any time for another."""

    def plain(text):
        return re.sub(r"\s+", "", re.sub(r"\d{4}-\d\d-\d\dT[\d:.]+Z", "TIME", text))

    rest = plain(output)
    for part in filter(None, map(plain, re.split(r"…|\n", shown))):
        _, found, rest = rest.partition(part)
        if not found:
            return False
    return True


def test_the_readme_shows_what_its_commands_print(embedded_deployment, shell, env, tmp_path):
    address = embedded_deployment.serve().url.removeprefix("http://")
    env["STATEHOUSE_URL"] = f"http://{address}"
    shutil.copytree(ROOT / "docs", tmp_path / "docs")
    session = re.sub(r"(localhost|127\.0\.0\.1):8080", address, "".join(blocks("README.md", "console")))
    steps = re.findall(r"^\$ ((?:.*\\\n)*.*)\n((?:(?!\$ ).*\n)*)", session, re.MULTILINE)
    assert steps
    for command, shown in steps:
        assert not re.search(r":8080\b|\bserve\b|\bcargo\b", command), f"this belongs in an sh block: {command}"
        result = shell(command)
        assert shows(shown, result.stdout + result.stderr), f"{command}\n{result.stdout}\n{result.stderr}"
        # Without --fail, curl exits with 0 on a refusal.
        assert "about:blank" not in result.stdout or '"code"' in shown, f"{command}\n{result.stdout}"


@pytest.fixture
def registry(embedded_deployment, shell, env):
    """A private server, set up by the page's own commands. `token` is the one that they make for CI."""
    admin = embedded_deployment.run("token", "create", "--scope", "admin").stdout.strip()
    client = Client(embedded_deployment.serve("--auth").url, admin)
    make_token, set_gate = blocks("docs/ci.md", "sh")
    client.token = shell(make_token, {"STATEHOUSE_DATA_DIR": str(embedded_deployment.data_dir)}).stdout.strip()
    shell(set_gate, {"ADMIN_TOKEN": admin, "STATEHOUSE_URL": client.url})
    return client


@pytest.fixture
def forge():
    """A stand-in for a comment API, which keeps each request."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"])).decode()
            self.server.posts.append((self.path, self.headers, body))
            self.send_response(201)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url, server.posts = f"http://127.0.0.1:{server.server_port}", []
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


class GitHub:
    def __init__(self, shell, registry, forge, folder):
        self.shell, self.registry, self.forge, self.folder = shell, registry, forge, folder

    def run(self, number, commit, is_request):
        """Runs a pipeline to its end or its first failure, and returns that step's result."""
        job = yaml.safe_load(blocks("docs/ci.md", "yaml")[0])["jobs"]["model"]
        contexts = {
            "vars.STATEHOUSE_URL": self.registry.url,
            "secrets.STATEHOUSE_TOKEN": self.registry.token,
            "github.token": "forge-token",
            "github.event.pull_request.number": "7",
        }
        conditions = {"github.event_name == 'pull_request'": is_request, "github.event_name == 'push'": not is_request}
        exported = self.folder / f"env-{number}"
        exported.touch()
        runner = {
            "GITHUB_SHA": commit,
            "GITHUB_RUN_ID": str(number),
            "GITHUB_RUN_ATTEMPT": "1",
            "GITHUB_ENV": str(exported),
            "GITHUB_STEP_SUMMARY": str(self.folder / "summary"),
            "GITHUB_API_URL": self.forge.url,
            "GITHUB_REPOSITORY": "team/net",
        }
        for step in job["steps"]:
            if "run" in step and ("if" not in step or conditions[step["if"]]):
                own = {
                    name: re.sub(r"\$\{\{ (\S+) }}", lambda found: contexts[found[1]], value)
                    for name, value in (job["env"] | step.get("env", {})).items()
                }
                earlier = dict(line.split("=", 1) for line in exported.read_text().splitlines())
                result = self.shell(step["run"], runner | earlier | own, check=False)
                if result.returncode != 0:
                    break
        return result

    def comment(self):
        path, headers, body = self.forge.posts.pop()
        assert (path, headers["Authorization"]) == ("/repos/team/net/issues/7/comments", "Bearer forge-token")
        return json.loads(body)["body"]


class GitLab(GitHub):
    def run(self, number, commit, is_request):
        pipeline = yaml.safe_load(blocks("docs/ci.md", "yaml")[1])
        variables = pipeline["variables"] | {
            "STATEHOUSE_URL": self.registry.url,
            "STATEHOUSE_TOKEN": self.registry.token,
            "COMMENT_TOKEN": "forge-token",
            "CI_COMMIT_SHA": commit,
            "CI_JOB_ID": str(number),
            "CI_PIPELINE_SOURCE": "merge_request_event" if is_request else "push",
            "CI_API_V4_URL": self.forge.url,
            "CI_PROJECT_ID": "3",
            "CI_MERGE_REQUEST_IID": "7" if is_request else "",
        }
        self.shell("\n".join(pipeline["train"]["script"]), variables)
        return self.shell("\n".join(pipeline["publish"]["script"]), variables, check=False)

    def comment(self):
        path, headers, body = self.forge.posts.pop()
        assert (path, headers["PRIVATE-TOKEN"]) == ("/projects/3/merge_requests/7/notes", "forge-token")
        return parse_qs(body)["body"][0]


@pytest.mark.parametrize("kind", [GitHub, GitLab])
def test_a_ci_recipe_publishes_comments_and_obeys_the_gate(kind, shell, registry, forge, tmp_path):
    ci, numbers = kind(shell, registry, forge, tmp_path), itertools.count(1)

    def pipeline(top1, is_request=False):
        number = next(numbers)
        torch.save(state(number), tmp_path / "trained.pt")
        (tmp_path / "train.sh").write_text(f"#!/bin/sh\ncp trained.pt model.pt\necho {top1} > top1.txt\n")
        (tmp_path / "train.sh").chmod(0o755)
        result = ci.run(number, f"{number:040x}", is_request)
        version = registry.version("resnet", number)
        assert (version["tags"], version["metrics"]) == ({"commit": f"{number:040x}"}, {"top1": top1})
        return result

    assert pipeline(0.5, is_request=True).returncode == 0
    assert ci.comment() == "Nothing is in prod yet.\n"
    assert pipeline(0.75).returncode == 0
    assert pipeline(0.8, is_request=True).returncode == 0
    pair = {"from": "resnet@prod", "to": "resnet@3"}
    assert ci.comment() == ok(registry.get("/v1/diff", **pair, format="markdown")).text
    refused = pipeline(0.7)
    assert refused.returncode != 0 and "gate_failed" in refused.stdout
    assert registry.version("resnet", "prod")["version"] == 2
    assert pipeline(0.8).returncode == 0
    assert_same(registry.weights("resnet", "prod"), state(5))
    assert not forge.posts


TRAINING = """
import sys
from support.checkpoints import Net

dist.init_process_group("gloo", init_method=sys.argv[1], rank=int(sys.argv[2]), world_size=2)
net = torch.nn.parallel.DistributedDataParallel(Net())
publish("resnet", net, 100, 0.25)
publish("out-of-reach", net, 200, 0.2)
dist.destroy_process_group()
"""


def test_rank_0_publishes_and_training_outlives_a_refusal(registry, shell, tmp_path):
    (tmp_path / "train.py").write_text(blocks("docs/ci.md", "python")[0] + TRAINING)
    variables = {
        "STATEHOUSE_URL": registry.url,
        "STATEHOUSE_TOKEN": registry.token,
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


def test_a_run_that_every_rank_published_resumes_with_the_same_losses(embedded_deployment, shell, tmp_path):
    server = embedded_deployment.serve()
    (tmp_path / "train.py").write_text(blocks("docs/distributed.md", "python")[0])
    variables = {"STATEHOUSE_URL": server.url, "GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    # Port 0 is a free one.
    variables |= {"PET_RDZV_BACKEND": "c10d", "PET_RDZV_ENDPOINT": "127.0.0.1:0", "PET_LOCAL_ADDR": "127.0.0.1"}
    train, resume = blocks("docs/distributed.md", "sh")[1].splitlines()
    first = re.findall(r"step \d: loss .*", shell(train, variables).stdout)
    shutil.rmtree(tmp_path / "checkpoints")
    second = re.findall(r"step \d: loss .*", shell(resume, variables).stdout)
    assert len(first) == 6 and second == first[4:]
    version = server.version("toy")
    assert (version["step"], len(version["files"]), version["weights"]["parameters"]) == (4, 3, 50)


def test_a_worker_follows_its_trainer_by_differences(embedded_deployment, env, tmp_path, monkeypatch, capfd):
    env["STATEHOUSE_URL"] = embedded_deployment.serve().url
    for name in ("PATH", "STATEHOUSE_URL"):
        monkeypatch.setenv(name, env[name])
    monkeypatch.chdir(tmp_path)
    recipe = {}
    exec("".join(blocks("docs/transfers.md", "python")), recipe)
    torch.manual_seed(0)

    def tied():
        net = torch.nn.Sequential(torch.nn.Linear(768, 768), torch.nn.BatchNorm1d(768), torch.nn.Linear(768, 768))
        net[2].weight = net[0].weight
        return net

    trained = tied()
    optimizer = torch.optim.AdamW(trained.parameters(), lr=1e-6)
    worker = tied().bfloat16()
    steps = recipe["newest"](worker)
    follower = Process(shlex.split(blocks("docs/transfers.md", "sh")[0]), tmp_path / "follower", env=env)
    try:
        for step in (1, 2, 3):
            trained(torch.randn(8, 768)).square().mean().backward()
            optimizer.step()
            recipe["publish"]("policy", trained, step)
            follower.wait_until(lambda step=step: f"policy@{step}" in follower.output, "the pull")
            assert next(steps) == next(steps) == step
            assert_same(worker.state_dict(), cast(trained.state_dict(), torch.bfloat16))
    finally:
        follower.kill()
    assert (tmp_path / "policy.pt").stat().st_size < 1.1 * 2 * 768 * 768
    for printed in (capfd.readouterr().out, follower.output):
        first, *later = map(float, re.findall(r"([\d.]+) KiB transferred", printed))
        assert len(later) == 2 and max(later) < first / 20


def test_the_derivations_page_runs_on_versions_and_on_files(embedded_deployment, shell, env, tmp_path):
    server = embedded_deployment.serve()
    env["STATEHOUSE_URL"] = server.url
    base = tiny()
    folders = {"llm": files_of(base), "adapter": trained(base, target_modules=["q_proj"])}
    for name, files in folders.items():
        server.publish_files(name, files, alias="prod")
    on_versions, on_files = blocks("docs/derivations.md", "sh")
    shell(on_versions.replace("localhost:8080", server.url))
    assert server.version("llm-int4", "staging")["derived"]["sources"] == ["llm-soup@1"]

    for name, files in folders.items():
        write_files(tmp_path / name, files)
    for epoch in (8, 9):
        torch.save({"model": state(), "ema": state(1)}, tmp_path / f"epoch_{epoch}.pt")
    shell(on_files)
    assert (tmp_path / "tuned/model.safetensors").read_bytes() == ok(server.download("llm-tuned")).content
    assert_same(safetensors.torch.load_file(tmp_path / "average.safetensors"), state(1))
