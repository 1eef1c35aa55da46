"""A released client works with this server, and this client with a released server. `run` starts these."""

import json
import os

import pytest
import safetensors.torch
from support.checkpoints import assert_same, saved
from support.deployment import binary, statehouse
from support.packets import policies
from support.ranks import write_files


@pytest.mark.parametrize("released", ["client", "server"])
def test_push_and_pull_work_across_releases(embedded_deployment, monkeypatch, tmp_path, released):
    builds = {"client": str(binary()), "server": str(binary()), released: os.environ["RELEASED_BIN"]}
    monkeypatch.setenv("STATEHOUSE_BIN", builds["server"])
    server = embedded_deployment.serve()
    assert ("transfers" in server.json("/v1/info")) == (released == "client")
    monkeypatch.setenv("STATEHOUSE_BIN", builds["client"])

    def run(*arguments):
        settings = {"STATEHOUSE_URL": server.url, "STATEHOUSE_STATE_DIR": str(tmp_path / "state")}
        result = statehouse(*arguments, "--json", env=settings, cwd=tmp_path)
        assert result.returncode == 0, result
        return json.loads(result.stdout)

    steps = policies(3, seed=0)
    folder = {"model.safetensors": safetensors.torch.save(steps[2]), "sub/config.json": b"{}"}
    write_files(tmp_path, {"0.pt": saved(steps[0]), "1.pt": saved(steps[1])})
    write_files(tmp_path / "2", folder)
    base = ["--base", "0.pt"] if released == "server" else []
    for number, push in enumerate([["0.pt"], ["1.pt", "--resume-above", "1KiB", *base], ["2", *base]], 1):
        assert run("push", push[0], "run", "--alias", "live", *push[1:])["version"] == number
        assert run("pull", "run@live", "-o", "w.safetensors", *base)["version"] == number
        assert_same(safetensors.torch.load_file(tmp_path / "w.safetensors"), steps[number - 1])
    run("pull", "run", "--format", "original", "-o", "out/")
    assert {name: (tmp_path / "out" / name).read_bytes() for name in folder} == folder
    assert not run("diff", "run@1", "run@3")["identical"]
    assert "live" in json.dumps(run("ls", "run"))
