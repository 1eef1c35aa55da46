"""Plain pushes and pulls through a proxy that cuts, stalls and damages them, and their progress on a terminal."""

import json
import os
import pty
import re
import subprocess
import termios

import pytest
from support.checkpoints import randn, saved, state
from support.client import ok
from support.deployment import binary, environment, statehouse
from support.process import wait_until
from support.relay import Fault

MB = 1_000_000
CHECKPOINT = saved({"w": randn(MB)})
RESUMABLE = ["--resume-above", "1MB"]


@pytest.fixture
def env(relay, tmp_path):
    (tmp_path / "a.pt").write_bytes(CHECKPOINT)
    return {"STATEHOUSE_URL": relay.url, "XDG_STATE_HOME": str(tmp_path / "state"), "STATEHOUSE_PLAIN": "1"}


@pytest.fixture
def cli(env, tmp_path):
    def run(*arguments, code=0):
        result = statehouse(*arguments, cwd=tmp_path, env=env)
        assert result.returncode == code, result.stderr
        return result

    return run


@pytest.fixture
def start(env, tmp_path):
    """Start a command, which is killed at the end of the test if it still runs."""
    children = []

    def spawn(*arguments, **options):
        children.append(subprocess.Popen([binary(), *arguments], cwd=tmp_path, env=environment(env), **options))
        return children[-1]

    yield spawn
    for child in children:
        child.kill()
        child.wait()


@pytest.fixture
def download(embedded, model):
    embedded.publish(model, CHECKPOINT, alias="prod")
    return ok(embedded.download(model)).content


def offsets(relay):
    return [int(seen.headers["Upload-Offset"]) for seen in relay.requests("PATCH")]


def ranges(relay):
    return [(seen.headers["Range"], seen.status) for seen in relay.requests("GET", "/download")]


def outputs(folder):
    return {path.name: path.read_bytes() for path in folder.glob("w*")}


def test_a_push_is_tried_again_under_one_key(cli, relay, embedded, model):
    def overtake():
        embedded.publish(model, state())

    relay.faults += [
        Fault("PUT", status=502),
        Fault("PUT", cut_request=MB),
        Fault("PUT", cut_answer=0),
        Fault("PUT", before=overtake),
    ]
    assert json.loads(cli("push", "a.pt", model, "--json").stdout)["version"] == 1
    assert embedded.version(model)["version"] == 2
    assert embedded.original(model, 1) == CHECKPOINT
    keys = [seen.headers["Idempotency-Key"] for seen in relay.requests("PUT")]
    assert keys == keys[:1] * 4


def test_a_push_that_gains_ground_outlasts_its_retries(cli, relay, embedded, model, tmp_path):
    relay.faults.append(Fault("PATCH", cut_request=MB, times=3))
    cli("push", "a.pt", model, *RESUMABLE, "--retries", 2)
    assert offsets(relay) == [0, MB, 2 * MB, 3 * MB]
    assert embedded.original(model) == CHECKPOINT
    assert [seen.status for seen in relay.requests("DELETE")] == [204]
    assert not list((tmp_path / "state/statehouse/uploads").iterdir())


def test_a_file_of_several_pieces_resumes_by_default(cli, relay, model, tmp_path):
    (tmp_path / "zeros").write_bytes(bytes(65 << 20))
    assert json.loads(cli("push", "zeros", model, "--json", code=3).stdout)["status"] == 422
    assert offsets(relay) == [0, 64 << 20]


def test_a_stalled_push_continues(cli, relay, embedded, model):
    relay.faults.append(Fault("PATCH", cut_request=MB, hang=True))
    assert "gone silent" in cli("push", "a.pt", model, *RESUMABLE, "--stall-timeout", "2s").stderr
    assert offsets(relay)[:2] == [0, MB]
    assert embedded.original(model) == CHECKPOINT


@pytest.mark.parametrize("meanwhile", ["nothing", "the upload expires", "the file changes"])
def test_a_killed_push_resumes_in_a_later_command(cli, start, relay, embedded, model, tmp_path, meanwhile):
    relay.faults.append(Fault("PATCH", cut_request=MB, hang=True))
    child = start("push", "a.pt", model, *RESUMABLE)
    assert relay.hanging.wait(60)
    child.kill()
    child.wait()
    if meanwhile == "the upload expires":
        ok(embedded.delete(relay.requests("PATCH")[0].path, headers={"Tus-Resumable": "1.0.0"}), 204)
    elif meanwhile == "the file changes":
        (tmp_path / "a.pt").write_bytes(saved({"w": randn(MB, seed=1)}))
    cli("push", "a.pt", model, *RESUMABLE)
    assert offsets(relay) == [0, MB if meanwhile == "nothing" else 0]
    assert embedded.original(model) == (tmp_path / "a.pt").read_bytes()


