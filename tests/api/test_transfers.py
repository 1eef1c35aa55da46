"""Push and pull move only what changed, and give the same bytes whatever they are told that they have."""

import fcntl
import json
import os
import zlib

import pytest
import safetensors.torch
import torch
from support.checkpoints import assert_same, cast, randn, saved, saved_by_ranks
from support.client import ok, version_path
from support.deployment import binary, environment, statehouse
from support.operations import collect, fsck, noise, packs
from support.packets import policies
from support.process import Process
from support.ranks import dcp_files, write_files, zero_3_files

save = safetensors.torch.save


@pytest.fixture
def seed(request):
    """Tests share servers, so each has weights that no other has published."""
    return zlib.crc32(request.node.name.encode())


@pytest.fixture
def moved(tmp_path):
    """Runs a command, and gives the bytes that it transferred."""

    def run(server, *arguments):
        result = statehouse(*arguments, "--json", "--url", server.url, cwd=tmp_path)
        assert result.returncode == 0 and "trying again" not in result.stderr and "plain" not in result.stderr, result
        return json.loads(result.stdout)["transferred_bytes"]

    return run


def files_of(server, model):
    names = [file["name"] for file in server.version(model)["files"]]
    return {name: ok(server.get(f"{version_path(model)}/files/{name}")).content for name in names}


def test_a_run_moves_and_stores_only_its_changes(server, moved, model, seed, tmp_path):
    files = [save(step) for step in policies(8, seed)]
    size = len(files[0])
    write_files(tmp_path, {f"{index}": file for index, file in enumerate(files)})

    def pull(number, path="w", *flags):
        share = moved(server, "pull", f"{model}@{number}", "-o", path, *flags) / size
        assert (tmp_path / path).read_bytes() == ok(server.download(model, number)).content
        return share

    assert 0.6 < moved(server, "push", "0", model) / size < 0.7
    assert 0.6 < pull(1) < 0.7 and 0.6 < pull(1, "behind") < 0.7
    for step in range(1, 8):
        assert moved(server, "push", step, model, "--base", step - 1) / size < 0.005
        assert server.original(model) == files[step]
        assert server.version(model)["stored_bytes"] / size < 0.003
        assert pull(step + 1) < 0.005
    assert moved(server, "push", "7", f"{model}-copy") / size < 0.002
    written = (tmp_path / "w").stat().st_ino
    assert pull(8) < 0.002 and (tmp_path / "w").stat().st_ino == written and not list(tmp_path.glob("w.*"))
    with open(tmp_path / "w", "r+b") as file:
        file.seek(-1, os.SEEK_END)
        file.write(b"!")
    (tmp_path / "w").chmod(0o600)
    assert pull(8, "w", "--base", "absent") < 0.003 and (tmp_path / "w").stat().st_mode & 0o777 == 0o600
    assert pull(8, "behind") < 0.02
    assert pull(3) < 0.02
    assert 0.6 < pull(8, "new") < 0.7


def test_a_long_run_never_stores_a_whole_step_again_and_outlives_its_past(embedded_deployment):
    server = embedded_deployment.serve()
    files = [save(step) for step in policies(32, seed=0, rows=256)]
    stored = [server.publish("run", file)["stored_bytes"] / len(file) for file in files]
    assert max(stored[1:]) < 0.07 and sum(stored[1:]) / 31 < 0.007
    assert 20 < int(embedded_deployment.sql("SELECT MAX(depth) FROM chunks")) < 28
    assert [server.original("run", number + 1) for number in range(32)] == files
    ok(server.patch("/v1/models/run", json={"retention": {"keep_last": 1}}))
    collect(server, grace=0)
    assert server.original("run") == files[-1] and fsck(server)["ok"]
    assert sum(packs(embedded_deployment).values()) < 0.8 * len(files[0])


@pytest.mark.parametrize(
    ("publish", "flags"),
    [
        ({}, ["--format", "original"]),
        ({}, ["--format", "pt"]),
        ({}, ["--dtype", "fp32"]),
        ({}, ["--dtype", "fp16", "--include", "embed.*"]),
        ({"dtype": "fp32"}, []),
        ("rows", []),
        ("columns", []),
        ("transposed", []),
    ],
    ids=str,
)
def test_any_download_comes_as_differences(embedded, moved, model, seed, tmp_path, publish, flags):
    for step in policies(2, seed):
        if publish == "transposed":
            embedded.publish(model, {key: tensor.t().contiguous().t() for key, tensor in step.items()})
        elif isinstance(publish, str):
            embedded.publish_files(model, dcp_files(step, 3, {"embed.weight": int(publish == "columns")}))
        else:
            embedded.publish(model, {"epoch": 1, "model": step}, **publish)
    query = {flag[2:]: value for flag, value in zip(flags[::2], flags[1::2], strict=True)}
    for number, most in ((1, 0.9), (2, 0.01), (2, 0.005)):
        transferred = moved(embedded, "pull", f"{model}@{number}", "-o", "w", *flags)
        expected = ok(embedded.download(model, number, **query)).content
        assert (tmp_path / "w").read_bytes() == expected
        assert transferred < most * len(expected)


