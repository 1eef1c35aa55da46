"""The pages, in a real browser."""

import os
import re
import subprocess
import sys

import pytest
import safetensors.torch
import torch
from playwright.sync_api import expect
from support.checkpoints import assert_same, cast, prefixed, randn, saved, state
from support.client import Client, ok, problem
from support.pages import PHONE, sign_in, tile

MARKUP = """"><img src=x onerror=alert(1)><b id='injected'>&amp;"""


def layers(count=3):
    names = [f"blocks.{index}.{part}.weight" for index in range(count) for part in ("attn", "mlp")] + ["head.weight"]
    return {name: randn(4, 4, seed=seed) for seed, name in enumerate(names)}


def test_from_a_search_to_a_model_to_a_version_to_its_weights(server, model, page):
    for seed, loss in enumerate([0.9, 0.25, 0.5]):
        checkpoint = {"state_dict": prefixed("module.", state(seed)), "ema": state(seed + 5), "epoch": seed}
        options = {"alias": "prod", "dtype": "mixed16"} if seed == 1 else {}
        server.publish(model, checkpoint, **{"metric.val_loss": loss}, **options)
    server.publish(f"other-{model[:6]}", state())
    page.goto(server.url)
    page.get_by_role("searchbox").fill(model.upper())
    page.keyboard.press("Enter")
    expect(page.locator("tbody tr")).to_have_count(1)
    page.get_by_role("link", name=model).click()

    sizes = server.json(f"/v1/models/{model}")
    expect(tile(page, "Saved")).to_contain_text(f"({1 - sizes['stored_bytes'] / sizes['logical_bytes']:.0%})")
    expect(page.locator("tbody tr td:first-child")).to_have_text(["v3", "v2", "v1"])
    plot = page.locator("figure", has_text="val_loss")
    expect(plot.locator("figcaption")).to_contain_text("lowest 0.25 at v2")
    first, best, last = (circle.bounding_box() for circle in plot.locator("circle").all())
    assert first["x"] < best["x"] < last["x"] and first["y"] < last["y"] < best["y"]
    page.get_by_role("link", name="prod → v2").click()

    expect(page.locator("h1")).to_have_text(f"{model} / v2")
    expect(page.locator(".warning")).to_contain_text("ema")
    expect(page.locator("#tensors tbody td:first-child")).to_have_text(list(state()))
    expect(page.locator("#tensors tr", has_text="conv.weight")).to_contain_text(re.compile(r"F16\s*4 × 3 × 3 × 3"))
    cast_names = [name for name in state() if not name.startswith("bn.")]
    lost = max((state(1)[name] - state(1)[name].half().float()).abs().max().item() for name in cast_names)
    assert float(tile(page, "Largest error").inner_text()) == pytest.approx(lost, rel=1e-3)
    expect(page.locator(".cast")).to_contain_text("4 left as they were, as normalization layers")
    with page.expect_download() as saving:
        page.get_by_role("link", name="safetensors", exact=True).click()
    assert_same(safetensors.torch.load_file(saving.value.path()), server.weights(model, 2))
    page.get_by_label("Filter by name").fill("FC.")
    page.keyboard.press("Enter")
    expect(page.locator("#tensors tbody td:first-child")).to_have_text(["fc.weight", "fc.bias"])
    page.get_by_role("link", name="API").click()
    expect(page.locator(".swagger-ui .info")).to_contain_text("Statehouse", timeout=60_000)


