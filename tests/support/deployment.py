"""The binary under test, on a database and an object store of its own."""

import contextlib
import os
import re
import sqlite3
import subprocess
import uuid
from pathlib import Path
from unittest import mock

from .client import Client
from .process import Process
from .services import BUCKET

ROOT = Path(__file__).resolve().parents[2]
# A relative STATEHOUSE_BIN starts here, even in a test that changes the working folder.
START = Path.cwd()


def binary():
    assert "STATEHOUSE_BIN" in os.environ, "use tests/run, or set STATEHOUSE_BIN to the binary under test"
    return (START / os.environ["STATEHOUSE_BIN"]).resolve()


@contextlib.contextmanager
def torch_build():
    """Within this, the binary under test is the one with the `torch` feature, if that is another."""
    with mock.patch.dict(os.environ, STATEHOUSE_BIN=os.environ.get("STATEHOUSE_TORCH_BIN", str(binary()))):
        yield


def environment(extra=None):
    """The caller's environment without its own registry or cloud settings."""
    foreign = ("STATEHOUSE_", "AWS_", "GOOGLE_", "AZURE_")
    return {k: v for k, v in os.environ.items() if not k.startswith(foreign)} | (extra or {})


def statehouse(*arguments, env=None, **options):
    """Run a subcommand to its end, and return the `CompletedProcess`."""
    command = [binary(), *map(str, arguments)]
    return subprocess.run(command, env=environment(env), capture_output=True, text=True, timeout=120, **options)


class Server(Process, Client):
    """A running `statehouse serve`, and a client of it."""

    def __init__(self, deployment, flags, stem, env, listen="127.0.0.1:0", **popen):
        command = [binary(), "serve", "--listen", listen, *deployment.flags, *flags]
        Process.__init__(self, command, stem, env=env, **popen)
        deployment.processes.append(self)
        ready = self.wait_until(lambda: re.search(r"listening on (http://\S+)\n", self.output), "the server to listen")
        Client.__init__(self, ready[1])
        self.deployment = deployment


class Deployment:
    """SQLite and a local folder, or in their place a new Postgres database and a new prefix of a bucket."""

    def __init__(self, home, postgres=None, store=None):
        self.home, self.postgres, self.store = home, postgres, store
        self.name = f"d{uuid.uuid4().hex}"
        self.data_dir = home / "data"
        self.flags = ["--data-dir", self.data_dir]
        self.env = {}
        self.processes = []
        if postgres:
            postgres.sql(f"CREATE DATABASE {self.name}")
            self.flags += ["--database-url", postgres.url(self.name)]
        if store:
            self.flags += ["--store-url", f"{store.scheme}://{BUCKET}/{self.name}"]
            self.env = store.env

    def serve(self, *flags, env=None, **popen):
        """Start a server and wait until it listens."""
        return Server(self, flags, self._next_stem(), environment(self.env | (env or {})), **popen)

    def spawn(self, subcommand, *flags, env=None):
        """Start a long-running subcommand, such as `worker`."""
        command = [binary(), subcommand, *self.flags, *flags]
        self.processes.append(Process(command, self._next_stem(), env=environment(self.env | (env or {}))))
        return self.processes[-1]

    def run(self, *arguments, env=None):
        """Run a subcommand, such as `fsck` or `token list`, to its end."""
        return statehouse(*arguments, *self.flags, env=self.env | (env or {}))

    def sql(self, statement):
        """Run a statement on the database, and return the first value of its result as text."""
        if self.postgres:
            return self.postgres.sql(statement, self.name)
        with contextlib.closing(sqlite3.connect(self.data_dir / "catalog.db", timeout=30)) as catalog, catalog:
            return "".join(str(row[0]) for row in catalog.execute(statement).fetchmany(1))

    def objects(self):
        """The size of each stored object, by key."""
        return self.store.sizes(self.name) if self.store else _sizes(self.data_dir / "objects")

    def read_object(self, key):
        if self.store:
            return self.store.get(f"{self.name}/{key}")
        return (self.data_dir / "objects" / key).read_bytes()

    def write_object(self, key, data):
        if self.store:
            self.store.put(f"{self.name}/{key}", data)
        else:
            (self.data_dir / "objects" / key).parent.mkdir(parents=True, exist_ok=True)
            (self.data_dir / "objects" / key).write_bytes(data)

    def delete_object(self, key):
        if self.store:
            self.store.delete(f"{self.name}/{key}")
        else:
            (self.data_dir / "objects" / key).unlink()

    def set_flag(self, flag, value):
        self.flags[self.flags.index(flag) + 1] = value

    def connect_through(self, port):
        """Reach Postgres by another loopback port from now on."""
        self.set_flag("--database-url", self.postgres.url(self.name, port=port))

    def lose_database(self):
        """Kill every process, and leave only the objects."""
        for process in self.processes:
            process.kill()
        if self.postgres:
            self.postgres.sql(f"DROP DATABASE {self.name} WITH (FORCE)")
            self.postgres.sql(f"CREATE DATABASE {self.name}")
        for path in self.data_dir.glob("catalog.*"):
            path.unlink()

    def back_up_database(self):
        """Copy the database. Returns a function that puts the copy in its place, even under running servers."""
        live = self.name if self.postgres else self.data_dir / "catalog.db"
        backup = f"b{uuid.uuid4().hex}" if self.postgres else self.home / f"{uuid.uuid4().hex}.db"
        copy = self._copy_postgres if self.postgres else _copy_sqlite
        copy(live, backup)
        return lambda: copy(backup, live)

    def _copy_postgres(self, source, target):
        """Connections to either are cut, as in a failover."""
        run = self.postgres.sql
        run(f"ALTER DATABASE {source} ALLOW_CONNECTIONS false")
        run(f"SELECT pg_terminate_backend(pid, 10000) FROM pg_stat_activity WHERE datname = '{source}'")
        run(f"DROP DATABASE IF EXISTS {target} WITH (FORCE)")
        run(f"CREATE DATABASE {target} TEMPLATE {source}")
        run(f"ALTER DATABASE {source} ALLOW_CONNECTIONS true")

    def spooled(self):
        """The files in the spool, including the nameless ones that a running process holds open."""
        spool = self.data_dir.resolve() / "spool"
        running = [process.child.pid for process in self.processes if process.child.poll() is None]
        held = []
        for descriptor in (fd for pid in running for fd in Path(f"/proc/{pid}/fd").iterdir()):
            with contextlib.suppress(FileNotFoundError):
                held += [descriptor] if descriptor.readlink().parent == spool else []
        return [*spool.iterdir(), *held]

    def _next_stem(self):
        return self.home / f"process-{len(self.processes)}"

    def close(self):
        for process in self.processes:
            process.kill()
        for process in self.processes:
            assert "panicked at" not in process.log, process.log[-4000:]


def _copy_sqlite(source, target):
    with contextlib.closing(sqlite3.connect(source)) as old, contextlib.closing(sqlite3.connect(target)) as new:
        old.backup(new)


def _sizes(folder):
    sizes = {}
    for path in folder.rglob("*"):
        with contextlib.suppress(FileNotFoundError):
            sizes |= {str(path.relative_to(folder)): path.stat().st_size} if path.is_file() else {}
    return sizes
