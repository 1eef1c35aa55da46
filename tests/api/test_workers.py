"""The worker pool: who takes a job, and what happens when a worker dies, stalls or loses the store."""

import contextlib
import json
import select
import signal
import socket
import socketserver
import threading
import time

import pytest
import torch
from support.checkpoints import assert_same, cast, randn, saved, state
from support.client import ok, problem, version_path
from support.deployment import statehouse
from support.process import wait_until

LEASE = ("--lease", "2s")
WEIGHTS = {"w": randn(300_000)}


class Valve(socketserver.ThreadingTCPServer):
    """A loopback proxy in front of S3 that holds or refuses each write of a pack, so that a worker stays in mid-job."""

    daemon_threads = True

    def __init__(self, s3):
        super().__init__(("127.0.0.1", 0), None)
        self.upstream = ("127.0.0.1", s3.port)
        self.env = {"AWS_ENDPOINT": f"http://127.0.0.1:{self.server_address[1]}"}
        self.reached, self.opened, self.refusing = threading.Event(), threading.Event(), False
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def finish_request(self, client, _):
        with contextlib.suppress(ConnectionError), socket.create_connection(self.upstream) as store:
            while True:
                source = select.select([client, store], [], [])[0][0]
                if not (data := source.recv(1 << 16)):
                    return
                if data.startswith(b"PUT ") and b"/packs/" in data.partition(b"\r\n")[0]:
                    self.reached.set()
                    if self.refusing:
                        client.sendall(b"HTTP/1.1 403 Forbidden\r\nContent-Length: 0\r\nConnection: close\r\n\r\n")
                        while client.recv(1 << 16):
                            pass
                        return
                    self.opened.wait()
                (store if source is client else client).sendall(data)

    def close(self):
        self.opened.set()
        self.shutdown()
        self.server_close()


class Pool:
    """A server without workers on Postgres and S3, with one cast queued."""

    def __init__(self, deployment, stack):
        self.deployment, self.stack = deployment, stack
        self.server = deployment.serve("--workers", "0", *LEASE)
        self.checkpoint = saved(WEIGHTS)
        response = self.server.upload("net", self.checkpoint, dtype="fp16", alias="prod", wait=False)
        self.path = f"/v1/jobs/{ok(response, 202).json()['job']['id']}"

    def job(self):
        return self.server.json(self.path)

    def job_when(self, **fields):
        return wait_until(lambda: fields.items() <= (job := self.job()).items() and job, f"a job with {fields}")

    def worker(self):
        return self.deployment.spawn("worker", *LEASE)

    def held_worker(self, refusing=False):
        """A worker that has cast the weights and is about to store them, and its valve."""
        valve = self.stack.enter_context(contextlib.closing(Valve(self.deployment.store)))
        valve.refusing = refusing
        worker = self.deployment.spawn("worker", *LEASE, env=valve.env)
        worker.wait_until(valve.reached.is_set, "the worker to write")
        return worker, valve

    def assert_unpromoted(self, status):
        assert self.server.version("net", 1)["status"] == status
        problem(self.server.get(version_path("net", "prod")), 404, "prod")
        assert self.server.original("net", 1) == self.checkpoint

    def assert_promoted_once(self):
        ok(self.server.post("/v1/gc", grace=0))
        assert_same(self.server.weights("net", "prod"), cast(WEIGHTS, torch.float16))
        assert len(self.server.items("/v1/models/net/aliases/prod/history")) == 1
        fsck = self.deployment.run("fsck")
        assert fsck.returncode == 0, fsck.stdout + fsck.stderr


@pytest.fixture
def pool(cluster):
    with contextlib.ExitStack() as stack:
        yield Pool(cluster, stack)


def live_workers(server, count):
    return wait_until(lambda: len(found := server.items("/v1/workers")) == count and [found], f"{count} workers")[0]


def test_another_worker_finishes_the_job_of_one_that_was_killed(pool):
    worker, _ = pool.held_worker()
    first = wait_until(lambda: (job := pool.job())["progress"] > 0 and job, "progress")
    assert (first["status"], first["attempts"]) == ("running", 1)
    worker.kill()
    pool.assert_unpromoted("converting")

    pool.worker()
    job = pool.job_when(status="succeeded")
    assert (job["attempts"], job["error"]) == (2, None) and job["worker"] != first["worker"]
    assert [row["id"] for row in live_workers(pool.server, 1)] == [job["worker"]]
    pool.assert_promoted_once()