def test_the_heat_map_puts_each_change_at_its_layer(embedded, model, page):
    before, after = layers() | {"old": randn(2)}, layers() | {"new": randn(3)}
    after["blocks.0.mlp.weight"] *= 1.001
    after["blocks.2.attn.weight"] *= 1.5
    after["head.weight"][0, 0] = torch.nan
    embedded.publish(model, before, **{"metric.top1": 0.5})
    embedded.publish(model, after, **{"metric.top1": 0.75})
    page.goto(f"{embedded.url}/models/{model}")
    page.get_by_role("link", name="Diff").click()

    blocks, others = page.locator(".heat table").all()
    expect(blocks.locator("thead th")).to_have_text(["blocks.*", "0", "1", "2"])
    expect(blocks.locator("tbody th")).to_have_text(["attn.weight", "mlp.weight"])
    expect(blocks.locator("td")).to_have_text(["", "", "50", "0.1", "", ""])
    expect(blocks.locator("td")).to_have_class(["same", "same", "h6", "h0", "same", "same"])
    colours = blocks.locator("td").evaluate_all("cells => cells.map(cell => getComputedStyle(cell).backgroundColor)")
    assert len(set(colours)) == 3
    expect(others.locator("td[title]")).to_have_text(["!", "+", "−"])
    expect(page.locator("tr", has_text="top1")).to_contain_text("+0.25")
    page.get_by_label("From").fill(f"{model}@latest")
    page.get_by_role("button", name="Compare").click()
    expect(page.locator("main")).to_contain_text("The weights are identical")


def test_a_crowded_heat_map_shows_the_largest_change_of_numbered_parts(embedded, model, page):
    names = [f"moe.{layer}.experts.{expert}.w" for layer in range(3) for expert in range(700)]
    before = {name: torch.ones(1) for name in [*names, "bert/layer_0/dense/kernel", "bert/layer_1/dense/kernel"]}
    scales = {"moe.1.experts.5.w": 1.25, "moe.1.experts.6.w": 1.5, "moe.1.experts.7.w": 1.125}
    for changes in ({}, scales | {"bert/layer_1/dense/kernel": 1.25}):
        embedded.publish(model, safetensors.torch.save({k: t * changes.get(k, 1) for k, t in before.items()}))
    page.goto(f"{embedded.url}/diff?from={model}@1&to={model}@2")
    expect(page.locator(".heat table", has_text="moe.*").locator("tbody tr > *")).to_have_text(
        ["experts.*.w", "", "50", ""]
    )
    expect(page.locator(".heat table", has_text="bert/layer_*").locator("td")).to_have_text(["", "25"])


def test_users_text_stays_text(embedded, model, page):
    for seed in (0, 1):
        checkpoint = {"state_dict": {f"a{MARKUP}.0.b{MARKUP}": randn(3, seed=seed)}, "note": f"{seed}{MARKUP}"}
        labels = {f"tag.k{MARKUP}": f"{seed}{MARKUP}", f"metric.m{MARKUP}": seed, "description": f"d{MARKUP}"}
        files = {"w.pt": saved(checkpoint | {f"g{MARKUP}": {"w": randn(2)}}), "<i id='injected'>#?.html": b"<p>"}
        embedded.publish_files(model, files, dtype="fp16", **labels)
    ok(embedded.patch(f"/v1/models/{model}", json={"description": f"d{MARKUP}"}))
    gate = {"metrics": [{"name": f"m{MARKUP}", "min": 5}]}
    ok(embedded.put(f"/v1/models/{model}/aliases/prod/gate", json=gate))
    ok(embedded.put(f"/v1/models/{model}/aliases/prod", json={"version": 2, "override": f"o{MARKUP}"}))
    for path, starts in [
        (f"/?search={model}", "d"),
        (f"/?search=s{MARKUP.replace('&', '%26')}", "s"),
        (f"/models/{model}", "dkm1"),
        (f"/diff?from={model}@1&to={model}@2", "abkm01"),
        (f"/models/e{MARKUP}", "e"),
        (f"/models/{model}/aliases/prod?version=1", "mo"),
        (f"/models/{model}/aliases/prod?version=v{MARKUP.replace('&', '%26')}", "v"),
        (f"/models/{model}/versions/2", "abdgkm1"),
    ]:
        response = page.goto(embedded.url + path)
        assert "default-src 'none'" in response.headers["content-security-policy"]
        assert "unsafe" not in response.headers["content-security-policy"]
        assert page.locator("#injected, img").count() == 0, path
        text = page.locator("main").text_content().lower()
        assert [start for start in starts if start + MARKUP not in text] == [], path
    with page.expect_download() as saving:
        page.get_by_role("link", name="#?.html").click()
    assert saving.value.path().read_bytes() == b"<p>"


