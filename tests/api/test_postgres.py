"""Postgres as it is run elsewhere: behind a pooler, with other defaults and few rights, shared, and going silent."""

import contextlib
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support.checkpoints import assert_same, cast, state
from support.client import ok, problem, version_path
from support.deployment import Deployment
from support.operations import collect, fsck, numbers
from support.proxy import Proxy
from support.services import SERVERS, run_pgbouncer


@pytest.fixture
def deployment(postgres, tmp_path):
    with contextlib.closing(Deployment(tmp_path, postgres)) as private:
        yield private


@pytest.fixture
def proxy(deployment):
    with contextlib.closing(Proxy(deployment.postgres.port)) as running:
        deployment.connect_through(running.port)
        yield running


def exercise(server, model):
    """Publishes, casts, moves of one alias and collections, all at once."""

    def publish(weights):
        number = server.publish(model, weights, dtype="fp16", alias="prod")["version"]
        collect(server, grace=0)
        assert_same(server.weights(model, number), cast(weights, torch.float16))

    with ThreadPoolExecutor(8) as threads:
        list(threads.map(publish, [state(seed) for seed in range(8)]))
    assert numbers(server, model) == list(range(1, 9)) and fsck(server)["ok"]
    assert " WARN " not in server.log


def refusal(deployment):
    result = deployment.run("serve", "--listen", "127.0.0.1:0")
    assert result.returncode == 1 and deployment.postgres.password not in result.stderr
    return result.stderr


@pytest.mark.parametrize("level", ["repeatable read", "serializable"])
def test_another_default_isolation(deployment, model, level):
    deployment.sql(f"ALTER DATABASE {deployment.name} SET default_transaction_isolation = '{level}'")
    exercise(deployment.serve(), model)


def test_behind_pgbouncer(deployment, model):
    with run_pgbouncer(deployment.postgres) as port:
        deployment.connect_through(port)
        exercise(deployment.serve(), model)


@pytest.mark.parametrize(
    "settings",
    [
        {"pool_mode": "transaction"},
        {"pool_mode": "transaction", "default_pool_size": 1},
        {"pool_mode": "transaction", "server_round_robin": 1},
        {"pool_mode": "statement"},
    ],
)
def test_a_pooler_that_keeps_no_sessions_is_refused_at_start(deployment, settings):
    with run_pgbouncer(deployment.postgres, **settings) as port:
        deployment.connect_through(port)
        # So that the pooler has several sessions to choose from.
        psql = [SERVERS / "bin/psql", "-X", deployment.postgres.url(deployment.name, port=port), "-c"]
        with ThreadPoolExecutor(3) as threads:
            list(threads.map(subprocess.check_output, [[*psql, "SELECT pg_sleep(0.2)"]] * 3))
        assert "`pool_mode = session`" in refusal(deployment)
    assert deployment.sql("SELECT COUNT(*) FROM pg_tables WHERE schemaname = 'public'") == "0"


def test_options_that_pgbouncer_refuses_are_named(deployment):
    with run_pgbouncer(deployment.postgres) as port:
        url = deployment.postgres.url(deployment.name, port=port)
        deployment.set_flag("--database-url", f"{url}?options=-csearch_path%3Dother")
        assert "ALTER ROLE" in refusal(deployment)


def test_a_role_that_can_create_only_tables(deployment, model):
    role, postgres = deployment.name, deployment.postgres
    deployment.sql(f"CREATE ROLE {role} LOGIN PASSWORD '{postgres.password}'")
    deployment.set_flag("--database-url", postgres.url(deployment.name, user=role))
    assert "GRANT USAGE, CREATE" in refusal(deployment)
    deployment.sql(f"GRANT CREATE ON SCHEMA public TO {role}")
    assert deployment.sql(f"SELECT has_database_privilege('{role}', '{deployment.name}', 'CREATE')") == "f"
    exercise(deployment.serve(), model)


def test_a_database_that_a_newer_build_has_migrated_is_refused(deployment):
    deployment.serve().stop()
    deployment.sql("INSERT INTO _sqlx_migrations VALUES (9999, 'newer', now(), true, '', 0)")
    assert "a newer build" in refusal(deployment)


def test_two_registries_in_one_database_keep_their_jobs_apart(deployment, model, tmp_path_factory):
    with contextlib.closing(Deployment(tmp_path_factory.mktemp("other"))) as other:
        deployment.sql("CREATE SCHEMA other")
        other.flags += ["--database-url", f"{deployment.postgres.url(deployment.name)}?options=-csearch_path%3Dother"]
        idle, busy = other.serve("--workers", "0"), deployment.serve()
        job = ok(idle.upload(model, state(0), dtype="fp16", wait=False), 202).json()["job"]["id"]
        assert busy.publish(model, state(1), dtype="fp16")["normalization"]["cast"]["job"] == job
        assert idle.json(f"/v1/jobs/{job}")["attempts"] == 0 and not idle.items("/v1/workers")
        other.spawn("worker")
        idle.wait_until(lambda: idle.version(model, 1)["status"] == "ready", "its own worker to take it")
        for seed, server in enumerate((idle, busy)):
            assert_same(server.weights(model), cast(state(seed), torch.float16))


@pytest.mark.waits
def test_connections_that_go_silent_are_given_up(deployment, proxy, model):
    server, worker = deployment.serve("--workers", "0"), deployment.spawn("worker")
    exercise(server, model)
    with ThreadPoolExecutor() as threads:
        # One in the middle of a statement, a worker's too, and then all the idle ones.
        proxy.silent_after = model.encode()
        lookup = threads.submit(server.get, version_path(model))
        server.wait_until(lambda: not proxy.silent_after, "the statement to be sent")
        proxy.silent_after = b"worker-"
        server.wait_until(lambda: not proxy.silent_after, "the worker to report")
        proxy.silence()
        assert server.publish(model, state(8), dtype="fp16")["version"] == 9
        problem(lookup.result(30), 503, code="database_unavailable")
    worker.wait_until(lambda: "went silent" in worker.log and "could not report" in worker.log, "it to give up")
    ok(server.get("/readyz"))
    exercise(deployment.serve("--workers", "0"), "other")


@pytest.mark.waits
def test_a_commit_that_goes_silent_loses_nothing_and_a_long_statement_is_waited_for(deployment, proxy, model):
    server, patient = deployment.serve(), deployment.serve()
    patient.publish("locked", state(0))
    lock = "BEGIN; UPDATE models SET name = name WHERE name = 'locked'; SELECT pg_sleep(18); COMMIT"
    with ThreadPoolExecutor() as threads:
        threads.submit(deployment.sql, lock)
        sleeping = "SELECT COUNT(*) FROM pg_stat_activity WHERE wait_event = 'PgSleep' AND datname = current_database()"
        server.wait_until(lambda: deployment.sql(sleeping) == "1", "the lock")
        waiting = threads.submit(patient.publish, "locked", state(1))
        time.sleep(2)
        proxy.silent_after = b"COMMIT"
        problem(server.upload(model, state(2)), 503, code="database_unavailable")
        assert waiting.result()["version"] == 2
    assert server.upload(model, state(2)).json()["version"] == 1
    assert_same(server.weights(model), state(2))
    assert fsck(server)["ok"]
