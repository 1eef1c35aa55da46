"""Models that are named `owner/name`."""

import re

import pytest
import safetensors.torch
from support.checkpoints import assert_same, saved, state
from support.client import Client, ok, problem, version_path
from support.deployment import statehouse
from support.hub import hub, weights
from support.operations import mint


def test_an_owner_works_in_routes_and_commands(server, model, tmp_path):
    name, segment = f"{model}/net", f"{model}%2Fnet"
    answer = ok(server.upload(segment, state(), alias="prod"), 201)
    assert server.json(answer.headers["Location"])["model"] == name
    assert f'filename="{model}--net-v1-' in server.download(segment).headers["Content-Disposition"]
    link = ok(server.post(f"{version_path(segment, 'prod')}/links")).json()
    assert_same(safetensors.torch.load(ok(server.get(link["path"])).content), state())
    assert_same(weights(server, name), state())
    problem(server.get(version_path(name)), 404, "%2F")

    def run(*arguments):
        result = statehouse(*arguments, "--url", server.url, cwd=tmp_path)
        assert result.returncode == 0, result.stderr
        return result.stdout

    (tmp_path / "next.pt").write_bytes(saved(state(1)))
    run("push", "next.pt", name, "--draft", "d", "--publish")
    run("pull", name)
    assert_same(safetensors.torch.load_file(tmp_path / f"{model}--net-v2.safetensors"), state(1))
    assert f"{name}@1 → {name}@2" in run("diff", f"{name}@prod", name)
    assert f"{model}/mean@1" in run("average", f"{name}@1", name, f"{model}/mean")
    assert name in run("ls", "--search", f"{model}/")


def test_every_link_on_the_pages_leads_somewhere(embedded_deployment):
    server = embedded_deployment.serve()
    for seed in range(2):
        server.publish("team%2Fnet", state(seed), alias="prod", **{"metric.loss": seed})
    seen, waiting = set(), ["/"]
    while waiting:
        path = waiting.pop()
        seen.add(path)
        answer = ok(server.get(path))
        if answer.headers["Content-Type"].startswith("text/html"):
            links = {link.replace("&amp;", "&") for link in re.findall(r'href="(/[^"#]*)', answer.text)}
            waiting += links - seen - set(waiting)
    assert {"/models/team%2Fnet", "/models/team%2Fnet/versions/1"} <= seen


def test_a_token_glob_covers_an_owner(embedded_deployment):
    writer, limited = mint(embedded_deployment, "write"), mint(embedded_deployment, "read", "--model", "team/*")
    server = embedded_deployment.serve("--auth")
    for name in ("team%2Fa", "teams%2Fa", "team", "a"):
        Client(server.url, writer).publish(name, state())
    client = Client(server.url, limited)
    assert [item["name"] for item in client.items("/v1/models")] == ["team/a"]
    assert [item.id for item in hub(server, limited).list_models()] == ["team/a"]
    assert_same(weights(client, "team/a"), state())
    for path in ("/hf/api/models/teams/a", "/hf/api/models/_/a", "/v1/models/teams%2Fa"):
        problem(client.get(path), 403)


@pytest.mark.parametrize("name", ["a%2Fb%2Fc", "%2Fa", "a%2F", "a%2F..", "_%2Fa", "a%2Fresolve", "api%2Fmodels", "a!b"])
def test_a_name_that_is_not_one_is_refused(embedded, name):
    problem(embedded.upload(name, state()), 400)
