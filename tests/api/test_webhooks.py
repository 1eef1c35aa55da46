"""Webhooks, sent to a receiver of the test's own. The specification's own library checks the signatures."""

import json
import threading
from http.server import BaseHTTPRequestHandler

import pytest
from standardwebhooks import Webhook, WebhookVerificationError
from support.checkpoints import state
from support.client import ok, problem
from support.stand_in import serving

ALLOW = ("--webhook-allow", "127.0.0.1/32")
HANG = None


@pytest.fixture
def receiver():
    """Keeps each request, and answers with the next of `statuses`, or else with 204."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            status = self.server.statuses.pop(0) if self.server.statuses else 204
            self.server.requests.append((self.path, dict(self.headers), body))
            if status is HANG:
                return self.server.ended.wait()
            self.send_response(status)
            self.send_header("Location", "/elsewhere")
            self.end_headers()

        def log_message(self, *_):
            pass

    with serving(Handler) as server:
        server.requests, server.statuses, server.ended = [], [], threading.Event()
        yield server
        server.ended.set()


def subscribe(server, url, **details):
    return ok(server.post("/v1/webhooks", json={"url": url, **details}), 201).json()


def when(server, hook, condition):
    def probe():
        found = server.json(f"/v1/webhooks/{hook['id']}")
        return found["last_result"] and condition(found) and found

    return server.wait_until(probe, "the webhook's result")


def received(receiver):
    return [json.loads(body) for _, _, body in receiver.requests]


def test_wanted_events_arrive_signed_and_in_order_once_from_two_replicas(deployment, receiver):
    server, _ = deployment.serve(*ALLOW), deployment.serve(*ALLOW)
    server.publish("team-a", state(), alias="before")
    url = receiver.url.replace("127.0.0.1", "localhost") + "/hook?key=private"
    hook = subscribe(server, url, types=["alias.moved"], models=["team-*"])
    for seed, name in enumerate(["team-a", "other", "team-b", "team-a"], 1):
        server.publish(name, state(seed), alias="prod")
    moves = server.items("/v1/events", type="alias.moved", after=hook["position"])
    found = when(server, hook, lambda found: found["position"] == moves[-1]["id"])

    assert received(receiver) == [move for move in moves if move["model"] != "other"] and len(moves) == 4
    for path, headers, body in receiver.requests:
        assert (path, headers["content-type"]) == ("/hook?key=private", "application/json")
        assert str(Webhook(hook["secret"]).verify(body, headers)["id"]) == headers["webhook-id"]
    with pytest.raises(WebhookVerificationError):
        Webhook(hook["secret"]).verify(body.replace(b"prod", b"PROD"), headers)
    assert (found["last_result"]["ok"], found["last_result"]["status"], found["failures"]) == (True, 204, 0)
    assert server.items("/v1/webhooks") == [found]
    assert hook["secret"] not in json.dumps([found, server.items("/v1/audit")]) + server.log

    ok(server.delete(f"/v1/webhooks/{hook['id']}"), 204)
    problem(server.get(f"/v1/webhooks/{hook['id']}"), 404)
    other = subscribe(server, receiver.url + "/other", types=["alias.moved"])
    server.publish("team-a", state(9), alias="prod")
    when(server, other, lambda found: found["last_result"]["ok"])
    assert [path for path, _, _ in receiver.requests[3:]] == ["/other"]


def test_a_failure_shows_and_is_retried_and_a_redirect_is_not_followed(deployment, receiver):
    server = deployment.serve(*ALLOW)
    hook = subscribe(server, receiver.url + "/hook?key=private")
    receiver.statuses += [307, 410]
    server.publish("m", state(), alias="prod")
    stopped = when(server, hook, lambda found: found["failures"] == 2)
    assert (stopped["last_result"]["status"], stopped["retry_at"], stopped["position"]) == (410, None, hook["position"])
    assert "redirects are not followed" in server.log and "key=private" not in server.log

    ok(server.post(f"/v1/webhooks/{hook['id']}/retry"), 202)
    ready, moved = server.items("/v1/events")
    assert when(server, hook, lambda found: found["position"] == moved["id"])["failures"] == 0
    assert received(receiver) == [ready, ready, ready, moved]
    assert {path for path, _, _ in receiver.requests} == {"/hook?key=private"}


def test_an_event_is_sent_again_when_its_sender_is_killed(deployment, receiver):
    flags = [*ALLOW, "--lease", "2s"]
    server = deployment.serve(*flags)
    hook = subscribe(server, receiver.url)
    receiver.statuses += [204, HANG]
    server.publish("m", state(), alias=["a", "b"])
    server.wait_until(lambda: len(receiver.requests) == 2, "the second event to be on its way")
    server.kill()
    server = deployment.serve(*flags)
    ready, first, second = server.items("/v1/events")
    when(server, hook, lambda found: found["position"] == second["id"])
    ids = [event["id"] for event in received(receiver)]
    assert ids == sorted(ids) and set(ids) == {ready["id"], first["id"], second["id"]} and ids.count(first["id"]) > 1


def test_loopback_is_refused_at_creation_and_again_at_each_delivery(embedded_deployment, receiver):
    urls = [receiver.url, receiver.url.replace("127.0.0.1", "localhost")]
    lenient = embedded_deployment.serve(*ALLOW)
    hooks = [subscribe(lenient, url) for url in urls]
    lenient.stop()
    server = embedded_deployment.serve()
    for url in urls:
        problem(server.post("/v1/webhooks", json={"url": url}), 400, "--webhook-allow")
    problem(server.post("/v1/webhooks", json={"url": "ftp://127.0.0.1/"}), 400, "http://")
    problem(server.post("/v1/webhooks", json={"url": urls[0], "types": ["alias.move"]}), 400, "alias.moved")
    server.publish("m", state())
    for hook in hooks:
        failing = when(server, hook, lambda found: found["failures"] > 0)
        assert "--webhook-allow" in failing["last_result"]["error"] and failing["retry_at"]
    assert receiver.requests == []
