"""MLflow and nginx on loopback, as plain file servers."""

import contextlib
import os
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import requests
from support.process import Process, free_ports, wait_until
from support.services import BUCKET, S3


@dataclass
class FileServer:
    url: str
    files_path: str

    def file_url(self, name: str) -> str:
        return f"{self.url}{self.files_path}/{name}"

    def delete(self, name: str) -> None:
        requests.delete(self.file_url(name), timeout=60).raise_for_status()


def _answers(url: str) -> bool:
    try:
        return requests.get(url, timeout=60).ok
    except requests.ConnectionError:
        return False


@contextlib.contextmanager
def run_mlflow(home: Path, s3: S3 | None = None) -> Iterator[FileServer]:
    """Its artifacts go to a local folder, or to the S3 server."""
    home.mkdir(exist_ok=True)
    (port,) = free_ports(1)
    options = f"--host 127.0.0.1 --port {port} --workers 2 --backend-store-uri sqlite:///mlflow.db"
    destination = f"s3://{BUCKET}/mlflow" if s3 else home / "files"
    command = [sys.executable, "-m", "mlflow", "server", *options.split(), "--artifacts-destination", destination]
    env = {
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "MLFLOW_MODEL_CATALOG_URI": "",
        # Its idle job runners would take CPU time from everyone's measurements.
        "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
    }
    if s3:
        env |= s3.env | {"MLFLOW_S3_ENDPOINT_URL": s3.endpoint, "AWS_EC2_METADATA_DISABLED": "true"}
    process = Process(command, home / "mlflow", cwd=home, env=os.environ | env)
    try:
        wait_until(lambda: process.log.count("Application startup complete") >= 2, "both MLflow workers", timeout=300)
        yield FileServer(f"http://127.0.0.1:{port}", "/api/2.0/mlflow-artifacts/artifacts")
    finally:
        process.stop()


@contextlib.contextmanager
def run_nginx() -> Iterator[FileServer]:
    with tempfile.TemporaryDirectory(prefix="statehouse-nginx-") as folder:
        home, (port,) = Path(folder), free_ports(1)
        # Under root, the worker runs as another user.
        home.chmod(0o711)
        (home / "files").mkdir()
        (home / "files").chmod(0o777)
        spools = "".join(f"{kind}_temp_path {kind};" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))
        (home / "nginx.conf").write_text(f"""
            daemon off; worker_processes 1; pid nginx.pid; events {{}}
            http {{
                access_log off; sendfile on; client_max_body_size 0; client_body_buffer_size 1m; {spools}
                server {{ listen 127.0.0.1:{port}; root files; dav_methods PUT DELETE; autoindex on; }}
            }}
        """)
        process = Process(["nginx", "-p", home, "-c", "nginx.conf", "-e", "stderr"], home / "nginx")
        try:
            process.wait_until(lambda: _answers(f"http://127.0.0.1:{port}/"), "nginx")
            yield FileServer(f"http://127.0.0.1:{port}", "")
        finally:
            process.stop()