def test_long_lists_are_paged(embedded, model, page):
    names = [f"experts.{index // 30}.{index % 30}.w" for index in range(230)]
    for seed in (0, 1):
        embedded.publish(model, safetensors.torch.save({name: randn(1, seed=seed) for name in names}))
    for path, sizes in ((f"/models/{model}/versions/1", [200, 30]), (f"/diff?from={model}@1&to={model}", [50, 50])):
        page.goto(embedded.url + path)
        first = page.locator("#tensors td:first-child").all_inner_texts()
        page.get_by_role("link", name="Next page").click()
        expect(page.get_by_role("link", name="First page")).to_be_visible()
        second = page.locator("#tensors td:first-child").all_inner_texts()
        assert [len(first), len(second)] == sizes and not set(first) & set(second)
    expect(page.locator(".heat td[title]")).to_have_count(230)


def test_every_page_fits_a_phone_and_follows_the_colour_scheme(embedded, model, page):
    model += "x" * 80
    for scale, loss in ((1, 1e300), (2, "NaN"), (3, -1e-300)):
        weights = {name: scale * tensor for name, tensor in layers(40).items()} | {"y" * 300: randn(2)}
        embedded.publish(model, weights, alias="z" * 96, **{"metric.loss": loss, "tag.commit": "f" * 200})
    page.set_viewport_size(PHONE)
    pages = ["/", f"/models/{model}", f"/models/{model}/versions/1", f"/diff?from={model}@1&to={model}", "/diff", "/no"]
    pages.append(f"/models/{model}/aliases/{'z' * 96}?version=1")
    for path in pages:
        page.goto(embedded.url + path)
        assert page.evaluate("document.documentElement.scrollWidth") == 360, path
    for scheme, is_dark in (("light", False), ("dark", True)):
        page.emulate_media(color_scheme=scheme)
        colours = page.evaluate("['backgroundColor', 'color'].map(name => getComputedStyle(document.body)[name])")
        background, text = (sum(map(int, re.findall(r"\d+", colour))) for colour in colours)
        assert (background < text) == is_dark and abs(background - text) > 500


def test_errors_are_pages_for_a_browser_and_problems_for_a_script(embedded, page):
    for path, status, mention in [
        ("/models/absent", 404, "no model absent"),
        ("/diff?from=a@b@c&to=d", 400, "not an alias"),
        ("/signed/abc/w.pt", 403, "not signed here"),
    ]:
        assert page.goto(embedded.url + path).status == status
        expect(page.locator("main")).to_contain_text(mention)
        problem(embedded.get(path), status)
    problem(embedded.get("/v1/models/absent", headers={"Accept": "text/html"}), 404)


def test_an_empty_registry_and_a_version_that_is_not_ready_say_so(embedded_deployment, page):
    server = embedded_deployment.serve("--workers", "0")
    page.goto(server.url)
    expect(page.locator("pre")).to_contain_text(f"{server.url}/v1/models/my-model/versions")
    ok(server.upload("m", state(), dtype="fp16", wait=False), 202)
    page.goto(f"{server.url}/models/m")
    page.locator("tr", has_text="converting").get_by_role("link", name="v1").click()
    expect(page.locator(".cast")).to_contain_text("queued")
    expect(page.locator("#tensors tbody tr")).to_have_count(len(state()))
    expect(page.locator(".tabs, .warning")).to_have_count(0)
    expect(page.locator("#progress")).to_contain_text("Waiting for a worker: 0% done")
    embedded_deployment.spawn("worker")
    expect(page.locator(".tabs")).to_have_count(1, timeout=60_000)


