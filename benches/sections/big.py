"""512 MiB against 5 GiB: time, memory, a cast job's memory, and the bytes read for one small tensor."""

import contextlib
import itertools
from pathlib import Path

from support.proxy import Proxy

from .. import measure, verify
from ..bench import Bench
from ..registry import Registry
from ..workloads import SMALL_TENSOR, SMALL_TENSOR_BYTES


def _read_for_small_tensor(bench: Bench, registry: Registry, file: Path) -> int:
    """What a new process reads from files, the embedded database included, and from S3."""
    expected = {SMALL_TENSOR: verify.weights_of(file)[SMALL_TENSOR]}

    def fetch() -> int:
        before = measure.bytes_read(registry.pid)
        url = registry.download_url("big", include=SMALL_TENSOR)
        verify.same_weights(url, expected, bench.scratch / "small.safetensors")
        return measure.bytes_read(registry.pid) - before

    if not registry.deployment.store:
        registry.restart()
        return fetch()
    with contextlib.closing(Proxy(registry.deployment.store.port)) as proxy:
        registry.restart({"AWS_ENDPOINT": proxy.url})
        before = proxy.down.carried
        return fetch() + proxy.down.carried - before


def _examine(bench: Bench, backend: str, registry: Registry, mib: int, file: Path) -> None:
    for _ in range(bench.repeat):
        bench.record(backend, f"sized_{mib}_download_s", measure.download(registry.download_url("big")))
    verify.same_bytes(registry.download_url("big", format="original"), file)
    for kind in ("safetensors", "pt"):
        url = registry.download_url("big", format=kind)
        verify.same_weights(url, verify.weights_of(file), bench.scratch / f"download.{kind}")
    bench.record(backend, f"sized_{mib}_peak_mib", measure.peak_mib(registry.pid))

    read = _read_for_small_tensor(bench, registry, file)
    measure.check(read > SMALL_TENSOR_BYTES / 2, f"{read} bytes cannot hold the tensor: reads were missed")
    bench.record(backend, f"sized_{mib}_small_read_kib", read / 1024)

    registry.restart()
    bench.record(backend, f"sized_{mib}_cast_s", registry.cast("big"))
    bench.record(backend, f"sized_{mib}_cast_peak_mib", measure.peak_mib(registry.pid))


def run(bench: Bench) -> None:
    # Each round leaves 5 GB in the S3 server until the benchmark ends.
    for backend, index, mib in itertools.product(bench.backends, range(min(bench.repeat, 3)), (512, 5120)):
        file = bench.workloads.sized(mib)
        with bench.registry(backend) as registry:
            bench.record(backend, f"sized_{mib}_upload_s", registry.publish("big", file))
            if index == 0:
                _examine(bench, backend, registry, mib, file)
