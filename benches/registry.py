"""A running Statehouse, as the sections use it."""

import contextlib
import os
import sqlite3
import subprocess
import time
from pathlib import Path
from urllib.parse import urlencode

from support.client import ok
from support.deployment import Deployment, binary

from . import measure


class Registry:
    def __init__(self, deployment: Deployment) -> None:
        self.deployment = deployment
        self.server = deployment.serve()
        self._empty_database = self._postgres_bytes() if deployment.postgres else 0

    @property
    def pid(self) -> int:
        return self.server.child.pid

    def restart(self, env: dict[str, str] | None = None) -> None:
        """Forget caches and the memory peak."""
        self.server.stop()
        self.server = self.deployment.serve(env=env)

    def publish_url(self, model: str, **query: str) -> str:
        return f"{self.server.url}/v1/models/{model}/versions?{urlencode(query)}"

    def download_url(self, model: str, version: int = 1, **query: str) -> str:
        return f"{self.server.url}/v1/models/{model}/versions/{version}/download?{urlencode(query)}"

    def publish(self, model: str, file: Path, **query: str) -> float:
        return measure.upload(file, self.publish_url(model, **query))

    def push(self, model: str, folder: Path) -> None:
        subprocess.run([binary(), "push", folder, model, "--url", self.server.url], check=True, capture_output=True)

    def cast(self, model: str) -> float:
        """Seconds from asking for a stored fp16 cast of the first version until its job has succeeded."""
        os.sync()
        start = time.perf_counter()
        job = ok(self.server.post(f"/v1/models/{model}/versions/1/conversions", json={"dtype": "fp16"}), 202).json()
        while job["status"] in ("queued", "running"):
            time.sleep(0.03)
            job = self.server.json(f"/v1/jobs/{job['id']}")
        measure.check(job["status"] == "succeeded", f"the cast ended as {job}")
        return time.perf_counter() - start

    def sql(self, script: str) -> None:
        if self.deployment.postgres:
            self.deployment.postgres.sql(script, self.deployment.name)
        else:
            with contextlib.closing(sqlite3.connect(self.deployment.data_dir / "catalog.db", timeout=60)) as db:
                db.executescript(script)

    def disk_bytes(self) -> int:
        """Objects and database. Write-ahead logs, which are recycled, and an empty Postgres database do not count."""
        if self.deployment.postgres:
            return sum(self.deployment.objects().values()) + self._postgres_bytes() - self._empty_database
        self.sql("PRAGMA wal_checkpoint(TRUNCATE)")
        return sum(path.stat().st_size for path in self.deployment.data_dir.rglob("*") if path.is_file())

    def _postgres_bytes(self) -> int:
        return int(self.deployment.postgres.sql(f"SELECT pg_database_size('{self.deployment.name}')"))
