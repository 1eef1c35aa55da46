"""What the sections share: settings, servers and the samples taken."""

import contextlib
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from support.deployment import Deployment
from support.services import S3, Postgres, run_postgres, run_s3

from .peers.servers import FileServer, run_mlflow, run_nginx
from .registry import Registry
from .workloads import Workloads

BACKENDS = ("embedded", "postgres")


@dataclass
class Bench:
    stack: contextlib.ExitStack
    scratch: Path
    workloads: Workloads
    backends: list[str]
    repeat: int
    samples: dict[str, list[float]] = field(default_factory=dict)

    def record(self, who: str, what: str, value: float) -> None:
        print(f"{who:9} {what:32} {value:.4g}", flush=True)
        self.samples.setdefault(f"{who}.{what}", []).append(float(f"{value:.6g}"))

    @cached_property
    def postgres_and_s3(self) -> tuple[Postgres, S3]:
        return self.stack.enter_context(run_postgres(fsync=True)), self.stack.enter_context(run_s3())

    @cached_property
    def mlflow(self) -> FileServer:
        return self.stack.enter_context(run_mlflow(self.scratch / "mlflow"))

    @cached_property
    def mlflow_on_s3(self) -> FileServer:
        return self.stack.enter_context(run_mlflow(self.scratch / "mlflow-s3", self.postgres_and_s3[1]))

    @cached_property
    def nginx(self) -> FileServer:
        return self.stack.enter_context(run_nginx())

    @contextlib.contextmanager
    def registry(self, backend: str) -> Iterator[Registry]:
        """A new process on an empty database and store, so that nothing is deduplicated against an earlier round."""
        with tempfile.TemporaryDirectory(dir=self.scratch) as home:
            deployment = Deployment(Path(home), *(self.postgres_and_s3 if backend == "postgres" else ()))
            with contextlib.closing(deployment):
                yield Registry(deployment)
