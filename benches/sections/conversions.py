"""Quantizing, merging and averaging a 5 GiB model: as a job and as a local command, beside the usual scripts."""

import os
import shutil
import sys
import time
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from support.client import ok
from support.process import Process, wait_until

from .. import measure
from ..bench import Bench
from ..registry import Registry

PEERS = Path(__file__).parents[1] / "peers"
REQUESTS: dict[str, dict[str, Any]] = {
    **{scheme: {"op": "quantize", "from": ["llm@1"], "scheme": scheme} for scheme in ("fp8", "int8", "int4")},
    "merge": {"op": "merge_lora", "from": ["adapter"], "base": "llm@1"},
    "average": {"op": "average", "from": ["llm@1", "llm@2"]},
}
LEASE = ("--lease", "5s")


def _files(*folders: Path) -> list[Path]:
    return [path for folder in folders for path in folder.rglob("*") if path.is_file()]


def _locally(bench: Bench, name: str, first: Path, second: Path, adapter: Path) -> None:
    sources = {"merge": [first, adapter], "average": [first, second]}.get(name, [first])
    scripts: dict[str, list[str | Path]]
    ours: list[str | Path]
    if name in ("merge", "average"):
        scripts = {"pytorch": [sys.executable, PEERS / "blends.py", name, *sources]}
        ours = ["merge", "--base", *sources] if name == "merge" else ["average", *sources]
    else:
        start: list[str | Path] = [os.environ["COMPRESSOR_PYTHON"], PEERS / "compressor.py"]
        scripts = {way: [*start, way, name, "128", first] for way in ("oneshot", "model_free")}
        ours = ["quantize", "--scheme", name, first]
    out = bench.scratch / "converted"
    for who, command in (scripts | {"local": [os.environ["STATEHOUSE_BIN"], *ours]}).items():
        measure.warm(*_files(*sources))
        done = measure.command([*command, out], bench.scratch)
        bench.record(who, f"{name}_5g_s", done.seconds if who == "local" else float(done.output.split()[-1]))
        bench.record(who, f"{name}_5g_peak_mib", done.peak_mib)
        shutil.rmtree(out)


class Pool:
    """A server without workers, which has the models."""

    def __init__(self, registry: Registry, first: Path, second: Path, adapter: Path) -> None:
        for model, folder in [("llm", first), ("llm", second), ("adapter", adapter)]:
            registry.push(model, folder)
        registry.server.stop()
        self.deployment = registry.deployment
        self.server = self.deployment.serve("--workers", "0", *LEASE)
        self.digests: dict[str, str] = {}

    def _pinned_worker(self, core: int) -> Process:
        """With one thread alone, it would still do its reading and writing on another core."""
        with measure.on_core(core):
            return self.deployment.spawn("worker", *LEASE, "--threads", "1")

    def derive(self, name: str, pinned: int = 0, kill: bool = False) -> tuple[float, float]:
        """A job's seconds on one new worker with every core, or on some with one each, and their highest peak of
        memory. Its result is always the same, and is then deleted, so that the next has nothing to share."""
        workers = [self._pinned_worker(core) for core in range(pinned)] or [self.deployment.spawn("worker", *LEASE)]
        count = len(workers)
        wait_until(lambda: len(self.server.items("/v1/workers")) == count, "the workers")
        if not self.deployment.store:
            measure.warm(*_files(self.deployment.data_dir / "objects/packs"))
        os.sync()
        start = datetime.now(UTC)
        job = ok(self.server.post("/v1/models/out/derivations", json=REQUESTS[name], wait=False), 202).json()["job"]
        while job["status"] in ("queued", "running"):
            # Asking more often would take from the workers' cores.
            time.sleep(0.5)
            job = self.server.json(f"/v1/jobs/{job['id']}")
            if kill and job["progress"] > 0.4 and len(workers) == count:
                workers.pop().kill()
        measure.check(job["status"] == "succeeded" and job["attempts"] == 1 + kill, f"the job ended as {job}")
        seconds = (datetime.fromisoformat(job["finished_at"]) - start).total_seconds()
        peak = max(measure.peak_mib(worker.child.pid) for worker in workers)
        digest = self.server.version("out")["weights"]["digest"]
        measure.check(self.digests.setdefault(name, digest) == digest, f"{name} gave other bytes")
        for worker in workers:
            worker.stop()
        ok(self.server.delete("/v1/models/out"), 204)
        ok(self.server.post("/v1/gc", grace=0))
        return seconds, peak


def run(bench: Bench) -> None:
    folders = bench.workloads.llama()
    for backend in bench.backends:
        with bench.registry(backend) as registry:
            pool = Pool(registry, *folders)
            # Each result stays in the S3 server's files until the benchmark ends.
            rounds = min(bench.repeat, 3) if backend == "embedded" else 1
            for name in list(REQUESTS) * rounds:
                seconds, peak = pool.derive(name)
                bench.record(backend, f"{name}_5g_s", seconds)
                bench.record(backend, f"{name}_5g_peak_mib", peak)
                if backend == "embedded":
                    _locally(bench, name, *folders)
                    for count in (1, 2):
                        seconds, _ = pool.derive(name, pinned=count)
                        bench.record(backend, f"{name}_5g_on_{count}_s", seconds)
            seconds, _ = pool.derive("int4", pinned=2, kill=True)
            bench.record(backend, "int4_5g_killed_s", seconds)
