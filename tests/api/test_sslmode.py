"""`sslmode` and its companions, with libpq as the oracle."""

import itertools
import os
import shutil
import subprocess

import pytest
from support.deployment import environment, statehouse
from support.process import wait_until
from support.services import SERVERS, run_postgres

MODES = ["disable", "allow", "prefer", "require", "verify-ca", "verify-full"]
# What pg_hba.conf lets each role do.
ROLES = {"encrypted": "hostssl", "plain": "hostnossl"}


def certificate(folder, name, *options):
    key = "-newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes"
    command = f"openssl req -x509 {key} -days 2 -subj /CN={name} -keyout {name}.key -out {name}.crt"
    subprocess.run([*command.split(), *options], cwd=folder, check=True, capture_output=True)


@pytest.fixture(scope="module")
def roots(tmp_path_factory):
    folder = tmp_path_factory.mktemp("certificates")
    certificate(folder, "right")
    certificate(folder, "wrong")
    leaf = ["-addext", "basicConstraints=CA:FALSE", "-addext", "subjectAltName=DNS:db.test"]
    certificate(folder, "server", "-CA", "right.crt", "-CAkey", "right.key", *leaf)
    return folder


@pytest.fixture(scope="module")
def postgres(roots):
    with run_postgres() as server:
        owner = server.data.stat()
        for name in ("server.crt", "server.key"):
            os.chown(shutil.copy(roots / name, server.data), owner.st_uid, owner.st_gid)
        for role in ROLES:
            server.sql(f"CREATE ROLE {role} LOGIN SUPERUSER PASSWORD '{server.password}'")
        rules = [f"{kind} all {role} 127.0.0.1/32 password\n" for role, kind in (ROLES | {"test": "host"}).items()]
        (server.data / "pg_hba.conf").write_text("".join(rules))
        server.sql("ALTER SYSTEM SET ssl = on")
        server.sql("SELECT pg_reload_conf()")
        wait_until(lambda: server.sql("SHOW ssl") == "on", "TLS")
        yield server


@pytest.fixture(scope="module")
def data_dir(tmp_path_factory):
    return tmp_path_factory.mktemp("registry")


@pytest.fixture
def connect(postgres, data_dir, tmp_path):
    """Whether psql connects, and our complaint if we do not. The name is only for the certificate."""

    def both(query, role="encrypted", host="db.test", **variables):
        url = f"{postgres.url('postgres', user=role, host=host)}?hostaddr=127.0.0.1&{query}"
        env = {"HOME": str(tmp_path)} | variables
        psql = subprocess.run([SERVERS / "bin/psql", "-X", url, "-c", ""], env=environment(env), capture_output=True)
        ours = statehouse("token", "list", "--data-dir", data_dir, "--database-url", url, env=env)
        return psql.returncode == 0, ours.stderr if ours.returncode else None

    return both


def test_each_mode_connects_where_libpq_does_or_names_the_difference(connect, roots):
    outcomes = set()
    for mode, role, root, host in itertools.product(MODES, ROLES, ["", "right", "wrong"], ["db.test", "other.test"]):
        query = f"sslmode={mode}" + (f"&sslrootcert={roots / root}.crt" if root else "")
        connects, complaint = connect(query, role, host)
        if connects and host == "other.test" and root == "right" and mode in ("require", "verify-ca"):
            assert f"`sslmode={mode}`" in complaint and "hostaddr" in complaint
        else:
            assert connects == (complaint is None), (query, role, host, complaint)
        outcomes.add((mode, connects))
    assert len(outcomes) == 2 * len(MODES)


def test_variables_and_the_usual_root_count_too(connect, roots, tmp_path):
    (tmp_path / ".postgresql").mkdir()
    for root, connects in (("right", True), ("wrong", False)):
        shutil.copy(roots / f"{root}.crt", tmp_path / ".postgresql/root.crt")
        for query, variables in (("sslmode=require", {}), ("application_name=x", {"PGSSLMODE": "verify-full"})):
            theirs, complaint = connect(query, **variables)
            assert theirs == (complaint is None) == connects
    assert "sslmode=verify" in connect("application_name=x", PGSSLMODE="verify")[1]


@pytest.mark.parametrize(
    "setting", ["sslcrl=x", "channel_binding=require", "sslrootcert=system", "sslpassword=hunter2"]
)
def test_a_setting_that_would_be_passed_over_is_refused_by_name(connect, setting):
    _, complaint = connect(f"sslmode=require&{setting}")
    assert setting.partition("=")[0] in complaint and "hunter2" not in complaint
