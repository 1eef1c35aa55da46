"""The life of one real checkpoint: publish, a second epoch, their diff, exact downloads and a stored cast."""

import json
import math
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import requests

from .. import measure, verify
from ..bench import Bench
from ..registry import Registry


def _pytorch(task: str, *files: Path) -> dict[str, Any]:
    os.sync()
    return json.loads(subprocess.check_output([sys.executable, "-m", "benches.peers.pytorch", task, *files]))


def _watched_publish(bench: Bench, backend: str, registry: Registry, file: Path) -> None:
    measure.warm(file)
    latencies = []
    with ThreadPoolExecutor(1) as pool, requests.Session() as session:
        before = measure.cpu_seconds(registry.pid)
        publish = pool.submit(measure.curl, "--upload-file", file, registry.publish_url("gpt2"))
        while not publish.done():
            latencies.append(measure.timed(lambda: session.get(f"{registry.server.url}/healthz").raise_for_status()))
            time.sleep(0.03)
    bench.record(backend, "publish_cores", (measure.cpu_seconds(registry.pid) - before) / publish.result())
    bench.record(backend, "healthz_worst_ms", 1000 * max(latencies))


def _verify(bench: Bench, registry: Registry, file: Path, version: int) -> None:
    weights, target = verify.weights_of(file), bench.scratch / "download.safetensors"
    halves = {name: tensor.half() for name, tensor in weights.items()}
    verify.same_weights(registry.download_url("gpt2", version), weights, target)
    verify.same_weights(registry.download_url("gpt2", version, dtype="fp16"), halves, target)
    verify.same_bytes(registry.download_url("gpt2", version, format="original"), file)


def run(bench: Bench) -> None:
    first, second = bench.workloads.gpt2()
    for index in range(bench.repeat):
        measure.warm(first, second)
        bench.record("pytorch", "cast_s", _pytorch("cast", first, bench.scratch / "half.safetensors")["seconds"])
        (bench.scratch / "half.safetensors").unlink()
        expected = _pytorch("diff", first, second)
        bench.record("pytorch", "diff_s", expected["seconds"])
        for backend in bench.backends:
            with bench.registry(backend) as registry:
                _watched_publish(bench, backend, registry, first)
                size = registry.disk_bytes()
                bench.record(backend, "gpt2_ratio", size / first.stat().st_size)
                registry.publish("gpt2", second)
                bench.record(backend, "lastblock_mb", (registry.disk_bytes() - size) / 1e6)

                diff = bench.scratch / "diff.json"
                url = f"{registry.server.url}/v1/diff?from=gpt2@1&to=gpt2@2"
                os.sync()
                bench.record(backend, "diff_s", measure.curl("--output", diff, url))
                got = {tensor["name"]: tensor["l2"] for tensor in json.loads(diff.read_text())["tensors"]}
                agree = all(math.isclose(l2, expected["result"][name], rel_tol=1e-6) for name, l2 in got.items())
                measure.check(agree and got.keys() == expected["result"].keys(), "the diff disagrees with PyTorch")

                bench.record(backend, "cast_s", registry.cast("gpt2"))
                if index == 0:
                    # The first version's fp16 is the stored cast; the second's is cast on the way out.
                    _verify(bench, registry, first, 1)
                    _verify(bench, registry, second, 2)
                bench.record(backend, "gpt2_peak_mib", measure.peak_mib(registry.pid))