def test_workers_share_a_job_and_only_a_killed_ones_task_is_run_again(cluster):
    weights = {f"w{index}": randn(50_000, seed=index) for index in range(5)}
    server = cluster.serve("--workers", "0", *LEASE)
    path = ok(server.upload("net", weights, dtype="fp16", wait=False), 202).headers["Location"]
    with contextlib.closing(Valve(cluster.store)) as valve:
        held = cluster.spawn("worker", *LEASE, "--task-size", "1", env=valve.env)
        held.wait_until(valve.reached.is_set, "the worker to write")
        cluster.spawn("worker", *LEASE)
        wait_until(lambda: cluster.sql("SELECT COUNT(*) FROM tasks WHERE status = 'done'") == "4", "the other tasks")
        assert server.json(path)["status"] == "running" and server.json(path)["progress"] >= 0.8
        ok(server.post("/v1/gc", grace=0))
        held.kill()
    job = wait_until(lambda: (job := server.json(path))["status"] == "succeeded" and job, "the job")
    assert [task["attempts"] for task in job["report"]["tasks"]] == [2, 1, 1, 1, 1] and job["attempts"] == 2
    ok(server.post("/v1/gc", grace=0))
    assert_same(server.weights("net"), cast(weights, torch.float16))
    assert server.version("net")["weights"] == server.publish("whole", weights, dtype="fp16")["weights"]
    assert cluster.run("fsck").returncode == 0


def test_a_late_result_from_a_worker_that_lost_its_job_is_rejected(pool):
    late, late_valve = pool.held_worker()
    late.child.send_signal(signal.SIGSTOP)
    _, valve = pool.held_worker()
    successor = pool.job_when(status="running", attempts=2)["worker"]

    late_valve.opened.set()
    late.child.send_signal(signal.SIGCONT)
    assert late.stop() == 0
    assert (pool.job()["status"], pool.job()["worker"]) == ("running", successor)
    pool.assert_unpromoted("converting")

    valve.opened.set()
    assert pool.job_when(status="succeeded")["worker"] == successor
    pool.assert_promoted_once()


def test_a_job_that_keeps_killing_workers_fails(pool):
    for attempt in range(1, 5):
        worker, _ = pool.held_worker()
        assert pool.job()["attempts"] == attempt
        worker.kill()
    pool.worker()
    job = pool.job_when(status="failed")
    assert job["attempts"] == 4 and f"{job['worker']} stopped" in job["error"]
    pool.assert_unpromoted("failed")


def test_a_failure_of_the_store_is_retried(pool):
    worker, valve = pool.held_worker(refusing=True)
    error = wait_until(lambda: pool.job()["error"], "the attempt to fail")
    assert error == "the object store answered 403 Forbidden; the worker's log has the details"
    assert "/packs/" in worker.log
    valve.opened.set()
    valve.refusing = False
    job = pool.job_when(status="succeeded")
    assert job["attempts"] > 1 and job["error"] is None
    pool.assert_promoted_once()


def test_a_running_job_can_be_cancelled_and_its_worker_goes_on(pool):
    _, valve = pool.held_worker()
    assert ok(pool.server.delete(pool.path)).json()["status"] == "cancelled"
    valve.opened.set()
    pool.server.publish("other", state(), dtype="fp16")
    assert (pool.job()["status"], pool.job()["report"]) == ("cancelled", None)
    pool.assert_unpromoted("failed")


def test_a_worker_keeps_a_job_that_outlasts_the_lease_and_finishes_it_before_shutdown(pool):
    worker, valve = pool.held_worker()
    pool.worker()
    worker.child.send_signal(signal.SIGTERM)
    time.sleep(3)
    valve.opened.set()
    assert worker.child.wait(60) == 0
    assert (pool.job()["status"], pool.job()["attempts"]) == ("succeeded", 1)


def test_workers_with_their_own_folders_share_a_queue_and_run_each_job_once(cluster):
    server = cluster.serve("--workers", "0")
    for name in "abc":
        cluster.flags[1] = cluster.home / name
        cluster.spawn("worker")
    live_workers(server, 3)
    for seed in range(9):
        ok(server.upload("net", state(seed), dtype="bf16", alias="newest", wait=False), 202)
    wait_until(lambda: len(server.items("/v1/jobs", status="succeeded")) == 9, "every job")
    assert [job["attempts"] for job in server.items("/v1/jobs")] == [1] * 9
    assert_same(server.weights("net", "newest"), cast(state(8), torch.bfloat16))


def test_an_idle_worker_takes_each_job_without_waiting_for_its_heartbeat(deployment):
    """With this lease, a job whose wake-up is lost waits a quarter of an hour."""
    server = deployment.serve("--lease", "1h")
    for seed in range(20):
        assert server.publish("net", {"w": randn(4, seed=seed)}, dtype="fp16")["status"] == "ready"
        time.sleep((0, 0, 0.05, 0.2)[seed % 4])


