"""The feed of events."""

import contextlib
import itertools
from concurrent.futures import ThreadPoolExecutor

import requests
from support.checkpoints import state
from support.client import Client, ok, problem, version_path
from support.operations import holder, mint, noise, packs, recover
from support.recipes import blocks


def move(server, model, version, alias="prod"):
    return server.put(f"/v1/models/{model}/aliases/{alias}", json={"version": version})


def now(server):
    return server.json("/v1/events", after="now")["last"]


def told(events):
    return [(event["type"], event["data"].get("version") or event["data"].get("to")) for event in events]


def test_each_change_is_an_event_in_order_and_a_refusal_is_none(server, model):
    server.publish(model, state(0), alias="prod")
    server.publish(model, state(1), dtype="fp16", alias="prod")
    ok(server.upload(model, state(1), dtype="fp16"))
    ok(server.upload(model, state(2), dry_run=True))
    ok(server.put(f"/v1/models/{model}/aliases/prod/gate", json={"metrics": [{"name": "top1", "min": 0.5}]}))
    problem(server.upload(model, state(2), alias="prod"), 422)
    problem(move(server, model, 1), 422)
    for _ in range(2):
        ok(server.patch(version_path(model, 1), json={"tags": {"seen": "yes"}}))
    ok(server.put(f"/v1/models/{model}/aliases/next", json={"version": 1, "dry_run": True}))
    ok(server.delete(version_path(model, 1)), 204)
    ok(server.post(f"{version_path(model, 1)}/restore"))
    ok(server.delete(f"/v1/models/{model}/aliases/prod"), 204)
    ok(server.delete(f"/v1/models/{model}"), 204)

    events = server.items("/v1/events", model=model, limit=3)
    assert told(events) == [
        *[("version.ready", 1), ("alias.moved", 1), ("version.ready", 2), ("alias.moved", 2)],
        *[("version.updated", 1), ("version.deleted", 1), ("version.restored", 1), ("alias.deleted", None)],
        *[("version.deleted", 1), ("version.deleted", 2), ("model.deleted", None)],
    ]
    ids = [event["id"] for event in events]
    assert ids == sorted(set(ids)) and ids[-1] < 2**53 and {event["model"] for event in events} == {model}
    assert events[3]["data"] == {"alias": "prod", "from": 1, "to": 2, "cause": "publish", "override": None}
    assert server.items("/v1/events", model=model, after=ids[7]) == events[8:]
    assert server.items("/v1/events", model=model, type=["alias.moved", "model.deleted"]) == [
        events[index] for index in (1, 3, 10)
    ]


def test_a_wait_ends_with_an_event_from_any_replica_or_with_a_shutdown(deployment):
    reader, writer = deployment.serve(), deployment.serve()
    writer.publish("m", state())
    start = now(reader)
    assert reader.json("/v1/events", after=start, wait="50ms") == {"items": [], "last": start, "next": None}
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(reader.json, "/v1/events", after=start, wait="100s", model="m")
        idle = pool.submit(reader.json, "/v1/events", after=start, wait="100s", model="absent")
        writer.publish("other", state())
        assert not waiting.done()
        ok(move(writer, "m", 1))
        assert told(waiting.result(30)["items"]) == [("alias.moved", 1)]
        assert reader.stop() == 0 and idle.result(30)["items"] == []
    for query in ({"wait": "1h"}, {"after": "soon"}, {"type": "alias.move"}):
        problem(writer.get("/v1/events", **query), 400, *query)


def test_a_token_sees_only_its_models(deployment):
    admin = Client(deployment.serve("--auth").url, mint(deployment, "admin", "--name", "root"))
    reader = holder(admin, "read", models=["team/*"])
    for seed, name in enumerate(["team%2Fa", "secret", "secret", "team%2Fb"]):
        admin.publish(name, state(seed))
    ok(admin.delete("/v1/models/team%2Fb"), 204)
    events = reader.items("/v1/events", limit=1)
    assert [event["model"] for event in events] == ["team/a", "team/b", "team/b", "team/b"]
    assert {event["actor"] for event in events} == {"root"} and len(admin.items("/v1/events")) == 6
    problem(reader.get("/v1/events", model="secret"), 403)
    problem(Client(admin.url).get("/v1/events"), 401)
    problem(holder(admin, "admin", models=["team/*"]).post("/v1/webhooks", json={"url": "http://127.0.0.1/"}), 403)