def test_a_fine_tune_moves_as_a_delta_on_a_base_in_another_format(embedded, moved, model, seed, tmp_path):
    base = {"frozen": randn(300_000, seed=seed), "tuned": randn(300_000, seed=seed + 1)}
    tuned = base | {"tuned": base["tuned"] + 1e-5 * randn(300_000)}
    checkpoint = saved({"state_dict": {f"module.{key}": tensor for key, tensor in reversed(tuned.items())}})
    write_files(tmp_path, {"base.safetensors": save(base), "tuned.pt": checkpoint})
    embedded.publish(f"{model}-base", save(base))
    assert moved(embedded, "push", "tuned.pt", model, "--base", "base.safetensors") < 0.2 * len(checkpoint)
    assert embedded.original(model) == checkpoint
    assert moved(embedded, "pull", model, "-o", "w", "--base", "base.safetensors") < 0.2 * len(checkpoint)
    assert_same(safetensors.torch.load_file(tmp_path / "w"), dict(reversed(tuned.items())))
    assert (tmp_path / "base.safetensors").read_bytes() == save(base)


@pytest.mark.parametrize("kind", ["unpublished", "damaged", "truncated", "unrelated", "noise", "empty", "absent"])
def test_a_wrong_base_costs_bytes_alone(embedded, moved, model, seed, tmp_path, kind):
    first, second, third = map(save, policies(3, seed))
    bases = {
        "unpublished": second,
        "damaged": first[:5000] + bytes(100) + first[5100:],
        "truncated": first[:1000],
        "unrelated": save(policies(1, seed + 9)[0]),
        "noise": noise(50_000).numpy().tobytes(),
        "empty": b"",
    }
    write_files(tmp_path, {"new": third} | ({"base": bases[kind]} if kind in bases else {}))
    embedded.publish(model, first)
    assert moved(embedded, "push", "new", model, "--base", "base") > 0.4 * len(third)
    assert embedded.original(model) == third
    assert moved(embedded, "pull", model, "-o", "w", "--base", "base", "--format", "original") > 0.4 * len(third)
    assert (tmp_path / "w").read_bytes() == third


def folder_of(layout, step):
    if layout == "shards":
        shards = {f"model-0000{index}-of-00003.safetensors": key for index, key in enumerate(step, 1)}
        index = json.dumps({"weight_map": {key: name for name, key in shards.items()}}).encode()
        side = {
            "optimizer.pt": saved({"m": step["embed.weight"] * 3}),
            "sub/vocab.bin": noise(99_999).numpy().tobytes(),
        }
        weights = {name: save({key: step[key]}) for name, key in shards.items()}
        return weights | side | {"model.safetensors.index.json": index, "empty": b""}
    return dcp_files(step, 2) if layout == "dcp" else zero_3_files(cast(step, torch.float32), 2)


@pytest.mark.parametrize("layout", ["shards", "dcp", "zero"])
def test_a_folder_moves_as_differences(embedded, moved, model, seed, tmp_path, layout):
    folders = [folder_of(layout, step) for step in policies(2, seed)]
    size = sum(map(len, folders[0].values()))
    for index, most in enumerate([0.72, 0.012]):
        write_files(tmp_path / str(index), folders[index])
        assert moved(embedded, "push", index, model, "--base", index - 1 if index else "none") < most * size
        assert files_of(embedded, model) == folders[index]
        assert moved(embedded, "pull", model, "--format", "original", "-o", "out/") < most * size
        assert {name: (tmp_path / "out" / name).read_bytes() for name in folders[index]} == folders[index]


@pytest.mark.parametrize("layout", ["shards", "dcp"])
def test_each_rank_adds_only_its_differences_to_a_draft(server, moved, model, seed, tmp_path, layout):
    old, new = (folder_of(layout, step) for step in policies(2, seed))
    write_files(tmp_path / "old", old)
    write_files(tmp_path / "new", new := {name: data for name, data in new.items() if "/" not in name})
    server.publish_files(model, old)
    total = sum(moved(server, "push", f"new/{name}", model, "--draft", "d", "--base", "old") for name in new)
    assert total < 0.012 * sum(map(len, new.values()))
    moved(server, "push", model, "--draft", "d", "--publish")
    assert files_of(server, model) == new


