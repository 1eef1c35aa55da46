"""Real Postgres, PgBouncer and a real S3 server (SeaweedFS), each on free loopback ports for one test session."""

import contextlib
import json
import os
import pwd
import secrets
import shutil
import signal
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote, urlsplit
from xml.etree import ElementTree

from .process import Process, free_ports

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
SERVERS = CACHE / "statehouse" / "servers"
ACCESS_KEY, SECRET_KEY, REGION, BUCKET = "test", "testsecret", "us-east-1", "statehouse"


@dataclass
class Postgres:
    port: int
    password: str
    data: Path

    def url(self, database, user="test", host="127.0.0.1", port=None):
        return f"postgres://{user}:{self.password}@{host}:{port or self.port}/{database}"

    def sql(self, statement, database="postgres"):
        command = [SERVERS / "bin/psql", "-XAtq", self.url(database), "-c", statement]
        return subprocess.check_output(command, text=True).strip()


@contextlib.contextmanager
def run_postgres(fsync=False):
    with contextlib.ExitStack() as stack:
        home = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="statehouse-postgres-")))
        prefix, as_user = SERVERS, {"cwd": home}
        if os.geteuid() == 0:
            # Postgres refuses to run as root, and other users may be unable to read root's cache. Its
            # binaries embed their prefix, so a plain copy would not do.
            nobody = pwd.getpwnam("nobody")
            os.chown(home, nobody.pw_uid, nobody.pw_gid)
            prefix = home / "prefix"
            as_user |= {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
            subprocess.check_call(["micromamba", "create", "-qy", "--offline", "-p", prefix, "--clone", SERVERS])
            stack.callback(subprocess.check_output, ["micromamba", "env", "remove", "-qy", "-p", prefix])

        postgres = Postgres(*free_ports(1), password=secrets.token_hex(8), data=home / "data")
        (home / "password").write_text(postgres.password)
        (home / "password").chmod(0o644)
        options = "-D data -U test -A password --pwfile password -E UTF8 --no-locale --no-sync"
        subprocess.check_output([prefix / "bin/initdb", *options.split()], **as_user)
        options = f"-D data -h 127.0.0.1 -p {postgres.port} -c fsync={fsync} -N 300 -c unix_socket_directories="
        process = Process([prefix / "bin/postgres", *options.split()], home / "postgres", **as_user)
        stack.callback(process.stop, signal.SIGQUIT)
        process.wait_until(lambda: "ready to accept connections" in process.log, "Postgres to start")
        yield postgres


@contextlib.contextmanager
def run_pgbouncer(postgres, **settings):
    """Yields its port. Apart from `settings`, it has PgBouncer's defaults."""
    with tempfile.TemporaryDirectory(prefix="statehouse-pgbouncer-") as folder:
        home, (port,) = Path(folder), free_ports(1)
        (home / "users").write_text(f'"test" "{postgres.password}"')
        settings |= {"listen_addr": "127.0.0.1", "listen_port": port, "unix_socket_dir": "", "auth_file": "users"}
        lines = ["[databases]", f"* = host=127.0.0.1 port={postgres.port}", "[pgbouncer]"]
        (home / "ini").write_text("\n".join([*lines, *(f"{name} = {value}" for name, value in settings.items()), ""]))
        as_user = []
        if os.geteuid() == 0:
            shutil.chown(home, "nobody")
            as_user = ["--user", "nobody"]
        process = Process(["pgbouncer", *as_user, "ini"], home / "pgbouncer", cwd=home)
        try:
            process.wait_until(lambda: "process up" in process.log, "PgBouncer to start")
            yield port
        finally:
            process.kill()


@dataclass
class S3:
    endpoint: str
    scheme = "s3"

    @property
    def port(self):
        return urlsplit(self.endpoint).port

    @property
    def env(self):
        return {
            "AWS_ENDPOINT": self.endpoint,
            "AWS_ACCESS_KEY_ID": ACCESS_KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET_KEY,
            "AWS_REGION": REGION,
            "AWS_ALLOW_HTTP": "true",
        }

    @property
    def signing(self):
        """curl's options for a signed request."""
        credentials = ["--aws-sigv4", f"aws:amz:{REGION}:s3", "-u", f"{ACCESS_KEY}:{SECRET_KEY}"]
        return [*credentials, "-H", "x-amz-content-sha256: UNSIGNED-PAYLOAD"]

    def url(self, path):
        return f"{self.endpoint}/{BUCKET}{path}"

    def request(self, method, path="", body=None, check=True):
        """A signed request to the bucket; `path` is `/key` or `?query`."""
        command = ["curl", "-sSf", "-m", "30", "-X", method, self.url(path), *self.signing]
        if body is not None:
            command += ["-H", "Content-Type: application/octet-stream", "--data-binary", "@-"]
        return subprocess.run(command, input=body, capture_output=True, check=check)

    def get(self, key):
        return self.request("GET", f"/{quote(key)}").stdout

    def put(self, key, data):
        self.request("PUT", f"/{quote(key)}", data)

    def delete(self, key):
        self.request("DELETE", f"/{quote(key)}")

    def sizes(self, prefix):
        """The size of each object under `prefix/`, by its key below that."""
        sizes, query = {}, f"list-type=2&prefix={prefix}%2F"
        while True:
            listing = ElementTree.fromstring(self.request("GET", f"?{query}").stdout)
            for entry in listing.findall("{*}Contents"):
                sizes[entry.findtext("{*}Key").removeprefix(f"{prefix}/")] = int(entry.findtext("{*}Size"))
            if listing.findtext("{*}IsTruncated") == "false":
                return sizes
            token = quote(listing.findtext("{*}NextContinuationToken"), safe="")
            query = f"continuation-token={token}&list-type=2&prefix={prefix}%2F"


@contextlib.contextmanager
def run_s3():
    with contextlib.ExitStack() as stack:
        home = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="statehouse-s3-")))
        identity = {
            "name": "test",
            "credentials": [{"accessKey": ACCESS_KEY, "secretKey": SECRET_KEY}],
            "actions": ["Admin", "Read", "Write", "List"],
        }
        (home / "s3.json").write_text(json.dumps({"identities": [identity]}))
        parts = ("master", "volume", "filer", "s3")
        flags = [f"{part}.port{kind}" for part in parts for kind in ("", ".grpc")]
        ports = dict(zip(flags, free_ports(len(flags)), strict=True))
        options = f"""
            -dir={home} -ip=127.0.0.1 -ip.bind=127.0.0.1 -master.telemetry=false -master.peers=none
            -master.volumeSizeLimitMB=1024 -volume.max=100 -filer.localSocket={home}/filer.sock
            -s3 -s3.config=s3.json -s3.port.iceberg=0 -s3.localSocket={home}/s3.sock
        """
        command = [SERVERS / "bin/weed", "-logtostderr", "server", *options.split()]
        command += [f"-{flag}={port}" for flag, port in ports.items()]
        for part in parts:
            # No flag moves these sockets into `home`.
            stack.callback(Path(f"/tmp/seaweedfs-{part}-grpc-{ports[f'{part}.port.grpc']}.sock").unlink, True)
        process = Process(command, home / "weed", cwd=home)
        stack.callback(process.kill)
        s3 = S3(f"http://127.0.0.1:{ports['s3.port']}")
        process.wait_until(lambda: s3.request("PUT", check=False).returncode == 0, "the bucket")
        # A new cluster takes one write, then holds the next for up to 15 s. No test should meet that pause.
        for key in ("/first", "/second"):
            s3.request("PUT", key, bytes(4096))
        yield s3
