"""The command line, on a sound network: push, pull, diff, ls, inspect, convert and completions."""

import hashlib
import json
import lzma
import os
import re
import socket
import subprocess
from pathlib import Path

import pytest
import safetensors.torch
import torch
from support.checkpoints import assert_same, cast, prefixed, randn, saved, state
from support.client import ok, version_path
from support.deployment import binary, environment, statehouse

FIXTURES = Path(__file__).parents[1] / "fixtures/frameworks/files"


@pytest.fixture
def cli(embedded, tmp_path):
    """Run a command in `tmp_path` against the shared server, and require its exit code."""

    def run(*arguments, code=0, env=None):
        settings = {"STATEHOUSE_URL": embedded.url, "STATEHOUSE_STATE_DIR": str(tmp_path / ".state")}
        result = statehouse(*arguments, cwd=tmp_path, env=settings | (env or {}))
        assert result.returncode == code, result.stderr
        return result

    torch.save({"state_dict": prefixed("module.", state()), "ema": state(1), "epoch": 12}, tmp_path / "a.pt")
    return run


def test_push_takes_the_file_that_weights_names(cli, embedded, model, tmp_path):
    (tmp_path / "run").mkdir()
    for seed, name in enumerate(["actor.pt", "critic.pt"]):
        torch.save(state(seed), tmp_path / "run" / name)
    cli("push", "run", model, "--weights", "critic.pt")
    assert_same(embedded.weights(model), state(1))


def parsed(result):
    return json.loads(result.stdout)


def visible(folder):
    return sorted(path.name for path in folder.iterdir() if path.name != ".state")


def test_push_takes_the_parameters_of_a_publish_as_flags(cli, embedded, model):
    flags = ["--dtype", "fp16", "--keep", "bn.*", "--alias", "a", "--alias", "b", "--description", "x & y"]
    result = cli("push", "a.pt", model, *flags, "--tag", "k=v=+ é", "--metric", "top1=0.76", "--json")
    version = parsed(result)
    assert version.pop("transferred_bytes") > 0 and version == embedded.version(model, "b")
    assert (version["aliases"], version["tags"], version["description"]) == (["a", "b"], {"k": "v=+ é"}, "x & y")
    assert (version["metrics"]["top1"], version["files"][0]["name"]) == (0.76, "a.pt")
    kept = {name: tensor for name, tensor in state().items() if name.startswith("bn.")}
    assert_same(embedded.weights(model), cast(state(), torch.float16) | kept)
    assert re.fullmatch(r"warning: .*`ema`.*\n", result.stderr)


def test_push_says_what_happened(cli, embedded, model):
    assert cli("push", "a.pt", model, "--dry-run").stdout.startswith(f"would publish a version of {model}: 9 tensors")
    ok(embedded.get(f"/v1/models/{model}"), 404)
    assert cli("push", "a.pt", model, "--alias", "prod").stdout.startswith(f"published {model}@1 (prod): 9 tensors")
    assert cli("push", "a.pt", model).stdout.startswith(f"{model}@1 already has these weights")
    assert cli("push", "a.pt", model, "--dtype=bf16", "--wait=false").stdout.startswith(f"stored {model}@2; job")


def test_a_folder_goes_up_and_comes_back_as_it_was(cli, server, model, tmp_path):
    files = {
        "model.safetensors": safetensors.torch.save(state()),
        "optimizer.pt": saved({"state": {0: randn(3)}, "param_groups": []}),
        "1_Pooling/con fig#?%.json": b"{}",
        "empty": b"",
    }
    for name, content in (files | {".git/config": b"private"}).items():
        (tmp_path / "in" / name).parent.mkdir(exist_ok=True, parents=True)
        (tmp_path / "in" / name).write_bytes(content)
    (tmp_path / "in/model.safetensors").rename(tmp_path / "blob")
    (tmp_path / "in/model.safetensors").symlink_to("../blob")
    cli("push", "in", model, "--url", server.url)
    assert_same(server.weights(model), state())
    cli("pull", model, "--format", "original", "-o", "out", "--url", server.url)
    out = tmp_path / "out"
    assert {str(path.relative_to(out)): path.read_bytes() for path in out.rglob("*") if path.is_file()} == files