def test_live_workers_are_listed_with_their_threads(deployment):
    server = deployment.serve("--threads", "1")
    [own] = live_workers(server, 1)
    assert (own["in_process"], own["threads"]) == (True, 1)

    shared = deployment.spawn("worker", "--device", "cpu", "--workers-per-machine", "1000")
    told = deployment.spawn("worker", "--device", "cpu", "--workers-per-machine", "1000", "--threads", "3")
    others = [row for row in live_workers(server, 3) if not row["in_process"]]
    assert sorted((row["threads"], row["device"], row["backend"]) for row in others) == [
        (1, "cpu", "native"),
        (3, "cpu", "native"),
    ]
    assert others[0]["versions"]["statehouse"] == server.json("/v1/info")["version"]
    assert (shared.stop(), told.stop()) == (0, 0)
    assert server.items("/v1/workers") == [own]


def test_a_torch_worker_gives_the_version_of_libtorch(embedded_deployment, with_torch):
    [worker] = live_workers(embedded_deployment.serve("--backend", "torch", "--device", "cpu"), 1)
    assert (worker["backend"], worker["device"]) == ("torch", "cpu")
    assert torch.__version__.startswith(worker["versions"]["libtorch"])


def test_check_device_compares_and_times_the_back_ends(with_torch):
    result = statehouse("check-device", "--device", "cpu", "--mebibytes", "4", "--json")
    assert result.returncode == 0, result.stderr
    found = json.loads(result.stdout)
    assert found["device"] == "cpu" and found["identical_casts"] > 2**20
    assert found["native_gb_per_s"] > 0 and found["torch_gb_per_s"] > 0
    assert [row["kernel"] for row in found["kernels"]] == ["cast", "fp8", "int8", "int4", "merge", "average"]
    assert all(row["identical_values"] > 2**19 and row["torch_gb_per_s"] > 0 for row in found["kernels"])

    absent = statehouse("check-device", "--device", "cuda:99")
    assert absent.returncode != 0 and "cuda:99" in absent.stderr


def test_auto_says_so_when_it_uses_the_cpu(embedded_deployment, with_torch):
    server = embedded_deployment.serve("--device", "auto", env={"CUDA_VISIBLE_DEVICES": ""})
    [worker] = live_workers(server, 1)
    assert (worker["device"], worker["backend"]) == ("cpu", "native")
    assert "use the CPU" in server.log


@pytest.mark.parametrize(
    ("flags", "mention"),
    [
        (["worker", "--device", "cuda:99"], "cuda:99 is not available"),
        (["serve", "--listen", "127.0.0.1:0", "--device", "cuda:99"], "cuda:99 is not available"),
        (["worker", "--device", "cuda:0", "--backend", "native"], "runs on the CPU"),
        (["worker", "--device", "gpu"], "cuda:N"),
        (["worker", "--gpu-memory-fraction", "1.5"], "--gpu-memory-fraction"),
    ],
)
def test_an_absent_device_or_impossible_setting_is_an_error(embedded_deployment, with_torch, flags, mention):
    result = embedded_deployment.run(*flags)
    assert result.returncode != 0 and mention in result.stderr, result.stderr


def test_the_servers_cpu_worker_gives_way_to_a_live_gpu_worker(cluster):
    """No GPU is used: a row in `cast_workers`, which is all that a server sees of a worker, stands for one."""
    server = cluster.serve("--device", "cpu")
    [own] = live_workers(server, 1)
    gpu = json.dumps(own | {"id": "gpu", "device": "cuda:0", "backend": "torch", "in_process": False})
    cluster.postgres.sql(
        f"INSERT INTO cast_workers (id, description, live_until) VALUES ('gpu', '{gpu}', {2**50})", cluster.name
    )
    path = ok(server.upload("net", state(), dtype="fp16", wait=False), 202).headers["Location"]
    time.sleep(1.5)
    assert (server.json(path)["status"], server.json(path)["attempts"]) == ("queued", 0)

    cluster.postgres.sql("UPDATE cast_workers SET live_until = 0 WHERE id = 'gpu'", cluster.name)
    wait_until(lambda: server.json(path)["status"] == "succeeded", "the CPU worker to take over")
    assert (server.json(path)["worker"], server.json(path)["attempts"]) == (own["id"], 1)


def test_a_job_needs_no_message_and_old_workers_are_forgotten(deployment, model):
    server = deployment.serve()
    server.publish(model, state())
    job = ok(server.post(f"{version_path(model)}/conversions", json={"dtype": "fp16"}), 202).json()["id"]
    wait_until(lambda: server.json(f"/v1/jobs/{job}")["status"] == "succeeded", "the first attempt")
    # Behind the back of every process, as a failover might leave it.
    deployment.sql("UPDATE cast_jobs SET status = 'queued', source_id = (SELECT source_id FROM versions)")
    deployment.sql(f"INSERT INTO tasks (job_id, number, attempts) VALUES ({job}, 0, 1)")
    wait_until(lambda: server.json(f"/v1/jobs/{job}")["attempts"] == 2, "the second attempt")

    deployment.sql("INSERT INTO cast_workers (id, description, live_until) VALUES ('old', '{}', 1)")
    ok(server.post("/v1/gc"))
    assert deployment.sql("SELECT COUNT(*) FROM cast_workers") == "1"
