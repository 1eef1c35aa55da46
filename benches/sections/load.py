"""Loads that could take a server down. Under each: its memory, its readiness, and how long a small download takes."""

import contextlib
import hashlib
import resource
import select
import shutil
import socket
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import urlsplit

import requests
import safetensors.torch
import torch
from support.client import ok

from .. import measure
from ..bench import Bench
from ..measure import MIB, check
from ..registry import Registry

SLOW_RATE = 64 << 10
SLOW_SECONDS = 40
SETTLE_SECONDS = 10
SMALL = safetensors.torch.save({"w": torch.arange(256.0)}, {"format": "pt"})


@contextlib.contextmanager
def _watched(bench: Bench, backend: str, registry: Registry, load: str) -> Iterator[None]:
    """Probes a new process for as long as the block runs, and then lets it settle."""
    registry.restart()
    done = threading.Event()

    def probe() -> tuple[float, int]:
        slowest, unready = 0.0, 0
        while not done.wait(0.05):
            start = time.perf_counter()
            check(registry.server.original("small") == SMALL, "the small download is wrong")
            slowest = max(slowest, time.perf_counter() - start)
            unready += not registry.server.get("/readyz").ok
        check(slowest, "the load ended before the first probe")
        return slowest, unready

    with ThreadPoolExecutor(1) as pool:
        probing = pool.submit(probe)
        try:
            yield
        finally:
            done.set()
    slowest, unready = probing.result()
    bench.record(backend, f"{load}_peak_mib", measure.peak_mib(registry.pid))
    bench.record(backend, f"{load}_small_worst_ms", 1000 * slowest)
    bench.record(backend, f"{load}_unready", unready)
    time.sleep(SETTLE_SECONDS)
    bench.record(backend, f"{load}_after_mib", measure.resident_mib(registry.pid))


def _at_once(count: int, request: Callable[[int], object]) -> list[object]:
    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(request, range(count)))


def _read_slowly(url: str, file: Path, starts: list[int]) -> list[int]:
    """Reads from each offset at the slow rate, and checks every byte. Returns how many each reader got."""
    address, original = urlsplit(url), file.read_bytes()
    received = {}
    with contextlib.ExitStack() as stack:
        for start in starts:
            reader = stack.enter_context(socket.socket())
            # So that the kernel does not take much of the download on the reader's behalf.
            reader.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2 * SLOW_RATE)
            reader.connect((address.hostname, address.port))
            head = f"GET {address.path}?{address.query} HTTP/1.1\r\nHost: localhost\r\nRange: bytes={start}-\r\n\r\n"
            reader.sendall(head.encode())
            reader.setblocking(False)
            received[reader] = bytearray()
        started = time.monotonic()
        while (elapsed := time.monotonic() - started) < SLOW_SECONDS:
            for reader, data in received.items():
                with contextlib.suppress(BlockingIOError):
                    data += reader.recv(min(SLOW_RATE, max(1, int(elapsed * SLOW_RATE) - len(data))))
            time.sleep(0.2)
    counts = []
    for start, data in zip(starts, received.values(), strict=True):
        answer, _, body = data.partition(b"\r\n\r\n")
        is_served = answer.startswith(b"HTTP/1.1 206")
        check(is_served or answer.startswith(b"HTTP/1.1 429") or not answer, f"a slow reader got {answer[:100]!r}")
        check(not is_served or original[start : start + len(body)] == body, "a slow reader got wrong bytes")
        counts.append(len(body) if is_served else 0)
    return counts


def _slow_readers(bench: Bench, backend: str, registry: Registry) -> None:
    file = bench.workloads.gpt2()[0]
    registry.publish("gpt2", file)
    for count in (200, 1000):
        # In a rollout they read the same bytes. Apart, they have no frame in common.
        for name, step in (("rollout", 0), ("apart", (file.stat().st_size - 4 * MIB) // count)):
            with _watched(bench, backend, registry, load := f"slow_{count}_{name}"):
                url = registry.download_url("gpt2", format="original")
                counts = _read_slowly(url, file, [index * step for index in range(count)])
            served = sum(got >= 0.9 * SLOW_RATE * SLOW_SECONDS for got in counts)
            bench.record(backend, f"{load}_served", served)


def _digest(url: str) -> str:
    with requests.get(url, stream=True, timeout=600) as response:
        return hashlib.file_digest(ok(response).raw, "sha1").hexdigest()


def _diffs_and_casts(bench: Bench, backend: str, registry: Registry) -> None:
    generator = torch.Generator().manual_seed(0)
    values = torch.randn(6 * MIB, generator=generator)
    for _ in range(2):
        values = values + 1e-3 * torch.randn(6 * MIB, generator=generator)
        registry.server.publish("pair", {"w": values})
    with _watched(bench, backend, registry, "diffs"):
        answers = _at_once(32, lambda _: ok(registry.server.get("/v1/diff?from=pair@1&to=pair@2")).text)
    check(len(set(answers)) == 1, "the diffs differ")

    for file in bench.workloads.pair("distilbert"):
        registry.publish("delta", file)
    with _watched(bench, backend, registry, "casts"):
        digests = _at_once(32, lambda _: _digest(registry.download_url("delta", 2, dtype="fp16")))
    check(set(digests) == {_digest(registry.download_url("delta", 2, dtype="fp16"))}, "the downloads differ")


def _heads(bench: Bench, backend: str, registry: Registry) -> None:
    registry.publish("many", bench.workloads.small_tensors(500_000))
    with _watched(bench, backend, registry, "heads"):
        _at_once(12, lambda _: ok(requests.head(registry.download_url("many"), timeout=600)))


def _uploads(bench: Bench, backend: str, registry: Registry) -> None:
    files = bench.workloads.gzipped()
    with _watched(bench, backend, registry, "gzip"):
        _at_once(2, lambda index: measure.curl("-T", files[index], registry.publish_url(f"gzip{index}")))

    with _watched(bench, backend, registry, "idle_upload"):
        free = shutil.disk_usage(registry.deployment.data_dir).free
        with socket.create_connection(("127.0.0.1", urlsplit(registry.server.url).port)) as idle:
            head = f"PUT /v1/models/idle/versions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {free - 512 * MIB}"
            idle.sendall(f"{head}\r\n\r\nx".encode())
            registry.publish("beside", bench.workloads.sized(512))
            check(not select.select([idle], [], [], 0)[0], "the idle upload was refused, and so was no load")


def run(bench: Bench) -> None:
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    for backend in bench.backends:
        for load in (_slow_readers, _diffs_and_casts, _heads, _uploads):
            with bench.registry(backend) as registry:
                registry.server.publish("small", SMALL)
                load(bench, backend, registry)