@pytest.mark.parametrize(
    ("name", "flags", "query"),
    [
        ("w.safetensors", [], {}),
        ("w.PTH", ["--dtype", "half"], {"format": "pt", "dtype": "fp16"}),
        ("w.npz", ["--dtype=mixed16", "--exclude=fc.b*"], {"format": "npz", "dtype": "mixed16", "exclude": "fc.b*"}),
        ("new/w.npz", ["--format", "pt", "--key", "ema"], {"format": "pt", "key": "ema"}),
        ("w.safetensors", ["--ties", "drop", "--dtype", "bf16"], {"ties": "drop", "dtype": "bf16"}),
    ],
)
def test_pull_and_convert_give_the_bytes_of_the_download(cli, embedded, model, tmp_path, name, flags, query):
    wide = randn(700, 500)
    weights = state() | {"tied": wide, "twin": wide, "turned": wide.T, "none": torch.empty(0)}
    torch.save({"model": prefixed("module.", weights), "ema": prefixed("module.", state(1))}, tmp_path / "a.pt")
    embedded.publish(model, (tmp_path / "a.pt").read_bytes())
    expected = ok(embedded.download(model, **query)).content

    pulled = parsed(cli("pull", f"{model}@1", "-o", name, *flags, "--json"))
    file = {"path": name, "size": len(expected), "sha256": hashlib.sha256(expected).hexdigest()}
    assert 0 < pulled.pop("transferred_bytes") < len(expected) + 4096
    assert pulled == {"model": model, "version": 1, "files": [file]}
    assert (tmp_path / name).read_bytes() == expected
    mode = (tmp_path / name).stat().st_mode
    (tmp_path / name).write_bytes(b"to be replaced")
    assert parsed(cli("convert", "a.pt", name, *flags, "--json"))["size"] == len(expected)
    assert (tmp_path / name).read_bytes() == expected
    assert (tmp_path / name).stat().st_mode == mode
    assert visible(tmp_path) == ["a.pt", name.split("/")[0]]


@pytest.mark.parametrize("fixture", ["tf1-momentum-shards", "chainer-hdf5", "chainer-npz", "paddle-v2-closed-tar-gz"])
def test_other_frameworks_convert_as_they_publish(cli, embedded, model, tmp_path, fixture):
    (tmp_path / "in").mkdir()
    for path in (FIXTURES / fixture).iterdir():
        content = lzma.decompress(path.read_bytes()) if path.suffix == ".xz" else path.read_bytes()
        (tmp_path / "in" / path.name.removesuffix(".xz")).write_bytes(content)
    cli("push", *(tmp_path / "in").iterdir(), model)
    cli("convert", "in", "w.pt", "--dtype", "bf16")
    assert (tmp_path / "w.pt").read_bytes() == ok(embedded.download(model, format="pt", dtype="bf16")).content


def test_a_converted_file_loads_in_pytorch(cli, tmp_path):
    assert cli("convert", "a.pt", "a.pt", "--dtype", "fp16").stdout.startswith("wrote a.pt: pt, 9 tensors")
    assert_same(torch.load(tmp_path / "a.pt", weights_only=True, mmap=True), cast(state(), torch.float16))


def test_pull_names_its_file_in_a_folder_and_writes_through_a_link(cli, model, tmp_path):
    cli("push", "a.pt", model)
    cli("pull", model)
    assert_same(safetensors.torch.load_file(tmp_path / f"{model}-v1.safetensors"), state())
    (tmp_path / "real").write_bytes(b"old")
    (tmp_path / "link").symlink_to("real")
    cli("pull", model, "--format", "original", "-o", "link")
    assert (tmp_path / "real").read_bytes() == (tmp_path / "a.pt").read_bytes()


def test_inspect_reports_what_a_publish_would(cli, embedded, model, tmp_path):
    version = embedded.publish(model, (tmp_path / "a.pt").read_bytes())
    report = parsed(cli("inspect", "a.pt", "--json"))
    for field in ["format", "weights", "normalization", "provenance", "warnings", "step", "metrics"]:
        assert report[field] == version[field]
    assert report["tensors"] == list(embedded.tensors(model).values())
    text = cli("inspect", "a.pt").stdout
    assert version["weights"]["digest"] in text
    assert re.search(r"^conv\.weight +F32 +\[4, 3, 3, 3\] ", text, re.MULTILINE)
    assert "module.conv.weight" in cli("inspect", "a.pt", "--keep-names").stdout
    assert parsed(cli("inspect", "a.pt", "--key", "ema", "--json"))["weights"]["key"] == "ema"


