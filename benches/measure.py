"""Clocks, timed transfers, and what /proc says about a process."""

import contextlib
import os
import platform
import subprocess
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

MIB = 1 << 20
CURL = ["curl", "--silent", "--show-error", "--fail-with-body", "--noproxy", "*", "--globoff"]


def check(condition: object, message: str) -> None:
    if not condition:
        raise RuntimeError(message)


def timed(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


@dataclass
class Done:
    output: str
    seconds: float
    peak_mib: float


def command(words: Sequence[str | Path], scratch: Path, env: Mapping[str, str] | None = None) -> Done:
    peak = scratch / "peak"
    start = time.perf_counter()
    with_peak = ["time", "--format=%M", f"--output={peak}", *words]
    done = subprocess.run(with_peak, env={**os.environ, **(env or {})}, cwd=scratch, capture_output=True, text=True)
    seconds = time.perf_counter() - start
    check(done.returncode == 0, f"{words}: {done.stderr}")
    return Done(done.stdout, seconds, int(peak.read_text()) / 1024)


def curl(*arguments: str | Path, until: str = "time_total") -> float:
    """Seconds that one request took, by curl's clock."""
    command = [*CURL, "--write-out", f"%{{stderr}}%{{{until}}}", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True)
    check(done.returncode == 0, f"curl {arguments}: {done.stderr} {done.stdout}")
    return float(done.stderr)


def upload(file: Path, url: str, *options: str) -> float:
    warm(file)
    return curl(*options, "--upload-file", file, url)


def download(url: str, *options: str) -> float:
    os.sync()
    return curl(*options, "--output", os.devnull, url)


def first_byte(url: str) -> float:
    return curl("--output", os.devnull, url, until="time_starttransfer")


def warm(*files: Path) -> None:
    """Put the inputs in the page cache and flush dirty pages, so that nobody pays for another's disk traffic."""
    subprocess.run(["cat", *files], stdout=subprocess.DEVNULL, check=True)
    os.sync()


@contextlib.contextmanager
def on_core(index: int) -> Iterator[None]:
    """The processes that are started meanwhile stay on one of this process's cores."""
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [sorted(cores)[index]])
    try:
        yield
    finally:
        os.sched_setaffinity(0, cores)


def _field(path: str, name: str) -> str:
    lines = (line.partition(":") for line in Path(path).read_text().splitlines())
    return next((value.strip() for key, _, value in lines if key.strip() == name), "unknown")


def peak_mib(pid: int) -> float:
    return int(_field(f"/proc/{pid}/status", "VmHWM").split()[0]) / 1024


def resident_mib(pid: int) -> float:
    return int(_field(f"/proc/{pid}/status", "VmRSS").split()[0]) / 1024


def bytes_read(pid: int) -> int:
    return int(_field(f"/proc/{pid}/io", "rchar"))


def cpu_seconds(pid: int) -> float:
    user, system = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13]
    return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")


def machine() -> dict[str, object]:
    return {
        "cpu": _field("/proc/cpuinfo", "model name"),
        "cores": len(os.sched_getaffinity(0)),
        "memory": _field("/proc/meminfo", "MemTotal"),
        "kernel": platform.release(),
        "nice": os.nice(0),
    }
