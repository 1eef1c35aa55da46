"""Uploads and downloads of the same files through Statehouse, MLflow and nginx, taking turns."""

from pathlib import Path

from .. import measure, verify
from ..bench import Bench
from ..peers.servers import FileServer


def _peer(bench: Bench, who: str, server: FileServer, name: str, file: Path, check: bool) -> None:
    url = server.file_url(file.name)
    bench.record(who, f"{name}_upload_s", measure.upload(file, url))
    bench.record(who, f"{name}_download_s", measure.download(url))
    if check:
        verify.same_bytes(url, file)
    server.delete(file.name)


def _statehouse(bench: Bench, backend: str, name: str, file: Path, base: Path | None, check: bool) -> None:
    with bench.registry(backend) as registry:
        if base:
            registry.publish("base", base)
        parent = {"parent": "base@1"} if base else {}
        bench.record(backend, f"{name}_upload_s", registry.publish(name, file, **parent))
        url = registry.download_url(name, format="original")
        bench.record(backend, f"{name}_download_s", measure.download(url))
        if name == "gpt2":
            bench.record(backend, "gpt2_fp16_download_s", measure.download(registry.download_url(name, dtype="fp16")))
        if check:
            verify.same_bytes(url, file)


def run(bench: Bench) -> None:
    base, child = bench.workloads.pair("distilbert")
    peers = {"mlflow": bench.mlflow, "nginx": bench.nginx}
    for index in range(bench.repeat):
        for name, file, parent in (("gpt2", bench.workloads.gpt2()[0], None), ("distilbert", child, base)):
            for backend in bench.backends:
                _statehouse(bench, backend, name, file, parent, check=index == 0)
            for who, server in peers.items():
                _peer(bench, who, server, name, file, check=index == 0)
