"""What `push` and `pull` move and how long they take, beside curl; and what a policy's steps cost to store and read.

Run as a module, it times the transfers on the loopback of a network namespace that was made for it.
"""

import contextlib
import json
import os
import subprocess
import sys
import time
from pathlib import Path

from support.deployment import binary, environment

from .. import measure, verify
from ..bench import Bench
from ..peers import deltas
from ..registry import Registry
from ..workloads import Workloads

GIGABIT = ["tc", "qdisc", "add", "dev", "lo", "root", "tbf", "rate", "1gbit", "burst", "512kb", "latency", "50ms"]


def _carried() -> int:
    """All that loopback has carried, in both directions, with the headers of TCP and HTTP."""
    rows = (line.split() for line in Path("/proc/net/dev").read_text().splitlines())
    return next(int(row[1]) for row in rows if row[0] == "lo:")


class Race:
    """Moves files through one registry by the command line, and through another by curl."""

    def __init__(self, bench: Bench, link: str, ours: Registry, plain: Registry) -> None:
        self.bench, self.link, self.ours, self.plain = bench, link, ours, plain

    def _time(self, who: str, what: str, size: int, *command: str | Path) -> None:
        peak = self.bench.scratch / "peak"
        os.sync()
        before, start = _carried(), time.perf_counter()
        timed = ["time", "--format=%M", f"--output={peak}", *command]
        subprocess.run(timed, env=environment(), stdout=subprocess.DEVNULL, check=True)
        self.bench.record(who, f"{self.link}_{what}_s", time.perf_counter() - start)
        self.bench.record(who, f"{self.link}_{what}_share", (_carried() - before) / size)
        if who != "curl":
            self.bench.record(who, "client_peak_mib", int(peak.read_text()) / 1024)

    def _command(self, *arguments: str | Path) -> list[str | Path]:
        return [binary(), *arguments, "--url", self.ours.server.url]

    def push(self, what: str, model: str, file: Path, base: Path | None = None) -> None:
        measure.warm(file, base or file)
        size = file.stat().st_size
        self._time("curl", what, size, *measure.CURL, "--upload-file", file, self.plain.publish_url(model))
        flags = [f"--base={base}"] if base else []
        self._time("embedded", what, size, *self._command("push", file, model, *flags))
        stored = self.ours.server.version(model)["files"][0]["sha256"]
        measure.check(stored == self.plain.server.version(model)["files"][0]["sha256"], f"{what} stored other bytes")

    def pull(self, what: str, number: int, name: str) -> None:
        ours, plain = self.bench.scratch / name, self.bench.scratch / "by-curl"
        plain.unlink(missing_ok=True)
        size = self.ours.server.version("policy", number)["files"][0]["size"]
        self._time("curl", what, size, *measure.CURL, "--output", plain, self.ours.download_url("policy", number))
        self._time("embedded", what, size, *self._command("pull", f"policy@{number}", "-o", ours))
        measure.check(subprocess.run(["cmp", ours, plain]).returncode == 0, f"{what} gave other bytes")

    def first(self) -> None:
        (self.bench.scratch / "worker").unlink(missing_ok=True)
        self.push("push_first", "policy", self.bench.workloads.policies()[0])
        self.pull("pull_first", 1, "worker")

    def rest(self) -> None:
        steps = self.bench.workloads.policies()
        subprocess.run(["cp", self.bench.scratch / "worker", self.bench.scratch / "late-worker"], check=True)
        self.push("push_step", "policy", steps[1], base=steps[0])
        self.pull("pull_step", 2, "worker")
        for base, file in zip(steps[1:10], steps[2:11], strict=True):
            subprocess.run(self._command("push", file, "policy", "--base", base), stdout=subprocess.DEVNULL, check=True)
        self.pull("pull_ten", 11, "late-worker")
        self.pull("pull_same", 11, "late-worker")
        self.push("push_same", "again", steps[1])
        for what, file in zip(("push_gpt2", "push_lastblock"), self.bench.workloads.gpt2(), strict=True):
            self.push(what, "gpt2", file)


def _transfers(bench: Bench) -> None:
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    for link in ("loopback", "gigabit"):
        if link == "gigabit":
            subprocess.run(GIGABIT, check=True)
        for _ in range(bench.repeat):
            with bench.registry("embedded") as ours, bench.registry("embedded") as plain:
                race = Race(bench, link, ours, plain)
                race.first()
                if link == "gigabit":
                    race.rest()


def _steps_on_disk(bench: Bench, backend: str) -> None:
    first, *steps = bench.workloads.policies()
    with bench.registry(backend) as registry:
        registry.publish("policy", first)
        before = registry.disk_bytes()
        for file in steps:
            registry.publish("policy", file)
        bench.record(backend, "step_ratio", (registry.disk_bytes() - before) / len(steps) / first.stat().st_size)
        verify.same_bytes(registry.download_url("policy", 12, format="original"), steps[-1])
        for _ in range(bench.repeat):
            bench.record(backend, "step_first_s", measure.download(registry.download_url("policy", 1)))
            bench.record(backend, "step_last_s", measure.download(registry.download_url("policy", 12)))


def run(bench: Bench) -> None:
    steps = bench.workloads.policies()
    bench.workloads.gpt2()
    for who, size in (("index", deltas.index_and_value), ("xor", deltas.xor_and_zstd)):
        for what, new in (("step", steps[1]), ("ten", steps[10])):
            bench.record(who, f"gigabit_pull_{what}_share", size(steps[0], new) / new.stat().st_size)
    for backend in bench.backends:
        _steps_on_disk(bench, backend)
    isolated = ["unshare", "--map-root-user", "--net", sys.executable, "-m", __name__]
    subprocess.run([*isolated, bench.scratch, bench.workloads.folder, str(bench.repeat)], check=True)
    bench.samples |= json.loads((bench.scratch / "link.json").read_text())


if __name__ == "__main__":
    scratch, workloads, repeat = sys.argv[1:]
    measure.check(_carried() == 0, "this throttles loopback, so it needs a new network namespace")
    inside = Bench(contextlib.ExitStack(), Path(scratch), Workloads(Path(workloads)), ["embedded"], int(repeat))
    _transfers(inside)
    Path(scratch, "link.json").write_text(json.dumps(inside.samples))