def test_a_job_that_fails_or_is_cancelled_is_an_event(embedded_deployment):
    server = embedded_deployment.serve("--workers", "0")
    jobs = [
        ok(server.upload("m", {"w": noise(1 << 16, seed).float()}, dtype="fp16", wait=False), 202).json()["job"]["id"]
        for seed in (0, 1)
    ]
    ok(server.delete(f"/v1/jobs/{jobs[0]}"))
    for key, size in packs(embedded_deployment, ("packs/",)).items():
        embedded_deployment.write_object(key, bytes(size))
    embedded_deployment.spawn("worker")
    [failed] = server.json("/v1/events", type="job.failed", wait="60s")["items"]
    assert (failed["data"]["job"], failed["actor"]) == (jobs[1], None) and "damaged" in failed["data"]["error"]
    assert told(server.items("/v1/events")) == [("job.cancelled", 1), ("job.failed", 2)]


def test_an_event_that_commits_late_is_not_passed_over(cluster):
    """A trigger holds one move open after its event's row is written, while a later move commits and is read."""
    server = cluster.serve()
    for name in ("slow", "quick"):
        server.publish(name, state())
    cluster.sql("""
        CREATE TABLE hold AS SELECT 1;
        CREATE FUNCTION hold() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
            WHILE EXISTS (SELECT FROM hold) LOOP PERFORM pg_sleep(0.01); END LOOP; RETURN NEW;
        END $$;
        CREATE TRIGGER hold AFTER INSERT ON events FOR EACH ROW WHEN (NEW.model = 'slow') EXECUTE FUNCTION hold()
    """)
    start = now(server)
    with ThreadPoolExecutor() as pool:
        slow = pool.submit(move, server, "slow", 1)
        sleeping = "SELECT 1 FROM pg_stat_activity WHERE wait_event = 'PgSleep' AND datname = current_database()"
        server.wait_until(lambda: cluster.sql(sleeping), "the first move to be held")
        ok(move(server, "quick", 1))
        first = server.json("/v1/events", after=start)
        cluster.sql("DELETE FROM hold")
        ok(slow.result())
    second = server.json("/v1/events", after=first["last"])
    assert [[event["model"] for event in page["items"]] for page in (first, second)] == [["quick"], ["slow"]]
    assert cluster.sql("SELECT model FROM events ORDER BY id DESC LIMIT 1") == "quick"


def test_a_kill_parts_no_move_from_its_event_and_a_cursor_outlives_the_database(deployment):
    server = deployment.serve()
    models = ["a", "b", "c"]
    for model in models:
        for seed in (0, 1):
            server.publish(model, state(seed))
    seen = []

    def follow(reader, after):
        page = reader.json("/v1/events", after=after, type="alias.moved", limit=10000)
        seen.extend(page["items"])
        return page["last"]

    def keep_moving(model):
        with contextlib.suppress(requests.RequestException):
            for count in range(10_000):
                ok(move(server, model, 1 + count % 2))

    cursor = 0
    with ThreadPoolExecutor() as pool:
        movers = [pool.submit(keep_moving, model) for model in models]
        while len(seen) < 30:
            cursor = follow(server, cursor)
        server.kill()
        [mover.result() for mover in movers]
    server = deployment.serve()
    cursor = follow(server, cursor)
    for model in models:
        moves = server.items(f"/v1/models/{model}/aliases/prod/history")
        assert [event["data"]["to"] for event in seen if event["model"] == model] == [m["to"] for m in moves[::-1]]

    deployment.lose_database()
    recover(deployment)
    server = deployment.serve()
    ok(move(server, "a", 1, alias="after"))
    assert [event["data"]["alias"] for event in server.items("/v1/events", after=cursor)] == ["after"]


def test_the_docs_follower_yields_moves_from_now_on(embedded, model):
    embedded.publish(model, state(), alias="old")
    exec(blocks("docs/events.md", "python")[0], names := {})
    with ThreadPoolExecutor() as pool:
        first, aliases = pool.submit(next, names["follow"](embedded.url, model)), itertools.count()
        embedded.wait_until(lambda: ok(move(embedded, model, 1, f"new-{next(aliases)}")) and first.done(), "an event")
    assert first.result()["data"]["alias"].startswith("new-")
