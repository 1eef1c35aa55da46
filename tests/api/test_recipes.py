"""Runs the steps of README.md and the docs' recipes as they are written, against a server of the test's own."""

import re
import shlex
import shutil

import pytest
import safetensors.torch
import torch
from support.checkpoints import assert_same, cast, state
from support.client import ok
from support.deployment import ROOT
from support.models import files_of, tiny, trained, write_files
from support.process import Process
from support.recipes import Shell, blocks, user_environment


@pytest.fixture
def env(tmp_path):
    return user_environment(tmp_path)


@pytest.fixture
def shell(env, tmp_path):
    return Shell(tmp_path, env)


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
