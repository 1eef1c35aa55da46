"""Replicas that are replaced one by one, in the order and with the pauses that the Kubernetes manifests ask for."""

import random
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import requests
import yaml
from support.checkpoints import saved, state
from support.client import ok, problem, version_path
from support.deployment import ROOT
from support.operations import MIB, Exchange, long_download, mint

DEPLOYMENT = next(yaml.safe_load_all((ROOT / "docker/kubernetes/server.yaml").read_text()))["spec"]
POD = DEPLOYMENT["template"]["spec"]
(CONTAINER,) = POD["containers"]
FLAGS = dict(argument.partition("=")[::2] for argument in CONTAINER["args"][1:])
PRE_STOP = int(CONTAINER["lifecycle"]["preStop"]["exec"]["command"][1])
DRAIN = int(FLAGS["--drain"].removesuffix("s"))
# The test's clock runs this much faster than a cluster's.
HASTE = 5


def test_the_manifests_leave_time_for_a_shutdown():
    assert DEPLOYMENT["strategy"]["rollingUpdate"]["maxUnavailable"] == 0
    assert POD["terminationGracePeriodSeconds"] > PRE_STOP + DRAIN + 300


def test_a_rolling_update_drops_no_request(cluster):
    headers = {"Authorization": f"Bearer {mint(cluster, 'write')}"}
    flags = [argument for argument in CONTAINER["args"][1:] if not argument.startswith("--drain")]

    def start():
        server = cluster.serve(*flags, f"--drain={DRAIN * 1000 // HASTE}ms")
        server.headers = headers
        server.wait_until(lambda: server.get(CONTAINER["readinessProbe"]["httpGet"]["path"]).ok, "it to be ready")
        return server

    endpoints, done = [start() for _ in range(DEPLOYMENT["replicas"])], threading.Event()
    endpoints[0].publish("long", long_download(16))

    def client(name):
        """Keeps its connection until it is told to close it, as behind a service, and never tries again."""
        served = set()
        while not done.is_set():
            url, is_open = random.choice(endpoints).url, True
            with requests.Session() as session:
                while is_open and not done.is_set():
                    body = saved(state(random.getrandbits(32)))
                    response = session.put(f"{url}/v1/models/{name}/versions", data=body, headers=headers, timeout=60)
                    is_open = ok(response, 201).headers.get("Connection") != "close"
                    served.add(urlsplit(url).port)
        return served

    with ThreadPoolExecutor() as threads:
        clients = [threads.submit(client, name) for name in "ab"]
        try:
            for old in list(endpoints):
                endpoints.append(start())
                download = Exchange(old, "GET", f"{version_path('long')}/download", headers).getresponse()
                endpoints.remove(old)
                time.sleep(PRE_STOP / HASTE)
                old.child.send_signal(signal.SIGTERM)
                old.wait_until(lambda old=old: "draining" in old.log, "the drain")
                problem(old.get("/readyz"), 503, "shutting down")
                old.wait_until(lambda old=old: " shutting down\n" in old.log, "it to stop listening")
                assert len(download.read()) > 16 * MIB and old.child.wait(60) == 0
        finally:
            done.set()
        assert all(len(running.result()) > 1 for running in clients)
