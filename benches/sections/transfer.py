"""Uploads and downloads of the same files through Statehouse, MLflow, nginx and the bare S3 server, taking turns."""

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


def _s3_alone(bench: Bench, name: str, file: Path) -> None:
    """What the S3 server takes by itself, on the cores that it shares with Statehouse."""
    _, s3 = bench.postgres_and_s3
    bench.record("s3", f"{name}_upload_s", measure.upload(file, s3.url("/plain"), *s3.signing))
    bench.record("s3", f"{name}_download_s", measure.download(s3.url("/plain"), *s3.signing))
    s3.request("DELETE", "/plain")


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
    if "postgres" in bench.backends:
        peers["mlflow_s3"] = bench.mlflow_on_s3
    for index in range(bench.repeat):
        for name, file, parent in (("gpt2", bench.workloads.gpt2()[0], None), ("distilbert", child, base)):
            for backend in bench.backends:
                _statehouse(bench, backend, name, file, parent, check=index == 0)
            if "postgres" in bench.backends:
                _s3_alone(bench, name, file)
            for who, server in peers.items():
                _peer(bench, who, server, name, file, check=index == 0)
