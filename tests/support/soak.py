"""Kills servers among publishes, deletes and collections, and keeps a ledger of what they acknowledged.

Every acknowledged version is read back before it is deleted, or else at the end. The last kill takes the database too.
"""

import argparse
import collections
import contextlib
import itertools
import json
import random
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import requests
import torch

from .checkpoints import assert_same, cast, randn, saved
from .client import ok, version_path
from .deployment import Deployment
from .operations import collect, delta_chunks, fsck, packs, recover
from .process import wait_until
from .services import run_postgres, run_s3

MODELS = ["a", "b", "c"]
DTYPES = {None: torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
# Fewer versions than this are left alone, so that each lives through some kills.
POPULATION = 6
# What a live server may answer when it is starved for longer than a lease, or a cast was killed on every attempt.
EXCUSES = {"lease_lost", "no_worker", "cast_failed", "job_active"}


@dataclass
class Attempt:
    body: bytes
    weights: dict
    dtype: str | None


class Soak:
    def __init__(self, deployment, replicas, elements, seed):
        self.deployment, self.elements, self.seed = deployment, elements, seed
        self.servers = [self.start() for _ in range(replicas)]
        self.counts, self.lock, self.done = collections.Counter(), threading.Lock(), threading.Event()
        self.ids = itertools.count()
        self.attempts = {}  # By the `id` tag, for as long as a version may hold them.
        self.acknowledged = {}  # The id of each (model, number) ever acknowledged.
        self.deleting, self.deleted = set(), set()
        self.latest = {}
        # A publish that still waits for its cast may find that its version has come and gone.
        self.deleting_ids = set()

    def start(self):
        server = self.deployment.serve("--lease", "2s", "--task-size", "1")
        server.killed = False
        return server

    def count(self, name, amount=1):
        with self.lock:
            self.counts[name] += amount

    def repeat(self, step, seed):
        """Run `step` on one server after another. Only one that was killed may break a connection."""
        chance = random.Random(f"{self.seed}/{seed}")
        while not self.done.is_set():
            server = chance.choice(self.servers)
            if server.killed:
                time.sleep(0.01)
                continue
            try:
                step(server, chance)
            except requests.RequestException:
                if not server.killed:
                    raise
                self.count(f"{step.__name__} cut")

    def is_excused(self, response):
        code = None if response.ok else response.json()["code"]
        if code in EXCUSES:
            self.count(code)
        return code in EXCUSES

    def publish(self, server, chance):
        model, dtype, id = chance.choice(MODELS), chance.choice([None, None, "fp16", "bf16"]), next(self.ids)
        own = randn(self.elements, seed=id)
        if model in self.latest and chance.random() < 0.6:
            own = self.latest[model] + 1e-5 * own
        # Shared tensors come from a small pool, so that publishes keep reviving what collections are deleting.
        weights = {"own": own, "shared": randn(self.elements // 4, seed=-chance.randint(1, 8))}
        self.attempts[id] = Attempt(saved(weights), weights, dtype)
        query = {"dtype": dtype, "wait": chance.random() < 0.5} if dtype else {}
        response = server.upload(model, self.attempts[id].body, **query, **{"tag.id": id})
        if response.status_code == 404 and id in self.deleting_ids:
            self.count("deleted before its answer")
        elif not self.is_excused(response):
            assert response.status_code in (201, 202), response.text
            key = (model, response.json()["version"])
            assert self.acknowledged.setdefault(key, id) == id, f"{key} was given out twice"
            self.latest[model] = own
            self.count("acknowledged")

    def listing(self, server):
        """Every version, checked against the ledger as it stood before. Only one thread lists and deletes."""
        expected = {key: id for key, id in self.acknowledged.copy().items() if key not in self.deleting}
        names = [model["name"] for model in server.items("/v1/models")]
        found = {(name, v["version"]): v for name in names for v in server.items(f"/v1/models/{name}/versions")}
        assert {key: int(found[key]["tags"]["id"]) for key in expected if key in found} == expected
        assert not self.deleted & found.keys()
        return found

    def verify(self, server, version):
        attempt, at = self.attempts[int(version["tags"]["id"])], (version["model"], version["version"])
        assert server.original(*at) == attempt.body, at
        if version["status"] == "ready":
            assert_same(server.weights(*at), cast(attempt.weights, DTYPES[attempt.dtype]))
        else:
            assert attempt.dtype and version["status"] == "failed", version
        self.count(f"verified {'cast' if attempt.dtype else 'plain'} {version['status']}")

    def delete(self, server, chance):
        settled = [item for item in self.listing(server).items() if item[1]["status"] != "converting"]
        if len(settled) <= POPULATION:
            time.sleep(0.02)
        for key, version in chance.sample(settled, max(0, len(settled) - POPULATION)):
            self.verify(server, version)
            self.deleting.add(key)
            self.deleting_ids.add(int(version["tags"]["id"]))
            ok(server.delete(version_path(*key)), 204)
            self.deleted.add(key)
            del self.attempts[int(version["tags"]["id"])]
            self.count("deleted")

    def collect(self, server, chance):
        collected = collect(server, grace=0, sweep=chance.random() < 0.02)
        self.count("collections")
        self.count("rewritten packs", collected["rewritten_packs"])
        time.sleep(chance.uniform(0, 0.1))

    def kill(self, kills, load):
        chance = random.Random(self.seed)

        def has_progressed(since):
            return any(task.done() for task in load) or self.counts["acknowledged"] >= since + 3

        for _ in range(kills):
            since = self.counts["acknowledged"]
            wait_until(lambda since=since: has_progressed(since), "publishes to be acknowledged")
            if any(task.done() for task in load):
                return
            self.counts["most deltas"] = max(self.counts["most deltas"], delta_chunks(self.deployment))
            time.sleep(chance.uniform(0, 0.3))
            index = chance.randrange(len(self.servers))
            self.servers[index].killed = True
            assert self.servers[index].kill() == -9, self.servers[index].log
            self.servers[index] = self.start()
            self.count("kills")

    def lose_database(self, load):
        since = self.counts["acknowledged"]
        wait_until(lambda: any(task.done() for task in load) or self.counts["acknowledged"] > since, "a publish")
        for server in self.servers:
            server.killed = True
        self.deployment.lose_database()

    def under_load(self, disturb):
        steps = [self.publish, self.publish, self.delete, self.collect]
        self.done.clear()
        with ThreadPoolExecutor(len(steps)) as threads:
            load = [threads.submit(self.repeat, step, seed) for seed, step in enumerate(steps)]
            try:
                disturb(load)
            finally:
                self.done.set()
            for task in load:
                task.result()

    def run(self, kills):
        self.under_load(lambda load: self.kill(kills, load))
        self.audit(self.servers[0])
        self.under_load(self.lose_database)
        self.count("recovered", recover(self.deployment)["restored_versions"])
        self.servers = [self.start()]
        self.audit(self.servers[0])
        return dict(sorted(self.counts.items()))

    def audit(self, server):
        """What is left is exact; and once it is deleted, the store is empty."""
        server.wait_until(lambda: server.json("/v1/stats")["active_jobs"] == 0, "the casts to end")
        collect(server, grace=0)
        versions = self.listing(server)
        for version in versions.values():
            self.verify(self.servers[-1], version)
        assert fsck(server)["ok"]
        for key in versions:
            self.deleting.add(key)
            ok(server.delete(version_path(*key)), 204)
            self.deleted.add(key)

        def is_empty():
            collect(server, grace=0)
            stats = server.json("/v1/stats")
            return not any(stats[name] for name in ("chunks", "packs", "stored_bytes", "trash_bytes"))

        server.wait_until(is_empty, "the last leases to end")
        collect(server, grace=0, sweep=True)
        assert packs(self.deployment) == {}, f"{packs(self.deployment)} are left after {dict(self.counts)}"
        assert self.deployment.spooled() == []


def soak(deployment, kills, elements, seed=0):
    """Soak one server, or two replicas on Postgres. Returns the counts of what happened."""
    return Soak(deployment, 2 if deployment.postgres else 1, elements, seed).run(kills)


def main():
    parser = argparse.ArgumentParser(prog="tests/soak", description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--elements", type=int, default=400_000, help="the size of each version's own tensor")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", choices=["embedded", "postgres-s3"])
    options = parser.parse_args()
    torch.set_num_threads(1)
    for name in [options.only] if options.only else ["embedded", "postgres-s3"]:
        with contextlib.ExitStack() as stack:
            services = [] if name == "embedded" else [stack.enter_context(run()) for run in (run_postgres, run_s3)]
            home = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="statehouse-soak-")))
            deployment = stack.enter_context(contextlib.closing(Deployment(home, *services)))
            print(name, json.dumps(soak(deployment, options.kills, options.elements, options.seed)), flush=True)


if __name__ == "__main__":
    main()