def test_a_refused_push_is_not_sent_again(cli, relay, model):
    cli("push", "a.pt", model, *RESUMABLE, "--key", "ema", code=3)
    cli("push", "a.pt", model, *RESUMABLE)
    assert offsets(relay) == [0]


@pytest.mark.parametrize(("method", "flags"), [("PUT", []), ("PATCH", RESUMABLE)])
def test_a_push_damaged_on_the_way_makes_no_version(cli, relay, embedded, model, method, flags):
    relay.faults.append(Fault(method, flip=True))
    assert "SHA-256" in cli("push", "a.pt", model, *flags, code=7).stderr
    ok(embedded.get(f"/v1/models/{model}"), 404)
    cli("push", "a.pt", model, *flags)
    assert embedded.original(model) == CHECKPOINT


def test_a_cut_pull_stays_with_its_version_when_the_alias_moves(cli, relay, embedded, model, download, tmp_path):
    def move():
        embedded.publish(model, state(), alias="prod")

    relay.faults += [
        Fault("GET", "/download", cut_answer=MB, before=move),
        Fault("GET", "/download", cut_answer=MB, hang=True),
        Fault("GET", "/download", cut_answer=MB),
    ]
    cli("pull", f"{model}@prod", "-o", "w", "--retries", 1, "--stall-timeout", "2s")
    assert outputs(tmp_path) == {"w": download}
    assert ranges(relay) == [(None, 200), *[(f"bytes={n * MB}-", 206) for n in (1, 2, 3)]]


@pytest.mark.parametrize(
    ("meanwhile", "statuses"),
    [("nothing", [206]), ("the alias moves", [200]), ("the part is damaged", [206, 200]), ("the part is whole", [416])],
)
def test_a_pull_resumes_in_a_later_command(cli, relay, embedded, model, download, tmp_path, meanwhile, statuses):
    (tmp_path / "w").write_bytes(b"old")
    relay.faults.append(Fault("GET", "/download", cut_answer=MB))
    cli("pull", f"{model}@prod", "-o", "w", "--retries", 0, code=6)
    assert (outputs(tmp_path)["w"], outputs(tmp_path)["w.part"]) == (b"old", download[:MB])
    if meanwhile == "the alias moves":
        embedded.publish(model, state(), alias="prod")
    elif meanwhile != "nothing":
        (tmp_path / "w.part").write_bytes(download if meanwhile == "the part is whole" else bytes(MB))
    cli("pull", f"{model}@prod", "-o", "w")
    assert outputs(tmp_path) == {"w": ok(embedded.download(model, "prod")).content}
    assert [status for _, status in ranges(relay)[1:]] == statuses


def test_a_pull_damaged_on_the_way_replaces_nothing(cli, relay, model, download, tmp_path):
    (tmp_path / "w").write_bytes(b"old")
    relay.faults.append(Fault("GET", "/download", flip=True))
    assert "SHA-256" in cli("pull", model, "-o", "w", code=7).stderr
    assert outputs(tmp_path) == {"w": b"old"}


def test_two_pulls_do_not_share_a_file(cli, start, relay, model, download, tmp_path):
    relay.faults.append(Fault("GET", "/download", cut_answer=MB, hang=True))
    start("pull", model, "-o", "w")
    wait_until(lambda: outputs(tmp_path).get("w.part") == download[:MB], "the first pull to begin")
    assert "another pull" in cli("pull", model, "-o", "w", code=1).stderr
    assert outputs(tmp_path)["w.part"] == download[:MB]


@pytest.mark.parametrize("status", [301, 404, 500])
def test_another_servers_answer_is_not_taken_for_the_registrys(cli, relay, status):
    relay.faults.append(Fault("GET", status=status))
    assert "check --url" in cli("ls", code=6).stderr


@pytest.mark.parametrize("command", ["push", "pull"])
def test_progress_is_drawn_on_a_terminal_alone(cli, start, env, relay, model, download, command):
    arguments, fault, shown = {
        "push": (["a.pt", model], Fault("PUT", cut_request=MB, hang=True), rb"uploading .* 3.82 MiB/3.82 MiB"),
        "pull": ([model], Fault("GET", "/download", cut_answer=2 << 20, hang=True), rb"downloading .* 2.00 MiB/3.81"),
    }[command]
    env["TERM"] = "xterm"
    assert cli(command, *arguments).stderr == ""
    relay.faults.append(fault)
    screen, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 100))
    os.set_blocking(screen, False)
    with open(screen, "rb", buffering=0) as reader, open(terminal, "wb") as writer:
        child, drawn = start(command, *arguments, stderr=writer, stdout=subprocess.PIPE), bytearray()
        wait_until(lambda: drawn.extend(reader.read() or b"") or re.search(shown, drawn), "the bar")
        relay.closing.set()
        wait_until(lambda: drawn.extend(reader.read() or b"") or child.poll() is not None, "the end")
    output, _ = child.communicate()
    assert child.returncode == 0
    assert output.count(b"\n") == 1 and b"\x1b" not in output
