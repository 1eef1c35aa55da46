"""Deciding and acting on the pages, in a real browser."""

import re

import pytest
from playwright.sync_api import expect
from support.checkpoints import state
from support.client import Client, ok, version_path
from support.operations import holder, mint
from support.pages import PHONE, PLAIN_HOST, sign_in

PROD = "/models/m/aliases/prod"


def released(client):
    """`prod` has been at 1 and is at 2, behind a gate that 1 and 3 fail and 4 passes."""
    for seed, top1 in enumerate([0.6, 0.8, 0.7, 0.9]):
        client.publish("m", state(seed), alias=["prod"] * (seed < 2), **{"metric.top1": top1})
    ok(client.put(f"/v1{PROD}/gate", json={"finite": True, "metrics": [{"name": "top1"}]}))
    return client


def click(page, name, role="button"):
    """Everything that is clicked must lie within the screen's width."""
    assert page.evaluate("document.documentElement.scrollWidth") == page.viewport_size["width"]
    page.get_by_role(role, name=name, exact=True).first.click()


def contrast(locator):
    """Between an element's text and the nearest background, as WCAG defines it."""
    colours = locator.evaluate("""node => {
        const colour = getComputedStyle(node).color;
        while (getComputedStyle(node).backgroundColor === 'rgba(0, 0, 0, 0)') node = node.parentElement;
        return [colour, getComputedStyle(node).backgroundColor];
    }""")

    def luminance(colour):
        channels = [((int(value) / 255 + 0.055) / 1.055) ** 2.4 for value in re.findall(r"\d+", colour)]
        return sum(weight * channel for weight, channel in zip((0.2126, 0.7152, 0.0722), channels, strict=True)) + 0.05

    darker, lighter = sorted(map(luminance, colours))
    return lighter / darker


@pytest.mark.parametrize(("auth", "phone", "scheme"), [(False, False, "light"), (True, True, "dark")])
def test_promote_override_roll_back_and_restore(embedded_deployment, page, auth, phone, scheme):
    server = embedded_deployment.serve(*["--auth"] * auth, "--allow-host", PLAIN_HOST)
    admin = released(Client(server.url, mint(embedded_deployment, "admin")))
    # On plain HTTP a browser says where a form came from in another header than on loopback.
    url = server.url.replace("127.0.0.1", PLAIN_HOST) if auth else server.url
    page.set_viewport_size(PHONE if phone else {"width": 1200, "height": 800})
    page.emulate_media(color_scheme=scheme)
    page.goto(f"{url}/models/m/versions/4")
    if auth:
        sign_in(page, holder(admin, "write", name="release").token["token"])

    click(page, "Compare with prod", "link")
    expect(page.locator("h1")).to_have_text("m@2 → m@4")
    page.go_back()
    page.get_by_label("Alias").fill("prod")
    click(page, "Promote…")
    expect(page.locator("#move")).to_contain_text("v4 passes the gate")
    expect(page.locator("#gate")).to_contain_text("Metric top1 is no worse")
    click(page, "Move prod to v4")
    expect(page.locator("#current")).to_have_text("is at v4")

    page.get_by_label("Version").fill("3")
    click(page, "Check")
    expect(page.locator("#move")).to_contain_text(re.compile("v3 fails the gate.*top1 is 0.7"))
    assert min(map(contrast, page.locator(".alarm, .muted, button, li, main a").all())) >= 4.5
    page.get_by_label("Reason to override").fill("bisecting")
    click(page, "Move prod to v3 anyway")
    click(page, "Roll back to v4")
    expect(page.locator("#rollback")).to_contain_text("v2 fails on its metrics, which do not stop a rollback")

    ok(admin.delete(version_path("m", 2)), 204)
    click(page, "Roll back to v2")
    expect(page.get_by_role("alert")).to_contain_text("now leads to version 1")
    expect(page.locator("#rollback .warning")).to_contain_text("m@2")
    click(page, "m", "link")
    page.get_by_text("Deleted versions").click()
    click(page, "Restore v2")
    click(page, "m", "link")
    click(page, "prod", "link")
    click(page, "Roll back to v2")
    moves = page.locator("#history tbody tr")
    expect(moves.locator("td:first-child")).to_have_text(
        ["v4 → v2", "v3 → v4", "v4 → v3", "v2 → v4", "v1 → v2", "none → v1"]
    )
    expect(moves.nth(2)).to_contain_text(re.compile(f"{'release' if auth else 'anonymous'}.*bisecting"))

    ok(admin.put(f"/v1{PROD}", json={"version": 4}))
    click(page, "Roll back to v1")
    expect(page.get_by_role("alert")).to_contain_text("is at version 4, not the expected version 2")
    assert admin.version("m", "prod")["version"] == 4

    ok(admin.delete(f"/v1{PROD}"), 204)
    ok(admin.delete("/v1/models/m"), 204)
    assert page.goto(f"{url}/models/m").status == 404
    page.get_by_text("Deleted versions").click()
    click(page, "Restore v1")
    page.get_by_label("Alias").fill("new")
    click(page, "Promote…")
    click(page, "Move new to v1")
    expect(page.locator("#current")).to_have_text("is at v1")


def test_forms_take_the_write_scope_and_come_only_from_our_pages(embedded_deployment, page):
    server = embedded_deployment.serve("--auth")
    admin = released(Client(server.url, mint(embedded_deployment, "admin")))
    reader, writer, outsider = holder(admin, "read"), holder(admin, "write"), holder(admin, "write", models=["x"])

    def post(client, path=PROD, **headers):
        cookie = {"Cookie": f"statehouse_token={client.token['token']}"}
        return Client(server.url).post(path, data={"version": 4, "expect": 2}, headers=cookie | headers).status_code

    for path in (PROD, "/models/m/versions/1/restore"):
        assert [post(client, path, Origin=server.url) for client in (reader, outsider)] == [403, 403]
        assert post(writer, path) == post(writer, path, Origin="null") == 403

    page.goto(f"{server.url}{PROD}?version=4")
    sign_in(page, reader.token["token"])
    expect(page.locator("#move")).to_contain_text("v4 passes the gate")
    expect(page.locator("main form[method=post]")).to_have_count(0)
    page.get_by_role("link", name="Use another token").first.click()
    expect(page.locator("main")).to_contain_text("Authorize")
    sign_in(page, writer.token["token"])
    expect(page.get_by_role("button", name="Roll back to v1")).to_be_visible()

    # Another port of the same host is the same site, so the browser sends the cookie with its form.
    neighbour = "http://127.0.0.1:8/"
    form = f'<form method=post action="{server.url}{PROD}"><input name=expect value=2><button>Go</button></form>'
    page.route(neighbour, lambda route: route.fulfill(content_type="text/html", body=form))
    page.goto(neighbour)
    page.get_by_role("button").click()
    expect(page.locator("main")).to_contain_text("cross_origin")
    assert admin.version("m", "prod")["version"] == 2

    page.goto(f"{server.url}/models/m/versions/prod")
    ok(admin.delete(f"/v1/tokens/{writer.token['id']}"), 204)
    page.get_by_role("link", name="safetensors", exact=True).click()
    expect(page.get_by_role("alert")).to_contain_text("revoked")
    with page.expect_download():
        sign_in(page, reader.token["token"])