def test_diff_prints_the_servers_report(cli, embedded, model):
    for seed in range(2):
        embedded.publish(model, state(seed))
    pair = {"from": f"{model}@1", "to": f"{model}@2"}
    assert cli("diff", *pair.values()).stdout == ok(embedded.get("/v1/diff", **pair, format="text")).text
    markdown = ok(embedded.get("/v1/diff", **pair, format="markdown", include="fc.*")).text
    assert cli("diff", *pair.values(), "--format", "markdown", "--include", "fc.*").stdout == markdown
    assert parsed(cli("diff", *pair.values(), "--limit", 2, "--json")) == embedded.json("/v1/diff", **pair, limit=2)


def test_ls_lists_filters_and_sorts(cli, embedded, model):
    for seed, top1 in enumerate([0.5, 0.9, 0.7]):
        embedded.publish(model, state(seed), alias=f"a{seed}", **{"metric.top1": top1, "tag.odd": seed % 2})

    def numbers(*flags):
        return [item["version"] for item in parsed(cli("ls", model, "--json", *flags))["items"]]

    assert numbers() == [3, 2, 1]
    assert numbers("--sort", "-metric.top1", "--limit", 2) == [2, 3]
    assert numbers("--tag", "odd=0") == [3, 1]
    assert re.search(r"^ +2 +ready .* a1 +top1=0.9 +odd=1$", cli("ls", model).stdout, re.MULTILINE)
    assert re.fullmatch(rf"model .*\n{model} +3 +3 .* a0=1, a1=2, a2=3\n", cli("ls", "--search", model).stdout)


def test_variables_stand_for_flags_and_the_flag_wins(cli, model):
    env = {"STATEHOUSE_JSON": "1", "STATEHOUSE_DRY_RUN": "yes", "STATEHOUSE_STEP": "7", "STATEHOUSE_TAG": "k=v"}
    version = parsed(cli("push", "a.pt", model, "--step", 8, env=env))
    assert (version["version"], version["step"], version["tags"]) == (0, 8, {"k": "v"})
    for command in ["push", "pull", "diff", "ls", "inspect", "convert"]:
        text = cli(command, "--help", env={"STATEHOUSE_TOKEN": "not-for-the-help"}).stdout
        flags = set(re.findall(r"^ +(?:-\w, )?--([a-z-]+)", text, re.MULTILINE)) - {"help"}
        variables = set(re.findall(r"\[env:\s+STATEHOUSE_(\w+)", text))
        assert flags and {flag.upper().replace("-", "_") for flag in flags} == variables
        assert "not-for-the-help" not in text


@pytest.mark.parametrize(
    ("command", "code", "name"),
    [
        ("push absent.pt MODEL", 1, "local"),
        ("push pipe MODEL", 1, "local"),
        ("push a.pt ./a.pt MODEL", 2, "usage"),
        ("pull MODEL -o pipe", 2, "usage"),
        ("convert a.pt w.onnx", 2, "usage"),
        ("push cut.pt MODEL", 3, "truncated"),
        ("inspect cut.pt", 3, "truncated"),
        ("push a.pt MODEL --parent MODEL@9", 3, "unknown_parent"),
        ("pull MODEL -o w.pt --include nothing", 3, "no_match"),
        ("convert a.pt w.pt --include nothing", 3, "no_match"),
        ("pull MODEL@9", 4, "version_not_found"),
        ("diff MODEL MODEL@prod", 4, "version_not_found"),
        ("ls MODEL-absent", 4, "model_not_found"),
    ],
)
def test_a_failure_has_its_exit_code_and_leaves_no_file(cli, embedded, model, tmp_path, command, code, name):
    embedded.publish(model, state())
    (tmp_path / "cut.pt").write_bytes(saved(state())[:2000])
    os.mkfifo(tmp_path / "pipe")
    result = cli(*command.replace("MODEL", model).split(), "--json", code=code)
    assert parsed(result)["code"] == name
    assert result.stderr == f"error: {parsed(result)['detail']}\n"
    assert visible(tmp_path) == ["a.pt", "cut.pt", "pipe"]