@pytest.fixture
def private(embedded_deployment):
    """A server with `--auth`, a client that is its admin, and a token that reaches `open` but not `closed`."""
    secret = embedded_deployment.run("token", "create", "--scope", "admin").stdout.strip()
    server = embedded_deployment.serve("--auth")
    admin = Client(server.url, secret)
    for name in ("open", "closed"):
        admin.publish(name, state(), alias="prod", dtype="fp16")
    made = ok(admin.post("/v1/tokens", json={"scope": "write", "models": ["open"], "name": "laptop"}), 201).json()
    return server, admin, made


def test_signing_in_and_out(private, page):
    server, admin, token = private
    assert page.goto(f"{server.url}/models/open?cursor=9").status == 401
    sign_in(page, "sth_wrong")
    expect(page.get_by_role("alert")).to_contain_text("not known")
    sign_in(page, token["token"])
    expect(page).to_have_url(f"{server.url}/models/open?cursor=9")
    expect(page.locator("nav")).to_contain_text("laptop")
    [cookie] = page.context.cookies()
    assert (cookie["httpOnly"], cookie["sameSite"], page.evaluate("document.cookie")) == (True, "Lax", "")
    assert page.request.get(f"{server.url}/v1/models/open/versions/prod/download").status == 200
    assert page.request.delete(f"{server.url}/v1/models/open/aliases/prod").status == 401, "the cookie only reads"

    page.goto(server.url)
    expect(page.locator("tbody td:first-child")).to_have_text(["open"])
    for path in (
        "/models/closed",
        "/models/closed/versions/1",
        "/diff?from=open&to=closed",
        "/diff?from=closed&to=open",
    ):
        assert page.goto(server.url + path).status == 403
    page.goto(server.url)
    page.get_by_role("button", name="Sign out").click()
    expect(page.locator("h1")).to_have_text("Sign in")
    assert page.context.cookies() == [] and page.goto(server.url).status == 401

    sign_in(page, token["token"])
    expect(page.locator("h1")).to_have_text("Models")
    ok(admin.delete(f"/v1/tokens/{token['id']}"), 204)
    assert page.reload().status == 401
    assert token["token"] not in server.log


def test_the_form_leads_only_to_this_server_and_takes_only_its_own_posts(private, page):
    server, _, token = private

    def post(next, **headers):
        form = {"token": token["token"], "next": next}
        return page.request.post(f"{server.url}/login", form=form, headers=headers, max_redirects=0)

    for elsewhere in ("//elsewhere.invalid", "/\\elsewhere.invalid", "https://elsewhere.invalid", "/\t/x.invalid"):
        assert post(elsewhere).headers["location"] == "/"
    assert post("/", Origin="https://elsewhere.invalid").status == 403
    assert "Secure" not in post("/").headers["set-cookie"]
    assert "Secure" in post("/", **{"X-Forwarded-Proto": "https"}).headers["set-cookie"]


def test_copied_snippets_load_the_version(private, page, tmp_path, monkeypatch):
    server, _, token = private
    page.goto(f"{server.url}/models/open/versions/prod")
    sign_in(page, token["token"])

    def copy(way):
        page.get_by_label(way).check()
        page.get_by_role("button", name="Copy").click()
        expect(page.get_by_role("button", name="Copied")).to_be_visible()
        return page.evaluate("navigator.clipboard.readText()")

    monkeypatch.setenv("STATEHOUSE_TOKEN", token["token"])
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    expected, names = cast(state(), torch.float16), {}
    subprocess.run(copy("curl"), shell=True, check=True, cwd=tmp_path, timeout=60)
    assert_same(safetensors.torch.load_file(tmp_path / "open.safetensors"), expected)
    exec(copy("PyTorch"), names)
    assert_same(names["state_dict"], expected)
    command = [sys.executable, "-c", copy("huggingface_hub") + "\nprint(folder)"]
    env = os.environ | {"HF_HUB_CACHE": str(tmp_path), "HF_HUB_DISABLE_TELEMETRY": "1"}
    folder = subprocess.run(command, env=env, check=True, capture_output=True, text=True, timeout=60).stdout.strip()
    assert_same(safetensors.torch.load_file(f"{folder}/model.safetensors"), expected)