@pytest.mark.parametrize("case", ["dcp-even", "ranks-grid"])
def test_real_ranks_push_their_own_files(embedded, moved, model, tmp_path, case):
    files = saved_by_ranks(case).files
    write_files(tmp_path, files)
    for name in files:
        moved(embedded, "push", name, model, "--draft", "d")
    ok(embedded.post(f"/v1/models/{model}/drafts/d/publish"), 201)
    assert files_of(embedded, model) == {os.path.basename(name): data for name, data in files.items()}


@pytest.fixture
def follower(tmp_path):
    started = []

    def start(url, *arguments):
        command = [binary(), "pull", *arguments, "--follow", "--interval", "20ms", "--json", "--url", url]
        started.append(Process(command, tmp_path / "follower", cwd=tmp_path, env=environment()))
        return started[-1]

    yield start
    for process in started:
        process.kill()


def lines(process, count):
    process.wait_until(lambda: process.output.count("\n") >= count, f"{count} pulls")
    return [json.loads(line) for line in process.output.splitlines()]


def test_a_follower_waits_for_its_alias_and_replaces_its_file_whole(embedded, follower, model, seed, tmp_path):
    steps = policies(4, seed)
    worker = follower(embedded.url, f"{model}@live", "-o", "w.safetensors")
    worker.wait_until(lambda: "waiting" in worker.log, "the follower to find no model")
    embedded.publish(model, steps[0], alias="live")
    lines(worker, 1)
    with open(tmp_path / "w.safetensors", "rb") as in_use:
        embedded.publish(model, steps[1])
        embedded.publish_files(model, dcp_files(steps[2], 2), alias="live")
        assert_same(lines(worker, 2) and safetensors.torch.load_file(tmp_path / "w.safetensors"), steps[2])
        assert_same(safetensors.torch.load(in_use.read()), steps[0])
    ok(embedded.put(f"/v1/models/{model}/aliases/live", json={"version": 2}))
    assert [line["version"] for line in lines(worker, 3)] == [1, 3, 2]
    (tmp_path / "w.safetensors").unlink()
    assert_same(lines(worker, 4) and safetensors.torch.load_file(tmp_path / "w.safetensors"), steps[1])


def test_a_follower_waits_for_another_pull_of_its_path(embedded, follower, model, tmp_path):
    embedded.publish(model, {"w": randn(4)})
    with open(tmp_path / "w.part", "wb") as taken:
        fcntl.flock(taken, fcntl.LOCK_EX)
        worker = follower(embedded.url, model, "-o", "w")
        worker.wait_until(lambda: "waiting: another pull" in worker.log, "the follower to find the lock")
    assert_same(lines(worker, 1) and safetensors.torch.load_file(tmp_path / "w"), {"w": randn(4)})


def test_a_follower_of_ranks_skips_steps_cheaply_and_outlasts_a_restart(embedded_deployment, follower, tmp_path):
    server = embedded_deployment.serve()
    steps = [dcp_files(step, 2) for step in policies(3, seed=0)]
    server.publish_files("run", steps[0], alias="live")
    worker = follower(server.url, "run@live", "-o", "w", "--retries", "0")
    lines(worker, 1)
    server.stop()
    worker.wait_until(lambda: "cannot be reached" in worker.log, "the follower to notice")
    embedded_deployment.serve(listen=server.url.removeprefix("http://"))
    server.publish_files("run", steps[1])
    server.publish_files("run", steps[2], alias="live")
    assert lines(worker, 2)[1]["transferred_bytes"] < 20_000
    assert (tmp_path / "w").read_bytes() == ok(server.download("run")).content


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [(["@1", "-o", "w"], "never moves"), ([""], "-o"), (["", "-o", "w", "--format", "original"], "3 files")],
)
def test_what_cannot_be_followed_is_refused(embedded, model, tmp_path, arguments, cause):
    embedded.publish_files(model, dcp_files({"w": randn(4)}, 2))
    result = statehouse("pull", model + arguments[0], *arguments[1:], "--follow", "--url", embedded.url, cwd=tmp_path)
    assert result.returncode == 2 and cause in result.stderr


def test_a_folder_with_another_tools_metadata_is_read(embedded, moved, model, tmp_path):
    write_files(tmp_path / "a", {"model.pt": saved({"w": randn(4)}), ".metadata": b"{}", "sub/.metadata/log": b"x"})
    moved(embedded, "push", "a", model)
    assert sorted(files_of(embedded, model)) == [".metadata", "model.pt"]
    assert_same(embedded.weights(model), {"w": randn(4)})