def test_a_gates_refusal_lists_its_checks(cli, embedded, model):
    ok(embedded.put(f"/v1/models/{model}/aliases/prod/gate", json={"metrics": [{"name": "top1"}]}))
    refusal = parsed(cli("push", "a.pt", model, "--alias", "prod", "--json", code=3))
    assert [check["check"] for check in refusal["checks"]] == ["metric.top1"]
    cli("push", "a.pt", model, "--alias", "prod", "--override", "the first")
    assert embedded.version(model, "prod")["version"] == 1


def test_a_server_that_is_down_is_unreachable(cli):
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{held.getsockname()[1]}"
        lines = cli("ls", "--url", address, "--retries", 1, code=6).stderr.splitlines()
    assert len(lines) == 2 and "trying again" in lines[0]
    assert lines[1].startswith(f"error: http://{address} cannot be reached")


def test_tokens_and_limits_refuse_a_large_push_cleanly(cli, embedded_deployment, tmp_path):
    read, write = (embedded_deployment.run("token", "create", "--scope", s).stdout.strip() for s in ["read", "write"])
    env = {"STATEHOUSE_URL": embedded_deployment.serve("--auth", "--max-upload", "1MB").url, "STATEHOUSE_RETRIES": "0"}
    (tmp_path / "large.pt").write_bytes(bytes(40 << 20))
    assert "STATEHOUSE_TOKEN" in cli("push", "large.pt", "m", env=env, code=5).stderr
    cli("push", "large.pt", "m", "--token", read, env=env, code=5)
    assert "--max-upload" in cli("push", "large.pt", "m", "--token", write, env=env, code=3).stderr
    cli("push", "a.pt", "m", "--resume-above", 0, env=env | {"STATEHOUSE_TOKEN": write})
    cli("pull", "m", "--token", "wrong", env=env, code=5)
    cli("pull", "m", "--token", read, env=env)


def test_damage_in_the_store_gives_no_file(cli, embedded_deployment, tmp_path):
    server = embedded_deployment.serve()
    server.publish("m", {"w": randn(100_000)})
    for key, size in embedded_deployment.objects().items():
        if size > 100_000:
            embedded_deployment.write_object(key, bytes(size))
    assert "fsck" in cli("pull", "m", "-o", "w.pt", "--url", server.url, "--plain", code=7).stderr
    assert visible(tmp_path) == ["a.pt"]
    # A sound packet before the damaged one stays, for the next pull to continue.
    assert "fsck" in cli("pull", "m", "-o", "w.pt", "--url", server.url, code=7).stderr
    assert visible(tmp_path) in (["a.pt"], ["a.pt", "w.pt.part", "w.pt.part.etag"])


def test_users_text_cannot_steer_the_terminal(cli, embedded, model, tmp_path):
    text = "a\x1b[2J\x9b\u202e\nb"
    torch.save({"model": {text: randn(2)}, text: {"w": randn(2)}}, tmp_path / "a.pt")
    embedded.publish(model, {text: randn(2, seed=1)})
    results = [
        cli("push", "a.pt", model, "--tag", f"note={text}"),
        cli("inspect", "a.pt"),
        cli("ls", model),
        cli("diff", f"{model}@1", model),
        cli("convert", "a.pt", "w.pt", "--key", text + "c", code=3),
    ]
    for result in results:
        assert r"a\u{1b}[2J\u{9b}\u{202e}\nb" in result.stdout + result.stderr
        assert not set(result.stdout + result.stderr) & set("\x1b\x9b\u202e")
    listing = cli("ls", model, "--json")
    assert listing.stdout.isascii()
    assert parsed(listing)["items"][0] == embedded.json(version_path(model))


@pytest.mark.parametrize(
    ("command", "code"), [("inspect a.pt", 0), ("completions zsh", 0), ("openapi", 0), ("inspect absent --json", 1)]
)
def test_a_closed_pipe_changes_no_exit_code(cli, tmp_path, command, code):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb") as closed:
        child = subprocess.run(
            [binary(), *command.split()], stdout=closed, stderr=closed, cwd=tmp_path, env=environment(), timeout=60
        )
    assert child.returncode == code


def test_bash_completes_a_flag(cli):
    complete = "COMP_WORDS=(statehouse push --met); COMP_CWORD=2; _statehouse statehouse --met push; echo $COMPREPLY"
    script = cli("completions", "bash").stdout + complete
    assert subprocess.run(["bash"], input=script, capture_output=True, text=True).stdout == "--metric\n"
