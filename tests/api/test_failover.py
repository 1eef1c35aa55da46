"""A database that goes back to an earlier state under a running server gives out its row numbers again."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support.checkpoints import assert_same, cast, saved, state
from support.client import ok, problem, version_path
from support.operations import MIB, Exchange, noise, recover
from support.process import wait_until


def test_versions_published_after_a_failover_have_their_own_numbers_and_weights(deployment, model):
    server = deployment.serve("--lease", "2s")
    fail_over = deployment.back_up_database()
    server.wait_until(lambda: server.get("/readyz").ok, "the database")
    for seed in range(3):
        server.publish(model, state(seed))
        assert_same(server.weights(model), state(seed))
    fail_over()
    server.wait_until(lambda: server.get("/readyz").ok, "the database")
    for seed in range(3, 6):
        assert server.publish(model, state(seed))["version"] == seed + 1
        assert_same(server.weights(model), state(seed))

    job = ok(server.post(f"{version_path(model, 4)}/conversions", json={"dtype": "fp16"}), 202).json()
    wait_until(lambda: server.json(f"/v1/jobs/{job['id']}")["status"] == "succeeded", "the cast")
    assert_same(server.weights(model, 4, dtype="fp16"), cast(state(3), torch.float16))

    assert recover(deployment)["restored_versions"] == 3
    for seed in range(6):
        assert_same(server.weights(model, seed + 1), state(seed))


def test_a_publish_whose_references_a_failover_lost_is_refused(embedded_deployment, model):
    server, body = embedded_deployment.serve(), saved({"w": noise(24 * MIB)})
    server.publish("first", body)
    running = Exchange(server, "PUT", f"/v1/models/{model}/versions", {"Content-Length": len(body)})
    running.send(body[:-1])
    claimed = "FROM refs WHERE holder_id NOT IN (SELECT source_id FROM versions)"
    wait_until(lambda: embedded_deployment.sql(f"SELECT COUNT(*) {claimed}") != "0", "chunks to be claimed")
    embedded_deployment.sql(f"DELETE {claimed}")
    running.send(body[-1:])
    assert running.answer()[1]["code"] == "lease_lost"


@pytest.mark.parametrize("deployment", ["embedded"], indirect=True)
def test_a_publish_that_waits_for_its_cast_is_not_given_anothers_version(deployment, model):
    server = deployment.serve("--workers", "0", "--job-wait", "60s")
    with ThreadPoolExecutor() as threads:
        waiting = threads.submit(server.upload, model, saved(state(0)), dtype="fp16")
        wait_until(lambda: server.json("/v1/jobs")["items"], "the job")
        # What a failover and another publish leave: the same numbers on a version made later.
        deployment.sql("UPDATE versions SET created_at = created_at + 1")
        deployment.spawn("worker")
        problem(waiting.result(), 503, "publish again", code="database_restored")


def test_a_stored_cast_that_holds_other_weights_is_not_served(deployment, model):
    server = deployment.serve()
    for seed in range(2):
        server.publish(model, state(seed))
        ok(server.post(f"{version_path(model)}/conversions", json={"dtype": "fp16"}), 202)
    wait_until(lambda: deployment.sql("SELECT COUNT(*) FROM casts") == "2", "the casts")
    deployment.sql("UPDATE casts SET holder_id = (SELECT MIN(holder_id) FROM casts)")
    for seed in range(2):
        assert_same(server.weights(model, seed + 1, dtype="fp16"), cast(state(seed), torch.float16))
